"""A group: the unit of the schedule, with the SRAM, traffic and time that each of its tilings needs.

It is a cascade of one or more layers. Its arrays have an axis for each choice in a `Tiling`, or broadcast along it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pocketgraph.delegates.npu.compiler.cascade import Cascades, Stream, Sweep, tensor_of
from pocketgraph.delegates.npu.compiler.network import MOST_REPEATS, Kind, Layer, Operand, Read, Storage, Work
from pocketgraph.delegates.npu.compiler.settings import Settings
from pocketgraph.delegates.npu.machine import ALIGNMENT, ISSUE_CYCLES, Machine, ceil_div
from pocketgraph.schema.types import Array


class Tiling(NamedTuple):
    """One way to run a group. The last three are positions in its `Cuts`."""

    streamed: int
    """1 if each tile loads its own weights."""
    buffered: int
    """1 if what a DMA fills or drains has room for the next stripe or slice."""
    ticks: int
    strips: int
    slices: int


STREAMED, BUFFERED = np.arange(2).reshape(2, 1, 1, 1, 1), np.arange(2).reshape(2, 1, 1, 1)


def picks(array: Array, tilings: Sequence[Array]) -> Array:
    """The entries of an array that broadcasts over all tilings. `tilings` has an array for each choice."""
    pairs = zip(tilings[-array.ndim :], array.shape, strict=True)
    found = array[tuple(choices if size > 1 else 0 for choices, size in pairs)]
    return np.asarray(found) if found.ndim else np.full(len(tilings[0]), found)


def chosen(array: Array, tiling: Tiling) -> int:
    return int(picks(array, list(np.array(tiling)[:, None]))[0])


@dataclass(frozen=True)
class LayerCost:
    work: Work
    stored_share: float
    """The bytes of its parameters in DRAM, over those in SRAM."""

    @staticmethod
    def of(layer: Layer, machine: Machine, settings: Settings) -> LayerCost:
        saved = sum(
            read.operand.nbytes - read.operand.tensor.stored_bytes(settings.compress_weights)
            for read in layer.parameters
            if read.kind is Kind.WEIGHTS
        )
        return LayerCost(layer.work(machine), 1 - saved / max(layer.parameter_bytes, 1))


class Ring:
    """The sizes of a stream's rolling buffer, for when its tensor is not whole in SRAM.

    Streams with the same sweep share one.
    """

    def __init__(
        self, operand: Operand, sweep: Sweep, machine: Machine, *, loaded: bool, moved: bool, is_read: bool
    ) -> None:
        self.sweep, self._operand, self._machine = sweep, operand, machine
        height, width, depth = operand.shape
        held, tallest = sweep.held[:, None, None], sweep.tallest[:, None, None]
        rows = held + tallest * BUFFERED if moved else held
        self._passes = sweep.columns.counts[:, None] * sweep.channels.counts
        self._area = sweep.columns.total[:, None] * sweep.channels.total
        self.sweeps: Array = self._passes
        """How many times the group fills it from top to bottom."""
        if loaded:
            self.sweeps = np.where((held == height) & (self._area == self._passes * width * depth), 1, self._passes)
        # A reader that sees the tensor in another shape needs it whole, and from the buffer's start.
        most = (
            np.where(held == height, height, height * self.sweeps) if is_read and not loaded else height * self.sweeps
        )
        self.rows: Array = np.minimum(rows, most)
        row_bytes = sweep.columns.widest[:, None] * sweep.channels.widest * operand.tensor.element.size
        self.nbytes = _aligned(self.rows * row_bytes)

    @cached_property
    def moving(self) -> Array:
        """For all its sweeps to or from DRAM: bytes, cycles on the bus, those of one stripe, and transfers."""
        sweep, operand, size = self.sweep, self._operand, self._operand.tensor.element.size
        traffic = self._area * (operand.shape[0] * size) * self.sweeps / self._passes
        extents = sweep.tallest[:, None, None], sweep.columns.widest[:, None], sweep.channels.widest
        run = np.array(1)
        for axis in sorted(range(3), key=operand.strides.__getitem__):
            run = np.where(run == operand.strides[axis], run * extents[axis], run)
        bus = traffic / (run * size) * ceil_div(run * size, self._machine.dram_bytes_per_cycle)
        transfers = sweep.stripe_counts[:, None, None] * self.sweeps
        found = np.empty((4, len(sweep.held), *self._passes.shape))
        found[0], found[1], found[2], found[3] = traffic, bus, bus / transfers, transfers
        return found


class Group:
    """A layer, followed by the group `rest` if it is a cascade. Sums over a cascade are worked out from its rest's."""

    def __init__(
        self, cascades: Cascades, start: int, rest: Group | None, machine: Machine, cost: LayerCost, overwrite: bool
    ) -> None:
        self.cascades, self.start = cascades, start
        network = cascades.network
        head = network.layers[start]
        made = head.output.tensor
        sweep = cascades.made(made)

        self.edges: dict[Stream, Ring] = {}
        """The rings that a DMA fills or drains. Their tensors may be whole in SRAM instead."""
        self.inner: dict[Stream, Ring] = {}
        """Those of the tensors that nothing outside the group sees."""
        self.hosts: dict[Storage, Storage] = dict(rest.hosts) if rest else {}
        """Tensors with no ring, each with the one in whose place it is made, and which then overwrites it."""
        if rest:
            self.edges = {stream: ring for stream, ring in rest.edges.items() if tensor_of(stream) is not made}
            self.inner = dict(rest.inner)
        rings: dict[Sweep, Ring] = {}
        for operand in dict.fromkeys(read.operand for read in head.features):
            if (loaded := cascades.loaded(operand, start)) not in rings:
                rings[loaded] = Ring(operand, loaded, machine, loaded=True, moved=True, is_read=True)
            self.edges[operand] = rings[loaded]
        readers = network.readers[made]
        leaves = max(readers, default=0) >= cascades.stop or made in network.outputs
        is_read = any(reader < cascades.stop for reader in readers)
        ring_bytes: Array | int = 0
        if leaves:
            self.edges[made] = Ring(head.output, sweep, machine, loaded=False, moved=True, is_read=is_read)
        elif overwrite and (host := self._host(made)):
            self.hosts[made] = self.hosts.get(host, host)
        else:
            self.inner[made] = Ring(head.output, sweep, machine, loaded=False, moved=False, is_read=is_read)
            ring_bytes = self.inner[made].nbytes

        self.sums: _Sums = _sums(head, sweep, machine, cost, ring_bytes)
        if rest:
            self.sums = self.sums.plus(rest.sums)

    def _host(self, made: Storage) -> Storage | None:
        """The output of the only layer that reads a tensor, if that layer covers the same boxes and works in place."""
        cascades, network = self.cascades, self.cascades.network
        index, *others = network.readers[made]
        reader, ours = network.layers[index], cascades.made(made)
        theirs = cascades.made(reader.output.tensor)
        if others or [read.operand for read in reader.overwritable] != [cascades.operand(made)]:
            return None
        same = ours.columns.equals(theirs.columns) and ours.channels.equals(theirs.channels)
        return reader.output.tensor if same else None

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self.cascades.network.layers[self.start : self.cascades.stop]

    def stream(self, read: Read) -> Stream:
        tensor = read.operand.tensor
        is_made = self.cascades.network.makers.get(tensor, -1) >= self.start
        return tensor if is_made else read.operand

    def overwrites(self, tiling: Tiling, donors: Mapping[Storage, Storage]) -> dict[Storage, Storage]:
        return {made: donor for made, donor in donors.items() if chosen(self.is_made_once(made), tiling)}

    def is_made_once(self, tensor: Storage) -> Array:
        """Whether no two sweeps overlap in it. Only then can its layer write over an input."""
        sweep, rows = self.cascades.made(tensor), self.cascades.operand(tensor).shape[0]
        return np.asarray(sweep.columns.total[:, None] * sweep.channels.total * rows == tensor.size)


