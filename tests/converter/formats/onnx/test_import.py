"""What ONNX's node cases leave out: old opsets, free sizes, functions, quantized graphs and refusals."""

import cProfile

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.converter.formats.onnx.reader import load, supported_ops
from pocketgraph.schema import ops
from pocketgraph.schema.types import DType
from tests.converter.formats.onnx.support import (
    assert_close,
    both_ways,
    floats,
    imported,
    integers,
    one_node,
    op_names,
    parse,
    run_onnx,
)
from tests.support import run_reference, sqnr


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (11, "y = Softmax <axis=1> (x)"),
        (13, "y = Softmax <axis=1> (x)"),
        (7, "y = Clip <min=-0.5, max=0.5> (x)"),
        (7, 'y = Upsample <scales=[1.0,1.0,2.0,3.0], mode="linear"> (x)'),
        (9, "y = Slice <starts=[1], ends=[-1], axes=[3]> (x)"),
        (9, 'y = Pad <pads=[0,0,1,2,0,0,2,1], mode="reflect"> (x)'),
        (9, "v, i = TopK <k=2> (x) y = Identity(v)"),
        (10, "s = Constant <value=float[4] {1,1,0.5,0.5}> () y = Resize(x, s)"),
        (11, "a, b = Split <axis=3, split=[2,4]> (x) y = ReduceSum <axes=[-1]> (b)"),
    ],
)
def test_each_opset_has_its_own_meaning(opset, nodes):
    both_ways(parse(f"(float[1,2,4,6] x) => (float[?,?,?,?] y) {{ {nodes} }}", opset), floats(1, 2, 4, 6))


def test_shape_arithmetic_becomes_symbols():
    text = """(float[batch,tokens,6] x) => (float[?,?,?] y) {
        shape = Shape(x) b = Gather(shape, zero) t = Gather(shape, one)
        rows = Mul(b, t) target = Concat <axis=0> (rows, two, any) y = Reshape(x, target) }"""
    proto = parse(text, zero=[0], one=[1], two=[2], any=[-1])
    both_ways(proto, floats(1, 1, 6))
    model = both_ways(proto, floats(3, 5, 6))
    assert (op_names(model), str(model.graph.outputs[0].type)) == (["reshape"], "float32[batch*tokens, 2, 3]")


@pytest.mark.parametrize("order", [0, 1])
def test_the_positions_of_a_pool_s_maxima(order):
    text = f"""(float[n,3,h,6] x) => (float[?,?,?,?] y, int64[?,?,?,?] at) {{
        y, at = MaxPool <kernel_shape=[3,2], strides=[2,2], pads=[1,0,1,1], storage_order={order}> (x) }}"""
    both_ways(parse(text), floats(2, 3, 5, 6).round() - 5)


def test_functions_with_attributes():
    text = """(float[3] x) => (float[3] y) { a = local.Leak <slope=0.5> (x) y = local.Leak(a) }
        <domain: "local", opset_import: ["": 21]>
        Leak <slope: float = 0.25> (v) => (w) { w = LeakyRelu <alpha: float = @slope> (v) }"""
    both_ways(parse(text), np.float32([-8, 0, 8]), expected=[np.float32([-1, 0, 8])])


@pytest.mark.parametrize("limit", [0, 3, 100])
def test_a_loop_that_stops_on_its_data_and_reads_the_outer_graph(limit):
    text = """(float x, float limit) => (float y) { go = Less(x, limit)
        y = Loop("", go, x) <body = body (int64 i, bool c, float v) => (bool again, float w) {
            w = Add(v, v) again = Less(w, limit) }> }"""
    assert "while" in op_names(both_ways(parse(text), np.float32(1), np.float32(limit)))


@pytest.mark.parametrize("layer", ["LSTM", "GRU"])
@pytest.mark.parametrize("lengths", ["", ", lengths"])
def test_bidirectional_layers(layer, lengths):
    rows = 3 * (4 if layer == "LSTM" else 3)
    text = f"""(float[time,2,4] x) => (float[?,2,2,3] y, float[2,2,3] h) {{
        y, h = {layer} <hidden_size=3, direction="bidirectional"> (x, w, r, b{lengths}) }}"""
    weights = {"w": floats(2, rows, 4), "r": floats(2, rows, 3), "b": floats(2, 2 * rows), "lengths": np.int32([5, 2])}
    model = both_ways(parse(text, **weights), floats(5, 2, 4))
    assert op_names(model).count("while" if lengths else layer.lower()) == 2


