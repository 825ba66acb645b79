"""What the converter of one operator sees, and the table of converters."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeAlias, TypeVar

from pocketgraph.converter.formats.tflite import builtins
from pocketgraph.converter.formats.tflite.decode import custom_number
from pocketgraph.converter.formats.tflite.file import DeclaredTensor, Operator
from pocketgraph.converter.formats.tflite.reader import tensors
from pocketgraph.converter.formats.tflite.reader.items import Item, Variant
from pocketgraph.converter.formats.tflite.reader.scope import Scope, variable_name
from pocketgraph.schema import dims, ops
from pocketgraph.schema.dims import Dim, Shape
from pocketgraph.schema.errors import Error, quoted, require
from pocketgraph.schema.folding import FoldingBuilder
from pocketgraph.schema.graph import Value
from pocketgraph.schema.types import Quantization

Converter: TypeAlias = Callable[["Call"], Item | Sequence[Item]]
C = TypeVar("C", bound=Converter)
N = TypeVar("N", int, float)

CONVERTERS: dict[str, Converter] = {}


def converts(*codes: str) -> Callable[[C], C]:
    def register(converter: C) -> C:
        CONVERTERS.update(dict.fromkeys(codes, converter))
        return converter

    return register


class Call(FoldingBuilder):
    """One operator with its inputs. It is a builder too, whose nodes go to `scope`."""

    def __init__(self, scope: Scope, index: int, operator: Operator, items: Sequence[Item | None]) -> None:
        """`index` is that of the subgraph that holds the operator."""
        super().__init__(scope.folding)
        self.scope, self.index, self.operator, self.items = scope, index, operator, items
        self.name, self._tensors = scope.name, scope.source.subgraph(index).tensors

    def apply(
        self, op: ops.Op, inputs: Sequence[Value], quantizations: Sequence[Quantization | None] = ()
    ) -> tuple[Value, ...]:
        return self.scope.apply(op, inputs, quantizations)

    def result(self, op: ops.Op, *inputs: Value) -> Value:
        """Append the node that gives the operator's output, quantized as that is."""
        return self.apply(op, inputs, [tensors.inner_quantization(self.output())])[0]

    def has(self, position: int) -> bool:
        return position < len(self.items) and self.items[position] is not None

    def item(self, position: int) -> Item:
        item = self.items[position] if position < len(self.items) else None
        if item is None:
            raise Error(f"its input {position} is missing; export the model again")
        return item

    def operand(self, position: int, rank: int | None = None) -> Value:
        value = self.scope.value(self.item(position))
        if rank is not None and value.type.rank != rank:
            raise Error(f"its input {position} has shape {value.shape}, but needs {rank} axes")
        return value

    @property
    def operands(self) -> list[Value]:
        return [self.operand(position) for position in range(max(len(self.items), 1))]

    def declared(self, position: int) -> DeclaredTensor:
        """How the file declares an input."""
        self.item(position)
        return self._tensors[self.operator.inputs[position]]

    def output(self, position: int = 0) -> DeclaredTensor:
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
        tensor = self.declared(position)
        require(tensor.is_variable, f"its state {quoted(tensor.name)} is not a variable; export the model again")
        name = variable_name(self.index, self.operator.inputs[position], tensor)
        self.scope.assign(name, self.reshape(value, tensor.shape))

    @property
    def clamp(self) -> ops.Bounds:
        activation = self.option("fused_activation_function")
        for bounds, fused in builtins.ACTIVATIONS.items():
            if fused == activation:
                return bounds
        raise Variant(f"with the fused activation {activation}")

    def indices(self, position: int) -> Shape | None:
        """The elements of a small input of integers. Those that only the running model knows are placeholders."""
        value = self.operand(position)
        if not value.type.real.dtype.is_integer:
            return None
        known = value.elements.astype(object) if value.is_constant else self.elements(value)
        return None if known is None else tuple(known.flat)

    def are_sizes(self, elements: Iterable[Dim]) -> bool:
        return self.folding.known.are_sizes(elements)

    def sizes(self, position: int, count: int | None = None) -> Shape:
        """The elements of an input, as sizes. Those that the model computes become sizes from data."""
        if (known := self.indices(position)) is None:
            raise Variant("with sizes or axes that are not a short list of integers")
        if count is not None and len(known) != count:
            raise Error(f"its input {position} has {len(known)} elements, but needs {count}")

        def element(index: int) -> Value:
            return self.pick(self.reshape(self.operand(position), (-1,)), 0, index)

        return tuple(self.scope.size_of(size, partial(element, index)) for index, size in enumerate(known))

    def integers(self, position: int, count: int | None = None) -> tuple[int, ...]:
        if not self.are_sizes(self.indices(position) or ()):
            raise Variant("with axes that depend on data")
        return dims.static(self.sizes(position, count))

    def parameter(self, position: int) -> float:
        """A constant input of one element."""
        value = self.operand(position)
        if not value.is_constant or value.type.size != 1:
            raise Variant("with a parameter that depends on data")
        return float(value.real.item())

    def with_items(self, items: Sequence[Item | None]) -> Call:
        return Call(self.scope, self.index, self.operator, items)
