"""Ops that take their positions from a tensor."""

from __future__ import annotations

import math

import numpy as np

from pocketgraph.converter.formats.arranging import reversed_sequences
from pocketgraph.converter.formats.tflite import builtins
from pocketgraph.converter.formats.tflite.reader.call import Call, converts
from pocketgraph.schema import dims, ops
from pocketgraph.schema.builder import axis_of
from pocketgraph.schema.errors import require
from pocketgraph.schema.graph import Value
from pocketgraph.schema.types import DType


def _indices(call: Call, position: int) -> Value:
    indices = call.operand(position)
    return call.cast(indices, DType.INT32) if indices.dtype is DType.INT16 else indices


def _looked_up(call: Call, op: ops.Op, table: Value, indices: Value) -> Value:
    """A quantized table gives floats directly where the output is float."""
    return call.result(op, table, indices) if call.output().scaling is None else call(op, table, indices)


@converts("GATHER")
def gather(call: Call) -> Value:
    x, indices = call.operand(0), _indices(call, 1)
    axis, shared = axis_of(call.option("axis"), x.type.rank), call.option("batch_dims")
    shared += indices.type.rank * (shared < 0)
    require(0 <= shared <= min(axis, indices.type.rank), f"it cannot share {shared} axes with its indices")
    if not shared:
        return _looked_up(call, ops.Gather(axis), x, indices)
    batch, outer, inner = (dims.product(part) for part in (x.shape[:shared], x.shape[shared:axis], x.shape[axis + 1 :]))
    count = dims.product(indices.shape[shared:])
    spread = call(ops.Broadcast((batch, outer, count, inner)), call.reshape(indices, (batch, 1, count, 1)))
    chosen = call(ops.GatherElements(2), call.reshape(x, (batch, outer, x.shape[axis], inner)), spread)
    return call.reshape(chosen, x.shape[:axis] + indices.shape[shared:] + x.shape[axis + 1 :])


@converts("EMBEDDING_LOOKUP")
def embedding_lookup(call: Call) -> Value:
    return _looked_up(call, ops.Gather(0), call.operand(1), _indices(call, 0))


@converts("GATHER_ND")
def gather_nd(call: Call) -> Value:
    return _looked_up(call, ops.GatherNd(), call.operand(0), _indices(call, 1))


@converts("SCATTER_ND")
def scatter_nd(call: Call) -> Value:
    updates = call.operand(1)
    zeros = call.full(call.sizes(2), 0, updates)
    combine = ops.Combine.MAXIMUM if updates.dtype is DType.BOOL else ops.Combine.ADD
    return call.result(ops.ScatterNd(combine), zeros, _indices(call, 0), updates)


@converts("SPARSE_TO_DENSE")
def sparse_to_dense(call: Call) -> Value:
    shape = call.sizes(1)
    indices = call.reshape(_indices(call, 0), (-1, len(shape)))
    updates = call(ops.Broadcast(indices.shape[:1]), call.operand(2))
    return call.result(ops.ScatterNd(), call(ops.Broadcast(shape), call.operand(3)), indices, updates)


@converts("DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(call: Call) -> Value:
    return call(ops.UpdateSlice(), call.operand(0), call.operand(1), call.operand(2))


@converts("ONE_HOT")
def one_hot(call: Call) -> Value:
    indices, (depth,) = call.operand(0), call.sizes(1, 1)
    axis = axis_of(call.option("axis"), indices.type.rank + 1)
    classes = call.along(call.cast(call(ops.Arange(depth)), indices.dtype), axis, indices.type.rank + 1)
    return call.where(call.compare("equal", call.unsqueeze(indices, axis), classes), call.operand(2), call.operand(3))


@converts("REVERSE_SEQUENCE")
def reverse_sequence(call: Call) -> Value:
    x = call.operand(0)
    batch, time = (axis_of(call.option(name), x.type.rank) for name in ("batch_dim", "seq_dim"))
    return reversed_sequences(call, x, call.operand(1, 1), batch, time)


_SEGMENTS = {code: combine for combine, code in builtins.SEGMENTS.items()}


@converts("SEGMENT_SUM", *_SEGMENTS)
def segments(call: Call) -> Value:
    """Rows with a negative segment are left out: here they go to a spare one."""
    x, ids, combine = call.operand(0), _indices(call, 1), _SEGMENTS.get(call.operator.code, ops.Combine.ADD)
    require(x.dtype in (DType.FLOAT32, DType.INT32), f"it takes float32 or int32, not {x.dtype}")
    count = call.sizes(2, 1)[0] if call.operator.code in _SEGMENTS else max(call.integers(1), default=-1) + 1
    largest = float(np.finfo(np.float32).max)
    low, high = (-largest, largest) if x.dtype.is_float else x.dtype.range
    first = {ops.Combine.ADD: 0, ops.Combine.MULTIPLY: 1, ops.Combine.MAXIMUM: low, ops.Combine.MINIMUM: high}[combine]
    table = call.full((count + 1, *x.shape[ids.type.rank :]), first, x)
    places = call.reshape(call(ops.Clamp((-1, math.inf)), ids), (*ids.shape, 1))
    return call.slice(call(ops.ScatterNd(combine), table, places, x), 0, 0, count)


@converts("MATRIX_DIAG", "MATRIX_SET_DIAG")
def diagonal(call: Call) -> Value:
    is_new = call.operator.code == "MATRIX_DIAG"
    entries = call.operand(0 if is_new else 1)
    require(entries.type.rank, "its diagonal is a scalar")
    rest = call.full(entries.shape + entries.shape[-1:], 0, entries) if is_new else call.operand(0)
    require(rest.type.rank >= 2, "it takes matrices")
    rows, columns = rest.shape[-2:]
    last = entries.type.rank - 1
    entries = call.unsqueeze(call.pad(entries, last, 0, columns - entries.shape[last]), last)
    row, column = call.unsqueeze(call(ops.Arange(rows)), 1), call(ops.Arange(columns))
    return call.result(ops.Where(), call.compare("equal", row, column), entries, rest)


@converts("BUCKETIZE")
def bucketize(call: Call) -> Value:
    x = call.cast(call.operand(0), DType.FLOAT32 if call.operand(0).dtype is DType.FLOAT32 else DType.FLOAT64)
    boundaries = call.constant(np.array(call.option("boundaries", ()), x.dtype.numpy))
    passed = call(ops.Compare(ops.CompareKind.GREATER_EQUAL), call.reshape(x, (*x.shape, 1)), boundaries)
    return call(ops.Reduce(ops.ReduceKind.SUM, (x.type.rank,)), call.cast(passed, DType.INT32))
