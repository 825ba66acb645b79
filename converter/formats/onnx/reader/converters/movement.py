"""Constants, shapes, and ops that rearrange elements."""

from __future__ import annotations

import math
from fractions import Fraction
from itertools import accumulate

import numpy as np

from pocketgraph.converter.formats.arranging import reversed_sequences, tiled
from pocketgraph.converter.formats.onnx.reader.builder import OnnxBuilder
from pocketgraph.converter.formats.onnx.reader.squeezed import SETTLE
from pocketgraph.converter.formats.onnx.reader.table import Datum, Floats, Ints, Table, choice
from pocketgraph.converter.formats.onnx.tables import dtype_of
from pocketgraph.schema import dims, ops, selection
from pocketgraph.schema.builder import axes_of, axis_of
from pocketgraph.schema.dims import Dim, Shape
from pocketgraph.schema.errors import Error, require
from pocketgraph.schema.graph import Value, has_op
from pocketgraph.schema.ops.base import broadcast
from pocketgraph.schema.types import DType

table = Table()

_OPEN_END = (1 << 31) - 1
"""A slice's bound this far out stands for none."""


@table("Identity")
def identity(b: OnnxBuilder, x: Datum) -> Datum:
    return x


@table("Constant")
def constant(
    b: OnnxBuilder,
    *,
    value: Value | None = None,
    sparse_value: Value | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
) -> Value:
    numbers = (value_int, np.int64), (value_ints, np.int64), (value_float, np.float32), (value_floats, np.float32)
    given = [b.constant(np.array(x, dtype)) for x, dtype in numbers if x is not None]
    given += filter(None, (value, sparse_value))
    require(len(given) == 1, "it needs exactly one value")
    return given[0]


@table("ConstantOfShape")
def constant_of_shape(b: OnnxBuilder, shape: Value, *, value: Value | None = None) -> Value:
    return b.broadcast(b.reshape(value or b.constant(np.float32(0)), ()), b.sizes_in(shape, "shape"))


