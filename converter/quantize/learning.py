"""`--effort best`: rounding, biases and scales, learned block by block.

A block gets what the quantized blocks before it give, and learns to give what the float model does. Each element's
error counts by how much it moves the model's outputs. What a block learns is kept only if it also helps on samples
that it did not learn from.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np

from pocketgraph.converter import eager
from pocketgraph.converter.eager import Tensor
from pocketgraph.converter.options import Progress
from pocketgraph.converter.quantize.boundary import as_inputs
from pocketgraph.converter.quantize.layers import channel_count, is_layer, is_real, shared_constants, with_graph
from pocketgraph.converter.quantize.lowering import Lowering
from pocketgraph.converter.quantize.probe import Sample, spread, watch
from pocketgraph.converter.quantize.sensitivity import gradients
from pocketgraph.converter.quantize.trainable import Trainable
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import Array

_SAMPLES, _EPOCHS, _BATCH = 64, 2, 4
_FEWEST_LAYERS, _MOST_LAYERS = 2, 8
_ROUNDING_RATE, _GAIN_RATE, _BIAS_RATE = 0.05, 0.02, 0.01
"""The first move of a weight in its own steps, of a scale's logarithm, and of a bias in steps of the output."""

Rates: TypeAlias = dict[Tensor, Array]
"""The parameters that learn, each with its learning rate."""


@dataclass(frozen=True)
class _Example:
    inputs: list[Array]
    targets: list[Array]
    importances: list[tuple[Array, Array]]


def learn(model: Model, lowering: Lowering, samples: Sequence[Sample], progress: Progress) -> Graph:
    """The graph of `lowering`, which is of the float `model`, with less noise."""
    trainable, chosen = Trainable(lowering), list(spread(samples, _SAMPLES))
    sources = lowering.sources()
    blocks = list(_blocks(lowering.graph, sources))
    ends = {sources[value] for block in blocks for value in block.outputs}
    importances = _importances(model, ends, chosen, progress)
    settled, improved = set[Tensor](), 0
    shared = shared_constants(with_graph(model, lowering.graph))
    for parameter in *trainable.constants.values(), *trainable.gains.values():
        parameter.requires_grad = False
    for block in progress(blocks, "Learning to round", len(blocks)):
        graph, new = trainable.frozen()
        quantized = with_graph(model, graph)
        given = (as_inputs(model, quantized, sample) for sample in chosen)
        inputs = watch(quantized, [new.get(value, value) for value in block.inputs], given)
        targets = watch(model, [sources[value] for value in block.outputs], chosen)
        examples = [
            _Example(x, y, [weights[sources[value]] for value in block.outputs])
            for x, y, weights in zip(inputs, targets, importances, strict=True)
        ]
        with eager.enable_grad():
            for rates in _scales(trainable, block, settled), _weights(trainable, block, shared):
                improved += _improve(partial(_loss, trainable, block), examples, rates)
    return trainable.frozen()[0] if improved else lowering.graph


def _blocks(graph: Graph, known: Collection[Value]) -> Iterator[Graph]:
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
) -> list[dict[Value, tuple[Array, Array]]]:
    """For each sample and tensor, the squared gradient, as a factor for each position and one for each channel."""
    channels = {value: np.zeros(channel_count(value), np.float32) for value in values}
    found = []
    for arrays, grads in gradients(model, values, progress(samples, "Weighing the errors", len(samples))):
        found.append({})
        for value, total in channels.items():
            squares = np.square(np.broadcast_to(np.nan_to_num(grads[value]), arrays[value].shape)).reshape(
                -1, len(total)
            )
            total += squares.mean(axis=0)
            found[-1][value] = squares.mean(axis=1, keepdims=True), total
    return found


def _loss(trainable: Trainable, block: Graph, example: _Example) -> Tensor:
    total = eager.tensor(0.0)
    outputs = trainable.run(block, [eager.tensor(x) for x in example.inputs])
    for y, target, (positions, channels) in zip(outputs, example.targets, example.importances, strict=True):
        if channels.any() and np.isfinite(target).all():
            error = (y - eager.tensor(target)).reshape(-1, len(channels))
            total = total + (error * error * eager.tensor(positions * (channels / channels.mean()))).sum()
    return total


def _scales(trainable: Trainable, block: Graph, settled: set[Tensor]) -> Rates:
    """The gains of the block's activations, but for those that an earlier block has `settled`, and its biases."""
    gains = (trainable.gains[value] for value in block.producers if value in trainable.gains)
    rates = {gain: np.array(_GAIN_RATE, np.float32) for gain in gains if gain not in settled}
    settled.update(rates)
    for node in filter(is_layer, block.nodes):
        if (grid := node.output.quantization) is not None and len(node.inputs) > 2:
            rates[trainable.constants[node.inputs[2]]] = grid.scales * _BIAS_RATE
    return rates


def _weights(trainable: Trainable, block: Graph, shared: Collection[Value]) -> Rates:
    found = (node.inputs[1] for node in block.nodes if is_layer(node))
    return {
        trainable.constants[weight]: weight.quantization.spread(weight.type.static_shape)[0] * _ROUNDING_RATE
        for weight in found
        if weight.quantization is not None and weight not in shared
    }


def _improve(loss: Callable[[_Example], Tensor], examples: Sequence[_Example], rates: Rates) -> bool:
    """Descend on three quarters of the examples, and undo that unless the others gain from it."""
    judges, teachers = examples[3::4], [x for i, x in enumerate(examples) if i % 4 != 3] * _EPOCHS
    before, start = np.array([float(loss(x)) for x in judges]), {p: p.numpy() for p in rates}
    if not (rates and before.size and np.isfinite(before).all() and before.all()):
        return False
    _descend(lambda example: loss(example) / float(before.mean()), teachers, rates)
    gains = np.log(before / [float(loss(x)) + 1e-300 for x in judges])
    if gains.mean() > gains.std() / math.sqrt(len(gains)):
        return True
    for parameter, elements in start.items():
        parameter.data = eager.tensor(elements)
    return False


def _descend(loss: Callable[[_Example], Tensor], examples: Sequence[_Example], rates: Rates) -> None:
    """Adam's rule, with a rate for each element, which falls to zero."""
    moments = {parameter.requires_grad_(): np.zeros((2, *parameter.shape), np.float32) for parameter in rates}
    for step, first in enumerate(range(0, len(examples), _BATCH), 1):
        for example in examples[first : first + _BATCH]:
            if (error := loss(example)).requires_grad:
                error.backward()
        for parameter, (mean, power) in moments.items():
            if parameter.grad is not None:
                grad, parameter.grad = np.nan_to_num(parameter.grad.numpy()), None
                mean += (grad - mean) * max(1 / step, 0.3)
                power += (grad * grad - power) * max(1 / step, 0.05)
                move = mean / (np.sqrt(power) + 1e-20) * rates[parameter] * (1 - first / len(examples))
                parameter.data = eager.tensor(parameter.numpy() - move)
    for parameter in rates:
        parameter.requires_grad = False
