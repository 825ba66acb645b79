"""What each graph of a model is called with, when the model runs on its samples: states, and operands of bodies."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from pocketgraph.converter.quantize.layers import is_float
from pocketgraph.converter.quantize.probe import STATE, Sample, quietly, results, watch
from pocketgraph.runtime.data.samples import Samples
from pocketgraph.runtime.interpreter import Interpreter
from pocketgraph.schema import ops
from pocketgraph.schema.errors import Notice, quoted
from pocketgraph.schema.graph import Graph, Node
from pocketgraph.schema.model import MAIN, Entry, Model
from pocketgraph.schema.types import Array

_MOST_BYTES = 1 << 27
_MOST_CALLS = 128
"""Of a body. A state's are not limited but by their bytes."""


class _Recording:
    """Evenly spaced calls, within a limit. When it is full, it drops every other one and takes half as many."""

    def __init__(self, most: float) -> None:
        self.calls: list[dict[str, Array]] = []
        self.stride, self._count, self._most = 1, 0, most

    def add(self, arrays: Mapping[str, Array]) -> None:
        if self._count % self.stride == 0:
            self.calls.append({name: np.array(x) for name, x in arrays.items()})
            size = sum(x.nbytes for x in arrays.values())
            if len(self.calls) > max(min(self._most, _MOST_BYTES / (size or 1)), 2):
                self.calls, self.stride = self.calls[::2], self.stride * 2
        self._count += 1


def with_states(model: Model, samples: Mapping[str, Samples]) -> dict[str, Samples]:
    """Each entry point's samples, with the states that it finds. Then they may be run in any order, or left out.

    The entry points take turns, in their order, and each one's samples follow each other as in a stream.
    """
    entries = [model.entry(name) for name in samples]
    if not any(entry.reads for entry in entries):
        return dict(samples)
    recordings = {entry.name: _Recording(np.inf) for entry in entries}
    with quietly():
        interpreter = Interpreter(replace(model, entries=tuple(map(_showing_states, entries)), profile=""), seed=0)
        for turn in range(max(map(len, samples.values()))):
            for entry in (entry for entry in entries if turn < len(samples[entry.name])):
                recordings[entry.name].add(interpreter.run(samples[entry.name][turn], entry=entry.name))
    return {name: each[:: recordings[name].stride].joined(recordings[name].calls) for name, each in samples.items()}


def _showing_states(entry: Entry) -> Entry:
    """It gives the states that it finds in the place of its outputs."""
    graph = entry.graph
    outputs = (*graph.inputs[len(entry.input_names) :], *graph.outputs[len(entry.output_names) :])
    shown = entry.with_graph(Graph(graph.inputs, graph.nodes, outputs).pruned())
    return replace(shown, output_names=tuple(STATE + name for name in entry.reads))


def with_running_inputs(model: Model, samples: Samples) -> Samples:
    """For a model whose caller hands it back its state: an input that is zero in every sample, and like an output.

    Each sample then gets what the one before it gave.
    """
    entry, pairs = model.entry(), {}
    unpaired = dict(enumerate(entry.outputs.values()))
    for name, value in reversed(entry.inputs.items()):
        like = [i for i, output in unpaired.items() if is_float(value) and output.type == value.type]
        if like and len(samples) > 1 and not any(sample[name].any() for sample in samples):
            pairs[name] = like[-1]
            del unpaired[like[-1]]
    if not pairs or len(pairs) == len(entry.inputs) or not unpaired:
        return samples
    recording, states = _Recording(np.inf), dict[str, Array]()

    def running() -> Iterator[Sample]:
        for sample in samples:
            fitting = {name: x for name, x in states.items() if x.shape == sample[name].shape}
            recording.add(given := {name: fitting.get(name, sample[name]) for name in pairs})
            yield sample | given

    for outputs in results(model, running()):
        states = {name: np.array(outputs[i]) for name, i in pairs.items()}
    for name, i in pairs.items():
        message = f"input {quoted(name)} is zero in every sample, so it is taken for a state"
        warnings.warn(f"{message}, and gets {quoted(entry.output_names[i])} of the sample before", Notice, stacklevel=2)
    return samples[:: recording.stride].joined(recording.calls)


def as_model(body: Graph, like: Model) -> Model:
    inputs, outputs = (tuple(map(str, range(len(values)))) for values in (body.inputs, body.outputs))
    return Model((Entry(MAIN, body, inputs, outputs),), rounding=like.rounding)


def calls_of_bodies(model: Model, node: Node[ops.ControlFlow], samples: Sequence[Sample]) -> dict[Graph, Samples]:
    """The inputs of each subgraph of a node of the first entry point."""
    recordings = {body: _Recording(_MOST_CALLS) for body in node.op.subgraphs}
    with quietly():
        interpreters = {body: Interpreter(as_model(body, model)) for body in recordings}

        def run(body: Graph, inputs: Sequence[Array]) -> list[Array]:
            recordings[body].add(given := {str(i): x for i, x in enumerate(inputs)})
            return list(map(np.array, interpreters[body].run(given).values()))

        for operands in watch(model, node.inputs, samples):
            node.op.execute(run, operands)
    return {body: Samples.of(recording.calls, "a body's calls") for body, recording in recordings.items()}
