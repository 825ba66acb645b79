"""From a module or function, with example inputs, to a model."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np

from pocketgraph.converter.eager.capture.recording import Recording, record, record_with_state
from pocketgraph.converter.eager.core import trees
from pocketgraph.converter.eager.core.context import Storage, setting, watching
from pocketgraph.converter.eager.core.tensor import Tensor, type_of
from pocketgraph.converter.eager.core.trace import Constants
from pocketgraph.converter.eager.functions.creation import as_tensor
from pocketgraph.converter.eager.nn.module import Module, ModuleTrace
from pocketgraph.schema.errors import Error, Notice, located, quoted, require
from pocketgraph.schema.graph import Graph
from pocketgraph.schema.model import MAIN, Entry, InputShapes, Model
from pocketgraph.schema.types import DType, TensorType

Function = Callable[..., Any]


def _signature(function: Function) -> inspect.Signature | None:
    inner = inspect.unwrap(function)
    try:
        return inspect.signature(inner.forward if isinstance(inner, Module) else function)
    except (TypeError, ValueError):
        return None


def _parameter_names(function: Function) -> Iterator[str]:
    signature = _signature(function)
    for parameter in signature.parameters.values() if signature else ():
        if parameter.kind not in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            return
        yield parameter.name


def _as_example(leaf: Any, function: Function) -> Any:
    """Arrays and other frameworks' tensors become ours. Other things, such as flags, are passed on as they are."""
    if isinstance(leaf, Tensor) or not hasattr(leaf, "__array__"):
        return leaf
    if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype == np.float64:  # NumPy makes float64 unasked.
        weight = next(iter(function.parameters()), None) if isinstance(function, Module) else None
        return as_tensor(np.asarray(leaf)).to(DType.FLOAT32 if weight is None else weight.dtype)
    return as_tensor(np.asarray(leaf.detach() if hasattr(leaf, "detach") else leaf))


def _unique(names: Sequence[str]) -> tuple[str, ...]:
    taken: dict[str, None] = {}
    for name in names:
        taken[next(x for i in range(len(names) + 1) if (x := f"{name}_{i}" if i else name) not in taken)] = None
    return tuple(taken)


@dataclass(frozen=True)
class _Call:
    """A function with its example arguments."""

    run: Callable[[list[Tensor]], Any]
    inputs: dict[str, TensorType]

    @staticmethod
    def of(function: Function, examples: Any) -> _Call:
        require(callable(function), f"a model is a module or a function, not {type(function).__name__}")
        require(examples is not None, "capturing a model needs example_inputs, one tensor for each argument")
        by_name = isinstance(examples, Mapping)
        if not by_name:
            given = list(examples) if isinstance(examples, tuple | list) else [examples]
            names = [*_parameter_names(function), *(f"input_{i}" if i else "input" for i in range(len(given)))]
            examples = dict(zip(_unique(names), given, strict=False))
        leaves, rebuild = trees.flatten(examples)
        examples = rebuild(_as_example(leaf, function) for leaf in leaves)
        _check_arguments(function, examples, by_name)
        found = [("_".join(map(str, path)), x) for path, x in trees.items(examples) if isinstance(x, Tensor)]
        join = trees.split(examples)[1]

        def run(tensors: list[Tensor]) -> Any:
            return function(**join(tensors)) if by_name else function(*join(tensors).values())

        types = [type_of(x._payload) for _, x in found]
        return _Call(run, dict(zip(_unique([name for name, _ in found]), types, strict=True)))

    def shaped(self, shapes: InputShapes) -> list[tuple[str, TensorType]]:
        return [(name, type.with_shape(tuple(shapes.get(name, type.shape)))) for name, type in self.inputs.items()]


def _check_arguments(function: Function, examples: Mapping[str, Any], by_name: bool) -> None:
    try:
        if signature := _signature(function):
            signature.bind(**examples) if by_name else signature.bind(*examples.values())
    except TypeError as error:
        raise Error(f"example_inputs do not fit the model's arguments: {error}") from None


