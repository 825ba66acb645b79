"""One entry point of fixed sizes, planned by the C library, and its steps as plain data."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal, NamedTuple

from pocketgraph.delegates.cpu import _native, library, program
from pocketgraph.schema.graph import Node, Value
from pocketgraph.schema.model import Model

CONSTANT, ARENA, FIRST_INPUT = -1, 0, 1
"""The homes of buffers. The graph's inputs are numbered from the last of these on, and then its outputs."""


class Target(NamedTuple):
    """`pg_target` of native/plan/plan.h. For the sizes, 0 means this machine's or the usual one."""

    kernel_set: str
    is_foreign: bool = False
    """Whether the plan is only to be read, and so may be for another processor."""
    threads: int = 1
    cache_bytes: int = 0
    shared_cycles: int = 0
    prefer_memory: bool = False
    lean: bool = False
    shares: int = 0


class Buffer(NamedTuple):
    """A tensor that is written over an input that has died has that input's buffer."""

    identity: int
    home: int
    nbytes: int
    position: int
    first: int
    last: int
    """Of the steps that use its place in the arena, counted from 1."""
    data: memoryview | None
    """A constant's, for as long as the plan lives."""


class Place(NamedTuple):
    buffer: Buffer
    offset: int


class Call(NamedTuple):
    kernel: str
    params_type: str
    file: str
    """In `native/kernels`, without its suffix."""
    params: bytes
    tasks: int
    space: Place | None
    address: int
    """Of the kernel's code; 0 for a foreign target."""


class Step(NamedTuple):
    kind: Literal["call", "label", "jump", "jump_unless", "start_loop", "count_trip"]
    nodes: tuple[Node, ...]
    """Those of the stored program that it computes, or helps to."""
    operands: tuple[Place | None, ...]
    target: int
    """The number of the step that it jumps to."""
    call: Call | None


class Plan:
    def __init__(self, handle: object, entry: int, nodes: list[Node], target: Target) -> None:
        try:
            self.handle, self.arena_bytes = _native.make_plan(handle, entry, target)
        except _native.Failure as failure:
            raise library.as_error(failure) from None
        self._nodes = nodes

    @cached_property
    def steps(self) -> list[Step]:
        return [self._step(*fields) for fields in _native.list_plan(self.handle)]

    @property
    def buffers(self) -> list[Buffer]:
        """Each once, in order of first use."""
        places = (place for step in self.steps for place in (*step.operands, step.call and step.call.space) if place)
        return list({place.buffer.identity: place.buffer for place in places}.values())

    def _step(self, kind: Any, nodes: list[int], operands: list[Any], target: int, fields: Any) -> Step:
        call = fields and Call._make(fields)
        call = call and call._replace(space=_place(call.space))
        return Step(kind, tuple(self._nodes[i] for i in nodes), tuple(map(_place, operands)), target, call)


def plan_entries(
    model: Model, target: Target, cache_of: Callable[[Value], object | None] = lambda _: None
) -> list[Plan]:
    """`library.Unsupported` names the first node that has no kernel."""
    programs = program.stored_programs(model)
    graphs = []
    for each in programs:
        if each.graph is None:
            raise library.Unsupported(each.refusal)
        graphs.append(each.graph)
    handle = program.lend(model, programs, cache_of)
    return [Plan(handle, i, list(graph.walk()), target) for i, graph in enumerate(graphs)]


def _place(fields: Any) -> Place | None:
    return fields and Place(Buffer._make(fields[0]), fields[1])
