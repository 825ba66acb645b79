"""Norms and attention as LiteRT's converters write them for PyTorch and for JAX."""

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.converter import passes
from pocketgraph.converter.formats.tflite.reader import load
from pocketgraph.converter.formats.tflite.runner import TfliteRunner
from pocketgraph.converter.passes.statistics import keep_reduced_axes
from pocketgraph.schema import dims, ops, reader
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import DType
from pocketgraph.tools import npu
from tests.converter.formats.tflite.files import sketched
from tests.converter.passes.test_rewrites import STEPS, Sketch, assert_text, names, optimized
from tests.support import need, run_reference, sqnr


def layer_norm(b, x, axes, shape):
    """The statistics lack the `axes`, and get `shape` wherever they meet `x`."""
    mean = b.reduce("mean", x, axes, keep_dims=False)
    centred = b("sub", x, b.reshape(mean, shape))
    factor = b("rsqrt", b("add", b.reduce("mean", b("mul", centred, centred), axes, keep_dims=False), 0.25))
    shift = b("sub", 0, b("mul", factor, mean))
    return b("add", b("mul", x, b.reshape(factor, shape)), b.reshape(shift, shape))


def rms_norm(b, x, axes, shape):
    power = b("div", b.reduce("sum", b("mul", x, x), axes, keep_dims=False), x.shape[-1])
    return b("mul", x, b("rsqrt", b.reshape(b("add", power, 0.25), shape)))


NORMS = {
    layer_norm: "layer_norm(%x, float32[4], float32[4], epsilon=0.25)",
    rms_norm: "rms_norm(%x, float32[4], epsilon=0.25)",
}


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(
    ("size", "axes", "shape"),
    [
        ((1, 3, 4), (0, 2), (1, 3, 1)),
        ((2, 3, 4), (2,), (2, 3, 1)),
        ((1, 3, 4), (0, 2), (3, 1)),
        ((1, 1, 4), (0, 2), (1,)),
        ((2, 1, 3, 4), (1, 3), (2, 1, 3, 1)),
    ],
)
def test_a_norm_is_fused_though_its_statistics_drop_their_axes(norm, size, axes, shape):
    b = Sketch()
    graph = optimized(b.graph(norm(b, b.input("x", size), axes, shape)))
    assert_text(graph, f"%0: float32{list(size)} = {NORMS[norm]}\nreturn %0")


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(
    ("size", "axes", "shape"),
    [
        pytest.param((2, 3, 4), (0, 2), (1, 3, 1), id="over the batch too"),
        pytest.param((1, 4, 4), (0, 1), (1, 1, 4), id="over the tokens"),
        pytest.param((1, 4, 4), (0, 2), (4,), id="a row's statistic goes to a column"),
    ],
)
def test_what_only_resembles_a_norm_stays(norm, size, axes, shape):
    b = Sketch()
    assert "rsqrt" in names(optimized(b.graph(norm(b, b.input("x", size), axes, shape))))


@pytest.mark.parametrize(("size", "fused"), [((1, "n", 4), True), (("n", 3, 4), False)])
def test_a_free_size_is_not_taken_for_one(size, fused):
    b = Sketch()
    x = b.input("x", tuple(dims.symbol(each) if each == "n" else each for each in size))
    graph = b.graph(layer_norm(b, x, (0, 2), (1, x.shape[1], 1)))
    result = passes.optimize(Model.of(graph)).graph
    assert (names(result) == ["layer_norm"]) == fused
    for n in 1, 5:
        sample = b.weight(*(n if each == "n" else each for each in size)).elements
        np.testing.assert_allclose(run_reference(result, sample), run_reference(graph, sample), atol=1e-5)


def test_a_statistic_that_is_also_an_output_is_computed_once():
    b = Sketch()
    x = b.input("x", (1, 3, 4))
    peak = b("exp", b.reduce("max", x, (0, 2), keep_dims=False))
    graph = optimized(b.graph(b("div", x, b.reshape(peak, (1, 3, 1))), peak))
    assert_text(
        graph,
        """
        %0: float32[1, 3, 1] = max(%x, axes=(2,), keep_dims=True)
        %1: float32[1, 3, 1] = exp(%0)
        %2: float32[3] = reshape(%1)
        %3: float32[1, 3, 4] = div(%x, %1)
        return %3, %2
        """,
    )
    assert keep_reduced_axes(graph) is graph


