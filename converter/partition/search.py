"""Chooses partitions and their processors for the least estimated latency. It knows only costs and edges.

Partitions form no cycle exactly when they are consecutive runs of some topological order. Tensors cross between
partitions through the CPU's memory, so what a run costs does not depend on the others, and the best cuts of one order
are a shortest path, which is found exactly. The search is then over orders, and prefers those that bring together the
nodes that want the same processor.
"""

from __future__ import annotations

import heapq
import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# How many nodes may be visited over all the orders that are tried, and the fewest and the most orders.
_WORK, _FEWEST_ORDERS, _MOST_ORDERS = 8000, 5, 100


@dataclass(frozen=True)
class Processor:
    launch_seconds: float  # For each partition.
    seconds_per_byte: float  # For each tensor that enters or leaves a partition.


@dataclass(frozen=True)
class Edge:
    """A tensor. One of size 0 only orders its nodes."""

    size: int
    producer: int | None  # None for an input of the graph.
    consumers: tuple[int, ...]
    is_output: bool = False


@dataclass(frozen=True)
class Problem:
    """Nodes are numbered in a topological order, and each can run on at least one processor."""

    processors: Sequence[Processor]
    seconds: NDArray[np.float64]  # [node, processor]; infinite where it cannot run.
    edges: Sequence[Edge]


@dataclass(frozen=True)
class Run:
    processor: int
    nodes: tuple[int, ...]


@dataclass(frozen=True)
class Plan:
    runs: tuple[Run, ...]  # Each needs only those before it.
    seconds: float  # With the runs one after another.


def solve(problem: Problem) -> Plan:
    count = len(problem.seconds)
    graph, generator = _Graph(problem), random.Random(0)
    fastest: list[int] = problem.seconds.argmin(axis=1).tolist()
    best = _best_cuts(problem, graph, list(range(count)))
    for attempt in range(min(max(_WORK // max(count, 1), _FEWEST_ORDERS), _MOST_ORDERS)):
        wishes = _wishes(problem, best, fastest, attempt, generator)
        ranks = list(range(count))
        if attempt >= _FEWEST_ORDERS:
            generator.shuffle(ranks)
        order = graph.order(wishes, ranks, backwards=attempt % 2 == 1)
        plan = _best_cuts(problem, graph, order)
        if plan.seconds < best.seconds * (1 - 1e-9):
            best = plan
    return best


def _wishes(problem: Problem, best: Plan, fastest: list[int], attempt: int, generator: random.Random) -> list[int]:
    """The processor by which to group each node: first its fastest, then its place in the best plan, then mutations."""
    if attempt < 2:
        return fastest
    wishes = list(fastest)
    for run in best.runs:
        for node in run.nodes:
            wishes[node] = run.processor
    if attempt >= _FEWEST_ORDERS:
        target, share = generator.randrange(len(problem.processors)), generator.random()
        for node in np.flatnonzero(np.isfinite(problem.seconds[:, target])).tolist():
            if generator.random() < share:
                wishes[node] = target
    return wishes


class _Graph:
    def __init__(self, problem: Problem) -> None:
        nodes = range(len(problem.seconds))
        self.reads: list[list[int]] = [[] for _ in nodes]  # Edges, as are `writes`.
        self.writes: list[list[int]] = [[] for _ in nodes]
        self.before: list[list[int]] = [[] for _ in nodes]  # Nodes, as are `after`.
        self.after: list[list[int]] = [[] for _ in nodes]
        for index, edge in enumerate(problem.edges):
            if edge.producer is not None:
                self.writes[edge.producer].append(index)
            for consumer in dict.fromkeys(edge.consumers):
                self.reads[consumer].append(index)
                if edge.producer is not None:
                    self.before[consumer].append(edge.producer)
                    self.after[edge.producer].append(consumer)

    def order(self, wishes: Sequence[int], ranks: Sequence[int], backwards: bool) -> list[int]:
        """A topological order that stays with one wish for as long as it can, and breaks ties by rank."""
        before, after, sign = (self.after, self.before, -1) if backwards else (self.before, self.after, 1)
        waiting = [len(nodes) for nodes in before]
        ready: dict[int, list[tuple[int, int]]] = {wish: [] for wish in wishes}
        for node, wish in enumerate(wishes):
            if not waiting[node]:
                heapq.heappush(ready[wish], (sign * ranks[node], node))
        order = []
        while heap := min(filter(None, ready.values()), key=lambda heap: heap[0], default=None):
            while heap:
                order.append(heapq.heappop(heap)[1])
                for node in after[order[-1]]:
                    waiting[node] -= 1
                    if not waiting[node]:
                        heapq.heappush(ready[wishes[node]], (sign * ranks[node], node))
        return order[::sign]


def _best_cuts(problem: Problem, graph: _Graph, order: list[int]) -> Plan:
    """The cheapest way to cut `order` into runs."""
    count, edges = len(order), problem.edges
    launch = np.array([processor.launch_seconds for processor in problem.processors])
    per_byte = np.array([[processor.seconds_per_byte] for processor in problem.processors])
    # For the run from each start to the current node: the bytes that cross its boundary, and the seconds of its launch
    # and its nodes on each processor, on top of the best plan for all that comes before it.
    crossing = np.zeros(count)
    seconds = np.zeros((len(launch), count))
    made_at, touched_at = [-1] * len(edges), [-1] * len(edges)
    unread = [len(set(edge.consumers)) + edge.is_output for edge in edges]
    total, last_runs = 0.0, []
    for position, node in enumerate(order):
        end = position + 1
        seconds[:, position] = total + launch
        seconds[:, :end] += problem.seconds[node, :, None]
        for index in graph.reads[node]:
            crossing[touched_at[index] + 1 : end] += edges[index].size  # These runs have not seen it yet.
            touched_at[index] = position
            unread[index] -= 1
            if not unread[index]:
                crossing[: made_at[index] + 1] -= edges[index].size  # These hold it from first to last.
        for index in graph.writes[node]:
            made_at[index] = touched_at[index] = position
            if unread[index]:
                crossing[:end] += edges[index].size
        totals = seconds[:, :end] + per_byte * crossing[:end]
        processor, start = divmod(int(totals.argmin()), end)
        total = float(totals[processor, start])
        last_runs.append((processor, start))

    runs: list[Run] = []
    while count:
        processor, start = last_runs[count - 1]
        nodes = order[start:count]
        if runs and runs[-1].processor == processor:  # Only rounding cuts between two runs of one processor.
            nodes += runs.pop().nodes
        runs.append(Run(processor, tuple(sorted(nodes))))
        count = start
    return Plan(tuple(reversed(runs)), total)
