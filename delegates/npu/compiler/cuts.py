"""Cuts the layers into groups, and chooses which feature maps stay in SRAM between them, by dynamic programming.

A state is a cut together with the set of live tensors that are whole in SRAM there. A step is a group that fits, at an
estimate of its cycles plus a price on its traffic. A path also carries *credit*: the bytes of coming weights that idle
bus time and spare SRAM have let it prefetch.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import TypeAlias

from pocketgraph.delegates.npu.compiler.candidates import LONGEST_CASCADE, Candidates
from pocketgraph.delegates.npu.compiler.cascade import Cascades
from pocketgraph.delegates.npu.compiler.groups import Group
from pocketgraph.delegates.npu.compiler.network import Layer, Network, Storage
from pocketgraph.delegates.npu.compiler.settings import Settings
from pocketgraph.delegates.npu.machine import Machine, aligned, ceil_div
from pocketgraph.schema.errors import Error

Resident: TypeAlias = frozenset[Storage]

_STATES_PER_CUT = 6
_FITS_TRIED = 3  # Of the ever finer ways to cut a sweep into ticks, after the first that fits.
_TRAFFIC_PRICE = 2.0  # Cycles for each cycle on the bus: DRAM costs energy even when its time is hidden.
_TILE_BYTES = 200  # About what a tile adds to the stream, with its transfers and waits. Priced as traffic.
_LATENESS = 0.5  # A buffer of weights is free late by this times its share of SRAM, so small slices prefetch better.
_CREDIT_WORTH = 0.5  # How much of the credit a path can expect to use.


@dataclass(frozen=True)
class Schedule:
    loaded: Resident
    """Inputs that are loaded whole before anything runs."""
    steps: tuple[tuple[Group, Resident], ...]
    """Each group, with the tensors that are whole in SRAM after it."""


@dataclass(frozen=True, slots=True)
class _Path:
    cost: float
    rank: float
    credit: float
    resident: Resident
    group: Group | None = None
    before: _Path | None = None


def choose_groups(
    network: Network, machine: Machine, settings: Settings, headroom: float = 0.0, earlier: Schedule | None = None
) -> Schedule:
    """`headroom` is the fraction of SRAM to leave for gaps between buffers, where there is a choice.

    With an `earlier` schedule to amend, cascades end only where its groups did, which is many times quicker.
    """
    search = _Search(network, machine, settings, headroom)
    if earlier is not None:
        search.candidates.end_only_at({group.cascades.stop for group, _ in earlier.steps})
    path = search.best() if settings.best_cuts else search.greedy()
    if path is None:
        raise Error(f"no schedule fits {machine.sram_bytes >> 10} KiB of SRAM under these constraints")
    return _unwind(path)


def least_bytes(network: Network, machine: Machine, index: int) -> int:
    """The SRAM that a layer needs when it runs alone, from DRAM to DRAM, in its smallest tiles."""
    layer, cascades = network.layers[index], Cascades(network, index + 1)
    groups = (
        Group(machine, cascades, index, layer.tallest, width, False) for width in (layer.channel_step, layer.channels)
    )
    return min(group.weight_room + sum(ring.nbytes for ring in group.rings.values()) for group in groups)


def check_fits(network: Network, machine: Machine) -> None:
    for index, layer in enumerate(network.layers):
        if (least := least_bytes(network, machine, index)) > machine.sram_bytes:
            raise Error(
                f"{layer.node}: its smallest tile needs {ceil_div(least, 1024)} KiB of SRAM, "
                f"and this NPU has {machine.sram_bytes >> 10}"
            )


class _Search:
    def __init__(self, network: Network, machine: Machine, settings: Settings, headroom: float) -> None:
        self.network, self.machine, self.settings, self.usable = network, machine, settings, 1 - headroom
        self.last_use = {tensor: max(readers, default=-1) for tensor, readers in network.readers.items()}
        self.groups: dict[tuple[int, int, int, int, bool], Group] = {}
        # Halving the commonest tall height keeps stripes even in a network whose strides are 2.
        heights = Counter[int]()
        for layer in network.layers:
            heights[layer.rows] += layer.rows
        common, most = max(heights, key=heights.__getitem__), max(layer.tallest for layer in network.layers)
        self.halvings = sorted(
            {ceil_div(common << most.bit_length(), 1 << shift) for shift in range(2 * most.bit_length() + 1)}
        )
        if settings.resident_edges:
            self.last_use.update(dict.fromkeys(network.outputs, len(network.layers)))
        self.candidates = Candidates(network, self.last_use, machine.sram_bytes, settings)

    def best(self) -> _Path | None:
        network = self.network
        states: list[list[_Path]] = [list(self._starts())]
        for stop in range(1, len(network.layers) + 1):
            self.groups.clear()
            cascades, found = Cascades(network, stop), dict[Resident, _Path]()
            for start in self.candidates.starts(stop):
                for path in self._steps(cascades, start, states[start]):
                    if path.resident not in found or path.rank < found[path.resident].rank:
                        found[path.resident] = path
            ranked = sorted(found.values(), key=lambda path: path.rank)
            # Whatever follows fits an empty SRAM, so that state is always kept.
            states.append([path for place, path in enumerate(ranked) if place < _STATES_PER_CUT or not path.resident])
        return min(states[-1], key=lambda path: path.cost, default=None)

    def greedy(self) -> _Path | None:
        """It goes back on a choice only if nothing can follow it."""
        stack, seen = [iter([(0, path) for path in self._starts()])], set[tuple[int, Resident]]()
        while stack:
            cut, path = next(stack[-1], (0, None))
            if path is None:
                stack.pop()
            elif cut == len(self.network.layers):
                return path
            elif (cut, path.resident) not in seen:
                seen.add((cut, path.resident))
                stack.append(self._greedy_steps(cut, path))
        return None

    def _greedy_steps(self, start: int, path: _Path) -> Iterator[tuple[int, _Path]]:
        """Those that spill nothing, shortest first, and then the others, by how little they spill."""
        network, spilling = self.network, []
        for stop in range(start + 1, min(start + LONGEST_CASCADE, len(network.layers)) + 1):
            if start not in self.candidates.starts(stop):
                continue
            made = {layer.output.tensor for layer in network.layers[start:stop]}.difference(network.outputs)
            for step in self._steps(Cascades(network, stop), start, [path]):
                if spilled := sum(tensor.nbytes for tensor in made - step.resident if self.last_use[tensor] >= stop):
                    spilling.append((spilled, stop, step))
                else:
                    yield stop, step
        yield from ((stop, step) for _, stop, step in sorted(spilling, key=lambda found: found[:2]))

    def _starts(self) -> Iterator[_Path]:
        inputs, readers = self.network.inputs, self.network.readers
        choices = [frozenset(tensor for tensor in inputs if readers[tensor])]
        if not self.settings.resident_edges:
            shared = frozenset(tensor for tensor in inputs if len(readers[tensor]) > 1 and self.settings.keep_on_chip)
            choices = [frozenset(), shared] if shared else [frozenset()]
        for resident in choices:
            cost = (1 + _TRAFFIC_PRICE) * self.machine.bus_cycles(sum(tensor.nbytes for tensor in resident))
            yield _Path(cost, cost, 0, resident)

    def _steps(self, cascades: Cascades, start: int, paths: Sequence[_Path]) -> Iterator[_Path]:
        """The best way to run these layers after each path, for each choice of what stays in SRAM."""
        layers = self.network.layers[start : cascades.stop]
        made = [layer.output.tensor for layer in layers if self.last_use[layer.output.tensor] >= cascades.stop]
        choices, tick_counts = list(self._kept_choices(made)), self._tick_counts(layers)
        widths = _widths(layers[0], self.machine) if len(layers) == 1 else [layers[0].channels]
        ladders = {
            buffered: [[self._group(cascades, start, n, width, buffered) for n in tick_counts] for width in widths]
            for buffered in ((True, False) if self.settings.double_buffer else (False,))
        }
        for path in paths:
            survivors = frozenset(tensor for tensor in path.resident if self.last_use[tensor] >= cascades.stop)
            for kept in choices:
                resident, after = path.resident | kept, survivors | kept
                room = self._room(resident, forced=len(layers) == 1 and not resident)
                for buffered in ladders if min(room) >= 0 else ():
                    fits = [
                        step
                        for ladder in ladders[buffered]
                        for step in self._climb(ladder, path, resident, after, room)
                    ]
                    if fits:
                        yield min(fits, key=lambda step: step.rank)
                        break

    def _tick_counts(self, layers: Sequence[Layer]) -> list[int]:
        """From one tick to a tick for each row of the tallest tensor."""
        most = max(layer.tallest for layer in layers)
        return [*(count for count in self.halvings if count < most), most]

    def _group(self, cascades: Cascades, start: int, ticks: int, width: int, buffered: bool) -> Group:
        key = cascades.stop, start, ticks, width, buffered
        if key not in self.groups:
            rest = None
            if start + 1 < cascades.stop:
                rest = self._group(cascades, start + 1, ticks, self.network.layers[start + 1].channels, buffered)
            self.groups[key] = Group(self.machine, cascades, start, ticks, width, buffered, rest)
        return self.groups[key]

    def _kept_choices(self, made: list[Storage]) -> Iterator[Resident]:
        outputs, settings = self.network.outputs, self.settings
        must = frozenset(t for t in made if (settings.resident_edges if t in outputs else not settings.spill))
        free = sorted((t for t in made if t not in must and settings.keep_on_chip), key=lambda t: t.nbytes)
        for count in range(len(free) + 1):
            for chosen in combinations(free, count) if len(free) <= 3 else [free[:count]]:
                yield must.union(chosen)

    def _room(self, resident: Resident, forced: bool) -> tuple[float, float]:
        """What is left of all SRAM, and of the part for feature maps."""
        taken, usable = sum(aligned(tensor.nbytes) for tensor in resident), 1 if forced else self.usable
        sram_bytes = self.machine.sram_bytes
        return sram_bytes * usable - taken, sram_bytes * usable - taken

    def _climb(
        self, ladder: list[Group], path: _Path, resident: Resident, after: Resident, room: tuple[float, float]
    ) -> Iterator[_Path]:
        """The first few groups that fit, from the fewest ticks up."""
        weight_limit = room[0]
        if ladder[0].weight_room > weight_limit or ladder[-1].ring_bytes(resident) > min(
            room[0] - ladder[0].weight_room, room[1]
        ):
            return
        fits = 0
        for group in ladder:
            rings = group.ring_bytes(resident)
            spare = room[0] - rings - group.weight_room
            if spare >= 0 and rings <= room[1]:
                yield self._extend(path, group, resident, after, spare)
                fits += 1
            if fits == _FITS_TRIED:
                return

    def _extend(self, path: _Path, group: Group, resident: Resident, after: Resident, spare: float) -> _Path:
        rate, latency = self.machine.dram_bytes_per_cycle, self.machine.dram_latency_cycles
        moved = [r for r in group.edges if r.operand.tensor not in resident or r.operand.tensor in group.stored_anyway]
        cycles, instructions = group.work
        feature_cycles = sum(ring.bus_cycles for ring in moved)
        credit = min(path.credit, spare + group.weight_room)
        first = group.first_weight_bytes
        lead_in = max(first - credit, _LATENESS * first * first / self.machine.sram_bytes) / rate
        later = max(group.weight_traffic - max(credit, first), 0) / rate
        if group.double_buffered:
            # The first stripe in and the last one out have nothing to hide behind.
            ends = sum(ring.bus_cycles * ring.stripes.tallest / ring.operand.shape[0] / ring.sweeps for ring in moved)
            running = max(cycles + ends + latency * len(moved), feature_cycles + later)
        else:
            transfers = sum(len(ring.stripes.ticks) * ring.sweeps for ring in moved) + group.passes - 1
            running = cycles + feature_cycles + later + latency * transfers
        idle_bytes = (running - feature_cycles - later) * rate
        credit = min(spare, max(credit - group.weight_traffic, 0) + idle_bytes) * self.settings.prefetch
        traffic = sum(ring.traffic for ring in moved) + instructions * _TILE_BYTES
        cost = path.cost + lead_in + running + _TRAFFIC_PRICE * traffic / rate
        return _Path(cost, cost - _CREDIT_WORTH * credit / rate, credit, after, group, path)


def _widths(layer: Layer, machine: Machine) -> list[int]:
    """All channels, then ever narrower slices: in whole blocks of the MAC array while there are any."""
    block = ceil_div(machine.block[1], layer.channel_step) * layer.channel_step
    widths = {layer.channels, layer.channel_step}
    for shift in range(1, layer.channels.bit_length()):
        share = ceil_div(layer.channels, 1 << shift)
        step = block if share >= block else layer.channel_step
        widths.add(min(ceil_div(share, step) * step, layer.channels))
    return sorted({*widths, min(block, layer.channels)}, reverse=True)


def _unwind(path: _Path) -> Schedule:
    steps = []
    while path.group is not None and path.before is not None:
        steps.append((path.group, path.resident))
        path = path.before
    return Schedule(path.resident, tuple(reversed(steps)))
