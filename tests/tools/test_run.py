from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pocketgraph.schema import ops, writer
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.model import Model
from tests.small_models import classifier, counter
from tests.support import run_reference


def test_a_picture_gets_the_stored_steps_and_labels(cli):
    pixels = np.asarray(Image.open("photo.png"), np.float32).transpose(2, 0, 1)[None]
    scores = np.exp(run_reference(classifier(), (pixels / 255 - 0.5) / 0.25)[0][0])
    best = cli("run small.pocket photo.png").out.splitlines()[1].split()
    assert best == [f"{scores.max() / scores.sum():.1%}", classifier().labels[scores.argmax()]]


def test_outputs_are_saved_stacked_as_the_samples_were(cli):
    printed = cli("run small.pocket samples.npy -o out.npz --json --threads 2").json["samples"]
    saved = np.load("out.npz")["scores"]
    np.testing.assert_allclose(saved, run_reference(classifier(40), np.load("samples.npy"))[0], atol=1e-5)
    np.testing.assert_array_equal(saved, [sample["outputs"][0]["values"] for sample in printed])


def test_inputs_may_be_given_by_name(cli):
    b = Builder()
    writer.save(Model.of(b.graph(b(ops.SUB, b.input("a", (2,)), b.input("b", (2,))))), "sub.pocket")
    np.save("a.npy", [5.0, 7.0])
    np.save("b.npy", [1.0, 2.0])
    assert "4, 5" in cli("run sub.pocket b=b.npy a=a.npy").out
    assert 'input "b" is missing' in cli.error("run sub.pocket a=a.npy")


def test_state_carries_from_sample_to_sample(cli):
    writer.save(counter(), "counter.pocket")
    np.save("x.npy", np.ones((3, 2)))
    cli("run counter.pocket x.npy -o out.npz")
    assert np.load("out.npz")["sum"].tolist() == [[11, 21], [12, 22], [13, 23]]
    assert "20, 40" in cli("run counter.pocket --entry read").out


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("absent.pocket photo.png", '"absent.pocket"'),
        ("model.py photo.png", "pocketgraph convert"),
        ("small.pocket absent.jpg", '"absent.jpg" does not exist'),
        ("small.pocket model.py", '"model.py": it cannot be read as a picture'),
        ("small.pocket picture=photo.png", 'no input "picture"'),
        ("small.pocket photo.png --delegate dsp", '"dsp"'),
        ("small.pocket photo.png --threads 0", "--threads"),
        ("small.pocket photo.png -o small.pocket", "it is the source"),
        ("small.pocket photo.png -o absent/out.npz", "cannot write"),
    ],
)
def test_bad_input_is_one_line(cli, line, words):
    assert words in cli.error(f"run {line}")


@pytest.mark.parametrize(
    "line",
    [
        "run m.pocket photo.png",
        "run m.pocket wrong=photo.png",
        "inspect m.pocket",
        "inspect m.pocket --graph",
        "compare m.pocket --per-layer",
        "bench m.pocket --per-layer",
        "convert m.pocket --input-shape wrong=1",
    ],
)
def test_text_from_a_model_cannot_drive_the_terminal(cli, line):
    name, model = "\x1b]0;title\a[bold red]x\x9b2J\u202e", classifier()
    graph = replace(model.graph, nodes=tuple(replace(n, name=f"{name}{i}") for i, n in enumerate(model.graph.nodes)))
    entry = replace(model.entry(), graph=graph, input_names=(name,), output_names=(name,))
    writer.save(replace(model, entries=(entry,), labels=(name,) * 4), Path("m.pocket"))
    result = cli(line, status=2 if "wrong" in line else 0)
    assert r"\x1b]0;title\x07[bold red]x" in result.out + result.err
    assert not set("\x1b\a\x9b\u202e") & set(result.out + result.err)
