"""Half-precision arithmetic: the instructions where the kernel set has them, and else their emulation.

`.ci/arm` runs this file under qemu too.
"""

from dataclasses import replace

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import pocketgraph as pg
from pocketgraph.delegates.cpu import library, usable_kernel_sets
from pocketgraph.delegates.cpu.plans import Target, plan_entries
from pocketgraph.runtime.conformance import Verdict, check_case
from pocketgraph.runtime.conformance.cases import Storage, make_case
from pocketgraph.schema import ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.model import Model
from pocketgraph.schema.op import UNBOUNDED
from pocketgraph.schema.types import Arithmetic
from tests.delegates.cpu.fenced import run_fenced
from tests.delegates.cpu.test_properties import delegate_for

SAME = 1, 1, 1, 1
STEPS = 64
NATIVE = "dotprod", "i8mm"


def decibels(expected, actual):
    return 10 * np.log10(np.square(expected, dtype=float).sum() / (np.square(expected - actual).sum() + 1e-300))


def layer_of(op, shape, weight, arithmetic=Arithmetic.FP16_EVERYWHERE):
    builder = Builder()
    (output,) = builder.apply(op, [builder.input("x", shape), builder.constant(weight.astype(np.float16))])
    return replace(Model.of(builder.graph(output)), arithmetic=arithmetic)


def run(op, x, weight, arithmetic=Arithmetic.FP16_EVERYWHERE):
    (result,) = pg.Interpreter(layer_of(op, x.shape, weight, arithmetic)).run(x.astype(np.float32)).values()
    return result


def kernels(model, kernel_set):
    return [step.call.kernel for step in plan_entries(model, Target(kernel_set, is_foreign=True))[0].steps]


def summed_in_halves(rows, weight):
    """`rows @ weight.T` as the manual states it. A double holds each step's sum exactly enough to round it once."""
    rows, weight = (each.astype(np.float16).astype(float) for each in (rows * 64, weight))
    total = np.zeros((len(rows), len(weight)))
    for first in range(0, rows.shape[1], STEPS):
        sums = np.zeros_like(total)
        for step in range(first, min(first + STEPS, rows.shape[1])):
            sums = (sums + np.outer(rows[:, step], weight[:, step])).astype(np.float16).astype(float)
        total += sums
    return total / 64


def assert_same_roundings(expected, actual):
    """The emulation rounds to float32 first, which changes about one step in ten thousand."""
    is_native = library.host_kernel_set() in NATIVE
    assert np.isclose(actual, expected, rtol=0, atol=2e-6).mean() >= (1 if is_native else 0.97)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(2, 24, 24), (8, 64, 32), (13, 65, 28), (19, 203, 41)])
def test_a_linear_layer_rounds_as_stated(rows, depth, columns):
    random = np.random.default_rng(depth)
    x, weight = random.normal(size=(rows, depth)).astype(np.float32), random.normal(size=(columns, depth)) / 4
    actual = run(ops.Linear(), x, weight)
    assert 50 < decibels(x @ weight.astype(np.float16).astype(float).T, actual) < 75
    assert_same_roundings(summed_in_halves(x, weight), actual)


def test_a_sum_runs_on_from_one_line_of_a_window_to_the_next():
    random = np.random.default_rng(0)
    x, weight = random.normal(size=(1, 6, 7, 11)).astype(np.float32), random.normal(size=(16, 3, 3, 11)) / 4
    windows = sliding_window_view(np.pad(x[0], [(1, 1), (1, 1), (0, 0)]), (3, 3, 11)).reshape(42, -1)
    actual = run(ops.Conv(padding=SAME), x, weight).reshape(42, 16)
    assert_same_roundings(summed_in_halves(windows, weight.reshape(16, -1)), actual)


def test_the_error_does_not_grow_with_the_depth():
    random = np.random.default_rng(0)
    x, weight = random.uniform(0, 1, (4, 8192)), random.uniform(0, 1, (24, 8192)).astype(np.float16)
    assert decibels(x @ weight.astype(float).T, run(ops.Linear(), x, weight)) > 70


