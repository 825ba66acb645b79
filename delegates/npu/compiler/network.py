"""The graph as the scheduler sees it: layers that make a box of one tensor from boxes of others.

Ops have gone. What is left of one is which rows, columns and channels each part of its output needs, and a function
that gives the instructions for such a part.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property, lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np

from pocketgraph.delegates.npu.executable import Contents, Packing
from pocketgraph.delegates.npu.isa import Operation
from pocketgraph.delegates.npu.machine import Engine, Machine, aligned
from pocketgraph.delegates.npu.packing import NIBBLES, Codec, best_codec
from pocketgraph.delegates.npu.view import Box, Element, Pair, Triple, View, dense_strides, pieces, whole
from pocketgraph.schema.graph import Node, Value
from pocketgraph.schema.types import Array, DType

MOST_REPEATS = 4
"""The overlaps of a group's strips and slices may multiply the work of a layer by this much."""


@dataclass(frozen=True, eq=False)
class Storage:
    """Dense storage. A reshape, and most slices and transposes, share their input's."""

    name: str
    element: Element
    size: int
    constant: Value | None = None
    table: Array | None = field(default=None, repr=False)
    is_scores: bool = False
    """Whether it holds an attention's scores, which must not go to DRAM."""

    @cached_property
    def nbytes(self) -> int:
        return self.size * self.element.size

    @cached_property
    def sram_bytes(self) -> int:
        return aligned(self.nbytes)

    @cached_property
    def elements(self) -> Array:
        """Of a constant or a table, flat."""
        elements = self.table if self.constant is None else self.constant.elements
        assert elements is not None
        return elements.reshape(-1)

    def codec(self, compress: bool) -> Codec | None:
        """How it is packed in DRAM when a layer reads it as its weights."""
        assert self.constant is not None
        return (self._smallest_codec if compress else None) or (NIBBLES if self.constant.dtype is DType.INT4 else None)

    def packed_bytes(self, packing: Packing) -> int:
        return packing.codec.size(self.elements[packing.start : packing.stop])

    def stored_bytes(self, compress: bool) -> int:
        codec = self.codec(compress)
        return codec.size(self.elements) if codec else self.nbytes

    @cached_property
    def _smallest_codec(self) -> Codec | None:
        assert self.constant is not None
        assert self.constant.quantization is not None
        return best_codec(self.elements, int(self.constant.quantization.zero_points[0]))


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

    def rolls_in(self, made: Operand) -> bool:
        """Whether its rows lie one by one in consecutive rows of `made`."""
        return self._steps_with(made, 0, (1, self.shape[1], self.shape[2]))

    def has_pixels_of(self, made: Operand) -> bool:
        """Whether, besides, each of its columns lies in the same column of `made`, as a split of channels does."""
        same_columns = self.shape[1] == made.shape[1] and self.offset % made.strides[0] < made.strides[1]
        return same_columns and self.rolls_in(made) and self._steps_with(made, 1, (1, 1, self.shape[2]))

    def _steps_with(self, made: Operand, axis: int, inner: Triple) -> bool:
        length = made.strides[axis]
        ((_, low, high, _),) = pieces(View(self.offset % length, Element.INT8, inner, self.strides))
        return (self.shape[axis] == 1 or self.strides[axis] == length) and low >= 0 and high <= length


@dataclass(frozen=True, eq=False)
class Need:
    """For each position along an axis of a layer's output, the first that it reads and the one after the last.

    Neither ever falls.
    """

    firsts: Array
    stops: Array

    def of(self, span: Pair) -> Pair:
        return self.firsts.item(span[0]), self.stops.item(span[1] - 1)


Needs: TypeAlias = tuple[Need | None, Need | None, Need | None]
"""Along rows, columns and channels. None is all of that axis."""


@lru_cache(256)
def same(count: int) -> Need:
    positions = np.arange(count + 1)
    return Need(positions[:-1], positions[1:])


def windows(outputs: int, inputs: int, stride: int = 1, before: int = 0, reach: int = 1) -> Need:
    """Output `i` reads `reach` inputs from `i * stride - before`, as far as they exist."""
    firsts = np.arange(-before, outputs * stride - before, stride)
    return Need(np.minimum(np.maximum(firsts, 0), inputs), np.minimum(np.maximum(firsts + reach, 0), inputs))


class Kind(Enum):
    FEATURE = auto()
    """It is whole in SRAM, or rolls through it."""
    PARAMETER = auto()
    """A constant that is loaded for a slice of the channels, and stays while that slice is made."""
    WEIGHTS = auto()
    """A parameter with a row for each output channel, which may be packed in DRAM."""
    REMOTE = auto()
    """A constant that the layer's instructions read in DRAM."""


