"""Ops that rearrange elements, and the same for weights, which are rearranged before they are stored."""

from __future__ import annotations

import numpy as np

from pocketgraph.converter.formats.onnx.writer import sizes
from pocketgraph.converter.formats.onnx.writer.emitter import Emitter, TensorRef
from pocketgraph.converter.formats.onnx.writer.table import writes
from pocketgraph.schema import dims, ops, storage
from pocketgraph.schema.dims import Dim, Shape
from pocketgraph.schema.graph import Value


def transposed(w: Emitter, x: Value | TensorRef, order: tuple[int, ...]) -> Value | TensorRef:
    if isinstance(x, Value) and x.is_constant:
        return storage.transposed(x, ops.Transpose(order))
    return w("Transpose", x, perm=order)


def reshaped(w: Emitter, x: Value | TensorRef, shape: Shape) -> Value | TensorRef:
    if isinstance(x, Value) and x.is_constant and dims.is_static(shape) and (found := storage.reshaped(x, shape)):
        return found
    return w("Reshape", x, sizes.vector(w, shape), allowzero=1)


@writes(ops.Reshape)
def reshape(w: Emitter, op: ops.Reshape, x: Value) -> TensorRef:
    """The shape is a constant where it can be: 0 keeps the input's size, and -1 stands for one more."""
    if 0 in op.shape:  # ONNX Runtime's optimizer forgets `allowzero` when it joins reshapes.
        return w("Expand", w.literal(np.zeros((), x.type.real.dtype.numpy)), sizes.vector(w, op.shape))
    if not all(dims.at_most(1, size) for size in op.shape):
        return w("Reshape", x, sizes.vector(w, op.shape), allowzero=1)
    shape = [
        0 if not isinstance(size, int) and x.shape[i : i + 1] == (size,) else size for i, size in enumerate(op.shape)
    ]
    if sum(not isinstance(size, int) for size in shape) == 1:
        shape = [size if isinstance(size, int) else -1 for size in shape]
    return w("Reshape", x, sizes.vector(w, shape))


@writes(ops.Transpose)
def transpose(w: Emitter, op: ops.Transpose, x: Value) -> TensorRef:
    return w("Transpose", x, perm=op.permutation) if op.permutation else w.widened(x)


@writes(ops.Broadcast)
def broadcast(w: Emitter, op: ops.Broadcast, x: Value) -> TensorRef:
    return w("Expand", x, sizes.vector(w, op.shape))


@writes(ops.Concat)
def concat(w: Emitter, op: ops.Concat, *parts: Value) -> TensorRef:
    return w("Concat", *parts, axis=op.axis)


@writes(ops.Slice)
def slice_(w: Emitter, op: ops.Slice, x: Value) -> TensorRef:
    ranges: list[tuple[Dim, Dim, Dim, Dim]] = []
    for axis, (size, start, length, step) in enumerate(zip(x.shape, op.starts, op.shape, op.steps, strict=True)):
        if length == 0:
            ranges.append((0, 0, axis, 1))
        elif (start, length, step) != (0, size, 1):
            # Going backwards, the end may lie before the first element, which only an index from the end can say.
            ranges.append((start, start + length * step - size * (step < 0), axis, step))
    return w("Slice", x, *(sizes.vector(w, part) for part in zip(*ranges, strict=True))) if ranges else w.widened(x)


def padded(w: Emitter, x: Value | TensorRef, before: Shape, after: Shape, value: float = 0) -> TensorRef:
    """With a constant. A negative amount crops."""
    return w("Pad", x, sizes.vector(w, before + after), value or None)


@writes(ops.Pad)
def pad(w: Emitter, op: ops.Pad, x: Value) -> TensorRef:
    if op.mode is ops.PadMode.CONSTANT:
        return padded(w, x, op.before, op.after, op.value) if x.shape else w.widened(x)
    axes = [
        (i, *found) for i, found in enumerate(zip(x.shape, op.before, op.after, strict=True)) if found[1:] != (0, 0)
    ]
    # ONNX Runtime reflects only once.
    once = not any(dims.at_most(size, amount) for _, size, *amounts in axes for amount in amounts)
    if axes and (op.mode is ops.PadMode.EDGE or (op.mode is ops.PadMode.REFLECT and once)):
        return w("Pad", x, sizes.vector(w, op.before + op.after), mode=str(op.mode))
    result = w.widened(x)
    for axis, size, before, after in axes:
        result = w("Gather", result, _sources(w, op.mode, size, before, after), axis=axis)
    return result


def _sources(w: Emitter, mode: ops.PadMode, size: Dim, before: Dim, after: Dim) -> TensorRef:
    """Where each element of a padded axis comes from."""
    index = sizes.positions(w, -before, size + after)
    if mode is ops.PadMode.WRAP:
        return w("Mod", index, sizes.scalar(w, size))
    period, mirror = (
        (dims.maximum(2 * size - 2, 1), 2 * size - 2) if mode is ops.PadMode.REFLECT else (2 * size, 2 * size - 1)
    )
    index = w("Mod", index, sizes.scalar(w, period))
    return w("Min", index, w("Sub", sizes.scalar(w, mirror), index))


@writes(ops.Size)
def size_(w: Emitter, op: ops.Size) -> TensorRef:
    return sizes.scalar(w, op.size)


@writes(ops.Arange)
def arange(w: Emitter, op: ops.Arange) -> TensorRef:
    return sizes.positions(w, 0, op.length)
