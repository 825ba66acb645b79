"""Arithmetic, comparisons and activations."""

import math
from functools import partial

from pocketgraph.converter.formats.pytorch.context import (
    CONVERTERS,
    Context,
    Operand,
    converts,
    known,
    refuse_training,
)
from pocketgraph.schema import ops
from pocketgraph.schema.dims import Expr
from pocketgraph.schema.graph import Value
from pocketgraph.schema.types import DType

_SAME_NAME = (
    *("abs", "neg", "reciprocal", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "erf", "sigmoid", "silu"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "sign"),
)
_UNARY = {
    **{name: name for name in _SAME_NAME},
    "hardsigmoid": "hard_sigmoid",
    "hardswish": "hard_swish",
    "bitwise_not": "not",
    "logical_not": "not",
}
_BINARY = {
    "pow": ("pow.Tensor_Tensor", "pow.Scalar"),
    "mod": ("remainder.Tensor", "remainder.Scalar", "remainder.Scalar_Tensor"),
    "fmod": ("fmod.Tensor", "fmod.Scalar"),
    "floor_div": ("floor_divide", "floor_divide.Scalar"),
    "mul": ("mul.Tensor", "mul.Scalar"),
    "atan2": ("atan2",),
    "maximum": ("maximum",),
    "minimum": ("minimum",),
    **{kind: (f"bitwise_{kind}.Tensor", f"bitwise_{kind}.Scalar", f"logical_{kind}") for kind in ("and", "or", "xor")},
}
_ON_BOOL = {"add": "or", "mul": "and", "maximum": "or", "minimum": "and"}
COMPARISONS = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}


def _unary(kind: str, c: Context, x: Value) -> Value:
    return x if kind == "sign" and c.dtype is DType.BOOL else c.unary(kind, c.tensor(x))


def _rounding(kind: str, c: Context, x: Value) -> Value:
    return c.unary(kind, x) if x.dtype.is_float else x


def _binary(kind: str, c: Context, a: Operand, b: Operand) -> Value:
    return c.binary(_ON_BOOL.get(kind, kind) if c.dtype is DType.BOOL else kind, a, b)


def _comparison(kind: str, c: Context, a: Value, b: Operand) -> Value:
    return c.compare(kind, c.tensor(a, c.operand_dtype), b)


CONVERTERS.update({name: partial(_unary, kind) for name, kind in _UNARY.items()})
CONVERTERS.update({kind: partial(_rounding, kind) for kind in ("floor", "ceil", "round", "trunc")})
CONVERTERS.update({name: partial(_binary, kind) for kind, names in _BINARY.items() for name in names})
for _overload in ("Tensor", "Scalar"):
    CONVERTERS.update({f"{name}.{_overload}": partial(_comparison, kind) for name, kind in COMPARISONS.items()})


def scaled(c: Context, x: Operand, factor: Operand) -> Value:
    return c.tensor(x) if factor == 1 else c.binary("mul", x, factor)


