"""A lowered graph, as plain data: kernel calls on buffers. The executor runs it, and the C exporter prints it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import NamedTuple

from pocketgraph.delegates.cpu.abi import Struct
from pocketgraph.runtime.delegate import ALIGNMENT
from pocketgraph.runtime.planner import arena_bytes, plan_memory
from pocketgraph.schema.graph import Node
from pocketgraph.schema.records import record
from pocketgraph.schema.types import Array


class Home(StrEnum):
    INPUT = auto()
    OUTPUT = auto()
    SCRATCH = auto()
    CONSTANT = auto()


@dataclass(eq=False, slots=True)
class Buffer:
    nbytes: int
    home: Home = Home.SCRATCH
    position: int = 0
    """Which input or output it is, or once planned its offset in the scratch."""
    data: Array | None = None
    """A constant's."""


class Operand(NamedTuple):
    buffer: Buffer
    offset: int = 0
    """In bytes."""


class Call(NamedTuple):
    kernel: str
    params: Struct
    operands: tuple[Operand | None, ...]
    space: Buffer | None
    """Working space: if the call is shared, an equal part for each thread."""
    tasks: int
    shared: bool
    """Whether there is enough work for threads to share."""
    nodes: tuple[Node, ...]
    """Those that it computes, or helps to."""
    reusable: tuple[Buffer, ...] = ()
    """Inputs whose memory may be the output's, if nothing reads them later."""


@record
class CallList:
    calls: tuple[Call, ...]
    scratch_bytes: int

    @property
    def constants(self) -> list[Buffer]:
        buffers = (operand.buffer for call in self.calls for operand in call.operands if operand)
        return [buffer for buffer in dict.fromkeys(buffers) if buffer.home is Home.CONSTANT]


def lifetimes(calls: Sequence[Call]) -> tuple[dict[Buffer, int], dict[Buffer, int]]:
    """For each scratch buffer, the first call that uses it, and the last."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for step, call in enumerate(calls):
        for buffer in (call.space, *[operand.buffer for operand in call.operands if operand]):
            if buffer is not None and buffer.home is Home.SCRATCH:
                first.setdefault(buffer, step)
                last[buffer] = step
    return first, last


def place_buffers(calls: Sequence[Call]) -> CallList:
    """Gives each scratch buffer its offset. An output takes the place of an input that dies where it is born."""
    first, last = lifetimes(calls)
    owner = {buffer: buffer for buffer in first}
    ends = dict(last)
    for step, call in enumerate(calls):
        result = call.operands[0].buffer if call.operands[0] else None
        dying = next((buffer for buffer in call.reusable if last.get(buffer) == step), None)
        if result is not None and dying is not None and first.get(result) == step:
            owner[result] = owner[dying]
            ends[owner[dying]] = last[result]

    owners = [buffer for buffer in first if owner[buffer] is buffer]
    lives = [(first[buffer], ends[buffer] + 1, buffer.nbytes) for buffer in owners]
    offsets = plan_memory(lives, ALIGNMENT)
    placed = dict(zip(owners, offsets, strict=True))
    for buffer in first:
        buffer.position = placed[owner[buffer]]
    return CallList(tuple(calls), arena_bytes(lives, offsets))
