"""Fourier transforms, all built on our transform of real signals. A complex tensor has a last axis of 2."""

from __future__ import annotations

import numpy as np

from pocketgraph.converter.formats.arranging import fitted, frames
from pocketgraph.converter.formats.onnx.reader.builder import OnnxBuilder
from pocketgraph.converter.formats.onnx.reader.table import Table
from pocketgraph.converter.formats.onnx.tables import dtype_of
from pocketgraph.schema import dims, ops
from pocketgraph.schema.builder import axis_of
from pocketgraph.schema.dims import Dim
from pocketgraph.schema.errors import require
from pocketgraph.schema.graph import Value
from pocketgraph.schema.types import DType

table = Table()


def _conjugate(b: OnnxBuilder, x: Value) -> Value:
    return b.times(x, b.constant(np.array([1, -1], x.type.real.dtype.numpy)))


def _mirrored(b: OnnxBuilder, half: Value, length: Dim) -> Value:
    """The whole spectrum of a real signal of `length`, from its first half."""
    axis, missing = half.type.rank - 2, (length - 1) // 2
    return half if missing == 0 else b.concat([half, _conjugate(b, b.slice(half, axis, missing, missing, -1))], axis)


def _forward(b: OnnxBuilder, x: Value, onesided: bool) -> Value:
    last, length = x.type.rank - 1, x.shape[-2]
    require(x.shape[last] == 1 or (x.shape[last] == 2 and not onesided), f"it cannot take a signal of shape {x.shape}")
    halves = [b(ops.Rfft(), b.pick(x, last, i)) for i in range(int(x.shape[last]))]
    real, *imaginary = halves if onesided else [_mirrored(b, half, length) for half in halves]
    return b.plus(real, b.flip(_conjugate(b, imaginary[0]), last)) if imaginary else real


@table("DFT")
def dft(
    b: OnnxBuilder,
    x: Value,
    length: Value | None = None,
    axis: Value | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    inner = x.type.rank - 2
    along = axis_of(b.ints(axis, "axis")[0] if axis else -2 if b.opset >= 20 else 1, x.type.rank)
    require(along <= inner, "its axis cannot be the last")
    x = b.move_axis(x, along, inner)
    size = (
        b.size_in(length, "length") if length else 2 * (x.shape[inner] - 1) if inverse and onesided else x.shape[inner]
    )
    if not inverse:
        return b.move_axis(_forward(b, fitted(b, x, inner, size), bool(onesided)), inner, along)
    require(x.shape[-1] == 2 or not onesided, "its input must be complex")
    x = _mirrored(b, fitted(b, x, inner, size // 2 + 1), size) if onesided else fitted(b, x, inner, size)
    y = _conjugate(b, _forward(b, _conjugate(b, x) if x.shape[-1] == 2 else x, onesided=False))
    y = b.binary("div", b.slice(y, inner + 1, 0, 1) if onesided else y, b.cast(b(ops.Size(size)), y.dtype))
    return b.move_axis(y, inner, along)


@table("STFT")
def stft(
    b: OnnxBuilder,
    x: Value,
    step: Value,
    window: Value | None = None,
    length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    x, hop = b.unsqueeze(x, 2) if x.type.rank == 2 else x, b.size_in(step, "step")
    size = b.size_in(length, "frame length") if length else window.shape[0] if window else x.shape[1]
    require(dims.at_most(1, hop), "its step must be positive")
    return _forward(b, b.times(frames(b, x, 1, size, hop), window and b.unsqueeze(window, 1)), bool(onesided))


@table("MelWeightMatrix")
def mel_weight_matrix(
    b: OnnxBuilder, bins: Value, length: Value, rate: Value, lowest: Value, highest: Value, *, output_datatype: int = 1
) -> Value:
    """Triangles whose corners are whole bins of the transform, evenly spaced in mels."""
    count, size = b.size_in(bins, "number of bins"), b.size_in(length, "length")
    rate, low, high = (b.cast(b.reshape(x, ()), DType.FLOAT64) for x in (rate, lowest, highest))
    low, high = (b.unary("log1p", b.binary("div", hertz, 700)) for hertz in (low, high))
    step = b.binary("div", b.binary("sub", high, low), count + 2)
    hertz = b.times(b.unary("expm1", b.plus(b.times(b.cast(b(ops.Arange(count + 2)), DType.FLOAT64), step), low)), 700)
    corners = b.unary("floor", b.binary("div", b.times(hertz, size + 1), rate))
    left, centre, right = (b.slice(corners, 0, first, count) for first in range(3))
    away = b.binary("sub", b.unsqueeze(b.cast(b(ops.Arange(size // 2 + 1)), DType.FLOAT64), 1), centre)
    reach = b.where(b.compare("less", away, 0), b.binary("sub", centre, left), b.binary("sub", right, centre))
    fall = b.binary("div", b.unary("abs", away), b.binary("maximum", reach, 1))
    return b.widened(b.cast(b.binary("maximum", b.plus(b.unary("neg", fall), 1), 0), dtype_of(output_datatype)))
