"""Counts the instructions of one run on Arm, under qemu, beside LiteRT's aarch64 wheel.

    python -m benchmarks.arm_instructions ZOO [--on SET ...] [--models GLOB] [--precision KIND] [--by call|function]

Instructions are not cycles, so a static estimate of those stands beside them. Both repeat, even on a busy machine.
Conversions are kept in ZOO/speed, and LiteRT's counts in build/arm. It needs what `.ci/arm` needs, and llvm-mca.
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

from benchmarks.arm_instructions.cycles import Block, estimated_cycles, instructions_of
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


def ask_guest(kind, model, kernel_set):
    describe_processor(kernel_set)
    counts = FOLDER / f"counts-{os.getpid()}.txt"
    environment = os.environ | {"QEMU_PLUGIN": f"{FOLDER / 'plugin.so'},counts={counts}"}
    command = ROOT / ".ci/arm", "python", ARM_PROCESSORS[kernel_set], HERE / "guest.py", counts, kind, model.resolve()
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    counts.unlink(missing_ok=True)
    if result.returncode:
        sys.exit(f"{model} failed on {kernel_set}:\n{result.stderr}")
    return json.loads(result.stdout)


def count_blocks(model, kernel_set):
    return [Block(*fields) for fields in ask_guest("blocks", model, kernel_set)]


def litert_blocks(model, kernel_set):
    kept = FOLDER / f"litert-{model.stem}-{kernel_set}.json"
    if not kept.exists():
        kept.write_text(json.dumps(count_blocks(model, kernel_set)))
    return [Block(*fields) for fields in json.loads(kept.read_text())]


def by_function(blocks):
    table = subprocess.check_output(["aarch64-linux-gnu-nm", "-nS", "--defined-only", EXTENSION], text=True)
    rows = (row for row in map(str.split, table.splitlines()) if len(row) == 4)
    functions = [(int(start, 16), int(size, 16), name) for start, size, _, name in rows]
    totals = Counter()
    for block in blocks:
        start, size, name = functions[bisect.bisect(functions, block.address, key=lambda function: function[0]) - 1]
        totals[name if start <= block.address < start + size else "(outside the library)"] += block.instructions
    return totals


def print_calls(model, kernel_set):
    for layer, kernel, macs, instructions in ask_guest("calls", model, kernel_set):
        rate = f"{macs / instructions:5.1f} multiply-accumulates each" if macs else ""
        print(f"    {instructions / 1e6:8.3f}  {kernel:18} {layer[-40:]:40} {rate}".rstrip())


def report(cases, kernel_set, detail):
    heads = kernel_set, "ours, million instructions", "LiteRT", "ours over LiteRT's", "the same in estimated cycles"
    print(f"\n| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    ratios = []
    for case in cases:
        pairing = case.pairings[0]
        blocks, peers = count_blocks(pairing.ours, kernel_set), litert_blocks(pairing.theirs, kernel_set)
        ours, theirs = instructions_of(blocks), instructions_of(peers)
        cycles = estimated_cycles(blocks, kernel_set) / estimated_cycles(peers, kernel_set)
        ratios.append((ours / theirs, cycles))
        cells = f"{ours / 1e6:.1f} | {theirs / 1e6:.1f} | {ours / theirs:.2f} | {cycles:.2f}"
        print(f"| {case.name} {case.precision} | {cells} |", flush=True)
        if detail == "function":
            for name, instructions in by_function(blocks).most_common(LISTED_FUNCTIONS):
                print(f"    {instructions / 1e6:8.2f}  {name}")
        if detail == "call":
            print_calls(pairing.ours, kernel_set)
    instructions, cycles = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print(f"\nThe geometric mean is {instructions:.2f} in instructions, and {cycles:.2f} in estimated cycles.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("--on", nargs="+", choices=ARM_PROCESSORS, default=["dotprod", "i8mm"])
    parser.add_argument("--models", default="*")
    parser.add_argument("--precision", choices=["fp32", "int8"])
    parser.add_argument(
        "--by", choices=["call", "function"], help="also list each kernel call, or the busiest functions"
    )
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    prepare()
    files = Files(options.zoo, options.zoo / "speed", options.models)
    files.cache.mkdir(exist_ok=True)
    cases = [case for case in files.zoo_cases() if options.precision in (None, case.precision)]
    for kernel_set in options.on:
        report(cases, kernel_set, options.by)


if __name__ == "__main__":
    main()
