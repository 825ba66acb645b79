"""Running code on tensors that stand for a graph's values. Conversion and `pg.jit` both start here.

A tensor that exists before the run, such as a parameter, becomes a constant. If the code changes it, it becomes a state
instead: then the code is run once more, with that tensor as one of the graph's inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from pocketgraph.converter.eager.core import trees
from pocketgraph.converter.eager.core.context import Storage, Watch, context, setting, undoable_set, watching
from pocketgraph.converter.eager.core.symbolic import SymbolicSize
from pocketgraph.converter.eager.core.tensor import Leaf, Tensor, type_of, wrap
from pocketgraph.converter.eager.functions.creation import as_tensor
from pocketgraph.converter.eager.nn.module import ModuleTrace
from pocketgraph.schema.errors import Error, located, quoted, require
from pocketgraph.schema.graph import Graph, Value
from pocketgraph.schema.types import TensorType


@dataclass(frozen=True)
class Recording:
    """One run of a function under capture. Everything that the run changed has been put back."""

    trace: ModuleTrace
    watch: Watch
    inputs: list[Value]
    result: Any
    """What the function returned, with tensors that stand for values."""
    outputs: list[Value]
    """For the tensors of `result`."""
    reads: dict[Storage, Value]
    writes: dict[Storage, Value]
    changed_inputs: dict[int, Value]
    """The new contents of the arguments that were changed in place, by position."""
    grads: dict[Leaf, Value | None]

    def graph(self, *outputs: Value) -> Graph:
        """The nodes that `outputs` need, with no inputs yet."""
        return Graph((), tuple(self.trace.builder.nodes), outputs).pruned()


Run: TypeAlias = Callable[[Sequence[Storage]], list[Recording]]


def record(
    call: Callable[[list[Tensor]], Any],
    inputs: Sequence[tuple[str, TensorType]],
    states: Sequence[Storage],
    trace: ModuleTrace,
) -> Recording:
    values = [trace.input(Value(name, type)) for name, type in inputs]
    reads = {storage: trace.input(Value("state", type_of(storage.payload))) for storage in states}

    def value(x: Tensor) -> Value:
        return trace.value(x._payload, x._storage)

    with watching() as watch, setting(trace=trace, grad_enabled=trace.deploying or context.grad_enabled):
        try:
            for storage, read in reads.items():
                storage.write(read)
            arguments = [wrap(x) for x in values]
            leaves, rebuild = trees.flatten(call(arguments))
            result = rebuild(as_tensor(x) if isinstance(x, SymbolicSize) else x for x in leaves)
            outputs = list(map(value, trees.tensors(result)))
            writes = {s: trace.value(s.payload, s) for s in watch.written if s.payload is not reads.get(s)}
            for (module, name), old in trace.rebound.items():
                if isinstance(new := getattr(module, name), Tensor) and new is not old and old._storage in watch.read:
                    require(old._base is None, f"the attribute {quoted(name)} is state, so it cannot start as a view")
                    writes[old._storage] = value(new)
            changed = {i: value(x) for i, x in enumerate(arguments) if x._payload is not values[i]}
            grads = {leaf: None if leaf.grad is None else value(leaf.grad) for leaf in trace.graded}
        finally:
            watch.undo()
    for storage, written in writes.items():
        if written.type != type_of(storage.payload):
            raise Error(f"a state starts as {type_of(storage.payload)} and becomes {written.type}; keep its type fixed")
    return Recording(trace, watch, values, result, outputs, reads, writes, changed, grads)


def record_with_state(run: Run, known: Sequence[Storage] = ()) -> list[Recording]:
    """Run again until all that is written was an input."""
    states = list(known)
    for _ in range(4):
        recordings = run(states)
        found = list(dict.fromkeys([*states, *(storage for each in recordings for storage in each.writes)]))
        if len(found) == len(states):
            _check_repeatable(recordings, run, states)
            return recordings
        states = found
    raise Error("the captured code changes other tensors on each call; make its state beforehand")


def _check_repeatable(recordings: Sequence[Recording], run: Run, states: Sequence[Storage]) -> None:
    """A graph cannot follow what a module keeps in Python. So if there is any, a second call must not depend on it."""
    carried = {place: value for each in recordings for place, value in each.trace.carried.items()}
    if not carried:
        return
    names = ", ".join(quoted(name) for name in dict.fromkeys(name for _, name in carried))
    with watching() as watch, located(f"the model keeps {names} from one call to the next"):
        try:
            for (module, name), value in carried.items():
                undoable_set(module, name, value)
            same = all(map(_same_graph, recordings, run(states)))
        finally:
            watch.undo()
        require(same, "a graph can do that only in a tensor that exists beforehand; use register_buffer")


def _same_graph(first: Recording, second: Recording) -> bool:
    a, b = (each.graph(*each.outputs, *each.writes.values()) for each in (first, second))
    if len({tuple(node.op.name if node.op.subgraphs else node.op for node in g.walk()) for g in (a, b)}) > 1:
        return False
    constants = ([v for node in g.walk() for v in node.inputs if v.is_constant] + g.constants() for g in (a, b))
    return all(x is y or np.array_equal(x.real, y.real, equal_nan=True) for x, y in zip(*constants, strict=False))
