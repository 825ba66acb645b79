"""`--effort best`: rounding, scales and biases, learned block by block.

A block's gradient says where its weights should lie to make up for the errors that reach it. They are rounded anew,
with feedback, towards that place. Then its scales and biases descend. Each change stays only if it also helps on
samples that it did not learn from.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from pocketgraph.converter import eager
from pocketgraph.converter.eager.core.tensor import Tensor
from pocketgraph.converter.options import Progress
from pocketgraph.converter.quantize.blocks import Block, blocks
from pocketgraph.converter.quantize.layers import is_layer, shared_constants
from pocketgraph.converter.quantize.lowering import Lowering
from pocketgraph.converter.quantize.probe import Sample, spread
from pocketgraph.converter.quantize.rounding import Moments, round_with_feedback
from pocketgraph.converter.quantize.trainable import Trainable
from pocketgraph.schema import integer
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import Array

_SAMPLES, _EPOCHS, _BATCH = 100, 2, 4

_STRIDES = 0.25, 0.5, 1.0, 2.0
"""The moves of the weights that are tried, in units of the noise that their own rounding makes."""

_GAIN_RATE, _BIAS_RATE = 0.02, 0.01
"""The first move of a scale's logarithm, and of a bias in steps of the layer's output."""


def learn(model: Model, lowering: Lowering, samples: Sequence[Sample], progress: Progress) -> Graph:
    """The graph of `lowering`, which is of the float `model`, with less noise."""
    trainable, settled, shared = Trainable(lowering), set[Tensor](), shared_constants(model)
    for parameter in *trainable.constants.values(), *trainable.gains.values():
        parameter.requires_grad = False
    layers = {
        made: _Layer(source, made, lowering.recipe.moments[source])
        for source, made in lowering.nodes.items()
        if source in lowering.recipe.moments and source.inputs[1] not in shared
        if made.inputs[1].quantization is not None and len(made.inputs) > 2
    }
    with eager.enable_grad():
        for block in blocks(model, lowering, trainable, list(spread(samples, _SAMPLES)), progress):
            if block.judges:
                _learn_rounding(block, [layers[node] for node in block.graph.nodes if node in layers])
                _learn_scales(block, settled)
    return trainable.frozen()[0]


@dataclass(frozen=True, eq=False)
class _Layer:
    source: Node
    lowered: Node
    moments: Moments

    def parameters(self, weight: Array) -> dict[Value, Tensor]:
        """This weight, and the bias with which the outputs keep their means."""
        bias = sum(value.real for value in self.source.inputs[2:])
        bias += self.moments.mean_output(self.source.inputs[1].real - weight)
        return dict(zip(self.lowered.inputs[1:], (eager.tensor(weight), eager.tensor(bias)), strict=True))

    def move(self, exact: Mapping[Value, Tensor]) -> Array:
        """Against the gradient, by as much as the weight's rounding moves each output channel."""
        weight, bias = (exact[value].grad for value in self.lowered.inputs[1:])
        error = self.source.inputs[1].real - self.lowered.inputs[1].real
        if weight is None or bias is None:
            return np.zeros_like(error)
        direction = np.nan_to_num(self.moments.newton_direction(weight.numpy(), bias.numpy()))
        return np.asarray(-direction * self.moments.deviations(error).reshape(-1, *(1,) * (error.ndim - 1)))


def _learn_rounding(block: Block, layers: Sequence[_Layer]) -> None:
    def parameters(weights: Mapping[_Layer, Array]) -> dict[Value, Tensor]:
        return {value: x for layer, weight in weights.items() for value, x in layer.parameters(weight).items()}

    if not layers:
        return
    aims = start = {layer: layer.source.inputs[1].real for layer in layers}
    exact = {value: x.requires_grad_() for value, x in parameters(start).items()}
    least, given = block.verdicts(exact).mean(), {**block.weights(), **exact}
    for example in block.teachers:
        if (loss := block.loss(example, given)).requires_grad:
            (loss / math.exp(max(least, -60))).backward()
    moves = {layer: layer.move(exact) for layer in layers}
    for stride in _STRIDES:
        tried = {layer: start[layer] + np.float32(stride) * moves[layer] for layer in layers}
        if not (verdict := block.verdicts(parameters(tried)).mean()) < least:
            break
        aims, least = tried, verdict
    if aims is start:
        return
    rounded = {}
    for layer, aim in aims.items():
        grid = integer.quantization(layer.lowered.inputs[1])
        rounded[layer] = grid.dequantize(round_with_feedback(aim, grid, layer.moments))
    new = {block.trainable.constants[value]: x for value, x in parameters(rounded).items()}
    with _on_trial(block, new):
        for parameter, x in new.items():
            parameter.data = x


def _learn_scales(block: Block, settled: set[Tensor]) -> None:
    """A scale that several blocks share is learned by the first, and then `settled`."""
    trainable = block.trainable
    gains = (trainable.gains[value] for value in block.graph.producers if value in trainable.gains)
    rates = {gain: _GAIN_RATE for gain in gains if gain not in settled}
    settled.update(rates)
    for node in filter(is_layer, block.graph.nodes):
        if (grid := node.output.quantization) is not None and len(node.inputs) > 2:
            rates[trainable.constants[node.inputs[2]]] = float(grid.scale) * _BIAS_RATE
    if not rates:
        return
    groups = [{"params": [parameter.requires_grad_()], "lr": rate} for parameter, rate in rates.items()]
    optimizer, examples = eager.optim.Adam(groups, betas=(0.7, 0.95), eps=1e-12), [*block.teachers] * _EPOCHS
    schedule = eager.optim.lr_scheduler.CosineAnnealingLR(optimizer, math.ceil(len(examples) / _BATCH))
    weights = block.weights()
    with _on_trial(block, rates) as usual_loss:
        for first in range(0, len(examples), _BATCH):
            for example in examples[first : first + _BATCH]:
                if (loss := block.loss(example, weights)).requires_grad:
                    (loss / usual_loss).backward()
            if all(parameter.grad is None or np.isfinite(parameter.grad.numpy()).all() for parameter in rates):
                optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    for parameter in rates:
        parameter.requires_grad = False


@contextmanager
def _on_trial(block: Block, parameters: Collection[Tensor]) -> Iterator[float]:
    """Undo what is done to the parameters unless the judges gain by more than chance. Gives the loss as it was."""
    start, before = {parameter: parameter.numpy() for parameter in parameters}, block.verdicts()
    yield math.exp(max(before.mean(), -60))
    gains = before - block.verdicts()
    if not gains.mean() > gains.std() / math.sqrt(len(gains)):
        for parameter, elements in start.items():
            parameter.data = eager.tensor(elements)
