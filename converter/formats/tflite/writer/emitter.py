"""Writing one subgraph. A writer turns a node into builtins, or into simpler nodes, which are written in their turn."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeAlias, TypeVar

import numpy as np

from pocketgraph.converter.formats.common import Unsupported
from pocketgraph.converter.formats.size_writer import SizeWriter
from pocketgraph.converter.formats.tflite.builtins import options_table
from pocketgraph.converter.formats.tflite.file import TYPES, DeclaredTensor, Operator, Scaling, Subgraph
from pocketgraph.converter.formats.tflite.quantization import same_steps
from pocketgraph.converter.formats.tflite.writer.tidy import live_operators, tidied
from pocketgraph.converter.formats.tflite.writer.versions import Use, lowest_version
from pocketgraph.schema import dims, ops
from pocketgraph.schema.decomposition import take_apart
from pocketgraph.schema.dims import Dim, Symbol
from pocketgraph.schema.errors import Error, Notice, located, quoted
from pocketgraph.schema.folding import Folding, FoldingBuilder
from pocketgraph.schema.graph import Graph, Node, Value, constant
from pocketgraph.schema.types import DType, Quantization, Rounding, TensorType

_FOLD_GROWTH = 1 << 16

Writer: TypeAlias = Callable[["Emitter", Any, Node[Any]], Value | Sequence[Value]]
"""`writer(emitter, op, node)` gives the values that stand for the node's outputs."""
Takes: TypeAlias = Callable[["Emitter", Node[Any]], bool]
"""Whether a writer takes a node with quantized or float16 tensors as it is. Other such nodes are written in float32."""
W = TypeVar("W", bound=Writer)

WRITERS: dict[type[ops.Op], tuple[Writer, Takes]] = {}


def always(w: Emitter, node: Node) -> bool:
    return True


def writes(*kinds: type[ops.Op], narrow: Takes = lambda w, node: False) -> Callable[[W], W]:
    def register(writer: W) -> W:
        WRITERS.update(dict.fromkeys(kinds, (writer, narrow)))
        return writer

    return register


class Inexpressible(Error):
    """TFLite has no way to say this node. The message reads on from the op's name: "on float64"."""


@dataclass
class OutputFile:
    """What the subgraphs of one file share."""

    rounding: Rounding
    subgraphs: dict[int, Subgraph] = field(default_factory=dict)
    count: int = 0
    """Of subgraphs, those still being written too."""
    unsupported: Unsupported = field(default_factory=Unsupported)
    written: dict[Use, Node] = field(default_factory=dict)
    """Each operator, with the model's node that it was written for."""

    def __post_init__(self) -> None:
        self.folding = Folding(growth=_FOLD_GROWTH, rounding=self.rounding)


