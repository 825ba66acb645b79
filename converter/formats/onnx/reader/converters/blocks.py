"""Weights in blocks of a few bits, as ONNX Runtime's weight-only quantizers write them."""

from __future__ import annotations

import numpy as np

from pocketgraph.converter.formats.onnx.reader.builder import OnnxBuilder
from pocketgraph.converter.formats.onnx.reader.converters.quantization import weight
from pocketgraph.converter.formats.onnx.reader.table import Table
from pocketgraph.schema import dims, ops
from pocketgraph.schema.builder import axis_of
from pocketgraph.schema.errors import require
from pocketgraph.schema.graph import Value, constant
from pocketgraph.schema.types import Array, DType, Quantization

table = Table()

_FP4 = np.array([0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4])
_NF4 = np.array(
    [
        [-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0],
        [0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1],
    ]
)
_CODEBOOKS = np.array([[*_FP4, *-_FP4], _NF4.ravel()], np.float32)
"""What the 16 codes of bitsandbytes stand for, by `quant_type`."""


def _unpacked(b: OnnxBuilder, packed: Value, bits: int, rows: tuple[int, ...]) -> Array:
    """The integers in each of `rows` of bytes, low bits first."""
    require(packed.dtype is DType.UINT8, "its weight and zero points must be uint8")
    require(bits in (2, 4, 8), f"it has {bits} bits; quantize to 2, 4 or 8")
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return np.asarray(b.array(packed, "weight")[..., None] >> shifts & (1 << bits) - 1).reshape(*rows, -1)


def _blocked(elements: Array, steps: Array, zero_points: Array, axis: int, size: int, bits: int, name: str) -> Value:
    """Unsigned `elements` as a weight. Our scales are positive: a negative one mirrors its block, and 0 clears it."""
    block, top = np.arange(elements.shape[axis]) // size, (1 << bits) - 1
    elements = np.where((steps == 0).take(block, axis), zero_points.take(block, axis), elements)
    elements = np.where((steps < 0).take(block, axis), top - elements, elements)
    zero_points = np.where(steps < 0, top - zero_points, zero_points)
    stated = Quantization(DType.UINT8, np.where(steps == 0, 1, np.abs(steps)), zero_points, axis, size)
    return weight(elements, stated, bits <= 4, name)


@table("com.microsoft.MatMulNBits")
def matmul_n_bits(
    b: OnnxBuilder,
    x: Value,
    packed: Value,
    scales: Value,
    zero: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    """`accuracy_level` only allows a runtime to be less exact."""
    require(not weight_prepacked, "its weight is packed for one GPU; quantize the model without prepacking")
    elements = _unpacked(b, packed, bits, (N,))[:, :K]
    steps = b.array(scales, "scales").reshape(N, int(dims.ceil_div(K, block_size)))
    if zero is None:
        zero_points = np.full(steps.shape, 1 << bits - 1)
    elif zero.dtype.is_float:
        zero_points = b.array(zero, "zero points").reshape(steps.shape)
    else:
        zero_points = _unpacked(b, zero, bits, (N,))[:, : steps.shape[1]]
    if groups is None and zero_points.dtype.kind != "f":
        matrix = _blocked(elements, steps, zero_points, 1, block_size, bits, packed.name)
    else:  # A quantized type holds neither scattered blocks nor fractional zero points.
        block = b.array(groups, "groups")[:K] if groups else np.arange(elements.shape[1]) // block_size
        matrix = constant((elements - zero_points[:, block].astype(np.float32)) * steps[:, block], name=packed.name)
    return b(ops.Linear(), x, matrix, *filter(None, [bias]))


@table("com.microsoft.GatherBlockQuantized")
def gather_blocks(
    b: OnnxBuilder,
    rows: Value,
    indices: Value,
    scales: Value,
    zero: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    steps, axis = b.array(scales, "scales"), axis_of(quantize_axis, rows.type.rank)
    require(block_size > 0, "its block size must be positive")
    if rows in b.four_bit:
        bits, shift = 4, 8 * (rows.dtype is DType.INT8)
        elements = rows.elements + shift
        zero_points = b.array(zero, "zero points") + shift if zero else np.full(steps.shape, shift)
    else:
        elements = _unpacked(b, rows, bits, rows.type.static_shape[:-1])
        zero_points = np.full(steps.shape, 1 << bits - 1)
        if zero is not None:
            zero_points = _unpacked(b, zero, bits, steps.shape[:-1])[..., : steps.shape[-1]]
    embeddings = _blocked(elements, steps, zero_points, axis, block_size, bits, rows.name)
    return b(ops.Gather(axis_of(gather_axis, rows.type.rank)), embeddings, indices)


@table("com.microsoft.MatMulBnb4")
def matmul_codebook(
    b: OnnxBuilder,
    x: Value,
    packed: Value,
    scales: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,
) -> Value:
    """The codes are not evenly spaced, so the weight becomes floats. Here the high bits of a byte come first."""
    require(quant_type in (0, 1) and block_size > 0, "its quant_type or block_size is not one of bitsandbytes'")
    codes = _unpacked(b, packed, 4, (packed.type.size,))[:, ::-1].ravel()[: N * K]
    elements = _CODEBOOKS[quant_type][codes] * b.array(scales, "scales")[np.arange(codes.size) // block_size]
    matrix = constant(elements.reshape(N, K), name=packed.name)
    return b(ops.Linear(), x, matrix if transB else b.transpose(matrix, (1, 0)))
