import csv
import itertools
import random
from pathlib import Path
from typing import Any, Literal

import pytest

from pocketgraph.runtime.planner import Buffer, arena_bytes, peak_live_bytes, plan_memory
from pocketgraph.schema.errors import Error


def assert_apart(buffers: list[Buffer], offsets: list[int]) -> None:
    assert min(offsets) >= 0
    for ((start, end, size), at), ((start2, end2, size2), at2) in itertools.combinations(
        zip(buffers, offsets, strict=True), 2
    ):
        assert max(start, start2) >= min(end, end2) or max(at, at2) >= min(at + size, at2 + size2)


def random_buffers(seed: int, count: int, steps: int) -> list[Buffer]:
    rng = random.Random(seed)
    starts = [rng.randrange(steps) for _ in range(count)]
    return [(start, start + rng.randrange(steps // 2), rng.randrange(1000)) for start in starts]


@pytest.mark.parametrize("seed", range(8))
def test_buffers_alive_together_stay_apart_and_aligned(seed: int) -> None:
    buffers, alignment = random_buffers(seed, 25, 20), (1, 3, 16, 64)[seed % 4]
    offsets = plan_memory(buffers, alignment)
    assert_apart(buffers, offsets)
    assert all(offset % alignment == 0 for offset in offsets)


def test_hundreds_of_buffers_alive_together() -> None:
    buffers = [(start % 7, 5 + start % 7, size + 1) for start, _, size in random_buffers(0, 300, 50)]
    offsets = plan_memory(buffers)
    assert_apart(buffers, offsets)
    assert arena_bytes(buffers, offsets) <= 1.02 * peak_live_bytes(buffers)


def test_the_end_is_exclusive() -> None:
    assert plan_memory([(0, 1, 8), (1, 2, 8)]) == [0, 0]
    assert peak_live_bytes([(0, 1, 8), (1, 2, 8), (0, 2, 1), (1, 1, 99)]) == 9


def test_nothing_to_place() -> None:
    assert plan_memory([]) == []
    assert plan_memory([(3, 3, 10), (0, 9, 0)]) == [0, 0]


@pytest.mark.parametrize("effort", ["fast", "best"])
def test_a_chain_that_largest_first_packs_badly(effort: Literal["fast", "best"]) -> None:
    # Largest first puts both 10s at 0, then 6 at 10 and 5 at 16.
    buffers = [(0, 2, 10), (1, 3, 6), (2, 4, 5), (3, 5, 10)]
    assert arena_bytes(buffers, plan_memory(buffers, effort=effort)) == 16


def test_a_long_network_packs_to_its_peak() -> None:
    rng = random.Random(0)
    buffers = [(step, step + (5 if step % 3 == 0 else 2), rng.choice([1, 1, 6]) << 10) for step in range(3000)]
    assert arena_bytes(buffers, plan_memory(buffers, 64)) <= 1.02 * peak_live_bytes(buffers)


def test_the_search_reassembles_a_cut_rectangle() -> None:
    rng = random.Random(3)
    buffers = [(0, 1000, 100_000)]
    while len(buffers) < 60:
        start, end, size = buffers.pop(
            max(range(len(buffers)), key=lambda i: (buffers[i][1] - buffers[i][0]) * buffers[i][2])
        )
        step, part = rng.randint(start, end), rng.randint(0, size)
        across = [(start, step, size), (step, end, size)]
        buffers += across if rng.random() < 0.5 else [(start, end, part), (start, end, size - part)]
    best = plan_memory(buffers, effort="best")
    assert_apart(buffers, best)
    assert arena_bytes(buffers, best) == 100_000
    assert plan_memory(buffers, effort="best") == best


def test_a_hard_case(shared: Path) -> None:
    with (shared / "allocation" / "B.csv").open() as file:
        buffers = [(int(row["lower"]), int(row["upper"]), int(row["size"])) for row in csv.DictReader(file)]
    offsets = plan_memory(buffers, effort="best")
    assert_apart(buffers, offsets)
    assert arena_bytes(buffers, offsets) <= 1.1 * 2**20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([(2, 1, 4)],), "buffer 0"),
        (([(0, 1, 4), (0, 1, -4)],), "buffer 1"),
        (([(0, 1)],), "three whole numbers"),
        (([(0, 1, 2.5)],), "three whole numbers"),
        (([], 0), "alignment"),
        (([], 1, "quick"), "effort"),
    ],
)
def test_bad_input(arguments: tuple[Any, ...], message: str) -> None:
    with pytest.raises(Error, match=message):
        plan_memory(*arguments)
