"""Gathers and scatters."""

from __future__ import annotations

import numpy as np

from pocketgraph.converter.formats.onnx.reader.builder import OnnxBuilder
from pocketgraph.converter.formats.onnx.reader.table import Table, choice
from pocketgraph.converter.formats.onnx.tables import REDUCTIONS
from pocketgraph.schema import dims, ops, selection
from pocketgraph.schema.builder import axis_of
from pocketgraph.schema.errors import require
from pocketgraph.schema.graph import Value
from pocketgraph.schema.types import DType

table = Table()


@table("Gather")
def gather(b: OnnxBuilder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = axis_of(axis, x.type.rank)
    if indices.is_constant and not indices.shape:
        (index,) = b.ints(indices, "index")
        return b.pick(x, axis, index + x.shape[axis] if index < 0 else index)
    return b(ops.Gather(axis), x, indices)


@table("GatherElements")
def gather_elements(b: OnnxBuilder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return b(ops.GatherElements(axis_of(axis, x.type.rank)), x, indices)


@table("GatherND")
def gather_nd(b: OnnxBuilder, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return b(ops.GatherNd(batch_dims), x, indices)


@table("ScatterElements", "Scatter")
def scatter_elements(
    b: OnnxBuilder, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    if reduction == "mean":
        return _mean(b, ops.ScatterElements(axis_of(axis, x.type.rank), ops.Combine.ADD), x, indices, updates)
    op = ops.ScatterElements(axis_of(axis, x.type.rank), choice("reduction", reduction, REDUCTIONS))
    if x.type.rank == 1 and indices.is_constant and reduction == "none" and b.elements(x) is not None:
        # PyTorch edits a shape so. As a gather, its sizes stay known.
        sources = op.compute(np.arange(x.type.size), indices.real, x.type.size + np.arange(updates.type.size))
        return b(ops.Gather(), b.concat([x, updates], 0), b.constant(sources))
    return b(op, x, indices, updates)


@table("ScatterND")
def scatter_nd(b: OnnxBuilder, x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    if reduction == "mean":
        return _mean(b, ops.ScatterNd(ops.Combine.ADD), x, indices, updates)
    return b(ops.ScatterNd(choice("reduction", reduction, REDUCTIONS)), x, indices, updates)


def _mean(b: OnnxBuilder, add: ops.Op, x: Value, indices: Value, updates: Value) -> Value:
    """Of each element and its updates. Narrow integers are summed in 64 bits, and their mean is rounded down."""
    dtype = x.type.real.dtype
    x, updates = (b.cast(each, DType.INT64) if dtype.bits < 64 and dtype.is_integer else each for each in (x, updates))
    counts = b(add, b.full(x.shape, 1, x), indices, b.full(updates.shape, 1, x))
    return b.cast(b.binary("div" if dtype.is_float else "floor_div", b(add, x, indices, updates), counts), dtype)


@table("pocketgraph.ScatterND")
def masked_write(b: OnnxBuilder, x: Value, mask: Value, source: Value, *zeros: Value, reduction: str = "none") -> Value:
    """The rows of `source` go, in order, where `mask` is set. `zeros` are the start and axis of the slice of them."""
    require(all(b.ints(zero, "slice") == (0,) for zero in zeros), "its updates must be the first rows of a tensor")
    mask = b.cast(mask, DType.BOOL)
    if source.shape[:1] not in ((), (1,)):
        if not dims.at_most(1, source.shape[0]):  # With no rows the mask is clear, but a row is still read.
            source = b.pad(source, 0, 0, 1)
        counts = b(ops.Cumsum(0), b.cast(b.reshape(mask, (-1,)), DType.INT64))
        source = b(ops.Gather(), source, b.reshape(b.plus(b.binary("maximum", counts, 1), -1), mask.shape))
    return b.where(b.reshape(mask, mask.shape + (1,) * (x.type.rank - mask.type.rank)), source, x)


@table("TensorScatter")
def tensor_scatter(
    b: OnnxBuilder, cache: Value, update: Value, starts: Value | None = None, *, axis: int = -2, mode: str = "linear"
) -> Value:
    rank = cache.type.rank
    axis = axis_of(axis, rank)
    positions = b.plus(b.along(b(ops.Arange(update.shape[axis])), axis, rank), starts and b.along(starts, 0, rank))
    if choice("mode", mode, {"linear": False, "circular": True}):
        positions = b.binary("mod", positions, b(ops.Size(cache.shape[axis])))
    return b(ops.ScatterElements(axis), cache, b.broadcast(positions, update.shape), update)


@table("Compress")
def compress(b: OnnxBuilder, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    x = b.flatten(x) if axis is None else x
    return b(ops.Gather(axis_of(axis or 0, x.type.rank)), x, b.true_positions(condition))


@table("NonZero")
def non_zero(b: OnnxBuilder, x: Value) -> Value:
    source = x
    while (maker := b.producers.get(source)) is not None and isinstance(maker.op, ops.Broadcast):
        source = maker.inputs[0]
    if x.type.rank == 1 and source.is_constant and source.real.all():  # How PyTorch wrote `arange` before opset 11.
        return b.unsqueeze(b.cast(b(ops.Arange(x.shape[0])), DType.INT64), 0)
    return b.transpose(selection.non_zero(b, x), (1, 0))


@table("Unique")
def unique(b: OnnxBuilder, x: Value, *, axis: int | None = None, sorted: int = 1) -> list[Value]:
    x = b.flatten(x) if axis is None else x
    found = selection.unique(b, x, axis_of(axis or 0, x.type.rank), order="sorted" if sorted else "occur")
    return [found.values, found.firsts, found.inverse, found.counts]