@table("Shape")
def shape(b: OnnxBuilder, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return b.shape_tensor(x.shape[start:end])


@table("Size")
def size(b: OnnxBuilder, x: Value) -> Value:
    return b(ops.Size(dims.product(x.shape)))


@table("Range")
def arange(b: OnnxBuilder, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    start, dtype = b.reshape(start, ()), start.type.real.dtype
    length = _known_length(b, start, limit, delta)
    length = selection.range_length(b, start, limit, delta) if length is None else dims.maximum(length, 0)
    steps = b.times(b.cast(b(ops.Arange(length)), dtype), _number_if_constant(b, delta))
    return b.plus(steps, _number_if_constant(b, start))


def _known_length(b: OnnxBuilder, start: Value, limit: Value, delta: Value) -> Dim | None:
    """That of a range, if it follows from the sizes so far."""
    if delta.is_constant:
        require(step := b.number(delta, "step"), "its step cannot be 0")
        if start.is_constant and limit.is_constant and start.type.real.dtype.is_float:
            return math.ceil((b.number(limit, "limit") - b.number(start, "start")) / step)
    steps, spans = (0,) if delta.is_constant else b.known_sizes(delta), b.known_sizes(b.binary("sub", limit, start))
    if steps is None or spans is None:
        return None
    numerator, denominator = Fraction(step).as_integer_ratio() if delta.is_constant else (steps[0], 1)
    if denominator > 16 or dims.may_equal(numerator, 0):
        return None
    span = spans[0] * denominator
    return dims.ceil_div(span, numerator) if numerator > 0 else dims.ceil_div(-span, -numerator)


def _number_if_constant(b: OnnxBuilder, x: Value) -> Value | float:
    return b.number(x, "bound") if x.is_constant else b.reshape(x, ())


@table("EyeLike")
def eye_like(b: OnnxBuilder, x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    require(x.type.rank == 2, "its input must be a matrix")
    return b.cast(b.compare("equal", _diagonals(b, x), k), x.type.real.dtype if dtype is None else dtype_of(dtype))


@table("Trilu", "com.microsoft.Trilu")
def trilu(b: OnnxBuilder, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    kept = b.compare("greater_equal" if upper else "less_equal", _diagonals(b, x), b.reshape(k, ()) if k else 0)
    return b.where(kept, x, 0)


def _diagonals(b: OnnxBuilder, x: Value) -> Value:
    """Column less row, over the last two axes."""
    rows, columns = x.shape[-2:]
    return b.binary("sub", b(ops.Arange(columns)), b.unsqueeze(b(ops.Arange(rows)), 1))


@table("Reshape")
def reshape(b: OnnxBuilder, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    if b.known_sizes(shape) is None and not has_op(b.producers.get(shape), ops.Concat):
        shape = _resolved(b, x, shape, bool(allowzero))
    sizes = b.sizes_in(shape, "shape")
    sizes = tuple(x.shape[i] if size == 0 and not allowzero else size for i, size in enumerate(sizes))
    for size, old in zip(sizes, x.shape, strict=False) if not allowzero else ():
        stated = dims.symbols([size]) - dims.symbols(b.bound.values())  # A count of 0 is meant as 0.
        if size != old and not dims.at_most(1, size) and any(free.low == 0 for free in stated):
            raise Error(f"a size of 0 means the input's to it, and {size} may be 0; exclude 0 with --input-shape")
    if b.resized and shape.is_constant and not x.is_constant:
        # With a -1, the old batch size would fit, and silently join the rows.
        keeps_batch = bool(sizes and x.shape) and (0, sizes[0], x.shape[0]) in b.resized
        require(
            not keeps_batch and (-1 in sizes or dims.product(sizes) == dims.product(x.shape)),
            f"its shape {sizes} holds a size that --input-shape has changed; export the model with that size free",
        )
    return b.reshape(x, sizes)


def _resolved(b: OnnxBuilder, x: Value, shape: Value, allow_zero: bool) -> Value:
    """A reshape's target that the model computes, with what its 0 and -1 stand for."""
    if not allow_zero:
        own = (*x.shape, *(0,) * int(shape.shape[0]))[: int(shape.shape[0])]
        shape = b.where(b.compare("equal", shape, 0), b.shape_tensor(own), shape)
    others = b.binary("maximum", b.unary("abs", b.reduce("prod", shape, [0])), 1)
    rest = b.binary("floor_div", b.tensor(dims.product(x.shape), DType.INT64), others)
    return b.where(b.compare("equal", shape, -1), rest, shape)


@table("Flatten")
def flatten(b: OnnxBuilder, x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == x.type.rank else axis_of(axis, x.type.rank)
    return b.reshape(x, (dims.product(x.shape[:axis]), dims.product(x.shape[axis:])))


@table("Squeeze")
def squeeze(b: OnnxBuilder, x: Value, axes: Value | None = None) -> Value:
    """Without axes, it drops each axis of size 1. A rank cannot depend on a size, so a free batch is then fixed."""
    dropped = axes_of(b.ints(axes, "axes"), x.type.rank) if axes else ()
    if not dropped:
        dropped = tuple(i for i, size in enumerate(x.shape) if dims.may_equal(size, 1))
        for size in (x.shape[i] for i in dropped if x.shape[i] != 1):
            require(size in b.batches, f"the rank of its output depends on whether {size} is 1; {SETTLE}")
            b.squeezed.setdefault(size, b.name)
    require(all(dims.may_equal(x.shape[i], 1) for i in dropped), f"axes {dropped} of {x.shape} are not of size 1")
    return b.reshape(x, (size for i, size in enumerate(x.shape) if i not in dropped))


@table("Unsqueeze")
def unsqueeze(b: OnnxBuilder, x: Value, axes: Value) -> Value:
    given = b.ints(axes, "axes")
    rank, sizes = x.type.rank + len(given), iter(x.shape)
    added = set(axes_of(given, rank))
    return b.reshape(x, (1 if i in added else next(sizes) for i in range(rank)))


@table("Transpose")
def transpose(b: OnnxBuilder, x: Value, *, perm: Ints | None = None) -> Value:
    return b.transpose(x, reversed(range(x.type.rank)) if perm is None else axes_of(perm, x.type.rank))


@table("Expand")
def expand(b: OnnxBuilder, x: Value, shape: Value) -> Value:
    return b.broadcast(x, broadcast(b.sizes_in(shape, "shape"), x.shape))


@table("Tile")
def tile(b: OnnxBuilder, x: Value, repeats: Value) -> Value:
    counts = b.sizes_in(repeats, "repeats")
    require(len(counts) == x.type.rank, "it needs a number of repeats for each axis")
    return tiled(b, x, counts)


@table("Concat")
def concat(b: OnnxBuilder, first: Value, *others: Value, axis: int) -> Value:
    axis = axis_of(axis, first.type.rank)
    joined = b.concat([x for x in (first, *others) if x.shape[axis] != 0] or [first], axis)
    return selection.with_short_sizes(b, joined)


@table("Split")
def split(
    b: OnnxBuilder, x: Value, split: Value | None = None, *, axis: int = 0, num_outputs: int | None = None
) -> list[Value]:
    axis, count = axis_of(axis, x.type.rank), len(b.wanted)
    require(num_outputs in (None, count), f"it has {count} outputs, not {num_outputs}")
    part = dims.ceil_div(x.shape[axis], count)
    lengths = b.sizes_in(split, "split") if split else ()
    return cut(b, x, axis, lengths or (part,) * (count - 1) + (x.shape[axis] - part * (count - 1),))


def cut(b: OnnxBuilder, x: Value, axis: int, lengths: Shape) -> list[Value]:
    *starts, total = accumulate(lengths, initial=0)
    require(dims.may_equal(total, x.shape[axis]), f"its parts add up to {total}, but the axis has {x.shape[axis]}")
    return [b.slice(x, axis, start, length) for start, length in zip(starts, lengths, strict=True)]


@table("Slice")
def slice_(
    b: OnnxBuilder, x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    chosen = axes_of(b.ints(axes, "axes") if axes else range(starts.type.size), x.type.rank)
    strides = b.ints(steps, "steps") if steps else (1,) * len(chosen)
    require(all(strides), "a step cannot be 0")
    firsts, lasts = b.known_sizes(starts), b.known_sizes(ends)
    if firsts is None or lasts is None:
        for i, (axis, step) in enumerate(zip(chosen, strides, strict=True)):
            x = selection.computed_slice(b, x, axis, b.pick(starts, 0, i), b.pick(ends, 0, i), step)
        return x
    ranges: list[tuple[Dim, Dim, int]] = [(0, size, 1) for size in x.shape]
    for axis, start, end, step in zip(chosen, firsts, lasts, strides, strict=True):
        size = x.shape[axis]
        first = _position(start, size, 0, size - (step < 0))
        stop = _position(end, size, -(step < 0), size - (step < 0))
        length = dims.maximum(dims.ceil_div(stop - first if step > 0 else first - stop, abs(step)), 0)
        ranges[axis] = (0, 0, 1) if length == 0 else (first, length, 1 if length == 1 else step)
    if ranges == [(0, size, 1) for size in x.shape]:
        return x
    return b(ops.Slice(*zip(*ranges, strict=True)), x)


def _position(index: Dim, size: Dim, low: Dim, high: Dim) -> Dim:
    """An index counted from the start, and held to `low..high`."""
    if isinstance(index, int) and abs(index) >= _OPEN_END:
        return high if index > 0 else low
    if dims.at_most(index, -1):
        return dims.minimum(dims.maximum(index + size, low), high)
    if dims.at_most(0, index):
        return dims.minimum(index, high)
    negative = dims.minimum(dims.maximum(-index, 0), 1)
    return dims.minimum(dims.maximum(index + negative * size, low), high)


@table("Pad")
def pad(
    b: OnnxBuilder,
    x: Value,
    pads: Value,
    value: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
) -> Value:
    rank, amounts = x.type.rank, b.known_sizes(pads)
    if amounts is None:  # An amount may be negative, and a size may not.
        more, less = (b.sizes_in(b.binary("maximum", side, 0), "padding") for side in (pads, b.unary("neg", pads)))
        amounts = tuple(first - second for first, second in zip(more, less, strict=True))
    chosen = axes_of(b.ints(axes, "axes") if axes else range(rank), rank)
    require(len(amounts) == 2 * len(chosen), f"it has {len(amounts)} amounts for {len(chosen)} axes")
    before, after = (
        tuple(amounts[side + chosen.index(axis)] if axis in chosen else 0 for axis in range(rank))
        for side in (0, len(chosen))
    )
    kind = choice("mode", mode, {name: ops.PadMode(name) for name in ("constant", "reflect", "edge", "wrap")})
    if value is None or value.shape == (0,) or kind is not ops.PadMode.CONSTANT:
        return padded(b, x, before, after, kind)
    if value.is_constant and float(fill := b.number(value, "value")) == fill:
        return padded(b, x, before, after, kind, float(fill))
    inside = padded(b, b.broadcast(b.constant(True), x.shape), before, after)
    return b.where(inside, padded(b, x, before, after), b.cast(b.reshape(value, ()), x.type.real.dtype))


def padded(
    b: OnnxBuilder,
    x: Value,
    before: Shape,
    after: Shape,
    mode: ops.PadMode = ops.PadMode.CONSTANT,
    fill: float = 0.0,
) -> Value:
    """A negative amount crops, before the rest pads."""
    for axis, size in enumerate(x.shape):
        head, tail = dims.maximum(-before[axis], 0), dims.maximum(-after[axis], 0)
        x = b.slice(x, axis, head, size - head - tail)
    before, after = (tuple(dims.maximum(amount, 0) for amount in side) for side in (before, after))
    return x if all(amount == 0 for amount in before + after) else b(ops.Pad(before, after, mode, fill), x)


@table("DepthToSpace")
def depth_to_space(b: OnnxBuilder, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, height, width = x.shape
    require(blocksize >= 1, "its block size must be positive")
    block, depth = (blocksize, blocksize), channels // blocksize**2
    parts, order = choice(
        "mode", mode, {"DCR": ((*block, depth), (0, 3, 4, 1, 5, 2)), "CRD": ((depth, *block), (0, 1, 4, 2, 5, 3))}
    )
    blocks = b.transpose(b.reshape(x, (batch, *parts, height, width)), order)
    return b.reshape(blocks, (batch, depth, height * blocksize, width * blocksize))


@table("SpaceToDepth")
def space_to_depth(b: OnnxBuilder, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, height, width = x.shape
    require(blocksize >= 1, "its block size must be positive")
    rows, columns = height // blocksize, width // blocksize
    order = choice("mode", mode, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)})
    blocks = b.transpose(b.reshape(x, (batch, channels, rows, blocksize, columns, blocksize)), order)
    return b.reshape(blocks, (batch, channels * blocksize**2, rows, columns))


@table("ReverseSequence")
def reverse_sequence(b: OnnxBuilder, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    require({batch_axis, time_axis} == {0, 1}, "its batch and time axes must be the first two")
    return reversed_sequences(b, x, lengths, batch_axis, time_axis)
