"""Choosing the nodes of a damaged int8 model that are to be wider, within a share of its time.

A cheap node or a depthwise layer can be float. Any other layer can be float, or if it is pointwise it can give each row
a scale of its own as the model runs. A tensor is rounded if any integer node reads it, so nodes are raised in groups.
The noise of each rounding is traced once, and `timing.py` estimates the time, so that trying a group costs no run.
The groups that remove most noise for their time are taken first.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from pocketgraph.converter.options import Progress
from pocketgraph.converter.quantize import sensitivity
from pocketgraph.converter.quantize.budget import holders
from pocketgraph.converter.quantize.gradients import Focus, gradients
from pocketgraph.converter.quantize.layers import (
    activations,
    all_activations,
    is_depthwise,
    is_float,
    is_layer,
    is_pointwise,
    with_graph,
)
from pocketgraph.converter.quantize.lowering import Lowering, Recipe
from pocketgraph.converter.quantize.precision import NodePrecision, NodePrecisions, Widths
from pocketgraph.converter.quantize.probe import Sample, sizes_of, spread
from pocketgraph.converter.quantize.ranges import selected
from pocketgraph.converter.quantize.sensitivity import WeightErrors, grid_error, power
from pocketgraph.converter.quantize.timing import Timing
from pocketgraph.schema import integer, ops
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import Array

_SAMPLES, _SAMPLES_FOR_A_PART, _MOST_PARTS = 10, 2, 4

_RISKY_POSITIONS = 2000
"""A range that comes from so few positions is overshot by other inputs about as badly as it rounds."""

_OWN_SCALES = 0.6
"""What is left of the noise at a layer's input, once its channels' scales suit that layer alone."""

_PRICE_OF_SIZE = 0.1
"""To double the weights' size counts as much as this share of the time."""

_RATES = np.geomspace(1e3, 1e-2, 36)
"""The share of the noise that a group must remove for each share of the time that it takes, from round to round."""

_REVIEW = 3
"""Every so many rounds, the groups that were not worth it are priced again, as their neighbours may have changed."""

_RUNS = 4, 12, 36


@dataclass(frozen=True)
class Part:
    """Of an output, with the noise that was measured in it."""

    output: Value
    mask: Array
    noise: float


@dataclass
class Noise:
    """Shares of the outputs' noise. Those by layer are for its own input, whatever else reads that."""

    of_tensor: dict[Value, float] = field(default_factory=lambda: defaultdict(float))
    of_weights: dict[Node, float] = field(default_factory=lambda: defaultdict(float))
    at_input: dict[Node, float] = field(default_factory=lambda: defaultdict(float))
    by_row: dict[Node, float] = field(default_factory=lambda: defaultdict(float))
    """What `at_input` would be with a scale for each row."""

    @property
    def total(self) -> float:
        by_row = (amount for layer, amount in self.by_row.items() if layer not in self.at_input)
        return sum(self.of_tensor.values()) + sum(self.of_weights.values()) + sum(by_row)

    def add(self, other: "Noise", weight: float) -> None:
        """Scaled to come to `weight`. So samples count alike, as they do in a mean of decibels."""
        if 0 < (total := other.total) < np.inf:
            for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True):
                for key, amount in theirs.items():
                    mine[key] += amount / total * weight


def trace(model: Model, recipe: Recipe, samples: Sequence[Sample], parts: Sequence[Part], progress: Progress) -> Noise:
    """The noisiest `parts` of the outputs take turns, as the worst would hide the others' noise in a common pass."""
    parts = sorted((part for part in parts if is_float(part.output)), key=lambda part: -part.noise)[:_MOST_PARTS]
    foci, weights = zip(*_turns(parts), strict=True)
    count = len(foci)
    chosen = list(itertools.islice(itertools.cycle(spread(samples, count)), count))

    lowering, layers = Lowering(model.graph, recipe), list(filter(is_layer, model.graph.nodes))
    grids, (tapped, taps) = sensitivity.coarsest_grids(lowering), _tapped(model.graph, layers)
    risks = {value: 1 + _RISKY_POSITIONS / recipe.ranges[model.graph].positions(value) for value in grids}
    wanted, noise = [*grids, *taps.values(), *(node.output for node in layers)], Noise()
    weight_errors = WeightErrors(tapped, lowering)
    passes = gradients(with_graph(model, weight_errors.graph), wanted, chosen, foci)
    for (arrays, grads), weight in zip(progress(passes, "Tracing the noise", count), weights, strict=True):
        found, sizes = Noise(), sizes_of(model, arrays)
        with np.errstate(all="ignore"):
            for value, grid in grids.items():
                found.of_tensor[value] = power(value, grads, grid_error(arrays[value], grid)) * risks[value]
            for node in layers:
                x, tap = node.inputs[0], taps[node]
                found.of_weights[node] = power(node.output, grads, weight_errors.of(node, arrays, sizes))
                if x in grids:
                    found.at_input[node] = (
                        found.of_tensor[x]
                        if tap is x
                        else power(tap, grads, grid_error(arrays[x], grids[x])) * risks[x]
                    )
                if is_pointwise(node):
                    steps, scales, zeros = integer.quantize_dynamically(arrays[x], (-1,))
                    found.by_row[node] = power(tap, grads, (steps - zeros) * scales - arrays[x])
        noise.add(found, weight)
    return noise


def _turns(parts: Sequence[Part]) -> list[tuple[Focus, float]]:
    """What each traced sample is for, and what it counts for. A noisier part gets more of the samples."""
    total, turns = sum(part.noise for part in parts), list[tuple[float, Focus, float]]()
    for part in parts:
        count = max(round(_SAMPLES * part.noise / total), _SAMPLES_FOR_A_PART)
        turns += [((i + 0.5) / count, {part.output: part.mask}, part.noise / count) for i in range(count)]
    turns.sort(key=lambda turn: turn[0])  # So that each part's samples are spread over all.
    return [turn[1:] for turn in turns] or [(None, 1)] * _SAMPLES


