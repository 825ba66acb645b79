"""How much of the noise in a model's outputs each rounding is to blame for.

A small error `e` in a tensor moves the outputs, along a random direction, by `gradient · e`. The square of that is on
average the noise that `e` causes. So one backward pass for each sample judges every layer at once.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from pocketgraph.converter.options import Progress
from pocketgraph.converter.quantize.gradients import Focus, gradients
from pocketgraph.converter.quantize.layers import activations, channel_count, is_layer, weight_positions, with_graph
from pocketgraph.converter.quantize.lowering import Lowering, Recipe
from pocketgraph.converter.quantize.probe import Sample, sizes_of, spread
from pocketgraph.converter.quantize.ranges import selected
from pocketgraph.schema import integer, ops
from pocketgraph.schema.graph import Graph, Node, Value, constant
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import Array, Quantization

_SAMPLES = 8


class Cause(Enum):
    ACTIVATION = auto()
    """The tensor is rounded to a fixed grid."""
    WEIGHT = auto()
    """The weights of the node that makes the tensor are."""
    DYNAMIC = auto()
    """That node's input is, as the model runs."""


@dataclass(frozen=True)
class NoiseSource:
    value: Value
    cause: Cause


def attribute(
    model: Model, recipe: Recipe, samples: Sequence[Sample], progress: Progress, focus: Focus = None
) -> dict[NoiseSource, float]:
    """The noise of each source, as a share of the outputs' signal, if the float `model` follows `recipe`."""
    lowering = Lowering(model.graph, recipe)
    grids, weights = _new_grids(lowering), WeightErrors(model.graph, lowering)
    weighted = [node for node in model.graph.nodes if weight_positions(node)]
    noise: dict[NoiseSource, float] = defaultdict(float)
    wanted, chosen = [*grids, *(node.output for node in weighted)], list(spread(samples, _SAMPLES))
    passes = gradients(with_graph(model, weights.graph), wanted, chosen, [focus])
    for arrays, grads in progress(passes, "Tracing the noise", len(chosen)):
        sizes = sizes_of(model, arrays)
        with np.errstate(all="ignore"):
            for value, grid in grids.items():
                noise[NoiseSource(value, Cause.ACTIVATION)] += power(value, grads, grid_error(arrays[value], grid))
            for node in weighted:
                dynamic = _dynamic_error(node, lowering.nodes[node], arrays, sizes)
                for cause, error in (Cause.WEIGHT, weights.of(node, arrays, sizes)), (Cause.DYNAMIC, dynamic):
                    noise[NoiseSource(node.output, cause)] += power(node.output, grads, error)
    return {source: total / len(chosen) for source, total in noise.items() if total > 0}


def grid_error(x: Array, grid: Quantization) -> Array:
    return np.asarray(grid.dequantize(grid.quantize(x)) - x)


def power(value: Value, grads: Mapping[Value, Array], error: Array | float) -> float:
    """The noise that an `error` in a tensor makes in the outputs."""
    if not np.ndim(error) and not error:
        return 0
    # Channels are rounded independently, so adding their squares gives the same mean, with less scatter.
    rows = (x.reshape(-1, channel_count(value)) for x in np.broadcast_arrays(grads[value], error))
    return float(np.square(np.nan_to_num(np.einsum("rc,rc->c", *rows)), dtype=np.float64).sum())


def coarsest_grids(lowering: Lowering) -> dict[Value, Quantization]:
    found = ((value, lowering.quantizations(value)) for value in activations(lowering.stored))
    return {value: max(grids, key=lambda grid: float(grid.scale)) for value, grids in found if grids}


def _new_grids(lowering: Lowering) -> dict[Value, Quantization]:
    """The coarsest grid of each activation, unless it was already on that grid before a reshape or the like."""
    coarsest = coarsest_grids(lowering)

    def is_new(value: Value) -> bool:
        maker = lowering.source.producers.get(value)
        sources = activations(selected(maker)) if maker else []
        return not sources or any(coarsest.get(source) != coarsest[value] for source in sources)

    return {value: grid for value, grid in coarsest.items() if is_new(value)}


