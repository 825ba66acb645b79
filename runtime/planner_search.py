"""The memory planner's search: depth first over packings that fit a given capacity.

Time is cut into sections, between the steps at which buffers start or end. The search fills the arena from the bottom.
The unplaced buffer with the lowest floor either sits on that floor, or waits until a neighbour has been put under it.
A branch is dead when some section cannot hold its unplaced bytes above their lowest floor. Such sections gain weight,
and after a restart the buffers that cross heavy sections are tried first.
"""

from __future__ import annotations

import random
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

Integers = npt.NDArray[np.int64]

_PLACED = 2**61  # Stands for the floor of a placed buffer: above every address.
_MOST_BUFFERS = 2000  # The tables and the stack grow with the square of the count.
_WORK_PER_NODE = 8000  # What a node costs besides its (section, buffer) pairs, in the same unit.
_NODES_PER_BUFFER = 2  # Before a restart.
_WEIGHT_PER_FAILURE = 0.02


def can_search(buffers: Sequence[tuple[int, int, int]]) -> bool:
    return len(buffers) <= _MOST_BUFFERS and 2 * sum(size for _, _, size in buffers) < _PLACED


class Search:
    """Keeps what it has learned about tight sections from one capacity to the next."""

    def __init__(self, buffers: Sequence[tuple[int, int, int]]) -> None:
        steps = {step: rank for rank, step in enumerate(sorted({step for buffer in buffers for step in buffer[:2]}))}
        starts = np.array([steps[start] for start, _, _ in buffers])[:, None]
        ends = np.array([steps[end] for _, end, _ in buffers])[:, None]
        sections = np.arange(len(steps))
        crosses = (starts <= sections) & (sections < ends)
        self._crosses = crosses[:, crosses.any(axis=0)]
        self._meets = (starts < ends.T) & (ends > starts.T) & ~np.eye(len(buffers), dtype=bool)
        self._sizes = np.array([size for _, _, size in buffers], np.int64)
        self._weights = np.ones(self._crosses.shape[1])
        self._random = random.Random(0)

    def fit(self, capacity: int, work: int) -> list[int] | None:
        """Offsets within `capacity`, or None if `work` finds none."""
        nodes_per_dive = _NODES_PER_BUFFER * len(self._sizes)
        for _ in range(work // (nodes_per_dive * (int(self._crosses.sum()) + _WORK_PER_NODE))):
            noise = np.array([1 + self._random.random() / 2 for _ in self._sizes])
            order = np.argsort(-(self._crosses * self._weights).sum(axis=1) * noise, kind="stable")
            found = self._dive(order, capacity, nodes_per_dive)
            if found is not None:
                return [int(offset) for offset in found[np.argsort(order)]]
        return None

    def _dive(self, order: npt.NDArray[np.intp], capacity: int, nodes: int) -> Integers | None:
        crosses, meets, sizes = self._crosses[order], self._meets[np.ix_(order, order)], self._sizes[order]
        section_of_pair, buffer_of_pair = np.nonzero(crosses.T)
        first_pair = np.searchsorted(section_of_pair, np.arange(crosses.shape[1]))
        offsets = np.zeros(len(order), np.int64)  # Shared by all branches: the live one wrote its entries last.
        stack: list[tuple[Integers, Integers]] = [(offsets.copy(), sizes @ crosses)]
        while stack and nodes >= 0:
            nodes -= 1
            floors, unplaced_bytes = stack.pop()
            lowest = floors.argmin()
            if floors[lowest] == _PLACED:
                return offsets
            section_floors = np.minimum.reduceat(floors[buffer_of_pair], first_pair)
            overfull = (section_floors + unplaced_bytes > capacity) & (unplaced_bytes > 0)
            if overfull.any():
                self._weights[overfull] += _WEIGHT_PER_FAILURE
                continue
            rivals = meets[lowest] & (floors < _PLACED)
            if rivals.any():
                raised = floors.copy()
                raised[lowest] = (floors + sizes)[rivals].min()
                stack.append((raised, unplaced_bytes))
            offsets[lowest] = floors[lowest]
            covered = np.where(rivals, np.maximum(floors, floors[lowest] + sizes[lowest]), floors)
            covered[lowest] = _PLACED
            stack.append((covered, unplaced_bytes - crosses[lowest] * sizes[lowest]))
        return None
