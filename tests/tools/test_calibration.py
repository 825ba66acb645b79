"""`devices --calibrate`. No test depends on how long anything takes."""

from dataclasses import asdict, replace
from functools import cache
from itertools import count

import pytest

from pocketgraph.delegates.gpu import drivers
from pocketgraph.devices import Cpu, load_profile
from pocketgraph.runtime import registry
from pocketgraph.runtime.conformance.cases import CASES
from pocketgraph.runtime.delegate import Options
from pocketgraph.schema.errors import Error
from pocketgraph.tools import calibration
from tests.support import missing

PHONE = load_profile("phone")
LAPTOP = replace(
    PHONE,
    cpu=Cpu(float_gmacs=300, int8_gmacs=900, memory_gb_per_s=90, op_us=0.5),
    gpu=replace(PHONE.gpu, float_gmacs=2500, int8_gmacs=1500, memory_gb_per_s=400, op_us=4, launch_us=30),
)


@pytest.fixture(autouse=True)
def probes_made_once(monkeypatch, probes=cache(calibration.probes)):  # noqa: B008
    monkeypatch.setattr(calibration, "probes", probes)


@pytest.fixture
def no_driver(monkeypatch, tmp_path):
    monkeypatch.setenv("POCKETGRAPH_OPENCL", str(tmp_path / "gone.so"))


@pytest.fixture
def a_driver():
    try:
        drivers.choose(allow_cpu=True)
    except Error:
        missing("no OpenCL device works")


def like(profile):
    """A machine on which everything takes just what the partitioner estimates for `profile`."""

    def seconds(name, graph):
        nodes = sum(map(registry.find(name)(Options(profile=profile)).cost, graph.nodes))
        if name == "cpu":
            return nodes + 3e-6
        transferred = sum(value.type.nbytes for value in graph.inputs + graph.outputs)
        return nodes + profile.gpu.launch_us * 1e-6 + transferred / profile.gpu.transfer_gb_per_s * 1e-9

    return lambda delegate, cases: [seconds(delegate.name, case.graph) for case in cases]


@pytest.mark.usefixtures("a_driver")
@pytest.mark.parametrize("machine", [PHONE, LAPTOP], ids=["phone", "laptop"])
def test_it_finds_the_figures_of_a_made_up_machine(machine):
    found = calibration.calibrate("mine", like(machine))
    assert asdict(found.profile.cpu) == pytest.approx(asdict(machine.cpu), rel=0.1)
    for key in *asdict(machine.cpu), "launch_us", "transfer_gb_per_s":
        assert getattr(found.profile.gpu, key) == pytest.approx(getattr(machine.gpu, key), rel=0.1), key
    assert max(found.worst_factors.values()) < 1.05


@pytest.mark.usefixtures("a_driver")
def test_a_gpu_that_fails_is_left_out():
    def measure(delegate, cases):
        if delegate.name == "gpu":
            raise Error("the device was lost")
        return like(PHONE)(delegate, cases)

    found = calibration.calibrate("mine", measure)
    assert (found.profile.gpu, found.gpu_problem) == (None, "the device was lost")


def test_the_quickest_round_counts():
    """By this clock a run takes 30 ms in the first round, 10 in the second and 20 in the third."""
    moments = iter([0, 0.03, 0.06, *(1 + 0.01001 * i for i in range(5)), *(2 + 0.02001 * i for i in range(3))])
    delegate = registry.find("cpu")()
    assert calibration.time_cases(delegate, [CASES["float32/conv 1x1"]()], moments.__next__) == [pytest.approx(0.01001)]


@pytest.mark.usefixtures("no_driver")
def test_the_profile_that_it_writes_serves_convert(cli, monkeypatch):
    monkeypatch.setattr(calibration.time_cases, "__defaults__", (count().__next__,))  # One run of each, at any speed.
    text = cli("devices --calibrate -o mine.toml").out
    assert "left out: no OpenCL driver works" in text
    profile = load_profile("mine.toml")
    assert (profile.name, profile.gpu) == ("mine", None)
    assert f"{profile.cpu.float_gmacs:g} GMAC/s in float" in text
    cli("convert model.py --device mine.toml")


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--calibrate", "name it, as in -o"),
        ("-o mine.toml", "add --calibrate"),
        ("--calibrate -o small.pocket", "ends in .toml"),
        ("--calibrate -o nowhere/mine.toml", "there is no folder"),
        ("--calibrate --check -o mine.toml", "not allowed with"),
    ],
)
def test_refusals(cli, flags, advice):
    assert advice in cli.error(f"devices {flags}")
