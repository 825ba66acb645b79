"""Through conversion, a file and the interpreter."""

import os
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.converter.partition import place
from pocketgraph.delegates.gpu import drivers
from pocketgraph.devices import load_profile
from pocketgraph.runtime.data.samples import random_samples
from pocketgraph.schema import ops, reader
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.errors import Notice
from pocketgraph.schema.model import Model
from tests.delegates.npu.networks import Net, random_inputs, residual_network
from tests.support import missing, run_reference


@pytest.mark.parametrize(
    ("name", "rounding"), [("kws", "fixed"), ("vww", "float32"), ("resnet", "fixed"), ("ad01", "float32")]
)
def test_mlperf_tiny_in_64_kib(shared, tmp_path, name, rounding):
    device, path = tmp_path / "small.toml", tmp_path / "model.pocket"
    device.write_text('base = "microcontroller"\n[npu]\nsram_kib = 64')
    pg.convert(shared / "models" / f"mlperf_{name}_int8.tflite", device=device, rounding=rounding).save(path)
    model, interpreter = reader.load(path), pg.Interpreter(path, ["npu"])
    for sample in random_samples(model.entry(), 2):
        np.testing.assert_array_equal(*interpreter.run(sample).values(), *run_reference(model, *sample.values()))
    assert set(interpreter.placement.values()) == {"npu"}


@pytest.fixture(scope="module")
def placed():
    return place(Model.of(residual_network(16, 1)), load_profile("microcontroller"))


def runs_on(model, delegates):
    (x,) = random_inputs(model.graph)
    interpreter = pg.Interpreter(model, delegates)
    np.testing.assert_array_equal(interpreter.run(x)["output"], *run_reference(model, x))
    return set(interpreter.placement.values())


def with_partition(model, **changes):
    entry = model.entry()
    (partition,) = entry.plan.partitions
    plan = replace(entry.plan, partitions=(replace(partition, **changes),))
    return replace(model, entries=(replace(entry, plan=plan),))


def test_it_runs_only_when_named(placed):
    assert runs_on(placed, ["npu"]) == {"npu"}
    with pytest.warns(Notice, match="name npu in --delegate"):
        assert "npu" not in runs_on(placed, None)


def test_a_model_with_no_plan_is_compiled_on_loading():
    assert runs_on(Model.of(residual_network(8, 1)), ["npu"]) == {"npu"}


def test_a_stream_of_another_version_is_compiled_again(placed):
    with pytest.warns(Notice, match="compiling it again"):
        assert runs_on(with_partition(placed, version=99, blob=b"?"), ["npu"]) == {"npu"}


def test_a_damaged_stream_falls_back(placed):
    with pytest.warns(Notice, match="instruction stream is damaged"):
        assert "npu" not in runs_on(with_partition(placed, blob=b"PGN1 and noise"), ["npu"])


@pytest.mark.filterwarnings("ignore:4 calibration sample")
def test_it_takes_the_parts_of_a_compound_op():
    with mock.patch.dict(ops.OPS):

        @dataclass(frozen=True)
        class Gate(ops.Compound):
            def decompose(self, emit, x):
                return emit(ops.MUL, x, emit(ops.Unary(ops.UnaryKind.TANH), x))

        b, samples = Builder(), np.random.default_rng(0).normal(size=(4, 8, 8, 8)).astype(np.float32)
        x = b(ops.Conv(), b.input("x", (1, 8, 8, 8)), b.constant(samples[:, :1, :1]))
        model = Model.of(b.graph(b(ops.Conv(), b(Gate(), x), b.constant(samples[:, :1, :1, :4]))))
        converted = pg.convert(model, quantize="int8", calibration=samples, device="microcontroller")
    interpreter = pg.Interpreter(converted, ["npu"])
    assert [delegate for name, delegate in interpreter.placement.items() if name.startswith("gate")] == ["npu"] * 2


def test_one_model_over_cpu_gpu_and_npu(monkeypatch):
    monkeypatch.setenv("POCKETGRAPH_CACHE", os.devnull)
    try:
        drivers.choose(allow_cpu=True)
    except pg.Error as error:
        missing(str(error))
    net = Net()
    x = net.image(1, 24, 24, 3)
    for name, stride in ("stem", 4), ("body", 1), ("head", 1):
        with net.named(name):
            x = net.conv(x, 8, 5, stride)
    pins = [("stem", "gpu"), ("body", "npu"), ("head", "cpu")]
    model = place(Model.of(net.graph(x)), load_profile("phone"), pins)
    assert runs_on(model, ["npu", "gpu", "cpu"]) == {"npu", "gpu", "cpu"}
