"""The instructions of the vector unit."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

from pocketgraph.delegates.npu.isa.base import Operation, legal
from pocketgraph.delegates.npu.isa.fields import (
    Scaling,
    Stage,
    Window,
    check_activations,
    check_broadcasts,
    check_indices,
    check_table,
    check_zero_points,
)
from pocketgraph.delegates.npu.machine import Machine
from pocketgraph.delegates.npu.view import Element, Pair, View
from pocketgraph.schema import integer_norm

_ROOT_STEPS = 64  # A step for each bit of a square root, and for each bit of a quotient.
_INFINITY_BITS = 0x7F800000  # Of a float32.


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
class Rescale(Operation):
    """Each element, less `zero_point`, through the output stage. `scale` is packed, or the bits of a float32."""

    source: View
    zero_point: int
    scale: int
    stage: Stage

    def check(self, machine: Machine) -> None:
        self.stage.check(self.target, None)
        check_activations(self.source, self.target)
        check_zero_points(self.zero_point)
        legal(self.source.shape == self.target.shape, "its shapes disagree")
        is_float = self.stage.scaling is Scaling.FLOAT and 0 <= self.scale < _INFINITY_BITS
        legal(is_float or self.stage.scaling is Scaling.FIXED, "its scaling is out of range")

    def cycles(self, machine: Machine) -> int:
        return machine.vector_cycles(max(self.source.nbytes, self.target.nbytes))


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
class Normalize(Operation):
    """A layer norm along the channels, or without `centres` an RMS norm, as `integer_norm.py` defines them.

    It stands for the passes that a vector unit makes over a pixel, and costs what they do: a sum and a sum of squares
    at the width of the source, one inverse root, and two multiply-adds at 32 bits.
    """

    source: View
    gains: View
    offsets: View
    centres: bool
    zero_point: int
    epsilon: int
    shift: int
    stage: Stage

    def check(self, machine: Machine) -> None:
        self.stage.check(self.target, None)
        check_activations(self.source, self.target)
        check_zero_points(self.zero_point)
        channels = self.target.shape[2]
        legal(self.source.shape == self.target.shape and channels <= integer_norm.LONGEST_ROW, "its shapes are wrong")
        for view in self.gains, self.offsets:
            legal(view.element is Element.INT32 and view.shape == (1, 1, channels), "its tables are wrong")
        in_range = 0 < self.epsilon <= integer_norm.MOST_EPSILON and 0 <= self.shift <= integer_norm.MOST_SHIFT
        legal(in_range, "its scaling is out of range")

    def operations(self) -> int:
        rows, columns, channels = self.target.shape
        passes = (1 + self.centres) * self.source.element.size + 2 * Element.INT32.size
        return rows * columns * (channels * passes + _ROOT_STEPS * Element.INT32.size)

    def cycles(self, machine: Machine) -> int:
        return machine.vector_cycles(self.operations())


@dataclass(frozen=True)
class Resample(Operation):
    """Each output row and column blends two of the source's: `(one, other, weight of the other)` in its table.

    Weights are in units of 2**-11. Rows and columns count from `origin`.
    """

    source: View
    rows: View
    columns: View
    origin: Pair

    def check(self, machine: Machine) -> None:
        check_activations(self.source, self.target)
        legal(
            self.source.shape[2] == self.target.shape[2] and max(map(abs, self.origin)) < 1 << 31, "its source is wrong"
        )
        rows, columns, _ = self.target.shape
        for taps, shape in (self.rows, (rows, 1, 3)), (self.columns, (1, columns, 3)):
            legal(taps.element is Element.INT32 and taps.shape == shape, "its tables are wrong")

    def operations(self) -> int:
        return 4 * self.target.size


@dataclass(frozen=True)
class Gather(Operation):
    """Each column of the target is the source's that `indices` names. They count, and trap, as in `LoadRows`."""

    source: View
    indices: View

    def check(self, machine: Machine) -> None:
        check_activations(self.source)
        check_indices(self.indices, (1, self.target.shape[1], 1))
        same = self.source.shape[::2] == self.target.shape[::2] and self.source.element is self.target.element
        legal(same, "its source and target differ")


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
