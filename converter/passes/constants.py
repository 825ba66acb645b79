"""`op(constants)` becomes a constant, unless that would make the file much larger.

A float16 or quantized weight is never widened. Any op may read it as it is, so its conversion to float32 is dropped,
and transposes, reshapes and slices are applied to the stored elements.
"""

from pocketgraph.schema import dims, ops, storage
from pocketgraph.schema.builder import Rewriter, rewrite
from pocketgraph.schema.errors import Error
from pocketgraph.schema.evaluate import folded
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.types import DType

_FREE_BYTES = 1 << 18
"""A result of up to this size may be larger than its inputs: masks, grids and tables of positions."""
_FREE_WIDENED_BYTES = 1 << 12
"""The same for a result that is computed from narrow weights, of which a model has many."""


def fold_constants(graph: Graph) -> Graph:
    exposed = {*graph.outputs, *(value for node in graph.nodes if node.op.sees_storage for value in node.inputs)}

    def fold(b: Rewriter, node: Node) -> Value | tuple[Value, ...] | None:
        if not all(value.is_constant for value in node.inputs) or node.op.subgraphs or node.op.sizes:
            return None
        if not node.op.folds or not all(dims.is_static(value.shape) for value in node.outputs):
            return None
        widens = any(value.is_narrow for value in node.inputs) and not node.output.is_narrow
        if widens and node.output not in exposed and (kept := _still_narrow(node)):
            return kept
        allowed = max(sum(v.type.nbytes for v in node.inputs), _FREE_WIDENED_BYTES if widens else _FREE_BYTES)
        if sum(value.type.nbytes for value in node.outputs) > allowed and not _prepares_weight(node, widens):
            return None
        try:
            return folded(node)
        except Error:
            return None  # It may lie in a branch that is never taken; if not, running it says what is wrong.

    return rewrite(graph, fold)


def _prepares_weight(node: Node, widens: bool) -> bool:
    """Whether it turns 32-bit integers or the like into floats: at most a doubling, and kernels need the constant."""
    return isinstance(node.op, ops.Cast) and not widens and node.output.dtype.bits <= 2 * node.inputs[0].dtype.bits


def _still_narrow(node: Node) -> Value | None:
    if node.op in (ops.Dequantize(), ops.Cast(DType.FLOAT32)):
        return node.inputs[0]
    return storage.rearranged(node.op, node.inputs[0])
