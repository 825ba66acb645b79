"""Ops that rearrange elements, and ops that make tensors from sizes."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from pocketgraph.converter.formats.formulas import Term
from pocketgraph.converter.formats.tflite.writer.emitter import Emitter, writes
from pocketgraph.converter.formats.tflite.writer.micro import MOST_JOINED
from pocketgraph.converter.formats.tflite.writer.storage import is_activation, one_scale
from pocketgraph.schema import dims, ops
from pocketgraph.schema.dims import Dim, Expr, Shape
from pocketgraph.schema.graph import Node, Value, constant
from pocketgraph.schema.ops import BinaryKind, PadMode
from pocketgraph.schema.types import DType, TensorType

SLICE_RANK, _TRANSPOSE_RANK = 4, 5
"""The most axes that every runtime's kernels take. PAD is like SLICE."""


@writes(ops.Reshape, narrow=one_scale)
def reshape(w: Emitter, op: ops.Reshape, node: Node) -> Value:
    """A single symbolic size is written as -1, which needs no arithmetic as the model runs."""
    (x,), shape = node.inputs, op.shape
    if (before := w.producers.get(x)) and isinstance(before.op, ops.Reshape) and before.inputs[0].type.dtype is x.dtype:
        x = before.inputs[0] if before.inputs[0].quantization == x.quantization else x
    if x.shape == shape:
        return x
    if sum(isinstance(size, Expr) for size in shape) == 1 and 0 not in shape:
        shape = tuple(-1 if isinstance(size, Expr) else size for size in shape)
    return w.builtin("RESHAPE", [x, w.vector(shape)], node.output.type)


def _folded(w: Emitter, x: Value, axis: int) -> Value:
    """`x` in three axes, with `axis` in the middle."""
    return w.reshape(x, (dims.product(x.shape[:axis]), x.shape[axis], dims.product(x.shape[axis + 1 :])))


def _runs(permutation: Sequence[int], shape: Shape) -> list[list[int]]:
    """The groups of axes that stay side by side, in their new order. Axes of size 1 are left out."""
    kept = [axis for axis, size in enumerate(shape) if size != 1]
    moved = enumerate(axis for axis in permutation if axis in kept)
    return [[axis for _, axis in run] for _, run in groupby(moved, key=lambda pair: kept.index(pair[1]) - pair[0])]


@writes(ops.Transpose, narrow=one_scale)
def transpose(w: Emitter, op: ops.Transpose, node: Node) -> Value:
    (x,), order = node.inputs, sorted(op.permutation)
    if list(op.permutation) == order:
        return x
    if len(order) > SLICE_RANK and len(runs := _runs(op.permutation, x.shape)) < len(order):
        merged = w.reshape(x, [dims.product(x.shape[axis] for axis in run) for run in sorted(runs)])
        return w.reshape(w.transpose(merged, [sorted(runs).index(run) for run in runs]), node.output.shape)
    if len(order) <= _TRANSPOSE_RANK:
        return w.builtin("TRANSPOSE", [x, w.vector(op.permutation)], node.output.type)
    for place, axis in enumerate(op.permutation):  # Each axis in turn passes those that belong behind it.
        now, sizes = order.index(axis), [node.inputs[0].shape[i] for i in order]
        if now != place:
            groups = sizes[:place], sizes[place:now], sizes[now : now + 1], sizes[now + 1 :]
            x = w.transpose(w.reshape(x, [dims.product(group) for group in groups]), (0, 2, 1, 3))
            order.insert(place, order.pop(now))
    return w.reshape(x, node.output.shape)


@writes(ops.Broadcast, narrow=one_scale)
def broadcast(w: Emitter, op: ops.Broadcast, node: Node) -> Value:
    (x,) = node.inputs
    if dims.product(x.shape) == dims.product(op.shape) != 0:
        return w.reshape(x, op.shape)
    return w.builtin("BROADCAST_TO", [x, w.vector(op.shape)], node.output.type)


@writes(ops.Concat, narrow=lambda w, node: is_activation(node.output))
def concat(w: Emitter, op: ops.Concat, node: Node) -> Value:
    parts = [x for x in node.inputs if x.shape[op.axis] != 0] or [node.inputs[0]]
    parts = [w.quantized(x, node.output.quantization) for x in parts]
    if w.for_micro and len(parts) > MOST_JOINED:
        return w(op, *(w(op, *parts[i : i + MOST_JOINED]) for i in range(0, len(parts), MOST_JOINED)))
    return parts[0] if len(parts) == 1 else w.builtin("CONCATENATION", parts, node.output.type, axis=op.axis)


