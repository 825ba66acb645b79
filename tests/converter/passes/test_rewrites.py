"""Each pass, as the text of the graph that it leaves. Every rewrite is also run against the graph that went in."""

import math
from textwrap import dedent

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.converter import passes
from pocketgraph.schema import dims, ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.decomposition import decompose
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.model import Layout, Model, Preprocessing
from pocketgraph.schema.types import DType, Quantization, TensorType
from tests.support import run_reference

STEPS = Quantization(DType.INT8, 0.05, 3)


class Sketch(Builder):
    """A builder that takes numbers for operands and names for simple ops, and has seeded weights."""

    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)

    def __call__(self, op, *inputs, **keywords):
        if isinstance(op, str):
            op = ops.Unary(ops.UnaryKind(op)) if len(inputs) == 1 else ops.Binary(ops.BinaryKind(op))
        operands = (x if isinstance(x, Value) else self.constant(np.float32(x)) for x in inputs)
        return super().__call__(op, *operands, **keywords)

    def weight(self, *shape):
        return self.constant(self.rng.uniform(0.2, 1, shape).astype(np.float32))

    def conv(self, x, weight, **keywords):
        """As an importer writes it for a source with the channels first."""
        return self(ops.TO_NCHW, self(ops.Conv(), self(ops.TO_NHWC, x), weight, **keywords))

    def batch_norm(self, x):
        return self(ops.BatchNorm(), x, *(self.weight(x.shape[-1]) for _ in range(4)))

    def mean(self, x):
        return self(ops.Reduce(ops.ReduceKind.MEAN, (x.type.rank - 1,), True), x)


def optimized(graph, *disabled):
    """The graph after the passes, which must give the same results."""
    result, rng = passes.optimize(Model.of(graph), disabled).graph, np.random.default_rng(1)
    reals = [rng.normal(size=dims.static(x.shape)).astype(np.float32) for x in graph.inputs]
    inputs = [v.quantization.quantize(x) if v.quantization else x for v, x in zip(graph.inputs, reals, strict=True)]
    for old, new in zip(run_reference(graph, *inputs), run_reference(result, *inputs), strict=True):
        np.testing.assert_allclose(new, old, rtol=1e-5, atol=1e-5)
    return result


def assert_text(graph, body):
    assert dedent(repr(graph).partition("\n")[2]) == dedent(body).strip()


def names(graph):
    return [node.op.name for node in graph.nodes]


def block():
    b = Sketch()
    padded = b(ops.Pad((0, 1, 0, 0), (0, 1, 2, 0)), b.input("x", (1, 4, 4, 2)))
    return b.graph(b(ops.RELU6, b("mul", b.batch_norm(b(ops.Conv(), padded, b.weight(3, 3, 3, 2))), b.weight(3))))


def test_padding_batch_norm_scale_and_activation_go_into_the_convolution():
    assert_text(
        optimized(block()),
        """
        %0: float32[1, 4, 4, 3] = conv(%x, float32[3, 3, 3, 2], float32[3], padding=(1, 1, 0, 2), clamp=(0.0, 6.0))
        return %0
        """,
    )


@pytest.mark.parametrize(
    ("disabled", "left"),
    [
        ("fold_padding", ["pad", "conv"]),
        ("fold_batch_norm", ["conv", "batch_norm", "mul"]),
        ("fold_affine", ["conv", "mul"]),
        ("fuse_clamps", ["conv", "relu6"]),
    ],
)
def test_a_pass_can_be_switched_off(disabled, left):
    assert names(optimized(block(), disabled)) == left


def test_an_unknown_pass_is_refused_with_the_choices():
    with pytest.raises(pg.Error, match=r'there is no pass "fold"; choose from infer_shapes, dead_code'):
        optimized(block(), "fold")


