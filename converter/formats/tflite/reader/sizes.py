"""Shape arithmetic: what small integer tensors hold, as arrays of `Dim`, worked out while the graph is built.

An integer that only the running model knows, such as a loop's counter, gets a symbol of its own. Such a symbol never
enters the graph, but it lets two expressions be compared.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from pocketgraph.schema import dims, ops
from pocketgraph.schema.dims import Dim, Symbol
from pocketgraph.schema.graph import Node, Value
from pocketgraph.schema.types import Array, DType

_MOST_ELEMENTS = 64
_MOST_TEXT = 512

_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floor_div": operator.floordiv,
    "mod": operator.mod,
    "maximum": dims.maximum,
    "minimum": dims.minimum,
}


def _is_small(value: Value) -> bool:
    plain = value.dtype in (DType.INT32, DType.INT64) and value.quantization is None
    return plain and dims.is_static(value.shape) and value.type.size <= _MOST_ELEMENTS


def _objects(item: Any) -> Array:
    return np.asarray(item, dtype=object)


class Sizes:
    def __init__(self) -> None:
        self._known: dict[Value, Array] = {}
        self._run_time: set[Symbol] = set()

    def of(self, value: Value) -> Array | None:
        """The elements of `value`, or None if it is not a small tensor of integers."""
        if value not in self._known and _is_small(value):
            if value.is_constant:
                return value.elements.astype(object)
            unknown = [self._unknown() for _ in range(value.type.size)]
            self._known[value] = _objects(unknown).reshape(value.type.static_shape)
        return self._known.get(value)

    def _unknown(self) -> Dim:
        size = dims.symbol(f"run_time_{len(self._run_time)}", 0, 1 << 31)
        self._run_time |= dims.symbols([size])
        return size

    def are_sizes(self, items: Iterable[Dim]) -> bool:
        """Whether these follow from the inputs' shapes alone."""
        return self._run_time.isdisjoint(dims.symbols(items))

    def alias(self, value: Value, same: Value) -> None:
        if (known := self.of(same)) is not None:
            self._known[value] = known

    def learn(self, node: Node) -> Array | None:
        """Work out a node's output, if it is shape arithmetic."""
        if len(node.outputs) != 1 or not all(map(_is_small, node.inputs + node.outputs)):
            return None
        result = self._compute(node, [_objects(self.of(value)) for value in node.inputs])
        if result is None or any(len(str(size)) > _MOST_TEXT for size in _objects(result).flat):
            return None
        self._known[node.output] = _objects(result)
        return self._known[node.output]

    def _compute(self, node: Node, inputs: list[Array]) -> Any:
        match op := node.op:
            case ops.Size():
                return op.size
            case ops.Cast():
                return inputs[0]
            case ops.Reshape() | ops.Concat() | ops.Slice() | ops.Transpose() | ops.Broadcast():
                return op.compute(*inputs)
            case ops.Gather() if node.inputs[1].is_constant:
                return op.compute(inputs[0], node.inputs[1].elements)
            case ops.Binary(clamp=ops.UNBOUNDED) if op.name in _ARITHMETIC:
                divides = op.kind in (ops.BinaryKind.FLOOR_DIV, ops.BinaryKind.MOD)
                if divides and any(size == 0 for size in inputs[1].flat):
                    return None
                return np.frompyfunc(_ARITHMETIC[op.name], 2, 1)(*inputs)
            case ops.Binary(ops.BinaryKind.TRUNC_DIV, ops.UNBOUNDED):
                positive = all(dims.at_most(least, size) for least in (0, 1) for size in inputs[least].flat)
                if positive and self.are_sizes([*inputs[0].flat, *inputs[1].flat]):
                    return np.frompyfunc(operator.floordiv, 2, 1)(*inputs)
            case ops.Reduce(ops.ReduceKind.PROD | ops.ReduceKind.SUM):
                return getattr(inputs[0], op.kind)(op.axes, keepdims=op.keep_dims)
        return None