class _Sums(NamedTuple):
    """Over the layers of a group."""

    inner_bytes: Array | int
    cycles: Array
    """Of the MAC array and the vector unit, which take turns in a cascade."""
    instructions: Array
    """Those that compute, and the loads of parameters."""
    weight_bytes: Array
    """What a slice needs in SRAM."""
    loaded_bytes: Array
    """Of weights over all slices, as they are in SRAM. Like the next, it has the axis of `STREAMED`."""
    stored_bytes: Array
    """The same, as they are in DRAM."""
    loads: Array
    """The tiles that have weights."""
    largest_weight_bytes: Array
    """Of one layer."""
    is_allowed: Array

    def plus(self, other: _Sums) -> _Sums:
        sums = (ours + theirs for ours, theirs in zip(self[:-2], other[:-2], strict=True))
        largest = np.maximum(self.largest_weight_bytes, other.largest_weight_bytes)
        return _Sums._make((*sums, largest, self.is_allowed & other.is_allowed))


def _sums(layer: Layer, sweep: Sweep, machine: Machine, cost: LayerCost, inner_bytes: Array | int) -> _Sums:
    """Cycles are scaled from those of the layer in one piece, by its overlaps and by the idle parts of MAC blocks."""
    (rows, columns, channels), (block_pixels, block_channels, _), work = layer.output.shape, machine.block, cost.work
    per_slice = sweep.stripe_counts[:, None, None] * sweep.columns.counts[:, None]
    repeats = sweep.columns.total[:, None] * sweep.channels.total / (columns * channels)
    cycles = work.other_cycles * repeats
    if work.mac_cycles:
        pixel_blocks = per_slice * np.ceil(rows * sweep.columns.total[:, None] / per_slice / block_pixels)
        channel_blocks = np.add.reduceat(ceil_div(sweep.channels.lengths, block_channels), sweep.channels.offsets)
        least = ceil_div(rows * columns, block_pixels) * ceil_div(channels, block_channels)
        cycles = cycles + pixel_blocks * (channel_blocks * (work.mac_cycles / least))
    tiles = per_slice * sweep.channels.counts
    instructions = tiles * work.instructions

    held, loaded = np.zeros_like(sweep.channels.firsts), np.zeros_like(sweep.channels.counts)
    for read in layer.parameters:
        if (need := read.needs[2]) is None:
            held, loaded = held + _aligned(read.operand.nbytes), loaded + read.operand.nbytes
        else:
            part = sweep.channels.needing(need, read.channels)
            held = held + _aligned(part.lengths * (read.operand.nbytes // read.channels))
            loaded = loaded + part.total * (read.operand.nbytes // read.channels)
    weight_bytes = np.maximum.reduceat(held, sweep.channels.offsets)
    loaded = np.where(STREAMED, per_slice * np.add.reduceat(held, sweep.channels.offsets), loaded)
    return _Sums(
        inner_bytes,
        cycles + instructions * ISSUE_CYCLES,
        instructions + np.where(STREAMED, tiles, sweep.channels.counts) * len(layer.parameters),
        weight_bytes,
        loaded,
        loaded * cost.stored_share,
        tiles * bool(layer.parameters),
        weight_bytes,
        repeats <= MOST_REPEATS,
    )


def _aligned(nbytes: Array | int) -> Array:
    return np.asarray((nbytes + (ALIGNMENT - 1)) & -ALIGNMENT)
