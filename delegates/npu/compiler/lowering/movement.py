"""Ops that move elements. Most are a copy from a strided view, so a DMA can do the rearranging on the way in."""

from itertools import accumulate, pairwise

import numpy as np

from pocketgraph.delegates.npu import isa
from pocketgraph.delegates.npu.compiler.lowering import geometry
from pocketgraph.delegates.npu.compiler.lowering.spatial import image
from pocketgraph.delegates.npu.compiler.lowering.state import (
    Lowering,
    check_activations,
    elementwise,
    every_element,
    shape_of,
    table,
)
from pocketgraph.delegates.npu.compiler.network import Layer, Operand, Read, Tile, shifted_rows
from pocketgraph.delegates.npu.view import Triple, View, replaced
from pocketgraph.schema import dims, integer, ops
from pocketgraph.schema.errors import require
from pocketgraph.schema.graph import Node, Value
from pocketgraph.schema.types import Array


def copy(node: Node, source: Operand, output: Operand, lookup: Array | None = None) -> Layer:
    reads = {"source": elementwise(source, output.shape)}
    if lookup is not None:
        reads["table"] = Read(table(lookup))
    return Layer(
        node, reads, output, lambda tile: [isa.Copy(tile.target, tile.views["source"], tile.views.get("table"))]
    )


def _conversion(source: Value, output: Value) -> Array | None:
    """The table that takes a moved element to the output's quantization, or None if it stays as it is."""
    check_activations(source, output)
    elements = every_element(source)
    with np.errstate(all="ignore"):
        converted = integer.quantization(output).quantize(source.type.to_real(elements))
    return None if converted.dtype == elements.dtype and np.array_equal(converted, elements) else converted


def reshape(lowering: Lowering, node: Node, op: ops.Reshape | ops.Reinterpret) -> Layer | None:
    (x,) = node.inputs
    check_activations(x, node.output)
    lookup = None if op.sees_storage else _conversion(x, node.output)
    if lookup is None:
        lowering.tensors[node.output] = lowering.tensor(x)
        return None
    output = lowering.operand(node.output)
    return copy(node, lowering.operand(x, output.shape), output, lookup)


def _element_strides(shape: geometry.Shape) -> list[int]:
    return list(accumulate(reversed(shape), lambda stride, size: stride * size, initial=1))[-2::-1]


def _strided(lowering: Lowering, node: Node, strides: list[int], offset: int = 0) -> Layer:
    """Output element `index` is input element `offset + index . strides`."""
    lookup, shape = _conversion(node.inputs[0], node.output), shape_of(node.output)

    def folded_strides(fold: geometry.Fold) -> list[int]:
        """One for each group whose axes step evenly through the input."""
        found = []
        for sizes, steps in zip(fold.groups(shape), fold.groups(strides), strict=True):
            axes = [(size, step) for size, step in zip(sizes, steps, strict=True) if size > 1]
            if all(outer == size * step for (_, outer), (size, step) in pairwise(axes)):
                found.append(axes[-1][1] if axes else 0)
        return found

    fold = geometry.find(shape, lambda fold: len(folded_strides(fold)) == 3, "its pattern")
    rows, columns, channels = folded_strides(fold)
    sizes = fold(shape)
    read = sizes[0] if rows else 1, sizes[1] if columns else 1, sizes[2] if channels else 1
    source = Operand(lowering.tensor(node.inputs[0]), read, (rows, columns, channels), offset)
    return copy(node, source, lowering.operand(node.output, sizes), lookup)


def transpose(lowering: Lowering, node: Node, op: ops.Transpose) -> Layer:
    strides = _element_strides(shape_of(node.inputs[0]))
    return _strided(lowering, node, [strides[axis] for axis in op.permutation])


def slice_(lowering: Lowering, node: Node, op: ops.Slice) -> Layer:
    strides = _element_strides(shape_of(node.inputs[0]))
    offset = sum(start * stride for start, stride in zip(dims.static(op.starts), strides, strict=True))
    return _strided(lowering, node, [step * stride for step, stride in zip(op.steps, strides, strict=True)], offset)


def broadcast(lowering: Lowering, node: Node, op: ops.Broadcast) -> Layer:
    shape = geometry.with_rank(shape_of(node.inputs[0]), len(op.shape))
    return _strided(
        lowering, node, [stride * (size > 1) for size, stride in zip(shape, _element_strides(shape), strict=True)]
    )


def _placed(tile: Tile, source: View, corner: Triple) -> View:
    """Where `source` goes in the tile, when its whole tensor starts at `corner` of the whole output."""
    target = tile.target
    for axis, start in enumerate((max(corner[0] - tile.rows.start, 0), corner[1], corner[2])):
        target = target.part(axis, start, start + source.shape[axis])
    return target


