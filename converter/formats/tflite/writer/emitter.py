"""Writing one subgraph. A writer turns a node into builtins, or into simpler nodes, which are written in their turn."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from pocketgraph.converter.formats.common import Unsupported
from pocketgraph.converter.formats.tflite.builtins import Use, lowest_version, options_table
from pocketgraph.converter.formats.tflite.file import TYPES, Operator, Scaling, Subgraph, Tensor
from pocketgraph.converter.formats.tflite.reader.scope import same_steps
from pocketgraph.converter.formats.tflite.writer.tidy import tidied
from pocketgraph.schema import dims, ops
from pocketgraph.schema.dims import Dim, Expr, Minimum, Quotient, Symbol
from pocketgraph.schema.errors import Error, Notice, located, quoted, require
from pocketgraph.schema.evaluate import evaluate
from pocketgraph.schema.graph import Graph, Node, Value, constant
from pocketgraph.schema.types import DType, Quantization, Rounding, TensorType

_FOLD_BYTES = 1 << 16
_INDEX = TensorType(DType.INT32, (1,))

Writer: TypeAlias = Callable[["Emitter", Any, Node], Value | Sequence[Value]]
"""`writer(emitter, op, node)` gives the values that stand for the node's outputs."""
Takes: TypeAlias = Callable[["Emitter", Node], bool]
"""Whether a writer takes a node with quantized or float16 tensors as it is. Other such nodes are written in float32."""
W = TypeVar("W", bound=Writer)

WRITERS: dict[type[ops.Op], tuple[Writer, Takes]] = {}


def never(w: Emitter, node: Node) -> bool:
    return False


def always(w: Emitter, node: Node) -> bool:
    return True


def writes(*kinds: type[ops.Op], narrow: Takes = never) -> Callable[[W], W]:
    def register(writer: W) -> W:
        WRITERS.update(dict.fromkeys(kinds, (writer, narrow)))
        return writer

    return register


class Inexpressible(Error):
    """TFLite has no way to say this node. The message reads on from the op's name: "on float64"."""


@dataclass
class Context:
    """What the subgraphs of one file share."""

    rounding: Rounding
    subgraphs: dict[int, Subgraph] = field(default_factory=dict)
    count: int = 0
    """Of subgraphs, those still being written too."""
    unsupported: Unsupported = field(default_factory=Unsupported)


