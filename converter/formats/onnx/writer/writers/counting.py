"""Sizes that depend on data, and random numbers."""

from __future__ import annotations

from pocketgraph.converter.formats.onnx.writer import sizes
from pocketgraph.converter.formats.onnx.writer.emitter import Emitter, TensorRef
from pocketgraph.converter.formats.onnx.writer.table import writes
from pocketgraph.schema import ops
from pocketgraph.schema.graph import Value
from pocketgraph.schema.types import DType


@writes(ops.BindSize)
def bind_size(w: Emitter, op: ops.BindSize, count: Value) -> TensorRef:
    if op.binds is not None:
        w.document.sizes.written[op.binds] = w("Unsqueeze", count, [0])
    return w.stored(count)


@writes(ops.NonZero)
def non_zero(w: Emitter, op: ops.NonZero, mask: Value) -> list[TensorRef]:
    found, length = w("Squeeze", w.several("NonZero", [mask], [DType.INT64])[0], [0]), sizes.vector(w, mask.shape)
    return [w("Slice", w("Concat", found, w("Expand", 0, length), axis=0), [0], length), w("Size", found)]


@writes(ops.Random)
def random(w: Emitter, op: ops.Random, key: Value | None = None) -> TensorRef:
    (like,) = w.several("ConstantOfShape", [sizes.vector(w, op.shape)], [DType.FLOAT32])
    return w(f"Random{op.kind.title()}Like", like)
