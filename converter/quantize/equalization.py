"""Evening out the channels of activations, which share one scale, at the expense of the weights around them.

`layer → relu → layer` computes the same if a channel is multiplied by `t` in the first layer and divided by `t` in the
second. The first has a scale for each output channel, so it loses nothing. The second gets less even weights, unless it
is depthwise. So the factors are those that a model of both kinds of rounding noise likes best.

Where a layer reads a float op such as a GELU, or the model's input, the factors may get a multiplication of their own.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from pocketgraph.converter.quantize.channels import Channels
from pocketgraph.converter.quantize.layers import activations, groups, is_float, is_layer, rearranges
from pocketgraph.schema import ops
from pocketgraph.schema.graph import Graph, Node, Value, constant
from pocketgraph.schema.ops import BinaryKind, ReduceKind
from pocketgraph.schema.types import Array

_STRENGTHS = 0.0, 0.15, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0
"""At 1, all channels of the activation get the same range. At 0, all columns of the weights would."""

_NARROWEST = 1 / 256
"""No channel is taken to be narrower than this share of the widest."""

_STEADY = 1.5
"""A channel that fires rarely may reach much further on other inputs. Where one half of the samples goes more than
`_STEADY` times as far as the other in any channel, every channel is given room for that surprise."""

_FEEDBACK_GAIN = 0.3
"""About how much of the weights' rounding noise is left after `rounding.py`."""

_WORTH_FOLDING, _WORTH_AN_OP = 0.9, 0.6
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


@dataclass
class _Chain:
    """Tensors whose channels can only be scaled together, with the nodes at its ends."""

    tensors: list[Value] = field(default_factory=list)
    makers: list[Node] = field(default_factory=list)
    readers: list[Node] = field(default_factory=list)
    clamped: dict[Value, ops.Bounds] = field(default_factory=dict)
    """The tensors that are clamped to something other than zero, as by ReLU6."""


def equalize(
    graph: Graph,
    seen: Mapping[Value, Channels],
    floats: Collection[Node],
    shared: Collection[Value],
    steps: Steps,
    through_clamps: bool,
    at_inputs: bool,
) -> Graph:
    """`graph` with its activations evened out for grids of so many `steps`. Weights that are `shared` stay as they are.

    A clamp such as ReLU6 cuts a channel that is scaled up sooner than it did. An 8-bit range does that anyway, so
    only then should `through_clamps` be set. `at_inputs` allows a multiplication on the graph's inputs.
    The new multiplications must stay in float: see `is_smoothing`.
    """
    made: dict[Node, Array] = {}
    read: dict[Node, Array] = {}
    for chain in _chains(graph, floats, shared):
        if chain.clamped and not through_clamps:
            continue
        if (factors := _factors(chain, seen, steps, _WORTH_FOLDING)) is not None:
            made.update(dict.fromkeys(chain.makers, factors))
            read.update(dict.fromkeys(chain.readers, factors))
    nodes: list[Node] = []
    smoothed: dict[Node, Value] = {}

    def smooth(value: Value, name: str) -> None:
        readers = [r for r in graph.consumers(value) if _takes_factors(r, shared) and r not in floats]
        if not readers or not read.keys().isdisjoint(readers):
            return
        if (factors := _factors(_Chain([value], [], readers), seen, steps, _WORTH_AN_OP)) is not None:
            nodes.append(Node(ops.MUL, (value, constant(factors, name=name)), (Value(name, value.type),), name))
            read.update(dict.fromkeys(readers, factors))
            smoothed.update(dict.fromkeys(readers, nodes[-1].output))

    given = set(activations(graph.inputs) if at_inputs else ())
    for value in filter(given.__contains__, graph.inputs):
        smooth(value, value.name + _SUFFIX)
    for node in graph.nodes:
        nodes.append(_scaled(node, smoothed.get(node), read.get(node), made.get(node)))
        if rearranges(node) and all(graph.sole_consumer(v) and v in given for v in activations(node.inputs)):
            given.update(node.outputs)
        for value in activations(node.outputs):
            if node in floats or value in given:
                smooth(value, node.name + _SUFFIX)
    return Graph(graph.inputs, tuple(nodes), graph.outputs)