@pytest.mark.parametrize("size", [1e-35, 1e-9, 1, 65504, 1e20, 1e34])
@pytest.mark.parametrize("largest_weight", [2**-14, 0.9995, 127.9])
def test_no_sum_overflows(size, largest_weight):
    """Every product is as large as it can be, and has one sign."""
    x = np.full((3, 128), -np.nextafter(np.float32(2 ** np.ceil(np.log2(size))), 0))
    weight = np.full((24, 128), largest_weight, np.float16)
    np.testing.assert_allclose(run(ops.Linear(), x, weight), x.astype(float) @ weight.astype(float).T, rtol=0.01)


@pytest.mark.parametrize("largest_weight", [0.9995, 31.9, 127.9])
def test_no_sum_of_winograds_algorithm_overflows(largest_weight):
    """Its transforms make these inputs 4 times as large, and the weights 2.25 times."""
    x, weight = np.full((1, 10, 10, 64), 2.0**40 - 2**20), np.full((32, 3, 3, 64), largest_weight, np.float16)
    np.testing.assert_allclose(run(ops.Conv(), x, weight), 576 * x.max() * float(weight.max()), rtol=0.01)


def test_the_largest_floats_keep_a_finite_sum():
    x, weight = np.full((2, 32), np.finfo(np.float32).max), np.full((24, 32), 2**-6)
    np.testing.assert_allclose(run(ops.Linear(), x, weight), x[:, :24] / 2, rtol=0.01)


def test_zeros_give_zeros():
    assert not run(ops.Linear(), np.zeros((2, 32)), np.ones((24, 32))).any()


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_an_infinity_or_nan_shows_in_its_own_row_alone(bad):
    random = np.random.default_rng(0)
    x, weight = random.normal(size=(5, 70)) * 1e6, random.uniform(0.1, 1, (24, 70))
    expected = run(ops.Linear(), x, weight)
    x[3, 69] = expected[3] = bad
    np.testing.assert_array_equal(run(ops.Linear(), x, weight), expected)


def test_a_row_a_hundred_thousand_times_smaller_than_its_neighbour_keeps_its_digits():
    random = np.random.default_rng(0)
    x, weight = random.normal(size=(2, 64)) * [[1], [1e-5]], random.normal(size=(24, 64)).astype(np.float16) / 8
    assert decibels(x[1] @ weight.astype(float).T, run(ops.Linear(), x, weight)[1]) > 52


@pytest.mark.parametrize(
    ("arithmetic", "kernel_set", "kernel"),
    [
        (Arithmetic.FP16, "dotprod", "conv_half"),
        (Arithmetic.FP16, "i8mm", "conv_half"),
        (Arithmetic.FP16, "neon", "conv_float"),
        (Arithmetic.FP16, "avx2", "conv_float"),
        (Arithmetic.FP32, "dotprod", "conv_float"),
        (Arithmetic.FP16_EVERYWHERE, "avx2", "conv_half"),
    ],
)
def test_it_takes_both_the_files_word_and_the_instructions(arithmetic, kernel_set, kernel):
    assert kernels(layer_of(ops.Linear(), (8, 64), np.ones((32, 64)), arithmetic), kernel_set) == [kernel]


@pytest.mark.parametrize(
    ("rows", "weight"),
    [(1, np.ones((32, 64))), (8, np.ones((16, 64))), (8, np.ones((32, 16)))]
    + [(8, np.where(np.eye(33, 67, 34), huge, 1)) for huge in (-128, np.inf, np.nan)],
    ids=["one row", "few outputs", "few inputs", "a huge weight", "an infinite one", "NaN"],
)
def test_other_layers_stay_in_float32(rows, weight):
    assert kernels(layer_of(ops.Linear(), (rows, weight.shape[1]), weight), "dotprod") == ["conv_float"]


def test_a_processor_without_the_instructions_gives_the_bits_of_float32():
    random = np.random.default_rng(0)
    x, weight = random.normal(size=(8, 64)), random.normal(size=(32, 64))
    expected = Arithmetic.FP16_EVERYWHERE if library.host_kernel_set() in NATIVE else Arithmetic.FP32
    np.testing.assert_array_equal(run(ops.Linear(), x, weight, Arithmetic.FP16), run(ops.Linear(), x, weight, expected))


