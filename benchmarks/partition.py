"""The partitioner's quality against exhaustive search on small random graphs, and its time on a large network."""

import argparse
import time

import numpy as np

from pocketgraph.converter.partition import place
from pocketgraph.converter.partition.search import solve
from pocketgraph.devices import load_profile
from pocketgraph.schema import ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.model import Model
from tests.converter.partition.problems import exhaustive_seconds, random_problem


def network(nodes: int) -> Model:
    """Residual blocks in float, every tenth with an op that the GPU lacks."""
    b = Builder()
    x, weight = b.input("x", (1, 28, 28, 64)), b.constant(np.ones((64, 3, 3, 64), np.float32))
    for block in range(nodes // 4):
        y = b(ops.Conv(padding=(1, 1, 1, 1)), x, weight)
        y = b(ops.RELU if block % 10 else ops.Cumsum(3), y)
        x = b(ops.ADD, x, b(ops.Conv(padding=(1, 1, 1, 1)), y, weight))
    return Model.of(b.graph(x))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", type=int, default=200)
    parser.add_argument("--nodes", type=int, default=2000)
    arguments = parser.parse_args()

    model, phone = network(arguments.nodes), load_profile("phone")
    place(network(4), phone)  # Imports the delegates.
    start = time.process_time()
    plan = place(model, phone).entry().plan
    seconds = time.process_time() - start
    assert plan is not None
    print(f"{len(plan.placements):,} nodes into {len(plan.partitions)} partitions: {seconds:.2f} s of CPU", flush=True)

    problems = [random_problem(1000 + seed, 5 + seed % 6) for seed in range(arguments.graphs)]
    excess = np.array([solve(problem).seconds / exhaustive_seconds(problem) - 1 for problem in problems])
    best = np.count_nonzero(excess < 1e-9)
    print(f"{len(excess)} graphs of 5 to 10 nodes: {best} plans are the best, and the worst is {excess.max():.1%} over")


if __name__ == "__main__":
    main()
