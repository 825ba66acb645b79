"""What each scheme makes of whole networks, and what each technique adds."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.converter.quantize.techniques import Technique
from pocketgraph.schema import dims, ops
from pocketgraph.schema.graph import constant
from pocketgraph.schema.model import Entry, Model
from pocketgraph.schema.types import DType
from tests.converter.quantize import networks
from tests.converter.quantize.networks import RELU, Network, fidelity, named, noise, quantized, sentences, summary
from tests.support import run_reference, sqnr


@pytest.mark.parametrize(
    ("scheme", "weights", "activations", "least"),
    [
        ("int8", "int8", "int8", 42),
        ("int16x8", "int8", "int16", 52),
        ("int8-dynamic", "int8", "float32", 48),
        ("fp16", "float16", "float32", 65),
        ("int4", "int4", "float32", 32),
    ],
)
def test_each_scheme_stores_what_it_says_and_follows_the_source(scheme, weights, activations, least):
    model = networks.residual_network(batch=dims.symbol("batch"))
    result = quantized(model, scheme)
    layer = named(result, "block.conv1")
    assert (layer.inputs[1].dtype, layer.output.dtype) == (weights, activations)
    assert fidelity(model, result) > least


def test_a_convolutional_network_is_quantized_once():
    assert summary(quantized(networks.residual_network(), float_accumulators=False)) == (
        "quantize:int8 transpose:int8 conv:int8 max_pool:int8 conv:int8 conv:int8 add:int8 mean:int8 linear:int8 "
        "dequantize:float32"
    )


@pytest.mark.parametrize("hidden", [-np.inf, -1e4])
def test_a_transformer_multiplies_integers_and_keeps_the_rest_in_float(hidden):
    model = networks.transformer(hidden=hidden)
    result = quantized(model, samples=sentences())
    for node in result.graph.nodes:
        if node.op.name == "linear":
            assert (node.inputs[0].dtype, node.inputs[1].dtype) == (DType.INT8, DType.INT8)
        elif node.op.name in ("layer_norm", "attention", "add"):
            assert {value.dtype for value in node.inputs + node.outputs} == {DType.FLOAT32}
    assert named(result, "embedding").inputs[0].dtype is DType.INT8
    assert fidelity(model, result, sentences(8, seed=2)) > 33  # Five roundings in a row, of about 41 dB each.


def test_int4_spares_the_layers_around_an_attentions_values():
    result = pg.convert(networks.transformer(), quantize="int4", calibration=sentences())._model
    kinds = {name: named(result, name).inputs[1].dtype for name in ("query", "value", "out", "up")}
    assert kinds == {"query": "int4", "value": "int8", "out": "int8", "up": "int4"}
    assert named(result, "embedding").inputs[0].quantization.block_size == 32


def test_equalization_saves_narrow_channels():
    model = networks.inverted_residual()
    assert fidelity(model, quantized(model)) > fidelity(model, quantized(model, without=[Technique.EQUALIZATION])) + 6


def test_smoothing_saves_a_layer_from_outlier_channels():
    model, unseen = networks.transformer(), sentences(8, seed=2)
    smooth, plain = (quantized(model, samples=sentences(), without=off) for off in ([], [Technique.EQUALIZATION]))
    assert fidelity(model, smooth, unseen) > fidelity(model, plain, unseen) + 6


@pytest.mark.parametrize(("technique", "offset"), [(Technique.FEEDBACK, 0), (Technique.BIAS_CORRECTION, 20)])
def test_errors_of_weights_cancel_on_correlated_or_offset_inputs(technique, offset):
    b = Network()
    model, mixing = b.model(b.linear("layer", b.input("x", (16, 64)), 32)), b.rng.normal(size=(8, 64))
    samples = [{"x": (b.rng.normal(size=(16, 8)) @ mixing + offset).astype(np.float32)} for _ in range(30)]
    full, partial = (quantized(model, "int4", samples[:24], without) for without in ([], [technique]))
    assert fidelity(model, full, samples[24:]) > fidelity(model, partial, samples[24:]) + 6


def test_pixels_are_not_left_half_way_between_two_steps():
    b = Network()
    model = b.model(b.conv("layer", b.input("x", (1, 16, 16, 3)), 8))
    samples = [{"x": (b.rng.integers(0, 256, (1, 16, 16, 3)) / 127.5 - 1).astype(np.float32)} for _ in range(12)]
    grid, x = quantized(model, samples=samples).graph.nodes[0].output.quantization, samples[0]["x"]
    assert np.square(grid.dequantize(grid.quantize(x)) - x).mean() < 1.2 * (2 / 255) ** 2 / 12


def test_keep_float_takes_source_names():
    model = networks.residual_network()
    result = pg.convert(model, quantize="int8", calibration=noise(model), keep_float="block.*")._model
    kinds = [named(result, name).inputs[1].dtype for name in ("stem", "block.conv1", "block.conv2", "head")]
    assert kinds == ["int8", "float32", "float32", "int8"]
    with pytest.raises(pg.Error, match=r'"blok\*" matches no layer.*"stem"'):
        pg.convert(model, quantize="int8", calibration=noise(model), keep_float="blok*")


def with_plumbing():
    b = networks.Network()
    x = b.linear("first", b.input("x", (1, 32, 32)), 32)
    with b.named("gain"):
        x = b(ops.MUL, x, b.floats(2))
    with b.named("turn"):
        x = b(ops.Transpose((0, 2, 1)), x)
    with b.named("squash"):
        x = b(ops.Unary(ops.UnaryKind.TANH), b.linear("second", x, 32))
    return b.model(b.linear("last", x, 32))


def test_keep_float_refuses_a_node_that_the_passes_removed_and_names_its_neighbours():
    model = with_plumbing()
    with pytest.raises(pg.Error, match=r'"gain" matches no layer that is left.*such as "first", "second"$'):
        pg.convert(model, quantize="int8", calibration=noise(model), keep_float="gain")


@pytest.mark.parametrize(
    ("scheme", "glob", "words"),
    [
        ("int8", "turn", 'no arithmetic.*"first", "second"$'),
        ("fp16", "squash", 'no weights for fp16.*"second", "last"$'),
    ],
)
def test_keep_float_warns_of_a_node_that_would_not_have_been_rounded(scheme, glob, words):
    model = with_plumbing()
    with pytest.warns(pg.Notice, match=f"keeps no layer in float.*{words}"):
        pg.convert(model, quantize=scheme, calibration=noise(model), keep_float=glob)


@pytest.mark.filterwarnings("error")
def test_keep_float_takes_a_function_where_activations_are_rounded():
    model = with_plumbing()
    result = pg.convert(model, quantize="int8", calibration=noise(model), keep_float="squash")._model
    assert named(result, "squash").output.dtype == "float32"


def test_state_stays_float_and_carries_over():
    b = Network()
    x, state = b.input("x", (1, 32)), b.input("state", (1, 32))
    new = b(ops.ADD, b(ops.MUL, state, b.floats(0.9)), b.linear("in", x, 32))
    entry = Entry("main", b.graph(b.linear("out", new, 32), new), ("x",), ("y",), ("sum",), ("sum",))
    model = Model((entry,), {"sum": constant(np.zeros((1, 32), np.float32))})
    runs = [pg.Interpreter(each) for each in (model, quantized(model, samples=noise(model, 60)))]
    expected, actual = ([run.run(sample)["y"] for sample in noise(model, 10, seed=2)] for run in runs)
    assert sqnr(expected, actual) > 30


def test_an_entry_point_without_samples_is_dynamic_and_is_said_to_be():
    b, other = Network(), Network(1)
    first = b.model(b.linear("first", b.input("x", (4, 64)), 64, RELU))
    second = other.model(other.linear("second", other.input("y", (3, 48)), 64))
    model = Model((first.entry(), replace(second.entry(), name="other")))
    converted = pg.convert(model, quantize="int8", calibration=noise(model))
    assert any("not calibrated" in note and '"second"' in note for note in converted._conversion.notes)
    assert converted._model.entry("other").graph.nodes[0].op.dynamic
    x = noise(second, 1)[0]["y"]
    assert sqnr(run_reference(second, x)[0], pg.Interpreter(converted).run(x, entry="other")["output"]) > 35


def test_memory_does_not_grow_with_the_samples(tmp_path):
    b = Network()
    model = b.model(b(ops.Reduce(ops.ReduceKind.MEAN, (1, 2)), b.conv("layer", b.input("x", (1, 64, 64, 4)), 4)))

    def peak(count):
        np.save(tmp_path / "samples.npy", np.concatenate([sample["x"] for sample in noise(model, count)]))
        tracemalloc.start()
        try:
            pg.convert(model, quantize="int8", calibration=tmp_path / "samples.npy")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(140) - peak(40) < 100 * 64 * 64 * 4 * 4 / 5


def test_a_transformer_whose_layers_all_round_their_outputs_keeps_its_outlier_channels_apart():
    model, unseen = networks.transformer(outliers=True), sentences(8, seed=2)
    smooth, plain = (
        quantized(model, samples=sentences(), without=off, float_accumulators=False)
        for off in ([], [Technique.EQUALIZATION])
    )
    assert all(node.output.dtype is DType.INT8 for node in smooth.graph.nodes if node.op.name == "linear")
    assert fidelity(model, smooth, unseen) > max(fidelity(model, plain, unseen) + 6, 28)


def test_for_an_npu_a_transformer_is_integer_with_a_residual_stream_of_16_bits():
    model = networks.transformer(outliers=True)
    result = quantized(model, samples=sentences(), float_accumulators=False, integer_norms=True)
    made = {(node.op.name, str(node.output.dtype)) for node in result.graph.nodes}
    assert made >= {("add", "int16"), ("attention", "int8"), ("gelu", "int8"), ("gather", "int8")}
    assert {name for name, dtype in made if dtype == "float32"} == {"where", "dequantize"}
    assert (named(result, "down").inputs[0].dtype, named(result, "down").output.dtype) == (DType.INT8, DType.INT16)
    assert fidelity(model, result, sentences(8, seed=2)) > 28