def test_statistics_that_broadcast_against_each_other_stay():
    b = Sketch()
    x = b.input("x", (3, 4))
    mean = b.reduce("mean", x, (1,), keep_dims=False)
    graph = b.graph(b("sub", mean, b.reduce("max", x, (1,))))
    assert keep_reduced_axes(graph) is graph


def test_a_quantized_mean_keeps_its_axes():
    b = Sketch()
    x = b.input("x", (1, 3, 4), quantization=STEPS)
    mean = b(ops.Reduce(ops.ReduceKind.MEAN, (0, 2), keep_dims=True), x, quantization=STEPS)
    graph = b.graph(b("sub", x, mean, quantization=STEPS))
    assert keep_reduced_axes(graph) is graph


def attention_in_three_axes(b, mask_shape):
    """Two heads of three tokens. The query and the key are scaled before the key is transposed."""
    query, key, value = (b.input(name, (1, 2, 3, 4)) for name in "qkv")
    scaled = b("mul", key, 0.5)
    columns = b.reshape(b.transpose(scaled, (0, 1, 3, 2)), (2, 4, 3))
    scores = b(ops.Matmul(), b.reshape(b("mul", query, 0.5), (2, 3, 4)), columns)
    weights = b(ops.Softmax(3), b("add", scores, b.input("mask", mask_shape)))
    if mask_shape[0] == 1:
        weights = b.reshape(weights, (2, 3, 3))
    return b(ops.Matmul(), weights, b.reshape(value, (2, 3, 4))), scaled, scores


def test_attention_is_fused_when_its_mask_brings_back_the_batch_axis():
    b = Sketch()
    mixed, _, _ = attention_in_three_axes(b, (1, 1, 3, 3))
    assert_text(
        optimized(b.graph(mixed)),
        """
        %0: float32[1, 2, 3, 4] = attention(%q, %k, %v, %mask, scale=0.25)
        %1: float32[2, 3, 4] = reshape(%0)
        return %1
        """,
    )


def test_a_scaled_key_that_something_else_reads_keeps_its_scale():
    b = Sketch()
    mixed, scaled, _ = attention_in_three_axes(b, (1, 1, 3, 3))
    assert "attention(%q, %0, %v, %mask, scale=0.5)" in repr(optimized(b.graph(mixed, scaled)))


def test_scores_that_are_an_output_or_that_the_mask_broadcasts_stay():
    b = Sketch()
    mixed, _, scores = attention_in_three_axes(b, (1, 1, 3, 3))
    assert "softmax" in names(optimized(b.graph(mixed, scores)))
    b = Sketch()
    mixed, _, _ = attention_in_three_axes(b, (5, 1, 3, 3))
    assert "softmax" in names(optimized(b.graph(mixed)))


def one_head(b, layer=None, batch=1, bias=(), key=None):
    query = b.input("q", (batch, 1, 3, 4))
    scores = b(layer or ops.Linear(), query, key or b.input("k", (5, 4)), *bias)
    return b.graph(b(ops.Matmul(), b(ops.Softmax(3), scores), b.input("v", (5, 4))))


def test_one_head_whose_keys_are_the_weight_of_a_linear_layer_is_attention():
    assert_text(
        optimized(one_head(Sketch())),
        """
        %0: float32[1, 1, 5, 4] = reshape(%k)
        %1: float32[1, 1, 5, 4] = reshape(%v)
        %2: float32[1, 1, 3, 4] = attention(%q, %0, %1, scale=1.0)
        return %2
        """,
    )


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(lambda b: one_head(b, bias=[b.weight(5)]), id="bias"),
        pytest.param(lambda b: one_head(b, layer=ops.Linear(clamp=(0.0, 1.0))), id="clamp"),
        pytest.param(lambda b: one_head(b, key=b.weight(5, 4)), id="constant weight"),
        pytest.param(lambda b: one_head(b, batch=2), id="keys shared by a batch"),
    ],
)
def test_other_linear_layers_before_a_softmax_stay(build):
    assert names(optimized(build(Sketch()))) == ["linear", "softmax", "matmul"]


