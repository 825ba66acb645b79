"""The instruction set: each instruction's fields, what makes it legal, and its cycles.

Instructions name bytes, never tensors. `simulator/arithmetic.py` says what each computes. An instruction writes its
field `target` and reads its other views. All views are in SRAM, but the source of a load and the target of a store.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from enum import IntEnum
from typing import ClassVar, TypeAlias

from pocketgraph.delegates.npu.machine import Engine, Machine, ceil_div
from pocketgraph.delegates.npu.view import Element, View
from pocketgraph.schema.errors import Error

Pair: TypeAlias = tuple[int, int]


class Trap(Error):
    """The stream did something that the machine forbids."""


def _legal(condition: bool, fault: str) -> None:
    if not condition:
        raise Trap(fault)


@dataclass(frozen=True)
class Wait:
    """`engine` starts nothing more until `on` has finished `count` instructions, all of them earlier in the stream."""

    engine: Engine
    on: Engine
    count: int


@dataclass(frozen=True)
class Operation:
    """Any instruction but a wait."""

    engine: ClassVar[Engine] = Engine.VECTOR

    target: View
    node: int = field(default=0, kw_only=True)
    """The position of the graph's node that it works for. Only listings and timelines use it."""

    @property
    def mnemonic(self) -> str:
        return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(self).__name__).lower()

    @property
    def sources(self) -> list[View]:
        return [view for name, view in vars(self).items() if isinstance(view, View) and name != "target"]

    def check(self, machine: Machine) -> None:
        """Trap unless the fields agree with each other."""
        raise NotImplementedError

    def operations(self) -> int:
        """Multiply-accumulates on the MAC array, or steps of one lane on the vector unit."""
        return self.target.size

    def cycles(self, machine: Machine) -> int:
        """How long it keeps its engine busy, apart from issue and latency."""
        return machine.vector_cycles(self.operations() * self.target.element.size)


Instruction: TypeAlias = Wait | Operation


@dataclass(frozen=True)
class Transfer(Operation):
    source: View

    @property
    def dram(self) -> View:
        return self.target if self.engine is Engine.STORE else self.source

    def check(self, machine: Machine) -> None:
        _check_same(self.source, self.target)
        _legal(not self.dram.ring, "DRAM has no rolling buffers")

    def operations(self) -> int:
        return 0

    def cycles(self, machine: Machine) -> int:
        burst = self.dram.burst_bytes()
        return ceil_div(self.dram.nbytes, burst) * machine.bus_cycles(burst)


@dataclass(frozen=True)
class LoadWeights(Transfer):
    engine = Engine.WEIGHTS


@dataclass(frozen=True)
class Load(Transfer):
    engine = Engine.LOAD


@dataclass(frozen=True)
class Store(Transfer):
    engine = Engine.STORE


class Scaling(IntEnum):
    """How an accumulator becomes steps of the output."""

    FLOAT = 0
    """Times a float32 scale, rounded to even."""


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
            _legal(self.scaling is Scaling.FLOAT and max(abs(self.low), abs(self.high)) < 1 << 31, "its stage is wrong")
        else:
            _check_activations(target)
            _legal(-(1 << 15) <= self.low <= self.high < 1 << 16, "its clamp is out of range")
        _check_zero_points(self.zero_point)
        if scales is not None:
            _check_broadcasts(scales, target)
            wanted = Element.FLOAT32 if self.scaling is Scaling.FLOAT else Element.INT64
            _legal(scales.element is wanted, "its scales have the wrong type")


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
        _legal(min(*self.size, *self.strides, *self.dilations) >= 1, "its window is empty")
        _legal(max(self.strides) <= machine.max_stride, "its stride is over the machine's limit")
        _legal(max(self.reach) <= machine.max_kernel, "its window is over the machine's limit")


