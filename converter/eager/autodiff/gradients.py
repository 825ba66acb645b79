"""The derivative of each op, written in ops, so that it can be differentiated and captured in its turn.

A rule gives the gradient of input `i` from that of the first output. It asks the step for only the tensors that it
needs, as asking is what checks that they have not changed. `sweeps.py` sums the result over broadcast axes, and deals
with fused clamps. An op with no rule here is differentiated through its decomposition.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from pocketgraph.converter.eager.autodiff import indexing_gradients as indexed
from pocketgraph.converter.eager.autodiff import spatial_gradients as spatial
from pocketgraph.converter.eager.core.symbolic import shown
from pocketgraph.converter.eager.core.tensor import Step, Tensor, apply, type_of
from pocketgraph.converter.eager.functions.creation import cast, tensor, zeros_like
from pocketgraph.converter.eager.functions.movement import broadcast, reshaped
from pocketgraph.converter.eager.functions.pointwise import where
from pocketgraph.schema import dims, ops
from pocketgraph.schema.dims import Shape
from pocketgraph.schema.ops import BinaryKind, ReduceKind, UnaryKind
from pocketgraph.schema.ops.elementwise import GELU_CUBIC, GELU_SCALE


@dataclass(frozen=True)
class Patch:
    """A gradient that is zero outside a slice. Patches that tile a tensor are joined, not padded and summed."""

    place: ops.Slice
    values: Tensor
    shape: Shape


Rule: TypeAlias = Callable[[Any, Step, Tensor, int], Tensor | Patch]


def _gelu_tanh(x: Tensor) -> Tensor:
    bent = (x * (x * x * (GELU_SCALE * GELU_CUBIC) + GELU_SCALE)).tanh()
    return (1 + bent + x * (1 - bent * bent) * (x * x * (3 * GELU_SCALE * GELU_CUBIC) + GELU_SCALE)) * 0.5


_SLOPE_FROM_INPUT: dict[UnaryKind, Callable[[Tensor], Tensor]] = {
    UnaryKind.ABS: lambda x: x.sign(),
    UnaryKind.LOG: lambda x: 1 / x,
    UnaryKind.LOG2: lambda x: 1 / (x * math.log(2)),
    UnaryKind.LOG10: lambda x: 1 / (x * math.log(10)),
    UnaryKind.LOG1P: lambda x: 1 / (1 + x),
    UnaryKind.SIN: lambda x: x.cos(),
    UnaryKind.COS: lambda x: -x.sin(),
    UnaryKind.ASIN: lambda x: (1 - x * x).rsqrt(),
    UnaryKind.ACOS: lambda x: -(1 - x * x).rsqrt(),
    UnaryKind.ATAN: lambda x: 1 / (1 + x * x),
    UnaryKind.SINH: lambda x: x.cosh(),
    UnaryKind.COSH: lambda x: x.sinh(),
    UnaryKind.ASINH: lambda x: (x * x + 1).rsqrt(),
    UnaryKind.ACOSH: lambda x: (x * x - 1).rsqrt(),
    UnaryKind.ATANH: lambda x: 1 / (1 - x * x),
    UnaryKind.ERF: lambda x: (-x * x).exp() * (2 / math.sqrt(math.pi)),
    UnaryKind.SOFTPLUS: lambda x: x.sigmoid(),
    UnaryKind.ELU: lambda x: where(x > 0, 0, x).exp(),
    UnaryKind.HARD_SIGMOID: lambda x: cast(abs(x) < 3, x.dtype) / 6,
    UnaryKind.HARD_SWISH: lambda x: where(x <= -3, 0, where(x < 3, x / 3 + 0.5, 1)),
    UnaryKind.SILU: lambda x: (gate := x.sigmoid()) * (1 + x * (1 - gate)),
    UnaryKind.GELU: lambda x: ((x * math.sqrt(0.5)).erf() + 1) * 0.5 + x * (x * x * -0.5).exp() / math.sqrt(math.tau),
    UnaryKind.GELU_TANH: _gelu_tanh,
}
_SLOPE_FROM_OUTPUT: dict[UnaryKind, Callable[[Tensor], Tensor]] = {
    UnaryKind.RECIPROCAL: lambda y: -y * y,
    UnaryKind.SQRT: lambda y: 0.5 / y,
    UnaryKind.RSQRT: lambda y: y * y * y * -0.5,
    UnaryKind.EXP: lambda y: y,
    UnaryKind.EXPM1: lambda y: y + 1,
    UnaryKind.TAN: lambda y: 1 + y * y,
    UnaryKind.TANH: lambda y: 1 - y * y,
    UnaryKind.SIGMOID: lambda y: y * (1 - y),
}


def _unary(op: ops.Unary, step: Step, g: Tensor, i: int) -> Tensor:
    if op.kind is UnaryKind.NEG:
        return -g
    if op.discontinuous:
        return zeros_like(g)
    if op.kind in _SLOPE_FROM_OUTPUT:
        return g * _SLOPE_FROM_OUTPUT[op.kind](step.output())
    return g * _SLOPE_FROM_INPUT[op.kind](step.input(0))


def through_clamp(bounds: ops.Bounds, step: Step, g: Tensor) -> Tensor:
    """`g`, but zero where the step's output is at one of `bounds`."""
    low, high = bounds
    if low != -math.inf:
        g = where(step.output() <= low, 0, g)
    return g if high == math.inf else where(step.output() >= high, 0, g)


