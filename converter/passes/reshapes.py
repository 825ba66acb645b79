"""`op(reshape(x))` becomes `reshape(op(x))` for an op that works on each element or channel alone.

That brings a batch norm, a bias or an activation next to its layer, where a one-dimensional convolution or a
flattened matrix product has put a reshape between them, and lets the reshapes meet and cancel.
"""

from pocketgraph.converter.passes.chains import reshape
from pocketgraph.converter.passes.matching import is_channelwise, is_uniform, moved_by
from pocketgraph.schema import ops, storage
from pocketgraph.schema.builder import Rewriter, rewrite
from pocketgraph.schema.graph import Graph, Node, Value


def sink_reshapes(graph: Graph) -> Graph:
    return rewrite(graph, _sink)


def _sink(b: Rewriter, node: Node) -> Value | None:
    if not isinstance(node.op, ops.Activation | ops.Binary | ops.BatchNorm):
        return None
    shape, tensors = node.output.shape, [value for value in node.inputs if not value.is_constant]
    sources = {x: found[1] for x in tensors if x.shape == shape and (found := moved_by(b, x, ops.Reshape))}
    shapes = {source.shape for source in sources.values()}
    if len(shapes) != 1 or set(tensors) != set(sources) or not all(map(is_uniform, (*node.inputs, node.output))):
        return None
    if all(b.uses(x) > tensors.count(x) for x in tensors):
        return None  # No reshape would go, and one would come.
    before = shapes.pop()
    for value in node.inputs:
        if value.is_constant:
            by_channel = value.type.size != 1 or isinstance(node.op, ops.BatchNorm)
            if by_channel and not (is_channelwise(value) and before[-1:] == shape[-1:]):
                return None
            sources[value] = storage.reshaped(value, value.shape[-1:] if by_channel else ()) or value
    (result,) = b.apply(node.op, [sources[value] for value in node.inputs], [node.output.quantization])
    return reshape(b, result, shape)
