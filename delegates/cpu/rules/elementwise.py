"""Ops that work on each element alone, and changes of type."""

from __future__ import annotations

import math

import numpy as np

from pocketgraph.delegates.cpu.abi import PG, TYPES, Struct
from pocketgraph.delegates.cpu.epilogues import activation_of, steps_range, sum_of, table_of
from pocketgraph.delegates.cpu.fusion import Affine, channel_constant
from pocketgraph.delegates.cpu.lowering import Lowering, constant, single
from pocketgraph.delegates.cpu.tensors import Tensor
from pocketgraph.schema import integer, ops
from pocketgraph.schema.graph import Node
from pocketgraph.schema.integer import quantization
from pocketgraph.schema.ops import BinaryKind
from pocketgraph.schema.ops.base import clamped
from pocketgraph.schema.types import DType

_INTEGER_ARITHMETIC = BinaryKind.ADD, BinaryKind.SUB, BinaryKind.MUL
_ALWAYS_FINITE = *_INTEGER_ARITHMETIC, BinaryKind.MAXIMUM, BinaryKind.MINIMUM, BinaryKind.PRELU
_LEAST_LONG_SHIFT = 12
_SHORTEST_ROW = 32


def _is_table(node: Node) -> bool:
    return integer.all_activations(node) and node.inputs[0].dtype.bits == node.output.dtype.bits


def _is_real(node: Node) -> bool:
    return node.inputs[0].type.real.dtype is DType.FLOAT32


def combine(b: Lowering, op: int, x: Tensor, y: Tensor, clamp: ops.Bounds = ops.UNBOUNDED) -> Tensor:
    """A function of two floats or two plain integers."""
    dtype = DType.BOOL if op >= PG.EQUAL else x.dtype
    vector = x.dtype is DType.FLOAT32 and op < PG.POW
    return b.map(
        "binary" if vector else "binary_scalar",
        dtype,
        [x, y],
        cycles=0.25 if vector else 8,
        op=op,
        type=TYPES[x.dtype],
        out_type=TYPES[dtype],
        low=single(clamp[0]),
        high=single(clamp[1]),
    )


def decline_unary(node: Node) -> str | None:
    if _is_table(node):
        return None
    if node.output.quantization is not None and node.inputs[0].quantization is not None:
        return "its input and output differ in width"
    return None


def _on_integers(b: Lowering, op: ops.Op, x: Tensor) -> Tensor:
    def number(value: float) -> Tensor:
        return constant(clamped(np.zeros((), x.dtype.numpy), (value, value)))

    if op.name == ops.UnaryKind.NOT:
        return combine(b, PG.XOR, x, constant(~np.zeros((), x.dtype.numpy)))
    if op.name in (ops.UnaryKind.NEG, ops.UnaryKind.ABS):
        negated = combine(b, PG.SUB, number(0), x)
        if op.name == ops.UnaryKind.NEG:
            return negated
        return x if x.dtype is DType.UINT8 else combine(b, PG.MAXIMUM, x, negated)
    low, high = op.bounds if isinstance(op, ops.Clamp) else (-1, 1)  # That is the sign.
    return combine(b, PG.MINIMUM, combine(b, PG.MAXIMUM, x, number(low)), number(high))


def unary(b: Lowering, node: Node) -> None:
    if _is_table(node):
        x = b.stored(node.inputs[0])
        table = table_of(node, b.target.rounding)
        return b.define(node.output, b.map("lookup", node.output.dtype, [x], table, type=TYPES[x.dtype]))
    x = b.real(node.inputs[0])
    if not _is_real(node):
        out = _on_integers(b, node.op, x)
    elif function := activation_of(node.op):
        out = b.map("unary", x.dtype, [x], cycles=0.7, function=function)
    else:
        out = b.map(
            "unary_library",
            x.dtype,
            [x],
            cycles=20,
            function=Struct("pg_activation", op=vars(PG)[node.op.name.upper()]),
        )
    b.define_real(node.output, out)


def _is_integer_arithmetic(node: Node) -> bool:
    return integer.all_activations(node) and node.op.name in _INTEGER_ARITHMETIC


def decline_binary(node: Node) -> str | None:
    assert isinstance(node.op, ops.Binary)
    if _is_integer_arithmetic(node):
        if {value.dtype for value in node.inputs} not in (
            {DType.INT8},
            {DType.INT16},
        ) or node.output.dtype is DType.UINT8:
            return "its integers are unsigned, or differ in width"
        is_long_sum = node.inputs[0].dtype is DType.INT16 and node.op.kind is not BinaryKind.MUL
        return (
            "its scales are too far apart"
            if is_long_sum and integer.add_scaling(node).shift < _LEAST_LONG_SHIFT
            else None
        )
    if not _is_real(node):
        plain = node.op.kind not in (BinaryKind.POW, BinaryKind.PRELU) and node.op.clamp == ops.UNBOUNDED
        return None if plain else "its elements are plain integers"
    if node.output.quantization is not None and node.op.kind not in _ALWAYS_FINITE:
        return "it might not give the reference's integers"
    return None


