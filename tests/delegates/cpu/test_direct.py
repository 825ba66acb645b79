"""The kernels for microcontrollers and for `fixed` rounding, against the reference and against tflite-micro."""

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.delegates.cpu import CpuDelegate
from pocketgraph.runtime.conformance import Verdict, check, check_case
from pocketgraph.runtime.conformance.cases import Storage, make_case
from pocketgraph.runtime.delegate import Options
from pocketgraph.schema import ops
from pocketgraph.schema.types import Rounding
from tests.delegates.cpu import recipes
from tests.delegates.cpu.recipes import between, pick
from tests.support import need

LAYERS = (
    recipes.convolution,
    recipes.depthwise,
    recipes.inverted_residual,
    recipes.transposed_convolution,
    recipes.linear,
)
OTHERS = recipes.matmul, recipes.pooling, recipes.gate, recipes.arithmetic, recipes.reduction


def lean_delegate(rounding, threads=1):
    delegate = CpuDelegate(Options(threads, rounding))
    delegate.target = delegate.target._replace(lean=True, shared_cycles=100)
    return delegate


def same_size_chain(m):
    """Layers whose output may take the place of their input, with any padding above."""
    channels = pick(m, 3, 8, 12)
    x = m.input(pick(m, 1, 2), between(m, 8, 14), between(m, 2, 6), channels)
    for _ in range(5):
        height, dilation, groups = pick(m, 1, 2, 3), pick(m, 1, 2), pick(m, 1, channels)
        top = between(m, 0, (height - 1) * dilation)
        op = ops.Conv((1, 1), (top, (height - 1) * dilation - top, 1, 1), (dilation, 1), groups)
        y = m.layer(op, x, channels, height, 3, channels // groups)
        x = m(ops.ADD, x, y) if pick(m, True, False, False) else y
    return x


@pytest.mark.parametrize(
    ("recipe", "rounding"),
    [(recipe, rounding) for recipe in (*LAYERS, same_size_chain) for rounding in Rounding]
    + [(recipe, Rounding.FIXED) for recipe in OTHERS],
    ids=lambda each: getattr(each, "__name__", each),
)
def test_random_graphs_equal_the_reference(recipe, rounding):
    storages = (
        (Storage.INT8, Storage.INT16, Storage.INT8, Storage.UINT8) if rounding is Rounding.FIXED else (Storage.INT8,)
    )
    for seed in range(16):
        case = make_case(storages[seed % len(storages)], recipe, seed)
        result = check_case(lean_delegate(rounding, threads=1 + 2 * (seed % 3 == 2)), "", case)
        softmax_of_uint8 = result.verdict is Verdict.DECLINED and isinstance(case.graph.nodes[0].op, ops.Softmax)
        assert result.verdict is Verdict.PASSED or softmax_of_uint8, f"seed {seed}: {result.detail}\n{case.graph}"


def test_fixed_rounding_conforms_and_declines_nothing_more():
    globs = "int8/*", "uint8/*", "int16x8/*"
    results = list(check(lean_delegate(Rounding.FIXED), globs))
    assert [result for result in results if result.verdict is Verdict.FAILED] == []
    declined = [result.case for result in results if result.verdict is Verdict.DECLINED]
    assert {result.verdict for result in check(CpuDelegate(), declined)} <= {Verdict.DECLINED}


def test_a_chain_of_layers_needs_little_more_than_one_tensor():
    def chain(m):
        x = m.input(1, 32, 8, 16)
        for _ in range(4):
            x = m.layer(ops.Conv(padding=(1, 1, 1, 1)), x, 16, 3, 3, 16)
        return x

    program = lean_delegate(Rounding.FLOAT32).load(make_case(Storage.INT8, chain, 0).graph)
    assert program.scratch_bytes == (32 + 2) * 8 * 16


@pytest.mark.parametrize("name", ["ad01", "kws", "resnet", "vww"])
def test_mlperf_tiny_equals_tflite_micro(shared, name):
    path = shared / "models" / f"mlperf_{name}_int8.tflite"
    micro = need("tflite_micro.python.tflite_micro.runtime").Interpreter.from_file(str(path), arena_size=1 << 20)
    ours, random = pg.Interpreter(pg.convert(path, rounding="fixed")), np.random.default_rng(0)
    assert set(ours.placement.values()) == {"cpu"}
    for spread in 2, 8, 32, 128:
        x = np.clip(
            random.integers(-spread, spread, micro.get_input_details(0)["shape"]) + ours.inputs[0].zero_point, -128, 127
        )
        micro.set_input(x.astype(np.int8), 0)
        micro.invoke()
        np.testing.assert_array_equal(*ours.run(x.astype(np.int8)).values(), micro.get_output(0))
