"""The delegate as the interpreter and the partitioner see it."""

from dataclasses import replace

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.delegates.cpu import CpuDelegate, usable_kernel_sets
from pocketgraph.devices import load_profile
from pocketgraph.runtime.conformance.cases import CASES
from pocketgraph.runtime.delegate import Options
from pocketgraph.schema import ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import DType, Quantization


@pytest.fixture(params=usable_kernel_sets())
def run(request, monkeypatch):
    """Runs one op on each kernel set."""
    monkeypatch.setenv("POCKETGRAPH_ISA", request.param)

    def run(op, *arrays, quantization=None):
        b = Builder()
        inputs = [b.input(f"x{i}", x.shape, DType.of(x.dtype)) for i, x in enumerate(arrays)]
        interpreter = pg.Interpreter(Model.of(b.graph(b(op, *inputs, quantization=quantization))))
        assert set(interpreter.placement.values()) == {"cpu"}
        return next(iter(interpreter.run(*arrays).values()))

    return run


def test_bad_data_is_named(run):
    with pytest.raises(pg.Error, match=r'an index in the tensor "x1" is out of range for an axis of 3'):
        run(ops.Gather(), np.zeros((3, 2), np.float32), np.array([3]))
    with pytest.raises(pg.Error, match='the tensor "x0" holds NaN'):
        run(ops.Quantize(), np.float32([1, np.nan]), quantization=Quantization(DType.INT8, 1))
    with pytest.raises(pg.Error, match="divided by zero"):
        run(ops.Binary(ops.BinaryKind.MOD), np.array([1, 2]), np.array([1, 0]))


def test_the_least_integer_divided_by_minus_one_wraps(run):
    least = np.array([-(2**63)])
    assert run(ops.Binary(ops.BinaryKind.FLOOR_DIV), least, np.array([-1])) == least


def test_float16_is_rounded_and_widened_as_numpy_does(run):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    np.testing.assert_array_equal(run(ops.Dequantize(), halves), halves.astype(np.float32))
    finite = np.sort(halves[np.isfinite(halves)]).astype(np.float32)
    ties = (finite[1:] + finite[:-1]) / 2
    x = np.concatenate([finite, ties, np.nextafter(ties, np.inf), np.float32([65519.9, 65520, np.inf, np.nan])])
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(run(ops.Cast(DType.FLOAT16), x), x.astype(np.float16))


def test_log_softmax_keeps_the_share_of_unlikely_classes(run):
    assert run(ops.LogSoftmax(0), np.float32([0, -18, -18]))[0] == pytest.approx(-2 * np.exp(-18), rel=1e-5)


def test_subnormal_numbers_outlive_a_matrix_product(run):
    run(ops.Matmul(), np.ones((2, 2), np.float32), np.ones((2, 2), np.float32))
    assert np.float32(1e-30) * np.float32(1e-10) > 0


def test_a_kernel_set_that_cannot_run_here_is_refused(monkeypatch):
    monkeypatch.setenv("POCKETGRAPH_ISA", "sve")
    with pytest.raises(pg.Error, match='POCKETGRAPH_ISA is "sve", but this machine runs only portable'):
        CpuDelegate()


def test_cost_follows_the_profile():
    phone = load_profile("phone")
    slow = replace(phone, cpu=replace(phone.cpu, int8_gmacs=1e-3))
    integer, real = (CASES[f"{storage}/conv 1x1"]().graph.nodes[0] for storage in ("int8", "float32"))
    usual, slowed = (CpuDelegate(Options(profile=profile)) for profile in (phone, slow))
    assert slowed.cost(integer) == pytest.approx(5 * 7 * 19 * 21 / 1e6, rel=0.01)
    assert slowed.cost(real) == usual.cost(real)
