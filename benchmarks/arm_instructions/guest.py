"""Runs under qemu: `guest.py COUNTS MODEL ...` prints a line of JSON for the second run of each model.

The line maps addresses to instructions. An address is relative to our extension module, wherever that was loaded.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np


def ours(path):
    import pocketgraph as pg

    interpreter = pg.Interpreter(path, threads=1)
    inputs = [np.ones(port.shape, port.dtype) for port in interpreter.inputs]
    return lambda: interpreter.run(*inputs)


def litert(path):
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(path, num_threads=1)
    interpreter.allocate_tensors()
    for port in interpreter.get_input_details():
        interpreter.set_tensor(port["index"], np.ones(port["shape"], port["dtype"]))
    return interpreter.invoke


def extension_address():
    lines = (line for line in Path("/proc/self/maps").read_text().splitlines() if "_native.abi3.so" in line)
    return int(next(lines, "0").partition("-")[0], 16)


def count(run, counts):
    run()
    os.getppid()
    run()
    os.getppid()
    start = extension_address()
    blocks = (map(int, line.split()) for line in counts.read_text().splitlines())
    return [(address - start, instructions) for address, instructions in blocks]


if __name__ == "__main__":
    for model in sys.argv[2:]:
        load = litert if model.endswith(".tflite") else ours
        print(json.dumps(count(load(model), Path(sys.argv[1]))), flush=True)
