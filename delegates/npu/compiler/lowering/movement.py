"""Ops that move elements. Most change only a layout. The others copy, so a DMA can rearrange on the way in."""

import math
from collections.abc import Callable

import numpy as np

from pocketgraph.delegates.npu import isa
from pocketgraph.delegates.npu.compiler.lowering import geometry
from pocketgraph.delegates.npu.compiler.lowering.layout import Layout
from pocketgraph.delegates.npu.compiler.lowering.spatial import image
from pocketgraph.delegates.npu.compiler.lowering.state import (
    Lowering,
    check_activations,
    conversion,
    parameter,
    shape_of,
    table,
)
from pocketgraph.delegates.npu.compiler.network import Kind, Layer, Need, Read, Tile, same, windows
from pocketgraph.schema import dims, integer, ops
from pocketgraph.schema.errors import require
from pocketgraph.schema.graph import Node
from pocketgraph.schema.types import Array, DType


def _rearrange(lowering: Lowering, node: Node, arrange: Callable[[Layout], Layout | None]) -> None:
    """`arrange` gives the layout of the output from that of the input, or None if strides cannot express it."""
    (x,) = node.inputs
    check_activations(x, node.output)
    lookup = None if node.op.sees_storage else conversion(x, node.output)
    layout = arrange(lowering.layout(x))
    if (layout is None or layout.folded() is None) and not lowering.layout(x).is_dense:
        lowering.copy_out(x, lowering.layout(x))
        layout = arrange(lowering.layout(x))
    assert layout is not None
    in_place = lowering.settings.in_place and layout.has_whole_pixels and not x.is_constant
    if lookup is None and (layout.is_dense or (in_place and layout.folded() is not None)):
        lowering.layouts[node.output] = layout
    else:
        lowering.copy_out(node.output, layout, lookup)


def reshape(lowering: Lowering, node: Node, op: ops.Reshape | ops.Reinterpret) -> None:
    _rearrange(lowering, node, lambda layout: layout.reshaped(shape_of(node.output)))


def transpose(lowering: Lowering, node: Node, op: ops.Transpose) -> None:
    _rearrange(lowering, node, lambda layout: layout.permuted(op.permutation))


def slice_(lowering: Lowering, node: Node, op: ops.Slice) -> None:
    def arrange(layout: Layout) -> Layout:
        offset = sum(start * stride for start, stride in zip(dims.static(op.starts), layout.strides, strict=True))
        strides = tuple(step * stride for step, stride in zip(op.steps, layout.strides, strict=True))
        return Layout(layout.tensor, shape_of(node.output), strides, layout.offset + offset)

    _rearrange(lowering, node, arrange)


def broadcast(lowering: Lowering, node: Node, op: ops.Broadcast) -> None:
    def arrange(layout: Layout) -> Layout:
        shape = shape_of(node.output)
        strides = [stride * (size > 1) for size, stride in zip(layout.shape, layout.strides, strict=True)]
        return Layout(layout.tensor, shape, (*[0] * (len(shape) - len(strides)), *strides), layout.offset)

    _rearrange(lowering, node, arrange)


def gather(lowering: Lowering, node: Node, op: ops.Gather) -> Layer:
    """The DMA fetches the rows of a constant table, such as an embedding's. The vector unit picks from any other."""
    x, indices = node.inputs
    require(conversion(x, node.output) is None, "the NPU's gather cannot change the scale")
    require(
        indices.dtype in (DType.INT32, DType.INT64), f"the NPU takes indices of int32 or int64, not {indices.dtype}"
    )
    shape, count = shape_of(x), indices.type.size
    outer, length, inner = math.prod(shape[: op.axis]), shape[op.axis], math.prod(shape[op.axis + 1 :])
    if x.is_constant and outer == 1:
        rows, columns, _ = geometry.natural((*shape_of(indices), 1))((*shape_of(indices), 1))
        reads = {
            "source": Read(lowering.operand(x, (length, 1, inner)), (None, None, same(inner)), Kind.REMOTE),
            "indices": Read(lowering.operand(indices, (rows, columns, 1)), (same(rows), same(columns), None)),
        }
        kind: type[isa.LoadRows | isa.Gather] = isa.LoadRows
        output = lowering.output(node.output, (rows, columns, inner))
    else:
        reads = {
            "source": Read(lowering.operand(x, (outer, length, inner)), (same(outer), None, same(inner))),
            "indices": Read(lowering.operand(indices, (1, count, 1)), (None, same(count), None)),
        }
        kind, output = isa.Gather, lowering.output(node.output, (outer, count, inner))
    return Layer(node, reads, output, lambda tile: [kind(tile.target, tile.views["source"], tile.views["indices"])])


