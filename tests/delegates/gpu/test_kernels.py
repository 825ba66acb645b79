"""The conformance suite, on the installed driver and under Oclgrind."""

import re
import subprocess
import sys
from fnmatch import fnmatchcase

import pytest

from pocketgraph.delegates.gpu import GpuDelegate, programs, rules, supported_ops
from pocketgraph.runtime.conformance import Verdict, check, check_case
from pocketgraph.runtime.conformance.cases import CASES, Storage
from pocketgraph.runtime.delegate import Options
from pocketgraph.schema.decomposition import with_compounds
from pocketgraph.schema.types import Rounding
from tests.support import need_program

# Each of these storages has its own builds of the layers' kernels. They take PoCL seconds, and Oclgrind no time.
LEFT_TO_OCLGRIND = [
    f"{storage}/{family}*"
    for storage in (Storage.FLOAT16, Storage.UINT8, Storage.INT16)
    for family in ("conv", "linear", "chain", "matmul")
]
QUANTIZED = "int8", "uint8", "int16x8"
DECLINED = {
    f"{storage}/{name}"
    for storages, names in [
        (["float32"], ["tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "cast to int32"]),
        (["float32", "float16"], ["lstm", "gru"]),
        (["float32", "int32", "int64", *QUANTIZED], ["floor_div", "trunc_div", "mod", "fmod"]),
        (["float32", *QUANTIZED], ["atan2", "argmax", "cumsum", "gather_nd by an input"]),
        (QUANTIZED, ["div", "pow", "log_softmax", "prod over (1, 2)", "prod over (3,)", "prod over (2, 0)"]),
        (QUANTIZED, ["resize cubic half_pixel", "resize cubic asymmetric", "resize cubic align_corners"]),
        (QUANTIZED, ["layer_norm in integers", "rms_norm in integers"]),
        (["int16x8"], ["matmul", "matmul broadcast", "matmul by one matrix"]),
    ]
    for storage in storages
    for name in names
} | {name for name in CASES if name.startswith("decoding/")}
RESERVED = r"\b(quad\d*|complex|imaginary|generic|pipe|uniform)\b"  # Clang lets these be names, but a driver need not.
UNDER_OCLGRIND = [
    *(f"{storage}/chain with a residual" for storage in Storage if storage is not Storage.INT4),
    *("*/linear of extreme products", "uint8/matmul by one matrix", "dynamic/linear of one row"),
    *("float32/conv dilated", "float32/conv_transpose*", "float32/attention with a hidden row", "float32/layer_norm"),
    *("float32/mean over (3,)", "float32/resize cubic half_pixel", "float32/where", "float32/concat channels"),
    *("int8/softmax", "int8/mean over (1, 2)", "int8/average_pool", "int8/tanh", "int8/quantize", "int8/slice"),
    *("int8/gather", "int8/gather by int64", "int8/gather_nd", "int8/pad reflect", "int64/less"),
]


def test_every_op_that_the_gpu_claims_has_a_case_that_it_takes():
    delegate = GpuDelegate()
    nodes = (node for name, make in CASES.items() if "16" not in name for node in make().graph.nodes)
    assert with_compounds(node.op.name for node in nodes if delegate.supports(node) is None) >= supported_ops()


def test_it_declines_only_the_cases_named():
    delegate = GpuDelegate()
    assert {name for name, make in CASES.items() if any(map(delegate.supports, make().graph.nodes))} == DECLINED


def test_every_program_is_plain_opencl_1_2(tmp_path):
    """With no extension, and so no double or half arithmetic, and none of the liberties that PoCL allows."""
    clang, delegate = need_program("clang-19"), GpuDelegate()
    graphs = (make().graph for name, make in CASES.items() if not name.startswith(("int4", "int32", "bool")))
    taken = (graph for graph in graphs if not any(map(delegate.supports, graph.nodes)))
    steps = (step for graph in taken for step in rules.lower(graph, Rounding.FLOAT32).steps)
    builds = {(launch.kernel.files, launch.kernel.defines) for step in steps for launch in step.launches}
    for index, build in enumerate(builds):
        source = programs.source_of(*build)
        assert source.isascii()
        assert not re.search(RESERVED, re.sub(r"//.*", "", source))
        (tmp_path / f"{index}.cl").write_text(source)
    flags = ["-target", "spir", "-cl-std=CL1.2", "-Xclang", "-cl-ext=-all", "-fsyntax-only", "-pedantic"]
    flags += ["-Wall", "-Wno-unused-function"]
    done = subprocess.run([clang, *flags, *tmp_path.iterdir()], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("storage", dict.fromkeys(name.partition("/")[0] for name in CASES))
def test_conformance(context, storage):
    names = [name for name in CASES if name.startswith(f"{storage}/")]
    names = [name for name in names if not any(fnmatchcase(name, glob) for glob in LEFT_TO_OCLGRIND)]
    results = [check_case(GpuDelegate(), name, CASES[name]()) for name in names]
    assert [result for result in results if result.verdict is not Verdict.PASSED and result.case not in DECLINED] == []


def test_under_fixed_rounding_it_is_exact_or_declines(context):
    delegate = GpuDelegate(Options(rounding=Rounding.FIXED))
    verdicts = {result.case: result.verdict for result in check(delegate, ["int8/*"])}
    assert Verdict.FAILED not in verdicts.values()
    assert (verdicts["int8/hard_swish"], verdicts["int8/linear"]) == (Verdict.PASSED, Verdict.DECLINED)


def test_kernels_are_free_of_races_and_stay_within_their_tensors():
    command = [need_program("oclgrind"), "--data-races", "--uniform-writes", "--check-api", sys.executable]
    command += ["-m", "pocketgraph.runtime.conformance", "pocketgraph.delegates.gpu.delegate:SeparateBuffers"]
    done = subprocess.run([*command, *UNDER_OCLGRIND], capture_output=True, text=True)
    count = sum(any(fnmatchcase(name, glob) for glob in UNDER_OCLGRIND) for name in CASES)
    assert (done.stdout, done.stderr) == (f"{count} passed, 0 declined, 0 failed\n", "")
