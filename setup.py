"""Builds the CPU kernels. All else is in pyproject.toml, whose table of extensions cannot take patterns."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NATIVE = Path("src/pocketgraph/delegates/cpu/native")

# No flag names a processor: each file of sets/ chooses its own instructions, and one is picked at run time.
# Integer results depend on each float operation being rounded by itself, hence -ffp-contract.
FLAGS = [
    "-std=c11",
    "-O2",
    "-g0",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-fvisibility=hidden",
]

# The extension exports only its entry point, so that it can share a process with an app's own libpocketgraph.
PRIVATE = [("PG_API", "")]

# Newer phones have pages of 16 KiB, and load no library that is linked for smaller ones.
PAGES = ["-Wl,-z,max-page-size=16384"] if hasattr(sys, "getandroidapilevel") else []


class BuildInParallel(build_ext):
    """Each kernel set takes seconds to compile, and setuptools would take one file after another."""

    def build_extensions(self):
        compile_files = self.compiler.compile

        def compile_each(sources, **settings):
            with ThreadPoolExecutor(os.cpu_count()) as threads:
                made = threads.map(lambda source: compile_files([source], **settings), sources)
                return [path for paths in made for path in paths]

        self.compiler.compile = compile_each
        super().build_extensions()


setup(
    cmdclass={"build_ext": BuildInParallel},
    ext_modules=[
        Extension(
            "pocketgraph.delegates.cpu._native",
            sources=sorted(map(str, NATIVE.rglob("*.c"))),
            depends=sorted(map(str, NATIVE.rglob("*.h"))),
            define_macros=PRIVATE,
            extra_compile_args=[*FLAGS, "-pthread"],
            extra_link_args=["-pthread", "-lm", *PAGES],
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
