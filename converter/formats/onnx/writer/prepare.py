"""The rewrites that bring a graph to where each node has a writer, with images in ONNX's layout."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from pocketgraph.converter.passes.chains import merge_chains
from pocketgraph.converter.passes.layout import sink_transposes
from pocketgraph.schema import dims, integer, ops, storage
from pocketgraph.schema.builder import Rewriter, rewrite
from pocketgraph.schema.decomposition import decompose
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.types import TensorType


@dataclass(frozen=True)
class ChannelsFirst(ops.Op, abstract=True):
    """`inner` with its first input and its output as (batch, channels, height, width). No file of ours holds it."""

    inner: ops.Op

    key = "channels_first"
    arity = 1, math.inf

    @property
    def name(self) -> str:
        return self.inner.name

    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        (result,) = self.inner.output_types([ops.TO_NHWC.infer(x), *others])
        return ops.TO_NCHW.infer(result)


def prepared(graph: Graph, has_writer: Callable[[Node], bool]) -> Graph:
    return decompose(graph.pruned(), has_writer).transformed(_in_onnx_layout)


def _in_onnx_layout(graph: Graph) -> Graph:
    """Each spatial op is wrapped in transposes, which the layout pass then cancels, as it does after an import."""
    graph = rewrite(rewrite(graph, _integer_layer_on_rows), _with_plain_matmul)
    wrapped = rewrite(graph, _with_channels_first)
    return graph if wrapped is graph else merge_chains(sink_transposes(wrapped)).pruned()


def _with_channels_first(b: Rewriter, node: Node) -> Value | None:
    if not isinstance(node.op, ops.Spatial | ops.BatchNorm) or node.output.type.rank != 4:
        return None
    x, *others = node.inputs
    result = b(ChannelsFirst(node.op), b(ops.TO_NCHW, x), *others, quantization=node.output.quantization)
    return b(ops.TO_NHWC, result)


def _integer_layer_on_rows(b: Rewriter, node: Node) -> Value | None:
    """Only `Gemm` adds a bias to the accumulator, and it takes only matrices."""
    if not isinstance(node.op, ops.Linear) or len(node.inputs) < 3 or not integer.is_integer_layer(node):
        return None
    x, *parameters = node.inputs
    if x.type.rank == 2:
        return None
    rows = b(ops.Reshape((dims.product(x.shape[:-1]), x.shape[-1])), x)
    return b(ops.Reshape(node.output.shape), b(node.op, rows, *parameters, quantization=node.output.quantization))


def _with_plain_matmul(b: Rewriter, node: Node) -> Value | None:
    if node.op != ops.Matmul(transpose_b=True):
        return None
    left, right = node.inputs
    *batch, rows, columns = range(right.type.rank)
    swap = ops.Transpose((*batch, columns, rows))
    right = storage.transposed(right, swap) if right.is_constant else b(swap, right)
    return b(ops.Matmul(), left, right, quantization=node.output.quantization)
