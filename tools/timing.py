"""Timing that is fair on a busy machine: the contenders take turns, and only ratios within a round are compared."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pocketgraph.runtime.delegate import Timing
from pocketgraph.runtime.executable import Executable, Step, allocate_arena
from pocketgraph.schema.types import Array

_ROUNDS, _TURN_SECONDS, _SLOW_SECONDS = 15, 0.08, 0.5


def interleaved(calls: Sequence[Callable[[], object]], rest: float = 0) -> list[list[float]]:
    """For each call, its median seconds in each round. A `rest` before each turn lets others' workers fall asleep."""
    first = [_turn(call, 0) for call in calls]  # It also warms caches and starts thread pools.
    rounds = [
        [_turn(call, _TURN_SECONDS, rest) for call in calls]
        for _ in range(3 if max(first) > _SLOW_SECONDS else _ROUNDS)
    ]
    return [list(seconds) for seconds in zip(*rounds, strict=True)]


def _turn(call: Callable[[], object], duration: float, rest: float = 0) -> float:
    time.sleep(rest)
    times, start = list[float](), time.perf_counter()
    end = start + duration
    while not times or start < end:
        call()
        times.append((now := time.perf_counter()) - start)
        start = now
    return statistics.median(times)


@dataclass(frozen=True)
class Span:
    """One step of one run, in seconds from the run's start."""

    step: Step
    start: float
    seconds: float
    parts: Sequence[Timing]
    """Its fused steps, in order; one for the whole if its delegate cannot tell them apart."""


def timeline(executable: Executable, inputs: Sequence[Array], runs: int) -> list[list[Span]]:
    """The steps of each of several runs, in the executable's order, after one run to warm up."""
    arena, found = allocate_arena(executable.arena_bytes), dict[Step, Span]()

    def run_step(step: Step, inputs: Sequence[Array], outputs: Sequence[Array], scratch: Array) -> None:
        start = time.perf_counter()
        if (parts := step.program.profile(inputs, outputs, scratch)) is None:
            step.program.run(inputs, outputs, scratch)
        seconds = time.perf_counter() - start
        found[step] = Span(step, start - origin, seconds, parts or [Timing(step.graph.nodes, seconds)])

    spans = []
    for _ in range(1 + runs):
        origin = time.perf_counter()
        executable.run(inputs, arena, run_step)
        spans.append([found[step] for step in executable.steps])
    return spans[1:]
