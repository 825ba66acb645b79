"""An average pool whose window is the whole float image becomes `mean`. On integers the two round differently."""

from pocketgraph.converter.passes.matching import is_float
from pocketgraph.schema import ops
from pocketgraph.schema.builder import Rewriter, rewrite
from pocketgraph.schema.graph import Graph, Node, Value


def global_pool_to_mean(graph: Graph) -> Graph:
    return rewrite(graph, _replace)


def _replace(b: Rewriter, node: Node) -> Value | None:
    match node.op:
        case ops.AveragePool(window, _, ops.NO_PADDING) if window == node.inputs[0].shape[1:3]:
            if is_float(node.inputs[0], node.output):
                return b(ops.Reduce(ops.ReduceKind.MEAN, (1, 2), keep_dims=True), node.inputs[0])
    return None
