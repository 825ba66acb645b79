"""Turns a schedule into operations, in an order that is right if each finishes before the next starts.

It runs twice. The first time, with every buffer at address 0, it learns the buffers' lifetimes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import cycle, product
from typing import TypeAlias

from pocketgraph.delegates.npu import isa
from pocketgraph.delegates.npu.compiler.cascade import Stream, tensor_of
from pocketgraph.delegates.npu.compiler.cuts import Move, Schedule, Step
from pocketgraph.delegates.npu.compiler.groups import chosen
from pocketgraph.delegates.npu.compiler.network import Kind, Layer, Network, Operand, Read, Storage, Tile
from pocketgraph.delegates.npu.compiler.settings import Settings
from pocketgraph.delegates.npu.executable import Claim, GroupNote, Packing, Role
from pocketgraph.delegates.npu.isa.base import NO_NODE
from pocketgraph.delegates.npu.machine import Machine, aligned
from pocketgraph.delegates.npu.view import Box, Element, Pair, View, dense_strides, pieces, whole

_WEIGHT_BURST_CYCLES = 2048  # Long loads are split, so that a prefetch cannot keep feature maps off the bus.

Stored: TypeAlias = tuple[Storage, Packing | None]
"""What has a place in DRAM: a tensor as it is, or a packed run of one."""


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
    operations: list[isa.Operation] = field(default_factory=list)
    claims: list[Claim] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    groups: list[GroupNote] = field(default_factory=list)
    dram_uses: dict[Stored, tuple[int, int, int]] = field(default_factory=dict)
    """From the first transfer to after the last, and the bytes."""


def emit(
    network: Network,
    machine: Machine,
    settings: Settings,
    schedule: Schedule,
    sram: Sequence[int] = (),
    dram: Mapping[Stored, int] | None = None,
) -> Draft:
    """`network` is as it was lowered. `sram` has an address for each buffer of an earlier draft of the schedule."""
    emitter = _Emitter(network, machine, settings, iter(sram), dram or {})
    for step in schedule:
        if isinstance(step, Step):
            _GroupEmitter(emitter, step).run()
        else:
            emitter.move(step)
    return emitter.draft


class _Emitter:
    def __init__(
        self, network: Network, machine: Machine, settings: Settings, sram: Iterator[int], dram: Mapping[Stored, int]
    ) -> None:
        self.network, self._machine, self._settings = network, machine, settings
        self._sram, self._dram = sram, dram
        self.draft = Draft()
        self.resident: dict[Storage, Buffer] = {}
        self.users = {read.operand.tensor: layer for layer in network.layers[::-1] for read in layer.features}
        """A layer to name for the move of each feature map: its first reader, or later its maker."""

    def buffer(self, role: Role, size: int) -> Buffer:
        self.draft.buffers.append(Buffer(role, aligned(size), next(self._sram, 0)))
        return self.draft.buffers[-1]

    def add(self, operation: isa.Operation, layer: Layer, *buffers: Buffer) -> None:
        position = len(self.draft.operations)
        if operation.node == NO_NODE:
            operation = replace(operation, node=self.network.positions[layer.node])
        self.draft.operations.append(operation)
        for buffer in buffers:
            buffer.start, buffer.end = position if buffer.start < 0 else buffer.start, position + 1

    def in_dram(self, operand: Operand) -> View:
        """Its view, for the next operation."""
        return operand.at(self._use((operand.tensor, None), operand.tensor.nbytes))

    def _use(self, stored: Stored, size: int) -> int:
        position, uses = len(self.draft.operations), self.draft.dram_uses
        uses[stored] = uses.get(stored, (position,))[0], position + 1, size
        return self._dram.get(stored, 0)

    def move(self, move: Move) -> None:
        for tensor in move.loaded + move.evicted:
            flat, layer = Operand.dense(tensor, (1, 1, tensor.size)), self.users[tensor]
            if tensor in move.loaded:
                buffer = self.resident[tensor] = self.buffer(Role.LOADED, tensor.nbytes)
                self.add(isa.Load(flat.at(buffer.address), self.in_dram(flat)), layer, buffer)
            elif (buffer := self.resident.pop(tensor)) and (tensor, None) not in self.draft.dram_uses:
                self.add(isa.Store(self.in_dram(flat), flat.at(buffer.address)), layer, buffer)

    def load_parameter(self, layer: Layer, read: Read, box: Box, target: View, buffer: Buffer) -> None:
        tensor, part = read.operand.tensor, read.operand.at(0).box(box)
        if not pieces(part)[0].is_dense:
            self.add(isa.LoadWeights(target, self.in_dram(read.operand).box(box)), layer, buffer)
            return
        codec = tensor.codec(self._settings.compress_weights) if read.kind is Kind.WEIGHTS else None
        element, first = tensor.element, part.address // tensor.element.size
        step = max(_WEIGHT_BURST_CYCLES * self._machine.dram_bytes_per_cycle // element.size, 1)
        for start in range(0, part.size, step):
            count = min(step, part.size - start)
            run = View.dense(target.address + start * element.size, element, (1, 1, count))
            if codec:
                packing = Packing(first + start, first + start + count, codec)
                size = tensor.packed_bytes(packing)
                source = View.dense(self._use((tensor, packing), size), Element.UINT8, (1, 1, size))
                self.add(isa.DecodeWeights(run, source, codec), layer, buffer)
            else:
                flat = Operand(tensor, run.shape, dense_strides(run.shape, 1), first + start)
                self.add(isa.LoadWeights(run, self.in_dram(flat)), layer, buffer)


@dataclass(frozen=True)
class _Ring:
    """A stream's rolling buffer, in the tiling that was chosen."""

    buffer: Buffer
    operand: Operand
    rows: int
    strides: tuple[int, int, int]
    sweeps: int


