"""Running a model on samples and watching tensors inside it."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeAlias, TypeVar

from pocketgraph.runtime.interpreter import Interpreter
from pocketgraph.schema.errors import Notice
from pocketgraph.schema.graph import Graph, Value
from pocketgraph.schema.model import Model
from pocketgraph.schema.specialize import bind, with_counts
from pocketgraph.schema.types import Array

T = TypeVar("T")

Sample: TypeAlias = Mapping[str, Array]

STATE = "state:"
"""A sample may hold the states that go with it, under their names with this before them."""


def watch(model: Model, values: Sequence[Value], samples: Iterable[Sample]) -> Iterator[list[Array]]:
    """For each sample, the real numbers in `values`, which are tensors of the first entry point.

    Unless the samples hold states, those carry over from one sample to the next, as in a stream.
    """
    entry, interpreter = model.entry(), None
    opened = replace(entry, output_names=tuple(map(str, range(len(values)))))
    for sample in samples:
        with quietly():
            if interpreter is None:
                if entry.reads and STATE + entry.reads[0] in sample:
                    names = (*entry.input_names, *(STATE + name for name in entry.reads))
                    opened = replace(opened, input_names=names, reads=(), writes=())
                outputs = (*values, *entry.graph.outputs[len(entry.output_names) :][: len(opened.writes)])
                opened = opened.with_graph(Graph(entry.graph.inputs, entry.graph.nodes, outputs).pruned())
                interpreter = Interpreter(replace(model, entries=(opened,), profile=""), seed=0)
            found = interpreter.run({name: sample[name] for name in opened.input_names})
        yield [value.type.to_real(array) for value, array in zip(values, found.values(), strict=True)]


def free_sizes_in(model: Model, sample: Sample) -> dict[str, int]:
    inputs = model.entry().inputs
    return with_counts(model.graph, bind(inputs, [sample[name].shape for name in inputs]))


def sizes_of(model: Model, arrays: Mapping[Value, Array]) -> dict[str, int]:
    """The free sizes, which a convolution's padding may follow, in the run whose tensors are `arrays`."""
    inputs = model.entry().inputs
    return bind(inputs, [arrays[value].shape for value in inputs.values()])


def results(model: Model, samples: Iterable[Sample]) -> Iterator[list[Array]]:
    return watch(model, list(model.entry().outputs.values()), samples)


@contextmanager
def quietly() -> Iterator[None]:
    """Where the converter's own runs fall back is not news."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Notice)
        yield


def spread(items: Sequence[T], count: int) -> Iterator[T]:
    """At most `count` of the items, evenly spaced."""
    count = min(count, len(items))
    return (items[i * len(items) // count] for i in range(count))
