"""Public files against LiteRT."""

from dataclasses import replace

import numpy as np
import pytest

from pocketgraph.converter.formats.tflite.decode import read
from pocketgraph.converter.formats.tflite.encode import write
from pocketgraph.converter.formats.tflite.reader import from_bytes, load
from pocketgraph.converter.formats.tflite.runner import TfliteRunner
from pocketgraph.runtime.interpreter import Interpreter
from tests.converter.formats.tflite.public import OTHER_KERNELS, layer_steps, whole

pytestmark = pytest.mark.filterwarnings("ignore:as in TFLite")

FLOAT = """
    aeq_toy_llm_kv_multisig_float basic_pitch_float mlkit_selfie_seg_fp16 mlperf_resnet_float mlperf_vww_float
    mp_blazeface_fp16 tflm_mnist_lstm_float
"""
DYNAMIC = "captcha_ocr_bilstm_hybrid mlperf_kws_hybrid"
INTEGER = """
    coco_ssd_postprocess_uint8_meta coral_mobilenet_v1_025_uint8 coral_movenet_lightning_int8 mlperf_ad01_int8
    mlperf_kws_int8 mlperf_resnet_int8 mlperf_vww_int8 mww_okay_nabu_stream_int8 tflm_mnist_lstm_int8
    tflm_person_detect_int8 tflm_seanet_conv_int16x8
"""
A_FEW_STEPS_DB = 45
"""The bar where LiteRT's kernel sets agree better than this, which on few outputs means exactly."""


def content_of(shared, name):
    return (shared / "models" / f"{name}.tflite").read_bytes()


@pytest.mark.parametrize("name", FLOAT.split())
def test_float_model(shared, name):
    figures = whole(content_of(shared, name), calls=2, others=())
    assert min(figures.ours, figures.exported) >= 60


@pytest.mark.parametrize("name", (DYNAMIC + INTEGER).split())
def test_quantized_model_is_as_close_as_litert_is_to_itself(shared, name):
    figures = whole(content_of(shared, name), calls=2, others=OTHER_KERNELS[:1])
    assert min(figures.ours, figures.exported) >= min(figures.own_kernels - 3, A_FEW_STEPS_DB)


@pytest.mark.parametrize("name", INTEGER.split())
def test_each_layer_is_within_one_step(shared, name):
    steps = layer_steps(content_of(shared, name))
    assert steps
    assert {layer: count for layer, count in steps.items() if count > 1} == {}


def test_streaming_model_over_many_calls(shared):
    """Its output stays at zero unless it hears its word, so this follows the logit before it."""
    file = read(content_of(shared, "mww_okay_nabu_stream_int8"))
    graph = file.subgraphs[0]
    (logit,) = next(operator.inputs for operator in graph.operators if operator.code == "LOGISTIC")
    content = write(replace(file, subgraphs=(replace(graph, outputs=(logit,)), *file.subgraphs[1:]), signatures=()))
    theirs, ours = TfliteRunner(content), Interpreter(from_bytes(content))
    levels = np.random.default_rng(0).integers(-128, 40, (20, 1, 1, 40)).repeat(5, axis=0)
    frames = np.broadcast_to(levels, (100, 1, 3, 40)).astype(np.int8)
    expected = [theirs.run([frame])[0].item() for frame in frames]
    assert len(set(expected)) > 10
    for _ in range(2):
        assert [ours.run(frame).popitem()[1].item() for frame in frames] == expected
        ours.reset()


def test_labels_come_from_the_metadata(shared):
    labels = load(shared / "models" / "coral_mobilenet_v1_025_uint8.tflite").labels
    assert (len(labels), labels[2]) == (1001, "goldfish, Carassius auratus")
