"""What the converter of one operator sees, and the table of converters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from pocketgraph.converter.formats.tflite.decode import custom_number
from pocketgraph.converter.formats.tflite.file import CLAMPS, Operator, Tensor
from pocketgraph.converter.formats.tflite.reader import tensors
from pocketgraph.converter.formats.tflite.reader.items import Item, Variant, as_value
from pocketgraph.converter.formats.tflite.reader.scope import Scope, variable_name
from pocketgraph.schema import dims, ops
from pocketgraph.schema.dims import Dim, Shape
from pocketgraph.schema.errors import Error, quoted, require
from pocketgraph.schema.graph import Value, constant
from pocketgraph.schema.types import DType, Quantization

Converter: TypeAlias = Callable[["Call"], Item | Sequence[Item]]
C = TypeVar("C", bound=Converter)
N = TypeVar("N", int, float)

CONVERTERS: dict[str, Converter] = {}


def converts(*codes: str) -> Callable[[C], C]:
    def register(converter: C) -> C:
        CONVERTERS.update(dict.fromkeys(codes, converter))
        return converter

    return register


@dataclass(frozen=True)
class Call:
    """One operator with its inputs. Calling it appends a node, as with a `Builder`."""

    scope: Scope
    index: int
    """Of the subgraph that holds the operator."""
    operator: Operator
    items: Sequence[Item | None]

    @property
    def _tensors(self) -> Sequence[Tensor]:
        return self.scope.context.subgraph(self.index).tensors

    def __call__(self, op: ops.Op, /, *inputs: Value, quantization: Quantization | None = None) -> Value:
        return self.scope.emit(op, *inputs, quantization=quantization)

    def constant(self, elements: ArrayLike, /) -> Value:
        return constant(elements)

    def result(self, op: ops.Op, *inputs: Value) -> Value:
        """Append the node that gives the operator's output, quantized as that is."""
        return self.scope.apply(op, inputs, [tensors.inner_quantization(self.output())])[0]

    def has(self, position: int) -> bool:
        return position < len(self.items) and self.items[position] is not None

    def item(self, position: int) -> Item:
        item = self.items[position] if position < len(self.items) else None
        if item is None:
            raise Error(f"its input {position} is missing; export the model again")
        return item

    def input(self, position: int, rank: int | None = None) -> Value:
        value = as_value(self.item(position))
        if rank is not None and value.type.rank != rank:
            raise Error(f"its input {position} has shape {value.shape}, but needs {rank} axes")
        return value

    @property
    def inputs(self) -> list[Value]:
        return [self.input(position) for position in range(max(len(self.items), 1))]

    def tensor(self, position: int) -> Tensor:
        """How the file declares an input."""
        self.item(position)
        return self._tensors[self.operator.inputs[position]]

    def output(self, position: int = 0) -> Tensor:
        require(position < len(self.operator.outputs), "an output is missing; export the model again")
        return self._tensors[self.operator.outputs[position]]

    def option(self, name: str, default: Any = 0) -> Any:
        return self.operator.options.get(name, default)

    def setting(self, name: str, kind: type[N], default: N | None = None) -> N:
        """A number among the options of a custom op."""
        found = custom_number(self.operator.custom_options or b"", name)
        if found is None and default is None:
            raise Error(f"its option {name} is missing; export the model again")
        return kind(default if found is None else found)  # type: ignore[arg-type]

    def update(self, position: int, value: Value) -> None:
        """Store `value` in an input that is a variable tensor."""
        tensor = self.tensor(position)
        require(tensor.is_variable, f"its state {quoted(tensor.name)} is not a variable; export the model again")
        name = variable_name(self.index, self.operator.inputs[position], tensor)
        self.scope.assign(name, self.reshape(value, tensor.shape))

    @property
    def clamp(self) -> ops.Bounds:
        if (activation := self.option("fused_activation_function")) not in CLAMPS:
            raise Variant(f"with the fused activation {activation}")
        return CLAMPS[activation]

    def sizes(self, position: int, count: int | None = None) -> Shape:
        """The elements of an input that must be known once the shapes of the model's inputs are."""
        value, sizes = self.input(position), self.scope.context.sizes
        known = value.elements.astype(object) if value.is_constant and value.dtype.is_integer else sizes.of(value)
        if known is None or not sizes.are_sizes(known.flat):
            raise Variant("with sizes or axes that depend on data")
        if count is not None and known.size != count:
            raise Error(f"its input {position} has {known.size} elements, but needs {count}")
        return tuple(known.flat)

    def integers(self, position: int, count: int | None = None) -> tuple[int, ...]:
        return dims.static(self.sizes(position, count))

    def number(self, position: int) -> float:
        """A constant input of one element."""
        value = self.input(position)
        if not value.is_constant or value.type.size != 1:
            raise Variant("with a parameter that depends on data")
        return float(value.real.item())

    def vector(self, sizes: Sequence[Dim], dtype: DType = DType.INT32) -> Value:
        """Sizes as a tensor."""
        if dims.is_static(sizes):
            return constant(np.array(dims.static(sizes), np.int64).astype(dtype.numpy))
        return self(ops.Cast(dtype), self(ops.Concat(0), *(self.reshape(self(ops.Size(n)), (1,)) for n in sizes)))

    def reshape(self, x: Value, shape: Sequence[Dim]) -> Value:
        return self(ops.Reshape.to(tuple(shape), source=x.shape), x)

    def transpose(self, x: Value, permutation: Sequence[int]) -> Value:
        op = ops.Transpose(tuple(permutation))
        op.infer(x.type)
        if op.permutation == tuple(range(x.type.rank)):
            return x
        return tensors.transposed(x, op.permutation) if x.is_constant else self(op, x)

    def slice(self, x: Value, axis: int, start: Dim, length: Dim, step: int = 1) -> Value:
        return self(ops.Slice.along(x.shape, axis, start, length, step), x)

    def cast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype is dtype else self(ops.Cast(dtype), x)

    def scalar(self, number: float, like: Value) -> Value:
        return constant(np.asarray(number).astype(like.type.real.dtype.numpy))

    def with_items(self, items: Sequence[Item | None]) -> Call:
        return replace(self, items=items)


def axis_in(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is not in a tensor of {rank} axes")
    return axis % rank
