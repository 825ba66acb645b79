"""The table of ops that run natively, and the lowering of a whole graph."""

from __future__ import annotations

import math
from collections.abc import Callable

from pocketgraph.delegates.cpu.abi import TYPES
from pocketgraph.delegates.cpu.calls import CallList, place_buffers
from pocketgraph.delegates.cpu.fusion import Affine, Block, Layer, fuse
from pocketgraph.delegates.cpu.lowering import ConstantCache, Lowering, shape_of
from pocketgraph.delegates.cpu.rules import (
    convolution,
    direct,
    elementwise,
    fixed,
    movement,
    products,
    reduction,
    selection,
    spatial,
    unsigned,
)
from pocketgraph.delegates.cpu.target import Target
from pocketgraph.schema import integer, ops
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.records import record
from pocketgraph.schema.types import DType, Rounding

_MOST_ELEMENTS = 2**31 - 2**16
_LONGEST_STEP = 2**16


@record
class Rule:
    lower: Callable[[Lowering, Node], None]
    decline: Callable[[Node], str | None] = lambda node: None


RULES: dict[type[ops.Op], Rule] = {
    # Layers with constant weights are grouped by `fuse`, and never reach their rule.
    ops.Conv: Rule(products.linear, convolution.decline),
    ops.ConvTranspose: Rule(products.linear, convolution.decline),
    ops.Linear: Rule(products.linear, convolution.decline),
    ops.Matmul: Rule(products.matmul, products.decline_matmul),
    ops.Attention: Rule(products.attention),
    ops.Lstm: Rule(products.recurrent, products.decline_recurrent),
    ops.Gru: Rule(products.recurrent, products.decline_recurrent),
    ops.MaxPool: Rule(spatial.pool, spatial.decline_pool),
    ops.AveragePool: Rule(spatial.pool, spatial.decline_pool),
    ops.Resize: Rule(spatial.resize, spatial.decline_resize),
    ops.Unary: Rule(elementwise.unary, elementwise.decline_unary),
    ops.Clamp: Rule(elementwise.unary, elementwise.decline_unary),
    ops.LeakyRelu: Rule(elementwise.unary, elementwise.decline_unary),
    ops.Binary: Rule(elementwise.binary, elementwise.decline_binary),
    ops.Compare: Rule(elementwise.compare),
    ops.Where: Rule(elementwise.where),
    ops.Cast: Rule(elementwise.cast),
    ops.Quantize: Rule(elementwise.convert),
    ops.Dequantize: Rule(elementwise.convert),
    ops.Reinterpret: Rule(elementwise.reinterpret),
    ops.BatchNorm: Rule(elementwise.batch_norm),
    ops.LayerNorm: Rule(reduction.normalize),
    ops.RmsNorm: Rule(reduction.normalize),
    ops.Reduce: Rule(reduction.reduce, reduction.decline),
    ops.ArgReduce: Rule(reduction.reduce),
    ops.Cumsum: Rule(reduction.cumsum),
    ops.TopK: Rule(selection.top_k),
    ops.NonMaxSuppression: Rule(selection.suppress),
    ops.Softmax: Rule(reduction.softmax, reduction.decline),
    ops.LogSoftmax: Rule(reduction.softmax),
    ops.Reshape: Rule(movement.reshape),
    ops.Transpose: Rule(movement.transpose),
    ops.Broadcast: Rule(movement.broadcast),
    ops.Slice: Rule(movement.slice_),
    ops.Concat: Rule(movement.concat),
    ops.Pad: Rule(movement.pad),
    ops.Gather: Rule(movement.gather),
    ops.GatherNd: Rule(movement.gather_nd, movement.decline_rank),
    ops.GatherElements: Rule(movement.gather_elements, movement.decline_rank),
    ops.DynamicSlice: Rule(movement.dynamic_slice, movement.decline_rank),
    ops.UpdateSlice: Rule(movement.update_slice, movement.decline_rank),
}


