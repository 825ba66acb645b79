"""Ops on quantized integers. Each is its float op between `dequantize` and `quantize`, which `pairs.py` folds again."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from pocketgraph.converter.formats.onnx.reader.builder import OnnxBuilder
from pocketgraph.converter.formats.onnx.reader.converters import dense, movement, pooling, reduction
from pocketgraph.converter.formats.onnx.reader.converters.convolution import convolve
from pocketgraph.converter.formats.onnx.reader.converters.quantization import dequantize, quantize
from pocketgraph.converter.formats.onnx.reader.table import Table
from pocketgraph.schema import dims, integer, ops
from pocketgraph.schema.builder import axis_of
from pocketgraph.schema.errors import Error, require
from pocketgraph.schema.graph import Value
from pocketgraph.schema.types import DType

table = Table()


def _stored(b: OnnxBuilder, y: Value, scale: Value, zero: Value | None, like: Value) -> Value:
    return quantize(b, y, scale, zero or b.scalar(0, like))


def _bias(b: OnnxBuilder, bias: Value | None, x_scale: Value, weight_scale: Value) -> Value | None:
    scales = b.reshape(b.times(x_scale, weight_scale), (-1,))
    return bias and dequantize(b, bias, scales, axis=-1)


def _matrix(b: OnnxBuilder, x: Value, scale: Value, zero: Value | None, axis: int) -> Value:
    """An operand of a product, with a scale for all, or for each row (-2) or column (-1)."""
    if scale.type.rank <= 1:
        return dequantize(b, x, scale, zero, axis=axis)
    return b.times(_centred(b, x, zero, axis, DType.FLOAT32), scale)


def _centred(b: OnnxBuilder, x: Value, zero: Value | None, axis: int, dtype: DType) -> Value:
    if zero is not None and zero.type.rank == 1:
        zero = b.reshape(zero, ()) if zero.shape == (1,) else b.along(zero, axis_of(axis, x.type.rank), x.type.rank)
    return b.cast(x, dtype) if zero is None else b.binary("sub", b.cast(x, dtype), b.cast(zero, dtype))


@table("QLinearConv", "com.microsoft.QLinearConv", like=[convolve])
def qlinear_conv(
    b: OnnxBuilder,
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
    channels_last: int = 0,
    **attributes: Any,
) -> Value:
    w, bias = dequantize(b, w, w_scale, w_zero, axis=0), _bias(b, bias, x_scale, w_scale)
    layer = partial(convolve, b, weight=w, bias=bias, **attributes)
    return _between(b, _in_layout(b, layer, channels_last), x, x_scale, x_zero, y_scale, y_zero)


def _in_layout(b: OnnxBuilder, function: Callable[[Value], Value], channels_last: int) -> Callable[[Value], Value]:
    """A function of images with their channels first, for an op that may have them last."""

    def transposing(x: Value) -> Value:
        return b.move_axis(function(b.move_axis(x, x.type.rank - 1, 1)), 1, x.type.rank - 1)

    return transposing if channels_last else function


@table("ConvInteger", like=[convolve])
def conv_integer(
    b: OnnxBuilder, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, **attributes: Any
) -> Value:
    """In the narrowest float that holds every sum exactly."""
    dtype = DType.FLOAT32 if dims.product(w.shape[1:]) * 255 * 255 < 1 << 24 else DType.FLOAT64
    operands = _centred(b, x, x_zero, 1, dtype), _centred(b, w, w_zero, 0, dtype)
    return b.cast(convolve(b, *operands, **attributes), DType.INT32)


@table("pocketgraph.ConvInteger", like=[convolve])
def dynamic_conv(
    b: OnnxBuilder, x: Value, w: Value, w_scale: Value, w_zero: Value | None = None, **attributes: Any
) -> Value:
    w = dequantize(b, w, w_scale, w_zero, axis=0)
    return convolve(b, x, w, dynamic=integer.is_weight(w), **attributes)


@table("QLinearMatMul")
def qlinear_matmul(
    b: OnnxBuilder,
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
    b: OnnxBuilder, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None
) -> Value:
    return dense.matmul(b, _centred(b, x, x_zero, -2, DType.INT32), _centred(b, w, w_zero, -1, DType.INT32))


@table("com.microsoft.DynamicQuantizeMatMul", "pocketgraph.MatMulInteger")
def dynamic_matmul(
    b: OnnxBuilder, x: Value, w: Value, w_scale: Value, w_zero: Value | None = None, bias: Value | None = None
) -> Value:
    """Each row is quantized by its own range, where ONNX Runtime takes the whole tensor's."""
    w = _matrix(b, w, w_scale, w_zero, -1)
    if not w.is_constant or w.type.rank != 2:
        return b.plus(dense.matmul(b, x, w), bias)
    w = b.transpose(w, (1, 0))
    return b(ops.Linear(dynamic=integer.is_weight(w)), x, w, *filter(None, [bias]))


