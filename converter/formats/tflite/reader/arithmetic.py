"""Elementwise ops, changes of type, reductions and normalizations."""

from __future__ import annotations

import math
from functools import reduce

import numpy as np

from pocketgraph.converter.formats.tflite.file import Type
from pocketgraph.converter.formats.tflite.reader import tensors
from pocketgraph.converter.formats.tflite.reader.call import Call, axis_in, converts
from pocketgraph.converter.formats.tflite.reader.items import Complex, Item, Variant
from pocketgraph.schema import ops
from pocketgraph.schema.errors import require
from pocketgraph.schema.graph import Value
from pocketgraph.schema.ops import BinaryKind, ReduceKind, UnaryKind
from pocketgraph.schema.types import DType

_SAME_NAME = "ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOG NEG ROUND RSQRT SIGN SIN SQRT TANH"
_FLEX = "Acos Acosh Asin Asinh Atan Atanh Cosh Erf Expm1 Log1p Sinh Softplus Tan"
"""TensorFlow's own ops, which a converter leaves in a file for want of a builtin."""

_UNARY: dict[str, ops.Op] = {
    **{code: ops.Unary(UnaryKind[code]) for code in _SAME_NAME.split()},
    **{f"Flex{name}": ops.Unary(UnaryKind(name.lower())) for name in _FLEX.split()},
    "LOGISTIC": ops.Unary(UnaryKind.SIGMOID),
    "LOGICAL_NOT": ops.Unary(UnaryKind.NOT),
    "RELU": ops.RELU,
    "RELU6": ops.RELU6,
    "RELU_0_TO_1": ops.Clamp((0.0, 1.0)),
    "RELU_N1_TO_1": ops.Clamp((-1.0, 1.0)),
}

_BINARY = {
    **{code: BinaryKind[code] for code in "ADD ATAN2 DIV FLOOR_DIV MAXIMUM MINIMUM MUL POW PRELU SUB".split()},  # noqa: SIM905
    "BITWISE_XOR": BinaryKind.XOR,
    "FLOOR_MOD": BinaryKind.MOD,
    "LOGICAL_AND": BinaryKind.AND,
    "LOGICAL_OR": BinaryKind.OR,
    "STABLEHLO_ADD": BinaryKind.ADD,
    "STABLEHLO_AND": BinaryKind.AND,
    "STABLEHLO_MAXIMUM": BinaryKind.MAXIMUM,
    "STABLEHLO_MINIMUM": BinaryKind.MINIMUM,
    "STABLEHLO_MULTIPLY": BinaryKind.MUL,
}

_REDUCTIONS = {
    "MEAN": ReduceKind.MEAN,
    "REDUCE_ALL": ReduceKind.MIN,
    "REDUCE_ANY": ReduceKind.MAX,
    "REDUCE_MAX": ReduceKind.MAX,
    "REDUCE_MIN": ReduceKind.MIN,
    "REDUCE_PROD": ReduceKind.PROD,
    "SUM": ReduceKind.SUM,
}


@converts(*_UNARY)
def unary(call: Call) -> Value:
    return call.result(_UNARY[call.operator.code], call.input(0))


@converts("GELU")
def gelu(call: Call) -> Value:
    return call.result(ops.Unary(UnaryKind.GELU_TANH if call.option("approximate") else UnaryKind.GELU), call.input(0))


@converts("LEAKY_RELU")
def leaky_relu(call: Call) -> Value:
    return call.result(ops.LeakyRelu(float(call.option("alpha"))), call.input(0))


@converts("SQUARE")
def square(call: Call) -> Value:
    return call.result(ops.MUL, call.input(0), call.input(0))


@converts(*_BINARY)
def binary(call: Call) -> Value:
    kind, a, b = _BINARY[call.operator.code], call.input(0), call.input(1)
    if kind is BinaryKind.DIV and a.type.real.dtype.is_integer:
        kind = BinaryKind.TRUNC_DIV
    elif kind is BinaryKind.MUL and a.dtype is DType.BOOL:
        kind = BinaryKind.AND
    return call.result(ops.Binary(kind, call.clamp), a, b)


