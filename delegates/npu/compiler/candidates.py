"""Which cascades, and which ways to cut them, are worth costing. All would take far longer, for little gain.

A *cut* is the place before a layer, or after the last. A cascade saves the SRAM of what is live at the cuts inside it.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence, Set

import numpy as np

from pocketgraph.delegates.npu.compiler.cascade import SWEEP, Cuts, Spans
from pocketgraph.delegates.npu.compiler.network import Layer, Network, Storage
from pocketgraph.delegates.npu.compiler.settings import Settings
from pocketgraph.delegates.npu.machine import Machine, ceil_div

LONGEST_CASCADE = 32
_SHORT_CASCADE = 3  # A longer one stays near tight cuts, and starts and ends where the live bytes dip.
_CHEAP_CUT = 1 / 10  # No cascade crosses a cut at which no more than this share of SRAM is live.
_TIGHT_CUT = 1 / 3
_CLIFF = 2 / 3  # A fall to this share counts as a dip, where what is left must still spill.
_NEAR = 5  # Layers.
_MOST_WEIGHTS = 2  # Times SRAM, in a long cascade that can slice or stream them.
_NARROWEST_STRIP = 1 / 256  # Of SRAM, for the longest row. A strip of one column is tried too.


class Candidates:
    def __init__(self, network: Network, last_use: Mapping[Storage, int], sram_bytes: int, settings: Settings) -> None:
        self._network, self._settings = network, settings
        self._most_weights = sram_bytes * (_MOST_WEIGHTS if settings.stream_weights or settings.slice_cascades else 1)
        cuts = range(len(network.layers) + 1)
        live, self._in_attention = [0] * len(cuts), [False] * len(cuts)
        for tensor in (*network.inputs, *network.makers):
            for cut in range(network.makers.get(tensor, -1) + 1, last_use[tensor] + 1):
                live[cut] += tensor.nbytes
                self._in_attention[cut] |= tensor.is_scores
        self._cheap = [size <= _CHEAP_CUT * sram_bytes for size in live]
        self._near_tight = [max(live[max(cut - _NEAR, 0) : cut + _NEAR + 1]) > _TIGHT_CUT * sram_bytes for cut in cuts]
        self._dips = [
            cut in (0, cuts[-1])
            or self._cheap[cut]
            or live[cut - 1] >= live[cut] <= live[cut + 1]
            or _CLIFF * live[cut - 1] > live[cut] > sram_bytes
            for cut in cuts
        ]
        self._ends: Container[int] = cuts if settings.cascade else ()
        self._known: Mapping[int, int] = {}
        self._open: Set[int] = set(cuts)

    def keep_near(self, groups: Mapping[int, int], layers: Iterable[int]) -> None:
        """From now on, a cascade ends where one of `groups` does, and is that group or has one of these layers.

        `groups` has the start for each stop.
        """
        self._ends = {cut for cut in groups if cut in self._ends}
        self._known, self._open = groups, set(layers)

    def starts(self, stop: int) -> Iterator[int]:
        """Of the groups that end at the cut `stop`, shortest first."""
        yield stop - 1
        for start in self._cascade_starts(stop):
            if start == self._known.get(stop) or not self._open.isdisjoint(range(start, stop)):
                yield start

    def _cascade_starts(self, stop: int) -> Iterator[int]:
        """An attention counts as one layer, and so does a layer with those that work in its place."""
        layers, settings = self._network.layers, self._settings
        weights, near_tight, length = layers[stop - 1].parameter_bytes, True, 1
        for start in reversed(range(max(stop - LONGEST_CASCADE, 0), stop - 1) if stop in self._ends else ()):
            weights += layers[start].parameter_bytes
            near_tight &= self._near_tight[start + 1]
            chained = self._network.readers[layers[start].output.tensor] == [start + 1]
            if not self._in_attention[start + 1]:
                length += not layers[start + 1].overwritable
                if self._cheap[start + 1] or not (settings.cascade_branches or chained):
                    return
            if length <= _SHORT_CASCADE:
                yield start
            elif weights > self._most_weights or not near_tight:
                return
            elif self._dips[start] and self._dips[stop]:
                yield start


def tick_counts(layers: Sequence[Layer]) -> list[int]:
    """Halvings of the commonest tall height, which keeps stripes even in a network whose strides are 2."""
    heights = Counter[int]()
    for layer in layers:
        heights[layer.output.shape[0]] += layer.output.shape[0]
    common, bits = max(heights, key=heights.__getitem__), max(heights).bit_length()
    return sorted({ceil_div(common << bits, 1 << shift) for shift in range(2 * bits + 1)})


def cuts_for(layers: Sequence[Layer], ticks: Sequence[int], machine: Machine, settings: Settings) -> Cuts:
    """For the cascades of these layers that include the last. The finest of each kind is always among them."""
    operands = [layer.output for layer in layers] + [read.operand for layer in layers for read in layer.features]
    tallest = max(operand.shape[0] for operand in operands)
    tick_lengths = np.array([*(SWEEP // count for count in ticks if count < tallest), 1])

    (_, columns, channels), (_, column_step, channel_step) = layers[-1].output.shape, layers[-1].steps
    strips = {1}
    if settings.column_strips and column_step == 1:
        longest_row = max(operand.nbytes // operand.shape[0] for operand in operands)
        most = min(longest_row / (_NARROWEST_STRIP * machine.sram_bytes), columns)
        strips |= {round(2 ** (half / 2)) for half in range(int(2 * math.log2(max(most, 1))) + 1)} | {columns}
    return Cuts(
        tick_lengths,
        Spans.of([np.arange(count + 1) * columns // count for count in sorted(strips) if count <= columns]),
        Spans.of(
            [np.append(np.arange(0, channels, width), channels) for width in _widths(channels, channel_step, machine)]
        ),
    )


def _widths(channels: int, step: int, machine: Machine) -> list[int]:
    """All channels, then ever narrower slices: in whole blocks of the MAC array while there are any."""
    block = ceil_div(machine.block[1], step) * step
    widths = {channels, step, min(block, channels)}
    for shift in range(1, channels.bit_length()):
        share = ceil_div(channels, 1 << shift)
        unit = block if share >= block else step
        widths.add(min(ceil_div(share, unit) * unit, channels))
    return sorted(widths, reverse=True)
