"""The public `.onnx` files, in and out again, against ONNX Runtime."""

import numpy as np
import pytest
from PIL import Image

from pocketgraph.converter import passes
from pocketgraph.converter.formats.onnx.reader import load
from pocketgraph.schema.errors import Notice
from tests.converter.formats.onnx.support import floats, onnx, run_exported, run_onnx
from tests.support import run_reference, sqnr


def assert_agrees(model, inputs, expected):
    for run in run_reference, run_exported:
        for want, got in zip(expected, run(model, *inputs), strict=True):
            assert got.dtype == want.dtype
            assert sqnr(want, got) >= 60


@pytest.mark.parametrize("name", ["mnist_cntk", "fastestdet", "squeezenet_fp16", "dtln1"])
def test_fixed_sizes(shared, name):
    path = shared / "models" / f"{name}.onnx"
    model = passes.optimize(load(path))
    inputs = [floats(*value.shape).astype(value.dtype.numpy) for value in model.graph.inputs]
    assert_agrees(model, inputs, run_onnx(path, *inputs))


def test_a_detector_at_two_sizes(shared):
    """ONNX Runtime's sigmoid is right to 1e-7, which is little of a score of 1e-5. So logits are compared."""
    proto = onnx.load(shared / "models" / "yunet_n_dynamic.onnx")
    for node in proto.graph.node:
        node.op_type = "Identity" if node.op_type == "Sigmoid" else node.op_type
    model = passes.optimize(load(proto.SerializeToString()))
    photograph = np.asarray(Image.open(min((shared / "images" / "calibration").iterdir())), np.float32)
    for height, width in (64, 96), (128, 32):
        x = photograph[:height, :width].transpose(2, 0, 1)[None].copy()
        assert_agrees(model, [x], run_onnx(proto, x))


@pytest.mark.parametrize("batch", [1, 3])
def test_a_voice_detector_over_several_calls(shared, batch):
    path = shared / "models" / "silero_vad_if.onnx"
    with pytest.warns(Notice, match="only sequence from 192 to 703"):
        model = passes.optimize(load(path))
    state = np.zeros((2, batch, 128), np.float32)
    for seed in range(2):
        inputs = floats(batch, 576, seed=seed) / 4, state, np.int64(16000)
        expected = _, state = run_onnx(path, *inputs)
        assert_agrees(model, inputs, expected)
