"""What all instructions share, and the wait."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import ClassVar, TypeAlias

from pocketgraph.delegates.npu.machine import Engine, Machine
from pocketgraph.delegates.npu.view import View
from pocketgraph.schema.errors import Error

NO_NODE = -1
Access: TypeAlias = tuple[View, bool, bool]
"""A view, whether it is written, and whether it is in DRAM."""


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
    node: int = field(default=NO_NODE, kw_only=True)
    """The position of the graph's node that it works for. Only listings and timelines use it."""

    @property
    def mnemonic(self) -> str:
        return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(self).__name__).lower()

    def accesses(self) -> list[Access]:
        """Reads come first."""
        target, *others = (view for view in vars(self).values() if type(view) is View)
        return [*((view, False, False) for view in others), (target, True, False)]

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
