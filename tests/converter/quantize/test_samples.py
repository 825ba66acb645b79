"""Checks of calibration samples, and samples made up from batch norms."""

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.converter import passes
from pocketgraph.converter.quantize.probe import watch
from pocketgraph.schema import ops
from tests.converter.quantize.networks import Network, fidelity, pictures, residual_network

RAW = pictures(48, 16).astype(np.float32)
NORMALIZED = (RAW / 255 - 0.45) / 0.225


def trained_on(data):
    """A network whose batch norms hold the statistics of `data`."""
    b = Network()
    x = b(ops.TO_NHWC, b.input("x", (1, *data.shape[1:])))
    for i in range(3):
        x = b.conv(f"conv{i}", x, 8)
        seen = np.concatenate([y for (y,) in watch(b.model(x), [x], ({"x": each[None]} for each in data))])
        statistics = np.ones(8), np.zeros(8), seen.mean((0, 1, 2)), seen.var((0, 1, 2))
        with b.named(f"norm{i}"):
            x = b(ops.RELU, b(ops.BatchNorm(), x, *map(b.floats, statistics)))
    return b.model(b.conv("head", x, 4))


@pytest.fixture(scope="module")
def model():
    return trained_on(NORMALIZED)


def saved(folder, samples):
    np.save(folder / "data.npy", samples)
    return folder / "data.npy"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("data", [NORMALIZED, RAW, RAW / 255])
def test_the_right_samples_pass_in_silence(data):
    model = trained_on(data)
    for form in model, passes.optimize(model):
        assert pg.convert(form, quantize="int8", calibration=data[:12]).sqnr > 20


@pytest.mark.parametrize(
    ("samples", "cause"),
    [
        (RAW, 'times as wide at batch norm "norm0"'),
        (RAW / 255, 'batch norm "norm0"'),
        (np.ones_like(RAW), "are constant"),
        (NORMALIZED[[0] * 12], "are all the same"),
        (NORMALIZED.transpose(0, 2, 3, 1).reshape(RAW.shape), "reshaped from the other layout"),
        (np.concatenate([NORMALIZED, RAW[:1]]), "sample 48 of .* times as large as most"),
    ],
)
def test_odd_samples_are_a_warning_with_the_file_and_the_cause(model, samples, cause, tmp_path):
    with pytest.warns(pg.Notice, match=cause) as caught:
        pg.convert(model, quantize="int8", calibration=saved(tmp_path, samples))
    assert "data.npy" in str(caught[0].message)


def test_raw_pixels_are_noticed_when_the_batch_norms_are_folded(model):
    with pytest.warns(pg.Notice, match="like raw pixels"):
        pg.convert(passes.optimize(model), quantize="int8", calibration=RAW)


@pytest.mark.parametrize("samples", [RAW, RAW / 255, RAW / 127.5 - 1])
def test_samples_are_held_against_the_stored_preprocessing(model, samples):
    with pytest.warns(pg.Notice, match="pre-processing gives -2 to 2.44"):
        pg.convert(passes.optimize(model), quantize="int8", calibration=samples, mean=0.45, std=0.225)


def test_few_samples_are_a_warning(model):
    with pytest.warns(pg.Notice, match="3 calibration sample"):
        pg.convert(model, quantize="int8", calibration=NORMALIZED[:3])


@pytest.mark.parametrize(
    ("samples", "cause"),
    [(NORMALIZED * np.nan, "NaN"), (NORMALIZED.transpose(0, 2, 3, 1), "transpose"), (NORMALIZED[:0], "no samples")],
)
def test_unusable_samples_are_an_error(model, samples, cause, tmp_path):
    with pytest.raises(pg.Error, match=cause) as caught:
        pg.convert(model, quantize="int8", calibration=saved(tmp_path, samples))
    assert "data.npy" in str(caught.value)


@pytest.mark.parametrize("data", [NORMALIZED, RAW])
def test_synthetic_samples_find_the_scale_of_the_real_ones(data):
    model, unseen = trained_on(data), [{"x": x[None]} for x in data[36:]]
    converted = pg.convert(model, quantize="int8", calibration="synthetic")
    assert "synthetic samples" in repr(converted)
    step = converted._model.graph.nodes[0].output.quantization.scale
    assert 0.8 < step * 255 / np.ptp(data) < 2
    assert fidelity(model, converted._model, unseen) > 25


def test_synthetic_samples_need_batch_norms():
    with pytest.raises(pg.Error, match=r"needs trained batch norms.*real samples"):
        pg.convert(residual_network(), quantize="int8", calibration="synthetic")
