"""Calibration samples for want of data: inputs that give each batch norm the statistics that it stored in training."""

from collections.abc import Sequence

import numpy as np

from pocketgraph.converter import eager
from pocketgraph.converter.eager.graphs import run_graph
from pocketgraph.converter.options import Progress, silent
from pocketgraph.converter.quantize.layers import is_float
from pocketgraph.runtime.samples import Samples
from pocketgraph.schema import ops
from pocketgraph.schema.errors import quoted, require
from pocketgraph.schema.graph import Graph, Value
from pocketgraph.schema.model import Model
from pocketgraph.schema.specialize import example_sizes, specialize
from pocketgraph.schema.types import Array

_SAMPLES, _STEPS, _RATE = 8, 20, 0.2


def synthesize(model: Model, progress: Progress = silent) -> Samples:
    entry = model.entry()
    graph = specialize(entry.graph, example_sizes(entry.graph))
    norms = {n.inputs[0]: n.inputs[3:] for n in graph.nodes if isinstance(n.op, ops.BatchNorm)}
    advice = "give --calibration real samples"
    require(norms, f"synthetic calibration needs batch norms, and the model has none, or has them folded; {advice}")
    for name, value in entry.inputs.items():
        require(is_float(value), f"synthetic calibration cannot make up the integers of {quoted(name)}; {advice}")
    graph = Graph(graph.inputs, graph.nodes, tuple(norms)).pruned()
    states = [eager.tensor(model.states[name].real) for name in entry.reads]
    generator, samples = np.random.default_rng(0), []
    for _ in progress(range(_SAMPLES), "Making up samples", _SAMPLES):
        shapes = [value.type.static_shape for value in graph.inputs[: len(entry.input_names)]]
        inputs = [generator.standard_normal(shape, np.float32) for shape in shapes]
        for _ in range(_STEPS):
            tensors = [eager.tensor(x, requires_grad=True) for x in inputs]
            _mismatch(run_graph(graph, [*tensors, *states]), list(norms.values())).backward()
            inputs = [_descended(x) for x in tensors]
        samples.append(dict(zip(entry.input_names, inputs, strict=True)))
    return Samples.of(samples, "synthetic samples")


def _descended(x: eager.Tensor) -> Array:
    grad = np.zeros(x.shape, np.float32) if x.grad is None else x.grad.numpy()
    return np.asarray(x.numpy() - _RATE * grad / (grad.std() + 1e-30))


def _mismatch(tensors: Sequence[eager.Tensor], stored: Sequence[Sequence[Value]]) -> eager.Tensor:
    total = eager.tensor(0.0)
    for x, (mean, variance) in zip(tensors, stored, strict=True):
        z = (x.reshape(-1, x.shape[-1]) - eager.tensor(mean.real)) / eager.tensor(np.sqrt(variance.real + 1e-5))
        total = total + (z.mean(0) ** 2 + (((z * z).mean(0) + 1e-6).sqrt() - 1) ** 2).mean()
    return total
