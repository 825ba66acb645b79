"""A graph under construction, and what all graphs of one file share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from pocketgraph.converter.formats.common import Unsupported
from pocketgraph.converter.formats.tflite.file import DeclaredTensor, File, Subgraph
from pocketgraph.converter.formats.tflite.quantization import same_steps
from pocketgraph.converter.formats.tflite.reader import tensors
from pocketgraph.converter.formats.tflite.reader.items import Item, Variant, Window, as_value
from pocketgraph.schema import ops
from pocketgraph.schema.dims import Dim
from pocketgraph.schema.errors import Error, quoted, require
from pocketgraph.schema.folding import Folding, FoldingBuilder
from pocketgraph.schema.graph import Value, constant
from pocketgraph.schema.sizes import KnownElements
from pocketgraph.schema.types import DType, Quantization
from pocketgraph.schema.verify import check_value

_FOLD_GROWTH = 1 << 16
_WORK_PER_OPERATOR, _LEAST_WORK = 64, 100_000
"""In nodes. Subgraphs that call one another several times could otherwise multiply without end."""
_ROOM_PER_BYTE, _LEAST_ROOM = 32, 128 << 20
"""In bytes, for states and constants. One damaged size could otherwise ask for gigabytes."""


@dataclass
class SourceFile:
    """What the subgraphs of one file share."""

    file: File
    unsupported: Unsupported = field(default_factory=Unsupported)
    states: dict[str, Value] = field(default_factory=dict)
    constants: dict[object, Value] = field(default_factory=dict)
    calling: list[int] = field(default_factory=list)
    """The subgraphs being walked, outermost first."""

    def __post_init__(self) -> None:
        self.folding = Folding(growth=_FOLD_GROWTH, known=KnownElements(placeholders=True))
        self._work = _LEAST_WORK + _WORK_PER_OPERATOR * sum(len(graph.operators) for graph in self.file.subgraphs)
        declared = [tensor for graph in self.file.subgraphs for tensor in graph.tensors]
        stored = {tensor.data.ctypes.data: tensor.data.size for tensor in declared if tensor.data is not None}
        self._room = _LEAST_ROOM + _ROOM_PER_BYTE * sum(stored.values())

    def allot(self, value: Value) -> None:
        """Count a tensor that is about to be made in memory."""
        self._room -= value.type.nbytes
        if self._room < 0:
            raise Error(f"{quoted(value.name)} is {value.type}, far more than the file holds; export the model again")

    def spend(self, nodes: int = 1) -> None:
        self._work -= nodes
        require(self._work > 0, "it unfolds into too many nodes; shorten its sequences, or export it again")

    def subgraph(self, index: int) -> Subgraph:
        require(0 <= index < len(self.file.subgraphs), f"there is no subgraph {index}; export the model again")
        return self.file.subgraphs[index]

    def constant(self, tensor: DeclaredTensor, subgraph: Subgraph) -> Value:
        """Tensors that share a buffer and a type become one constant, so that entry points share their weights."""
        place = None if tensor.data is None else tensor.data.ctypes.data
        key = place, tensor.type, tensor.shape, tensors.stored_quantization(tensor), tensor.blocks and tensor
        if key not in self.constants:
            self.constants[key] = self.folding.admit(tensors.constant_of(tensor, subgraph))
            self.allot(self.constants[key])
        return self.constants[key]

    def add_state(self, name: str, tensor: DeclaredTensor) -> None:
        """It starts as zeros."""
        check_value(value := Value(name, tensors.inner_type(tensor)))
        self.allot(value)
        found, shape = value.quantization, tensor.shape
        self.states[name] = constant(
            np.full(shape, found.spread(shape)[1] if found else 0, value.dtype.numpy), found, name
        )


class Scope(FoldingBuilder):
    """A graph under construction."""

    def __init__(self, source: SourceFile, *, is_inner: bool = False) -> None:
        super().__init__(source.folding)
        self.source, self.depth = source, int(is_inner)
        self._counted: dict[Dim, Dim] = {}
        self.variables: dict[str, Value] = {}
        """What each state holds at this point."""

    def apply(
        self, op: ops.Op, inputs: Sequence[Value], quantizations: Sequence[Quantization | None] = ()
    ) -> tuple[Value, ...]:
        self.source.spend()
        outputs = super().apply(op, inputs, quantizations)
        for value in outputs:
            check_value(value)
        return outputs

    def size_of(self, element: Dim, compute: Callable[[], Value]) -> Dim:
        """An element of a small tensor as a size. If it holds placeholders, `compute` gives it as a tensor."""
        if self.folding.known.are_sizes([element]):
            return element
        if self.depth:
            raise Variant("with a size that depends on data, inside a branch or a loop")
        if element not in self._counted:
            self._counted[element] = self.bind(compute())
        return self._counted[element]

    def value(self, item: Item) -> Value:
        """A slice of computed length gets its size only here, as one that is spliced needs none."""
        if not isinstance(item, Window) or self.depth:
            return as_value(item)
        x = item.source

        def length(axis: int) -> Value:
            first, given = (self.cast(self.pick(ends, 0, axis), DType.INT64) for ends in (item.begin, item.lengths))
            return self.where(
                self.compare("equal", given, -1), self.plus(self.unary("neg", first), x.shape[axis]), given
            )

        shape = tuple(self.size_of(size, partial(length, axis)) for axis, size in enumerate(item.shape))
        return self(ops.DynamicSlice(shape), x, item.begin)

    def assign(self, name: str, value: Value) -> None:
        """A variable holds bytes, so integers are stored as they are, whatever their scale."""
        held = self.variables[name].type
        value = self.widened(value) if held.dtype is DType.FLOAT32 else value
        if (value.dtype, value.shape) != (held.dtype, held.shape):
            raise Error(f"the state {quoted(name)} is {held}, but is given {value.type}; fix sizes with --input-shape")
        if value.quantization != held.quantization:
            (value,) = self.apply(ops.Reinterpret(), [value], [held.quantization])
        self.variables[name] = value

    def requantized(self, value: Value, quantization: Quantization) -> Value:
        """`value` in another quantization, skipping an exact change of sign before it."""
        node = self.producers.get(value)
        if node is not None and isinstance(node.op, ops.Quantize):
            source = node.inputs[0]
            if same_steps(source.quantization, value.quantization) or same_steps(value.quantization, quantization):
                value = source
        return self.quantized(value, quantization)

    def conformed(self, value: Value, tensor: DeclaredTensor) -> Value:
        """`value` in the type of `tensor`. Where that is float32, a constant may stay in a smaller form."""
        type = tensors.inner_type(tensor)
        if type.dtype is DType.FLOAT32 and value.type.real.dtype is DType.FLOAT32:
            return value if value.is_constant else self.widened(value)
        if type.dtype is DType.FLOAT16 and value.dtype is DType.FLOAT32:
            return self(ops.Cast(DType.FLOAT16), value)
        if value.dtype is not type.dtype:
            raise Error(f"it gives {value.dtype}, but {quoted(tensor.name)} is {type.dtype}; export the model again")
        if value.quantization != type.quantization:  # TFLite's kernels move integers without looking at their scales.
            return self.apply(ops.Reinterpret(), [value], [type.quantization])[0]
        return value

    def widened(self, x: Value) -> Value:
        """A constant stays one, however large."""
        return constant(x.real, name=x.name) if x.is_constant and x.is_narrow else super().widened(x)


def variable_name(index: int, tensor_index: int, tensor: DeclaredTensor) -> str:
    """The state that stands for a variable tensor. Tensors' names need not differ, so their place is part of it."""
    return f"{tensor.name}@{index}.{tensor_index}"
