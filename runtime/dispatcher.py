"""A model whose nodes are shared out among delegates. Control flow and state are then Python's."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.fft  # NumPy would import it during a run, where a fork could cut the import short.

from pocketgraph.runtime.engine import Engine
from pocketgraph.runtime.executable import ControlProgram, Executable, allocate_arena
from pocketgraph.runtime.forks import LOADING
from pocketgraph.runtime.loader import DelegateChoice, Loader
from pocketgraph.runtime.signature import Signature
from pocketgraph.schema.model import Entry, Model
from pocketgraph.schema.randomness import with_seed
from pocketgraph.schema.specialize import bind, example_sizes, free_sizes
from pocketgraph.schema.types import Array

_CACHED_SIZES = 64


class Dispatcher(Engine):
    def __init__(self, model: Model, delegates: Iterable[DelegateChoice], threads: int, seed: int) -> None:
        super().__init__({entry.name: Signature.of(entry) for entry in model.entries}, model.labels)
        self._model, self._loader = with_seed(model, seed), Loader(model, delegates, threads)
        self._latest = model.entry()
        self._executables: dict[tuple[object, ...], Executable] = {}
        self._running: Executable | None = None
        self._arena = allocate_arena(0)
        self.reset()
        if not free_sizes(self._latest.graph.inputs):
            self._running = self._load(self._latest, [x.type.static_shape for x in self._latest.inputs.values()])

    def run(self, entry: str | None, inputs: tuple[Any, ...]) -> dict[str, Array]:
        """New states replace the old ones only if the call succeeds."""
        arrays, chosen = self.signature(entry).arrange(inputs), self._model.entry(entry)
        shapes = [array.shape for array in arrays]
        self._running = self._executables.get((chosen, *shapes)) or self._load(chosen, shapes)
        self._latest = chosen
        outputs = self._running.run([*arrays, *(self._states[name] for name in chosen.reads)], self._arena)
        self._states |= zip(chosen.writes, outputs[len(chosen.output_names) :], strict=True)
        return dict(zip(chosen.output_names, outputs, strict=False))

    def attachments(self) -> Mapping[str, bytes]:
        return self._model.attachments

    def reset(self) -> None:
        self._states = {name: value.elements for name, value in self._model.states.items()}

    def take_states(self, contents: Sequence[bytes]) -> None:
        """In the model's order. One that has no bytes stays as it starts."""
        for (name, value), content in zip(self._model.states.items(), contents, strict=True):
            if content:
                self._states[name] = np.frombuffer(content, value.dtype.numpy).reshape(value.type.static_shape)

    def placement(self) -> dict[str, str]:
        with LOADING:
            executable = self._running
            if executable is None or not executable.steps:
                executable = self._loader.load(self._latest, example_sizes(self._latest.graph))
        # What depends on sizes alone was worked out at load, by the reference.
        return {node.name: "reference" for node in self._latest.graph.walk()} | _placement(executable)

    def _load(self, entry: Entry, shapes: Sequence[tuple[int, ...]]) -> Executable:
        with LOADING:
            executable = self._loader.load(entry, bind(entry.inputs, shapes))
        if len(self._executables) >= _CACHED_SIZES:
            del self._executables[next(iter(self._executables))]
        if executable.arena_bytes > self._arena.size:
            for other in self._executables.values():
                other.bind(None)
            self._arena = allocate_arena(executable.arena_bytes)
        self._executables[entry, *shapes] = executable
        return executable


def _placement(executable: Executable) -> dict[str, str]:
    found: dict[str, str] = {}
    for step in executable.steps:
        for inner in step.program.executables.values() if isinstance(step.program, ControlProgram) else ():
            found |= _placement(inner)
        found |= {node.name: step.delegate for node in step.graph.nodes}
    return found
