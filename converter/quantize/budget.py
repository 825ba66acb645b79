"""Mixed precision: raising the fewest and cheapest nodes that bring the outputs up to a signal to noise.

Each source of noise has a remedy, which raises some nodes. Remedies are ranked by the noise that they remove for their
cost. Runs on held-out samples then find how many are needed, and drop those that turn out not to be.
"""

import bisect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from pocketgraph.converter.options import Progress
from pocketgraph.converter.quantize.layers import activations, is_layer, weight_positions
from pocketgraph.converter.quantize.lowering import Recipe
from pocketgraph.converter.quantize.precision import NodePrecision, NodePrecisions
from pocketgraph.converter.quantize.ranges import selected
from pocketgraph.converter.quantize.sensitivity import Cause, NoiseSource
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.specialize import specialize
from pocketgraph.schema.work import multiply_accumulates

_COSTS = {
    NodePrecision.INT4_WEIGHTS: (4, 0.6),
    NodePrecision.INT8: (1, 1),
    NodePrecision.DYNAMIC: (1.2, 1),
    NodePrecision.INT16: (2, 1),
    NodePrecision.INT8_WEIGHTS: (4, 1),
    NodePrecision.FP16_WEIGHTS: (4, 2),
    NodePrecision.FLOAT: (4, 4),
}
"""From the coarsest to the finest: the time of a product against int8's, and the bytes of a weight."""

_RANKS = {precision: rank for rank, precision in enumerate(_COSTS)}

_COST_OF_A_NODE = 0.01
"""As a share of the model's time. It pays for conversions, and makes fewer nodes better than more."""

_TRIAL_REMOVALS = 6


@dataclass(frozen=True, eq=False)
class _Remedy:
    noise: float
    raises: NodePrecisions


def meet_budget(
    graph: Graph,
    sizes: Mapping[str, int],
    recipe: Recipe,
    noise: Mapping[NoiseSource, float],
    suffices: Callable[[Recipe], bool],
    progress: Progress,
) -> Recipe:
    """The cheapest recipe found that `suffices`, or else the one with every remedy. `recipe` itself does not.

    Costs are those at the given free `sizes`.
    """
    costs = _Costs(graph, sizes)
    ranked = _ranked(list(_remedies(graph, recipe, noise)), recipe, costs)
    trials = math.ceil(math.log2(len(ranked) + 1)) + _TRIAL_REMOVALS
    ticks = iter(progress(range(trials), "Mixing precisions", trials))

    def is_enough(remedies: Sequence[_Remedy]) -> bool:
        next(ticks, None)
        return suffices(_applied(recipe, remedies))

    count = bisect.bisect_left(range(len(ranked) + 1), True, lo=1, key=lambda count: is_enough(ranked[:count]))
    chosen = ranked[:count]
    if count <= len(ranked):
        # The last remedy may have made earlier, smaller ones needless.
        for remedy in sorted(chosen[:-1], key=lambda remedy: remedy.noise)[:_TRIAL_REMOVALS]:
            if not is_enough(rest := [other for other in chosen if other is not remedy]):
                break
            chosen = rest
    for _ in ticks:
        pass
    return _applied(recipe, chosen)


def _remedies(graph: Graph, recipe: Recipe, noise: Mapping[NoiseSource, float]) -> Iterator[_Remedy]:
    for source, amount in noise.items():
        if source.cause is Cause.ACTIVATION:
            nodes = holders(graph, source.value, recipe.float_accumulators)
            nodes = [node for node in nodes if recipe.precision(node).is_integer]
            is_narrow = any(recipe.precision(node) is NodePrecision.INT8 for node in nodes)
            if is_narrow:
                yield _Remedy(amount, dict.fromkeys(nodes, NodePrecision.INT16))
            yield _Remedy(amount / 128**2 if is_narrow else amount, dict.fromkeys(nodes, NodePrecision.FLOAT))
            continue
        node = graph.producers[source.value]
        if source.cause is Cause.DYNAMIC:
            yield _Remedy(amount, {node: NodePrecision.INT8_WEIGHTS})
        elif recipe.precision(node) is NodePrecision.INT4_WEIGHTS:
            yield _Remedy(amount, {node: NodePrecision.INT8_WEIGHTS})
            yield _Remedy(amount / 8**2, {node: NodePrecision.FLOAT})
        else:
            yield _Remedy(amount, {node: NodePrecision.FLOAT})


def holders(graph: Graph, value: Value, float_accumulators: bool) -> list[Node]:
    """The nodes that keep a tensor on its grid: its readers, those behind reshapes and the like, and its maker."""
    maker = graph.producers.get(value)
    found = dict.fromkeys([] if maker is None or (is_layer(maker) and float_accumulators) else [maker])
    pending = [value]
    while pending:
        for reader in graph.consumers(value := pending.pop()):
            if reader not in found and value in selected(reader):
                pending += activations(reader.outputs)
            found[reader] = None
    return list(found)


class _Costs:
    """What a node costs in a precision: its share of the int8 model's time, plus its share of that model's size."""

    def __init__(self, graph: Graph, free_sizes: Mapping[str, int]) -> None:
        work = map(multiply_accumulates, specialize(graph, free_sizes).nodes)
        sizes = (sum(node.inputs[i].type.size for i in weight_positions(node)) for node in graph.nodes)
        self._work, self._sizes = (_shares(graph.nodes, list(amounts)) for amounts in (work, sizes))

    def of(self, node: Node, precision: NodePrecision) -> float:
        time, size = _COSTS[precision]
        return time * self._work[node] + size * self._sizes[node]


def _shares(nodes: Sequence[Node], amounts: Sequence[float]) -> dict[Node, float]:
    total = sum(amounts) or 1
    return {node: amount / total for node, amount in zip(nodes, amounts, strict=True)}


def _ranked(remedies: list[_Remedy], recipe: Recipe, costs: _Costs) -> list[_Remedy]:
    """The most worthwhile first. One gets cheaper when an earlier one has raised some of its nodes."""
    reached, ranked = {node: recipe.precision(node) for remedy in remedies for node in remedy.raises}, []

    def rises(remedy: _Remedy) -> NodePrecisions:
        return {node: to for node, to in remedy.raises.items() if _RANKS[to] > _RANKS[reached[node]]}

    def worth(remedy: _Remedy) -> float:
        steps = (costs.of(node, to) - costs.of(node, reached[node]) for node, to in rises(remedy).items())
        return remedy.noise / sum(step + _COST_OF_A_NODE for step in steps)

    while remedies := [remedy for remedy in remedies if rises(remedy)]:
        ranked.append(best := max(remedies, key=worth))
        reached.update(rises(best))
    return ranked


def _applied(recipe: Recipe, remedies: Iterable[_Remedy]) -> Recipe:
    precisions = dict(recipe.precisions)
    for node, raised in (pair for remedy in remedies for pair in remedy.raises.items()):
        precisions[node] = max(recipe.precision(node), precisions.get(node, raised), raised, key=_RANKS.__getitem__)
    return replace(recipe, precisions=precisions)
