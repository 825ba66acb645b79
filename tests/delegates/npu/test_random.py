"""Seeded random graphs on random machines, with random switches. benchmarks/npu_fuzz.py runs many more."""

import random

import pytest

from pocketgraph.delegates.npu.compiler import Settings, compile_graph
from pocketgraph.delegates.npu.compiler.cuts import least_bytes
from pocketgraph.delegates.npu.compiler.lowering import lower
from pocketgraph.delegates.npu.compiler.settings import SWITCHES
from pocketgraph.delegates.npu.encoding import decode, encode
from pocketgraph.delegates.npu.figures import measure
from pocketgraph.delegates.npu.verifier import verify
from pocketgraph.schema.types import Rounding
from tests.delegates.npu.networks import assert_exact, machine, random_graph, random_machine


@pytest.mark.parametrize("seed", range(40))
def test_random_graph(seed):
    graph, rng, rounding = random_graph(seed), random.Random(seed), list(Rounding)[seed % 2]
    settings = Settings(**{switch: rng.random() < 0.85 for switch in SWITCHES})
    network = lower(graph, machine(1), rounding, settings.fuse_tables)
    chip = random_machine(seed, max(least_bytes(network, machine(1), index) for index in range(len(network.layers))))
    compiled = compile_graph(graph, chip, rounding, settings)
    assert decode(encode(compiled.executable)) == compiled.executable
    verify(compiled.executable, compiled.network)
    assert_exact(graph, compiled, rounding)
    figures = measure(compiled)
    assert figures.sram_peak_bytes <= chip.sram_bytes
    assert figures.cycles >= figures.cycles_bound
    assert figures.dram_bytes >= figures.dram_bound_bytes
