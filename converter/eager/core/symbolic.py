"""Sizes and axes as user code gives them, and as it sees them while it is captured with symbolic shapes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, ClassVar, NoReturn, ParamSpec, TypeVar

import numpy as np

from pocketgraph.converter.eager.core.user_code import user_error
from pocketgraph.schema import dims
from pocketgraph.schema.dims import Dim, Expr, Shape
from pocketgraph.schema.errors import Error

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_SPELLINGS = {"axis": "dim", "keepdims": "keepdim"}


class OutOfRange(Error, IndexError):
    """Also an `IndexError`, as that is what ends Python's iteration over anything with `__getitem__`."""


def _arithmetic(function: Callable[[Any, Any], Any], keeps_integers: bool = True) -> tuple[Any, Any]:
    """An operator and its reflection. Whatever is no longer a size becomes a tensor."""

    def operate(*operands: Any) -> Any:
        if keeps_integers and all(isinstance(x, int | np.integer | SymbolicSize) for x in operands):
            return shown(function(*map(as_dim, operands)))
        return function(*(x.as_tensor() if isinstance(x, SymbolicSize) else x for x in operands))

    return operate, lambda self, other: operate(other, self)


def _power(base: Any, exponent: Any) -> Any:
    """An integer to a negative power is a float in Python, but would be 0 in a tensor of integers."""
    is_fraction = isinstance(exponent, int | np.integer | SymbolicSize) and dims.bounds(as_dim(exponent))[0] < 0
    base, exponent = (x.as_tensor() if isinstance(x, SymbolicSize) else x for x in (base, exponent))
    return base ** (exponent * 1.0 if is_fraction else exponent)


def _ordering(function: Callable[[Any, Any], Any]) -> Any:
    def compare(self: SymbolicSize, other: Any) -> Any:
        if not isinstance(other, int | float | np.number | SymbolicSize):
            return NotImplemented
        if isinstance(other, SymbolicSize):
            (low, high), pivot = dims.bounds(self.expression - other.expression), 0.0
        else:
            (low, high), pivot = dims.bounds(self.expression), float(other)
        answers = {function(x, pivot) for x in (low, high, min(max(pivot, low), high))}
        return answers.pop() if len(answers) == 1 else self.refuse(f"comparing it with {other}")

    return compare


class SymbolicSize:
    """Does arithmetic like an `int`. A question that the size's bounds do not settle is an error, never a guess."""

    __array_ufunc__ = None
    as_tensor: ClassVar[Callable[[SymbolicSize], Any]]
    """Set by `methods.py`, as a tensor's own methods are."""

    def __init__(self, expression: Expr) -> None:
        self.expression = expression

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv)
    __mod__, __rmod__ = _arithmetic(operator.mod)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv, keeps_integers=False)
    __eq__, __ne__ = _ordering(operator.eq), _ordering(operator.ne)
    __lt__, __le__ = _ordering(operator.lt), _ordering(operator.le)
    __gt__, __ge__ = _ordering(operator.gt), _ordering(operator.ge)

    def __pow__(self, exponent: Any) -> Any:
        return _power(self, exponent)

    def __rpow__(self, base: Any) -> Any:
        return _power(base, self)

    def __neg__(self) -> Any:
        return shown(-self.expression)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        self.refuse("using it as a Python number")

    def __float__(self) -> float:
        self.refuse("making it a float (for a root, write size ** 0.5)")

    def __hash__(self) -> int:
        self.refuse("looking it up")

    def refuse(self, use: str) -> NoReturn:
        raise user_error(
            f"the size {self} is known only at run time, so {use} has no single answer; "
            "fix the size or narrow its bounds with --input-shape, or branch with pg.cond on pg.tensor(size)"
        )

    def __repr__(self) -> str:
        return str(self.expression)


def shown(size: Dim) -> Any:
    """A size as user code gets it."""
    return SymbolicSize(size) if isinstance(size, Expr) else size


def as_dim(size: Any) -> Dim:
    """A size from user code, as ops take it."""
    if isinstance(size, Expr):
        return size
    if isinstance(size, SymbolicSize):
        return size.expression
    if (convert := getattr(size, "_as_size", None)) is not None:
        return convert()  # type: ignore[no-any-return]
    try:
        return operator.index(size)
    except TypeError:
        raise Error(f"a size must be an integer, not {type(size).__name__}") from None


def as_shape(sizes: Iterable[Any]) -> Shape:
    """The shape meant by the arguments `2, 3` or `(2, 3)`."""
    given = tuple(sizes)
    return tuple(map(as_dim, given[0] if len(given) == 1 and isinstance(given[0], tuple | list) else given))


def numpy_spelling(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """As in PyTorch, the function also takes `axis` for `dim`, and `keepdims` for `keepdim`."""

    @wraps(function)
    def respelled(*arguments: Any, **options: Any) -> Result:
        return function(*arguments, **{_SPELLINGS.get(name, name): value for name, value in options.items()})

    return respelled


def as_axis(dim: int, rank: int) -> int:
    """An axis counted from the front. As in PyTorch, a scalar has the axis 0."""
    count = rank or 1
    if not -count <= dim < count:
        raise OutOfRange(f"dim {dim} is out of range for a tensor of {rank} axes")
    return operator.index(dim) % count