def _share(winner: Tensor, loser: Tensor, g: Tensor) -> Tensor:
    return where(winner < loser, 0, where(winner.eq(loser), g * 0.5, g))


def _power(a: Tensor, b: Tensor, g: Tensor, i: int) -> Tensor:
    """Written so that `0 ** 0` and `0 ** b` give 0 and not NaN."""
    return g * a**b * where(a.eq(0) & (b >= 0), 1, a).log() if i else g * b * a ** where(b.eq(0), 1, b - 1)


_BINARY: dict[BinaryKind, Callable[[Callable[[int], Tensor], Tensor, int], Tensor]] = {
    BinaryKind.ADD: lambda x, g, i: g,
    BinaryKind.SUB: lambda x, g, i: -g if i else g,
    BinaryKind.MUL: lambda x, g, i: g * x(1 - i),
    BinaryKind.DIV: lambda x, g, i: -g * (x(0) / x(1) / x(1)) if i else g / x(1),
    BinaryKind.FLOOR_DIV: lambda x, g, i: zeros_like(g),
    BinaryKind.TRUNC_DIV: lambda x, g, i: zeros_like(g),
    BinaryKind.MOD: lambda x, g, i: -g * (x(0) // x(1)) if i else g,
    BinaryKind.FMOD: lambda x, g, i: -g * x(0).div(x(1), rounding_mode="trunc") if i else g,
    BinaryKind.POW: lambda x, g, i: _power(x(0), x(1), g, i),
    BinaryKind.MAXIMUM: lambda x, g, i: _share(x(i), x(1 - i), g),
    BinaryKind.MINIMUM: lambda x, g, i: _share(x(1 - i), x(i), g),
    BinaryKind.ATAN2: lambda x, g, i: g * (-x(0) if i else x(1)) / (x(0) ** 2 + x(1) ** 2),
    BinaryKind.PRELU: lambda x, g, i: where(x(0) > 0, 0 if i else g, g * x(1 - i)),
}


def _unreduced(op: ops.Reduce, x: Tensor, shape: Shape) -> Tensor:
    return reshaped(x, tuple(1 if axis in op.axes else size for axis, size in enumerate(shape)))


def _reduce(op: ops.Reduce, step: Step, g: Tensor, i: int) -> Tensor:
    shape = step.input_shape(0)
    g = _unreduced(op, g, shape)
    if op.kind is ReduceKind.SUM:
        return broadcast(g, shape)
    if op.kind is ReduceKind.MEAN:
        return broadcast(g / shown(dims.product(shape[axis] for axis in op.axes)), shape)

    def over(kind: ReduceKind) -> Callable[[Tensor], Tensor]:
        return lambda x: apply(ops.Reduce(kind, op.axes, True), x)

    if op.kind is ReduceKind.PROD:
        return g * indexed.product_of_others(step.input(0), over(ReduceKind.PROD), over(ReduceKind.SUM))
    winners = cast(step.input(0).eq(_unreduced(op, step.output(), shape)), g.dtype)
    return g / over(ReduceKind.SUM)(winners) * winners


def _rows(x: Tensor) -> Tensor:
    return reshaped(x, (dims.product(x._shape[:-1]), x._shape[-1]))


def _linear(op: ops.Linear, step: Step, g: Tensor, i: int) -> Tensor:
    if i == 0:
        return reshaped(_rows(g) @ step.input(1), step.input_shape(0))
    return _rows(g).mT @ _rows(step.input(0)) if i == 1 else g


def _matmul(op: ops.Matmul, step: Step, g: Tensor, i: int) -> Tensor:
    if i == 0:
        return apply(ops.Matmul(not op.transpose_b), g, step.input(1))
    a = step.input(0)
    if len(step.input_shape(1)) == 2:  # One product over all batches, in place of a sum of many.
        a, g = _rows(a), _rows(g)
    return g.mT @ a if op.transpose_b else a.mT @ g


def _concat(op: ops.Concat, step: Step, g: Tensor, i: int) -> Tensor:
    start = sum(step.input_shape(earlier)[op.axis] for earlier in range(i))
    return apply(ops.Slice.along(g._shape, op.axis, start, step.input_shape(i)[op.axis]), g)


def _rfft(op: ops.Rfft, step: Step, g: Tensor, i: int) -> Tensor:
    shape = step.input_shape(0)
    basis = op.compute(np.eye(int(shape[-1]))).reshape(int(shape[-1]), -1)
    return apply(ops.Linear(), reshaped(g, (*shape[:-1], basis.shape[1])), tensor(basis, g.dtype))


RULES: dict[type[ops.Op], Rule] = {
    ops.Unary: _unary,
    ops.Clamp: lambda op, step, g, i: through_clamp(op.bounds, step, g),
    ops.LeakyRelu: lambda op, step, g, i: where(step.input(0) > 0, g, g * op.slope),
    ops.Binary: lambda op, step, g, i: _BINARY[op.kind](step.input, g, i),
    ops.Where: lambda op, step, g, i: where(step.input(0), *((g, 0) if i == 1 else (0, g))),
    ops.Cast: lambda op, step, g, i: cast(g, type_of(step.inputs[0][0]).dtype),
    ops.Reshape: lambda op, step, g, i: reshaped(g, step.input_shape(0)),
    ops.Transpose: lambda op, step, g, i: apply(op.inverse, g),
    ops.Broadcast: lambda op, step, g, i: g,
    ops.Concat: _concat,
    ops.Slice: lambda op, step, g, i: Patch(op, g, step.input_shape(0)),
    ops.Pad: indexed.pad,
    ops.Gather: indexed.gather,
    ops.GatherElements: indexed.gather_elements,
    ops.GatherNd: indexed.gather_nd,
    ops.ScatterElements: indexed.scatter,
    ops.ScatterNd: indexed.scatter,
    ops.DynamicSlice: indexed.dynamic_slice,
    ops.UpdateSlice: indexed.update_slice,
    ops.Reduce: _reduce,
    ops.Cumsum: lambda op, step, g, i: g.flip(op.axis).cumsum(op.axis).flip(op.axis),
    ops.TopK: indexed.top_k,
    ops.Softmax: lambda op, step, g, i: (y := step.output()) * (g - (g * y).sum(op.axis, True)),
    ops.LogSoftmax: lambda op, step, g, i: g - step.output().exp() * g.sum(op.axis, True),
    ops.Linear: _linear,
    ops.Matmul: _matmul,
    ops.Rfft: _rfft,
    ops.Conv: spatial.conv,
    ops.ConvTranspose: spatial.conv_transpose,
    ops.MaxPool: spatial.max_pool,
    ops.AveragePool: spatial.average_pool,
    ops.Resize: spatial.resize,
}


def unbroadcast(g: Tensor, shape: Shape) -> Tensor:
    """The gradient of a tensor of `shape` that was broadcast to the shape of `g`."""
    wide = g._shape
    if wide == shape:
        return g
    extra = len(wide) - len(shape)
    axes = tuple(axis for axis, size in enumerate(wide) if size != 1 and (axis < extra or shape[axis - extra] == 1))
    return reshaped(apply(ops.Reduce(ReduceKind.SUM, axes), g) if axes else g, shape)


def summed(parts: list[Tensor | Patch]) -> Tensor:
    """The total of the gradients that reach one tensor."""
    dense = [part for part in parts if isinstance(part, Tensor)]
    if patches := [part for part in parts if isinstance(part, Patch)]:
        joined = _joined(patches)
        dense += [joined] if joined is not None else [spatial.unslice(p.values, p.place, p.shape) for p in patches]
    return sum(dense[1:], dense[0])


def _joined(patches: list[Patch]) -> Tensor | None:
    """The patches side by side, if they tile their tensor along one axis."""
    shape = patches[0].shape
    axis = next((axis for axis, size in enumerate(patches[0].place.shape) if size != shape[axis]), None)
    if axis is None or not dims.is_static(patch.place.starts[axis] for patch in patches):
        return None
    ordered, end = sorted(patches, key=lambda patch: int(patch.place.starts[axis])), 0
    for patch in ordered:
        if patch.place != ops.Slice.along(shape, axis, end, patch.place.shape[axis]):
            return None
        end += patch.place.shape[axis]  # type: ignore[assignment]
    return apply(ops.Concat(axis), *(patch.values for patch in ordered)) if end == shape[axis] else None
