"""Rearranging a constant without changing how it is stored: float16 stays float16, and scales follow their axis."""

from pocketgraph.schema import dims, ops
from pocketgraph.schema.graph import Value, constant
from pocketgraph.schema.types import Quantization


def transposed(value: Value, op: ops.Transpose) -> Value:
    found = value.quantization
    if found is not None and found.axis is not None:
        scales, zero_points = found.scales, found.zero_points
        if found.block_size:
            scales, zero_points = op.compute(scales), op.compute(zero_points)
        found = Quantization(found.dtype, scales, zero_points, op.permutation.index(found.axis), found.block_size)
    return constant(op.compute(value.elements), found, value.name)


def reshaped(value: Value, shape: dims.Shape) -> Value | None:
    """None if the axis that has the scales does not survive."""
    if shape == value.shape:
        return value
    found = value.quantization
    if found is not None and found.axis is not None:
        place = dims.product(value.shape[: found.axis]), value.shape[found.axis]
        axes = [axis for axis, size in enumerate(shape) if (dims.product(shape[:axis]), size) == place]
        if found.block_size or not axes:
            return None
        found = Quantization(found.dtype, found.scales, found.zero_points, axes[0])
    return constant(value.elements.reshape(dims.static(shape)), found, value.name)


def sliced(value: Value, op: ops.Slice) -> Value | None:
    """None for block-wise scales."""
    found = value.quantization
    if found is not None and found.axis is not None:
        if found.block_size or 0 in op.shape:
            return None
        part = op.index[found.axis]
        found = Quantization(found.dtype, found.scales[part], found.zero_points[part], found.axis)
    return constant(op.compute(value.elements), found, value.name)


def rearranged(op: ops.Op, value: Value) -> Value | None:
    """`op(value)` for a transpose, reshape or slice. None for another op, or if the scales cannot follow."""
    match op:
        case ops.Transpose():
            return transposed(value, op)
        case ops.Reshape(shape):
            return reshaped(value, shape)
        case ops.Slice():
            return sliced(value, op)
    return None
