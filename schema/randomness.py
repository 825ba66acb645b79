"""The key that a model's random ops draw from. It is state, so a graph stays a function of its inputs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from pocketgraph.schema import ops
from pocketgraph.schema.builder import Builder, Rewriter, rewrite
from pocketgraph.schema.graph import Graph, Node, Value, constant
from pocketgraph.schema.model import Entry, Model
from pocketgraph.schema.ops.chance import RANDOM_KEY, philox
from pocketgraph.schema.types import DType, TensorType

_KEY_TYPE = TensorType(DType.INT64, (2,))


def draws(graph: Graph) -> bool:
    return any(isinstance(node.op, ops.Random) for node in graph.walk())


def with_seed(model: Model, seed: int) -> Model:
    if RANDOM_KEY not in model.states:
        return model
    return replace(model, states={**model.states, RANDOM_KEY: constant(np.array([seed, 0], np.int64))})


def with_key(model: Model) -> Model:
    """Each entry point that draws reads the key, and writes it back with one more call."""
    if RANDOM_KEY in model.states or not any(draws(entry.graph) for entry in model.entries):
        return model
    streams = count()

    def keyed(entry: Entry) -> Entry:
        graph = _keyed(entry.graph, streams, calls=1)
        return replace(entry.with_graph(graph), reads=(*entry.reads, RANDOM_KEY), writes=(*entry.writes, RANDOM_KEY))

    entries = tuple(keyed(entry) if draws(entry.graph) else entry for entry in model.entries)
    return replace(model, entries=entries, states={**model.states, RANDOM_KEY: constant(np.zeros(2, np.int64))})


def _keyed(graph: Graph, streams: Iterator[int], calls: int = 0) -> Graph:
    """With the key as a last input, and if `calls` is given, the key after as many more as a last output."""
    key = Value(RANDOM_KEY, _KEY_TYPE)

    def supply(b: Rewriter, node: Node) -> Sequence[Value] | None:
        match op := node.op:
            case ops.Random():
                return b.apply(replace(op, stream=next(streams)), [key])
            case ops.If() if any(map(draws, op.subgraphs)):
                return b.apply(op.map_subgraphs(lambda branch: _keyed(branch, streams)), [*node.inputs, key])
            case ops.While() if any(map(draws, op.subgraphs)):
                # Each trip moves the count by a large odd number of the loop's own, so no two trips or calls meet.
                leap = int(philox((next(streams), 0, 0, 0), (0, 0)).view(np.int64)[0]) | 1
                loop = ops.While(_keyed(op.condition, streams), _keyed(op.body, streams, leap))
                return b.apply(loop, [*node.inputs, key])[:-1]
        return None

    b = Builder()
    graph = rewrite(Graph((*graph.inputs, key), graph.nodes, graph.outputs), supply)
    later = [b.plus(key, constant(np.array([0, calls], np.int64)))] if calls else []
    return Graph(graph.inputs, (*graph.nodes, *b.nodes), (*graph.outputs, *later))


def without_key(model: Model) -> Model:
    """For a format whose runtime draws its own numbers. A key that nothing reads may still pass through a loop."""
    if RANDOM_KEY not in model.states:
        return model

    def unkeyed(b: Rewriter, node: Node) -> Value | None:
        return b(node.op) if isinstance(node.op, ops.Random) else None

    def stateless(entry: Entry) -> Entry:
        if RANDOM_KEY not in entry.reads:
            return entry
        b, key = Builder(), entry.graph.inputs[len(entry.input_names) + entry.reads.index(RANDOM_KEY)]
        b.inputs = [value for value in entry.graph.inputs if value is not key]
        inputs = [model.states[RANDOM_KEY] if value is key else value for value in entry.graph.inputs]
        outputs = list(b.inline(entry.graph.transformed(lambda graph: rewrite(graph, unkeyed)), inputs))
        del outputs[len(entry.output_names) + entry.writes.index(RANDOM_KEY)]
        reads, writes = (tuple(name for name in names if name != RANDOM_KEY) for names in (entry.reads, entry.writes))
        return replace(entry.with_graph(b.graph(*outputs).pruned()), reads=reads, writes=writes)

    states = {name: value for name, value in model.states.items() if name != RANDOM_KEY}
    return replace(model, entries=tuple(map(stateless, model.entries)), states=states)
