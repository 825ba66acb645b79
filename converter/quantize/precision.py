"""In which precision each node computes.

Layers take the scheme's precision. The cheap ops between them are integer too, so that a convolutional network is
quantized once and dequantized once. Ops that integers would ruin (norms, attention, anything that touches a mask) are
float, and draw in the cheap ops near them. That keeps a transformer's residual stream and its GELUs in float.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import TypeAlias

from pocketgraph.converter.quantize.affine import Affine
from pocketgraph.converter.quantize.histogram import Range
from pocketgraph.converter.quantize.layers import (
    activations,
    is_depthwise,
    is_embedding,
    is_float,
    is_layer,
    moved,
    rearranges,
    weight_positions,
)
from pocketgraph.schema import ops
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.model import Entry
from pocketgraph.schema.ops import BinaryKind, ReduceKind, UnaryKind
from pocketgraph.schema.types import DType


class NodePrecision(StrEnum):
    INT8 = "int8"
    INT16 = "int16"
    """Activations in 16 bits, weights in 8."""
    DYNAMIC = "dynamic int8"
    """int8 weights, and activations that are quantized as the model runs."""
    INT4_WEIGHTS = "int4 weights"
    INT8_WEIGHTS = "int8 weights"
    FP16_WEIGHTS = "fp16 weights"
    FLOAT = "float"

    @property
    def activations(self) -> DType:
        return {NodePrecision.INT8: DType.INT8, NodePrecision.INT16: DType.INT16}.get(self, DType.FLOAT32)

    @property
    def is_integer(self) -> bool:
        return self.activations.is_integer


NodePrecisions: TypeAlias = dict[Node, NodePrecision]


@dataclass(frozen=True)
class Widths:
    """Where a graph's activations are rounded to the scheme's integers, and where they are *wide*: float, or int16."""

    graph: Graph
    wide: Mapping[Node, NodePrecision]
    """The nodes that do not compute in the scheme's integers."""
    wide_accumulators: bool
    """Whether an integer layer can give a wide result."""

    @cached_property
    def layers(self) -> set[Node]:
        return set(filter(is_layer, self.graph.nodes))

    def is_wide(self, node: Node) -> bool:
        return node in self.wide

    def rounds_input(self, node: Node) -> bool:
        return self.wide.get(node, NodePrecision.DYNAMIC) is NodePrecision.DYNAMIC

    def is_made_wide(self, value: Value) -> bool:
        maker = self.graph.producers.get(value)
        if maker is None or self.is_wide(maker):
            return True
        is_wanted = value in self.graph.outputs or any(map(self.is_wide, self.graph.consumers(value)))
        return is_wanted and self.wide_accumulators and maker in self.layers


_SMALL_WEIGHT = 1024
"""With fewer elements, a weight is not worth storing small unless its layer computes in integers."""

_MASK_MAGNITUDE = 1e8
"""Sources hide positions with -1e9, float32's least number or -inf. No activation comes near."""

MASKED_SCORE = -80.0
"""Or with -100 or -10000, which is told from an activation only by being added just before a softmax."""

UNLIKE_RANGES = 16
"""A tensor that shares a scale with one this much wider loses half of its bits."""

_SQUASHING = ops.Unary(UnaryKind.SIGMOID), ops.Unary(UnaryKind.TANH)
_ROOTS = ops.Unary(UnaryKind.SQRT), ops.Unary(UnaryKind.RSQRT)
"""What shows a norm that was not fused."""

_TABULATED = {
    UnaryKind.ABS,
    UnaryKind.NEG,
    UnaryKind.SIGMOID,
    UnaryKind.TANH,
    UnaryKind.ELU,
    UnaryKind.HARD_SIGMOID,
    UnaryKind.HARD_SWISH,
    UnaryKind.SILU,
    UnaryKind.GELU,
    UnaryKind.GELU_TANH,
    UnaryKind.SOFTPLUS,
    UnaryKind.ERF,
}
"""The functions whose slope is bounded, so that a step of the input is about a step of the output."""


