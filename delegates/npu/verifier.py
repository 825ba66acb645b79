"""Proves that a stream computes its network, for every input, without running it.

Give every byte of every tensor a number, its *name*. The verifier follows the stream with names in place of data.
A transfer moves names. A tile claims to make some rows and channels of a layer: its instructions must be the ones that
the lowering gives for that part, and must find the right names in what they read. Its target then takes the names of
that part. At the end each output must hold its own names.

It trusts the lowering, and nothing of the scheduler, the addresses or the file. That the engines keep to the stream's
order wherever it matters is for `simulator.traps` to check.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import fields, replace
from itertools import accumulate, islice
from typing import Any

import numpy as np

from pocketgraph.delegates.npu.compiler.network import Layer, Network, Storage
from pocketgraph.delegates.npu.executable import Claim, Contents, Executable, Segment
from pocketgraph.delegates.npu.isa import Operation, Store, Transfer
from pocketgraph.delegates.npu.machine import ALIGNMENT, aligned
from pocketgraph.delegates.npu.simulator.traps import check_form, check_view, segment_of, sram_peak_bytes
from pocketgraph.delegates.npu.view import View
from pocketgraph.schema.errors import Error, require
from pocketgraph.schema.types import Array


def verify(executable: Executable, network: Network) -> None:
    """`Error` unless the stream is legal and right. Its memory and work are bounded before any is spent."""
    check_form(executable)
    _check_segments(executable, network)
    _check_notes(executable, network)
    _check_size(executable, network)
    _Follower(executable, network).run()


def _check_segments(executable: Executable, network: Network) -> None:
    end, most_spill = 0, sum(aligned(tensor.nbytes) for tensor in network.makers)
    for segment in executable.segments:
        if segment.contents is Contents.SPILL:
            fits = segment.index == 0 and segment.size <= most_spill
        else:
            known = network.in_dram(segment.contents)
            fits = 0 <= segment.index < len(known) and segment.size == known[segment.index].nbytes
        require(fits and segment.address == aligned(end), f"the segment at {segment.address:#x} is not the graph's")
        end = segment.address + segment.size
    named = {(segment.contents, segment.index) for segment in executable.segments}
    require(len(named) == len(executable.segments), "a segment is there twice")
    require(all((Contents.OUTPUT, index) in named for index in range(len(network.outputs))), "an output has no segment")


def _check_notes(executable: Executable, network: Network) -> None:
    """What only listings and pictures read."""
    operations = executable.operations
    require(
        all(0 <= operation.node < len(network.nodes) for operation in operations), "it names a node that is not there"
    )
    for buffer in executable.allocations:
        inside = 0 <= buffer.address < buffer.address + buffer.size <= executable.machine.sram_bytes
        require(inside and 0 <= buffer.first <= buffer.last < len(operations), "its map of SRAM is out of range")


def _check_size(executable: Executable, network: Network) -> None:
    """No element is made twice, and each slice of a layer moves what it reads and writes at most once."""
    made, slices = Counter[int](), set()
    for claim in executable.claims:
        require(0 <= claim.layer < len(network.layers), "a tile names a layer that is not there")
        layer, rows, channels = network.layers[claim.layer], range(*claim.rows), range(*claim.channels)
        require(layer.can_make(rows, channels), f"a tile is not a part of {layer.node}")
        made[claim.layer] += len(rows) * len(channels)
        require(made[claim.layer] <= layer.rows * layer.channels, f"it computes a part of {layer.node} twice")
        slices.add((layer, channels))
    most = sum(aligned(tensor.nbytes) for tensor in network.inputs)
    for layer, channels in slices:
        most += aligned(layer.output.nbytes) + sum(aligned(read.operand.nbytes) for read in layer.features)
        most += sum(read.channels(read.operand.at(0), channels, layer.channels).nbytes for read in layer.parameters)
        most += ALIGNMENT * len(layer.parameters)
    moved = sum(operation.dram.nbytes for operation in executable.operations if isinstance(operation, Transfer))
    held = sram_peak_bytes(executable) // 2  # The rest may be gaps between buffers.
    require(max(moved, held) <= most, "it moves or holds more bytes than the graph has use for")


class _Follower:
    """A byte's name is its address in a memory that holds every tensor whole. 0 is no name."""

    def __init__(self, executable: Executable, network: Network) -> None:
        self._executable, self._network = executable, network
        tensors = [*network.inputs, *network.weights, *network.tables, *network.makers]
        *bases, end = accumulate((tensor.nbytes for tensor in tensors), initial=1)
        self._bases = dict(zip(tensors, bases, strict=True))
        self._type: np.dtype[Any] = np.dtype(np.int32 if end < 1 << 31 else np.int64)
        self._sram = np.zeros(sram_peak_bytes(executable), self._type)
        self._dram = {s: np.zeros(s.size, self._type) for s in executable.segments if s.contents.writable}

    def run(self) -> None:
        operations, claims = iter(self._executable.operations), iter(self._executable.claims)
        for operation in operations:
            if isinstance(operation, Transfer):
                self._transfer(operation)
            elif (claim := next(claims, None)) is not None:
                self._tile(claim, operation, operations)
            else:
                raise Error("an instruction belongs to no tile")
        require(next(claims, None) is None, "a tile has no instructions")
        for segment, names in self._dram.items():
            if segment.contents is Contents.OUTPUT:
                right = np.array_equal(names, np.arange(segment.size) + self._bases[self._tensor(segment)])
                require(right, f"output {segment.index} is not what the graph computes")

    def _tensor(self, segment: Segment) -> Storage:
        return self._network.in_dram(segment.contents)[segment.index]

    def _transfer(self, transfer: Transfer) -> None:
        segment = segment_of(self._executable, transfer.dram)
        within = replace(transfer.dram, address=transfer.dram.address - segment.address)
        if isinstance(transfer, Store):
            _write(self._dram[segment], within, _read(self._sram, transfer.source))
        elif segment.contents.writable:
            _write(self._sram, transfer.target, _read(self._dram[segment], within))
        else:
            _write(self._sram, transfer.target, self._names(within) + self._bases[self._tensor(segment)])

    def _tile(self, claim: Claim, first: Operation, following: Iterator[Operation]) -> None:
        layer = self._network.layers[claim.layer]
        tile = layer.tile(range(*claim.rows), range(*claim.channels), self._bases)
        check_view(self._executable, claim.target, written=True, in_dram=False)
        inside = max(piece.extent()[1] for piece in claim.target.pieces()) <= len(self._sram)
        require(inside and _alike(claim.target, tile.target), f"a tile of {layer.node} has the wrong target")
        # Before the reads, so that a tile that overwrites its own input is found out.
        _write(self._sram, claim.target, self._names(tile.target))
        expected = layer.instructions(replace(tile, target=claim.target))
        found = [first, *islice(following, len(expected) - 1)]
        require(list(map(type, found)) == list(map(type, expected)), f"a tile of {layer.node} has other instructions")
        for operation, model in zip(found, expected, strict=True):
            self._compare(layer, operation, replace(model, node=self._network.positions[layer.node]))

    def _compare(self, layer: Layer, operation: Operation, model: Operation) -> None:
        """The sources of `model` are views of names. All else must be equal."""
        for field in fields(operation):
            ours, theirs = getattr(operation, field.name), getattr(model, field.name)
            if isinstance(ours, View) and isinstance(theirs, View) and field.name != "target":
                same = _alike(ours, theirs) and (
                    not ours.size or (_read(self._sram, ours) == self._names(theirs)).all()
                )
            else:
                same = ours == theirs
            if not same:
                raise Error(f"a {operation.mnemonic} for {layer.node} has the wrong {field.name}")

    def _names(self, view: View) -> Array:
        """The address of each byte, shaped as `_read` gives them."""
        rows, columns, channels = (
            (np.arange(size) * stride).astype(self._type) for size, stride in zip(view.shape, view.strides, strict=True)
        )
        pixel = channels[:, None] + np.arange(view.element.size, dtype=self._type)
        return np.asarray((view.address + rows[:, None] + columns)[:, :, None, None] + pixel)


def _alike(one: View, other: View) -> bool:
    return one.shape == other.shape and one.element is other.element


def _read(memory: Array, view: View) -> Array:
    pieces = [piece.bytes_in(memory) for piece in view.pieces()]
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def _write(memory: Array, view: View, names: Array) -> None:
    for piece in view.pieces():
        piece.bytes_in(memory)[...], names = names[: piece.shape[0]], names[piece.shape[0] :]
