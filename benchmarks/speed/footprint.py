"""Seconds from a file to its first result, and peak memory, each in a process of its own. It needs Linux and GNU time.

For a runtime in Python, the runtime is imported first, and memory is the growth of the peak from then on.
For `pocketgraph-run`, memory is the whole process's.
"""

import importlib
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.speed import contenders


class Footprint(NamedTuple):
    seconds: float
    peak_bytes: float

    def __str__(self) -> str:
        return f"{self.seconds * 1e3:.1f} ms, {self.peak_bytes / 1e6:.0f} MB"


def _peak_bytes() -> int:
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def in_python(runtime: str, path: Path, inputs: Sequence[np.ndarray]) -> Footprint:
    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        np.savez(file.name, *inputs)
        command = [sys.executable, "-m", __name__, runtime, path, file.name]
        seconds, peak = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[-2:]
    return Footprint(float(seconds), int(peak))


def in_c(runner: Path, path: Path, inputs: Sequence[np.ndarray], *flags: str) -> Footprint:
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"input{i}.npy") for i in range(len(inputs))]
        for file, array in zip(files, inputs, strict=True):
            np.save(file, array)
        command = ["time", "--format=%M", runner, path, *files, "-o", Path(folder, "outputs"), "--threads", "1", *flags]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
    return Footprint(json.loads(done.stdout)["load_ms"] / 1e3, int(done.stderr.split()[-1]) << 10)


if __name__ == "__main__":
    runtime, path, inputs = sys.argv[1], Path(sys.argv[2]), list(np.load(sys.argv[3]).values())
    importlib.import_module(contenders.MODULES[runtime])
    if runtime == contenders.OURS:
        importlib.import_module("pocketgraph.delegates.cpu.session")
    before, start = _peak_bytes(), time.perf_counter()
    contenders.load(runtime, path, inputs, 1)()
    print(time.perf_counter() - start, _peak_bytes() - before)
