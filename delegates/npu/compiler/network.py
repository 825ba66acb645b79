"""The graph as the scheduler sees it: layers that make rows of one tensor from rows of others.

Ops have gone. What is left of one is which rows and channels each part of its output needs, and a function that gives
the instructions for such a part.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

import numpy as np

from pocketgraph.delegates.npu.executable import Contents
from pocketgraph.delegates.npu.isa import Operation
from pocketgraph.delegates.npu.machine import Engine, Machine, aligned
from pocketgraph.delegates.npu.view import Element, Triple, View, dense_strides, replaced
from pocketgraph.schema.graph import Node, Value
from pocketgraph.schema.types import Array

Rows: TypeAlias = tuple[Array, Array]
"""For each row of a layer's output, the first row that it reads and the one after the last. Neither ever falls."""


@dataclass(frozen=True, eq=False)
class Storage:
    """Dense storage. A reshape shares its input's."""

    name: str
    element: Element
    size: int
    constant: Value | None = None
    table: Array | None = field(default=None, repr=False)

    @property
    def nbytes(self) -> int:
        return self.size * self.element.size

    @property
    def elements(self) -> Array:
        """Of a constant or a table."""
        elements = self.table if self.constant is None else self.constant.elements
        assert elements is not None
        return elements


@dataclass(frozen=True)
class Operand:
    """A tensor seen as rows, columns and channels. Strides and offset are in elements."""

    tensor: Storage
    shape: Triple
    strides: Triple
    offset: int = 0

    @staticmethod
    def dense(tensor: Storage, shape: Triple) -> Operand:
        return Operand(tensor, shape, dense_strides(shape, 1))

    @property
    def nbytes(self) -> int:
        return self.shape[0] * self.shape[1] * self.shape[2] * self.tensor.element.size

    def at(self, address: int) -> View:
        """Its view when the whole tensor lies at `address`."""
        size = self.tensor.element.size
        strides = self.strides[0] * size, self.strides[1] * size, self.strides[2] * size
        return View(address + self.offset * size, self.tensor.element, self.shape, strides)

    def first_row_in(self, made: Operand) -> int | None:
        """If its rows lie one by one in consecutive rows of `made`, the first of those. Only then can it roll."""
        length = made.strides[0]
        row, within = divmod(self.offset, length)
        low, high = View(within, Element.INT8, replaced(self.shape, 0, 1), self.strides).extent()
        return row if (self.shape[0] == 1 or self.strides[0] == length) and low >= 0 and high <= length else None


