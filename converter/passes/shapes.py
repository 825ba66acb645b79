"""Every node's output types are inferred again from its inputs', so that a graph with a wrong one goes no further."""

from pocketgraph.schema.builder import Rewriter, rewrite
from pocketgraph.schema.errors import Error, located
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.ops.base import same_shape


def infer_shapes(graph: Graph) -> Graph:
    return rewrite(graph, _infer)


def _infer(b: Rewriter, node: Node) -> tuple[Value, ...] | None:
    declared = tuple(value.type for value in node.outputs)
    quantizations = [type.quantization for type in declared]
    with located(str(node)):
        inferred = node.op.output_types([value.type for value in node.inputs], quantizations)
        if inferred == declared:
            return None
        if len(inferred) != len(declared) or not all(
            new.dtype is old.dtype and same_shape(new.shape, old.shape)
            for new, old in zip(inferred, declared, strict=True)
        ):
            raise Error(f"it gives ({', '.join(map(str, inferred))}), not ({', '.join(map(str, declared))})")
    return b.apply(node.op, node.inputs, quantizations)  # The same sizes, under other symbols.
