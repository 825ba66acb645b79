"""Spectra, and the few things that models do with complex numbers: magnitudes, and rotary position embeddings."""

import math
from dataclasses import dataclass

from pocketgraph.converter.importers.pytorch.context import Context, Operand, axis_of, converts
from pocketgraph.converter.importers.pytorch.tensors import Untranslatable
from pocketgraph.schema import dims, ops
from pocketgraph.schema.dims import Dim
from pocketgraph.schema.graph import Value
from pocketgraph.schema.types import DType

TAKES_COMPLEX = {"view_as_real", "abs", "mul.Tensor", "view", "unsqueeze", "squeeze.dims", "permute", "slice.Tensor"}


@dataclass(frozen=True)
class Complex:
    parts: Value
    """With one more axis, for the real and imaginary parts."""


@converts("view_as_real")
def _view_as_real(c: Context, x: Complex) -> Value:
    return x.parts


@converts("view_as_complex")
def _view_as_complex(c: Context, x: Value) -> Complex:
    return Complex(x)


def magnitude(c: Context, x: Complex) -> Value:
    return c.unary("sqrt", c.reduce("sum", c(ops.MUL, x.parts, x.parts), (x.parts.type.rank - 1,), keep_dims=False))


def complex_product(c: Context, first: Operand | Complex, second: Operand | Complex) -> Complex:
    if not (isinstance(first, Complex) and isinstance(second, Complex)):
        raise Untranslatable("of a real and a complex tensor")
    a, b, p, q = (c.slice(x.parts, x.parts.type.rank - 1, i, 1) for x in (first, second) for i in range(2))
    real, imaginary = c(ops.SUB, c(ops.MUL, a, p), c(ops.MUL, b, q)), c(ops.ADD, c(ops.MUL, a, q), c(ops.MUL, b, p))
    return Complex(c.concat([real, imaginary], real.type.rank - 1))


def frames(c: Context, x: Value, axis: int, size: Dim, step: Dim) -> Value:
    """Overlapping windows along an axis, whose elements lie along a new last axis."""
    count = (x.shape[axis] - size) // step + 1
    starts = c.reshape(c.binary("mul", c(ops.Arange(count)), step, DType.INT64), (count, 1))
    windows = c(ops.Gather(axis), x, c.binary("add", starts, c(ops.Arange(size)), DType.INT64))
    return c.move_axis(windows, axis + 1, -1)


def _padded(c: Context, x: Value, before: Dim, after: Dim) -> Value:
    others = (0,) * (x.type.rank - 1)
    return c(ops.Pad((*others, before), (*others, after)), x)


@converts("fft_rfft")
def _rfft(c: Context, x: Value, length: Dim | None, dim: int, norm: str | None) -> Complex:
    axis = axis_of(x, dim)
    x = c.move_axis(x if x.dtype.is_float else c.tensor(x, DType.FLOAT32), axis, -1)
    if length is not None:
        x = c.slice(_padded(c, x, 0, dims.maximum(length - x.shape[-1], 0)), x.type.rank - 1, 0, length)
    spectrum = c(ops.Rfft(), x)
    if norm in ("forward", "ortho"):
        divisor = c.tensor(x.shape[-1], x.dtype)
        spectrum = c(ops.DIV, spectrum, divisor if norm == "forward" else c.unary("sqrt", divisor))
    return Complex(c.move_axis(spectrum, -2, axis))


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
    if onesided is False or align_to_window:
        raise Untranslatable("that is two-sided or aligned to the window")
    spare = size - (window_length or size)
    window = _padded(c, window or c.full((size - spare,), 1, x.dtype), spare // 2, spare - spare // 2)
    if normalized:
        window = c.binary("mul", window, 1 / math.sqrt(size), x.dtype)
    spectra = c(ops.Rfft(), c(ops.MUL, frames(c, x, x.type.rank - 1, size, hop or size // 4), window))
    spectra = c.move_axis(spectra, -2, x.type.rank - 1)
    return Complex(spectra) if return_complex else spectra
