"""Selections whose sizes depend on data, for the importers and for capture. `ops/counting.py` says how those work."""

from __future__ import annotations

import math
from dataclasses import dataclass

from pocketgraph.schema import dims, ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.dims import Dim, Shape
from pocketgraph.schema.errors import require
from pocketgraph.schema.graph import Value
from pocketgraph.schema.types import DType

_MOST_COUNTS = 4
_MOST_COMPARED = 256
"""Rows are ordered by one sort for each of their elements."""


def with_short_sizes(b: Builder, x: Value) -> Value:
    """A size that is made of many counts, as when a detector joins its classes, becomes one symbol."""
    counted = dims.symbols(b.bound.values())
    long = [not b.depth and len(dims.symbols([size]) & counted) > _MOST_COUNTS for size in x.shape]
    return b.reshape(x, (b.renamed(size) if is_long else size for size, is_long in zip(x.shape, long, strict=True)))


def columns(b: Builder, positions: Value, shape: Shape) -> list[Value]:
    """Row-major positions in a tensor of `shape`, as their coordinates along each axis."""
    found = []
    for axis, size in enumerate(shape):
        stride = dims.product(shape[axis + 1 :])
        column = positions if stride == 1 else b.binary("floor_div", positions, dims.maximum(stride, 1))
        found.append(b.binary("mod", column, dims.maximum(size, 1)) if axis else column)
    return found


def coordinates(b: Builder, positions: Value, shape: Shape) -> Value:
    """Row-major positions (n,) in a tensor of `shape`, as (n, rank)."""
    parts = [b.unsqueeze(column, 1) for column in columns(b, positions, shape)]
    return b.concat(parts, 1) if parts else b.full((positions.shape[0], 0), 0, positions)


def non_zero(b: Builder, x: Value) -> Value:
    """The coordinates of the elements that are not 0, as (n, rank)."""
    return coordinates(b, b.true_positions(x), x.shape)


def clamped_index(b: Builder, index: Value, size: Dim, low: Dim, high: Dim) -> Value:
    """An end of a slice, counted from the start of an axis of `size`, and held to `low..high`."""
    index = b.cast(b.reshape(index, ()), DType.INT64)
    index = b.where(b.compare("less", index, 0), b.plus(b.binary("minimum", index, 0), size), index)
    return b.binary("minimum", b.binary("maximum", index, low), high)


def computed_slice(b: Builder, x: Value, axis: int, start: Value, stop: Value, step: int) -> Value:
    """Python's `[start:stop:step]` along an axis, for ends that the model computes."""
    size, back = x.shape[axis], int(step < 0)
    first, end = (clamped_index(b, index, size, -back, size - back) for index in (start, stop))
    span = b.binary("maximum", b.binary("sub", *((first, end) if back else (end, first))), 0)
    steps = span if abs(step) == 1 else b.binary("floor_div", b.plus(span, abs(step) - 1), abs(step))
    length = b.bind(steps, dims.ceil_div(size, abs(step)))
    if (known := b.known_sizes(first)) is not None:
        return b.slice(x, axis, known[0], length, step)
    return b(ops.Gather(axis), x, b.plus(b.times(b(ops.Arange(length)), step), first))


def range_length(b: Builder, start: Value, limit: Value, step: Value) -> Dim:
    """Of a range whose ends or step the model computes."""
    start, limit, step = (b.reshape(b.widened(x), ()) for x in (start, limit, step))
    if start.dtype.is_float:
        steps = b.unary("ceil", b.binary("div", b.binary("sub", limit, start), step))
        steps = b(ops.Clamp((0, 2.0**62)), steps)
    else:
        start, limit, step = (b.cast(x, DType.INT64) for x in (start, limit, step))
        back = b.binary("sub", start, limit)
        steps = b.binary("maximum", b.unary("neg", b.binary("floor_div", back, step)), 0)
    return b.bind(b.cast(steps, DType.INT64))


def repeated_positions(b: Builder, counts: Value, total: Dim | None = None) -> Value:
    """Each position of a vector of counts, as often as its count says."""
    counts = b.cast(counts, DType.INT64)
    if total is None:  # A negative count gives a negative size, which is an error.
        least = b.reduce("min", counts, [0], keep_dims=False)
        total = b.bind(b.where(b.compare("less", least, 0), least, b.reduce("sum", counts, [0], keep_dims=False)))
    ones = b.full(counts.shape, 1, counts)
    ends = b(ops.ScatterElements(0, ops.Combine.ADD), b.full((total + 1,), 0, counts), b(ops.Cumsum(0), counts), ones)
    return b(ops.Cumsum(0), b.slice(ends, 0, 0, total))


