"""`op(transpose(x))` becomes `transpose(op(x))`, until the transposes that importers wrap round spatial ops cancel.

A transpose sinks through a node when that is free: every other operand is a constant, is transposed already, or has at
most one axis above 1. It also sinks at the price of transposing an operand, when a transpose further on would undo it.
Through a reshape it sinks when the axes that are merged are neighbours in memory; where they are not, as in a channel
or pixel shuffle, one real transpose stays. Only the order of axes changes, so quantized tensors keep every bit.
"""

from pocketgraph.converter.passes.axes import is_identity, reshape_groups, with_rank
from pocketgraph.converter.passes.chains import keeps_order, reshape
from pocketgraph.converter.passes.matching import is_uniform, moved_by, only_moves
from pocketgraph.schema import dims, ops, storage
from pocketgraph.schema.builder import Rewriter, rewrite
from pocketgraph.schema.dims import Shape
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.op import Order
from pocketgraph.schema.ops.base import inverse, permuted
from pocketgraph.schema.types import DType


def sink_transposes(graph: Graph) -> Graph:
    return rewrite(graph, _Sinker(graph))


def _wanted_orders(graph: Graph) -> dict[Value, Order]:
    """For each value, the transpose that awaits it further on, beyond nodes that work in any order."""
    wanted: dict[Value, Order] = {}
    for node in reversed(graph.nodes):
        order = wanted.get(node.output) if node.outputs else None
        if isinstance(node.op, ops.Transpose):
            wanted[node.inputs[0]] = permuted(node.op.permutation, order) if order else node.op.permutation
        elif order and node.op.any_order:
            wanted.update((value, order) for value in node.inputs if value.type.rank == len(order))
    return wanted


class _Sinker:
    def __init__(self, graph: Graph) -> None:
        self.wanted = _wanted_orders(graph)
        self.made: dict[tuple[Value, Order], Value] = {}
        """The transposes in the new graph, so that each is made once."""

    def __call__(self, b: Rewriter, node: Node) -> Value | None:
        if not (node.op.any_order or isinstance(node.op, ops.Transpose | ops.Reshape)) or len(node.outputs) != 1:
            return None
        if not all(is_uniform(value) for value in node.inputs + node.outputs):
            return None
        if isinstance(node.op, ops.Transpose):
            return self.merge(b, node, node.op.permutation) if only_moves(node) else None
        if isinstance(node.op, ops.Reshape):
            return self.through_reshape(b, node) if only_moves(node) else None
        return self.through(b, node)

    def merge(self, b: Rewriter, node: Node, order: Order) -> Value | None:
        x = node.inputs[0]
        if moved_by(b, x, ops.Transpose) or (x, order) in self.made or is_identity(order):
            return self.transpose(b, x, order)
        self.made[x, order] = node.output
        return None

    def transpose(self, b: Rewriter, x: Value, order: Order) -> Value:
        """`x`, given leading axes of size 1 where it has too few, transposed."""
        if x.type.rank < len(order):
            shape = with_rank(x.shape, len(order))
            x = (x.is_constant and storage.reshaped(x, shape)) or reshape(b, x, shape)
        if found := moved_by(b, x, ops.Transpose):
            x, order = found[1], permuted(found[0].permutation, order)
        if is_identity(order):
            return x
        if (x, order) not in self.made:
            op = ops.Transpose(order)
            self.made[x, order] = storage.transposed(x, op) if x.is_constant else b(op, x)
        return self.made[x, order]

    def is_free(self, b: Rewriter, x: Value, order: Order) -> bool:
        """Whether transposing `x` adds no work."""
        if x.is_constant:
            return True
        if x.type.rank == len(order) and (found := moved_by(b, x, ops.Transpose)):
            x, order = found[1], permuted(found[0].permutation, order)
        return (x, order) in self.made or keeps_order(ops.Transpose(order), with_rank(x.shape, len(order)))

    def through(self, b: Rewriter, node: Node) -> Value | None:
        operands = node.inputs[:1] if isinstance(node.op, ops.Gather) else node.inputs
        rank = max(value.type.rank for value in operands)
        if isinstance(node.op, ops.Gather | ops.Broadcast) and node.output.type.rank != rank:
            return None
        if any(value.dtype is DType.FLOAT16 and not value.is_constant for value in (*operands, node.output)):
            return None  # A transpose of float16 gives float32.
        found = (moved_by(b, value, ops.Transpose) for value in operands if value.type.rank == rank)
        offered = [inverse(transpose.permutation) for transpose, _ in filter(None, found)]
        wanted = self.wanted.get(node.output)
        free = [order for order in offered if all(self.is_free(b, value, order) for value in operands)]
        order = wanted if wanted in free else free[0] if free else wanted if wanted in offered else None
        if order is None:
            return None
        op, after = node.op.before_transpose(inverse(order))
        inputs = [value if set(value.shape) <= {1} else self.transpose(b, value, order) for value in operands]
        (result,) = b.apply(op, [*inputs, *node.inputs[len(operands) :]], [node.output.quantization])
        return self.transpose(b, result, after)

    def through_reshape(self, b: Rewriter, node: Node) -> Value | None:
        x, shape = node.inputs[0], node.output.shape
        found, groups = moved_by(b, x, ops.Transpose), reshape_groups(x.shape, shape)
        if found is None or groups is None:
            return None
        held = tuple(axis for axis in found[0].inverse.permutation if x.shape[axis] != 1)
        wanted = self.wanted.get(node.output)
        free = _regrouped(held, groups)
        needed = wanted and _regrouped(tuple(a for a in wanted if shape[a] != 1), [(new, old) for old, new in groups])
        if wanted and needed is not None and (free is None or needed == held):
            units = tuple(axis for axis, size in enumerate(x.shape) if size == 1)
            x, order = found[1] if needed == held else self.transpose(b, x, units + needed), wanted
        elif free is not None:
            x, order = found[1], _with_unit_axes(free, shape)
        else:
            return None
        if is_identity(order) and free is None:
            return None
        return self.transpose(b, reshape(b, x, permuted(shape, order)), inverse(order))


def _regrouped(axes: Order, groups: list[tuple[Order, Order]]) -> Order | None:
    """`axes` with each group's first run replaced by its second. None if they do not hold the runs whole."""
    ordered = sorted(groups, key=lambda group: axes.index(group[0][0]))
    if tuple(axis for old, _ in ordered for axis in old) != axes:
        return None
    return tuple(axis for _, new in ordered for axis in new)


def _with_unit_axes(order: Order, shape: Shape) -> Order:
    """`order` with each axis of size 1 put back, first if it leads `shape`, else ahead of the axis after it."""
    full = list(order)
    for axis in reversed(range(len(shape))):
        if dims.product(shape[: axis + 1]) == 1:
            full.insert(0, axis)
        elif shape[axis] == 1:
            full.insert(full.index(axis + 1) if axis + 1 in full else len(full), axis)
    return tuple(full)
