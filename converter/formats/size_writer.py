"""Symbolic sizes as a format's own arithmetic on the shapes of a model's inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any, Generic, TypeVar

from pocketgraph.schema import dims
from pocketgraph.schema.dims import Atom, Dim, Minimum, Quotient, Shape, Symbol
from pocketgraph.schema.errors import Error
from pocketgraph.schema.ops import BinaryKind

T = TypeVar("T")
"""What stands for one size in the format, such as a tensor of one element."""


class SizeWriter(Generic[T]):
    """`writer(size)` writes what computes a size, each part of it once.

    The format gives its inputs with their shapes, and three functions: `number(n)`, `axis(input, index)` for the size
    of one axis, and `combine(kind, a, b)` for `ADD`, `SUB`, `MUL`, `MINIMUM`, `FLOOR_DIV` and `TRUNC_DIV`. The last is
    used only where neither side is negative, so any division serves for it.
    """

    def __init__(
        self,
        inputs: Iterable[tuple[Any, Shape]],
        number: Callable[[int], T],
        axis: Callable[[Any, int], T],
        combine: Callable[[BinaryKind, T, T], T],
    ) -> None:
        self._number, self._axis, self._combine = number, axis, combine
        self.written: dict[Dim | Atom, T] = {}
        """A format whose subgraphs' tensors cannot be seen outside puts this back after each one."""
        self._axes: dict[Dim, tuple[Any, int]] = {}
        for tensor, shape in inputs:
            for index, size in enumerate(shape):
                self._axes.setdefault(size, (tensor, index))
        self._solutions: dict[Symbol, tuple[Dim, Dim, Dim]] = {}
        """For each symbol, an axis that is `factor * symbol + offset`, then that factor and that offset."""
        for size in sorted(self._axes, key=lambda size: (len(dims.symbols([size])), not dims.as_symbol(size))):
            if len(unknown := dims.symbols([size]) - self._solutions.keys()) == 1:
                (free,) = unknown
                offset = dims.substitute(size, {free.name: 0})
                factor = dims.substitute(size, {free.name: 1}) - offset
                if size == factor * dims.symbol(free.name, free.low, free.high) + offset:
                    self._solutions[free] = size, factor, offset

    def __call__(self, size: Dim) -> T:
        if isinstance(size, int):
            return self._number(size)
        if size not in self.written:
            self.written[size] = self._axis(*self._axes[size]) if size in self._axes else self._sum(size)
        return self.written[size]

    def _sum(self, size: dims.Expr) -> T:
        terms = []
        for monomial, coefficient in size.terms:
            factors = [self._atom(atom) for atom in monomial]
            if coefficient != 1 or not factors:
                factors.append(self._number(coefficient))
            terms.append(reduce(partial(self._combine, BinaryKind.MUL), factors))
        return reduce(partial(self._combine, BinaryKind.ADD), terms)

    def _atom(self, atom: Atom) -> T:
        if atom not in self.written:
            match atom:
                case Minimum(first, second):
                    self.written[atom] = self._combine(BinaryKind.MINIMUM, self(first), self(second))
                case Quotient(numerator, denominator):
                    positive = dims.at_most(0, numerator) and dims.at_most(0, denominator)
                    kind = BinaryKind.TRUNC_DIV if positive else BinaryKind.FLOOR_DIV
                    self.written[atom] = self._combine(kind, self(numerator), self(denominator))
                case Symbol():
                    self.written[atom] = self._symbol(atom)
        return self.written[atom]

    def _symbol(self, free: Symbol) -> T:
        if free not in self._solutions:
            raise Error(f"no axis of an input gives the size {free}; fix it with --input-shape")
        size, factor, offset = self._solutions[free]
        scaled = self(size) if offset == 0 else self._combine(BinaryKind.SUB, self(size), self(offset))
        return scaled if factor == 1 else self._combine(BinaryKind.TRUNC_DIV, scaled, self(factor))
