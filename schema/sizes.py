"""Size arithmetic: small tensors whose elements are known in terms of the model's symbolic sizes.

Other formats compute a reshape's target with ordinary ops on a tensor of sizes. `KnownElements` follows our ops on
arrays of such elements, so that the target comes out as `Dim`s, and gives up wherever it cannot prove the answer.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TypeAlias

import numpy as np

from pocketgraph.schema import dims, ops
from pocketgraph.schema.dims import Dim, Expr, Symbol
from pocketgraph.schema.errors import Error
from pocketgraph.schema.graph import Node, Value
from pocketgraph.schema.ops import BinaryKind, CompareKind, ReduceKind, UnaryKind
from pocketgraph.schema.types import Array, DType

MAX_ELEMENTS = 64
_MAX_TEXT = 512
"""Of one element. A loop that is unrolled could otherwise double an expression at each trip."""
_EXACT = 1 << 24
"""float32 holds every whole number up to this."""
_INDEX_TYPES = DType.INT32, DType.INT64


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


def is_small(value: Value) -> bool:
    return dims.is_static(value.shape) and value.type.size <= MAX_ELEMENTS


class KnownElements:
    """What the small tensors of a graph hold, as object arrays of `Element`.

    With `placeholders`, an index that only the running model knows, such as a loop's counter, gets a symbol of its
    own. That never enters the graph, but it lets two expressions be compared.
    """

    def __init__(self, *, placeholders: bool = False) -> None:
        self._uses_placeholders = placeholders
        self._placeholders: set[Symbol] = set()
        self._known: dict[Value, Array] = {}

    def of(self, value: Value) -> Array | None:
        if value not in self._known and is_small(value) and value.quantization is None:
            if value.is_constant:
                return _lift(value.real)
            if self._uses_placeholders and value.dtype in _INDEX_TYPES:
                fresh = (self._placeholder() for _ in range(value.type.size))
                self._known[value] = _array(fresh, value.type.static_shape)
        return self._known.get(value)

    def _placeholder(self) -> Dim:
        size = dims.placeholder(f"run_time_{len(self._placeholders)}")
        self._placeholders |= dims.symbols([size])
        return size

    def are_sizes(self, elements: Iterable[Element]) -> bool:
        """Whether these are whole numbers that follow from the inputs' shapes alone."""
        try:
            return self._placeholders.isdisjoint(dims.symbols(map(_dim, elements)))
        except _UnknownError:
            return False

    def alias(self, value: Value, same: Value) -> None:
        """Note that `value` holds what `same` does, as the input of a subgraph does."""
        if (known := self.of(same)) is not None:
            self._known[value] = known

    def state(self, value: Value, elements: Sequence[Element]) -> None:
        """Note what a small tensor holds."""
        self._known[value] = _array(elements, value.type.static_shape)

    def learn(self, node: Node) -> Array | None:
        """Work out a node's output, if it is size arithmetic. If no symbol is left in it, give its elements."""
        if len(node.outputs) != 1 or node.output.quantization or not all(map(is_small, node.inputs + node.outputs)):
            return None
        inputs = [known for value in node.inputs if (known := self.of(value)) is not None]
        try:
            result = _propagate(node.op, inputs) if len(inputs) == len(node.inputs) else None
        except (_UnknownError, Error):
            return None
        if result is None or not all(_fits(element, node.output.dtype) for element in result.flat):
            return None
        self._known[node.output] = result
        return _lower(result, node.output.dtype)


class _UnknownError(Exception):
    pass


def _fits(element: Element, dtype: DType) -> bool:
    """Whether a tensor of `dtype` holds the element as it is. Integers wrap, where expressions do not."""
    if isinstance(element, int):
        return not dtype.is_integer or dtype.range[0] <= element <= dtype.range[1]
    return (not dtype.is_integer or dtype in _INDEX_TYPES) and len(str(element)) <= _MAX_TEXT


def _array(elements: Iterable[Element], shape: tuple[int, ...]) -> Array:
    return np.fromiter(elements, object).reshape(shape)


