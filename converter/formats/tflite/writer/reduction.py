"""Reductions, rankings, normalizations, and the ops of audio front ends and detectors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pocketgraph.converter.formats.formulas import Term
from pocketgraph.converter.formats.tflite import builtins
from pocketgraph.converter.formats.tflite.file import TYPES, Type
from pocketgraph.converter.formats.tflite.writer.activations import PROBABILITIES
from pocketgraph.converter.formats.tflite.writer.emitter import Emitter, writes
from pocketgraph.converter.formats.tflite.writer.movement import positions
from pocketgraph.converter.formats.tflite.writer.storage import is_activation, one_scale, one_type, sums_fit
from pocketgraph.schema import dims, ops
from pocketgraph.schema.graph import Node, Value, constant
from pocketgraph.schema.ops import CompareKind, ReduceKind
from pocketgraph.schema.types import DType, TensorType

_MOST_CLASSES = 511
"""tflite-micro's int8 SOFTMAX aborts on a longer row whose scores are all much alike."""


def _reduces_integers(w: Emitter, node: Node[ops.Reduce]) -> bool:
    if node.op.kind is ReduceKind.MEAN or (node.op.kind is ReduceKind.SUM and w.for_micro):
        (x,), axes = node.inputs, node.op.axes
        kept = (size for axis, size in enumerate(x.shape) if axis and axis not in axes)
        if x.dtype.bits == 8 and not w.for_micro and not dims.is_static(kept):
            return False  # XNNPACK's 8-bit MEAN corrupts memory once a resize has made such an axis longer.
        return one_type(w, node) and bool(axes) and sums_fit(x, dims.product(x.shape[axis] for axis in axes))
    return node.op.kind in (ReduceKind.MAX, ReduceKind.MIN) and one_scale(w, node)


@writes(ops.Reduce, narrow=_reduces_integers)
def reduce(w: Emitter, op: ops.Reduce, node: Node) -> Value:
    (x,) = node.inputs
    if not op.axes:
        return x
    if x.type.real.dtype not in (DType.FLOAT32, DType.INT32, DType.INT64, DType.BOOL):
        return w.cast(w(op, w.cast(x, DType.INT64)), x.dtype)
    code = (builtins.LOGICAL_REDUCTIONS if x.dtype is DType.BOOL else builtins.REDUCTIONS)[op.kind]
    return w.builtin(code, [x, w.vector(sorted(op.axes))], node.output.type, keep_dims=op.keep_dims)


@writes(ops.ArgReduce, narrow=lambda w, node: is_activation(node.inputs[0]) and node.inputs[0].dtype.bits == 8)
def arg_reduce(w: Emitter, op: ops.ArgReduce, node: Node) -> Value:
    (x,), code = node.inputs, "ARG_MAX" if op.kind is ops.ArgKind.ARGMAX else "ARG_MIN"
    x = x if x.type.real.dtype.is_float else w.narrowed(x)
    type = TensorType(DType.INT32 if w.for_micro else DType.INT64, x.shape[: op.axis] + x.shape[op.axis + 1 :])
    places = w.builtin(code, [x, w.size(op.axis)], type, output_type=TYPES[type.dtype])
    return w.cast(w.reshape(places, node.output.shape), DType.INT64)


@writes(ops.Cumsum)
def cumsum(w: Emitter, op: ops.Cumsum, node: Node) -> Value:
    (x,) = node.inputs
    if x.dtype not in (DType.FLOAT32, DType.INT32, DType.INT64):
        return w.cast(w(op, w.cast(x, DType.INT64)), x.dtype)
    return w.builtin("CUMSUM", [x, w.size(op.axis)], x.type, exclusive=False)


@writes(ops.TopK)
def top_k(w: Emitter, op: ops.TopK, node: Node) -> Sequence[Value]:
    (x,) = node.inputs
    last = x.type.rank - 1

    def ordered(value: Value) -> Value:
        """Its own inverse. On integers it is `-1 - x`, which cannot overflow."""
        return value if op.largest else w.unary("neg" if x.dtype.is_float else "not", value)

    rows = ordered(w.move_axis(x if x.dtype in (DType.FLOAT32, DType.INT32) else w.cast(x, DType.INT64), op.axis, last))
    type = rows.type.with_shape((*rows.shape[:-1], op.k))
    values, places = w.builtins("TOPK_V2", [rows, w.size(op.k)], [type, TensorType(DType.INT32, type.shape)])
    values, places = (w.move_axis(value, last, op.axis) for value in (ordered(values), places))
    return w.cast(values, x.dtype), w.cast(places, DType.INT64)


def _is_integer_softmax(w: Emitter, node: Node[ops.Softmax]) -> bool:
    y = node.output
    aborts = w.for_micro and y.dtype is DType.INT8 and not dims.at_most(y.shape[node.op.axis], _MOST_CLASSES)
    return one_type(w, node) and y.quantization == PROBABILITIES[y.dtype] and not aborts


