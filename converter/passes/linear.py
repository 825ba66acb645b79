"""`matmul(x, constant)` becomes `linear`, and `matmul(a, transpose(b))` becomes `matmul` with `transpose_b`.

This runs before constants are folded, so that an output layer goes on sharing its weight with the embedding.
"""

from functools import cache

from pocketgraph.converter.passes.matching import moved_by
from pocketgraph.schema import ops, storage
from pocketgraph.schema.builder import Rewriter, rewrite
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.types import DType


def form_linear(graph: Graph) -> Graph:
    @cache
    def as_weight(matrix: Value, transpose_b: bool) -> Value | None:
        flat = storage.reshaped(matrix, matrix.shape[-2:])
        weight = flat if flat is None or transpose_b else storage.transposed(flat, ops.Transpose((1, 0)))
        by_input = (
            weight and weight.quantization and weight.quantization.axis == 1 - bool(weight.quantization.block_size)
        )
        return None if by_input else weight

    def form(b: Rewriter, node: Node) -> Value | None:
        if not isinstance(node.op, ops.Matmul):
            return None
        op, (x, matrix), rank = node.op, node.inputs, node.inputs[1].type.rank
        found = moved_by(b, matrix, ops.Transpose)
        if found and found[0].permutation == (*range(rank - 2), rank - 1, rank - 2):
            op, matrix = ops.Matmul(not op.transpose_b), found[1]
        is_layer = matrix.is_constant and matrix.type.real.dtype in (DType.FLOAT32, DType.FLOAT64)
        is_layer = is_layer and set(matrix.shape[:-2]) <= {1} and rank <= x.type.rank
        if is_layer and (weight := as_weight(matrix, op.transpose_b)):
            return b(ops.Linear(), x, weight, quantization=node.output.quantization)
        return None if op is node.op else b(op, x, matrix, quantization=node.output.quantization)

    return rewrite(graph, form)
