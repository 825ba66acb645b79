"""Ops that take their positions from a tensor. TFLite's indices never count from the end."""

from __future__ import annotations

from collections.abc import Sequence

from pocketgraph.converter.formats.formulas import Term
from pocketgraph.converter.formats.tflite import builtins
from pocketgraph.converter.formats.tflite.writer.emitter import Emitter, Inexpressible, writes
from pocketgraph.converter.formats.tflite.writer.movement import SLICE_RANK, positions
from pocketgraph.converter.formats.tflite.writer.storage import is_activation, one_scale
from pocketgraph.schema import dims, integer, ops
from pocketgraph.schema.dims import Shape
from pocketgraph.schema.graph import Node, Value, constant
from pocketgraph.schema.ops import BinaryKind, Combine, CompareKind
from pocketgraph.schema.types import DType, Quantization, TensorType

_COMBINING = {
    Combine.ADD: BinaryKind.ADD,
    Combine.MULTIPLY: BinaryKind.MUL,
    Combine.MAXIMUM: BinaryKind.MAXIMUM,
    Combine.MINIMUM: BinaryKind.MINIMUM,
}


def _from_start(w: Emitter, indices: Value, sizes: Shape) -> Value:
    """Indices as int32 that count from the start. `sizes` has one size for all, or one for each along the last axis."""
    index = w.cast(indices, DType.INT32)
    if indices.is_constant and not (indices.elements < 0).any():
        return index
    size = w.size(sizes[0]) if len(sizes) == 1 else w.vector(sizes)
    return w.plus(index, w.times(w.cast(w.compare("less", index, 0), DType.INT32), size))


def _is_embedding(node: Node) -> bool:
    table = node.inputs[0]
    by_row = table.is_constant and table.dtype is DType.INT8 and integer.is_weight(table) and table.type.rank == 2
    return by_row and integer.quantization(table).symmetric and node.op == ops.Gather(0)


def _gathers_integers(w: Emitter, node: Node) -> bool:
    return is_activation(node.inputs[0]) or _is_embedding(node)


@writes(ops.Gather, narrow=_gathers_integers)
def gather(w: Emitter, op: ops.Gather, node: Node) -> Value:
    x, output = node.inputs[0], node.output
    indices = _from_start(w, node.inputs[1], x.shape[op.axis : op.axis + 1])
    if x.quantization is not None and not is_activation(x):  # Only the rows that are read are widened.
        steps = constant(x.elements, Quantization(DType.INT8, 1.0), x.name)
        rows = w.builtin("GATHER", [steps, indices], steps.type.with_shape(output.shape), axis=0)
        scales = constant(x.quantization.scales[:, None])
        factors = w.builtin("GATHER", [scales, indices], scales.type.with_shape((*indices.shape, 1)), axis=0)
        return w.quantized(w(ops.MUL, w.widened(rows), factors), output.quantization)
    y = w.builtin("GATHER", [x, indices], x.type.with_shape(output.shape), axis=op.axis)
    return w.widened(y) if output.quantization is None else w.quantized(y, output.quantization)


def _own_coordinates(w: Emitter, shape: Shape, axes: Sequence[int]) -> list[Value]:
    """For each of `axes`, every element's position along it, in a tensor of `shape` and one more axis."""
    return [w.broadcast(w.along(positions(w, shape[axis]), axis, len(shape) + 1), (*shape, 1)) for axis in axes]


def _coordinates(w: Emitter, x: Value, indices: Value, axis: int) -> Value:
    """Indices along one axis as full coordinates."""
    shape = indices.shape
    columns = _own_coordinates(w, shape, [other for other in range(len(shape)) if other != axis])
    columns.insert(axis, w.reshape(_from_start(w, indices, x.shape[axis : axis + 1]), (*shape, 1)))
    return w(ops.Concat(len(shape)), *columns)


@writes(ops.GatherElements, narrow=one_scale)
def gather_elements(w: Emitter, op: ops.GatherElements, node: Node) -> Value:
    x, indices = node.inputs
    return w.builtin("GATHER_ND", [x, _coordinates(w, x, indices, op.axis)], node.output.type)


