"""The public way to run a model."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import ArrayLike

from pocketgraph.runtime.executable import ControlProgram, Executable, allocate_arena
from pocketgraph.runtime.inputs import arrange
from pocketgraph.runtime.loader import DelegateChoice, Loader
from pocketgraph.runtime.states import States
from pocketgraph.schema import reader
from pocketgraph.schema.errors import Error
from pocketgraph.schema.files import PathLike
from pocketgraph.schema.graph import Value
from pocketgraph.schema.model import Entry, Model
from pocketgraph.schema.records import record
from pocketgraph.schema.specialize import bind, example_sizes, free_sizes
from pocketgraph.schema.types import Array

if TYPE_CHECKING:
    from concurrent.futures import Future

_CACHED_SIZES = 64
_SHAPE = attrgetter("shape")


@record
class TensorInfo:
    """An input or output. A size that is free is given as its name or expression."""

    name: str
    shape: tuple[int | str, ...]
    dtype: np.dtype[Any]
    scale: float | None = None
    """If the tensor is quantized, an element `q` stands for `(q - zero_point) * scale`."""
    zero_point: int | None = None


class Interpreter:
    """Runs a `.pocket` file, given by its path or its bytes.

    `delegates` lists backends in order of preference, by name or as `Delegate` classes. `threads` defaults to the
    number of big cores. `checksum=False` skips reading every byte at load; the structure is verified all the same.

    Calls from several threads take turns. Separate interpreters run in parallel.
    """

    def __init__(
        self,
        model: PathLike | bytes | Model,
        delegates: Iterable[DelegateChoice] | None = None,
        threads: int | None = None,
        *,
        checksum: bool = True,
    ) -> None:
        self._model = _open(model, checksum)
        self._loader = Loader(self._model, delegates, threads)
        self._default = self._latest = self._model.entry()
        self._executables: dict[tuple[object, ...], Executable] = {}
        self._running: Executable | None = None
        self._dtypes = {e.name: [value.dtype.numpy for value in e.inputs.values()] for e in self._model.entries}
        self._arena = allocate_arena(0)
        self._states = States(self._model)
        self._lock = threading.Lock()
        _ALIVE.add(self)
        if not free_sizes(self._default.graph.inputs):
            shapes = [value.type.static_shape for value in self._default.inputs.values()]
            self._running = self._load(self._default, shapes)

    @property
    def inputs(self) -> list[TensorInfo]:
        """Of the default entry point, in the source's order."""
        return _describe(self._default.inputs)

    @property
    def outputs(self) -> list[TensorInfo]:
        return _describe(self._default.outputs)

    @property
    def entries(self) -> list[str]:
        """The names of the entry points. The first is the default."""
        return [entry.name for entry in self._model.entries]

    @property
    def labels(self) -> list[str]:
        """The class names stored in the file, if any."""
        return list(self._model.labels)

    @property
    def placement(self) -> dict[str, str]:
        """The delegate that really runs each node of the entry point that ran last, by node name."""
        with self._lock:
            executable = self._running or self._loader.load(self._default, example_sizes(self._default.graph))
            # What depends on sizes alone was worked out at load, by the reference.
            return {node.name: "reference" for node in self._latest.graph.nodes} | _placement(executable)

    def run(self, *inputs: ArrayLike | Mapping[str, ArrayLike], entry: str | None = None) -> dict[str, Array]:
        """Take the inputs by position, or as one dict by name. Return new arrays by name, in the source's order.

        A call that fails leaves the model's state as it was.
        """
        chosen = self._default if entry is None else self._model.entry(entry)
        return self._run(chosen, arrange(chosen, self._dtypes[chosen.name], inputs))

    def run_async(
        self, *inputs: ArrayLike | Mapping[str, ArrayLike], entry: str | None = None
    ) -> Future[dict[str, Array]]:
        """`run` on a thread of its own. The inputs are copied first, and calls run in the order given."""
        chosen = self._model.entry(entry)
        arrays = [array.copy() for array in arrange(chosen, self._dtypes[chosen.name], inputs)]
        return cast("Future[dict[str, Array]]", self._loader.workers.submit("", lambda: self._run(chosen, arrays)))

    def reset(self) -> None:
        """Put every state tensor back to what it starts from."""
        with self._lock:
            self._states.reset()

    def _run(self, entry: Entry, inputs: list[Array]) -> dict[str, Array]:
        key: tuple[Any, ...] = (entry, inputs[0].shape) if len(inputs) == 1 else (entry, *map(_SHAPE, inputs))
        with self._lock:
            self._running = self._executables.get(key) or self._load(entry, key[1:])
            self._latest = entry
            if entry.reads or entry.writes:
                outputs = self._states.run(self._running, entry, inputs, self._arena)
            else:
                outputs = self._running.run(inputs, self._arena)
        if len(outputs) == 1:  # Much quicker than the general case.
            return {entry.output_names[0]: outputs[0]}
        return dict(zip(entry.output_names, outputs))  # noqa: B905

    def _load(self, entry: Entry, shapes: Sequence[tuple[int, ...]]) -> Executable:
        executable = self._loader.load(entry, bind(entry.inputs, shapes))
        if len(self._executables) >= _CACHED_SIZES:
            del self._executables[next(iter(self._executables))]
        if executable.arena_bytes > self._arena.size:
            for other in self._executables.values():
                other.bind(None)
            self._arena = allocate_arena(executable.arena_bytes)
        self._executables[entry, *shapes] = executable
        return executable


def _open(model: object, checksum: bool) -> Model:
    if isinstance(model, str | os.PathLike):
        return reader.load(model, checksum=checksum)
    if isinstance(model, bytes | bytearray | memoryview):
        return reader.parse(bytes(model), checksum=checksum)
    found = getattr(model, "_model", model)  # What `convert` returns runs without being saved.
    if not isinstance(found, Model):
        raise Error(f"cannot run a {type(model).__name__}; give the path of a .pocket file, or the result of convert")
    return found


def _describe(tensors: Mapping[str, Value]) -> list[TensorInfo]:
    infos = []
    for name, value in tensors.items():
        shape, found = tuple(size if isinstance(size, int) else str(size) for size in value.shape), value.quantization
        scaling = (float(found.scale), found.zero_point) if found is not None and found.per_tensor else ()
        infos.append(TensorInfo(name, shape, value.dtype.numpy, *scaling))
    return infos


def _placement(executable: Executable) -> dict[str, str]:
    found: dict[str, str] = {}
    for step in executable.steps:
        for inner in step.program.executables.values() if isinstance(step.program, ControlProgram) else ():
            found |= _placement(inner)
        found |= {node.name: step.delegate for node in step.graph.nodes}
    return found


_ALIVE: weakref.WeakSet[Interpreter] = weakref.WeakSet()


def _unlock_in_child() -> None:
    """A thread that was inside `run` at the fork does not exist in the child, and would hold its lock for ever."""
    for interpreter in _ALIVE:
        interpreter._lock = threading.Lock()


os.register_at_fork(after_in_child=_unlock_in_child)
