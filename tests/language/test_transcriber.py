"""Whisper's graph against transformers, sound as users save it, and the walk through a long recording."""

import os
from pathlib import Path

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.language import sound
from pocketgraph.language.transcriber import _Attempt
from tests.hub_models import save_whisper
from tests.support import missing, need, sqnr

LIBRIVOX = Path("/usr/share/pocketsphinx/test/data/librivox")


def tones(seconds, rate=16_000):
    times = np.arange(int(seconds * rate)) / rate
    return (0.3 * np.sin(2 * np.pi * 440 * times) + 0.1 * np.sin(2 * np.pi * 900 * times**2)).astype(np.float32)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    model, features = save_whisper(folder)
    pg.convert(folder).save(folder / "whisper.pocket")
    return folder / "whisper.pocket", model, features


def test_logits_are_those_of_transformers(made):
    torch, (path, model, features), interpreter = need("torch"), made, pg.Interpreter(made[0])
    tokens = np.array([model.config.decoder_start_token_id, 5, 90, 200, 7], np.int32)
    for samples in tones(2)[::-1].copy(), np.pad(tones(1.25), (0, 12_000)):
        heard = features(samples, sampling_rate=16_000, return_tensors="pt").input_features
        with torch.no_grad():
            expected = model(heard, decoder_input_ids=torch.tensor(tokens[None]).long()).logits[0].numpy()
        first = interpreter.run(samples)["log_probabilities"]
        assert sqnr(expected[0], first + np.logaddexp.reduce(expected[0])) > 55
        assert sqnr(expected[3], interpreter.run(tokens[1:4], entry="next")["logits"]) > 55
        assert sqnr(expected[4], interpreter.run(tokens[4:], entry="next")["logits"]) > 55
    quantized = pg.Interpreter(pg.convert(path.parent, quantize="int8-dynamic"))
    assert sqnr(expected[0], quantized.run(samples)["log_probabilities"] + np.logaddexp.reduce(expected[0])) > 25


@pytest.mark.parametrize(
    ("name", "rate", "channels", "subtype"),
    [
        ("a.wav", 16_000, 1, "PCM_16"),
        ("a.wav", 44_100, 2, "PCM_24"),
        ("a.flac", 8_000, 3, None),
        ("a.wav", 96_000, 1, "FLOAT"),
    ],
)
def test_any_rate_and_channels_give_the_same_samples(tmp_path, name, rate, channels, subtype):
    need("soxr")
    gains = np.linspace(0.5, 1.5, channels) if channels > 1 else [1]
    need("soundfile").write(tmp_path / name, np.outer(tones(1.6, rate), gains), rate, subtype)
    assert sqnr(tones(1.6)[500:-500], np.concatenate(list(sound.blocks(tmp_path / name)))[500:-500]) > 60


def test_a_window_starts_where_the_last_whole_sentence_ended(made, monkeypatch):
    transcriber, starts = pg.Transcriber(made[0]), []
    zero, (a, b, c) = transcriber._settings.no_timestamps + 1, (transcriber._tokenizer.encode(x)[0] for x in "abc")
    scripts = iter([[zero, a, zero + 60, zero + 60, b], [], [zero, b, zero + 10, zero + 10, c, zero + 30]])
    run = transcriber._interpreter.run
    monkeypatch.setattr(transcriber._interpreter, "run", lambda window: starts.append(window[0]) or run(window))
    monkeypatch.setattr(transcriber, "_best_attempt", lambda *_: _Attempt(next(scripts), "", 0))
    monkeypatch.setattr("pocketgraph.language.transcriber._loud_seconds", lambda *_: 0)
    assert transcriber.transcribe(np.arange(64_000) / 160_000) == "abc"
    np.testing.assert_allclose(starts, [0, 0.12, 0.32], atol=1e-6)


def test_a_loud_stretch_with_too_few_words_is_heard_again(made, monkeypatch):
    transcriber = pg.Transcriber(made[0])
    zero, encode = transcriber._settings.no_timestamps + 1, transcriber._tokenizer.encode
    attempts = [_Attempt([zero, *encode(text), zero + 100], text, 0) for text in ("a", "b a", "a")]
    monkeypatch.setattr(transcriber, "_best_attempt", lambda *_: attempts.pop(0))
    assert transcriber.transcribe(tones(2)) == "b a"
    assert transcriber.transcribe(np.pad(tones(1), (0, 16_000))) == "a"


def test_a_close_call_goes_the_way_that_ends_likelier(made, monkeypatch):
    transcriber = pg.Transcriber(made[0])
    end, (a, b, c, d) = transcriber._settings.end, (transcriber._tokenizer.encode(x)[0] for x in "abcd")
    chances = {(): {a: 0.5, b: 0.4}, (a,): {c: 0.3}, (b,): {d: 0.9}}

    def allowed(logits, tokens):
        logits[:] = -np.inf
        for token, chance in chances.get(tuple(tokens), {end: 1}).items():
            logits[token] = np.log(chance)
        return logits

    monkeypatch.setattr(transcriber, "_allowed", allowed)
    assert transcriber.transcribe(tones(1)) == "bd"


def test_run_prints_a_transcript(cli, made):
    need("soxr")
    need("soundfile").write("speech.wav", tones(3), 16_000, "FLOAT")
    expected = pg.Transcriber(made[0]).transcribe(tones(3), language="de")
    assert cli(f"run {made[0]} --language de speech.wav --json").json["samples"][0]["text"] == expected != ""
    assert 'no language "xx"' in cli.error(f"run {made[0]} speech.wav --language xx")
    assert "cannot be read as sound" in cli.error(f"run {made[0]} photo.png")
    assert "cannot read" in cli.error(f"run {made[0]} absent.wav")
    assert "--language is for" in cli.error("run small.pocket photo.png --language en")


def test_silence_has_no_words_and_other_arrays_are_refused(made):
    transcriber = pg.Transcriber(made[0])
    assert transcriber.transcribe(np.zeros(70_000)) == transcriber.transcribe(np.zeros(0)) == ""
    for samples in np.zeros((2, 100)), np.zeros(100, np.int16), tones(1) * 32768, np.full(9, np.nan):
        with pytest.raises(pg.Error, match="the sound"):
            transcriber.transcribe(samples)


def test_whisper_tiny_hears_a_sentence():
    if not (os.environ.get("POCKETGRAPH_TEST_ALL") and LIBRIVOX.is_dir()):
        missing("it needs POCKETGRAPH_TEST_ALL, the hub and Debian's pocketsphinx-testdata")
    transcriber = pg.Transcriber(pg.convert("hf:openai/whisper-tiny", quantize="int8-dynamic"))
    assert "might even have been made" in transcriber.transcribe(next(LIBRIVOX.glob("*0930.wav"))).lower()
