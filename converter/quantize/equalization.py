"""A scale for each channel of an activation, in a graph whose tensors have one scale each.

`layer → relu → layer` computes the same if a channel is multiplied by `t` in the first layer and divided by `t` in the
second. The first has a scale for each output channel, so it loses nothing. The second gets less even weights, unless it
is depthwise. So the factors are those that a model of both kinds of rounding noise likes best. Where no clamp and no
padding gives zero a meaning, each channel is centred too, and the biases make up for that.

`chains.py` finds the tensors that share factors. Where a chain meets a wide op, the factors get ops of their own.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pocketgraph.converter.quantize.affine import Affine, columns, source_of, takes_offsets
from pocketgraph.converter.quantize.chains import Chain
from pocketgraph.converter.quantize.channels import Channels
from pocketgraph.converter.quantize.precision import Widths
from pocketgraph.schema import ops
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.ops import ReduceKind
from pocketgraph.schema.types import Array

_STRENGTHS = 0.0, 0.15, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0
"""At 1, all channels of the activation get the same range. At 0, all columns of the weights would."""

_NARROWEST = 1 / 256
"""No channel is taken to be narrower than this share of the widest."""

_STEADY = 1.5
"""A channel that fires rarely may reach much further on other inputs. Where one half of the samples goes more than
`_STEADY` times as far as the other in any channel, every channel is given room for that surprise."""

_DEVIATIONS = 3.5
"""A channel gets room for the mean of the samples' peaks, and for so many of their standard deviations."""

_FEEDBACK_GAIN = 0.3
"""About how much of the weights' rounding noise is left after `rounding.py`."""

WORTH_FOLDING, WORTH_AN_EPILOGUE, WORTH_AN_OP, _WORTH_CENTRING = 0.97, 0.8, 0.6, 0.95
"""The noise, as a share of what it was, from which down a change is made."""

_SCARCE, _WORTH_THE_RISK = 1 << 17, 0.25
"""Evened channels are each overshot now and then. With fewer numbers seen, only a large gain makes up for that."""

_SUFFIX = "/smooth"


@dataclass(frozen=True)
class Steps:
    activation: int
    """From the least number to the greatest."""
    weight: int
    """From zero to the greatest."""


def evening(
    chain: Chain, seen: Mapping[Value, Channels], steps: Steps, worth: float, centres: bool, by_row: bool
) -> dict[Value, Affine]:
    """What each tensor of the chain is to be put through. Empty unless the noise falls to `worth` of what it was.

    `centres` allows offsets. `by_row` says that each row will get a scale of its own as the model runs.
    """
    if not all(0 < seen[value].magnitude < math.inf for value in chain.tensors):
        return {}
    readers = [(_Reader.of(node, seen), chain.tensors[node.inputs[0]]) for node in chain.readers]
    readers += [(_Reader.of_exit(seen[value]), chain.tensors[value]) for value in chain.exits]
    plain = _Search(chain, seen, readers, {value: np.zeros(1) for value in chain.tensors}, steps, by_row)
    search, (factors, noise) = plain, plain.best()
    if centres and _takes_offsets(chain):
        centred = replace(plain, centres=_centres(chain, seen))
        if (found := centred.best())[1] < _WORTH_CENTRING * noise:
            search, (factors, noise) = centred, found
    if not by_row and max(seen[value].rows for value in chain.tensors) * len(factors) < _SCARCE:
        worth = _WORTH_THE_RISK
    if not noise < worth * plain.noise(np.ones_like(factors)):
        return {}
    return {value: Affine(factors[i], -search.centres[value] * factors[i]) for value, i in chain.tensors.items()}


