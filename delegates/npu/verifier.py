"""Proves that a stream computes its network, for every input, without running it.

Give every byte of every tensor a number, its *name*. The verifier follows the stream with names in place of data.
A transfer moves names. A tile claims to make a box of a layer's output: its instructions must be the ones that the
lowering gives for that box, and must find the right names in what they read. Its target then takes the names of that
box. At the end each output must hold its own names. So it makes no difference how often, or where, a part is computed.

It trusts the lowering, and nothing of the scheduler, the addresses or the file. That the engines keep to the stream's
order wherever it matters is for `simulator.traps`, which it calls.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate, islice
from typing import Any

import numpy as np

from pocketgraph.delegates.npu.compiler.network import MOST_REPEATS, Layer, Network, Storage
from pocketgraph.delegates.npu.executable import Claim, Contents, Executable, Segment
from pocketgraph.delegates.npu.isa import DecodeWeights, LoadRows, Operation, Store, Transfer
from pocketgraph.delegates.npu.machine import aligned
from pocketgraph.delegates.npu.simulator.traps import check_form, check_order, check_view, segment_of
from pocketgraph.delegates.npu.view import Piece, View, pieces
from pocketgraph.schema.errors import Error, require
from pocketgraph.schema.types import Array


def verify(executable: Executable, network: Network) -> None:
    """`Error` unless the stream is legal, safe and right. Its memory and work are bounded before any is spent."""
    footprint = check_form(executable)
    _check_segments(executable, network)
    _check_notes(executable, network)
    _check_size(executable, network, footprint.sram_peak_bytes)
    check_order(executable, footprint)
    _Follower(executable, network, footprint.sram_peak_bytes).run()


def _check_segments(executable: Executable, network: Network) -> None:
    end, most_spill = 0, 2 * sum(aligned(tensor.nbytes) for tensor in network.makers)  # Some may be made twice.
    read = Counter(read.operand.tensor for layer in network.layers for read in layer.reads.values())
    unpacked = {tensor: 2 * MOST_REPEATS * count * tensor.size for tensor, count in read.items()}
    for segment in executable.segments:
        known, packing = network.in_dram(segment.contents), segment.packing
        if segment.contents is Contents.SPILL:
            fits = segment.index == 0 and segment.size <= most_spill and packing is None
        elif not 0 <= segment.index < len(known):
            fits = False
        elif packing is None:
            fits = segment.size == known[segment.index].nbytes
        else:
            tensor = known[segment.index]
            fits = segment.contents is Contents.WEIGHT and tensor.element.size == 1 and packing.codec.is_legal
            fits = fits and 0 <= packing.start < packing.stop <= min(tensor.size, packing.start + unpacked[tensor])
            fits = fits and segment.size == tensor.packed_bytes(packing)
            unpacked[tensor] = unpacked.get(tensor, 0) - (packing.stop - packing.start)
        if not fits or segment.address != aligned(end):
            raise Error(f"the segment at {segment.address:#x} is not the graph's")
        end = segment.address + segment.size
    named = [(segment.contents, segment.index) for segment in executable.segments if segment.packing is None]
    require(len(set(named)) == len(named), "a segment is there twice")
    require({(Contents.OUTPUT, i) for i in range(len(network.outputs))} <= set(named), "an output has no segment")


def _check_notes(executable: Executable, network: Network) -> None:
    """What only listings and pictures read."""
    operations = executable.operations
    nodes = {operation.node for operation in operations}
    require(nodes <= set(range(len(network.nodes))), "it names a node that is not there")
    for buffer in executable.allocations:
        inside = 0 <= buffer.address < buffer.address + buffer.size <= executable.machine.sram_bytes
        require(inside and 0 <= buffer.first <= buffer.last < len(operations), "its map of SRAM is out of range")
    require(all(0 <= g.first <= g.last < len(operations) for g in executable.groups), "its groups are out of range")


def _check_size(executable: Executable, network: Network, sram_peak_bytes: int) -> None:
    """An element is made a few times at most. A sweep moves a layer's operands once, and a tile its weights."""
    made, tiles, sweeps = [0] * len(network.layers), [0] * len(network.layers), [0] * len(network.layers)
    for claim in executable.claims:
        if not 0 <= claim.layer < len(network.layers) or not network.layers[claim.layer].can_make(claim.box):
            raise Error("a tile is not a part of any layer")
        made[claim.layer] += math.prod(stop - start for start, stop in claim.box)
        tiles[claim.layer] += 1
        sweeps[claim.layer] += claim.box[0][0] == 0
    most = sum(aligned(tensor.nbytes) for tensor in network.inputs)
    for index, layer in enumerate(network.layers):
        if made[index] > 2 * MOST_REPEATS * layer.output.tensor.size:
            raise Error(f"it computes parts of {layer.node} too often")
        features = 2 * aligned(layer.output.nbytes) + sum(aligned(read.operand.nbytes) for read in layer.features)
        most += sweeps[index] * features + tiles[index] * 2 * layer.parameter_bytes
    moved = sum(
        max(each.dram_bytes, each.target.nbytes) for each in executable.operations if isinstance(each, Transfer)
    )
    held = sram_peak_bytes // 2  # The rest may be gaps between buffers.
    require(max(moved, held) <= most, "it moves or holds more bytes than the graph has use for")


