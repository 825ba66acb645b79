"""Convolution, fully connected layers and matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pocketgraph.converter.formats.tflite.file import ABSENT, Blocks, Padding
from pocketgraph.converter.formats.tflite.quantization import in_type
from pocketgraph.converter.formats.tflite.writer.elementwise import fused
from pocketgraph.converter.formats.tflite.writer.emitter import Emitter, Inexpressible, always, writes
from pocketgraph.converter.formats.tflite.writer.spatial import padded
from pocketgraph.converter.formats.tflite.writer.storage import is_activation, one_type
from pocketgraph.schema import dims, integer, ops
from pocketgraph.schema.graph import Node, Value, constant
from pocketgraph.schema.ops.base import broadcast
from pocketgraph.schema.storage import transposed
from pocketgraph.schema.types import Array, DType, Quantization, TensorType

_BLOCK_MULTIPLE = 32
_LEAST_FACTOR = 2.0**-10
"""A bias is not divided by less, so that it stays in the range of a GPU's float16."""
_MOST_MULTIPLIER = 256
"""XNNPACK refuses a layer that scales its accumulator by this much."""


def _is_integer(node: Node) -> bool:
    """Whether TFLite has an integer kernel for the layer. Only uint8 ones take a weight with a zero point."""
    x, weight = node.inputs[:2]
    if not (integer.is_integer_layer(node) and is_activation(x) and is_activation(node.output)):
        return False
    found = integer.quantization(weight)
    if x.dtype is not node.output.dtype or not all(value.is_constant for value in node.inputs[1:]):
        return False
    if integer.product_multipliers(node).max() >= _MOST_MULTIPLIER:
        return False
    if found.symmetric and x.dtype is not DType.UINT8 and weight.dtype is not DType.UINT8:
        return True
    return x.dtype.bits == weight.dtype.bits == 8 and found.per_tensor


def _is_dynamic(node: Node) -> bool:
    weight = node.inputs[1]
    if not node.op.dynamic or not weight.is_constant:
        return False
    return weight.dtype is not DType.UINT8 and integer.is_weight(weight) and integer.quantization(weight).symmetric


def _has_blocks(node: Node) -> bool:
    """Whether it is the one layer that TFLite runs on int4 blocks: with float16 scales, and activations in int8."""
    weight, found = node.inputs[1], node.inputs[1].quantization
    if not isinstance(node.op, ops.Linear) or found is None or not found.block_size or weight.dtype is not DType.INT4:
        return False
    tiled = found.axis == 1 and found.block_size % _BLOCK_MULTIPLE == 0 and weight.shape[1] % found.block_size == 0
    return tiled and found.symmetric and bool(found.scales.max() <= np.finfo(np.float16).max)


