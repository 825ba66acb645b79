"""Arithmetic, comparisons, activations and conversions."""

import math

import numpy as np

from pocketgraph.converter.formats import formulas
from pocketgraph.converter.formats.coreml.emitter import Emitter, writes
from pocketgraph.converter.formats.coreml.mil import Inexpressible, Var, computed_as
from pocketgraph.converter.formats.formulas import Term
from pocketgraph.schema import ops
from pocketgraph.schema.graph import Value
from pocketgraph.schema.ops import BinaryKind, CompareKind, UnaryKind
from pocketgraph.schema.ops.base import broadcast
from pocketgraph.schema.types import DType

_SAME_NAME = (
    *("abs", "sign", "floor", "ceil", "round", "sqrt", "exp", "sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "atanh", "erf", "sigmoid", "softplus", "silu", "gelu"),
)
_UNARY: dict[str, tuple[str, dict[str, object]]] = {
    **{name: (name, {}) for name in _SAME_NAME},
    "log": ("log", {"epsilon": 0.0}),
    "rsqrt": ("rsqrt", {"epsilon": 0.0}),
    "elu": ("elu", {"alpha": 1.0}),
    "hard_sigmoid": ("sigmoid_hard", {"alpha": 1 / 6, "beta": 0.5}),
    "gelu_tanh": ("gelu", {"mode": "TANH_APPROXIMATION"}),
}
_BINARY = {
    **{name: name for name in ("add", "sub", "mul", "floor_div", "pow", "maximum", "minimum")},
    **{name: f"logical_{name}" for name in ("and", "or", "xor")},
    "div": "real_div",
}


@writes(ops.Unary)
def _unary(w: Emitter, op: ops.Unary, x: Value) -> Var:
    if op.kind in _UNARY:
        name, attributes = _UNARY[op.kind]
        return getattr(w.mb, name)(x=w.var(x), **attributes)
    if op.kind is UnaryKind.NEG:
        return (0 - Term(w, x)).value
    if op.kind is UnaryKind.NOT:
        return (
            w.mb.logical_not(x=w.var(x)) if x.dtype is DType.BOOL else formulas.ON_INTEGERS[op.kind](Term(w, x)).value
        )
    return op.decompose(w, x) or formulas.ON_FLOATS[op.kind](Term(w, x)).value


@writes(ops.Clamp)
def _clamp(w: Emitter, op: ops.Clamp, x: Value) -> Var:
    low, high = op.bounds
    if x.type.real.dtype.is_float:
        if op in (ops.RELU, ops.RELU6):
            return getattr(w.mb, op.name)(x=w.var(x))
        if math.isfinite(high - low):
            return w.mb.clip(x=w.var(x), alpha=float(low), beta=float(high))
    for kind, bound in (BinaryKind.MAXIMUM, low), (BinaryKind.MINIMUM, high):
        x = Term(w, x).binary(kind, bound).value if math.isfinite(bound) else x
    return x


def clamped(w: Emitter, x: Value, bounds: ops.Bounds) -> Value:
    return x if bounds == ops.UNBOUNDED else w(ops.Clamp(bounds), x)


@writes(ops.LeakyRelu)
def _leaky_relu(w: Emitter, op: ops.LeakyRelu, x: Value) -> Var:
    return w.mb.leaky_relu(x=w.var(x), alpha=float(op.slope))


@writes(ops.Binary)
def _binary(w: Emitter, op: ops.Binary, a: Value, b: Value) -> Var:
    dtype, x, y = a.type.real.dtype, Term(w, a), Term(w, b)
    if op.clamp != ops.UNBOUNDED:
        return clamped(w, w(ops.Binary(op.kind), a, b), op.clamp)
    if dtype.is_integer and op.kind in ("and", "or", "xor"):
        raise Inexpressible("on the bits of integers")
    if dtype.is_integer and dtype.bits < 32 and op.kind in ("add", "sub", "mul", "pow"):
        raise Inexpressible(f"on {dtype}, which wraps round")
    if op.kind in _BINARY:
        return getattr(w.mb, _BINARY[op.kind])(x=w.var(a), y=w.var(b))
    if op.kind is BinaryKind.MOD:
        return (x - x.binary(BinaryKind.FLOOR_DIV, y) * y).value
    if op.kind is BinaryKind.TRUNC_DIV and dtype.is_integer:
        return (x("abs").binary(BinaryKind.FLOOR_DIV, y("abs")) * x("sign") * y("sign")).value
    return (_atan2 if op.kind is BinaryKind.ATAN2 else formulas.BINARY[op.kind])(x, y).value


def _atan2(y: Term, x: Term) -> Term:
    angle = x.choose(CompareKind.EQUAL, 0, y("sign") * (math.pi / 2), (y / x)("atan"))
    return x.choose(CompareKind.LESS, 0, angle + y.choose(CompareKind.LESS, 0, -math.pi, math.pi), angle)


@writes(ops.Compare)
def _compare(w: Emitter, op: ops.Compare, a: Value, b: Value) -> Var:
    return getattr(w.mb, op.kind)(x=w.var(as_number(w, a)), y=w.var(as_number(w, b)))


def as_number(w: Emitter, x: Value) -> Value:
    """For the many ops that take no bool."""
    return w.cast(x, DType.INT32) if x.dtype is DType.BOOL else x


@writes(ops.Where)
def _where(w: Emitter, op: ops.Where, condition: Value, a: Value, b: Value) -> Var:
    """MIL takes the result's shape from `a` and `b` alone."""
    if broadcast(a.shape, b.shape) != (shape := broadcast(condition.shape, a.shape, b.shape)):
        a = w(ops.Broadcast(shape), a)
    return w.mb.select(cond=w.var(condition), a=w.var(a), b=w.var(b))


@writes(ops.Cast)
def _cast(w: Emitter, op: ops.Cast, x: Value) -> Var:
    source, target = computed_as(x.type), computed_as(op.infer(x.type.real))
    if target == "bool" and source != "bool":
        return Term(w, x).apply(ops.Compare(CompareKind.NOT_EQUAL), 0).value
    var = w.var(x) if source == target else w.mb.cast(x=w.var(x), dtype=target)
    if op.dtype is DType.FLOAT16:
        return w.mb.cast(x=w.mb.cast(x=var, dtype="fp16"), dtype="fp32")
    if source == target == "int32" and op.dtype.bits < 32 and not np.can_cast(x.dtype.numpy, op.dtype.numpy):
        low, count = np.int32(op.dtype.range[0]), np.int32(1 << op.dtype.bits)
        var = w.mb.sub(x=var, y=w.mb.mul(x=w.mb.floor_div(x=w.mb.sub(x=var, y=low), y=count), y=count))
    return var


@writes(ops.Quantize, ops.Dequantize)
def _same_numbers(w: Emitter, op: ops.Op, x: Value) -> Value:
    return x


@writes(ops.Reinterpret)
def _reinterpret(w: Emitter, op: ops.Reinterpret, x: Value) -> Var:
    assert w.node is not None
    before, after = x.quantization, w.node.output.quantization
    if not all(found is None or found.per_tensor for found in (before, after)):
        raise Inexpressible("with a scale for each channel")
    steps = Term(w, w.cast(x, DType.FLOAT32))
    if before is not None:
        steps = (steps / float(before.scale))("round") + before.zero_point
    if after is None:
        return w.cast(steps.value, DType.INT32)
    return ((steps - after.zero_point) * float(after.scale)).value
