"""Matrix products, normalization and recurrent layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from pocketgraph.converter.formats.onnx.tables import GRU_GATES, LSTM_GATES, gate_rows
from pocketgraph.converter.formats.onnx.writer import sizes
from pocketgraph.converter.formats.onnx.writer.emitter import Emitter, TensorRef
from pocketgraph.converter.formats.onnx.writer.table import writes
from pocketgraph.converter.formats.onnx.writer.writers.elementwise import ordered
from pocketgraph.converter.formats.onnx.writer.writers.movement import reshaped, transposed
from pocketgraph.schema import ops
from pocketgraph.schema.graph import Value, constant


@writes(ops.Linear)
def linear(w: Emitter, op: ops.Linear, x: Value, weight: Value, bias: Value | None = None) -> TensorRef:
    """A dynamic layer keeps its int8 weight and its float input. ONNX can quantize only by a whole tensor's range."""
    if x.type.rank == 2:
        return w("Gemm", x, weight, bias, transB=1)
    product = w("MatMul", x, transposed(w, weight, (1, 0)))
    return product if bias is None else w("Add", product, bias)


@writes(ops.Matmul)
def matmul(w: Emitter, op: ops.Matmul, a: Value, b: Value) -> TensorRef:
    """`prepare` has made any transpose a node of its own."""
    return w("MatMul", ordered(w, a), ordered(w, b))


@writes(ops.BatchNorm, only=lambda node: node.output.type.rank in (2, 4))
def batch_norm(w: Emitter, op: ops.BatchNorm, x: Value, *parameters: Value) -> TensorRef:
    return w("BatchNormalization", x, *parameters, epsilon=float(op.epsilon))


@writes(ops.LayerNorm)
def layer_norm(w: Emitter, op: ops.LayerNorm, x: Value, weight: Value, bias: Value) -> TensorRef:
    return w("LayerNormalization", x, weight, bias, epsilon=float(op.epsilon))


def _gates(w: Emitter, x: Value, order: Sequence[int]) -> Value | TensorRef:
    """A weight or bias with its gates in ONNX's order, and a first axis for the one direction."""
    rows = gate_rows(int(x.shape[0]), order)
    if x.is_constant and x.quantization is None:
        return constant(x.elements[rows][None], name=x.name)
    return reshaped(w, w("Gather", x, rows), (1, *x.shape))


def _recurrent(
    w: Emitter,
    op_type: str,
    reverse: bool,
    x: Value,
    state: Sequence[Value],
    parameters: Sequence[Value | TensorRef],
    **attributes: Any,
) -> list[TensorRef]:
    """ONNX puts time first, and has an axis for the direction."""
    states, *last = w.several(
        op_type,
        [w("Transpose", x, perm=(1, 0, 2)), *parameters, None, *(w("Unsqueeze", first, [0]) for first in state)],
        1 + len(state),
        direction="reverse" if reverse else "forward",
        hidden_size=int(state[0].shape[1]),
        **attributes,
    )
    return [w("Transpose", w("Squeeze", states, [1]), perm=(1, 0, 2)), *(w("Squeeze", y, [0]) for y in last)]


@writes(ops.Lstm, only=lambda node: node.op.cell_clip == math.inf)
def lstm(w: Emitter, op: ops.Lstm, x: Value, hidden: Value, cell: Value, *parameters: Value) -> list[TensorRef]:
    """ONNX's clip holds the gates and not the cell, so a layer that clips its cell is unrolled."""
    weight_ih, weight_hh, bias = (_gates(w, value, LSTM_GATES) for value in parameters)
    biases = w("Pad", bias, sizes.vector(w, (0, 0, 0, parameters[2].shape[0])))
    return _recurrent(w, "LSTM", op.reverse, x, [hidden, cell], [weight_ih, weight_hh, biases])


@writes(ops.Gru)
def gru(w: Emitter, op: ops.Gru, x: Value, hidden: Value, *parameters: Value) -> list[TensorRef]:
    weight_ih, weight_hh, *biases = (_gates(w, value, GRU_GATES) for value in parameters)
    joined = [weight_ih, weight_hh, w("Concat", *biases, axis=1)]
    return _recurrent(w, "GRU", op.reverse, x, [hidden], joined, linear_before_reset=int(op.reset_after))