@writes(ops.Softmax, narrow=_is_integer_softmax)
def softmax(w: Emitter, op: ops.Softmax, node: Node) -> Value:
    last = node.output.type.rank - 1
    x = w.move_axis(node.inputs[0], op.axis, last)
    return w.move_axis(w.builtin("SOFTMAX", [x], node.output.type.with_shape(x.shape), beta=1.0), last, op.axis)


@writes(ops.LogSoftmax)
def log_softmax(w: Emitter, op: ops.LogSoftmax, node: Node) -> Value:
    (x,) = node.inputs
    return w.builtin("LOG_SOFTMAX", [x], x.type) if op.axis == x.type.rank - 1 else w.in_parts(node)[0]


@writes(ops.Rfft)
def rfft(w: Emitter, op: ops.Rfft, node: Node) -> Value:
    """RFFT2D takes only powers of two. Any other length is a product with the transform's matrix."""
    (x,), shape = node.inputs, node.output.shape
    length, bins = int(x.shape[-1]), int(shape[-2])
    if length & (length - 1) or length < 2:
        angles = -2 * np.pi / length * (np.outer(np.arange(bins), np.arange(length)) % length)
        matrix = np.stack([np.cos(angles), np.sin(angles)], axis=1).reshape(2 * bins, length)
        return w.reshape(w(ops.Linear(), x, constant(matrix.astype(np.float32))), shape)
    rows = w.reshape(x, (dims.product(x.shape[:-1]), 1, length))
    type = rows.type.with_shape((*rows.shape[:2], bins))
    spectrum = w.declare(w.builtin("RFFT2D", [rows, w.vector([1, length])], type), type=Type.COMPLEX64)
    parts = [w.reshape(w.builtin(code, [spectrum], type), (*shape[:-1], 1)) for code in ("REAL", "IMAG")]
    return w(ops.Concat(len(shape) - 1), *parts)


@writes(ops.NonMaxSuppression)
def non_max_suppression(w: Emitter, op: ops.NonMaxSuppression, node: Node) -> Sequence[Value]:
    """TFLite takes equal scores in any order, so it is given ranks, which TOPK_V2 keeps in order.

    It also drops a box whose overlap only reaches the threshold, so that is the next float above ours.
    """
    (boxes, scores), count = node.inputs, node.inputs[1].shape[0]
    ordered, places = w.apply(ops.TopK(count, 0), [scores])
    ranks = Term(w, w.cast(w(ops.SUB, w.size(count), positions(w, count)), DType.FLOAT32))
    ranks = Term(w, ordered).choose(CompareKind.GREATER, op.score_threshold, ranks, 0)
    places = w.cast(places, DType.INT32)
    overlap = np.clip(np.nextafter(np.float32(op.iou_threshold), np.float32(2)), np.finfo(np.float32).tiny, 1)
    settings = w.size(op.limit), constant(np.float32(overlap)), constant(np.float32(0))
    chosen, found = w.builtins(
        "NON_MAX_SUPPRESSION_V4",
        [w.builtin("GATHER", [boxes, places], boxes.type, axis=0), ranks.value, *settings],
        [TensorType(DType.INT32, value.shape) for value in node.outputs],
    )
    filled = w.cast(w(ops.Compare(CompareKind.LESS), positions(w, op.limit), found), DType.INT32)
    chosen = w(ops.MUL, w.builtin("GATHER", [places, chosen], chosen.type, axis=0), filled)
    return [w.cast(value, DType.INT64) for value in (chosen, found)]


@writes(ops.BindSize)
def bind_size(w: Emitter, op: ops.BindSize, node: Node) -> Value:
    if op.binds is not None:
        w.give_size(op.binds, node.inputs[0])
    return node.inputs[0]


@writes(ops.NonZero)
def non_zero(w: Emitter, op: ops.NonZero, node: Node) -> tuple[Value, Value]:
    """A stable sort puts the true positions first, and keeps the tensor's size fixed."""
    ones = w.cast(node.inputs[0], DType.INT32)
    ordered, places = w.apply(ops.TopK(ones.shape[0], 0), [ones])
    found = w.times(w.cast(w.uncast(places), DType.INT32), ordered)
    return w.cast(found, DType.INT64), w.cast(w.reduce("sum", ones, [0], keep_dims=False), DType.INT64)


@writes(ops.Random)
def random(w: Emitter, op: ops.Random, node: Node) -> Value:
    code = "RANDOM_UNIFORM" if op.kind is ops.RandomKind.UNIFORM else "RANDOM_STANDARD_NORMAL"
    return w.builtin(code, [w.vector(op.shape)], node.output.type, seed=0, seed2=0)
