"""What the lowerings of all ops share. They decline a node by raising `Error` with the reason."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from pocketgraph.delegates.npu import isa
from pocketgraph.delegates.npu.compiler.lowering import geometry
from pocketgraph.delegates.npu.compiler.lowering.layout import Layout
from pocketgraph.delegates.npu.compiler.network import Kind, Layer, Operand, Read, Storage, Tile, same
from pocketgraph.delegates.npu.compiler.settings import Settings
from pocketgraph.delegates.npu.machine import Machine
from pocketgraph.delegates.npu.view import Element, Pair, Triple
from pocketgraph.schema import integer, ops
from pocketgraph.schema.errors import Error, quoted
from pocketgraph.schema.evaluate import evaluate
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.op import Order
from pocketgraph.schema.ops.base import inverse
from pocketgraph.schema.types import Array, DType, Rounding


@dataclass
class Lowering:
    graph: Graph
    machine: Machine
    rounding: Rounding
    settings: Settings
    layers: dict[Storage, Layer] = field(default_factory=dict)
    """By what they make, in order. Those that nothing reads are dropped at the end."""
    layouts: dict[Value, Layout] = field(default_factory=dict)
    values: dict[Storage, Value] = field(default_factory=dict)
    """The value that each layer's output was made for."""
    fused: set[Node] = field(default_factory=set)
    """The nodes that the layer of an earlier one has taken in."""

    @cached_property
    def positions(self) -> dict[Node, int]:
        return {node: index for index, node in enumerate(self.graph.nodes)}

    def add(self, layer: Layer) -> Operand:
        self.layers[layer.output.tensor] = layer
        return layer.output

    def storage(self, value: Value) -> Storage:
        if not value.type.size:
            raise Error(f"the tensor {quoted(value.name)} is empty")
        element, constant = Element.of(value.dtype.numpy), value if value.is_constant else None
        return Storage(value.name, element, value.type.size, constant, is_scores=value in self._scores)

    def layout(self, value: Value) -> Layout:
        if value not in self.layouts:
            self.layouts[value] = Layout.dense(self.storage(value), shape_of(value))
        return self.layouts[value]

    def output(self, value: Value, shape: Triple | None = None, order: Order | None = None) -> Operand:
        """New storage for a value, in its natural fold unless a shape is given. Its axes lie in `order`."""
        full, tensor = shape_of(value), self.storage(value)
        stored = Layout.dense(tensor, tuple(full[axis] for axis in order) if order else full)
        self.layouts[value] = stored.permuted(inverse(order)) if order else stored
        self.values[tensor] = value
        return Operand.dense(tensor, shape or geometry.natural(full)(full))

    def view(self, value: Value, shape: Triple, order: Order | None = None) -> Operand | None:
        """A value with its axes in `order`, folded to `shape`, if strides can express that."""
        layout = self.layout(value)
        if order:
            ranked = layout.reshaped(geometry.with_rank(layout.shape, len(order)))
            assert ranked is not None
            layout = ranked.permuted(order)
        return layout.operand(shape)

    def operand(self, value: Value, shape: Triple | None = None, order: Order | None = None) -> Operand:
        """As `view`, in the natural fold unless a shape is given, and from a dense copy if need be."""
        shape = shape or geometry.natural(shape_of(value))(shape_of(value))
        if (found := self.view(value, shape, order)) is None:
            self.copy_out(value, self.layout(value))
            found = self.view(value, shape, order)
        assert found is not None
        return found

    def copy_out(self, value: Value, source: Layout, lookup: Array | None = None) -> None:
        """Gives a value dense storage of its own, with the elements at `source`."""
        if (operand := source.folded()) is None:
            raise Error("its pattern needs more than the NPU's three dimensions")
        rows, columns, channels = (
            size if stride else 1 for size, stride in zip(operand.shape, operand.strides, strict=True)
        )
        read = Operand(operand.tensor, (rows, columns, channels), operand.strides, operand.offset)
        self.add(copy(self.graph.producers[value], read, self.output(value, operand.shape), lookup))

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
        fuses = self.settings.fuse_tables and node.output.dtype.bits == 8
        follower = self.graph.sole_consumer(node.output) if fuses else None
        found = self.table_of(follower) if follower and follower.output.dtype is node.output.dtype else None
        if follower is None or found is None:
            return node.output, None
        self.fused.add(follower)
        return follower.output, parameter(table(found[1]))

    def check_window(self, window: isa.Window) -> None:
        if max(window.strides) > self.machine.max_stride:
            raise Error(f"stride {max(window.strides)} is over this NPU's limit of {self.machine.max_stride}")
        if max(window.reach) > self.machine.max_kernel:
            raise Error(f"a window of {max(window.reach)} is over this NPU's limit of {self.machine.max_kernel}")

    @cached_property
    def _scores(self) -> set[Value]:
        """The values from a matmul to a softmax whose result only another matmul reads."""
        found: set[Value] = set()
        for node in self.graph.nodes:
            chain, reader = [node.output], self.graph.sole_consumer(node.output)
            if isinstance(node.op, ops.Matmul):
                while reader is not None and reader.op.elementwise:
                    chain.append(reader.output)
                    reader = self.graph.sole_consumer(reader.output)
                if reader is not None and isinstance(reader.op, ops.Softmax):
                    mixer = self.graph.sole_consumer(reader.output)
                    found.update([*chain, reader.output] if mixer and isinstance(mixer.op, ops.Matmul) else ())
        return found


