"""Running a model on samples and watching tensors inside it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from pocketgraph.schema.evaluate import evaluate_graph
from pocketgraph.schema.graph import Graph, Value
from pocketgraph.schema.model import Entry, Model
from pocketgraph.schema.specialize import bind, specialize
from pocketgraph.schema.types import Array

Sample: TypeAlias = Mapping[str, Array]


def watch(model: Model, entry: Entry, values: Sequence[Value], samples: Iterable[Sample]) -> Iterator[list[Array]]:
    """For each sample, the real numbers in `values`. States carry over from one sample to the next, as in a stream."""
    graph = Graph(entry.graph.inputs, entry.graph.nodes, (*values, *entry.graph.outputs[len(entry.output_names) :]))
    states = {name: value.elements for name, value in model.states.items()}
    for sample in samples:
        inputs = [sample[name] for name in entry.input_names]
        sized = specialize(graph.pruned(), bind(entry.inputs, [x.shape for x in inputs]))
        found = evaluate_graph(sized, [*inputs, *(states[name] for name in entry.reads)], model.rounding)
        states.update(zip(entry.writes, found[len(values) :], strict=True))
        yield [value.type.to_real(array) for value, array in zip(values, found, strict=False)]
