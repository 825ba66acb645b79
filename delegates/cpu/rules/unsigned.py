"""Integer arithmetic on uint8 tensors, as that on int8 ones whose values and zero points are 128 less."""

from __future__ import annotations

from pocketgraph.schema import integer, ops
from pocketgraph.schema.graph import Node, Value, constant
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


def signed_twin(node: Node) -> Node | None:
    """None if the node needs no twin. Weights stay as they are, since packing takes either sign."""
    if type(node.op) not in integer.KERNELS or isinstance(node.op, ops.Quantize):
        return None
    kept = 1 if isinstance(node.op, ops.Conv | ops.ConvTranspose | ops.Linear) else len(node.inputs)
    if not any(map(_is_unsigned, node.inputs[:kept] + node.outputs)):
        return None
    inputs = (*map(_signed, node.inputs[:kept]), *node.inputs[kept:])
    return Node(node.op, inputs, tuple(map(_signed, node.outputs)), node.name)
