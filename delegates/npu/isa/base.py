"""What all instructions share, the wait, and the transfers of the DMA engines."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import ClassVar, TypeAlias

from pocketgraph.delegates.npu.machine import Engine, Machine, ceil_div
from pocketgraph.delegates.npu.view import View
from pocketgraph.schema.errors import Error


class Trap(Error):
    """The stream did something that the machine forbids."""


def legal(condition: bool, fault: str) -> None:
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
        same = self.source.shape == self.target.shape and self.source.element is self.target.element
        legal(same, "its source and target differ")
        legal(not self.dram.ring, "DRAM has no rolling buffers")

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
