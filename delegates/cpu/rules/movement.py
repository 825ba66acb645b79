"""Ops that only move data. They move the stored elements where input and output are stored alike."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from pocketgraph.delegates.cpu.abi import PG, TYPES
from pocketgraph.delegates.cpu.lowering import Lowering, constant, shape_of, stored_alike
from pocketgraph.delegates.cpu.rules.elementwise import combine
from pocketgraph.delegates.cpu.tensors import Sizes, Tensor
from pocketgraph.schema import dims, ops
from pocketgraph.schema.graph import Node, Value
from pocketgraph.schema.integer import quantization
from pocketgraph.schema.types import DType


def as_output(b: Lowering, value: Value, node: Node) -> Tensor:
    """An input, stored as the node's output is."""
    if stored_alike(value, node.output):
        return b.stored(value)
    return b.real(value) if node.output.quantization is None else b.narrowed(b.real(value), node.output)


def _view(change: Callable[[Lowering, Node, Tensor], Tensor]) -> Callable[[Lowering, Node], None]:
    return lambda b, node: b.define(node.output, change(b, node, as_output(b, node.inputs[0], node)))


@_view
def reshape(b: Lowering, node: Node, x: Tensor) -> Tensor:
    return x.try_reshape(shape_of(node.output)) or b.dense(x).reshaped(shape_of(node.output))


@_view
def transpose(b: Lowering, node: Node, x: Tensor) -> Tensor:
    assert isinstance(node.op, ops.Transpose)
    return x.transposed(node.op.permutation)


@_view
def broadcast(b: Lowering, node: Node, x: Tensor) -> Tensor:
    return x.broadcast(shape_of(node.output))


@_view
def slice_(b: Lowering, node: Node, x: Tensor) -> Tensor:
    assert isinstance(node.op, ops.Slice)
    return x.sliced(dims.static(node.op.starts), shape_of(node.output), node.op.steps)


def concat(b: Lowering, node: Node) -> None:
    assert isinstance(node.op, ops.Concat)
    axis, start, out = node.op.axis, 0, b.once(node, lambda: b.result(node.output))
    for value in node.inputs:
        if length := shape_of(value)[axis]:
            b.copy(as_output(b, value, node), out.along(axis, start, length))
            start += length


def take(b: Lowering, x: Tensor, axis: int, indices: Tensor, depth: int = 1) -> Tensor:
    """Each `depth` indices pick from as many axes. The result has one axis in place of those."""
    x, indices = b.dense(x), b.dense(indices)
    outer, count, inner = x.shape[:axis], indices.size // depth, x.shape[axis + depth :]
    out, run = Tensor.new(x.dtype, (*outer, count, *inner)), math.prod(inner) * x.itemsize
    rows, cycles = math.prod(outer) * count, 8 + run / 8
    b.call(
        "gather", [out, x, indices], rows * cycles, outer=math.prod(outer), count=count, depth=depth,
        sizes=x.shape[axis : axis + depth], bytes=run, index_type=TYPES[indices.dtype], share=b.share(rows, cycles),
    )  # fmt: skip
    return out


def pad(b: Lowering, node: Node) -> None:
    op, x = node.op, as_output(b, node.inputs[0], node)
    assert isinstance(op, ops.Pad)
    amounts = list(zip(dims.static(op.before), dims.static(op.after), strict=True))
    if op.mode is not ops.PadMode.CONSTANT:
        for axis, widths in enumerate(amounts):
            if any(widths):
                sources = np.pad(np.arange(x.shape[axis], dtype=np.int32), widths, op.mode.value)  # type: ignore[call-overload]
                x = take(b, x, axis, constant(sources))
        return b.define(node.output, x)
    found, rest = node.output.quantization, b.result(node.output)
    with np.errstate(over="ignore"):
        fill = constant(np.asarray(op.value).astype(x.dtype.numpy) if found is None else found.quantize(op.value))
    for axis, (before, after) in enumerate(amounts):
        for border in rest.along(axis, 0, before), rest.along(axis, before + x.shape[axis], after):
            b.copy(fill.broadcast(border.shape), border)
        rest = rest.along(axis, before, x.shape[axis])
    b.copy(x, rest)


def _has_row_scales(table: Value, axis: int) -> bool:
    """Whether rows of a quantized table can be gathered and then widened, with a scale for each row or each block."""
    found, shape = table.quantization, shape_of(table)
    if (
        found is None
        or table.data is None
        or axis != 0
        or len(shape) != 2
        or table.dtype not in (DType.INT4, DType.INT8)
    ):
        return False
    by_row = found.axis == 1 and shape[1] % found.block_size == 0 if found.block_size else found.axis == 0
    return by_row and (table.dtype is DType.INT8 or shape[1] % 2 == 0)


