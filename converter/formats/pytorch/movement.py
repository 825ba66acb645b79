"""Making tensors, and moving their elements by rules that are known before the model runs."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from pocketgraph.converter.formats.pytorch.context import (
    CONVERTERS,
    Context,
    Operand,
    axis_of,
    converts,
    known,
    replaced,
)
from pocketgraph.converter.formats.pytorch.elementwise import scaled
from pocketgraph.converter.formats.pytorch.signal import frames
from pocketgraph.converter.formats.pytorch.tensors import Untranslatable, constant_of
from pocketgraph.schema import dims, ops
from pocketgraph.schema.dims import Dim, Shape
from pocketgraph.schema.graph import Value
from pocketgraph.schema.types import DType


@converts("clone", "alias", "detach", "lift_fresh_copy", "_to_copy", "alias_copy")
def _copy(c: Context, x: Value) -> Value:
    return c.tensor(x)


@converts("view", "_unsafe_view", "view_copy", "squeeze", "squeeze.dim", "squeeze.dims", "unsqueeze")
def _reshape(c: Context, x: Value, *_: Any) -> Value:
    return c.reshape(x, c.shape)


@converts("expand", "expand_copy")
def _expand(c: Context, x: Value, sizes: Shape, implicit: bool) -> Value:
    return c.broadcast(x, c.shape)


@converts("copy", "fill.Scalar", "fill.Tensor", "full", "full_like")
def _fill(c: Context, _: Any, source: Operand) -> Value:
    source = c.tensor(source)
    return c.broadcast(c.reshape(source, source.shape[max(source.type.rank - len(c.shape), 0) :]), c.shape)


@converts("empty.memory_format", "empty_strided", "empty_permuted", "empty_like")
def _empty(c: Context, *_: Any) -> Value:
    return c.full(c.shape, 0)


@converts("scalar_tensor")
def _scalar(c: Context, number: Operand) -> Value:
    return c.tensor(number)


@converts("arange.start_step")
def _arange(c: Context, start: Operand, end: Operand, step: Operand) -> Value:
    (length,) = c.shape
    if isinstance(length, int) and isinstance(start, int | float) and isinstance(step, int | float):
        return c.constant((start + np.arange(length) * step).astype(c.dtype.numpy))
    steps = scaled(c, c(ops.Arange(length)), step)
    return steps if start == 0 else c.binary("add", steps, start)


@converts(*(f"{name}_window{form}" for name in ("hann", "hamming", "blackman") for form in ("", ".periodic")))
@converts("tril_indices", "triu_indices")
def _table(c: Context, *args: Operand) -> Value:
    """PyTorch computes these, as they depend on no tensor."""
    return constant_of(c.node.target(*(known(x, "size") for x in args), dtype=c.result.dtype))


@converts("permute", "permute_copy")
def _permute(c: Context, x: Value, order: Sequence[int]) -> Value:
    return c.transpose(x, (axis % len(order) for axis in order))


@converts("cat")
def _cat(c: Context, parts: Sequence[Value], dim: int) -> Value:
    rank = len(c.shape)  # A tensor of shape (0,) joins tensors of any rank.
    return c.concat([c.tensor(part) for part in parts if part.type.rank == rank], dim % rank)


@converts("split_with_sizes", "split_with_sizes_copy")
def _split(c: Context, x: Value, lengths: Sequence[Dim], dim: int) -> list[Value]:
    parts = []
    start: Dim = 0
    for length in lengths:
        parts.append(c.slice(x, axis_of(x, dim), start, length))
        start += length
    return parts


def window_corner(c: Context, x: Value, axis: int, start: Operand) -> Value:
    """The corner of a window that begins at `start` along one axis, which may count from the end."""
    start = c.tensor(start, DType.INT64)
    start = c.where(c.compare("less", start, 0), c.binary("add", start, x.shape[axis], DType.INT64), start, DType.INT64)
    return c.binary("mul", start, c.constant(np.eye(x.type.rank, dtype=np.int64)[axis]), DType.INT64)


def _first(size: Dim, start: Dim | None) -> Dim:
    if start is None:
        return 0
    if dims.at_most(0, start):
        return dims.minimum(start, size)
    position = dims.maximum(_from_front(size, start), 0)
    return position if dims.at_most(start, 0) else dims.minimum(position, size)


def _from_front(size: Dim, index: Dim) -> Dim:
    """The factor of `size` is 1 where the index is negative and 0 elsewhere, also if that depends on a free size."""
    return index + size * dims.minimum(dims.maximum(-index, 0), 1)


@converts("slice.Tensor", "slice_copy.Tensor")
def _slice(c: Context, x: Value, dim: int, start: Dim | Value | None, end: Any, step: int) -> Value:
    axis = dim % len(c.shape)
    if isinstance(start, Value) and step == 1:
        return c(ops.DynamicSlice(c.shape), x, window_corner(c, x, axis, start))
    return c.slice(x, axis, _first(x.shape[axis], _size(start)), c.shape[axis], int(known(step, "step")))


def _size(size: Dim | Value | None) -> Dim | None:
    if isinstance(size, Value):
        raise Untranslatable("with a position that depends on data")
    return size


@converts("select.int", "select_copy.int")
def _select(c: Context, x: Value, dim: int, index: Dim | Value) -> Value:
    axis = axis_of(x, dim)
    if isinstance(index, Value):
        return c(ops.Gather(axis), x, index)
    return c.reshape(c.slice(x, axis, _from_front(x.shape[axis], index), 1), c.shape)


@converts("slice_scatter")
def _slice_scatter(
    c: Context, x: Value, part: Value, dim: int, start: Dim | Value | None, end: Any, step: int
) -> Value:
    axis, part = axis_of(x, dim), c.tensor(part)
    if isinstance(start, Value) and step == 1:
        return c(ops.UpdateSlice(), x, part, window_corner(c, x, axis, start))
    first, length = _first(x.shape[axis], _size(start)), part.shape[axis]
    if step != 1:
        positions = c.binary("add", c.binary("mul", c(ops.Arange(length)), step, DType.INT64), first, DType.INT64)
        along = c.reshape(positions, replaced((1,) * x.type.rank, axis, length))
        return c(ops.ScatterElements(axis), x, c.broadcast(along, part.shape), part)
    before = [c.slice(x, axis, 0, first)] if first != 0 else []
    rest = x.shape[axis] - first - length
    return c.concat([*before, part, *([c.slice(x, axis, first + length, rest)] if rest != 0 else [])], axis)


@converts("select_scatter")
def _select_scatter(c: Context, x: Value, part: Value, dim: int, index: Dim | Value) -> Value:
    return _slice_scatter(c, x, c.reshape(part, replaced(x.shape, axis_of(x, dim), 1)), dim, index, None, 1)


@converts("flip")
def _flip(c: Context, x: Value, axes: Sequence[int]) -> Value:
    for axis in (axis_of(x, dim) for dim in axes if x.shape):
        x = c.slice(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


@converts("roll")
def _roll(c: Context, x: Value, shifts: Sequence[Dim], axes: Sequence[int]) -> Value:
    if not axes:
        return c.reshape(_roll(c, c.reshape(x, (-1,)), shifts, (0,)), x.shape)
    for shift, axis in zip(shifts, (axis_of(x, dim) for dim in axes), strict=True):
        size = x.shape[axis]
        if size != 0 and (wrapped := shift % size) != 0:
            x = c.concat([c.slice(x, axis, size - wrapped, wrapped), c.slice(x, axis, 0, size - wrapped)], axis)
    return x


@converts("repeat")
def _repeat(c: Context, x: Value, counts: Sequence[Dim]) -> Value:
    x = c.reshape(x, (1,) * (len(counts) - x.type.rank) + x.shape)
    for axis, count in enumerate(counts):
        if count != 1:
            size, shape = x.shape[axis], x.shape
            copies = c.broadcast(c.reshape(x, replaced(shape, axis, 1, size)), replaced(shape, axis, count, size))
            x = c.reshape(copies, replaced(shape, axis, count * size))
    return x


def _pad(mode: ops.PadMode, c: Context, x: Value, amounts: Sequence[Dim], value: Operand = 0) -> Value:
    """The amounts run from the last axis backwards. A negative one crops."""
    untouched = (0,) * (x.type.rank - len(amounts) // 2)
    before, after = ((*untouched, *amounts[side::2][::-1]) for side in range(2))
    grown_before, grown_after = (tuple(dims.maximum(amount, 0) for amount in side) for side in (before, after))
    x = c(ops.Pad(grown_before, grown_after, mode, float(np.asarray(known(value, "value")).astype(x.dtype.numpy))), x)
    if all(dims.at_most(0, amount) for amount in amounts):
        return x
    return c(ops.Slice(tuple(dims.maximum(-amount, 0) for amount in before), c.shape, (1,) * x.type.rank), x)


CONVERTERS["constant_pad_nd"] = partial(_pad, ops.PadMode.CONSTANT)
for _rank in (1, 2, 3):
    CONVERTERS[f"reflection_pad{_rank}d"] = partial(_pad, ops.PadMode.REFLECT)
    CONVERTERS[f"replication_pad{_rank}d"] = partial(_pad, ops.PadMode.EDGE)


@converts("pad")
def _pad_by_name(c: Context, x: Value, amounts: Sequence[Dim], mode: str, value: Operand | None) -> Value:
    if mode == "circular" and not all(dims.at_most(0, amount) for amount in amounts):
        raise Untranslatable("that is circular and crops")
    return _pad(ops.PadMode({"replicate": "edge", "circular": "wrap"}.get(mode, mode)), c, x, amounts, value or 0)


@converts("unfold", "unfold_copy")
def _unfold(c: Context, x: Value, dim: int, size: int, step: int) -> Value:
    return frames(c, x, axis_of(x, dim), size, step) if x.shape else c.slice(c.reshape(x, (1,)), 0, 0, size)


def _strided(c: Context, flat: Value, offset: Dim, lengths: Sequence[Dim], strides: Sequence[Dim]) -> Value:
    """Elements from a last axis in which they lie `strides` apart."""
    positions = c.tensor(offset, DType.INT64)
    for length, stride in zip(lengths, strides, strict=True):
        steps = c.binary("mul", c(ops.Arange(length)), stride, DType.INT64)
        positions = c(ops.ADD, c.reshape(positions, (*positions.shape, 1)), steps)
    return c(ops.Gather(flat.type.rank - 1), flat, positions)


@converts("diagonal", "diagonal_copy")
def _diagonal(c: Context, x: Value, offset: int, first: int, second: int) -> Value:
    axes = axis_of(x, first), axis_of(x, second)
    matrices = c.transpose(x, (*(axis for axis in range(x.type.rank) if axis not in axes), *axes))
    rows, columns = matrices.shape[-2:]
    flat = c.reshape(matrices, (*matrices.shape[:-2], rows * columns))
    length = dims.maximum(dims.minimum(rows + min(offset, 0), columns - max(offset, 0)), 0)
    return _strided(c, flat, offset if offset >= 0 else -offset * columns, [length], [columns + 1])


@converts("diagonal_scatter")
def _diagonal_scatter(c: Context, x: Value, source: Value, offset: int, first: int, second: int) -> Value:
    count = dims.product(x.shape)
    positions = _diagonal(c, c.reshape(c(ops.Arange(count)), x.shape), offset, first, second)
    flat = (c.reshape(part, (dims.product(part.shape),)) for part in (x, positions, c.tensor(source)))
    return c.reshape(c(ops.ScatterElements(0), *flat), x.shape)


@converts("as_strided", "as_strided_copy")
def _as_strided(c: Context, x: Value, shape: Shape, strides: Sequence[Dim], offset: Dim | None) -> Value:
    """Strides count in PyTorch's memory, so `x` must fill that, in some order of its axes."""
    example = c.node.args[0].meta["val"]
    order = example.dim_order()
    held = c.transpose(x, order)
    dense = all(
        size == 1 or c.sizes.dim(example.stride(axis)) == dims.product(held.shape[i + 1 :])
        for i, (axis, size) in enumerate(zip(order, held.shape, strict=True))
    )
    if not dense or c.sizes.dim(example.storage_offset()) != 0:
        raise Untranslatable("of a part of a tensor")
    return _strided(c, c.reshape(held, (dims.product(x.shape),)), 0 if offset is None else offset, shape, strides)