def test_dynamic_quantization_becomes_one_layer():
    text = """(float[4,32] x) => (float[4,8] y) { q, s, z = DynamicQuantizeLinear(x) p = MatMulInteger(q, w, z)
        f = Cast <to=1> (p) both = Mul(s, scale) y = Mul(f, both) }"""
    w, x = (floats(32, 8) * 16).astype(np.int8), floats(4, 32)
    model = imported(parse(text, w=w, scale=np.float32(0.5)))
    assert [node.op for node in model.graph.nodes] == [ops.Linear(dynamic=True)]
    assert sqnr(x @ w * 0.5, run_reference(model, x)[0]) > 40


def test_integer_edges_carry_their_scales():
    text = "(uint8[4] x) => (uint8[4] y) { d = DequantizeLinear(x, s, z) t = Tanh(d) y = QuantizeLinear(t, r, z) }"
    proto = parse(text, s=np.float32(0.125), r=np.float32(0.25), z=np.uint8(100))
    graph = both_ways(proto, np.uint8([0, 97, 104, 255])).graph
    edges = [value.quantization for value in (*graph.inputs, *graph.outputs)]
    assert [(q.dtype, q.scale, q.zero_point) for q in edges] == [(DType.UINT8, 0.125, 100), (DType.UINT8, 0.25, 100)]


def test_one_error_lists_every_unsupported_op():
    text = "(float[2,2] x) => (float y) { [first] a = Det(x) b = Det(x) c = Add(a, b) [odd] y = local.Twist(c) }"
    with pytest.raises(pg.Error, match=r'Det \(2x, first at "first"\), local.Twist \(1x, at "odd"\)'):
        imported(parse(text))
    assert "Conv" in supported_ops()
    assert "Det" not in supported_ops()


def test_a_refusal_names_the_source_s_op_and_a_way_out():
    text = """(float[1,1,2,2] x) => (float[?,?,?,?] y) { q, s, z = DynamicQuantizeLinear(x)
        [layer] p = ConvInteger(q, w, z) f = Cast <to=1> (p) both = Mul(s, scale) y = Mul(f, both) }"""
    with pytest.raises(pg.Error, match=r'^ConvInteger "layer": an image .* too small .*; change this node'):
        imported(parse(text, w=np.ones((1, 1, 3, 3), np.int8), scale=np.float32(1)))
    with pytest.raises(
        pg.Error, match=r"DepthToSpace .* of shapes \(4,\), do not fit together; export the model again$"
    ):
        imported(one_node("DepthToSpace", [floats(4)], blocksize=2)[0])


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32])
def test_a_linear_resize_of_integers(dtype):
    x = integers(np.int8, 1, 2, 3, 4).astype(dtype)
    proto, _ = one_node("Resize", [x, None, np.float32([1, 1, 2, 2])], mode="linear")
    assert_close(run_reference(imported(proto), x), run_onnx(proto, x))
    uneven, _ = one_node("Resize", [x, None, None, np.int64([1, 2, 7, 11])], mode="linear")
    assert np.unique(run_reference(imported(uneven), np.full_like(x, 101))).tolist() == [101]


def test_a_loop_without_a_trip_count_is_unrolled_if_constants_end_it():
    text = """(float[1] x) => (float[?] y) { y, last = Loop("", yes, x, zero)
        <body = body (int64 i, bool c, float[?] v, int64 k) => (bool again, float[?] w, int64 next) {
            w = Concat <axis=0> (v, v) next = Add(k, one) again = Less(next, three) }> }"""
    both_ways(parse(text, yes=True, zero=0, one=1, three=3), floats(1))


def test_work_is_proportional_to_the_graph():
    def calls(length):
        nodes = " ".join(f"c{i} = Conv(x{i}, w) r{i} = Relu(c{i}) x{i + 1} = Add(r{i}, x{i})" for i in range(length))
        text = f"(float[n,2,4,4] x0) => (float[n,2,4,4] x{length}) {{ {nodes} }}"
        content = parse(text, w=floats(2, 2, 1, 1)).SerializeToString()
        with cProfile.Profile() as profile:
            load(content)
        return sum(entry.callcount for entry in profile.getstats())

    calls(1)
    assert 9 < calls(100) / calls(10) < 11
