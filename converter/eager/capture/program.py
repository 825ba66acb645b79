"""What `pg.jit` keeps of one capture."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pocketgraph.converter.eager.autodiff.recompute import Rerun
from pocketgraph.converter.eager.autodiff.sweeps import sources
from pocketgraph.converter.eager.capture.recording import Recording, record, record_with_state
from pocketgraph.converter.eager.core import trees
from pocketgraph.converter.eager.core.context import Storage, context, no_grad, note_read
from pocketgraph.converter.eager.core.tensor import Edge, Tensor, type_of, wrap
from pocketgraph.converter.eager.core.trace import Constants
from pocketgraph.converter.eager.functions.randomness import generator
from pocketgraph.converter.eager.nn.module import Module, ModuleTrace, current_trace
from pocketgraph.runtime.interpreter import Interpreter
from pocketgraph.runtime.loader import DelegateChoice
from pocketgraph.schema.errors import Error, Notice, require
from pocketgraph.schema.graph import Graph
from pocketgraph.schema.model import MAIN, Entry, Model


class JitProgram:
    """One capture, ready to run, with the conditions under which it is what the Python code would do."""

    def __init__(self, call: Callable[[list[Tensor]], Any], inputs: Sequence[Tensor], free: Sequence[Storage]) -> None:
        """The storages in `free` become inputs of the graph, though the code may not change them."""
        self.calls = 0
        self._input_edges: dict[Edge | None, int] = {}
        self._edges: list[Edge] = []
        """Where the outputs' gradients go: to the edges of arguments, as they were in the capture, and of weights."""
        self._tracked: list[bool] = []
        """Whether each output requires a gradient."""
        self._places: list[tuple[Module, str]] = []
        """The attributes that the code sets to tensors. They are outputs of the graph, after the result."""

        def traced(arguments: list[Tensor]) -> Any:
            pairs = zip(arguments, inputs, strict=True)
            self._input_edges = {x.requires_grad_()._edge: i for i, (x, y) in enumerate(pairs) if y.requires_grad}
            result, trace = call(arguments), current_trace()
            assert trace is not None
            held = {place: getattr(*place) for place in (*trace.rebound, *trace.carried)}
            attributes = {place: x for place, x in held.items() if trees.tensors(x)}
            self._places = list(attributes)
            trace.stores_gradient |= any(x.grad_fn is not None for x in arguments)
            outputs = trees.tensors(returned := (result, list(attributes.values())))
            self._edges, self._tracked = sources(outputs, trace.start), [y.requires_grad for y in outputs]
            return returned

        def run(states: Sequence[Storage]) -> list[Recording]:
            types = [(f"input_{i}", type_of(x._payload)) for i, x in enumerate(inputs)]
            return [record(traced, types, states, ModuleTrace(Constants(), deploying=False))]

        self._adopt(*record_with_state(run, free))

    def _adopt(self, recording: Recording) -> None:
        trace = recording.trace
        reached = any(edge and edge[0] in trace.graded for edge in self._input_edges)
        require(not reached, "backward() inside pg.jit reaches an argument that requires a gradient; use pg.grad")
        # A state that is replaced, not changed in place, is read from its attribute.
        self._followed = {old._storage: place for place, old in trace.rebound.items() if place in self._places}
        writes = {storage: value for storage, value in recording.writes.items() if storage not in self._followed}
        self.states, self._writes = list(recording.reads), list(writes)
        self._changed_inputs, self._draws = list(recording.changed_inputs), list(trace.draws.values())
        self._grads = {leaf: value is not None for leaf, value in recording.grads.items()}
        self._join = trees.split(recording.result)[1]
        self._modes, self._guards = trace.modes_read, trace.guards
        self._new_modes, self._old_grads = trace.modes_set, trace.grads_read
        self._revisions = {module: module._revision for module in trace.paths}
        # A gradient comes from running the code again, which cannot reach what the code stored in the first run.
        self._eager = not self._grads and (trace.stores_gradient or bool(self._edges and self._places))
        self._read = {storage: storage.tracked for storage in recording.watch.read}
        self._constants = {storage: storage.version for storage in self._read if storage not in recording.reads}
        grads = (value for value in recording.grads.values() if value is not None)
        graph = recording.graph(*recording.outputs, *writes.values(), *recording.changed_inputs.values(), *grads)
        self.graph = Graph((*recording.inputs, *recording.reads.values(), *trace.draws), graph.nodes, graph.outputs)

    def load(self, delegates: Sequence[DelegateChoice] | None, threads: int | None) -> None:
        from pocketgraph.converter import naming, passes  # Eager work alone should not pay for importing them.

        inputs, outputs = (tuple(map(str, range(len(values)))) for values in (self.graph.inputs, self.graph.outputs))
        model = naming.with_unique_names(passes.optimize(Model((Entry(MAIN, self.graph, inputs, outputs),))))
        self.interpreter = Interpreter(model, delegates, threads)

    def watch(self, modules: Iterable[Module]) -> None:
        """Also depend on the attributes of modules that the code may read without calling them."""
        self._revisions |= {inner: inner._revision for module in modules for inner in module.modules()}

    def suits_modes(self) -> bool:
        return all(module._training == mode for module, mode in self._modes.items())

    def suits_python(self) -> bool:
        """Whether the modules still have their attributes, and the leaves their gradients and `requires_grad`."""
        return (
            all(guard() for guard in self._guards)
            and all(self._same_grad(leaf.grad, old) for leaf, old in self._old_grads.items())
            and self._same_attributes()
            and not (context.grad_enabled and any(storage.tracked != was for storage, was in self._read.items()))
        )

    def _same_attributes(self) -> bool:
        return all(module._revision == revision for module, revision in self._revisions.items())

    def _same_grad(self, new: Tensor | None, old: Tensor | None) -> bool:
        return new is old or (new is not None and old is not None and old._storage not in self._read)

    def changed(self) -> list[Storage]:
        return [storage for storage, version in self._constants.items() if storage.version != version]

    def run(self, call: Callable[[list[Tensor]], Any], inputs: list[Tensor], same_variables: Callable[[], bool]) -> Any:
        self.calls += 1
        for storage in self._read if context.watches else ():
            note_read(storage)
        if self._changed_inputs or self._writes:
            written = [*self._writes, *(inputs[i]._storage for i in self._changed_inputs)]
            held = [*self.states, *self._constants, *(x._storage for x in inputs)]
            if any(held.count(x._storage) > 1 for x in inputs if x._storage in written):
                raise Error("a function under pg.jit changes a tensor that reaches it twice; pass a .clone()")
        differentiable = context.grad_enabled and self._edges and not self._grads
        if self._eager:
            message = "pg.jit runs code eagerly if it stores tensors while gradients are recorded; use pg.no_grad()"
            warnings.warn(message, Notice, stacklevel=3)
            return call(inputs)
        rerun = self._rerun(call, inputs, same_variables) if differentiable else None
        states = (getattr(*self._followed[s]) if s in self._followed else wrap(s.payload) for s in self.states)
        arrays = [x._array() for x in (*inputs, *states)]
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
        result, attributes = self._join(outputs)
        for (module, name), value in zip(self._places, attributes, strict=True):
            vars(module)[name] = value  # Not `setattr`, which would count as a change to the module.
        return result

    def _rerun(
        self, call: Callable[[list[Tensor]], Any], inputs: list[Tensor], same_variables: Callable[[], bool]
    ) -> Rerun:
        read = [*self._read, *(x._storage for x in inputs)]
        before = {storage: storage.payload for storage in self._writes}
        versions = {storage: storage.version for storage in read if storage not in before}

        def same_code() -> bool:
            return self.suits_modes() and self._same_attributes() and same_variables()

        return Rerun("pg.jit", lambda: call(inputs), versions, before, generator.bit_generator.state, same_code)
