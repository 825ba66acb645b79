"""The AVX-512 and VNNI sets on any machine with AVX2: their own headers and kernels, over emulated instructions."""

import importlib.machinery
import importlib.util
import subprocess
import sysconfig
from pathlib import Path

import pytest

from pocketgraph.delegates.cpu import delegate, usable_kernel_sets
from pocketgraph.delegates.cpu.abi import NATIVE
from pocketgraph.runtime.conformance import Verdict, check
from tests.delegates.cpu.recipes import RECIPES
from tests.delegates.cpu.test_properties import SEEDS, check_fences, delegate_for, failures_of
from tests.support import need_program

SETS = {"avxvnni": ("avx2", "-DPG_VNNI"), "avx512": ("avx512", "-UPG_VNNI"), "avx512vnni": ("avx512", "-DPG_VNNI")}
FLAGS = ["-std=gnu11", "-Og", "-ffp-contract=off", "-fno-strict-aliasing", "-mavx2", "-mfma", "-mf16c", "-Wno-psabi"]


def build(name, folder):
    isa, vnni = SETS[name]
    sources = [Path(__file__).parent / "emulated/set.c", *set(NATIVE.glob("*.c")) - {NATIVE / "sets.c"}]
    settings = [f'-DNAME="{name}"', f'-DISA="isa/{isa}.h"', vnni, f"-I{NATIVE}", f"-I{sysconfig.get_path('include')}"]
    library = str(folder / "_native.so")
    command = [need_program("gcc"), *FLAGS, *settings, "-shared", "-fPIC", "-pthread", *sources, "-lm", "-o", library]
    subprocess.run(command, check=True)
    spec = importlib.util.spec_from_loader("_native", importlib.machinery.ExtensionFileLoader("_native", library))
    return importlib.util.module_from_spec(spec)


@pytest.fixture(scope="module", params=SETS)
def emulated(request, tmp_path_factory):
    if "avx2" not in usable_kernel_sets():
        pytest.skip("the emulation needs AVX2")
    if request.param in usable_kernel_sets():
        pytest.skip("this processor has the instructions themselves, and test_properties.py runs them")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delegate, "_native", build(request.param, tmp_path_factory.mktemp(request.param)))
        yield request.param


def test_random_graphs_equal_the_reference(emulated):
    failures = [failure for recipe in RECIPES for failure in failures_of(recipe, [emulated], SEEDS // 3)]
    assert not failures, "\n".join(failures)


def test_no_kernel_reaches_outside_its_buffers(emulated):
    check_fences(delegate._native, emulated, SEEDS // 8)


def test_conformance(emulated):
    results = list(check(delegate_for(emulated), ["int8/*", "float*/*", "int16x8/*"]))
    assert [result for result in results if result.verdict is Verdict.FAILED] == []
    assert any(result.verdict is Verdict.PASSED for result in results)
