"""Epilogues that scale and round. Float functions and sums have no exact reference, so they are held against the same
kernel set with every tensor returned, which leaves nothing to fuse."""

from functools import partial

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.delegates.cpu import usable_kernel_sets
from pocketgraph.delegates.cpu.plans import Target, plan_entries
from pocketgraph.runtime.conformance.cases import Maker, Storage
from pocketgraph.schema import ops
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import DType, Quantization
from tests.delegates.cpu.recipes import channel_scales, real_layer, rescaled

SWISH = ops.Unary(ops.UnaryKind.HARD_SWISH)
FUNCTIONS = None, SWISH, SWISH, ops.Unary(ops.UnaryKind.SILU), ops.Unary(ops.UnaryKind.GELU)


def run(m, *outputs, inputs=None):
    model = Model.of(m.builder.graph(*outputs))
    return list(pg.Interpreter(model).run(*(inputs or (m.arrays[x] for x in m.builder.inputs))).values())


@pytest.mark.parametrize("kernel_set", usable_kernel_sets())
@pytest.mark.parametrize("float_filter", [False, True])
def test_fusion_keeps_every_bit(kernel_set, float_filter, monkeypatch):
    monkeypatch.setenv("POCKETGRAPH_ISA", kernel_set)
    for seed in range(40):
        m = Maker(Storage.INT8, seed)
        y = channel_scales(m, FUNCTIONS, float_filter)
        apart = run(m, *(node.output for node in m.builder.nodes))
        np.testing.assert_array_equal(run(m, y)[0], apart[-1], f"seed {seed}")


def test_a_block_with_scales_for_each_channel_is_one_call():
    m = Maker(Storage.INT8)
    x = m(SWISH, real_layer(m, ops.Conv(), m.input(1, 14, 14, 8), 32, 1, 1, 8))
    x = m(SWISH, real_layer(m, ops.Conv(groups=32), rescaled(m, x), 32, 3, 3, 1))
    model = Model.of(m.builder.graph(real_layer(m, ops.Conv(), rescaled(m, x), 8, 1, 1, 32)))
    (plan,) = plan_entries(model, Target("dotprod", is_foreign=True))
    assert [step.call.kernel for step in plan.steps] == ["block_mixed"]


@pytest.mark.parametrize("channels", [13, 32])
@pytest.mark.parametrize("source", ["filter", "product"])
def test_nan_is_not_rounded_unnoticed(source, channels):
    m = Maker(Storage.INT8)
    x = m.given(np.ones((1, 5, 5, channels), np.float32))
    numbers = partial(m.random.normal, 0, 1)
    op, shape = (ops.Conv(groups=channels), (channels, 3, 3, 1)) if source == "filter" else (ops.MUL, channels)
    y = rescaled(m, m(op, x, m.builder.constant(numbers(shape).astype(np.float32))))
    run(m, y)
    m.arrays[x][0, 4, 4, -1] = np.nan
    with pytest.raises(pg.Error, match="NaN"):
        run(m, y)


@pytest.mark.parametrize("kernel_set", usable_kernel_sets())
@pytest.mark.parametrize("weight_shape", [(64, 1, 1, 64), (64, 3, 3, 1), (64, 5, 5, 1)])
@pytest.mark.parametrize("has_residual", [False, True])
def test_steps_beyond_int32_saturate_with_their_sign(kernel_set, weight_shape, has_residual, monkeypatch):
    """On x86 a conversion that overflows gives the least integer, whatever the sign."""
    monkeypatch.setenv("POCKETGRAPH_ISA", kernel_set)
    m, unit, tiny = Maker(Storage.INT8), Quantization(DType.INT8, 1.0), Quantization(DType.INT8, 1e-8)
    x = m.given(np.full((1, 12, 12, 64), 100.0), unit)
    signs = np.resize(np.int8([1, -1, -1]), 64)
    weight = m.builder.constant(np.ones(weight_shape, np.int8) * signs[:, None, None, None], unit)
    y = m.stored(ops.Conv(groups=64 // weight_shape[-1]), tiny, x, weight)
    if has_residual:
        y = m.stored(ops.ADD, tiny, y, m.given(np.zeros(y.shape), tiny))
    (result,) = run(m, y)
    np.testing.assert_array_equal(result, np.broadcast_to(np.where(signs > 0, 127, -128), result.shape))


@pytest.mark.parametrize("kernel_set", usable_kernel_sets())
def test_quantizing_saturates_huge_numbers_and_sees_nan_in_any_lane(kernel_set, monkeypatch):
    monkeypatch.setenv("POCKETGRAPH_ISA", kernel_set)
    m = Maker(Storage.INT8)
    numbers = np.resize(np.float32([1e30, -1e30, np.inf, -np.inf, 2.5]), 130)
    y = m.stored(ops.Quantize(), Quantization(DType.INT8, 1.0, 3), m.given(numbers))
    np.testing.assert_array_equal(run(m, y)[0], np.resize([127, -128, 127, -128, 5], 130))
    for place in range(0, 130, 7):
        with pytest.raises(pg.Error, match="NaN"):
            run(m, y, inputs=[np.where(np.arange(130) == place, np.float32("nan"), numbers)])