def pick(m, *choices):
    return choices[m.random.integers(len(choices))]


def ending(m, y):
    y = pick(m, lambda: y, lambda: m(ops.Unary(ops.UnaryKind.GELU), y))()
    return pick(m, lambda: y, lambda: m(ops.ADD, y, m.input(*y.shape)))()


def convolution(m):
    groups, inputs, outputs, side = pick(m, 1, 1, 3), pick(m, 8, 9, 26), pick(m, 32, 35, 37, 44), pick(m, 2, 3)
    padding = tuple(pick(m, 0, 1, 2) for _ in range(4))
    op = ops.Conv((pick(m, 1, 2), pick(m, 1, 2)), padding, (1, pick(m, 1, 2)), groups)
    op = replace(op, clamp=pick(m, op.clamp, ops.RELU.bounds, ops.RELU6.bounds))
    x = m.input(pick(m, 1, 2), pick(m, 5, 9), pick(m, 5, 12), groups * inputs)
    return ending(m, m.layer(op, x, groups * outputs, 3, side, inputs))


def linear(m):
    inputs = pick(m, 24, 71, 130)
    return ending(m, m.layer(ops.Linear(), m.input(pick(m, 2, 7, 20, 101), inputs), pick(m, 24, 27, 48), inputs))


def transposed(m):
    return m.layer(ops.ConvTranspose((2, 2)), m.input(1, 4, 5, 24), 24, pick(m, 2, 3), 4, 24)


def winograd(m):
    inputs, op = pick(m, 32, 80), ops.Conv(padding=(1, pick(m, 0, 1), 1, 2), clamp=pick(m, UNBOUNDED, ops.RELU.bounds))
    x = m.input(pick(m, 1, 2), pick(m, 8, 11), pick(m, 8, 9), inputs)
    return ending(m, m.layer(op, x, pick(m, 32, 37, 44), 3, 3, inputs))


def block(m):
    """Its first layer, its last or both are wide enough for halves."""
    inputs, outputs = pick(m, (24, 8), (8, 26), (27, 24))
    wide, stride, x = pick(m, 48, 53, 70), pick(m, 1, 2), m.input(pick(m, 1, 2), pick(m, 7, 30), pick(m, 6, 9), inputs)
    y = m.layer(ops.Conv(clamp=ops.RELU6.bounds), x, wide, 1, 1, inputs)
    y = m.layer(ops.Conv((stride, stride), SAME, groups=wide, clamp=ops.RELU6.bounds), y, wide, 3, 3, 1)
    return ending(m, m.layer(ops.Conv(), y, outputs, 1, 1, wide))


RECIPES = {
    convolution: {"conv_half"},
    linear: {"conv_half"},
    transposed: {"conv_half"},
    winograd: {"winograd_half"},
    block: {"block_half", "conv_half"},  # Threads may take the last layer out of a block.
}


def test_an_inverted_residual_stays_one_call():
    model = replace(Model.of(make_case(Storage.FLOAT16, block, 1).graph), arithmetic=Arithmetic.FP16)
    assert kernels(model, "dotprod") == ["block_half"]


@pytest.mark.parametrize("kernel_set", usable_kernel_sets()[-2:])
@pytest.mark.parametrize("recipe", RECIPES)
def test_random_layers_are_near_the_reference_and_stay_in_their_buffers(recipe, kernel_set):
    for seed in range(10):
        case, delegate = (
            replace(make_case(Storage.FLOAT16, recipe, seed), tolerance=4e-3),
            delegate_for(kernel_set, seed),
        )
        delegate.options = replace(delegate.options, arithmetic=Arithmetic.FP16_EVERYWHERE)
        assert any(step.call.kernel in RECIPES[recipe] for step in delegate.load(case.graph).plan.steps), seed
        assert (result := check_case(delegate, "", case)).verdict is Verdict.PASSED, (seed, result.detail)
        assert run_fenced(delegate, case, False) == run_fenced(delegate, case, True), seed
