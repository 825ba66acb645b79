"""The graph: immutable, free of side effects, in static single assignment, with nodes in an order that can run.

Values and nodes compare by identity, so they serve as dictionary keys. `builder.py` makes and rewrites graphs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from textwrap import indent
from typing import TYPE_CHECKING, Any, Generic, TypeGuard, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from pocketgraph.schema import dims
from pocketgraph.schema.dims import Shape, Symbol
from pocketgraph.schema.errors import printable, quoted
from pocketgraph.schema.op import Op
from pocketgraph.schema.types import Array, DType, Quantization, TensorType, pack_int4, unpack_int4

if TYPE_CHECKING:
    import typing_extensions

    OpT = typing_extensions.TypeVar("OpT", bound=Op, covariant=True, default=Op)
else:  # Python's own `TypeVar` takes a default only from 3.13.
    OpT = TypeVar("OpT", bound=Op, covariant=True)
Kind = TypeVar("Kind", bound=Op)


@dataclass(frozen=True, eq=False, repr=False, slots=True, weakref_slot=True)
class Value:
    """A tensor: a graph's input, a node's output, or a constant, which any graph may read."""

    name: str
    type: TensorType
    data: Array | None = None
    """A constant's storage: contiguous, read-only, and packed if int4."""

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def quantization(self) -> Quantization | None:
        return self.type.quantization

    @property
    def is_constant(self) -> bool:
        return self.data is not None

    @property
    def is_narrow(self) -> bool:
        """Whether it is quantized or float16, and so stands for float32 numbers."""
        return self.type != self.type.real

    @property
    def elements(self) -> Array:
        """A constant's stored elements, one to an array entry."""
        assert self.data is not None, f"{self!r} is not a constant"
        return unpack_int4(self.data, self.type.static_shape) if self.dtype is DType.INT4 else self.data

    @property
    def real(self) -> Array:
        """The numbers that a constant stands for."""
        return self.type.to_real(self.elements)

    def __repr__(self) -> str:
        return f"<{'constant' if self.is_constant else 'value'} {quoted(self.name)}: {self.type}>"


def constant(elements: ArrayLike, quantization: Quantization | None = None, name: str = "") -> Value:
    """A constant of the given stored elements. It may share their memory, so do not change them afterwards."""
    array = np.asarray(elements)
    dtype = DType.of(array.dtype) if quantization is None else quantization.dtype
    data = pack_int4(array) if dtype is DType.INT4 else np.asarray(array, dtype.numpy, order="C").view()
    data.flags.writeable = False
    return Value(name, TensorType(dtype, array.shape, quantization), data)


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Node(Generic[OpT]):
    """A rule that is given only one op says so, as in `node: Node[ops.Conv]`. A plain `Node` has any op."""

    op: OpT
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    name: str
    """The layer's name in the source, such as `layer1.0.conv1`. Unique once a model is saved."""

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def symbols(self) -> set[Symbol]:
        """Those that its attributes and subgraphs need, beyond what its inputs' shapes hold."""
        inner = (node.symbols for subgraph in self.op.subgraphs for node in subgraph.nodes)
        return (dims.symbols(self.op.sizes) - {self.op.binds}).union(*inner)

    def __str__(self) -> str:
        return f"{self.op.name} {quoted(self.name)}"

    def __repr__(self) -> str:
        return f"<{self}>"


