"""Non-maximum suppression and the post-processing of SSD detectors. Outputs have a fixed length, filled with zeros."""

from __future__ import annotations

import math

import numpy as np

from pocketgraph.converter.formats.tflite.reader.call import Call, converts
from pocketgraph.converter.formats.tflite.reader.items import Variant
from pocketgraph.schema import dims, ops
from pocketgraph.schema.dims import Dim
from pocketgraph.schema.errors import require
from pocketgraph.schema.graph import Value, constant
from pocketgraph.schema.types import DType


def _below(threshold: float) -> float:
    """What exceeds the result reaches `threshold`."""
    with np.errstate(all="ignore"):
        return float(np.nextafter(np.float32(threshold), np.float32(-np.inf)))


def _masked(call: Call, rows: Value, count: Value, fill: float = 0) -> Value:
    """The first `count` rows, and `fill` after them."""
    positions = call.along(call(ops.Arange(rows.shape[0])), 0, rows.type.rank)
    return call.where(call.compare("less", positions, count), rows, fill)


@converts("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def non_max_suppression(call: Call) -> list[Value]:
    boxes, scores, with_scores = call.operand(0), call.operand(1), call.operator.code.endswith("5")
    if with_scores and call.parameter(5):
        raise Variant("with soft suppression")
    op = ops.NonMaxSuppression(call.sizes(2, 1)[0], _below(call.parameter(3)), call.parameter(4))
    chosen, count = call.apply(op, [boxes, scores])
    best = [_masked(call, call(ops.Gather(), scores, chosen), count)] if with_scores else []
    return [call.cast(chosen, DType.INT32), *best, call.cast(count, DType.INT32)]


def _corners(call: Call) -> Value:
    """Codes and anchors are (y, x, height, width). A code moves its anchor in units of the anchor's size."""
    codes, anchors = call.operand(0, 3), call.scope.widened(call.operand(2, 2))
    require(codes.shape[0] == 1, "it takes one image at a time; give a batch of 1 with --input-shape")
    codes = call.scope.widened(call.reshape(codes, codes.shape[1:]))

    def scaled(start: int, axes: str) -> Value:
        divisors = np.array([call.setting(f"{axis}_scale", float) for axis in axes]).astype(np.float32)
        return call(ops.DIV, call.slice(codes, 1, start, 2), constant(divisors))

    sizes = call.slice(anchors, 1, 2, 2)
    centres = call(ops.ADD, call(ops.MUL, scaled(0, "yx"), sizes), call.slice(anchors, 1, 0, 2))
    growth = call(ops.Unary(ops.UnaryKind.EXP), scaled(2, "hw"))
    halves = call(ops.MUL, growth, call.times(sizes, 0.5))
    return call(ops.Concat(1), call(ops.SUB, centres, halves), call(ops.ADD, centres, halves))


def _suppressed(call: Call, boxes: Value, scores: Value, limit: Dim) -> tuple[Value, ...]:
    overlap, least = call.setting("nms_iou_threshold", float), call.setting("nms_score_threshold", float)
    return call.apply(ops.NonMaxSuppression(limit, overlap, _below(least)), [boxes, scores])


def _by_best_class(call: Call, boxes: Value, scores: Value, limit: int) -> tuple[Value, Value, Value, Value]:
    """Boxes compete by their best class, and each that is chosen is listed once for each of its best few."""
    listed = call.setting("max_classes_per_detection", int)
    require(1 <= listed <= scores.shape[1], f"it cannot list {listed} of {scores.shape[1]} classes")
    best = call(ops.Reduce(ops.ReduceKind.MAX, (1,)), scores, quantization=scores.quantization)
    chosen, count = _suppressed(call, boxes, call.scope.widened(best), limit)
    values, classes = call.apply(ops.TopK(listed, 1), [call.scope.widened(call(ops.Gather(), scores, chosen))])
    return call(ops.Broadcast((limit, listed)), call.reshape(chosen, (limit, 1))), classes, values, count


def _by_each_class(call: Call, boxes: Value, scores: Value, limit: int) -> tuple[Value, Value, Value, Value]:
    """Boxes compete within each class, and the best survivors of all classes are listed."""
    each, scores = call.setting("detections_per_class", int, 100), call.scope.widened(scores)
    require(each >= 1, "it allows no detection for a class")
    each, survivors, ratings, counts = min(each, limit), [], [], []
    for index in range(scores.shape[1]):
        column = call.reshape(call.slice(scores, 1, index, 1), (-1,))
        chosen, count = _suppressed(call, boxes, column, each)
        survivors.append(chosen)
        ratings.append(_masked(call, call(ops.Gather(), column, chosen), count, -math.inf))
        counts.append(call.reshape(count, (1,)))
    spare = (max(limit - each * len(survivors), 0),)
    rated = call(ops.Pad((0,), spare, value=-math.inf), call(ops.Concat(0), *ratings))
    values, places = call.apply(ops.TopK(limit, 0), [rated])
    anchors = call(ops.Gather(), call(ops.Pad((0,), spare), call(ops.Concat(0), *survivors)), places)
    classes = call.binary("floor_div", places, each)
    total = call(ops.Reduce(ops.ReduceKind.SUM, (0,)), call(ops.Concat(0), *counts))
    return anchors, classes, values, call(ops.Clamp((0, limit)), total)


@converts("TFLite_Detection_PostProcess")
def detection_post_process(call: Call) -> list[Value]:
    """Gives the boxes, classes and scores of the detections, and how many there are, all as floats."""
    boxes, scores = _corners(call), call.operand(1, 3)
    classes, limit = call.setting("num_classes", int), call.setting("max_detections", int)
    background = scores.shape[2] - classes
    require(classes >= 1 and limit >= 1 and background in (0, 1), "its numbers of classes or detections do not fit")
    scores = call.slice(call.reshape(scores, scores.shape[1:]), 1, background, classes)
    select = _by_each_class if call.setting("use_regular_nms", int, 0) else _by_best_class
    anchors, labels, values, count = select(call, boxes, scores, limit)
    length = dims.product(anchors.shape)
    corners, labels, values = (
        _masked(call, rows, count)
        for rows in (call(ops.Gather(), boxes, anchors), call.cast(labels, DType.FLOAT32), values)
    )
    return [
        call.reshape(corners, (1, length, 4)),
        call.reshape(labels, (1, length)),
        call.reshape(values, (1, length)),
        call.reshape(call.cast(count, DType.FLOAT32), (1,)),
    ]
