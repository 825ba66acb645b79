"""`quantized inputs → float op → quantize` becomes one op on quantized tensors.

During the import, dequantizing costs no node: a float op reads the quantized value. `fold_pairs` then moves each
quantization up into the op that makes the tensor, past the transposes and reshapes between them. An op that stays
float gets a `Dequantize` before it.
"""

from __future__ import annotations

import numpy as np

from pocketgraph.schema import integer, ops
from pocketgraph.schema.builder import Rewriter, rewrite
from pocketgraph.schema.graph import Graph, Node, Value, constant
from pocketgraph.schema.types import DType, Quantization


def fold_pairs(graph: Graph) -> Graph:
    if not any(value.quantization for node in graph.nodes for value in node.inputs + node.outputs):
        return graph
    floats: dict[Value, Value] = {}
    for rule in (_with_integer_bias, _absorb_quantize, lambda b, node: _with_float_inputs(b, node, floats)):
        graph = rewrite(graph, rule)
    return graph


def _with_integer_bias(b: Rewriter, node: Node) -> Value | None:
    """An integer layer's bias is int32 in steps of the input's scale times the weight's. Any other is float."""
    if not isinstance(node.op, ops.Weighted) or len(node.inputs) < 3 or not node.inputs[2].is_constant:
        return None
    x, weight, bias = node.inputs
    if x.quantization and weight.quantization and integer.is_activation(x) and integer.is_weight(weight):
        scales, stated = x.quantization.scales * weight.quantization.scales, bias.quantization
        if stated and stated.dtype is DType.INT32 and stated.symmetric and np.allclose(stated.scales, scales, 1e-5, 0):
            steps = bias.elements
        else:
            with np.errstate(all="ignore"):
                steps = np.rint(bias.real.astype(np.float64) / scales)
        if np.all(np.abs(steps) <= DType.INT32.range[1]) and np.all(np.isfinite(scales) & (scales > 0)):
            quantization = Quantization(DType.INT32, scales, 0, weight.quantization.axis)
            return b(node.op, x, weight, constant(steps, quantization, bias.name))
    return None if bias.quantization is None else b(node.op, x, weight, constant(bias.real, name=bias.name))


def _absorb_quantize(b: Rewriter, node: Node) -> Value | None:
    if not isinstance(node.op, ops.Quantize) or not integer.is_activation(node.output):
        return None
    value, target = node.inputs[0], node.output.quantization
    if value.quantization is not None:
        return value if value.quantization == target else None
    views: list[Node] = []
    bounds = ops.UNBOUNDED
    while (maker := b.producers.get(value)) is not None and b.uses(value) == 1:
        if _is_quantized(maker):
            if (op := _clamped(maker.op, bounds)) is None:
                return None
            with b.named(maker.name):
                value = b(op, *maker.inputs, quantization=target)
            for view in reversed(views):
                with b.named(view.name):
                    value = b(view.op, value)
            return value
        if isinstance(maker.op, ops.Transpose | ops.Reshape):
            views.append(maker)
        elif isinstance(maker.op, ops.Clamp) and bounds == ops.UNBOUNDED:
            bounds = maker.op.bounds
        else:
            break
        value = maker.inputs[0]
    return None


def _is_quantized(node: Node) -> bool:
    """Whether the source ran this node on quantized tensors: so are all its float inputs, constants apart."""
    if isinstance(node.op, ops.Weighted):
        return integer.is_integer_layer(node)
    floats = [value for value in node.inputs if value.type.real.dtype.is_float]
    return (
        len(node.outputs) == 1
        and not isinstance(node.op, ops.Conversion | ops.ControlFlow)
        and any(map(integer.is_activation, floats))
        and all(value.is_constant or integer.is_activation(value) for value in floats)
    )


def _clamped(op: ops.Op, bounds: ops.Bounds) -> ops.Op | None:
    if bounds == ops.UNBOUNDED:
        return op
    fusable = isinstance(op, ops.Weighted | ops.Binary) and op.clamp == ops.UNBOUNDED
    return op.changed(clamp=bounds) if fusable else None


def _with_float_inputs(b: Rewriter, node: Node, floats: dict[Value, Value]) -> tuple[Value, ...] | None:
    packed = [value for value in node.inputs if value.quantization is not None and not value.is_constant]
    if (
        not packed
        or isinstance(node.op, ops.Conversion | ops.ControlFlow)
        or any(value.quantization for value in node.outputs)
    ):
        return None
    if isinstance(node.op, ops.Weighted) and integer.is_integer_layer(node):
        return None
    if isinstance(node.op, ops.Matmul) and all(map(integer.is_activation, node.inputs)):
        return None
    for value in packed:
        if value not in floats:
            floats[value] = b(ops.Dequantize(), value)
    return b.apply(node.op, [floats.get(value, value) for value in node.inputs])
