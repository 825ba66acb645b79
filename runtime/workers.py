"""Python's own threads: one for each processor that a model runs on, and one for `run_async`."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from pocketgraph.runtime.forks import LOADING
from pocketgraph.schema.errors import require

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

_MOST_THREADS = 256


def check_threads(threads: int) -> int:
    valid = isinstance(threads, int) and 1 <= threads <= _MOST_THREADS
    require(valid, f"cannot run on {threads!r} threads; give a whole number from 1 to {_MOST_THREADS}")
    return threads


class Workers:
    """One thread for each lane, started when first needed, and again in a forked child."""

    def __init__(self) -> None:
        self._pools: dict[tuple[int, str], ThreadPoolExecutor] = {}

    def submit(self, lane: str, job: Callable[[], object]) -> Future[object]:
        key = os.getpid(), lane
        if key not in self._pools:
            with LOADING:
                from concurrent.futures import ThreadPoolExecutor

            self._pools.setdefault(key, ThreadPoolExecutor(1, f"pocketgraph-{lane}"))
        return self._pools[key].submit(job)
