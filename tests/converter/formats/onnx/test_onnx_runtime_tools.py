"""Small networks as ONNX Runtime's optimizer and quantizers really save them."""

from collections import Counter
from itertools import product

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.schema import integer, ops
from tests.converter.formats.onnx.support import (
    assert_close,
    floats,
    imported,
    onnx,
    onnxruntime,
    op_names,
    parse,
    run_exported,
    run_onnx,
)
from tests.support import need, run_reference, sqnr

quantization = need("onnxruntime.quantization")

CLASSIFIER = """(float[1,3,12,12] x) => (float[1,5] y) {
    a = Conv <pads=[1,1,1,1]> (x, w1, b1) r = Relu(a) c = Conv <pads=[1,1,1,1]> (r, w2, b1) s = Add(r, c)
    d = Conv <strides=[2,2]> (s, w2) p = MaxPool <kernel_shape=[2,2]> (d) g = GlobalAveragePool(p) f = Flatten(g)
    y = Gemm <transB=1> (f, w3, b3) }"""
SEGMENTER = """(float[1,3,12,12] x) => (float[1,16,16,16] y) {
    a = Conv(x, w1, b1) l = LeakyRelu(a) p = AveragePool <kernel_shape=[2,2], strides=[2,2]> (l)
    u = Resize <mode="linear"> (p, "", twice) c = Conv(u, w2) s = Sigmoid(c) m = Mul(c, s)
    both = Concat <axis=1> (m, c) e = Pad(both, pads) y = Softmax <axis=1> (e) }"""
ENCODER = """(float[2,6,32] x) => (float[2,6,32] y) {
    q = MatMul(x, m1) t = Transpose <perm=[0,2,1]> (x) s = MatMul(q, t) h = Mul(s, small) p = Softmax(h)
    v = MatMul(p, x) o = MatMul(v, m2) b = Add(o, v1) r = Add(b, x) n = LayerNormalization(r, v1, v1)
    f = MatMul(n, m1) g = Add(f, v1) d = Div(g, root) e = Erf(d) k = Add(e, one) u = Mul(g, k) y = Mul(u, half) }"""
WEIGHTS = {
    "w1": floats(8, 3, 3, 3),
    "w2": floats(8, 8, 3, 3) / 8,
    "w3": floats(5, 8),
    "b1": floats(8),
    "b3": floats(5),
    "m1": floats(32, 32) / 6,
    "m2": floats(32, 32, seed=1) / 6,
    "v1": floats(32),
    "twice": np.float32([1, 1, 2, 2]),
    "pads": [0, 0, 4, 4] * 2,
    "small": np.float32(0.125),
    "root": np.float32(2**0.5),
    "one": np.float32(1),
    "half": np.float32(0.5),
}
NETWORKS = {"classifier": CLASSIFIER, "segmenter": SEGMENTER, "encoder": ENCODER}


def saved(text, folder, **weights):
    proto = parse(text, **(weights or {name: x for name, x in WEIGHTS.items() if name in text}))
    del proto.opset_import[1:]
    onnx.save(proto, path := folder / "float.onnx")
    return path


def sample(path, seed=0):
    return floats(*(size.dim_value for size in onnx.load(path).graph.input[0].type.tensor_type.shape.dim), seed=seed)


def optimized(path, level):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_ENABLE_{level}")
    options.optimized_model_filepath, options.log_severity_level = str(path.with_name("optimized.onnx")), 4
    onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return onnx.load(options.optimized_model_filepath)


def quantized(source, form, activations="QUInt8"):
    """With weights of 7 bits, at which no kernel of ONNX Runtime saturates."""
    path, samples = source.with_name("int8.onnx"), iter([{"x": sample(source, seed)} for seed in range(4)])

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(samples, None)

    if form == "dynamic":
        quantization.quantize_dynamic(source, path, reduce_range=True, weight_type=quantization.QuantType.QUInt8)
    else:
        options = {
            "quant_format": quantization.QuantFormat[form],
            "activation_type": quantization.QuantType[activations],
        }
        quantization.quantize_static(source, path, Reader(), per_channel=True, reduce_range=True, **options)
    return path


@pytest.mark.parametrize(
    ("network", "fused"), [("classifier", "FusedConv"), ("segmenter", "QuickGelu"), ("encoder", "FusedMatMul")]
)
def test_an_optimized_model_becomes_what_the_original_does(tmp_path, network, fused):
    path = saved(NETWORKS[network], tmp_path)
    proto, x = optimized(path, "EXTENDED"), sample(path)
    assert fused in [node.op_type for node in proto.graph.node]
    assert_close(run_reference(imported(proto), x), run_onnx(path, x))
    ours, original = (Counter(op_names(imported(model))) for model in (proto, onnx.load(path)))
    assert set(ours - original) <= {"reshape"}


@pytest.mark.parametrize(
    ("form", "level"),
    [*product(["QDQ", "QOperator", "dynamic"], [None, "EXTENDED"]), ("QDQ", "ALL"), ("QOperator", "ALL")],
)
@pytest.mark.parametrize("network", NETWORKS)
def test_a_quantized_model_is_as_close_to_float_as_on_onnx_runtime(tmp_path, network, form, level):
    source = saved(NETWORKS[network], tmp_path)
    path, x = quantized(source, form), sample(source)
    proto = optimized(path, level) if level else onnx.load(path)
    (exact,), (theirs,), (ours,) = run_onnx(source, x), run_onnx(proto, x), run_reference(imported(proto), x)
    assert sqnr(exact, ours) > sqnr(exact, theirs) - 2 > 10


@pytest.mark.parametrize(("form", "activations"), [("QDQ", "QUInt8"), ("QDQ", "QInt8"), ("QOperator", "QUInt8")])
def test_a_quantized_model_stays_in_integers(tmp_path, form, activations):
    path = quantized(saved(CLASSIFIER, tmp_path), form, activations)
    model, x = imported(onnx.load(path)), sample(path)
    layers = [node for node in model.graph.nodes if isinstance(node.op, ops.Weighted)]
    assert [integer.is_integer_layer(node) for node in layers] == [True] * 4
    assert [op_names(model).count(name) for name in ("quantize", "dequantize", "transpose")] == [1, 1, 1]
    step = model.graph.nodes[-1].inputs[0].quantization.scale
    for run in run_reference, run_exported:
        np.testing.assert_allclose(run(model, x)[0], run_onnx(path, x)[0], atol=1.01 * step)


def test_a_resize_between_integer_layers_stays_in_integers(tmp_path):
    model = imported(onnx.load(quantized(saved(SEGMENTER, tmp_path), "QOperator")))
    (resize,) = (node for node in model.graph.nodes if node.op.name == "resize")
    assert integer.all_activations(resize)
    assert "cast" not in op_names(model)


def test_a_dynamically_quantized_lstm(tmp_path):
    text = "(float[5,2,8] x) => (float[5,1,2,4] y) { y = LSTM <hidden_size=4> (x, w, r) }"
    source = saved(text, tmp_path, w=floats(1, 16, 8) / 3, r=floats(1, 16, 4) / 3)
    model, x = pg.convert(quantized(source, "dynamic")), sample(source)
    assert sqnr(run_onnx(source, x)[0], pg.Interpreter(model).run(x)["y"]) > 30


def test_a_layout_for_one_processor_is_refused_with_the_way_out():
    text = "(float[1,8,2,2] x) => (float[1,8,2,2] y) { [first] y = com.microsoft.nchwc.ReorderInput(x) }"
    with pytest.raises(pg.Error, match=r'nchwc.ReorderInput "first": .* ORT_ENABLE_EXTENDED'):
        imported(parse(text))
