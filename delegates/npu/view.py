"""The operand of every instruction: a three-dimensional window on memory, which may roll."""

from __future__ import annotations

from enum import IntEnum
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pocketgraph.schema.types import Array

Pair: TypeAlias = tuple[int, int]
Triple: TypeAlias = tuple[int, int, int]
"""Rows, columns and channels."""
Box: TypeAlias = tuple[Pair, Pair, Pair]
"""A start and a stop in each of the rows, columns and channels."""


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

    @cached_property
    def is_activation(self) -> bool:
        return self <= Element.UINT16

    @cached_property
    def range(self) -> tuple[int, int]:
        return int(np.iinfo(self.numpy).min), int(np.iinfo(self.numpy).max)


class View(NamedTuple):
    """Element `(r, c, k)` is at `address + row * strides[0] + c * strides[1] + k * strides[2]`.

    `row` is `r`, or in a rolling buffer of `ring` rows it is `(first + r) % ring`.
    It is a tuple because checking a stream makes, hashes and compares tens of thousands.
    """

    address: int
    element: Element
    shape: Triple
    strides: Triple
    """In bytes. They may be negative."""
    ring: int = 0
    first: int = 0

    @staticmethod
    def dense(address: int, element: Element, shape: Triple) -> View:
        return View(address, element, shape, dense_strides(shape, element.size))

    @property
    def size(self) -> int:
        rows, columns, channels = self.shape
        return rows * columns * channels

    @property
    def nbytes(self) -> int:
        rows, columns, channels = self.shape
        return rows * columns * channels * self.element.size

    def burst_bytes(self) -> int:
        """The length of the contiguous runs that it consists of, if it does not roll."""
        run = self.element.size
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if stride == run:
                run *= size
        return run

    def bytes_in(self, memory: Array, base: int = 0) -> Array:
        """Its entries in an array that has one for each byte from the address `base`. It must not roll.

        The axes are rows, columns, channels, and the bytes of an element.
        """
        unit, (rows, columns, channels) = memory.itemsize, self.strides
        strides = rows * unit, columns * unit, channels * unit, unit
        return np.ndarray((*self.shape, self.element.size), memory.dtype, memory, (self.address - base) * unit, strides)

    def overlaps_itself(self) -> bool:
        """Whether some axis fails to step over all of the finer ones, so that two elements may share a byte."""
        span, shape = self.element.size, replaced(self.shape, 0, self.ring or self.shape[0])
        for stride, size in sorted(zip(map(abs, self.strides), shape, strict=True)):
            if size > 1 and stride < span:
                return True
            span += (size - 1) * stride
        return False

    def box(self, box: Box) -> View:
        (top, bottom), (left, right), (front, back) = box
        address, element, _, strides, ring, first = self
        address += left * strides[1] + front * strides[2]
        shape = bottom - top, right - left, back - front
        if ring:
            return View(address, element, shape, strides, ring, (first + top) % ring)
        return View(address + top * strides[0], element, shape, strides)

    def part(self, axis: int, start: int, stop: int) -> View:
        box = list(whole(self.shape))
        box[axis] = start, stop
        return self.box((box[0], box[1], box[2]))

    def __str__(self) -> str:
        dense = dense_strides(self.shape, self.element.size)
        strided = any(size > 1 and a != b for size, a, b in zip(self.shape, self.strides, dense, strict=True))
        text = f"{self.address:#x}:{self.element.name.lower()}[{'x'.join(map(str, self.shape))}]"
        text += f"/{','.join(map(str, self.strides))}" if strided or (self.ring and self.strides[0] != dense[0]) else ""
        return text + (f"@{self.first}%{self.ring}" if self.ring else "")


class Piece(NamedTuple):
    """Rows of a view that do not roll."""

    view: View
    low: int
    high: int
    """Like `low`, an address: the one after its highest byte."""
    is_dense: bool
    """Whether its elements are in order with no gap, so that it is just the bytes from `low` to `high`."""


@lru_cache(1 << 14)
def pieces(view: View) -> tuple[Piece, ...]:
    """The rows of a view in order: two pieces if it wraps around, and none if it is empty."""
    address, element, (rows, columns, channels), strides, ring, first = view
    if not (rows and columns and channels):
        return ()
    if not ring:
        return (_piece(view),)
    before = min(rows, ring - first)
    spans = (address + first * strides[0], before), (address, rows - before)
    return tuple(_piece(View(at, element, (count, columns, channels), strides)) for at, count in spans if count)


def _piece(view: View) -> Piece:
    low, element, shape, strides, _, _ = view
    high, run, is_dense = low + element.size, element.size, True
    for axis in 2, 1, 0:
        if (size := shape[axis]) > 1:
            reach = (size - 1) * strides[axis]
            low, high = (low + reach, high) if reach < 0 else (low, high + reach)
            is_dense, run = is_dense and strides[axis] == run, run * size
    return Piece(view, low, high, is_dense)


def whole(shape: Triple) -> Box:
    return (0, shape[0]), (0, shape[1]), (0, shape[2])


def dense_strides(shape: Triple, element_size: int) -> Triple:
    return shape[1] * shape[2] * element_size, shape[2] * element_size, element_size


def replaced(triple: Triple, axis: int, number: int) -> Triple:
    return (number if axis == 0 else triple[0], number if axis == 1 else triple[1], number if axis == 2 else triple[2])
