"""The AVX-512 and VNNI sets on any machine with AVX2: their own headers and kernels, over emulated instructions.

Where the processor has a set, POCKETGRAPH_TEST_EMULATED=1 runs its emulation too, for a change to that.
"""

import importlib.machinery
import importlib.util
import os

import pytest

from benchmarks.native_build import EMULATED_SETS, build_emulated
from pocketgraph.delegates.cpu import delegate, library, plans, program, usable_kernel_sets
from tests.delegates.cpu.recipes import RECIPES
from tests.delegates.cpu.test_properties import SEEDS, check_conformance, check_fences, failures_of
from tests.support import need_program


def build(name, folder):
    need_program("gcc")
    build_emulated(folder, name)
    loader = importlib.machinery.ExtensionFileLoader(
        "_native", str(folder / "pocketgraph/delegates/cpu/_native.abi3.so")
    )
    return importlib.util.module_from_spec(importlib.util.spec_from_loader("_native", loader))


@pytest.fixture(scope="module", params=EMULATED_SETS)
def emulated(request, tmp_path_factory):
    if "avx2" not in usable_kernel_sets():
        pytest.skip("the emulation needs AVX2")
    if request.param in usable_kernel_sets() and not os.environ.get("POCKETGRAPH_TEST_EMULATED"):
        pytest.skip("this processor has the instructions themselves, and test_properties.py runs them")
    native = build(request.param, tmp_path_factory.mktemp(request.param))
    with pytest.MonkeyPatch.context() as patch:
        for module in delegate, library, plans, program:
            patch.setattr(module, "_native", native)
        yield request.param


def test_random_graphs_equal_the_reference(emulated):
    failures = [failure for recipe in RECIPES for failure in failures_of(recipe, [emulated], SEEDS // 3)]
    assert not failures, "\n".join(failures)


def test_no_kernel_reaches_outside_its_buffers(emulated):
    check_fences(emulated, SEEDS // 8)


def test_conformance(emulated):
    check_conformance(emulated, ["int8/*", "float*/*", "int16x8/*", "decoding/*"])
