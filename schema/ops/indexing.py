"""Ops that take their positions from a tensor. A negative index counts from the end; one out of range is an error."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import StrEnum, auto

import numpy as np

from pocketgraph.schema import dims
from pocketgraph.schema.dims import Shape
from pocketgraph.schema.errors import Error, require
from pocketgraph.schema.op import Op
from pocketgraph.schema.ops.base import (
    check_axis,
    check_indices,
    check_rank,
    check_shape,
    check_sizes,
    common_dtype,
    same_shape,
)
from pocketgraph.schema.ops.families import (
    AlongAxis,
)
from pocketgraph.schema.types import Array, TensorType


class OutOfRange(Error):
    """An index, which for every op here is in its second input, lies outside the axis."""


def in_range(indices: Array, size: int) -> Array:
    if indices.size and not (-size <= indices.min() and indices.max() < size):
        wrong = indices.max() if indices.max() >= size else indices.min()
        raise OutOfRange(f"index {wrong} is out of range for an axis of {size}")
    return indices


@dataclass(frozen=True)
class Gather(AlongAxis):
    """`numpy.take`: the axis is replaced by the axes of the indices. An embedding is a gather on axis 0."""

    axis: int = 0

    moved_inputs = slice(1)
    rearranges = reads_part = True

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        check_axis(self.axis, x)
        check_indices(indices)
        return x.with_shape(x.shape[: self.axis] + indices.shape + x.shape[self.axis + 1 :])

    def compute(self, x: Array, indices: Array) -> Array:
        return np.take(x, in_range(indices, x.shape[self.axis]), self.axis)


def _check_elements(axis: int, x: TensorType, indices: TensorType) -> None:
    check_axis(axis, x)
    check_indices(indices)
    check_rank("index tensor", indices, x.rank)
    if any(i != axis and dims.at_most(x.shape[i] + 1, size) for i, size in enumerate(indices.shape)):
        raise Error(f"indices of shape {indices.shape} reach outside a tensor of shape {x.shape}")


def _element_index(axis: int, x: Array, indices: Array) -> tuple[Array, ...]:
    grid = np.indices(indices.shape, sparse=True)
    return (*grid[:axis], in_range(indices, x.shape[axis]), *grid[axis + 1 :])


@dataclass(frozen=True)
class GatherElements(Op):
    """`torch.gather`: the output has the shape of the indices."""

    axis: int

    moved_inputs = slice(1)
    rearranges = reads_part = True

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        _check_elements(self.axis, x, indices)
        return x.with_shape(indices.shape)

    def compute(self, x: Array, indices: Array) -> Array:
        return x[_element_index(self.axis, x, indices)]


def _nd_shape(x: TensorType, indices: TensorType, batch_axes: int) -> Shape:
    check_indices(indices)
    require(batch_axes >= 0, "the number of batch axes is negative")
    check_rank("index tensor", indices, batch_axes + 1, math.inf)
    depth = int(indices.shape[-1])
    if not 0 < depth <= x.rank - batch_axes or not same_shape(x.shape[:batch_axes], indices.shape[:batch_axes]):
        raise Error(f"indices of shape {indices.shape} do not fit a tensor of shape {x.shape}")
    return indices.shape[:-1] + x.shape[batch_axes + depth :]


def _nd_index(x: Array, indices: Array, batch_axes: int) -> tuple[Array, ...]:
    batch = np.indices(indices.shape[:-1], sparse=True)[:batch_axes]
    return (*batch, *(in_range(indices[..., i], x.shape[batch_axes + i]) for i in range(indices.shape[-1])))


@dataclass(frozen=True)
class GatherNd(Op):
    """The last axis of the indices holds coordinates in the leading axes of `x`, after those that the two share."""

    batch_axes: int = 0

    moved_inputs = slice(1)
    rearranges = reads_part = True

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        return x.with_shape(_nd_shape(x, indices, self.batch_axes))

    def compute(self, x: Array, indices: Array) -> Array:
        return x[_nd_index(x, indices, self.batch_axes)]


class Combine(StrEnum):
    """What a scatter does with the element that is there already."""

    REPLACE = auto()
    ADD = auto()
    MULTIPLY = auto()
    MAXIMUM = auto()
    MINIMUM = auto()


def _scatter(x: Array, index: tuple[Array, ...], updates: Array, combine: Combine) -> Array:
    result = x.copy()
    if combine is Combine.REPLACE:
        result[index] = updates
    else:
        getattr(np, combine).at(result, index, updates)
    return result


@dataclass(frozen=True)
class ScatterElements(Op):
    """A copy of `x` with `updates` at the positions that `GatherElements` would read."""

    axis: int
    combine: Combine = Combine.REPLACE

    @property
    def linear(self) -> bool:
        return self.combine in (Combine.REPLACE, Combine.ADD)

    def infer(self, x: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        _check_elements(self.axis, x, indices)
        check_shape("update", updates, indices.shape)
        return TensorType(common_dtype(x, updates), x.shape)

    def compute(self, x: Array, indices: Array, updates: Array) -> Array:
        return _scatter(x, _element_index(self.axis, x, indices), updates, self.combine)


@dataclass(frozen=True)
class ScatterNd(Op):
    """A copy of `x` with `updates` at the positions that `GatherNd` would read."""

    combine: Combine = Combine.REPLACE

    @property
    def linear(self) -> bool:
        return self.combine in (Combine.REPLACE, Combine.ADD)

    def infer(self, x: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        check_shape("update", updates, _nd_shape(x, indices, 0))
        return TensorType(common_dtype(x, updates), x.shape)

    def compute(self, x: Array, indices: Array, updates: Array) -> Array:
        return _scatter(x, _nd_index(x, indices, 0), updates, self.combine)


def _check_window(x: TensorType, starts: TensorType, shape: Shape) -> None:
    check_indices(starts)
    check_shape("start", starts, (x.rank,))
    if len(shape) != x.rank or any(dims.at_most(size + 1, part) for size, part in zip(x.shape, shape, strict=True)):
        raise Error(f"a window of shape {shape} does not fit in {x.shape}")


def _window(x: Array, starts: Array, shape: tuple[int, ...]) -> tuple[slice, ...]:
    firsts = (min(max(int(start), 0), size - part) for start, size, part in zip(starts, x.shape, shape, strict=True))
    return tuple(slice(first, first + part) for first, part in zip(firsts, shape, strict=True))


@dataclass(frozen=True)
class DynamicSlice(Op):
    """The window of `shape` whose corner is the vector `starts`, moved as little as needed to lie inside `x`."""

    shape: Shape

    moved_inputs = slice(1)
    rearranges = reads_part = True

    def infer(self, x: TensorType, starts: TensorType) -> TensorType:
        _check_window(x, starts, check_sizes(self.shape))
        return x.with_shape(self.shape)

    def compute(self, x: Array, starts: Array) -> Array:
        return x[_window(x, starts, dims.static(self.shape))]


@dataclass(frozen=True)
class UpdateSlice(Op):
    """A copy of `x` with `update` in the window that `DynamicSlice` would read. Key-value caches are written so."""

    moved_inputs = slice(2)
    rearranges = True

    def infer(self, x: TensorType, update: TensorType, starts: TensorType) -> TensorType:
        _check_window(x, starts, update.shape)
        return TensorType(common_dtype(x, update), x.shape)

    def compute(self, x: Array, update: Array, starts: Array) -> Array:
        result = x.copy()
        result[_window(x, starts, update.shape)] = update
        return result