def _lift(array: Array) -> Array | None:
    """A constant as elements. Of fractions only short binary ones serve, as float32 multiplies by those exactly."""
    if array.dtype.kind != "f":
        return _array(map(int, array.flat), array.shape)
    if not np.all(np.abs(array) < _EXACT) or np.any(array.astype(np.float64) * 16 % 1):
        return None
    return _array((_ratio(*float(x).as_integer_ratio()) for x in array.flat), array.shape)


def _lower(elements: Array, dtype: DType) -> Array | None:
    """The elements as a constant, if none depends on a symbol."""
    pairs = [(x.numerator, x.denominator) if isinstance(x, Ratio) else (x, 1) for x in elements.flat]
    if not all(isinstance(numerator, int) for numerator, _ in pairs):
        return None
    return np.array([n if d == 1 else int(n) / d for n, d in pairs], dtype.numpy).reshape(elements.shape)


def _propagate(op: ops.Op, inputs: Sequence[Array]) -> Array | None:
    match op:
        case ops.Size():
            return _array([op.size], ())
        case ops.Reduce() if op.kind in _REDUCE and inputs[0].size:
            rule = np.frompyfunc(_on_dims(_REDUCE[op.kind]), 2, 1)
            total = reduce(lambda x, axis: rule.reduce(x, axis, keepdims=True), op.axes, inputs[0])
            return total if op.keep_dims else total.squeeze(op.axes)
    if op.rearranges and not op.sizes:
        moved = len(inputs[op.moved_inputs])
        indices = [_lower(array, DType.INT64) for array in inputs[moved:]]
        if any(array is None for array in indices):
            return None
        return np.asarray(op.compute(*inputs[:moved], *indices), object)
    if (function := _elementwise(op)) is None:
        return None
    spread = np.broadcast_arrays(*inputs)
    return _array(map(function, *(array.flat for array in spread)), spread[0].shape)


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
            return lambda x: x if isinstance(x, Equality) else _compare(CompareKind.NOT_EQUAL, _dim(x), 0)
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
    quotient = numerator // denominator
    return quotient if quotient * denominator == numerator else Ratio(numerator, denominator)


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


def _compare(kind: CompareKind, a: Dim, b: Dim) -> Element:
    low, high = dims.bounds(a - b)
    signs = [sign for sign, possible in ((-1, low < 0), (0, low <= 0 <= high), (1, high > 0)) if possible]
    answers = set(map(int, ops.Compare(kind).compute(np.array(signs), np.array(0))))
    if len(answers) == 1:
        return answers.pop()
    if kind is CompareKind.EQUAL:
        return Equality(a, b)
    raise _UnknownError


_BINARY: dict[BinaryKind, Callable[[Element, Element], Element]] = {
    BinaryKind.ADD: _on_ratios(lambda p, q, r, s: (p * s + r * q, q * s)),
    BinaryKind.SUB: _on_ratios(lambda p, q, r, s: (p * s - r * q, q * s)),
    BinaryKind.MUL: _on_ratios(lambda p, q, r, s: (p * r, q * s)),
    BinaryKind.DIV: _on_ratios(lambda p, q, r, s: (p * s, q * r)),
    BinaryKind.TRUNC_DIV: _on_dims(_truncated),
    BinaryKind.FLOOR_DIV: _on_dims(operator.floordiv),
    BinaryKind.MOD: _on_dims(operator.mod),
    BinaryKind.FMOD: _on_dims(lambda a, b: a - _truncated(a, b) * b),
    BinaryKind.MINIMUM: _on_dims(dims.minimum),
    BinaryKind.MAXIMUM: _on_dims(dims.maximum),
}
_UNARY: dict[UnaryKind, Callable[[Element], Element]] = {
    UnaryKind.NEG: lambda x: _ratio(-_parts(x)[0], _parts(x)[1]),
    UnaryKind.ABS: lambda x: dims.maximum(_dim(x), -_dim(x)),
    UnaryKind.FLOOR: lambda x: operator.floordiv(*_parts(x)),
    UnaryKind.CEIL: lambda x: dims.ceil_div(*_parts(x)),
}
_REDUCE: dict[ReduceKind, Callable[[Dim, Dim], Dim]] = {
    ReduceKind.SUM: operator.add,
    ReduceKind.PROD: operator.mul,
    ReduceKind.MIN: dims.minimum,
    ReduceKind.MAX: dims.maximum,
}
