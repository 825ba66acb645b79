"""Elementwise ops, changes of type, reductions and normalizations."""

from __future__ import annotations

import math
from functools import reduce

from pocketgraph.converter.formats.arranging import shifted
from pocketgraph.converter.formats.tflite import builtins
from pocketgraph.converter.formats.tflite.file import Type
from pocketgraph.converter.formats.tflite.reader import tensors
from pocketgraph.converter.formats.tflite.reader.call import Call, converts
from pocketgraph.converter.formats.tflite.reader.items import Complex, Item, Variant
from pocketgraph.schema import dims, ops
from pocketgraph.schema.builder import axis_of
from pocketgraph.schema.errors import require
from pocketgraph.schema.graph import Value
from pocketgraph.schema.ops import BinaryKind, ReduceKind, UnaryKind
from pocketgraph.schema.types import DType

_FLEX = "Acos Acosh Asin Asinh Atan Atanh Cosh Erf Expm1 Log1p Sinh Softplus Tan"
"""TensorFlow's own ops, which a converter leaves in a file for want of a builtin."""

_UNARY: dict[str, ops.Op] = {
    **{code: ops.Unary(kind) for kind, code in builtins.UNARY.items()},
    **{f"Flex{name}": ops.Unary(UnaryKind(name.lower())) for name in _FLEX.split()},
    **{code: ops.Clamp(bounds) for bounds, code in builtins.CLAMPS.items()},
    "RELU_0_TO_1": ops.Clamp((0.0, 1.0)),
}

_BINARY = {
    **{code: kind for kind, code in (builtins.BINARY | builtins.LOGICAL).items()},
    "STABLEHLO_ADD": BinaryKind.ADD,
    "STABLEHLO_AND": BinaryKind.AND,
    "STABLEHLO_MAXIMUM": BinaryKind.MAXIMUM,
    "STABLEHLO_MINIMUM": BinaryKind.MINIMUM,
    "STABLEHLO_MULTIPLY": BinaryKind.MUL,
}

_REDUCTIONS = {code: kind for kind, code in (*builtins.REDUCTIONS.items(), *builtins.LOGICAL_REDUCTIONS.items())}


@converts(*_UNARY)
def unary(call: Call) -> Value:
    op = ops.Unary(UnaryKind.GELU_TANH) if call.option("approximate") else _UNARY[call.operator.code]
    return call.result(op, call.operand(0))


@converts("LEAKY_RELU")
def leaky_relu(call: Call) -> Value:
    return call.result(ops.LeakyRelu(float(call.option("alpha"))), call.operand(0))


@converts("SQUARE")
def square(call: Call) -> Value:
    return call.result(ops.MUL, call.operand(0), call.operand(0))


@converts(*_BINARY)
def binary(call: Call) -> Value:
    kind, a, b = _BINARY[call.operator.code], call.operand(0), call.operand(1)
    if kind is BinaryKind.DIV and a.type.real.dtype.is_integer:
        kind = BinaryKind.TRUNC_DIV
    elif kind is BinaryKind.MUL and a.dtype is DType.BOOL:
        kind = BinaryKind.AND
    return call.result(ops.Binary(kind, call.clamp), a, b)


@converts("RIGHT_SHIFT")
def right_shift(call: Call) -> Value:
    x = call.operand(0)
    require(x.dtype.is_integer and x.dtype.bits <= 32, f"it cannot shift {x.dtype}")
    bits = call(ops.Clamp((0, x.dtype.bits - 1)), call.cast(call.operand(1), DType.INT64))
    divisor = call.binary("pow", call.scalar(2, bits), bits)
    return call.cast(call.binary("floor_div", call.cast(x, DType.INT64), divisor), x.dtype)


@converts("SQUARED_DIFFERENCE")
def squared_difference(call: Call) -> Value:
    difference = call(ops.SUB, call.operand(0), call.operand(1))
    return call.result(ops.MUL, difference, difference)


@converts("ADD_N")
def add_n(call: Call) -> Value:
    return reduce(lambda a, b: call(ops.ADD, a, b), call.operands)


@converts(*(kind.name for kind in ops.CompareKind))
def compare(call: Call) -> Value:
    return call(ops.Compare(ops.CompareKind[call.operator.code]), call.operand(0), call.operand(1))


@converts("SELECT", "SELECT_V2")
def select(call: Call) -> Value:
    condition, a, b = call.operand(0), call.operand(1), call.operand(2)
    if call.operator.code == "SELECT" and condition.type.rank == 1 and a.type.rank > 1:  # It chooses whole rows.
        condition = call.along(condition, 0, a.type.rank)
    return call.result(ops.Where(), condition, a, b)


@converts("QUANTIZE")
def quantize(call: Call) -> Value:
    quantization = tensors.inner_quantization(call.output())
    if quantization is None:
        raise Variant(f"to {call.output().type.name.lower()} without a scale")
    return call.scope.requantized(call.operand(0), quantization)


@converts("DEQUANTIZE", "DENSIFY")
def widen(call: Call) -> Value:
    """The output's type brings the `Dequantize` that a value needs. A weight stays as small as it is stored."""
    return call.operand(0)


