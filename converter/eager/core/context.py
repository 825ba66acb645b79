"""What is going on in this thread: whether gradients are recorded, and who is watching or capturing."""

from __future__ import annotations

import inspect
import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, wraps
from typing import Any, TypeAlias

from pocketgraph.converter.eager.core.trace import Trace
from pocketgraph.schema.graph import Value
from pocketgraph.schema.types import Array

Payload: TypeAlias = Array | Value
"""A tensor's elements, or under capture the value that will hold them. An array is never written to."""

tick = itertools.count(1).__next__
"""The clock that orders storages, their versions and recorded steps."""


class Storage:
    """What a tensor shares with its views. A change in place gives it a new payload and version."""

    __slots__ = ("born", "payload", "tracked", "version")

    def __init__(self, payload: Payload) -> None:
        self.payload = payload
        self.born = self.version = tick()
        self.tracked = False
        """Whether a leaf that holds it was last told to require a gradient."""

    def write(self, payload: Payload) -> None:
        for watch in context.watches:
            if self.born < watch.start:
                watch.written.setdefault(self, (self.payload, self.version))
        self.payload, self.version = payload, tick()


class Watch:
    """Notes what some code does to the tensors and modules that were there before it, so that it can be undone."""

    def __init__(self) -> None:
        self.start = tick()
        self.read: dict[Storage, int] = {}
        """The version at the first read."""
        self.written: dict[Storage, tuple[Payload, int]] = {}
        """The payload and version before the first write."""
        self.restorers: list[Callable[[], object]] = []

    def undo(self) -> None:
        for storage, before in self.written.items():
            storage.payload, storage.version = before
        while self.restorers:
            self.restorers.pop()()


class _ThreadState(threading.local):
    grad_enabled = True
    evaluating = False
    """Whether every module counts as in eval mode."""
    trace: Trace | None = None
    watches: tuple[Watch, ...] = ()


context = _ThreadState()


@contextmanager
def setting(**changes: object) -> Iterator[None]:
    before = {name: getattr(context, name) for name in changes}
    vars(context).update(changes)
    try:
        yield
    finally:
        vars(context).update(before)


@contextmanager
def watching() -> Iterator[Watch]:
    watch = Watch()
    with setting(watches=(*context.watches, watch)):
        yield watch


def note_read(storage: Storage) -> None:
    for watch in context.watches:
        if storage.born < watch.start:
            watch.read.setdefault(storage, storage.version)


def undoable_set(owner: object, name: str, value: object, born: int = 0) -> None:
    """Set an attribute in a way that the watches which began after `born` can undo."""
    for watch in context.watches:
        if born < watch.start:
            if hasattr(owner, name):
                watch.restorers.append(partial(object.__setattr__, owner, name, getattr(owner, name)))
            else:
                watch.restorers.append(lambda: vars(owner).pop(name, None))
    object.__setattr__(owner, name, value)


class GradMode:
    """Sets whether steps are recorded, as a context manager or as a decorator."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._outer: list[bool] = []

    def __enter__(self) -> None:
        self._outer.append(context.grad_enabled)
        context.grad_enabled = self._enabled

    def __exit__(self, *failure: object) -> None:
        context.grad_enabled = self._outer.pop()

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def call(*arguments: Any, **options: Any) -> Any:
            with GradMode(self._enabled):
                return function(*arguments, **options)

        @wraps(function)
        def generate(*arguments: Any, **options: Any) -> Iterator[Any]:
            items, end = function(*arguments, **options), object()
            while (item := GradMode(self._enabled)(next)(items, end)) is not end:
                yield item

        return generate if inspect.isgeneratorfunction(function) else call


def no_grad(function: Callable[..., Any] | None = None) -> Any:
    """Record nothing for `backward`. A context manager, or a decorator."""
    return GradMode(False) if function is None else GradMode(False)(function)


def enable_grad() -> GradMode:
    return GradMode(True)


def inference_mode(mode: bool = True) -> GradMode:
    return GradMode(not mode)


def set_grad_enabled(mode: bool) -> AbstractContextManager[object]:
    """Takes effect at once. As a context manager, it puts the earlier mode back at the end."""
    stack = ExitStack()
    stack.enter_context(GradMode(mode))
    return stack


class Handle:
    """What registering a hook returns."""

    def __init__(self, remove: Callable[[], object]) -> None:
        self.remove = remove


def is_grad_enabled() -> bool:
    return context.grad_enabled
