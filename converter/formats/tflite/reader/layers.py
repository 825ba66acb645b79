"""Convolution, fully connected layers, pooling and resizing."""

from __future__ import annotations

import numpy as np

from pocketgraph.converter.formats.tflite import builtins
from pocketgraph.converter.formats.tflite.file import Padding, Type
from pocketgraph.converter.formats.tflite.reader.call import Call, converts
from pocketgraph.converter.formats.tflite.reader.items import Variant
from pocketgraph.schema import dims, integer, ops
from pocketgraph.schema.dims import Shape
from pocketgraph.schema.errors import require
from pocketgraph.schema.graph import Value, constant
from pocketgraph.schema.ops import spatial
from pocketgraph.schema.ops.spatial import Pair
from pocketgraph.schema.storage import transposed
from pocketgraph.schema.types import DType, Quantization


def _pair(call: Call, height: str, width: str, default: int = 0) -> Pair:
    pair = call.option(height, default), call.option(width, default)
    require(min(pair) >= 1, f"its {height} and {width} are {pair}; export the model again")
    return pair


def _strides(call: Call) -> Pair:
    return _pair(call, "stride_h", "stride_w")


def _padding(mode: int, image: Shape, window: Shape, strides: Pair, dilations: Pair = (1, 1)) -> spatial.Padding:
    require(mode in tuple(Padding), f"its kind of padding is {mode}; export the model again")
    if mode == Padding.VALID:
        return ops.NO_PADDING
    rows, columns = (ops.same_padding(image[1 + i], int(window[i]), strides[i], dilations[i]) for i in range(2))
    return *rows, *columns


def _scaled_bias(call: Call, bias: Value, x: Value, weight: Value) -> Value:
    """Kernels add an integer bias to the accumulator as it is, whatever scale the file gives it."""
    if not bias.dtype.is_integer:
        return call.reshape(bias, (-1,))
    require(integer.is_activation(x) and integer.is_weight(weight), "only integer layers take an integer bias")
    found = integer.quantization(weight)
    with np.errstate(over="ignore"):
        scales = np.maximum(integer.quantization(x).scale * found.scales, np.finfo(np.float32).smallest_subnormal)
    quantization = Quantization(bias.dtype, scales, 0, found.axis)
    require(dims.product(bias.shape) == weight.shape[0], f"its bias has shape {bias.shape}, unlike its weight")
    if bias.is_constant:
        return constant(bias.elements.ravel(), quantization, bias.name)
    return call(ops.Reinterpret(), call.reshape(bias, (-1,)), quantization=quantization)


def _operands(call: Call, x: Value, weight: Value, bias_position: int) -> list[Value]:
    bias = [_scaled_bias(call, call.operand(bias_position), x, weight)] if call.has(bias_position) else []
    return [x, weight, *bias]


def _is_hybrid(call: Call, weight: Value) -> bool:
    """Float activations meet a weight that no DEQUANTIZE has widened."""
    floats = call.declared(0).type is Type.FLOAT32 and call.declared(1).type is not Type.FLOAT32
    return floats and integer.is_weight(weight)


def stored_weight(call: Call, position: int, rank: int) -> Value:
    weight, tensor = call.operand(position, rank), call.declared(position)
    if tensor.type is Type.UINT8 and call.declared(0).type is Type.FLOAT32 and weight.is_constant and tensor.scaling:
        # The first hybrid models hold symmetric int8 weights in tensors that are declared uint8.
        signed = Quantization(DType.INT8, tensor.scaling.scales, 0, integer.quantization(weight).axis)
        return constant(weight.elements ^ np.int8(-128), signed, weight.name)
    return weight


def _convolve(call: Call, x: Value, weight: Value) -> Value:
    strides, dilations = _strides(call), _pair(call, "dilation_h_factor", "dilation_w_factor", 1)
    padding = _padding(call.option("padding"), x.shape, weight.shape[1:3], strides, dilations)
    groups = int(x.shape[3]) // max(int(weight.shape[3]), 1)
    op = ops.Conv(strides, padding, dilations, groups, call.clamp, _is_hybrid(call, weight))
    return call.result(op, *_operands(call, x, weight, 2))


@converts("CONV_2D")
def conv(call: Call) -> Value:
    return _convolve(call, call.operand(0, 4), stored_weight(call, 1, 4))


@converts("DEPTHWISE_CONV_2D")
def depthwise_conv(call: Call) -> Value:
    weight, turn = stored_weight(call, 1, 4), ops.Transpose((3, 1, 2, 0))
    return _convolve(call, call.operand(0, 4), transposed(weight, turn) if weight.is_constant else call(turn, weight))


def _crop(mode: int, x: Value, weight: Value, size: Shape, strides: Pair) -> spatial.Padding:
    """A transposed convolution undoes the padding that a convolution from its output to its input would have."""
    before = _padding(mode, (1, *size), weight.shape[1:3], strides)[::2]
    full = [(x.shape[1 + i] - 1) * strides[i] + weight.shape[1 + i] for i in range(2)]
    return before[0], full[0] - size[0] - before[0], before[1], full[1] - size[1] - before[1]


