"""Ops that combine, rank or select the elements along axes, and the Fourier transform."""

from __future__ import annotations

import numpy as np

from pocketgraph.converter.formats.onnx.writer import sizes
from pocketgraph.converter.formats.onnx.writer.emitter import Emitter, TensorRef
from pocketgraph.converter.formats.onnx.writer.table import writes
from pocketgraph.converter.formats.onnx.writer.writers.elementwise import ordered
from pocketgraph.converter.formats.onnx.writer.writers.movement import reshaped
from pocketgraph.schema import dims, ops
from pocketgraph.schema.graph import Value
from pocketgraph.schema.types import DType


@writes(ops.Reduce)
def reduce(w: Emitter, op: ops.Reduce, x: Value) -> TensorRef:
    if not op.axes:
        return w.widened(x)
    if op.kind is ops.ReduceKind.MEAN and op.axes == (2, 3) and op.keep_dims and x.type.rank == 4:
        return w("GlobalAveragePool", x)
    result = w(f"Reduce{op.kind.title()}", ordered(w, x), op.axes, keepdims=int(op.keep_dims))
    return w("Greater", result, 0) if x.dtype is DType.BOOL else result  # An empty axis gives an extreme integer.


@writes(ops.ArgReduce)
def arg_reduce(w: Emitter, op: ops.ArgReduce, x: Value) -> TensorRef:
    op_type = "ArgMax" if op.kind is ops.ArgKind.ARGMAX else "ArgMin"
    return w(op_type, ordered(w, x), axis=op.axis, keepdims=int(op.keep_dims))


@writes(ops.Cumsum)
def cumsum(w: Emitter, op: ops.Cumsum, x: Value) -> TensorRef:
    return w("CumSum", ordered(w, x), sizes.scalar(w, op.axis))


@writes(ops.TopK)
def top_k(w: Emitter, op: ops.TopK, x: Value) -> list[TensorRef]:
    ranked = ordered(w, x)
    inputs = ranked, sizes.vector(w, [op.k])
    return w.several("TopK", inputs, [ranked.dtype, DType.INT64], axis=op.axis, largest=int(op.largest))


@writes(ops.Softmax, ops.LogSoftmax)
def softmax(w: Emitter, op: ops.Softmax | ops.LogSoftmax, x: Value) -> TensorRef:
    return w(type(op).__name__, x, axis=op.axis)


@writes(ops.Rfft)
def rfft(w: Emitter, op: ops.Rfft, x: Value) -> TensorRef:
    """With three axes, the default axis of `DFT` is the same in every opset."""
    *batch, length = x.shape
    spectrum = w("DFT", reshaped(w, x, (dims.product(batch), length, 1)), onesided=1)
    return w.widened(reshaped(w, spectrum, (*batch, length // 2 + 1, 2)))


@writes(ops.NonMaxSuppression)
def non_max_suppression(w: Emitter, op: ops.NonMaxSuppression, boxes: Value, scores: Value) -> list[TensorRef]:
    """ONNX's op gives a row of (batch, class, box) for each box that it keeps."""
    (count,), limit = scores.shape, sizes.vector(w, [op.limit])
    rows = w(
        "NonMaxSuppression",
        reshaped(w, w.cast(boxes, DType.FLOAT32), (1, count, 4)),
        reshaped(w, w.cast(scores, DType.FLOAT32), (1, 1, count)),
        limit,
        np.array([min(op.iou_threshold, 1)], np.float32),
        np.array([op.score_threshold], np.float32),
    )
    chosen = w("Gather", rows, 2, axis=1)
    filled = w("Concat", chosen, w("Expand", 0, limit), axis=0)
    return [w("Slice", filled, [0], limit), w("Size", chosen)]


@writes(ops.RoiAlign)
def roi_align(w: Emitter, op: ops.RoiAlign, x: Value, images: Value, boxes: Value) -> TensorRef:
    pooled = w(
        "RoiAlign",
        w("Transpose", x, perm=ops.TO_NCHW.permutation),
        boxes,
        w.cast(images, DType.INT64),
        coordinate_transformation_mode="half_pixel" if op.aligned else "output_half_pixel",
        mode="max" if op.pooling is ops.RoiPooling.MAX else "avg",
        output_height=op.size[0],
        output_width=op.size[1],
        sampling_ratio=op.samples,
        spatial_scale=float(op.scale),
    )
    return w("Transpose", pooled, perm=ops.TO_NHWC.permutation)
