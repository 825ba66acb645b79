"""The nodes that `fixed` rounding changes, or whose usual kernel would bring floating point into a build."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from pocketgraph.delegates.cpu.abi import PG, Struct
from pocketgraph.delegates.cpu.fusion import Mode, is_layer, mode_of
from pocketgraph.delegates.cpu.layers import window_of
from pocketgraph.delegates.cpu.lowering import Lowering, constant, shape_of
from pocketgraph.delegates.cpu.rules import direct, reduction
from pocketgraph.delegates.cpu.rules.direct import multiplier_table, stored_as
from pocketgraph.delegates.cpu.schedule import Window
from pocketgraph.delegates.cpu.tensors import Tensor
from pocketgraph.schema import fixed_point, integer, ops
from pocketgraph.schema.graph import Node
from pocketgraph.schema.types import Array, DType

_LARGEST_SUM = 2**47


def _multiplier(multiplier: fixed_point.Multiplier) -> Struct:
    return Struct("pg_multiplier", significand=multiplier.significand.item(), shift=multiplier.shift.item())


def _binary(b: Lowering, node: Node) -> None:
    assert isinstance(node.op, ops.Binary)
    if node.op.kind is ops.BinaryKind.MUL:
        multipliers, headroom = {"multiplier": fixed_point.product_multiplier(node)}, 0
    else:
        scaling = fixed_point.add_scaling(node)
        multipliers = {"multiplier": scaling.output, "a_multiplier": scaling.first, "b_multiplier": scaling.second}
        headroom = scaling.headroom
    out, structs = b.result(node.output), {name: _multiplier(each) for name, each in multipliers.items()}
    b.walk(
        "binary_fixed", out, [b.stored(value).broadcast(out.shape) for value in node.inputs], None, 12,
        op=vars(PG)[node.op.kind.name], headroom=headroom, a=stored_as(node.inputs[0]), b=stored_as(node.inputs[1]),
        result=stored_as(node.output, node.op.clamp), **structs,
    )  # fmt: skip


def _pool(b: Lowering, node: Node, x: Tensor, images: int, w: Window, op: int, table: Array | None) -> None:
    channels = x.size // (images * w.height * w.width)
    cycles = w.out_width * channels * (3 * w.taps + 8)
    b.call(
        "pool_fixed", [b.result(node.output), x, None if table is None else constant(table)],
        images * w.out_height * cycles, window=w.struct, split=b.split(images, w.out_height, cycles), op=op,
        channels=channels, input=stored_as(node.inputs[0]), out=stored_as(node.output),
    )  # fmt: skip


def _window_pool(b: Lowering, node: Node) -> None:
    assert isinstance(node.op, ops.MaxPool | ops.AveragePool)
    x, w = b.dense(b.stored(node.inputs[0])), window_of(node, node.op.window)
    if isinstance(node.op, ops.MaxPool):
        return _pool(b, node, x, x.shape[0], w, PG.MAXIMUM, None)
    counts = node.op.counts(w.height, w.width)
    if node.inputs[0].quantization == node.output.quantization:
        return _pool(b, node, x, x.shape[0], w, PG.DIV, counts.astype(np.int32))
    _pool(
        b, node, x, x.shape[0], w, PG.MUL, multiplier_table(fixed_point.average_multiplier(node, counts), counts.shape)
    )


def _reduce(b: Lowering, node: Node) -> None:
    """A requantization is a sum over no axes."""
    x, outer, length, _ = reduction.gathered_axes(b, b.stored(node.inputs[0]), getattr(node.op, "axes", ()))
    table = multiplier_table(fixed_point.average_multiplier(node, length if node.op.name == "mean" else 1), (1,))
    _pool(b, node, x, outer if length > 1 else 1, Window(length, 1, 1, 1, kernel_y=length), PG.MUL, table)


def _softmax(b: Lowering, node: Node) -> None:
    powers = fixed_point.softmax_table(node)
    assert isinstance(node.op, ops.Softmax)
    assert powers is not None
    order = list(range(node.output.type.rank))
    order[node.op.axis], order[-1] = order[-1], order[node.op.axis]
    x = b.stored(node.inputs[0]).transposed(order)
    b.define(
        node.output, reduction.on_rows(b, "softmax_fixed", x, DType.INT8, [constant(powers)], 12).transposed(order)
    )


def rule_for(node: Node) -> Callable[[Lowering, Node], None] | None:
    """None if the usual rule gives the node's bits under `fixed` rounding too."""
    op = node.op
    if isinstance(op, integer.Weighted):
        return direct.layer if mode_of(node) is Mode.INTEGER and node.output.quantization else None
    if not integer.all_activations(node):
        return None
    match op:
        case ops.Matmul():
            return direct.matmul
        case ops.Binary(kind=ops.BinaryKind.ADD | ops.BinaryKind.SUB | ops.BinaryKind.MUL):
            return _binary
        case ops.Quantize() | ops.Reduce(kind=ops.ReduceKind.MEAN | ops.ReduceKind.SUM):
            return _reduce
        case ops.AveragePool():
            return _window_pool
        case ops.MaxPool() if node.inputs[0].quantization == node.output.quantization:
            return _window_pool
        case ops.Softmax() if fixed_point.softmax_table(node) is not None:
            return _softmax
    return None


def decline(node: Node) -> str | None:
    """Of a node that has a rule here."""
    op, x = node.op, node.inputs[0]
    if isinstance(op, integer.Weighted | ops.Matmul):
        if not (isinstance(op, ops.Matmul) or is_layer(node)):
            return "its weight or bias is not a constant"
        weight = node.inputs[1]
        depth = shape_of(x)[-1] if isinstance(op, ops.Matmul) else math.prod(shape_of(weight)[1:])
        bias = max((np.abs(value.elements.astype(np.float64)).max() for value in node.inputs[2:]), default=0)
        fits = bias + (depth << x.dtype.bits + weight.dtype.bits) < _LARGEST_SUM
    else:
        summed = math.prod(op.window) if isinstance(op, ops.AveragePool) else x.type.size // node.output.type.size
        fits = summed << x.dtype.bits < 2**31
    return None if fits else "its sums may be too large for its accumulators"
