"""Blocks of a quantized graph, and how far each one's result is from the float model's.

A block gets what the quantized blocks before it give. Each element's error counts by how much it moves the outputs.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from pocketgraph.converter import eager
from pocketgraph.converter.eager.core.tensor import Tensor
from pocketgraph.converter.options import Progress
from pocketgraph.converter.quantize.boundary import as_inputs
from pocketgraph.converter.quantize.gradients import gradients
from pocketgraph.converter.quantize.layers import channel_count, is_layer, is_real, weight_positions, with_graph
from pocketgraph.converter.quantize.lowering import Lowering
from pocketgraph.converter.quantize.probe import Sample, watch
from pocketgraph.converter.quantize.trainable import Trainable
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import Array

_FEWEST_LAYERS, _MOST_LAYERS = 2, 8

Importance: TypeAlias = tuple[Array, Array]


@dataclass(frozen=True)
class Example:
    inputs: list[Array]
    targets: list[Array]
    importances: list[Importance]


@dataclass(frozen=True)
class Block:
    trainable: Trainable
    graph: Graph
    teachers: Sequence[Example]
    judges: Sequence[Example]
    """The quarter of the examples that nothing learns from."""

    def weights(self) -> dict[Value, Tensor]:
        """As they are now, rounded once for many runs."""
        found = (node.inputs[i] for node in self.graph.nodes for i in weight_positions(node))
        return {value: self.trainable.rounded_constant(value) for value in found}

    def loss(self, example: Example, given: Mapping[Value, Tensor]) -> Tensor:
        total = eager.tensor(0.0)
        outputs = self.trainable.run(self.graph, [eager.tensor(x) for x in example.inputs], given)
        for y, target, (positions, channels) in zip(outputs, example.targets, example.importances, strict=True):
            if channels.any() and np.isfinite(target).all():
                error = (y - eager.tensor(target)).reshape(-1, len(channels))
                total = total + (error * error * eager.tensor(positions * (channels / channels.mean()))).sum()
        return total

    def verdicts(self, exact: Mapping[Value, Tensor] | None = None) -> Array:
        """The logarithm of the loss on each of the judges. `exact` stands for constants, and is not rounded."""
        with eager.no_grad():
            given = {**self.weights(), **(exact or {})}
            return np.log([float(self.loss(example, given)) + 1e-300 for example in self.judges])


def blocks(
    model: Model, lowering: Lowering, trainable: Trainable, samples: Sequence[Sample], progress: Progress
) -> Iterator[Block]:
    """In order. The inputs of each show what `trainable` has learned by the time that it is asked for."""
    sources = lowering.sources()
    parts = list(_parts(lowering.graph, sources))
    importances = _importances(model, {sources[value] for part in parts for value in part.outputs}, samples, progress)
    for part in progress(parts, "Learning block by block", len(parts)):
        graph, new = trainable.frozen()
        quantized, ends = with_graph(model, graph), [sources[value] for value in part.outputs]
        given = (as_inputs(model, quantized, sample) for sample in samples)
        inputs = watch(quantized, [new.get(value, value) for value in part.inputs], given)
        examples = [
            Example(x, y, [weights[value] for value in ends])
            for x, y, weights in zip(inputs, watch(model, ends, samples), importances, strict=True)
        ]
        yield Block(trainable, part, [x for i, x in enumerate(examples) if i % 4 != 3], examples[3::4])


def _parts(graph: Graph, known: Collection[Value]) -> Iterator[Graph]:
    """Runs of nodes that end where one tensor carries all that the layers have made, as after a residual sum."""
    nodes: list[Node] = []
    live: dict[Value, set[Node]] = {}
    for node in graph.nodes:
        nodes.append(node)
        if is_layer(node) or not live.keys().isdisjoint(node.inputs):
            live.update({value: set(graph.consumers(value)) for value in node.outputs})
        live = {value: rest for value, readers in live.items() if (rest := readers - {node})}
        layers = sum(map(is_layer, nodes))
        if (
            (layers >= _FEWEST_LAYERS and len(live) == 1)
            or layers >= _MOST_LAYERS
            or (layers and node is graph.nodes[-1])
        ):
            part, nodes = graph.extract(nodes), []
            if not any(node.op.subgraphs for node in part.nodes):
                yield Graph(part.inputs, part.nodes, tuple(v for v in part.outputs if is_real(v) and v in known))


def _importances(
    model: Model, values: Collection[Value], samples: Sequence[Sample], progress: Progress
) -> list[dict[Value, Importance]]:
    """For each sample and tensor, the squared gradient, as a factor for each position and one for each channel."""
    channels = {value: np.zeros(channel_count(value), np.float32) for value in values}
    found: list[dict[Value, Importance]] = []
    for arrays, grads in progress(gradients(model, values, samples), "Weighing the errors", len(samples)):
        found.append({})
        for value, total in channels.items():
            grad = np.broadcast_to(np.nan_to_num(grads[value]), arrays[value].shape)
            squares = np.square(grad).reshape(-1, len(total))
            total += squares.sum(axis=0) / max(len(squares), 1)  # A selection may leave a sample no rows.
            found[-1][value] = squares.mean(axis=1, keepdims=True), total
    return found