@writes(ops.Slice, narrow=one_scale)
def slice_(w: Emitter, op: ops.Slice, node: Node) -> Value:
    (x,), type = node.inputs, node.output.type
    ranges = list(zip(op.starts, op.shape, op.steps, strict=True))
    cut = [axis for axis, part in enumerate(ranges) if part != (0, x.shape[axis], 1)]
    if not cut:
        return x
    if type.rank > SLICE_RANK:
        for axis in cut:
            shape = (*x.shape[:axis], op.shape[axis], *x.shape[axis + 1 :])
            x = w.reshape(w.slice(_folded(w, x, axis), 1, *ranges[axis]), shape)
        return x
    if 0 in op.shape:
        return w.builtin("SLICE", [x, w.vector([0] * type.rank), w.vector(op.shape)], type)
    if set(op.steps) == {1}:
        lengths = [
            -1 if isinstance(length, Expr) and start + length == size else length
            for (start, length, _), size in zip(ranges, x.shape, strict=True)
        ]
        return w.builtin("SLICE", [x, w.vector(op.starts), w.vector(lengths)], type)
    begins, ends, end_mask = list(op.starts), [], 0
    for axis, (start, length, step) in enumerate(ranges):
        size = x.shape[axis]
        if step > 0 and isinstance(length, Expr) and length == dims.ceil_div(size - start, step):
            end_mask |= 1 << axis
        # Backwards, positions count from the end, so that the place before the first element can be named too.
        origin = 0 if step > 0 else size
        begins[axis] -= origin if isinstance(length, Expr) else 0
        ends.append(0 if end_mask >> axis & 1 else start + length * step - origin)
    vectors = [w.vector(sizes) for sizes in (begins, ends, op.steps)]
    return w.builtin("STRIDED_SLICE", [x, *vectors], type, end_mask=end_mask)


def positions(w: Emitter, length: Dim) -> Value:
    """0, 1, ... as int32."""
    if isinstance(length, int) and length <= 1 << 14:
        return constant(np.arange(length, dtype=np.int32))
    return w.builtin("RANGE", [w.size(0), w.size(length), w.size(1)], TensorType(DType.INT32, (length,)))


def _sources(w: Emitter, mode: PadMode, before: Dim, size: Dim, after: Dim) -> Value:
    """For each position of a padded axis, the one that it copies."""

    def term(size: Dim) -> Term:
        return Term(w, w.size(size))

    index = Term(w, positions(w, before + size + after)) - term(before)
    if mode is PadMode.EDGE:
        return index.binary(BinaryKind.MAXIMUM, 0).binary(BinaryKind.MINIMUM, term(size - 1)).value
    if mode is PadMode.WRAP:
        return index.binary(BinaryKind.MOD, term(size)).value
    period = dims.maximum(2 * size - 2, 1) if mode is PadMode.REFLECT else 2 * size
    phase = index.binary(BinaryKind.MOD, term(period))
    return phase.binary(BinaryKind.MINIMUM, term(period - (mode is PadMode.SYMMETRIC)) - phase).value


@writes(ops.Pad, narrow=one_scale)
def pad(w: Emitter, op: ops.Pad, node: Node) -> Value:
    (x,), type = node.inputs, node.output.type
    pairs = list(zip(op.before, op.after, strict=True))
    grown = [axis for axis, pair in enumerate(pairs) if pair != (0, 0)]
    if not grown:
        return x
    if x.dtype is DType.BOOL:
        return w.cast(w(op, w.cast(x, DType.UINT8)), DType.BOOL)
    if type.rank > SLICE_RANK:
        for axis in grown:
            part = ops.Pad((0, op.before[axis], 0), (0, op.after[axis], 0), op.mode, op.value)
            x = w.reshape(w(part, _folded(w, x, axis)), (*x.shape[:axis], type.shape[axis], *x.shape[axis + 1 :]))
        return x
    amounts = w.reshape(w.vector([amount for pair in pairs for amount in pair]), (type.rank, 2))
    if op.mode is PadMode.CONSTANT:
        if op.value == 0:
            return w.builtin("PAD", [x, amounts], type)
        return w.builtin("PADV2", [x, amounts, w.stored_scalar(op.value, x)], type)
    reflects = op.mode is PadMode.REFLECT
    within = all(dims.at_most(amount + reflects, x.shape[axis]) for axis in grown for amount in pairs[axis])
    if within and op.mode in (PadMode.REFLECT, PadMode.SYMMETRIC):
        return w.builtin("MIRROR_PAD", [x, amounts], type, mode=int(not reflects))
    for axis in grown:
        sources = _sources(w, op.mode, op.before[axis], x.shape[axis], op.after[axis])
        shape = (*x.shape[:axis], type.shape[axis], *x.shape[axis + 1 :])
        x = w.builtin("GATHER", [x, sources], type.with_shape(shape), axis=axis)
    return x


@writes(ops.Size)
def size(w: Emitter, op: ops.Size, node: Node) -> Value:
    return w.cast(w.size(op.size), DType.INT64)


@writes(ops.Arange)
def arange(w: Emitter, op: ops.Arange, node: Node) -> Value:
    return w.cast(positions(w, op.length), DType.INT64)
