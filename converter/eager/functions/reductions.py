"""Functions that combine or rank the elements along axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pocketgraph.converter.eager.core.symbolic import as_axis, as_dim, numpy_spelling, shown
from pocketgraph.converter.eager.core.tensor import Tensor, apply, apply_many
from pocketgraph.converter.eager.functions import pointwise
from pocketgraph.converter.eager.functions.creation import as_tensor, cast
from pocketgraph.converter.eager.functions.movement import as_axes, reshaped
from pocketgraph.schema import dims, ops
from pocketgraph.schema.errors import require
from pocketgraph.schema.ops import ArgKind, ReduceKind
from pocketgraph.schema.types import DType

Axes: TypeAlias = int | Sequence[int] | None


class Ranked(NamedTuple):
    values: Tensor
    indices: Tensor


def _reduce(kind: ReduceKind, x: Tensor, dim: Axes, keepdim: bool) -> Tensor:
    everything = isinstance(dim, Sequence) and not dim
    return apply(ops.Reduce(kind, tuple(sorted(as_axes(None if everything else dim, x.ndim))), keepdim), x)


def _accumulable(x: Tensor, dtype: Any) -> Tensor:
    return cast(x, dtype or (x.dtype if x.dtype.is_float else DType.INT64))


@numpy_spelling
def sum(input: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    return _reduce(ReduceKind.SUM, _accumulable(input, dtype), dim, keepdim)


@numpy_spelling
def prod(input: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    return _reduce(ReduceKind.PROD, _accumulable(input, dtype), dim, keepdim)


@numpy_spelling
def mean(input: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    return _reduce(ReduceKind.MEAN, cast(input, dtype), dim, keepdim)


def _extreme(kind: ReduceKind, x: Tensor, dim: Axes, keepdim: bool) -> Tensor:
    require(0 not in [x._shape[axis] for axis in as_axes(dim, x.ndim)], f"an empty axis has no {kind}")
    return _reduce(kind, x, dim, keepdim)


@numpy_spelling
def amax(input: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    return _extreme(ReduceKind.MAX, input, dim, keepdim)


@numpy_spelling
def amin(input: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    return _extreme(ReduceKind.MIN, input, dim, keepdim)


@numpy_spelling
def any(input: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    return _reduce(ReduceKind.MAX, cast(input, DType.BOOL), dim, keepdim)


@numpy_spelling
def all(input: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    return _reduce(ReduceKind.MIN, cast(input, DType.BOOL), dim, keepdim)


def _position(kind: ArgKind, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    if dim is None or not x.ndim:
        return reshaped(apply(ops.ArgReduce(kind, 0), reshaped(x, (-1,))), (1,) * (x.ndim * keepdim))
    return apply(ops.ArgReduce(kind, as_axis(dim, x.ndim), keepdim), x)


@numpy_spelling
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _position(ArgKind.ARGMAX, input, dim, keepdim)


@numpy_spelling
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _position(ArgKind.ARGMIN, input, dim, keepdim)


def _ranked(kind: ReduceKind, x: Tensor, dim: int, keepdim: bool) -> Ranked:
    """The extreme along an axis. Its whole gradient goes to the position returned, whereas `amax` shares it."""
    values, indices = _extreme(kind, x, dim, keepdim), _position(ArgKind(f"arg{kind}"), x, dim, keepdim)
    if (step := values.grad_fn) is not None and x.ndim:
        axis, shape, chosen = as_axis(dim, x.ndim), x._shape, indices.clone()
        kept = (*shape[:axis], 1, *shape[axis + 1 :])

        def pullback(grads: Any) -> list[Tensor]:
            places = reshaped(apply(ops.Arange(shape[axis])), (shape[axis],) + (1,) * (len(shape) - axis - 1))
            return [pointwise.where(places.eq(reshaped(chosen, kept)), reshaped(grads[0], kept), 0)]

        step.pullback = pullback
    return Ranked(values, indices)


@numpy_spelling
def max(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Any:
    """The greatest element; with `dim`, `(values, indices)`; with a second tensor, `maximum`."""
    if isinstance(dim, Tensor):
        return pointwise.maximum(input, dim)
    return amax(input) if dim is None else _ranked(ReduceKind.MAX, input, dim, keepdim)


@numpy_spelling
def min(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Tensor):
        return pointwise.minimum(input, dim)
    return amin(input) if dim is None else _ranked(ReduceKind.MIN, input, dim, keepdim)


@numpy_spelling
def var(
    input: Tensor, dim: Axes = None, unbiased: bool = True, keepdim: bool = False, *, correction: float | None = None
) -> Tensor:
    dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
    squares = pointwise.square(input - mean(input, dim, True))
    if not (lost := int(unbiased) if correction is None else correction):
        return mean(squares, dim, keepdim)
    count = shown(dims.product(input._shape[axis] for axis in as_axes(dim, input.ndim)))
    return pointwise.div(sum(squares, dim, keepdim), count - lost)


def _root(squares: Tensor) -> Tensor:
    """The square root, with the gradient 0 at 0, which PyTorch gives to norms and deviations."""
    root = pointwise.sqrt(squares)
    if (step := root.grad_fn) is not None:
        kept = squares.clone()
        step.pullback = lambda grads: [grads[0] * pointwise.where(kept.eq(0), math.inf, kept).rsqrt() * 0.5]
    return root


@numpy_spelling
def std(
    input: Tensor, dim: Axes = None, unbiased: bool = True, keepdim: bool = False, *, correction: float | None = None
) -> Tensor:
    return _root(var(input, dim, unbiased, keepdim, correction=correction))


@numpy_spelling
def norm(input: Tensor, p: float | str = 2, dim: Axes = None, keepdim: bool = False) -> Tensor:
    if p in (2, "fro"):
        return _root(sum(pointwise.square(input), dim, keepdim))
    require(not isinstance(p, str), 'the norm\'s p is a number or "fro"')
    order, sizes = float(p), pointwise.abs(input)
    if math.isinf(order):
        return (amax if order > 0 else amin)(sizes, dim, keepdim)
    if order in (0, 1):
        return sum(sizes if order else sizes > 0, dim, keepdim, dtype=input.dtype)
    return sum(sizes**order, dim, keepdim) ** (1 / order)


@numpy_spelling
def logsumexp(input: Tensor, dim: Axes, keepdim: bool = False) -> Tensor:
    x = pointwise.floating(input)
    peak = amax(x.detach(), dim, True)
    peak = pointwise.where(pointwise.isinf(peak), 0, peak)
    total = pointwise.log(sum(pointwise.exp(x - peak), dim, keepdim))
    return total + reshaped(peak, total._shape)


@numpy_spelling
def cumsum(input: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    return apply(ops.Cumsum(as_axis(dim, input.ndim)), _accumulable(input, dtype))


@numpy_spelling
def softmax(input: Tensor, dim: int, dtype: Any = None) -> Tensor:
    return apply(ops.Softmax(as_axis(dim, input.ndim)), cast(input, dtype))


@numpy_spelling
def log_softmax(input: Tensor, dim: int, dtype: Any = None) -> Tensor:
    return apply(ops.LogSoftmax(as_axis(dim, input.ndim)), cast(input, dtype))


def topk(input: Tensor, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> Ranked:
    """The result is always sorted."""
    return Ranked(*apply_many(ops.TopK(as_dim(k), as_axis(dim, input.ndim), largest), input))


@numpy_spelling
def sort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Ranked:
    """The sort is always stable."""
    return topk(input, input.size(dim), dim, descending)


@numpy_spelling
def argsort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Tensor:
    return sort(input, dim, descending).indices


@numpy_spelling
def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """Of two middle elements, the lower; NaN if any is. With `dim`, `(values, indices)`."""
    x = reshaped(input, (dims.product(input._shape),)) if dim is None or not input.ndim else input
    axis = as_axis(dim or 0, x.ndim)
    order = argsort(x, axis)
    middle = apply(ops.Slice.along(order._shape, axis, (x._shape[axis] - 1) // 2, 1), order)
    spoilt = cast(x.ne(x), DType.INT32)
    chosen = pointwise.where(amax(spoilt, axis, True) > 0, argmax(spoilt, axis, True), middle)
    shape = chosen._shape if keepdim and x is input else chosen._shape[:axis] + chosen._shape[axis + 1 :]
    values = reshaped(apply(ops.GatherElements(axis), x, chosen), shape)
    return values if dim is None else Ranked(values, reshaped(chosen, shape))


def equal(input: Tensor, other: Tensor) -> bool:
    return np.array_equal(input.numpy(), as_tensor(other).numpy())


def allclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    return np.allclose(input.numpy(), as_tensor(other).numpy(), rtol, atol, equal_nan)