def is_smoothing(node: Node) -> bool:
    return node.op == ops.MUL and node.name.endswith(_SUFFIX)


def _has_channels(value: Value, seen: Mapping[Value, Channels]) -> bool:
    return value.shape[-1:] == (len(seen[value].low),) and 0 < seen[value].magnitude < math.inf


def _takes_factors(node: Node, shared: Collection[Value]) -> bool:
    """Whether it is a layer whose weight may be scaled."""
    return is_layer(node) and node.inputs[1].quantization is None and node.inputs[1] not in shared


def _makes_factors(node: Node, shared: Collection[Value]) -> bool:
    is_norm = isinstance(node.op, ops.Norm)
    return _takes_factors(node, shared) or (is_norm and all(value.is_constant for value in node.inputs[1:]))


def _passes_factors(node: Node) -> bool:
    """Whether scaling a channel of each input by the same positive number scales that channel of the output by it."""
    if not all(is_float(v) and not v.is_constant and v.shape[-1:] == node.output.shape[-1:] for v in node.inputs):
        return False
    last = node.output.type.rank - 1
    match node.op:
        case ops.Binary(kind=kind):
            return kind in (BinaryKind.ADD, BinaryKind.SUB, BinaryKind.MAXIMUM, BinaryKind.MINIMUM)
        case ops.Reduce(kind=kind, axes=axes):
            return kind is not ReduceKind.PROD and node.inputs[0].type.rank - 1 not in axes
        case ops.Transpose(permutation=permutation):
            return permutation[-1:] == (last,)
        case ops.Slice(steps=steps):
            return steps[-1:] == (1,)
        case ops.Pad(value=value):
            return value == 0
        case ops.Concat(axis=axis):
            return axis != last
    return isinstance(node.op, ops.Pool | ops.Resize | ops.Reshape | ops.Clamp | ops.LeakyRelu)


def _chains(graph: Graph, floats: Collection[Node], shared: Collection[Value]) -> Iterator[_Chain]:
    visited: set[Value] = set()
    for start in (node.output for node in graph.nodes if _makes_factors(node, shared)):
        chain, closed, pending = _Chain(), True, [start]
        while pending:
            if (value := pending.pop()) in visited:
                continue
            visited.add(value)
            chain.tensors.append(value)
            maker = graph.producers.get(value)
            if maker is None or value in graph.outputs or not is_float(value):
                closed = False
            elif _makes_factors(maker, shared):
                chain.makers.append(maker)
            elif _passes_factors(maker):
                pending += maker.inputs
            else:
                closed = False
            for reader in graph.consumers(value):
                if _takes_factors(reader, shared) and reader not in floats:
                    chain.readers.append(reader)
                elif _passes_factors(reader):
                    pending.append(reader.output)
                else:
                    closed = False
            if maker is not None and any(bound not in (0, -math.inf, math.inf) for bound in maker.op.output_bounds):
                chain.clamped[value] = low, high = maker.op.output_bounds
                closed &= low <= 0 <= high and maker not in floats
        if closed and chain.readers:
            yield chain


