"""Ops that rearrange elements, and ops that make tensors from sizes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import wraps
from itertools import accumulate

import numpy as np

from pocketgraph.converter.formats.arranging import tiled
from pocketgraph.converter.formats.tflite.reader import tensors
from pocketgraph.converter.formats.tflite.reader.call import Call, converts
from pocketgraph.converter.formats.tflite.reader.items import Complex, Item, Window
from pocketgraph.schema import dims, ops, selection
from pocketgraph.schema.builder import axis_of
from pocketgraph.schema.dims import Dim, Shape
from pocketgraph.schema.errors import require
from pocketgraph.schema.graph import Value


def also_complex(converter: Callable[[Call], Value]) -> Callable[[Call], Item]:
    """Move the real and the imaginary parts alike."""

    @wraps(converter)
    def convert(call: Call) -> Item:
        if not any(isinstance(item, Complex) for item in call.items):
            return converter(call)
        real = [item.real if isinstance(item, Complex) else item for item in call.items]
        imaginary = [item.imaginary if isinstance(item, Complex) else item for item in call.items]
        return Complex(converter(call.with_items(real)), converter(call.with_items(imaginary)))

    return convert


@converts("RESHAPE")
@also_complex
def reshape(call: Call) -> Value:
    if call.has(1) and call.operand(1).type.rank == 1:
        return call.reshape(call.operand(0), call.sizes(1))
    shape = call.option("new_shape", ())
    return call.reshape(call.operand(0), () if shape == (0,) else shape)  # Old files write a scalar's shape as [0].


@converts("SQUEEZE")
@also_complex
def squeeze(call: Call) -> Value:
    x = call.operand(0)
    axes = {axis_of(axis, x.type.rank) for axis in call.option("squeeze_dims", ())}
    if not axes:
        doubtful = ", ".join(str(size) for size in x.shape if size != 1 and dims.may_equal(size, 1))
        require(not doubtful, f"it drops every axis of size 1, and {doubtful} may be 1; fix that with --input-shape")
        axes = {axis for axis, size in enumerate(x.shape) if size == 1}
    return call.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


@converts("EXPAND_DIMS")
@also_complex
def expand_dims(call: Call) -> Value:
    return call.unsqueeze(call.operand(0), axis_of(call.integers(1, 1)[0], call.operand(0).type.rank + 1))


@converts("TRANSPOSE")
@also_complex
def transpose(call: Call) -> Value:
    x = call.operand(0)
    return call.transpose(x, [axis_of(axis, x.type.rank) for axis in call.integers(1)])


@converts("CONCATENATION")
@also_complex
def concatenation(call: Call) -> Value:
    if (spliced := _spliced(call)) is not None:
        return spliced
    joined = call.result(ops.Concat(axis_of(call.option("axis"), call.operand(0).type.rank)), *call.operands)
    return joined if call.clamp == ops.UNBOUNDED else call.result(ops.Clamp(call.clamp), joined)


def _spliced(call: Call) -> Value | None:
    """`concat(x[:i], part, x[i + len(part):])` is how TensorFlow's loops write to a list: an `UpdateSlice`."""
    match call.items:
        case [Window(x) as head, Value() as part, Window() as tail] if tail.source is x:
            axis = axis_of(call.option("axis"), x.type.rank)
            require(part.type.rank == x.type.rank, f"the shapes {x.shape} and {part.shape} cannot be joined")
            start, length = head.shape[axis], part.shape[axis]
            before = ops.Slice.along(x.shape, axis, 0, start)
            after = ops.Slice.along(x.shape, axis, start + length, x.shape[axis] - start - length)
            if all((cut.starts, cut.shape) == (op.starts, op.shape) for cut, op in ((head, before), (tail, after))):
                offset = call.shape_tensor(tuple(length if i == axis else 0 for i in range(x.type.rank)))
                return call(ops.UpdateSlice(), x, part, call(ops.SUB, tail.begin, call.cast(offset, tail.begin.dtype)))
    return None


@converts("PACK")
def pack(call: Call) -> Value:
    axis = axis_of(call.option("axis"), call.operand(0).type.rank + 1)
    return call.result(ops.Concat(axis), *(call.unsqueeze(x, axis) for x in call.operands))


def _parts(call: Call, x: Value, axis: int, lengths: Sequence[Dim]) -> list[Value]:
    require(dims.may_equal(sum(lengths), x.shape[axis]), f"an axis of {x.shape[axis]} cannot be cut into {lengths}")
    x = call.reshape(x, (*x.shape[:axis], sum(lengths), *x.shape[axis + 1 :]))  # A free size is checked once known.
    starts = accumulate(lengths, initial=0)
    return [call.slice(x, axis, start, length) for start, length in zip(starts, lengths, strict=False)]


@converts("UNPACK")
def unpack(call: Call) -> list[Value]:
    x = call.operand(0)
    axis = axis_of(call.option("axis"), x.type.rank)
    parts = _parts(call, x, axis, [1] * len(call.operator.outputs))
    return [call.reshape(part, x.shape[:axis] + x.shape[axis + 1 :]) for part in parts]


