"""`run` with a picture or a sound for its output, and `compare` on models that count or draw."""

import json
import wave
from pathlib import Path

import numpy as np
from PIL import Image

from pocketgraph.schema import writer
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.meanings import Detections
from pocketgraph.schema.model import Model
from tests.converter.formats.onnx.support import onnx, parse


def detector(boxes, names=("boxes", "scores")):
    b = Builder()
    b.input("image", (1, 3, 20, 20))
    return Model.of(b.graph(b.constant(np.float32(boxes)), b.constant(np.float32([0.9, 0.1]))), names)


def drawn_region(cli, model):
    """On a picture of 200 by 100, of which the model sees the middle."""
    writer.save(model, "detector.pocket")
    Image.new("RGB", (200, 100)).save("wide.png")
    assert "the 1 of 2 boxes" in cli("run detector.pocket wide.png -o boxes.png").err
    return Image.open("boxes.png").getbbox()


def test_boxes_are_drawn_where_they_lie_in_the_picture(cli):
    assert drawn_region(cli, detector([[2, 4, 18, 10], [0, 0, 20, 20]])) == (60, 20, 141, 51)
    fractions = Detections("a", "b", fractions_y_first=True).on(detector([[0.2, 0.1, 0.5, 0.9], [0] * 4], ("a", "b")))
    assert drawn_region(cli, fractions) == (60, 20, 141, 51)
    assert "give one as DATA" in cli.error("run detector.pocket -o none.png")
    assert "boxes and scores" in cli.error("run small.pocket photo.png -o none.png")


def test_a_voice_is_written_as_sound_that_repeats_for_a_seed(cli):
    text = "(float[1,N] x) => (float[1,N] y) { n = RandomUniformLike<high=0.01>(x) y = Add(x, n) }"
    onnx.save(parse(text), "voice.onnx")
    Path("voice.onnx.json").write_text(json.dumps({"audio": {"sample_rate": 8000}}))
    np.save("x.npy", np.float32([[0, 0.5, -2, 2] * 10]))
    assert "the source draws its own numbers" in cli("convert voice.onnx").out
    for name, seed in ("a", 1), ("b", 1), ("c", 2):
        cli(f"run voice.pocket x.npy --seed {seed} -o {name}.wav")
    assert Path("a.wav").read_bytes() == Path("b.wav").read_bytes() != Path("c.wav").read_bytes()
    with wave.open("a.wav") as file:
        assert (file.getframerate(), file.getnchannels()) == (8000, 1)
        np.testing.assert_allclose(np.frombuffer(file.readframes(4), np.int16) / 32767, [0, 0.5, -1, 1], atol=0.01)
    assert "does not say that its output is sound" in cli.error("run small.pocket -o none.wav")
    assert "each runtime draws its own numbers" in cli("compare voice.onnx voice.pocket").out


def test_the_other_commands_take_a_size_from_data(cli):
    text = "(float[6] x) => (float[N] y) { m = Greater(x, zero) c = Compress(x, m) y = Exp(c) }"
    onnx.save(parse(text, zero=np.float32(0)), "kept.onnx")
    cli("convert kept.onnx")
    assert "count0" in cli("inspect kept.pocket --html report.html").out
    assert "No layer departs" in cli("compare kept.onnx kept.pocket --per-layer").out
    assert "exp" in cli("bench kept.pocket --per-layer").out
