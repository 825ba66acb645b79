"""`x * reshape(f(reduce(x)))` becomes `x * f(reduce(x, keep_dims))`, where `f` is any arithmetic on each element.

Exporters work on a mean or a variance without the axes that it was taken over, and put those back to broadcast it.
Here it keeps them throughout, and is not taken over axes of size 1, so that `fuse_norms` has only one form to know.
A statistic that is never broadcast along its own axes stays as it is. Only float tensors are matched.
"""

from collections.abc import Mapping
from dataclasses import replace

from pocketgraph.converter.passes.axes import with_rank
from pocketgraph.converter.passes.chains import reshape
from pocketgraph.converter.passes.matching import is_float
from pocketgraph.schema import ops
from pocketgraph.schema.builder import Rewriter, rewrite
from pocketgraph.schema.dims import Shape
from pocketgraph.schema.graph import Graph, Node, Value


def keep_reduced_axes(graph: Graph) -> Graph:
    wanted = _wanted_shapes(graph, _statistics(graph))

    def restore(b: Rewriter, node: Node) -> Value | None:
        if len(node.outputs) != 1 or node.output not in wanted:
            return None
        op, shapes = node.op, wanted[node.output]
        if isinstance(op, ops.Reduce):
            axes = tuple(axis for axis in op.axes if node.inputs[0].shape[axis] != 1)
            op = replace(op, axes=axes or op.axes, keep_dims=True)
        inputs = tuple(reshape(b, x, shapes[i]) if i in shapes else x for i, x in enumerate(node.inputs))
        if isinstance(op, ops.Reshape):
            return reshape(b, inputs[0], node.output.shape)
        if (op, inputs) == (node.op, node.inputs):
            return None
        return b.reshape(b.apply(op, inputs, [node.output.quantization])[0], node.output.shape)

    return rewrite(graph, restore)


def _statistics(graph: Graph) -> dict[Value, Shape]:
    """The results of reductions, and what follows from those alone, each with its shape if the axes were kept."""
    found: dict[Value, Shape] = {}
    for node in graph.nodes:
        if len(node.outputs) != 1 or not is_float(node.output):
            continue
        if isinstance(node.op, ops.Reduce) and is_float(x := node.inputs[0]):
            found[node.output] = tuple(1 if axis in node.op.axes else size for axis, size in enumerate(x.shape))
        elif isinstance(node.op, ops.Reshape) and node.inputs[0] in found:
            found[node.output] = found[node.inputs[0]]
        elif node.op.elementwise and (shape := _shared_shape(node, found)) is not None:
            found[node.output] = shape
    return found


def _shared_shape(node: Node, statistics: Mapping[Value, Shape]) -> Shape | None:
    """That of the node's operands, if they are single numbers and statistics that meet element for element."""
    numbers = [x for x in node.inputs if x.is_constant and x.type.size == 1]
    tensors = [x for x in node.inputs if x not in numbers]
    shapes = {statistics.get(x) for x in tensors}
    if len(shapes) != 1 or (shape := shapes.pop()) is None or any(x.type.rank > len(shape) for x in numbers):
        return None
    return shape if all(with_rank(x.shape, node.output.type.rank) == node.output.shape for x in tensors) else None


def _wanted_shapes(graph: Graph, statistics: Mapping[Value, Shape]) -> dict[Value, dict[int, Shape]]:
    """By its output, each node that is to be made again, with the shapes of those operands that are statistics."""
    wanted: dict[Value, dict[int, Shape]] = {}
    broadcast: set[Value] = set()
    for node in reversed(graph.nodes):
        if len(node.outputs) != 1:
            continue
        shapes = {i: statistics[x] for i, x in enumerate(node.inputs) if x in statistics}
        if node.output in broadcast:
            wanted[node.output] = {} if isinstance(node.op, ops.Reduce) else shapes
        elif node.op.elementwise and node.output not in statistics:
            rank = node.output.type.rank
            wanted[node.output] = {i: s for i, s in shapes.items() if with_rank(node.inputs[i].shape, rank) == s}
        broadcast.update(node.inputs[i] for i in wanted.get(node.output, ()))
    return wanted
