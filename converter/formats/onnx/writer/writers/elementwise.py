"""Arithmetic, comparisons, activations and conversions."""

from __future__ import annotations

import math
from collections.abc import Callable

import onnx

from pocketgraph.converter.formats.onnx.tables import COMPARISONS
from pocketgraph.converter.formats.onnx.writer.emitter import BASE_OPSET, Emitter, TensorRef
from pocketgraph.converter.formats.onnx.writer.table import clamp, writes
from pocketgraph.schema import ops
from pocketgraph.schema.graph import Value
from pocketgraph.schema.ops import BinaryKind, CompareKind, UnaryKind
from pocketgraph.schema.ops.base import broadcast
from pocketgraph.schema.types import DType


def _gelu(w: Emitter, x: TensorRef, approximate: str) -> TensorRef:
    w.needs(20)
    return w("Gelu", x, approximate=approximate)


def _log1p(w: Emitter, x: TensorRef) -> TensorRef:
    """Near zero, the digits of `x` that adding 1 loses are put back."""
    total = w("Add", x, 1)
    lost = w("Div", w("Sub", x, w("Sub", total, 1)), total)
    return w("Add", w("Log", total), w("Where", w("Less", w("Abs", x), 0.5), lost, 0))


_UNARY: dict[UnaryKind, Callable[[Emitter, TensorRef], TensorRef]] = {
    UnaryKind.TRUNC: lambda w, x: w("Mul", w("Sign", x), w("Floor", w("Abs", x))),
    UnaryKind.RSQRT: lambda w, x: w("Reciprocal", w("Sqrt", x)),
    UnaryKind.EXPM1: lambda w, x: w("Mul", w("Tanh", w("Mul", x, 0.5)), w("Add", w("Exp", x), 1)),
    UnaryKind.LOG1P: _log1p,
    UnaryKind.HARD_SIGMOID: lambda w, x: w("HardSigmoid", x, alpha=1 / 6, beta=0.5),
    UnaryKind.HARD_SWISH: lambda w, x: w("HardSwish", x),
    UnaryKind.GELU: lambda w, x: _gelu(w, x, "none"),
    UnaryKind.GELU_TANH: lambda w, x: _gelu(w, x, "tanh"),
    UnaryKind.NOT: lambda w, x: w("Not" if x.dtype is DType.BOOL else "BitwiseNot", x),
    UnaryKind.NEG: lambda w, x: w("Sub", 0, x) if x.dtype.numpy.kind == "u" else w("Neg", x),
}
"""The other kinds have the same name in ONNX, or are decomposed."""


@writes(ops.Unary, only=lambda node: node.op.kind in _UNARY or onnx.defs.has(node.op.kind.title(), BASE_OPSET))
def unary(w: Emitter, op: ops.Unary, x: Value) -> TensorRef:
    return _UNARY[op.kind](w, w.widened(x)) if op.kind in _UNARY else w(op.kind.title(), x)


@writes(ops.Clamp)
def clamp_(w: Emitter, op: ops.Clamp, x: Value) -> TensorRef:
    return clamp(w, w.widened(x), op.bounds)


@writes(ops.LeakyRelu)
def leaky_relu(w: Emitter, op: ops.LeakyRelu, x: Value) -> TensorRef:
    return w("LeakyRelu", x, alpha=float(op.slope))


def _mod(w: Emitter, a: TensorRef, b: TensorRef) -> TensorRef:
    if not a.dtype.is_float:
        return w("Mod", a, b)
    rest = w("Mod", a, b, fmod=1)
    return w("Where", w("Less", w("Mul", rest, w("Sign", b)), 0), w("Add", rest, b), rest)


def _floor_div(w: Emitter, a: TensorRef, b: TensorRef) -> TensorRef:
    quotient = w("Div", w("Sub", a, _mod(w, a, b)), b)
    return w("Where", w("Equal", b, 0), w("Div", a, b), w("Round", quotient)) if a.dtype.is_float else quotient