class Emitter:
    def __init__(self, context: Context, example: Mapping[str, int]) -> None:
        """`example` gives each symbol the size that the tensors have until the runtime resizes them."""
        self.context, self.example = context, example
        self.index, context.count = context.count, context.count + 1
        self.name = ""
        """The source name that new tensors get."""
        self.producers: dict[Value, Node] = {}
        self._tensors: list[Tensor] = []
        self._indices: dict[Value, int] = {}
        self._inputs: list[Value] = []
        self._variables: list[Value] = []
        self._operators: list[Operator] = []
        self._made: dict[object, Value] = {}

    # Nodes.

    def __call__(self, op: ops.Op, /, *inputs: Value, quantization: Quantization | None = None) -> Value:
        """Write a node of one output, as a `Builder` would append it."""
        return self.apply(op, inputs, [quantization or op.inherited_quantization([v.type for v in inputs])])[0]

    def constant(self, elements: ArrayLike, /) -> Value:
        return constant(elements)

    def apply(
        self, op: ops.Op, inputs: Sequence[Value], quantizations: Sequence[Quantization | None] = ()
    ) -> tuple[Value, ...]:
        types = op.output_types([value.type for value in inputs], quantizations)
        node = Node(op, tuple(inputs), tuple(Value(self.name, type) for type in types), self.name)
        if all(value.is_constant for value in inputs) and not op.sizes and not op.subgraphs:
            room = _FOLD_BYTES + sum(value.type.nbytes for value in inputs)
            if all(type.nbytes <= room for type in types):
                results = evaluate(node, [value.elements for value in inputs], self.context.rounding)
                return tuple(constant(x, type.quantization) for x, type in zip(results, types, strict=True))
        first, outputs = len(self._tensors), self._write(node)
        for value in outputs:
            if self._indices.get(value, -1) >= first:  # A writer may hand back an older tensor.
                self.producers.setdefault(value, node)
        return outputs

    def _write(self, node: Node) -> tuple[Value, ...]:
        writer, takes = WRITERS[type(node.op)]
        values = node.inputs + node.outputs
        if any(value.dtype is DType.FLOAT64 for value in values) and not isinstance(node.op, ops.Cast):
            raise Inexpressible("on float64")
        if any(value.type != value.type.real for value in values) and not takes(self, node):
            floats = self.apply(node.op, [self.widened(value) for value in node.inputs])
            return tuple(self.stored(new, old.quantization) for new, old in zip(floats, node.outputs, strict=True))
        result = writer(self, node.op, node)
        return (result,) if isinstance(result, Value) else tuple(result)

    def inline(self, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        new = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            operands = [new.get(value, value) for value in node.inputs]
            with self.named(node.name), located(str(node)):
                try:
                    outputs = self.apply(node.op, operands, [value.quantization for value in node.outputs])
                except Inexpressible as reason:
                    self.context.unsupported.add(f"{node.op.name} {reason}", node.name)
                    outputs = self.builtins("CUSTOM", [], [value.type for value in node.outputs])
            new.update(zip(node.outputs, outputs, strict=True))
        return [new.get(value, value) for value in graph.outputs]

    @contextmanager
    def named(self, name: str) -> Iterator[None]:
        outer, self.name = self.name, name
        try:
            yield
        finally:
            self.name = outer

    def once(self, key: object, make: Callable[[], Value]) -> Value:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    # Types.

    def widened(self, value: Value) -> Value:
        """`value` as plain numbers. A weight stays small in the file, and the runtime widens it."""
        if value.type == value.type.real:
            return value
        if value.is_constant and (value.dtype.bits > 16 or value.type.size <= 1):
            return constant(value.real, name=value.name)
        node = Node(ops.Dequantize(), (value,), (Value(self.name, value.type.real),), self.name)
        return self.once(("widened", value), lambda: self._write(node)[0])

    def unwound(self, value: Value) -> Value:
        """The tensor that `value` was made from by an exact change of sign, or else `value`."""
        node = self.producers.get(value)
        if node and isinstance(node.op, ops.Quantize) and same_steps(node.inputs[0].quantization, value.quantization):
            return node.inputs[0]
        return value

    def stored(self, value: Value, quantization: Quantization | None) -> Value:
        if quantization is None or value.quantization == quantization:
            return value
        return self.once((value, quantization), lambda: self(ops.Quantize(), value, quantization=quantization))

    def cast(self, value: Value, dtype: DType) -> Value:
        return value if value.dtype is dtype else self(ops.Cast(dtype), value)

    def narrowed(self, value: Value) -> Value:
        """Integers as int32, for a kernel that takes no others."""
        if value.dtype.bits > 32 or value.dtype is DType.UINT32:
            exact = value.is_constant and np.array_equal(value.elements, value.elements.astype(np.int32))
            if not exact:
                text = f"TFLite computes {quoted(self.name)} in int32, not {value.dtype}: larger numbers will wrap"
                warnings.warn(text, Notice, stacklevel=1)
        return self.cast(value, DType.INT32)

    def scalar(self, number: float, like: Value) -> Value:
        """A constant that is stored as `like` is."""
        found = like.quantization
        return constant(np.asarray(number, like.dtype.numpy) if found is None else found.quantize(number), found)

    # Shapes.

    def reshape(self, value: Value, shape: Sequence[Dim]) -> Value:
        return self(ops.Reshape.to(tuple(shape), source=value.shape), value)

    def transpose(self, value: Value, permutation: Sequence[int]) -> Value:
        return self(ops.Transpose(tuple(permutation)), value)

    def slice(self, value: Value, axis: int, start: Dim, length: Dim, step: int = 1) -> Value:
        return self(ops.Slice.along(value.shape, axis, start, length, step), value)

    def vector(self, sizes: Sequence[Dim]) -> Value:
        """Sizes as an int32 tensor. Symbolic ones are computed from the shapes of the subgraph's inputs."""
        sizes = tuple(sizes)
        if dims.is_static(sizes):
            require(all(abs(int(size)) < 1 << 31 for size in sizes), f"the sizes {sizes} do not fit TFLite's int32")
            return self.once(sizes, lambda: constant(np.array(sizes, np.int32)))
        if len(sizes) == 1 and isinstance(size := sizes[0], Expr):
            return self.once(sizes, lambda: self._computed(size))
        return self.once(sizes, lambda: self(ops.Concat(0), *(self.vector([size]) for size in sizes)))

    def size(self, size: Dim) -> Value:
        """A size as an int32 scalar."""
        return self.reshape(self.vector([size]), ())

    def _computed(self, size: Expr) -> Value:
        for value in self._inputs:
            if size in value.shape:
                return self.slice(self.shape_of(value), 0, value.shape.index(size), 1)
        terms = []
        for monomial, coefficient in size.terms:
            factors = [self._atom(atom) for atom in monomial]
            factors += [self.vector([coefficient])] * (coefficient != 1 or not factors)
            terms.append(reduce(lambda a, b: self(ops.MUL, a, b), factors))
        return reduce(lambda a, b: self(ops.ADD, a, b), terms)

    def _atom(self, atom: Symbol | Quotient | Minimum) -> Value:
        match atom:
            case Quotient(a, b):
                return self(ops.Binary(ops.BinaryKind.FLOOR_DIV), self.vector([a]), self.vector([b]))
            case Minimum(a, b):
                return self(ops.Binary(ops.BinaryKind.MINIMUM), self.vector([a]), self.vector([b]))
        for size in (size for value in self._inputs for size in value.shape if dims.symbols([size]) == {atom}):
            offset = int(dims.substitute(size, {atom.name: 0}))
            factor = int(dims.substitute(size, {atom.name: 1})) - offset
            if (factor, offset) == (1, 0) and dims.as_symbol(size):
                return self.vector([size])
            if size == dims.symbol(atom.name, atom.low, atom.high) * factor + offset:
                scaled = self(ops.SUB, self.vector([size]), self.vector([offset]))
                return self(ops.Binary(ops.BinaryKind.FLOOR_DIV), scaled, self.vector([factor]))
        raise Error(f"TFLite cannot learn the size {atom} from the inputs here; fix it with --input-shape")

    def shape_of(self, value: Value) -> Value:
        if dims.is_static(value.shape):
            return self.vector(value.shape)
        type = _INDEX.with_shape((value.type.rank,))
        return self.once(("shape", value), lambda: self.builtin("SHAPE", [value], type, out_type=TYPES[DType.INT32]))

    # Tensors and builtins.

    def input(self, name: str, type: TensorType) -> Value:
        self._inputs.append(value := Value(name, type))
        self.tensor(value)
        return value

    def tensor(self, value: Value) -> int:
        """The index of the tensor that holds `value`."""
        if value not in self._indices:
            found, static = value.quantization, dims.is_static(value.shape)
            self._indices[value] = len(self._tensors)
            self._tensors.append(
                Tensor(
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
        index = self.tensor(value)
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
        reads, makes = tuple(map(self.tensor, inputs)), tuple(map(self.tensor, outputs))
        version = lowest_version(
            Use(code, [self._tensors[i] for i in reads], [self._tensors[i] for i in makes], options)
        )
        table = options_table(code) if options else ""
        self._operators.append(Operator(code, reads, makes, table, options, version=version))
        return outputs

    def finish(self, name: str, outputs: Sequence[Value], names: Sequence[str] = (), is_loop: bool = False) -> Subgraph:
        """Close the subgraph. Each output gets a tensor of its own, unless a loop hands on its input unchanged."""
        own: list[Value] = []
        for position, value in enumerate(outputs):
            shared = value.is_constant or value in own or value in self._inputs
            if shared and not (is_loop and self._inputs[position] is value):
                value = self.builtin("RESHAPE", [value, self.shape_of(value)], value.type)
            own.append(value)
        for value, output_name in zip(own, names, strict=False):
            self.declare(value, name=output_name)
        inputs, results = tuple(map(self.tensor, self._inputs)), tuple(map(self.tensor, own))
        subgraph = tidied(Subgraph(name, tuple(self._tensors), tuple(self._operators), inputs, results))
        self.context.subgraphs[self.index] = subgraph
        return subgraph