def binary(b: Lowering, node: Node) -> None:
    op = node.op
    assert isinstance(op, ops.Binary)
    if not _is_integer_arithmetic(node):
        x, y = map(b.real, node.inputs)
        if (
            op.kind is BinaryKind.POW
            and y.size == 1
            and len(y.shape) <= len(x.shape)
            and node.inputs[1].is_constant
            and node.inputs[1].real == 2
        ):
            return b.define_real(node.output, combine(b, PG.MUL, x, x, op.clamp))
        return b.define_real(node.output, combine(b, vars(PG)[op.kind.name], x, y, op.clamp))
    x, y = map(b.stored, node.inputs)
    first, second = (quantization(value).zero_point for value in node.inputs)
    multiplies = op.kind is BinaryKind.MUL
    out = b.map(
        "binary_quantized",
        node.output.dtype,
        [x, y],
        None,
        0.4,
        op=PG.MUL if multiplies else PG.ADD,
        type=TYPES[x.dtype],
        out_type=TYPES[node.output.dtype],
        sum=Struct("pg_sum") if multiplies else sum_of(node),
        a_zero_point=first,
        b_zero_point=second,
        multiplier=float(integer.product_multipliers(node)[0]),
        **steps_range(node.output, op.clamp),
    )
    b.define(node.output, out)


def compare(b: Lowering, node: Node) -> None:
    x, y = map(b.real, node.inputs)
    b.define(node.output, combine(b, vars(PG)[node.op.name.upper()], x, y))


def where(b: Lowering, node: Node) -> None:
    condition, x, y = map(b.real, node.inputs)
    b.define_real(node.output, b.map("choose", x.dtype, [x, y, condition], cycles=4, size=x.itemsize))


def cast(b: Lowering, node: Node) -> None:
    x, dtype = b.real(node.inputs[0]), node.output.type.real.dtype
    x = x if x.dtype is dtype else b.cast(x, dtype)
    b.define_real(node.output, b.cast(x, DType.FLOAT16) if node.output.dtype is DType.FLOAT16 else x)


def convert(b: Lowering, node: Node) -> None:
    """Quantize and dequantize."""
    source, output = node.inputs[0], node.output
    if not integer.all_activations(node):
        return b.define_real(output, b.real(source))
    multiplier, zero_points = (
        float(integer.average_multipliers(node, 1)),
        [quantization(v).zero_point for v in (source, output)],
    )
    b.define(output, b.rescale(b.stored(source), output.dtype, zero_points[0], multiplier, zero_points[1]))


def reinterpret(b: Lowering, node: Node) -> None:
    b.define(node.output, b.stored(node.inputs[0]))


def batch_norm(b: Lowering, node: Node) -> None:
    assert isinstance(node.op, ops.BatchNorm)
    x, weight, bias, mean, variance = map(b.real, node.inputs)
    variance = combine(b, PG.ADD, variance, constant(np.array(node.op.epsilon, np.float32)))
    factor = combine(
        b, PG.DIV, weight, b.map("unary", x.dtype, [variance], function=Struct("pg_activation", op=PG.SQRT))
    )
    b.define_real(node.output, combine(b, PG.ADD, combine(b, PG.MUL, combine(b, PG.SUB, x, mean), factor), bias))


def affine(b: Lowering, group: Affine) -> None:
    """Few channels are repeated, so that rows fill their vectors."""
    assert isinstance(group.sum.op, ops.Binary)
    factor, offset = channel_constant(group.product, BinaryKind.MUL), channel_constant(group.sum, BinaryKind.ADD)
    assert factor is not None
    assert offset is not None
    x = b.stored(next(value for value in group.product.inputs if value is not factor))
    channels, pixels = x.shape[-1], x.size // x.shape[-1]
    rows = x.try_reshape((pixels, channels))
    if rows is None or rows.strides[0] < 0 or rows.strides[1] != 1 or channels < _SHORTEST_ROW:
        repeats = math.gcd(pixels, _SHORTEST_ROW) if channels < _SHORTEST_ROW else 1
        rows = b.dense(x).reshaped((pixels // repeats, channels * repeats))
    (count, length), out = rows.shape, b.result(group.sum.output)
    low, high = map(single, group.sum.op.clamp)
    numbers = [constant(np.resize(value.elements, length)) for value in (factor, offset)]
    b.call(
        "affine", [out, rows, *numbers], x.size / 4, b.reusable(out, [rows]), rows=count, length=length,
        share=b.share(count, length / 4), in_row=rows.strides[0], low=low, high=high,
    )  # fmt: skip