def _trunc_div(w: Emitter, a: TensorRef, b: TensorRef) -> TensorRef:
    if a.dtype.is_float:
        return _UNARY[UnaryKind.TRUNC](w, w("Div", a, b))
    # ONNX Runtime's optimizer turns `1 / b * c` into `c / b`, in integers too. The maximum hides the division from it.
    quotient = ordered(w, w("Div", a, b))
    return w("Max", quotient, quotient.dtype.range[0])


def _power(w: Emitter, a: TensorRef, b: TensorRef) -> TensorRef:
    dtype = a.dtype if a.dtype.is_float or a.dtype is DType.INT32 else DType.INT64
    return w("Pow", w.cast(a, dtype), w.cast(b, dtype))


def _atan2(w: Emitter, y: TensorRef, x: TensorRef) -> TensorRef:
    def is_negative(t: TensorRef) -> TensorRef:  # The reciprocal tells -0 from 0.
        return w("Less", w("Add", t, w("Reciprocal", t)), 0)

    angle = w("Where", w("Equal", y, 0), 0, w("Atan", w("Div", y, x)))
    turned = w("Where", is_negative(y), w("Sub", angle, math.pi), w("Add", angle, math.pi))
    return w("Where", is_negative(x), turned, angle)


_BINARY: dict[BinaryKind, Callable[[Emitter, TensorRef, TensorRef], TensorRef]] = {
    BinaryKind.FLOOR_DIV: _floor_div,
    BinaryKind.TRUNC_DIV: _trunc_div,
    BinaryKind.MOD: _mod,
    BinaryKind.FMOD: lambda w, a, b: w("Mod", a, b, fmod=1),
    BinaryKind.POW: _power,
    BinaryKind.MAXIMUM: lambda w, a, b: w("Max", ordered(w, a), ordered(w, b)),
    BinaryKind.MINIMUM: lambda w, a, b: w("Min", ordered(w, a), ordered(w, b)),
    BinaryKind.ATAN2: _atan2,
    BinaryKind.PRELU: lambda w, a, b: w("Where", w("Greater", a, 0), a, w("Mul", a, b)),
}
"""The other kinds have the same name in ONNX."""


@writes(ops.Binary)
def binary(w: Emitter, op: ops.Binary, a: Value, b: Value) -> TensorRef:
    if op.kind is BinaryKind.PRELU and a.type.real.dtype.is_float and broadcast(a.shape, b.shape) == a.shape:
        return w("PRelu", a, b)
    if op.kind in _BINARY:
        return _BINARY[op.kind](w, w.widened(a), w.widened(b))
    is_bitwise = op.kind in (BinaryKind.AND, BinaryKind.OR, BinaryKind.XOR) and a.dtype is not DType.BOOL
    return w("Bitwise" * is_bitwise + op.kind.title(), a, b)


_COMPARE = {kind: name for name, kind in COMPARISONS.items()}


def ordered(w: Emitter, x: Value | TensorRef) -> TensorRef:
    """`x` in a type that runtimes can rank and choose from, as few can with bool and narrow integers."""
    x = w.widened(x)
    return w.cast(x, DType.INT32 if x.dtype.bits < 32 else DType.INT64 if x.dtype is DType.UINT32 else x.dtype)


@writes(ops.Compare)
def compare(w: Emitter, op: ops.Compare, a: Value, b: Value) -> TensorRef:
    result = w(_COMPARE.get(op.kind, "Equal"), ordered(w, a), ordered(w, b))
    return w("Not", result) if op.kind is CompareKind.NOT_EQUAL else result


@writes(ops.Where)
def where(w: Emitter, op: ops.Where, condition: Value, a: Value, b: Value) -> TensorRef:
    return w("Where", condition, ordered(w, a), ordered(w, b))


@writes(ops.Cast)
def cast(w: Emitter, op: ops.Cast, x: Value) -> TensorRef:
    return w.cast(x, op.dtype)


@writes(ops.Quantize, ops.Dequantize)
def convert(w: Emitter, op: ops.Quantize | ops.Dequantize, x: Value) -> TensorRef:
    return w.widened(x)


@writes(ops.Reinterpret)
def reinterpret(w: Emitter, op: ops.Reinterpret, x: Value) -> TensorRef:
    return w.stored(x)
