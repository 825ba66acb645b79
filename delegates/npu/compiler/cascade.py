"""A cascade: consecutive layers that sweep down their tensors together, each a few rows behind the one before.

Every row has a time at which it is *due*: just before the first row that reads it, and at least one row's period before
the next row of its own tensor. Times are worked back from the last layer, and hold for any graph: where branches join,
the short one lags, and the tensor that they share keeps more rows. A sweep is then cut into *ticks*. In each, the
layers run in order, each on the stripe of rows that has come due. More ticks need smaller rolling buffers, and more
instructions. No row is computed twice in a sweep.

A cascade may make several sweeps: one for each *strip* of the last layer's columns, in each *slice* of its channels.
What the other layers cover in a sweep is worked back in the same way. Where two sweeps need a part, both compute it.

All the ways to cut are worked out at once, as arrays, because the search compares them all.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from pocketgraph.delegates.npu.compiler.network import Need, Network, Operand, Read, Storage
from pocketgraph.delegates.npu.machine import ceil_div
from pocketgraph.delegates.npu.view import Pair
from pocketgraph.schema.types import Array

SWEEP = 1 << 40
"""The time in which a tensor is made from top to bottom."""

Stream: TypeAlias = Storage | Operand
"""What a rolling buffer holds: a tensor that the cascade makes, or an operand that it loads from DRAM."""


def tensor_of(stream: Stream) -> Storage:
    return stream.tensor if isinstance(stream, Operand) else stream


@dataclass(eq=False)
class Spans:
    """Several ways to cover an axis in parts. The parts of all the ways lie end to end in `firsts` and `stops`."""

    firsts: Array
    stops: Array
    counts: Array
    """Of the parts in each way."""
    offsets: Array
    """Where each way's parts begin."""

    @staticmethod
    def of(edges: Sequence[Array]) -> Spans:
        """From the boundaries of each way's parts, with both ends."""
        counts = np.array([len(each) - 1 for each in edges])
        firsts, stops = np.concatenate([each[:-1] for each in edges]), np.concatenate([each[1:] for each in edges])
        return Spans(firsts, stops, counts, np.cumsum(counts) - counts)

    def moved(self, firsts: Array, stops: Array) -> Spans:
        return Spans(firsts, stops, self.counts, self.offsets)

    def needing(self, need: Need | None, length: int) -> Spans:
        """What the parts read of an axis of this length."""
        if need is None:
            return self.moved(np.zeros_like(self.firsts), np.full_like(self.stops, length))
        return self.moved(need.firsts[self.firsts], need.stops[self.stops - 1])

    def equals(self, other: Spans) -> bool:
        return bool((self.firsts == other.firsts).all() and (self.stops == other.stops).all())

    def part(self, way: int, index: int) -> Pair:
        return self.firsts.item(self.offsets[way] + index), self.stops.item(self.offsets[way] + index)

    @cached_property
    def lengths(self) -> Array:
        return np.asarray(self.stops - self.firsts)

    @cached_property
    def widest(self) -> Array:
        return np.maximum(np.maximum.reduceat(self.lengths, self.offsets), 1)

    @cached_property
    def total(self) -> Array:
        return np.add.reduceat(self.lengths, self.offsets)


@dataclass(frozen=True)
class Cuts:
    """The ways to cut a cascade that are tried."""

    tick_lengths: Array
    strips: Spans
    slices: Spans


@dataclass(frozen=True, eq=False)
class Sweep:
    """How a stream passes through a cascade. The last three arrays have an entry for each length of a tick."""

    columns: Spans
    channels: Spans
    due: Array
    held: Array
    """The rows that must be in SRAM at once."""
    tallest: Array
    stripe_counts: Array

    def stripes(self, tick_length: int) -> Iterator[tuple[int, Pair]]:
        """Each tick in which rows appear, and those rows."""
        ticks, starts = np.unique(ceil_div(self.due, tick_length), return_index=True)
        edges = [*starts.tolist(), len(self.due)]
        return zip(ticks.tolist(), pairwise(edges), strict=True)