@dataclass(frozen=True)
class Unique:
    values: Value
    firsts: Value
    """Where each first occurs."""
    inverse: Value
    """For each of the input, which of `values` it is."""
    counts: Value


def unique(b: Builder, x: Value, axis: int, *, order: str = "sorted") -> Unique:
    """The distinct slices along an axis: "sorted", in the order that they "occur", or one for each "run" of them."""
    length, width = x.shape[axis], dims.product(x.shape[:axis] + x.shape[axis + 1 :])
    rows = b.reshape(b.move_axis(b.widened(x), axis, 0), (length, width))
    rows = b.cast(rows, DType.UINT8) if rows.dtype is DType.BOOL else rows
    source = each = b(ops.Arange(length))
    if order != "run":
        few = isinstance(width, int) and width <= _MOST_COMPARED
        require(few, f"it orders slices of {width} elements, and up to {_MOST_COMPARED} are supported")
        for column in reversed(range(int(width))):
            _, moved = b.apply(ops.TopK(length, 0, largest=False), [b.pick(rows, 1, column)])
            rows, source = b(ops.Gather(), rows, moved), b(ops.Gather(), source, moved)
    before = b(ops.Gather(), rows, b.binary("maximum", b.plus(each, -1), 0))
    differs = b.reduce("max", b.compare("not_equal", rows, before), [1], keep_dims=False)
    is_first = b.binary("or", differs, b.compare("equal", each, 0))
    firsts = b(ops.Gather(), source, b.true_positions(is_first))
    groups = b.plus(b(ops.Cumsum(0), b.cast(is_first, DType.INT64)), -1)
    if order == "occur":
        firsts, moved = b.apply(ops.TopK(firsts.shape[0], 0, largest=False), [firsts])
        groups = b(ops.Gather(), b(ops.ScatterElements(0), moved, moved, b(ops.Arange(moved.shape[0]))), groups)
    zeros, ones = b.full(firsts.shape, 0, each), b.full(each.shape, 1, each)
    counts = b(ops.ScatterElements(0, ops.Combine.ADD), zeros, groups, ones)
    return Unique(b(ops.Gather(axis), x, firsts), firsts, b(ops.ScatterElements(0), each, source, groups), counts)


def suppress(
    b: Builder, boxes: Value, scores: Value, limit: Dim, iou_threshold: float, score_threshold: float = -math.inf
) -> Value:
    """The positions of the boxes that non-max suppression keeps, best first."""
    op = ops.NonMaxSuppression(dims.minimum(limit, scores.shape[0]), iou_threshold, score_threshold)
    chosen, count = b.apply(op, [boxes, scores])
    return b.slice(chosen, 0, 0, b.bind(count, op.limit))


def either(b: Builder, condition: Value, then: Value, otherwise: Value) -> Value:
    """One of two tensors of one rank, whose sizes may differ."""
    condition = b.reshape(condition, ())
    if then.shape == otherwise.shape:
        return b.where(condition, then, otherwise)

    def chosen(first: Dim, second: Dim) -> Value:
        return b.where(condition, b.tensor(first, DType.INT64), second)

    pairs = zip(then.shape, otherwise.shape, strict=True)
    shape = tuple(x if x == y else b.bind(chosen(x, y), dims.maximum(x, y)) for x, y in pairs)
    both = b.concat([b.flatten(x) for x in (then, otherwise)], 0)
    start = b.reshape(chosen(0, dims.product(then.shape)), (1,))
    return b.reshape(b(ops.DynamicSlice((dims.product(shape),)), both, start), shape)


def sampled_classes(b: Builder, weights: Value, count: Dim) -> Value:
    """`count` positions along the last axis, drawn with replacement, each as likely as its float32 weight."""
    last = weights.type.rank - 1
    sums = b.unsqueeze(b(ops.Cumsum(last), weights), last)
    total = b.slice(sums, last + 1, weights.shape[last] - 1, 1)
    marks = b.times(b.draw("uniform", (*weights.shape[:last], count, 1)), total)
    passed = b.binary("and", b.compare("less_equal", sums, marks), b.compare("less", sums, total))
    return b.reduce("sum", b.cast(passed, DType.INT64), [last + 1], keep_dims=False)


def random_integers(b: Builder, shape: Shape, low: int, high: int) -> Value:
    """From `low` up to `high`, as int64. Two draws make 48 bits, whose remainder is as good as even."""
    require(0 < high - low <= 1 << 32, f"it draws one of {high - low:,} integers, and 1 to 2**32 are supported")
    upper, lower = (b.cast(b.times(b.draw("uniform", shape), 1 << 24), DType.INT64) for _ in range(2))
    return b.plus(b.binary("mod", b.plus(b.times(upper, 1 << 24), lower), high - low), low)
