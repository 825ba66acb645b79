"""How a writer is declared, and the walk that calls one for each node.

    @writes(ops.Softmax)
    def softmax(w: Emitter, op: ops.Softmax, x: Value) -> TensorRef:

A writer gives the real numbers of the node's outputs. The walk adds the fused clamp, and stores them in their types.
An op without a writer, or a node that its writer's `only` refuses, is written as its decomposition.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from pocketgraph.converter.formats.onnx.writer.emitter import Emitter, TensorRef
from pocketgraph.converter.formats.onnx.writer.prepare import ChannelsFirst
from pocketgraph.schema import integer, ops
from pocketgraph.schema.errors import located
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.ops.base import clamped

Writer: TypeAlias = Callable[..., TensorRef | Sequence[TensorRef]]
F = TypeVar("F", bound=Writer)

WRITERS: dict[type[ops.Op], Writer] = {}
_CONDITIONS: dict[type[ops.Op], Callable[[Node[Any]], bool]] = {}


def writes(*kinds: type[ops.Op], only: Callable[[Node[Any]], bool] = lambda _: True) -> Callable[[F], F]:
    def register(writer: F) -> F:
        WRITERS.update(dict.fromkeys(kinds, writer))
        _CONDITIONS.update(dict.fromkeys(kinds, only))
        return writer

    return register


def has_writer(node: Node) -> bool:
    return type(node.op) in WRITERS and _CONDITIONS[type(node.op)](node)


def inline(w: Emitter, graph: Graph, inputs: Sequence[TensorRef]) -> list[TensorRef]:
    """Append a prepared graph's nodes. Its inputs and outputs are as they are stored."""
    w.tensors.update(zip(graph.inputs, inputs, strict=True))
    outer = w.name
    for node in graph.nodes:
        w.name = node.name
        with located(str(node)):
            w.tensors.update(zip(node.outputs, _written(w, node), strict=True))
    w.name = outer
    return [w.stored(value) for value in graph.outputs]


def _written(w: Emitter, node: Node) -> Sequence[TensorRef]:
    op = node.op.inner if isinstance(node.op, ChannelsFirst) else node.op
    if op is node.op and not has_writer(node):
        w.document.unsupported.add(op.name, node.name)
        return [TensorRef("", value.dtype) for value in node.outputs]
    result = WRITERS[type(op)](w, op, *node.inputs)
    results = [result] if isinstance(result, TensorRef) else list(result)
    if op.sees_storage:
        return results
    if op.clamp != ops.UNBOUNDED and not _saturates_at(node.output, op.clamp):
        results = [clamp(w, results[0], op.clamp)]
    return [w.store(x, value.type) for x, value in zip(results, node.outputs, strict=True)]


def _saturates_at(output: Value, bounds: ops.Bounds) -> bool:
    """Whether quantizing clamps already, as it does after a ReLU whose zero point is the least integer."""
    return integer.is_activation(output) and integer.output_range(output, bounds) == output.dtype.range


def clamp(w: Emitter, x: TensorRef, bounds: ops.Bounds) -> TensorRef:
    if not x.dtype.is_float:
        return w("Clip", x, *clamped(np.array(x.dtype.range, x.dtype.numpy), bounds).tolist())
    if bounds == (0, math.inf):
        return w("Relu", x)
    return w("Clip", x, *bounds)  # An absent bound would hold infinity to the greatest float.
