"""An integer input that is only dequantized, and an output that a quantization made, carry their scale in their type.

The arrays that go in and out are the same, but tools can then turn images and floats into them, and back.
"""

from __future__ import annotations

from pocketgraph.schema import integer, ops
from pocketgraph.schema.builder import Builder, Rewriter, rewrite
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.types import Quantization


def with_quantized_edges(graph: Graph) -> Graph:
    outputs = tuple(_before_reinterpreting(graph, value) for value in graph.outputs)
    graph = Graph(graph.inputs, graph.nodes, outputs).pruned()
    found = [_read_as(graph, value) for value in graph.inputs]
    if not any(found):
        return graph
    b = Builder()
    inputs = [b.input(v.name, v.shape, v.dtype, stated) for v, stated in zip(graph.inputs, found, strict=True)]
    return rewrite(b.graph(*b.inline(graph, inputs)), _without_idle_reinterpret)


def _before_reinterpreting(graph: Graph, value: Value) -> Value:
    maker = graph.producers.get(value)
    is_stripped = maker is not None and isinstance(maker.op, ops.Reinterpret) and value.quantization is None
    return maker.inputs[0] if maker is not None and is_stripped and integer.is_activation(maker.inputs[0]) else value


def _read_as(graph: Graph, value: Value) -> Quantization | None:
    """The one quantization in which all its readers take `value`."""
    found = {
        node.output.quantization if isinstance(node.op, ops.Reinterpret) else None for node in graph.consumers(value)
    }
    return found.pop() if len(found) == 1 and value not in graph.outputs else None


def _without_idle_reinterpret(b: Rewriter, node: Node) -> Value | None:
    return node.inputs[0] if isinstance(node.op, ops.Reinterpret) and node.inputs[0].type == node.output.type else None
