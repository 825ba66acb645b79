"""Builds of the library with CMake, and of C programs on it. The benchmarks use them too."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
HEADER = ROOT / "delegates/cpu/native/include/pocketgraph.h"
PROGRAMS = Path(__file__).parent / "programs"
CLANG = "clang-19"

_ALLOCATORS = "malloc", "calloc", "free"
WRAPPED = [
    *(f"-D{name}=__real_{name}" for name in _ALLOCATORS),
    *(f"-Wl,--wrap={name}" for name in (*_ALLOCATORS, "posix_memalign", "mmap64", "munmap", "pthread_create")),
]
"""The flags for programs/allocations.c."""


def output_of(*command, **options):
    """Of a command that must succeed."""
    result = subprocess.run(list(map(str, command)), capture_output=True, encoding="utf-8", **options)
    assert result.returncode == 0, f"{command} gave status {result.returncode}:\n{result.stdout}{result.stderr}"
    return result.stdout


def build_library(folder, *settings, target="all"):
    """Only what has changed since the last build in `folder` is compiled."""
    output_of("cmake", "-S", ROOT, "-B", folder, *(f"-D{setting}" for setting in settings))
    output_of("cmake", "--build", folder, "--parallel", os.cpu_count(), "--target", target)
    return folder


def build_sanitized(folder, *flags):
    """The static library, by Clang, with each object in an allocation of its own.

    Built for size, the kernels are not unrolled, and so compile far sooner.
    """
    flags = "-g1", "-DPG_CHUNK_BYTES=0", *flags
    settings = f"CMAKE_C_COMPILER={CLANG}", "CMAKE_BUILD_TYPE=MinSizeRel", f"CMAKE_C_FLAGS={' '.join(flags)}"
    return build_library(folder, *settings, target="pocketgraph_static")


def build_program(path, sources, library_folder, *flags, compiler="cc"):
    """Linked with the static library, and with programs/calls.c."""
    inputs = *sources, PROGRAMS / "calls.c", library_folder / "libpocketgraph.a"
    output_of(
        compiler, "-O1", "-g", *flags, "-I", HEADER.parent, "-I", PROGRAMS, *inputs, "-pthread", "-lm", "-o", path
    )
    return path