def has_op(node: Node[Any] | None, kind: type[Kind]) -> TypeGuard[Node[Kind]]:
    """`isinstance(node.op, kind)`, in a form that lets the node be passed on as a `Node[kind]`."""
    return node is not None and isinstance(node.op, kind)


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """An output may be any value: an input, a constant, or one that is returned twice.

    A subgraph of `If` or `While` is closed: it reads only its own inputs and constants.
    """

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]

    @cached_property
    def producers(self) -> dict[Value, Node]:
        return {value: node for node in self.nodes for value in node.outputs}

    @cached_property
    def binders(self) -> dict[Symbol, Node]:
        """The sizes that depend on data, in order, and the node that gives each its value."""
        return {symbol: node for node in self.nodes if (symbol := node.op.binds) is not None}

    @cached_property
    def _consumers(self) -> dict[Value, list[Node]]:
        found: dict[Value, list[Node]] = {}
        for node in self.nodes:
            for value in dict.fromkeys(node.inputs):
                found.setdefault(value, []).append(node)
        return found

    def consumers(self, value: Value) -> list[Node]:
        """The nodes that read `value`, each once. It may be an output of the graph besides."""
        return self._consumers.get(value, [])

    def sole_consumer(self, value: Value) -> Node | None:
        """The one node that reads `value`, if nothing else sees it."""
        readers = self.consumers(value)
        return readers[0] if len(readers) == 1 and value not in self.outputs else None

    def walk(self) -> Iterator[Node]:
        """Every node, those of subgraphs too."""
        for node in self.nodes:
            yield node
            for subgraph in node.op.subgraphs:
                yield from subgraph.walk()

    def constants(self) -> list[Value]:
        """Every constant, once, in order of first use, those of subgraphs too."""
        values = list(self.outputs)
        for node in self.walk():
            values += [*node.inputs, *(value for subgraph in node.op.subgraphs for value in subgraph.outputs)]
        return [value for value in dict.fromkeys(values) if value.is_constant]

    def pruned(self) -> Graph:
        """The graph without the nodes that no output depends on."""
        return Graph(self.inputs, needed(self.nodes, self.outputs), self.outputs)

    def extract(self, nodes: Iterable[Node]) -> Graph:
        """Some of the nodes, in running order, as a graph from what they read to what the rest needs of them."""
        chosen = tuple(nodes)
        inside, made = set(chosen), {value for node in chosen for value in node.outputs}
        inputs = (value for node in chosen for value in node.inputs if not value.is_constant and value not in made)
        outputs = (
            value
            for node in chosen
            for value in node.outputs
            if value in self.outputs or not inside.issuperset(self.consumers(value))
        )
        return Graph(tuple(dict.fromkeys(inputs)), chosen, tuple(outputs))

    def transformed(self, transform: Callable[[Graph], Graph]) -> Graph:
        """Apply `transform` to every subgraph, innermost first, and then to this graph."""
        nodes = tuple(
            replace(node, op=node.op.map_subgraphs(lambda subgraph: subgraph.transformed(transform)))
            if node.op.subgraphs
            else node
            for node in self.nodes
        )
        return transform(self if nodes == self.nodes else Graph(self.inputs, nodes, self.outputs))

    def text(self, *, source_names: bool = False) -> str:
        """The readable form. Values are numbered in order, so the text depends on structure alone."""
        names = {value: f"%{printable(value.name) or f'input{i}'}" for i, value in enumerate(self.inputs)}

        def operand(value: Value) -> str:
            if value.is_constant and not value.shape and value.quantization is None:
                return str(value.elements[()])
            return str(value.type) if value.is_constant else names.get(value, "%?")

        lines = [f"graph({', '.join(f'{names[value]}: {value.type}' for value in self.inputs)}):"]
        for node in self.nodes:
            for value in node.outputs:
                names[value] = f"%{len(names) - len(self.inputs)}"
            results = ", ".join(f"{names[value]}: {value.type}" for value in node.outputs)
            arguments = ", ".join([*map(operand, node.inputs), *node.op.stated_attributes])
            lines.append(f"  {results} = {node.op.name}({arguments})" + f"  # {printable(node.name)}" * source_names)
            lines += [indent(subgraph.text(source_names=source_names), "    ") for subgraph in node.op.subgraphs]
        return "\n".join([*lines, f"  return {', '.join(map(operand, self.outputs))}"])

    def __repr__(self) -> str:
        return self.text()


def needed(nodes: Iterable[Node], roots: Iterable[Value]) -> tuple[Node, ...]:
    """Those of `nodes`, in their order, that `roots` depend on, for a tensor or for a size."""
    ordered, kept = list(nodes), []
    live: set[Value | Symbol] = set(roots)
    any_binds = any(node.op.binds for node in ordered)
    for node in reversed(ordered):
        if not live.isdisjoint(node.outputs) or (any_binds and node.op.binds in live):
            live.update(node.inputs, node.symbols if any_binds else ())
            kept.append(node)
    return tuple(reversed(kept))
