"""A node that gives back its input is removed, as is a broadcast that the elementwise op after it would do anyway.

An `if` on a constant becomes the branch that is taken.
"""

from pocketgraph.converter.passes.axes import is_identity
from pocketgraph.converter.passes.matching import moved_by, producer
from pocketgraph.schema import ops
from pocketgraph.schema.builder import Rewriter, rewrite
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.ops.base import broadcast

_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "pow": 1}


def remove_identities(graph: Graph) -> Graph:
    return rewrite(graph, _remove)


def _remove(b: Rewriter, node: Node) -> Value | tuple[Value, ...] | None:
    if isinstance(node.op, ops.If) and node.inputs[0].is_constant:
        return b.inline(node.op.then if node.inputs[0].elements.item() else node.op.otherwise, node.inputs[1:])
    same = _passed_through(b, node)
    if same is not None and same.type == node.output.type:
        return same
    return _without_broadcasts(b, node) if node.op.elementwise and len(node.outputs) == 1 else None


def _passed_through(b: Rewriter, node: Node) -> Value | None:
    """The value that the output equals, provided that the two have the same type."""
    match node.op:
        case ops.Reshape() | ops.Broadcast() | ops.Pad() | ops.Clamp(ops.UNBOUNDED):
            return node.inputs[0]
        case ops.Conversion():
            return _before_round_trip(b, node) or node.inputs[0]
        case ops.Transpose(permutation) if is_identity(permutation):
            return node.inputs[0]
        case ops.Slice(starts, _, steps) if set(starts) <= {0} and set(steps) <= {1}:
            return node.inputs[0]
        case ops.Concat(axis):
            return next((value for value in node.inputs if value.shape[axis] == node.output.shape[axis]), None)
        case ops.MaxPool((1, 1), (1, 1), ops.NO_PADDING) | ops.AveragePool((1, 1), (1, 1), ops.NO_PADDING):
            return node.inputs[0]
        case ops.Resize(steps=(0, 0)) | ops.Reduce(keep_dims=True) if node.output.quantization is None:
            return node.inputs[0]
        case ops.Where() if node.inputs[0].is_constant:
            condition = node.inputs[0].elements
            return node.inputs[1] if condition.all() else None if condition.any() else node.inputs[2]
        case ops.Binary(kind, ops.UNBOUNDED) if kind in _NEUTRAL and node.output.quantization is None:
            for x, other in (node.inputs, node.inputs[::-1]) if kind in ("add", "mul") else (node.inputs,):
                if other.is_constant and (other.real == _NEUTRAL[kind]).all():
                    return x
    return None


def _before_round_trip(b: Rewriter, node: Node) -> Value | None:
    """`x`, where the node undoes a conversion of `x` that lost nothing."""
    if isinstance(node.op, ops.Quantize) and (widened := producer(b, node.inputs[0], ops.Dequantize)):
        x = widened[1][0]
        return x if x.type == node.output.type and x.dtype.bits <= 16 else None
    if isinstance(node.op, ops.Cast) and (cast := producer(b, node.inputs[0], ops.Cast)):
        x, between = cast[1][0], node.inputs[0]
        holds = x.dtype.numpy.kind in ("b", between.dtype.numpy.kind) and x.dtype.bits <= between.dtype.bits
        return x if holds and x.type == node.output.type else None
    return None


def _without_broadcasts(b: Rewriter, node: Node) -> Value | None:
    inputs = list(node.inputs)
    for i, value in enumerate(node.inputs):
        found = moved_by(b, value, ops.Broadcast)
        if found and broadcast(*(v.shape for v in (*inputs[:i], found[1], *inputs[i + 1 :]))) == node.output.shape:
            inputs[i] = found[1]
    return None if tuple(inputs) == node.inputs else b.apply(node.op, inputs, [node.output.quantization])[0]