class _Memory:
    """The names of a memory's bytes, each kept as its *offset*: the name less the byte's own address.

    A run of bytes that lie as they do in their tensor then all have one offset, which is quick to write and to check.
    """

    def __init__(self, address: int, size: int, dtype: np.dtype[Any]) -> None:
        self._address, self.size = address, size
        self._offsets = np.full(size, np.iinfo(dtype).min, dtype)

    def write(self, view: View, names: View) -> None:
        for cells, offsets in self._match(view, names):
            cells[...] = offsets

    def holds(self, view: View, names: View) -> bool:
        wrong = 0
        for cells, offsets in self._match(view, names):
            wrong += int(np.count_nonzero(cells != offsets))
        return not wrong

    def copy(self, target: View, source: View, origin: _Memory) -> None:
        """From a view of the same shape in `origin`."""
        parts = pieces(source)
        for piece, rows in zip(parts, _rows_of(target, parts), strict=True):
            for to, moved in zip(pieces(rows), _rows_of(piece.view, pieces(rows)), strict=True):
                held = moved.bytes_in(origin._offsets, origin._address)
                to.view.bytes_in(self._offsets, self._address)[...] = held + self._differences(to.view, moved)

    def _match(self, view: View, names: View) -> list[tuple[Array, Array | int]]:
        """The entries of each piece of `view`, and the offsets that give them these names."""
        parts = pieces(view)
        if len(parts) != 1:
            pairs = zip(parts, _rows_of(names, parts), strict=True)
            return [matched for piece, rows in pairs for matched in self._match(piece.view, rows)]
        view, low, high, is_dense = parts[0]
        offsets = self._differences(view, names)
        if is_dense and isinstance(offsets, int):
            return [(self._offsets[low - self._address : high - self._address], offsets)]
        return [(view.bytes_in(self._offsets, self._address), offsets)]

    def _differences(self, view: View, other: View) -> Array | int:
        """Each byte's address in `other` less that in `view`, with no axis along which that stays the same."""
        found: Array | int = other.address - view.address
        if view.strides != other.strides:
            for axis, size in enumerate(view.shape):
                if size > 1 and (step := other.strides[axis] - view.strides[axis]):
                    found = found + np.arange(0, size * step, step, dtype=self._offsets.dtype).reshape(_ALONG[axis])
        return found


_ALONG = (-1, 1, 1, 1), (-1, 1, 1), (-1, 1)


def _rows_of(view: View, parts: tuple[Piece, ...]) -> tuple[View, ...]:
    """`view`, cut into rows as `parts` are."""
    if len(parts) < 2:
        return (view,) * len(parts)
    cut = parts[0].view.shape[0]
    return view.part(0, 0, cut), view.part(0, cut, view.shape[0])