def for_weights(node: Node, wanted: NodePrecision) -> NodePrecision:
    """The nearest to `wanted` that suits a node whose activations stay float."""
    weights = [node.inputs[i] for i in weight_positions(node)]
    if wanted is NodePrecision.FLOAT or sum(weight.type.size for weight in weights) < _SMALL_WEIGHT:
        return NodePrecision.FLOAT
    if any(value.quantization for value in node.inputs + node.outputs if not value.is_constant):
        return NodePrecision.FLOAT  # It came quantized, and stays as it is.
    if wanted is NodePrecision.FP16_WEIGHTS:
        return wanted
    if wanted is NodePrecision.INT4_WEIGHTS:
        return wanted if all(int(weight.shape[-1]) >= 16 for weight in weights) else NodePrecision.INT8_WEIGHTS
    # One scale for a whole image would drown the small channels of a depthwise layer, and save little time.
    multiplies = isinstance(node.op, ops.Conv | ops.Linear) and is_float(node.output) and not is_depthwise(node)
    return NodePrecision.DYNAMIC if wanted is NodePrecision.DYNAMIC and multiplies else NodePrecision.INT8_WEIGHTS


def around_values(graph: Graph) -> set[Node]:
    """The layers that make an attention's values, or read its result. Four bits cost them most for their size."""
    found = set()
    for node in graph.nodes:
        if isinstance(node.op, ops.Attention):
            before, after = graph.producers.get(node.inputs[2]), graph.sole_consumer(node.output)
            while before is not None and isinstance(before.op, ops.Reshape | ops.Transpose | ops.Broadcast):
                before = graph.producers.get(before.inputs[0])
            while after is not None and rearranges(after):
                after = graph.sole_consumer(after.output)
            found |= {layer for layer in (before, after) if layer is not None and is_layer(layer)}
    return found


def has_integer_form(node: Node) -> bool:
    if not all(is_float(value) for value in node.outputs) or not activations(node.inputs):
        return False
    if any(value.quantization is not None for value in node.inputs if not value.is_constant):
        return False
    match node.op:
        case ops.Weighted():
            return is_layer(node)
        case ops.Binary(kind=BinaryKind.MUL) if node.inputs[0] is node.inputs[1]:
            return False  # A square needs twice the bits.
        case ops.Binary(kind=kind):
            return node.op.selects or kind in (BinaryKind.ADD, BinaryKind.SUB, BinaryKind.MUL, BinaryKind.PRELU)
        case ops.Unary(kind=kind):
            return kind in _TABULATED
        case ops.Reduce(kind=kind):
            return kind is not ReduceKind.PROD
        case ops.Resize(interpolation=interpolation):
            return interpolation is not ops.Interpolation.CUBIC
        case ops.Matmul() | ops.AveragePool() | ops.Softmax() | ops.Clamp() | ops.LeakyRelu():
            return True
    return bool(activations(moved(node)))


def range_ratio(node: Node, bounds: Mapping[Value, Range]) -> float:
    """How much wider the output of a concatenation is than its narrowest part."""
    if not isinstance(node.op, ops.Concat):
        return 1
    joined, *widths = (bounds[value][1] - bounds[value][0] for value in activations(node.outputs + node.inputs))
    return joined / min((width for width in widths if width > 0), default=float("inf"))


def is_mask(bounds: Range) -> bool:
    """Also true of a tensor that holds NaN."""
    return not all(abs(end) <= _MASK_MAGNITUDE for end in bounds)


def _touches_mask(node: Node, graph: Graph, bounds: Mapping[Value, Range]) -> bool:
    if any(is_mask(bounds[value]) for value in activations(node.inputs + node.outputs)):
        return True
    constants = (value for value in node.inputs if value.is_constant and is_float(value) and not is_layer(node))
    if not all((abs(value.elements) <= _MASK_MAGNITUDE).all() for value in constants):
        return True
    if not isinstance(node.op, ops.Softmax) or bounds[node.inputs[0]][0] > MASKED_SCORE:
        return False
    source = graph.producers.get(node.inputs[0])
    while source is not None and len(moved(source)) == 1:
        source = graph.producers.get(source.inputs[0])
    return source is None or not is_layer(source)


