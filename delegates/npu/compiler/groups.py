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
from pocketgraph.delegates.npu.compiler.network import Layer, Operand, Read, Tensor
from pocketgraph.delegates.npu.machine import ISSUE_CYCLES, Machine, aligned, ceil_div
from pocketgraph.delegates.npu.view import View


@dataclass(frozen=True)
class Ring:
    """The rolling buffer of a stream, for when its tensor is not whole in SRAM."""

    operand: Operand
    """The part that one pass covers."""
    sliced: bool
    stripes: Stripes
    rows: int
    sweeps: int
    """How many times the group fills it from top to bottom."""
    traffic: int
    bus_cycles: int
    """Like `traffic`, of all its sweeps to or from DRAM."""

    @property
    def nbytes(self) -> int:
        return aligned(self.operand.nbytes // self.operand.shape[0] * self.rows)


@dataclass(frozen=True, eq=False)
class Group:
    machine: Machine
    cascades: Cascades
    start: int
    ticks: int
    width: int
    """Of a slice of the last layer's channels."""
    double_buffered: bool

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        return self.cascades.network.layers[self.start : self.cascades.stop]

    @cached_property
    def passes(self) -> int:
        return ceil_div(self.layers[-1].channels, self.width)

    def channels(self, layer: Layer, pass_: int) -> range:
        if self.passes == 1:
            return range(layer.channels)
        return range(pass_ * self.width, min((pass_ + 1) * self.width, layer.channels))

    def stripes(self, stream: Stream) -> Stripes:
        return self.cascades.stripes(stream, self.start, self.ticks)

    def is_inner(self, tensor: Tensor) -> bool:
        """Whether a tensor that the group makes is seen by nothing outside it."""
        network = self.cascades.network
        return max(network.readers[tensor], default=0) < self.cascades.stop and tensor not in network.outputs

    def stream(self, read: Read) -> Stream:
        tensor = read.operand.tensor
        return tensor if self.cascades.network.makers.get(tensor, -1) >= self.start else read.operand

    @cached_property
    def rings(self) -> dict[Stream, Ring]:
        rings: dict[Stream, Ring] = {}
        for layer in self.layers:
            for read in layer.features:
                if (stream := self.stream(read)) not in rings:
                    # Passes that read the same operand both whole and in slices need it whole.
                    twins = (other for other in layer.features if other.operand == stream)
                    sliced = self.passes > 1 and all(
                        other.sliced_axis == read.sliced_axis is not None for other in twins
                    )
                    rings[stream] = self._ring(stream, layer, read if sliced else Read(read.operand), moved=True)
            made = layer.output.tensor
            rings[made] = self._ring(made, layer, Read(layer.output, sliced_axis=2), moved=not self.is_inner(made))
        return rings

    @cached_property
    def edges(self) -> list[Ring]:
        """The rings that a DMA fills or drains. Their tensors may be whole in SRAM instead."""
        return [ring for ring in self.rings.values() if ring.traffic]

    @cached_property
    def stored_anyway(self) -> set[Tensor]:
        return {layer.output.tensor for layer in self.layers}.intersection(self.cascades.network.outputs)

    def ring_bytes(self, whole: Collection[Tensor]) -> int:
        return self._all_ring_bytes - sum(ring.nbytes for ring in self.edges if ring.operand.tensor in whole)

    @cached_property
    def _all_ring_bytes(self) -> int:
        return sum(ring.nbytes for ring in self.rings.values())

    def _ring(self, stream: Stream, layer: Layer, read: Read, moved: bool) -> Ring:
        stripes, whole = self.stripes(stream), read.operand
        part = read.channels(whole.at(0), self.channels(layer, 0), layer.channels)
        sliced = part.shape != whole.shape
        rows = stripes.held + stripes.tallest * (moved and self.double_buffered)
        sweeps = self.passes if sliced or rows < whole.shape[0] else 1
        traffic = whole.nbytes * (1 if sliced else sweeps) if moved else 0
        operand = Operand(whole.tensor, part.shape, whole.strides, whole.offset) if sliced else whole
        bus_cycles = self._bus_cycles(part, traffic) if moved else 0
        return Ring(operand, sliced, stripes, min(rows, whole.shape[0] * sweeps), sweeps, traffic, bus_cycles)

    def _bus_cycles(self, view: View, nbytes: int) -> int:
        burst = view.burst_bytes()
        return ceil_div(nbytes, burst) * self.machine.bus_cycles(burst)

    def parameter_views(self, layer: Layer, pass_: int) -> dict[Read, View]:
        """What a pass needs of each parameter, were its tensor at address 0."""
        channels = self.channels(layer, pass_)
        return {read: read.channels(read.operand.at(0), channels, layer.channels) for read in layer.parameters}

    def is_sliced(self, read: Read) -> bool:
        return self.passes > 1 and read.sliced_axis is not None

    @cached_property
    def first_weight_bytes(self) -> int:
        """What the first pass needs in SRAM."""
        return sum(self._weight_bytes(layer) for layer in self.layers)

    def _weight_bytes(self, layer: Layer) -> int:
        if self.passes == 1:
            return layer.parameter_bytes
        return sum(aligned(view.nbytes) for view in self.parameter_views(layer, 0).values())

    @cached_property
    def weight_traffic(self) -> int:
        return sum(layer.parameter_bytes for layer in self.layers)

    @cached_property
    def weight_room(self) -> int:
        return self.first_weight_bytes * (2 if self.passes > 1 and self.double_buffered else 1)

    @cached_property
    def cycles(self) -> int:
        """Of the MAC array and the vector unit. A cascade's layers depend on each other, so the two take turns."""
        total = 0
        for layer in self.layers:
            heights = Counter(stop - start for start, stop in pairwise(self.stripes(layer.output.tensor).starts))
            for pass_, passes in (0, self.passes - 1), (self.passes - 1, 1):
                for rows, count in heights.items() if passes else ():
                    busy, instructions = layer.work(self.machine, rows, len(self.channels(layer, pass_)))
                    total += passes * count * (busy + instructions * ISSUE_CYCLES)
        return total
