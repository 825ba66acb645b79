"""Scales for weights and biases, and rounding to the nearest step."""

import numpy as np

from pocketgraph.schema import integer
from pocketgraph.schema.graph import Value, constant
from pocketgraph.schema.types import Array, DType, Quantization

INT8_LIMIT = 127
"""Without -128, as TFLite asks, the sum of two products fits in 16 bits."""

BLOCK = 32

_BIAS_LIMIT = 2.0**30
"""Half of an int32 accumulator is left for the products."""

_LEAST_SCALE = 1e-30


def step_range(dtype: DType) -> tuple[int, int]:
    return (-INT8_LIMIT, INT8_LIMIT) if dtype is DType.INT8 else dtype.range


def channel_scales(weight: Array) -> Quantization:
    """Symmetric int8, with a scale for each row. A row of zeros takes a harmless scale."""
    scales = np.abs(weight).reshape(len(weight), -1).max(axis=1, initial=0) / INT8_LIMIT
    scales = np.where(scales > _LEAST_SCALE, scales, max(float(scales.max(initial=0)), 1e-3) / 256)
    return Quantization(DType.INT8, scales, axis=0)


def narrow_channel_scales(weight: Array) -> Quantization:
    """Symmetric int4, with a scale for each row, chosen by its squared error."""
    rows = weight.reshape(len(weight), -1)
    scales = _least_error_scales(rows, np.linspace(1.05, 0.4, 14, dtype=np.float32))
    return Quantization(DType.INT4, np.where(rows.any(axis=1), scales, channel_scales(weight).scales), axis=0)


def least_scales(bias: Array | None, x: Quantization, output: Quantization | None) -> Array | float:
    """The weight scales below which the bias would overflow, or the multiplier to the output's steps underflow."""
    least = 0.0 if output is None else float(output.scale) / float(x.scale) * 2.0**-28
    least = max(least, _LEAST_SCALE / float(x.scale))
    return least if bias is None else np.maximum(np.abs(bias) / (float(x.scale) * _BIAS_LIMIT), least)


def suits_integer_kernels(weight: Value) -> bool:
    return (
        integer.is_weight(weight)
        and weight.dtype in (DType.INT8, DType.INT4)
        and integer.quantization(weight).symmetric
    )


def made_safe(weight: Value, least: Array | float) -> Value:
    """A quantized weight as integer layers take it, with no scale below `least`."""
    found = integer.quantization(weight) if suits_integer_kernels(weight) else channel_scales(weight.real)
    if found is weight.quantization and np.all(found.scales >= least):
        return weight
    scales = np.broadcast_to(np.maximum(found.scales, least), weight.type.static_shape[:1])
    return rounded(weight, Quantization(found.dtype, scales, axis=0))


def block_scales(weight: Array) -> Quantization:
    """int4, with a scale for each run of `BLOCK` weights on the last axis, chosen by its squared error."""
    depth = weight.shape[-1]
    padded = np.pad(weight.reshape(-1, depth), ((0, 0), (0, -depth % BLOCK)))
    blocks = padded.reshape(-1, BLOCK)
    shrinks = np.linspace(1.05, 0.75, 7, dtype=np.float32)
    scales = np.concatenate([_least_error_scales(blocks[i : i + 4096], shrinks) for i in range(0, len(blocks), 4096)])
    return Quantization(DType.INT4, scales.reshape(*weight.shape[:-1], -1), 0, weight.ndim - 1, BLOCK)


def _least_error_scales(blocks: Array, shrinks: Array) -> Array:
    widest = np.maximum(np.maximum(blocks.max(axis=1) / 7, blocks.min(axis=1) / -8), np.float32(_LEAST_SCALE))
    best, least = widest, np.full_like(widest, np.inf)
    for shrink in shrinks:
        scales = widest * shrink
        steps = blocks / scales[:, None]
        steps -= np.rint(steps).clip(-8, 7)
        error = np.einsum("ij,ij->i", steps, steps) * shrink**2
        best, least = np.where(error < least, scales, best), np.minimum(error, least)
    return np.asarray(best)


def rounded(weight: Value, quantization: Quantization) -> Value:
    return constant(quantization.quantize(weight.real), quantization, weight.name)


def halved(weight: Value) -> Value:
    """The weight in float16, unless its numbers are too large or too small for that."""
    magnitude = np.abs(weight.real).max()
    if weight.dtype is not DType.FLOAT32 or not 2.0**-14 <= magnitude <= np.finfo(np.float16).max:
        return weight
    return constant(weight.real.astype(np.float16), name=weight.name)


def accumulator_grid(x: Quantization, weight: Quantization) -> Quantization:
    """That of an integer layer's bias."""
    return Quantization(
        DType.INT64 if x.dtype is DType.INT16 else DType.INT32, x.scale * weight.scales, axis=weight.axis
    )
