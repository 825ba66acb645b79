"""A graph under construction, and what all graphs of one file share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from pocketgraph.converter.formats.common import Unsupported
from pocketgraph.converter.formats.tflite.file import File, Subgraph, Tensor
from pocketgraph.converter.formats.tflite.reader import tensors
from pocketgraph.converter.formats.tflite.reader.sizes import Sizes
from pocketgraph.schema import ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.errors import Error, quoted, require
from pocketgraph.schema.evaluate import evaluate
from pocketgraph.schema.graph import Value, constant
from pocketgraph.schema.types import DType, Quantization
from pocketgraph.schema.verify import check_value

_FOLD_BYTES = 1 << 16
_NEVER_FOLDED = ops.Conv, ops.ConvTranspose, ops.MaxPool, ops.AveragePool, ops.Lstm, ops.ControlFlow
_WORK_PER_OPERATOR, _LEAST_WORK = 64, 100_000
"""In nodes. Subgraphs that call one another several times could otherwise multiply without end."""
_ROOM_PER_BYTE, _LEAST_ROOM = 32, 128 << 20
"""In bytes, for states and constants. One damaged size could otherwise ask for gigabytes."""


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

    def constant(self, tensor: Tensor, subgraph: Subgraph) -> Value:
        """Tensors that share a buffer and a type become one constant, so that entry points share their weights."""
        place = None if tensor.data is None else tensor.data.ctypes.data
        key = place, tensor.type, tensor.shape, tensors.stored_quantization(tensor), tensor.blocks and tensor
        if key not in self.constants:
            self.constants[key] = tensors.constant_of(tensor, subgraph)
            self.allot(self.constants[key])
        return self.constants[key]

    def add_state(self, name: str, tensor: Tensor) -> None:
        """It starts as zeros."""
        check_value(value := Value(name, tensors.inner_type(tensor)))
        self.allot(value)
        found, shape = value.quantization, tensor.shape
        self.states[name] = constant(
            np.full(shape, found.spread(shape)[1] if found else 0, value.dtype.numpy), found, name
        )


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
                for value in outputs:
                    self.context.allot(value)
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


def same_steps(a: Quantization | None, b: Quantization | None) -> bool:
    """Whether the two hold the same set of numbers."""
    if a is None or b is None or not (a.per_tensor and b.per_tensor) or a.dtype.bits != b.dtype.bits:
        return False
    return bool(a.scale == b.scale) and a.zero_point - a.dtype.range[0] == b.zero_point - b.dtype.range[0]


def variable_name(index: int, tensor_index: int, tensor: Tensor) -> str:
    """The state that stands for a variable tensor. Tensors' names need not differ, so their place is part of it."""
    return f"{tensor.name}@{index}.{tensor_index}"