def test_a_wrong_declared_type_goes_no_further():
    x, y = (Value(name, TensorType(DType.FLOAT32, shape)) for name, shape in (("x", (2,)), ("y", (3,))))
    with pytest.raises(pg.Error, match=r'relu "act": it gives \(float32\[2\]\), not \(float32\[3\]\)'):
        passes.optimize(Model.of(Graph((x,), (Node(ops.RELU, (x,), (y,), "act"),), (y,))))


def test_constants_repeats_identities_and_dead_code_go():
    b = Sketch()
    x = b.input("x", (2, 3))
    b("sin", x)
    first, second = (b("exp", b("mul", b("add", x, 0), b("add", 1, 2))) for _ in range(2))
    assert_text(
        optimized(b.graph(b("sub", first, b(ops.Reshape((2, 3)), b(ops.Reshape((6,)), second))))),
        """
        %0: float32[2, 3] = mul(%x, 3.0)
        %1: float32[2, 3] = exp(%0)
        %2: float32[2, 3] = sub(%1, %1)
        return %2
        """,
    )


def test_folding_neither_swells_the_file_nor_widens_a_weight():
    b = Sketch()
    halved = b(ops.Transpose((1, 0)), b(ops.Cast(DType.FLOAT32), b.constant(np.eye(3, 2, dtype=np.float16))))
    assert_text(
        optimized(b.graph(b(ops.Linear(), b.input("x", (3,)), halved), b(ops.Broadcast((512, 512)), 1))),
        """
        %0: float32[2] = linear(%x, float16[2, 3])
        %1: float32[512, 512] = broadcast(1.0, shape=(512, 512))
        return %0, %1
        """,
    )


def test_a_constant_is_folded_by_its_elements_and_not_its_memory():
    b = Sketch()
    graph = optimized(b.graph(b(ops.Transpose((1, 0)), b.constant(np.arange(6).reshape(2, 3)))))
    assert graph.outputs[0].elements.tobytes() == np.array([[0, 3], [1, 4], [2, 5]]).tobytes()


def test_a_batch_norm_leaves_a_shared_weight_alone():
    b = Sketch()
    weight = b.weight(2, 1, 1, 2)
    first, second = (b(ops.Conv(), b.input(name, (1, 2, 2, 2)), weight) for name in "xy")
    before, graph = weight.elements.copy(), optimized(b.graph(b.batch_norm(first), second))
    assert names(graph) == ["conv", "conv"]
    np.testing.assert_array_equal(graph.producers[graph.outputs[1]].inputs[1].elements, before)


def test_nothing_is_fused_into_a_layer_that_something_else_reads():
    b = Sketch()
    y = b(ops.Conv(), b.input("x", (1, 2, 2, 2)), b.weight(2, 1, 1, 2))
    assert names(optimized(b.graph(y, b(ops.RELU, y), b.batch_norm(y)))) == ["conv", "relu", "mul", "add"]


@pytest.mark.parametrize(("before", "left"), [("neg", ["neg", "pad", "max_pool"]), (ops.RELU, ["relu", "max_pool"])])
def test_zero_padding_joins_a_max_pool_only_where_zero_cannot_win(before, left):
    b = Sketch()
    padded = b(ops.Pad((0, 1, 1, 0), (0, 1, 1, 0)), b(before, b.input("x", (1, 5, 5, 1))))
    assert names(optimized(b.graph(b(ops.MaxPool((3, 3), (3, 3)), padded)))) == left


