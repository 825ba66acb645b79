"""Indexing as in NumPy and PyTorch, and the functions that read or write at positions given by a tensor."""

from __future__ import annotations

from typing import Any

import numpy as np

from pocketgraph.converter.eager.core.symbolic import OutOfRange, SymbolicSize, as_axis, as_dim
from pocketgraph.converter.eager.core.tensor import Tensor, apply, is_traced, snapshot
from pocketgraph.converter.eager.core.views import apply_view, assign, positions, scattered
from pocketgraph.converter.eager.functions.counting import nonzero, slice_end
from pocketgraph.converter.eager.functions.creation import as_tensor, cast, eye
from pocketgraph.converter.eager.functions.movement import broadcast, movedim, reshaped, stack
from pocketgraph.converter.eager.functions.pointwise import where
from pocketgraph.schema import dims, ops
from pocketgraph.schema.dims import Dim
from pocketgraph.schema.errors import Error, require
from pocketgraph.schema.ops.base import broadcast as broadcast_shapes
from pocketgraph.schema.ops.base import same_shape
from pocketgraph.schema.types import DType

_INTEGERS = int, np.integer, SymbolicSize


def where_or_nonzero(condition: Tensor, input: Any = None, other: Any = None) -> Any:
    """`input` where `condition` holds, and `other` elsewhere. With `condition` alone, the indices where it holds."""
    return nonzero(condition, as_tuple=True) if input is None and other is None else where(condition, input, other)


def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    shape = broadcast_shapes(input._shape, mask._shape)
    return get_item(broadcast(input, shape), broadcast(mask, shape))


