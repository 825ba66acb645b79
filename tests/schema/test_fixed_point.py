"""`fixed` rounding against tflite-micro, bit for bit."""

from dataclasses import replace

import numpy as np
import pytest

from pocketgraph.converter import passes
from pocketgraph.converter.formats.tflite.reader import from_bytes
from pocketgraph.converter.formats.tflite.writer import export
from pocketgraph.runtime.conformance.cases import Storage, make_case
from pocketgraph.schema import ops
from pocketgraph.schema.fixed_point import PROBABILITIES, Multiplier
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import Rounding
from tests.support import need, run_reference


def on_micro(content, inputs):
    runtime = need("tflite_micro.python.tflite_micro.runtime")
    interpreter = runtime.Interpreter.from_bytes(content, arena_size=1 << 20)
    for position, x in enumerate(inputs):
        interpreter.set_input(x, position)
    interpreter.invoke()
    return interpreter.get_output(0)


def test_two_roundings():
    """5/4 is first rounded to 3/2 and then away from zero, while -5/4 is first rounded up to -1."""
    assert Multiplier.of(0.25).scale(np.array([5, -5, 6, -6, 4])).tolist() == [2, -1, 2, -2, 1]


def test_multipliers_at_the_ends_of_their_range():
    found = Multiplier.of([1 - 2.0**-40, 2.0**-40, 0.75])
    assert (found.significand.tolist(), found.shift.tolist()) == ([1 << 30, 0, 3 << 29], [1, 0, 0])


@pytest.mark.parametrize("name", ["ad01", "kws", "resnet", "vww"])
def test_mlperf_tiny(shared, name):
    need("tflite")
    content, random = (shared / "models" / f"mlperf_{name}_int8.tflite").read_bytes(), np.random.default_rng(0)
    model = passes.optimize(replace(from_bytes(content, {}), rounding=Rounding.FIXED))
    shape = (1, *model.graph.inputs[0].shape[1:])
    for spread in 3, 10, 30, 90:
        x = random.normal(random.integers(-60, 60), spread, shape).clip(-128, 127).astype(np.int8)
        np.testing.assert_array_equal(run_reference(model, x)[0], on_micro(content, [x]))


def rescaled(op):
    return lambda m: m.stored(op, m.spanning(np.float32([-1.3, 5.1])), m.input(40, 50))


LAYERS = {
    "conv": lambda m: m.layer(ops.Conv((2, 1), (0, 1, 1, 1), clamp=(0.0, 6.0)), m.input(1, 16, 16, 5), 9, 3, 3, 5),
    "depthwise": lambda m: m.layer(ops.Conv(groups=5), m.input(1, 16, 16, 5), 10, 3, 3, 1),
    "conv_transpose": lambda m: m.layer(ops.ConvTranspose((2, 2)), m.input(1, 8, 8, 5), 6, 3, 3, 5),
    "linear": lambda m: m.layer(ops.Linear(), m.input(40, 30), 50, 30),
    "matmul": lambda m: m(ops.Matmul(), m.input(2, 30, 9), m.input(2, 9, 30)),
    **{
        op.name: lambda m, op=op: m(op, m.input(40, 50), m.input(50, low=-9, high=2))
        for op in (ops.ADD, ops.SUB, ops.MUL)
    },
    "average_pool": lambda m: m.stored(
        ops.AveragePool((2, 3), (1, 1), (0, 1, 1, 1)), (x := m.input(1, 16, 16, 5)).quantization, x
    ),
    "mean": lambda m: m(ops.Reduce(ops.ReduceKind.MEAN, (1, 2), True), m.input(1, 7, 7, 900)),
    "relu": rescaled(ops.RELU),
    "relu6": lambda m: m.stored(ops.RELU6, m.spanning(np.float32([-1, 9])), m.input(40, 50, high=8)),
    "leaky_relu": rescaled(ops.LeakyRelu(0.2)),
    "quantize": rescaled(ops.Quantize()),
    "hard_swish": lambda m: m(
        ops.Unary(ops.UnaryKind.HARD_SWISH), m.input(40, 50, low=-1, high=m.random.uniform(0.3, 1))
    ),
    "sigmoid": lambda m: m.stored(ops.Unary(ops.UnaryKind.SIGMOID), PROBABILITIES, m.input(40, 50, low=-9, high=9)),
    "softmax": lambda m: m.stored(ops.Softmax(1), PROBABILITIES, m.input(300, 7)),
    "sharp softmax": lambda m: m.stored(ops.Softmax(1), PROBABILITIES, m.input(30, 100, low=-40, high=40)),
}
WIDE = "conv", "depthwise", "conv_transpose", "linear", "matmul", "add", "sub", "mul", "average_pool", "mean"


@pytest.mark.parametrize(
    ("storage", "name"), [*((Storage.INT8, name) for name in LAYERS), *((Storage.INT16, name) for name in WIDE)]
)
def test_layer(storage, name):
    need("tflite")
    for seed in range(3):
        case = make_case(storage, LAYERS[name], seed)
        model = replace(Model.of(case.graph), rounding=Rounding.FIXED)
        np.testing.assert_array_equal(run_reference(model, *case.inputs)[0], on_micro(export(model), case.inputs))