@dataclass(frozen=True)
class _Search:
    """For the factors of a chain whose tensors have these centres."""

    chain: Chain
    seen: Mapping[Value, Channels]
    readers: Sequence[tuple["_Reader", Array]]
    """Each with the numbers of its channels' factors."""
    centres: Mapping[Value, Array]
    steps: Steps
    by_row: bool

    @cached_property
    def _ceilings(self) -> dict[Value, float]:
        return {value: min(abs(end) for end in bounds if end) for value, bounds in self.chain.clamps.items()}

    @cached_property
    def _extents(self) -> dict[Value, "_Extent"]:
        return {
            value: _Extent.of(self.seen[value], centre, self._ceilings.get(value, math.inf), self.by_row)
            for value, centre in self.centres.items()
        }

    def _greatest(self, parts: Iterable[tuple[Array, Array]]) -> Array:
        found = np.zeros(self.chain.factor_count)
        for values, numbers in parts:
            np.maximum.at(found, numbers, values)
        return found

    def best(self) -> tuple[Array, float]:
        """The factors, and the noise that they leave."""
        numbers = self.chain.tensors
        reach = self._greatest((extent.reach, numbers[value]) for value, extent in self._extents.items())
        peaks = self._greatest((reader.peaks.max(axis=1).ravel(), i) for reader, i in self.readers)
        peaks = np.maximum(peaks, peaks.max() * _NARROWEST) + 1e-30
        # No channel may meet a clamp such as ReLU6 sooner than it did.
        crowding = self._greatest(
            (self._extents[value].reach * self.seen[value].magnitude / ceiling, numbers[value])
            for value, ceiling in self._ceilings.items()
        )

        def candidate(strength: float) -> tuple[Array, float]:
            factors = peaks ** (1 - strength) / reach**strength
            factors *= reach.max() / (factors * reach).max()
            factors = (factors.clip(1, 1 / crowding.clip(1e-9, 1)) if self._ceilings else factors).astype(np.float32)
            return factors, self.noise(factors)

        return min(map(candidate, _STRENGTHS), key=lambda pair: pair[1])

    def noise(self, factors: Array) -> float:
        spans = np.array([extent.span(factors[self.chain.tensors[value]]) for value, extent in self._extents.items()])
        step_power = float(np.square(spans / self.steps.activation).sum())
        return sum(reader.noise(factors[numbers], step_power, self.steps) for reader, numbers in self.readers)


def _takes_offsets(chain: Chain) -> bool:
    def passes(op: ops.Op) -> bool:
        if isinstance(op, ops.Reduce):
            return op.kind is not ReduceKind.SUM
        return op in (ops.ADD, ops.SUB) or isinstance(op, ops.MaxPool | ops.Resize | ops.Reshape | ops.Transpose)

    made = all(node.op.clamp == ops.UNBOUNDED and not isinstance(node.op, ops.RmsNorm) for node in chain.makers)
    return made and all(passes(link.op) for link in chain.links) and all(map(takes_offsets, chain.readers))


def _centres(chain: Chain, seen: Mapping[Value, Channels]) -> dict[Value, Array]:
    """The means, since those of a sum's parts add up. The middle of a range would halve the room of rare peaks."""
    found = {value: seen[value].mean for value in chain.tensors}
    for link in chain.links:
        parts = [found[value] for value in link.inputs]
        found[link.output] = link.op.compute(*parts) if isinstance(link.op, ops.Binary) else parts[0]
    return found


@dataclass(frozen=True)
class _Extent:
    """How far each channel of a tensor goes from its centre."""

    low: Array
    high: Array
    reach: Array
    """How much of the tensor's range it may be expected to use."""
    by_row: bool

    @staticmethod
    def of(channels: Channels, centre: Array, ceiling: float, by_row: bool) -> "_Extent":
        if by_row:
            spread = 2 * np.sqrt(channels.variance + (channels.mean - centre) ** 2)
            return _Extent(-spread, spread, np.maximum(spread / (spread.max() + 1e-30), _NARROWEST), True)
        halves = channels.halves(centre)
        lesser, greater = halves.min(axis=(0, 1)), halves.max(axis=(0, 1))
        surprise = max((greater - _STEADY * lesser).max(), 0)
        peaks = channels.likely_peaks(centre, _DEVIATIONS)
        if ceiling < math.inf:  # The clamp must not cut what the samples have shown.
            peaks = np.maximum(peaks, greater)
        reach = (peaks + surprise) / (greater.max() + 1e-30)
        reach = np.clip(reach, _NARROWEST, ceiling / (greater.max() + 1e-30))
        return _Extent(channels.low - centre, channels.high - centre, reach, False)

    def span(self, factors: Array) -> float:
        """What one scale has to cover. A row seldom holds the peaks of all its channels."""
        if self.by_row:
            return 2 * float(np.linalg.norm(self.high * factors, 4))
        return float((self.high * factors).max(initial=0) - (self.low * factors).min(initial=0))


