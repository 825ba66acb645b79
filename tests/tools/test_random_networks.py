"""The seeded part of `python -m benchmarks.random_networks`, and that it can tell right from wrong."""

import functools
import os

import numpy as np
import pytest

from benchmarks import native_build
from benchmarks.random_networks import backends
from pocketgraph.delegates.cpu import usable_kernel_sets
from pocketgraph.delegates.gpu import drivers
from pocketgraph.runtime.conformance import Verdict
from pocketgraph.schema.errors import Error
from pocketgraph.tools.random_networks.layers import KINDS, Layer
from pocketgraph.tools.random_networks.network import Network, draw, from_json
from pocketgraph.tools.random_networks.trial import Backend, Trial, judge, shrunk
from tests.support import missing, need, need_program

SEEDS = 100
EXPORTS = {"tflite": ("ai_edge_litert", SEEDS), "onnx": ("onnxruntime", SEEDS), "coreml": ("coremltools", 12)}


@functools.cache
def trial(seed):
    return Trial(draw(seed))


def declined_on(name, count=SEEDS):
    """The networks that it does not take. Any that it gets wrong fails the test."""
    with backends.opened([name]) as opened:
        results = {trial(seed).network: judge(trial(seed), opened[name]) for seed in range(count)}
        for network, result in results.items():
            if result.verdict is Verdict.FAILED:
                small = shrunk(network, opened[name])
                pytest.fail(
                    f"{small.detail}\npython -m benchmarks.random_networks --on {name} --network '{small.case}'"
                )
    return [network for network, result in results.items() if result.verdict is Verdict.DECLINED]


@pytest.mark.parametrize("name", dict.fromkeys([*usable_kernel_sets(), *native_build.EMULATED_SETS]))
def test_kernel_set(name):
    if name not in usable_kernel_sets():
        if "avx2" not in usable_kernel_sets():
            pytest.skip("the emulation needs AVX2")
        need_program("gcc")
    assert declined_on(name) == []


@pytest.mark.parametrize("name", EXPORTS)
def test_export(name):
    package, count = EXPORTS[name]
    need(package)
    assert declined_on(name, count) == []


def test_exported_c():
    need_program("cc")
    assert declined_on("c", 20) == []


def test_gpu(monkeypatch):
    monkeypatch.setenv("POCKETGRAPH_CACHE", os.devnull)
    try:
        drivers.choose(allow_cpu=True)
    except Error as error:
        missing(str(error))
    assert declined_on("gpu", 12) == []


def test_npu():
    """It takes integer layers, on one picture at a time."""
    for network in declined_on("npu"):
        assert network.scheme not in ("int8", "int16x8") or network.sizes[0][0] > 1


def test_passes():
    assert {network.scheme for network in declined_on("passes")} == {"int8", "int8-dynamic", "int16x8", "int4"}


def test_the_seeded_networks_have_every_feature():
    networks = [draw(seed) for seed in range(SEEDS)]
    assert {layer.kind for network in networks for layer in network.layers} == KINDS.keys()
    assert {len(network.layers) for network in networks} == set(range(2, 9))
    assert {network.threads for network in networks} == {1, 2, 3, 4}
    assert len({(network.scheme, network.rounding) for network in networks}) == 8
    assert any(len(network.sizes) > 1 and network.sizes[0][2] == 1 for network in networks)
    assert [from_json(network.to_json()) for network in networks] == networks


def spoiled(spoil):
    return Backend(lambda trial: [[spoil(y.copy()) for y in outputs] for outputs in trial.expected])


def test_an_integer_network_must_be_equal_bit_for_bit():
    network = Network((Layer("conv", 4, 3, 3), Layer("clamp")), ((1, 6, 6),), 3, "int8", "fixed")
    assert judge(Trial(network), spoiled(lambda y: y)).verdict is Verdict.PASSED
    assert judge(Trial(network), spoiled(lambda y: np.nextafter(y, 9, out=y))).verdict is Verdict.FAILED


@pytest.mark.parametrize(
    ("spoil", "words"),
    [(lambda y: y * np.nan, "off by nan"), (lambda y: y[0], "shapes"), (lambda y: y.item(999), "IndexError")],
)
def test_other_faults_are_caught(spoil, words):
    assert words in judge(Trial(Network((Layer("linear"),), ((1, 2, 2),))), spoiled(spoil)).detail


def test_a_failure_shrinks_to_its_cause():
    def wrong_on_tall_windows(trial):
        wrong = any(layer.kind == "depthwise" and layer.rows >= 3 for layer in trial.network.layers)
        return [[y + wrong for y in outputs] for outputs in trial.expected]

    layers = Layer("conv", 9, 3, 3), Layer("depthwise", rows=7, stride=2), Layer("activation", variant=4)
    small = shrunk(Network(layers, ((2, 9, 4), (2, 17, 4)), 5, "int8", threads=3), Backend(wrong_on_tall_windows))
    assert from_json(small.case) == Network((Layer("depthwise", rows=3),), ((1, 1, 1),))
