"""What each tiling of a group costs: an estimate of its cycles, plus a price on its traffic.

A schedule carries *credit* from group to group: the bytes of coming weights that idle bus time and spare SRAM have
let it prefetch.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pocketgraph.delegates.npu.compiler.cascade import tensor_of
from pocketgraph.delegates.npu.compiler.groups import BUFFERED, STREAMED, Group, LayerCost, Tiling, picks
from pocketgraph.delegates.npu.compiler.network import Layer, Storage
from pocketgraph.delegates.npu.compiler.settings import Settings
from pocketgraph.delegates.npu.machine import Machine
from pocketgraph.schema.types import Array

TRAFFIC_PRICE = 8.0
"""Cycles for each cycle on the bus: DRAM costs energy even when its time is hidden."""
_SCORES_PRICE = 1e6  # Times that, for an attention's scores: they go to DRAM only if nothing else fits.
_INSTRUCTION_BYTES = 600  # The price of one, as time on the bus: it lengthens the stream, and the check at load.
_LATENESS = 0.5  # A buffer of weights is free late by this times its share of SRAM, so small slices prefetch better.
_CREDIT_WORTH = 0.5  # How much of the credit a schedule can expect to use.


class Choice(NamedTuple):
    cost: float
    rank: float
    """The cost, less what the credit is worth."""
    credit: float
    tiling: Tiling


class Situation(NamedTuple):
    """What a group starts from."""

    resident: Collection[Storage]
    """The tensors that are whole in SRAM while it runs."""
    overwriting: Collection[Storage]
    """Those of them that it could make over another."""
    room: float
    """The bytes of SRAM that they leave."""
    credit: float


def own_bytes(group: Group, settings: Settings) -> tuple[Array, Array]:
    """For each tiling: the SRAM for weights, and that with the inner rings, which is infinite if it is ruled out."""
    sums, cuts, is_cascade = group.sums, group.cascades.cuts, len(group.layers) > 1
    is_sliced = cuts.slices.counts > 1
    held = sums.weight_bytes * (1 + BUFFERED * is_sliced)
    weights = np.where(STREAMED, sums.largest_weight_bytes * (1 + BUFFERED), held)
    modes = ((settings.stream_weights and is_cascade) >= STREAMED) & (settings.double_buffer >= BUFFERED)
    allowed = sums.is_allowed & (~is_sliced | settings.slice_cascades | (not is_cascade)) & modes
    ticks = np.zeros((len(cuts.tick_lengths), 1, 1))
    return weights, np.where(allowed, weights + sums.inner_bytes + ticks, np.inf)


def best_tilings(
    group: Group, situations: Sequence[Situation], machine: Machine, settings: Settings, most_cost: float
) -> Iterator[tuple[int, Choice]]:
    """The position of each situation in which some tiling fits, with the best.

    All are costed at once, in arrays with a row for each situation and a column for each tiling that might fit.
    Those are left out whose layers and weights alone cost more than `most_cost`.
    """
    sums, rate, latency = group.sums, machine.dram_bytes_per_cycle, machine.dram_latency_cycles
    weight_room, own = own_bytes(group, settings)
    overwriting = list({tensor: None for situation in situations for tensor in situation.overwriting})
    room, credit = np.array([(each.room, each.credit) for each in situations]).T[:, :, None]
    own_price = (TRAFFIC_PRICE * sums.stored_bytes + _INSTRUCTION_BYTES * sums.instructions) / rate
    most_room = room.max() + sum(tensor.sram_bytes for tensor in overwriting)
    tilings = np.nonzero((own <= most_room) & (sums.cycles + own_price <= most_cost))
    if not len(tilings[0]):
        return

    def picked(array: Array) -> Array:
        return picks(array, tilings)

    tensors, outputs = list(map(tensor_of, group.edges)), group.cascades.network.outputs
    rings = list(dict.fromkeys(group.edges.values()))
    ring_of = np.array([[ring is each for each in rings] for ring in group.edges.values()], float)
    rolls = np.array([[tensor not in each.resident for tensor in tensors] for each in situations], float)
    spare = room - own[tilings] - rolls @ ring_of @ np.array([picked(ring.nbytes) for ring in rings], float)
    for tensor in overwriting:
        saved = tensor.sram_bytes * picked(group.is_made_once(tensor))
        spare += np.array([[tensor in each.overwriting] for each in situations]) * saved
    fits = spare >= 0
    rows, columns = np.flatnonzero(fits.any(axis=1)), np.flatnonzero(fits.any(axis=0))
    if not len(rows):
        return
    tilings, spare = tuple(each[columns] for each in tilings), spare[rows[:, None], columns]

    moves = np.maximum(rolls[rows], [tensor in outputs for tensor in tensors])
    moving = np.array([ring.moving[:, tilings[2], tilings[3], tilings[4]] for ring in rings])
    traffic = moves * [_SCORES_PRICE if tensor.is_scores else 1 for tensor in tensors] @ ring_of @ moving[:, 0]
    bus, ends, transfers = moves @ ring_of @ moving[:, 1:].swapaxes(0, 1)
    streamed, buffered = tilings[:2]
    loads = np.where(streamed, picked(sums.loads), picked(group.cascades.cuts.slices.counts) - 1)
    # Double buffers hide all transfers but the first stripe in and the last one out.
    hidden = ends + latency * moves.sum(axis=1, keepdims=True)
    busy = picked(sums.cycles) + np.where(buffered, hidden, bus + latency * (transfers + loads))

    weights, stored = picked(sums.loaded_bytes), picked(sums.stored_bytes)
    per_byte = np.maximum(stored / np.maximum(weights, 1) / rate, 1 / machine.decoder_weights_per_cycle)
    first = np.where(streamed, picked(sums.largest_weight_bytes), picked(sums.weight_bytes))
    credit = np.minimum(credit[rows], spare + picked(weight_room)) * (1 - streamed)
    lead_in = np.maximum(first - credit, first * (first * (_LATENESS / machine.sram_bytes))) * per_byte
    later = np.maximum(weights - np.maximum(credit, first), 0) * per_byte
    running = np.maximum(busy + later * (1 - buffered), bus + later)
    costs = lead_in + running + TRAFFIC_PRICE / rate * traffic + picked(own_price)
    idle_bytes = (running - bus - later) * rate
    credit = np.minimum(spare, np.maximum(credit - weights, 0) + idle_bytes) * settings.prefetch
    ranks = np.where(spare >= 0, costs - credit * (_CREDIT_WORTH / rate), np.inf)

    best = np.arange(len(rows)), ranks.argmin(axis=1)
    choices = zip(*(each[best[1]].tolist() for each in tilings), strict=True)
    figures = (each[best].tolist() for each in (costs, ranks, credit))
    yield from zip(rows.tolist(), map(Choice, *figures, map(Tiling._make, choices)), strict=True)


def least_cost(layer: Layer, cost: LayerCost, machine: Machine) -> float:
    """Of a layer in one piece, with its feature maps on chip and its weights loaded while it runs."""
    loading = layer.parameter_bytes * cost.stored_share / machine.dram_bytes_per_cycle
    return max(cost.work.mac_cycles + cost.work.other_cycles, loading) + TRAFFIC_PRICE * loading


def traffic_cost(nbytes: int, machine: Machine) -> float:
    """Of a transfer that nothing hides."""
    return (1 + TRAFFIC_PRICE) * machine.bus_cycles(nbytes)
