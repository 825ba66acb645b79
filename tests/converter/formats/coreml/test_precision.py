"""Float16 programs: what must stay float32 does, and the layers do not."""

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.converter.formats.coreml.runner import CoremlRunner
from pocketgraph.schema import ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import DType
from tests.converter.formats.coreml.support import ct, exported, normal, spec_of
from tests.support import run_reference, sqnr


def layer(b, x, gain=1.0):
    return b(ops.Linear(), x, b.constant((normal(32, 32) * gain / 6).astype(np.float16)))


def normalized(b, y):
    length = b.unary("sqrt", b.reduce("sum", b.times(y, y), (1,)))
    return b.binary("div", y, b(ops.Clamp((1e-12, np.inf)), length))


def share(b, y):
    return b.binary("div", y, b.reduce("sum", y, (1,)))


def attention(b, y):
    heads = b.reshape(y, (1, 1, 4, 32))
    return b(ops.Attention(1e-5 * 128), heads, heads, heads)


ONES = np.ones(32, np.float32)
# Each takes a layer's result of about 1, one of some hundreds, and the integers from 40,000 on.
HAZARDS = {
    "squares": lambda b, small, large, n: normalized(b, large),
    "tiny squares": lambda b, small, large, n: normalized(b, b.times(small, 1e-4)),
    "layer norm": lambda b, small, large, n: b(ops.LayerNorm(), large, b.constant(ONES), b.constant(ONES)),
    "rms norm": lambda b, small, large, n: b(ops.RmsNorm(), large, b.constant(ONES)),
    "sum": lambda b, small, large, n: b.times(b.reduce("sum", b.unary("abs", b.times(large, 8)), (0, 1)), 0.5),
    "exp": lambda b, small, large, n: share(b, b.unary("exp", b.times(small, 8))),
    "epsilon": lambda b, small, large, n: b.unary("log", b.plus(b(ops.Softmax(1), b.times(small, 8)), 1e-12)),
    "mask": lambda b, small, large, n: b(ops.Softmax(1), b.plus(small, b.times(b(ops.RELU, small), -3.4e38))),
    "positions": lambda b, small, large, n: b.unary("sin", b.times(b.cast(n, DType.FLOAT32), 0.5)),
    "a layer on squares": lambda b, small, large, n: b.times(layer(b, b.times(large, large)), 1e-3),
    "a gate": lambda b, small, large, n: b.times(b.times(b.unary("silu", large), large), 0.01),
    "scores": lambda b, small, large, n: attention(b, large),
    "large weights": lambda b, small, large, n: layer(b, small, 6e4),
    "tokens": lambda b, small, large, n: b(ops.Gather(), b.constant(normal(40032).astype(np.float16)), b.pick(n, 0, 5)),
    "ranks": lambda b, small, large, n: b.apply(ops.TopK(3, 0), [b.broadcast(b.cast(n, DType.FLOAT32), (32,))])[1],
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    b = Builder()
    x, n = b.input("x", (4, 32)), b.input("n", (32,), DType.INT64)
    graph = b.graph(*(hazard(b, layer(b, x), layer(b, x, 400), n) for hazard in HAZARDS.values()))
    inputs = normal(4, 32, seed=1), np.arange(40000, 40032)
    found = exported(graph, tmp_path_factory.mktemp("hazards"), float16=True).run(inputs)
    return dict(zip(HAZARDS, zip(run_reference(graph, *inputs), found, strict=True), strict=True))


@pytest.mark.parametrize("name", HAZARDS)
def test_no_intermediate_leaves_the_range_of_float16(outcomes, name):
    assert sqnr(*outcomes[name]) > 40


def types_of(folder, op_type):
    (block,) = spec_of(folder).mlProgram.functions["main"].block_specializations.values()
    name = ct.proto.MIL_pb2.DataType.Name
    return [name(op.outputs[0].type.tensorType.dataType) for op in block.operations if op.type == op_type]


def test_layers_and_what_lies_between_them_are_float16_unless_kept(tmp_path):
    b = Builder()
    x = b.input("x", (1, 32))
    for i in range(4):
        with b.named(f"layer{i}"):
            x = b(ops.Linear(), normalized(b, x) if i == 2 else x, b.constant(normal(32, 32, seed=i) / 6))
        x = b.times(x, b.unary("tanh", x))
    converted = pg.convert(Model.of(b.graph(x)), to="coreml", quantize="fp16", keep_float="layer3")
    converted.save(tmp_path / "model.mlpackage")
    assert types_of(tmp_path, "linear") == ["FLOAT16", "FLOAT16", "FLOAT16", "FLOAT32"]
    assert types_of(tmp_path, "tanh") == ["FLOAT16", "FLOAT32", "FLOAT16", "FLOAT32"]


def test_float16_weights_alone_stay_small_and_are_computed_with_in_float32(tmp_path):
    b = Builder()
    graph, x = b.graph(layer(b, b.input("x", (1, 32)))), normal(1, 32) * 1e6
    pg.convert(Model.of(graph), to="coreml").save(path := tmp_path / "model.mlpackage")
    assert sqnr(run_reference(graph, x)[0], CoremlRunner(path).run([x])[0]) > 110
    assert types_of(tmp_path, "constexpr_cast") == ["FLOAT32"]
