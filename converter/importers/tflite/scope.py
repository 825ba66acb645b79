"""The walk over one subgraph, and what a converter of one operator sees of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from pocketgraph.converter.importers.common import Unsupported
from pocketgraph.converter.importers.tflite import tensors
from pocketgraph.converter.importers.tflite.file import ABSENT, CLAMPS, File, Operator, Subgraph, Tensor, Type
from pocketgraph.converter.importers.tflite.sizes import Sizes
from pocketgraph.schema import dims, limits, ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.dims import Dim, Shape
from pocketgraph.schema.errors import Error, located, printable, quoted, require
from pocketgraph.schema.evaluate import evaluate
from pocketgraph.schema.graph import Value, constant
from pocketgraph.schema.types import DType, Quantization
from pocketgraph.schema.verify import check_value

_FOLD_BYTES = 1 << 16
_NEVER_FOLDED = ops.Conv, ops.ConvTranspose, ops.MaxPool, ops.AveragePool, ops.Lstm, ops.ControlFlow
_WORK_PER_OPERATOR, _LEAST_WORK = 64, 100_000
"""In nodes. Subgraphs that call one another several times could otherwise multiply without end."""


@dataclass(frozen=True)
class Complex:
    real: Value
    imaginary: Value


@dataclass(frozen=True)
class Resource:
    """A handle to a variable."""

    name: str


@dataclass(frozen=True)
class Window:
    """A slice whose length only the running model knows. It is no tensor, but it may be put together into one."""

    source: Value
    begin: Value
    starts: Shape
    shape: Shape


Item: TypeAlias = Value | Complex | Resource | Window
"""What a TFLite tensor becomes."""

Converter: TypeAlias = Callable[["Call"], Item | Sequence[Item]]
C = TypeVar("C", bound=Converter)

CONVERTERS: dict[str, Converter] = {}


def converts(*codes: str) -> Callable[[C], C]:
    def register(converter: C) -> C:
        CONVERTERS.update(dict.fromkeys(codes, converter))
        return converter

    return register


class Variant(Error):
    """An op that we know, in a form that we cannot take. The message reads on from the op's name: "with strings"."""


@dataclass
class Context:
    """What the subgraphs of one file share."""

    file: File
    unsupported: Unsupported = field(default_factory=Unsupported)
    sizes: Sizes = field(default_factory=Sizes)
    states: dict[str, Value] = field(default_factory=dict)
    constants: dict[object, Value] = field(default_factory=dict)
    calling: list[int] = field(default_factory=list)
    """The subgraphs being walked, outermost first."""

    def __post_init__(self) -> None:
        self._work = _LEAST_WORK + _WORK_PER_OPERATOR * sum(len(graph.operators) for graph in self.file.subgraphs)

    def spend(self) -> None:
        self._work -= 1
        require(self._work > 0, "it unfolds into too many nodes; shorten its sequences, or export it again")

    def subgraph(self, index: int) -> Subgraph:
        require(0 <= index < len(self.file.subgraphs), f"there is no subgraph {index}; export the model again")
        return self.file.subgraphs[index]

    def constant(self, tensor: Tensor, subgraph: Subgraph) -> Value:
        """Tensors that share a buffer and a type become one constant, so that entry points share their weights."""
        place = None if tensor.data is None else tensor.data.ctypes.data
        key = place, tensor.type, tensor.shape, tensors.stored_quantization(tensor), tensor.blocks and tensor
        if key not in self.constants:
            self.constants[key] = tensors.constant_of(tensor, subgraph)
        return self.constants[key]


