"""Every conformance case that the CPU runs natively, as one model, through each kind of compiler and processor."""

import functools
import platform
from dataclasses import replace

import numpy as np
import pytest

from benchmarks import c_programs
from benchmarks.c_programs import Toolchain
from pocketgraph.converter.formats import c
from pocketgraph.delegates.cpu import program, usable_kernel_sets
from pocketgraph.runtime.conformance.cases import CASES
from pocketgraph.schema.evaluate import evaluate_graph
from pocketgraph.schema.graph import Graph
from pocketgraph.schema.model import Entry, Model
from pocketgraph.schema.types import Rounding
from tests.support import need_program

INTEGERS = "int8/", "uint8/", "int16x8/"


@functools.cache
def all_cases():
    return {name: make() for name, make in CASES.items()}


def check_cases(folder, toolchain, instruction_set, rounding=Rounding.FLOAT32, starts=""):
    for name in toolchain.compiler[:1] + toolchain.emulator[:1]:
        need_program(name)
    cases = {
        name: case
        for name, case in all_cases().items()
        if name.startswith(starts) and not any(program.decline(node, rounding) for node in case.graph.nodes)
    }
    graphs = [case.graph for case in cases.values()]
    graph = Graph(*(sum((getattr(each, part) for each in graphs), ()) for part in ("inputs", "nodes", "outputs")))
    names = (
        tuple(f"{side}{i}" for i in range(len(values)))
        for side, values in zip("xy", (graph.inputs, graph.outputs), strict=True)
    )
    model = Model((Entry("main", graph, *names),), rounding=rounding)
    c.save(model, folder / "cases.c", instruction_set)
    inputs = [array for case in cases.values() for array in case.inputs]
    (outputs,) = c_programs.run(toolchain.build(folder / "cases.c"), model.entry(), [inputs])

    assert len(cases) > 20
    for name, case in cases.items():
        for wanted in evaluate_graph(case.graph, case.inputs, rounding):
            found = outputs.pop(0)
            if wanted.dtype.kind == "f":
                peak = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
                np.testing.assert_allclose(found, wanted, rtol=0, atol=case.tolerance * peak, err_msg=name)
            else:
                np.testing.assert_array_equal(found, wanted, err_msg=name)


def test_portable_c_under_the_sanitizers(tmp_path):
    unoptimized = replace(c_programs.SANITIZED, compiler=(*c_programs.SANITIZED.compiler, "-O0"))
    check_cases(tmp_path, unoptimized, "portable")


def test_the_best_instruction_set_of_this_machine_with_no_flags(tmp_path):
    check_cases(tmp_path, Toolchain(("cc", "-Wall", "-Werror")), usable_kernel_sets()[-1])


@pytest.mark.skipif(platform.system() == "Darwin", reason="its gcc is clang, whose fast math the file refuses")
def test_fast_math_does_not_change_integers(tmp_path):
    check_cases(
        tmp_path,
        Toolchain(("gcc", "-Ofast")),
        "portable",
        starts=("int8/conv", "int8/chain", "int8/quantize", "int8/m"),
    )


def test_fixed_rounding_in_the_instructions_of_a_cortex_m0(tmp_path):
    check_cases(tmp_path, c_programs.CORTEX_M0, "portable", Rounding.FIXED, INTEGERS)


def test_i8mm_under_qemu(tmp_path):
    check_cases(tmp_path, c_programs.AARCH64, "i8mm", starts=("int8/", "decoding/"))