class WeightErrors:
    """What the rounding of each node's weights adds to its output."""

    def __init__(self, graph: Graph, lowering: Lowering) -> None:
        """`graph` holds every tensor of the lowering's source."""
        self._lowering = lowering
        self._rounded = {node for node, made in lowering.nodes.items() if _has_new_weights(node, made)}
        layers = (node for node in lowering.source.nodes if node in self._rounded and is_layer(node))
        self._probes = {layer: _error_layer(layer, lowering.nodes[layer]) for layer in layers}
        self.graph = Graph(graph.inputs, (*graph.nodes, *self._probes.values()), graph.outputs)
        """With a further node for each layer, which computes its error."""

    def of(self, node: Node, arrays: Mapping[Value, Array], sizes: Mapping[str, int]) -> Array | float:
        """`arrays` are the tensors of a run of `graph`."""
        if node not in self._rounded:
            return 0
        if node in self._probes:
            return _unclamped(arrays[self._probes[node].output], node, arrays)
        pairs = zip(node.inputs, self._lowering.nodes[node].inputs, strict=True)
        result = node.op.substituted(sizes).compute(
            *(new.real if old.is_constant else arrays[old] for old, new in pairs)
        )
        return np.asarray((result[0] if isinstance(result, tuple) else result) - arrays[node.output])


def _has_new_weights(node: Node, made: Node) -> bool:
    return any(made.inputs[i] is not node.inputs[i] for i in weight_positions(node))


def _error_layer(layer: Node, made: Node) -> Node:
    weight = layer.inputs[1].real
    shift = sum(bias.real for bias in made.inputs[2:]) - sum(bias.real for bias in layer.inputs[2:])
    errors = made.inputs[1].real.reshape(weight.shape) - weight, np.zeros(len(weight), np.float32) + shift
    op = layer.op.changed(clamp=ops.UNBOUNDED)
    op = op.changed(dynamic=False) if op.dynamic else op
    output = Value(layer.name, layer.output.type.real)
    return Node(op, (layer.inputs[0], *map(constant, errors)), (output,), f"{layer.name}/error")


def _dynamic_error(node: Node, made: Node, arrays: Mapping[Value, Array], sizes: Mapping[str, int]) -> Array | float:
    """What a layer's output gains where its input is rounded as the model runs."""
    op = node.op.substituted(sizes)
    if not (made.op.dynamic and isinstance(op, ops.Weighted) and is_layer(node)):
        return 0
    x = arrays[node.inputs[0]]
    steps, scales, zeros = integer.quantize_dynamically(x, (1, 2, 3) if isinstance(made.op, ops.Conv) else (-1,))
    return _unclamped(op.products((steps - zeros) * scales - x, node.inputs[1].real), node, arrays)


def _unclamped(error: Array, node: Node, arrays: Mapping[Value, Array]) -> Array:
    """`error`, but zero where the node's clamp takes it away."""
    if node.op.clamp == ops.UNBOUNDED:
        return error
    return np.asarray(error * ((node.op.clamp[0] < arrays[node.output]) & (arrays[node.output] < node.op.clamp[1])))


@dataclass(frozen=True)
class LayerNoise:
    name: str
    share: float
    """Of all the noise."""


def by_layer(graph: Graph, noise: Mapping[NoiseSource, float]) -> list[LayerNoise]:
    """The noisiest first. The rounding of one of the model's inputs counts against the first node that reads it."""
    totals, total = defaultdict[str, float](float), sum(noise.values())
    for source, amount in noise.items():
        node = graph.producers.get(source.value) or next(iter(graph.consumers(source.value)), None)
        totals[(node or source.value).name] += amount / total
    return [LayerNoise(*pair) for pair in sorted(totals.items(), key=lambda pair: -pair[1])]