@dataclass(frozen=True)
class Convolve(Operation):
    """Also a fully connected layer, with a window of 1x1. `weights` is (output channels, taps, depth of a group)."""

    engine = Engine.MAC

    source: View
    weights: View
    scales: View
    bias: View | None
    table: View | None
    """Applied after the output stage, indexed from the least value of the target's type."""
    window: Window
    zero_points: Pair
    """Of the source and of the weights."""
    stage: Stage

    @property
    def groups(self) -> int:
        return self.source.shape[2] // self.weights.shape[2]

    def check(self, machine: Machine) -> None:
        self.window.check(machine)
        self.stage.check(self.target, self.scales)
        _check_activations(self.source, self.weights)
        _check_zero_points(*self.zero_points)
        channels, taps, depth = self.weights.shape
        _legal((channels, taps) == (self.target.shape[2], self.window.taps), "its weights have the wrong shape")
        _legal(self.source.shape[2] % depth == 0 and channels % self.groups == 0, "its channels do not form groups")
        if self.bias is not None:
            _check_broadcasts(self.bias, self.target)
            _legal(self.bias.element in (Element.INT32, Element.INT64), "its bias has the wrong type")
        if self.table is not None:
            _check_table(self.table, self.target, self.target)

    def operations(self) -> int:
        return self.target.size * self.weights.shape[1] * self.weights.shape[2]

    def cycles(self, machine: Machine) -> int:
        rows, columns, channels = self.target.shape
        _, taps, depth = self.weights.shape
        cycles = self.groups * machine.matrix_cycles(rows * columns, channels // self.groups, taps * depth)
        return cycles * self.source.element.size


@dataclass(frozen=True)
class Depthwise(Convolve):
    """For groups of one input channel. Each output channel is fed its own input, so the array's depth lies idle."""

    def check(self, machine: Machine) -> None:
        super().check(machine)
        _legal(self.weights.shape[2] == 1, "its groups have more than one channel")

    def cycles(self, machine: Machine) -> int:
        rows, columns, channels = self.target.shape
        return self.window.taps * machine.matrix_cycles(rows * columns, channels, 1) * self.source.element.size


@dataclass(frozen=True)
class Matmul(Operation):
    """Each row is a matrix: (m, depth) by (n, depth) gives (m, n). A factor of one row serves every row."""

    engine = Engine.MAC

    first: View
    second: View
    scales: View
    zero_points: Pair
    stage: Stage

    def check(self, machine: Machine) -> None:
        self.stage.check(self.target, self.scales)
        _check_activations(self.first, self.second)
        _check_zero_points(*self.zero_points)
        rows, m, n = self.target.shape
        for factor, count in (self.first, m), (self.second, n):
            agrees = factor.shape[0] in (1, rows) and factor.shape[1:] == (count, self.first.shape[2])
            _legal(agrees, "its factors have the wrong shapes")

    def operations(self) -> int:
        return self.target.size * self.first.shape[2]

    def cycles(self, machine: Machine) -> int:
        rows, m, n = self.target.shape
        matrices, pixels = (1, rows * m) if m == 1 == self.second.shape[0] else (rows, m)
        passes = self.first.element.size * self.second.element.size
        return matrices * machine.matrix_cycles(pixels, n, self.first.shape[2]) * passes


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
        _check_activations(self.source)
        _check_zero_points(self.zero_point)
        _legal(self.source.shape[2] == self.target.shape[2], "its channels differ")

    def operations(self) -> int:
        return self.target.size * self.window.taps


@dataclass(frozen=True)
class Reduce(Operation):
    """As `Pool`, over the whole of each axis on which the target has size 1."""

    source: View
    scales: View | None
    combine: Combine
    zero_point: int
    stage: Stage

    def check(self, machine: Machine) -> None:
        self.stage.check(self.target, self.scales)
        _check_activations(self.source)
        _check_zero_points(self.zero_point)
        _check_broadcasts(self.target, self.source)

    def operations(self) -> int:
        return self.source.size


@dataclass(frozen=True)
class _Binary(Operation):
    first: View
    second: View
    zero_points: Pair
    stage: Stage

    def check(self, machine: Machine) -> None:
        _check_activations(self.first, self.second)
        _check_zero_points(*self.zero_points)
        _check_broadcasts(self.first, self.target)
        _check_broadcasts(self.second, self.target)


@dataclass(frozen=True)
class Add(_Binary):
    """The centred inputs times their multipliers, summed and shifted right, with halves rounded up."""

    multipliers: Pair
    shift: int

    def check(self, machine: Machine) -> None:
        super().check(machine)
        self.stage.check(self.target, None)
        _legal(1 <= self.shift <= 31 and max(map(abs, self.multipliers)) < 1 << 31, "its scaling is out of range")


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
    unit: int
    stage: Stage

    def check(self, machine: Machine) -> None:
        self.stage.check(self.target, None)
        _check_activations(self.source)
        _legal(self.source.shape == self.target.shape and self.axis in (1, 2), "its shapes or its axis are wrong")
        _legal(self.powers.element is Element.INT32 and self.powers.size > 0 and self.unit >= 0, "its table is wrong")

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
        _check_activations(self.source, self.target)
        _legal(self.source.shape[2] == self.target.shape[2] and abs(self.origin) < 1 << 31, "its source is wrong")
        for taps, count in (self.rows, self.target.shape[0]), (self.columns, self.target.shape[1]):
            _legal(taps.element is Element.INT32 and taps.shape == (count, 1, 3), "its tables are wrong")

    def operations(self) -> int:
        return 4 * self.target.size


@dataclass(frozen=True)
class Copy(Operation):
    """With a table, indexed from the least value of the source's type, it is any function of one element."""

    source: View
    table: View | None

    def check(self, machine: Machine) -> None:
        _check_activations(self.source, self.target)
        _check_broadcasts(self.source, self.target)
        if self.table is None:
            _legal(self.source.element is self.target.element, "its types differ")
        else:
            _check_table(self.table, self.source, self.target)


@dataclass(frozen=True)
class Fill(Operation):
    value: int

    def check(self, machine: Machine) -> None:
        _check_activations(self.target)
        low, high = self.target.element.range
        _legal(low <= self.value <= high, "its value is out of range")


OPCODES: tuple[type[Instruction], ...] = (
    *(Wait, LoadWeights, Load, Store),
    *(Convolve, Depthwise, Matmul),
    *(Pool, Reduce, Add, Multiply, Softmax, Resample, Copy, Fill),
)
"""An instruction's opcode is its position here."""


def _check_activations(*views: View) -> None:
    _legal(all(view.element.is_activation for view in views), "it takes 8- or 16-bit integers")


def _check_zero_points(*zero_points: int) -> None:
    _legal(all(abs(zero_point) < 1 << 16 for zero_point in zero_points), "a zero point is out of range")


def _check_same(source: View, target: View) -> None:
    _legal(source.shape == target.shape and source.element is target.element, "its source and target differ")


def _check_broadcasts(view: View, to: View) -> None:
    _legal(all(size in (1, full) for size, full in zip(view.shape, to.shape, strict=True)), "its shapes disagree")


def _check_table(table: View, source: View, target: View) -> None:
    _check_activations(source)
    entries = 1 << 8 * source.element.size
    _legal(table.size == entries and table.element is target.element, "its table has the wrong size or type")
