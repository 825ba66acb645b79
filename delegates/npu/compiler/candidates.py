"""Which cascades are worth costing. All would take time that grows with the square of their length, for little gain.

A *cut* is the place before a layer, or after the last. A cascade saves the SRAM of what is live at the cuts inside it.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Set

from pocketgraph.delegates.npu.compiler.network import Network, Storage
from pocketgraph.delegates.npu.compiler.settings import Settings

LONGEST_CASCADE = 32
_SHORT_CASCADE = 3  # A longer one stays near tight cuts, and starts and ends where the live bytes dip.
_CHEAP_CUT = 1 / 10  # No cascade crosses a cut at which no more than this share of SRAM is live.
_TIGHT_CUT = 1 / 3
_NEAR = 5  # Layers.


class Candidates:
    def __init__(self, network: Network, last_use: Mapping[Storage, int], sram_bytes: int, settings: Settings) -> None:
        self._network, self._sram_bytes, self._settings = network, sram_bytes, settings
        cuts = range(len(network.layers) + 1)
        live, room = [0] * len(cuts), sram_bytes
        for tensor in (*network.inputs, *network.makers):
            for cut in range(network.makers.get(tensor, -1) + 1, last_use[tensor] + 1):
                live[cut] += tensor.nbytes
        self._cheap = [size <= _CHEAP_CUT * room for size in live]
        self._near_tight = [max(live[max(cut - _NEAR, 0) : cut + _NEAR + 1]) > _TIGHT_CUT * room for cut in cuts]
        self._dips = [cut in (0, cuts[-1]) or live[cut - 1] >= live[cut] <= live[cut + 1] for cut in cuts]
        self._ends: Container[int] = cuts if settings.cascade else ()

    def end_only_at(self, cuts: Set[int]) -> None:
        self._ends = {cut for cut in cuts if cut in self._ends}

    def starts(self, stop: int) -> Iterator[int]:
        """Of the groups that end at the cut `stop`, shortest first. The first is one layer alone."""
        layers, settings = self._network.layers, self._settings
        weights, near_tight = layers[stop - 1].parameter_bytes, True
        yield stop - 1
        for start in reversed(range(max(stop - LONGEST_CASCADE, 0), stop - 1) if stop in self._ends else ()):
            weights += layers[start].parameter_bytes
            near_tight &= self._near_tight[start + 1]
            chained = self._network.readers[layers[start].output.tensor] == [start + 1]
            if weights > self._sram_bytes or self._cheap[start + 1] or not (settings.cascade_branches or chained):
                return
            if stop - start <= _SHORT_CASCADE or (near_tight and self._dips[start] and self._dips[stop]):
                yield start