class _GroupEmitter:
    def __init__(self, emitter: _Emitter, step: Step) -> None:
        self.out, self.group, self.tiling = emitter, step.group, step.tiling
        group, tiling, overwritten = step.group, step.tiling, step.group.overwrites(step.tiling, step.donors)
        for made in (layer.output.tensor for layer in group.layers):
            if made in overwritten:
                emitter.resident[made] = emitter.resident[overwritten[made]]
            elif made in step.resident:
                emitter.resident[made] = emitter.buffer(Role.SCORES if made.is_scores else Role.MADE, made.nbytes)
        self.sweeps = {stream: ring.sweep for stream, ring in (group.inner | group.edges).items()}
        self.sweeps |= {tensor: group.cascades.made(tensor) for tensor in group.hosts}
        self.rings: dict[Stream, _Ring] = {}
        for stream, ring in (group.inner | group.edges).items():
            if (tensor := tensor_of(stream)) not in emitter.resident:
                role = Role.ROLLING if isinstance(stream, Storage) else Role.LOADED
                buffer = emitter.buffer(Role.SCORES if tensor.is_scores else role, chosen(ring.nbytes, tiling))
                row = 1, int(ring.sweep.columns.widest[tiling.strips]), int(ring.sweep.channels.widest[tiling.slices])
                strides, sweeps = dense_strides(row, tensor.element.size), chosen(ring.sweeps, tiling)
                operand = group.cascades.operand(stream)
                self.rings[stream] = _Ring(buffer, operand, chosen(ring.rows, tiling), strides, sweeps)
        self.parameters: dict[Read, tuple[Box, Buffer, View]] = {}
        largest = chosen(group.sums.largest_weight_bytes, tiling) * tiling.streamed
        self.slots = cycle([emitter.buffer(Role.WEIGHTS, largest) for _ in range(1 + tiling.buffered) if largest])
        """Where the tiles of a group that streams its weights put them, in turn."""
        self.pass_ = 0
        self.spans: dict[Stream, tuple[Pair, Pair]] = {}
        """The columns and channels of each stream in this pass."""

    def run(self) -> None:
        group, tiling, draft = self.group, self.tiling, self.out.draft
        cuts, first = group.cascades.cuts, len(draft.operations)
        strips, slices = int(cuts.strips.counts[tiling.strips]), int(cuts.slices.counts[tiling.slices])
        actions = self._actions(int(cuts.tick_lengths[tiling.ticks]))
        for pass_, (slice_, strip) in enumerate(product(range(slices), range(strips))):
            self.pass_ = pass_
            for stream, sweep in self.sweeps.items():
                self.spans[stream] = (
                    sweep.columns.part(tiling.strips, strip),
                    sweep.channels.part(tiling.slices, slice_),
                )
            for action in actions:
                action()
        repeats = any(layer.repeats for layer in group.layers)
        last = len(draft.operations) - 1
        draft.groups.append(GroupNote(first, last, len(group.layers), strips, slices, bool(tiling.streamed), repeats))

    def _actions(self, tick_length: int) -> list[Callable[[], None]]:
        """Those of one sweep. In each tick the loads come first, and then the layers in order."""
        first_readers: dict[Stream, Layer] = {}
        for layer in self.group.layers:
            for read in layer.features:
                if read.operand in self.rings and self.group.stream(read) is read.operand:
                    first_readers.setdefault(read.operand, layer)
        actions = [
            (tick, partial(self._load, layer, stream, rows))
            for stream, layer in first_readers.items()
            for tick, rows in self.sweeps[stream].stripes(tick_length)
        ]
        actions += [
            (tick, partial(self._compute, layer, rows))
            for layer in self.group.layers
            for tick, rows in self.sweeps[layer.output.tensor].stripes(tick_length)
        ]
        return [action for _, action in sorted(actions, key=lambda action: action[0])]

    def _locate(self, operand: Operand, stream: Stream, box: Box) -> tuple[Buffer, View]:
        """Where a box of an operand is in SRAM."""
        if isinstance(stream, Storage) and (host := self.group.hosts.get(stream)):
            buffer, view = self._locate(self.group.cascades.operand(host), host, box)
            return buffer, view._replace(element=stream.element)
        if (ring := self.rings.get(stream)) is None:
            buffer = self.out.resident[operand.tensor]
            return buffer, operand.at(buffer.address).box(box)
        held, element, ((left, _), (front, _)) = ring.operand, operand.tensor.element, self.spans[stream]
        row, address, strides = 0, ring.buffer.address - left * ring.strides[1] - front * element.size, ring.strides
        if operand != held:  # Along an axis that it does not share, the ring has all of the tensor, as DRAM would.
            own = operand.at(address)
            if not operand.rolls_in(held):
                return ring.buffer, own.box(box)
            row, within = divmod(operand.offset, held.strides[0])
            address += within * element.size
            strides = strides[0], strides[1] if operand.has_pixels_of(held) else own.strides[1], own.strides[2]
        top, bottom = box[0]
        first = (self.pass_ % ring.sweeps * held.shape[0] + row + top) % ring.rows
        view = View(address, element, operand.shape, strides)
        if first + bottom - top <= ring.rows:
            return ring.buffer, view.box(((first, first + bottom - top), box[1], box[2]))
        return ring.buffer, view.box(((0, bottom - top), box[1], box[2]))._replace(ring=ring.rows, first=first)

    def _load(self, layer: Layer, stream: Stream, rows: Pair) -> None:
        ring, box = self.rings[stream], (rows, *self.spans[stream])
        buffer, target = self._locate(ring.operand, stream, box)
        if self.pass_ < ring.sweeps and target.size:
            self.out.add(isa.Load(target, self.out.in_dram(ring.operand).box(box)), layer, buffer)

    def _load_parameters(self, layer: Layer, box: Box) -> None:
        """Those that last the whole group share one buffer, and those of this slice another."""
        streamed, lasting, passing = self.tiling.streamed, dict[Read, Box](), dict[Read, Box]()
        for read in layer.parameters:
            part = read.box(box)
            if streamed or read not in self.parameters or self.parameters[read][0] != part:
                (lasting if part == whole(read.operand.shape) and not streamed else passing)[read] = part
        for parts in filter(None, (lasting, passing)):
            shapes = {read: read.operand.at(0).box(part) for read, part in parts.items()}
            size = sum(aligned(view.nbytes) for view in shapes.values())
            buffer = next(self.slots) if streamed else self.out.buffer(Role.WEIGHTS, max(size, 1))
            address = buffer.address
            for read, part in parts.items():
                target = View.dense(address, shapes[read].element, shapes[read].shape)
                self.parameters[read] = part, buffer, target
                address += aligned(target.nbytes)
                if target.size:
                    self.out.load_parameter(layer, read, part, target, buffer)

    def _compute(self, layer: Layer, rows: Pair) -> None:
        out, made = self.out, layer.output.tensor
        box = (rows, *self.spans[made])
        out.users[made] = layer
        self._load_parameters(layer, box)
        buffer, target = self._locate(layer.output, made, box)
        views, buffers = {}, [buffer]
        for name, read in layer.reads.items():
            if read.kind is Kind.REMOTE:
                views[name] = out.in_dram(read.operand).box(read.box(box))
                continue
            if read.kind is Kind.FEATURE:
                source, views[name] = self._locate(read.operand, self.group.stream(read), read.box(box))
            else:
                _, source, views[name] = self.parameters[read]
            buffers.append(source)
        out.draft.claims.append(Claim(out.network.makers[(layer.repeats or layer).output.tensor], box, target))
        for operation in layer.instructions(Tile(box, target, views)):
            out.add(operation, layer, *buffers)
        if made in out.network.outputs or (made in self.rings and made in self.group.edges):
            out.add(isa.Store(out.in_dram(layer.output).box(box), target), layer, buffer)
