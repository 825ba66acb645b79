"""Builds a copy of the package with another compiler or other flags, and leaves the installed one alone.

    python -m benchmarks.native_build FOLDER COMPILER [FLAG ...]

With FOLDER first on PYTHONPATH, `import pocketgraph` finds that copy.
"""

import ast
import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NATIVE = ROOT / "delegates/cpu/native"
WARNINGS = ["-Wall", "-Wextra", "-Werror"]
ARM_PROCESSORS = {"neon": "cortex-a53", "dotprod": "cortex-a76", "i8mm": "max,sme=off,sve=off"}
"""The processor that qemu plays for each Arm kernel set."""
EMULATED = ROOT / "tests/delegates/cpu/emulated"
EMULATED_SETS = {
    "avxvnni": ("avx2", "-DPG_VNNI"),
    "avx512": ("avx512", "-UPG_VNNI"),
    "avx512vnni": ("avx512", "-DPG_VNNI"),
}


def release_flags() -> list[str]:
    """Those of setup.py."""
    statements = ast.parse((ROOT / "setup.py").read_text()).body
    (flags,) = (s.value for s in statements if isinstance(s, ast.Assign) and ast.unparse(s.targets[0]) == "FLAGS")
    return list(ast.literal_eval(flags))


def compile_each(compiler: Sequence[str], sources: Sequence[Path], folder: Path) -> list[Path]:
    """The object files. The compiler's own flags come last, so they win over those of a release."""

    def compile_one(source: Path) -> Path:
        made = folder / f"{source.parent.name}-{source.stem}.o"
        python = "-isystem", sysconfig.get_path("include")
        subprocess.run([compiler[0], *release_flags(), *compiler[1:], *python, "-c", source, "-o", made], check=True)
        return made

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(compile_one, sources))


def copy_package(folder: Path) -> Path:
    """All but the extension, over whatever is there."""
    ignored = shutil.ignore_patterns("*.so", "__pycache__")
    return Path(shutil.copytree(ROOT / "src/pocketgraph", folder / "pocketgraph", ignore=ignored, dirs_exist_ok=True))


def build(folder: Path, compiler: Sequence[str], sources: Sequence[Path] = ()) -> None:
    """The host's Python headers serve a cross-build too, as the limited API is the same on 64-bit Linux machines.

    The extension is kept in the folder, and compiled again only when the command or a C file has changed.
    """
    shutil.rmtree(folder / "pocketgraph", ignore_errors=True)
    cpu = copy_package(folder) / "delegates/cpu"
    texts = (path.read_text() for path in sorted([*NATIVE.rglob("*.[ch]"), *EMULATED.glob("*.[ch]")]))
    digest = hashlib.sha256("\0".join([*release_flags(), *compiler, *texts]).encode()).hexdigest()
    if not (kept := folder / f"{digest[:16]}.so").exists():
        with tempfile.TemporaryDirectory() as scratch:
            objects = compile_each([*compiler, "-fPIC", "-pthread"], sources or sorted(cpu.rglob("*.c")), Path(scratch))
            subprocess.run([*compiler, "-shared", "-pthread", *objects, "-lm", "-o", kept], check=True)
    shutil.copy(kept, cpu / "_native.abi3.so")


def build_emulated(folder: Path, name: str) -> None:
    """With one of `EMULATED_SETS` as its only kernel set, for a processor that has AVX2."""
    header, vnni = EMULATED_SETS[name]
    settings = f'-DNAME="{name}"', f'-DISA="isa/{header}.h"', vnni, f"-I{NATIVE}"
    shared = (path for path in NATIVE.rglob("*.c") if "sets" not in (path.stem, path.parent.name))
    build(folder, ["gcc", "-Og", "-mavx2", "-mfma", "-mf16c", "-Wno-psabi", *settings], [EMULATED / "set.c", *shared])


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    try:
        build(Path(sys.argv[1]), sys.argv[2:])
    except subprocess.CalledProcessError:
        sys.exit("the build failed")
