"""Arithmetic, comparisons and activations."""

import math
from functools import partial

from pocketgraph.converter.formats.formulas import Term, erfc, hypot
from pocketgraph.converter.formats.pytorch.builder import CONVERTERS, FxBuilder, converts, known, refuse_training
from pocketgraph.schema import ops
from pocketgraph.schema.builder import Operand
from pocketgraph.schema.dims import Expr
from pocketgraph.schema.graph import Value
from pocketgraph.schema.types import DType

_SAME_NAME = (
    *("abs", "neg", "reciprocal", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "log2", "log10", "erf"),
    *("sigmoid", "silu"),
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


def _unary(kind: str, g: FxBuilder, x: Value) -> Value:
    return x if kind == "sign" and g.dtype is DType.BOOL else g.unary(kind, g.tensor(x))


def _rounding(kind: str, g: FxBuilder, x: Value) -> Value:
    return g.unary(kind, x) if x.dtype.is_float else x


def _binary(kind: str, g: FxBuilder, a: Operand, b: Operand) -> Value:
    return g.promoted(_ON_BOOL.get(kind, kind) if g.dtype is DType.BOOL else kind, a, b)


def _comparison(kind: str, g: FxBuilder, a: Value, b: Operand) -> Value:
    return g.compare(kind, g.tensor(a, g.operand_dtype), g.tensor(b, g.operand_dtype))


CONVERTERS.update({name: partial(_unary, kind) for name, kind in _UNARY.items()})
CONVERTERS.update({kind: partial(_rounding, kind) for kind in ("floor", "ceil", "round", "trunc")})
CONVERTERS.update({name: partial(_binary, kind) for kind, names in _BINARY.items() for name in names})
for _overload in ("Tensor", "Scalar"):
    CONVERTERS.update({f"{name}.{_overload}": partial(_comparison, kind) for name, kind in COMPARISONS.items()})


def scaled(g: FxBuilder, x: Operand, factor: Operand) -> Value:
    return g.tensor(x) if factor == 1 else g.promoted("mul", x, factor)


@converts("add.Tensor", "add.Scalar")
def _add(g: FxBuilder, a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    return _binary("add", g, a, scaled(g, b, alpha))


@converts("sub.Tensor", "sub.Scalar")
def _sub(g: FxBuilder, a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    return g.promoted("sub", a, scaled(g, b, alpha))


@converts("div.Tensor", "div.Scalar", "div.Tensor_mode", "div.Scalar_mode")
def _div(g: FxBuilder, a: Operand, b: Operand, rounding_mode: str | None = None) -> Value:
    return g.promoted(f"{rounding_mode}_div" if rounding_mode else "div", a, b)


@converts("pow.Tensor_Scalar")
def _pow(g: FxBuilder, x: Value, exponent: Operand) -> Value:
    if exponent in (2, 3):
        square = g.promoted("mul", x, x)
        return square if exponent == 2 else g.promoted("mul", square, x)
    if exponent in (0.5, -0.5):
        return _unary("sqrt" if exponent == 0.5 else "rsqrt", g, x)
    return g.promoted("pow", x, exponent)


@converts("round.decimals")
def _round_decimals(g: FxBuilder, x: Value, decimals: int) -> Value:
    there, back = ("mul", "div") if decimals >= 0 else ("div", "mul")
    return g.promoted(back, g.unary("round", g.promoted(there, x, 10.0 ** abs(decimals))), 10.0 ** abs(decimals))


@converts("exp2")
def _exp2(g: FxBuilder, x: Value) -> Value:
    return g.promoted("pow", 2, x)


@converts("erfc")
def _erfc(g: FxBuilder, x: Value) -> Value:
    return erfc(Term(g, g.tensor(x))).value


@converts("isnan")
def _isnan(g: FxBuilder, x: Value) -> Value:
    return g.compare("not_equal", x, x)


@converts("isinf")
def _isinf(g: FxBuilder, x: Value) -> Value:
    return g.compare("equal", g.unary("abs", x), math.inf) if x.dtype.is_float else g.filled(x.shape, False)


def _ignoring_nan(kind: str, g: FxBuilder, a: Value, b: Value) -> Value:
    return g.choice(_isnan(g, a), b, g.choice(_isnan(g, b), a, _binary(kind, g, a, b)))


CONVERTERS.update(fmax=partial(_ignoring_nan, "maximum"), fmin=partial(_ignoring_nan, "minimum"))


@converts("signbit")
def _signbit(g: FxBuilder, x: Value) -> Value:
    """Only its reciprocal tells -0.0 from 0.0."""
    x = x if x.dtype.is_float else g.tensor(x, DType.FLOAT32)
    return g.compare("less", g.binary("minimum", x, g.unary("reciprocal", x)), 0)


@converts("copysign.Tensor", "copysign.Scalar")
def _copysign(g: FxBuilder, x: Value, sign: Operand) -> Value:
    size = _unary("abs", g, x)
    return g.choice(_signbit(g, g.tensor(sign)), g.unary("neg", size), size)


@converts("hypot")
def _hypot(g: FxBuilder, a: Value, b: Value) -> Value:
    return hypot(Term(g, g.tensor(a)), Term(g, g.tensor(b))).value


@converts("ldexp.Tensor", "bitwise_left_shift.Tensor", "bitwise_left_shift.Tensor_Scalar")
@converts("__lshift__.Tensor", "__lshift__.Scalar")
def _shift_left(g: FxBuilder, x: Value, bits: Operand) -> Value:
    return g.promoted("mul", x, g.promoted("pow", 2, bits))


@converts("bitwise_right_shift.Tensor", "bitwise_right_shift.Tensor_Scalar", "__rshift__.Tensor", "__rshift__.Scalar")
def _shift_right(g: FxBuilder, x: Value, bits: Operand) -> Value:
    """The divisor may not fit in the type of `x`, so it is made in int64, which holds up to 2 ** 62."""
    bits = g.tensor(bits, DType.INT64)
    divisor = g.binary("pow", g.constant(2), g.binary("minimum", bits, 62))
    shifted = g.binary("floor_div", g.cast(x, DType.INT64), divisor)
    last = g.binary("floor_div", shifted, 2)
    return g.choice(g.compare("greater", bits, 62), last, shifted) if g.dtype.bits > 32 else shifted


@converts("fake_quantize_per_tensor_affine", "fake_quantize_per_tensor_affine.tensor_qparams")
def _fake_quantize(g: FxBuilder, x: Value, scale: Operand, zero_point: Operand, low: int, high: int) -> Value:
    steps = g.promoted("add", g.unary("round", g.promoted("mul", x, g.promoted("div", 1, scale))), zero_point)
    return g.promoted("mul", g.promoted("sub", g(ops.Clamp((float(low), float(high))), steps), zero_point), scale)


@converts("fake_quantize_per_channel_affine")
def _fake_quantize_channels(g: FxBuilder, x: Value, scale: Value, zero: Value, axis: int, low: int, high: int) -> Value:
    along = (-1, *(1,) * len(x.shape[axis:][1:]))
    return _fake_quantize(g, x, g.reshape(scale, along), g.reshape(zero, along), low, high)


@converts("where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar")
def _where(g: FxBuilder, condition: Value, a: Operand, b: Operand) -> Value:
    return g.choice(condition, a, b)


@converts("masked_fill.Scalar", "masked_fill.Tensor")
def _masked_fill(g: FxBuilder, x: Value, mask: Value, value: Operand) -> Value:
    return g.choice(mask, value, x)


@converts("clamp", "clamp.Tensor", "hardtanh", "clamp_min", "clamp_min.Tensor")
def _clamp(g: FxBuilder, x: Value, low: Operand | None, high: Operand | None = None) -> Value:
    x = g.tensor(x)
    if isinstance(low, Value | Expr) or isinstance(high, Value | Expr) or not x.dtype.is_float:
        x = x if low is None else g.promoted("maximum", x, low)
        return x if high is None else g.promoted("minimum", x, high)
    most = math.inf if high is None else float(high)
    return g(ops.Clamp((min(-math.inf if low is None else float(low), most), most)), x)


@converts("relu")
def _relu(g: FxBuilder, x: Value) -> Value:
    return g(ops.RELU, x)


@converts("leaky_relu")
def _leaky_relu(g: FxBuilder, x: Value, slope: Operand) -> Value:
    return g(ops.LeakyRelu(float(known(slope, "slope"))), x)


@converts("prelu")
def _prelu(g: FxBuilder, x: Value, slopes: Value) -> Value:
    return g.promoted("prelu", x, g.reshape(slopes, (-1, *(1,) * (x.type.rank - 2)) if x.shape else ()))


@converts("gelu")
def _gelu(g: FxBuilder, x: Value, approximate: str) -> Value:
    return g.unary("gelu_tanh" if approximate == "tanh" else "gelu", x)


@converts("elu")
def _elu(g: FxBuilder, x: Value, alpha: Operand, scale: Operand, input_scale: Operand) -> Value:
    if alpha == input_scale == 1:
        return scaled(g, g.unary("elu", x), scale)
    negative = scaled(g, g.unary("expm1", scaled(g, x, input_scale)), alpha)
    return scaled(g, g.choice(g.compare("greater", x, 0), x, negative), scale)


@converts("softplus")
def _softplus(g: FxBuilder, x: Value, beta: Operand, threshold: Operand) -> Value:
    steep = scaled(g, x, beta)
    smooth = scaled(g, g.unary("softplus", steep), 1 / known(beta, "beta"))
    if known(threshold, "threshold") >= 20:  # From there on, float32 cannot tell the curve from the line.
        return smooth
    return g.choice(g.compare("greater", steep, threshold), x, smooth)


@converts("mish")
def _mish(g: FxBuilder, x: Value) -> Value:
    return g.promoted("mul", x, g.unary("tanh", g.unary("softplus", x)))


@converts("native_dropout")
def _dropout(g: FxBuilder, x: Value, probability: float, training: bool | None) -> tuple[Value]:
    refuse_training(training is not False and probability)
    return (x,)
