"""Sizes that may be symbolic.

A `Dim` is an `int` or an `Expr`: an integer polynomial over bounded symbols, floor quotients and minima.
Expressions are kept in one canonical form, and one that is constant is always a plain `int`, so `==` means
"provably equal" and `!=` only "not provably equal". An ordering that the bounds do not decide raises `Error`.
"""

from __future__ import annotations

import ast
import keyword
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NoReturn, SupportsIndex, TypeAlias

from pocketgraph.schema.errors import Error, quoted, require

DEFAULT_HIGH = 1 << 20
"""The upper bound of a size that its source leaves free."""

_MAX_TERMS = 256
_MAX_TEXT = 4096
_TOO_LONG = "a size expression is too long; fix some sizes with --input-shape"


@dataclass(frozen=True)
class Symbol:
    """A size known only at run time, with `low <= size <= high`."""

    name: str
    low: int
    high: int

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Quotient:
    numerator: Dim
    denominator: Dim

    def __str__(self) -> str:
        return f"({_operand(self.numerator)}//{_operand(self.denominator)})"


@dataclass(frozen=True)
class Minimum:
    first: Dim
    second: Dim

    def __str__(self) -> str:
        return f"min({self.first}, {self.second})"


Atom: TypeAlias = Symbol | Quotient | Minimum
Monomial: TypeAlias = tuple[Atom, ...]


