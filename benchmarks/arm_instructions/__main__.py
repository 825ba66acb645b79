"""Counts the instructions of one run on Arm, under qemu, beside LiteRT's aarch64 wheel.

    python -m benchmarks.arm_instructions ZOO [--on SET ...] [--models GLOB] [--precision fp32|int8] [--functions]

Instructions are not cycles: `benchmarks.arm_loops` estimates those. But the counts repeat, even on a busy machine.
Conversions are kept in ZOO/speed, and LiteRT's counts in build/arm. It needs what `.ci/arm` needs.
"""

import argparse
import bisect
import json
import os
import statistics
import subprocess
import sys
import warnings
from collections import Counter
from pathlib import Path

from benchmarks.native_build import ARM_PROCESSORS, ROOT
from benchmarks.speed.cases import Files

HERE = Path(__file__).parent
FOLDER = ROOT / "build/arm"
SYSTEM = FOLDER / "root"
EXTENSION = FOLDER / "site/pocketgraph/delegates/cpu/_native.abi3.so"
PARTS = {"neon": "0xd03", "dotprod": "0xd0b", "i8mm": "0xd47"}
"""LiteRT chooses kernels by the core that /proc/cpuinfo names: a Cortex-A53, A76 and A710."""
LISTED_FUNCTIONS = 14


def prepare():
    subprocess.run([ROOT / ".ci/arm", "build"], env=os.environ | {"PYTHON": sys.executable}, check=True)
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", HERE / "plugin.c", "-o", FOLDER / "plugin.so"], check=True)
    if not (SYSTEM / "site/ai_edge_litert").exists():
        version = (SYSTEM / "usr/bin/python3").readlink().name.removeprefix("python")
        wheel = "--only-binary", ":all:", "--platform", "manylinux_2_27_aarch64", "--python-version", version
        install = sys.executable, "-m", "pip", "install", "--no-deps", "--target", SYSTEM / "site"
        subprocess.run([*install, *wheel, "ai-edge-litert"], check=True)


def describe_processor(kernel_set):
    """qemu would show the guest the host's /proc/cpuinfo, on which LiteRT crashes."""
    core = f"CPU implementer\t: 0x41\nCPU architecture: 8\nCPU variant\t: 0x0\nCPU part\t: {PARTS[kernel_set]}\n"
    (SYSTEM / "proc").mkdir(exist_ok=True)
    cores = (f"processor\t: {number}\n{core}CPU revision\t: 0\n\n" for number in range(os.cpu_count()))
    (SYSTEM / "proc/cpuinfo").write_text("".join(cores))


def count_blocks(model, kernel_set):
    """The address and the instructions of each block that ran."""
    describe_processor(kernel_set)
    counts = FOLDER / f"counts-{os.getpid()}.txt"
    environment = os.environ | {"QEMU_PLUGIN": f"{FOLDER / 'plugin.so'},counts={counts}"}
    command = ROOT / ".ci/arm", "python", ARM_PROCESSORS[kernel_set], HERE / "guest.py", counts, model.resolve()
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    counts.unlink(missing_ok=True)
    if result.returncode:
        sys.exit(f"{model} failed on {kernel_set}:\n{result.stderr}")
    return json.loads(result.stdout)


def litert_count(model, kernel_set):
    kept = FOLDER / f"litert-{model.stem}-{kernel_set}.txt"
    if not kept.exists():
        kept.write_text(str(sum(instructions for _, instructions in count_blocks(model, kernel_set))))
    return int(kept.read_text())


def by_function(blocks):
    table = subprocess.check_output(["aarch64-linux-gnu-nm", "-nS", "--defined-only", EXTENSION], text=True)
    rows = (row for row in map(str.split, table.splitlines()) if len(row) == 4)
    functions = [(int(start, 16), int(size, 16), name) for start, size, _, name in rows]
    totals = Counter()
    for address, instructions in blocks:
        start, size, name = functions[bisect.bisect(functions, address, key=lambda function: function[0]) - 1]
        totals[name if start <= address < start + size else "(outside the library)"] += instructions
    return totals


def report(cases, kernel_set, with_functions):
    print(f"\n| {kernel_set} | ours, million instructions | LiteRT | ours over LiteRT's |\n|---|---|---|---|")
    ratios = []
    for case in cases:
        pairing = case.pairings[0]
        blocks = count_blocks(pairing.ours, kernel_set)
        ours, theirs = sum(instructions for _, instructions in blocks), litert_count(pairing.theirs, kernel_set)
        ratios.append(ours / theirs)
        title = f"{case.name} {case.precision}"
        print(f"| {title} | {ours / 1e6:.1f} | {theirs / 1e6:.1f} | {ratios[-1]:.2f} |", flush=True)
        if with_functions:
            for name, instructions in by_function(blocks).most_common(LISTED_FUNCTIONS):
                print(f"    {instructions / 1e6:8.2f}  {name}")
    print(f"\nThe geometric mean is {statistics.geometric_mean(ratios):.2f}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("--on", nargs="+", choices=ARM_PROCESSORS, default=["dotprod", "i8mm"])
    parser.add_argument("--models", default="*")
    parser.add_argument("--precision", choices=["fp32", "int8"])
    parser.add_argument("--functions", action="store_true", help="also list our functions that ran the most")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    prepare()
    files = Files(options.zoo, options.zoo / "speed", options.models)
    files.cache.mkdir(exist_ok=True)
    cases = [case for case in files.zoo_cases() if options.precision in (None, case.precision)]
    for kernel_set in options.on:
        report(cases, kernel_set, options.functions)


if __name__ == "__main__":
    main()
