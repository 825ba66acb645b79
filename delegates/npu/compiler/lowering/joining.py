"""Concatenation. It is one layer that runs the layers of its parts, each with its own place in the output as target.

A part that something else reads too must exist apart, so its layer here is a copy.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from pocketgraph.delegates.npu import isa
from pocketgraph.delegates.npu.compiler.lowering import geometry
from pocketgraph.delegates.npu.compiler.lowering.state import Lowering, check_activations, conversion, copy, shape_of
from pocketgraph.delegates.npu.compiler.network import Kind, Layer, Need, Operand, Read, Tile
from pocketgraph.delegates.npu.isa.base import NO_NODE
from pocketgraph.delegates.npu.machine import ALIGNMENT, ceil_div
from pocketgraph.delegates.npu.view import Triple, View, replaced, whole
from pocketgraph.schema import ops
from pocketgraph.schema.graph import Node, Value

_MOST_GROWTH = 2
"""Making a part late keeps its inputs alive instead. They may be this many times its size."""
_MOST_SRAM_SHARE = 1 / 4
"""For what the smallest tile reads of all parts together."""


@dataclass(frozen=True)
class _Part:
    """Its position `i` along `axis` is the output's `start + i * every`."""

    layer: Layer
    position: int
    """Of its node in the graph."""
    axis: int
    start: int
    every: int

    def placed(self, read: Read, length: int) -> Read:
        """A read of the part's, as one of the whole output, which is `length` long."""
        needs = list(read.needs)
        if (need := needs[self.axis]) is not None:
            own, last = (np.arange(length) - self.start + self.start % self.every) // self.every, len(need.firsts) - 1
            firsts = np.where(own > last, need.stops[-1], need.firsts[own.clip(0, last)])
            needs[self.axis] = Need(firsts, np.where(own < 0, need.firsts[0], need.stops[own.clip(0, last)]))
        return Read(read.operand, (needs[0], needs[1], needs[2]), read.kind)

    def instructions(self, tile: Tile, prefix: str) -> list[isa.Operation]:
        axis, every, (begin, end) = self.axis, self.every, tile.box[self.axis]
        first = max(ceil_div(begin - self.start, every), 0)
        stop = min(ceil_div(end - self.start, every), self.layer.output.shape[axis])
        if first >= stop:
            return []
        at = self.start + first * every - begin
        address, element, shape, strides, ring, top = tile.target.part(axis, at, at + stop - first)
        target = View(address, element, shape, replaced(strides, axis, strides[axis] * every), ring, top)
        box = list(tile.box)
        box[axis] = first, stop
        views = {name: tile.views[prefix + name] for name in self.layer.reads}
        found = self.layer.instructions(Tile((box[0], box[1], box[2]), target, views))
        return [replace(each, node=self.position) if each.node == NO_NODE else each for each in found]


def concat(lowering: Lowering, node: Node, op: ops.Concat) -> Layer:
    check_activations(*node.inputs, node.output)
    shape = shape_of(node.output)
    fold = geometry.find(shape, lambda fold: fold.isolates([op.axis], shape), "its axis")
    axis, shuffled = fold.group_of(op.axis), _shuffle_after(lowering, node, op)
    every = len(node.inputs) if shuffled and axis == 2 else 1
    makers = [_maker(lowering, node, value, fold(shape_of(value))) for value in node.inputs]
    if (
        sum(_smallest_reads(lowering, maker) for maker in makers if maker)
        > _MOST_SRAM_SHARE * lowering.machine.sram_bytes
    ):
        makers = [None] * len(makers)
    parts, start = [], 0
    for value, layer in zip(node.inputs, makers, strict=True):
        if layer is None:
            source = lowering.operand(value, fold(shape_of(value)))
            layer = copy(node, source, Operand.dense(source.tensor, source.shape), conversion(value, node.output))
        parts.append(_Part(layer, lowering.positions[layer.node], axis, start, every))
        start += 1 if every > 1 else layer.output.shape[axis]
    lowering.fused.update(shuffled if every > 1 else ())
    return _joined(node, parts, lowering.output(shuffled[-1].output if every > 1 else node.output, fold(shape)))


