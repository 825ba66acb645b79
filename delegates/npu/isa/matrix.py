"""The instructions of the MAC array."""

from __future__ import annotations

from dataclasses import dataclass

from pocketgraph.delegates.npu.isa.base import Operation, legal
from pocketgraph.delegates.npu.isa.fields import (
    Stage,
    Window,
    check_activations,
    check_broadcasts,
    check_table,
    check_zero_points,
)
from pocketgraph.delegates.npu.machine import Engine, Machine
from pocketgraph.delegates.npu.view import Element, Pair, View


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
        check_activations(self.source, self.weights)
        check_zero_points(*self.zero_points)
        channels, taps, depth = self.weights.shape
        legal((channels, taps) == (self.target.shape[2], self.window.taps), "its weights have the wrong shape")
        legal(0 < depth <= self.source.shape[2], "it has no channels")
        legal(self.source.shape[2] % depth == 0 and channels % self.groups == 0, "its channels do not form groups")
        if self.bias is not None:
            check_broadcasts(self.bias, self.target)
            legal(self.bias.element in (Element.INT32, Element.INT64), "its bias has the wrong type")
        if self.table is not None:
            check_table(self.table, self.target, self.target)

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
        legal(self.weights.shape[2] == 1, "its groups have more than one channel")

    def cycles(self, machine: Machine) -> int:
        rows, columns, channels = self.target.shape
        return self.window.taps * machine.matrix_cycles(rows * columns, channels, 1) * self.source.element.size


@dataclass(frozen=True)
class Matmul(Operation):
    """Each column is a matrix: (m, depth) by (depth, n) gives (m, n). A factor of one column serves every column."""

    engine = Engine.MAC

    first: View
    second: View
    scales: View
    zero_points: Pair
    stage: Stage

    def check(self, machine: Machine) -> None:
        self.stage.check(self.target, self.scales)
        check_activations(self.first, self.second)
        check_zero_points(*self.zero_points)
        (m, matrices, n), depth = self.target.shape, self.first.shape[2]
        for factor, sizes in (self.first, (m, depth)), (self.second, (depth, n)):
            legal(factor.shape[1] in (1, matrices) and factor.shape[::2] == sizes, "its factors have the wrong shapes")

    def operations(self) -> int:
        return self.target.size * self.first.shape[2]

    def cycles(self, machine: Machine) -> int:
        m, columns, n = self.target.shape
        matrices, pixels = (1, m * columns) if self.second.shape[1] == 1 else (columns, m)
        passes = self.first.element.size * self.second.element.size
        return matrices * machine.matrix_cycles(pixels, n, self.first.shape[2]) * passes