@converts("FAKE_QUANT")
def fake_quant(call: Call) -> Value:
    """The range is first moved so that zero is one of its steps."""
    low, high, bits = call.option("min"), call.option("max"), call.option("num_bits")
    require(2 <= bits <= 16 and low < high and math.isfinite(high - low), "its range is empty; export the model again")
    steps = (1 << bits) - 1 - bool(call.option("narrow_range"))
    x, scale = call.operand(0), (high - low) / steps
    low = -min(max(math.floor(0.5 - low / scale), 0), steps) * scale
    above = call.binary("sub", call(ops.Clamp((low, low + steps * scale)), x), low)
    rounded = call.times(call.unary("floor", call.plus(call.times(above, 1 / scale), 0.5)), scale)
    return call.result(ops.ADD, rounded, call.scalar(low, x))


@converts("CAST")
def cast(call: Call) -> Item:
    """It takes and gives the stored integers of quantized tensors."""
    if isinstance(item := call.item(0), Complex):
        return item if call.output().type is Type.COMPLEX64 else cast(call.with_items([item.real]))
    x, stored = call.operand(0), tensors.stored_quantization(call.declared(0))
    if stored is not None and x.dtype is DType.INT4:
        x = call.constant(x.elements)
    elif stored is not None:
        x = call(ops.Reinterpret(), call.scope.requantized(x, stored))
    if call.output().type is Type.COMPLEX64:
        real = call.cast(x, DType.FLOAT32)
        return Complex(real, call.full(real.shape, 0, real))
    y = call.cast(call.scope.widened(x), tensors.dtype_of(call.output()))
    stored, inner = tensors.stored_quantization(call.output()), tensors.inner_quantization(call.output())
    return y if inner is None else call.scope.requantized(call(ops.Reinterpret(), y, quantization=stored), inner)


@converts("BITCAST")
def bitcast(call: Call) -> Value:
    x, dtype = call.operand(0), tensors.dtype_of(call.output())
    if not (x.type.real.dtype.is_integer and dtype.is_integer and dtype.bits == x.dtype.bits):
        raise Variant(f"from {x.dtype} to {dtype}")
    return call.cast(x, dtype)


@converts(*_REDUCTIONS)
def reduction(call: Call) -> Value:
    x, kind = call.operand(0), _REDUCTIONS[call.operator.code]
    axes = tuple(sorted({axis_of(axis, x.type.rank) for axis in call.integers(1)})) if x.type.rank else ()
    keep_dims = bool(call.option("keep_dims"))
    if kind is ReduceKind.MEAN and x.type.real.dtype.is_integer:
        count = dims.product(x.shape[axis] for axis in axes)
        return call.binary("trunc_div", call.reduce("sum", x, axes, keep_dims), count)
    return call.result(ops.Reduce(kind, axes, keep_dims), x)


@converts("ARG_MAX", "ARG_MIN")
def arg_reduction(call: Call) -> Value:
    x, kind = call.operand(0), ops.ArgKind[call.operator.code.replace("_", "")]
    positions = call(ops.ArgReduce(kind, axis_of(call.integers(1, 1)[0], x.type.rank)), x)
    return call.cast(positions, tensors.dtype_of(call.output()))


@converts("CUMSUM")
def cumsum(call: Call) -> Value:
    x = call.operand(0)
    axis = axis_of(call.integers(1, 1)[0], x.type.rank)
    if call.option("reverse"):
        x = call.flip(x, axis)
    sums = call.result(ops.Cumsum(axis), shifted(call, x, axis, int(call.option("exclusive")), 0.0))
    return call.flip(sums, axis) if call.option("reverse") else sums


@converts("TOPK_V2")
def top_k(call: Call) -> list[Value]:
    x = call.operand(0)
    values, positions = call.apply(ops.TopK(call.sizes(1, 1)[0], x.type.rank - 1), [x], [x.quantization])
    return [values, call.cast(positions, tensors.dtype_of(call.output(1)))]


@converts("SOFTMAX")
def softmax(call: Call) -> Value:
    x = call.operand(0)
    return call.result(ops.Softmax(x.type.rank - 1), call.times(x, call.option("beta")))


@converts("LOG_SOFTMAX")
def log_softmax(call: Call) -> Value:
    return call.result(ops.LogSoftmax(call.operand(0).type.rank - 1), call.operand(0))


@converts("L2_NORMALIZATION")
def l2_normalization(call: Call) -> Value:
    x = call.operand(0)
    power = call(ops.Reduce(ReduceKind.SUM, (x.type.rank - 1,), True), call(ops.MUL, x, x))
    length = call(ops.Clamp((1e-6, math.inf)), call(ops.Unary(UnaryKind.SQRT), power))
    return call.result(ops.Binary(BinaryKind.DIV, call.clamp), x, length)


@converts("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(call: Call) -> Value:
    """The sum over neighbouring channels is a pooling, with the channels laid along the width."""
    x, radius = call.operand(0, 4), call.option("radius")
    width, padding = 2 * radius + 1, (0, 0, radius, radius)
    squares = call.reshape(call(ops.MUL, x, x), (x.shape[0], -1, x.shape[3], 1))
    mean = call.reshape(call(ops.AveragePool((1, width), (1, 1), padding, padding), squares), x.shape)
    base = call.plus(call.times(mean, call.option("alpha") * width), call.option("bias"))
    return call.result(ops.MUL, x, call.binary("pow", base, -call.option("beta")))
