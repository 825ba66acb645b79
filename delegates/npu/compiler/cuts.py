"""Cuts the layers into groups, and chooses which feature maps stay in SRAM between them, by dynamic programming.

A state is a cut together with the set of live tensors that are whole in SRAM there. A step is a group in the tiling
that `costs.py` prices lowest of those that fit.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, combinations
from typing import NamedTuple, TypeAlias

from pocketgraph.delegates.npu.compiler.candidates import LONGEST_CASCADE, Candidates, cuts_for, tick_counts
from pocketgraph.delegates.npu.compiler.cascade import Cascades
from pocketgraph.delegates.npu.compiler.costs import (
    TRAFFIC_PRICE,
    Situation,
    best_tilings,
    least_cost,
    own_bytes,
    traffic_cost,
)
from pocketgraph.delegates.npu.compiler.groups import Group, LayerCost, Tiling
from pocketgraph.delegates.npu.compiler.network import Network, Storage
from pocketgraph.delegates.npu.compiler.settings import Settings
from pocketgraph.delegates.npu.machine import Machine, aligned, ceil_div
from pocketgraph.schema.errors import Error

Resident: TypeAlias = frozenset[Storage]

_STATES_PER_CUT = 6
_MOVED_STATES = 3
_NEAR_ENOUGH = 1.03  # A cascade is not costed if shorter groups run its layers within this of their least cost.
_REREAD_SHARE = 0.5  # Of the later readers of a tensor in DRAM, that load it. Those in one cascade share a load.


class Step(NamedTuple):
    group: Group
    tiling: Tiling
    resident: Resident
    """The tensors that are whole in SRAM after it."""
    donors: Mapping[Storage, Storage]
    """For each tensor that could be made over another, that other."""


class Move(NamedTuple):
    """Between groups: whole tensors that come into SRAM, and that leave it for DRAM."""

    loaded: tuple[Storage, ...] = ()
    evicted: tuple[Storage, ...] = ()


Schedule: TypeAlias = Sequence[Step | Move]


class _Path(NamedTuple):
    cost: float
    rank: float
    credit: float
    resident: Resident
    step: Step | Move
    before: _Path | None = None


def least_bytes(network: Network, machine: Machine, settings: Settings, index: int) -> int:
    """The SRAM that a layer needs when it runs alone, from DRAM to DRAM, in its smallest tiles."""
    layer = network.layers[index]
    cascades = Cascades(network, index + 1, cuts_for([layer], (), machine, settings))
    group = Group(cascades, index, None, machine, LayerCost(layer.work(machine), 1), overwrite=False)
    return int(sum((ring.nbytes for ring in group.edges.values()), own_bytes(group, settings)[1]).min())


def check_fits(network: Network, machine: Machine, settings: Settings) -> None:
    for index, layer in enumerate(network.layers):
        in_one_tile = sum(aligned(read.operand.nbytes) for read in layer.reads.values()) + aligned(layer.output.nbytes)
        if (
            in_one_tile > machine.sram_bytes
            and (least := least_bytes(network, machine, settings, index)) > machine.sram_bytes
        ):
            raise Error(
                f"{layer.node}: its smallest tile needs {ceil_div(least, 1024)} KiB of SRAM, "
                f"and this NPU has {machine.sram_bytes >> 10}"
            )


class Search:
    def __init__(self, network: Network, machine: Machine, settings: Settings) -> None:
        self._network, self._machine, self._settings = network, machine, settings
        self._headroom: Sequence[float] = ()
        self._groups_before: dict[int, int] = {}
        self._last_use = {tensor: max(readers, default=-1) for tensor, readers in network.readers.items()}
        if settings.resident_edges:
            self._last_use.update(dict.fromkeys(network.outputs, len(network.layers)))
        self._costs = [LayerCost.of(layer, machine, settings) for layer in network.layers]
        least = (least_cost(layer, cost, machine) for layer, cost in zip(network.layers, self._costs, strict=True))
        self._least_before = list(accumulate(least, initial=0.0))
        shared = (tensor for tensor in (*network.inputs, *network.makers) if len(network.readers[tensor]) > 2)
        self._shared = sorted(shared, key=lambda tensor: tensor.nbytes)
        self._ticks = tick_counts(network.layers)
        self._candidates = Candidates(network, self._last_use, machine.sram_bytes, settings)

    def schedule(self, headroom: Sequence[float]) -> Schedule:
        """`headroom` is, for each layer, the share of SRAM to leave for gaps between buffers, given a choice.

        A later schedule is quicker. Its cascades end only where groups did, and are new only where the headroom is.
        """
        if self._groups_before:
            changed = [index for index, share in enumerate(headroom) if share != self._headroom[index]]
            self._candidates.keep_near(self._groups_before, changed)
        self._headroom = headroom
        path, steps = self._best() if self._settings.best_cuts else self._greedy(), []
        if path is None:
            raise Error(f"no schedule fits {self._machine.sram_bytes >> 10} KiB of SRAM under these constraints")
        while path is not None:
            steps.append(path.step)
            path = path.before
        self._groups_before = {step.group.cascades.stop: step.group.start for step in steps if isinstance(step, Step)}
        return steps[::-1]

    def _best(self) -> _Path | None:
        states: list[list[_Path]] = [list(self._starts())]
        for stop in range(1, len(self._network.layers) + 1):
            found = self._arrivals(stop, states)
            for best in self._ranked(found, stop)[:_MOVED_STATES]:
                _keep_best(found, self._moves(best, stop))
            states.append(self._promising(self._ranked(found, stop)))
        return min(states[-1], key=lambda path: path.cost, default=None)

    def _arrivals(self, stop: int, states: Sequence[Sequence[_Path]]) -> dict[Resident, _Path]:
        """The best path to each state at a cut, from the `states` at the cuts before it."""
        found: dict[Resident, _Path] = {}
        starts = [start for start in self._candidates.starts(stop) if states[start]]
        spent = {start: min(path.cost for path in states[start]) for start in starts}
        goals = [spent[at] + _NEAR_ENOUGH * (self._least_before[stop] - self._least_before[at]) for at in starts]
        cheapest = dearest = math.inf
        for index, group in enumerate(self._groups(stop, starts)):
            if cheapest > goals[index]:
                # No state is worth more than another and the transfers that would turn that one into it.
                most_cost = dearest + traffic_cost(self._machine.sram_bytes, self._machine) - spent[group.start]
                _keep_best(found, self._steps(group, states[group.start], most_cost))
                costs = [path.cost for path in found.values()] or [math.inf]
                cheapest, dearest = min(costs), max(costs)
            if all(cheapest <= goal for goal in goals[index + 1 :]):
                break
        return found

    def _later_reads(self, tensor: Storage, cut: int) -> int:
        readers = self._network.readers[tensor]
        return len(readers) - bisect_left(readers, cut)

    def _ranked(self, paths: Mapping[Resident, _Path], cut: int) -> list[_Path]:
        """By their cost so far, less the traffic that what they hold is likely to save."""
        price = _REREAD_SHARE * TRAFFIC_PRICE / self._machine.dram_bytes_per_cycle
        saved = {tensor: price * tensor.nbytes * self._later_reads(tensor, cut) for tensor in frozenset().union(*paths)}
        return sorted(paths.values(), key=lambda path: path.rank - math.fsum(map(saved.__getitem__, path.resident)))

    def _moves(self, path: _Path, cut: int) -> Iterator[_Path]:
        """For tensors with many readers to come, as in a DenseNet: bring in the largest that fits, or send out some."""
        if not (self._settings.keep_on_chip and self._settings.spill):
            return
        shared = [t for t in self._shared if self._network.makers.get(t, -1) < cut and self._later_reads(t, cut) > 1]
        room = self._machine.sram_bytes - _bytes(path.resident)
        absent = [tensor for tensor in shared if tensor not in path.resident and tensor.nbytes < room]
        present = [tensor for tensor in shared if tensor in path.resident]
        counts = {ceil_div(len(present) * quarters, 4) for quarters in range(1, 5)} | {1}
        for move in Move(loaded=tuple(absent[-1:])), *(Move(evicted=tuple(present[:n])) for n in sorted(counts)):
            if moved := frozenset(move.loaded + move.evicted):
                cost = traffic_cost(_bytes(moved), self._machine)
                yield _Path(path.cost + cost, path.rank + cost, 0, path.resident ^ moved, move, path)

    @staticmethod
    def _promising(ranked: Sequence[_Path]) -> list[_Path]:
        """The cheapest few, and an even choice of those that hold less SRAM than all cheaper ones.

        What a full SRAM costs shows only later. Whatever follows fits an empty one, so that state is always kept.
        """
        lighter, least = [], min((_bytes(path.resident) for path in ranked[:_STATES_PER_CUT]), default=0)
        for path in ranked[_STATES_PER_CUT:]:
            if _bytes(path.resident) < least:
                lighter.append(path)
                least = _bytes(path.resident)
        return [*ranked[:_STATES_PER_CUT], *lighter[:: -max(ceil_div(len(lighter), _STATES_PER_CUT), 1)]]

    def _greedy(self) -> _Path | None:
        """It goes back on a choice only if nothing can follow it."""
        stack, seen = [iter([(0, path) for path in self._starts()])], set[tuple[int, Resident]]()
        while stack:
            cut, path = next(stack[-1], (0, None))
            if path is None:
                stack.pop()
            elif cut == len(self._network.layers):
                return path
            elif (cut, path.resident) not in seen:
                seen.add((cut, path.resident))
                stack.append(self._greedy_steps(cut, path))
        return None

    def _greedy_steps(self, start: int, path: _Path) -> Iterator[tuple[int, _Path]]:
        """Those that spill nothing, shortest first, and then the others, by how little they spill."""
        network, spilling = self._network, []
        for stop in range(start + 1, min(start + LONGEST_CASCADE, len(network.layers)) + 1):
            if start not in self._candidates.starts(stop):
                continue
            made = {layer.output.tensor for layer in network.layers[start:stop]}.difference(network.outputs)
            for step in self._steps(next(self._groups(stop, [start])), [path]):
                if spilled := sum(tensor.nbytes for tensor in made - step.resident if self._last_use[tensor] >= stop):
                    spilling.append((spilled, stop, step))
                else:
                    yield stop, step
        yield from ((stop, step) for _, stop, step in sorted(spilling, key=lambda found: found[:2]))

    def _starts(self) -> Iterator[_Path]:
        inputs, readers = self._network.inputs, self._network.readers
        choices = [frozenset(tensor for tensor in inputs if readers[tensor])]
        if not self._settings.resident_edges:
            shared = frozenset(tensor for tensor in inputs if len(readers[tensor]) > 1 and self._settings.keep_on_chip)
            choices = [frozenset(), shared] if shared else [frozenset()]
        for resident in choices:
            cost = traffic_cost(_bytes(resident), self._machine)
            yield _Path(cost, cost, 0, resident, Move(tuple(tensor for tensor in inputs if tensor in resident)))

    def _groups(self, stop: int, starts: Sequence[int]) -> Iterator[Group]:
        """Those from each of `starts`, which fall, up to `stop`."""
        if starts:
            cuts = cuts_for(self._network.layers[starts[-1] : stop], self._ticks, self._machine, self._settings)
            cascades, group = Cascades(self._network, stop, cuts), None
            for start in reversed(range(starts[-1], stop)):
                group = Group(cascades, start, group, self._machine, self._costs[start], self._settings.overwrite)
                if start in starts:
                    yield group

    def _steps(self, group: Group, paths: Sequence[_Path], most_cost: float = math.inf) -> Iterator[_Path]:
        """The best way to run a group after each path, for each choice of what stays in SRAM."""
        stop, sram_bytes = group.cascades.stop, self._machine.sram_bytes
        made = [layer.output.tensor for layer in group.layers if self._last_use[layer.output.tensor] >= stop]
        choices, possible = [(kept, _bytes(kept)) for kept in self._kept_choices(made)], self._donors(group)
        usable, situations, origins = 1 - max(self._headroom[group.start : stop]), [], []
        for path in paths:
            held, survivors = _bytes(path.resident), frozenset(t for t in path.resident if self._last_use[t] >= stop)
            for kept, size in choices:
                donors = {
                    tensor: donor for donor, tensor in possible.items() if tensor in kept and donor in path.resident
                }
                room = sram_bytes * (usable if held or size or group.start + 1 < stop else 1) - held - size
                if room + _bytes(donors) >= 0:
                    situations.append(Situation(path.resident | kept, donors, room, path.credit))
                    origins.append((path, survivors | kept, donors))
        if not situations:
            return
        for index, choice in best_tilings(group, situations, self._machine, self._settings, most_cost):
            path, after, donors = origins[index]
            step = Step(group, choice.tiling, after, donors)
            yield _Path(path.cost + choice.cost, path.cost + choice.rank, choice.credit, after, step, path)

    def _donors(self, group: Group) -> dict[Storage, Storage]:
        """Each tensor from before the group that one layer could write its output over, with that output."""
        found, network = {}, self._network
        for index, layer in enumerate(group.layers if self._settings.overwrite else (), group.start):
            for donor in (read.operand.tensor for read in layer.overwritable):
                readers = [reader for reader in network.readers[donor] if reader >= group.start]
                if network.makers.get(donor, -1) < group.start and readers == [index] == [self._last_use[donor]]:
                    found[donor] = layer.output.tensor
        return found

    def _kept_choices(self, made: list[Storage]) -> Iterator[Resident]:
        outputs, settings = self._network.outputs, self._settings
        must = frozenset(t for t in made if (settings.resident_edges if t in outputs else not settings.spill))
        free = sorted((t for t in made if t not in must and settings.keep_on_chip), key=lambda t: t.nbytes)
        for count in range(len(free) + 1):
            for kept in combinations(free, count) if len(free) <= 3 else [free[:count]]:
                yield must.union(kept)


def _keep_best(found: dict[Resident, _Path], paths: Iterable[_Path]) -> None:
    for path in paths:
        if path.resident not in found or path.rank < found[path.resident].rank:
            found[path.resident] = path


def _bytes(tensors: Iterable[Storage]) -> int:
    return sum(tensor.sram_bytes for tensor in tensors)
