"""Fourier transforms. The graph has only that of a real signal, and the others are made from it."""

import math
from collections.abc import Sequence

from pocketgraph.converter.formats.arranging import frames
from pocketgraph.converter.formats.pytorch.builder import FxBuilder, converts
from pocketgraph.converter.formats.pytorch.complex_numbers import Complex, stacked, unstacked
from pocketgraph.converter.formats.pytorch.tensors import Untranslatable
from pocketgraph.schema import dims, ops
from pocketgraph.schema.dims import Dim
from pocketgraph.schema.graph import Value


def _half_spectrum(g: FxBuilder, x: Value, axis: int) -> Complex:
    return unstacked(g, g.move_axis(g(ops.Rfft(), g.move_axis(x, axis, -1)), -2, axis))


def _mirrored(g: FxBuilder, half: Complex, axis: int, length: Dim) -> Complex:
    """The whole spectrum of a real signal, whose upper half is the conjugate of the lower, backwards."""
    if (count := (length - 1) // 2) == 0:
        return half
    real, imag = (g.slice(part, axis, count, count, -1) for part in (half.real, half.imag))
    return Complex(g.concat([half.real, real], axis), g.concat([half.imag, g.unary("neg", imag)], axis))


def _transform(g: FxBuilder, x: Complex, axes: Sequence[int], forward: bool) -> Complex:
    """Swapping the parts before and after turns the transform into its inverse."""
    x = x if forward else Complex(x.imag, x.real)
    for axis in axes:
        a, b = (_mirrored(g, _half_spectrum(g, part, axis), axis, part.shape[axis]) for part in (x.real, x.imag))
        x = Complex(g(ops.SUB, a.real, b.imag), g(ops.ADD, a.imag, b.real))
    return x if forward else Complex(x.imag, x.real)


def _normalized(g: FxBuilder, x: Complex, lengths: Sequence[Dim], normalization: int) -> Complex:
    """PyTorch's codes are 0 for none, 1 for the root of the length, and 2 for the length."""
    if not normalization:
        return x
    count = g.tensor(dims.product(lengths))
    divisor = count if normalization == 2 else g.unary("sqrt", count)
    return Complex(g(ops.DIV, x.real, divisor), g(ops.DIV, x.imag, divisor))


@converts("_fft_r2c")
def _real_to_complex(g: FxBuilder, x: Value, axes: Sequence[int], normalization: int, onesided: bool) -> Complex:
    spectrum = _half_spectrum(g, x, axes[-1])
    spectrum = spectrum if onesided else _mirrored(g, spectrum, axes[-1], x.shape[axes[-1]])
    return _normalized(g, _transform(g, spectrum, axes[:-1], True), [x.shape[axis] for axis in axes], normalization)


@converts("_fft_c2c")
def _complex_to_complex(g: FxBuilder, x: Complex, axes: Sequence[int], normalization: int, forward: bool) -> Complex:
    return _normalized(g, _transform(g, x, axes, forward), [g.shape[axis] for axis in axes], normalization)


@converts("_fft_c2r")
def _complex_to_real(g: FxBuilder, x: Complex, axes: Sequence[int], normalization: int, length: Dim) -> Value:
    half = Complex(*(g.slice(part, axes[-1], 0, length // 2 + 1) for part in (x.real, x.imag)))
    spectrum = _mirrored(g, _transform(g, half, axes[:-1], False), axes[-1], length)
    signal = _transform(g, spectrum, axes[-1:], False)
    return _normalized(g, signal, [g.shape[axis] for axis in axes], normalization).real


@converts("stft")
def _stft(
    g: FxBuilder,
    x: Value,
    size: int,
    hop: int | None,
    window_length: int | None,
    window: Value | None,
    normalized: bool,
    onesided: bool | None,
    return_complex: bool | None,
    align_to_window: bool | None = None,
) -> Value | Complex:
    if align_to_window or isinstance(x, Complex) or isinstance(window, Complex):
        raise Untranslatable("of complex numbers, or aligned to the window")
    spare, last = size - (window_length or size), x.type.rank - 1
    window = g.pad(window or g.filled((size - spare,), 1), 0, spare // 2, spare - spare // 2)
    if normalized:
        window = g.promoted("mul", window, 1 / math.sqrt(size))
    windowed = g(ops.MUL, frames(g, x, last, size, hop or size // 4), window)
    spectra = _half_spectrum(g, g.move_axis(windowed, -1, last), last)
    spectra = _mirrored(g, spectra, last, size) if onesided is False else spectra
    return spectra if return_complex else stacked(g, spectra)
