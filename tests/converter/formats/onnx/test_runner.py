import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.converter.formats.onnx.runner import OnnxRunner
from pocketgraph.converter.formats.runner import Port
from pocketgraph.schema.types import DType, Quantization
from tests.converter.formats.onnx.support import floats, parse


def test_ports_and_a_strided_input():
    text = "(float[n,3] x) => (int8[n,3] y) { y = QuantizeLinear(x, s, z) }"
    runner = OnnxRunner(parse(text, s=np.float32(0.5), z=np.int8(1)).SerializeToString())
    assert runner.inputs == [Port("x", (None, 3), np.dtype("float32"))]
    assert runner.outputs == [Port("y", (None, 3), np.dtype("int8"), Quantization(DType.INT8, 0.5, 1))]
    assert runner.run([np.arange(6, dtype=np.float32).reshape(3, 2).T])[0].tolist() == [[1, 5, 9], [3, 7, 11]]


def test_exact_kernels_do_not_saturate():
    proto = parse(
        "(uint8[1,2] x) => (int32[1,1] y) { y = MatMulInteger(x, w, z, v) }",
        w=np.int8([[127], [127]]),
        z=np.uint8(0),
        v=np.int8(0),
    )
    assert OnnxRunner(proto.SerializeToString(), exact=True).run([np.uint8([[255, 255]])])[0].item() == 64770


def test_the_runtime_s_complaints_are_errors():
    with pytest.raises(pg.Error, match="cannot run the ONNX model"):
        OnnxRunner(b"nonsense")
    with pytest.raises(pg.Error, match="invalid dimensions"):
        OnnxRunner(parse("(float[2] x) => (float[2] y) { y = Relu(x) }").SerializeToString()).run([floats(3)])
