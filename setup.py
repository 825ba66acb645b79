"""Builds the CPU kernels. All else is in pyproject.toml, whose table of extensions cannot take patterns."""

from pathlib import Path

from setuptools import Extension, setup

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

setup(
    ext_modules=[
        Extension(
            "pocketgraph.delegates.cpu._native",
            sources=sorted(map(str, NATIVE.rglob("*.c"))),
            depends=sorted(map(str, NATIVE.rglob("*.h"))),
            extra_compile_args=[*FLAGS, "-pthread"],
            extra_link_args=["-pthread", "-lm"],
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
