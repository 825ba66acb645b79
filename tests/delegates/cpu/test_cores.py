"""How layers are cut for cores of unequal speed, on made-up processors."""

import pytest

from benchmarks.unequal_cores import compile_cores, describe_cores, simulated
from pocketgraph.delegates.cpu.plans import Target, plan_entries
from pocketgraph.runtime.conformance.cases import Storage, make_case
from pocketgraph.schema import ops
from pocketgraph.schema.model import Model
from tests.support import need_program

CAPACITY, CLOCK = "cpu_capacity", "cpufreq/cpuinfo_max_freq"
PHONE = [380] * 6 + [1024] * 2


@pytest.fixture(scope="module")
def shares_on(tmp_path_factory):
    need_program("cc")
    return compile_cores(tmp_path_factory.mktemp("cores"))


@pytest.mark.parametrize(
    ("speeds", "cores", "threads"),
    [
        ([1024] * 4, range(4), 4),
        ([4600, 4800, 4600, 4900], range(4), 4),
        (PHONE, range(8), 2),
        (PHONE, range(6), 4),
        (PHONE, range(8), 1),
        (PHONE, range(8), 9),
        ([], range(4), 4),
        ([1024, 380, "unknown", 380], range(4), 4),
        ([1024, 380, 0, 380], range(4), 4),
    ],
    ids=["equal", "favoured", "the big", "kept to the little", "one", "too many", "unstated", "no number", "zero"],
)
def test_equal_or_unknown_cores_get_a_task_each(shares_on, tmp_path, speeds, cores, threads):
    assert shares_on(describe_cores(tmp_path, CAPACITY, speeds), cores, threads) == threads


@pytest.mark.parametrize("name", [CAPACITY, CLOCK])
@pytest.mark.parametrize(("speeds", "threads"), [([500, 1000], 2), (PHONE, 4), (PHONE, 8), ([300, 800, 800, 1024], 4)])
def test_unequal_cores_end_a_layer_sooner(shares_on, tmp_path, name, speeds, threads):
    shares = shares_on(describe_cores(tmp_path, name, speeds), range(len(speeds)), threads)
    used = sorted(speeds)[-threads:]
    assert simulated([1 / threads] * threads, used) > 1.3 * simulated([1 / shares] * shares, used)


def test_capacities_count_before_clocks(shares_on, tmp_path):
    describe_cores(tmp_path, CLOCK, [2000, 2000])
    assert shares_on(describe_cores(tmp_path, CAPACITY, [500, 1000]), range(2), 2) == 3


@pytest.mark.parametrize(
    "recipe",
    [
        lambda m: m.layer(ops.Linear(), m.input(48, 256), 768, 256),
        lambda m: m.layer(ops.Conv(), m.input(1, 14, 14, 64), 64, 1, 1, 64),
        lambda m: m(ops.ADD, m.input(200_000), m.input(200_000)),
    ],
    ids=["linear", "convolution", "sum"],
)
def test_a_plan_has_the_finer_tasks_in_no_more_memory(recipe):
    model = Model.of(make_case(Storage.FLOAT32, recipe).graph)
    even, fine = (plan_entries(model, Target("dotprod", True, threads=2, shares=count))[0] for count in (2, 6))
    assert even.steps[0].call.tasks < 6 <= fine.steps[0].call.tasks
    assert fine.arena_bytes <= even.arena_bytes