@dataclass(frozen=True, eq=False)
class Read:
    operand: Operand
    needs: Needs = (None, None, None)
    kind: Kind = Kind.FEATURE

    def box(self, made: Box) -> Box:
        """What a box of the output needs of the operand."""
        (rows, columns, channels), shape = self.needs, self.operand.shape
        if self.kind is Kind.WEIGHTS:
            return channels.of(made[2]) if channels else (0, shape[0]), (0, shape[1]), (0, shape[2])
        return (
            rows.of(made[0]) if rows else (0, shape[0]),
            columns.of(made[1]) if columns else (0, shape[1]),
            channels.of(made[2]) if channels else (0, shape[2]),
        )

    @property
    def channels(self) -> int:
        """The length of the axis that follows the output's channels."""
        return self.operand.shape[0 if self.kind is Kind.WEIGHTS else 2]


class Tile(NamedTuple):
    """A box of a layer's output, and the part of each read that it needs."""

    box: Box
    target: View
    views: Mapping[str, View]


class Work(NamedTuple):
    """Of a layer in one piece."""

    mac_cycles: int
    other_cycles: int
    instructions: int
    """For one row."""


@dataclass(frozen=True, eq=False)
class Layer:
    node: Node
    reads: Mapping[str, Read]
    output: Operand
    instructions: Callable[[Tile], Sequence[Operation]]
    steps: Triple = (1, 1, 1)
    """A tile starts and stops at multiples of these."""
    in_place: bool = False
    """Whether its target may be the very bytes of a source."""
    repeats: Layer | None = None
    """The layer whose output this one computes a second time."""

    @cached_property
    def features(self) -> list[Read]:
        return [read for read in self.reads.values() if read.kind is Kind.FEATURE]

    @cached_property
    def reads_of(self) -> dict[Storage, list[Read]]:
        """Its features, by the tensor that they are of."""
        found: dict[Storage, list[Read]] = {}
        for read in self.features:
            found.setdefault(read.operand.tensor, []).append(read)
        return found

    @cached_property
    def parameters(self) -> list[Read]:
        return [read for read in self.reads.values() if read.kind in (Kind.PARAMETER, Kind.WEIGHTS)]

    @cached_property
    def parameter_bytes(self) -> int:
        return sum(aligned(read.operand.nbytes) for read in self.parameters)

    @cached_property
    def overwritable(self) -> list[Read]:
        """The reads whose very bytes its output could take: whole tensors, laid out as it is and read no other way."""
        output, sole = self.output, (reads[0] for reads in self.reads_of.values() if len(reads) == 1)
        alike = (read for read in sole if self.in_place and read.operand.at(0)[2:] == output.at(0)[2:])
        return [read for read in alike if read.operand.tensor.nbytes == output.nbytes]

    def can_make(self, box: Box) -> bool:
        for (start, stop), size, step in zip(box, self.output.shape, self.steps, strict=True):
            if not 0 <= start < stop <= size or start % step or stop % step:
                return False
        return True

    def views_at(self, addresses: Mapping[Storage, int]) -> tuple[View, list[View]]:
        """Its output and its reads, with every tensor whole in one memory, at its address or else at 0."""
        reads = [read.operand.at(addresses.get(read.operand.tensor, 0)) for read in self.reads.values()]
        return self.output.at(addresses.get(self.output.tensor, 0)), reads

    def tile(self, box: Box, target: View, reads: Sequence[View]) -> Tile:
        """`reads` are views of its whole operands."""
        pairs = zip(self.reads.items(), reads, strict=True)
        return Tile(box, target, {name: view.box(read.box(box)) for (name, read), view in pairs})

    def sample(self, shape: Triple) -> Sequence[Operation]:
        """The instructions for the first tile of this shape, at no real address."""
        output, reads = self.views_at({})
        return self.instructions(self.tile(whole(shape), output.box(whole(shape)), reads))

    def work(self, machine: Machine) -> Work:
        operations, (_, columns, channels) = self.sample(self.output.shape), self.output.shape
        on_array = sum(operation.cycles(machine) for operation in operations if operation.engine is Engine.MAC)
        elsewhere = sum(operation.cycles(machine) for operation in operations) - on_array
        return Work(on_array, elsewhere, len(self.sample((1, columns, channels))))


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
        return self._in_dram[contents]

    @cached_property
    def _in_dram(self) -> dict[Contents, tuple[Storage, ...]]:
        return dict(zip(Contents, (self.inputs, self.weights, self.tables, self.outputs, ()), strict=True))

    @cached_property
    def makers(self) -> dict[Storage, int]:
        return {layer.output.tensor: index for index, layer in enumerate(self.layers)}

    @cached_property
    def readers(self) -> dict[Storage, list[int]]:
        """The positions of the layers that read each feature map, rising."""
        found: dict[Storage, list[int]] = {tensor: [] for tensor in (*self.inputs, *self.makers)}
        for index, layer in enumerate(self.layers):
            for tensor in layer.reads_of:
                found.setdefault(tensor, []).append(index)
        return found
