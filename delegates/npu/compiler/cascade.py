"""A cascade: consecutive layers that sweep down their tensors together, each a few rows behind the one before.

Every row has a time at which it is *due*: just before the first row that reads it, and at least one row's period before
the next row of its own tensor. Times are worked back from the last layer, and hold for any graph: where branches join,
the short one lags, and the tensor that they share keeps more rows. A sweep is then cut into *ticks*. In each, the
layers run in order, each on the stripe of rows that has come due. More ticks need smaller rolling buffers, and more
instructions. No row is computed twice.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from pocketgraph.delegates.npu.compiler.network import Network, Operand, Read, Rows, Storage, all_rows
from pocketgraph.delegates.npu.machine import ceil_div
from pocketgraph.schema.types import Array

_SWEEP = 1 << 40  # The time in which a tensor is made from top to bottom.

Stream: TypeAlias = Storage | Operand
"""What a rolling buffer holds: a tensor that the cascade makes, or an operand that it loads from DRAM."""


@dataclass(frozen=True)
class Stripes:
    """When the rows of a stream appear, and how many must be held."""

    ticks: list[int]
    """Rising, and 0 or less."""
    starts: list[int]
    """The first row of each stripe, and then the number of rows."""
    held: int
    tallest: int

    def __iter__(self) -> Iterator[tuple[int, range]]:
        return zip(self.ticks, map(range, self.starts, self.starts[1:]), strict=True)


class Cascades:
    """All the cascades that end before layer `stop`. A layer's timing does not depend on where its cascade starts."""

    def __init__(self, network: Network, stop: int) -> None:
        self.network, self.stop = network, stop
        self._due: dict[tuple[Stream, int], Array] = {}
        self._readers: dict[tuple[Stream, int], list[tuple[Array, Rows]]] = {}
        self._stripes: dict[tuple[Stream, int, int], Stripes] = {}

    def stripes(self, stream: Stream, start: int, ticks: int) -> Stripes:
        """For the cascade from layer `start`, with a sweep cut into `ticks`."""
        key = stream, 0 if isinstance(stream, Storage) else start
        if (*key, ticks) not in self._stripes:
            due = self._due_times(*key)
            self._stripes[(*key, ticks)] = _cut(due, self._readers[key], _SWEEP // ticks)
        return self._stripes[(*key, ticks)]

    def _due_times(self, stream: Stream, start: int) -> Array:
        if (stream, start) not in self._due:
            made = isinstance(stream, Storage)
            operand = self.network.layers[self.network.makers[stream]].output if isinstance(stream, Storage) else stream
            readers = []
            for index in self.network.readers[operand.tensor]:
                if start <= index < self.stop:
                    layer = self.network.layers[index]
                    for read in layer.features:
                        if read.operand.tensor is stream if made else read.operand == stream:
                            rows = _rows_in(read, operand, layer.rows) if made else read.rows
                            assert rows is not None
                            readers.append((self._due_times(layer.output.tensor, 0), rows))
            self._readers[stream, start] = readers
            self._due[stream, start] = _latest_times(operand.shape[0], readers)
        return self._due[stream, start]


def _rows_in(read: Read, made: Operand, outputs: int) -> Rows:
    """The rows of `made` that a read needs: all of them, if it sees the tensor in another shape."""
    shift = read.operand.first_row_in(made)
    assert read.rows is not None
    return all_rows(outputs, made.shape[0]) if shift is None else (read.rows[0] + shift, read.rows[1] + shift)


def _latest_times(count: int, readers: list[tuple[Array, Rows]]) -> Array:
    rows, due = np.arange(count), np.zeros(count, np.int64)
    for reader_due, (_, stops) in readers:
        due = np.minimum(due, np.append(reader_due, 0)[stops.searchsorted(rows, "right")])
    pace = rows * ceil_div(_SWEEP, count)
    return np.asarray(np.minimum.accumulate((due - pace)[::-1])[::-1] + pace)


def _cut(due: Array, readers: list[tuple[Array, Rows]], tick_length: int) -> Stripes:
    tick_of_row = -(-due // tick_length)
    starts = np.concatenate(([0], np.flatnonzero(tick_of_row[1:] != tick_of_row[:-1]) + 1, [len(due)]))
    ticks, oldest = tick_of_row[starts[:-1]], starts[:-1]
    for reader_due, (firsts, _) in readers:
        next_row = reader_due.searchsorted((ticks - 1) * tick_length, "right")
        oldest = np.minimum(oldest, np.concatenate((firsts, starts[-1:]))[next_row])
    held, tallest = (starts[1:] - oldest).max(), (starts[1:] - starts[:-1]).max()
    return Stripes(ticks.tolist(), starts.tolist(), int(held), int(tallest))
