"""A graph of static sizes, loaded: its partitions' programs, and their places in one arena."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import starmap
from typing import Any, TypeAlias

import numpy as np

from pocketgraph.runtime.delegate import ALIGNMENT, Program
from pocketgraph.runtime.planner import plan_memory
from pocketgraph.runtime.scheduler import HOST, Schedule
from pocketgraph.runtime.workers import Workers
from pocketgraph.schema.errors import Error, located
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.types import Array


@dataclass(frozen=True, eq=False)
class Step:
    graph: Graph
    delegate: str
    program: Program

    @property
    def lane(self) -> str | None:
        if isinstance(self.program, ControlProgram):
            return None
        return HOST if self.delegate == "reference" else self.delegate


@dataclass(frozen=True)
class Block:
    """A part of the arena: a tensor that passes between steps, or one step's scratch memory."""

    owner: Value | Step
    start: int
    end: int
    """The first step that needs it, and the first that no longer does."""
    offset: int
    size: int


RunStep: TypeAlias = Callable[[Step, Sequence[Array], Sequence[Array], Array], object]


def allocate_arena(size: int) -> Array:
    try:
        memory = np.empty(size + ALIGNMENT, np.uint8)
    except (MemoryError, ValueError):
        raise Error(f"the model needs an arena of {size:,} bytes, more than is free; use smaller inputs") from None
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size]


class Executable:
    """Inputs are read where they are, and outputs are written straight into the new arrays that are returned."""

    def __init__(self, graph: Graph, steps: Sequence[Step], workers: Workers) -> None:
        self.graph, self.steps, self._workers = graph, steps, workers
        self._schedule = Schedule([step.graph for step in steps], [step.lane for step in steps])
        self.blocks = self._plan()
        self.arena_bytes = max((block.offset + block.size for block in self.blocks), default=0)
        self._made = [v for v in dict.fromkeys(graph.outputs) if not v.is_constant and v not in graph.inputs]
        first = {graph.outputs.index(value) for value in self._made}
        self._aliases = [i for i in range(len(graph.outputs)) if i not in first]
        self._layouts = [(value.type.static_shape, value.dtype.numpy) for value in self._made]
        self._arena: Array | None = None
        self._views: list[Array] = []
        # While it runs, one list holds the inputs, the new outputs, the blocks of the arena and the constant outputs.
        self._constants = [value.elements for value in graph.outputs if value.is_constant]
        owners = (
            *graph.inputs,
            *self._made,
            *(b.owner for b in self.blocks),
            *(v for v in graph.outputs if v.is_constant),
        )
        slots = {owner: i for i, owner in enumerate(owners)}
        self._operands = [
            ([slots[v] for v in s.graph.inputs], [slots[v] for v in s.graph.outputs], slots[s]) for s in steps
        ]
        self._results = [slots[value] for value in graph.outputs]

    def _plan(self) -> list[Block]:
        users: dict[Value | Step, list[int]] = {}
        for i, step in enumerate(self.steps):
            users[step] = [i]
            for value in step.graph.inputs + step.graph.outputs:
                users.setdefault(value, []).append(i)
        for value in self.graph.inputs + self.graph.outputs:
            users.pop(value, None)
        sizes = [owner.program.scratch_bytes if isinstance(owner, Step) else owner.type.nbytes for owner in users]
        buffers = [(*self._schedule.lifetime(steps), size) for steps, size in zip(users.values(), sizes, strict=True)]
        placed = zip(users, buffers, plan_memory(buffers, ALIGNMENT), strict=True)
        return [Block(owner, start, end, offset, size) for owner, (start, end, size), offset in placed]

    def bind(self, arena: Array | None) -> None:
        """Use this arena from now on; with None, let go of the present one."""
        self._arena, self._views = arena, []
        for block in self.blocks if arena is not None else ():
            view = arena[block.offset : block.offset + block.size]  # type: ignore[index]
            if isinstance(block.owner, Value):
                view = view.view(block.owner.dtype.numpy).reshape(block.owner.type.static_shape)
            self._views.append(view)

    def run(self, inputs: Sequence[Array], arena: Array, run_step: RunStep | None = None) -> list[Array]:
        """Gives a new array for each output. `run_step` takes the place of each program's `run`, to time it."""
        results = self.compute(inputs, arena, run_step)
        for i in self._aliases:
            results[i] = results[i].copy()
        return results

    def compute(self, inputs: Sequence[Array], arena: Array, run_step: RunStep | None = None) -> list[Array]:
        """As `run`, but an output that is an input, a constant or another output is that same array."""
        if arena is not self._arena:
            self.bind(arena)
        outputs = [*starmap(np.empty, self._layouts)]
        array_at = [*inputs, *outputs, *self._views, *self._constants].__getitem__

        def run(index: int) -> None:
            step, (reads, writes, scratch) = self.steps[index], self._operands[index]
            tensors = [*map(array_at, reads)], [*map(array_at, writes)], array_at(scratch)
            step.program.run(*tensors) if run_step is None else run_step(step, *tensors)

        if self._schedule.overlaps:
            self._schedule.run(self._workers, run)
        else:
            for index in range(len(self.steps)):
                run(index)
        return [*map(array_at, self._results)]


class ControlProgram(Program):
    """One `If` or `While`. Its subgraphs take turns in its scratch memory."""

    def __init__(self, graph: Graph, load: Callable[[Graph], Executable]) -> None:
        self._graph = graph
        self._node: Node[Any] = graph.nodes[0]
        self.executables = {subgraph: load(subgraph) for subgraph in self._node.op.subgraphs}
        self.scratch_bytes = max(executable.arena_bytes for executable in self.executables.values())

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], scratch: Array) -> None:
        node = self._node
        given = dict(zip(self._graph.inputs, inputs, strict=True))
        operands = [value.elements if value.is_constant else given[value] for value in node.inputs]
        with located(str(node)):
            results = node.op.execute(lambda graph, arrays: self.executables[graph].compute(arrays, scratch), operands)
        made = dict(zip(node.outputs, results, strict=True))
        for value, output in zip(self._graph.outputs, outputs, strict=True):
            output[...] = made[value]