@dataclass(frozen=True, repr=False)
class Expr:
    """A sum of `coefficient * product of atoms`. Make one with `symbol` and arithmetic."""

    terms: tuple[tuple[Monomial, int], ...]

    __array_ufunc__ = None  # NumPy integers then leave mixed arithmetic to the methods below.

    def __add__(self, other: Dim) -> Dim:
        return _sum([*self.terms, *_terms(other)]) if _is_dim(other) else NotImplemented

    def __mul__(self, other: Dim) -> Dim:
        if not _is_dim(other):
            return NotImplemented
        return _sum((tuple(sorted(a + b, key=str)), c * d) for a, c in self.terms for b, d in _terms(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other if _is_dim(other) else NotImplemented

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _divide(self, other) if _is_dim(other) else NotImplemented

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __le__(self, other: Dim) -> bool:
        if at_most(self, other) or at_most(other + 1, self):
            return at_most(self, other)
        self._refuse(f"comparing it with {other}")

    def __lt__(self, other: Dim) -> bool:
        return self <= other - 1

    def __gt__(self, other: Dim) -> bool:
        return not self <= other

    def __ge__(self, other: Dim) -> bool:
        return not self < other

    def __bool__(self) -> bool:
        return self > 0 or self < 0

    def __index__(self) -> int:
        self._refuse("using it as a number")

    def _refuse(self, use: str) -> NoReturn:
        raise Error(
            f"the size {self} is known only at run time, so {use} has no single answer; "
            "fix the size or narrow its bounds with --input-shape"
        )

    @cached_property
    def bounds(self) -> tuple[int, int]:
        low = high = 0
        for monomial, coefficient in self.terms:
            interval = coefficient, coefficient
            for atom in monomial:
                interval = _span(a * b for a in interval for b in _atom_bounds(atom))
            low, high = low + interval[0], high + interval[1]
        return low, high

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        atoms = (atom for monomial, _ in self.terms for atom in monomial)
        return frozenset().union(*({a} if isinstance(a, Symbol) else symbols(vars(a).values()) for a in atoms))

    @cached_property
    def _text(self) -> str:
        text = ""
        for monomial, coefficient in self.terms:
            factors = [str(abs(coefficient))] if abs(coefficient) != 1 or not monomial else []
            sign = (" - " if coefficient < 0 else " + ") if text else "-" * (coefficient < 0)
            text += sign + "*".join([*factors, *map(str, monomial)])
        return text

    def __repr__(self) -> str:
        return self._text


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]


def symbol(name: str, low: int = 1, high: int = DEFAULT_HIGH) -> Dim:
    """A free size. Characters that an identifier cannot hold become underscores."""
    name = re.sub(r"\W", "_", name, flags=re.ASCII)
    if not name.isidentifier() or keyword.iskeyword(name) or name == "min":
        name = f"_{name}"
    require(0 <= low <= high, f"the size {name} has bounds {low}..{high}; give 0 <= low <= high")
    return low if low == high else _of(Symbol(name, low, high))


def placeholder(name: str) -> Dim:
    """An integer of any sign that only the running model knows. It may be computed with, but never enters a graph."""
    return _of(Symbol(name, -(1 << 63), 1 << 63))


def as_symbol(dim: Dim) -> Symbol | None:
    match dim:
        case Expr(terms=(((Symbol() as found,), 1),)):
            return found
    return None


def bounds(dim: Dim) -> tuple[int, int]:
    """An interval that holds every value of `dim`. It may be wider than the true range."""
    return dim.bounds if isinstance(dim, Expr) else (dim, dim)


def at_most(a: Dim, b: Dim) -> bool:
    """Whether `a <= b` provably holds for all sizes."""
    return bounds(b - a)[0] >= 0


def at_most_by_cases(a: Dim, b: Dim, depth: int = 4) -> bool:
    """As `at_most`, but it tries both sides of each minimum too, and so proves `n <= max(n, m)`."""
    if at_most(a, b):
        return True
    for monomial, coefficient in _terms(b - a) if depth else ():
        match monomial:
            case (Minimum(first, second) as atom,):
                rest = b - a - _of(atom) * coefficient
                cases = (at_most_by_cases(0, rest + side * coefficient, depth - 1) for side in (first, second))
                if all(cases) if coefficient > 0 else any(cases):
                    return True
    return False


def may_equal(a: Dim, b: Dim) -> bool:
    """False only when the two provably differ. `specialize` settles the rest once sizes are known."""
    low, high = bounds(a - b)
    return low <= 0 <= high


def may_be_one(dim: Dim) -> bool:
    """False where the bounds rule it out, or a common factor does, as in the size of an image that was upsampled."""
    return may_equal(dim, 1) and math.gcd(*(coefficient for _, coefficient in _terms(dim))) == 1


def minimum(a: Dim, b: Dim) -> Dim:
    if at_most(a, b):
        return a
    return b if at_most(b, a) else _of(Minimum(*sorted((a, b), key=str)))


def maximum(a: Dim, b: Dim) -> Dim:
    return -minimum(-a, -b)


def ceil_div(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def is_static(dims: Iterable[Dim]) -> bool:
    return not any(isinstance(dim, Expr) for dim in dims)


def static(dims: Iterable[Dim]) -> tuple[int, ...]:
    """The sizes as integers; `Error` if one is symbolic."""
    return tuple(map(int, dims))


def symbols(dims: Iterable[Dim]) -> set[Symbol]:
    return {symbol for dim in dims if isinstance(dim, Expr) for symbol in dim.symbols}


def substitute(dim: Dim, sizes: Mapping[str, Dim]) -> Dim:
    """`dim` with the symbols named in `sizes` replaced."""
    if not isinstance(dim, Expr) or not any(symbol.name in sizes for symbol in dim.symbols):
        return dim

    def replace(atom: Atom) -> Dim:
        match atom:
            case Symbol(name):
                return sizes.get(name, _of(atom))
            case Quotient(numerator, denominator):
                return _divide(substitute(numerator, sizes), substitute(denominator, sizes))
            case Minimum(first, second):
                return minimum(substitute(first, sizes), substitute(second, sizes))

    return _sum(term for monomial, c in dim.terms for term in _terms(c * product(map(replace, monomial))))


def check_length(dim: Dim) -> None:
    """Refuse a size that `parse` would not read back."""
    require(len(str(dim)) <= _MAX_TEXT, _TOO_LONG)


def parse(text: str, known: Mapping[str, Dim]) -> Dim:
    """The inverse of `str`, over the symbols in `known`. The text is parsed, never run."""

    def build(tree: ast.expr) -> Dim:
        match tree:
            case ast.Constant(value=int(value)):
                return int(value)
            case ast.Name(id=name) if name in known:
                return known[name]
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -build(operand)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](build(left), build(right))
            case ast.Call(func=ast.Name(id="min"), args=[first, second]):
                return minimum(build(first), build(second))
        raise ValueError

    try:
        if len(text) > _MAX_TEXT:
            raise ValueError
        return build(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise Error(f"{quoted(text[:80])} is not a size expression") from None


def _is_dim(value: object) -> bool:
    return isinstance(value, int | Expr) or (isinstance(value, SupportsIndex) and not hasattr(value, "__len__"))


def _of(atom: Atom) -> Expr:
    size = Expr((((atom,), 1),))
    check_length(size)  # Nested quotients and minima can double in length at each layer.
    return size


def _terms(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    return dim.terms if isinstance(dim, Expr) else (((), int(dim)),)


def _sum(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    merged: Counter[Monomial] = Counter()
    for monomial, coefficient in terms:
        merged[monomial] += coefficient
    kept = [term for term in merged.items() if term[1]]
    if not any(monomial for monomial, _ in kept):
        return merged[()]
    require(len(kept) <= _MAX_TERMS, _TOO_LONG)
    return Expr(tuple(sorted(kept, key=lambda term: (-len(term[0]), list(map(str, term[0]))))))


def _divide(numerator: Dim, denominator: Dim) -> Dim:
    require(denominator != 0, "a size is divided by zero")
    if isinstance(denominator, Expr):
        quotient = _exact_quotient(numerator, denominator)
        return _of(Quotient(numerator, denominator)) if quotient is None else quotient
    if not isinstance(numerator, Expr):
        return numerator // denominator
    if denominator < 0:
        return _divide(-numerator, -denominator)
    exact = _sum((monomial, c // denominator) for monomial, c in numerator.terms if not (monomial and c % denominator))
    rest = numerator - exact * denominator
    low, high = bounds(rest)
    if low // denominator == high // denominator:
        return exact + low // denominator
    for monomial, coefficient in _terms(rest):
        match monomial, coefficient:
            case (Quotient(inner, int(by)) as atom,), 1:  # (a + b//c)//d is (a*c + b)//(c*d)
                return exact + _divide((rest - _of(atom)) * by + inner, by * denominator)
    common = math.gcd(denominator, *(c for monomial, c in _terms(rest) if monomial))
    return exact + _of(Quotient(_sum((m, c // common) for m, c in _terms(rest)), denominator // common))


def _exact_quotient(numerator: Dim, denominator: Expr) -> Dim | None:
    """Polynomial long division, if it leaves no remainder. A reshape with -1 needs it."""
    leading, factor = denominator.terms[0]
    quotient: list[tuple[Monomial, int]] = []
    for _ in range(_MAX_TERMS):
        if numerator == 0:
            return _sum(quotient)
        monomial, coefficient = _terms(numerator)[0]
        if coefficient % factor or Counter(leading) - Counter(monomial):
            break
        quotient.append((tuple((Counter(monomial) - Counter(leading)).elements()), coefficient // factor))
        numerator = numerator - _sum(quotient[-1:]) * denominator
    return None


def _span(values: Iterable[int]) -> tuple[int, int]:
    ordered = sorted(values)
    return ordered[0], ordered[-1]


def _atom_bounds(atom: Atom) -> tuple[int, int]:
    match atom:
        case Symbol(_, low, high):
            return low, high
        case Quotient(numerator, denominator):
            low, high = bounds(denominator)
            divisors = [d for d in (low, -1, 1, high) if d and low <= d <= high] or [1]
            return _span(n // d for n in bounds(numerator) for d in divisors)
        case Minimum(first, second):
            (a, b), (c, d) = bounds(first), bounds(second)
            return min(a, c), min(b, d)


def _operand(dim: Dim) -> str:
    return str(dim) if as_symbol(dim) or not isinstance(dim, Expr) else f"({dim})"


_OPERATORS: dict[type[ast.operator], Callable[[Dim, Dim], Dim]] = {
    ast.Add: lambda a, b: a + b,
    ast.Sub: lambda a, b: a - b,
    ast.Mult: lambda a, b: a * b,
    ast.FloorDiv: _divide,
}
