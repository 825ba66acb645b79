"""Integer inputs and outputs."""

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.schema import dims, ops
from tests.converter.quantize.networks import RELU, Network, noise, pictures, residual_network, summary
from tests.support import run_reference, sqnr

IMAGENET, HALF = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), ((0.5,) * 3, (0.5,) * 3)
LOPSIDED = (0.1, 0.5, 0.9), (0.2, 0.4, 0.3)


def real_output(model, x):
    interpreter = pg.Interpreter(model)
    (info,), (y,) = interpreter.outputs, interpreter.run(x).values()
    return (y.astype(np.float32) - info.zero_point) * info.scale


@pytest.mark.parametrize("io_type", ["int8", "uint8"])
def test_the_edges_are_integers_with_stated_scales(io_type):
    model = residual_network()
    converted, x = (
        pg.convert(model, quantize="int8", calibration=noise(model), io_type=io_type),
        noise(model, 1, 2)[0]["x"],
    )
    (info,), limits = pg.Interpreter(converted).inputs, np.iinfo(io_type)
    assert info.dtype == pg.Interpreter(converted).outputs[0].dtype == io_type
    assert "float32" not in summary(converted._model)
    stored = np.clip(np.rint(x / info.scale) + info.zero_point, limits.min, limits.max).astype(io_type)
    assert sqnr(run_reference(model, x)[0], real_output(converted, stored)) > 35


@pytest.mark.parametrize(
    ("statistics", "first", "batch", "start"),
    [
        (IMAGENET, "conv", 1, "quantize transpose concat concat conv"),
        (LOPSIDED, "conv", dims.symbol("batch"), "quantize transpose broadcast"),
        (LOPSIDED, "depthwise", 1, "quantize transpose concat concat conv"),
        (HALF, "conv", 1, "quantize transpose conv"),
        (LOPSIDED, "pool", 1, "dequantize mul add"),
    ],
)
def test_uint8_takes_raw_pixels_and_keeps_the_border_right(statistics, first, batch, start):
    b, (mean, std) = Network(), statistics
    x = b(ops.TO_NHWC, b.input("x", (batch, 3, 8, 8)))
    x = b(ops.MaxPool((2, 2)), x) if first == "pool" else x
    model = b.model(b.conv("second", b.conv("first", x, 6, 5, 3 if first == "depthwise" else 1, RELU), 4))
    raw = pictures(40, 8)
    normalized = ((raw / 255 - np.reshape(mean, (3, 1, 1))) / np.reshape(std, (3, 1, 1))).astype(np.float32)
    converted = pg.convert(model, quantize="int8", calibration=normalized[4:], io_type="uint8", mean=mean, std=std)
    assert " ".join(node.op.name for node in converted._model.graph.nodes).startswith(start)
    expected = [run_reference(model, x[None])[0] for x in normalized[:4]]
    assert sqnr(expected, [real_output(converted, x[None]) for x in raw[:4]]) > 28
    assert converted.sqnr > 28

    # The stored pre-processing must turn a picture into its own bytes.
    steps, grid = converted._model.preprocessing, converted._model.graph.inputs[0].quantization
    np.testing.assert_array_equal(grid.quantize((np.arange(256) / 255 - steps.mean) / steps.std), np.arange(256))


def test_pixels_from_zero_to_one_keep_their_bytes_without_stored_preprocessing():
    samples = pictures().clip(3, 240).astype(np.float32) / 255
    (info,) = pg.Interpreter(
        pg.convert(residual_network(), quantize="int8", calibration=samples, io_type="uint8")
    ).inputs
    assert (info.scale, info.zero_point) == (pytest.approx(1 / 255, 1e-4), 0)


def test_other_schemes_have_no_integer_edges():
    model = residual_network()
    with pytest.raises(pg.Error, match="--io-type int8 needs --quantize int8"):
        pg.convert(model, quantize="fp16", calibration=noise(model), io_type="int8")
