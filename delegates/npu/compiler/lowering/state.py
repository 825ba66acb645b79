"""What the lowerings of all ops share. They decline a node by raising `Error` with the reason."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from pocketgraph.delegates.npu import isa
from pocketgraph.delegates.npu.compiler.lowering import geometry
from pocketgraph.delegates.npu.compiler.network import Layer, Operand, Read, Storage, all_rows, same_rows
from pocketgraph.delegates.npu.machine import Machine
from pocketgraph.delegates.npu.view import Element, Triple
from pocketgraph.schema import integer, ops
from pocketgraph.schema.errors import Error, quoted
from pocketgraph.schema.evaluate import evaluate
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.types import Array, DType, Rounding


@dataclass
class Lowering:
    graph: Graph
    machine: Machine
    rounding: Rounding
    fuse_tables: bool
    layers: list[Layer] = field(default_factory=list)
    tensors: dict[Value, Storage] = field(default_factory=dict)
    fused: set[Node] = field(default_factory=set)
    deferred: dict[Value, tuple[Value, Array]] = field(default_factory=dict)
    """Values that no layer makes: the concat that reads one takes its source through this table."""

    def tensor(self, value: Value) -> Storage:
        if value not in self.tensors:
            if not value.type.size:
                raise Error(f"the tensor {quoted(value.name)} is empty")
            element = Element.of(value.dtype.numpy)
            self.tensors[value] = Storage(value.name, element, value.type.size, value if value.is_constant else None)
        return self.tensors[value]

    def operand(self, value: Value, shape: Triple | None = None) -> Operand:
        """In its natural fold, unless another shape is given."""
        return Operand.dense(self.tensor(value), shape or geometry.natural(shape_of(value))(shape_of(value)))

    def table_of(self, node: Node) -> tuple[Value, Array] | None:
        """If the node is a function of each element of one tensor: that tensor, and the function's table."""
        if not isinstance(node.op, ops.Activation | ops.Quantize | ops.Binary):
            return None
        varying = {value for value in node.inputs if not value.is_constant or value.type.size != 1}
        if len(varying) != 1 or not all(map(integer.is_activation, (*varying, node.output))):
            return None
        (source,) = varying
        inputs = [every_element(source) if value is source else value.elements.reshape(()) for value in node.inputs]
        return source, evaluate(node, inputs, self.rounding)[0]

    def fuse_table_after(self, node: Node) -> tuple[Value, Read | None]:
        """The value that the node's layer stores, and the table that takes it there if one could be fused."""
        follower = self.graph.sole_consumer(node.output) if self.fuse_tables and node.output.dtype.bits == 8 else None
        found = self.table_of(follower) if follower and follower.output.dtype is node.output.dtype else None
        if follower is None or found is None:
            return node.output, None
        self.fused.add(follower)
        return follower.output, Read(table(found[1]))

    def defer_table(self, node: Node, source: Value, lookup: Array) -> bool:
        """Leaves a table to the concat that alone reads the node's output, if there is one. It copies anyway."""
        reader = self.graph.sole_consumer(node.output) if self.fuse_tables else None
        if reader is not None and isinstance(reader.op, ops.Concat):
            self.deferred[node.output] = source, lookup
        return node.output in self.deferred

    def window(self, size: isa.Pair, strides: isa.Pair, dilations: isa.Pair, padding: isa.Pair) -> isa.Window:
        window = isa.Window(size, strides, dilations, padding)
        if max(strides) > self.machine.max_stride:
            raise Error(f"stride {max(strides)} is over this NPU's limit of {self.machine.max_stride}")
        if max(window.reach) > self.machine.max_kernel:
            raise Error(f"a window of {max(window.reach)} is over this NPU's limit of {self.machine.max_kernel}")
        return window


def check_activations(*values: Value) -> None:
    for value in values:
        if value.quantization is None:
            raise Error(f"the NPU takes quantized 8- and 16-bit tensors, not {value.dtype}")
        if not integer.is_activation(value):
            raise Error(f"the NPU takes activations of 8 or 16 bits with one scale, not {value.type}")


def check_product(node: Node, *factors: Value) -> None:
    """The MAC array can also leave its result in float32."""
    check_activations(*factors, *(value for value in node.outputs if value.dtype is not DType.FLOAT32))


def shape_of(value: Value) -> tuple[int, ...]:
    return value.type.static_shape


def zero_point(value: Value) -> int:
    return integer.quantization(value).zero_point


def zero_points(values: Sequence[Value]) -> isa.Pair:
    return zero_point(values[0]), zero_point(values[1])


def every_element(value: Value) -> Array:
    low, high = value.dtype.range
    return np.arange(low, high + 1).astype(value.dtype.numpy)


def table(array: Array) -> Operand:
    """Numbers that the compiler made, to be stored with the stream. Missing axes are added in front."""
    rows, columns, channels = geometry.with_rank(array.shape, 3)
    return Operand.dense(Storage("table", Element.of(array.dtype), array.size, table=array), (rows, columns, channels))


def stage(output: Value, scaling: isa.Scaling = isa.Scaling.FLOAT, clamp: ops.Bounds = ops.UNBOUNDED) -> isa.Stage:
    if output.quantization is None:
        return isa.Stage(isa.Scaling.FLOAT, 0, *np.array(clamp, np.float32).view(np.int32).tolist())
    return isa.Stage(scaling, zero_point(output), *integer.output_range(output, clamp))


def elementwise(operand: Operand, output: Triple) -> Read:
    """A read of the same rows and channels as the output's, or of the one that is broadcast."""
    rows = same_rows(output[0]) if operand.shape[0] == output[0] else all_rows(output[0], operand.shape[0])
    return Read(operand, rows, 2 if operand.shape[2] == output[2] else None)
