from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from pocketgraph.converter.targets import Format
from pocketgraph.schema import reader, writer
from pocketgraph.schema.graph import constant
from pocketgraph.schema.model import Preprocessing
from tests.small_models import counter, floats
from tests.support import need

RUNTIMES = {"tflite": "ai_edge_litert", "onnx": "onnxruntime", "coreml": "coremltools"}


def with_one_weight_changed(path, layer):
    model = reader.load(path)

    def changed(node):
        if node.name != layer:
            return node
        x, weight, bias = node.inputs
        elements = weight.elements.copy()
        elements[..., 1, 1, 0][elements.sum((1, 2, 3)).argmax()] = 127 if weight.quantization else 1
        return replace(node, inputs=(x, constant(elements, weight.quantization), bias))

    return model.transformed(lambda graph: replace(graph, nodes=tuple(map(changed, graph.nodes))))


def test_a_source_is_held_against_its_conversions(cli):
    cli("convert model.py -o float.pocket")
    cli("convert model.py --quantize int8 --calibration samples.npy --channels-last --io-type int8 -o int8.pocket")
    exact, rough = cli("compare model.py float.pocket int8.pocket --inputs samples.npy --json").json["comparisons"]
    assert (exact["outputs"][0]["top1_agreement"], exact["outputs"][0]["cosine"]) == (1, pytest.approx(1))
    assert exact["outputs"][0]["sqnr_db"] > 100 > 60 > rough["outputs"][0]["sqnr_db"] > 20
    assert "DIFFERS: under 60 dB" in cli("compare model.py int8.pocket --min-sqnr 60", status=1).out


@pytest.mark.parametrize("quantize", ["none", "int8"])
@pytest.mark.parametrize("format", RUNTIMES)
def test_an_export_agrees_in_its_own_runtime(cli, format, quantize):
    need(RUNTIMES[format])
    cli(f"convert model.py --quantize {quantize} --calibration samples.npy")
    (row,) = cli(f"compare model.pocket --with {format} --inputs samples.npy --per-layer --json").json["comparisons"]
    assert row["outputs"][0]["sqnr_db"] > (80 if quantize == "none" else 30)
    assert len(row["layers"]) >= 4


@pytest.mark.parametrize("quantize", ["none", "int8"])
@pytest.mark.parametrize("format", ["pocket", "tflite", "onnx"])
def test_one_changed_weight_fails_and_its_layer_is_named(cli, format, quantize):
    cli(f"convert small.pocket --quantize {quantize} --calibration samples.npy -o good.pocket")
    writer.save(with_one_weight_changed("good.pocket", "conv1"), "bad.pocket")
    if format != "pocket":
        need(RUNTIMES[format])
        cli(f"convert bad.pocket --to {format}")
    (row,) = cli(f"compare good.pocket bad.{format} --per-layer --json", status=1).json["comparisons"]
    assert [layer["name"] for layer in row["layers"] if layer["departs"]] == [row["first_departure"]]
    assert "conv1" in row["first_departure"]


def test_pixels_are_reconciled_with_a_model_that_normalizes_them_itself(cli):
    np.save("pixels.npy", np.random.default_rng(0).uniform(-2, 2, (40, 3, 8, 8)))
    cli("convert small.pocket --quantize int8 --calibration pixels.npy --io-type uint8 -o bytes.pocket")
    for pair in "small.pocket bytes.pocket", "bytes.pocket small.pocket":
        assert cli(f"compare {pair} --inputs photo.png --min-sqnr 25 --json").json["passed"]


@pytest.mark.parametrize("format", ["flatbuf", *RUNTIMES])
def test_a_source_that_stores_no_normalization_is_reconciled_with_pixel_inputs(cli, format):
    path = f"bytes{Format(format).suffix}"
    need(RUNTIMES.get(format, "numpy"))
    writer.save(replace(reader.load("small.pocket"), preprocessing=None), "bare.pocket")
    mean, std = np.array([[0.2, 0.5, 0.7], [0.5, 0.2, 0.3]]).reshape(2, 3, 1, 1)
    np.save("pixels.npy", (np.random.default_rng(0).random((40, 3, 8, 8)) - mean) / std)
    flags = "--quantize int8 --calibration pixels.npy --io-type uint8 --mean 0.2,0.5,0.7 --std 0.5,0.2,0.3"
    cli(f"convert bare.pocket {flags} --to {format} -o {path}")
    cli(f"compare bare.pocket {path} --inputs pixels.npy --min-sqnr 25")
    cli(f"compare {path} bare.pocket --inputs photo.png --min-sqnr 25")


