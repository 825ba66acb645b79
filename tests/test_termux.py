"""The commands of docs/termux.md, in a Python that calls itself Android and has only what Termux offers."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from benchmarks.compilers import COMPILERS
from benchmarks.native_build import NATIVE, WARNINGS
from tests.support import missing, need, need_program

PHONE = """
import importlib.abc, sys, types
import ai_edge_litert.interpreter, numpy, PIL.Image

# Termux packages LiteRT under its older name.
sys.modules["tflite_runtime"] = types.SimpleNamespace(__version__="2.19")
sys.modules["tflite_runtime.interpreter"] = ai_edge_litert.interpreter
OFFERED = {"numpy", "PIL", "flatbuffers", "rich", "markdown_it", "mdurl", "pygments", "tflite", "pocketgraph"}
for name in [name for name in sys.modules if name.startswith("ai_edge_litert")]:
    del sys.modules[name]

class OnlyOffered(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] not in OFFERED | sys.stdlib_module_names and not name.startswith("_sysconfig"):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)

sys.meta_path.insert(0, OnlyOffered())
sys.platform = "android"

from pocketgraph.tools.cli import main
for line in sys.argv[1:]:
    assert main(line.split()) == 0, line
"""

WEIGHTS = """
pg.save(model.state_dict(), "weights.npz")
model.load_state_dict(pg.load("weights.npz"))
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


@pytest.mark.parametrize("name", ["clang", "clang-android"])
def test_clang_has_no_warnings(name):
    """It gives them all before it optimizes. `benchmarks/compilers.py` goes on to object files, with gcc too."""
    need_program(COMPILERS[name][0])
    if name == "clang-android" and not Path(COMPILERS[name][-1]).is_dir():
        missing("the package libc6-dev-arm64-cross is not installed")
    flags = ["-std=c11", "-O2", "-fsyntax-only", *WARNINGS, "-isystem", sysconfig.get_path("include")]
    subprocess.run([*COMPILERS[name], *flags, *NATIVE.rglob("*.c")], check=True)