def copy(node: Node, source: Operand, output: Operand, lookup: Array | None = None) -> Layer:
    reads = {"source": elementwise(source, output.shape)}
    if lookup is not None:
        reads["table"] = parameter(table(lookup))

    def instructions(tile: Tile) -> list[isa.Operation]:
        return [isa.Copy(tile.target, tile.views["source"], tile.views.get("table"))]

    return Layer(node, reads, output, instructions, in_place=True)


def conversion(source: Value, output: Value) -> Array | None:
    """The table that takes a moved element to the output's quantization, or None if it stays as it is."""
    check_activations(source, output)
    if source.quantization == output.quantization:
        return None
    elements = every_element(source)
    with np.errstate(all="ignore"):
        converted = integer.quantization(output).quantize(source.type.to_real(elements))
    return None if converted.dtype == elements.dtype and np.array_equal(converted, elements) else converted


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


def zero_points(values: Sequence[Value]) -> Pair:
    return zero_point(values[0]), zero_point(values[1])


def every_element(value: Value) -> Array:
    low, high = value.dtype.range
    return np.arange(low, high + 1).astype(value.dtype.numpy)


def table(array: Array) -> Operand:
    """Numbers that the compiler made, to be stored with the stream. Missing axes are added in front."""
    rows, columns, channels = geometry.with_rank(array.shape, 3)
    return Operand.dense(Storage("table", Element.of(array.dtype), array.size, table=array), (rows, columns, channels))


def parameter(operand: Operand, by_channel: bool = False) -> Read:
    """With `by_channel`, a slice of the output's channels needs only the same channels of it."""
    return Read(operand, (None, None, same(operand.shape[2]) if by_channel else None), Kind.PARAMETER)


def stage(output: Value, scaling: isa.Scaling = isa.Scaling.FLOAT, clamp: ops.Bounds = ops.UNBOUNDED) -> isa.Stage:
    if output.quantization is None:
        return isa.Stage(isa.Scaling.FLOAT, 0, *np.array(clamp, np.float32).view(np.int32).tolist())
    limits = output.dtype.range if clamp == ops.UNBOUNDED else integer.output_range(output, clamp)
    return isa.Stage(scaling, zero_point(output), *limits)


def elementwise(operand: Operand, output: Triple) -> Read:
    """A read of the same box as the output's, and of all of an axis that is broadcast or reduced."""
    rows, columns, channels = (same(a) if a == b else None for a, b in zip(operand.shape, output, strict=True))
    return Read(operand, (rows, columns, channels))