def encoder_file(s):
    """A block of 8 tokens, 16 channels and 2 heads, in the operators that a PyTorch model is written with."""

    def norm(x):
        mean = s("MEAN", x, [0, 2], keep_dims=False)
        squares = s("SQUARED_DIFFERENCE", x, s("RESHAPE", mean, [1, 8, 1]))
        factor = s("RSQRT", s("ADD", s("MEAN", squares, [0, 2], keep_dims=False), np.float32(1e-5)))
        shift = s("SUB", np.float32(0), s("MUL", factor, mean))
        return s("ADD", s("MUL", x, s("RESHAPE", factor, [1, 8, 1])), s("RESHAPE", shift, [1, 8, 1]))

    def linear(x):
        return s("FULLY_CONNECTED", x, s.floats(16, 16) / 5, s.floats(16) / 5, keep_num_dims=True)

    def heads(x, order):
        return s("RESHAPE", s("TRANSPOSE", s("RESHAPE", linear(x), [1, 8, 2, 8]), order), [2, 8, 8])

    x = s.input(1, 8, 16)
    normed = norm(x)
    scores = s("BATCH_MATMUL", heads(normed, [0, 2, 1, 3]), heads(normed, [0, 2, 3, 1]), adj_x=False)
    mask = np.triu(np.full((1, 1, 8, 8), -np.inf, np.float32), 1)
    weights = s("RESHAPE", s("SOFTMAX", s("ADD", scores, mask), beta=1.0), [2, 8, 8])
    mixed = s("BATCH_MATMUL", weights, heads(normed, [0, 2, 1, 3]), adj_x=False)
    joined = s("RESHAPE", s("TRANSPOSE", s("RESHAPE", mixed, [1, 2, 8, 8]), [0, 2, 1, 3]), [8, 16])
    return linear(norm(s("ADD", linear(joined), x)))


def test_an_encoder_from_a_tflite_file_is_one_partition_and_agrees_with_litert(tmp_path):
    need("tflite")
    need("ai_edge_litert")
    content, source, result = sketched(encoder_file).content, tmp_path / "encoder.tflite", tmp_path / "encoder.pocket"
    source.write_bytes(content)
    x, *samples = np.random.default_rng(1).standard_normal((17, 1, 8, 16), np.float32)
    (expected,) = TfliteRunner(content).run([x])

    floats = passes.optimize(load(source))
    layers = [name for name in names(floats.graph) if name not in ("reshape", "transpose", "linear")]
    assert layers == ["layer_norm", "attention", "add", "layer_norm"]
    np.testing.assert_allclose(run_reference(floats, x)[0], expected, atol=1e-5)

    pg.convert(source, quantize="int8", calibration=samples, device="microcontroller").save(result)
    figures = npu.figures(reader.load(result))
    assert (figures["partitions"], figures["mac_share"]) == (1, 1)
    (found,) = pg.Interpreter(result, ["npu", "cpu"]).run(x).values()
    assert sqnr(expected, found) > 25


def test_the_norms_of_a_decoder_from_jax_are_fused(shared):
    need("tflite")
    model = load(shared / "models" / "aeq_toy_llm_kv_multisig_float.tflite")
    fused = passes.optimize(model)
    assert [names(entry.graph).count("rms_norm") for entry in fused.entries] == [3, 3]
    rng = np.random.default_rng(0)
    inputs = [
        rng.standard_normal(x.shape, np.float32)
        if x.dtype is DType.FLOAT32
        else rng.integers(0, 100, x.shape, np.int32)
        for x in model.entries[0].graph.inputs
    ]
    before, after = (run_reference(each.entries[0].graph, *inputs) for each in (model, fused))
    assert min(map(sqnr, before, after)) > 80
