"""A static estimate of a whole run's cycles, so that fewer instructions are not bought with slower ones.

Each block that ran is given to llvm-mca as if it were a loop, and its cycles are multiplied by its runs. That takes
every load as a cache hit and every branch as foreseen. It is the same for our code and a peer's, epilogues and all.
"""

import re
import shutil
import subprocess
from typing import NamedTuple

MC, MCA = (shutil.which(f"{name}-19") or name for name in ("llvm-mc", "llvm-mca"))
CORES = {"neon": "neoverse-n1", "dotprod": "neoverse-n1", "i8mm": "cortex-x2"}
"""llvm-mca has no Cortex-A76. The Neoverse N1 is that core's sibling."""
ESTIMATED_SHARE = 0.995
"""Of the instructions. The many blocks that hold the rest are taken to be like those."""
ITERATIONS = 40


class Block(NamedTuple):
    address: int
    runs: int
    code: str

    @property
    def instructions(self):
        return self.runs * len(self.code) // 8

    @property
    def ends_in_branch(self):
        return int(self.code[-2:], 16) >> 2 & 7 == 0b101


def joined(blocks):
    """qemu also ends a block with its page. A loop's stub of one multiplication would then seem to wait for itself."""
    at = {block.address: block for block in blocks}
    for address in sorted(at):
        block = at[address]
        while not block.ends_in_branch and (rest := at.get(address + len(block.code) // 2)):
            at[rest.address] = rest._replace(runs=rest.runs - block.runs)
            block = at[address] = block._replace(code=block.code + rest.code)
    return [block for block in at.values() if block.runs > 0]


def instructions_of(blocks):
    return sum(block.instructions for block in blocks)


def disassembled(blocks, core):
    """The lines of each block. A call becomes a jump, since llvm-mca charges 100 cycles for one."""
    text = re.sub("..", r"0x\g<0> ", "".join(block.code for block in blocks))
    listing = subprocess.check_output([MC, "--disassemble", "-triple=aarch64", f"-mcpu={core}"], input=text, text=True)
    lines = (re.sub(r"^\tbl(r?)\t", r"\tb\1\t", line) for line in listing.splitlines() if ".text" not in line)
    return [[next(lines) for _ in range(len(block.code) // 8)] for block in blocks]


def estimated_cycles(blocks, kernel_set):
    total, busiest = instructions_of(blocks), []
    for block in sorted(joined(blocks), key=lambda block: -block.instructions):
        busiest.append(block)
        if instructions_of(busiest) >= ESTIMATED_SHARE * total:
            break
    core = CORES[kernel_set]
    regions = ("\n".join(["# LLVM-MCA-BEGIN", *lines, "# LLVM-MCA-END\n"]) for lines in disassembled(busiest, core))
    command = [MCA, "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={ITERATIONS}", "-all-views=0", "-summary-view"]
    report = subprocess.run(command, input="".join(regions), capture_output=True, text=True, check=True).stdout
    each = (int(cycles) / ITERATIONS for cycles in re.findall(r"Total Cycles: +(\d+)", report))
    cycles = sum(block.runs * cycles for block, cycles in zip(busiest, each, strict=True))
    return cycles * total / instructions_of(busiest)