@dataclass(frozen=True, eq=False)
class Read:
    operand: Operand
    rows: Rows | None = None
    """None for a parameter, such as a weight: it is loaded whole, and stays while its layer runs."""
    sliced_axis: int | None = None
    """The axis that a slice of the output's channels needs only the matching part of."""

    def channels(self, view: View, channels: range, of: int) -> View:
        if self.sliced_axis is None:
            return view
        length = self.operand.shape[self.sliced_axis]
        return view.part(self.sliced_axis, channels.start * length // of, channels.stop * length // of)

    def row_range(self, rows: range) -> tuple[int, int]:
        assert self.rows is not None
        return int(self.rows[0][rows.start]), int(self.rows[1][rows.stop - 1])


@dataclass(frozen=True)
class Tile:
    """Some rows of a layer's output, and the part of each read that they need, all in SRAM."""

    rows: range
    target: View
    views: Mapping[str, View]


@dataclass(frozen=True, eq=False)
class Layer:
    node: Node
    reads: Mapping[str, Read]
    output: Operand
    instructions: Callable[[Tile], Sequence[Operation]]
    channel_step: int = 1
    """Its output can be made in slices of any multiple of this many channels."""
    _work: dict[tuple[Machine, int, int], tuple[int, int]] = field(default_factory=dict, init=False, repr=False)

    @property
    def rows(self) -> int:
        return self.output.shape[0]

    @property
    def channels(self) -> int:
        return self.output.shape[2]

    @cached_property
    def tallest(self) -> int:
        """The most rows in its output or a feature map that it reads."""
        return max(self.rows, *(read.operand.shape[0] for read in self.features))

    @cached_property
    def features(self) -> list[Read]:
        return [read for read in self.reads.values() if read.rows is not None]

    @cached_property
    def parameters(self) -> list[Read]:
        return [read for read in self.reads.values() if read.rows is None]

    @cached_property
    def parameter_bytes(self) -> int:
        return sum(aligned(read.operand.nbytes) for read in self.parameters)

    def can_make(self, rows: range, channels: range) -> bool:
        inside = 0 <= rows.start < rows.stop <= self.rows and 0 <= channels.start < channels.stop <= self.channels
        return inside and channels.start % self.channel_step == 0 == channels.stop % self.channel_step

    def tile(self, rows: range, channels: range, addresses: Mapping[Storage, int]) -> Tile:
        """With every tensor whole in one memory, at its address or else at 0."""
        views = {}
        for name, read in self.reads.items():
            view = read.channels(read.operand.at(addresses.get(read.operand.tensor, 0)), channels, self.channels)
            views[name] = view if read.rows is None else view.part(0, *read.row_range(rows))
        target = self.output.at(addresses.get(self.output.tensor, 0))
        return Tile(rows, target.part(0, rows.start, rows.stop).part(2, channels.start, channels.stop), views)

    def sample(self, rows: int, channels: int) -> Sequence[Operation]:
        """The instructions for its first rows and channels, at no real address."""
        return self.instructions(self.tile(range(rows), range(channels), {}))

    def work(self, machine: Machine, rows: int, channels: int) -> tuple[int, int]:
        """The busy cycles and the number of instructions for a tile of this size."""
        key = machine, rows, channels
        if key not in self._work:
            sample = self.sample(rows, channels)
            self._work[key] = sum(operation.cycles(machine) for operation in sample), len(sample)
        return self._work[key]


@dataclass(frozen=True, eq=False)
class Network:
    inputs: tuple[Storage, ...]
    layers: tuple[Layer, ...]
    outputs: tuple[Storage, ...]
    """Distinct, and each made by a layer."""
    nodes: tuple[Node, ...]
    """Of the graph that it was lowered from."""

    @cached_property
    def positions(self) -> dict[Node, int]:
        return {node: index for index, node in enumerate(self.nodes)}

    @cached_property
    def weights(self) -> tuple[Storage, ...]:
        """The graph's constants that it reads."""
        return tuple(tensor for tensor in self._read() if tensor.constant is not None)

    @cached_property
    def tables(self) -> tuple[Storage, ...]:
        return tuple(tensor for tensor in self._read() if tensor.table is not None)

    def _read(self) -> list[Storage]:
        return list(dict.fromkeys(read.operand.tensor for layer in self.layers for read in layer.reads.values()))

    def in_dram(self, contents: Contents) -> tuple[Storage, ...]:
        """The tensors that the segments of this kind count."""
        edges = {Contents.INPUT: self.inputs, Contents.OUTPUT: self.outputs}
        return (edges | {Contents.WEIGHT: self.weights, Contents.TABLE: self.tables}).get(contents, ())

    @cached_property
    def makers(self) -> dict[Storage, int]:
        return {layer.output.tensor: index for index, layer in enumerate(self.layers)}

    @cached_property
    def readers(self) -> dict[Storage, list[int]]:
        """The positions of the layers that read each feature map, rising."""
        found: dict[Storage, list[int]] = {tensor: [] for tensor in (*self.inputs, *self.makers)}
        for index, layer in enumerate(self.layers):
            for tensor in dict.fromkeys(read.operand.tensor for read in layer.features):
                found.setdefault(tensor, []).append(index)
        return found

    def untiled_operations(self) -> list[Operation]:
        """Every layer in one piece: the least work that computes the network."""
        return [operation for layer in self.layers for operation in layer.sample(layer.rows, layer.channels)]

    def dram_bound_bytes(self) -> int:
        """Each constant, input and output once. Of a tensor that is only sliced, the largest slice."""
        least: dict[Storage, int] = {}
        for operand in (read.operand for layer in self.layers for read in layer.reads.values()):
            if operand.tensor not in self.makers and operand.tensor.table is None:
                least[operand.tensor] = max(least.get(operand.tensor, 0), operand.nbytes)
        return sum(least.values()) + sum(tensor.nbytes for tensor in self.outputs)

    def cycles_bound(self, machine: Machine) -> int:
        """The time of the busiest of the bus, the MAC array and the vector unit, with no stall."""
        busy = dict.fromkeys(Engine, 0)
        for operation in self.untiled_operations():
            busy[operation.engine] += operation.cycles(machine)
        return max(machine.bus_cycles(self.dram_bound_bytes()), *busy.values())


def same_rows(count: int) -> Rows:
    return np.arange(count), np.arange(count) + 1


def all_rows(outputs: int, inputs: int) -> Rows:
    return np.zeros(outputs, int), np.full(outputs, inputs)


def shifted_rows(outputs: int, inputs: int, shift: int) -> Rows:
    """Input row `r` goes to output row `r + shift`, and other output rows read nothing."""
    first = np.arange(outputs) - shift
    return np.clip(first, 0, inputs), np.clip(first + 1, 0, inputs)
