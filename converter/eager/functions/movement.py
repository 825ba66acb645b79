"""Functions that rearrange elements. Those that give views in PyTorch give views here."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pocketgraph.converter.eager.core.symbolic import as_axis, as_dim, as_shape, numpy_spelling, shown
from pocketgraph.converter.eager.core.tensor import Tensor, apply
from pocketgraph.converter.eager.core.views import apply_view
from pocketgraph.converter.eager.functions.counting import repeated_positions
from pocketgraph.converter.eager.functions.creation import arange, as_tensor
from pocketgraph.converter.eager.functions.pointwise import clone, promoted, where
from pocketgraph.schema import ops
from pocketgraph.schema.dims import Dim, Shape, ceil_div, minimum, product
from pocketgraph.schema.errors import Error, require


def numel(input: Tensor) -> int:
    count: int = shown(product(input._shape))
    return count


def is_contiguous(input: Tensor) -> bool:
    """Whether PyTorch would hold these elements in one row-major run. It decides whether `reshape` gives a view."""
    shape = () if input._base is None else input._root()._shape
    for op in input._path:
        if isinstance(op, ops.Transpose):
            wide = [axis for axis in op.permutation if shape[axis] != 1]
            in_order, shape = wide == sorted(wide), tuple(shape[axis] for axis in op.permutation)
        elif isinstance(op, ops.Slice):
            first = next((axis for axis, size in enumerate(op.shape) if size != 1), len(shape))
            in_order, shape = op.shape[first + 1 :] == shape[first + 1 :] and set(op.steps[first:]) <= {1}, op.shape
        elif isinstance(op, ops.Reshape | ops.Broadcast):
            in_order, shape = product(op.shape) == product(shape), op.shape
        if not in_order:
            return False
    return True


def contiguous(input: Tensor) -> Tensor:
    return input if is_contiguous(input) else clone(input)


def view(input: Tensor, *shape: Any) -> Tensor:
    return apply_view(ops.Reshape.to(as_shape(shape), source=input._shape), input)


def reshape(input: Tensor, *shape: Any) -> Tensor:
    op = ops.Reshape.to(as_shape(shape), source=input._shape)
    only_units_move = [size for size in op.shape if size != 1] == [size for size in input._shape if size != 1]
    return apply_view(op, input) if only_units_move or is_contiguous(input) else apply(op, input)


def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    shape, first, last = input._shape, as_axis(start_dim, input.ndim), as_axis(end_dim, input.ndim)
    require(first <= last, "flatten's start_dim comes after its end_dim")
    return reshape(input, (*shape[:first], product(shape[first : last + 1]), *shape[last + 1 :]))


def unflatten(input: Tensor, dim: int, sizes: Sequence[Any]) -> Tensor:
    shape, axis = input._shape, as_axis(dim, input.ndim)
    parts = ops.Reshape.to(as_shape([sizes]), source=(shape[axis],)).shape
    return view(input, (*shape[:axis], *parts, *shape[axis + 1 :]))


def unsqueeze(input: Tensor, dim: int) -> Tensor:
    shape, axis = input._shape, as_axis(dim, input.ndim + 1)
    return apply_view(ops.Reshape((*shape[:axis], 1, *shape[axis:])), input)


def as_axes(dim: int | Sequence[int] | None, rank: int) -> tuple[int, ...]:
    """The axes meant by one `dim`, several, or None for all."""
    if dim is None:
        return tuple(range(rank))
    axes = tuple(as_axis(each, rank) for each in (dim if isinstance(dim, Sequence) else [dim]))
    return axes if rank else ()


@numpy_spelling
def squeeze(input: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    axes = as_axes(dim, input.ndim)
    return view(input, [size for axis, size in enumerate(input.shape) if axis not in axes or size != 1])


def permute(input: Tensor, *dims: Any) -> Tensor:
    order = dims[0] if len(dims) == 1 and isinstance(dims[0], Sequence) else dims
    return apply_view(ops.Transpose(tuple(as_axis(dim, input.ndim) for dim in order)), input)


def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    a, b = as_axis(dim0, input.ndim), as_axis(dim1, input.ndim)
    return permute(input, [{a: b, b: a}.get(axis, axis) for axis in range(input.ndim)])


def t(input: Tensor) -> Tensor:
    require(input.ndim <= 2, "t() takes at most two axes; use transpose or permute")
    return transpose(input, 0, -1)


def movedim(input: Tensor, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    sources, destinations = as_axes(source, input.ndim), as_axes(destination, input.ndim)
    order = [axis for axis in range(input.ndim) if axis not in sources]
    for place, axis in sorted(zip(destinations, sources, strict=True)):
        order.insert(place, axis)
    return permute(input, order)


def expand(input: Tensor, *sizes: Any) -> Tensor:
    shape = as_shape(sizes)
    kept = (-1,) * (len(shape) - input.ndim) + input._shape
    require(len(shape) == len(kept), f"a tensor of shape {input.shape} cannot expand to {shape}")
    return apply_view(
        ops.Broadcast(tuple(old if new == -1 else new for old, new in zip(kept, shape, strict=True))), input
    )


broadcast_to = expand


def broadcast(x: Tensor, shape: Shape) -> Tensor:
    return x if x._shape == shape else apply(ops.Broadcast(shape), x)


def reshaped(x: Tensor, shape: Shape) -> Tensor:
    """A reshape that is no view, and no op at all where nothing changes."""
    return x if x._shape == shape else apply(ops.Reshape.to(shape, source=x._shape), x)


def repeat(input: Tensor, *sizes: Any) -> Tensor:
    counts = as_shape(sizes)
    require(len(counts) >= input.ndim, f"repeat needs a count for each of the {input.ndim} axes")
    x = reshaped(input, (1,) * (len(counts) - input.ndim) + input._shape)
    for axis, count in enumerate(counts):
        if count != 1:
            x = _stretched(x, axis, count, inner=False)
    return clone(x)


def tile(input: Tensor, *dims: Any) -> Tensor:
    counts = as_shape(dims)
    return repeat(input, (1,) * (input.ndim - len(counts)) + counts)


def _stretched(x: Tensor, axis: int, count: Dim, inner: bool) -> Tensor:
    """Repeat each element along an axis, or the axis as a whole."""
    shape, place = x._shape, axis + inner
    wide = broadcast(reshaped(x, (*shape[:place], 1, *shape[place:])), (*shape[:place], count, *shape[place:]))
    return apply(ops.Reshape((*shape[:axis], shape[axis] * count, *shape[axis + 1 :])), wide)


def repeat_interleave(input: Tensor, repeats: Any, dim: int | None = None) -> Tensor:
    x, axis = (flatten(input), 0) if dim is None else (input, as_axis(dim, input.ndim))
    if isinstance(repeats, Tensor):
        return apply(ops.Gather(axis), x, repeated_positions(broadcast(repeats, (x._shape[axis],))))
    return _stretched(x, axis, as_dim(repeats), inner=True)


def narrow(input: Tensor, dim: int, start: Any, length: Any) -> Tensor:
    axis, first = as_axis(dim, input.ndim), as_dim(start)
    first = first + input._shape[axis] if isinstance(first, int) and first < 0 else first
    return apply_view(ops.Slice.along(input._shape, axis, first, as_dim(length)), input)


def select(input: Tensor, dim: int, index: Any) -> Tensor:
    return squeeze(narrow(input, dim, index, 1), dim)


def split(tensor: Tensor, split_size_or_sections: Any, dim: int = 0) -> tuple[Tensor, ...]:
    total = tensor._shape[as_axis(dim, tensor.ndim)]
    if isinstance(split_size_or_sections, Sequence):
        lengths = list(map(as_dim, split_size_or_sections))
        if sum(lengths) != total:
            raise Error(f"the sections {lengths} do not add up to the {total} of dim {dim}")
    else:
        length = as_dim(split_size_or_sections)
        require(length > 0, "split needs a size above 0")
        count = shown(ceil_div(total, length)) or 1
        lengths = [minimum(length, total - i * length) for i in range(count)]
    return tuple(narrow(tensor, dim, sum(lengths[:i]), length) for i, length in enumerate(lengths))


def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    require(chunks > 0, "chunk needs a count above 0")
    return split(input, ceil_div(input._shape[as_axis(dim, input.ndim)], chunks), dim)


def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    require(input.ndim, "a scalar tensor has no parts")
    return tuple(select(input, dim, i) for i in range(input.size(dim)))


@numpy_spelling
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    require(len(tensors), "there are no tensors to join")
    parts = promoted(*tensors)
    parts = [part for part in parts if part._shape != (0,)] or parts
    axis = as_axis(dim, parts[0].ndim)
    return clone(parts[0]) if len(parts) == 1 else apply(ops.Concat(axis), *parts)


@numpy_spelling
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return cat([unsqueeze(as_tensor(x), dim) for x in tensors], dim)


def flip(input: Tensor, *sizes: Any, dims: Sequence[int] = ()) -> Tensor:
    axes = as_axes([*map(int, as_shape(sizes)), *dims], input.ndim)
    starts = tuple(size - 1 if axis in axes else 0 for axis, size in enumerate(input._shape))
    return apply(ops.Slice(starts, input._shape, tuple(-1 if i in axes else 1 for i in range(input.ndim))), input)


def roll(input: Tensor, shifts: int | Sequence[int], dims: int | Sequence[int] | None = None) -> Tensor:
    if dims is None:
        return reshaped(roll(flatten(input), shifts, 0), input._shape)
    x = input
    for shift, axis in zip(as_shape([shifts]), as_axes(dims, input.ndim), strict=True):
        size = x._shape[axis]
        if size != 0 and (tail := shift % size) != 0:
            x = cat([narrow(x, axis, size - tail, tail), narrow(x, axis, 0, size - tail)], axis)
    return clone(x)


def meshgrid(*tensors: Any, indexing: str = "ij") -> tuple[Tensor, ...]:
    vectors = tensors[0] if len(tensors) == 1 and isinstance(tensors[0], Sequence) else tensors
    require(indexing in ("ij", "xy"), 'meshgrid\'s indexing is "ij" or "xy"')
    shape = tuple(as_dim(numel(vector)) for vector in vectors)
    grids = [expand(view(v, (-1,) + (1,) * (len(shape) - i - 1)), shape) for i, v in enumerate(vectors)]
    return tuple(transpose(grid, 0, 1) if indexing == "xy" and len(shape) > 1 else grid for grid in grids)


def _diagonals(x: Tensor) -> Tensor:
    require(x.ndim >= 2, "a triangle needs at least two axes")
    return arange(x.shape[-1]) - unsqueeze(arange(x.shape[-2]), 1)


def tril(input: Tensor, diagonal: Any = 0) -> Tensor:
    return where(_diagonals(input) <= diagonal, input, False)


def triu(input: Tensor, diagonal: Any = 0) -> Tensor:
    return where(_diagonals(input) >= diagonal, input, False)
