"""Arithmetic, comparisons, activations and casts."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np
from onnx import TensorProto

from pocketgraph.converter.formats.onnx.reader.builder import OnnxBuilder
from pocketgraph.converter.formats.onnx.reader.table import Table, choice
from pocketgraph.converter.formats.onnx.tables import COMPARISONS, dtype_of
from pocketgraph.schema import ops
from pocketgraph.schema.builder import axis_of
from pocketgraph.schema.errors import require
from pocketgraph.schema.graph import Value
from pocketgraph.schema.types import DType

table = Table()

_UNARY = (
    *("Abs", "Neg", "Sign", "Reciprocal", "Sqrt", "Exp", "Expm1", "Log", "Log1p", "Erf", "Sigmoid", "Softplus", "Not"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
    *("Floor", "Ceil", "Round"),
)
_RENAMED = {"HardSwish": "hard_swish", "BitwiseNot": "not", "com.microsoft.Gelu": "gelu"}
_BINARY = {"Add": "add", "Mul": "mul", "PRelu": "prelu", "And": "and", "Or": "or", "Xor": "xor"}
_BITWISE = {"BitwiseAnd": "and", "BitwiseOr": "or", "BitwiseXor": "xor"}
_VARIADIC = {"Sum": "add", "Max": "maximum", "Min": "minimum"}


def _unary(kind: str, b: OnnxBuilder, x: Value) -> Value:
    return b.unary(kind, x)


def _binary(kind: str, b: OnnxBuilder, x: Value, y: Value) -> Value:
    return b.binary(kind, x, y)


def _compare(kind: str, b: OnnxBuilder, x: Value, y: Value) -> Value:
    return b.compare(kind, x, y)


def _variadic(kind: str, b: OnnxBuilder, first: Value, *others: Value) -> Value:
    return reduce(partial(b.binary, kind), others, first)


for _function, _kinds in (
    (_unary, {name: name.lower() for name in _UNARY} | _RENAMED),
    (_binary, _BINARY | _BITWISE),
    (_compare, COMPARISONS),
    (_variadic, _VARIADIC),
):
    for _name, _kind in _kinds.items():
        table(_name)(partial(_function, _kind))


@table("Sub")
def sub(b: OnnxBuilder, x: Value, y: Value) -> Value:
    """`x - log(sum(exp(x)))` along one axis becomes a log softmax, which keeps the digits of a result near zero."""
    match _makers(b, y, 3):
        case [
            ops.Unary(ops.UnaryKind.LOG),
            ops.Reduce(ops.ReduceKind.SUM, (axis,), True),
            ops.Unary(ops.UnaryKind.EXP),
        ], source if source is x:
            return b(ops.LogSoftmax(axis), x)
    return b.binary("sub", x, y)


def _makers(b: OnnxBuilder, x: Value, most: int) -> tuple[list[ops.Op], Value]:
    """The ops of one input that lead to `x`, last first, and what the first of them reads."""
    found: list[ops.Op] = []
    while len(found) < most and (node := b.producers.get(x)) is not None and len(node.inputs) == 1:
        found.append(node.op)
        x = node.inputs[0]
    return found, x


@table("Div")
def div(b: OnnxBuilder, x: Value, y: Value) -> Value:
    return b.binary("div" if x.type.real.dtype.is_float else "trunc_div", x, y)


@table("Mod")
def mod(b: OnnxBuilder, x: Value, y: Value, *, fmod: int = 0) -> Value:
    return b.binary("fmod" if fmod else "mod", x, y)


@table("Pow")
def power(b: OnnxBuilder, x: Value, y: Value) -> Value:
    dtype = x.type.real.dtype
    common = DType.FLOAT64 if dtype.is_integer and y.type.real.dtype.is_float else dtype
    return b.cast(b.binary("pow", b.cast(x, common), b.cast(y, common)), dtype)


@table("Mean")
def mean(b: OnnxBuilder, first: Value, *others: Value) -> Value:
    return b.binary("div", _variadic("add", b, first, *others), 1 + len(others))


@table("BitShift")
def bit_shift(b: OnnxBuilder, x: Value, amount: Value, *, direction: str) -> Value:
    """An amount that is negative or too large leaves only what the sign bit fills in."""
    require(x.dtype.is_integer, f"it takes integers, not {x.dtype}")
    is_left, bits = choice("direction", direction, {"LEFT": True, "RIGHT": False}), x.dtype.bits
    count = bits if is_left else x.dtype.range[1].bit_length()  # The sign bit's power of two is no divisor.
    inside = b.binary("and", b.compare("less", amount, count), b.compare("greater_equal", amount, 0))
    powers = b.constant((np.uint64(1) << np.arange(count, dtype=np.uint64)).astype(x.dtype.numpy))
    factor = b(ops.Gather(), powers, b.cast(b.where(inside, amount, 0), DType.INT64))
    if is_left:
        return b.where(inside, b.times(x, factor), 0)
    fill = b.where(b.compare("less", x, 0), b.scalar(-1, x), 0)
    return b.where(inside, b.binary("floor_div", x, factor), fill)


@table("Where")
def where(b: OnnxBuilder, condition: Value, x: Value, y: Value) -> Value:
    return b.where(condition, x, y)


@table("IsNaN")
def is_nan(b: OnnxBuilder, x: Value) -> Value:
    return b.compare("not_equal", x, x)


@table("IsInf")
def is_inf(b: OnnxBuilder, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    if detect_negative and detect_positive:
        return b.compare("equal", b.unary("abs", x), math.inf)
    return b.compare("equal", x, math.inf if detect_positive else -math.inf if detect_negative else math.nan)


@table("Cast")
def cast(b: OnnxBuilder, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    """A model of 16-bit floats runs in float32, so only constants are rounded. The rest concerns 8-bit floats."""
    dtype = DType.FLOAT32 if to == TensorProto.BFLOAT16 else dtype_of(to)
    return b.cast(x, DType.FLOAT32 if dtype is DType.FLOAT16 and not x.is_constant else dtype)


@table("CastLike")
def cast_like(b: OnnxBuilder, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    require(like not in b.four_bit, "casting to 4 bits is not supported")
    return b.cast(x, like.type.real.dtype)


@table("Relu")
def relu(b: OnnxBuilder, x: Value) -> Value:
    return b(ops.RELU, x)


@table("Clip")
def clip(b: OnnxBuilder, x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    if all(bound is None or bound.is_constant for bound in (min, max)):
        low = -math.inf if min is None else b.number(min, "minimum")
        high = math.inf if max is None else b.number(max, "maximum")
        if x.type.real.dtype is DType.FLOAT32:  # Exporters write the greatest float for "no bound".
            low, high = (math.inf * bound if abs(bound) >= np.finfo(np.float32).max else bound for bound in (low, high))
        if low <= high and (float(low), float(high)) == (low, high):
            return x if (low, high) == ops.UNBOUNDED else b(ops.Clamp((float(low), float(high))), x)
    for kind, bound in ("maximum", min), ("minimum", max):
        if bound is not None:
            x = b.binary(kind, x, b.cast(b.reshape(bound, ()), x.type.real.dtype))
    return x


@table("LeakyRelu")
def leaky_relu(b: OnnxBuilder, x: Value, *, alpha: float = 0.01) -> Value:
    return b(ops.LeakyRelu(alpha), x)


@table("ThresholdedRelu")
def thresholded_relu(b: OnnxBuilder, x: Value, *, alpha: float = 1.0) -> Value:
    return b.where(b.compare("greater", x, alpha), x, 0)


@table("Elu")
def elu(b: OnnxBuilder, x: Value, *, alpha: float = 1.0) -> Value:
    if alpha == 1:
        return b.unary("elu", x)
    return b.where(b.compare("greater", x, 0), x, b.times(b.unary("elu", x), alpha))


@table("Selu")
def selu(b: OnnxBuilder, x: Value, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Value:
    return b.times(elu(b, x, alpha=alpha), gamma)


@table("Celu")
def celu(b: OnnxBuilder, x: Value, *, alpha: float = 1.0) -> Value:
    below = b.times(b.unary("expm1", b.binary("div", x, alpha)), alpha)
    return b.where(b.compare("greater", x, 0), x, below)


@table("HardSigmoid")
def hard_sigmoid(b: OnnxBuilder, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    if math.isclose(alpha, 1 / 6, rel_tol=1e-6) and beta == 0.5:
        return b.unary("hard_sigmoid", x)
    return b(ops.Clamp((0.0, 1.0)), b.plus(b.times(x, alpha), beta))


@table("Softsign")
def softsign(b: OnnxBuilder, x: Value) -> Value:
    return b.binary("div", x, b.plus(b.unary("abs", x), 1))


@table("Mish")
def mish(b: OnnxBuilder, x: Value) -> Value:
    return b.times(x, b.unary("tanh", b.unary("softplus", x)))


@table("Swish")
def swish(b: OnnxBuilder, x: Value, *, alpha: float = 1.0) -> Value:
    return b.unary("silu", x) if alpha == 1 else b.times(x, b.unary("sigmoid", b.times(x, alpha)))


@table("com.microsoft.QuickGelu")
def quick_gelu(b: OnnxBuilder, x: Value, *, alpha: float = 1.702) -> Value:
    return swish(b, x, alpha=alpha)


@table("Gelu")
def gelu(b: OnnxBuilder, x: Value, *, approximate: str = "none") -> Value:
    return b.unary(choice("approximation", approximate, {"none": "gelu", "tanh": "gelu_tanh"}), x)


@table("com.microsoft.BiasGelu")
def bias_gelu(b: OnnxBuilder, x: Value, bias: Value) -> Value:
    return b.unary("gelu", b.plus(x, bias))


@table("com.microsoft.FastGelu")
def fast_gelu(b: OnnxBuilder, x: Value, bias: Value | None = None) -> Value:
    return b.unary("gelu_tanh", b.plus(x, bias))


@table("Shrink")
def shrink(b: OnnxBuilder, x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    real = x if x.type.real.dtype.is_float else b.cast(x, DType.FLOAT64)
    above = b.where(b.compare("greater", real, lambd), b.plus(real, -bias), 0)
    return b.cast(b.where(b.compare("less", real, -lambd), b.plus(real, bias), above), x.type.real.dtype)


@table("Dropout")
def dropout(
    b: OnnxBuilder, x: Value, ratio: Value | None = None, training: Value | None = None, *, seed: int = 0
) -> tuple[Value, Value]:
    if training is not None and b.number(training, "training mode"):
        require(ratio is not None and b.number(ratio, "ratio") == 0, "it is random; export the model for inference")
    return x, b.broadcast(b.constant(True) if b.opset >= 10 else b.scalar(1, x), x.shape)


@table("BitCast")
def bit_cast(b: OnnxBuilder, x: Value, *, to: int) -> Value:
    """A float16 tensor is computed in float32 here, so its width is told from that of the result."""
    dtype = dtype_of(to)
    x = b.widened(x)
    x = b(ops.Cast(DType.FLOAT16), x) if dtype.bits == 16 and x.dtype is DType.FLOAT32 else x
    if dtype is DType.BOOL:
        return b.compare("not_equal", x, 0)
    return b.widened(x if x.dtype is dtype else b(ops.BitCast(dtype), x))


@table("OneHot")
def one_hot(b: OnnxBuilder, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    rank, count = indices.type.rank + 1, b.size_in(b.cast(depth, DType.INT64), "depth")
    axis, indices = axis_of(axis, rank), b.cast(indices, DType.INT64)
    if b.opset >= 11:
        indices = b.where(b.compare("less", indices, 0), b.plus(indices, b(ops.Size(count))), indices)
    hit = b.compare("equal", b.unsqueeze(indices, axis), b.along(b(ops.Arange(count)), axis, rank))
    return b.where(hit, b.pick(values, 0, 1), b.pick(values, 0, 0))


def _affine(b: OnnxBuilder, x: Value, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return b.plus(b.times(x, alpha), beta)


def _scaled_tanh(b: OnnxBuilder, x: Value, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return b.times(b.unary("tanh", b.times(x, beta)), alpha)


ACTIVATIONS: dict[str, tuple[int, Callable[..., Value]]] = {
    "sigmoid": (0, lambda b, x: b.unary("sigmoid", x)),
    "tanh": (0, lambda b, x: b.unary("tanh", x)),
    "softplus": (0, lambda b, x: b.unary("softplus", x)),
    "relu": (0, relu),
    "softsign": (0, softsign),
    "leakyrelu": (1, leaky_relu),
    "thresholdedrelu": (1, thresholded_relu),
    "elu": (1, elu),
    "hardsigmoid": (2, hard_sigmoid),
    "selu": (2, selu),
    "affine": (2, _affine),
    "scaledtanh": (2, _scaled_tanh),
}
"""Those that a recurrent or fused layer can name, each with how many parameters it takes."""
