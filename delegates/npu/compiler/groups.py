"""A group: the unit of the schedule, with the SRAM, traffic and time that it needs.

It is either a cascade whose weights stay in SRAM throughout, or one layer made in *passes*, each a sweep over one slice
of its channels with that slice's weights.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from pocketgraph.delegates.npu.compiler.cascade import Cascades, Stream, Stripes
from pocketgraph.delegates.npu.compiler.network import Layer, Operand, Read, Storage
from pocketgraph.delegates.npu.machine import ISSUE_CYCLES, Machine, aligned, ceil_div


@dataclass(frozen=True, slots=True)
class Ring:
    """The rolling buffer of a stream, for when its tensor is not whole in SRAM."""

    operand: Operand
    """The part that one pass covers."""
    sliced: bool
    stripes: Stripes
    rows: int
    nbytes: int
    sweeps: int
    """How many times the group fills it from top to bottom."""
    traffic: int
    bus_cycles: int
    """Like `traffic`, of all its sweeps to or from DRAM."""


@dataclass(frozen=True, eq=False)
class Group:
    """A layer, followed by the group `rest` if it is a cascade. Sums over a cascade are worked out from its rest's."""

    machine: Machine
    cascades: Cascades
    start: int
    ticks: int
    width: int
    """Of a slice of the first layer's channels. All of them, in a cascade."""
    double_buffered: bool
    rest: Group | None = None

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self.cascades.network.layers[self.start : self.cascades.stop]

    @cached_property
    def head(self) -> Layer:
        return self.cascades.network.layers[self.start]

    @cached_property
    def passes(self) -> int:
        return ceil_div(self.head.channels, self.width)

    def channels(self, layer: Layer, pass_: int) -> range:
        if self.passes == 1:
            return range(layer.channels)
        return range(pass_ * self.width, min((pass_ + 1) * self.width, layer.channels))

    def stripes(self, stream: Stream) -> Stripes:
        return self.cascades.stripes(stream, self.start, self.ticks)

    def is_inner(self, tensor: Storage) -> bool:
        """Whether a tensor that the group makes is seen by nothing outside it."""
        network = self.cascades.network
        return max(network.readers[tensor], default=0) < self.cascades.stop and tensor not in network.outputs

    def is_sliced(self, read: Read) -> bool:
        return self.passes > 1 and read.sliced_axis is not None

    def stream(self, read: Read) -> Stream:
        tensor = read.operand.tensor
        return tensor if self.cascades.network.makers.get(tensor, -1) >= self.start else read.operand

    @cached_property
    def rings(self) -> dict[Stream, Ring]:
        head, made = self.head, self.head.output.tensor
        rings: dict[Stream, Ring] = {}
        if self.rest:
            rings = {stream: ring for stream, ring in self.rest.rings.items() if ring.operand.tensor is not made}
        for read in head.features:
            # An operand that is also read whole, or sliced another way, is loaded whole.
            agreed = all(
                other.sliced_axis == read.sliced_axis for other in head.features if other.operand == read.operand
            )
            rings[read.operand] = self._ring(read.operand, read if agreed else Read(read.operand), moved=True)
        rings[made] = self._ring(made, Read(head.output, sliced_axis=2), moved=not self.is_inner(made))
        return rings

    def _ring(self, stream: Stream, read: Read, moved: bool) -> Ring:
        stripes, operand, sliced = self.stripes(stream), read.operand, self.is_sliced(read)
        view = read.channels(operand.at(0), range(self.width), self.head.channels)
        rows = stripes.held + stripes.tallest * (moved and self.double_buffered)
        sweeps = self.passes if sliced or rows < operand.shape[0] else 1
        rows = min(rows, operand.shape[0] * sweeps)
        traffic, burst = operand.nbytes * (1 if sliced else sweeps) * moved, view.burst_bytes()
        return Ring(
            Operand(operand.tensor, view.shape, operand.strides, operand.offset),
            sliced,
            stripes,
            rows,
            aligned(view.nbytes // view.shape[0] * rows),
            sweeps,
            traffic,
            ceil_div(traffic, burst) * self.machine.bus_cycles(burst),
        )

    @cached_property
    def edges(self) -> list[Ring]:
        """The rings that a DMA fills or drains. Their tensors may be whole in SRAM instead."""
        return [ring for ring in self.rings.values() if ring.traffic]

    @cached_property
    def stored_anyway(self) -> frozenset[Storage]:
        own = frozenset([self.head.output.tensor]).intersection(self.cascades.network.outputs)
        return own | self.rest.stored_anyway if self.rest else own

    def ring_bytes(self, resident: Collection[Storage]) -> int:
        return self._all_ring_bytes - sum(ring.nbytes for ring in self.edges if ring.operand.tensor in resident)

    @cached_property
    def _all_ring_bytes(self) -> int:
        return sum(ring.nbytes for ring in self.rings.values())

    @cached_property
    def first_weight_bytes(self) -> int:
        """What the first pass needs in SRAM."""
        if self.passes == 1:
            return self.weight_traffic
        views = (
            read.channels(read.operand.at(0), range(self.width), self.head.channels) for read in self.head.parameters
        )
        return sum(aligned(view.nbytes) for view in views)

    @cached_property
    def weight_traffic(self) -> int:
        return self.head.parameter_bytes + (self.rest.weight_traffic if self.rest else 0)

    @cached_property
    def weight_room(self) -> int:
        return self.first_weight_bytes * (2 if self.passes > 1 and self.double_buffered else 1)

    @cached_property
    def work(self) -> tuple[int, int]:
        """Cycles of the MAC array and the vector unit, which take turns in a cascade, and their instructions."""
        cycles, instructions = self.rest.work if self.rest else (0, 0)
        heights = Counter(stop - start for start, stop in pairwise(self.stripes(self.head.output.tensor).starts))
        for pass_, passes in (0, self.passes - 1), (self.passes - 1, 1):
            for rows, stripes in heights.items() if passes else ():
                busy, count = self.head.work(self.machine, rows, len(self.channels(self.head, pass_)))
                cycles += passes * stripes * (busy + count * ISSUE_CYCLES)
                instructions += passes * stripes * count
        return cycles, instructions
