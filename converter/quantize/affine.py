"""A factor and an offset for each channel, and the ways to apply them: in a layer's weights, or as ops of their own."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import numpy as np

from pocketgraph.converter.passes.matching import is_channelwise, operand_orders
from pocketgraph.converter.quantize.layers import channel_count, groups, is_float, is_layer, is_real
from pocketgraph.schema import ops
from pocketgraph.schema.graph import Graph, Node, Value, constant
from pocketgraph.schema.types import Array

_ONE, _ZERO = np.ones(1), np.zeros(1)

_LEAST_FACTOR = 2**-10
"""An offset is not divided by a factor that is less than this share of it."""


@dataclass(frozen=True)
class Affine:
    """`x * factors + offsets`, along the last axis. Either may be one number for all."""

    factors: Array
    offsets: Array

    @staticmethod
    def of(node: Node) -> tuple[Value, Affine] | None:
        """The input and the function of a node that multiplies by, or adds, a finite constant for each channel."""
        if node.op not in (ops.MUL, ops.ADD, ops.SUB) or not is_float(node.output):
            return None
        for x, other in operand_orders(node):
            if is_channelwise(other) and is_real(other) and not x.is_constant and x.type == node.output.type:
                c = other.real.astype(np.float64).ravel()
                found = Affine(c, _ZERO) if node.op == ops.MUL else Affine(_ONE, c if node.op == ops.ADD else -c)
                return (x, found) if np.isfinite(c).all() and x.shape else None
        return None

    def then(self, other: Affine) -> Affine:
        return Affine(self.factors * other.factors, self.offsets * other.factors + other.offsets)

    @property
    def inverse(self) -> Affine:
        return Affine(1 / self.factors, -self.offsets / self.factors)

    def nodes(self, x: Value, name: str) -> Iterator[Node]:
        """The last one makes the result."""
        for op, numbers, neutral in (ops.MUL, self.factors, 1), (ops.ADD, self.offsets, 0):
            if (numbers != neutral).any():
                node = Node(op, (x, constant(numbers.astype(np.float32), name=name)), (Value(name, x.type),), name)
                yield node
                x = node.output

    def before(self, layer: Node, x: Value) -> Node:
        """The layer that gives, from `x`, what `layer` gives from this function of `x`. See `takes_offsets`."""
        weight, shape = columns(layer), (groups(layer), 1, 1, -1)
        factors, offsets = (
            np.broadcast_to(each, channel_count(x)).reshape(shape) for each in (self.factors, self.offsets)
        )
        added = (weight * offsets).sum(axis=(2, 3)).ravel() if offsets.any() else _ZERO
        return _with_parameters(layer, x, weight * factors.astype(np.float32), Affine(_ONE, added))

    def after(self, maker: Node) -> Node:
        """The layer or norm that gives this function of what `maker` does, before its clamp."""
        weight = maker.inputs[1].real
        factors = self.factors.astype(np.float32).reshape(-1, *(1,) * (weight.ndim - 1))
        return _with_parameters(maker, maker.inputs[0], weight * factors, self)


IDENTITY = Affine(_ONE, _ZERO)


def _with_parameters(node: Node, x: Value, weight: Array, on_bias: Affine) -> Node:
    old, *bias = node.inputs[1:]
    parameters = [constant(weight.reshape(old.type.static_shape), name=old.name)]
    if bias or on_bias.offsets.any():
        numbers = (bias[0].real if bias else np.zeros(old.type.static_shape[0])) * on_bias.factors + on_bias.offsets
        parameters.append(constant(numbers.astype(np.float32), name=bias[0].name if bias else f"{node.name}.bias"))
    return Node(node.op, (x, *parameters), node.outputs, node.name)


def columns(layer: Node) -> Array:
    """A layer's weight as (groups, output channels of a group, taps, input channels of a group)."""
    weight = layer.inputs[1].real
    return weight.reshape(groups(layer), len(weight) // groups(layer), -1, weight.shape[-1])


def takes_factors(node: Node, shared: Collection[Value]) -> bool:
    """Whether it is a layer whose weight may be scaled."""
    return is_layer(node) and node.inputs[1].quantization is None and node.inputs[1] not in shared


def takes_offsets(layer: Node) -> bool:
    """Whether an offset of its input is a constant in its output. Where it pads with zeros, it is not."""
    return isinstance(layer.op, ops.Linear) or (isinstance(layer.op, ops.Conv) and set(layer.op.padding) == {0})


def source_of(graph: Graph, value: Value, may_skip: Callable[[Node], bool]) -> tuple[Value, Affine]:
    """The tensor that `value` is made from by nothing but products and sums with constants, and what those come to."""
    total = IDENTITY
    while (maker := graph.producers.get(value)) and may_skip(maker) and (step := Affine.of(maker)):
        value, total = step[0], step[1].then(total)
    return value, total


def fold_into_readers(graph: Graph, shared: Collection[Value], kept: Collection[Node]) -> Graph:
    """`activation → mul → add → layer` becomes `activation → layer`, which saves two roundings and their time.

    Before a layer that pads, the sum stays. `kept` nodes do not change.
    """

    def folded(layer: Node) -> list[Node]:
        x, affine = source_of(graph, layer.inputs[0], lambda n: n not in kept and bool(graph.sole_consumer(n.output)))
        maker = graph.producers.get(x)
        if x is layer.inputs[0] or maker is None or not isinstance(maker.op, ops.Activation):
            return [layer]
        if takes_offsets(layer):
            return [affine.before(layer, x)]
        if np.abs(affine.factors).min() <= np.abs(affine.offsets).max() * _LEAST_FACTOR:
            return [layer]
        sums = list(Affine(_ONE, affine.offsets / affine.factors).nodes(x, graph.producers[layer.inputs[0]].name))
        return [*sums, Affine(affine.factors, _ZERO).before(layer, sums[-1].output if sums else x)]

    parts = (folded(node) if takes_factors(node, shared) and node not in kept else [node] for node in graph.nodes)
    return Graph(graph.inputs, tuple(node for part in parts for node in part), graph.outputs).pruned()
