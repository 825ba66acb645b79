"""An entry point whose sizes depend on data. Each stretch is loaded when its sizes are known, as a graph of its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from pocketgraph.runtime.executable import Executable, RunStep, allocate_arena
from pocketgraph.runtime.forks import LOADING
from pocketgraph.runtime.workers import Workers
from pocketgraph.schema.graph import Graph
from pocketgraph.schema.stretches import Stretch, run_stretches, stretches
from pocketgraph.schema.types import Array

_KEPT = 64


class Stretched(Executable):
    """It keeps an arena of its own, which grows. Its `steps` are those of the latest run."""

    def __init__(
        self, graph: Graph, sizes: Mapping[str, int], load: Callable[[Graph, Mapping[str, int]], Executable]
    ) -> None:
        super().__init__(Graph((), (), ()), (), Workers())
        self.graph, self._sizes, self._load, self._parts = graph, sizes, load, stretches(graph)
        self._loaded: dict[tuple[object, ...], Executable] = {}
        self._own_arena = allocate_arena(0)

    def run(self, inputs: Sequence[Array], arena: Array, run_step: RunStep | None = None) -> list[Array]:
        def run_part(part: Stretch, sizes: dict[str, int], arrays: list[Array]) -> list[Array]:
            executable = self._executable(part, sizes)
            self.steps = [*self.steps, *executable.steps]
            return executable.run(arrays, self._own_arena, run_step)

        self.steps = []
        results = run_stretches(self.graph, self._parts, inputs, self._sizes, run_part)
        return [array.copy() for array in results]

    def _executable(self, part: Stretch, sizes: Mapping[str, int]) -> Executable:
        key = part, *sizes.values()
        with LOADING:
            executable = self._loaded.pop(key) if key in self._loaded else self._load(part.graph, sizes)
        self._loaded[key] = executable
        if len(self._loaded) > _KEPT:
            del self._loaded[next(iter(self._loaded))]
        if executable.arena_bytes > self._own_arena.size:
            for other in self._loaded.values():
                other.bind(None)
            self._own_arena = allocate_arena(executable.arena_bytes)
        return executable
