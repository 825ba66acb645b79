import json

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.converter.quantize.int4 import rounding
from pocketgraph.schema import ops, reader, writer
from pocketgraph.schema.graph import constant
from pocketgraph.schema.types import DType
from pocketgraph.tools import cli
from tests import hub_models
from tests.support import sqnr


def correlated(count, width=64, seed=0):
    """Most of their energy lies in a few directions, as that of real activations does."""
    mixing = np.random.default_rng(9).normal(size=(width, width)) * 0.85 ** np.arange(width)[:, None]
    return (np.random.default_rng(seed).normal(size=(count, width)) @ mixing).astype(np.float32)


def network():
    pg.manual_seed(0)
    layers = [pg.nn.Linear(64, 96), pg.nn.ReLU(), pg.nn.Linear(96, 50), pg.nn.Linear(50, 64), pg.nn.Linear(64, 40)]
    return pg.nn.Sequential(*layers).eval()


def weights_of(path):
    return [node.inputs[1] for node in reader.load(path).graph.nodes if isinstance(node.op, ops.Linear)]


@pytest.mark.parametrize(("dtype", "decibels"), [(DType.INT4, 21), (DType.INT8, 44)])
def test_rounding_to_nearest(dtype, decibels):
    """An even grid of 16 levels over 32 normal numbers keeps about 22 dB, and each further bit 6 more."""
    weight = np.random.default_rng(0).normal(size=(50, 128)).astype(np.float32)
    weight[0], weight[1, :32], weight[2] = 0, 1.5, weight[2] * 1e-9
    found = rounding.nearest(constant(weight), dtype).real
    assert sqnr(weight, found) > decibels
    assert not found[0].any()
    np.testing.assert_allclose(found[1, :32], 1.5, rtol=0.05)


def test_feedback_lowers_the_error_of_the_products():
    weight, x = np.random.default_rng(0).normal(size=(30, 160)).astype(np.float32), correlated(999, 160)
    moments = x.T @ x + 100 * np.eye(160)
    feedback, unseen = rounding.Feedback(moments), correlated(200, 160, seed=1)
    np.testing.assert_allclose(feedback.inverse @ moments, np.eye(160), atol=2e-3)
    plain, fitted = (
        rounding.nearest(constant(weight), DType.INT4),
        rounding.compensated("", weight, DType.INT4, feedback),
    )
    assert sqnr(unseen @ weight.T, unseen @ fitted.real.T) > sqnr(unseen @ weight.T, unseen @ plain.real.T) + 6


def test_samples_improve_a_network(tmp_path):
    module, x, scores = network(), correlated(50, seed=1), []
    for samples in None, list(correlated(800).reshape(16, 50, 64)):
        pg.convert(module, x, quantize="int4-dynamic", calibration=samples).save(tmp_path / "m.pocket")
        (found,) = pg.Interpreter(tmp_path / "m.pocket", ["cpu"]).run(x).values()
        scores.append(sqnr(module(pg.tensor(x)).detach().numpy(), found))
    assert scores[1] > scores[0] + 3 > 18
    stored = [(weight.dtype, weight.quantization.block_size) for weight in weights_of(tmp_path / "m.pocket")]
    assert stored == [(DType.INT4, 32), (DType.INT4, 32), (DType.INT8, 0), (DType.INT8, 32)]


def test_compact_scales_take_two_and_a_half_bytes_a_block(tmp_path):
    pg.manual_seed(0)
    module = pg.nn.Sequential(pg.nn.Linear(512, 512, bias=False), pg.nn.Tanh()).eval()
    pg.convert(module, np.ones((1, 512), np.float32), quantize="int4-dynamic").save(path := tmp_path / "m.pocket")
    assert 0 < path.stat().st_size - 512 * 512 / 32 * 18.5 < 2500
    (weight,) = weights_of(path)
    assert sqnr(module[0].weight.detach().numpy(), weight.real) > 21
    assert reader.parse(writer.serialize(reader.load(path))).graph.nodes[0].inputs[1].type == weight.type


def test_keep_float(tmp_path):
    pg.convert(network(), correlated(2), quantize="int4-dynamic", keep_float="0").save(tmp_path / "m.pocket")
    assert [weight.dtype for weight in weights_of(tmp_path / "m.pocket")][:2] == [DType.FLOAT32, DType.INT4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": "tflite"}, "use --quantize int4"),
        ({"keep_float": "nothing"}, "matches no layer"),
        ({"min_sqnr": 30}, "--min-sqnr cannot"),
        ({"io_type": "int8"}, "needs --quantize int8"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(pg.Error, match=message):
        pg.convert(network(), correlated(2), quantize="int4-dynamic", **options)


def log_softmax(x):
    return x - np.logaddexp.reduce(x, -1, keepdims=True)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_language_model_calibrates_on_its_own_text(family, tmp_path, capsys):
    sizes = {"hidden_size": 64, "intermediate_size": 96} if family == "llama" else {"n_embd": 64}
    source, path = hub_models.decoder(family, tie_word_embeddings=True, **sizes), tmp_path / "m.pocket"
    source.save_pretrained(tmp_path / "model")
    assert cli.main(["convert", str(tmp_path / "model"), "--quantize", "int4", "-o", str(path), "--json"]) == 0
    printed = capsys.readouterr()
    summary = json.loads(printed.out)
    assert summary["quantize"] == "int4-dynamic"
    assert "int4 is int4-dynamic" in printed.err

    tokens = np.random.default_rng(0).integers(400, size=96, dtype=np.int32)
    interpreter = pg.Interpreter(path, ["cpu"])
    expected = log_softmax(hub_models.logits(source, tokens))
    found = log_softmax(interpreter.run(tokens, entry="all_logits")["logits"])
    divergence = (np.exp(expected) * (expected - found)).sum(-1).mean()
    assert divergence < 0.1
    assert summary["kl_divergence"] == pytest.approx(divergence, rel=0.5)
    assert 0.5 < summary["same_top_token"] < 1

    (table,) = {value for entry in reader.load(path).entries for value in entry.graph.constants() if 400 in value.shape}
    assert table.dtype is DType.INT8


@pytest.mark.parametrize("scheme", ["int4", "int4-dynamic", "int8-dynamic"])
def test_its_file_can_be_quantized_again(scheme, tmp_path):
    x = correlated(20)
    pg.convert(network(), x, quantize="int4-dynamic").save(tmp_path / "m.pocket")
    before = pg.Interpreter(tmp_path / "m.pocket").run(x)["output"]
    assert sqnr(before, pg.Interpreter(pg.convert(tmp_path / "m.pocket", quantize=scheme)).run(x)["output"]) > 20
