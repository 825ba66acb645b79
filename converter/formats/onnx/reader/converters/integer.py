"""Ops on quantized integers. Each is its float op between `dequantize` and `quantize`, which `pairs.py` folds again."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from pocketgraph.converter.formats.onnx.reader.builder import FoldingBuilder, axis_of
from pocketgraph.converter.formats.onnx.reader.converters import convolution, dense, movement, pooling, reduction
from pocketgraph.converter.formats.onnx.reader.converters.quantization import dequantize, quantize, weight
from pocketgraph.converter.formats.onnx.reader.table import Ints, Table
from pocketgraph.schema import dims, integer, ops
from pocketgraph.schema.errors import Error, require
from pocketgraph.schema.graph import Value
from pocketgraph.schema.types import Array, DType, Quantization

table = Table()


def _stored(b: FoldingBuilder, y: Value, scale: Value, zero: Value | None, like: Value) -> Value:
    return quantize(b, y, scale, zero or b.scalar(0, like))


def _bias(b: FoldingBuilder, bias: Value | None, x_scale: Value, weight_scale: Value) -> Value | None:
    scales = b.reshape(b.times(x_scale, weight_scale), (-1,))
    return bias and dequantize(b, bias, scales, axis=-1)


def _matrix(b: FoldingBuilder, x: Value, scale: Value, zero: Value | None, axis: int) -> Value:
    """An operand of a product, with a scale for all, or for each row (-2) or column (-1)."""
    if scale.type.rank <= 1:
        return dequantize(b, x, scale, zero, axis=axis)
    return b.times(_centred(b, x, zero, axis, DType.FLOAT32), scale)


def _centred(b: FoldingBuilder, x: Value, zero: Value | None, axis: int, dtype: DType) -> Value:
    if zero is not None and zero.type.rank == 1:
        zero = b.reshape(zero, ()) if zero.shape == (1,) else b.along(zero, axis_of(axis, x.type.rank), x.type.rank)
    return b.cast(x, dtype) if zero is None else b.binary("sub", b.cast(x, dtype), b.cast(zero, dtype))


@table("QLinearConv")
def qlinear_conv(
    b: FoldingBuilder,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    slides = convolution.conv_slides(x, w, auto_pad, dilations, kernel_shape, pads, strides)
    operands = dequantize(b, x, x_scale, x_zero), dequantize(b, w, w_scale, w_zero, axis=0)
    y = convolution.convolve(b, *operands, _bias(b, bias, x_scale, w_scale), slides, ops.Conv(groups=group))
    return quantize(b, y, y_scale, y_zero)


@table("ConvInteger")
def conv_integer(
    b: FoldingBuilder,
    x: Value,
    w: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    """In the narrowest float that holds every sum exactly."""
    slides = convolution.conv_slides(x, w, auto_pad, dilations, kernel_shape, pads, strides)
    dtype = DType.FLOAT32 if dims.product(w.shape[1:]) * 255 * 255 < 1 << 24 else DType.FLOAT64
    operands = _centred(b, x, x_zero, 1, dtype), _centred(b, w, w_zero, 0, dtype)
    return b.cast(convolution.convolve(b, *operands, None, slides, ops.Conv(groups=group)), DType.INT32)


@table("pocketgraph.DynamicConv")
def dynamic_conv(
    b: FoldingBuilder,
    x: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    slides = convolution.conv_slides(x, w, auto_pad, dilations, kernel_shape, pads, strides)
    w = dequantize(b, w, w_scale, w_zero, axis=0)
    return convolution.convolve(b, x, w, None, slides, ops.Conv(groups=group, dynamic=integer.is_weight(w)))


@table("QLinearMatMul")
def qlinear_matmul(
    b: FoldingBuilder,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    y = dense.matmul(b, _matrix(b, x, x_scale, x_zero, -2), _matrix(b, w, w_scale, w_zero, -1))
    return quantize(b, y, y_scale, y_zero)


@table("MatMulInteger")
def matmul_integer(
    b: FoldingBuilder, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None
) -> Value:
    return dense.matmul(b, _centred(b, x, x_zero, -2, DType.INT32), _centred(b, w, w_zero, -1, DType.INT32))


@table("com.microsoft.DynamicQuantizeMatMul")
def dynamic_matmul(
    b: FoldingBuilder, x: Value, w: Value, w_scale: Value, w_zero: Value | None = None, bias: Value | None = None
) -> Value:
    """Each row is quantized by its own range, where ONNX Runtime takes the whole tensor's."""
    w = b.transpose(_matrix(b, w, w_scale, w_zero, -1), (1, 0))
    return b(ops.Linear(dynamic=integer.is_weight(w)), x, w, *filter(None, [bias]))