@table("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(
    b: OnnxBuilder,
    x: Value,
    w: Value,
    x_scale: Value,
    w_scale: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    if (source := b.dynamic.get((x, x_scale, x_zero))) is not None:
        return dynamic_matmul(b, source, w, w_scale, w_zero, bias)
    return b.plus(dense.matmul(b, _matrix(b, x, x_scale, x_zero, -2), _matrix(b, w, w_scale, w_zero, -1)), bias)


@table("com.microsoft.QGemm")
def qgemm(
    b: OnnxBuilder,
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
    b: OnnxBuilder,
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


@table("com.microsoft.QLinearWhere")
def qlinear_where(b: OnnxBuilder, condition: Value, *operands: Value) -> Value:
    """Two inputs, each with its scale and zero point, and then those of the output."""
    *inputs, scale, zero = operands
    require(len(inputs) == 6, "each input needs a scale and a zero point")
    return quantize(b, b.where(condition, dequantize(b, *inputs[:3]), dequantize(b, *inputs[3:])), scale, zero)


@table("com.microsoft.QLinearConcat")
def qlinear_concat(b: OnnxBuilder, y_scale: Value, y_zero: Value, *triples: Value, axis: int) -> Value:
    require(triples and len(triples) % 3 == 0, "each input needs a scale and a zero point")
    parts = [dequantize(b, *triples[i : i + 3]) for i in range(0, len(triples), 3)]
    return quantize(b, movement.concat(b, *parts, axis=axis), y_scale, y_zero)


def _between(b: OnnxBuilder, function: Callable[[Value], Value], x: Value, *scales: Value | None) -> Value:
    """A function of one input, given the input's scale and zero point and then the output's."""
    x_scale, x_zero, y_scale, y_zero = (*scales, None)[:4] if len(scales) in (3, 4) else (None,) * 4
    if x_scale is None or y_scale is None:
        raise Error("it needs the scales of its input and output")
    return _stored(b, function(dequantize(b, x, x_scale, x_zero)), y_scale, y_zero, x)


@table("com.microsoft.QLinearSigmoid")
def qlinear_sigmoid(b: OnnxBuilder, x: Value, *scales: Value | None) -> Value:
    return _between(b, partial(b.unary, "sigmoid"), x, *scales)


@table("com.microsoft.QLinearLeakyRelu")
def qlinear_leaky_relu(b: OnnxBuilder, x: Value, *scales: Value | None, alpha: float = 0.01) -> Value:
    return _between(b, partial(b, ops.LeakyRelu(alpha)), x, *scales)


@table("com.microsoft.QLinearSoftmax")
def qlinear_softmax(b: OnnxBuilder, x: Value, *scales: Value | None, axis: int = -1, opset: int) -> Value:
    b.opset = opset
    return _between(b, partial(reduction.softmax, b, axis=axis), x, *scales)


@table("com.microsoft.QLinearGlobalAveragePool")
def qlinear_global_average_pool(b: OnnxBuilder, x: Value, *scales: Value | None, channels_last: int = 0) -> Value:
    axes = range(1, x.type.rank - 1) if channels_last else range(2, x.type.rank)
    return _between(b, lambda real: b.reduce("mean", real, axes), x, *scales)


@table("com.microsoft.QLinearAveragePool", like=[pooling.average_pool, pooling.pool_slides])
def qlinear_average_pool(
    b: OnnxBuilder, x: Value, *scales: Value | None, channels_last: int = 0, **attributes: Any
) -> Value:
    return _between(b, _in_layout(b, partial(pooling.average_pool, b, **attributes), channels_last), x, *scales)


@table("com.microsoft.NhwcMaxPool", like=[pooling.pool_slides])
def channels_last_max_pool(b: OnnxBuilder, x: Value, **attributes: Any) -> Value:
    return _in_layout(b, lambda image: pooling.max_pool(b, image, **attributes)[0], channels_last=1)(x)
