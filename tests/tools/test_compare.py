from dataclasses import replace

import numpy as np
import pytest

from pocketgraph.schema import reader, writer
from pocketgraph.schema.graph import constant
from tests.small_models import counter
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


def test_unrelated_models_are_an_error(cli):
    writer.save(counter(), "counter.pocket")
    assert "in one model" in cli.error("compare small.pocket counter.pocket")
    assert "choose from tflite" in cli.error("compare small.pocket --with caffe")
