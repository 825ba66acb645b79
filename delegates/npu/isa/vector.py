"""The instructions of the vector unit."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

from pocketgraph.delegates.npu.isa.base import Operation, legal
from pocketgraph.delegates.npu.isa.fields import (
    Pair,
    Stage,
    Window,
    check_activations,
    check_broadcasts,
    check_table,
    check_zero_points,
)
from pocketgraph.delegates.npu.machine import Machine
from pocketgraph.delegates.npu.view import Element, View


class Combine(IntEnum):
    SUM = 0
    MAX = 1
    MIN = 2


@dataclass(frozen=True)
class Pool(Operation):
    """Combines each window, less `zero_point`, leaving out the padding. Without scales nothing is scaled."""

    source: View
    scales: View | None
    combine: Combine
    window: Window
    zero_point: int
    stage: Stage

    def check(self, machine: Machine) -> None:
        self.window.check(machine)
        self.stage.check(self.target, self.scales)
        check_activations(self.source)
        check_zero_points(self.zero_point)
        legal(self.source.shape[2] == self.target.shape[2], "its channels differ")

    def operations(self) -> int:
        return self.target.size * self.window.taps


@dataclass(frozen=True)
class Reduce(Operation):
    """As `Pool`, over the whole of each axis on which the target has size 1. Either side may be int32."""

    source: View
    scales: View | None
    combine: Combine
    zero_point: int
    stage: Stage

    def check(self, machine: Machine) -> None:
        self.stage.check(self.target, self.scales)
        legal(max(self.source.element, self.target.element) <= Element.INT32, "it takes integers of at most 32 bits")
        check_zero_points(self.zero_point)
        check_broadcasts(self.target, self.source)

    def operations(self) -> int:
        return self.source.size

    def cycles(self, machine: Machine) -> int:
        return machine.vector_cycles(self.source.nbytes)


@dataclass(frozen=True)
class _Binary(Operation):
    first: View
    second: View
    zero_points: Pair
    stage: Stage

    def check(self, machine: Machine) -> None:
        check_activations(self.first, self.second)
        check_zero_points(*self.zero_points)
        check_broadcasts(self.first, self.target)
        check_broadcasts(self.second, self.target)


@dataclass(frozen=True)
class Add(_Binary):
    """The centred inputs times their multipliers, summed and shifted right, with halves rounded up."""

    multipliers: Pair
    shift: int

    def check(self, machine: Machine) -> None:
        super().check(machine)
        self.stage.check(self.target, None)
        legal(1 <= self.shift <= 31 and max(map(abs, self.multipliers)) < 1 << 31, "its scaling is out of range")


@dataclass(frozen=True)
class AddFixed(_Binary):
    """The sum of `fixed_point.AddScaling`, with its three multipliers packed."""

    headroom: int
    multipliers: tuple[int, int, int]
    sign: int
    """Of the second term."""

    def check(self, machine: Machine) -> None:
        super().check(machine)
        self.stage.check(self.target, None)
        legal(0 <= self.headroom <= 20 and self.sign in (-1, 1), "its scaling is out of range")


@dataclass(frozen=True)
class Multiply(_Binary):
    scales: View

    def check(self, machine: Machine) -> None:
        super().check(machine)
        self.stage.check(self.target, self.scales)


@dataclass(frozen=True)
class Softmax(Operation):
    """Along columns or channels. `powers` is indexed by the distance from the maximum; see `integer.softmax_table`."""

    source: View
    powers: View
    axis: int
    unit: int | None
    """Without it, the quotient is that of `fixed_point.softmax_steps`."""
    stage: Stage

    def check(self, machine: Machine) -> None:
        self.stage.check(self.target, None)
        check_activations(self.source)
        legal(self.source.shape == self.target.shape and self.axis in (1, 2), "its shapes or its axis are wrong")
        legal(self.powers.element is Element.INT32 and self.powers.size > 0, "its table is wrong")

    def operations(self) -> int:
        return 3 * self.target.size  # A pass each for the maximum, the sum and the quotient.


@dataclass(frozen=True)
class Resample(Operation):
    """Each output row and column blends two of the source's: `(one, other, weight of the other)` in its table.

    Weights are in units of 2**-11. Row numbers count from `origin`.
    """

    source: View
    rows: View
    columns: View
    origin: int

    def check(self, machine: Machine) -> None:
        check_activations(self.source, self.target)
        legal(self.source.shape[2] == self.target.shape[2] and abs(self.origin) < 1 << 31, "its source is wrong")
        for taps, count in (self.rows, self.target.shape[0]), (self.columns, self.target.shape[1]):
            legal(taps.element is Element.INT32 and taps.shape == (count, 1, 3), "its tables are wrong")

    def operations(self) -> int:
        return 4 * self.target.size


@dataclass(frozen=True)
class Copy(Operation):
    """With a table, indexed from the least value of the source's type, it is any function of one element."""

    source: View
    table: View | None

    def check(self, machine: Machine) -> None:
        check_activations(self.source, self.target)
        check_broadcasts(self.source, self.target)
        if self.table is None:
            legal(self.source.element is self.target.element, "its types differ")
        else:
            check_table(self.table, self.source, self.target)


@dataclass(frozen=True)
class Fill(Operation):
    value: int

    def check(self, machine: Machine) -> None:
        check_activations(self.target)
        low, high = self.target.element.range
        legal(low <= self.value <= high, "its value is out of range")
