"""Gives buffers addresses in one arena, so that two that are alive together never overlap.

The planner knows only lifetimes and sizes. It serves the CPU's arena, the GPU's arena and the NPU's SRAM.

Buffers are placed one at a time, each in the lowest gap that its placed neighbours leave: largest first, then in a few
orders that move forward the buffers that ended up too high. While that is further from the peak of live bytes than the
effort allows, a backtracking search tries smaller and smaller arenas. Work is counted and not timed, so the same
buffers always get the same addresses.
"""

from __future__ import annotations

import operator
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from pocketgraph.runtime.planner_search import Search, can_search
from pocketgraph.schema.errors import Error

Buffer = tuple[int, int, int]
"""First step alive, first step no longer alive, and size in bytes."""


@dataclass(frozen=True)
class _Effort:
    slack: float  # The search ends within this fraction over the peak of live bytes.
    capacities: int  # How many arena sizes the backtracking search tries.
    work: int  # What it may spend on each.


_EFFORTS = {
    "fast": _Effort(slack=0.01, capacities=1, work=15_000_000),
    "best": _Effort(slack=0.0, capacities=7, work=100_000_000),
}
_GREEDY_WORK = 50_000  # Neighbours visited, over all the orders tried.
_GREEDY_WORK_ALONE = 1_500_000  # When there are too many buffers for the search to follow.
_WORK_PER_BUFFER = 8  # What placing a buffer costs besides its neighbours, in the same unit.
_DENSE_NEIGHBOURS = 200  # With more neighbours a buffer than this, arrays are quicker than lists.


