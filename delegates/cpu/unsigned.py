"""Integer arithmetic on uint8 tensors, as that on int8 ones whose values and zero points are 128 less."""

from __future__ import annotations

from collections.abc import Callable

from pocketgraph.schema import integer, ops
from pocketgraph.schema.builder import Rewriter, rewrite
from pocketgraph.schema.graph import Graph, Node, Value, constant
from pocketgraph.schema.types import DType, Quantization


def _is_unsigned(value: Value) -> bool:
    return value.dtype is DType.UINT8 and integer.is_activation(value)


def _signed(value: Value) -> Value:
    if not _is_unsigned(value):
        return value
    found = integer.quantization(value)
    moved = Quantization(DType.INT8, found.scale, found.zero_point - 128)
    if value.is_constant:
        return constant((value.elements ^ 128).view("int8"), moved, value.name)
    return Value(value.name, value.type.quantized(moved))


def twin(node: Node) -> Node | None:
    """None if the node needs no twin. Weights stay as they are, since packing takes either sign."""
    if type(node.op) not in integer.KERNELS or isinstance(node.op, ops.Quantize | ops.Norm):
        return None
    kept = 1 if isinstance(node.op, ops.Weighted) else len(node.inputs)
    if not any(map(_is_unsigned, node.inputs[:kept] + node.outputs)):
        return None
    inputs = (*map(_signed, node.inputs[:kept]), *node.inputs[kept:])
    return Node(node.op, inputs, tuple(map(_signed, node.outputs)), node.name)


def as_signed(graph: Graph, applies: Callable[[Node], bool]) -> tuple[Graph, set[Value]]:
    """The graph with twins in place of the nodes that have one, and the twins' outputs.

    A requantization by 128 steps is exact. One twin reads another's result as it is, so that they can fuse.
    """
    results: set[Value] = set()
    signed: dict[Value, Value] = {}

    def replace_node(b: Rewriter, node: Node) -> Value | None:
        if (found := twin(node)) is None or not applies(node):
            return None
        inputs = []
        for old, new in zip(node.inputs, found.inputs, strict=True):
            if new is not old and not old.is_constant:
                if old not in signed:
                    signed[old] = b(ops.Quantize(), old, quantization=new.quantization)
                new = signed[old]
            inputs.append(new)
        (result,) = b.apply(node.op, inputs, [found.output.quantization])
        results.add(result)
        if found.output is node.output:
            return result
        output = b(ops.Quantize(), result, quantization=node.output.quantization)
        signed[output] = result
        return output

    return graph.transformed(lambda each: rewrite(each, replace_node)), results
