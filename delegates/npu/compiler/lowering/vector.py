"""Ops of the vector unit without a window: tables, broadcasting arithmetic, reductions and softmax."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from pocketgraph.delegates.npu import isa
from pocketgraph.delegates.npu.compiler.lowering import geometry, scaling
from pocketgraph.delegates.npu.compiler.lowering.movement import copy
from pocketgraph.delegates.npu.compiler.lowering.state import (
    Lowering,
    check_activations,
    elementwise,
    shape_of,
    stage,
    table,
    zero_point,
    zero_points,
)
from pocketgraph.delegates.npu.compiler.network import Layer, Operand, Read, Storage, Tile
from pocketgraph.delegates.npu.view import Element
from pocketgraph.schema import fixed_point, integer, ops
from pocketgraph.schema.errors import Error, require
from pocketgraph.schema.graph import Node
from pocketgraph.schema.types import Rounding

_COMBINE = {
    ops.ReduceKind.SUM: isa.Combine.SUM,
    ops.ReduceKind.MEAN: isa.Combine.SUM,
    ops.ReduceKind.MAX: isa.Combine.MAX,
    ops.ReduceKind.MIN: isa.Combine.MIN,
}
ARITHMETIC = (ops.BinaryKind.ADD, ops.BinaryKind.SUB, ops.BinaryKind.MUL)
REDUCTIONS = tuple(_COMBINE)
_REDUCED_BY_ROW = range(16, 1 << 15)
"""Widths at which a row's int32 sums are much smaller than it, and cannot overflow."""


def lookup(lowering: Lowering, node: Node, op: ops.Op) -> Layer | None:
    found = lowering.table_of(node)
    if found is None:
        check_activations(*node.inputs, node.output)
        raise Error(f"the NPU does {op.name} only as a table, which needs one tensor that varies")
    if lowering.defer_table(node, *found):
        return None
    output = lowering.operand(node.output)
    return copy(node, lowering.operand(found[0], output.shape), output, found[1])


def binary(lowering: Lowering, node: Node, op: ops.Binary) -> Layer | None:
    # A 16-bit table is large, so arithmetic is better where the vector unit has it.
    direct = op.kind in ARITHMETIC and integer.all_activations(node)
    if not direct or (node.inputs[0].dtype.bits == 8 and lowering.table_of(node)):
        return lookup(lowering, node, op)
    full = shape_of(node.output)
    shapes = [geometry.with_rank(shape_of(value), len(full)) for value in node.inputs]
    fold = geometry.find(full, lambda fold: all(fold.broadcasts(shape, full) for shape in shapes), "its broadcast")
    output = lowering.operand(node.output, fold(full))
    reads = {
        name: elementwise(lowering.operand(value, fold(shape)), output.shape)
        for name, value, shape in zip(("first", "second"), node.inputs, shapes, strict=True)
    }
    return (_multiply if op.kind is ops.BinaryKind.MUL else _add)(lowering, node, op, reads, output)


def _add(lowering: Lowering, node: Node, op: ops.Binary, reads: dict[str, Read], output: Operand) -> Layer:
    centres, finish = zero_points(node.inputs), stage(node.output, clamp=op.clamp)
    make: Callable[..., isa.Operation]
    if lowering.rounding is Rounding.FIXED:
        fixed = fixed_point.add_scaling(node)
        first, second, last = (int(isa.pack_multiplier(each)) for each in (fixed.first, fixed.second, fixed.output))
        sign = -1 if op.kind is ops.BinaryKind.SUB else 1
        make = partial(isa.AddFixed, headroom=fixed.headroom, multipliers=(first, second, last), sign=sign)
    else:
        add = integer.add_scaling(node)
        make = partial(isa.Add, multipliers=(add.first, add.second), shift=add.shift)

    def instructions(tile: Tile) -> list[isa.Operation]:
        return [make(tile.target, tile.views["first"], tile.views["second"], centres, finish)]

    return Layer(node, reads, output, instructions)


