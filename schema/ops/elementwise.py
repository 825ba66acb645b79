"""Ops that work on each element alone. Those with several inputs broadcast them as NumPy does."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum, auto

import numpy as np

from pocketgraph.schema.errors import Error, require
from pocketgraph.schema.op import UNBOUNDED, Bounds, Emitter, Op, T
from pocketgraph.schema.ops.base import (
    broadcast,
    check_bounds,
    clamped,
    common_dtype,
    float_dtype,
    scalar,
)
from pocketgraph.schema.ops.families import (
    Activation,
)
from pocketgraph.schema.ops.special import erf, sigmoid
from pocketgraph.schema.types import Array, DType, TensorType


class UnaryKind(StrEnum):
    ABS = auto()
    NEG = auto()
    SIGN = auto()
    FLOOR = auto()
    CEIL = auto()
    ROUND = auto()
    """Ties go to the even neighbour."""
    TRUNC = auto()
    RECIPROCAL = auto()
    SQRT = auto()
    RSQRT = auto()
    EXP = auto()
    EXPM1 = auto()
    LOG = auto()
    LOG1P = auto()
    LOG2 = auto()
    """Like `LOG10`, it is exact at the powers of its base, so that a floor of it is right."""
    LOG10 = auto()
    SIN = auto()
    COS = auto()
    TAN = auto()
    ASIN = auto()
    ACOS = auto()
    ATAN = auto()
    SINH = auto()
    COSH = auto()
    TANH = auto()
    ASINH = auto()
    ACOSH = auto()
    ATANH = auto()
    ERF = auto()
    SIGMOID = auto()
    SOFTPLUS = auto()
    ELU = auto()
    """With alpha 1."""
    HARD_SIGMOID = auto()
    """`clamp(x / 6 + 1/2, 0, 1)`."""
    HARD_SWISH = auto()
    SILU = auto()
    GELU = auto()
    GELU_TANH = auto()
    NOT = auto()
    """Logical on bool, bitwise on integers."""


GELU_SCALE, GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715

_UNARY: dict[UnaryKind, Callable[[Array], Array]] = {
    UnaryKind.ABS: np.abs,
    UnaryKind.NEG: np.negative,
    UnaryKind.SIGN: np.sign,
    UnaryKind.FLOOR: np.floor,
    UnaryKind.CEIL: np.ceil,
    UnaryKind.ROUND: np.rint,
    UnaryKind.TRUNC: np.trunc,
    UnaryKind.RECIPROCAL: np.reciprocal,
    UnaryKind.SQRT: np.sqrt,
    UnaryKind.RSQRT: lambda x: 1 / np.sqrt(x),
    UnaryKind.EXP: np.exp,
    UnaryKind.EXPM1: np.expm1,
    UnaryKind.LOG: np.log,
    UnaryKind.LOG1P: np.log1p,
    UnaryKind.LOG2: lambda x: np.log2(x, dtype=np.float64).astype(x.dtype),
    UnaryKind.LOG10: lambda x: np.log10(x, dtype=np.float64).astype(x.dtype),
    UnaryKind.SIN: np.sin,
    UnaryKind.COS: np.cos,
    UnaryKind.TAN: np.tan,
    UnaryKind.ASIN: np.arcsin,
    UnaryKind.ACOS: np.arccos,
    UnaryKind.ATAN: np.arctan,
    UnaryKind.SINH: np.sinh,
    UnaryKind.COSH: np.cosh,
    UnaryKind.TANH: np.tanh,
    UnaryKind.ASINH: np.arcsinh,
    UnaryKind.ACOSH: np.arccosh,
    UnaryKind.ATANH: np.arctanh,
    UnaryKind.ERF: erf,
    UnaryKind.SIGMOID: sigmoid,
    UnaryKind.SOFTPLUS: lambda x: np.logaddexp(x, x.dtype.type(0)),
    UnaryKind.ELU: lambda x: np.where(x > 0, x, np.expm1(x)),
    UnaryKind.HARD_SIGMOID: lambda x: clamped(x + 3, (0, 6)) / 6,
    UnaryKind.HARD_SWISH: lambda x: x * clamped(x + 3, (0, 6)) / 6,
    UnaryKind.SILU: lambda x: x * sigmoid(x),
    UnaryKind.GELU: lambda x: 0.5 * x * (1 + erf(x * math.sqrt(0.5))),
    UnaryKind.GELU_TANH: lambda x: 0.5 * x * (1 + np.tanh(GELU_SCALE * (x + GELU_CUBIC * x * x * x))),
    UnaryKind.NOT: np.invert,
}


@dataclass(frozen=True)
class Unary(Activation):
    kind: UnaryKind

    kinds = UnaryKind

    @property
    def discontinuous(self) -> bool:
        return self.kind in (UnaryKind.SIGN, UnaryKind.FLOOR, UnaryKind.CEIL, UnaryKind.ROUND, UnaryKind.TRUNC)

    def infer(self, x: TensorType) -> TensorType:
        if self.kind is UnaryKind.NOT:
            require(not x.dtype.is_float, "it takes bool or integers")
        elif not (self.kind in (UnaryKind.ABS, UnaryKind.NEG, UnaryKind.SIGN) and x.dtype.is_integer):
            float_dtype(x)
        return x

    def compute(self, x: Array) -> Array:
        return _UNARY[self.kind](x)

    def decompose(self, emit: Emitter[T], x: T) -> T | None:
        def half_gated(gate: UnaryKind, argument: T) -> T:
            opened = emit(ADD, emit(Unary(gate), argument), scalar(emit, 1, x))
            return emit(MUL, emit(MUL, x, scalar(emit, 0.5, x)), opened)

        match self.kind:
            case UnaryKind.LOG2:
                return _logarithm(emit, x, 2)
            case UnaryKind.LOG10:
                return _logarithm(emit, x, 10)
            case UnaryKind.HARD_SIGMOID:
                return emit(MUL, emit(RELU6, emit(ADD, x, scalar(emit, 3, x))), scalar(emit, 1 / 6, x))
            case UnaryKind.HARD_SWISH:
                return emit(MUL, x, emit(Unary(UnaryKind.HARD_SIGMOID), x))
            case UnaryKind.SILU:
                return emit(MUL, x, emit(Unary(UnaryKind.SIGMOID), x))
            case UnaryKind.GELU:
                return half_gated(UnaryKind.ERF, emit(MUL, x, scalar(emit, math.sqrt(0.5), x)))
            case UnaryKind.GELU_TANH:
                bend = emit(MUL, emit(MUL, x, x), scalar(emit, GELU_SCALE * GELU_CUBIC, x))
                return half_gated(UnaryKind.TANH, emit(MUL, x, emit(ADD, bend, scalar(emit, GELU_SCALE, x))))
        return None


def _logarithm(emit: Emitter[T], x: T, base: int) -> T:
    """The exponent of the nearest power of `base`, plus the logarithm of what is left, which at a power is 1."""

    def rough(y: T) -> T:
        return emit(MUL, emit(Unary(UnaryKind.LOG), y), scalar(emit, 1 / math.log(base), x))

    most = float(math.floor(math.log(2.0**126, base)))  # So the power is a normal float32, even for 0 and infinity.
    exponent = emit(Clamp((-most, most)), emit(Unary(UnaryKind.ROUND), rough(x)))
    power = emit(Binary(BinaryKind.POW), scalar(emit, base, x), exponent)
    return emit(ADD, exponent, rough(emit(DIV, x, power)))


@dataclass(frozen=True)
class Clamp(Activation):
    """`min(max(x, low), high)`: ReLU, ReLU6 and their kin."""

    bounds: Bounds

    @property
    def output_bounds(self) -> Bounds:
        return self.bounds

    @classmethod
    def names(cls) -> tuple[str, ...]:
        return "clamp", "relu", "relu6"

    @property
    def name(self) -> str:
        return {(0.0, math.inf): "relu", (0.0, 6.0): "relu6"}.get(self.bounds, "clamp")

    @property
    def told_by_name(self) -> tuple[str, ...]:
        return () if self.name == "clamp" else ("bounds",)

    def infer(self, x: TensorType) -> TensorType:
        check_bounds(self.bounds)
        require(x.dtype is not DType.BOOL, "it takes numbers, not bool")
        return x

    def compute(self, x: Array) -> Array:
        return clamped(x, self.bounds)


@dataclass(frozen=True)
class LeakyRelu(Activation):
    slope: float

    def infer(self, x: TensorType) -> TensorType:
        float_dtype(x)
        return x

    def compute(self, x: Array) -> Array:
        return np.where(x > 0, x, x * x.dtype.type(self.slope))


class BinaryKind(StrEnum):
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    """Of floats only."""
    FLOOR_DIV = auto()
    TRUNC_DIV = auto()
    MOD = auto()
    """The remainder of `FLOOR_DIV`: it has the divisor's sign."""
    FMOD = auto()
    """The remainder of `TRUNC_DIV`."""
    POW = auto()
    MAXIMUM = auto()
    MINIMUM = auto()
    ATAN2 = auto()
    PRELU = auto()
    """`a` where it is positive, else `a * b`."""
    AND = auto()
    """Like `OR` and `XOR`: logical on bool, bitwise on integers."""
    OR = auto()
    XOR = auto()