@writes(ops.GatherNd, narrow=one_scale)
def gather_nd(w: Emitter, op: ops.GatherNd, node: Node) -> Value:
    x, indices = node.inputs
    indices = _from_start(w, indices, x.shape[op.batch_axes : op.batch_axes + int(indices.shape[-1])])
    batch = _own_coordinates(w, indices.shape[:-1], range(op.batch_axes))
    return w.builtin("GATHER_ND", [x, w(ops.Concat(indices.type.rank - 1), *batch, indices)], node.output.type)


def _scatter(w: Emitter, x: Value, coordinates: Value, updates: Value, combine: Combine) -> Value:
    """With `x` as rows, a scatter is a reduction over segments. A replacement finds the last update of each row."""
    depth = int(coordinates.shape[-1])
    rows, width = dims.product(x.shape[:depth]), dims.product(x.shape[depth:])
    count, strides = dims.product(coordinates.shape[:-1]), [dims.product(x.shape[i + 1 : depth]) for i in range(depth)]
    ids = w(ops.Reduce(ops.ReduceKind.SUM, (1,)), w(ops.MUL, w.reshape(coordinates, (count, depth)), w.vector(strides)))
    table, updates = w.reshape(x, (rows, width)), w.reshape(updates, (count, width))
    if combine is Combine.REPLACE:
        last = w.builtin(
            "UNSORTED_SEGMENT_MAX", [positions(w, count), ids, w.size(rows)], TensorType(ids.dtype, (rows,))
        )
        both, own = w(ops.Concat(0), updates, table), Term(w, positions(w, rows)) + Term(w, w.size(count))
        sources = Term(w, last).choose(CompareKind.LESS, 0, own, Term(w, last)).value
        return w.reshape(w.builtin("GATHER", [both, sources], table.type, axis=0), x.shape)
    if x.dtype is DType.BOOL:
        raise Inexpressible("that combines bool, where TFLite needs numbers")
    code, kind = builtins.SEGMENTS[combine], _COMBINING[combine]
    if x.dtype.is_integer:
        table, updates = w.narrowed(table), w.narrowed(updates)
    combined = w(ops.Binary(kind), table, w.builtin(code, [updates, ids, w.size(rows)], table.type))
    return w.reshape(w.cast(combined, x.dtype), x.shape)


@writes(ops.ScatterElements)
def scatter_elements(w: Emitter, op: ops.ScatterElements, node: Node) -> Value:
    x, indices, updates = node.inputs
    return _scatter(w, x, _coordinates(w, x, indices, op.axis), updates, op.combine) if 0 not in updates.shape else x


@writes(ops.ScatterNd)
def scatter_nd(w: Emitter, op: ops.ScatterNd, node: Node) -> Value:
    x, indices, updates = node.inputs
    coordinates = _from_start(w, indices, x.shape[: int(indices.shape[-1])])
    return _scatter(w, x, coordinates, updates, op.combine) if 0 not in updates.shape else x


@writes(ops.DynamicSlice, narrow=one_scale)
def dynamic_slice(w: Emitter, op: ops.DynamicSlice, node: Node) -> Value:
    x, starts = node.inputs
    room = Term(w, w.vector([size - part for size, part in zip(x.shape, op.shape, strict=True)]))
    inside = Term(w, w.cast(starts, DType.INT32)).binary(BinaryKind.MAXIMUM, 0).binary(BinaryKind.MINIMUM, room)
    if x.type.rank <= SLICE_RANK:
        return w.builtin("SLICE", [x, inside.value, w.vector(op.shape)], node.output.type)
    for axis, length in enumerate(op.shape):
        if length != x.shape[axis]:
            x = w(ops.Gather(axis), x, w(ops.ADD, positions(w, length), w.slice(inside.value, 0, axis, 1)))
    return x


@writes(ops.UpdateSlice, narrow=lambda w, node: one_scale(w, node) and node.output.dtype is not DType.UINT8)
def update_slice(w: Emitter, op: ops.UpdateSlice, node: Node) -> Value:
    x, update, starts = node.inputs
    return w.builtin("DYNAMIC_UPDATE_SLICE", [x, update, w.cast(starts, DType.INT32)], node.output.type)
