"""`nms(boxes)[:k]` stops at `k` boxes, where it would else go through all of them.

That is safe if the count is only ever used as `min(k, count)`, but for the nodes that carry the kept rows to the slice.
"""

from pocketgraph.schema import dims, ops
from pocketgraph.schema.builder import Rewriter, rewrite
from pocketgraph.schema.dims import Dim, Shape, Symbol
from pocketgraph.schema.graph import Graph, Node, Value, has_op


def limit_suppression(graph: Graph) -> Graph:
    limits = {}
    for symbol, binder in graph.binders.items():
        maker = graph.producers.get(binder.inputs[0])
        if has_op(maker, ops.NonMaxSuppression) and graph.sole_consumer(maker.outputs[1]) is binder:
            most = _rows_used(graph, symbol, maker.output)
            if most is not None and not dims.at_most(maker.op.limit, most):
                limits[maker.output] = most

    def shorten(b: Rewriter, node: Node) -> tuple[Value, Value] | None:
        if not has_op(node, ops.NonMaxSuppression) or node.output not in limits:
            return None
        limit = dims.minimum(node.op.limit, limits[node.output])
        chosen, count = b.apply(node.op.changed(limit=limit), node.inputs)
        return b(ops.Pad((0,), (node.op.limit - limit,)), chosen), count

    return rewrite(graph, shorten) if limits else graph


def _rows_used(graph: Graph, symbol: Symbol, chosen: Value) -> int | None:
    count, first = dims.symbol(symbol.name, symbol.low, symbol.high), graph.sole_consumer(chosen)
    if first is None or first.op != ops.Slice((0,), (count,), (1,)):
        return None
    cuts = [node.op.shape[0] for node in graph.nodes if has_op(node, ops.Slice) and node.op.shape]
    most = max((dims.bounds(n)[1] for n in cuts if n != count and symbol in dims.symbols([n])), default=None)
    if most is None:
        return None

    def is_capped(sizes: Shape | list[dims.Expr]) -> bool:
        return all(dims.substitute(size, {symbol.name: dims.minimum(count, most)}) == size for size in sizes)

    def is_harmless(node: Node) -> bool:
        long = [value for value in (*node.inputs, *node.outputs) if not is_capped(value.shape)]
        if not long:
            return symbol not in node.symbols or (is_capped(node.op.sizes) and not node.op.subgraphs)
        return all(value.shape[0] == count and is_capped(value.shape[1:]) for value in long) and _by_row(node, count)

    safe = all(is_capped(value.shape) for value in graph.outputs) and all(map(is_harmless, graph.nodes))
    return most if safe else None


def _by_row(node: Node, count: Dim) -> bool:
    """Whether the first rows of its output follow from the first rows of its inputs."""
    match op := node.op:
        case ops.Slice(starts, _, steps):
            return dims.is_static(starts) and (starts[0], steps[0]) == (0, 1)
        case ops.Reshape():
            return node.inputs[0].shape[:1] == node.output.shape[:1]
        case ops.Concat(axis):
            return axis > 0
        case ops.Gather(axis):
            return (axis > 0) == (node.inputs[0].shape[0] == count) != (node.inputs[1].shape[:1] == (count,))
    return op.elementwise or (isinstance(op, ops.Broadcast) and node.inputs[0].is_constant)
