import pytest

from pocketgraph.delegates.cpu import usable_kernel_sets
from pocketgraph.runtime import registry

FAULTY = """
import os, signal
from pocketgraph.runtime.reference import ReferenceDelegate

class Faulty(ReferenceDelegate):
    def load(self, graph, blob=b""):
        if graph.nodes[0].op.name == "linear":
            os.kill(os.getpid(), signal.SIGKILL)
        program = super().load(graph)
        program.run = lambda inputs, outputs, scratch: outputs[0].fill(0)
        return program
"""


@pytest.fixture(autouse=True)
def no_driver(monkeypatch, tmp_path):
    """The GPU's own tests try the real one."""
    monkeypatch.setenv("POCKETGRAPH_OPENCL", str(tmp_path / "gone.so"))


def test_it_shows_the_machine_and_the_profiles(cli):
    text = cli("devices").out
    assert f"{usable_kernel_sets()[-1]} (in use)" in text
    assert "no OpenCL driver works" in text
    assert "npu: 256 MACs a cycle at 500 MHz, 384 KiB of SRAM" in text
    profiles = {profile["name"]: profile for profile in cli("devices --json").json["profiles"]}
    assert (profiles["host"]["npu"], profiles["phone"]["npu"]["sram_kib"]) == (None, 2048)


def test_the_check_passes_every_kernel_set_and_skips_a_missing_gpu(cli):
    outcomes = {each["subject"]: each for each in cli("devices --check --json").json["check"]}
    assert outcomes.pop("gpu")["skipped"] == "no OpenCL device works"
    assert outcomes.keys() >= {"npu", *(f"cpu {name}" for name in usable_kernel_sets())}
    assert [failure for each in outcomes.values() for failure in each["failures"]] == []
    assert {each["declined"] for name, each in outcomes.items() if name.startswith("cpu")} == {0}
    assert len({each["passed"] + each["declined"] for each in outcomes.values()}) == 1


def test_the_check_reports_wrong_answers_crashes_and_broken_plugins(cli, install_delegates, monkeypatch):
    (install_delegates(faulty="faulty:Faulty", broken="nowhere:Nothing") / "faulty.py").write_text(FAULTY)
    plugins = {name: target for name, target in registry.installed().items() if name not in registry.OURS}
    monkeypatch.setattr(registry, "installed", lambda: plugins)
    monkeypatch.setattr("pocketgraph.delegates.cpu.library.usable_kernel_sets", lambda: ("portable",))
    monkeypatch.setenv("POCKETGRAPH_ISA", "portable")
    text = cli("devices --check", status=1).out
    assert "float32/conv 1x1: 735 of 735 elements" in text
    assert "float32/linear of one row: it crashed (Killed" in text
    assert 'the delegate "broken" cannot be imported' in text
