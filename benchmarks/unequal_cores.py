"""What finer tasks gain on cores of unequal speed, in a simulation.

    python -m benchmarks.unequal_cores MODEL.pocket ...

Each model is planned twice for a made-up processor: with a task for each thread, and as the library would cut it there.
Every task is timed alone on this machine, so the cost of cutting is real. The pool's way of handing out tasks is then
played through at the made-up speeds. Shared caches, memory and heat are left out.
"""

import ctypes
import heapq
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.native_build import NATIVE
from pocketgraph.converter.sources import locate, open_source
from pocketgraph.delegates.cpu import library
from pocketgraph.delegates.cpu.plans import ARENA, CONSTANT, FIRST_INPUT, Target, plan_entries
from pocketgraph.runtime.data.samples import random_samples
from pocketgraph.runtime.executable import allocate_arena

CAPACITIES = [
    (1024, 720, 720, 720),
    (1024, 500),
    (1024, 1024, 500, 500),
    (1024, 1024, 380, 380),
    (1024, 1024, 380, 380, 380, 380, 380, 380),
    (1024, 800, 800, 800, 300, 300, 300, 300),
]
RUNS = 5
KERNEL = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int32)


def compile_cores(folder):
    """The library's own choice of a count of tasks, as a function of a folder that describes cores."""
    subprocess.run(["cc", "-shared", "-fPIC", NATIVE / "cores.c", "-lm", "-o", folder / "cores.so"], check=True)
    choose = ctypes.CDLL(str(folder / "cores.so")).pg_shares_on
    return lambda cpus, cores, threads: choose(bytes(cpus), (ctypes.c_int * len(cores))(*cores), len(cores), threads)


def describe_cores(folder, name, speeds):
    for core, speed in enumerate(speeds):
        (path := folder / f"cpu{core}" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{speed}\n")
    return folder


def simulated(tasks, speeds):
    """When the last of the tasks ends, if each goes to the core that is free first. The fastest has speed 1."""
    cores = [(0, -speed / max(speeds)) for speed in speeds]
    heapq.heapify(cores)
    for work in tasks:
        free_at, speed = cores[0]
        heapq.heapreplace(cores, (free_at + work / -speed, speed))
    return max(cores)[0]


def task_times(model, threads, shares):
    """For each step, the least seconds of each task."""
    plan = plan_entries(model, Target(library.host_kernel_set(), threads=threads, shares=shares))[0]
    arena, inputs = allocate_arena(plan.arena_bytes), list(random_samples(model.entry(), 1)[0].values())
    outputs = [np.empty(value.type.nbytes, np.uint8) for value in model.graph.outputs]
    homes = {ARENA: arena, **dict(enumerate(inputs + outputs, FIRST_INPUT))}

    def address(place):
        if place is None:
            return None
        buffer = place.buffer
        memory = np.frombuffer(buffer.data, np.uint8) if buffer.home == CONSTANT else homes[buffer.home]
        return memory.ctypes.data + buffer.position * (buffer.home == ARENA) + place.offset

    times = [np.full(step.call.tasks, np.inf) for step in plan.steps]
    for _ in range(RUNS):
        for step, least in zip(plan.steps, times, strict=True):
            kernel, space = KERNEL(step.call.address), address(step.call.space)
            operands = (ctypes.c_void_p * 13)(*map(address, step.operands))
            for task in range(len(least)):
                start = time.perf_counter()
                kernel(step.call.params, operands, space, task)
                least[task] = min(least[task], time.perf_counter() - start)
    return times


def main():
    models = {Path(path).stem: open_source(locate(path)).model for path in sys.argv[1:]}
    print("| capacities | tasks | " + " | ".join(models) + " |\n" + "|---" * (2 + len(models)) + "|")
    with tempfile.TemporaryDirectory() as scratch:
        shares_on = compile_cores(Path(scratch))
        for speeds in CAPACITIES:
            threads = len(speeds)
            shares = shares_on(describe_cores(Path(scratch), "cpu_capacity", speeds), range(threads), threads)
            gains = []
            for model in models.values():
                plans = (task_times(model, threads, count) for count in (threads, shares))
                even, fine = (sum(simulated(tasks, speeds) for tasks in steps) for steps in plans)
                gains.append(f"{even / fine:.2f}")
            print(f"| {', '.join(map(str, speeds))} | {shares} | {' | '.join(gains)} |", flush=True)


if __name__ == "__main__":
    main()