def _output_names(result: Any) -> tuple[str, ...]:
    paths = []
    for path, leaf in trees.items(result):
        if isinstance(leaf, Tensor):
            paths.append(path if path and isinstance(path[0], str) else ("output", *path))
        elif leaf is not None:
            raise Error(f"the model returns {type(leaf).__name__}; return only tensors, or tuples or dicts of them")
    return ("output",) if paths == [("output", 0)] else _unique(["_".join(map(str, path)) for path in paths])


def _entry(name: str, recording: Recording, states: Mapping[Storage, str]) -> Entry:
    output_names = _output_names(recording.result)
    writes = {states[storage]: value for storage, value in recording.writes.items() if storage in states}
    require(output_names or writes, "the model returns no tensor")
    graph = recording.graph(*recording.outputs, *writes.values())
    reads = {
        states[storage]: value
        for storage, value in recording.reads.items()
        if graph.consumers(value) or value in graph.outputs
    }
    graph = Graph((*recording.inputs, *reads.values()), graph.nodes, graph.outputs)
    return Entry(name, graph, tuple(x.name for x in recording.inputs), output_names, tuple(reads), tuple(writes))


def _live_states(recordings: Sequence[Recording]) -> list[Storage]:
    """The states that some output depends on, now or in a later call. A counter that nothing reads is not one."""
    live: set[Storage] = set()
    while True:
        count = len(live)
        for each in recordings:
            roots = (*each.outputs, *(value for storage, value in each.writes.items() if storage in live))
            graph = each.graph(*roots)
            live |= {storage for storage, value in each.reads.items() if graph.consumers(value) or value in roots}
        if len(live) == count:
            return [storage for storage in recordings[0].reads if storage in live]


def capture(
    source: Function | Mapping[str, Function], example_inputs: Any, shapes: InputShapes = MappingProxyType({})
) -> Model:
    """The model of a function or module. For a dict of them, and a dict of their examples, each is an entry point.

    Modules count as in eval mode, with a notice if that matters, unless the captured code itself calls `train()`.
    """
    if isinstance(source, Mapping):
        keyed = isinstance(example_inputs, Mapping) and source and set(example_inputs) == set(source)
        require(keyed, f"give example_inputs as a dict with the keys of the entry points, {list(source)}")
        calls = {name: _Call.of(function, example_inputs[name]) for name, function in source.items()}
    else:
        calls = {MAIN: _Call.of(source, example_inputs)}
    known = list(dict.fromkeys(name for call in calls.values() for name in call.inputs))
    for name in shapes:
        require(name in known, f"the model has no input {quoted(name)}; choose from {', '.join(map(quoted, known))}")
    constants = Constants()

    def run_entry(name: str, states: Sequence[Storage]) -> Recording:
        return record(calls[name].run, calls[name].shaped(shapes), states, ModuleTrace(constants, deploying=True))

    def run(states: Sequence[Storage]) -> list[Recording]:
        if not isinstance(source, Mapping):
            return [run_entry(MAIN, states)]
        recordings = []
        for name in calls:
            with located(f"entry {quoted(name)}"):
                recordings.append(run_entry(name, states))
        return recordings

    recordings = record_with_state(run)
    if any(training for each in recordings for training in each.trace.modes_read.values()):
        message = "the model is in training mode, and was captured in eval mode; call .eval() on it first"
        warnings.warn(message, Notice, stacklevel=2)
    live = _live_states(recordings)
    states = dict(zip(live, _unique([constants.names.get(storage, "state") for storage in live]), strict=True))
    entries = tuple(_entry(name, recording, states) for name, recording in zip(calls, recordings, strict=True))
    return Model(entries, {name: recordings[0].trace.value(s.payload, s) for s, name in states.items()})


@contextmanager
def as_deployed() -> Iterator[None]:
    """Run code eagerly as `capture` sees it: modules count as in eval mode, and what it changes is put back."""
    with watching() as watch, setting(evaluating=True, grad_enabled=True):
        try:
            yield
        finally:
            watch.undo()
