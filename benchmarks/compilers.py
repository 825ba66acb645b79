"""Compiles the C sources with every compiler and target at hand, with warnings as errors.

    python -m benchmarks.compilers [NAME ...]

No Android NDK is needed: clang compiles for Android against the headers of Debian's libc6-dev-arm64-cross.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.native_build import NATIVE, WARNINGS, compile_each

CLANG = shutil.which("clang-19") or "clang"
COMPILERS = {
    "gcc": ["gcc"],
    "clang": [CLANG],
    "gcc-aarch64": ["aarch64-linux-gnu-gcc"],
    "clang-android": [CLANG, "--target=aarch64-linux-android24", "-isystem", "/usr/aarch64-linux-gnu/include"],
    "gcc-cortex-m4": ["arm-none-eabi-gcc", "-mcpu=cortex-m4", "-mthumb"],
}


def sources_for(name):
    """A microcontroller has neither Python nor threads."""
    return sorted((NATIVE / "sets" if name == "gcc-cortex-m4" else NATIVE).rglob("*.c"))


def main(names):
    if unknown := set(names) - set(COMPILERS):
        sys.exit(f"there is no {', '.join(unknown)}; choose from {', '.join(COMPILERS)}")
    failed = False
    for name in names or COMPILERS:
        try:
            with tempfile.TemporaryDirectory() as folder:
                compile_each([*COMPILERS[name], *WARNINGS], sources_for(name), Path(folder))
            print(f"{name}: no warnings", flush=True)
        except (subprocess.CalledProcessError, FileNotFoundError) as error:
            failed = True
            print(f"{name}: FAILED: {error}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
