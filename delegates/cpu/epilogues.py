"""The fields with which kernels finish their results: ranges, activations, tables and quantized sums."""

from __future__ import annotations

import numpy as np

from pocketgraph.delegates.cpu.abi import PG, TYPES, Struct
from pocketgraph.delegates.cpu.lowering import Field, constant, single
from pocketgraph.delegates.cpu.tensors import Tensor
from pocketgraph.schema import integer, ops
from pocketgraph.schema.evaluate import lookup_table
from pocketgraph.schema.graph import Node, Value
from pocketgraph.schema.integer import quantization
from pocketgraph.schema.types import DType, Rounding


def activation_of(op: ops.Op) -> Struct | None:
    """The op as a function that an epilogue can apply to floats."""
    match op:
        case ops.Clamp(bounds=(low, high)):
            return Struct("pg_activation", op=PG.CLAMP, first=single(low), second=single(high))
        case ops.LeakyRelu():
            return Struct("pg_activation", op=PG.LEAKY_RELU, first=single(op.slope))
        case ops.Unary() if vars(PG).get(op.kind.name, PG.SIGN) < PG.SIGN:
            return Struct("pg_activation", op=vars(PG)[op.kind.name])
    return None


def steps_range(value: Value, clamp: ops.Bounds = ops.UNBOUNDED) -> dict[str, int]:
    """The fields with which a kernel rounds to this value: its zero point, and its bounds as steps from that."""
    low, high = value.dtype.range if clamp == ops.UNBOUNDED else integer.output_range(value, clamp)
    zero_point = quantization(value).zero_point
    return {"low": low - zero_point, "high": high - zero_point, "zero_point": zero_point}


def sum_of(node: Node, swapped: bool = False) -> Struct:
    """A quantized sum or difference. For int8 the zero points are in the offset, modulo 2**32."""
    assert isinstance(node.op, ops.Binary)
    scaling, (a, b) = integer.add_scaling(node), (quantization(value).zero_point for value in node.inputs)
    offset = (1 << scaling.shift - 1) - a * scaling.first - b * scaling.second
    first, second = (scaling.second, scaling.first) if swapped else (scaling.first, scaling.second)
    low, high = integer.output_range(node.output, node.op.clamp)
    return Struct(
        "pg_sum",
        a_multiplier=first,
        b_multiplier=second,
        offset=(offset + 2**31) % 2**32 - 2**31,
        shift=scaling.shift,
        zero_point=quantization(node.output).zero_point,
        low=low,
        high=high,
    )


def table_of(node: Node, rounding: Rounding = Rounding.FLOAT32) -> Tensor:
    """Indexed by the input's bits read as signed, from the least."""
    table = lookup_table(node, rounding)
    return constant(np.roll(table, 128) if node.inputs[0].dtype is DType.UINT8 else table)


def _swish_of(node: Node) -> Struct | None:
    """Hard-swish as arithmetic, which is quicker than a table. On int8, only if it gives every entry of the table."""
    if node.op.name != ops.UnaryKind.HARD_SWISH:
        return None
    if node.output.quantization is None:
        return Struct("pg_swish", shift=3, top=6, scale=1 / 6)
    source, bounds = quantization(node.inputs[0]), steps_range(node.output)
    step, out_step = float(source.scale), float(quantization(node.output).scale)
    with np.errstate(all="ignore"):
        shift, top, scale = np.array([3 / step, 6 / step, step * step / 6 / out_step], np.float32)
        x = np.arange(-128, 128, dtype=np.float32) - np.float32(source.zero_point)
        steps = np.rint(np.clip(x * (np.clip(x + shift, 0, top) * scale), bounds["low"], bounds["high"]))
    if not np.array_equal(steps + bounds["zero_point"], lookup_table(node)):
        return None
    return Struct("pg_swish", shift=float(shift), top=float(top), scale=float(scale), **bounds)


def epilogue_of(node: Node, activation: Node | None, residual_sum: Node | None, dtype: DType, by_row: bool) -> Struct:
    """Of a layer whose kernel writes `dtype`. With `by_row`, each row of its input has a quantization of its own."""
    assert isinstance(node.op, ops.Conv | ops.ConvTranspose | ops.Linear)
    fields: dict[str, Field] = {"has_residual": residual_sum is not None}
    if activation and (swish := _swish_of(activation)):
        fields.update(has_swish=True, swish=swish)
    if dtype is DType.FLOAT32:
        fields.update(low=single(node.op.clamp[0]), high=single(node.op.clamp[1]))
        if activation and (function := activation_of(activation.op)):
            fields["activation"] = function
        if residual_sum and isinstance(residual_sum.op, ops.Binary):
            low, high = residual_sum.op.clamp
            fields.update(residual_low=single(low), residual_high=single(high))
    else:
        fields.update(steps_range(node.output, node.op.clamp), has_table=activation is not None)
        if residual_sum:
            fields["sum"] = sum_of(residual_sum, swapped=residual_sum.inputs[1] is (activation or node).output)
    return Struct("pg_epilogue", type=TYPES[dtype], range_for_each_pixel=by_row, **fields)
