"""Faults that other converters have had. Each holds the import, and its export, to a value worked by hand."""

import numpy as np
import pytest

import pocketgraph as pg
from tests.converter.formats.onnx.support import both_ways, floats, imported, onnx, parse
from tests.support import run_reference


def image(*rows):
    return np.array(rows, np.float32)[None, None]


def test_average_pool_leaves_out_the_ceil_mode_overhang():
    proto = parse("""(float[1,1,4,4] x) => (float[1,1,3,3] y) { y = AveragePool
        <kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1, count_include_pad=1> (x) }""")
    x = image(*np.arange(1, 17).reshape(4, 4))
    model = both_ways(proto, x)
    assert run_reference(model, x)[0][0, 0, -1].tolist() == [4.5, 7.5, 4]


def test_max_pool_does_not_pad_with_zero():
    proto = parse(
        """(float[1,1,5,5] x) => (float[1,1,2,2] y) {
        y = MaxPool <kernel_shape=[3,3], strides=[3,3], pads=[1,1,1,1], ceil_mode=1> (x) }""",
        opset=22,
    )
    both_ways(proto, -image(*np.ones((5, 5))), expected=[-image(*np.ones((2, 2)))])


@pytest.mark.parametrize(
    ("mode", "row"),
    [("align_corners", [0, 1 / 3, 2 / 3, 1]), ("half_pixel", [0, 0.25, 0.75, 1]), ("asymmetric", [0, 0.5, 1, 1])],
)
def test_resize_conventions(mode, row):
    text = f"""(float[1,1,1,2] x) => (float[1,1,1,4] y) {{
        y = Resize <mode="linear", coordinate_transformation_mode="{mode}"> (x, "", "", sizes) }}"""
    both_ways(parse(text, sizes=[1, 1, 1, 4]), image([0, 1]), expected=[image(row)])


def test_transposed_convolution_crops():
    text = "(float[1,1,3] x) => (float[1,1,5] y) { y = ConvTranspose <strides=[2], pads=[1,1]> (x, w) }"
    both_ways(parse(text, w=image(1, 1, 1)), image(1, 2, 3), expected=[image(1, 3, 2, 5, 3)])


@pytest.mark.parametrize(("mode", "before"), [("SAME_UPPER", 3), ("SAME_LOWER", 4)])
def test_same_padding_with_an_even_kernel_in_int8(mode, before):
    text = f"""(int8[1,1,40] x) => (int8[1,1,40] y) {{
        y = QLinearConv <auto_pad="{mode}"> (x, one, zero, w, one, zero, one, zero) }}"""
    proto, x = parse(text, w=np.ones((1, 1, 8), np.int8), one=np.float32(1), zero=np.int8(0)), np.ones(40, np.int8)
    sums = np.convolve(np.pad(x, (before, 7 - before)), np.ones(8, np.int8), "valid")
    both_ways(proto, x[None, None], expected=[sums[None, None]])


def test_outputs_keep_their_order_and_names():
    names = [f"out{i}" for i in (7, 10, 2, 0, 11, 5, 1, 9, 3, 8, 6)]
    nodes = " ".join(f"out{i} = Add(x, c{i})" for i in range(12))
    outputs = ", ".join(f"float[1] {name}" for name in [*names, "again"])
    constants = {f"c{i}": np.float32(i) for i in range(12)}
    proto = parse(f"(float[1] x) => ({outputs}) {{ {nodes} again = Identity(out7) }}", **constants)
    model = both_ways(proto, np.zeros(1, np.float32))
    assert model.entry().output_names == (*names, "again")


def test_a_tensor_that_is_listed_twice_gives_two_outputs():
    text = "(float[2] x) => (float[2] y, float[2] y, float[2] y_1, float[2] y) { y = Relu(x) y_1 = Neg(x) }"
    y = np.float32([0, 2])
    model = both_ways(parse(text), np.float32([-1, 2]), expected=[y, y, np.float32([1, -2]), y])
    assert model.entry().output_names == ("y", "y_2", "y_1", "y_3")


