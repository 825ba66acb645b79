"""Random placement problems, and their best plans by exhaustive search."""

import math
import random
from collections.abc import Collection

import numpy as np

from pocketgraph.converter.partition.search import Edge, Problem, Processor


def random_problem(seed: int, count: int) -> Problem:
    """Nodes, launches and transfers cost about the same, which is when the choice is hard."""
    rng = random.Random(seed)
    processors = [Processor(0, 0)] + [Processor(rng.uniform(0, 4), rng.uniform(0, 0.02)) for _ in range(2)]
    supported = rng.uniform(0.5, 1)
    seconds = [
        [work] + [work * rng.uniform(0.02, 0.8) if rng.random() < supported else math.inf for _ in range(2)]
        for work in (rng.expovariate(0.2) for _ in range(count))
    ]
    readers: dict[int, list[int]] = {source: [] for source in range(-2, count)}
    for node in range(count):
        for _ in range(rng.choice([1, 1, 2, 3])):
            readers[rng.randrange(max(-2, node - 6), node)].append(node)
    edges = [
        Edge(rng.randrange(1, 200), source if source >= 0 else None, tuple(nodes), source >= 0 and not nodes)
        for source, nodes in readers.items()
    ]
    return Problem(processors, np.array(seconds), edges)


def run_seconds(problem: Problem, processor: int, nodes: Collection[int]) -> float:
    crossing = 0
    for edge in problem.edges:
        inside = [consumer in nodes for consumer in edge.consumers]
        if (edge.is_output or not all(inside)) if edge.producer in nodes else any(inside):
            crossing += edge.size
    figures = problem.processors[processor]
    work = sum(float(problem.seconds[node, processor]) for node in nodes)
    return figures.launch_seconds + work + crossing * figures.seconds_per_byte


def is_closed(problem: Problem, nodes: Collection[int]) -> bool:
    """Whether the nodes need no others."""
    needed = (edge.producer for edge in problem.edges if any(consumer in nodes for consumer in edge.consumers))
    return all(producer is None or producer in nodes for producer in needed)


def exhaustive_seconds(problem: Problem) -> float:
    """Every acyclic plan is a chain of closed sets of nodes, and this tries every chain."""
    count = len(problem.seconds)
    subsets = (frozenset(node for node in range(count) if mask >> node & 1) for mask in range(1, 1 << count))
    best: dict[frozenset[int], float] = {frozenset(): 0.0}
    for nodes in subsets:
        if is_closed(problem, nodes):
            best[nodes] = min(
                seconds + run_seconds(problem, processor, nodes - done)
                for done, seconds in best.items()
                if done < nodes
                for processor in range(len(problem.processors))
            )
    return best[frozenset(range(count))]
