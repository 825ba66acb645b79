"""Two nodes with the same op, inputs and output types become one. Small constants are compared by content."""

from collections.abc import Hashable

from pocketgraph.schema.builder import Rewriter, rewrite
from pocketgraph.schema.graph import Graph, Node, Value

_COMPARED_BYTES = 256


def merge_subexpressions(graph: Graph) -> Graph:
    seen: dict[Hashable, Node] = {}

    def merge(b: Rewriter, node: Node) -> tuple[Value, ...] | None:
        if not node.op.folds:
            return None
        key = node.op, tuple(map(_identity, node.inputs)), tuple(value.type for value in node.outputs)
        first = seen.setdefault(key, node)
        return None if first is node else first.outputs

    return rewrite(graph, merge)


def _identity(value: Value) -> Hashable:
    if value.data is not None and value.data.nbytes <= _COMPARED_BYTES:
        return value.type, value.data.tobytes()
    return value