def _joined(node: Node, parts: list[_Part], output: Operand) -> Layer:
    axis, every = parts[0].axis, parts[0].every
    prefixes = [f"{index}." for index in range(len(parts))]
    reads = {
        prefix + name: part.placed(read, output.shape[axis])
        for prefix, part in zip(prefixes, parts, strict=True)
        for name, read in part.layer.reads.items()
    }
    rows, columns, channels = (math.lcm(*(part.layer.steps[each] for part in parts)) for each in range(3))
    step = (rows, columns, channels)[axis] * every
    if any(part.layer.output.shape[axis] * every % step for part in parts):
        step = output.shape[axis]

    def instructions(tile: Tile) -> list[isa.Operation]:
        return [each for prefix, part in zip(prefixes, parts, strict=True) for each in part.instructions(tile, prefix)]

    return Layer(node, reads, output, instructions, replaced((rows, columns, channels), axis, step))


def _maker(lowering: Lowering, node: Node, value: Value, shape: Triple) -> Layer | None:
    """The layer that makes a part, if it can as well make it in its place."""
    layout, graph = lowering.layout(value), lowering.graph
    layer = lowering.layers.get(layout.tensor)
    if layer is None or not lowering.settings.in_place or conversion(value, node.output) is not None:
        return None
    if any(read.kind is Kind.REMOTE for read in layer.reads.values()):  # It is the DMA's work, and waits on others.
        return None
    if not layout.is_dense or layer.output.shape != shape or lowering.values[layout.tensor] is not value:
        return None
    if value not in graph.outputs and isinstance(layer.node.op, ops.Quantize):  # No dearer than the copy it replaces.
        return layer if all(isinstance(reader.op, ops.Concat) for reader in graph.consumers(value)) else None
    if graph.sole_consumer(value) is not node or node.inputs.count(value) > 1:
        return None
    kept_alive = sum(read.operand.nbytes for read in layer.features)
    is_last = layer is next(reversed(lowering.layers.values()))
    return layer if is_last or kept_alive <= _MOST_GROWTH * layer.output.nbytes else None


def _smallest_reads(lowering: Lowering, layer: Layer) -> int:
    """The bytes that a tile of the least size reads, in the middle of the layer."""
    shape, steps = layer.output.shape, layer.steps
    row, column, full = shape[0] // 2, shape[1] // 2, whole(shape)
    columns = (column, column + 1) if steps[1] == 1 and lowering.settings.column_strips else full[1]
    box = (row, row + 1), columns, (0, 1) if steps[2] == 1 else full[2]
    return sum(
        read.operand.at(0).box(read.box(box)).nbytes + ALIGNMENT for read in (*layer.features, *layer.parameters)
    )


def _shuffle_after(lowering: Lowering, node: Node, op: ops.Concat) -> tuple[Node, ...]:
    """The reshape and the transpose after a concat that deal its parts' channels out in turn, if they are there."""
    *pixels, channels = shape_of(node.inputs[0])
    equal = op.axis == len(pixels) and all(shape_of(value)[-1] == channels for value in node.inputs)
    grouping = lowering.graph.sole_consumer(node.output) if equal and lowering.settings.in_place else None
    if grouping is None or not isinstance(grouping.op, ops.Reshape):
        return ()
    swap, rank = lowering.graph.sole_consumer(grouping.output), grouping.output.type.rank
    if swap is None or swap.op != ops.Transpose((*range(rank - 2), rank - 1, rank - 2)):
        return ()
    alike = node.output.quantization == grouping.output.quantization == swap.output.quantization
    return (grouping, swap) if alike and shape_of(grouping.output)[-2:] == (len(node.inputs), channels) else ()
