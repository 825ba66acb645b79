"""Making tensors, and moving their elements by rules that are known before the model runs."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from pocketgraph.converter.formats.arranging import frames, tiled
from pocketgraph.converter.formats.pytorch.builder import CONVERTERS, FxBuilder, axis_of, converts, known, replaced
from pocketgraph.converter.formats.pytorch.elementwise import scaled
from pocketgraph.converter.formats.pytorch.tensors import Untranslatable, constant_of
from pocketgraph.schema import dims, ops, selection
from pocketgraph.schema.builder import Operand
from pocketgraph.schema.dims import Dim, Shape
from pocketgraph.schema.graph import Value
from pocketgraph.schema.types import DType


@converts("clone", "alias", "detach", "lift_fresh_copy", "_to_copy", "alias_copy")
def _copy(g: FxBuilder, x: Value) -> Value:
    return g.tensor(x)


@converts("view", "_unsafe_view", "view_copy", "squeeze", "squeeze.dim", "squeeze.dims", "unsqueeze")
def _reshape(g: FxBuilder, x: Value, *_: Any) -> Value:
    return g.reshape(x, g.shape)


@converts("expand", "expand_copy")
def _expand(g: FxBuilder, x: Value, sizes: Shape, implicit: bool) -> Value:
    return g.broadcast(x, g.shape)


@converts("copy", "fill.Scalar", "fill.Tensor", "full", "full_like")
def _fill(g: FxBuilder, _: Any, source: Operand) -> Value:
    source = g.tensor(source)
    return g.broadcast(g.reshape(source, source.shape[max(source.type.rank - len(g.shape), 0) :]), g.shape)


@converts("empty.memory_format", "empty_strided", "empty_permuted", "empty_like")
def _empty(g: FxBuilder, *_: Any) -> Value:
    return g.filled(g.shape, 0)


@converts("scalar_tensor")
def _scalar(g: FxBuilder, number: Operand) -> Value:
    return g.tensor(number)


@converts("arange.start_step")
def _arange(g: FxBuilder, start: Operand, end: Operand, step: Operand) -> Value:
    if g.sizes.knows(*g.result.shape):
        (length,) = g.shape
    else:
        length = selection.range_length(g, g.tensor(start), g.tensor(end), g.tensor(step))
    if isinstance(length, int) and isinstance(start, int | float) and isinstance(step, int | float):
        return g.constant((start + np.arange(length) * step).astype(g.dtype.numpy))
    steps = scaled(g, g(ops.Arange(length)), step)
    return steps if start == 0 else g.promoted("add", steps, start)


@converts(*(f"{name}_window{form}" for name in ("hann", "hamming", "blackman") for form in ("", ".periodic")))
@converts("tril_indices", "triu_indices")
def _table(g: FxBuilder, *args: Operand) -> Value:
    """PyTorch computes these, as they depend on no tensor."""
    return constant_of(g.node.target(*(known(x, "size") for x in args), dtype=g.result.dtype))


@converts("permute", "permute_copy")
def _permute(g: FxBuilder, x: Value, order: Sequence[int]) -> Value:
    return g.transpose(x, (axis % len(order) for axis in order))


@converts("cat")
def _cat(g: FxBuilder, parts: Sequence[Value], dim: int) -> Value:
    rank = g.result.ndim  # A tensor of shape (0,) joins tensors of any rank.
    return g.concat([g.tensor(part) for part in parts if part.type.rank == rank], dim % rank)


@converts("split_with_sizes", "split_with_sizes_copy")
def _split(g: FxBuilder, x: Value, lengths: Sequence[Dim | Value], dim: int) -> list[Value]:
    parts = []
    start: Dim = 0
    for length in (g.bind(each) if isinstance(each, Value) else each for each in lengths):
        parts.append(g.slice(x, axis_of(x, dim), start, length))
        start += length
    return parts


def window_corner(g: FxBuilder, x: Value, axis: int, start: Operand) -> Value:
    """The corner of a window that begins at `start` along one axis, which may count from the end."""
    start = g.tensor(start, DType.INT64)
    start = g.where(g.compare("less", start, 0), g.plus(start, x.shape[axis]), start)
    return g.times(start, g.constant(np.eye(x.type.rank, dtype=np.int64)[axis]))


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
def _slice(g: FxBuilder, x: Value, dim: int, start: Dim | Value | None, end: Any, step: int) -> Value:
    axis, step = axis_of(x, dim), int(known(step, "step"))
    size, is_sized = x.shape[axis], g.sizes.knows(*g.result.shape)
    if isinstance(start, Value) and step == 1 and is_sized:
        return g(ops.DynamicSlice(g.shape), x, window_corner(g, x, axis, start))
    if isinstance(start, Value) or (isinstance(end, Value) and not is_sized):
        begin, finish = g.tensor(start or 0, DType.INT64), g.tensor(size if end is None else end, DType.INT64)
        return selection.computed_slice(g, x, axis, begin, finish, step)
    first = _first(size, start)
    if is_sized:
        return g.slice(x, axis, first, g.shape[axis], step)
    stop = size if end is None else _first(size, end)
    return g.slice(x, axis, first, dims.ceil_div(dims.maximum(stop - first, 0), step), step)


def _size(size: Dim | Value | None) -> Dim | None:
    if isinstance(size, Value):
        raise Untranslatable("with a position that depends on data")
    return size


@converts("select.int", "select_copy.int")
def _select(g: FxBuilder, x: Value, dim: int, index: Dim | Value) -> Value:
    axis = axis_of(x, dim)
    if isinstance(index, Value):
        return g(ops.Gather(axis), x, index)
    return g.pick(x, axis, _from_front(x.shape[axis], index))


@converts("slice_scatter")
def _slice_scatter(
    g: FxBuilder, x: Value, part: Value, dim: int, start: Dim | Value | None, end: Any, step: int
) -> Value:
    axis, part = axis_of(x, dim), g.tensor(part)
    if isinstance(start, Value) and step == 1:
        return g(ops.UpdateSlice(), x, part, window_corner(g, x, axis, start))
    first, length = _first(x.shape[axis], _size(start)), part.shape[axis]
    if step != 1:
        positions = g.plus(g.multiples(length, step), first)
        return g(ops.ScatterElements(axis), x, g.broadcast(g.along(positions, axis, x.type.rank), part.shape), part)
    before = [g.slice(x, axis, 0, first)] if first != 0 else []
    rest = x.shape[axis] - first - length
    return g.concat([*before, part, *([g.slice(x, axis, first + length, rest)] if rest != 0 else [])], axis)


@converts("select_scatter")
def _select_scatter(g: FxBuilder, x: Value, part: Value, dim: int, index: Dim | Value) -> Value:
    return _slice_scatter(g, x, g.reshape(part, replaced(x.shape, axis_of(x, dim), 1)), dim, index, None, 1)


@converts("flip")
def _flip(g: FxBuilder, x: Value, axes: Sequence[int]) -> Value:
    for axis in (axis_of(x, dim) for dim in axes if x.shape):
        x = g.flip(x, axis)
    return x


@converts("roll")
def _roll(g: FxBuilder, x: Value, shifts: Sequence[Dim], axes: Sequence[int]) -> Value:
    if not axes:
        return g.reshape(_roll(g, g.reshape(x, (-1,)), shifts, (0,)), x.shape)
    for shift, axis in zip(shifts, (axis_of(x, dim) for dim in axes), strict=True):
        size = x.shape[axis]
        if size != 0 and (wrapped := shift % size) != 0:
            x = g.concat([g.slice(x, axis, size - wrapped, wrapped), g.slice(x, axis, 0, size - wrapped)], axis)
    return x


@converts("repeat")
def _repeat(g: FxBuilder, x: Value, counts: Sequence[Dim | Value]) -> Value:
    x = g.reshape(x, (1,) * (len(counts) - x.type.rank) + x.shape)
    return tiled(g, x, tuple(g.bind(each) if isinstance(each, Value) else each for each in counts))


def _pad(mode: ops.PadMode, g: FxBuilder, x: Value, amounts: Sequence[Dim], value: Operand = 0) -> Value:
    """The amounts run from the last axis backwards. A negative one crops."""
    untouched = (0,) * (x.type.rank - len(amounts) // 2)
    before, after = ((*untouched, *amounts[side::2][::-1]) for side in range(2))
    grown_before, grown_after = (tuple(dims.maximum(amount, 0) for amount in side) for side in (before, after))
    x = g(ops.Pad(grown_before, grown_after, mode, float(np.asarray(known(value, "value")).astype(x.dtype.numpy))), x)
    if all(dims.at_most(0, amount) for amount in amounts):
        return x
    return g(ops.Slice(tuple(dims.maximum(-amount, 0) for amount in before), g.shape, (1,) * x.type.rank), x)


CONVERTERS["constant_pad_nd"] = partial(_pad, ops.PadMode.CONSTANT)
for _rank in (1, 2, 3):
    CONVERTERS[f"reflection_pad{_rank}d"] = partial(_pad, ops.PadMode.REFLECT)
    CONVERTERS[f"replication_pad{_rank}d"] = partial(_pad, ops.PadMode.EDGE)


@converts("pad")
def _pad_by_name(g: FxBuilder, x: Value, amounts: Sequence[Dim], mode: str, value: Operand | None) -> Value:
    if mode == "circular" and not all(dims.at_most(0, amount) for amount in amounts):
        raise Untranslatable("that is circular and crops")
    return _pad(ops.PadMode({"replicate": "edge", "circular": "wrap"}.get(mode, mode)), g, x, amounts, value or 0)


@converts("unfold", "unfold_copy")
def _unfold(g: FxBuilder, x: Value, dim: int, size: int, step: int) -> Value:
    if not x.shape:
        return g.slice(g.flatten(x), 0, 0, size)
    axis = axis_of(x, dim)
    return g.move_axis(frames(g, x, axis, size, step), axis + 1, -1)


def _strided(g: FxBuilder, flat: Value, offset: Dim, lengths: Sequence[Dim], strides: Sequence[Dim]) -> Value:
    """Elements from a last axis in which they lie `strides` apart."""
    positions = g.tensor(offset, DType.INT64)
    for length, stride in zip(lengths, strides, strict=True):
        positions = g.plus(g.reshape(positions, (*positions.shape, 1)), g.multiples(length, stride))
    return g(ops.Gather(flat.type.rank - 1), flat, positions)


@converts("diagonal", "diagonal_copy")
def _diagonal(g: FxBuilder, x: Value, offset: int, first: int, second: int) -> Value:
    axes = axis_of(x, first), axis_of(x, second)
    matrices = g.transpose(x, (*(axis for axis in range(x.type.rank) if axis not in axes), *axes))
    rows, columns = matrices.shape[-2:]
    flat = g.reshape(matrices, (*matrices.shape[:-2], rows * columns))
    length = dims.maximum(dims.minimum(rows + min(offset, 0), columns - max(offset, 0)), 0)
    return _strided(g, flat, offset if offset >= 0 else -offset * columns, [length], [columns + 1])


@converts("diagonal_scatter")
def _diagonal_scatter(g: FxBuilder, x: Value, source: Value, offset: int, first: int, second: int) -> Value:
    count = dims.product(x.shape)
    positions = _diagonal(g, g.reshape(g(ops.Arange(count)), x.shape), offset, first, second)
    return g.reshape(g(ops.ScatterElements(0), *map(g.flatten, (x, positions, g.tensor(source)))), x.shape)


@converts("as_strided", "as_strided_copy")
def _as_strided(g: FxBuilder, x: Value, shape: Shape, strides: Sequence[Dim], offset: Dim | None) -> Value:
    """Strides count in PyTorch's memory, so `x` must fill that, in some order of its axes."""
    example = g.node.args[0].meta["val"]
    order = example.dim_order()
    held = g.transpose(x, order)
    dense = all(
        size == 1 or g.sizes.dim(example.stride(axis)) == dims.product(held.shape[i + 1 :])
        for i, (axis, size) in enumerate(zip(order, held.shape, strict=True))
    )
    if not dense or g.sizes.dim(example.storage_offset()) != 0:
        raise Untranslatable("of a part of a tensor")
    return _strided(g, g.flatten(held), 0 if offset is None else offset, shape, strides)
