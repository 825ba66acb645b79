"""How much of the noise in a model's outputs each rounding is to blame for.

A small error `e` in a tensor moves the outputs, along a random direction, by `gradient · e`. The square of that is on
average the noise that `e` causes. So one backward pass for each sample judges every layer at once.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias

import numpy as np

from pocketgraph.converter import eager
from pocketgraph.converter.eager.capture.graphs import run_graph
from pocketgraph.converter.options import Progress
from pocketgraph.converter.quantize.layers import activations, channel_count, is_layer, weight_positions
from pocketgraph.converter.quantize.lowering import Lowering, Recipe
from pocketgraph.converter.quantize.probe import Sample, sizes_of, spread, watch
from pocketgraph.converter.quantize.ranges import selected
from pocketgraph.schema import integer, ops
from pocketgraph.schema.errors import Error
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import Array, Quantization

_SAMPLES = 8
_SHORTEST = 1e-30
_ALL = np.array(True)

Focus: TypeAlias = Mapping[Value, Array] | None
"""The outputs that count, each with a mask of its elements that do. None for all of them."""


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
    graph, grids, count = model.graph, _new_grids(lowering), min(len(samples), _SAMPLES)
    weighted = [node for node in graph.nodes if weight_positions(node)]
    noise: dict[NoiseSource, float] = defaultdict(float)
    wanted = {*grids, *(node.output for node in weighted)}
    chosen = progress(spread(samples, count), "Tracing the noise", count)
    for arrays, grads in gradients(model, wanted, chosen, [focus]):
        errors: list[tuple[NoiseSource, Array | float]] = [
            (NoiseSource(value, Cause.ACTIVATION), grid.dequantize(grid.quantize(arrays[value])) - arrays[value])
            for value, grid in grids.items()
        ]
        sizes = sizes_of(model, arrays)
        with np.errstate(all="ignore"):
            errors += [pair for node in weighted for pair in _layer_errors(node, lowering, arrays, sizes)]
            for source, error in errors:
                noise[source] += power(source.value, grads, error) / count
    return {source: share for source, share in noise.items() if share > 0}


def power(value: Value, grads: Mapping[Value, Array], error: Array | float) -> float:
    """The noise that an `error` in a tensor makes in the outputs."""
    # Channels are rounded independently, so adding their squares gives the same mean, with less scatter.
    moves = grads[value] * error
    moves = moves.reshape(-1, channel_count(value)).sum(axis=0) if np.ndim(moves) else moves
    return float(np.square(np.nan_to_num(moves), dtype=np.float64).sum())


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


def weight_error(
    node: Node, lowering: Lowering, arrays: Mapping[Value, Array], sizes: Mapping[str, int]
) -> Array | float:
    """What the rounding of a node's weights adds to its output."""
    made, op = lowering.nodes[node], node.op.substituted(sizes)
    if all(made.inputs[i] is node.inputs[i] for i in weight_positions(node)):
        return 0
    if isinstance(op, ops.Weighted) and is_layer(node):
        error = made.inputs[1].real.reshape(node.inputs[1].type.static_shape) - node.inputs[1].real
        shift = sum(bias.real for bias in made.inputs[2:]) - sum(bias.real for bias in node.inputs[2:])
        return np.asarray((op.products(arrays[node.inputs[0]], error) + shift) * _unclamped(node, arrays))
    inputs = [new.real if old.is_constant else arrays[old] for old, new in zip(node.inputs, made.inputs, strict=True)]
    result = op.compute(*inputs)
    return np.asarray((result[0] if isinstance(result, tuple) else result) - arrays[node.output])


def _layer_errors(
    node: Node, lowering: Lowering, arrays: Mapping[Value, Array], sizes: Mapping[str, int]
) -> Iterator[tuple[NoiseSource, Array | float]]:
    yield NoiseSource(node.output, Cause.WEIGHT), weight_error(node, lowering, arrays, sizes)
    made, op = lowering.nodes[node], node.op.substituted(sizes)
    if made.op.dynamic and isinstance(op, ops.Weighted) and is_layer(node):
        x = arrays[node.inputs[0]]
        steps, scales, zeros = integer.quantize_dynamically(x, (1, 2, 3) if isinstance(made.op, ops.Conv) else (-1,))
        error = op.products((steps - zeros) * scales - x, node.inputs[1].real)
        yield NoiseSource(node.output, Cause.DYNAMIC), error * _unclamped(node, arrays)


def _unclamped(node: Node, arrays: Mapping[Value, Array]) -> Array:
    return np.asarray((node.op.clamp[0] < arrays[node.output]) & (arrays[node.output] < node.op.clamp[1]))


def gradients(
    model: Model, wanted: Collection[Value], samples: Iterable[Sample], foci: Sequence[Focus] = (None,)
) -> Iterator[tuple[dict[Value, Array], dict[Value, Array]]]:
    """For each sample, every tensor, and the gradient at those `wanted` of a random projection of the outputs.

    The samples take the `foci` in turn.
    """
    generator = np.random.default_rng(0)
    for inputs, focus in zip(watch(model, model.graph.inputs, samples), itertools.cycle(foci)):
        yield _sweep(model.graph, inputs, wanted, focus, generator)


def _sweep(
    graph: Graph, inputs: Sequence[Array], wanted: Collection[Value], focus: Focus, generator: np.random.Generator
) -> tuple[dict[Value, Array], dict[Value, Array]]:
    tensors: dict[Value, eager.Tensor] = {}

    def keep(value: Value, x: eager.Tensor) -> eager.Tensor:
        if value in wanted:
            x = x.clone() if x.requires_grad else eager.tensor(x.numpy(), requires_grad=True)
            x.retain_grad()
        tensors[value] = x
        return x

    with eager.enable_grad():
        run_graph(graph, [keep(v, eager.tensor(x)) for v, x in zip(graph.inputs, inputs, strict=True)], observe=keep)
        ends = [(tensors[value], mask) for value, mask in (focus or dict.fromkeys(_ends(graph), _ALL)).items()]
        parts = [
            (y * eager.tensor(_direction(y.numpy(), mask, generator))).sum() for y, mask in ends if y.requires_grad
        ]
    arrays = {value: x.numpy() for value, x in tensors.items()}
    try:
        if parts:
            eager.stack(parts).sum().backward()
    except Error:  # An op has no gradient. Then each tensor's own noise is the best guess.
        return arrays, {value: _direction(arrays[value], _ALL, generator) for value in tensors if value in wanted}
    grads = {v: np.zeros((), np.float32) if (grad := tensors[v].grad) is None else grad.numpy() for v in wanted}
    return arrays, grads


def _direction(y: Array, mask: Array, generator: np.random.Generator) -> Array:
    counted = np.isfinite(y) & mask
    length = max(np.linalg.norm(y[counted].astype(np.float64)), _SHORTEST) if y[counted].any() else 1
    return np.asarray(generator.choice([-1, 1], y.shape) * counted / length, np.float32)


def _ends(graph: Graph) -> list[Value]:
    """The float outputs, and in place of the others, such as a class's index, the floats that they are made from."""
    seen, pending = dict.fromkeys(graph.outputs), list(graph.outputs)
    while pending:
        if not activations([value := pending.pop()]) and value in graph.producers:
            pending += [source for source in graph.producers[value].inputs if source not in seen]
            seen.update(dict.fromkeys(graph.producers[value].inputs))
    return activations(seen)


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