def plan_memory(buffers: Iterable[Buffer], alignment: int = 1, effort: Literal["fast", "best"] = "fast") -> list[int]:
    """Returns an offset for each `(start, end, size)`, a multiple of `alignment`. `end` is exclusive."""
    if effort not in _EFFORTS:
        raise Error(f'effort is {effort!r}; use "fast" or "best"')
    if not isinstance(alignment, int | np.integer) or alignment < 1:
        raise Error(f"alignment is {alignment!r}; use a whole number of bytes, 1 or more")
    checked = [_checked(index, buffer) for index, buffer in enumerate(buffers)]
    alive = [index for index, (start, end, size) in enumerate(checked) if start < end and size > 0]
    in_units = [(start, end, -(-size // int(alignment))) for start, end, size in (checked[index] for index in alive)]
    offsets = [0] * len(checked)
    if alive:
        for index, offset in zip(alive, _plan(in_units, _EFFORTS[effort]), strict=True):
            offsets[index] = offset * int(alignment)
    return offsets


def peak_live_bytes(buffers: Iterable[Buffer]) -> int:
    """The most bytes alive at one step: a lower bound on any arena."""
    changes = sorted(change for start, end, size in buffers if start < end for change in ((start, size), (end, -size)))
    peak = live = 0
    for _, change in changes:
        live += change
        peak = max(peak, live)
    return peak


def arena_bytes(buffers: Iterable[Buffer], offsets: Iterable[int]) -> int:
    """The size of the arena that holds `buffers` at `offsets`."""
    return max((offset + size for (_, _, size), offset in zip(buffers, offsets, strict=True)), default=0)


def _checked(index: int, buffer: Buffer) -> Buffer:
    try:
        start, end, size = map(operator.index, buffer)
    except (TypeError, ValueError):
        raise Error(f"buffer {index} is {buffer!r}; give three whole numbers: start, end and size") from None
    if end < start or size < 0:
        raise Error(f"buffer {index} is {buffer!r}; it must not end before it starts, or have a negative size")
    return start, end, size


def _plan(buffers: Sequence[Buffer], effort: _Effort) -> list[int]:
    bound = peak_live_bytes(buffers)
    enough = bound + int(bound * effort.slack)
    searchable = can_search(buffers)
    best = _greedy(buffers, bound, enough, _GREEDY_WORK if searchable else _GREEDY_WORK_ALONE)
    if arena_bytes(buffers, best) <= enough or not searchable:
        return best
    search = Search(buffers)
    capacity, too_small = enough, enough - 1
    for _ in range(effort.capacities):
        found = search.fit(capacity, effort.work)
        if found is None:
            too_small = capacity
        else:
            best = found
        height = arena_bytes(buffers, best)
        if height <= enough:
            break
        capacity = min((too_small + height) // 2, height - 1)
    return best


def _greedy(buffers: Sequence[Buffer], bound: int, enough: int, work: int) -> list[int]:
    packer = _Packer(buffers)
    indices = range(len(buffers))
    sizes = packer.sizes
    largest = max(sizes)
    priority = [size / largest for size in sizes]
    rng = random.Random(0)
    best: list[int] = []
    best_height = sum(sizes) + 1
    by_start = sorted(indices, key=lambda index: buffers[index][0])
    for _ in range(max(2, work // packer.work)):
        offsets = packer.pack(sorted(by_start, key=priority.__getitem__, reverse=True))
        height = arena_bytes(buffers, offsets)
        if height < best_height:
            best, best_height = offsets, height
        if best_height <= enough:
            break
        ceiling = bound + (best_height - bound) // 2
        for index in indices:
            if offsets[index] + sizes[index] > ceiling:
                priority[index] += rng.random() * 0.3
    return best


class _Packer:
    """Places buffers in a given order, each in the lowest gap that holds it."""

    def __init__(self, buffers: Sequence[Buffer]) -> None:
        steps = {step: rank for rank, step in enumerate(sorted({step for buffer in buffers for step in buffer[:2]}))}
        self.starts = np.array([steps[start] for start, _, _ in buffers])
        self.ends = np.array([steps[end] for _, end, _ in buffers])
        self.sizes = [size for _, _, size in buffers]
        count = len(buffers)
        pairs = count * (count - 1) // 2 - int(np.searchsorted(np.sort(self.ends), self.starts, side="right").sum())
        self.work = 2 * pairs + _WORK_PER_BUFFER * count
        dense = 2 * pairs > _DENSE_NEIGHBOURS * count and sum(self.sizes) < 2**62
        self.neighbours = None if dense else _neighbours(buffers)

    def pack(self, order: Sequence[int]) -> list[int]:
        return self._pack_dense(order) if self.neighbours is None else self._pack_sparse(order, self.neighbours)

    def _pack_sparse(self, order: Sequence[int], neighbours: Sequence[Sequence[int]]) -> list[int]:
        offsets = [0] * len(order)
        taken: list[list[tuple[int, int]]] = [[] for _ in order]
        for index in order:
            size, offset = self.sizes[index], 0
            for bottom, top in sorted(taken[index]):
                if bottom - offset >= size:
                    break
                if top > offset:
                    offset = top
            offsets[index] = offset
            span = (offset, offset + size)
            for neighbour in neighbours[index]:
                taken[neighbour].append(span)
        return offsets

    def _pack_dense(self, order: Sequence[int]) -> list[int]:
        starts, ends, sizes = self.starts[order], self.ends[order], np.array(self.sizes)[order]
        bottoms = np.zeros(len(order), np.int64)
        for placed in range(1, len(order)):
            near = np.flatnonzero((starts[:placed] < ends[placed]) & (ends[:placed] > starts[placed]))
            near = near[np.argsort(bottoms[near], kind="stable")]
            floors = np.concatenate(([0], np.maximum.accumulate(bottoms[near] + sizes[near])))
            fits = np.flatnonzero(bottoms[near] - floors[:-1] >= sizes[placed])
            bottoms[placed] = floors[fits[0] if len(fits) else -1]
        offsets = np.empty_like(bottoms)
        offsets[order] = bottoms
        return [int(offset) for offset in offsets]


def _neighbours(buffers: Sequence[Buffer]) -> list[list[int]]:
    """For each buffer, those that are alive with it."""
    neighbours: list[list[int]] = [[] for _ in buffers]
    alive: list[int] = []
    for index in sorted(range(len(buffers)), key=lambda index: buffers[index][0]):
        alive = [other for other in alive if buffers[other][1] > buffers[index][0]]
        for other in alive:
            neighbours[other].append(index)
        neighbours[index] += alive
        alive.append(index)
    return neighbours
