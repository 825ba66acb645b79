"""The walk over one subgraph, which offers each operator to its converter."""

from __future__ import annotations

from collections.abc import Sequence

from pocketgraph.converter.formats.tflite.file import ABSENT, Operator, Subgraph, Type
from pocketgraph.converter.formats.tflite.reader.call import CONVERTERS, Call
from pocketgraph.converter.formats.tflite.reader.items import Item, Variant
from pocketgraph.converter.formats.tflite.reader.scope import Scope, variable_name
from pocketgraph.schema import limits
from pocketgraph.schema.errors import Error, located, printable, quoted, require
from pocketgraph.schema.graph import Value

_CALL_NODES = 32
"""What entering a subgraph counts as, against the budget of nodes."""


def source_name(subgraph: Subgraph, operator: Operator) -> str:
    """Operators have no names, so each goes by that of its first output."""
    name = subgraph.tensors[operator.outputs[0]].name if operator.outputs else ""
    return name or operator.code.lower()


class Skipped(Exception):
    """An input was not made, since the op before it is unsupported."""


def inline(scope: Scope, index: int, inputs: Sequence[Item]) -> list[Item]:
    """Append the subgraph `index`, reading `inputs`, and return its outputs."""
    calling = scope.source.calling
    require(index not in calling, f"subgraph {index} calls itself; export the model without recursion")
    limits.NESTING.check(len(calling), "the model")
    scope.source.spend(_CALL_NODES)
    calling.append(index)
    try:
        return _Walk(scope, index, inputs).outputs()
    finally:
        calling.pop()


class _Walk:
    def __init__(self, scope: Scope, index: int, inputs: Sequence[Item]) -> None:
        self.scope, self.index, self.subgraph = scope, index, scope.source.subgraph(index)
        count = len(self.subgraph.inputs)
        require(len(inputs) == count, f"subgraph {index} takes {count} inputs, but is given {len(inputs)}")
        self._items: dict[int, Item | None] = dict(zip(self.subgraph.inputs, inputs, strict=True))

    def outputs(self) -> list[Item]:
        for operator in self.subgraph.operators:
            self.scope.source.spend()
            name, results = source_name(self.subgraph, operator), None
            try:
                with self.scope.named(name):
                    results = self._convert(operator)
            except Variant as variant:
                self.scope.source.unsupported.add(f"{operator.code} {variant}", name)
            except Skipped:
                pass
            except Error:
                with located(f"{printable(operator.code)} {quoted(name)}"):
                    raise
            made = zip(operator.outputs, results, strict=True) if results else dict.fromkeys(operator.outputs)
            self._items.update(made)
        return [self.item(index) for index in self.subgraph.outputs]

    def _convert(self, operator: Operator) -> list[Item]:
        if operator.code not in CONVERTERS:
            raise Skipped
        items = [None if index == ABSENT else self.item(index) for index in operator.inputs]
        result = CONVERTERS[operator.code](Call(self.scope, self.index, operator, items))
        results = list(result) if isinstance(result, Sequence) else [result]
        require(len(results) == len(operator.outputs), f"it has {len(operator.outputs)} outputs, not {len(results)}")
        return [
            self.scope.conformed(item, self.subgraph.tensors[index]) if isinstance(item, Value) else item
            for item, index in zip(results, operator.outputs, strict=True)
        ]

    def item(self, index: int) -> Item:
        tensor = self.subgraph.tensors[index]
        if index in self._items:
            if (item := self._items[index]) is None:
                raise Skipped
            return item
        if tensor.is_variable:
            return self.scope.variables[variable_name(self.index, index, tensor)]
        if tensor.type in (Type.STRING, Type.VARIANT, Type.RESOURCE, Type.COMPLEX64, Type.COMPLEX128):
            raise Variant(f"with {tensor.type.name.lower()} constants")
        with located(f"the tensor {quoted(tensor.name)}"):
            require(
                tensor.data is not None or 0 in tensor.shape, "it is read before it is made; export the model again"
            )
            return self.scope.source.constant(tensor, self.subgraph)