@table("com.microsoft.MatMulNBits")
def matmul_n_bits(
    b: FoldingBuilder,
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
) -> Value:
    """`accuracy_level` only allows a runtime to be less exact."""
    require(bits in (4, 8) and groups is None, "only 4 or 8 bits in blocks of neighbours are supported")
    require(
        all(v is None or v.dtype is DType.UINT8 for v in (packed, zero)), "its weight and zero points must be uint8"
    )

    def unpacked(value: Value, count: int) -> Array:
        rows = b.array(value, "weight").reshape(N, -1)
        return (np.stack([rows & 15, rows >> 4], axis=-1).reshape(N, -1) if bits == 4 else rows)[:, :count]

    blocks = int(dims.ceil_div(K, block_size))
    steps = b.array(scales, "scales").reshape(N, blocks)
    zero_points = np.full(steps.shape, 1 << bits - 1) if zero is None else unpacked(zero, blocks)
    # Our scales are positive: a negative one mirrors its block, and one of 0 leaves only the zero point.
    top, signs = (1 << bits) - 1, np.repeat(np.sign(steps), block_size, axis=1)[:, :K]
    elements = np.where(signs == 0, np.repeat(zero_points, block_size, axis=1)[:, :K], unpacked(packed, K))
    elements, zero_points = (
        np.where(signs < 0, top - elements, elements),
        np.where(steps < 0, top - zero_points, zero_points),
    )
    stated = Quantization(DType.UINT8, np.where(steps == 0, 1, np.abs(steps)), zero_points, 1, block_size)
    return b(ops.Linear(), x, weight(elements, stated, bits == 4, packed.name), *filter(None, [bias]))


@table("com.microsoft.QGemm")
def qgemm(
    b: FoldingBuilder,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    bias: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    operands = dequantize(b, x, x_scale, x_zero), dequantize(b, w, w_scale, w_zero, axis=0 if transB else 1)
    bias = _bias(b, bias, x_scale, w_scale)
    y = dense.gemm(b, *operands, bias, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return y if y_scale is None else _stored(b, y, y_scale, y_zero, x)


def _qlinear_binary(
    op: ops.Op,
    b: FoldingBuilder,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    w: Value,
    w_scale: Value,
    w_zero: Value | None,
    y_scale: Value,
    y_zero: Value | None = None,
) -> Value:
    return _stored(b, b(op, dequantize(b, x, x_scale, x_zero), dequantize(b, w, w_scale, w_zero)), y_scale, y_zero, x)


table("com.microsoft.QLinearAdd")(partial(_qlinear_binary, ops.ADD))
table("com.microsoft.QLinearMul")(partial(_qlinear_binary, ops.MUL))


@table("com.microsoft.QLinearConcat")
def qlinear_concat(b: FoldingBuilder, y_scale: Value, y_zero: Value, *triples: Value, axis: int) -> Value:
    require(triples and len(triples) % 3 == 0, "each input needs a scale and a zero point")
    parts = [dequantize(b, *triples[i : i + 3]) for i in range(0, len(triples), 3)]
    return quantize(b, movement.concat(b, *parts, axis=axis), y_scale, y_zero)


def _between(b: FoldingBuilder, function: Callable[[Value], Value], x: Value, *scales: Value | None) -> Value:
    """A function of one input, given the input's scale and zero point and then the output's."""
    x_scale, x_zero, y_scale, y_zero = (*scales, None)[:4] if len(scales) in (3, 4) else (None,) * 4
    if x_scale is None or y_scale is None:
        raise Error("it needs the scales of its input and output")
    return _stored(b, function(dequantize(b, x, x_scale, x_zero)), y_scale, y_zero, x)


@table("com.microsoft.QLinearSigmoid")
def qlinear_sigmoid(b: FoldingBuilder, x: Value, *scales: Value | None) -> Value:
    return _between(b, partial(b.unary, "sigmoid"), x, *scales)


@table("com.microsoft.QLinearLeakyRelu")
def qlinear_leaky_relu(b: FoldingBuilder, x: Value, *scales: Value | None, alpha: float = 0.01) -> Value:
    return _between(b, partial(b, ops.LeakyRelu(alpha)), x, *scales)


@table("com.microsoft.QLinearSoftmax")
def qlinear_softmax(b: FoldingBuilder, x: Value, *scales: Value | None, axis: int = -1, opset: int) -> Value:
    b.opset = opset
    return _between(b, partial(reduction.softmax, b, axis=axis), x, *scales)


@table("com.microsoft.QLinearGlobalAveragePool")
def qlinear_global_average_pool(b: FoldingBuilder, x: Value, *scales: Value | None, channels_last: int = 0) -> Value:
    axes = range(1, x.type.rank - 1) if channels_last else range(2, x.type.rank)
    return _between(b, lambda real: b.reduce("mean", real, axes), x, *scales)


@table("com.microsoft.QLinearAveragePool")
def qlinear_average_pool(
    b: FoldingBuilder,
    x: Value,
    *scales: Value | None,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    require(not channels_last, "its form with the channels last is not supported")
    pool = partial(pooling.average_pool, b, kernel_shape=kernel_shape, auto_pad=auto_pad, pads=pads, strides=strides)
    return _between(b, partial(pool, ceil_mode=ceil_mode, count_include_pad=count_include_pad), x, *scales)