@converts("add.Tensor", "add.Scalar")
def _add(c: Context, a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    return _binary("add", c, a, scaled(c, b, alpha))


@converts("sub.Tensor", "sub.Scalar")
def _sub(c: Context, a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    return c.binary("sub", a, scaled(c, b, alpha))


@converts("div.Tensor", "div.Scalar", "div.Tensor_mode", "div.Scalar_mode")
def _div(c: Context, a: Operand, b: Operand, rounding_mode: str | None = None) -> Value:
    return c.binary(f"{rounding_mode}_div" if rounding_mode else "div", a, b)


@converts("pow.Tensor_Scalar")
def _pow(c: Context, x: Value, exponent: Operand) -> Value:
    if exponent in (2, 3):
        square = c.binary("mul", x, x)
        return square if exponent == 2 else c.binary("mul", square, x)
    if exponent in (0.5, -0.5):
        return _unary("sqrt" if exponent == 0.5 else "rsqrt", c, x)
    return c.binary("pow", x, exponent)


@converts("round.decimals")
def _round_decimals(c: Context, x: Value, decimals: int) -> Value:
    there, back = ("mul", "div") if decimals >= 0 else ("div", "mul")
    return c.binary(back, c.unary("round", c.binary(there, x, 10.0 ** abs(decimals))), 10.0 ** abs(decimals))


def _logarithm(base: float, c: Context, x: Value) -> Value:
    return c.binary("mul", _unary("log", c, x), 1 / math.log(base))


CONVERTERS.update(log2=partial(_logarithm, 2), log10=partial(_logarithm, 10))


@converts("exp2")
def _exp2(c: Context, x: Value) -> Value:
    return c.binary("pow", 2, x)


@converts("erfc")
def _erfc(c: Context, x: Value) -> Value:
    return c.binary("sub", 1, _unary("erf", c, x))


@converts("isnan")
def _isnan(c: Context, x: Value) -> Value:
    return c.compare("not_equal", x, x)


@converts("isinf")
def _isinf(c: Context, x: Value) -> Value:
    return c.compare("equal", c.unary("abs", x), math.inf) if x.dtype.is_float else c.full(x.shape, False)


def _ignoring_nan(kind: str, c: Context, a: Value, b: Value) -> Value:
    return c.where(_isnan(c, a), b, c.where(_isnan(c, b), a, _binary(kind, c, a, b)))


CONVERTERS.update(fmax=partial(_ignoring_nan, "maximum"), fmin=partial(_ignoring_nan, "minimum"))


@converts("signbit")
def _signbit(c: Context, x: Value) -> Value:
    """Only its reciprocal tells -0.0 from 0.0."""
    x = x if x.dtype.is_float else c.tensor(x, DType.FLOAT32)
    return c.compare("less", c.binary("minimum", x, c.unary("reciprocal", x), x.dtype), 0)


@converts("copysign.Tensor", "copysign.Scalar")
def _copysign(c: Context, x: Value, sign: Operand) -> Value:
    size = _unary("abs", c, x)
    return c.where(_signbit(c, c.tensor(sign)), c.unary("neg", size), size)


@converts("hypot")
def _hypot(c: Context, a: Value, b: Value) -> Value:
    return c.unary("sqrt", c.binary("add", c.binary("mul", a, a), c.binary("mul", b, b)))


@converts("ldexp.Tensor", "bitwise_left_shift.Tensor", "bitwise_left_shift.Tensor_Scalar")
@converts("__lshift__.Tensor", "__lshift__.Scalar")
def _shift_left(c: Context, x: Value, bits: Operand) -> Value:
    return c.binary("mul", x, c.binary("pow", 2, bits))


@converts("bitwise_right_shift.Tensor", "bitwise_right_shift.Tensor_Scalar", "__rshift__.Tensor", "__rshift__.Scalar")
def _shift_right(c: Context, x: Value, bits: Operand) -> Value:
    """The divisor may not fit in the type of `x`, so it is made in int64, which holds up to 2 ** 62."""
    divisor = c.binary("pow", 2, c.binary("minimum", bits, 62, DType.INT64), DType.INT64)
    shifted = c.binary("floor_div", x, divisor, DType.INT64)
    last = c.binary("floor_div", shifted, 2, DType.INT64)
    return (
        c.where(c.compare("greater", c.tensor(bits, DType.INT64), 62), last, shifted) if c.dtype.bits > 32 else shifted
    )


@converts("fake_quantize_per_tensor_affine", "fake_quantize_per_tensor_affine.tensor_qparams")
def _fake_quantize(c: Context, x: Value, scale: Operand, zero_point: Operand, low: int, high: int) -> Value:
    steps = c.binary("add", c.unary("round", c.binary("mul", x, c.binary("div", 1, scale))), zero_point)
    return c.binary("mul", c.binary("sub", c(ops.Clamp((float(low), float(high))), steps), zero_point), scale)


@converts("fake_quantize_per_channel_affine")
def _fake_quantize_channels(c: Context, x: Value, scale: Value, zero: Value, axis: int, low: int, high: int) -> Value:
    along = (-1, *(1,) * len(x.shape[axis:][1:]))
    return _fake_quantize(c, x, c.reshape(scale, along), c.reshape(zero, along), low, high)


@converts("where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar")
def _where(c: Context, condition: Value, a: Operand, b: Operand) -> Value:
    return c.where(condition, a, b)


@converts("masked_fill.Scalar", "masked_fill.Tensor")
def _masked_fill(c: Context, x: Value, mask: Value, value: Operand) -> Value:
    return c.where(mask, value, x)


@converts("clamp", "clamp.Tensor", "hardtanh", "clamp_min", "clamp_min.Tensor")
def _clamp(c: Context, x: Value, low: Operand | None, high: Operand | None = None) -> Value:
    x = c.tensor(x)
    if isinstance(low, Value | Expr) or isinstance(high, Value | Expr) or not x.dtype.is_float:
        x = x if low is None else c.binary("maximum", x, low)
        return x if high is None else c.binary("minimum", x, high)
    most = math.inf if high is None else float(high)
    return c(ops.Clamp((min(-math.inf if low is None else float(low), most), most)), x)


@converts("relu")
def _relu(c: Context, x: Value) -> Value:
    return c(ops.RELU, x)


@converts("leaky_relu")
def _leaky_relu(c: Context, x: Value, slope: Operand) -> Value:
    return c(ops.LeakyRelu(float(known(slope, "slope"))), x)


@converts("prelu")
def _prelu(c: Context, x: Value, slopes: Value) -> Value:
    return c.binary("prelu", x, c.reshape(slopes, (-1, *(1,) * (x.type.rank - 2)) if x.shape else ()))


@converts("gelu")
def _gelu(c: Context, x: Value, approximate: str) -> Value:
    return c.unary("gelu_tanh" if approximate == "tanh" else "gelu", x)


@converts("elu")
def _elu(c: Context, x: Value, alpha: Operand, scale: Operand, input_scale: Operand) -> Value:
    if alpha == input_scale == 1:
        return scaled(c, c.unary("elu", x), scale)
    negative = scaled(c, c.unary("expm1", scaled(c, x, input_scale)), alpha)
    return scaled(c, c.where(c.compare("greater", x, 0), x, negative), scale)


@converts("softplus")
def _softplus(c: Context, x: Value, beta: Operand, threshold: Operand) -> Value:
    steep = scaled(c, x, beta)
    smooth = scaled(c, c.unary("softplus", steep), 1 / known(beta, "beta"))
    if known(threshold, "threshold") >= 20:  # From there on, float32 cannot tell the curve from the line.
        return smooth
    return c.where(c.compare("greater", steep, threshold), x, smooth)


@converts("mish")
def _mish(c: Context, x: Value) -> Value:
    return c.binary("mul", x, c.unary("tanh", c.unary("softplus", x)))


@converts("native_dropout")
def _dropout(c: Context, x: Value, probability: float, training: bool | None) -> tuple[Value]:
    refuse_training(training is not False and probability)
    return (x,)
