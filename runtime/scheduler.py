"""The order of an executable's steps, and running those on different processors at the same time.

Each processor is a lane that runs its steps in order. A step starts once those that it reads from have ended.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from pocketgraph.runtime.workers import Workers
from pocketgraph.schema.graph import Graph

if TYPE_CHECKING:
    from concurrent.futures import Future

HOST = "cpu"
"""The lane of the calling thread."""


class Schedule:
    """Steps are given by position. One with no lane, which is control flow, may use any, and so runs alone."""

    def __init__(self, graphs: Sequence[Graph], lanes: Sequence[str | None]) -> None:
        self.lanes = [lane or HOST for lane in lanes]
        self.waits: list[set[int]] = []
        self._before: list[int] = []  # For each step, a bit for each one that has surely ended when it starts.
        makers = {value: i for i, graph in enumerate(graphs) for value in graph.outputs}
        latest: dict[str | None, int] = {}
        for i, (graph, lane) in enumerate(zip(graphs, lanes, strict=True)):
            waits = {makers[value] for value in graph.inputs if value in makers}
            waits |= {step for other, step in latest.items() if lane is None or other in (lane, None)}
            before = 0
            for step in waits:
                before |= self._before[step] | 1 << step
            self.waits.append(waits)
            self._before.append(before)
            latest[lane] = i
        self.overlaps = any(before != (1 << i) - 1 for i, before in enumerate(self._before))

    def lifetime(self, users: Sequence[int]) -> tuple[int, int]:
        """For memory that these steps use: the first of them, and the step from which none can still be running."""
        if not self.overlaps:
            return min(users), max(users) + 1
        mask = sum(1 << step for step in set(users))
        return min(users), 1 + max(i for i, before in enumerate(self._before) if before & mask != mask)

    def run(self, workers: Workers, run_step: Callable[[int], object]) -> None:
        """Return, or raise the first failure, only when no step is running: they share the arena."""
        ended = [threading.Event() for _ in self.lanes]
        failures: list[BaseException] = []

        def fail(error: BaseException) -> None:
            failures.append(error)
            for event in ended:
                event.set()

        def run_lane(steps: Iterable[int]) -> None:
            try:
                for step in steps:
                    for earlier in self.waits[step]:
                        ended[earlier].wait()
                    if failures:
                        return
                    run_step(step)
                    ended[step].set()
            except BaseException as error:
                fail(error)

        lanes: dict[str, list[int]] = {HOST: []}
        for step, lane in enumerate(self.lanes):
            lanes.setdefault(lane, []).append(step)
        running: list[Future[object]] = []
        try:
            for lane in lanes.keys() - {HOST}:
                running.append(workers.submit(lane, lambda steps=lanes[lane]: run_lane(steps)))  # type: ignore[misc]
            run_lane(lanes[HOST])
            for future in running:
                future.result()
        except BaseException as error:  # Ctrl-C while waiting.
            fail(error)
            for future in running:
                future.result()
        if failures:
            raise failures[0]