def test_a_residual_classifier_keeps_only_the_transpose_of_its_input():
    b = Sketch()
    x = b.conv(b.input("x", (1, 3, 4, 2)), b.weight(5, 1, 1, 3))
    gate = b("sigmoid", b(ops.Reduce(ops.ReduceKind.MEAN, (2, 3), True), x))
    y = b(ops.Concat(1), b("add", b.conv(b("mul", x, gate), b.weight(5, 1, 1, 5)), x), x)
    assert_text(
        optimized(b.graph(b(ops.Matmul(), b(ops.Reshape((1, 80)), y), b.weight(80, 2)))),
        """
        %0: float32[1, 4, 2, 3] = transpose(%x, permutation=(0, 2, 3, 1))
        %1: float32[1, 4, 2, 5] = conv(%0, float32[5, 1, 1, 3])
        %2: float32[1, 1, 1, 5] = mean(%1, axes=(1, 2), keep_dims=True)
        %3: float32[1, 1, 1, 5] = sigmoid(%2)
        %4: float32[1, 4, 2, 5] = mul(%1, %3)
        %5: float32[1, 4, 2, 5] = conv(%4, float32[5, 1, 1, 5])
        %6: float32[1, 4, 2, 5] = add(%5, %1)
        %7: float32[1, 4, 2, 10] = concat(%6, %1, axis=3)
        %8: float32[1, 80] = reshape(%7)
        %9: float32[1, 2] = linear(%8, float32[2, 80])
        return %9
        """,
    )


def test_int8_convolutions_have_no_transpose_between_them_or_on_their_weights():
    b = Sketch()
    x = b.input("x", (1, 4, 3, 3), quantization=STEPS)
    for _ in range(3):
        scales = Quantization(DType.INT8, b.rng.uniform(0.001, 0.002, 4), axis=0)
        weight = b.constant(b.rng.integers(-127, 128, (4, 4, 1, 1)).astype(np.int8), scales)
        x = b.conv(x, b(ops.TO_NHWC, weight), quantization=STEPS)
    graph = optimized(b.graph(x))
    assert names(graph) == ["transpose", "conv", "conv", "conv", "transpose"]
    assert {value.dtype for value in graph.constants()} == {DType.INT8}


def test_a_global_pool_becomes_a_mean():
    b = Sketch()
    graph = b.graph(b(ops.Reshape((1, 2)), b(ops.AveragePool((3, 4)), b.input("x", (1, 3, 4, 2)))))
    assert_text(optimized(graph), "%0: float32[1, 2] = mean(%x, axes=(1, 2))\nreturn %0")


def layer_norm(b, x):
    centred = b("sub", x, b.mean(x))
    deviation = b("sqrt", b("add", b.mean(b("pow", centred, 2)), 0.25))
    return b("add", b("mul", b("div", centred, deviation), b.weight(4)), b.weight(4))


def rms_norm(b, x):
    return b("mul", b.weight(4), b("mul", x, b("rsqrt", b("add", b.mean(b("mul", x, x)), 0.25))))


def attention(b, x):
    scores = b("div", b(ops.Matmul(), x, b(ops.Transpose((0, 1, 3, 2)), x)), 2)
    return b(ops.Matmul(), b(ops.Softmax(3), b("add", scores, b.weight(3, 3))), x)


def gelu(b, x, root=math.sqrt(2)):  # noqa: B008
    return b("mul", b("mul", x, b("add", b("erf", b("div", x, root)), 1)), 0.5)


SPELLED_OUT = {
    "silu(%x)": lambda b, x: b("mul", b("sigmoid", x), x),
    "hard_swish(%x)": lambda b, x: b("div", b("mul", x, b(ops.RELU6, b("add", x, 3))), 6),
    "gelu(%x)": gelu,
    "gelu_tanh(%x)": ops.Unary(ops.UnaryKind.GELU_TANH).decompose,
    "leaky_relu(%x, slope=0.25)": lambda b, x: b("maximum", b("mul", x, 0.25), x),
    "layer_norm(%x, float32[4], float32[4], epsilon=0.25)": layer_norm,
    "rms_norm(%x, float32[4], epsilon=0.25)": rms_norm,
    "attention(%x, %x, %x, float32[3, 3], scale=0.5)": attention,
}


@pytest.mark.parametrize("fused", SPELLED_OUT)
def test_an_op_that_was_spelled_out_becomes_one_node(fused):
    b = Sketch()
    graph = b.graph(SPELLED_OUT[fused](b, b.input("x", (1, 2, 3, 4))))
    assert_text(optimized(graph), f"%0: float32[1, 2, 3, 4] = {fused}\nreturn %0")


