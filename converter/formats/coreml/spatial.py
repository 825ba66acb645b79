"""Convolution, pooling and resizing, which Core ML does with the channels first."""

from dataclasses import replace
from itertools import product

import numpy as np

from pocketgraph.converter.formats.coreml.elementwise import clamped
from pocketgraph.converter.formats.coreml.emitter import Emitter, writes
from pocketgraph.converter.formats.coreml.mil import FIX_SIZES, Inexpressible, Var, plain
from pocketgraph.converter.formats.resizing import resized
from pocketgraph.schema import dims, ops
from pocketgraph.schema.graph import Value
from pocketgraph.schema.ops import Coordinates, Interpolation
from pocketgraph.schema.ops.spatial import Padding

_NCHW = ops.TO_NCHW.permutation
_SAMPLING = {
    Coordinates.HALF_PIXEL: "UNALIGN_CORNERS",
    Coordinates.ASYMMETRIC: "DEFAULT",
    Coordinates.ALIGN_CORNERS: "STRICT_ALIGN_CORNERS",
}


def _image(w: Emitter, var: Var, op: ops.Op, *inputs: Value) -> Value:
    """The result of `op`, given with its channels first."""
    (type,) = op.output_types([x.type for x in inputs])
    return w.hold(var, type, ops.TO_NHWC.permutation)


def _padded(w: Emitter, x: Value, padding: Padding, value: float = 0.0) -> Value:
    """With the channels first already, since coremltools fails on free padding with a transpose after it."""
    top, bottom, left, right = padding
    x = w.hold(w.var(x, _NCHW), x.type.real, ops.TO_NHWC.permutation)
    return w(ops.Pad((0, top, left, 0), (0, bottom, right, 0), value=value), x)


def _explicit(padding: Padding) -> dict[str, object]:
    return {"pad_type": "custom", "pad": list(padding)} if any(padding) else {"pad_type": "valid"}


def _finished(w: Emitter, x: Value, bias: Value | None, bounds: ops.Bounds) -> Value:
    return clamped(w, w(ops.ADD, x, bias) if bias else x, bounds)


@writes(ops.Conv)
def _conv(w: Emitter, op: ops.Conv, x: Value, weight: Value, bias: Value | None = None) -> Value:
    if not dims.is_static(op.padding):
        x, op = _padded(w, x, op.padding), replace(op, padding=ops.NO_PADDING)
    if not weight.is_constant and op.dilations != (1, 1):
        raise Inexpressible("with dilation and a computed weight")
    fused = bias if bias and bias.is_constant else None
    var = w.mb.conv(
        x=w.var(x, _NCHW),
        weight=w.var(weight, _NCHW),
        bias=fused and plain(fused),
        strides=list(op.strides),
        dilations=list(op.dilations),
        groups=op.groups,
        **_explicit(op.padding),
    )
    return _finished(w, _image(w, var, op, x, weight), None if fused else bias, op.clamp)


