"""Convolution, pooling and resizing. `prepare` has put each image's channels first; weights are still in our layout."""

from __future__ import annotations

import math

import numpy as np

from pocketgraph.converter.formats.onnx.sampling import NEAREST_MODES, Sampler, Stretch, scaled
from pocketgraph.converter.formats.onnx.writer import sizes
from pocketgraph.converter.formats.onnx.writer.emitter import Emitter, TensorRef
from pocketgraph.converter.formats.onnx.writer.table import writes
from pocketgraph.converter.formats.onnx.writer.writers.movement import padded, reshaped, transposed
from pocketgraph.schema import dims, ops
from pocketgraph.schema.dims import Shape
from pocketgraph.schema.graph import Value
from pocketgraph.schema.ops.spatial import Pair

_NEAREST_NAMES = {mode: name for name, mode in NEAREST_MODES.items()}


def _pads(padding: Shape) -> tuple[int, ...]:
    top, bottom, left, right = dims.static(padding)
    return top, left, bottom, right


def _padded(w: Emitter, x: Value | TensorRef, padding: Shape, value: float = 0) -> TensorRef:
    top, bottom, left, right = padding
    return padded(w, x, (0, 0, top, left), (0, 0, bottom, right), value)


@writes(ops.Conv)
def conv(w: Emitter, op: ops.Conv, x: Value, weight: Value, bias: Value | None = None) -> TensorRef:
    fixed = dims.is_static(op.padding)
    return w(
        "Conv",
        x if fixed else _padded(w, x, op.padding),
        transposed(w, weight, (0, 3, 1, 2)),
        bias,
        kernel_shape=dims.static(weight.shape[1:3]),
        strides=op.strides,
        pads=_pads(op.padding) if fixed else None,
        dilations=op.dilations,
        group=op.groups,
    )


@writes(ops.ConvTranspose)
def conv_transpose(w: Emitter, op: ops.ConvTranspose, x: Value, weight: Value, bias: Value | None = None) -> TensorRef:
    """ONNX's weight is (input channels, output channels / groups, height, width)."""
    outputs, height, width, depth = weight.type.static_shape
    filters = reshaped(w, weight, (op.groups, outputs // op.groups, height, width, depth))
    filters = transposed(w, filters, (0, 4, 1, 2, 3))
    filters = reshaped(w, filters, (op.groups * depth, outputs // op.groups, height, width))
    common = {"kernel_shape": (height, width), "strides": op.strides, "dilations": op.dilations, "group": op.groups}
    if dims.is_static(op.crop):
        top, left, bottom, right = pads = _pads(op.crop)
        extra = max(-bottom, 0), max(-right, 0)
        if min(top, left) >= 0 and all(amount < stride for amount, stride in zip(extra, op.strides, strict=True)):
            return w("ConvTranspose", x, filters, bias, pads=[max(n, 0) for n in pads], output_padding=extra, **common)
    result = _padded(w, w("ConvTranspose", x, filters, **common), tuple(-amount for amount in op.crop))
    return result if bias is None else w("Add", result, reshaped(w, bias, (outputs, 1, 1)))


def _fits(padding: Shape, window: Pair) -> bool:
    """Whether it can be a pool's attribute. Runtimes refuse padding as wide as the window."""
    return dims.is_static(padding) and all(amount < window[i // 2] for i, amount in enumerate(padding))


@writes(ops.MaxPool)
def max_pool(w: Emitter, op: ops.MaxPool, x: Value) -> TensorRef:
    dtype, fits = x.type.real.dtype, _fits(op.padding, op.window)
    image = x if fits else _padded(w, x, op.padding, -math.inf if dtype.is_float else dtype.range[0])
    pads = _pads(op.padding) if fits else None
    return w("MaxPool", image, kernel_shape=op.window, strides=op.strides, pads=pads, dilations=op.dilations)


@writes(ops.AveragePool)
def average_pool(w: Emitter, op: ops.AveragePool, x: Value) -> TensorRef:
    common = {"kernel_shape": op.window, "strides": op.strides}
    if _fits(op.padding, op.window) and op.counted in (ops.NO_PADDING, op.padding):
        counts_padding = int(op.counted != ops.NO_PADDING)
        return w("AveragePool", x, pads=_pads(op.padding), count_include_pad=counts_padding, **common)
    # The average over whole windows, divided by the share of each that counts.
    top, bottom, left, right = counted = tuple(map(dims.minimum, op.counted, op.padding))
    shape = 1, 1, top + x.shape[2] + bottom, left + x.shape[3] + right
    ones = w("Expand", w.literal(np.ones((), x.type.real.dtype.numpy)), sizes.vector(w, shape))
    mask = _padded(w, ones, tuple(a - b for a, b in zip(op.padding, counted, strict=True)))
    share = w("Max", w("AveragePool", mask, **common), 0.5 / math.prod(op.window))
    return w("Div", w("AveragePool", _padded(w, x, op.padding), **common), share)


@writes(ops.Resize)
def resize(w: Emitter, op: ops.Resize, x: Value) -> TensorRef:
    steps = (0.0, 0.0) if op.coordinates is ops.Coordinates.ALIGN_CORNERS else op.steps
    stretches = [
        Stretch(source, target, float(np.float32(1 / step)) if step else 0.0)
        for source, target, step in zip(x.shape[2:], op.size, steps, strict=True)
    ]
    sampler = Sampler(op.interpolation, str(op.coordinates), op.nearest)
    modes = {
        "mode": str(op.interpolation),
        "coordinate_transformation_mode": str(op.coordinates),
        "nearest_mode": _NEAREST_NAMES[op.nearest] if op.interpolation is ops.Interpolation.NEAREST else None,
    }
    if sampler.native(*stretches) is not None:
        image = w.widened(x)
        if op.interpolation is ops.Interpolation.CUBIC and not all(dims.at_most(s.source, s.target) for s in stretches):
            # ONNX Runtime's optimizer would pull a transpose through, and then lack the kernel. This stops it.
            image = w("Reshape", w("Flatten", image, axis=3), sizes.vector(w, x.shape))
        if not any(steps):
            return w("Resize", image, None, None, sizes.vector(w, (*x.shape[:2], *op.size)), **modes)
        if all(map(_scale_gives_size, stretches)):
            return w("Resize", image, None, np.array([1, 1, *(s.scale or 1 for s in stretches)], np.float32), **modes)
    return _blended(w, op, x)


def _scale_gives_size(s: Stretch) -> bool:
    """ONNX takes scales or sizes, not both. Runtimes leave an axis alone if its size stays."""
    if not s.scale or s.source == s.target:
        return s.source == s.target and s.scale in (0, 1)
    return scaled(s.source, s.scale) == s.target


def _blended(w: Emitter, op: ops.Resize, x: Value) -> TensorRef:
    """The op's own pixels and weights, where `Resize` would read others."""
    result = w.widened(x)
    for axis in 2, 3:
        pixels, weights = op.taps(axis - 2, int(x.shape[axis]))
        if op.interpolation is ops.Interpolation.NEAREST:
            result = w("Gather", result, pixels[:, 0], axis=axis)
        else:
            factors = weights.reshape(weights.shape + (1,) * (3 - axis)).astype(result.dtype.numpy)
            result = w("ReduceSum", w("Mul", w("Gather", result, pixels, axis=axis), factors), [axis + 1], keepdims=0)
    return result
