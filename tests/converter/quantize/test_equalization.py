"""A scale for each channel: it must leave the float model's results alone, and save the narrow channels."""

import numpy as np
import pytest

from pocketgraph.converter.options import QuantizeOptions, Scheme, silent
from pocketgraph.converter.quantize.preparation import Job, prepare
from pocketgraph.converter.quantize.techniques import Technique
from pocketgraph.schema import ops
from tests.converter.quantize.networks import RELU, Network, fidelity, gated, noise, quantized

GAINS = np.geomspace(0.01, 1, 16)


def around(middle, gains=GAINS):
    """`middle` gets uneven channels, and gives a tensor and its channels' widths, which the last layer undoes."""
    b = Network()
    x = b.input("x", (1, 12, 12, 8))
    y, widths = middle(b, b.conv("first", x, 16, 1, gains=gains), x)
    return b.model(b.conv("last", y, len(widths), groups=len(widths), gains=1 / widths))


def other(b, x, gains=GAINS):
    return b.conv("other", x, len(gains), 1, clamp=RELU, gains=gains)


def padded_sum(b, y, x):
    widths = np.concatenate([[1, 0.1], GAINS, [0.01, 0.5]])
    return b(ops.ADD, b(ops.Pad((0, 0, 0, 2), (0, 0, 0, 2)), y), other(b, x, widths)), widths


def reversed_sum(b, y, x):
    return b(ops.SUB, b(ops.Slice.along(y.shape, 3, 15, 16, -1), y), other(b, x, GAINS[::-1])), GAINS[::-1]


MIDDLES = {
    "prelu": lambda b, y, x: (b(ops.Binary(ops.BinaryKind.PRELU), y, b.normal(16)), GAINS),
    "concat": lambda b, y, x: (b(ops.Concat(3), other(b, x, GAINS[:4]), y), np.concatenate([GAINS[:4], GAINS])),
    "slice": lambda b, y, x: (b(ops.Slice.along(y.shape, 3, 1, 5, 3), y), GAINS[1::3]),
    "pad": padded_sum,
    "flip": reversed_sum,
    "gate": lambda b, y, x: (b(ops.MUL, b(ops.Unary(ops.UnaryKind.SIGMOID), b.conv("gate", x, 16, 1)), y), GAINS),
    "silu": lambda b, y, x: (b(ops.Unary(ops.UnaryKind.SILU), y), GAINS),
}


@pytest.mark.parametrize("name", MIDDLES)
def test_factors_pass(name):
    model = around(MIDDLES[name])
    samples, options = noise(model, 64), QuantizeOptions(Scheme.INT8, float_epilogues=True)
    assert fidelity(model, prepare(model, Job(options, samples, silent))[0]) > 110
    even, plain = (
        quantized(model, samples=samples, without=off, float_epilogues=True) for off in ([], [Technique.EQUALIZATION])
    )
    assert fidelity(model, even) > max(fidelity(model, plain) + 10, 28)


def test_factors_do_not_pass_a_square():
    model = around(lambda b, y, x: (b(ops.MUL, y, b(ops.RELU, y)), GAINS**2))
    assert fidelity(model, prepare(model, Job(QuantizeOptions(Scheme.INT8), noise(model, 64), silent))[0]) > 110


@pytest.mark.parametrize("kind", ["hard_swish", "silu", "gelu"])
def test_an_epilogue_carries_factors_through_a_function_an_affine_step_and_a_gate(kind):
    model = gated(ops.Unary(ops.UnaryKind(kind)))
    each, one = (quantized(model, samples=noise(model, 40), float_epilogues=free) for free in (True, False))
    assert all(node.inputs[0].dtype == "int8" for node in each.graph.nodes if node.op.name == "conv")
    assert fidelity(model, each) > max(fidelity(model, one) + 10, 28)


@pytest.mark.parametrize("padding", [0, 1])
def test_constants_after_a_function_move_into_the_next_layer(padding):
    b = Network()
    x = b(ops.Unary(ops.UnaryKind.HARD_SWISH), b.conv("first", b.input("x", (1, 8, 8, 8)), 16))
    x = b(ops.SUB, b(ops.MUL, b.floats(np.linspace(-2, 3, 16) + 0.1), x), b.normal(16, scale=0.1))
    model = b.model(b.conv("last", x, 8, 1 + 2 * padding))
    floats, _ = prepare(model, Job(QuantizeOptions(Scheme.INT8), noise(model), silent, [Technique.EQUALIZATION]))
    assert [node.op.name for node in floats.graph.nodes] == ["conv", "hard_swish", *["add"] * padding, "conv"]
    assert fidelity(model, floats) > 110


@pytest.mark.parametrize("size", [1, 3])
def test_channels_far_from_zero_are_centred_unless_a_reader_pads(size):
    b, offsets = Network(), np.linspace(-100, 100, 16)
    x = b.input("x", (1, 24, 24, 8))
    parts = [b(ops.Conv(), x, b.normal(16, 1, 1, 8, scale=0.3), b.floats(offsets * share)) for share in (0.3, 0.7)]
    weight = b.rng.normal(size=(8, size, size, 16))
    last = ops.Conv(padding=(size // 2,) * 4)
    model = b.model(b(last, b(ops.ADD, *parts), b.floats(weight), b.floats(-weight.sum((1, 2)) @ offsets)))
    floats, _ = prepare(model, Job(QuantizeOptions(Scheme.INT8), noise(model), silent))
    assert fidelity(model, floats) > 80
    gain = fidelity(model, quantized(model)) - fidelity(model, quantized(model, without=[Technique.CENTRING]))
    assert gain > 15 if size == 1 else gain == 0
