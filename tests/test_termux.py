"""The commands of docs/termux.md, in a Python that calls itself Android and has only what Termux offers."""

import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from benchmarks.compilers import COMPILERS
from benchmarks.native_build import NATIVE, WARNINGS
from tests.support import missing, need, need_program

PHONE = """
import importlib.abc, sys, types
import ai_edge_litert.interpreter, numpy, PIL.Image

# Termux packages LiteRT under its older name.
sys.modules["tflite_runtime"] = types.SimpleNamespace(__version__="2.19")
sys.modules["tflite_runtime.interpreter"] = ai_edge_litert.interpreter
OFFERED = {"numpy", "PIL", "flatbuffers", "rich", "markdown_it", "mdurl", "pygments", "tflite", "tomli_w"}
ALLOWED = {"pocketgraph", *OFFERED, *sys.stdlib_module_names}
for name in [name for name in sys.modules if name.startswith("ai_edge_litert")]:
    del sys.modules[name]

class OnlyOffered(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] not in ALLOWED and not name.startswith("_sysconfig"):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)

sys.meta_path.insert(0, OnlyOffered())
sys.platform = "android"

from pocketgraph.tools.cli import main
for line in sys.argv[1:]:
    assert main(line.split()) == 0, line
"""

WEIGHTS = """
pg.save(model.state_dict(), "weights.safetensors")
model.load_state_dict(pg.load("weights.safetensors"))
"""


def test_converting_running_and_comparing_need_only_termux_packages(cli, tmp_path):
    need("ai_edge_litert"), need("tflite")
    with open(tmp_path / "model.py", "a") as script:
        script.write(WEIGHTS)
    lines = [
        "convert model.py --quantize int8 --calibration samples.npy",
        "run model.pocket photo.png",
        "bench model.pocket",
        "compare model.py --with tflite",
        "convert model.py --to tflite -o other.tflite",
        "convert other.tflite",
    ]
    ended = subprocess.run([sys.executable, "-c", PHONE, *lines], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert "tflite-runtime" in ended.stdout


def test_no_extra_asks_android_for_a_package_that_it_cannot_install():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    every = map(Requirement, sum(project["optional-dependencies"].values(), project["dependencies"]))
    wanted = [each for each in every if not each.marker or each.marker.evaluate({"sys_platform": "android"})]
    packaged, pure_python = {"numpy", "pillow"}, {"flatbuffers", "huggingface_hub", "rich", "tflite", "tomli-w"}
    assert {each.name for each in wanted} == {*packaged, *pure_python, "pocketgraph"}
    first_with_hf_xet = "0.31.0"
    assert not all(first_with_hf_xet in each.specifier for each in wanted if each.name == "huggingface_hub")


@pytest.mark.parametrize("name", ["clang", "clang-android"])
def test_clang_has_no_warnings(name):
    """It gives them all before it optimizes. `benchmarks/compilers.py` goes on to object files, with gcc too."""
    need_program(COMPILERS[name][0])
    if name == "clang-android" and not Path(COMPILERS[name][-1]).is_dir():
        missing("the package libc6-dev-arm64-cross is not installed")
    flags = ["-std=c11", "-O2", "-fsyntax-only", *WARNINGS, "-isystem", sysconfig.get_path("include")]
    subprocess.run([*COMPILERS[name], *flags, *NATIVE.rglob("*.c")], check=True)
