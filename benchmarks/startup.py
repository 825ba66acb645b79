"""From a new process to its first int8 MobileNetV2 result, against LiteRT: time, peak memory, and our installed size.

    python -m benchmarks.startup FOLDER [RUNS]

FOLDER is the zoo. Both run its mobilenetv2.int8.tflite on one thread, we after converting it.
Files are in the page cache. It needs Linux.
"""

import compileall
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pocketgraph as pg
from benchmarks.native_build import copy_package
from pocketgraph.delegates.cpu import _native

OURS = """
import pocketgraph as pg
interpreter = pg.Interpreter(sys.argv[1], threads=1)
interpreter.run(np.zeros(interpreter.inputs[0].shape, interpreter.inputs[0].dtype))
"""
LITERT = """
from ai_edge_litert.interpreter import Interpreter
interpreter = Interpreter(sys.argv[1], num_threads=1)
interpreter.allocate_tensors()
(image,) = interpreter.get_input_details()
interpreter.set_tensor(image["index"], np.zeros(image["shape"], image["dtype"]))
interpreter.invoke()
interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
"""
# A child's `ru_maxrss` starts from its parent's, so the child reads its own peak. It leaves without tidying up.
PROGRAM = """
import os, sys
import numpy as np
{}
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0], flush=True)
os._exit(0)
"""


def install(folder):
    """The package as pip leaves it, with its bytecode. Gives its bytes."""
    package = copy_package(folder)
    shutil.copy(_native.__file__, package / "delegates/cpu")
    compileall.compile_dir(package, quiet=1)
    return sum(path.stat().st_size for path in package.rglob("*") if path.is_file())


def measure(code, model, folder):
    """Milliseconds by the clock and of the processor, and peak megabytes."""
    command, variables = [sys.executable, "-c", PROGRAM.format(code), model], os.environ | {"PYTHONPATH": str(folder)}
    used, start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter()
    peak = subprocess.run(command, env=variables, cwd=folder, capture_output=True, check=True).stdout
    elapsed, used = time.perf_counter() - start, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used
    return 1e3 * elapsed, 1e3 * used, int(peak) * 1024 / 1e6


def main(zoo, runs="15"):
    source = Path(zoo, "mobilenetv2.int8.tflite").resolve()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        size = install(folder)
        pg.convert(source).save(folder / "model.pocket")
        subjects = {"pocketgraph": (OURS, "model.pocket"), "LiteRT": (LITERT, source), "numpy alone": ("", "")}
        rounds = [[measure(*subject, folder) for subject in subjects.values()] for _ in range(int(runs) + 1)][1:]
    medians = [[*map(statistics.median, zip(*column, strict=True))] for column in zip(*rounds, strict=True)]
    for name, (elapsed, used, peak) in zip(subjects, medians, strict=True):
        print(f"{name:12} {elapsed:5.0f} ms, {used:5.0f} ms of processor, {peak:5.1f} MB at the peak")
    ratios = [ours / theirs for ours, theirs in zip(*medians[:2], strict=True)]
    print("against LiteRT: time {:.2f}, processor {:.2f}, memory {:.2f}".format(*ratios))
    print(f"installed: {size / 1e6:.2f} MB")


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) in (2, 3) else __doc__)
