"""The table of converters, and what a converter works with.

A converter takes the arguments of the op's schema, defaults filled in. Tensors arrive as values, and sizes as `Dim`s.
PyTorch has already worked out the type and shape of every result, so promotion and `-1` are read off, never redone.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from pocketgraph.converter.formats.pytorch.sizes import Sizes
from pocketgraph.converter.formats.pytorch.tensors import Untranslatable, dtype_of, torch
from pocketgraph.schema import ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.dims import Dim, Expr, Shape
from pocketgraph.schema.graph import Value
from pocketgraph.schema.types import DType

Operand: TypeAlias = Value | Dim | float
Converter = TypeVar("Converter", bound=Callable[..., Any])

CONVERTERS: dict[str, Callable[..., Any]] = {}
"""By `name.overload`, or by `name` for the default overload."""


def converts(*names: str, table: dict[str, Callable[..., Any]] = CONVERTERS) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        table.update(dict.fromkeys(names, converter))
        return converter

    return register


class Context(Builder):
    """A builder that knows the FX node being converted."""

    def __init__(self, sizes: Sizes, inline_module: Callable[["Context", Any, Sequence[Any]], list[Any]]) -> None:
        super().__init__()
        self.sizes = sizes
        self.inline_module = inline_module
        """Converts the nodes of an FX module into a context, for control flow."""
        self.node: Any = None

    @property
    def result(self) -> Any:
        """PyTorch's stand-in for the node's first result."""
        result = self.node.meta["val"]
        return result[0] if isinstance(result, list | tuple) else result

    @property
    def dtype(self) -> DType:
        """Of the result, or of each of its parts if it is complex."""
        return dtype_of(self.result.dtype.to_real())

    @property
    def operand_dtype(self) -> DType:
        """The type in which the first two operands meet, for an op whose result does not show it."""
        examples = [x.meta["val"] if hasattr(x, "meta") else x for x in self.node.args[:2]]
        plain = [
            0.0 if isinstance(x, torch().SymFloat) else 0 if isinstance(x, torch().SymInt) else x for x in examples
        ]
        return dtype_of(torch().result_type(*plain))

    @property
    def shape(self) -> Shape:
        return self.sizes.shape(self.result)

    def is_used(self, position: int) -> bool:
        """Whether anything reads this one of the node's several results."""
        return any(reader.users and reader.args[1] == position for reader in self.node.users)

    def tensor(self, x: Operand, dtype: DType | None = None) -> Value:
        """A number, size or tensor as a tensor of `dtype`, by default that of the result."""
        dtype = dtype or self.dtype
        if isinstance(x, Expr):
            x = self(ops.Size(x))
        if isinstance(x, Value):
            return x if x.dtype is dtype else self(ops.Cast(dtype), x)
        if isinstance(x, complex):
            raise Untranslatable("on complex numbers")
        with np.errstate(over="ignore", invalid="ignore"):
            return self.constant(np.asarray(x).astype(dtype.numpy))

    def binary(self, kind: str, a: Operand, b: Operand, dtype: DType | None = None) -> Value:
        return self(ops.Binary(ops.BinaryKind(kind)), self.tensor(a, dtype), self.tensor(b, dtype))

    def unary(self, kind: str, x: Value) -> Value:
        return self(ops.Unary(ops.UnaryKind(kind)), x)

    def compare(self, kind: str, a: Value, b: Operand) -> Value:
        return self(ops.Compare(ops.CompareKind(kind)), a, self.tensor(b, a.dtype))

    def where(self, condition: Value, a: Operand, b: Operand, dtype: DType | None = None) -> Value:
        return self(ops.Where(), self.tensor(condition, DType.BOOL), self.tensor(a, dtype), self.tensor(b, dtype))

    def reduce(self, kind: str, x: Value, axes: Iterable[int], keep_dims: bool = True) -> Value:
        return self(ops.Reduce(ops.ReduceKind(kind), tuple(axes), keep_dims), x)

    def reshape(self, x: Value, shape: Iterable[Dim]) -> Value:
        op = ops.Reshape.to(tuple(shape), source=x.shape)
        return x if op.shape == x.shape else self(op, x)

    def broadcast(self, x: Value, shape: Shape) -> Value:
        return x if x.shape == shape else self(ops.Broadcast(shape), x)

    def full(self, shape: Shape, number: Operand, dtype: DType | None = None) -> Value:
        return self.broadcast(self.tensor(number, dtype), shape)

    def transpose(self, x: Value, order: Iterable[int]) -> Value:
        order = tuple(order)
        return x if list(order) == sorted(order) else self(ops.Transpose(order), x)

    def move_axis(self, x: Value, source: int, target: int) -> Value:
        order = list(range(x.type.rank))
        order.insert(target % x.type.rank, order.pop(source))
        return self.transpose(x, order)

    def slice(self, x: Value, axis: int, start: Dim, length: Dim, step: int = 1) -> Value:
        return self(ops.Slice.along(x.shape, axis, start, length, step), x)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        return parts[0] if len(parts) == 1 else self(ops.Concat(axis), *parts)


def axis_of(x: Value, dim: int) -> int:
    return dim % max(x.type.rank, 1)


def replaced(shape: Shape, axis: int, *sizes: Dim) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def known(number: Operand, role: str) -> float:
    """A number that becomes an attribute, so cannot be computed as the model runs."""
    if isinstance(number, Value | Expr):
        raise Untranslatable(f"with a computed {role}")
    return number


def refuse_training(training: object) -> None:
    if training:
        raise Untranslatable("in training mode (call .eval() before exporting)")
