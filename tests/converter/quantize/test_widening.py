"""What plain int8 does about a model that it damages, where it may raise layers and where it may not."""

import json
import shlex

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.converter.options import QuantizeOptions, Scheme
from pocketgraph.converter.quantize import quantize
from pocketgraph.converter.result import Conversion
from pocketgraph.schema import ops, writer
from pocketgraph.schema.types import DType
from pocketgraph.tools.cli import main
from tests.converter.quantize import networks
from tests.converter.quantize.networks import RELU, Network, fidelity, fragile, named, noise, outputs, sentences
from tests.support import sqnr


def converted(model, samples=None, **keywords):
    return Conversion.of(pg.convert(model, quantize="int8", calibration=samples or noise(model), **keywords))


def integer_layers(model):
    layers = (node for node in model.graph.nodes if isinstance(node.op, ops.Weighted))
    return {node.name for node in layers if node.inputs[0].dtype is DType.INT8}


@pytest.mark.filterwarnings("error")
def test_a_damaged_model_is_mended_by_its_cheap_layers_which_are_named():
    model = fragile()
    result = converted(model)
    assert fidelity(model, result.model) > 27
    assert integer_layers(result.model) >= {"first", "second", "last"}
    (note,) = (note for note in result.notes if note.startswith("widened"))
    assert "the limit is 22%" in note
    assert '"swish"' in note


def test_a_sound_model_is_not_widened():
    model = networks.residual_network()
    assert writer.serialize(converted(model).model) == writer.serialize(converted(model, no_widen=True).model)


@pytest.mark.parametrize(
    "keywords",
    [
        {"no_widen": True},
        {"to": "tflite"},
        {"to": "c"},
        {"rounding": "fixed"},
        {"io_type": "int8"},
        {"device": "phone"},
    ],
    ids=str,
)
def test_a_target_that_needs_pure_int8_gets_it_with_a_warning(keywords):
    with pytest.warns(pg.Notice, match="keeps only.*--min-sqnr 20"):
        result = converted(fragile(), **keywords)
    assert integer_layers(result.model) == {"first", "second", "uneven", "depthwise", "last"}


def test_the_command_that_the_warning_gives_mends_the_model(tmp_path, capsys):
    model, source, samples = fragile(), tmp_path / "my model.pocket", tmp_path / "samples.npy"
    writer.save(model, source)
    np.save(samples, np.concatenate([sample["x"] for sample in noise(model)]))
    words = ["--quantize", "int8", "--calibration", str(samples), "--no-widen", "-o", str(tmp_path / "out.pocket")]
    assert main(["convert", str(source), *words, "--json"]) == 0
    remedy = json.loads(capsys.readouterr().out)["remedy"]
    assert main(shlex.split(remedy)[1:]) == 0
    assert "meets --min-sqnr 20" in capsys.readouterr().out


def test_the_summary_says_what_one_scale_for_each_tensor_costs():
    with pytest.warns(pg.Notice):
        result = converted(networks.gated(ops.Unary(ops.UnaryKind.HARD_SWISH)), to="tflite")
    assert any("one scale for each tensor, which costs" in note for note in result.notes)


def test_a_front_end_before_a_logarithm_is_left_in_float():
    b, time = Network(), np.arange(64)
    waves = np.concatenate(
        [np.hanning(64) * f(np.outer(np.arange(8) * 3, time) * np.pi / 32) for f in (np.cos, np.sin)]
    )
    with b.named("spectrum"):
        x = b(ops.Linear(), b.input("x", (40, 64)), b.floats(waves))
    x = b(ops.Unary(ops.UnaryKind.LOG), b(ops.ADD, b(ops.MUL, x, x), b.floats(1e-7)))
    model = b.model(b.linear("head", b.linear("wide", b.linear("first", x, 256, RELU), 256, RELU), 32))
    rng = np.random.default_rng(0)
    tones = (np.sin(rng.uniform(0, 1, (40, 1)) * time) * 10 ** rng.uniform(-3, 0, (40, 1)) for _ in range(32))
    samples = [{"x": (tone + rng.normal(0, 1e-3, tone.shape)).astype(np.float32)} for tone in tones]
    result = converted(model, samples[:24]).model
    assert named(result, "spectrum").inputs[0].dtype is DType.FLOAT32
    assert "wide" in integer_layers(result)
    assert fidelity(model, result, samples[24:]) > 25


def test_small_scores_are_judged_apart_from_the_boxes_beside_them():
    b = Network()
    x, gains = b.input("x", (1, 64, 16)), np.linspace(-100, 100, 16)
    boxes = b(ops.MUL, b.linear("boxes", x, 4), b.floats(100))
    logits = b(ops.Linear(), x, b.floats([gains]), b.floats([-100]))
    logits = b(ops.SUB, logits, b(ops.Linear(), x, b.floats([gains * 0.99 + 1]), b.floats([-95])))
    model = b.model(b(ops.Concat(2), boxes, b(ops.Unary(ops.UnaryKind.SIGMOID), logits)))
    with pytest.warns(pg.Notice, match="keeps only .* in its scores"):
        pure = converted(model, no_widen=True, to="tflite")
    unseen = noise(model, 8, seed=2)
    assert sqnr(outputs(model, unseen), outputs(pure.model, unseen)) > 30


def test_a_calibrated_transformer_is_no_worse_than_a_dynamic_one():
    model, unseen = networks.transformer(), sentences(16, seed=2)
    dynamic = pg.convert(model, quantize="int8-dynamic")._model
    assert fidelity(model, converted(model, sentences()).model, unseen) > fidelity(model, dynamic, unseen)


@pytest.mark.filterwarnings("error")
def test_a_usable_model_is_widened_if_it_would_be_better_without_samples():
    model = fragile(spread=14)
    with pytest.warns(pg.Notice, match="worse than none"):
        pure = fidelity(model, converted(model, no_widen=True).model)
    assert pure > 24
    assert fidelity(model, converted(model).model) > pure + 4


def test_a_result_that_is_worse_than_without_samples_is_said_to_be():
    b, rng = Network(), np.random.default_rng(0)
    model = b.model(b(ops.Linear(), b.input("x", (1, 64)), b.normal(64, 64)))
    samples = [{"x": (rng.normal(size=(1, 64)) * 10 ** rng.uniform(-4, 0)).astype(np.float32)} for _ in range(40)]
    with pytest.warns(pg.Notice, match="worse than none.*int8-dynamic"):
        quantize(model, QuantizeOptions(Scheme.INT8), samples)