def _trunc_div(a: Array, b: Array) -> Array:
    return np.asarray(np.trunc(a / b) if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b)


def _power(a: Array, b: Array) -> Array:
    if a.dtype.kind != "i":
        return np.asarray(np.power(a, b))
    return np.where((b < 0) & (np.abs(a) != 1), 0, np.power(a, np.where(b < 0, b & 1, b))).astype(a.dtype)


_BINARY: dict[BinaryKind, Callable[[Array, Array], Array]] = {
    BinaryKind.ADD: np.add,
    BinaryKind.SUB: np.subtract,
    BinaryKind.MUL: np.multiply,
    BinaryKind.DIV: np.divide,
    BinaryKind.FLOOR_DIV: np.floor_divide,
    BinaryKind.TRUNC_DIV: _trunc_div,
    BinaryKind.MOD: np.mod,
    BinaryKind.FMOD: np.fmod,
    BinaryKind.POW: _power,
    BinaryKind.MAXIMUM: np.maximum,
    BinaryKind.MINIMUM: np.minimum,
    BinaryKind.ATAN2: np.arctan2,
    BinaryKind.PRELU: lambda a, b: np.where(a > 0, a, a * b),
    BinaryKind.AND: np.bitwise_and,
    BinaryKind.OR: np.bitwise_or,
    BinaryKind.XOR: np.bitwise_xor,
}
_BITWISE = BinaryKind.AND, BinaryKind.OR, BinaryKind.XOR
_INTEGER_DIVISIONS = BinaryKind.FLOOR_DIV, BinaryKind.TRUNC_DIV, BinaryKind.MOD, BinaryKind.FMOD


