"""The public way to run a model."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterable, Mapping
from importlib import import_module
from numbers import Integral
from typing import TYPE_CHECKING, cast

from pocketgraph.devices import host
from pocketgraph.runtime.engine import Engine, Handover
from pocketgraph.runtime.forks import LOADING
from pocketgraph.runtime.signature import TensorInfo
from pocketgraph.runtime.source import ModelSource
from pocketgraph.runtime.workers import Workers, check_threads
from pocketgraph.schema.errors import located, quoted, require

if TYPE_CHECKING:
    from concurrent.futures import Future

    from numpy.typing import ArrayLike

    from pocketgraph.runtime.dispatcher import Dispatcher
    from pocketgraph.runtime.loader import DelegateChoice
    from pocketgraph.schema.files import PathLike
    from pocketgraph.schema.model import Model
    from pocketgraph.schema.types import Array

__all__ = ["Interpreter", "TensorInfo"]

_SESSIONS = "pocketgraph.delegates.cpu.session"
"""Found by name, as the delegates are, since they stand above the runtime."""


class Interpreter:
    """Runs a `.pocket` file, given by its path or its bytes.

    `delegates` lists backends in order of preference, by name or as `Delegate` classes. `threads` defaults to the
    number of big cores. `checksum=False` skips reading every byte at load; the structure is verified all the same.
    With a `seed`, the model's random ops give the same numbers each time that it is loaded or reset.

    Calls from several threads take turns. Separate interpreters run in parallel.
    """

    def __init__(
        self,
        model: PathLike | bytes | Model,
        delegates: Iterable[DelegateChoice] | None = None,
        threads: int | None = None,
        *,
        checksum: bool = True,
        seed: int | None = None,
    ) -> None:
        self._delegates, self._seed = listed_delegates(delegates), _chosen_seed(seed)
        self._threads = check_threads(host.default_threads() if threads is None else threads)
        with LOADING:
            self._source = ModelSource(model, checksum)
            sessions = import_module(_SESSIONS) if self._delegates in ([], ["cpu"]) else None
        session = sessions and sessions.open_session(self._source, self._threads, bool(self._delegates), self._seed)
        self._engine: Engine = session or self._dispatcher()
        self._lock, self._workers = threading.Lock(), Workers()
        _ALIVE.add(self)

    @property
    def inputs(self) -> list[TensorInfo]:
        """Of the default entry point, in the source's order."""
        return list(self._engine.signature(None).inputs)

    @property
    def outputs(self) -> list[TensorInfo]:
        return list(self._engine.signature(None).outputs)

    @property
    def entries(self) -> list[str]:
        """The names of the entry points. The first is the default."""
        return list(self._engine.signatures)

    @property
    def labels(self) -> list[str]:
        """The class names stored in the file, if any."""
        return list(self._engine.labels)

    @property
    def placement(self) -> dict[str, str]:
        """The delegate that really runs each node of the entry point that ran last, by node name."""
        with self._lock:
            return self._engine.placement()

    def prepare(self, picture: PathLike) -> Array:
        """A picture's file as the first input takes it: scaled, cropped and normalized as the model states."""
        with LOADING:
            from pathlib import Path

            from pocketgraph.runtime.data.images import load_image

        model = self._source.model
        require(isinstance(picture, str | os.PathLike), f"the picture is {type(picture).__name__}; give its path")
        require(model.entry().inputs, "the model takes no input")
        with located(quoted(picture)):
            return load_image(Path(picture), *next(iter(model.entry().inputs.items())), model.preprocessing)

    def run(self, *inputs: ArrayLike | Mapping[str, ArrayLike], entry: str | None = None) -> dict[str, Array]:
        """Take the inputs by position, or as one dict by name. Return new arrays by name, in the source's order.

        A call that fails leaves the model's state as it was.
        """
        with self._lock:
            try:
                return self._engine.run(entry, inputs)
            except Handover as handover:
                self._engine = dispatcher = self._dispatcher()
                dispatcher.take_states(handover.states)
            return self._engine.run(entry, inputs)

    def run_async(
        self, *inputs: ArrayLike | Mapping[str, ArrayLike], entry: str | None = None
    ) -> Future[dict[str, Array]]:
        """`run` on a thread of its own. The inputs are copied first, and calls run in the order given."""
        arrays = [array.copy() for array in self._engine.signature(entry).arrange(inputs)]
        return cast("Future[dict[str, Array]]", self._workers.submit("", lambda: self.run(*arrays, entry=entry)))

    def reset(self) -> None:
        """Put every state tensor back to what it starts from."""
        with self._lock:
            self._engine.reset()

    def _dispatcher(self) -> Dispatcher:
        with LOADING:
            from pocketgraph.runtime.dispatcher import Dispatcher

            return Dispatcher(self._source.model, self._delegates, self._threads, self._seed)


def _chosen_seed(seed: int | None) -> int:
    if seed is None:
        return int.from_bytes(os.urandom(8)) >> 1
    valid = isinstance(seed, Integral) and 0 <= seed < 1 << 63
    require(valid, f"the seed is {seed!r}; give a whole number from 0 to 2**63 - 1")
    return int(seed)


def listed_delegates(delegates: Iterable[DelegateChoice] | str | None) -> list[DelegateChoice]:
    return [name.strip() for name in delegates.split(",")] if isinstance(delegates, str) else list(delegates or ())


_ALIVE: weakref.WeakSet[Interpreter] = weakref.WeakSet()


def _unlock_in_child() -> None:
    """A thread that was inside `run` at the fork does not exist in the child, and would hold its lock for ever."""
    for interpreter in _ALIVE:
        interpreter._lock = threading.Lock()


os.register_at_fork(after_in_child=_unlock_in_child)
