"""Functions that a format may lack, in terms of common ones. Each form keeps its digits near zero."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from pocketgraph.schema import ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.graph import Value
from pocketgraph.schema.ops import BinaryKind, CompareKind, UnaryKind


@dataclass(frozen=True)
class Term:
    """A value with operators, so that a formula reads as one."""

    w: Builder
    value: Value

    def apply(self, op: ops.Op, *others: Term | float) -> Term:
        return Term(self.w, self.w(op, self.value, *(self.term(other).value for other in others)))

    def term(self, other: Term | float) -> Term:
        return other if isinstance(other, Term) else Term(self.w, self.w.scalar(other, self.value))

    def __call__(self, function: str) -> Term:
        return self.apply(ops.Unary(UnaryKind(function)))

    def __add__(self, other: Term | float) -> Term:
        return self.apply(ops.ADD, other)

    def __sub__(self, other: Term | float) -> Term:
        return self.apply(ops.SUB, other)

    def __rsub__(self, other: float) -> Term:
        return self.term(other) - self

    def __mul__(self, other: Term | float) -> Term:
        return self.apply(ops.MUL, other)

    def __truediv__(self, other: Term | float) -> Term:
        return self.apply(ops.DIV, other)

    def __rtruediv__(self, other: float) -> Term:
        return self.term(other) / self

    def __neg__(self) -> Term:
        return self("neg")

    def binary(self, kind: BinaryKind, other: Term | float) -> Term:
        return self.apply(ops.Binary(kind), other)

    def choose(self, kind: CompareKind, other: Term | float, then: Term | float, otherwise: Term | float) -> Term:
        """`then` where this compares so with `other`."""
        return self.apply(ops.Compare(kind), other).apply(ops.Where(), self.term(then), self.term(otherwise))


def _log1p(x: Term) -> Term:
    """Small arguments take the series, as `1 + x` would round their digits away."""
    series = x * (1 - x * (0.5 - x * (1 / 3 - x * 0.25)))
    return x("abs").choose(CompareKind.LESS, 0.04, series, (x + 1)("log"))


def _erf(x: Term) -> Term:
    """`2 * gelu(t) / t - 1` with `t = x * sqrt(2)`, and the series where that would cancel."""
    size = x("abs").apply(ops.Clamp((0.1, 6.0))) * math.sqrt(2)
    square = x * x
    series = x * (2 / math.sqrt(math.pi)) * (1 - square * (1 / 3 - square * 0.1))
    return x("abs").choose(CompareKind.GREATER, 0.1, (size("gelu") * 2 / size - 1) * x("sign"), series)


def _asinh(x: Term) -> Term:
    size = x("abs")
    moderate = (size + size * size / ((size * size + 1)("sqrt") + 1))("log1p")
    return size.choose(CompareKind.GREATER, 1e4, size("log") + math.log(2), moderate) * x("sign")


def erfc(x: Term) -> Term:
    """`1 - erf(x)` cancels as `x` grows, so the tail takes the even part of Laplace's continued fraction."""
    far = x.apply(ops.Clamp((1.5, 28.0)))  # At 28 even float64 gives 0.
    square = far * far
    depth = 36 if x.value.dtype.bits == 64 else 8
    fraction = square + (2 * depth + 0.5)
    for i in range(depth, 0, -1):
        fraction = square + (2 * i - 1.5) - i * (i - 0.5) / fraction
    tail = (-square)("exp") * (far / fraction / math.sqrt(math.pi))
    return x.choose(CompareKind.GREATER, 1.5, tail, 1 - x("erf"))


def hypot(a: Term, b: Term) -> Term:
    """It squares the ratio of the two, as their own squares may overflow or vanish."""
    a, b = a("abs"), b("abs")
    small, large = a.binary(BinaryKind.MINIMUM, b), a.binary(BinaryKind.MAXIMUM, b)
    dividend, divisor = (small.choose(CompareKind.EQUAL, large, 1, x) for x in (small, large))  # Not 0/0 or inf/inf.
    ratio = dividend / divisor
    return large * (ratio * ratio + 1)("sqrt")


ON_FLOATS: dict[UnaryKind, Callable[[Term], Term]] = {
    UnaryKind.TRUNC: lambda x: x.apply(ops.RELU)("floor") + x.binary(BinaryKind.MINIMUM, 0)("ceil"),
    UnaryKind.RECIPROCAL: lambda x: 1 / x,
    UnaryKind.EXPM1: lambda x: (x * 0.5)("tanh") * (x("exp") + 1),
    UnaryKind.LOG1P: _log1p,
    UnaryKind.TAN: lambda x: x("sin") / x("cos"),
    UnaryKind.ASIN: lambda x: x.binary(BinaryKind.ATAN2, ((1 - x) * (x + 1))("sqrt")),
    UnaryKind.ACOS: lambda x: ((1 - x) * (x + 1))("sqrt").binary(BinaryKind.ATAN2, x),
    UnaryKind.ATAN: lambda x: x.binary(BinaryKind.ATAN2, 1),
    UnaryKind.SINH: lambda x: x("tanh") * x("cosh"),
    UnaryKind.COSH: lambda x: (x("exp") + (-x)("exp")) * 0.5,
    UnaryKind.ASINH: _asinh,
    UnaryKind.ACOSH: lambda x: (x + (x - 1)("sqrt") * (x + 1)("sqrt"))("log"),
    UnaryKind.ATANH: lambda x: (x("log1p") - (-x)("log1p")) * 0.5,
    UnaryKind.ERF: _erf,
    UnaryKind.SOFTPLUS: lambda x: x.apply(ops.RELU) + (-x("abs"))("exp")("log1p"),
}

ON_INTEGERS: dict[UnaryKind, Callable[[Term], Term]] = {
    UnaryKind.ABS: lambda x: x.choose(CompareKind.LESS, 0, 0 - x, x),
    UnaryKind.NEG: lambda x: 0 - x,
    UnaryKind.SIGN: lambda x: x.apply(ops.Clamp((-1, 1))),
    UnaryKind.NOT: lambda x: sum(x.value.dtype.range) - x,
}

BINARY: dict[BinaryKind, Callable[[Term, Term], Term]] = {
    BinaryKind.TRUNC_DIV: lambda a, b: (a / b)("trunc"),
    BinaryKind.FMOD: lambda a, b: a("abs").binary(BinaryKind.MOD, b("abs")) * a("sign"),
    BinaryKind.PRELU: lambda a, b: a.binary(BinaryKind.MAXIMUM, 0) + a.binary(BinaryKind.MINIMUM, 0) * b,
}
