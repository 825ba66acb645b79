"""`If` and `While`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pocketgraph.converter.formats.onnx.writer.emitter import Emitter, TensorRef
from pocketgraph.converter.formats.onnx.writer.table import inline, writes
from pocketgraph.schema import ops
from pocketgraph.schema.graph import Graph, Value
from pocketgraph.schema.types import DType, TensorType

_TRIP, _FLAG = TensorType(DType.INT64, ()), TensorType(DType.BOOL, ())


@writes(ops.If)
def if_(w: Emitter, op: ops.If, predicate: Value, *operands: Value) -> list[TensorRef]:
    """ONNX's branches take no inputs, and read the tensors of the graph around them."""
    given, types = [w.stored(value) for value in operands], [value.type for value in op.then.outputs]

    def branch(graph: Graph) -> Any:
        return w.subgraph([], lambda inner, _: inline(inner, graph, given), types)

    branches = {"then_branch": branch(op.then), "else_branch": branch(op.otherwise)}
    return w.several("If", [predicate], [type.dtype for type in types], **branches)


@writes(ops.While)
def while_(w: Emitter, op: ops.While, *carried: Value) -> list[TensorRef]:
    """`Loop` tests at the end of its body, so the condition is written twice."""

    def holds(w: Emitter, state: Sequence[TensorRef]) -> TensorRef:
        return w("Reshape", inline(w, op.condition, state)[0], [])

    def body(inner: Emitter, inputs: list[TensorRef]) -> list[TensorRef]:
        state = inline(inner, op.body, inputs[2:])
        return [holds(inner, state), *state]

    first, types = [w.stored(value) for value in carried], [value.type for value in carried]
    graph = w.subgraph([_TRIP, _FLAG, *types], body, [_FLAG, *types])
    return w.several("Loop", [None, holds(w, first), *first], [type.dtype for type in types], body=graph)