@converts("TRANSPOSE_CONV")
def transpose_conv(call: Call) -> Value:
    weight, x, strides = call.operand(1, 4), call.operand(2, 4), _strides(call)
    crop = _crop(call.option("padding"), x, weight, call.sizes(0, 4)[1:3], strides)
    return call.result(ops.ConvTranspose(strides, crop, clamp=call.clamp), *_operands(call, x, weight, 3))


@converts("CONV_3D")
def conv_3d(call: Call) -> Value:
    """The frames under the window are laid side by side as channels, which leaves a convolution in two dimensions."""
    x, weight = call.operand(0, 5), call.operand(1, 5)
    taps, height, width, _, outputs = weight.type.static_shape
    stride, dilation = call.option("stride_d"), call.option("dilation_d_factor", 1)
    require(min(taps, stride, dilation) >= 1, "its window, strides and dilations must be positive")
    if call.option("padding") == Padding.SAME:
        x = call.pad(x, 1, *ops.same_padding(x.shape[1], taps, stride, dilation))
    batch, frames = x.shape[0], (x.shape[1] - (taps - 1) * dilation - 1) // stride + 1
    x = call(ops.Concat(4), *(call.slice(x, 1, tap * dilation, frames, stride) for tap in range(taps)))
    weight = call.reshape(call.transpose(weight, (4, 1, 2, 0, 3)), (outputs, height, width, -1))
    y = _convolve(call, call.reshape(x, (batch * frames, *x.shape[2:])), weight)
    return call.reshape(y, (batch, frames, *y.shape[1:]))


@converts("FULLY_CONNECTED")
def fully_connected(call: Call) -> Value:
    if call.option("weights_format"):
        raise Variant("with shuffled weights")
    x, weight = call.operand(0), stored_weight(call, 1, 2)
    if not call.option("keep_num_dims"):
        x = call.reshape(x, (-1, weight.shape[1]))
    return call.result(ops.Linear(call.clamp, _is_hybrid(call, weight)), *_operands(call, x, weight, 2))


@converts("BATCH_MATMUL")
def batch_matmul(call: Call) -> Value:
    def swapped(x: Value) -> Value:
        return call.move_axis(x, x.type.rank - 1, x.type.rank - 2)

    a, b, transpose_b = call.operand(0), call.operand(1), bool(call.option("adj_y"))
    require(min(a.type.rank, b.type.rank) >= 2, "its inputs need at least 2 axes")
    a = swapped(a) if call.option("adj_x") else a
    if call.output().type is Type.INT32 and a.dtype is b.dtype is DType.INT8:
        raise Variant("with int32 sums for its output")
    if b.is_constant and b.type.rank == 2:
        weight = b if transpose_b else swapped(b)
        return call.result(ops.Linear(dynamic=_is_hybrid(call, weight)), a, weight)
    return call.result(ops.Matmul(transpose_b), a, b)


@converts("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D")
def pool(call: Call) -> Value:
    x, window, strides = call.operand(0, 4), _pair(call, "filter_height", "filter_width"), _strides(call)
    geometry = window, strides, _padding(call.option("padding"), x.shape, window, strides)
    if call.operator.code == "MAX_POOL_2D":
        y = call(ops.MaxPool(*geometry), x)
    elif call.operator.code == "AVERAGE_POOL_2D":
        y = call.result(ops.AveragePool(*geometry), x)
    else:
        y = call.result(ops.Unary(ops.UnaryKind.SQRT), call(ops.AveragePool(*geometry), call(ops.MUL, x, x)))
    return y if call.clamp == ops.UNBOUNDED else call(ops.Clamp(call.clamp), y, quantization=y.quantization)


@converts("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def resize(call: Call) -> Value:
    corners, centres = call.option("align_corners"), call.option("half_pixel_centers")
    if corners and centres:
        raise Variant("with both aligned corners and half-pixel centres")
    height, width = call.sizes(1, 2)
    kinds = ops.Coordinates
    coordinates = kinds.ALIGN_CORNERS if corners else kinds.HALF_PIXEL if centres else kinds.ASYMMETRIC
    x = call.operand(0)
    if call.operator.code == "RESIZE_NEAREST_NEIGHBOR":
        nearest = builtins.NEAREST[coordinates]
        return call(ops.Resize((height, width), ops.Interpolation.NEAREST, coordinates, nearest), x)
    op = ops.Resize((height, width), ops.Interpolation.LINEAR, coordinates)
    if x.quantization is None and x.dtype in (DType.UINT8, DType.INT8, DType.INT16):  # Such as a camera's pixels.
        return call(ops.Reinterpret(), call(op, call(ops.Reinterpret(), x, quantization=Quantization(x.dtype, 1.0))))
    return call(op, x)
