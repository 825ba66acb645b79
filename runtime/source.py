"""The model that an interpreter was given. A file is mapped at once, but its graph is decoded only on demand."""

from __future__ import annotations

import mmap
import os
from collections.abc import Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING

from pocketgraph.runtime.forks import LOADING
from pocketgraph.schema import files, limits
from pocketgraph.schema.errors import Error, located, quoted

if TYPE_CHECKING:
    from pocketgraph.schema.model import Model

_READERS_OWN_LIMITS = limits.NODES, limits.RANK, limits.NESTING


class ModelSource:
    def __init__(self, given: object, checksum: bool) -> None:
        self.checksum = checksum
        self.content: memoryview | None = None
        self._model: Model | None = None
        self._path = given if isinstance(given, str | os.PathLike) else None
        if self._path is not None:
            self.content = files.mapped(self._path)
        elif isinstance(given, bytes | bytearray | memoryview):
            self.content = memoryview(bytes(given))
        else:
            self._model = _in_memory(given)
        if any(limit.variable in os.environ for limit in _READERS_OWN_LIMITS):
            self._model = self.model

    @property
    def is_mapped(self) -> bool:
        return self.content is not None and isinstance(self.content.obj, mmap.mmap)

    @property
    def model(self) -> Model:
        if self._model is None:
            assert self.content is not None
            with LOADING, nullcontext() if self._path is None else located(quoted(self._path)):
                from pocketgraph.schema import reader

                self._model = reader.parse(self.content, checksum=self.checksum)
        return self._model

    def check_shapes(self, entry: str | None, shapes: Sequence[tuple[int, ...]]) -> None:
        """`Error` if the entry point does not take inputs of these shapes."""
        with LOADING:
            from pocketgraph.schema.specialize import bind, specialize

        chosen = self.model.entry(entry)
        specialize(chosen.graph, bind(chosen.inputs, shapes))


def _in_memory(given: object) -> Model:
    from pocketgraph.schema.model import Model

    found = getattr(given, "_model", given)  # What `convert` returns runs without being saved.
    if not isinstance(found, Model):
        raise Error(f"cannot run a {type(given).__name__}; give the path of a .pocket file, or the result of convert")
    return found