@converts("RIGHT_SHIFT")
def right_shift(call: Call) -> Value:
    x = call.input(0)
    require(x.dtype.is_integer and x.dtype.bits <= 32, f"it cannot shift {x.dtype}")
    wide, bits = call.cast(x, DType.INT64), call.cast(call.input(1), DType.INT64)
    divisor = call(ops.Binary(BinaryKind.POW), call.scalar(2, bits), call(ops.Clamp((0, x.dtype.bits - 1)), bits))
    return call.cast(call(ops.Binary(BinaryKind.FLOOR_DIV), wide, divisor), x.dtype)


@converts("SQUARED_DIFFERENCE")
def squared_difference(call: Call) -> Value:
    difference = call(ops.SUB, call.input(0), call.input(1))
    return call.result(ops.MUL, difference, difference)


@converts("ADD_N")
def add_n(call: Call) -> Value:
    return reduce(lambda a, b: call(ops.ADD, a, b), call.inputs)


@converts(*(kind.name for kind in ops.CompareKind))
def compare(call: Call) -> Value:
    return call(ops.Compare(ops.CompareKind[call.operator.code]), call.input(0), call.input(1))


@converts("SELECT", "SELECT_V2")
def select(call: Call) -> Value:
    condition, a, b = call.input(0), call.input(1), call.input(2)
    if call.operator.code == "SELECT" and condition.type.rank == 1 and a.type.rank > 1:  # It chooses whole rows.
        condition = call.reshape(condition, condition.shape + (1,) * (a.type.rank - 1))
    return call.result(ops.Where(), condition, a, b)


@converts("QUANTIZE")
def quantize(call: Call) -> Value:
    quantization = tensors.inner_quantization(call.output())
    if quantization is None:
        raise Variant(f"to {call.output().type.name.lower()} without a scale")
    return call.scope.requantized(call.input(0), quantization)


@converts("DEQUANTIZE", "DENSIFY")
def widen(call: Call) -> Value:
    """The output's type brings the `Dequantize` that a value needs. A weight stays as small as it is stored."""
    return call.input(0)


@converts("FAKE_QUANT")
def fake_quant(call: Call) -> Value:
    """The range is first moved so that zero is one of its steps."""
    low, high, bits = call.option("min"), call.option("max"), call.option("num_bits")
    require(2 <= bits <= 16 and low < high and math.isfinite(high - low), "its range is empty; export the model again")
    steps = (1 << bits) - 1 - bool(call.option("narrow_range"))
    x, scale = call.input(0), (high - low) / steps
    low = -min(max(math.floor(0.5 - low / scale), 0), steps) * scale
    above = call(ops.SUB, call(ops.Clamp((low, low + steps * scale)), x), call.scalar(low, x))
    nearest = call(ops.ADD, call(ops.MUL, above, call.scalar(1 / scale, x)), call.scalar(0.5, x))
    rounded = call(ops.MUL, call(ops.Unary(UnaryKind.FLOOR), nearest), call.scalar(scale, x))
    return call.result(ops.ADD, rounded, call.scalar(low, x))


@converts("CAST")
def cast(call: Call) -> Item:
    """It takes and gives the stored integers of quantized tensors."""
    if isinstance(item := call.item(0), Complex):
        return item if call.output().type is Type.COMPLEX64 else cast(call.with_items([item.real]))
    x, stored = call.input(0), tensors.stored_quantization(call.tensor(0))
    if stored is not None and x.dtype is DType.INT4:
        x = call.constant(x.elements)
    elif stored is not None:
        x = call(ops.Reinterpret(), call.scope.requantized(x, stored))
    if call.output().type is Type.COMPLEX64:
        real = call.cast(x, DType.FLOAT32)
        return Complex(real, call(ops.Broadcast(real.shape), call.scalar(0, real)))
    y = call.cast(call.scope.widened(x), tensors.dtype_of(call.output()))
    stored, inner = tensors.stored_quantization(call.output()), tensors.inner_quantization(call.output())
    return y if inner is None else call.scope.requantized(call(ops.Reinterpret(), y, quantization=stored), inner)