def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A view, as a slice of the two axes made one."""
    x = movedim(input, (dim1, dim2), (-2, -1))
    *batch, rows, columns = x.shape
    length = max(min(rows, columns - offset) if offset >= 0 else min(rows + offset, columns), 0)
    start = offset if offset >= 0 else -offset * columns
    return x.view(*batch, rows * columns)[..., start :: columns + 1][..., :length]


def diag(input: Tensor) -> Tensor:
    require(input.ndim in (1, 2), f"diag takes a vector or a matrix, not shape {input.shape}")
    return diagonal(input).clone() if input.ndim == 2 else where(eye(len(input), dtype=bool), input, False)


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype is DType.BOOL


def _items(x: Tensor, index: Any) -> list[Any]:
    """One item for each axis of `x` (an integer, a slice or an integer tensor), and None for each new axis."""
    if isinstance(index, list) and any(
        isinstance(item, slice | list | tuple) or getattr(item, "ndim", 0) for item in index
    ):
        raise Error("a nested list is an ambiguous index; give a tuple for several axes, or a tensor for one")
    given = [
        as_tensor(item, None if len(item) else DType.INT64) if isinstance(item, list | tuple | range) else item
        for item in (index if isinstance(index, tuple) else (index,))
    ]
    given = [as_tensor(item) if isinstance(item, np.ndarray) else item for item in given]
    used = sum(item.ndim if _is_mask(item) else item is not None and item is not ... for item in given)
    require(used <= x.ndim, f"a tensor of shape {x.shape} cannot take {used} indices")
    require(sum(item is ... for item in given) <= 1, "an index can hold only one ellipsis")
    items: list[Any] = []
    for item in given if any(item is ... for item in given) else [*given, ...]:
        if item is ...:
            items += [slice(None)] * (x.ndim - used)
        elif _is_mask(item) and item.ndim:
            axis = sum(earlier is not None for earlier in items)
            if not same_shape(item._shape, x._shape[axis : axis + item.ndim]):
                raise Error(f"a mask of shape {item.shape} does not fit a tensor of shape {x.shape} at axis {axis}")
            items += nonzero(item, as_tuple=True)
        elif isinstance(item, Tensor) and item.dtype.is_integer and item.dtype is not DType.UINT8:
            items.append(int(item) if not item.ndim and not is_traced(item) else as_indices(item))
        elif item is None or (isinstance(item, (slice, *_INTEGERS)) and not isinstance(item, bool)):
            items.append(item)
        else:
            kind = f"a tensor of {item.dtype}" if isinstance(item, Tensor) else type(item).__name__
            raise Error(f"cannot index with {kind}; use integers, slices, None, or tensors of int64 or bool")
    return items


def as_indices(x: Tensor) -> Tensor:
    require(x.dtype.is_integer, f"indices must be integers, not {x.dtype}; cast them with .long()")
    return x if x.dtype is DType.INT32 else cast(x, DType.INT64)


def _end(end: Any, size: Dim, step: int) -> Dim | None:
    if isinstance(end, Tensor) and is_traced(end):
        require(step > 0, "a slice with a computed end needs a positive step; flip the result instead")
        return slice_end(end, size)
    return None if end is None else as_dim(end)


def _range(item: Any, size: Dim) -> tuple[Dim, Dim, int]:
    """The start, length and step that an item takes of an axis."""
    if isinstance(item, Tensor):
        return 0, size, 1
    if isinstance(item, slice):
        step = 1 if item.step is None else int(as_dim(item.step))
        start, stop = (_end(end, size, step) for end in (item.start, item.stop))
        return *ops.Slice.extent(size, start, stop, step), step
    position = as_dim(item)
    if dims.at_most(size, position) or dims.at_most(position + 1, -size):
        raise OutOfRange(f"index {position} is out of range for an axis of {size}")
    return position + size if position < 0 else position, 1, 1


def _basic(x: Tensor, items: list[Any]) -> tuple[Tensor, dict[int, Tensor]]:
    """The view that the integers, slices and Nones select, and the tensors that remain, by their axis in it."""
    ranges = [_range(item, size) for item, size in zip((i for i in items if i is not None), x._shape, strict=True)]
    if ranges != [(0, size, 1) for size in x._shape]:
        x = apply_view(ops.Slice(*map(tuple, zip(*ranges, strict=True))), x)
    shape: list[Dim] = []
    tensors, sizes = {}, iter(x._shape)
    for item in items:
        size = 1 if item is None else next(sizes)
        if isinstance(item, Tensor):
            tensors[len(shape)] = item
        if not isinstance(item, _INTEGERS):
            shape.append(size)
    return x if tuple(shape) == x._shape else apply_view(ops.Reshape(tuple(shape)), x), tensors


def _advanced(x: Tensor, tensors: dict[int, Tensor]) -> Tensor:
    axes = list(tensors)
    if len(axes) == 1:
        return apply(ops.Gather(axes[0]), x, tensors[axes[0]])
    shape = broadcast_shapes(*(index._shape for index in tensors.values()))
    coordinates = stack([broadcast(cast(index, DType.INT64), shape) for index in tensors.values()], -1)
    result = apply(ops.GatherNd(), movedim(x, axes, range(len(axes))) if axes[-1] >= len(axes) else x, coordinates)
    if axes[0] == 0 or axes[-1] - axes[0] >= len(axes):  # Indices that are apart put their axes first.
        return result
    return snapshot(movedim(result, range(len(shape)), range(axes[0], axes[0] + len(shape))))


def get_item(x: Tensor, index: Any) -> Tensor:
    part, tensors = _basic(x, _items(x, index))
    return _advanced(part, tensors) if tensors else part


def _fitted(value: Any, shape: tuple[Dim, ...], dtype: DType) -> Tensor:
    tensor = as_tensor(value, dtype)
    extra = max(tensor.ndim - len(shape), 0)
    return broadcast(reshaped(tensor, tensor._shape[extra:]), shape)


def copy_(self: Tensor, source: Any) -> Tensor:
    assign(self, _fitted(source, self._shape, self.dtype))
    return self


def set_item(x: Tensor, index: Any, value: Any) -> None:
    value = as_tensor(value, x.dtype)
    if _is_mask(index) and index._shape == x._shape[: index.ndim] and value.ndim <= x.ndim - index.ndim:
        copy_(x, where(reshaped(index, index._shape + (1,) * (x.ndim - index.ndim)), value, snapshot(x)))
        return
    part, tensors = _basic(x, _items(x, index))
    if tensors:
        places = _advanced(positions(part), tensors)
        value = scattered(snapshot(part), places, _fitted(value, places._shape, x.dtype))
    copy_(part, value)


def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    return apply(ops.Gather(as_axis(dim, input.ndim)), input, reshaped(as_indices(index), (-1,)))


def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    return apply(ops.GatherElements(as_axis(dim, input.ndim)), input, as_indices(index))


def _scatter(x: Tensor, dim: int, index: Tensor, source: Any, combine: ops.Combine) -> Tensor:
    updates = as_tensor(source, x.dtype)
    if updates.ndim and updates._shape != index._shape:
        updates = apply(ops.Slice((0,) * index.ndim, index._shape, (1,) * index.ndim), updates)
    op = ops.ScatterElements(as_axis(dim, x.ndim), combine)
    return apply(op, x, as_indices(index), broadcast(updates, index._shape))


def scatter(input: Tensor, dim: int, index: Tensor, src: Any = None, *, value: Any = None) -> Tensor:
    return _scatter(input, dim, index, value if src is None else src, ops.Combine.REPLACE)


def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return _scatter(input, dim, index, src, ops.Combine.ADD)