@dataclass(frozen=True)
class Binary(Op):
    kind: BinaryKind
    clamp: Bounds = UNBOUNDED

    kinds = BinaryKind
    elementwise = True

    @property
    def selects(self) -> bool:
        return self.kind in (BinaryKind.MAXIMUM, BinaryKind.MINIMUM)

    @property
    def discontinuous(self) -> bool:
        return self.kind in _INTEGER_DIVISIONS

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        check_bounds(self.clamp)
        dtype = float_dtype(a, b) if self.kind in (BinaryKind.DIV, BinaryKind.ATAN2) else common_dtype(a, b)
        if self.kind in _BITWISE:
            require(not dtype.is_float and self.clamp == UNBOUNDED, "it takes bool or integers, and no clamp")
        else:
            require(dtype is not DType.BOOL, "it takes numbers, not bool; cast them first")
        return TensorType(dtype, broadcast(a.shape, b.shape))

    def compute(self, a: Array, b: Array) -> Array:
        if b.dtype.kind != "f" and self.kind in _INTEGER_DIVISIONS and not b.all():
            raise Error("an integer is divided by zero")
        return clamped(_BINARY[self.kind](a, b), self.clamp)


class CompareKind(StrEnum):
    EQUAL = auto()
    NOT_EQUAL = auto()
    LESS = auto()
    LESS_EQUAL = auto()
    GREATER = auto()
    GREATER_EQUAL = auto()


@dataclass(frozen=True)
class Compare(Op):
    kind: CompareKind

    kinds = CompareKind
    elementwise = True

    @property
    def discontinuous(self) -> bool:
        return True

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        common_dtype(a, b)
        return TensorType(DType.BOOL, broadcast(a.shape, b.shape))

    def compute(self, a: Array, b: Array) -> Array:
        return np.asarray(getattr(np, self.kind)(a, b))


@dataclass(frozen=True)
class Where(Op):
    elementwise = True
    moved_inputs = slice(1, 3)

    def infer(self, condition: TensorType, a: TensorType, b: TensorType) -> TensorType:
        require(condition.dtype is DType.BOOL, "its condition must be bool")
        return TensorType(common_dtype(a, b), broadcast(condition.shape, a.shape, b.shape))

    def compute(self, condition: Array, a: Array, b: Array) -> Array:
        return np.where(condition, a, b)


ADD, SUB, MUL, DIV = (Binary(BinaryKind(kind)) for kind in ("add", "sub", "mul", "div"))
RELU, RELU6 = Clamp((0.0, math.inf)), Clamp((0.0, 6.0))