def _columns(node: Node) -> Array:
    """A layer's weight as (groups, output channels of a group, taps, input channels of a group)."""
    weight = node.inputs[1].real
    return weight.reshape(groups(node), len(weight) // groups(node), -1, weight.shape[-1])


@dataclass(frozen=True)
class _Reader:
    """What the noise in a layer's output depends on. Arrays are (groups, output channels, input channels)."""

    peaks: Array
    energies: Array
    variances: Array
    taps: int

    @staticmethod
    def of(node: Node, seen: Mapping[Value, Channels]) -> "_Reader":
        weight = _columns(node)
        variances = seen[node.inputs[0]].variance.reshape(len(weight), 1, -1)
        peaks, energies = np.abs(weight).max(axis=2), np.einsum("gotc,gotc->goc", weight, weight)
        signal = (energies * variances).sum(axis=2, keepdims=True)
        unit = signal + signal.mean() * 0.01 + 1e-30  # Each output channel's noise counts against its own signal.
        return _Reader(
            (peaks / np.sqrt(unit)).astype(np.float32), (energies / unit).astype(np.float32), variances, weight.shape[2]
        )

    def noise(self, factors: Array, step_power: float, steps: Steps) -> float:
        t = factors.reshape(self.variances.shape)
        from_activations = step_power * (self.energies.sum(axis=1, keepdims=True) / t**2).sum()
        weight_steps = (self.peaks / t).max(axis=2) / steps.weight
        from_weights = (weight_steps**2 * (self.variances * t**2).sum(axis=2)).sum() * self.taps * _FEEDBACK_GAIN
        return float((from_activations + from_weights) / math.prod(self.peaks.shape[:2]))


def _factors(chain: _Chain, seen: Mapping[Value, Channels], steps: Steps, worth: float) -> Array | None:
    if not all(_has_channels(value, seen) for value in chain.tensors):
        return None
    tensors = [seen[value] for value in chain.tensors]
    reach = np.max([_reach(channels) for channels in tensors], axis=0)
    readers = [_Reader.of(node, seen) for node in chain.readers]
    peaks = np.max([reader.peaks.max(axis=1).ravel() for reader in readers], axis=0)
    peaks = np.maximum(peaks, peaks.max() * _NARROWEST) + 1e-30
    rooms = [_room(seen[value], bounds) for value, bounds in chain.clamped.items()]

    def candidate(strength: float) -> Array:
        factors = peaks ** (1 - strength) / reach**strength
        factors /= (factors * reach).max()
        return np.asarray(factors.clip(1, np.min(rooms, axis=0)) if rooms else factors, np.float32)

    def noise(factors: Array) -> float:
        step_power = sum(
            (((t.high * factors).max() - (t.low * factors).min()) / steps.activation) ** 2 for t in tensors
        )
        return sum(reader.noise(factors, step_power, steps) for reader in readers)

    if max(channels.rows for channels in tensors) * len(reach) < _SCARCE:
        worth = _WORTH_THE_RISK
    best = min(map(candidate, _STRENGTHS), key=noise)
    return best if noise(best) < worth * noise(np.ones_like(best)) else None


def _reach(channels: Channels) -> Array:
    """How much of the tensor's range each channel may be expected to use."""
    lesser, greater = channels.halves.min(axis=(0, 1)), channels.halves.max(axis=(0, 1))
    surprise = max((greater - _STEADY * lesser).max(), 0)
    return np.asarray(np.clip((greater + surprise) / channels.magnitude, _NARROWEST, 1))


def _room(channels: Channels, bounds: ops.Bounds) -> Array:
    """The greatest factors with which no channel meets the clamp sooner than it did."""
    reach = _reach(channels) * channels.magnitude
    return np.asarray(np.maximum(min(abs(bound) for bound in bounds if bound) / reach, 1))


def _scaled(node: Node, source: Value | None, read: Array | None, made: Array | None) -> Node:
    """The node that takes its input times `read`, from `source`, and gives its output times `made`."""
    if read is None and made is None:
        return node
    parameters = [value.real for value in node.inputs[1:]]
    if read is not None:
        parameters[0] = (_columns(node) / read.reshape(groups(node), 1, 1, -1)).reshape(parameters[0].shape)
    if made is not None:
        parameters = [array * made.reshape(-1, *(1,) * (array.ndim - 1)) for array in parameters]
    constants = (constant(array, name=old.name) for array, old in zip(parameters, node.inputs[1:], strict=True))
    return Node(node.op, (source or node.inputs[0], *constants), node.outputs, node.name)
