import math

import numpy as np
import pytest

from pocketgraph.converter.partition.search import Edge, Problem, Processor, Run, solve
from tests.converter.partition.problems import exhaustive_seconds, is_closed, random_problem, run_seconds


def check_plan(problem: Problem) -> float:
    plan, done = solve(problem), []
    for run in plan.runs:
        done += run.nodes
        assert is_closed(problem, set(done))
    assert sorted(done) == list(range(len(problem.seconds)))
    assert plan.seconds == pytest.approx(sum(run_seconds(problem, run.processor, set(run.nodes)) for run in plan.runs))
    return plan.seconds


@pytest.mark.parametrize("seed", range(25))
def test_small_plans_are_within_5_percent_of_the_best(seed: int) -> None:
    problem = random_problem(seed, 5 + seed % 5)
    assert check_plan(problem) <= 1.05 * exhaustive_seconds(problem)


def test_a_large_plan_is_acyclic_and_beats_the_cpu() -> None:
    problem = random_problem(0, 200)
    assert check_plan(problem) < 0.8 * problem.seconds[:, 0].sum()


def test_a_partition_never_surrounds_a_node_that_it_waits_for() -> None:
    """a = conv(x); a + cpu_only(a)"""
    edges = [Edge(1, None, (0,)), Edge(1, 0, (1, 2)), Edge(1, 1, (2,)), Edge(1, 2, (), is_output=True)]
    plan = solve(Problem([Processor(0, 0), Processor(1, 0)], np.array([[9, 1], [1, math.inf], [9, 1]]), edges))
    assert plan.runs == (Run(1, (0,)), Run(0, (1,)), Run(1, (2,)))
    assert plan.seconds == 5