@pytest.mark.parametrize("format", ["tflite", "onnx"])
def test_labels_and_preprocessing_come_back_from_an_export(cli, format):
    need(RUNTIMES[format])
    cli(f"convert model.py --to {format} --resize 9 -o out.{format}")
    cli(f"convert out.{format}")
    model = reader.load("out.pocket")
    assert (model.labels, model.preprocessing) == (("ant", "bee", "cat", "dog"), Preprocessing((0.5,), (0.25,), 9))


def test_state_is_carried_through_onnx(cli):
    need("onnxruntime")
    writer.save(counter(), "counter.pocket")
    np.save("ones.npy", np.ones((3, 2), np.float32))
    assert cli("convert counter.pocket --to onnx --json").json["export"]["sqnr_db"] > 100
    cli("compare counter.pocket counter.onnx --with onnx --inputs ones.npy --per-layer")
    cli("convert counter.onnx -o back.pocket")
    cli("run back.pocket ones.npy -o sums.npz")
    assert np.load("sums.npz")["sum"].tolist() == [[11, 21], [12, 22], [13, 23]]


def test_layouts_are_reconciled_where_sizes_cannot_tell_them_apart(cli):
    Path("cube.py").write_text(
        "import pocketgraph as pg\npg.manual_seed(0)\n"
        "model = pg.nn.Conv2d(4, 2, 3).eval()\nexample_inputs = pg.randn(1, 4, 4, 4)"
    )
    cli("convert cube.py --channels-last")
    cli("compare cube.py cube.pocket")
    cli("compare cube.pocket cube.py")


@pytest.mark.parametrize("fault", ["x * 0", "x * float('nan')"])
def test_one_wrong_sample_among_many_exact_ones_fails(cli, fault):
    script = "import pocketgraph as pg\nexample_inputs = pg.ones(1, 2)\nmodel = lambda x: pg.where(x > 49, {}, x)"
    Path("good.py").write_text(script.format("x"))
    Path("bad.py").write_text(script.format(fault))
    np.save("ramp.npy", np.arange(1.0, 51).repeat(2).reshape(50, 2))
    cli("compare good.py bad.py --inputs ramp.npy", status=1)


@pytest.mark.parametrize("shape", ["n:1..4,length:1..9,3", "1,7,3"])
def test_a_script_is_compared_at_the_sizes_of_its_conversion(cli, shape):
    Path("rows.py").write_text(
        "import pocketgraph as pg\nmodel = lambda x: x.mean(1)\nexample_inputs = pg.ones(1, 2, 3)"
    )
    np.save("long.npy", floats(0, 2, 7, 3))
    cli(f"convert rows.py --input-shape x={shape}")
    cli("compare rows.py rows.pocket --inputs long.npy")
    cli("compare rows.pocket rows.py --inputs long.npy")


def test_a_model_with_integer_inputs_takes_real_samples(cli):
    flags = "--quantize int8 --calibration samples.npy --io-type int8"
    cli(f"convert model.py {flags}")
    cli("compare model.pocket model.py --inputs samples.npy --min-sqnr 20")
    assert "already quantized" in cli(f"convert model.pocket {flags} -o again.pocket").err


def test_a_script_with_random_weights_is_named_as_the_cause(cli):
    Path("fresh.py").write_text(Path("model.py").read_text().replace("pg.manual_seed(0)", ""))
    cli("convert fresh.py")
    assert "other weights each time" in cli("compare fresh.py fresh.pocket", status=1).err
    assert "other weights each time" not in cli("compare model.py fresh.pocket", status=1).err


@pytest.mark.parametrize(("scheme", "bar"), [("none", 60), ("int8", 15)])
def test_a_core_ml_package_is_held_to_the_bar_of_its_precision(cli, scheme, bar):
    need("coremltools")
    cli(f"convert small.pocket --to coreml --quantize {scheme} --calibration samples.npy")
    assert cli("compare small.pocket small.mlpackage --json").json["comparisons"][0]["min_sqnr_db"] == bar


def test_unrelated_models_are_an_error(cli):
    writer.save(counter(), "counter.pocket")
    assert "in one model" in cli.error("compare small.pocket counter.pocket")
    assert "choose from tflite" in cli.error("compare small.pocket --with caffe")
