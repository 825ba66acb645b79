"""The table of converters, and what a converter works with.

A converter takes the arguments of the op's schema, defaults filled in. Tensors arrive as values, and sizes as `Dim`s.
PyTorch has already worked out the type and shape of every result, so promotion and `-1` are read off, never redone.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from pocketgraph.converter.formats.pytorch.sizes import Sizes
from pocketgraph.converter.formats.pytorch.tensors import Untranslatable, dtype_of, torch
from pocketgraph.schema import ops
from pocketgraph.schema.builder import Builder, Operand
from pocketgraph.schema.dims import Dim, Expr, Shape
from pocketgraph.schema.graph import Value
from pocketgraph.schema.types import DType

Converter = TypeVar("Converter", bound=Callable[..., Any])

CONVERTERS: dict[str, Callable[..., Any]] = {}
"""By `name.overload`, or by `name` for the default overload."""


def converts(*names: str, table: dict[str, Callable[..., Any]] = CONVERTERS) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        table.update(dict.fromkeys(names, converter))
        return converter

    return register


class FxBuilder(Builder):
    """A builder that knows the FX node being converted. It leaves folding to the passes, which see tied weights."""

    def __init__(self, sizes: Sizes, inline_module: Callable[["FxBuilder", Any, Sequence[Any]], list[Any]]) -> None:
        super().__init__()
        self.sizes = sizes
        self.inline_module = inline_module
        """Converts the nodes of an FX module into a builder, for control flow."""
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
        """By default, of the result's type. The next three compute in that type, whatever their operands have."""
        if isinstance(x, complex):
            raise Untranslatable("on complex numbers")
        return super().tensor(x, dtype or self.dtype)

    def promoted(self, kind: str, a: Operand, b: Operand) -> Value:
        return self.binary(kind, self.tensor(a), self.tensor(b))

    def choice(self, condition: Value, a: Operand, b: Operand) -> Value:
        return self.where(self.cast(condition, DType.BOOL), self.tensor(a), self.tensor(b))

    def filled(self, shape: Shape, number: Operand) -> Value:
        return self.broadcast(self.tensor(number), shape)

    def multiples(self, count: Dim, step: Dim) -> Value:
        """0, `step`, 2 * `step` and so on, as int64."""
        return self.times(self(ops.Arange(count)), step)

    def move_axis(self, x: Value, source: int, target: int) -> Value:
        """These axes may count from the end."""
        return super().move_axis(x, source % x.type.rank, target % x.type.rank)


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
