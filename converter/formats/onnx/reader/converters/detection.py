"""The back ends of detectors."""

from __future__ import annotations

import math

import numpy as np

from pocketgraph.converter.formats.deformable import deformed_convolution
from pocketgraph.converter.formats.onnx.reader.builder import OnnxBuilder
from pocketgraph.converter.formats.onnx.reader.converters.control import iterate
from pocketgraph.converter.formats.onnx.reader.table import Ints, Table, choice
from pocketgraph.converter.formats.onnx.reader.windows import slides_of
from pocketgraph.schema import dims, ops, selection
from pocketgraph.schema.errors import require
from pocketgraph.schema.graph import Value

table = Table()


@table("NonMaxSuppression")
def non_max_suppression(
    b: OnnxBuilder,
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    """Rows of image, class and box. Each class of each image is suppressed on its own."""
    batch, classes, length = scores.shape
    if center_point_box:
        centres, halves = b.slice(boxes, 2, 0, 2), b.times(b.slice(boxes, 2, 2, 2), 0.5)
        boxes = b.concat([b.binary("sub", centres, halves), b.plus(centres, halves)], 2)
    limit = 0 if most is None else b.bind(b.binary("minimum", b.binary("maximum", most, 0), length), length)
    overlap, least = b.number(iou_threshold, "overlap threshold") if iou_threshold else 0.0, -math.inf
    if score_threshold is not None and score_threshold.is_constant:
        least = b.number(score_threshold, "score threshold")
    elif score_threshold is not None:
        scores = b.where(b.compare("greater", scores, b.reshape(score_threshold, ())), scores, least)
    if batch == classes == 1:
        kept = selection.suppress(b, b.pick(boxes, 0, 0), b.reshape(scores, (length,)), limit, overlap, least)
        return b.concat([b.full((kept.shape[0], 2), 0, kept), b.unsqueeze(kept, 1)], 1)
    rows = b.reshape(scores, (batch * classes, length))

    def step(row: Value) -> tuple[Value, ...]:
        own = b(ops.Gather(), boxes, b.binary("floor_div", row, dims.maximum(classes, 1)))
        return b.apply(ops.NonMaxSuppression(limit, overlap, least), [own, b(ops.Gather(), rows, row)])

    chosen, counts = iterate(b, batch * classes, [], step)[1:]
    places = b.true_positions(b.compare("less", b(ops.Arange(limit)), b.unsqueeze(counts, 1)))
    owners = b.slice(selection.coordinates(b, places, (batch, classes, limit)), 1, 0, 2)
    kept = b(ops.Gather(), b.reshape(chosen, (batch * classes * limit,)), places)
    return b.concat([owners, b.unsqueeze(kept, 1)], 1)


@table("RoiAlign")
def roi_align(
    b: OnnxBuilder,
    x: Value,
    boxes: Value,
    images: Value,
    *,
    coordinate_transformation_mode: str = "",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    modes = {"": b.opset >= 16, "half_pixel": True, "output_half_pixel": False}
    aligned = choice("coordinate_transformation_mode", coordinate_transformation_mode, modes)
    pooling = choice("mode", mode, {"avg": ops.RoiPooling.AVERAGE, "max": ops.RoiPooling.MAX})
    op = ops.RoiAlign((output_height, output_width), spatial_scale, sampling_ratio, aligned, pooling)
    return b(ops.TO_NCHW, b(op, b(ops.TO_NHWC, x), images, boxes))


@table("DeformConv")
def deform_conv(
    b: OnnxBuilder,
    x: Value,
    weight: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    slides = slides_of(weight.shape[2:], strides, dilations, pads)
    fits = x.shape[1] == group * weight.shape[1] and kernel_shape in ((), weight.shape[2:])
    fits &= offsets.shape[1] == offset_group * len(slides) * np.prod([slide.window for slide in slides])
    require(fits, f"its attributes do not fit its weight, {weight.shape}, and its offsets, {offsets.shape}")
    steps, before, spacing = zip(*((slide.stride, slide.before, slide.dilation) for slide in slides), strict=True)
    return deformed_convolution(b, x, weight, offsets, mask, bias, steps, before, spacing)