def pad(lowering: Lowering, node: Node, op: ops.Pad) -> Layer:
    (x,) = node.inputs
    lookup, shape, before = conversion(x, node.output), shape_of(node.output), dims.static(op.before)
    padded = [axis for axis, size in enumerate(shape_of(x)) if size != shape[axis]]
    if op.mode is not ops.PadMode.CONSTANT:
        require(len(shape) == 4 and set(padded) <= {1, 2}, f"the NPU does {op.mode} padding only around an image")
        lines = [ops.Pad(op.before[i : i + 1], op.after[i : i + 1], op.mode) for i in (1, 2)]
        rows, columns = (line.compute(np.arange(size)) for line, size in zip(lines, shape_of(x)[1:3], strict=True))
        return _resample(lowering, node, _picks(rows), _picks(columns))
    fold = geometry.find(shape, lambda fold: fold.isolates(padded, shape), "its choice of axes")
    source, output = lowering.operand(x, fold(shape_of(x))), lowering.output(node.output, fold(shape))
    corner = list(map(sum, fold.groups(before)))
    down, across, deep = (windows(output.shape[axis], source.shape[axis], before=corner[axis]) for axis in range(3))
    reads = {"source": Read(source, (down, across, deep))}
    if lookup is not None:
        reads["table"] = parameter(table(lookup))
    value = int(integer.quantization(node.output).quantize(np.nan_to_num(op.value)))

    def instructions(tile: Tile) -> list[isa.Operation]:
        inner, target = tile.views["source"], tile.target
        for axis, (start, _) in enumerate(tile.box):
            at = max(corner[axis] - start, 0)
            target = target.part(axis, at, at + inner.shape[axis])
        copies = [isa.Copy(target, inner, tile.views.get("table"))] if inner.size else []
        return [isa.Fill(tile.target, value), *copies]

    return Layer(node, reads, output, instructions)


def resize(lowering: Lowering, node: Node, op: ops.Resize) -> Layer:
    require(op.interpolation is not ops.Interpolation.CUBIC, "the NPU resizes by nearest or linear, not cubic")
    tables = []
    for axis, length in enumerate(shape_of(node.inputs[0])[1:3]):
        if op.interpolation is ops.Interpolation.NEAREST:
            tables.append(_picks(op.taps(axis, length)[0][:, 0]))
        else:
            pixels, weights = integer.resize_taps(op, axis, length)
            tables.append(np.column_stack([pixels, weights[:, 1]]))
    return _resample(lowering, node, *tables)


def _picks(pixels: Array) -> Array:
    return np.column_stack([pixels, pixels, np.zeros_like(pixels)])


def _reached(taps: Array) -> Need:
    lowest, highest = taps[:, :2].min(axis=1), taps[:, :2].max(axis=1)
    return Need(np.minimum.accumulate(lowest[::-1])[::-1], np.maximum.accumulate(highest) + 1)


def _resample(lowering: Lowering, node: Node, rows: Array, columns: Array) -> Layer:
    """Its tables are read as feature maps are, so that a large picture needs only a tile's part of them."""
    (x,) = node.inputs
    check_activations(x, node.output)
    require(x.quantization == node.output.quantization, f"the NPU's {node.op.name} cannot change the scale")
    features = Read(lowering.operand(x, image(x)), (_reached(rows), _reached(columns), same(image(x)[2])))
    reads = {
        "source": features,
        "rows": Read(table(rows.astype(np.int32)[:, None]), (same(len(rows)), None, None)),
        "columns": Read(table(columns.astype(np.int32)[None]), (None, same(len(columns)), None)),
    }

    def instructions(tile: Tile) -> list[isa.Operation]:
        views, ((top, _), (left, _), _) = tile.views, features.box(tile.box)
        return [isa.Resample(tile.target, views["source"], views["rows"], views["columns"], (top, left))]

    return Layer(node, reads, lowering.output(node.output, image(node.output)), instructions)
