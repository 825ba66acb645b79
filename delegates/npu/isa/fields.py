"""Groups of fields that several instructions have, and the checks on them."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from pocketgraph.delegates.npu.isa.base import legal
from pocketgraph.delegates.npu.machine import Machine
from pocketgraph.delegates.npu.view import Element, Pair, Triple, View
from pocketgraph.schema.fixed_point import Multiplier
from pocketgraph.schema.types import Array


class Scaling(IntEnum):
    """How an accumulator becomes steps of the output."""

    FLOAT = 0
    """Times a float32 scale, rounded to even."""
    FIXED = 1
    """By `fixed_point.Multiplier.scale`. A scale is an int64, as `pack_multiplier` makes it."""
    WIDE = 2
    """Likewise, by `Multiplier.scale_wide`."""
    DIVIDE = 3
    """Over an int64 count, with ties away from the stored integer 0."""


def pack_multiplier(multiplier: Multiplier) -> Array:
    """The shift in the high 32 bits, and the significand in the low."""
    return np.asarray(multiplier.shift.astype(np.int64) << 32 | multiplier.significand)


def unpack_multiplier(packed: Array | int) -> Multiplier:
    return Multiplier(np.asarray(packed, np.int64) & 0x7FFFFFFF, np.clip(np.asarray(packed, np.int64) >> 32, -31, 30))


@dataclass(frozen=True)
class Stage:
    """The output stage: scale, add the zero point, clamp.

    For a float32 target nothing is rounded, and `low` and `high` are the bits of float32 numbers.
    """

    scaling: Scaling
    zero_point: int
    low: int
    high: int

    def check(self, target: View, scales: View | None) -> None:
        if target.element is Element.FLOAT32:
            legal(self.scaling is Scaling.FLOAT and max(abs(self.low), abs(self.high)) < 1 << 31, "its stage is wrong")
        else:
            least, most = target.element.range
            legal(least <= self.low <= self.high <= most, "its clamp is out of range")
        check_zero_points(self.zero_point)
        if scales is not None:
            check_broadcasts(scales, target)
            wanted = Element.FLOAT32 if self.scaling is Scaling.FLOAT else Element.INT64
            legal(scales.element is wanted, "its scales have the wrong type")


@dataclass(frozen=True)
class Window:
    size: Pair
    strides: Pair
    dilations: Pair
    padding: Pair
    """Above and to the left of the source. Whatever else a window reaches outside the source is padding too."""

    @property
    def taps(self) -> int:
        return self.size[0] * self.size[1]

    @property
    def reach(self) -> Pair:
        return (self.size[0] - 1) * self.dilations[0] + 1, (self.size[1] - 1) * self.dilations[1] + 1

    def check(self, machine: Machine) -> None:
        legal(min(*self.size, *self.strides, *self.dilations) >= 1, "its window is empty")
        legal(max(self.strides) <= machine.max_stride, "its stride is over the machine's limit")
        legal(max(self.reach) <= machine.max_kernel, "its window is over the machine's limit")


def check_activations(*views: View) -> None:
    for view in views:
        legal(view.element.is_activation, "it takes 8- or 16-bit integers")


def check_zero_points(*zero_points: int) -> None:
    legal(max(map(abs, zero_points)) < 1 << 16, "a zero point is out of range")


def check_broadcasts(view: View, to: View) -> None:
    (rows, columns, channels), full = view.shape, to.shape
    legal(rows in (1, full[0]) and columns in (1, full[1]) and channels in (1, full[2]), "its shapes disagree")


def check_indices(indices: View, shape: Triple) -> None:
    legal(indices.element in (Element.INT32, Element.INT64) and indices.shape == shape, "its indices are wrong")


def check_table(table: View, source: View, target: View) -> None:
    check_activations(source)
    entries = 1 << 8 * source.element.size
    legal(table.size == entries and table.element is target.element, "its table has the wrong size or type")