def _embedding(b: Lowering, table: Value, indices: Tensor) -> Tensor:
    found, (rows, width), count = quantization(table), shape_of(table), indices.size
    if table.dtype is DType.INT8:
        x = b.rescale(take(b, b.stored(table), 0, indices), DType.FLOAT32, 0, 1)
    else:
        assert table.data is not None
        pairs, x = (
            take(b, constant(table.data.reshape(rows, -1)), 0, indices),
            Tensor.new(DType.FLOAT32, (count, width)),
        )
        for first, half in enumerate((PG.LOW_I4, PG.HIGH_I4)):
            b.walk("cast", x.along(1, first, width // 2, 2), [pairs], cycles=3, in_type=half, out_type=PG.F32)
    x = x.reshaped((count, found.scales.size // rows, found.block_size or width))
    if not b.cache.get(table, "symmetric", lambda: found.symmetric):
        zero_points = b.cache.get(
            table, "zero points", lambda: constant(found.zero_points.astype(np.float32).reshape(rows, -1, 1))
        )
        x = combine(b, PG.SUB, x, take(b, zero_points, 0, indices))
    return combine(b, PG.MUL, x, take(b, constant(found.scales.reshape(rows, -1, 1)), 0, indices))


def _gathered(b: Lowering, node: Node, pick: Callable[[Tensor], Tensor]) -> None:
    """A table is widened after its elements are picked, so that it stays small."""
    table, shape = node.inputs[0], shape_of(node.output)
    if stored_alike(table, node.output):
        b.define(node.output, pick(b.stored(table)).reshaped(shape))
    elif table.quantization is None or (table.quantization.per_tensor and table.dtype.bits <= 16):
        b.define_real(node.output, b.widened(pick(b.stored(table)), table).reshaped(shape))
    else:
        b.define_real(node.output, pick(b.real(table)).reshaped(shape))


def gather(b: Lowering, node: Node) -> None:
    assert isinstance(node.op, ops.Gather)
    axis, table, indices = node.op.axis, node.inputs[0], b.stored(node.inputs[1])
    if _has_row_scales(table, axis):
        b.define_real(node.output, _embedding(b, table, indices).reshaped(shape_of(node.output)))
    else:
        _gathered(b, node, lambda x: take(b, x, axis, indices))


def _coordinates(b: Lowering, positions: Sizes, known: Sequence[int], given: Tensor, place: int) -> Tensor:
    """Rows of indices: each position's own along the axes `known`, with the columns of `given` put in at `place`."""
    dtype, depth, last = given.dtype, given.shape[-1], len(positions)
    out = Tensor.new(dtype, (*positions, len(known) + depth))
    b.copy(given, out.along(last, place, depth))
    for column, axis in enumerate(known):
        own = constant(np.arange(positions[axis], dtype=dtype.numpy).reshape(-1, *[1] * (last - axis)))
        b.copy(own.broadcast((*positions, 1)), out.along(last, column + depth * (column >= place), 1))
    return out


def decline_rank(node: Node) -> str | None:
    return f"it has more than {PG.RANK} axes" if node.inputs[0].type.rank > PG.RANK else None


def gather_nd(b: Lowering, node: Node) -> None:
    assert isinstance(node.op, ops.GatherNd)
    indices, shared = b.stored(node.inputs[1]), node.op.batch_axes
    rows = _coordinates(b, indices.shape[:-1], range(shared), indices, shared) if shared else indices
    _gathered(b, node, lambda x: take(b, x, 0, rows, rows.shape[-1]))


def gather_elements(b: Lowering, node: Node) -> None:
    assert isinstance(node.op, ops.GatherElements)
    indices, axis = b.stored(node.inputs[1]), node.op.axis
    others = [i for i in range(len(indices.shape)) if i != axis]
    rows = _coordinates(b, indices.shape, others, indices.view((*indices.shape, 1), (*indices.strides, 1)), axis)
    _gathered(b, node, lambda x: take(b, x, 0, rows, rows.shape[-1]))


def _copy_window(b: Lowering, out: Tensor, x: Tensor, starts: Value, into: bool) -> None:
    whole, window = (out, x) if into else (x, out)
    b.call(
        "copy_window", [out, b.dense(x), b.dense(b.stored(starts))], 0, rank=len(x.shape), whole=whole.shape,
        window=window.shape, size=x.itemsize, index_type=TYPES[starts.dtype], into=into,
    )  # fmt: skip


def dynamic_slice(b: Lowering, node: Node) -> None:
    _copy_window(b, b.result(node.output), as_output(b, node.inputs[0], node), node.inputs[1], into=False)


def update_slice(b: Lowering, node: Node) -> None:
    out = b.copy(as_output(b, node.inputs[0], node), b.result(node.output))
    _copy_window(b, out, as_output(b, node.inputs[1], node), node.inputs[2], into=True)
