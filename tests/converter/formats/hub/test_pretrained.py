"""Models that go through transformers."""

import numpy as np
import pytest
from PIL import Image

import pocketgraph as pg
from tests.hub_models import change_json, decoder, logits, seeded
from tests.support import need, sqnr

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "river", "bridge", "##s", "."]


def test_a_text_classifier_takes_sentences_of_any_length(cli, tmp_path):
    torch, transformers = need("torch"), need("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 20}
    config = transformers.BertConfig(vocab_size=10, max_position_embeddings=12, id2label={0: "no", 1: "yes"}, **sizes)
    (model := seeded(transformers.AutoModelForSequenceClassification, config)).save_pretrained("bert")
    (tmp_path / "bert/vocab.txt").write_text("\n".join(WORDS))
    cli("convert bert")
    result = cli("run bert.pocket --json --text", "The Bridges.", "--text", "river " * 30)
    for sample, tokens in zip(result.json["samples"], ([2, 5, 7, 8, 9, 3], [2, *[6] * 10, 3]), strict=True):
        with torch.no_grad():
            expected = model(torch.tensor([tokens])).logits[0]
        assert sqnr(expected, sample["outputs"][0]["values"]) > 80
        assert sample["outputs"][0]["top"][0]["label"] == config.id2label[int(expected.argmax())]
    assert "cut to the 12 tokens" in result.err
    assert "no tokenizer" in cli.error("run small.pocket --text Hello")

    (tmp_path / "bert/evil.py").write_text("open('ran', 'w')")
    change_json(tmp_path / "bert/config.json", model_type="own", auto_map={"AutoConfig": "evil.Config"})
    assert "never run" in cli.error("convert bert")
    assert not (tmp_path / "ran").exists()


def test_a_picture_classifier_keeps_its_steps_and_labels(cli, tmp_path):
    torch, transformers = need("torch"), need("transformers")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], id2label={0: "ant", 1: "bee"})
    (model := seeded(transformers.AutoModelForImageClassification, config)).save_pretrained("net")
    (tmp_path / "net/preprocessor_config.json").write_text(
        '{"image_processor_type": "ConvNextImageProcessor", "size": 56, "crop_pct": 0.875, "resample": 3,'
        '"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}'
    )
    assert "warning" not in cli("convert net").err
    (picture := Image.open("photo.png").resize((120, 80))).save("wide.png")
    pixels = transformers.AutoImageProcessor.from_pretrained("net")(picture, return_tensors="pt").pixel_values
    interpreter = pg.Interpreter("net.pocket")
    assert sqnr(pixels, interpreter.prepare("wide.png")) > 40
    with torch.no_grad():
        assert sqnr(model(pixels).logits, interpreter.run(pixels.numpy())["logits"]) > 80
    assert interpreter.labels == ["ant", "bee"]


def test_a_family_that_generates_and_is_not_ours_is_refused(cli):
    decoder("gemma").save_pretrained("gemma")
    assert "pocketgraph converts llama" in cli.error("convert gemma")


@pytest.mark.filterwarnings("ignore:.*tokenizer:pocketgraph.schema.errors.Notice")
def test_a_live_language_model_gets_our_cache():
    model, tokens = decoder("qwen3", head_dim=8), np.arange(20)
    generator = pg.TextGenerator(pg.convert(model, context=32))
    assert sqnr(logits(model, tokens), generator.feed(tokens, all_logits=True)) > 55
    with pytest.raises(pg.Error, match="leave out example_inputs"):
        pg.convert(model, (tokens[None],))