def _part_of_concat(lowering: Lowering, value: Value, output: Value) -> tuple[Value, Array | None]:
    """The value to read, and the table that takes it to the output."""
    conversion = _conversion(value, output)
    if value not in lowering.deferred:
        return value, conversion
    source, lookup = lowering.deferred[value]
    return source, lookup if conversion is None else conversion[lookup.astype(np.int32) - value.dtype.range[0]]


def concat(lowering: Lowering, node: Node, op: ops.Concat) -> Layer:
    check_activations(*node.inputs, node.output)
    shape = shape_of(node.output)
    fold = geometry.find(shape, lambda fold: fold.isolates([op.axis], shape), "its axis")
    axis, output = fold.group_of(op.axis), lowering.operand(node.output, fold(shape))
    reads, corners, start = {}, {}, 0
    for index, value in enumerate(node.inputs):
        source, lookup = _part_of_concat(lowering, value, node.output)
        part, name = lowering.operand(source, fold(shape_of(value))), f"part {index}"
        corners[name] = replaced((0, 0, 0), axis, start)
        reads[name] = Read(
            part, shifted_rows(output.shape[0], part.shape[0], corners[name][0]), None if axis == 2 else 2
        )
        if lookup is not None:
            reads[f"table of {name}"] = Read(table(lookup))
        start += part.shape[axis]

    def instructions(tile: Tile) -> list[isa.Operation]:
        parts = ((tile.views[name], corner, tile.views.get(f"table of {name}")) for name, corner in corners.items())
        return [isa.Copy(_placed(tile, part, corner), part, lookup) for part, corner, lookup in parts if part.size]

    return Layer(node, reads, output, instructions, channel_step=output.shape[2] if axis == 2 else 1)


def pad(lowering: Lowering, node: Node, op: ops.Pad) -> Layer:
    (x,) = node.inputs
    lookup, shape, before = _conversion(x, node.output), shape_of(node.output), dims.static(op.before)
    padded = [axis for axis, size in enumerate(shape_of(x)) if size != shape[axis]]
    if op.mode is not ops.PadMode.CONSTANT:
        require(len(shape) == 4 and set(padded) <= {1, 2}, f"the NPU does {op.mode} padding only around an image")
        lines = [ops.Pad(op.before[i : i + 1], op.after[i : i + 1], op.mode) for i in (1, 2)]
        rows, columns = (line.compute(np.arange(size)) for line, size in zip(lines, shape_of(x)[1:3], strict=True))
        return _resample(lowering, node, _picks(rows), _picks(columns))
    fold = geometry.find(shape, lambda fold: fold.isolates(padded, shape), "its choice of axes")
    source, output = lowering.operand(x, fold(shape_of(x))), lowering.operand(node.output, fold(shape))
    top, left, front = map(sum, fold.groups(before))
    sliceable = source.shape[2] == output.shape[2]
    reads = {"source": Read(source, shifted_rows(output.shape[0], source.shape[0], top), 2 if sliceable else None)}
    if lookup is not None:
        reads["table"] = Read(table(lookup))
    value = int(integer.quantization(node.output).quantize(np.nan_to_num(op.value)))

    def instructions(tile: Tile) -> list[isa.Operation]:
        inner, fill = tile.views["source"], isa.Fill(tile.target, value)
        if not inner.size:
            return [fill]
        return [fill, isa.Copy(_placed(tile, inner, (top, left, front)), inner, tile.views.get("table"))]

    return Layer(node, reads, output, instructions, channel_step=1 if sliceable else output.shape[2])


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


def _resample(lowering: Lowering, node: Node, rows: Array, columns: Array) -> Layer:
    (x,) = node.inputs
    check_activations(x, node.output)
    require(x.quantization == node.output.quantization, f"the NPU's {node.op.name} cannot change the scale")
    lowest, highest = rows[:, :2].min(axis=1), rows[:, :2].max(axis=1)
    needed = np.minimum.accumulate(lowest[::-1])[::-1], np.maximum.accumulate(highest) + 1
    features = Read(lowering.operand(x, image(x)), needed, 2)
    row_taps, column_taps = (Read(table(taps.astype(np.int32)[:, None])) for taps in (rows, columns))

    def instructions(tile: Tile) -> list[isa.Operation]:
        views, origin = tile.views, features.row_range(tile.rows)[0]
        own_rows = views["rows"].part(0, tile.rows.start, tile.rows.stop)
        return [isa.Resample(tile.target, views["source"], own_rows, views["columns"], origin)]

    reads = {"source": features, "rows": row_taps, "columns": column_taps}
    return Layer(node, reads, lowering.operand(node.output, image(node.output)), instructions)