class _Follower:
    """A byte's name is its address in a memory that holds every tensor whole."""

    def __init__(self, executable: Executable, network: Network, sram_bytes: int) -> None:
        self._executable, self._network = executable, network
        tensors = [*network.inputs, *network.weights, *network.tables, *network.makers]
        *bases, end = accumulate((tensor.nbytes for tensor in tensors), initial=0)
        self._bases = dict(zip(tensors, bases, strict=True))
        dtype = np.dtype(np.int32 if max(end, sram_bytes, executable.dram_bytes) < 1 << 29 else np.int64)
        self._sram = _Memory(0, sram_bytes, dtype)
        self._dram = {s.address: _Memory(s.address, s.size, dtype) for s in executable.segments if s.contents.writable}
        self._named = [layer.views_at(self._bases) for layer in network.layers]

    def run(self) -> None:
        operations, claims = iter(self._executable.operations), iter(self._executable.claims)
        for operation in operations:
            if isinstance(operation, Transfer) and not isinstance(operation, LoadRows):
                self._transfer(operation)
            elif (claim := next(claims, None)) is not None:
                self._tile(claim, operation, operations)
            else:
                raise Error("an instruction belongs to no tile")
        require(next(claims, None) is None, "a tile has no instructions")
        for segment in self._executable.segments:
            if segment.contents is Contents.OUTPUT:
                tensor = self._tensor(segment)
                flat = View.dense(segment.address, tensor.element, (1, 1, tensor.size))
                right = self._dram[segment.address].holds(flat, self._names(segment, flat))
                require(right, f"output {segment.index} is not what the graph computes")

    def _tensor(self, segment: Segment) -> Storage:
        return self._network.in_dram(segment.contents)[segment.index]

    def _names(self, segment: Segment, view: View) -> View:
        """Those of a view of a segment that holds its tensor as it is."""
        return View(view.address - segment.address + self._bases[self._tensor(segment)], *view[1:])

    def _transfer(self, transfer: Transfer) -> None:
        segment, source, target = segment_of(self._executable, transfer.dram), transfer.source, transfer.target
        packing = segment.packing
        if isinstance(transfer, DecodeWeights):
            if not packing or (packing.codec, packing.size, segment.size) != (transfer.codec, target.size, source.size):
                raise Error("a decode_weights does not match its segment")
            self._sram.write(target, View(self._bases[self._tensor(segment)] + packing.start, *target[1:4]))
        elif packing is not None:
            raise Error("packed weights are loaded without the decoder")
        elif isinstance(transfer, Store):
            self._dram[segment.address].copy(target, source, self._sram)
        elif segment.contents.writable:
            self._sram.copy(target, source, self._dram[segment.address])
        else:
            self._sram.write(target, self._names(segment, source))

    def _tile(self, claim: Claim, first: Operation, following: Iterator[Operation]) -> None:
        layer, target = self._network.layers[claim.layer], claim.target
        whole_output, whole_reads = self._named[claim.layer]
        names = whole_output.box(claim.box)
        touches = [] if target == first.target else check_view(self._executable, target, written=True, in_dram=False)
        if target[1:3] != names[1:3] or any(piece.high > self._sram.size for piece, _, _ in touches):
            raise Error(f"a tile of {layer.node} has the wrong target")
        expected = layer.instructions(layer.tile(claim.box, target, whole_reads))
        found = [first, *islice(following, len(expected) - 1)]
        if list(map(type, found)) != list(map(type, expected)):
            raise Error(f"a tile of {layer.node} has other instructions")
        reads = [read for ours, model in zip(found, expected, strict=True) for read in self._reads(layer, ours, model)]
        # Reads are checked after the write, so that a tile which overwrites its own input is found out. Only a layer
        # that works in place may read the very elements that it writes.
        in_place = [read for read in reads if layer.in_place and read[1]._replace(element=target.element) == target]
        self._check_reads(layer, in_place)
        self._sram.write(target, names)
        self._check_reads(layer, [read for read in reads if read not in in_place])

    def _check_reads(self, layer: Layer, reads: list[tuple[str, View, View]]) -> None:
        for field, view, names in reads:
            if not self._sram.holds(view, names):
                raise Error(f"a tile of {layer.node} has the wrong {field}")

    def _reads(self, layer: Layer, operation: Operation, model: Operation) -> list[tuple[str, View, View]]:
        """The views of SRAM that it reads, each with the names that `model` reads. All else must be equal."""
        reads, wanted = [], vars(model)
        for field, ours in vars(operation).items():
            theirs = wanted[field]
            if type(ours) is not View or type(theirs) is not View or field == "target":
                same = ours == theirs or field == "node"
            elif isinstance(operation, LoadRows) and field == "source":
                segment = segment_of(self._executable, ours)
                same = (
                    segment.contents is Contents.WEIGHT and not segment.packing and self._names(segment, ours) == theirs
                )
            else:
                same = ours[1:3] == theirs[1:3]
                reads.append((field, ours, theirs))
            if not same:
                raise Error(f"a {operation.mnemonic} for {layer.node} has the wrong {field}")
        return reads
