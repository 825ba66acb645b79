"""Gathers, scatters, and windows whose corner is a tensor."""

from __future__ import annotations

from pocketgraph.converter.formats.onnx.tables import REDUCTIONS
from pocketgraph.converter.formats.onnx.writer import sizes
from pocketgraph.converter.formats.onnx.writer.emitter import Emitter, TensorRef
from pocketgraph.converter.formats.onnx.writer.table import writes
from pocketgraph.converter.formats.onnx.writer.writers.movement import reshaped
from pocketgraph.schema import ops
from pocketgraph.schema.dims import Shape
from pocketgraph.schema.graph import Value
from pocketgraph.schema.types import DType

_REDUCTIONS = {combine: name for name, combine in REDUCTIONS.items() if name != "none"}


@writes(ops.Gather)
def gather(w: Emitter, op: ops.Gather, x: Value, indices: Value) -> TensorRef:
    """An int8 embedding table is widened after its rows are taken, as a runtime would else widen it all on each run."""
    found = x.quantization
    by_row = found is not None and found.axis == op.axis == 0 and found.symmetric and not found.block_size
    if found is None or not by_row or x.dtype is not DType.INT8:
        return w("Gather", x, indices, axis=op.axis)
    scales = w.literal(found.scales.reshape((-1,) + (1,) * (x.type.rank - 1)))
    return w("Mul", w.cast(w("Gather", w.stored(x), indices), DType.FLOAT32), w("Gather", scales, indices))


@writes(ops.GatherElements)
def gather_elements(w: Emitter, op: ops.GatherElements, x: Value, indices: Value) -> TensorRef:
    return w("GatherElements", x, indices, axis=op.axis)


@writes(ops.GatherNd)
def gather_nd(w: Emitter, op: ops.GatherNd, x: Value, indices: Value) -> TensorRef:
    return w("GatherND", x, w.cast(indices, DType.INT64), batch_dims=op.batch_axes)


@writes(ops.ScatterElements)
def scatter_elements(w: Emitter, op: ops.ScatterElements, x: Value, indices: Value, updates: Value) -> TensorRef:
    return w("ScatterElements", x, indices, updates, axis=op.axis, reduction=_REDUCTIONS.get(op.combine))


@writes(ops.ScatterNd)
def scatter_nd(w: Emitter, op: ops.ScatterNd, x: Value, indices: Value, updates: Value) -> TensorRef:
    return w("ScatterND", x, w.cast(indices, DType.INT64), updates, reduction=_REDUCTIONS.get(op.combine))


def _window(w: Emitter, x: Value, starts: Value, shape: Shape, axis: int) -> TensorRef:
    """The positions that a window covers along one axis."""
    start = w("Gather", w.cast(starts, DType.INT64), axis)
    first = w("Min", w("Max", start, 0), sizes.scalar(w, x.shape[axis] - shape[axis]))
    return w("Add", sizes.positions(w, 0, shape[axis]), first)


@writes(ops.DynamicSlice)
def dynamic_slice(w: Emitter, op: ops.DynamicSlice, x: Value, starts: Value) -> TensorRef:
    """Gathers keep the output's shape known, which a `Slice` between computed ends would not."""
    result = w.widened(x)
    for axis, size in enumerate(x.shape):
        if size != op.shape[axis]:
            result = w("Gather", result, _window(w, x, starts, op.shape, axis), axis=axis)
    return result


@writes(ops.UpdateSlice)
def update_slice(w: Emitter, op: ops.UpdateSlice, x: Value, update: Value, starts: Value) -> TensorRef:
    """The axes after the last one that the window does not fill are copied whole."""
    depth = max((axis + 1 for axis, size in enumerate(x.shape) if size != update.shape[axis]), default=0)
    if not depth:
        return w.widened(update)
    grid, coordinates = sizes.vector(w, (*update.shape[:depth], 1)), []
    for axis in range(depth):
        along = reshaped(w, _window(w, x, starts, update.shape, axis), (update.shape[axis],) + (1,) * (depth - axis))
        coordinates.append(w("Expand", along, grid))
    return w("ScatterND", x, w("Concat", *coordinates, axis=depth), update)
