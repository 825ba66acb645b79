"""Pooling and resizing, and the way from explicit padding to TFLite's "same" and "valid"."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import reduce

import numpy as np

from pocketgraph.converter.formats.resizing import resized
from pocketgraph.converter.formats.tflite import builtins
from pocketgraph.converter.formats.tflite.file import Padding
from pocketgraph.converter.formats.tflite.writer.emitter import Emitter, writes
from pocketgraph.converter.formats.tflite.writer.storage import one_scale, sums_fit
from pocketgraph.schema import dims, ops
from pocketgraph.schema.dims import Shape
from pocketgraph.schema.graph import Node, Value, constant
from pocketgraph.schema.ops import Coordinates, Interpolation, spatial
from pocketgraph.schema.ops.spatial import Pair
from pocketgraph.schema.types import DType


def _mode(
    image: Shape, output: Shape, window: tuple[int, ...], strides: Pair, dilations: Pair, padding: spatial.Padding
) -> Padding | None:
    """The mode whose windows are the same, if there is one. Padding after the last window makes no difference."""

    def is_valid(i: int) -> bool:
        count = (image[1 + i] - (window[i] - 1) * dilations[i] - 1) // strides[i] + 1
        return padding[2 * i] == 0 and output[1 + i] == count

    def is_same(i: int) -> bool:
        before, after = ops.same_padding(image[1 + i], window[i], strides[i], dilations[i])
        counts_agree = padding[2 * i + 1] == after or output[1 + i] == dims.ceil_div(image[1 + i], strides[i])
        return padding[2 * i] == before and counts_agree

    if padding == ops.NO_PADDING or (is_valid(0) and is_valid(1)):
        return Padding.VALID
    return Padding.SAME if is_same(0) and is_same(1) else None


def _pad(w: Emitter, x: Value, padding: Shape, value: float = 0.0) -> Value:
    return w(ops.Pad((0, *padding[::2], 0), (0, *padding[1::2], 0), value=value), x)


def padded(
    w: Emitter,
    x: Value,
    output: Shape,
    window: tuple[int, ...],
    strides: Pair,
    dilations: Pair,
    padding: spatial.Padding,
    value: float = 0.0,
) -> tuple[Value, Padding]:
    """The input and mode for a sliding window. XNNPACK folds a PAD into the convolution after it."""
    mode = _mode(x.shape, output, window, strides, dilations, padding)
    return (_pad(w, x, padding, value), Padding.VALID) if mode is None else (x, mode)


def _pool(w: Emitter, code: str, op: ops.MaxPool | ops.AveragePool, node: Node, x: Value, mode: Padding) -> Value:
    (height, width), (down, across) = op.window, op.strides
    options = {"filter_height": height, "filter_width": width, "stride_h": down, "stride_w": across}
    return w.builtin(code, [x], node.output.type, padding=mode, **options)


def _is_not_negative(w: Emitter, x: Value) -> bool:
    if x.quantization is not None and x.quantization.zero_point == x.dtype.range[0]:
        return True
    return x in w.producers and w.producers[x].op.output_bounds[0] >= 0


@writes(ops.MaxPool, narrow=one_scale)
def max_pool(w: Emitter, op: ops.MaxPool, node: Node) -> Value:
    """After a ReLU, zeros pad as well as the least number does, and more delegates take them."""
    (x,), output = node.inputs, node.output.shape
    dtype = x.type.real.dtype
    least = -math.inf if dtype.is_float else dtype.range[0]
    reaches_input = all(dims.at_most(amount + 1, op.window[i // 2]) for i, amount in enumerate(op.padding))
    if op.dilations == (1, 1) and dtype.is_float:
        fill = 0.0 if _is_not_negative(w, x) and reaches_input else least
        return _pool(w, "MAX_POOL_2D", op, node, *padded(w, x, output, op.window, op.strides, (1, 1), op.padding, fill))
    x = _pad(w, x, op.padding, least)
    for i in range(2):
        taps = [w.slice(x, 1 + i, k * op.dilations[i], output[1 + i], op.strides[i]) for k in range(op.window[i])]
        x = reduce(lambda a, b: w(ops.Binary(ops.BinaryKind.MAXIMUM), a, b, quantization=a.quantization), taps)
    return x


def _average_mode(op: ops.AveragePool, node: Node) -> tuple[spatial.Padding, Padding | None]:
    """TFLite never counts padding, so the counted part is padded beforehand. Gives that, and a mode for the rest."""
    top, bottom, left, right = map(dims.minimum, op.counted, op.padding)
    batch, height, width, channels = node.inputs[0].shape
    image = batch, top + height + bottom, left + width + right, channels
    rest = op.padding[0] - top, op.padding[1] - bottom, op.padding[2] - left, op.padding[3] - right
    return (top, bottom, left, right), _mode(image, node.output.shape, op.window, op.strides, (1, 1), rest)


def _averages_integers(w: Emitter, node: Node[ops.AveragePool]) -> bool:
    fits = sums_fit(node.output, math.prod(node.op.window))
    return fits and one_scale(w, node) and _average_mode(node.op, node)[1] is not None


@writes(ops.AveragePool, narrow=_averages_integers)
def average_pool(w: Emitter, op: ops.AveragePool, node: Node) -> Value:
    (x,), (counted, mode) = node.inputs, _average_mode(op, node)
    if mode is not None:
        return _pool(w, "AVERAGE_POOL_2D", op, node, _pad(w, x, counted), mode)
    # Pooled with all of its padding counted, and divided by the share of each window that does count.
    if dims.is_static((*x.shape[1:3], *op.padding, *op.counted)):
        correction = constant((math.prod(op.window) / op.counts(*dims.static(x.shape[1:3]))).astype(np.float32))
    else:
        places = _pad(w, w.full((1, *x.shape[1:3], 1), 1, x), counted, 1.0)
        rest = tuple(amount - part for amount, part in zip(op.padding, counted, strict=True))
        shares = w(ops.AveragePool(op.window, op.strides), _pad(w, places, rest))
        correction = w.unary("reciprocal", w.binary("maximum", shares, 1 / math.prod(op.window)))
    return w(ops.MUL, w(replace(op, counted=op.padding), x), correction)


def _native_coordinates(op: ops.Resize, image: Shape) -> Coordinates | None:
    """The convention under which a builtin reads the same pixels, if there is one."""
    if op.interpolation is Interpolation.CUBIC:
        return None
    if op.interpolation is Interpolation.NEAREST and dims.is_static((*image[1:3], *op.size)):
        for coordinates, nearest in builtins.NEAREST.items():  # The first needs the lowest version.
            native = ops.Resize(op.size, Interpolation.NEAREST, coordinates, nearest)
            axes = enumerate(dims.static(image[1:3]))
            if all(np.array_equal(op.taps(*axis)[0], native.taps(*axis)[0]) for axis in axes):
                return coordinates
        return None
    by_ratio = op.coordinates is Coordinates.ALIGN_CORNERS or all(
        not step or _is_ratio(step, image[1 + i], op.size[i]) for i, step in enumerate(op.steps)
    )
    rounds_alike = op.interpolation is Interpolation.LINEAR or op.nearest is builtins.NEAREST[op.coordinates]
    return op.coordinates if by_ratio and rounds_alike else None


def _is_ratio(step: float, length: dims.Dim, count: dims.Dim) -> bool:
    if isinstance(length, int) and isinstance(count, int):
        return bool(np.float32(step) == np.float32(length / count))
    return math.isclose(step * round(1 / step), 1, rel_tol=1e-6) and length * round(1 / step) == count


def _resizes_integers(w: Emitter, node: Node[ops.Resize]) -> bool:
    """The integer kernel blends with weights of 10 bits, too few for int16."""
    if node.op.interpolation is Interpolation.NEAREST:
        return one_scale(w, node)
    native = _native_coordinates(node.op, node.inputs[0].shape) is not None
    return native and one_scale(w, node) and node.output.dtype.bits == 8


@writes(ops.Resize, narrow=_resizes_integers)
def resize(w: Emitter, op: ops.Resize, node: Node) -> Value:
    (x,) = node.inputs
    coordinates, nearest = _native_coordinates(op, x.shape), op.interpolation is Interpolation.NEAREST
    if coordinates is not None and x.type.real.dtype is DType.FLOAT32:
        return w.builtin(
            "RESIZE_NEAREST_NEIGHBOR" if nearest else "RESIZE_BILINEAR",
            [x, w.vector(op.size)],
            node.output.type,
            align_corners=coordinates is Coordinates.ALIGN_CORNERS,
            half_pixel_centers=coordinates is Coordinates.HALF_PIXEL,
        )
    return resized(w, op, x)
