"""`transpose → flatten → linear` becomes `flatten → linear`, with the weight's columns in the other order.

It is how a classifier without global pooling ends. The transpose may move only the axes that are flattened.
"""

import numpy as np

from pocketgraph.converter.passes.chains import keeps_order, reshape
from pocketgraph.converter.passes.matching import moved_by
from pocketgraph.schema import dims, ops
from pocketgraph.schema.builder import Rewriter, rewrite
from pocketgraph.schema.graph import Graph, Node, Value, constant


def fold_flatten(graph: Graph) -> Graph:
    return rewrite(graph, _fold)


def _fold(b: Rewriter, node: Node) -> Value | None:
    if not isinstance(node.op, ops.Linear):
        return None
    x, weight, *bias = node.inputs
    flatten = moved_by(b, x, ops.Reshape)
    found = moved_by(b, flatten[1], ops.Transpose) if flatten else None
    if not found or not weight.is_constant or b.uses(weight) > 1:
        return None
    if weight.quantization is not None and (weight.quantization.axis == 1 or weight.quantization.block_size):
        return None
    transpose, source = found
    if keeps_order(transpose, source.shape):
        return None
    for kept in range(source.type.rank):
        inner = source.shape[kept:]
        if dims.product(inner) == weight.shape[1] and transpose.permutation[:kept] == tuple(range(kept)):
            positions = np.arange(int(weight.shape[1])).reshape((1,) * kept + dims.static(inner))
            columns = np.argsort(transpose.compute(positions).ravel())
            weight = constant(weight.elements.take(columns, 1), weight.quantization, weight.name)
            return b(node.op, reshape(b, source, x.shape), weight, *bias, quantization=node.output.quantization)
    return None