def _tapped(graph: Graph, layers: Iterable[Node]) -> tuple[Graph, dict[Node, Value]]:
    """The graph in which each layer's input is its alone, so that it has a gradient of its own, and those inputs."""
    taps, nodes = {layer: layer.inputs[0] for layer in layers}, list[Node]()
    for node in graph.nodes:
        if node in taps and graph.sole_consumer(x := node.inputs[0]) is None:
            taps[node] = Value(x.name, x.type)
            nodes.append(Node(ops.Reshape(x.shape), (x,), (taps[node],), node.name))
        nodes.append(replace(node, inputs=(taps[node], *node.inputs[1:])) if node in taps else node)
    return Graph(graph.inputs, tuple(nodes), graph.outputs), taps


def widths_of(graph: Graph, recipe: Recipe) -> Widths:
    wide = {node: recipe.precision(node) for node in graph.nodes if recipe.precision(node) is not NodePrecision.INT8}
    return Widths(graph, wide, recipe.float_accumulators)


def choose(start: Widths, noise: Noise, timing: Timing, share: float, time: float) -> NodePrecisions:
    """The nodes to raise so that only a `share` of the noise is left, or as near as taking `time` longer allows."""
    graph, wide = start.graph, dict(start.wide)
    widths, all_time = replace(start, wide=wide), timing.total(start)
    layers, sizes = start.layers, {node: node.inputs[1].type.size for node in start.layers}
    all_weights = sum(sizes.values()) or 1

    def noise_of_tensor(value: Value) -> float:
        maker, readers = graph.producers.get(value), graph.consumers(value)
        if not widths.is_made_wide(value):
            return 0 if maker and activations(selected(maker)) else noise.of_tensor[value]
        integers = [reader for reader in readers if not widths.is_wide(reader)]
        if not layers.issuperset(integers):
            return noise.of_tensor[value]
        had_them = start.is_made_wide(value) or (len(readers) == 1 and maker in layers)
        return sum(noise.at_input[layer] for layer in integers) * (1 if had_them else _OWN_SCALES)

    def noise_of_node(node: Node) -> float:
        if node not in layers or not widths.rounds_input(node):
            return 0
        return noise.of_weights[node] + noise.by_row[node] * widths.is_wide(node)

    def figures(nodes: Iterable[Node]) -> Array:
        """The noise, the time and the bytes of float weights that depend on how wide these nodes are."""
        values = list(dict.fromkeys(activations(value for node in nodes for value in node.inputs + node.outputs)))
        near = dict.fromkeys([*nodes, *(graph.producers[value] for value in values if value in graph.producers)])
        return np.array(
            [
                sum(map(noise_of_tensor, values)) + sum(map(noise_of_node, nodes)),
                sum(timing.of_conversion(x, widths) for x in values) + sum(timing.of_node(x, widths) for x in near),
                sum(sizes.get(node, 0) for node in nodes if not widths.rounds_input(node)),
            ]
        )

    def change(group: NodePrecisions) -> Array:
        before, saved = figures(group), {node: wide.pop(node) for node in group if node in wide}
        wide.update(group)
        after = figures(group)
        for node in group:
            del wide[node]
        wide.update(saved)
        return np.asarray(after - before)

    left = all_noise = figures(graph.nodes)[0]
    groups = [(np.inf, group) for group in _groups(start)]
    for number, rate in enumerate(_RATES):
        remaining, was_enough = [], left <= share * all_noise
        for worth, candidate in sorted(groups, key=lambda pair: -pair[0]):
            if worth < rate and number % _REVIEW and not was_enough:
                remaining.append((worth, candidate))
                continue
            group = {
                node: to for node, to in candidate.items() if widths.rounds_input(node) and wide.get(node) is not to
            }
            if not group:
                continue
            more_noise, more_time, more_size = change(group)
            price = more_time / all_time + _PRICE_OF_SIZE * more_size / all_weights + 1e-4 * len(group)
            worth = -more_noise / all_noise / max(price, 1e-6)
            is_needed, is_free = worth >= rate and left > share * all_noise, price < 0 and more_noise <= 0
            if (is_needed or is_free) and more_time <= time:
                wide.update(group)
                left, time = left + more_noise, time - more_time
            else:
                remaining.append((worth if more_time <= time else 0, group))
        groups = remaining
        if was_enough:  # One more round has then taken what saves time.
            break
    return {node: to for node, to in wide.items() if start.wide.get(node) is not to}


def _groups(widths: Widths) -> Iterator[NodePrecisions]:
    """Each node alone; the nodes that keep each tensor rounded; and runs of nodes, such as a front end or a head."""
    graph = widths.graph
    nodes = [node for node in graph.nodes if widths.rounds_input(node)]
    sets = [[node] for node in nodes] + [holders(graph, value, True) for value in all_activations(graph)]
    sets += [nodes[first : first + length] for length in _RUNS for first in range(0, len(nodes), length // 2)]
    seen = set()
    for each in sets:
        dense = [node for node in each if is_layer(node) and not is_depthwise(node)]
        cheap = dict.fromkeys((node for node in each if node not in dense), NodePrecision.FLOAT)
        by_row = dict.fromkeys(filter(is_pointwise, dense), NodePrecision.DYNAMIC)
        for group in cheap, cheap | by_row, dict.fromkeys(each, NodePrecision.FLOAT):
            if (key := frozenset(group.items())) not in seen:
                seen.add(key)
                yield group
