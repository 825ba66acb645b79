"""Fused ops become the simpler ops that they are defined by, for a target that lacks them."""

from collections.abc import Callable

from pocketgraph.converter.passes.constants import fold_constants
from pocketgraph.schema import ops
from pocketgraph.schema.builder import Builder, Rewriter, rewrite
from pocketgraph.schema.errors import located
from pocketgraph.schema.graph import Graph, Node, Value


def decompose(graph: Graph, keep: Callable[[Node], bool]) -> Graph:
    """Take apart each node that `keep` refuses, and its parts in turn, in subgraphs too.

    A node that has no simpler form stays. The parts compute in float: quantized tensors are dequantized before them
    and quantized after them.
    """

    def expand(b: Rewriter, node: Node) -> tuple[Value, ...] | None:
        if type(node.op).decompose is ops.Op.decompose or keep(node):
            return None
        with located(str(node)):
            parts = _parts(node)
        if parts is None:
            return None
        return b.inline(rewrite(parts, expand), [value for value in node.inputs if not value.is_constant])

    return graph.transformed(lambda graph: rewrite(graph, expand))


def _parts(node: Node) -> Graph | None:
    """The node as a graph of its inputs that are not constants."""
    b = Builder()
    b.name = node.name
    inputs = [v if v.is_constant else b.input(v.name, v.shape, v.dtype, v.quantization) for v in node.inputs]
    result = node.op.decompose(b, *(v if v.type == v.type.real else b(ops.Dequantize(), v) for v in inputs))
    if result is None:
        return None
    outputs = [
        new if old.quantization is None else b(ops.Quantize(), new, quantization=old.quantization)
        for old, new in zip(node.outputs, result if isinstance(result, tuple) else (result,), strict=True)
    ]
    return fold_constants(b.graph(*outputs))
