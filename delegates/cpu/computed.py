"""Convolutions whose weights the model computes, as a modulated or a correlating layer's are.

The kernels read weights that were packed beforehand. So these gather each window, and take a matrix product.
"""

from pocketgraph.schema import dims, ops
from pocketgraph.schema.builder import Builder, Rewriter, rewrite
from pocketgraph.schema.dims import Dim
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.types import DType


def is_computed_convolution(node: Node) -> bool:
    """Integer layers are left to the reference, whose bits a product of floats would not give."""
    if not isinstance(node.op, ops.Conv | ops.ConvTranspose) or node.op.dynamic:
        return False
    has_floats = node.inputs[0].dtype is node.output.dtype is DType.FLOAT32
    is_empty = any(0 in value.shape for value in node.inputs)
    return has_floats and not is_empty and not all(value.is_constant for value in node.inputs[1:])


def as_products(graph: Graph) -> Graph:
    return graph.transformed(lambda each: rewrite(each, _as_product))


def _as_product(b: Rewriter, node: Node) -> Value | None:
    if not is_computed_convolution(node) or not isinstance(op := node.op, ops.Conv | ops.ConvTranspose):
        return None
    x, weight, *bias = node.inputs
    if weight.is_constant:
        y = b(op.changed(clamp=ops.UNBOUNDED), x, weight)
    else:
        for axis in 2, 1:
            x = _windows(b, op, x, axis, weight.shape[axis], node.output.shape[axis])
        pixels, depth = dims.product(node.output.shape[:3]), dims.product(weight.shape[1:])
        grouped = b.reshape(x, (*x.shape[:5], op.groups, weight.shape[3]))
        rows = b.reshape(b.transpose(grouped, (5, 0, 1, 3, 2, 4, 6)), (op.groups, pixels, depth))
        filters = b.reshape(b.widened(weight), (op.groups, weight.shape[0] // op.groups, depth))
        y = b.reshape(b.transpose(b(ops.Matmul(transpose_b=True), rows, filters), (1, 0, 2)), node.output.shape)
    y = b.plus(y, *bias) if bias else y
    return y if op.clamp == ops.UNBOUNDED else b(ops.Clamp(op.clamp), y)


def _windows(b: Builder, op: ops.Conv | ops.ConvTranspose, x: Value, axis: int, taps: Dim, outputs: Dim) -> Value:
    """The axis becomes two: the outputs, and the taps of each. A tap that meets no pixel reads an added zero."""
    stride, size = op.strides[axis - 1], x.shape[axis]
    places, offsets = b.unsqueeze(b(ops.Arange(outputs)), 1), b.times(b(ops.Arange(taps)), op.dilations[axis - 1])
    if isinstance(op, ops.Conv):
        pixels = b.plus(b.plus(b.times(places, stride), offsets), -op.padding[2 * axis - 2])
    else:
        spread = b.plus(b.binary("sub", places, offsets), op.crop[2 * axis - 2])
        is_met = b.compare("equal", b.binary("mod", spread, stride), 0)
        pixels = b.where(is_met, b.binary("floor_div", spread, stride), -1)
    after = tuple(int(each == axis) for each in range(x.type.rank))
    pixels = b.binary("minimum", b.binary("maximum", pixels, -1), size)
    return b(ops.Gather(axis), b(ops.Pad((0,) * len(after), after), x), pixels)
