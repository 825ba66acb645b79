"""Faults that users have reported against other quantizers."""

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.schema import ops
from pocketgraph.schema.types import DType, Rounding
from tests.converter.quantize.networks import RELU, RELU6, Network, fidelity, named, noise, outputs, quantized, summary
from tests.support import run_reference, sqnr


@pytest.mark.parametrize("rounding", list(Rounding))
@pytest.mark.parametrize("scheme", ["int8", "int16x8"])
def test_a_large_bias_beside_tiny_weights_does_not_overflow(scheme, rounding):
    b = Network()
    model = b.model(b(ops.Linear(), b.input("x", (1, 8)), b.normal(2, 8, scale=1e-7), b.floats([6, -3])))
    result = pg.convert(model, quantize=scheme, calibration=noise(model), rounding=rounding)._model
    assert result.graph.constants()[0].dtype is DType.INT8
    np.testing.assert_allclose(run_reference(result, np.ones((1, 8), np.float32))[0], [[6, -3]], atol=0.03)


def test_dead_channels_and_dead_layers_get_usable_scales():
    b = Network()
    x = b.conv("half", b.input("x", (1, 6, 6, 4)), 4, gains=np.array([0, 1, 0, 1]))
    model = b.model(b(ops.ADD, b.conv("dead", x, 4, clamp=RELU, gains=0), x))
    assert fidelity(model, quantized(model)) > 30


def detector():
    b = Network()
    x = b.input("x", (1, 16, 8))
    sigmoid = ops.Unary(ops.UnaryKind.SIGMOID)
    boxes = b(ops.MUL, b(sigmoid, b.linear("boxes", x, 4)), b.floats(640))
    scores = b(sigmoid, b.linear("scores", x, 2))
    with b.named("join"):
        return b.model(b(ops.Concat(2), boxes, scores))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("float_accumulators", [True, False])
def test_scores_survive_being_joined_to_boxes(float_accumulators):
    model = detector()
    result, unseen = quantized(model, float_accumulators=float_accumulators), noise(model, 4, seed=2)
    np.testing.assert_allclose(outputs(result, unseen)[..., 4:], outputs(model, unseen)[..., 4:], atol=0.04)


def test_scores_that_must_share_the_boxes_scale_are_warned_of():
    with pytest.warns(pg.Notice, match='loses 2 small channel.*from channel 4.*"join"'):
        quantized(detector(), io_type=DType.INT8)


@pytest.mark.parametrize("hidden", [-np.inf, -3.4e38, -1e9, -1e4, -100])
@pytest.mark.parametrize("mask_is_input", [True, False])
def test_a_mask_is_not_calibrated(hidden, mask_is_input):
    b, mask = Network(), np.array([[0, 0, hidden]], np.float32)
    scores = b(ops.Linear(), b.input("x", (1, 3)), b.floats(np.eye(3)))
    masked = b(ops.ADD, scores, b.input("mask", (1, 3)) if mask_is_input else b.floats(mask))
    model = b.model(b(ops.Linear(), b(ops.Softmax(1), masked), b.floats(np.eye(3))))
    result = quantized(model, samples=[{**sample, "mask": mask} for sample in noise(model)])
    inputs = [np.ones((1, 3), np.float32), mask][: 1 + mask_is_input]
    np.testing.assert_allclose(run_reference(result, *inputs)[0], [[0.5, 0.5, 0]], atol=0.01)
    assert max(node.output.quantization.scale for node in result.graph.nodes if node.output.quantization) < 0.1


def test_the_range_is_taken_after_a_fused_clamp():
    b = Network()
    x = b(ops.RELU6, b.conv("wide", b.input("x", (1, 6, 6, 4)), 8, gains=40))
    model = b.model(b.conv("next", x, 4))
    grid = named(pg.convert(model, quantize="int8", calibration=noise(model))._model, "wide").output.quantization
    np.testing.assert_allclose(grid.dequantize(np.array([-128, 127])), [0, 6], atol=1e-5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("source", ["layer", "input", "transposed input"])
def test_small_channels_survive_into_a_depthwise_layer(source):
    b, widths = Network(), np.geomspace(0.1, 90, 8).astype(np.float32) / 3
    x = b.input("x", (1, 8, 8, 8))
    x = b.conv("spread", x, 8, 1, clamp=RELU, gains=widths) if source == "layer" else x
    model = b.model(b.conv("depthwise", b(ops.TO_NHWC, x) if source == "transposed input" else x, 8, groups=8))
    gains = {"layer": 1, "input": widths, "transposed input": widths[:, None, None]}[source]
    samples = [{"x": sample["x"] * gains} for sample in noise(model, 30)]
    expected, actual = outputs(model, samples[24:]), outputs(quantized(model, samples=samples[:24]), samples[24:])
    assert min(sqnr(expected[..., c], actual[..., c]) for c in range(8)) > 18


def test_small_features_of_a_table_survive():
    b, widths = Network(), np.geomspace(1, 200, 12)
    model = b.model(b(ops.Linear(), b.input("x", (1, 12)), b.floats(b.rng.normal(size=(8, 12)) / widths)))
    samples = [{"x": (sample["x"] * widths).astype(np.float32)} for sample in noise(model, 120)]
    assert fidelity(model, quantized(model, samples=samples[:100]), samples[100:]) > 26


def test_small_channels_that_cannot_be_saved_have_their_layer_named():
    b = Network()
    x = b.conv("spread", b.input("x", (1, 8, 8, 8)), 8, 1, gains=np.geomspace(0.1, 90, 8) / 3)
    with b.named("swish"):
        x = b(ops.Unary(ops.UnaryKind.HARD_SWISH), x)
    with pytest.warns(pg.Notice, match='small channel.*"(spread|swish)".*--keep-float'):
        quantized(b.model(b.conv("depthwise", x, 8, groups=8)))


def test_an_fp16_mean_does_not_overflow():
    b = Network()
    x = b(ops.Conv(), b.input("x", (1, 112, 112, 32)), b.floats(np.eye(32).reshape(32, 1, 1, 32)))
    model = pg.convert(b.model(b(ops.Reduce(ops.ReduceKind.MEAN, (1, 2)), x)), quantize="fp16")
    assert model._model.graph.constants()[0].dtype is DType.FLOAT16
    np.testing.assert_allclose(
        pg.Interpreter(model).run(np.full((1, 112, 112, 32), 10, np.float32))["output"], 10, 1e-4
    )


def test_nothing_stands_between_integer_convolutions():
    b = Network()
    x = b.input("x", (1, 4, 6, 6))
    for name in "abc":
        x = b(ops.TO_NCHW, b.conv(name, b(ops.TO_NHWC, x), 4, clamp=RELU6))
    model = b.model(x)
    result = pg.convert(model, quantize="int8", calibration=noise(model))._model
    assert "conv:int8 conv:int8 conv:float32" in summary(result)


def test_a_shared_weight_is_stored_once_and_not_rescaled():
    b = Network()
    weight = b.floats(b.rng.normal(size=(8, 8)) * np.geomspace(0.1, 1, 8)[:, None])
    model = b.model(b(ops.Linear(), b(ops.Linear(RELU), b.input("x", (4, 8)), weight), weight))
    result = quantized(model)
    assert len({node.inputs[1] for node in result.graph.nodes if node.op.name == "linear"}) == 1
    assert fidelity(model, result) > 30


def test_logits_do_not_tie():
    b = Network()
    model = b.model(b.linear("head", b.input("x", (1, 32)), 1000))
    (logits,) = run_reference(quantized(model), noise(model, 1, seed=2)[0]["x"])
    assert len(np.unique(logits)) > 990
