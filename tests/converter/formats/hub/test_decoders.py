"""Each family against transformers, and what is refused."""

import shutil

import numpy as np
import pytest

import pocketgraph as pg
from tests.hub_models import change_json, decoder, logits
from tests.support import need, sqnr

pytestmark = pytest.mark.filterwarnings("ignore:.*tokenizer:pocketgraph.schema.errors.Notice")

TOKENS = np.random.default_rng(0).integers(0, 400, 80, np.int32)


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 3.0, **settings}}


TRAINED = {"original_max_position_embeddings": 32}
FAMILIES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 16, **rope("linear")}),
    "llama 3": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **TRAINED)),
    "mistral": ("mistral", {"hidden_act": "gelu_pytorch_tanh", **rope("dynamic")}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True, **rope("yarn", beta_fast=4.0, **TRAINED)}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "gpt2": ("gpt2", {}),
    "gpt2 untied": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 40, "tie_word_embeddings": False}),
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    decoder().save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return folder


@pytest.fixture
def folder(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "Tiny-0.1B")


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_are_those_of_transformers(name, tmp_path):
    family, settings = FAMILIES[name]
    (model := decoder(family, **settings)).save_pretrained(tmp_path)
    expected, interpreter = logits(model, TOKENS), pg.Interpreter(pg.convert(tmp_path))
    assert sqnr(expected, interpreter.run(TOKENS, entry="all_logits")["logits"]) > 55
    assert interpreter.run(np.int32(30), entry="rewind")["kept"] == 30
    for start, stop in (30, 62), (62, 63), (63, 64), (64, 65), (65, 80):
        assert sqnr(expected[stop - 1], interpreter.run(TOKENS[start:stop])["logits"]) > 55


def test_shards_of_bfloat16_with_the_older_settings_for_rotation(tmp_path):
    model = decoder(**rope("linear"))
    frequencies = model.model.rotary_emb.inv_freq.clone()
    model.to(need("torch").bfloat16).save_pretrained(tmp_path, max_shard_size="20KB")
    model.float().model.rotary_emb.inv_freq.copy_(frequencies)
    older = {"rope_parameters": None, "rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 3}}
    change_json(tmp_path / "config.json", **older)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    actual = pg.Interpreter(pg.convert(tmp_path)).run(TOKENS, entry="all_logits")["logits"]
    assert sqnr(logits(model, TOKENS), actual) > 55


def test_a_call_past_the_context_fails_and_changes_nothing(cli, folder):
    cli("convert Tiny-0.1B --context 20")
    interpreter = pg.Interpreter("Tiny-0.1B.pocket")
    interpreter.run(TOKENS[:15])
    with pytest.raises(pg.Error, match="out of range"):
        interpreter.run(TOKENS[:6])
    assert sqnr(logits(decoder(), TOKENS[:20])[-1], interpreter.run(TOKENS[15:20])["logits"]) > 55
    assert "at most 96 tokens" in cli.error("convert Tiny-0.1B --context 97")
    assert "leave it out" in cli.error("convert model.py --context 97")


def test_a_target_with_no_cache_is_refused(cli, folder):
    assert "leave out --to" in cli.error("convert Tiny-0.1B --to tflite")
    for flags in "int8 --device phone", "int8 --calibration samples.npy", "int16x8":
        assert "int8-dynamic or int4" in cli.error(f"convert Tiny-0.1B --quantize {flags}")
    assert cli("convert Tiny-0.1B --quantize int8 --json").json["quantize"] == "int8-dynamic"


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"sliding_window": 16}, '"sliding_window" to 16.*--context 16'),
        ({"hidden_act": "relu2"}, '"hidden_act" to "relu2"'),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "rope_scaling.rope_type"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2, "mscale": 2}}, "rope_scaling.mscale"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"logit_softcapping": 30}, "logit_softcapping"),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ({"hidden_size": "32"}, "hidden_size"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"intermediate_size": 64}, r"gate_proj.weight\" has shape \(48, 32\)"),
        ({"num_hidden_layers": 1}, "no place for the weights"),
        ({"num_hidden_layers": 10**9}, 'lack "model.layers.2'),
    ],
)
def test_a_setting_is_honoured_or_refused(folder, changes, named):
    change_json(folder / "config.json", **changes)
    with pytest.raises(pg.Error, match=named):
        pg.convert(folder)


def test_damaged_files_are_named(cli, folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-5])
    assert "not a whole safetensors file" in cli.error("convert Tiny-0.1B")
    weights.rename(folder / "pytorch_model.bin")
    assert "pickled weights" in cli.error("convert Tiny-0.1B")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other.safetensors"}}')
    assert "outside its folder" in cli.error("convert Tiny-0.1B")
    (folder / "config.json").write_text("{")
    assert "config.json is not valid JSON" in cli.error("convert Tiny-0.1B")