@dataclass(frozen=True)
class _Reader:
    """What the noise in a layer's output depends on. Arrays are (groups, output channels, input channels)."""

    peaks: Array
    energies: Array
    """Summed over the output channels."""
    variances: Array
    taps: int

    @staticmethod
    def of(node: Node, seen: Mapping[Value, Channels]) -> "_Reader":
        weight = columns(node)
        variances = seen[node.inputs[0]].variance.reshape(len(weight), 1, -1).astype(np.float32)
        peaks, energies = np.abs(weight).max(axis=2), np.einsum("gotc,gotc->goc", weight, weight)
        signal = (energies * variances).sum(axis=2, keepdims=True)
        unit = signal + signal.mean() * 0.01 + 1e-30  # Each output channel's noise counts against its own signal.
        return _Reader(peaks / np.sqrt(unit), (energies / unit).sum(axis=1, keepdims=True), variances, weight.shape[2])

    @staticmethod
    def of_exit(channels: Channels) -> "_Reader":
        """A wide op has no weights to round."""
        variances = channels.variance.reshape(-1, 1, 1)
        return _Reader(np.zeros_like(variances), np.full_like(variances, 1 / (variances.mean() + 1e-30)), variances, 1)

    def noise(self, factors: Array, step_power: float, steps: Steps) -> float:
        t = factors.reshape(self.variances.shape)
        from_activations = step_power * (self.energies / t**2).sum()
        weight_steps = (self.peaks / t).max(axis=2) / steps.weight
        from_weights = (weight_steps**2 * (self.variances * t**2).sum(axis=2)).sum() * self.taps * _FEEDBACK_GAIN
        return float((from_activations + from_weights) / math.prod(self.peaks.shape[:2]))


def equalized(widths: Widths, chains: Collection[tuple[Chain, Mapping[Value, Affine]]]) -> Graph:
    """The graph with each chain's tensors put through their functions.

    Each node keeps its outputs. The nodes that are added have to be wide.
    """
    graph, functions = widths.graph, {value: each for _, found in chains for value, each in found.items()}
    makers = {node for chain, _ in chains for node in chain.makers}
    readers = {node for chain, _ in chains for node in chain.readers}
    entries = {value for chain, _ in chains for value in chain.entries}
    exits = {value for chain, _ in chains for value in chain.exits}
    nodes: list[Node] = []
    copies: dict[Value, Value] = {}

    def add_copy(value: Value, name: str) -> None:
        source, function = value, functions[value].inverse
        if value in entries:
            source, function = source_of(graph, value, lambda maker: _is_plain(maker, widths, functions))
            function = function.then(functions[value])
        added = list(function.nodes(source, name + _SUFFIX))
        nodes.extend(added)
        copies[value] = added[-1].output if added else source

    def operand(node: Node, value: Value) -> Value:
        is_inside = widths.rounds_input(node) or (node in readers and value not in entries)
        return copies[value] if value in copies and is_inside == (value in entries) else value

    for value in filter(entries.__contains__, graph.inputs):
        add_copy(value, value.name)
    for node in graph.nodes:
        new = replace(node, inputs=tuple(operand(node, value) for value in node.inputs))
        if node in readers:
            new = functions[node.inputs[0]].inverse.before(new, new.inputs[0])
        nodes.append(functions[node.output].after(new) if node in makers else new)
        for value in node.outputs:
            if value in entries or value in exits:
                add_copy(value, node.name)
    outputs = tuple(copies[value] if value in exits else value for value in graph.outputs)
    return Graph(graph.inputs, tuple(nodes), outputs).pruned()


def _is_plain(node: Node, widths: Widths, functions: Collection[Value]) -> bool:
    """Whether a product or sum with a constant is wide, and reads a tensor that keeps its meaning."""
    return widths.is_wide(node) and not any(value in functions for value in node.inputs)