def _held_back(bias: Array, weight: Value, dtype: DType) -> Array:
    """LiteRT's sums wrap, so a bias must leave room for the products. A dead channel's may lie at the very limit."""
    products = 255 * np.abs(integer.centred(weight, weight.elements, np.int16)).reshape(len(bias), -1).sum(1, np.int64)
    limit = np.maximum(dtype.range[1] - products, dtype.range[1] // 2)
    return np.asarray(np.clip(bias, -limit, limit))


def _operands(w: Emitter, node: Node) -> tuple[Value, Value, Value, TensorType]:
    """The input, weight, bias and output type as a kernel takes them, but that a float layer's weight may be small.

    There always is a bias, since older runtimes need one.
    """
    x, weight, *bias = node.inputs
    count = int(weight.shape[0])
    if (_is_integer(node) or _is_dynamic(node)) and weight.dtype is DType.INT4:
        found = integer.quantization(weight)
        weight = constant(weight.elements, Quantization(DType.INT8, found.scales, 0, found.axis), weight.name)
    if not _is_integer(node):
        addend = w.widened(bias[0]) if bias else constant(np.zeros(count, np.float32))
        return w.widened(x), weight, addend, node.output.type.real
    found, output = integer.quantization(weight), node.output.type
    if not found.symmetric or DType.UINT8 in (x.dtype, weight.dtype):
        x, weight = (w.quantized(value, in_type(integer.quantization(value), DType.UINT8)) for value in (x, weight))
        output = output.quantized(in_type(integer.quantization(node.output), DType.UINT8))
    dtype = DType.INT64 if x.dtype is DType.INT16 else DType.INT32
    scales = np.maximum(integer.quantization(x).scale * found.scales, np.finfo(np.float32).smallest_subnormal)
    sums = _held_back(bias[0].elements, weight, dtype) if bias else np.zeros(count, np.int64)
    return x, weight, constant(sums, Quantization(dtype, scales, 0, found.axis), bias[0].name if bias else ""), output


def _weight(w: Emitter, node: Node, weight: Value) -> Value:
    return weight if _is_integer(node) or _is_dynamic(node) else w.widened(weight)


def _finished(w: Emitter, node: Node, y: Value, clamp: ops.Bounds) -> Value:
    return w.quantized(w(ops.Clamp(clamp), y, quantization=y.quantization), node.output.quantization)


def _scaled_after(w: Emitter, op: ops.Weighted, node: Node) -> Value | None:
    """A layer on floats whose weight has a scale for each channel, as the layer with one scale and then a MUL.

    With several scales, DEQUANTIZE is of version 5 and the hybrid FULLY_CONNECTED of 12. LiteRT's GPU delegate takes
    neither, and tflite-micro's DEQUANTIZE would read only the first scale.
    """
    x, weight, *bias = node.inputs
    found = weight.quantization
    if found is None or found.per_tensor or not found.symmetric or not integer.is_weight(weight) or _is_integer(node):
        return None
    if not weight.is_constant or weight.dtype is DType.UINT8:
        return None
    widest = Quantization(DType.INT8, found.scales.max())
    factors = found.scales / widest.scale
    inside = bool(bias) and bias[0].is_constant and factors.min() > _LEAST_FACTOR
    operands = [w.widened(x), w.once(("one scale", weight), lambda: constant(weight.elements, widest, weight.name))]
    y = w(op.changed(clamp=ops.UNBOUNDED), *operands, *([constant(bias[0].real / factors)] if inside else []))
    if inside or not bias:
        y = w(ops.Binary(ops.BinaryKind.MUL, op.clamp), y, constant(factors))
    else:
        y = w(ops.Binary(ops.BinaryKind.ADD, op.clamp), w(ops.MUL, y, constant(factors)), bias[0])
    return w.quantized(y, node.output.quantization)


def _per_channel(weight: Value) -> Value:
    """Hybrid convolutions with one scale quantize their input symmetrically, and some are missing altogether."""
    found = integer.quantization(weight)
    scales = np.broadcast_to(found.scales, weight.type.static_shape[:1])
    return constant(weight.elements, Quantization(found.dtype, scales, 0, 0), weight.name)


@writes(ops.Conv, narrow=always)
def conv(w: Emitter, op: ops.Conv, node: Node) -> Value:
    x, weight, bias, type = _operands(w, node)
    depthwise = op.groups > 1 and weight.shape[3] == 1
    if _is_dynamic(node):
        weight = _per_channel(weight)
    elif depthwise and weight.is_constant and weight.dtype is DType.INT8 and not _is_integer(node):
        weight = constant(weight.real, name=weight.name)  # It is small, and a MUL would take as long as the layer.
    elif scaled := _scaled_after(w, op, node):
        return scaled
    x, padding = padded(w, x, type.shape, dims.static(weight.shape[1:3]), op.strides, op.dilations, op.padding)
    activation, clamp = fused(op.clamp)
    options = {
        "padding": padding,
        "stride_h": op.strides[0],
        "stride_w": op.strides[1],
        "dilation_h_factor": op.dilations[0],
        "dilation_w_factor": op.dilations[1],
        "fused_activation_function": activation,
    }
    code = "CONV_2D"
    if depthwise:
        code, options["depth_multiplier"] = "DEPTHWISE_CONV_2D", int(weight.shape[0]) // op.groups
        turn = ops.Transpose((3, 1, 2, 0))
        weight = transposed(weight, turn) if weight.is_constant else w(turn, weight)
    return _finished(w, node, w.builtin(code, [x, _weight(w, node, weight), bias], type, **options), clamp)


def _plain_filter(op: ops.ConvTranspose, weight: Value) -> Value:
    """The weight with zeros between its dilated taps and between its groups: TRANSPOSE_CONV knows neither."""
    if op.groups == 1 and op.dilations == (1, 1):
        return weight
    if not weight.is_constant:
        raise Inexpressible("with groups or dilation, and a weight that is computed")
    found = weight.quantization
    if found is not None and (not found.symmetric or not integer.is_weight(weight)) and not found.per_tensor:
        return _plain_filter(op, constant(weight.real, name=weight.name))
    outputs, height, width, depth = weight.type.static_shape
    (down, across), share = op.dilations, outputs // op.groups
    shape = outputs, (height - 1) * down + 1, (width - 1) * across + 1, depth * op.groups
    dense = np.full(shape, 0 if found is None else found.zero_points.flat[0], weight.dtype.numpy)
    for group in range(op.groups):
        rows = slice(group * share, (group + 1) * share)
        dense[rows, ::down, ::across, group * depth : (group + 1) * depth] = weight.elements[rows]
    return constant(dense, found, weight.name)


@writes(ops.ConvTranspose, narrow=always)
def conv_transpose(w: Emitter, op: ops.ConvTranspose, node: Node) -> Value:
    """TFLite crops as "same" padding would or not at all, so any other crop is a slice of the full result.

    The activation is an op of its own. Fused, it needs version 4, which LiteRT's GPU delegate does not take.
    """
    if scaled := _scaled_after(w, op, node):
        return scaled
    x, weight, bias, type = _operands(w, node)
    weight, strides = _plain_filter(op, weight), op.strides
    window, size = dims.static(weight.shape[1:3]), type.shape[1:3]
    same = all(
        dims.ceil_div(size[i], strides[i]) == x.shape[1 + i]
        and ops.same_padding(size[i], window[i], strides[i])[0] == op.crop[2 * i]
        for i in range(2)
    )
    starts: Sequence[dims.Dim] = (0, 0)
    if not same:
        extra = [dims.ceil_div(dims.maximum(-amount, 0), strides[i // 2]) for i, amount in enumerate(op.crop)]
        x = w(ops.Pad((0, *extra[::2], 0), (0, *extra[1::2], 0)), x)
        starts = [op.crop[2 * i] + extra[2 * i] * strides[i] for i in range(2)]
        size = tuple((x.shape[1 + i] - 1) * strides[i] + window[i] for i in range(2))
    shape = (type.shape[0], *size, type.shape[3])
    y = w.builtin(
        "TRANSPOSE_CONV",
        [w.vector(shape), _weight(w, node, weight), x, *([bias] if len(node.inputs) == 3 else [])],
        type.with_shape(shape),
        padding=Padding.SAME if same else Padding.VALID,
        stride_h=strides[0],
        stride_w=strides[1],
    )
    return _finished(w, node, w(ops.Slice((0, *starts, 0), type.shape, (1,) * 4), y), op.clamp)


def _block_weight(w: Emitter, weight: Value) -> Value:
    found = integer.quantization(weight)
    scales = constant(np.maximum(found.scales, np.finfo(np.float16).smallest_subnormal).astype(np.float16))
    blocks = Blocks(w.index_of(scales), ABSENT, found.block_size)
    return w.once(("blocks", weight), lambda: w.declare(replace(weight), scaling=None, blocks=blocks))


@writes(ops.Linear, narrow=always)
def linear(w: Emitter, op: ops.Linear, node: Node) -> Value:
    if scaled := _scaled_after(w, op, node):
        return scaled
    x, weight, bias, type = _operands(w, node)
    activation, clamp = fused(op.clamp)
    if x.dtype is DType.INT16 and x.type.rank != 2:  # Older int16 kernels misread an output of any other rank.
        rows = dims.product(x.shape[:-1])
        x, type = w.reshape(x, (rows, x.shape[-1])), type.with_shape((rows, type.shape[-1]))
    y = w.builtin(
        "FULLY_CONNECTED",
        [x, _block_weight(w, weight) if _has_blocks(node) else _weight(w, node, weight), bias],
        type,
        fused_activation_function=activation,
        keep_num_dims=x.type.rank != 2,
        asymmetric_quantize_inputs=_is_dynamic(node) or _has_blocks(node),
    )
    return w.reshape(_finished(w, node, y, clamp), node.output.shape)


@writes(ops.Matmul, narrow=lambda w, node: one_type(w, node) and node.output.dtype is not DType.UINT8)
def matmul(w: Emitter, op: ops.Matmul, node: Node) -> Value:
    a, b = node.inputs
    if a.type.real.dtype.is_integer:
        columns = b if op.transpose_b else w.move_axis(b, b.type.rank - 1, b.type.rank - 2)
        products = w(ops.MUL, w.unsqueeze(a, a.type.rank - 1), w.unsqueeze(columns, b.type.rank - 2))
        return w.reduce("sum", products, [products.type.rank - 1], keep_dims=False)
    if node.output.type.rank > 5:
        batch = broadcast(a.shape[:-2], b.shape[:-2])
        a, b = (w.reshape(w(ops.Broadcast(batch + x.shape[-2:]), x), (-1, *x.shape[-2:])) for x in (a, b))
        return w.reshape(w(op, a, b, quantization=node.output.quantization), node.output.shape)
    return w.builtin("BATCH_MATMUL", [a, b], node.output.type, adj_y=op.transpose_b)