@converts("SPLIT")
def split(call: Call) -> list[Value]:
    x, count = call.operand(1), max(len(call.operator.outputs), 1)
    axis = axis_of(call.integers(0, 1)[0], x.type.rank)
    return _parts(call, x, axis, [x.shape[axis] // count] * count)


@converts("SPLIT_V")
def split_v(call: Call) -> list[Value]:
    x, lengths = call.operand(0), call.sizes(1, len(call.operator.outputs))
    axis = axis_of(call.integers(2, 1)[0], x.type.rank)
    rest = x.shape[axis] - sum(length for length in lengths if length != -1)
    return _parts(call, x, axis, [rest if length == -1 else length for length in lengths])


@converts("PAD", "PADV2", "MIRROR_PAD")
def pad(call: Call) -> Value:
    x = call.operand(0)
    amounts, mode = call.sizes(1, 2 * x.type.rank), ops.PadMode.CONSTANT
    if call.operator.code == "MIRROR_PAD":
        mode = ops.PadMode.SYMMETRIC if call.option("mode") else ops.PadMode.REFLECT
    return call(ops.Pad(amounts[::2], amounts[1::2], mode, call.parameter(2) if call.has(2) else 0.0), x)


@converts("TILE")
def tile(call: Call) -> Value:
    x = call.operand(0)
    return tiled(call, x, call.sizes(1, x.type.rank))


def _regrouped(call: Call, x: Value, split: Shape, permutation: Sequence[int], shape: Shape) -> Value:
    return call.reshape(call.transpose(call.reshape(x, split), permutation), shape)


@converts("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def depth_and_space(call: Call) -> Value:
    x, block = call.operand(0, 4), call.option("block_size")
    require(block >= 1, "its block size must be positive")
    n, h, w, c = x.shape
    if call.operator.code == "DEPTH_TO_SPACE":
        split, shape = (n * h, w, block, c // block), (n, h * block, w * block, c // (block * block))
    else:
        split, shape = (n * (h // block), block, w // block, block * c), (n, h // block, w // block, c * block * block)
    return _regrouped(call, x, split, (0, 2, 1, 3), shape)


def _blocks(call: Call) -> tuple[Value, tuple[int, ...], Shape]:
    x, blocks = call.operand(0), call.integers(1)
    require(0 < len(blocks) < x.type.rank and min(blocks) >= 1, f"its blocks {blocks} do not fit {x.shape}")
    return x, blocks, call.sizes(2, 2 * len(blocks))


@converts("SPACE_TO_BATCH_ND")
def space_to_batch(call: Call) -> Value:
    x, blocks, amounts = _blocks(call)
    count, rest = len(blocks), x.shape[1 + len(blocks) :]
    x = call(ops.Pad((0, *amounts[::2], *[0] * len(rest)), (0, *amounts[1::2], *[0] * len(rest))), x)
    outer = [size // block for size, block in zip(x.shape[1:], blocks, strict=False)]
    split = (x.shape[0], *(size for pair in zip(outer, blocks, strict=True) for size in pair), dims.product(rest))
    order = (*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count + 2, 2))
    return _regrouped(call, x, split, order, (x.shape[0] * math.prod(blocks), *outer, *rest))


@converts("BATCH_TO_SPACE_ND")
def batch_to_space(call: Call) -> Value:
    x, blocks, crops = _blocks(call)
    count, batch = len(blocks), x.shape[0] // math.prod(blocks)
    outer, rest = x.shape[1 : 1 + count], x.shape[1 + count :]
    order = (count, *(axis for i in range(count) for axis in (count + 1 + i, i)), 2 * count + 1)
    shape = (batch, *(size * block for size, block in zip(outer, blocks, strict=True)), *rest)
    x = _regrouped(call, x, (*blocks, batch, *outer, dims.product(rest)), order, shape)
    for i in range(count):
        x = call.slice(x, 1 + i, crops[2 * i], x.shape[1 + i] - crops[2 * i] - crops[2 * i + 1])
    return x


@converts("SHAPE")
def shape_of(call: Call) -> Value:
    item = call.item(0)
    x = item.real if isinstance(item, Complex) else call.operand(0)
    return call.cast(call.shape_tensor(x.shape), tensors.dtype_of(call.output()))


@converts("RANK")
def rank(call: Call) -> Value:
    return call.constant(np.int32(call.operand(0).type.rank))


@converts("BROADCAST_TO")
def broadcast_to(call: Call) -> Value:
    return call(ops.Broadcast(call.sizes(1)), call.operand(0))


@converts("BROADCAST_ARGS")
def broadcast_args(call: Call) -> Value:
    return call.cast(call.shape_tensor(ops.base.broadcast(call.sizes(0), call.sizes(1))), call.operand(0).dtype)


@converts("FILL")
def fill(call: Call) -> Value:
    return call(ops.Broadcast(call.sizes(0)), call.operand(1))


@converts("ZEROS_LIKE")
def zeros_like(call: Call) -> Value:
    return call.result(ops.Broadcast(call.operand(0).shape), call.scalar(0, call.operand(0)))


@converts("RANGE")
def range_(call: Call) -> Value:
    start, step = call.operand(0, 0), call.operand(2, 0)
    length: Dim
    if start.dtype.is_float and all(value.is_constant for value in call.operands):
        first, end, by = map(call.parameter, range(3))
        require(by and math.isfinite((end - first) / by), "its range has no end")
        length = math.ceil(np.float32(end - first) / np.float32(by))
    elif start.dtype.is_float or not all(call.are_sizes(call.indices(i) or ()) for i in range(3)):
        length = selection.range_length(call.scope, start, call.operand(1, 0), step)
    else:
        (low,), (high,), (stride,) = call.sizes(0), call.sizes(1, 1), call.integers(2)
        require(stride, "its step is zero")
        length = dims.ceil_div(high - low if stride > 0 else low - high, abs(stride))
    counts = call.cast(call(ops.Arange(dims.maximum(length, 0))), start.type.real.dtype)
    return call(ops.ADD, call(ops.MUL, counts, step), start)
