"""MediaPipe's custom ops. Their options are C structs of int32, which open with the padding and the strides."""

from __future__ import annotations

import struct

from pocketgraph.converter.formats.tflite.reader.call import Call, converts
from pocketgraph.converter.formats.tflite.reader.items import Variant
from pocketgraph.schema import dims, ops
from pocketgraph.schema.dims import Dim
from pocketgraph.schema.errors import require
from pocketgraph.schema.graph import Value
from pocketgraph.schema.types import DType

_SAME = 1


def _options(call: Call, count: int) -> tuple[int, ...]:
    options = call.operator.custom_options or b""
    require(len(options) >= 4 * count, "its options are cut short; export the model again")
    numbers = struct.unpack_from(f"<{count}i", options)
    require(min(numbers[1:]) >= 1, "its strides and window must be positive")
    return numbers


@converts("Convolution2DTransposeBias")
def transpose_conv(call: Call) -> Value:
    x, weight, (mode, across, down) = call.operand(0, 4), call.operand(1, 4), _options(call, 3)

    def crop(axis: int, stride: int) -> tuple[Dim, Dim]:
        total = dims.maximum(weight.shape[axis] - (x.shape[axis] - 1) % stride - 1, 0) if mode == _SAME else 0
        return total // 2, total - total // 2

    return call(ops.ConvTranspose((down, across), (*crop(1, down), *crop(2, across))), x, weight, call.operand(2))


def _tile(call: Call) -> tuple[int, int]:
    _, across, down, width, height = _options(call, 5)
    if (down, across) != (height, width):
        raise Variant("with a window unlike its strides")
    return height, width


@converts("MaxPoolingWithArgmax2D")
def max_pool_with_positions(call: Call) -> list[Value]:
    """The second output is each maximum's place within its window, row by row, as a float."""
    x, (height, width) = call.operand(0, 4), _tile(call)
    batch, rows, columns, channels = x.shape[0], x.shape[1] // height, x.shape[2] // width, x.shape[3]
    if (rows * height, columns * width) != x.shape[1:3]:
        raise Variant("on an image that its windows do not tile")
    tiles = call.transpose(call.reshape(x, (batch * rows, height, columns, width * channels)), (0, 2, 1, 3))
    tiles = call.reshape(tiles, (batch, rows, columns, height * width, channels))
    places = call.cast(call(ops.ArgReduce(ops.ArgKind.ARGMAX, 3), tiles), DType.FLOAT32)
    return [call(ops.MaxPool((height, width), (height, width)), x), places]


@converts("MaxUnpooling2D")
def max_unpool(call: Call) -> Value:
    x, (height, width) = call.operand(0, 4), _tile(call)
    batch, rows, columns, channels = x.shape
    spread = batch * rows, 1, columns, 1, channels
    places = call.reshape(call.cast(call.operand(1, 4), DType.INT64), spread)
    own = call.reshape(call(ops.Arange(height * width)), (height, 1, width, 1))
    chosen = call(ops.Compare(ops.CompareKind.EQUAL), places, own)
    tiles = call(ops.Where(), chosen, call.reshape(x, spread), call.scalar(0, x))
    return call.reshape(tiles, (batch, rows * height, columns * width, channels))