@pytest.mark.parametrize("shape", [[1, 6], [1, -1]])
def test_a_batch_size_baked_into_a_reshape_is_refused(shape):
    proto = parse("(float[1,2,3] x) => (float[1,6] y) { y = Reshape(x, shape) }", shape=shape)
    with pytest.raises(pg.Error, match="--input-shape"):
        run_reference(imported(proto), floats(3, 2, 3))
    with pytest.raises(pg.Error, match="--input-shape"):
        imported(proto, {"x": (3, 2, 3)})


def test_a_transposed_constant():
    proto = parse("(int64[3,2] x) => (int64[3,2] y) { t = Transpose(c) y = Add(x, t) }", c=np.arange(6).reshape(2, 3))
    both_ways(proto, np.zeros((3, 2), np.int64), expected=[np.array([[0, 3], [1, 4], [2, 5]])])


def test_no_attribute_or_type_is_dropped():
    gemm = "(float[1,1] x) => (float[1,1] y) { y = Gemm <alpha=1.0, beta=-5.0> (x, w, c) }"
    one = np.ones((1, 1), np.float32)
    both_ways(parse(gemm, w=one, c=2 * one), 5 * one, expected=[-5 * one])
    integers = parse("(int32[1] x) => (int32[1] q, int32[1] r) { q = Div(x, two) r = Mod(x, two) }", two=np.int32(2))
    both_ways(integers, np.int32([-7]), expected=[np.int32([-3]), np.int32([1])])
    with pytest.raises(pg.Error, match='attribute "twist" is not supported'):
        imported(parse("(float[1] x) => (float[1] y) { y = Relu <twist=1> (x) }"))


def test_batch_norm_leaves_a_shared_weight_alone():
    text = """(float[1,2,3,3] x) => (float[1,2,3,3] a, float[1,2,3,3] b) {
        c = Conv(x, w) a = BatchNormalization(c, p, p, p, p) r = Relu(x) b = Conv(r, w) }"""
    both_ways(parse(text, w=floats(2, 2, 1, 1), p=np.float32([2, 3])), floats(1, 2, 3, 3))


def test_a_bias_too_large_for_int32_steps():
    text = """(float[1,2] x) => (float[1,2] y) { q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z)
        v = DequantizeLinear(w, tiny, z) y = Gemm(d, v, bias) }"""
    weights = {"s": np.float32(0.01), "tiny": np.float32(1e-9), "z": np.int8(0), "w": np.full((2, 2), 100, np.int8)}
    both_ways(parse(text, bias=np.float32([6, -3]), **weights), floats(1, 2), expected=[np.float32([[6, -3]])])


@pytest.mark.parametrize("hidden", [-np.inf, -3.4e38])
def test_an_attention_mask(hidden):
    proto = parse("(float[3] x) => (float[3] y) { s = Add(x, mask) y = Softmax(s) }", mask=np.float32([0, 0, hidden]))
    both_ways(proto, np.ones(3, np.float32), expected=[np.float32([0.5, 0.5, 0])])


def test_byte_products_do_not_saturate():
    proto = parse("(uint8[1,2] x) => (int32[1,1] y) { y = MatMulInteger(x, w) }", w=np.int8([[127], [127]]))
    both_ways(proto, np.uint8([[255, 255]]), expected=[np.int32([[64770]])])


def test_a_float16_mean_does_not_overflow():
    proto = parse("(float16[1,1,112,112] x) => (float16[1,1,1,1] y) { y = GlobalAveragePool(x) }")
    both_ways(proto, np.full((1, 1, 112, 112), 10, np.float16), expected=[np.full((1, 1, 1, 1), 10, np.float16)])


def test_an_lstm_keeps_nothing_between_calls():
    proto = parse("(float[3,1,2] x) => (float[3,1,1,2] y) { y = LSTM <hidden_size=2> (x, w, w) }", w=floats(1, 8, 2))
    x = floats(3, 1, 2)
    model = both_ways(proto, x)
    interpreter = pg.Interpreter(model, ["reference"])
    np.testing.assert_array_equal(interpreter.run(x)["y"], interpreter.run(x)["y"])


def test_the_source_file_is_untouched(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(parse("(float[1] x) => (float[1] y) { y = Relu(x) }"), path)
    before = path.read_bytes()
    with pytest.raises(pg.Error, match="source"):
        pg.convert(path, to="onnx").save(path)
    assert path.read_bytes() == before
