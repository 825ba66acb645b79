"""Products of tensors that are known only at run time, attention, and recurrent layers."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from pocketgraph.delegates.cpu import schedule
from pocketgraph.delegates.cpu.abi import PG, TYPES, Struct
from pocketgraph.delegates.cpu.epilogues import steps_range
from pocketgraph.delegates.cpu.fusion import Layer
from pocketgraph.delegates.cpu.layers import Prepared
from pocketgraph.delegates.cpu.lowering import Lowering, constant, shape_of, single
from pocketgraph.delegates.cpu.rules.convolution import convolve
from pocketgraph.delegates.cpu.rules.elementwise import combine
from pocketgraph.delegates.cpu.schedule import Window
from pocketgraph.delegates.cpu.tensors import Sizes, Tensor, merge_axes
from pocketgraph.delegates.cpu.weights import pack_channels
from pocketgraph.schema import integer, ops
from pocketgraph.schema.graph import Node, Value
from pocketgraph.schema.types import DType, TensorType


def _strides(x: Tensor, batch: Sizes | None = None) -> Struct:
    outer, inner = (0, 0, *(x.strides[:-2] if batch is None else batch))[-2:]
    row, column = (stride if size > 1 else 1 for size, stride in zip(x.shape[-2:], x.strides[-2:], strict=True))
    return Struct("pg_strides", outer=outer, inner=inner, row=row, column=column)


def _forward(b: Lowering, x: Tensor) -> Tensor:
    return x if min(x.strides, default=0) >= 0 else b.dense(x)


def _in_rows(b: Lowering, x: Tensor) -> Tensor:
    """With contiguous rows."""
    return _forward(b, x) if x.strides[-1] == 1 or x.shape[-1] == 1 else b.dense(x)


def _result_for_reader(b: Lowering, value: Value, dtype: DType) -> Tensor:
    """A tensor that is laid out so that a transpose that follows, such as the merging of heads, moves nothing."""
    reader, shape = b.graph.sole_consumer(value), shape_of(value)
    if reader and isinstance(reader.op, ops.Transpose) and reader.op.permutation[-1] == len(shape) - 1:
        return Tensor.new(dtype, shape_of(reader.output)).transposed(reader.op.inverse.permutation)
    return Tensor.new(dtype, shape)


def _multiply(b: Lowering, out: Tensor, x: Tensor, y: Tensor, epilogue: Struct, scales: float = 0) -> None:
    """`x` and `y` hold floats, or pairs of int16 along their depth as int32."""
    batch, (rows, depth), columns = out.shape[:-2], x.shape[-2:], out.shape[-1]
    tensors = [t.broadcast(batch + t.shape[-2:]) for t in (out, x, y)]
    sizes, strides = merge_axes(batch, [t.strides[:-2] for t in tensors])
    if len(sizes) > 2:
        for i in range(sizes[0]):
            parts = [
                t.view(sizes[1:] + t.shape[-2:], s[1:] + t.strides[-2:], i * s[0])
                for t, s in zip(tensors, strides, strict=True)
            ]
            _multiply(b, parts[0], parts[1], parts[2], epilogue, scales)
        return
    real, kernels, count = x.dtype is DType.FLOAT32, b.target.kernels, math.prod(batch)
    cycles = depth * schedule.divide_up(columns, kernels.lanes) / 2
    lines = min(
        max(b.share(count * rows, cycles), schedule.TILE_ROWS), rows, max(b.target.cache_bytes // (8 * depth), 96)
    )
    chunk, block_rows = schedule.chunking(depth, lines, False, b.target)
    layer = Struct(
        "pg_layer", arithmetic=PG.FLOAT if real else PG.PAIRS, chunk=chunk, block_rows=block_rows, epilogue=epilogue
    )
    channels = pack_channels(kernels.columns, 1, kernels, scales=np.array([scales], np.float32))
    b.call(
        "matmul_float" if real else "matmul_integer", [out, x, y, channels], count * rows * cycles, layer=layer,
        split=schedule.Split(count, lines).struct, inner=sizes[-1], rows=rows, depth=depth, columns=columns,
        out=_strides(out, strides[0]), a=_strides(x, strides[1]), b=_strides(y, strides[2]),
    )  # fmt: skip


_PLAIN_FLOATS = Struct("pg_epilogue", type=PG.F32, low=-math.inf, high=math.inf)


def _swapped(x: Tensor) -> Tensor:
    rank = len(x.shape)
    return x.transposed([*range(rank - 2), rank - 1, rank - 2])


def _pairs(b: Lowering, x: Tensor, like: Value) -> Tensor:
    """The integers less their zero point, as int16, two to a word along the last axis."""
    x, depth = b.rescale(x, DType.INT16, integer.quantization(like).zero_point, 1), x.shape[-1]
    if depth % 2:
        even, last = Tensor.new(x.dtype, (*x.shape[:-1], depth + 1)), len(x.shape) - 1
        b.copy(x, even.along(last, 0, depth))
        b.copy(constant(np.zeros((), np.int16)).broadcast((*x.shape[:-1], 1)), even.along(last, depth, 1))
        x = even
    return x._replace(dtype=DType.INT32).reshaped((*x.shape[:-1], x.shape[-1] // 2))


def _is_integer_matmul(node: Node) -> bool:
    return all(map(integer.is_activation, node.inputs))


def decline_matmul(node: Node) -> str | None:
    if not _is_integer_matmul(node):
        return None if node.inputs[0].type.real.dtype is DType.FLOAT32 else "its elements are plain integers"
    if any(value.dtype.bits != 8 for value in node.inputs) or shape_of(node.inputs[0])[-1] * 255 * 255 >= 2**31:
        return "its sums may not fit in 32 bits"
    return "its integers are unsigned" if node.output.dtype is DType.UINT8 else None


def matmul(b: Lowering, node: Node) -> None:
    assert isinstance(node.op, ops.Matmul)
    first, second = node.inputs
    if not _is_integer_matmul(node):
        out, y = _result_for_reader(b, node.output, DType.FLOAT32), _forward(b, b.real(second))
        _multiply(b, out, _in_rows(b, b.real(first)), _swapped(y) if node.op.transpose_b else y, _PLAIN_FLOATS)
        return b.define_real(node.output, out)
    out, y = _result_for_reader(b, node.output, node.output.dtype), b.stored(second)
    x, y = _pairs(b, b.stored(first), first), _swapped(_pairs(b, y if node.op.transpose_b else _swapped(y), second))
    real = out.dtype is DType.FLOAT32
    epilogue = _PLAIN_FLOATS if real else Struct("pg_epilogue", type=TYPES[out.dtype], **steps_range(node.output))
    _multiply(b, out, x, y, epilogue, float(integer.product_multipliers(node)[0]))
    b.define(node.output, out)


def linear(b: Lowering, node: Node) -> None:
    """A linear layer whose weight or bias is computed."""
    assert isinstance(node.op, ops.Linear)
    x, weight, *bias = map(b.real, node.inputs)
    rows = math.prod(x.shape[:-1])
    out = Tensor.new(DType.FLOAT32, (rows, weight.shape[0]))
    _multiply(b, out, b.dense(x).reshaped((rows, x.shape[-1])), _swapped(_forward(b, weight)), _PLAIN_FLOATS)
    if bias or node.op.clamp != ops.UNBOUNDED:
        out = combine(b, PG.ADD, out, bias[0] if bias else constant(np.zeros((), np.float32)), node.op.clamp)
    b.define_real(node.output, out.reshaped(shape_of(node.output)))


def attention(b: Lowering, node: Node) -> None:
    assert isinstance(node.op, ops.Attention)
    query, key, value, *masks = map(b.real, node.inputs)
    query, key, value = _in_rows(b, query), _forward(b, key), _forward(b, value)
    (batch, heads, queries, depth), (keys, value_depth) = query.shape, value.shape[2:]
    out = _result_for_reader(b, node.output, DType.FLOAT32)
    mask = (
        (_in_rows(b, masks[0]) if masks[0].shape else masks[0]).broadcast((batch, heads, queries, keys))
        if masks
        else None
    )
    cycles = keys * ((depth + value_depth) / 2 + 12) / b.target.kernels.lanes
    lines = min(max(b.share(batch * heads * queries, cycles), schedule.TILE_ROWS), queries)
    b.call(
        "attention", [out, query, key, value, mask], batch * heads * queries * cycles,
        split=schedule.Split(batch * heads, lines).struct, heads=heads, queries=queries, keys=keys, depth=depth,
        value_depth=value_depth, out=_strides(out), query=_strides(query), key=_strides(key), value=_strides(value),
        mask=_strides(mask) if mask else Struct("pg_strides"), scale=single(node.op.scale), has_mask=mask is not None,
        causal=node.op.causal,
    )  # fmt: skip
    b.define_real(node.output, out)


def decline_recurrent(node: Node) -> str | None:
    if isinstance(node.op, ops.Gru) and not node.op.reset_after:
        return "its reset gate comes before the recurrent product"
    parameters = node.inputs[3 if isinstance(node.op, ops.Lstm) else 2 :]
    return None if all(value.is_constant for value in parameters) else "its weights are not constants"


def _float_layer(b: Lowering, name: str, rows: int, parameters: Sequence[Value]) -> Prepared:
    outputs, inputs = shape_of(parameters[0])
    x, out = (Value(name, TensorType(DType.FLOAT32, (rows, size))) for size in (inputs, outputs))
    return Prepared(b, Layer(Node(ops.Linear(), (x, *parameters), (out,), name)), 1, Window(rows, 1, rows, 1))


def recurrent(b: Lowering, node: Node) -> None:
    op = node.op
    assert isinstance(op, ops.Lstm | ops.Gru)
    has_cell = isinstance(op, ops.Lstm)
    x, hidden, *cell = (b.dense(b.real(value)) for value in node.inputs[: 2 + has_cell])
    weight_ih, weight_hh, bias_ih, *bias_hh = node.inputs[2 + has_cell :]
    (batch, length, _), (width, size) = x.shape, shape_of(weight_hh)
    projected = Tensor.new(DType.FLOAT32, (1, batch * length, 1, width))
    convolve(b, _float_layer(b, node.name, batch * length, [weight_ih, bias_ih]), x, projected)

    step = _float_layer(b, node.name, 1, [weight_hh, *bias_hh])
    results = [Tensor.new(DType.FLOAT32, shape_of(value)) for value in node.outputs]
    b.call(
        op.name, [results[0], projected, hidden, cell[0] if cell else None, *step.constants, *results[1:]],
        batch * length * step.product.cycles(b.target), layer=step.struct(1), batch=batch, length=length, size=size,
        reverse=op.reverse, clip=single(getattr(op, "cell_clip", 0)),
    )  # fmt: skip
    for value, result in zip(node.outputs, results, strict=True):
        b.define_real(value, result)