@converts("BITCAST")
def bitcast(call: Call) -> Value:
    x, dtype = call.input(0), tensors.dtype_of(call.output())
    if not (x.type.real.dtype.is_integer and dtype.is_integer and dtype.bits == x.dtype.bits):
        raise Variant(f"from {x.dtype} to {dtype}")
    return call.cast(x, dtype)


@converts(*_REDUCTIONS)
def reduction(call: Call) -> Value:
    x, kind = call.input(0), _REDUCTIONS[call.operator.code]
    axes = tuple(sorted({axis_in(axis, x.type.rank) for axis in call.integers(1)})) if x.type.rank else ()
    keep_dims = bool(call.option("keep_dims"))
    if kind is ReduceKind.MEAN and x.type.real.dtype.is_integer:
        count = call.reshape(call.vector([math.prod(x.shape[axis] for axis in axes)], x.dtype), ())
        return call(ops.Binary(BinaryKind.TRUNC_DIV), call(ops.Reduce(ReduceKind.SUM, axes, keep_dims), x), count)
    return call.result(ops.Reduce(kind, axes, keep_dims), x)


@converts("ARG_MAX", "ARG_MIN")
def arg_reduction(call: Call) -> Value:
    x, kind = call.input(0), ops.ArgKind[call.operator.code.replace("_", "")]
    positions = call(ops.ArgReduce(kind, axis_in(call.integers(1, 1)[0], x.type.rank)), x)
    return call.cast(positions, tensors.dtype_of(call.output()))


@converts("CUMSUM")
def cumsum(call: Call) -> Value:
    x = call.input(0)
    axis = axis_in(call.integers(1, 1)[0], x.type.rank)
    size = x.shape[axis]
    if call.option("reverse"):
        x = call.slice(x, axis, size - 1, size, -1)
    if call.option("exclusive"):
        before = tuple(int(i == axis) for i in range(x.type.rank))
        x = call.slice(call(ops.Pad(before, (0,) * x.type.rank), x), axis, 0, size)
    sums = call.result(ops.Cumsum(axis), x)
    return call.slice(sums, axis, size - 1, size, -1) if call.option("reverse") else sums


@converts("TOPK_V2")
def top_k(call: Call) -> list[Value]:
    x = call.input(0)
    values, positions = call.scope.apply(ops.TopK(call.sizes(1, 1)[0], x.type.rank - 1), [x], [x.quantization])
    return [values, call.cast(positions, tensors.dtype_of(call.output(1)))]


@converts("SOFTMAX")
def softmax(call: Call) -> Value:
    x, beta = call.input(0), call.option("beta")
    return call.result(ops.Softmax(x.type.rank - 1), x if beta == 1 else call(ops.MUL, x, call.scalar(beta, x)))


@converts("LOG_SOFTMAX")
def log_softmax(call: Call) -> Value:
    return call.result(ops.LogSoftmax(call.input(0).type.rank - 1), call.input(0))


@converts("L2_NORMALIZATION")
def l2_normalization(call: Call) -> Value:
    x = call.input(0)
    power = call(ops.Reduce(ReduceKind.SUM, (x.type.rank - 1,), True), call(ops.MUL, x, x))
    length = call(ops.Clamp((1e-6, math.inf)), call(ops.Unary(UnaryKind.SQRT), power))
    return call.result(ops.Binary(BinaryKind.DIV, call.clamp), x, length)


@converts("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(call: Call) -> Value:
    """The sum over neighbouring channels is a pooling, with the channels laid along the width."""
    x, radius = call.input(0, 4), call.option("radius")
    width, padding = 2 * radius + 1, (0, 0, radius, radius)
    squares = call.reshape(call(ops.MUL, x, x), (x.shape[0], -1, x.shape[3], 1))
    mean = call.reshape(call(ops.AveragePool((1, width), (1, 1), padding, padding), squares), x.shape)
    with np.errstate(over="ignore"):
        scaled = call(ops.MUL, mean, call.scalar(call.option("alpha") * width, x))
    base = call(ops.ADD, scaled, call.scalar(call.option("bias"), x))
    return call.result(ops.MUL, x, call(ops.Binary(BinaryKind.POW), base, call.scalar(-call.option("beta"), x)))
