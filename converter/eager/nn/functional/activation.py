"""Activations and dropout."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from pocketgraph.converter.eager.core.tensor import Tensor, apply, snapshot
from pocketgraph.converter.eager.functions import reductions
from pocketgraph.converter.eager.functions.movement import chunk
from pocketgraph.converter.eager.functions.pointwise import where
from pocketgraph.converter.eager.functions.randomness import drawn
from pocketgraph.schema import ops
from pocketgraph.schema.errors import quoted, require
from pocketgraph.schema.ops import UnaryKind


def _perhaps_in_place(function: Callable[[Tensor], Tensor], x: Tensor, inplace: bool) -> Tensor:
    return x.copy_(function(snapshot(x))) if inplace else function(x)


def _plain(op: ops.Op) -> Callable[..., Tensor]:
    def activation(input: Tensor, inplace: bool = False) -> Tensor:
        return _perhaps_in_place(lambda x: apply(op, x), input, inplace)

    return activation


def _unary(kind: UnaryKind, x: Tensor) -> Tensor:
    return apply(ops.Unary(kind), x)


relu, relu6, silu = _plain(ops.RELU), _plain(ops.RELU6), _plain(ops.Unary(UnaryKind.SILU))
hardsigmoid, hardswish = _plain(ops.Unary(UnaryKind.HARD_SIGMOID)), _plain(ops.Unary(UnaryKind.HARD_SWISH))


def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    return _plain(ops.Clamp((float(min_val), float(max_val))))(input, inplace)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    return _plain(ops.LeakyRelu(float(negative_slope)))(input, inplace)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    def function(x: Tensor) -> Tensor:
        y = _unary(UnaryKind.ELU, x)
        return y if alpha == 1 else apply(ops.LeakyRelu(float(alpha)), y)

    return _perhaps_in_place(function, input, inplace)


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    return _perhaps_in_place(lambda x: elu(x, 1.6732632423543772) * 1.0507009873554805, input, inplace)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    return _perhaps_in_place(lambda x: x * softplus(x).tanh(), input, inplace)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    require(approximate in ("none", "tanh"), f'approximate is {quoted(approximate)}; give "none" or "tanh"')
    return _unary(UnaryKind.GELU if approximate == "none" else UnaryKind.GELU_TANH, input)


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    smooth = _unary(UnaryKind.SOFTPLUS, input) if beta == 1 else _unary(UnaryKind.SOFTPLUS, input * beta) / beta
    return smooth if threshold >= 20 else where(input * beta > threshold, input, smooth)  # Past 20 the two are equal.


def logsigmoid(input: Tensor) -> Tensor:
    return -softplus(-input)


def softsign(input: Tensor) -> Tensor:
    return input / (1 + abs(input))


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    slopes = weight.view((-1,) + (1,) * (input.ndim - 2) if input.ndim else ())
    return apply(ops.Binary(ops.BinaryKind.PRELU), input, slopes)


def glu(input: Tensor, dim: int = -1) -> Tensor:
    require(input.size(dim) % 2 == 0, f"glu halves dim {dim} of {input.shape}, which must be even")
    value, gate = chunk(input, 2, dim)
    return value * gate.sigmoid()


def _default_axis(x: Tensor, dim: int | None) -> int:
    return int(x.ndim not in (0, 1, 3)) if dim is None else dim


def softmax(input: Tensor, dim: int | None = None, *, dtype: object = None) -> Tensor:
    return reductions.softmax(input, _default_axis(input, dim), dtype)


def log_softmax(input: Tensor, dim: int | None = None, *, dtype: object = None) -> Tensor:
    return reductions.log_softmax(input, _default_axis(input, dim), dtype)


def _dropout(spatial_axes: int) -> Callable[..., Tensor]:
    """The last `spatial_axes` axes are kept or dropped together."""

    def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        require(0 <= p <= 1, f"the dropout probability is {p}; give 0 to 1")
        if not training or p == 0:
            return input
        kept_axes = max(input.ndim - spatial_axes, min(input.ndim, 1))
        shape, gain = input.shape[:kept_axes] + (1,) * (input.ndim - kept_axes), 1 / (1 - p or math.inf)
        factors = drawn(lambda source: (source.random(shape, np.float32) >= p) * gain, input.dtype)
        return _perhaps_in_place(lambda x: x * factors, input, inplace)

    return dropout


dropout, dropout1d, dropout2d = _dropout(0), _dropout(1), _dropout(2)
