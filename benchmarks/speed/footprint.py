"""Seconds from a file to its first result, and the growth of peak memory meanwhile, in a process of its own.

The runtime is imported before either is counted. It needs Linux.
"""

import importlib
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.speed import contenders


def _peak_bytes() -> int:
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def measure(runtime: str, path: Path, inputs: Sequence[np.ndarray]) -> tuple[float, int]:
    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        np.savez(file.name, *inputs)
        command = [sys.executable, "-m", __name__, runtime, path, file.name]
        seconds, peak = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[-2:]
    return float(seconds), int(peak)


if __name__ == "__main__":
    runtime, path, inputs = sys.argv[1], Path(sys.argv[2]), list(np.load(sys.argv[3]).values())
    importlib.import_module(contenders.MODULES[runtime])
    before, start = _peak_bytes(), time.perf_counter()
    contenders.load(runtime, path, inputs, 1)()
    print(time.perf_counter() - start, _peak_bytes() - before)
