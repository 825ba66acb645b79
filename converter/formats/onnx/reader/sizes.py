"""Shape arithmetic: small tensors whose elements are known in terms of the model's symbolic sizes.

ONNX computes a reshape's target with ordinary ops on the result of `Shape`. `propagate` runs our ops on arrays of
such elements, so that the target comes out as `Dim`s. It gives None wherever it cannot prove the answer.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from pocketgraph.schema import dims, ops
from pocketgraph.schema.dims import Dim, Expr
from pocketgraph.schema.types import Array, DType

MAX_ELEMENTS = 64
_EXACT = 1 << 24
"""float32 holds every whole number up to this."""


@dataclass(frozen=True)
class Ratio:
    """A float that is not provably whole, as in `floor(height / 2.0)`."""

    numerator: Dim
    denominator: int


@dataclass(frozen=True)
class Equality:
    """A bool that is true when two sizes turn out equal."""

    first: Dim
    second: Dim


Element: TypeAlias = Dim | Ratio | Equality
"""A bool that is decided is 0 or 1."""


class _UnknownError(Exception):
    pass


def array_of(elements: Iterable[Element], shape: tuple[int, ...]) -> Array:
    return np.fromiter(elements, object).reshape(shape)


def lift(array: Array) -> Array | None:
    """A constant as elements. Of fractions only short binary ones serve, as float32 multiplies by those exactly."""
    if array.dtype.kind != "f":
        return array_of(map(int, array.flat), array.shape)
    if not np.all(np.abs(array) < _EXACT) or np.any(array.astype(np.float64) * 16 % 1):
        return None
    return array_of((_ratio(*float(x).as_integer_ratio()) for x in array.flat), array.shape)


def lower(elements: Array, dtype: DType) -> Array | None:
    """The elements as a constant, if none depends on a symbol."""
    pairs = [(x.numerator, x.denominator) if isinstance(x, Ratio) else (x, 1) for x in elements.flat]
    if not all(isinstance(numerator, int) for numerator, _ in pairs):
        return None
    return np.array([n if d == 1 else int(n) / d for n, d in pairs]).astype(dtype.numpy).reshape(elements.shape)


def propagate(op: ops.Op, inputs: Sequence[Array]) -> Array | None:
    try:
        match op:
            case ops.Size():
                return array_of([op.size], ())
            case ops.Reshape() | ops.Transpose() | ops.Broadcast() | ops.Concat() | ops.Slice() if not op.sizes:
                moved = op.compute(*inputs)
                return moved if isinstance(moved, np.ndarray) else None
            case ops.Gather() if (indices := lower(inputs[1], DType.INT64)) is not None:
                shape = inputs[0].shape
                taken = op.compute(inputs[0], indices.ravel())
                return taken.reshape(shape[: op.axis] + indices.shape + shape[op.axis + 1 :])
            case ops.Reduce() if op.axes == (0,) and inputs[0].ndim == 1 and inputs[0].size and op.kind in _REDUCE:
                return array_of([reduce(_REDUCE[op.kind], map(_dim, inputs[0]))], (1,) * op.keep_dims)
        if (rule := _elementwise(op)) is None:
            return None
        spread = np.broadcast_arrays(*inputs)
        return array_of(map(rule, *(array.flat for array in spread)), spread[0].shape)
    except _UnknownError:
        return None


def _elementwise(op: ops.Op) -> Callable[..., Element] | None:
    match op:
        case ops.Binary(clamp=ops.UNBOUNDED):
            return _BINARY.get(op.kind)
        case ops.Unary():
            return _UNARY.get(op.kind)
        case ops.Compare():
            return lambda a, b: _compare(op.kind, _dim(a), _dim(b))
        case ops.Where():
            return lambda condition, a, b: a if _truth(condition) else b
        case ops.Cast(dtype=DType.BOOL):
            return lambda x: x if isinstance(x, Equality) else _compare(ops.CompareKind.NOT_EQUAL, _dim(x), 0)
        case ops.Cast(dtype=DType.INT32 | DType.INT64):
            return lambda x: _truncated(*_parts(x))
        case ops.Cast(dtype=DType.FLOAT32 | DType.FLOAT64):
            return lambda x: _ratio(*_parts(x))
    return None


def _dim(x: Element) -> Dim:
    if not isinstance(x, int | Expr):
        raise _UnknownError
    return x


def _truth(x: Element) -> bool:
    if not isinstance(x, int):
        raise _UnknownError
    return bool(x)


def _parts(x: Element) -> tuple[Dim, int]:
    return (x.numerator, x.denominator) if isinstance(x, Ratio) else (_dim(x), 1)


def _ratio(numerator: Dim, denominator: Dim) -> Element:
    if isinstance(denominator, Expr) or not 0 < denominator < _EXACT:
        raise _UnknownError
    whole = numerator // denominator
    return whole if whole * denominator == numerator else Ratio(numerator, denominator)


def _on_ratios(rule: Callable[[Dim, int, Dim, int], tuple[Dim, Dim]]) -> Callable[[Element, Element], Element]:
    """float32 has rounded an operand such as a third, so nothing more is claimed of it."""

    def apply(a: Element, b: Element) -> Element:
        (p, q), (r, s) = _parts(a), _parts(b)
        if (q * s).bit_count() != 1:
            raise _UnknownError
        return _ratio(*rule(p, q, r, s))

    return apply


def _on_dims(rule: Callable[[Dim, Dim], Dim]) -> Callable[[Element, Element], Element]:
    return lambda a, b: rule(_dim(a), _dim(b))


def _truncated(a: Dim, b: Dim) -> Dim:
    if b == 1:
        return a
    if not dims.at_most(0, b):
        raise _UnknownError
    return dims.maximum(a, 0) // b - dims.maximum(-a, 0) // b


def _compare(kind: ops.CompareKind, a: Dim, b: Dim) -> Element:
    low, high = dims.bounds(a - b)
    test: Callable[[int, int], Any] = getattr(np, kind)
    answers = {
        int(test(sign, 0)) for sign, possible in ((-1, low < 0), (0, low <= 0 <= high), (1, high > 0)) if possible
    }
    if len(answers) == 1:
        return answers.pop()
    if kind is ops.CompareKind.EQUAL:
        return Equality(a, b)
    raise _UnknownError


_BINARY: dict[ops.BinaryKind, Callable[[Element, Element], Element]] = {
    ops.BinaryKind.ADD: _on_ratios(lambda p, q, r, s: (p * s + r * q, q * s)),
    ops.BinaryKind.SUB: _on_ratios(lambda p, q, r, s: (p * s - r * q, q * s)),
    ops.BinaryKind.MUL: _on_ratios(lambda p, q, r, s: (p * r, q * s)),
    ops.BinaryKind.DIV: _on_ratios(lambda p, q, r, s: (p * s, q * r)),
    ops.BinaryKind.TRUNC_DIV: _on_dims(_truncated),
    ops.BinaryKind.FLOOR_DIV: _on_dims(operator.floordiv),
    ops.BinaryKind.MOD: _on_dims(operator.mod),
    ops.BinaryKind.FMOD: _on_dims(lambda a, b: a - _truncated(a, b) * b),
    ops.BinaryKind.MINIMUM: _on_dims(dims.minimum),
    ops.BinaryKind.MAXIMUM: _on_dims(dims.maximum),
}
_UNARY: dict[ops.UnaryKind, Callable[[Element], Element]] = {
    ops.UnaryKind.NEG: lambda x: _ratio(-_parts(x)[0], _parts(x)[1]),
    ops.UnaryKind.ABS: lambda x: dims.maximum(_dim(x), -_dim(x)),
    ops.UnaryKind.FLOOR: lambda x: operator.floordiv(*_parts(x)),
    ops.UnaryKind.CEIL: lambda x: dims.ceil_div(*_parts(x)),
}
_REDUCE: dict[ops.ReduceKind, Callable[[Dim, Dim], Dim]] = {
    ops.ReduceKind.SUM: operator.add,
    ops.ReduceKind.PROD: operator.mul,
    ops.ReduceKind.MIN: dims.minimum,
    ops.ReduceKind.MAX: dims.maximum,
}
