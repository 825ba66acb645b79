"""How much work a node of static sizes is, whatever runs it."""

from pocketgraph.schema.graph import Node


def multiply_accumulates(node: Node) -> int:
    """Those of the node's matrix products; 0 for an op that has none."""
    return node.op.multiply_accumulates([value.type for value in node.inputs], node.output.type) if node.outputs else 0


def bytes_moved(node: Node) -> int:
    """Each input read and each output written once. Of a table or a sliced tensor, only the part taken counts."""
    written = sum(value.type.nbytes for value in node.outputs)
    if node.op.reads_part:
        return 2 * written
    return written + sum(value.type.nbytes for value in node.inputs)
