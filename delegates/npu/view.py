"""The operand of every instruction: a three-dimensional window on memory, which may roll."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from pocketgraph.schema.types import Array

Triple: TypeAlias = tuple[int, int, int]
"""Rows, columns and channels."""


class Element(IntEnum):
    INT8 = 0
    UINT8 = 1
    INT16 = 2
    UINT16 = 3
    INT32 = 4
    INT64 = 5
    FLOAT32 = 6

    @staticmethod
    def of(dtype: np.dtype[Any]) -> Element:
        return Element[dtype.name.upper()]

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(self.name.lower()).newbyteorder("<")

    @cached_property
    def size(self) -> int:
        return self.numpy.itemsize

    @property
    def is_activation(self) -> bool:
        return self <= Element.UINT16

    @cached_property
    def range(self) -> tuple[int, int]:
        return int(np.iinfo(self.numpy).min), int(np.iinfo(self.numpy).max)


@dataclass(frozen=True, slots=True)
class View:
    """Element `(r, c, k)` is at `address + row * strides[0] + c * strides[1] + k * strides[2]`.

    `row` is `r`, or in a rolling buffer of `ring` rows it is `(first + r) % ring`.
    """

    address: int
    element: Element
    shape: Triple
    strides: Triple
    """In bytes. They may be negative."""
    ring: int = 0
    first: int = 0

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1] * self.shape[2]

    @property
    def nbytes(self) -> int:
        return self.size * self.element.size

    def pieces(self) -> tuple[View, ...]:
        """The same rows, in order, as views that do not roll: two if it wraps around, and none if it is empty."""
        if not self.size:
            return ()
        if not self.ring:
            return (self,)
        rows, *others = self.shape
        before = min(rows, self.ring - self.first)
        spans = (self.address + self.first * self.strides[0], before), (self.address, rows - before)
        return tuple(
            View(at, self.element, (count, others[0], others[1]), self.strides) for at, count in spans if count
        )

    def extent(self) -> tuple[int, int]:
        """The lowest address of a piece, and the one after its highest."""
        low = high = self.address
        for size, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                low += (size - 1) * stride
            else:
                high += (size - 1) * stride
        return low, high + self.element.size

    def burst_bytes(self) -> int:
        """The length of the contiguous runs that a piece consists of."""
        run = self.element.size
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if stride == run:
                run *= size
        return run

    def bytes_in(self, memory: Array, base: int = 0) -> Array:
        """A piece's entries in an array whose last axis has one for each byte from the address `base`.

        That axis becomes four: rows, columns, channels, and the bytes of an element.
        """
        unit, shape = memory.itemsize, (*memory.shape[:-1], *self.shape, self.element.size)
        strides = (*memory.strides[:-1], *(stride * unit for stride in self.strides), unit)
        return np.ndarray(shape, memory.dtype, memory, (self.address - base) * unit, strides)

    def overlaps_itself(self) -> bool:
        """Whether some axis fails to step over all of the finer ones, so that two elements may share a byte."""
        span, shape = self.element.size, replaced(self.shape, 0, self.ring or self.shape[0])
        for stride, size in sorted(zip(map(abs, self.strides), shape, strict=True)):
            if size > 1 and stride < span:
                return True
            span += (size - 1) * stride
        return False

    def part(self, axis: int, start: int, stop: int) -> View:
        shape = replaced(self.shape, axis, stop - start)
        if axis == 0 and self.ring:
            return View(self.address, self.element, shape, self.strides, self.ring, (self.first + start) % self.ring)
        return View(self.address + start * self.strides[axis], self.element, shape, self.strides, self.ring, self.first)

    def __str__(self) -> str:
        dense = dense_strides(self.shape, self.element.size)
        strided = any(size > 1 and a != b for size, a, b in zip(self.shape, self.strides, dense, strict=True))
        text = f"{self.address:#x}:{self.element.name.lower()}[{'x'.join(map(str, self.shape))}]"
        text += f"/{','.join(map(str, self.strides))}" if strided or (self.ring and self.strides[0] != dense[0]) else ""
        return text + (f"@{self.first}%{self.ring}" if self.ring else "")


def dense_strides(shape: Triple, element_size: int) -> Triple:
    return shape[1] * shape[2] * element_size, shape[2] * element_size, element_size


def replaced(triple: Triple, axis: int, number: int) -> Triple:
    return (number if axis == 0 else triple[0], number if axis == 1 else triple[1], number if axis == 2 else triple[2])