@writes(ops.ConvTranspose)
def _conv_transpose(w: Emitter, op: ops.ConvTranspose, x: Value, weight: Value, bias: Value | None = None) -> Value:
    """Core ML's weight is (input channels, output channels / groups, height, width); its result cannot be extended."""
    if not dims.is_static(op.crop):
        raise Inexpressible(f"with a free crop{FIX_SIZES}")
    outputs, height, width, depth = weight.shape
    if op.groups == 1:
        filters = w.transpose(weight, (3, 0, 1, 2))
    else:
        grouped = w.reshape(weight, (op.groups, outputs // op.groups, height, width, depth))
        filters = w.reshape(w.transpose(grouped, (0, 4, 1, 2, 3)), (depth * op.groups, *grouped.shape[1:4]))
    top, bottom, left, right = dims.static(op.crop)
    cropping = replace(op, crop=(max(top, 0), max(bottom, 0), max(left, 0), max(right, 0)))
    fused = bias if bias and bias.is_constant and cropping == op else None
    var = w.mb.conv_transpose(
        x=w.var(x, _NCHW),
        weight=w.var(filters),
        bias=fused and plain(fused),
        strides=list(op.strides),
        dilations=list(op.dilations),
        groups=op.groups,
        **_explicit(cropping.crop),
    )
    extension = max(-top, 0), max(-bottom, 0), max(-left, 0), max(-right, 0)
    return _finished(w, _padded(w, _image(w, var, cropping, x, weight), extension), None if fused else bias, op.clamp)


@writes(ops.MaxPool)
def _max_pool(w: Emitter, op: ops.MaxPool, x: Value) -> Value:
    if not x.type.real.dtype.is_float:
        raise Inexpressible("on integers")
    if dims.is_static(op.padding) and op.dilations == (1, 1):
        sliding = {"kernel_sizes": list(op.window), "strides": list(op.strides), **_explicit(op.padding)}
        return _image(w, w.mb.max_pool(x=w.var(x, _NCHW), **sliding), op, x)
    shape, x = op.infer(x.type.real).shape, _padded(w, x, op.padding, -np.inf)
    if op.dilations == (1, 1):
        return w(replace(op, padding=ops.NO_PADDING), x)
    corners = product(*(range(0, size * step, step) for size, step in zip(op.window, op.dilations, strict=True)))
    largest, *taps = (w(ops.Slice((0, *corner, 0), shape, (1, *op.strides, 1)), x) for corner in corners)
    for tap in taps:
        largest = w(ops.Binary(ops.BinaryKind.MAXIMUM), largest, tap)
    return largest


@writes(ops.AveragePool)
def _average_pool(w: Emitter, op: ops.AveragePool, x: Value) -> Value:
    """Core ML counts all of the padding or none, so the part that counts is added first."""
    if op.counted not in (ops.NO_PADDING, op.padding) or not dims.is_static(op.counted):
        top, bottom, left, right = (dims.minimum(*pair) for pair in zip(op.counted, op.padding, strict=True))
        rest = op.padding[0] - top, op.padding[1] - bottom, op.padding[2] - left, op.padding[3] - right
        return w(ops.AveragePool(op.window, op.strides, rest), _padded(w, x, (top, bottom, left, right)))
    if not dims.is_static(op.padding):  # The mean with zeros, over the share of the window that is not padding.
        pool, ones = ops.AveragePool(op.window, op.strides), w.full((1, *x.shape[1:3], 1), 1, x)
        return w(ops.DIV, w(pool, _padded(w, x, op.padding)), w(pool, _padded(w, ones, op.padding)))
    var = w.mb.avg_pool(
        x=w.var(x, _NCHW),
        kernel_sizes=list(op.window),
        strides=list(op.strides),
        exclude_padding_from_average=op.counted != op.padding,
        **_explicit(op.padding),
    )
    return _image(w, var, op, x)


@writes(ops.Resize)
def _resize(w: Emitter, op: ops.Resize, x: Value) -> Value:
    plain_steps = op.steps == (0, 0) and x.type.real.dtype.is_float
    if plain_steps and op.interpolation is Interpolation.LINEAR and dims.is_static(op.size):
        size = {"target_size_height": op.size[0], "target_size_width": op.size[1]}
        return _image(
            w, w.mb.resize_bilinear(x=w.var(x, _NCHW), sampling_mode=_SAMPLING[op.coordinates], **size), op, x
        )
    factors = [new // old for old, new in zip(x.shape[1:3], op.size, strict=True)]
    if plain_steps and dims.is_static(factors) and (x.shape[1] * factors[0], x.shape[2] * factors[1]) == op.size:
        scaling = {"x": w.var(x, _NCHW), "scale_factor_height": factors[0], "scale_factor_width": factors[1]}
        if op.interpolation is Interpolation.NEAREST and _repeats_pixels(op):
            return _image(w, w.mb.upsample_nearest_neighbor(**scaling), op, x)
        if op.interpolation is Interpolation.LINEAR:
            corners, centres = (op.coordinates is kind for kind in (Coordinates.ALIGN_CORNERS, Coordinates.HALF_PIXEL))
            return _image(
                w, w.mb.upsample_bilinear(align_corners=corners, half_pixel_centers=centres, **scaling), op, x
            )
    return resized(w, op, x)


def _repeats_pixels(op: ops.Resize) -> bool:
    if op.coordinates is Coordinates.HALF_PIXEL:
        return op.nearest in (ops.Nearest.HALF_UP, ops.Nearest.HALF_DOWN)
    return op.coordinates is Coordinates.ASYMMETRIC and op.nearest is ops.Nearest.FLOOR
