"""Turns a schedule into operations, in an order that is right if each finishes before the next starts.

It runs twice. The first time, with every buffer at address 0, it learns the buffers' lifetimes.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from pocketgraph.delegates.npu import isa
from pocketgraph.delegates.npu.compiler.cascade import Stream
from pocketgraph.delegates.npu.compiler.cuts import Resident, Schedule
from pocketgraph.delegates.npu.compiler.groups import Group
from pocketgraph.delegates.npu.compiler.network import Layer, Network, Operand, Read, Storage, Tile
from pocketgraph.delegates.npu.executable import Claim, Role
from pocketgraph.delegates.npu.machine import Machine, aligned
from pocketgraph.delegates.npu.view import View, dense_strides

_WEIGHT_BURST_CYCLES = 1024  # Long loads are split, so that a prefetch cannot keep feature maps off the bus.


@dataclass(eq=False)
class Buffer:
    """`start` and `end` are positions among the operations."""

    role: Role
    size: int
    address: int
    start: int = -1
    end: int = -1


@dataclass(frozen=True)
class Draft:
    operations: list[isa.Operation]
    claims: list[Claim]
    buffers: list[Buffer]
    dram_uses: dict[Storage, tuple[int, int]]
    """From the first transfer of each tensor to after the last."""


def emit(
    network: Network,
    machine: Machine,
    schedule: Schedule,
    sram: Sequence[int] = (),
    dram: Mapping[Storage, int] | None = None,
) -> Draft:
    """`sram` has an address for each buffer of an earlier draft of the same schedule."""
    emitter = _Emitter(network, machine, iter(sram), dram or {})
    for tensor in network.inputs:
        if tensor in schedule.loaded:
            emitter.load_resident(tensor)
    for group, resident in schedule.steps:
        _GroupEmitter(emitter, group, resident).run()
    return emitter.draft


class _Emitter:
    def __init__(
        self,
        network: Network,
        machine: Machine,
        sram: Iterator[int],
        dram: Mapping[Storage, int],
    ) -> None:
        self.network, self.machine = network, machine
        self._sram, self._dram = sram, dram
        self.draft = Draft([], [], [], {})
        self.resident: dict[Storage, Buffer] = {}

    def buffer(self, role: Role, size: int) -> Buffer:
        self.draft.buffers.append(Buffer(role, aligned(size), next(self._sram, 0)))
        return self.draft.buffers[-1]

    def add(self, operation: isa.Operation, layer: Layer, *buffers: Buffer) -> None:
        position = len(self.draft.operations)
        self.draft.operations.append(replace(operation, node=self.network.positions[layer.node]))
        for buffer in buffers:
            buffer.start, buffer.end = position if buffer.start < 0 else buffer.start, position + 1

    def in_dram(self, operand: Operand) -> View:
        """Its view, for the next operation."""
        position, uses = len(self.draft.operations), self.draft.dram_uses
        uses[operand.tensor] = uses.get(operand.tensor, (position,))[0], position + 1
        return operand.at(self._dram.get(operand.tensor, 0))

    def load_resident(self, tensor: Storage) -> None:
        buffer = self.resident[tensor] = self.buffer(Role.LOADED, tensor.nbytes)
        flat, reader = Operand.dense(tensor, (1, 1, tensor.size)), self.network.layers[self.network.readers[tensor][0]]
        self.add(isa.Load(flat.at(buffer.address), self.in_dram(flat)), reader, buffer)


class _GroupEmitter:
    def __init__(self, emitter: _Emitter, group: Group, resident: Resident) -> None:
        self.out, self.group = emitter, group
        for layer in group.layers:
            if (made := layer.output.tensor) in resident:
                emitter.resident[made] = emitter.buffer(Role.MADE, made.nbytes)
        self.rings = {
            stream: emitter.buffer(Role.MADE if isinstance(stream, Storage) else Role.LOADED, ring.nbytes)
            for stream, ring in group.rings.items()
            if ring.operand.tensor not in emitter.resident
        }
        self.parameters: dict[Read, tuple[Buffer, View]] = {}
        self.pass_ = 0

    def run(self) -> None:
        group = self.group
        first_reads: dict[Operand, tuple[Layer, Read]] = {}
        for layer in group.layers:
            for read in layer.features:
                if read.operand in self.rings and group.stream(read) is read.operand:
                    first_reads.setdefault(read.operand, (layer, read))
        loads = [
            (tick, partial(self._load, *use, rows)) for o, use in first_reads.items() for tick, rows in group.stripes(o)
        ]
        tiles = [
            (tick, partial(self._compute, layer, rows))
            for layer in group.layers
            for tick, rows in group.stripes(layer.output.tensor)
        ]
        actions = sorted(loads + tiles, key=lambda action: action[0])
        for pass_ in range(group.passes):
            self.pass_ = pass_
            self.parameters = {read: kept for read, kept in self.parameters.items() if not group.is_sliced(read)}
            for _, action in actions:
                action()

    def _sliced(self, layer: Layer, read: Read, view: View) -> View:
        return read.channels(view, self.group.channels(layer, self.pass_), layer.channels)

    def _locate(self, layer: Layer, read: Read, stream: Stream, start: int, stop: int) -> tuple[Buffer, View]:
        """Where some rows of an operand are in SRAM, in this pass's channels."""
        operand = read.operand
        if stream not in self.rings:
            buffer = self.out.resident[operand.tensor]
            return buffer, self._sliced(layer, read, operand.at(buffer.address)).part(0, start, stop)
        buffer, ring = self.rings[stream], self.group.rings[stream]
        held, element = ring.operand, operand.tensor.element
        strides = dense_strides(held.shape, element.size)
        if isinstance(stream, Storage) and operand.tensor is not layer.output.tensor:  # Made earlier in the cascade.
            row = operand.first_row_in(held)
            view = operand.at(buffer.address)
            if row is None:
                return buffer, view.part(0, start, stop)
            view = replace(view, address=view.address - row * strides[0], strides=(strides[0], *view.strides[1:]))
        elif ring.sliced:
            view, row = View(buffer.address, element, self._sliced(layer, read, operand.at(0)).shape, strides), 0
        else:
            view, row = self._sliced(layer, read, View(buffer.address, element, held.shape, strides)), 0
        first = (self.pass_ % ring.sweeps * held.shape[0] + row + start) % ring.rows
        if first + stop - start <= ring.rows:
            return buffer, view.part(0, first, first + stop - start)
        return buffer, replace(view.part(0, 0, stop - start), ring=ring.rows, first=first)

    def _load(self, layer: Layer, read: Read, rows: range) -> None:
        ring = self.group.rings[read.operand]
        if self.pass_ < ring.sweeps:
            read = read if ring.sliced else Read(read.operand)
            buffer, target = self._locate(layer, read, read.operand, rows.start, rows.stop)
            source = self._sliced(layer, read, self.out.in_dram(read.operand)).part(0, rows.start, rows.stop)
            self.out.add(isa.Load(target, source), layer, buffer)

    def _load_parameters(self, layer: Layer) -> None:
        """Those that last the whole group share one buffer, and those of this pass another."""
        missing = [read for read in layer.parameters if read not in self.parameters]
        for sliced in False, True:
            views = {r: self._sliced(layer, r, r.operand.at(0)) for r in missing if self.group.is_sliced(r) == sliced}
            if not views:
                continue
            buffer = self.out.buffer(Role.WEIGHTS, sum(aligned(view.nbytes) for view in views.values()))
            address = buffer.address
            for read, view in views.items():
                target = View(address, view.element, view.shape, dense_strides(view.shape, view.element.size))
                self.parameters[read] = buffer, target
                address += aligned(view.nbytes)
                step = max(_WEIGHT_BURST_CYCLES * self.out.machine.dram_bytes_per_cycle // target.strides[0], 1)
                for start in range(0, view.shape[0], step):
                    stop = min(start + step, view.shape[0])
                    source = self._sliced(layer, read, self.out.in_dram(read.operand)).part(0, start, stop)
                    self.out.add(isa.LoadWeights(target.part(0, start, stop), source), layer, buffer)

    def _compute(self, layer: Layer, rows: range) -> None:
        self._load_parameters(layer)
        places = {
            name: self.parameters[read]
            if read.rows is None
            else self._locate(layer, read, self.group.stream(read), *read.row_range(rows))
            for name, read in layer.reads.items()
        }
        made, written = layer.output.tensor, Read(layer.output, sliced_axis=2)
        buffer, target = self._locate(layer, written, made, rows.start, rows.stop)
        channels = self.group.channels(layer, self.pass_)
        claim = Claim(self.out.network.makers[made], (rows.start, rows.stop), (channels.start, channels.stop), target)
        self.out.draft.claims.append(claim)
        for operation in layer.instructions(Tile(rows, target, {name: view for name, (_, view) in places.items()})):
            self.out.add(operation, layer, buffer, *(source for source, _ in places.values()))
        if made in self.group.stored_anyway or (made in self.rings and not self.group.is_inner(made)):
            destination = self._sliced(layer, written, self.out.in_dram(layer.output)).part(0, rows.start, rows.stop)
            self.out.add(isa.Store(destination, target), layer, buffer)
