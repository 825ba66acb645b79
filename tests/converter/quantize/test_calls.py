"""Calibration of every entry point, of the bodies of branches and loops, and of streams."""

from dataclasses import replace

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.converter.result import Conversion
from pocketgraph.schema import ops
from pocketgraph.schema.graph import constant
from pocketgraph.schema.model import Entry, Model
from pocketgraph.schema.types import DType
from tests.converter.quantize.networks import RELU, Network, fidelity, noise
from tests.support import sqnr

SHAPE = 8, 64


def input_types(model):
    nodes = (node for entry in model.entries for node in entry.graph.walk())
    return {node.name: str(node.inputs[0].dtype) for node in nodes if node.op.name == "linear"}


def body(name, seed):
    b = Network(10 + seed)
    return b.graph(b.linear(f"{name}.2", b.linear(f"{name}.1", b.input("x", SHAPE), 64, RELU), 64))


def two_entries():
    return Model((Model.of(body("first", 0)).entry(), replace(Model.of(body("second", 1)).entry(), name="other")))


@pytest.mark.parametrize("given", ["shared", "dict", "folders"])
def test_every_entry_point_is_calibrated(given, tmp_path):
    model, gain = two_entries(), 1 if given == "shared" else 50
    first = np.stack([sample["x"] for sample in noise(model)])
    for name, array in ("main", first), ("other", first * gain):
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "samples.npy", array)
    data = {"shared": iter(first), "dict": {"main": first, "other": first * gain}, "folders": tmp_path}[given]
    result = pg.convert(model, quantize="int8", calibration=data)
    assert set(input_types(result._model).values()) == {"int8"}
    x = noise(model, 1, seed=2)[0]["x"] * gain
    assert sqnr(*(pg.Interpreter(each).run(x, entry="other")["output"] for each in (model, result))) > 30


def test_samples_for_a_further_entry_point_alone_are_refused():
    with pytest.raises(pg.Error, match='none for "main"'):
        pg.convert(two_entries(), quantize="int8", calibration={"other": noise(two_entries())})


@pytest.mark.parametrize("threshold", [0, 1e9])
def test_the_branches_that_the_samples_take_are_calibrated(threshold):
    b = Network()
    x = b.input("x", SHAPE)
    total = b(ops.Reduce(ops.ReduceKind.SUM, (0, 1)), x)
    chosen = b(ops.Compare(ops.CompareKind.GREATER), total, b.floats(threshold))
    model = b.model(*b.apply(ops.If(body("then", 1), body("else", 2)), [chosen, x]))
    result = Conversion.of(pg.convert(model, quantize="int8", calibration=noise(model, 40)))
    types = input_types(result.model)
    assert (types["then.2"], types["else.2"]) == ("float32" if threshold else "int8", "int8")
    assert any("not calibrated" in note and '"then.1"' in note for note in result.notes) == bool(threshold)
    assert fidelity(model, result.model) > 30


def test_a_loops_body_is_calibrated_on_all_its_trips():
    def step(make):
        b = Network(3)
        return b.graph(*make(b, b.input("count", (), DType.INT32), b.input("x", SHAPE)))

    test = step(lambda b, i, x: [b(ops.Compare(ops.CompareKind.LESS), i, constant(np.int32(3)))])
    grow = step(lambda b, i, x: [b(ops.ADD, i, constant(np.int32(1))), b.linear("grow", b(ops.ADD, x, x), 64)])
    b = Network()
    model = b.model(b.apply(ops.While(test, grow), [constant(np.int32(0)), b.input("x", SHAPE)])[1])
    result = pg.convert(model, quantize="int8", calibration=noise(model))._model
    assert input_types(result) == {"grow": "int8"}
    assert fidelity(model, result) > 20  # The ranges of the first trip alone would clip the last one.


def accumulator():
    """Its state grows to twenty times what one call adds."""
    b = Network()
    x, state = b.input("x", (1, 32)), b.input("state", (1, 32))
    new = b(ops.ADD, b(ops.MUL, state, b.floats(0.95)), b(ops.Unary(ops.UnaryKind.ABS), x))
    return b.graph(b.linear("out", new, 16), new)


def test_a_state_that_the_caller_hands_back_runs_though_the_samples_hold_zeros():
    model = Model.of(accumulator(), ("y", "next"))
    samples = [sample | {"state": np.zeros((1, 32), np.float32)} for sample in noise(model, 80)]
    with pytest.warns(pg.Notice, match='"state" is zero in every sample.*gets "next"'):
        result = pg.convert(model, quantize="int8", calibration=samples, no_widen=True)._model
    assert fidelity(model, result, [sample | {"state": np.full((1, 32), 15, np.float32)} for sample in samples]) > 30


def test_an_entry_point_is_calibrated_on_the_state_that_another_leaves():
    b, graph = Network(), accumulator()
    feed = Entry("main", graph, ("x",), ("y",), ("sum",), ("sum",))
    x, state = b.input("x", (1, 32)), b.input("state", (1, 32))
    read = Entry("read", b.graph(b.linear("read", b(ops.ADD, state, x), 16)), ("x",), ("y",), ("sum",))
    model = Model((feed, read), {"sum": constant(np.zeros((1, 32), np.float32))})
    result = pg.convert(model, quantize="int8", calibration=noise(model, 80), no_widen=True)
    assert input_types(result._model) == {"out": "int8", "read": "int8"}
    found = []
    for interpreter in map(pg.Interpreter, (model, result)):
        for sample in noise(model, 50, seed=2):
            interpreter.run(sample)
        found.append(interpreter.run(sample, entry="read")["y"])
    assert sqnr(*found) > 28
