"""Ops of the vector unit without a window: tables, broadcasting arithmetic, reductions, softmax and norms."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from pocketgraph.delegates.npu import isa
from pocketgraph.delegates.npu.compiler.lowering import geometry, scaling
from pocketgraph.delegates.npu.compiler.lowering.state import (
    Lowering,
    check_activations,
    copy,
    elementwise,
    parameter,
    shape_of,
    stage,
    table,
    zero_point,
    zero_points,
)
from pocketgraph.delegates.npu.compiler.network import Layer, Operand, Read, Storage, Tile
from pocketgraph.delegates.npu.view import Element, replaced
from pocketgraph.schema import fixed_point, integer, ops
from pocketgraph.schema.errors import Error, require
from pocketgraph.schema.graph import Node, Value
from pocketgraph.schema.op import Order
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


def _folded(
    lowering: Lowering, node: Node, values: Sequence[Value], what: str, axis: int | None = None
) -> tuple[list[Operand], Operand, int]:
    """The operands and the output of an op whose `values` broadcast to its output, and where `axis` is among the three.

    It follows the order in which its largest input is stored where it can, so that no transpose needs a copy.
    """
    full = shape_of(node.output)
    stored = [lowering.layout(value).order for value in values if shape_of(value) == full]
    plain: Order = tuple(range(len(full)))

    def in_order(value: Value, order: Order) -> geometry.Shape:
        shape = geometry.with_rank(shape_of(value), len(full))
        return tuple(shape[each] for each in order)

    def suits(fold: geometry.Fold, order: Order) -> bool:
        shape = in_order(node.output, order)
        if axis is not None and not (order.index(axis) >= fold.columns and fold.isolates([order.index(axis)], shape)):
            return False
        return all(fold.broadcasts(in_order(value, order), shape) for value in values)

    order = stored[0] if stored else plain
    fold = geometry.natural(in_order(node.output, order))
    views = (lowering.view(value, fold(in_order(value, order)), order) for value in values)
    if not (suits(fold, order) and all(views)):
        order, fold = plain, geometry.find(full, lambda fold: suits(fold, plain), what)
    operands = [lowering.operand(value, fold(in_order(value, order)), order) for value in values]
    output = lowering.output(node.output, fold(in_order(node.output, order)), order)
    return operands, output, 0 if axis is None else fold.group_of(order.index(axis))


def lookup(lowering: Lowering, node: Node, op: ops.Op) -> Layer:
    found = lowering.table_of(node)
    if found is None:
        check_activations(*node.inputs, node.output)
        raise Error(f"the NPU does {op.name} only as a table, which needs one tensor that varies")
    (source,), output, _ = _folded(lowering, node, found[:1], "its shape")
    return copy(node, source, output, found[1])


def requantize(lowering: Lowering, node: Node, op: ops.Quantize) -> Layer:
    """Its scale is in the instruction, so it loads nothing, where a table would take 256 bytes or more."""
    (x,) = node.inputs
    check_activations(x, node.output)
    (source,), output, _ = _folded(lowering, node, [x], "its shape")
    mode, scales = scaling.of_average(node, lowering.rounding, 1)
    scale = (scales.view(np.int32) if mode is isa.Scaling.FLOAT else scales).item()
    fields = zero_point(x), scale, stage(node.output, mode)

    def instructions(tile: Tile) -> list[isa.Operation]:
        return [isa.Rescale(tile.target, tile.views["source"], *fields)]

    return Layer(node, {"source": elementwise(source, output.shape)}, output, instructions, in_place=True)


def binary(lowering: Lowering, node: Node, op: ops.Binary) -> Layer:
    # A 16-bit table is large, so arithmetic is better where the vector unit has it.
    direct = op.kind in ARITHMETIC and integer.all_activations(node)
    if not direct or (all(value.dtype.bits == 8 for value in node.inputs) and lowering.table_of(node)):
        return lookup(lowering, node, op)
    (first, second), output, _ = _folded(lowering, node, node.inputs, "its broadcast")
    reads = {"first": elementwise(first, output.shape), "second": elementwise(second, output.shape)}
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

    return Layer(node, reads, output, instructions, in_place=True)


def _multiply(lowering: Lowering, node: Node, op: ops.Binary, reads: dict[str, Read], output: Operand) -> Layer:
    mode, scales = scaling.of_product(node, lowering.rounding)
    centres, finish = zero_points(node.inputs), stage(node.output, mode, op.clamp)

    def instructions(tile: Tile) -> list[isa.Operation]:
        views = tile.views
        return [isa.Multiply(tile.target, views["first"], views["second"], centres, finish, views["scales"])]

    return Layer(node, {**reads, "scales": parameter(table(scales))}, output, instructions, in_place=True)


def reduce(lowering: Lowering, node: Node, op: ops.Reduce) -> Layer:
    (x,) = node.inputs
    check_activations(x, node.output)
    require(op.kind in _COMBINE, f"the NPU has no {op.name}")
    full = shape_of(x)
    kept = tuple(1 if axis in op.axes else size for axis, size in enumerate(full))
    fold = geometry.find(full, lambda fold: fold.broadcasts(kept, full), "its choice of axes")
    source, output = lowering.operand(x, fold(full)), lowering.output(node.output, fold(kept))
    combine, centre, mode = _COMBINE[op.kind], zero_point(x), isa.Scaling.FLOAT
    if output.shape[:2] == (1, 1) and source.shape[0] > 1 and source.shape[1] in _REDUCED_BY_ROW:
        source, centre = lowering.add(_reduce_each_row(node, source, combine, centre)), 0
    reads = {"source": elementwise(source, output.shape)}
    if combine is isa.Combine.SUM:
        count = math.prod(full[axis] for axis in op.axes) if op.kind is ops.ReduceKind.MEAN else 1
        mode, scales = scaling.of_average(node, lowering.rounding, count)
        reads["scales"] = parameter(table(scales))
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
    (source,), output, axis = _folded(lowering, node, [x], "its axis", op.axis)
    finish = stage(node.output)
    fixed = fixed_point.softmax_table(node) if lowering.rounding is Rounding.FIXED else None
    powers, unit = integer.softmax_table(node) if fixed is None else (fixed, None)
    reads = {
        "source": elementwise(source, output.shape),
        "powers": parameter(table(powers[: np.flatnonzero(powers)[-1] + 2])),
    }

    def instructions(tile: Tile) -> list[isa.Operation]:
        return [isa.Softmax(tile.target, tile.views["source"], tile.views["powers"], axis, unit, finish)]

    return Layer(node, reads, output, instructions, replaced((1, 1, 1), axis, output.shape[axis]), in_place=True)


def norm(lowering: Lowering, node: Node[ops.Norm], op: ops.Norm) -> Layer:
    x = node.inputs[0]
    check_activations(x, node.output)
    require(
        integer.is_integer_norm(node), f"this {op.name} is defined in float; convert with --device, from a float model"
    )
    source, found, finish = lowering.operand(x), integer.norm_scaling(node), stage(node.output)
    output = lowering.output(node.output, source.shape)
    reads = {
        "source": elementwise(source, output.shape),
        "gains": parameter(table(found.gains)),
        "offsets": parameter(table(found.offsets)),
    }
    fields = isinstance(op, ops.LayerNorm), zero_point(x), found.epsilon, found.shift, finish

    def instructions(tile: Tile) -> list[isa.Operation]:
        return [isa.Normalize(tile.target, tile.views["source"], tile.views["gains"], tile.views["offsets"], *fields)]

    return Layer(node, reads, output, instructions, (1, 1, output.shape[2]), in_place=True)