def _before_layers(graph: Graph) -> set[Node]:
    """The nodes that some layer depends on."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        if any(is_layer(reader) or reader in found for value in node.outputs for reader in graph.consumers(value)):
            found.add(node)
    return found


def after_norms(graph: Graph) -> set[Node]:
    """The cheap ops at most two layers after a norm or an attention, where a few channels dwarf all others."""
    distances: dict[Value, float] = {}
    for node in graph.nodes:
        nearest = min((distances.get(value, math.inf) for value in node.inputs), default=math.inf)
        is_start = isinstance(node.op, ops.Norm | ops.Attention) or node.op in _ROOTS
        distances.update(dict.fromkeys(node.outputs, 0 if is_start else nearest + is_layer(node)))
    return {node for node in graph.nodes if not is_layer(node) and distances[node.output] <= 2}


def float_nodes(
    entry: Entry, bounds: Mapping[Value, Range], kept: Collection[Node], float_tail: bool, integer_norms: bool = False
) -> set[Node]:
    """The nodes of a statically quantized entry that compute in float.

    With `float_tail`, those that only rearrange or squash the last layers' results are among them.
    With `integer_norms`, norms, attention and the ops near them are not.
    """
    graph, inner = entry.graph, _before_layers(entry.graph)
    normed = set() if integer_norms else after_norms(graph)
    native = set(filter(_is_transformer_op, graph.nodes)) if integer_norms else set()
    found = {
        node
        for node in graph.nodes
        if node in kept
        or node in normed
        or (node not in native and (not has_integer_form(node) or _touches_mask(node, graph, bounds)))
        or (node not in inner and range_ratio(node, bounds) > UNLIKE_RANGES)
    }
    followers = [node for node in graph.nodes if not is_layer(node) and node not in native]
    states = {*graph.inputs[len(entry.input_names) :], *graph.outputs[len(entry.output_names) :]}
    for node in followers:
        inputs = activations(node.inputs)
        if not states.isdisjoint(inputs) or all(graph.producers.get(value) in found for value in inputs):
            found.add(node)
    for node in reversed(followers):
        readers = [reader for value in node.outputs for reader in graph.consumers(value)]
        if not found.issuperset(readers):
            continue
        if rearranges(node) or isinstance(node.op, ops.Softmax) or node.op in _SQUASHING:
            leaves = float_tail or bool(readers) or not states.isdisjoint(node.outputs)
        else:
            leaves = any(not moved(reader) for reader in readers) and _needs_float(readers, graph) and not integer_norms
        if leaves:
            found.add(node)
    return found


def _needs_float(readers: list[Node], graph: Graph) -> bool:
    """False for the last softmax or sigmoid, which is float only because that costs nothing."""
    return not all(
        (isinstance(reader.op, ops.Softmax) or reader.op in _SQUASHING) and reader.output in graph.outputs
        for reader in readers
    )


def _is_transformer_op(node: Node) -> bool:
    """Those that only an NPU computes in integers."""
    is_norm = isinstance(node.op, ops.Norm) and all(value.is_constant for value in node.inputs[1:])
    return is_float(node.output) and (is_norm or isinstance(node.op, ops.Attention) or is_embedding(node))


def residual_stream(graph: Graph, candidates: Collection[Node]) -> set[Node]:
    """Those of the `candidates` that need 16 bits: norms and arithmetic, and what moves their tensors about.

    That leaves in 8 bits attention and the reshapes around it, the rows of an embedding, and functions such as GELU,
    whose tables would be too large.
    """
    movers = [node for node in graph.nodes if node in candidates and rearranges(node) and not is_embedding(node)]
    found = {node for node in candidates if not (rearranges(node) or isinstance(node.op, ops.Attention | ops.Unary))}
    for node in reversed(movers):
        found.update([node] if not found.isdisjoint(graph.consumers(node.output)) else [])
    for node in movers:
        found.update([node] if any(graph.producers.get(value) in found for value in node.inputs) else [])
    return found


def epilogues(graph: Graph) -> set[Node]:
    """Functions such as hard-swish that follow a layer, with the products and sums with constants that follow them.

    In float they are part of the layer's epilogue, which rounds only after them, with a scale for each channel.
    """
    found = set()
    for layer in filter(is_layer, graph.nodes):
        node = graph.sole_consumer(layer.output)
        belongs = node is not None and isinstance(node.op, ops.Unary) and node.op.kind in _TABULATED
        while node is not None and belongs:
            found.add(node)
            node = graph.sole_consumer(node.output)
            belongs = node is not None and Affine.of(node) is not None
    return found
