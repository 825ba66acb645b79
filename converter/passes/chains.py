"""A chain of reshapes, of slices or of transposes becomes one node, or none.

A transpose that moves only axes of size 1 counts as a reshape, a gather of one constant index as a slice, and a reshape
that puts back the axes that a reduction dropped becomes that reduction's `keep_dims`.
"""

from dataclasses import replace

from pocketgraph.converter.passes.axes import is_identity
from pocketgraph.converter.passes.matching import moved_by, only_moves
from pocketgraph.schema import dims, ops
from pocketgraph.schema.builder import Builder, Rewriter, rewrite
from pocketgraph.schema.dims import Shape
from pocketgraph.schema.graph import Graph, Node, Value


def merge_chains(graph: Graph) -> Graph:
    return rewrite(graph, _merge)


def reshape(b: Builder, x: Value, shape: Shape) -> Value:
    """`x` in another shape, by at most one reshape."""
    if found := moved_by(b, x, ops.Reshape):
        x = found[1]
    return b.reshape(x, shape)


def keeps_order(op: ops.Transpose, shape: Shape) -> bool:
    """Whether transposing a tensor of `shape` leaves every element where it is in memory."""
    return is_identity(tuple(axis for axis in op.permutation if shape[axis] != 1))


def _merge(b: Rewriter, node: Node) -> Value | None:
    op = node.op
    if not isinstance(op, ops.Reshape | ops.Transpose | ops.Slice | ops.Gather) or not only_moves(node):
        return None
    x, shape = node.inputs[0], node.output.shape
    match op:
        case ops.Reshape():
            return reshape(b, x, shape) if moved_by(b, x, ops.Reshape) else _keep_dims(b, x, shape)
        case ops.Transpose():
            if inner := moved_by(b, x, ops.Transpose):
                op, x = ops.Transpose(tuple(inner[0].permutation[axis] for axis in op.permutation)), inner[1]
            return reshape(b, x, shape) if keeps_order(op, x.shape) else b(op, x) if inner else None
        case ops.Slice() if found := moved_by(b, x, ops.Slice):
            first, x = found
            starts = tuple(a + step * c for a, step, c in zip(first.starts, first.steps, op.starts, strict=True))
            return b(ops.Slice(starts, shape, tuple(a * c for a, c in zip(first.steps, op.steps, strict=True))), x)
        case ops.Gather(axis) if node.inputs[1].is_constant and node.inputs[1].type.size == 1:
            index, size = int(node.inputs[1].elements.item()), x.shape[axis]
            if dims.at_most(max(index + 1, -index), size):
                return reshape(b, b(ops.Slice.along(x.shape, axis, index + size * (index < 0), 1), x), shape)
    return None


def _keep_dims(b: Rewriter, x: Value, shape: Shape) -> Value | None:
    node = b.producers.get(x)
    if node is None or not isinstance(node.op, ops.Reduce) or b.uses(x) > 1:
        return None
    op = replace(node.op, keep_dims=not node.op.keep_dims)
    if op.infer(node.inputs[0].type.real).shape != shape:
        return None
    with b.named(node.name):
        return b.apply(op, node.inputs, [x.quantization])[0]