def supported_ops() -> frozenset[str]:
    """The `Op.name`s that run natively, for some types at least."""
    kinds = *ops.UnaryKind, *ops.BinaryKind, *ops.CompareKind, *ops.ReduceKind, *ops.ArgKind
    names = {*(op.key for op in RULES), *map(str, kinds), ops.RELU.name, ops.RELU6.name}
    return frozenset(names.intersection(ops.NAMES))


def _decline_value(node: Node, value: Value) -> str | None:
    size = math.prod(shape_of(value))
    if size > _MOST_ELEMENTS:
        return "a tensor has more than 2**31 elements"
    if not size and not (isinstance(node.op, ops.Concat) and value is not node.output):
        return "a tensor is empty"
    if value.dtype not in TYPES and value.dtype is not DType.INT4:
        return f"there are no kernels for {value.dtype}"
    if value.quantization is not None and not value.is_constant and not integer.is_activation(value):
        return "a computed tensor has several scales, or more than 16 bits"
    return None


def decline(node: Node, rounding: Rounding = Rounding.FLOAT32) -> str | None:
    """Why the node cannot be lowered, if it cannot."""
    rule = RULES.get(type(node.op))
    if rule is None:
        return "there is no kernel for it"
    for value in node.inputs + node.outputs:
        if reason := _decline_value(node, value):
            return reason
    steps = (step for name in ("strides", "dilations", "padding", "crop") for step in getattr(node.op, name, ()))
    if any(abs(step) > _LONGEST_STEP for step in steps):
        return "its strides or padding are too long"
    if rounding is Rounding.FIXED and fixed.rule_for(node):
        return fixed.decline(node)
    return rule.decline(unsigned.signed_twin(node) or node)


def _lower_group(b: Lowering, group: Node | Layer | Block | Affine) -> None:
    b.nodes = (group,) if isinstance(group, Node) else group.nodes
    if isinstance(group, Block):
        convolution.lower_block(b, group)
    elif isinstance(group, Layer):
        convolution.lower_layer(b, group)
    elif isinstance(group, Affine):
        elementwise.affine(b, group)
    else:
        RULES[type(group.op)].lower(b, group)


def _lower_signed(b: Lowering, node: Node) -> None:
    twin, first = unsigned.signed_twin(node), len(b.calls)
    assert twin is not None
    for value, signed in zip(node.inputs, twin.inputs, strict=True):
        if signed is not value and not value.is_constant:
            b.define(signed, b.rescale(b.stored(value), DType.INT8, 128, 1))
    _lower_group(b, *fuse(Graph((), (twin,), twin.outputs)))
    result = b.stored(twin.output)
    b.define(node.output, result if twin.output is node.output else b.rescale(result, DType.UINT8, -128, 1))
    b.calls[first:] = [call._replace(nodes=(node,)) for call in b.calls[first:]]


def _own_rule(node: Node, target: Target) -> Callable[[Lowering, Node], None] | None:
    """What the target has in the place of the table's rule. Such a node is never fused."""
    if target.rounding is Rounding.FIXED and (rule := fixed.rule_for(node)):
        return rule
    if unsigned.signed_twin(node):
        return _lower_signed
    return direct.layer if target.lean and direct.is_int8_layer(node) else None


def lower(graph: Graph, target: Target, cache: ConstantCache | None = None) -> CallList:
    """The calls that compute a straight-line graph of static sizes, none of whose nodes is declined."""
    b = Lowering(graph, target, cache or ConstantCache())
    own = {node: rule for node in graph.nodes if (rule := _own_rule(node, target))}
    for group in fuse(graph, apart=own):
        if isinstance(group, Node) and group in own:
            b.nodes = (group,)
            own[group](b, group)
        else:
            _lower_group(b, group)
    for position, value in enumerate(graph.outputs):
        b.nodes = (graph.producers[value],) if value in graph.producers else ()
        b.deliver(value, position)
    return place_buffers(b.calls)
