"""Ops that combine the elements along an axis: reductions, softmax and norms."""

from __future__ import annotations

import math
import struct

import numpy as np

from pocketgraph.delegates.gpu.arguments import OP, Rows, float32, reading, writing
from pocketgraph.delegates.gpu.lowering import Argument, DeviceTensor, KernelName, Lowering, ceil_div, scratch, table
from pocketgraph.delegates.gpu.moves import transposed
from pocketgraph.delegates.gpu.pointwise import converted
from pocketgraph.schema import integer, ops
from pocketgraph.schema.graph import Node
from pocketgraph.schema.types import DType, TensorType

_LANES = 16
# The op that combines two elements, and the number that it ignores.
_REDUCTIONS = {
    ops.ReduceKind.SUM: ("add", 0.0),
    ops.ReduceKind.MEAN: ("add", 0.0),
    ops.ReduceKind.PROD: ("mul", 1.0),
    ops.ReduceKind.MAX: ("maximum", -math.inf),
    ops.ReduceKind.MIN: ("minimum", math.inf),
}


def reduce(lowering: Lowering, node: Node[ops.Reduce]) -> None:
    x, y, axes = lowering.read(node.inputs[0]), lowering.write(node.output), sorted(node.op.axes)
    length, inner = math.prod(x.shape[axis] for axis in axes), 1
    if axes and axes[-1] - axes[0] == len(axes) - 1:
        inner = math.prod(x.shape[axes[-1] + 1 :])
    else:
        x = transposed(lowering, x, [axis for axis in range(len(x.shape)) if axis not in axes] + axes)
    (op, neutral), count = _REDUCTIONS[node.op.kind], length if node.op.kind is ops.ReduceKind.MEAN else 1
    if op == "add" and integer.all_activations(node):
        factor = float(integer.average_multipliers(node, count))
        op, formats = "scaled_add", (reading(x.type, centred=True), writing(y.type, factor=factor))
    else:
        formats = reading(x.type), writing(y.type, factor=1 / count if count > 1 else None)
    rows = Rows(y.type.size // inner * ceil_div(inner, 4), length, inner)
    _launch(lowering, "reduce", rows, OP[op], x.memory, y.memory, *formats, rows, float32(neutral))


def softmax(lowering: Lowering, node: Node[ops.AlongAxis]) -> None:
    x, y = lowering.read(node.inputs[0]), lowering.write(node.output)
    rows = _along(x, node.op.axis)
    if integer.all_activations(node):
        powers, unit = integer.softmax_table(node)
        buffers = x.memory, table(powers, np.int32), y.memory
        formats = reading(x.type, centred=True), writing(y.type, factor=1)
        _launch(lowering, "integer_softmax", rows, *buffers, *formats, rows, struct.pack("q", unit))
    else:
        _launch(
            lowering, "softmax", rows, OP[node.op.name], x.memory, y.memory, reading(x.type), writing(y.type), rows, 0
        )


def attention_weights(lowering: Lowering, scores: DeviceTensor, causal: bool) -> DeviceTensor:
    rows, y = _along(scores, 3), scratch(scores.type)
    formats, queries = (reading(scores.type), writing(y.type)), scores.shape[2] if causal else 0
    _launch(lowering, "softmax", rows, OP["attend"], scores.memory, y.memory, *formats, rows, queries)
    return y


def norm(lowering: Lowering, node: Node[ops.Norm]) -> None:
    x, y = lowering.read(node.inputs[0]), lowering.write(node.output)
    weight, *bias = (converted(lowering, lowering.read(value), value.type.real).memory for value in node.inputs[1:])
    rows, buffers = _along(x, len(x.shape) - 1), (x.memory, weight, bias[0] if bias else None, y.memory)
    _launch(lowering, "norm", rows, *buffers, reading(x.type), writing(y.type), rows, float32(node.op.epsilon))


def quantized_rows(lowering: Lowering, x: DeviceTensor, length: int) -> tuple[DeviceTensor, DeviceTensor]:
    """The input of a dynamic layer as centred int8 steps, and the scale of each run of `length` elements."""
    rows = Rows(x.type.size // length, length)
    steps, scales = scratch(TensorType(DType.INT16, x.shape)), scratch(TensorType(DType.FLOAT32, (rows.rows,)))
    _launch(lowering, "quantize_rows", rows, x.memory, steps.memory, scales.memory, reading(x.type), rows)
    return steps, scales


def _along(x: DeviceTensor, axis: int) -> Rows:
    return Rows(x.type.size // x.shape[axis], x.shape[axis], math.prod(x.shape[axis + 1 :]))


def _launch(lowering: Lowering, name: str, rows: Rows, *arguments: Argument) -> None:
    lowering.launch(KernelName(name, ("rows.cl",), (name.upper(),)), rows.rows * _LANES, *arguments)
