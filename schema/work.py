"""How much work a node of static sizes is, whatever runs it."""

from pocketgraph.schema import ops
from pocketgraph.schema.graph import Node


def multiply_accumulates(node: Node) -> int:
    """Those of the node's matrix products; 0 for an op that has none."""
    inputs = [value.type for value in node.inputs]
    match node.op:
        case ops.Conv() | ops.Linear():
            return node.output.type.size * inputs[1].size // max(inputs[1].static_shape[0], 1)
        case ops.ConvTranspose():
            return inputs[0].size // inputs[0].static_shape[3] * inputs[1].size
        case ops.Matmul():
            return node.output.type.size * inputs[0].static_shape[-1]
        case ops.Attention():
            return (inputs[0].size + node.output.type.size) * inputs[1].static_shape[2]
        case ops.Lstm() | ops.Gru():
            batch, length, _ = inputs[0].static_shape
            first = 3 if isinstance(node.op, ops.Lstm) else 2
            return batch * length * (inputs[first].size + inputs[first + 1].size)
    return 0


def bytes_moved(node: Node) -> int:
    """Each input read and each output written once. Of a table or a sliced tensor, only the part taken counts."""
    written = sum(value.type.nbytes for value in node.outputs)
    if isinstance(node.op, ops.Gather | ops.GatherElements | ops.GatherNd | ops.Slice | ops.DynamicSlice):
        return 2 * written
    return written + sum(value.type.nbytes for value in node.inputs)
