"""Ops that rank their elements."""

from __future__ import annotations

from pocketgraph.delegates.cpu.abi import TYPES
from pocketgraph.delegates.cpu.lowering import Lowering, single
from pocketgraph.delegates.cpu.tensors import Tensor, with_last
from pocketgraph.schema import ops
from pocketgraph.schema.graph import Node
from pocketgraph.schema.types import DType


def top_k(b: Lowering, node: Node) -> None:
    op = node.op
    assert isinstance(op, ops.TopK)
    order = with_last(op.axis, node.output.type.rank)
    x, k = b.dense(b.real(node.inputs[0]).transposed(order)), int(op.k)
    values, positions = (Tensor.new(dtype, (*x.shape[:-1], k)) for dtype in (x.dtype, DType.INT64))
    rows, length = x.size // x.shape[-1], x.shape[-1]
    b.call(
        "top_k", [values, x, positions], x.size * 10, rows=rows, length=length, share=b.share(rows, length * 10), k=k,
        largest=op.largest, type=TYPES[x.dtype],
    )  # fmt: skip
    b.define_real(node.outputs[0], values.transposed(order))
    b.define(node.outputs[1], positions.transposed(order))


def suppress(b: Lowering, node: Node) -> None:
    op = node.op
    assert isinstance(op, ops.NonMaxSuppression)
    boxes, scores = (b.dense(b.real(value)) for value in node.inputs)
    chosen, count = map(b.result, node.outputs)
    b.call(
        "suppress", [chosen, boxes, scores, count], 0, boxes=scores.size, limit=chosen.size,
        iou_threshold=single(op.iou_threshold), score_threshold=single(op.score_threshold),
    )  # fmt: skip
