"""`pg.jit`: capture a function, optimize its graph, and run that on the delegates for as long as it stays true."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from types import MethodType
from typing import Any

import numpy as np

from pocketgraph.converter.eager import trees
from pocketgraph.converter.eager.context import Storage, context, no_grad
from pocketgraph.converter.eager.core import Edge, Tensor, type_of, wrap
from pocketgraph.converter.eager.creation import as_tensor
from pocketgraph.converter.eager.randomness import generator
from pocketgraph.converter.eager.recompute import Rerun
from pocketgraph.converter.eager.recording import Recording, record, record_with_state
from pocketgraph.converter.eager.sweeps import sources
from pocketgraph.converter.eager.trace import Constants, Trace
from pocketgraph.runtime.interpreter import Interpreter
from pocketgraph.runtime.loader import DelegateChoice
from pocketgraph.schema.errors import Error, require
from pocketgraph.schema.graph import Graph
from pocketgraph.schema.model import MAIN, Entry, Model

_MAX_PROGRAMS = 64
_FEW_CALLS = 3
"""Weights are constants, which lets the passes fold them. One that changes within so many calls becomes an input."""


class _Program:
    """One capture, ready to run, with the conditions under which it is what the Python code would do."""

    def __init__(self, call: Callable[[list[Tensor]], Any], inputs: Sequence[Tensor], free: Sequence[Storage]) -> None:
        self.calls = 0
        self._input_edges: dict[Edge | None, int] = {}
        self._edges: list[Edge] = []

        def traced(arguments: list[Tensor]) -> Any:
            pairs = zip(arguments, inputs, strict=True)
            self._input_edges = {x.requires_grad_()._edge: i for i, (x, y) in enumerate(pairs) if y.requires_grad}
            result = call(arguments)
            self._edges = sources(trees.tensors(result), context.watches[-1].start)
            self._tracked = [y.requires_grad for y in trees.tensors(result)]
            return result

        def run(states: Sequence[Storage]) -> list[Recording]:
            types = [(f"input_{i}", type_of(x._payload)) for i, x in enumerate(inputs)]
            return [record(traced, types, states, Trace(Constants(), deploying=False))]

        (recording,) = record_with_state(run, free)
        trace = recording.trace
        reached = any(edge and edge[0] in trace.graded for edge in self._input_edges)
        require(not reached, "backward() inside pg.jit reaches an argument that requires a gradient; use pg.grad")
        self.states, self._writes = list(recording.reads), list(recording.writes)
        self._changed_inputs, self._draws = list(recording.changed_inputs), list(trace.draws.values())
        self._grads = {leaf: value is not None for leaf, value in recording.grads.items()}
        self._join = trees.split(recording.result)[1]
        self._modes, self._guards = trace.modes_read, trace.guards
        self._new_modes = trace.modes_set
        self._revisions = {module: module._revision for module in trace.paths}
        self._read = {storage: storage.tracked for storage in recording.watch.read}
        self._constants = {storage: storage.version for storage in self._read if storage not in recording.reads}
        grads = (value for value in recording.grads.values() if value is not None)
        graph = recording.graph(
            *recording.outputs, *recording.writes.values(), *recording.changed_inputs.values(), *grads
        )
        self.graph = Graph((*recording.inputs, *recording.reads.values(), *trace.draws), graph.nodes, graph.outputs)

    def load(self, delegates: Sequence[DelegateChoice] | None, threads: int | None) -> None:
        from pocketgraph.converter import naming, passes  # Eager work alone should not pay for importing them.

        names = (tuple(map(str, range(len(values)))) for values in (self.graph.inputs, self.graph.outputs))
        model = naming.with_unique_names(passes.optimize(Model((Entry(MAIN, self.graph, *names),))))
        self.interpreter = Interpreter(model, delegates, threads)

    def suits_modes(self) -> bool:
        return all(module._training == mode for module, mode in self._modes.items())

    def suits_python(self) -> bool:
        """Whether the modules have the attributes that they had, and the same leaves require gradients."""
        return (
            all(guard() for guard in self._guards)
            and all(module._revision == revision for module, revision in self._revisions.items())
            and not (context.grad_enabled and any(storage.tracked != was for storage, was in self._read.items()))
        )

    def changed(self) -> list[Storage]:
        return [storage for storage, version in self._constants.items() if storage.version != version]

    def run(self, call: Callable[[list[Tensor]], Any], inputs: list[Tensor]) -> Any:
        self.calls += 1
        if self._changed_inputs or self._writes:
            written = [*self._writes, *(inputs[i]._storage for i in self._changed_inputs)]
            held = [*self.states, *self._constants, *(x._storage for x in inputs)]
            if any(held.count(x._storage) > 1 for x in inputs if x._storage in written):
                raise Error("a function under pg.jit changes a tensor that reaches it twice; pass a .clone()")
        rerun = self._rerun(call, inputs) if context.grad_enabled and self._edges and not self._grads else None
        arrays = [x._array() for x in inputs] + [wrap(storage.payload)._array() for storage in self.states]
        results = iter(self.interpreter.run(*arrays, *(draw(generator) for draw in self._draws)).values())
        outputs = [wrap(next(results)) for _ in self._tracked]
        for storage in self._writes:
            storage.write(next(results))
        with no_grad():
            for i in self._changed_inputs:
                inputs[i].copy_(next(results))
        for leaf, is_set in self._grads.items():
            leaf.set(wrap(next(results)) if is_set else None)
        for module, mode in self._new_modes.items():
            module.training = mode
        if rerun is not None:
            edges = [inputs[self._input_edges[e]]._edge if e in self._input_edges else e for e in self._edges]
            rerun.attach(outputs, list(dict.fromkeys(filter(None, edges))))
            outputs = [y if tracked else y.detach() for y, tracked in zip(outputs, self._tracked, strict=True)]
        return self._join(outputs)

    def _rerun(self, call: Callable[[list[Tensor]], Any], inputs: list[Tensor]) -> Rerun:
        read = [*self._read, *(x._storage for x in inputs)]
        before = {storage: storage.payload for storage in self._writes}
        versions = {storage: storage.version for storage in read if storage not in before}
        return Rerun("pg.jit", lambda: call(inputs), versions, before, generator.bit_generator.state)


def _variables(function: Any) -> list[Any]:
    """What the closure and the global names of a plain function hold now."""
    function = inspect.unwrap(getattr(function, "__func__", function))
    if not inspect.isfunction(function):
        return []
    found = [function.__globals__.get(name) for name in function.__code__.co_names]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It has not been assigned yet.
            found.append(cell.cell_contents)
    return found


class Compiled:
    """What `pg.jit` returns. It offers the attributes of the function or module that it wraps."""

    def __init__(self, function: Any, delegates: Iterable[DelegateChoice] | None, threads: int | None) -> None:
        require(callable(function), f"pg.jit takes a function or a module, not {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function, self._threads = function, threads
        self._delegates = None if delegates is None else [delegates] if isinstance(delegates, str) else [*delegates]
        self._programs: dict[object, list[_Program]] = {}
        self._variables = _variables(function)
        self._latest: _Program | None = None

    @property
    def placement(self) -> dict[str, str]:
        """The delegate that ran each node in the latest call, by node name."""
        return {} if self._latest is None else self._latest.interpreter.placement

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._function, name)

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if context.trace is not None:
            return self._function(*arguments, **options)
        leaves, rebuild = trees.flatten((arguments, options))
        given = rebuild(as_tensor(x) if isinstance(x, np.ndarray) else x for x in leaves)
        inputs, fill = trees.split(given)

        def call(tensors: list[Tensor]) -> Any:
            positional, named = fill(tensors)
            return self._function(*positional, **named)

        self._latest = self._program(_signature(given), call, inputs)
        return self._latest.run(call, inputs)

    def _program(self, signature: object, call: Callable[[list[Tensor]], Any], inputs: list[Tensor]) -> _Program:
        if not all(map(operator.is_, self._variables, _variables(self._function))):
            self._programs.clear()
        programs, free = self._programs.setdefault(signature, []), []
        if (program := next((each for each in programs if each.suits_modes()), None)) is not None:
            if program.suits_python() and not program.changed():
                return program
            programs.remove(program)
            free = program.states + (program.changed() if program.calls <= _FEW_CALLS else [])
        program = _Program(call, inputs, free)
        program.load(self._delegates, self._threads)
        programs.append(program)
        self._variables = _variables(self._function)
        if len(self._programs) > _MAX_PROGRAMS:
            del self._programs[next(iter(self._programs))]
        return program


def _signature(arguments: Any) -> object:
    parts: list[object] = [context.grad_enabled]
    for path, x in trees.items(arguments):
        if isinstance(x, Tensor):
            parts.append((path, x.dtype, x._shape, x.requires_grad))
        else:
            require(isinstance(x, Hashable), f"pg.jit cannot take a {type(x).__name__}; pass tensors or plain values")
            parts.append((path, type(x), x))
    return tuple(parts)


def jit(function: Any = None, delegates: Iterable[DelegateChoice] | None = None, threads: int | None = None) -> Any:
    """`function`, or a module, run as an optimized graph. It serves as a decorator too, with or without arguments.

    It is captured at the first call for each combination of tensor types, other arguments and train or eval modes, and
    again when a weight or a module's attribute has changed. `backward` through its result runs the Python code again.
    """
    if function is None:
        return functools.partial(jit, delegates=delegates, threads=threads)
    return Compiled(function, delegates, threads)
