"""A static estimate of the Arm matrix tiles: their inner loops' spills, and their share of a core's multiply limit.

    python -m benchmarks.arm_loops

It compiles the kernel sets with gcc and with clang for Android, and gives each loop to llvm-mca, whose models know a
core's pipelines but take every load as a cache hit. The limit is the model's own rate for the multiplications alone.
It fails if any tile spills, or if a full one is below 85%.
"""

import re
import shutil
import subprocess
import sys

from benchmarks.compilers import COMPILERS
from benchmarks.native_build import NATIVE, release_flags

MCA = shutil.which("llvm-mca-19") or "llvm-mca"
LEAST_SHARE = 0.85
JUMP = re.compile(r"(?:b|b\.?\w\w|cbn?z|tbn?z)\s.*?(\.L\w+)")

# What is multiplied, the set, its sweeps, the instruction, and the cores that would pick that set for it.
TILES = [
    ("fp32", "neon", "float_sweeps", "fmla", ["cortex-x2", "neoverse-n1"]),
    ("fp16", "neon", "half_sweeps", "fmla", ["cortex-x2", "neoverse-n1"]),
    ("int8", "i8mm", "byte_sweeps", "smmla", ["cortex-x2"]),
    ("int8", "dotprod", "byte_sweeps", "sdot", ["cortex-x2", "neoverse-n1"]),
    ("int16", "neon", "pair_sweeps", "smlal", []),
]


def assembly(compiler, kernel_set):
    command = [*compiler, *release_flags(), "-fPIC", "-S", NATIVE / "sets" / f"{kernel_set}.c", "-o", "-"]
    return subprocess.check_output(command, text=True)


def inner_loops(text, sweeps, instruction):
    """For each function whose name starts with `sweeps`, the loop without branches that multiplies the most."""
    loops = {}
    for name, body in re.findall(rf"^({sweeps}_\w+):(.*?)\.size", text, re.MULTILINE | re.DOTALL):
        if re.search(r"x29, sp", body):  # Or else it is no frame pointer, but a register like any other.
            body = body.replace("[x29", "[sp")
        lines = [code for line in body.splitlines() if (code := re.sub(r"//.*|^#.*", "", line).strip())]
        found = []
        for end, line in enumerate(lines):
            if (jump := JUMP.fullmatch(line)) and f"{jump[1]}:" in lines[:end]:
                loop = [each for each in lines[lines.index(f"{jump[1]}:") : end + 1] if not each.startswith(".")]
                found += [] if any(JUMP.fullmatch(each) for each in loop[:-1]) else [loop]
        loops[name] = max(found, key=lambda loop: len(multiplications(loop, instruction)))
    return loops


def multiplications(loop, instruction):
    return [line for line in loop if line.startswith(instruction)]


def spills(loop):
    return sum("[sp" in line for line in loop)


def cycles(loop, core):
    command = [MCA, "-mtriple=aarch64", f"-mcpu={core}", "-iterations=500"]
    report = subprocess.run(command, input="\n".join(loop), capture_output=True, text=True, check=True).stdout
    return int(re.search(r"Total Cycles: +(\d+)", report)[1]) / 500


def main():
    passed = True
    for compiler in "gcc-aarch64", "clang-android":
        texts = {name: assembly(COMPILERS[compiler], name) for name in {tile[1] for tile in TILES}}
        for kind, kernel_set, sweeps, instruction, cores in TILES:
            loops = inner_loops(texts[kernel_set], sweeps, instruction)
            full, spilled = loops[f"{sweeps}_4"], sum(map(spills, loops.values()))
            products = multiplications(full, instruction)
            shares = {core: cycles(products, core) / cycles(full, core) for core in cores}
            passed &= not spilled and all(share >= LEAST_SHARE for share in shares.values())
            print(
                f"{compiler:14} {kind:5} {len(products):3} {instruction:5} in {len(full):3} instructions,",
                f"{spilled} spills in {len(loops)} tiles",
                *(f" {core} {share:.0%}" for core, share in shares.items()),
                flush=True,
            )
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