class Scope:
    """A graph under construction. It folds constants and shape arithmetic as they arrive."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.builder = Builder()
        self.variables: dict[str, Value] = {}
        """What each state holds at this point."""

    def apply(
        self, op: ops.Op, inputs: Sequence[Value], quantizations: Sequence[Quantization | None] = ()
    ) -> tuple[Value, ...]:
        self.context.spend()
        outputs = self.builder.apply(op, inputs, quantizations)
        node = self.builder.nodes[-1]
        for value in outputs:
            check_value(value)
        if all(value.is_constant for value in inputs) and not op.sizes and not isinstance(op, _NEVER_FOLDED):
            room = _FOLD_BYTES + sum(value.type.nbytes for value in inputs)
            if all(value.type.nbytes <= room for value in outputs):
                results = evaluate(node, [value.elements for value in inputs])
                return tuple(constant(x, v.quantization, v.name) for x, v in zip(results, outputs, strict=True))
        known = self.context.sizes.learn(node)
        if known is not None and all(isinstance(size, int) and abs(size) < 1 << 31 for size in known.flat):
            return (constant(known.astype(node.output.dtype.numpy), name=node.name),)
        return outputs

    def emit(self, op: ops.Op, *inputs: Value, quantization: Quantization | None = None) -> Value:
        quantization = quantization or op.inherited_quantization([value.type for value in inputs])
        if isinstance(op, ops.Reshape) and op.shape == inputs[0].shape and quantization == inputs[0].quantization:
            return inputs[0]
        return self.apply(op, inputs, [quantization])[0]

    def requantized(self, value: Value, quantization: Quantization) -> Value:
        """`value` in another quantization, skipping an exact change of sign before it."""
        node = self.builder.producers.get(value)
        if node is not None and isinstance(node.op, ops.Quantize):
            source = node.inputs[0]
            if same_steps(source.quantization, value.quantization) or same_steps(value.quantization, quantization):
                value = source
        return (
            value if value.quantization == quantization else self.emit(ops.Quantize(), value, quantization=quantization)
        )

    def conformed(self, value: Value, tensor: Tensor) -> Value:
        """`value` in the type of `tensor`. Where that is float32, a constant may stay in a smaller form."""
        type = tensors.inner_type(tensor)
        if type.dtype is DType.FLOAT32 and value.type.real.dtype is DType.FLOAT32:
            return value if value.is_constant else self.widened(value)
        if type.dtype is DType.FLOAT16 and value.dtype is DType.FLOAT32:
            return self.emit(ops.Cast(DType.FLOAT16), value)
        if value.dtype is not type.dtype:
            raise Error(f"it gives {value.dtype}, but {quoted(tensor.name)} is {type.dtype}; export the model again")
        if value.quantization != type.quantization:  # TFLite's kernels move integers without looking at their scales.
            return self.apply(ops.Reinterpret(), [value], [type.quantization])[0]
        return value

    def widened(self, value: Value) -> Value:
        if value.type == value.type.real:
            return value
        return constant(value.real, name=value.name) if value.is_constant else self.emit(ops.Dequantize(), value)

    def run(self, index: int, inputs: Sequence[Item]) -> list[Item]:
        """Append the subgraph `index`, reading `inputs`, and return its outputs."""
        calling = self.context.calling
        require(index not in calling, f"subgraph {index} calls itself; export the model without recursion")
        limits.NESTING.check(len(calling), "the model")
        calling.append(index)
        try:
            return _Walk(self, index, inputs).outputs()
        finally:
            calling.pop()


def same_steps(a: Quantization | None, b: Quantization | None) -> bool:
    """Whether the two hold the same set of numbers."""
    if a is None or b is None or not (a.per_tensor and b.per_tensor) or a.dtype.bits != b.dtype.bits:
        return False
    return bool(a.scale == b.scale) and a.zero_point - a.dtype.range[0] == b.zero_point - b.dtype.range[0]


def source_name(subgraph: Subgraph, operator: Operator) -> str:
    """Operators have no names, so each goes by that of its first output."""
    name = subgraph.tensors[operator.outputs[0]].name if operator.outputs else ""
    return name or operator.code.lower()


def variable_name(index: int, tensor_index: int, tensor: Tensor) -> str:
    """The state that stands for a variable tensor. Tensors' names need not differ, so their place is part of it."""
    return f"{tensor.name}@{index}.{tensor_index}"


class Skipped(Exception):
    """An input was not made, since the op before it is unsupported."""


class _Walk:
    def __init__(self, scope: Scope, index: int, inputs: Sequence[Item]) -> None:
        self.scope, self.index, self.subgraph = scope, index, scope.context.subgraph(index)
        count = len(self.subgraph.inputs)
        require(len(inputs) == count, f"subgraph {index} takes {count} inputs, but is given {len(inputs)}")
        self._items: dict[int, Item | None] = dict(zip(self.subgraph.inputs, inputs, strict=True))

    def outputs(self) -> list[Item]:
        for operator in self.subgraph.operators:
            self.scope.context.spend()
            name, results = source_name(self.subgraph, operator), None
            try:
                with self.scope.builder.named(name):
                    results = self._convert(operator, name)
            except Variant as variant:
                self.scope.context.unsupported.add(f"{operator.code} {variant}", name)
            except Skipped:
                pass
            except Error:
                with located(f"{printable(operator.code)} {quoted(name)}"):
                    raise
            self._items.update(zip(operator.outputs, results or [None] * len(operator.outputs), strict=True))
        return [self.item(index) for index in self.subgraph.outputs]

    def _convert(self, operator: Operator, name: str) -> list[Item]:
        if operator.code not in CONVERTERS:
            raise Skipped
        call = Call(self, operator, [None if index == ABSENT else self.item(index) for index in operator.inputs])
        result = CONVERTERS[operator.code](call)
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
            return self.scope.context.constant(tensor, self.subgraph)


@dataclass(frozen=True)
class Call:
    """One operator with its inputs. Calling it appends a node, as with a `Builder`."""

    walk: _Walk
    operator: Operator
    items: Sequence[Item | None]

    @property
    def scope(self) -> Scope:
        return self.walk.scope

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
        return self.walk.subgraph.tensors[self.operator.inputs[position]]

    def output(self, position: int = 0) -> Tensor:
        require(position < len(self.operator.outputs), "an output is missing; export the model again")
        return self.walk.subgraph.tensors[self.operator.outputs[position]]

    def option(self, name: str, default: Any = 0) -> Any:
        return self.operator.options.get(name, default)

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
        return Call(self.walk, self.operator, items)


def as_value(item: Item) -> Value:
    if not isinstance(item, Value):
        kinds: Mapping[type, str] = {
            Complex: "complex numbers",
            Resource: "a variable",
            Window: "a slice of any length",
        }
        raise Variant(f"on {kinds[type(item)]}")
    return item


def axis_in(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is not in a tensor of {rank} axes")
    return axis % rank
