"""The front ends of audio models. A complex tensor is a pair of real ones."""

from __future__ import annotations

import math

import numpy as np

from pocketgraph.converter.formats.arranging import fitted, frames
from pocketgraph.converter.formats.formulas import Term, hypot
from pocketgraph.converter.formats.tflite.reader.call import Call, converts
from pocketgraph.converter.formats.tflite.reader.items import Complex
from pocketgraph.schema import ops
from pocketgraph.schema.errors import Error, require
from pocketgraph.schema.graph import Value, constant
from pocketgraph.schema.types import Array

_SQRT = ops.Unary(ops.UnaryKind.SQRT)
_MOST_TABLE_ENTRIES = 1 << 22
"""For the matrices that are worked out here, whose sizes come from a few numbers in the file."""


def _check_table(*sizes: int) -> None:
    require(min(sizes) >= 1 and math.prod(sizes) <= _MOST_TABLE_ENTRIES, f"its sizes {sizes} are out of range")


def _table(entries: Array) -> Value:
    return constant(entries.astype(np.float32))


def _spectrum(call: Call, x: Value, length: int) -> Complex:
    pairs = call(ops.Rfft(), fitted(call, x, x.type.rank - 1, length))
    return Complex(*(call.pick(pairs, x.type.rank, i) for i in range(2)))


@converts("RFFT2D")
def rfft_2d(call: Call) -> Complex:
    """Audio models use a height of 1. Any other is a product with the transform's matrix."""
    x, (height, width) = call.operand(0), call.integers(1, 2)
    require(x.type.rank >= 2 and width >= 1, f"a tensor of shape {x.shape} has no transform of {height}x{width}")
    _check_table(height, height)
    rows = _spectrum(call, fitted(call, x, x.type.rank - 2, height), width)
    if height == 1:
        return rows
    angles = 2 * np.pi / height * np.outer(np.arange(height), np.arange(height))
    (cos_real, cos_imaginary), (sin_real, sin_imaginary) = (
        [call(ops.Matmul(), _table(matrix), part) for part in (rows.real, rows.imaginary)]
        for matrix in (np.cos(angles), np.sin(angles))
    )
    return Complex(call(ops.ADD, cos_real, sin_imaginary), call(ops.SUB, cos_imaginary, sin_real))


@converts("REAL", "IMAG", "COMPLEX_ABS")
def complex_part(call: Call) -> Value:
    if not isinstance(z := call.item(0), Complex):
        raise Error("it takes complex numbers; export the model again")
    if call.operator.code == "COMPLEX_ABS":
        return hypot(Term(call, z.real), Term(call, z.imaginary)).value
    return z.real if call.operator.code == "REAL" else z.imaginary


@converts("AudioSpectrogram")
def audio_spectrogram(call: Call) -> Value:
    """(samples, channels) gives (channels, frames, bins), under a periodic Hann window padded to a power of two."""
    x, window, stride = call.operand(0, 2), call.setting("window_size", int), call.setting("stride", int)
    _check_table(window - 1)
    _check_table(stride)
    windows = frames(call, call.transpose(x, (1, 0)), 1, window, stride)
    tapered = call.times(windows, _table(np.hanning(window + 1)[:-1]))
    z = _spectrum(call, tapered, 1 << (window - 1).bit_length())
    power = call.plus(call.times(z.real, z.real), call.times(z.imaginary, z.imaginary))
    return power if call.setting("magnitude_squared", int, 0) else call(_SQRT, power)


def _mel_filters(count: int, bins: int, rate: float, low: float, high: float) -> Array:
    """Triangles that are evenly spaced in mels, as (count, bins)."""

    def mel(hertz: Array | float) -> Array:
        return np.asarray(1127 * np.log1p(hertz / 700))

    step, index = rate / 2 / (bins - 1), np.arange(bins)
    places = (mel(index * step) - mel(low)) / (mel(high) - mel(low)) * (count + 1)
    triangles = np.maximum(1 - np.abs(places - np.arange(1, count + 1)[:, None]), 0)
    return np.asarray(triangles * ((int(1.5 + low / step) <= index) & (index <= int(high / step))))


@converts("Mfcc")
def mfcc(call: Call) -> Value:
    """From a spectrogram's squared magnitudes: the cosine transform of the logarithms of mel bands."""
    power, rate = call.operand(0, 3), call.parameter(1)
    low, high = (call.setting(f"{side}_frequency_limit", int) for side in ("lower", "upper"))
    bands, kept = call.setting("filterbank_channel_count", int), call.setting("dct_coefficient_count", int)
    require(0 <= low < high and 1 <= rate < math.inf, "its frequencies are out of range")
    _check_table(bands, int(power.shape[2]) - 1)
    _check_table(bands, kept)
    energies = call(ops.Linear(), call(_SQRT, power), _table(_mel_filters(bands, int(power.shape[2]), rate, low, high)))
    logarithms = call(ops.Unary(ops.UnaryKind.LOG), call(ops.Clamp((1e-12, math.inf)), energies))
    cosines = np.cos(np.pi / bands * np.outer(np.arange(kept), np.arange(bands) + 0.5)) * math.sqrt(2 / bands)
    return call(ops.Linear(), logarithms, _table(cosines))