def _multiply(lowering: Lowering, node: Node, op: ops.Binary, reads: dict[str, Read], output: Operand) -> Layer:
    mode, scales = scaling.of_product(node, lowering.rounding)
    centres, finish = zero_points(node.inputs), stage(node.output, mode, op.clamp)

    def instructions(tile: Tile) -> list[isa.Operation]:
        views = tile.views
        return [isa.Multiply(tile.target, views["first"], views["second"], centres, finish, views["scales"])]

    return Layer(node, {**reads, "scales": Read(table(scales))}, output, instructions)


def reduce(lowering: Lowering, node: Node, op: ops.Reduce) -> Layer:
    (x,) = node.inputs
    check_activations(x, node.output)
    require(op.kind in _COMBINE, f"the NPU has no {op.name}")
    full = shape_of(x)
    kept = tuple(1 if axis in op.axes else size for axis, size in enumerate(full))
    fold = geometry.find(full, lambda fold: fold.broadcasts(kept, full), "its choice of axes")
    source, output = lowering.operand(x, fold(full)), lowering.operand(node.output, fold(kept))
    combine, centre, mode = _COMBINE[op.kind], zero_point(x), isa.Scaling.FLOAT
    if output.shape[:2] == (1, 1) and source.shape[0] > 1 and source.shape[1] in _REDUCED_BY_ROW:
        lowering.layers.append(_reduce_each_row(node, source, combine, centre))
        source, centre = lowering.layers[-1].output, 0
    reads = {"source": elementwise(source, output.shape)}
    if combine is isa.Combine.SUM:
        count = math.prod(full[axis] for axis in op.axes) if op.kind is ops.ReduceKind.MEAN else 1
        mode, scales = scaling.of_average(node, lowering.rounding, count)
        reads["scales"] = Read(table(scales))
    else:
        require(x.quantization == node.output.quantization, f"the NPU's {op.name} cannot change the scale")
    return _reduction(node, reads, output, combine, centre, stage(node.output, mode))


def _reduce_each_row(node: Node, source: Operand, combine: isa.Combine, centre: int) -> Layer:
    """The first half of a global pooling. It can run in the cascade that makes the image, which a whole one cannot."""
    rows, _, channels = source.shape
    output = Operand.dense(Storage(f"rows of {node.name}", Element.INT32, rows * channels), (rows, 1, channels))
    unchanged = isa.Stage(isa.Scaling.FLOAT, 0, *Element.INT32.range)
    return _reduction(node, {"source": elementwise(source, output.shape)}, output, combine, centre, unchanged)


def _reduction(
    node: Node, reads: dict[str, Read], output: Operand, combine: isa.Combine, centre: int, finish: isa.Stage
) -> Layer:
    def instructions(tile: Tile) -> list[isa.Operation]:
        return [isa.Reduce(tile.target, tile.views["source"], tile.views.get("scales"), combine, centre, finish)]

    return Layer(node, reads, output, instructions)


def softmax(lowering: Lowering, node: Node, op: ops.Softmax) -> Layer:
    (x,) = node.inputs
    check_activations(x, node.output)
    shape = shape_of(x)
    fold = geometry.find(shape, lambda fold: op.axis >= fold.columns and fold.isolates([op.axis], shape), "its axis")
    axis, output, finish = fold.group_of(op.axis), lowering.operand(node.output, fold(shape)), stage(node.output)
    fixed = fixed_point.softmax_table(node) if lowering.rounding is Rounding.FIXED else None
    powers, unit = integer.softmax_table(node) if fixed is None else (fixed, None)
    reads = {
        "source": elementwise(lowering.operand(x, output.shape), output.shape),
        "powers": Read(table(powers[: np.flatnonzero(powers)[-1] + 2])),
    }

    def instructions(tile: Tile) -> list[isa.Operation]:
        return [isa.Softmax(tile.target, tile.views["source"], tile.views["powers"], axis, unit, finish)]

    return Layer(node, reads, output, instructions, channel_step=output.shape[2] if axis == 2 else 1)