class Emitter(FoldingBuilder):
    """A builder that writes each node as it arrives."""

    def __init__(self, file: OutputFile, example: Mapping[str, int]) -> None:
        """`example` gives each symbol the size that the tensors have until the runtime resizes them."""
        super().__init__(file.folding)
        self.file, self.example = file, example
        self.index, file.count = file.count, file.count + 1
        self._tensors: list[DeclaredTensor] = []
        self._indices: dict[Value, int] = {}
        self._variables: list[Value] = []
        self._operators: dict[Operator, Node | None] = {}
        self._source: Node | None = None
        self._made: dict[object, Value] = {}

    @property
    def for_micro(self) -> bool:
        """Whether the file is meant for tflite-micro, whose kernels then come before XNNPACK's."""
        return self.file.rounding is Rounding.FIXED

    # Nodes.

    def append(self, node: Node) -> tuple[Value, ...]:
        first, outputs = len(self._tensors), self._write(node)
        for value in outputs:
            if self._indices.get(value, -1) >= first:  # A writer may hand back an older tensor.
                self.producers.setdefault(value, node)
        return outputs

    def _write(self, node: Node) -> tuple[Value, ...]:
        values = node.inputs + node.outputs
        if any(value.dtype is DType.FLOAT64 for value in values) and not isinstance(node.op, ops.Cast):
            raise Inexpressible("on float64, where TFLite needs float32")
        if type(node.op) not in WRITERS:
            return self.in_parts(node)
        writer, takes = WRITERS[type(node.op)]
        if any(value.is_narrow for value in values) and not takes(self, node):
            return self.in_float(node)
        result = writer(self, node.op, node)
        return (result,) if isinstance(result, Value) else tuple(result)

    def in_parts(self, node: Node) -> tuple[Value, ...]:
        """Write the simpler ops that a node's op is defined by."""
        if (outputs := take_apart(self, node)) is None:
            raise Inexpressible("in this form")
        return outputs

    def in_float(self, node: Node) -> tuple[Value, ...]:
        """Write a node with quantized or float16 tensors as the float32 op between conversions."""
        floats = self.apply(node.op, [self.widened(value) for value in node.inputs])
        return tuple(self.quantized(new, old.quantization) for new, old in zip(floats, node.outputs, strict=True))

    def inline(self, graph: Graph, inputs: Sequence[Value]) -> tuple[Value, ...]:
        """Write a graph of the model. What TFLite cannot say is noted, so that one error lists it all."""
        new = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            operands = [self.folding.admit(value) if value.is_constant else new[value] for value in node.inputs]
            self._source = node
            with self.named(node.name), located(str(node)):
                try:
                    outputs = self.apply(node.op, operands, [value.quantization for value in node.outputs])
                except Inexpressible as reason:
                    self.file.unsupported.add(f"{node.op.name} {reason}", node.name)
                    outputs = self.builtins("CUSTOM", [], [value.type for value in node.outputs])
            new.update(zip(node.outputs, outputs, strict=True))
        return tuple(new.get(value, value) for value in graph.outputs)

    def once(self, key: object, make: Callable[[], Value]) -> Value:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    # Types.

    def widened(self, x: Value) -> Value:
        """A weight stays small in the file, and the runtime widens it."""
        if not x.is_narrow:
            return x
        if x.is_constant and (x.dtype.bits > 16 or x.type.size <= 1):
            return constant(x.real, name=x.name)
        return self.once(("widened", x), lambda: self._write(self.node_of(ops.Dequantize(), [x], [x.type.real]))[0])

    def unwound(self, value: Value) -> Value:
        """The tensor that `value` was made from by an exact change of sign, or else `value`."""
        node = self.producers.get(value)
        if node and isinstance(node.op, ops.Quantize) and same_steps(node.inputs[0].quantization, value.quantization):
            return node.inputs[0]
        return value

    def quantized(self, x: Value, quantization: Quantization | None) -> Value:
        return self.once((x, quantization), partial(super().quantized, x, quantization))

    def uncast(self, value: Value) -> Value:
        """The int32 that an int64 was made from, which more kernels take, or else `value`."""
        node = self.producers.get(value)
        if node and node.op == ops.Cast(DType.INT64) and node.inputs[0].dtype is DType.INT32:
            return node.inputs[0]
        return value

    def narrowed(self, value: Value) -> Value:
        """Integers as int32, for a kernel that takes no others."""
        value = self.uncast(value)
        if value.dtype.bits > 32 or value.dtype is DType.UINT32:
            exact = value.is_constant and np.array_equal(value.elements, value.elements.astype(np.int32))
            if not exact:
                text = f"TFLite computes {quoted(self.name)} in int32, not {value.dtype}: larger numbers will wrap"
                warnings.warn(text, Notice, stacklevel=1)
        return self.cast(value, DType.INT32)

    def stored_scalar(self, number: float, like: Value) -> Value:
        """A constant that is stored as `like` is."""
        found = like.quantization
        return constant(np.asarray(number, like.dtype.numpy) if found is None else found.quantize(number), found)

    # Shapes.

    def vector(self, sizes: Sequence[Dim]) -> Value:
        """Sizes as an int32 tensor. Symbolic ones are computed from the shapes of the subgraph's inputs."""
        sizes = tuple(sizes)
        if dims.is_static(sizes):
            return self.once(sizes, lambda: self.shape_tensor(sizes, DType.INT32))
        return self.once(sizes, lambda: self.concat([self._sizes(size) for size in sizes], 0))

    def size(self, size: Dim) -> Value:
        """A size as an int32 scalar."""
        return self.reshape(self.vector([size]), ())

    def give_size(self, symbol: Symbol, count: Value) -> None:
        self._sizes.written[symbol] = self.reshape(self.cast(count, DType.INT32), (1,))

    @cached_property
    def _sizes(self) -> SizeWriter[Value]:
        return SizeWriter(
            [(value, value.shape) for value in self.inputs],
            lambda number: self.vector([number]),
            lambda value, axis: self.slice(self.shape_of(value), 0, axis, 1),
            self.binary,
        )

    def shape_of(self, value: Value) -> Value:
        if dims.is_static(value.shape):
            return self.vector(value.shape)
        type = TensorType(DType.INT32, (value.type.rank,))
        return self.once(("shape", value), lambda: self.builtin("SHAPE", [value], type, out_type=TYPES[DType.INT32]))

    # Tensors and builtins.

    def input_like(self, value: Value, name: str) -> Value:
        made = self.input(name, value.shape, value.dtype, value.quantization)
        self.index_of(made)
        return made

    def index_of(self, value: Value) -> int:
        """The index of the tensor that holds `value`."""
        if value not in self._indices:
            found, static = value.quantization, dims.is_static(value.shape)
            self._indices[value] = len(self._tensors)
            self._tensors.append(
                DeclaredTensor(
                    value.name or self.name,
                    TYPES[value.dtype],
                    dims.static(dims.substitute(size, self.example) for size in value.shape),
                    None if value.data is None else value.data.reshape(-1).view(np.uint8),
                    Scaling(found.scales, found.zero_points, found.axis or 0) if found else None,
                    signature=() if static else tuple(size if isinstance(size, int) else -1 for size in value.shape),
                )
            )
        return self._indices[value]

    def declare(self, value: Value, **changes: Any) -> Value:
        """Give the tensor of `value` what our types cannot say, such as a complex element."""
        index = self.index_of(value)
        self._tensors[index] = replace(self._tensors[index], **changes)
        return value

    def builtin(self, code: str, inputs: Sequence[Value], type: TensorType, /, **options: Any) -> Value:
        return self.builtins(code, inputs, [type], **options)[0]

    def builtins(
        self, code: str, inputs: Sequence[Value], types: Sequence[TensorType], /, **options: Any
    ) -> tuple[Value, ...]:
        """Append one operator, with any number of outputs."""
        # XNNPACK crashes on an operator that reads a variable twice. A CAST, which it leaves to LiteRT, hides that.
        twice = {
            value: self.builtin("CAST", [value], value.type) for value in self._variables if inputs.count(value) > 1
        }
        inputs, outputs = [twice.get(value, value) for value in inputs], tuple(Value(self.name, type) for type in types)
        if code == "READ_VARIABLE":
            self._variables += outputs
        reads, makes = tuple(map(self.index_of, inputs)), tuple(map(self.index_of, outputs))
        operator = Operator(code, reads, makes, options_table(code) if options else "", options)
        self._operators[replace(operator, version=lowest_version(self._use(operator)))] = self._source
        return outputs

    def _use(self, operator: Operator) -> Use:
        inputs, outputs = ([self._tensors[i] for i in side] for side in (operator.inputs, operator.outputs))
        return Use(operator.code, inputs, outputs, operator.options)

    def finish(self, name: str, outputs: Sequence[Value], names: Sequence[str] = (), is_loop: bool = False) -> Subgraph:
        """Close the subgraph. Each output gets a tensor of its own, unless a loop hands on its input unchanged."""
        own: list[Value] = []
        for position, value in enumerate(outputs):
            shared = value.is_constant or value in own or value in self.inputs
            if shared and not (is_loop and self.inputs[position] is value):
                value = self.builtin("RESHAPE", [value, self.shape_of(value)], value.type)
            own.append(value)
        for value, output_name in zip(own, names, strict=False):
            self.declare(value, name=output_name)
        inputs, results = tuple(map(self.index_of, self.inputs)), tuple(map(self.index_of, own))
        subgraph = Subgraph(name, tuple(self._tensors), tuple(self._operators), inputs, results)
        for operator in live_operators(subgraph):
            if node := self._operators[operator]:
                self.file.written[self._use(operator)] = node
        self.file.subgraphs[self.index] = tidied(subgraph)
        return self.file.subgraphs[self.index]
