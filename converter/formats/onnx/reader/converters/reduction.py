"""Reductions, scans, ranking and softmax."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from pocketgraph.converter.formats.arranging import shifted
from pocketgraph.converter.formats.onnx.reader.builder import OnnxBuilder
from pocketgraph.converter.formats.onnx.reader.converters.movement import flatten
from pocketgraph.converter.formats.onnx.reader.table import Ints, Table
from pocketgraph.schema import dims, ops
from pocketgraph.schema.builder import axes_of, axis_of
from pocketgraph.schema.graph import Value
from pocketgraph.schema.types import DType

table = Table()

Reduction: TypeAlias = Callable[[OnnxBuilder, Value, Ints, bool], Value]


def _log_sum_exp(b: OnnxBuilder, x: Value, axes: Ints, keep: bool) -> Value:
    peak = b.reduce("max", x, axes)
    peak = b.where(b.compare("less", b.unary("abs", peak), math.inf), peak, 0)
    total = b.unary("log", b.reduce("sum", b.unary("exp", b.binary("sub", x, peak)), axes, keep))
    return b.plus(total, b.reshape(peak, total.shape))


_EXACT: dict[str, Reduction] = {
    "ReduceSum": lambda b, x, axes, keep: b.reduce("sum", x, axes, keep),
    "ReduceProd": lambda b, x, axes, keep: b.reduce("prod", x, axes, keep),
    "ReduceMax": lambda b, x, axes, keep: b.reduce("max", x, axes, keep),
    "ReduceMin": lambda b, x, axes, keep: b.reduce("min", x, axes, keep),
    "ReduceL1": lambda b, x, axes, keep: b.reduce("sum", b.unary("abs", x), axes, keep),
    "ReduceSumSquare": lambda b, x, axes, keep: b.reduce("sum", b.times(x, x), axes, keep),
}
_IN_FLOATS: dict[str, Reduction] = {
    "ReduceMean": lambda b, x, axes, keep: b.reduce("mean", x, axes, keep),
    "ReduceL2": lambda b, x, axes, keep: b.unary("sqrt", b.reduce("sum", b.times(x, x), axes, keep)),
    "ReduceLogSum": lambda b, x, axes, keep: b.unary("log", b.reduce("sum", x, axes, keep)),
    "ReduceLogSumExp": _log_sum_exp,
}


def _reduce(
    name: str,
    b: OnnxBuilder,
    x: Value,
    axes: Value | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    dtype, chosen = x.type.real.dtype, axes_of(b.ints(axes, "axes"), x.type.rank) if axes else ()
    if not chosen and not noop_with_empty_axes:
        chosen = tuple(range(x.type.rank))
    if name in _EXACT:
        return _EXACT[name](b, x, chosen, bool(keepdims))
    return b.cast(_IN_FLOATS[name](b, x if dtype.is_float else b.cast(x, DType.FLOAT64), chosen, bool(keepdims)), dtype)


def _arg_reduce(
    kind: ops.ArgKind, b: OnnxBuilder, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    axis = axis_of(axis, x.type.rank)
    op = ops.ArgReduce(kind, axis, bool(keepdims))
    return b.binary("sub", b(ops.Size(x.shape[axis] - 1)), b(op, b.flip(x, axis))) if select_last_index else b(op, x)


def _hardmax(b: OnnxBuilder, x: Value, axis: int) -> Value:
    positions = b.along(b(ops.Arange(x.shape[axis])), axis, x.type.rank)
    return b.cast(b.compare("equal", b(ops.ArgReduce(ops.ArgKind.ARGMAX, axis, True), x), positions), x.type.real.dtype)


def _normalize(
    rule: Callable[[OnnxBuilder, Value, int], Value], b: OnnxBuilder, x: Value, *, axis: int | None = None
) -> Value:
    """Before opset 13, these ops work on all the axes from `axis` on, as if they were one."""
    if b.opset >= 13:
        return rule(b, x, axis_of(-1 if axis is None else axis, x.type.rank))
    axis = axis_of(min(1, x.type.rank - 1) if axis is None else axis, x.type.rank)
    if dims.product(x.shape[axis + 1 :]) == 1:
        return rule(b, x, axis)
    return b.reshape(rule(b, flatten(b, x, axis=axis), 1), x.shape)


for _name in _EXACT | _IN_FLOATS:
    table(_name)(partial(_reduce, _name))
table("ArgMax")(partial(_arg_reduce, ops.ArgKind.ARGMAX))
table("ArgMin")(partial(_arg_reduce, ops.ArgKind.ARGMIN))
softmax = table("Softmax")(partial(_normalize, lambda b, x, axis: b(ops.Softmax(axis), x)))
table("LogSoftmax")(partial(_normalize, lambda b, x, axis: b(ops.LogSoftmax(axis), x)))
table("Hardmax")(partial(_normalize, _hardmax))


@table("CumSum")
def cumsum(b: OnnxBuilder, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    (along,) = axes_of(b.ints(axis, "axis"), x.type.rank)
    sums = b(ops.Cumsum(along), shifted(b, b.flip(x, along) if reverse else x, along, int(bool(exclusive)), 0.0))
    return b.flip(sums, along) if reverse else sums


@table("CumProd")
def cumprod(b: OnnxBuilder, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    """Each round multiplies by the products so far, shifted twice as far as in the round before."""
    (along,) = axes_of(b.ints(axis, "axis"), x.type.rank)
    x = shifted(b, b.flip(x, along) if reverse else x, along, int(bool(exclusive)), 1.0)
    for power in range(max(dims.bounds(x.shape[along])[1] - 1, 0).bit_length()):
        x = b.times(x, shifted(b, x, along, 1 << power, 1.0))
    return b.flip(x, along) if reverse else x


@table("TopK")
def top_k(
    b: OnnxBuilder, x: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Value, ...]:
    """Where any order will do, the sorted one does."""
    axis = axis_of(axis, x.type.rank)
    return b.apply(ops.TopK(b.bind(b.reshape(k, ()), x.shape[axis]), axis, bool(largest)), [x])
