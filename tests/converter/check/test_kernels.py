"""A wrong CPU kernel is found by `convert` and `compare`, and is called our bug."""

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.converter.result import Conversion
from pocketgraph.schema import ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.graph import constant
from pocketgraph.schema.model import Entry, Model
from tests.converter.check.support import damages, spoil_kernels
from tests.small_models import classifier, floats


def has(name):
    return lambda nodes: any(node.name == name for node in nodes)


def reverse(output):
    output.reshape(-1)[:] = output.reshape(-1)[::-1].copy()


def one_step(output):
    output.reshape(-1)[0] += 1 if output.reshape(-1)[0] < 100 else -1


@pytest.mark.parametrize("scheme", ["none", "fp16", "int8", "int8-dynamic", "int16x8", "int4"])
def test_the_layer_is_named_and_nothing_else_is_blamed(cli, monkeypatch, scheme):
    line = f"convert small.pocket --quantize {scheme} --calibration samples.npy -o out.pocket"
    assert "WARNING" not in cli(line).err
    spoil_kernels(monkeypatch, has("conv1"), reverse)
    result = cli(line)
    (warning,) = (text for text in result.err.splitlines() if text.startswith("WARNING"))
    assert all(words in warning for words in ("bug in pocketgraph", 'at conv "conv1"'))
    assert not any(words in warning for words in ("quantiz", "random", "--keep-float"))
    assert "CPU kernels      differs" in result.out


@pytest.mark.parametrize("pair", ["out.pocket", "model.py out.pocket", "out.pocket model.py", "out.pocket out.pocket"])
def test_compare_fails_on_one_step_of_one_element(cli, monkeypatch, pair):
    cli("convert model.py --quantize int8 --calibration samples.npy --io-type int8 -o out.pocket")
    cli(f"compare {pair} --inputs samples.npy")
    spoil_kernels(monkeypatch, lambda nodes: any(isinstance(node.op, ops.Conv) for node in nodes), one_step)
    result = cli(f"compare {pair} --inputs samples.npy", status=1)
    assert "DIFFERS: a bug in pocketgraph's CPU kernels" in result.out
    assert "at conv" in result.err


def test_a_fault_that_needs_two_layers_together(monkeypatch):
    spoil_kernels(monkeypatch, lambda nodes: has("conv0")(nodes) and has("conv1")(nodes), reverse)
    (warning,) = damages(pg.convert, classifier())[1]
    assert "run together" in warning


def test_a_fault_that_the_outputs_hide(monkeypatch):
    b = Builder()
    with b.named("first"):
        x = b(ops.Linear(), b.input("x", (1, 8)), b.constant(floats(0, 8, 8)))
    above = b(ops.Compare(ops.CompareKind.GREATER), x, b.constant(np.float32(1e6)))
    spoil_kernels(monkeypatch, lambda nodes: nodes[-1].name == "first", reverse)
    (warning,) = damages(pg.convert, Model.of(b.graph(above)))[1]
    assert 'at linear "first"' in warning


def test_a_fault_that_a_state_of_zeros_hides(monkeypatch):
    b = Builder()
    x, past = b.input("x", (1, 4)), b.input("past", (1, 4))
    with b.named("echo"):
        y = b(ops.Linear(), past, b.constant(floats(0, 4, 4)))
    entry = Entry("main", b.graph(y, x), ("x",), ("y",), ("past",), ("past",))
    spoil_kernels(monkeypatch, has("echo"), reverse)
    (warning,) = damages(pg.convert, Model((entry,), {"past": constant(np.zeros((1, 4), np.float32))}))[1]
    assert 'at linear "echo"' in warning


def test_a_budget_is_not_blamed(monkeypatch):
    def narrow(nodes):
        return any(value.dtype.bits < 32 for node in nodes for value in node.inputs)

    spoil_kernels(monkeypatch, narrow, reverse)
    with pytest.raises(pg.Error, match="bug in pocketgraph"):
        damages(pg.convert, classifier(), quantize="fp16", calibration=floats(0, 8, 3, 8, 8), min_sqnr=40)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: pg.nn.functional.layer_norm(x, (512,)).mean(-1),
        lambda x: (x.softmax(-1).sum(-1) * 3).floor(),
        lambda x: (x.exp() * 1e5).sin(),
    ],
    ids=["cancellation", "floor", "magnified"],
)
def test_rounding_that_a_model_magnifies_is_no_fault(function):
    converted, warned = damages(pg.convert, function, floats(0, 64, 512))
    assert (warned, Conversion.of(converted).checks[0].kernels.verdict) == ([], "agrees")
