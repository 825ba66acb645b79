"""Runs under qemu, and prints a line of JSON for the second run of a model.

guest.py COUNTS blocks MODEL    each block's address, runs and code; addresses are relative to our extension module
guest.py COUNTS calls MODEL     each kernel call's layer, kernel, multiply-accumulates and instructions
"""

import json
import os
import sys
from pathlib import Path

import numpy as np

READINGS_OF_A_STEP = 3
"""A timed plan reads the clock to look for Ctrl-C, and then before and after the step."""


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


def watched(run, counts):
    """The lines that the plug-in writes."""
    run()
    os.getppid()
    run()
    os.getppid()
    return [line.split() for line in counts.read_text().split("\n")]


def blocks(path, counts):
    _, *lines = watched(litert(path) if path.endswith(".tflite") else ours(path), counts)
    start = extension_address()
    return [(int(address) - start, int(runs), code) for address, runs, code in lines]


def calls(path, counts):
    from pocketgraph.delegates.cpu import CpuDelegate
    from pocketgraph.runtime.delegate import Options
    from pocketgraph.runtime.executable import allocate_arena
    from pocketgraph.schema import reader
    from pocketgraph.schema.work import multiply_accumulates

    model = reader.load(path)
    graph = model.entry().graph
    program = CpuDelegate(Options(rounding=model.rounding, arithmetic=model.arithmetic, threads=1)).load(graph)
    inputs, outputs = (
        [np.ones(x.type.shape, x.type.dtype.numpy) for x in side] for side in (graph.inputs, graph.outputs)
    )
    scratch = allocate_arena(program.scratch_bytes)
    readings, *_ = watched(lambda: program.profile(inputs, outputs, scratch), counts)
    counted = np.array(readings, np.int64).reshape(len(program.plan.steps), READINGS_OF_A_STEP)
    return [
        (step.nodes[0].name, step.call.kernel, sum(map(multiply_accumulates, step.nodes)), int(after - before))
        for step, (_, before, after) in zip(program.plan.steps, counted, strict=True)
        if step.call
    ]


if __name__ == "__main__":
    counts, kind, model = sys.argv[1:]
    print(json.dumps({"blocks": blocks, "calls": calls}[kind](model, Path(counts))))
