"""Building and running a model's exported C, here or under qemu."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np

STRICT = ["-std=c11", "-Wall", "-Wextra", "-pedantic", "-Werror"]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


@dataclass(frozen=True)
class Toolchain:
    compiler: tuple[str, ...]
    emulator: tuple[str, ...] = ()
    linker: tuple[str, ...] = ()
    """If it is not the compiler."""

    def build(self, source: Path) -> list[str]:
        """The command that runs it."""
        made, program = source.with_suffix(".o"), source.with_suffix(".program")
        subprocess.run([*self.compiler, "-DPOCKETGRAPH_MAIN", "-c", source, "-o", made], check=True)
        subprocess.run([*(self.linker or self.compiler), made, "-lm", "-o", program], check=True)
        return [*self.emulator, str(program)]


SANITIZED = Toolchain(("cc", "-O1", *STRICT, *SANITIZERS))
# With no -std, gcc fuses multiplications and additions unless the file forbids it.
AARCH64 = Toolchain(("aarch64-linux-gnu-gcc", "-O2", "-static", *STRICT[1:]), ("qemu-aarch64", "-cpu", "max"))
# qemu runs no Cortex-M program without a board, but a larger core runs the same Thumb instructions.
CORTEX_M0 = Toolchain(
    ("arm-none-eabi-gcc", "-mcpu=cortex-m0plus", "-mthumb", "-Os", *STRICT),
    ("qemu-arm",),
    ("arm-none-eabi-gcc", "-march=armv7-a", "-mthumb", "--specs=rdimon.specs", "-Wl,--no-warn-mismatch"),
)


def run(command, entry, samples):
    """The outputs for each sample, which is a list of the entry point's inputs. State carries on between them."""
    given = b"".join(np.ascontiguousarray(array).tobytes() for sample in samples for array in sample)
    written = subprocess.run(command, input=given, stdout=subprocess.PIPE, check=True).stdout
    record = np.dtype([("", value.dtype.numpy, value.type.static_shape) for value in entry.outputs.values()])
    rows = np.frombuffer(written, record)
    return [[np.asarray(row[field]) for field in record.names] for row in rows]


@dataclass(frozen=True)
class Size:
    code: int
    constants: int
    arena: int
    needs_floats: bool


def cortex_m_size(source: Path, prefix: str) -> Size:
    """In bytes, of the model linked for a Cortex-M0+ with all that it takes from the C library and the compiler's."""
    program = source.with_suffix(".elf")
    linking = ["-nostartfiles", "--specs=nano.specs", f"-Wl,--gc-sections,--entry={prefix}_run", "-lm"]
    subprocess.run([*CORTEX_M0.compiler, source, *linking, "-o", program], check=True)
    sections = subprocess.check_output(["arm-none-eabi-size", "-A", program], text=True)
    code, constants = (int(re.search(rf"\.{name} +(\d+)", sections)[1]) for name in ("text", "rodata"))
    arena = int(re.search(r"_ARENA_BYTES (\d+)", source.with_suffix(".h").read_text())[1])
    return Size(
        code, constants, arena, "__aeabi_f" in subprocess.check_output(["arm-none-eabi-nm", program], text=True)
    )
