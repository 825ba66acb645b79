"""Which nodes run as one call. Every fusion here gives the bits that the nodes would give apart.

A `Layer` is a convolution or linear node with the activation and the residual sum that follow it. A `Block` is a
depthwise layer with the convolution before it and the pointwise one after it. An `Affine` is a product and a sum
with a constant for each channel.
"""

from __future__ import annotations

from collections.abc import Container
from enum import StrEnum, auto
from functools import cached_property

from pocketgraph.delegates.cpu.epilogues import activation_of
from pocketgraph.delegates.cpu.lowering import shape_of
from pocketgraph.schema import ops
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.integer import is_activation, is_integer_layer
from pocketgraph.schema.records import record
from pocketgraph.schema.types import DType

_MOST_EXACT_TAPS = (2**24 - 2**16) // (255 * 255)
_FEWEST_FUSED_CHANNELS = 5
"""An epilogue's vectors run along the channels. With fewer, a pass over the whole tensor is quicker."""


class Mode(StrEnum):
    FLOAT = auto()
    INTEGER = auto()
    DYNAMIC = auto()


def mode_of(node: Node) -> Mode:
    if getattr(node.op, "dynamic", False):
        return Mode.DYNAMIC
    return Mode.INTEGER if is_integer_layer(node) else Mode.FLOAT


def is_int8(value: Value) -> bool:
    return value.dtype is DType.INT8 and is_activation(value)


@record
class Layer:
    node: Node
    activation: Node | None = None
    sum: Node | None = None

    @property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(filter(None, (self.node, self.activation, self.sum)))

    @property
    def input(self) -> Value:
        return self.node.inputs[0]

    @property
    def output(self) -> Value:
        return (self.sum or self.activation or self.node).output

    @property
    def residual(self) -> Value | None:
        own = (self.activation or self.node).output
        return next(value for value in self.sum.inputs if value is not own) if self.sum else None

    @cached_property
    def mode(self) -> Mode:
        return mode_of(self.node)

    @cached_property
    def is_plain(self) -> bool:
        """Whether it reads and writes float32, or int8, with nothing done before or after the kernel."""
        tensors = self.input, self.node.output
        if self.mode is Mode.INTEGER:
            return all(map(is_int8, tensors))
        return self.mode is Mode.FLOAT and all(value.dtype is DType.FLOAT32 for value in tensors)

    @cached_property
    def is_depthwise(self) -> bool:
        """Whether the depthwise kernel can run it."""
        if not isinstance(self.node.op, ops.Conv):
            return False
        outputs, height, width, inputs = shape_of(self.node.inputs[1])
        exact = self.is_plain and height * width <= _MOST_EXACT_TAPS
        return inputs == 1 and outputs == self.node.op.groups > 1 and (exact or self.mode is not Mode.INTEGER)


@record
class Block:
    expand: Layer | None
    depthwise: Layer
    project: Layer | None

    @property
    def layers(self) -> list[Layer]:
        return [layer for layer in (self.expand, self.depthwise, self.project) if layer]

    @property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(node for layer in self.layers for node in layer.nodes)


@record
class Affine:
    product: Node
    sum: Node

    @property
    def nodes(self) -> tuple[Node, ...]:
        return self.product, self.sum


def channel_constant(node: Node | None, kind: ops.BinaryKind) -> Value | None:
    """The operand of a float node of this kind that is a constant for each channel, if the other has every element."""
    if node is None or node.op.name != kind or any(v.dtype is not DType.FLOAT32 for v in node.inputs + node.outputs):
        return None
    for x, other in node.inputs, node.inputs[::-1]:
        if other.is_constant and not x.is_constant and x.shape == node.output.shape != ():
            return other if all(size == 1 for size in other.shape[:-1]) else None
    return None


def _affine(graph: Graph, node: Node) -> Affine | None:
    if node.op != ops.MUL or not channel_constant(node, ops.BinaryKind.MUL):
        return None
    after = graph.sole_consumer(node.output)
    return Affine(node, after) if after and channel_constant(after, ops.BinaryKind.ADD) else None


def is_layer(node: Node) -> bool:
    weighted = isinstance(node.op, ops.Conv | ops.ConvTranspose | ops.Linear)
    return weighted and all(value.is_constant for value in node.inputs[1:]) and 0 not in node.output.shape


def _layer(graph: Graph, node: Node, taken: set[Node]) -> Layer:
    real = node.output.dtype is DType.FLOAT32
    if not (real or (is_int8(node.output) and mode_of(node) is Mode.INTEGER)):
        return Layer(node)
    if shape_of(node.output)[-1] < _FEWEST_FUSED_CHANNELS:
        return Layer(node)

    def fits(value: Value) -> bool:
        return value.shape == node.output.shape and (value.dtype is DType.FLOAT32 if real else is_int8(value))

    activation, after = None, graph.sole_consumer(node.output)
    if after and isinstance(after.op, ops.Unary | ops.Clamp | ops.LeakyRelu):
        if not fits(after.output) or (real and not activation_of(after.op)):
            return Layer(node)
        activation, after = after, graph.sole_consumer(after.output)
    is_sum = after is not None and isinstance(after.op, ops.Binary) and after.op.kind is ops.BinaryKind.ADD
    if (
        after
        and is_sum
        and after not in taken
        and len(set(after.inputs)) == 2
        and all(map(fits, after.inputs + after.outputs))
    ):
        taken.add(after)
        return Layer(node, activation, after)
    return Layer(node, activation)


def _is_dense_conv(layer: Layer) -> bool:
    return isinstance(layer.node.op, ops.Conv) and layer.node.op.groups == 1 and layer.is_plain


def _block(graph: Graph, middle: Layer, layers: dict[Node, Layer], makers: dict[Value, Layer]) -> Block:
    """Takes the neighbours that it uses out of `layers`."""
    if not middle.is_plain or middle.input.shape[2] == 1:
        return Block(None, middle, None)
    before, reader = makers.get(middle.input), graph.sole_consumer(middle.output)
    expand = project = None
    if (
        before
        and before.node in layers
        and _is_dense_conv(before)
        and graph.sole_consumer(middle.input)
        and not before.sum
    ):
        _, height, width, inputs = shape_of(before.node.inputs[1])
        if height * width == 1 or inputs < 16:  # Others are too costly to compute twice in a halo.
            expand = layers.pop(before.node)
    after = layers.get(reader) if reader else None
    if after and _is_dense_conv(after) and not middle.sum:
        assert isinstance(after.node.op, ops.Conv)
        if after.node.inputs[1].shape[1:3] == (1, 1) == after.node.op.strides and not any(after.node.op.padding):
            project = layers.pop(after.node)
    return Block(expand, middle, project)


def fuse(graph: Graph, apart: Container[Node] = ()) -> list[Node | Layer | Block | Affine]:
    """The graph's nodes in groups, in an order that can run: each group stands where its last node did."""
    sums: set[Node] = set()
    layers = {node: _layer(graph, node, sums) for node in graph.nodes if is_layer(node) and node not in apart}
    makers = {layer.output: layer for layer in layers.values()}
    blocks = [_block(graph, layers.pop(layer.node), layers, makers) for layer in makers.values() if layer.is_depthwise]
    affines = [affine for node in graph.nodes if (affine := _affine(graph, node))]
    fused: list[Layer | Block | Affine] = [*layers.values(), *blocks, *affines]
    groups = {node: group for group in fused for node in group.nodes}
    return [groups.get(node, node) for node in graph.nodes if node not in groups or groups[node].nodes[-1] is node]