def test_a_formula_that_only_resembles_gelu_stays():
    b = Sketch()
    assert "erf" in names(optimized(b.graph(gelu(b, b.input("x", (4,)), root=1.4))))


def test_attention_is_fused_when_its_mask_has_a_symbol_of_its_own():
    b = Sketch()
    x, mask = b.input("x", (1, 2, dims.symbol("n"), 4)), b.input("mask", (dims.symbol("m"),))
    graph = b.graph(b(ops.Matmul(), b(ops.Softmax(3), b("add", b(ops.Matmul(True), x, x), mask)), x))
    fused, inputs = passes.optimize(Model.of(graph)).graph, [b.weight(1, 2, 3, 4).elements, b.weight(3).elements]
    assert names(fused) == ["attention"]
    np.testing.assert_allclose(run_reference(fused, *inputs), run_reference(graph, *inputs), rtol=1e-5)


@pytest.mark.parametrize("step", [ops.Unary(ops.UnaryKind.FLOOR), ops.Cast(DType.INT32)])
def test_a_division_before_a_step_is_not_folded_into_the_weight(step):
    b, x = Sketch(), np.arange(41, 41 * 200, 41, dtype=np.float32)[:, None]
    quotient = b("div", b(ops.Linear(), b.input("x", x.shape), np.ones((1, 1))), 41)
    graph = passes.optimize(Model.of(b.graph(b(step, b.reshape(quotient, (-1,))))))
    assert run_reference(graph, x)[0].tolist() == list(range(1, 200))


def test_outputs_keep_their_order_when_they_merge():
    b = Sketch()
    x = b.input("x", (2,))
    outputs = [b("add", x, i % 11) for i in range(12)]
    assert names(optimized(b.graph(*outputs, outputs[3]))) == ["add"] * 10


def test_a_branch_on_a_constant_is_taken_and_subgraphs_are_optimized():
    def branch(kind):
        inner = Sketch()
        return inner.graph(inner(kind, inner("mul", inner.input("x", (1,)), 1)))

    b, choice = Sketch(), ops.If(branch("sin"), branch("cos"))
    (x,) = b.apply(choice, [b.constant(False), b.input("x", (1,))])
    graph = optimized(b.graph(*b.apply(choice, [b(ops.Compare(ops.CompareKind.LESS), x, 0.5), x])))
    assert [node.op.name for node in graph.walk()] == ["cos", "less", "if", "sin", "cos"]


def test_decomposing_keeps_what_the_target_has():
    b = Sketch()
    graph = b.graph(b("gelu", b("hard_swish", b.input("x", (4,)))))
    parts = decompose(graph, keep=lambda node: node.op.name == "gelu")
    assert names(parts) == ["add", "relu6", "mul", "mul", "gelu"]
    x = np.float32([-4, -1, 1, 4])
    np.testing.assert_allclose(run_reference(parts, x), run_reference(graph, x), rtol=1e-6)


def test_channels_last_moves_only_the_inputs_that_are_not_so_already():
    b = Sketch()
    first, last = b.input("first", (1, 3, 3, 3)), b.input("last", (1, 3, 3, 3))
    y = b("add", b(ops.Conv(), b(ops.TO_NHWC, first), b.weight(2, 1, 1, 3)), b(ops.Conv(), last, b.weight(2, 1, 1, 3)))
    model = Model(Model.of(b.graph(y)).entries, preprocessing=Preprocessing())
    changed, x = passes.channels_last(model), b.weight(1, 3, 3, 3).elements
    assert passes.channels_first_inputs(model.entry()) == {"first"}
    assert (names(changed.graph), changed.preprocessing.layout) == (["conv", "conv", "add"], Layout.NHWC)
    np.testing.assert_array_equal(run_reference(changed, x.transpose(0, 2, 3, 1), x), run_reference(model, x, x))
