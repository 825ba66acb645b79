"""Gives every buffer its place in SRAM, and every tensor that is transferred its place in DRAM.

Prefetching is decided here and nowhere else. A DMA starts a load as soon as nothing still needs the bytes that it
overwrites. So to prefetch into a buffer is to put it where SRAM falls free early.
"""

from __future__ import annotations

import numpy as np

from pocketgraph.delegates.npu.compiler.emit import Draft, Stored
from pocketgraph.delegates.npu.compiler.network import Network
from pocketgraph.delegates.npu.compiler.settings import Settings
from pocketgraph.delegates.npu.executable import Contents, Packing, Role, Segment
from pocketgraph.delegates.npu.machine import ALIGNMENT, Machine, aligned
from pocketgraph.runtime.planner import arena_bytes, peak_live_bytes, plan_memory
from pocketgraph.runtime.planner_search import Search, can_search
from pocketgraph.schema.types import Array

_BUS_SHARE = 0.7  # What weights can count on, beside feature maps.
_PREFETCH_SHARES = 1.0, 0.95, 0.88, 0.75, 0.0
"""Of SRAM, that buffers which start early may fill. Less packs more easily."""
_SEARCH_WORK = 200_000  # For each buffer, which lets the search start again a few times.

Lifetimes = list[tuple[int, int, int]]


def place_in_sram(draft: Draft, machine: Machine, settings: Settings) -> list[int]:
    """An address for each buffer. Some lie beyond SRAM if the gaps between them leave too little room."""
    lifetimes = [(buffer.start, buffer.end, buffer.size) for buffer in draft.buffers]
    wanted = _timely_starts(draft, machine, settings)
    for share in _PREFETCH_SHARES:
        longer = _started_early(lifetimes, wanted, int(share * machine.sram_bytes))
        addresses = plan_memory(longer, ALIGNMENT)
        if arena_bytes(longer, addresses) <= machine.sram_bytes:
            return _moved_to_load_early(longer, addresses, wanted, machine.sram_bytes)
    # The planner aims at the least arena, and soon gives up. Any that fits will do here, and spares a new schedule.
    if can_search(lifetimes) and peak_live_bytes(lifetimes) <= machine.sram_bytes:
        found = Search(lifetimes).fit(machine.sram_bytes, _SEARCH_WORK * len(lifetimes))
        if found is not None:
            return _moved_to_load_early(lifetimes, found, wanted, machine.sram_bytes)
    return addresses


def _started_early(lifetimes: Lifetimes, wanted: dict[int, int], most_bytes: int) -> Lifetimes:
    """Starts each buffer as near to its wanted start as keeps the live bytes within `most_bytes`."""
    live, longer = np.zeros(max(end for _, end, _ in lifetimes), np.int64), lifetimes.copy()
    for start, end, size in lifetimes:
        live[start:end] += size
    for index, earliest in wanted.items():
        start, end, size = lifetimes[index]
        full = np.flatnonzero(live[earliest:start] + size > most_bytes)
        earliest += int(full[-1]) + 1 if len(full) else 0
        live[earliest:start] += size
        longer[index] = earliest, end, size
    return longer


def _timely_starts(draft: Draft, machine: Machine, settings: Settings) -> dict[int, int]:
    """For each buffer that a DMA fills, in order of use: the operation from which it must be free to stall nothing."""
    busy = [0 if operation.engine.is_dma else operation.cycles(machine) for operation in draft.operations]
    clock: Array = np.cumsum([0, *busy])
    starts, deadline = {}, float("inf")
    for index, buffer in sorted(enumerate(draft.buffers), key=lambda item: item[1].start, reverse=True):
        needed = clock[buffer.start] - machine.dram_latency_cycles
        if buffer.role is Role.WEIGHTS and settings.prefetch:
            time = deadline = min(deadline, needed) - machine.bus_cycles(buffer.size) / _BUS_SHARE
        elif buffer.role is Role.LOADED and settings.double_buffer:
            time = needed - draft.operations[buffer.start].cycles(machine)
        else:
            continue
        starts[index] = min(max(int(clock.searchsorted(time, "right")) - 1, 0), buffer.start)
    return dict(reversed(starts.items()))


def _moved_to_load_early(
    lifetimes: Lifetimes, addresses: list[int], wanted: dict[int, int], sram_bytes: int
) -> list[int]:
    """Moves each buffer to the lowest address that is free from its wanted start, or else to the one free soonest.

    The place that it had is among the choices, so the plan always still fits.
    """
    starts, ends, sizes = np.array(lifetimes, np.int64).reshape(-1, 3).T
    bottoms = np.array(addresses, np.int64)
    for index, start in wanted.items():
        if starts[index] <= start:
            continue
        size, in_the_way = sizes[index], (starts < ends[index]) & (ends > start)
        in_the_way[index] = False
        lows, highs = bottoms[in_the_way], (bottoms + sizes)[in_the_way]
        choices = np.sort(np.concatenate(([0, bottoms[index]], highs[highs + size <= sram_bytes])))
        overlaps = (lows < choices[:, None] + size) & (choices[:, None] < highs)
        free_from = (overlaps * ends[in_the_way]).max(axis=1, initial=start)
        bottoms[index], starts[index] = choices[free_from.argmin()], free_from.min()
    return [int(bottom) for bottom in bottoms]


def place_in_dram(draft: Draft, network: Network) -> tuple[dict[Stored, int], list[Segment]]:
    """The address of each tensor, or packed run of one, that is transferred, and the segments."""
    own = {tensor: (kind, index) for kind in Contents for index, tensor in enumerate(network.in_dram(kind))}
    segments: list[Segment] = []

    def append(contents: Contents, index: int, size: int, packing: Packing | None = None) -> int:
        address = aligned(segments[-1].address + segments[-1].size) if segments else 0
        segments.append(Segment(contents, index, address, size, packing))
        return address

    uses = draft.dram_uses.items()
    addresses = {
        (tensor, packing): append(*own[tensor], size, packing)
        for (tensor, packing), (_, _, size) in uses
        if tensor in own
    }
    if spilled := {stored: lifetime for stored, lifetime in uses if stored not in addresses}:
        offsets = plan_memory(spilled.values(), ALIGNMENT)
        base = append(Contents.SPILL, 0, arena_bytes(spilled.values(), offsets))
        addresses |= {stored: base + offset for stored, offset in zip(spilled, offsets, strict=True)}
    return addresses, segments
