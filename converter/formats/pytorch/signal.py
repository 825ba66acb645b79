"""Fourier transforms. The graph has only that of a real signal, and the others are made from it."""

import math
from collections.abc import Sequence

from pocketgraph.converter.formats.pytorch.complex_numbers import Complex, stacked, unstacked
from pocketgraph.converter.formats.pytorch.context import Context, converts
from pocketgraph.converter.formats.pytorch.tensors import Untranslatable
from pocketgraph.schema import dims, ops
from pocketgraph.schema.dims import Dim
from pocketgraph.schema.graph import Value
from pocketgraph.schema.types import DType


def frames(c: Context, x: Value, axis: int, size: Dim, step: Dim) -> Value:
    """Overlapping windows along an axis, whose elements lie along a new last axis."""
    count = (x.shape[axis] - size) // step + 1
    starts = c.reshape(c.binary("mul", c(ops.Arange(count)), step, DType.INT64), (count, 1))
    windows = c(ops.Gather(axis), x, c.binary("add", starts, c(ops.Arange(size)), DType.INT64))
    return c.move_axis(windows, axis + 1, -1)


def _half_spectrum(c: Context, x: Value, axis: int) -> Complex:
    return unstacked(c, c.move_axis(c(ops.Rfft(), c.move_axis(x, axis, -1)), -2, axis))


def _mirrored(c: Context, half: Complex, axis: int, length: Dim) -> Complex:
    """The whole spectrum of a real signal, whose upper half is the conjugate of the lower, backwards."""
    if (count := (length - 1) // 2) == 0:
        return half
    real, imag = (c.slice(part, axis, count, count, -1) for part in (half.real, half.imag))
    return Complex(c.concat([half.real, real], axis), c.concat([half.imag, c.unary("neg", imag)], axis))


def _transform(c: Context, x: Complex, axes: Sequence[int], forward: bool) -> Complex:
    """Swapping the parts before and after turns the transform into its inverse."""
    x = x if forward else Complex(x.imag, x.real)
    for axis in axes:
        a, b = (_mirrored(c, _half_spectrum(c, part, axis), axis, part.shape[axis]) for part in (x.real, x.imag))
        x = Complex(c(ops.SUB, a.real, b.imag), c(ops.ADD, a.imag, b.real))
    return x if forward else Complex(x.imag, x.real)


def _normalized(c: Context, x: Complex, lengths: Sequence[Dim], normalization: int) -> Complex:
    """PyTorch's codes are 0 for none, 1 for the root of the length, and 2 for the length."""
    if not normalization:
        return x
    count = c.tensor(dims.product(lengths))
    divisor = count if normalization == 2 else c.unary("sqrt", count)
    return Complex(c(ops.DIV, x.real, divisor), c(ops.DIV, x.imag, divisor))


@converts("_fft_r2c")
def _real_to_complex(c: Context, x: Value, axes: Sequence[int], normalization: int, onesided: bool) -> Complex:
    spectrum = _half_spectrum(c, x, axes[-1])
    spectrum = spectrum if onesided else _mirrored(c, spectrum, axes[-1], x.shape[axes[-1]])
    return _normalized(c, _transform(c, spectrum, axes[:-1], True), [x.shape[axis] for axis in axes], normalization)


@converts("_fft_c2c")
def _complex_to_complex(c: Context, x: Complex, axes: Sequence[int], normalization: int, forward: bool) -> Complex:
    return _normalized(c, _transform(c, x, axes, forward), [c.shape[axis] for axis in axes], normalization)


@converts("_fft_c2r")
def _complex_to_real(c: Context, x: Complex, axes: Sequence[int], normalization: int, length: Dim) -> Value:
    half = Complex(*(c.slice(part, axes[-1], 0, length // 2 + 1) for part in (x.real, x.imag)))
    whole = _mirrored(c, _transform(c, half, axes[:-1], False), axes[-1], length)
    signal = _transform(c, whole, axes[-1:], False)
    return _normalized(c, signal, [c.shape[axis] for axis in axes], normalization).real


@converts("stft")
def _stft(
    c: Context,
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
    window = c(ops.Pad((spare // 2,), (spare - spare // 2,)), window or c.full((size - spare,), 1))
    if normalized:
        window = c.binary("mul", window, 1 / math.sqrt(size))
    windowed = c(ops.MUL, frames(c, x, last, size, hop or size // 4), window)
    spectra = _half_spectrum(c, c.move_axis(windowed, -1, last), last)
    spectra = _mirrored(c, spectra, last, size) if onesided is False else spectra
    return spectra if return_complex else stacked(c, spectra)
