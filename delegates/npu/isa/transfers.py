"""The instructions of the DMA engines."""

from __future__ import annotations

from dataclasses import dataclass

from pocketgraph.delegates.npu.isa.base import Access, Operation, legal
from pocketgraph.delegates.npu.isa.fields import check_indices
from pocketgraph.delegates.npu.machine import Engine, Machine, ceil_div
from pocketgraph.delegates.npu.packing import Codec
from pocketgraph.delegates.npu.view import View


@dataclass(frozen=True)
class Transfer(Operation):
    source: View

    @property
    def dram(self) -> View:
        return self.source

    @property
    def dram_bytes(self) -> int:
        """What crosses the bus."""
        return self.dram.nbytes

    def accesses(self) -> list[Access]:
        return [(self.source, False, True), (self.target, True, False)]

    def check(self, machine: Machine) -> None:
        same = self.source.shape == self.target.shape and self.source.element is self.target.element
        legal(same, "its source and target differ")

    def operations(self) -> int:
        return 0

    def bus_cycles(self, machine: Machine) -> int:
        burst = self.dram.burst_bytes()
        return ceil_div(self.dram_bytes, burst) * machine.bus_cycles(burst)

    def cycles(self, machine: Machine) -> int:
        return self.bus_cycles(machine)


@dataclass(frozen=True)
class LoadWeights(Transfer):
    engine = Engine.WEIGHTS


@dataclass(frozen=True)
class DecodeWeights(Transfer):
    """Its source is a packed run of bytes, and its target the weights that they stand for, one to a byte."""

    engine = Engine.WEIGHTS

    codec: Codec

    def check(self, machine: Machine) -> None:
        for view in self.source, self.target:
            legal(view.shape[:2] == (1, 1) and view.element.size == 1 == view.strides[2], "it takes runs of bytes")
        legal(self.codec.is_legal, "its code is wrong")

    def cycles(self, machine: Machine) -> int:
        return max(self.bus_cycles(machine), machine.decoder_cycles(self.target.size))


@dataclass(frozen=True)
class Load(Transfer):
    engine = Engine.LOAD


@dataclass(frozen=True)
class LoadRows(Transfer):
    """Each pixel of the target is the row of the source that `indices` names there. Each row is a burst of its own.

    A negative index counts from the end. One out of range traps as the instruction runs.
    """

    engine = Engine.LOAD

    indices: View

    @property
    def dram_bytes(self) -> int:
        return self.target.nbytes

    def accesses(self) -> list[Access]:
        return [(self.indices, False, False), *super().accesses()]

    def check(self, machine: Machine) -> None:
        rows, columns, channels = self.target.shape
        check_indices(self.indices, (rows, columns, 1))
        legal(self.source.shape[1:] == (1, channels) and self.source.element is self.target.element, "its rows differ")

    def bus_cycles(self, machine: Machine) -> int:
        burst = self.source.part(0, 0, 1).burst_bytes()
        return self.dram_bytes // burst * machine.bus_cycles(burst)


@dataclass(frozen=True)
class Store(Transfer):
    engine = Engine.STORE

    @property
    def dram(self) -> View:
        return self.target

    def accesses(self) -> list[Access]:
        return [(self.source, False, False), (self.target, True, True)]
