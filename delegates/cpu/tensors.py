"""Strided views of buffers. Reshapes, transposes, slices and broadcasts are views until a kernel needs otherwise."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from pocketgraph.delegates.cpu.calls import Buffer, Home, Operand
from pocketgraph.schema.types import Array, DType

Sizes = tuple[int, ...]


@lru_cache(1024)
def dense_strides(shape: Sizes) -> Sizes:
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= size
    return tuple(reversed(strides))


def with_last(axis: int, rank: int) -> list[int]:
    """The permutation that swaps an axis with the last. It is its own inverse."""
    order = list(range(rank))
    order[axis], order[-1] = order[-1], order[axis]
    return order


def merge_axes(shape: Sizes, views: Sequence[Sizes]) -> tuple[Sizes, list[Sizes]]:
    """The same walk over the fewest axes, for tensors of one shape with these strides."""
    sizes: list[int] = []
    strides: list[Sizes] = []
    for size, steps in zip(shape, zip(*views, strict=True), strict=True):
        if size == 1:
            continue
        if strides and all(outer == inner * size for outer, inner in zip(strides[-1], steps, strict=True)):
            sizes[-1] *= size
            strides[-1] = steps
        else:
            sizes.append(size)
            strides.append(steps)
    return (tuple(sizes), list(zip(*strides, strict=True))) if sizes else ((1,), [(1,)] * len(views))


class Tensor(NamedTuple):
    buffer: Buffer
    dtype: DType
    shape: Sizes
    strides: Sizes
    start: int = 0
    """Like the strides, in elements."""

    @staticmethod
    def new(dtype: DType, shape: Sizes, home: Home = Home.SCRATCH, position: int = 0) -> Tensor:
        return Tensor(
            Buffer(math.prod(shape) * dtype.numpy.itemsize, home, position), dtype, shape, dense_strides(shape)
        )

    @staticmethod
    def constant(data: Array) -> Tensor:
        """`data` is contiguous."""
        return Tensor(
            Buffer(data.nbytes, Home.CONSTANT, data=data), DType.of(data.dtype), data.shape, dense_strides(data.shape)
        )

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.numpy.itemsize

    @property
    def operand(self) -> Operand:
        return Operand(self.buffer, self.start * self.dtype.numpy.itemsize)

    @property
    def is_dense(self) -> bool:
        dense = dense_strides(self.shape)
        return self.strides == dense or all(
            size == 1 or stride == expected
            for size, stride, expected in zip(self.shape, self.strides, dense, strict=True)
        )

    @property
    def is_whole(self) -> bool:
        """Whether it is all of its buffer, in order."""
        return self.size * self.itemsize == self.buffer.nbytes and self.is_dense

    def view(self, shape: Sizes, strides: Sizes, skipped: int = 0) -> Tensor:
        return Tensor(self.buffer, self.dtype, shape, strides, self.start + skipped)

    def transposed(self, order: Sequence[int]) -> Tensor:
        return self.view(tuple(self.shape[axis] for axis in order), tuple(self.strides[axis] for axis in order))

    def broadcast(self, shape: Sizes) -> Tensor:
        if shape == self.shape:
            return self
        own = (0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.view(shape, (0,) * (len(shape) - len(self.shape)) + tuple(own))

    def sliced(self, starts: Sizes, shape: Sizes, steps: Sizes) -> Tensor:
        skipped = sum(start * stride for start, stride in zip(starts, self.strides, strict=True))
        strides = (
            stride * step if size > 1 else 0 for stride, step, size in zip(self.strides, steps, shape, strict=True)
        )
        return self.view(shape, tuple(strides), skipped)

    def along(self, axis: int, start: int, length: int, step: int = 1) -> Tensor:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, strides[axis] * step
        return self.view(tuple(shape), tuple(strides), start * self.strides[axis])

    def reshaped(self, shape: Sizes) -> Tensor:
        """Of a dense tensor."""
        return self.view(shape, dense_strides(shape))

    def try_reshape(self, shape: Sizes) -> Tensor | None:
        """None if no strides can say it."""
        if self.is_dense:
            return self.reshaped(shape)
        sizes, (steps,) = merge_axes(self.shape, [self.strides])
        runs, strides = list(zip(sizes, steps, strict=True)), []
        left, stride = 1, 0
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, stride = runs.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return self.view(shape, tuple(reversed(strides)))
