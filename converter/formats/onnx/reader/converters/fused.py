"""Layers that ONNX Runtime's optimizer has fused. They are taken apart, and our passes fuse what our ops can hold."""

from __future__ import annotations

from typing import Any

from pocketgraph.converter.formats.onnx.reader.builder import OnnxBuilder
from pocketgraph.converter.formats.onnx.reader.converters import dense, elementwise
from pocketgraph.converter.formats.onnx.reader.converters.convolution import convolve
from pocketgraph.converter.formats.onnx.reader.converters.quantization import dequantize
from pocketgraph.converter.formats.onnx.reader.table import Floats, Table
from pocketgraph.schema import ops
from pocketgraph.schema.errors import Error, quoted, require
from pocketgraph.schema.graph import Value
from pocketgraph.schema.types import DType

table = Table()


def _activated(b: OnnxBuilder, x: Value, name: str, parameters: Floats) -> Value:
    if name == "Clip":
        low, high = (b.scalar(bound, x) for bound in parameters)
        return elementwise.clip(b, x, low, high)
    if name == "HardSwish":
        return b.unary("hard_swish", x)
    if not name:
        return x
    require(name.lower() in elementwise.ACTIVATIONS, f"its activation {quoted(name)} is not supported")
    count, function = elementwise.ACTIVATIONS[name.lower()]
    keys = ("alpha", "gamma" if name == "Selu" else "beta")[:count]
    return function(b, x, **dict(zip(keys, parameters, strict=False)))


@table("com.microsoft.FusedConv", like=[convolve])
def fused_conv(
    b: OnnxBuilder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Floats = (),
    **attributes: Any,
) -> Value:
    return _activated(b, b.plus(convolve(b, x, weight, bias, **attributes), residual), activation, activation_params)


@table("com.microsoft.FusedGemm", like=[dense.gemm])
def fused_gemm(
    b: OnnxBuilder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> Value:
    parameters = tuple(p for p in (activation_alpha, activation_beta, activation_gamma) if p is not None)
    require(activation_alpha is not None or not parameters, "it lacks the attribute activation_alpha")
    return _activated(b, dense.gemm(b, x, weight, bias, **attributes), activation, parameters)


@table("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(
    b: OnnxBuilder,
    x: Value,
    y: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(operand: Value, swap: int, rows_first: int) -> Value:
        last = operand.type.rank - 1
        operand = b.move_axis(operand, 0, last - 1) if rows_first and last else operand
        return b.move_axis(operand, last, last - 1) if swap and last else operand

    return b.times(dense.matmul(b, arranged(x, transA, transBatchA), arranged(y, transB, transBatchB)), alpha)


@table("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(
    b: OnnxBuilder,
    tokens: Value,
    segments: Value | None,
    token_table: Value,
    position_table: Value,
    segment_table: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Value, Value, Value]:
    """The second output counts each row's tokens. `mask_index_type` says only whether anything should read it."""
    batch, length = tokens.shape
    placed = b(ops.Gather(), position_table, positions or b(ops.Arange(length)))
    total = b.plus(b(ops.Gather(), token_table, tokens), placed)
    if segments and segment_table:
        total = b.plus(total, b(ops.Gather(), segment_table, segments))
    seen = b.cast(b.compare("equal", mask, 1), DType.INT32) if mask else b.full((batch, 1), 0, tokens)
    return b(ops.LayerNorm(epsilon), total, scale, shift), b.reduce("sum", seen, [1], keep_dims=False), total


@table("com.microsoft.QEmbedLayerNormalization")
def quantized_embed_layer_norm(
    b: OnnxBuilder, tokens: Value, segments: Value | None, *inputs: Value | None, epsilon: float = 1e-12
) -> tuple[Value, Value, Value]:
    """The five parameters of the float op are followed by its mask, their scales and their zero points."""
    stored, mask, scales, zeros = inputs[:5], inputs[5], inputs[6:11], inputs[11:]
    words, positions, kinds, scale, shift = (
        x and step and dequantize(b, x, step, zero) for x, step, zero in zip(stored, scales, zeros, strict=True)
    )
    if not (words and positions and scale and shift):
        raise Error("it lacks a table, a parameter or a scale")
    return embed_layer_norm(b, tokens, segments, words, positions, kinds, scale, shift, mask, epsilon=epsilon)
