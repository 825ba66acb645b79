"""Running a model on samples and watching tensors inside it."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias, TypeVar

from pocketgraph.runtime.interpreter import Interpreter
from pocketgraph.schema.errors import Notice
from pocketgraph.schema.graph import Graph, Value
from pocketgraph.schema.model import Entry, Model
from pocketgraph.schema.types import Array

T = TypeVar("T")

Sample: TypeAlias = Mapping[str, Array]


def watch(model: Model, entry: Entry, values: Sequence[Value], samples: Iterable[Sample]) -> Iterator[list[Array]]:
    """For each sample, the real numbers in `values`. States carry over from one sample to the next, as in a stream."""
    outputs = (*values, *entry.graph.outputs[len(entry.output_names) :])
    graph = Graph(entry.graph.inputs, entry.graph.nodes, outputs).pruned()
    opened = replace(entry.with_graph(graph), output_names=tuple(map(str, range(len(values)))))
    interpreter = Interpreter(replace(model, entries=(opened,), profile=""))
    for sample in samples:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Notice)  # Where the converter's own runs fall back is not news.
            found = interpreter.run({name: sample[name] for name in entry.input_names})
        yield [value.type.to_real(array) for value, array in zip(values, found.values(), strict=True)]


def spread(items: Sequence[T], count: int) -> Iterator[T]:
    """At most `count` of the items, evenly spaced."""
    count = min(count, len(items))
    return (items[i * len(items) // count] for i in range(count))