class Cascades:
    """All the cascades that end before layer `stop`. A layer's timing does not depend on where its cascade starts."""

    def __init__(self, network: Network, stop: int, cuts: Cuts) -> None:
        self.network, self.stop, self.cuts = network, stop, cuts
        self._made: dict[Storage, Sweep] = {}
        self._loaded: dict[Hashable, Sweep] = {}

    def operand(self, stream: Stream) -> Operand:
        return stream if isinstance(stream, Operand) else self.network.layers[self.network.makers[stream]].output

    def readers(self, tensor: Storage, start: int = 0) -> Iterator[tuple[Read, Sweep]]:
        """Each read of a tensor in the cascade from layer `start`, with the sweep of the layer that reads."""
        indices = self.network.readers[tensor]
        for index in indices[bisect_left(indices, start) : bisect_left(indices, self.stop)]:
            layer = self.network.layers[index]
            for read in layer.reads_of[tensor]:
                yield read, self.made(layer.output.tensor)

    def made(self, tensor: Storage) -> Sweep:
        if tensor not in self._made:
            layer = self.network.layers[self.network.makers[tensor]]
            output, last = layer.output, self.network.layers[self.stop - 1].output
            readers = [(_needs_in(read, output), sweep) for read, sweep in self.readers(tensor)]
            columns, channels = (
                _covering(_needed(output, axis, readers), _share(cut, last.shape[axis], output.shape[axis]), step)
                for axis, cut, step in ((1, self.cuts.strips, layer.steps[1]), (2, self.cuts.slices, layer.steps[2]))
            )
            self._made[tensor] = self._sweep(output, columns, channels, readers, paced=True)
        return self._made[tensor]

    def loaded(self, operand: Operand, start: int) -> Sweep:
        """For the cascade from layer `start`. What is only ever read with all its rows is loaded in one piece.

        Operands that are laid out alike and pass alike, as the parts of a concat often do, get the same sweep.
        """
        readers = [
            (read.needs, sweep) for read, sweep in self.readers(operand.tensor, start) if read.operand == operand
        ]
        channels = _covering(_needed(operand, 2, readers))
        layout = operand.shape, operand.strides, operand.tensor.element
        pixels = tuple((needs[:2], sweep) for needs, sweep in readers)
        key = layout, pixels, channels.firsts.tobytes(), channels.stops.tobytes()
        if key not in self._loaded:
            columns, paced = _covering(_needed(operand, 1, readers)), any(needs[0] for needs, _ in readers)
            self._loaded[key] = self._sweep(operand, columns, channels, readers, paced)
        return self._loaded[key]

    def _sweep(self, operand: Operand, columns: Spans, channels: Spans, readers: _Readers, paced: bool) -> Sweep:
        count = operand.shape[0]
        rows, due = np.arange(count), np.zeros(count, np.int64)
        for (need, _, _), reader in readers:
            first_reader = need.stops.searchsorted(rows, "right") if need else 0
            due = np.minimum(due, np.append(reader.due, 0)[first_reader])
        if paced:
            pace = rows * ceil_div(SWEEP, count)
            due = np.minimum.accumulate((due - pace)[::-1])[::-1] + pace
        lengths = self.cuts.tick_lengths[:, None]
        begins = (ceil_div(due, lengths) - 1) * lengths  # For each length of a tick, when each row's tick begins.
        oldest = tops = due.searchsorted(begins, "right")
        for (need, _, _), reader in readers:
            next_row = reader.due.searchsorted(begins, "right")
            needed = np.append(need.firsts, count)[next_row] if need else (next_row == len(reader.due)) * count
            oldest = np.minimum(oldest, needed)
        held, tallest = (rows - oldest).max(axis=1) + 1, (rows - tops).max(axis=1) + 1
        return Sweep(columns, channels, due, held, tallest, (tops == rows).sum(axis=1))


_Readers: TypeAlias = Sequence[tuple[Sequence[Need | None], Sweep]]


def _needs_in(read: Read, made: Operand) -> list[Need | None]:
    """What a read needs of `made`: all of an axis, if it sees the tensor in another shape."""
    operand = read.operand
    if operand == made:
        return list(read.needs)
    in_pixels = operand.has_pixels_of(made)
    follows = operand.rolls_in(made), in_pixels, in_pixels and operand.strides[2] == 1
    shifts = operand.offset // made.strides[0], 0, operand.offset % made.strides[1]
    return [
        Need(need.firsts + shift, need.stops + shift) if need and follow else None
        for need, follow, shift in zip(read.needs, follows, shifts, strict=True)
    ]


def _needed(operand: Operand, axis: int, readers: _Readers) -> list[Spans]:
    return [
        (sweep.columns if axis == 1 else sweep.channels).needing(needs[axis], operand.shape[axis])
        for needs, sweep in readers
    ]


def _share(cut: Spans, of: int, length: int) -> Spans:
    """The parts of an axis of this length that match those of the last layer's. Together they cover it."""
    if of == length:
        return cut
    firsts = cut.firsts * length // of
    return cut.moved(firsts, np.maximum(cut.stops * length // of, firsts + 1))


def _covering(needed: Sequence[Spans], own: Spans | None = None, step: int = 1) -> Spans:
    """Parts that hold each of those given, and start and stop at multiples of `step`."""
    found, *others = [own, *needed] if own else needed
    for spans in others:
        if spans is not found:
            found = found.moved(np.minimum(found.firsts, spans.firsts), np.maximum(found.stops, spans.stops))
    return found if step == 1 else found.moved(found.firsts // step * step, ceil_div(found.stops, step) * step)
