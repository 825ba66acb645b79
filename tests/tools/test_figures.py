"""What the commands say of a result is what was measured, with what it was measured on."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.schema import dims, ops, reader, writer
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.graph import constant
from pocketgraph.schema.model import Model
from tests.small_models import floats

CLASSES = (
    "import pocketgraph as pg\nexample_inputs = pg.arange(5000.0).reshape(5, 1000)\nmodel = lambda x: x.argmax(1){}"
)


@pytest.mark.parametrize(
    ("source", "caveat"),
    [
        ("model.py", "one sample is no measure of accuracy"),
        ("small.pocket", "noise is no measure of accuracy"),
        ("model.py --calibration samples.npy", None),
    ],
)
def test_a_weak_figure_says_so_wherever_it_stands(cli, source, caveat):
    line = f"convert {source} --quantize int8-dynamic -o out.pocket"
    assert cli(f"{line} --json").json["caveat"] == caveat
    assert cli("inspect out.pocket --html report.html --json").json["accuracy"]["caveat"] == caveat
    for shown in cli(line).out, cli("inspect out.pocket").out:
        (row,) = (text for text in shown.splitlines() if "signal to noise" in text)
        assert row.endswith(f"({caveat})" if caveat else "calibration")
    assert ("no measure" in Path("report.html").read_text()) == bool(caveat)


def test_so_do_the_repr_and_compare(cli):
    assert "on random inputs (noise is no measure of accuracy)" in repr(pg.convert("small.pocket", quantize="fp16"))
    assert "no measure of accuracy" in cli("compare small.pocket").out
    assert "no measure of accuracy" not in cli("compare small.pocket --inputs samples.npy").out


def test_inspect_names_the_layers_that_add_the_most_noise(cli):
    shares = '{"quiet": 0.01, "loud": 0.7, "third": 0.09, "second": 0.2}'
    writer.save(replace(reader.load("small.pocket"), metadata={"noise_by_layer": shares}), "out.pocket")
    assert '"loud" 70%, "second" 20%, "third" 9%\n' in cli("inspect out.pocket").out
    assert cli("inspect out.pocket --json").json["noise_by_layer"]["quiet"] == 0.01


def test_class_numbers_are_judged_by_agreement(cli):
    Path("right.py").write_text(CLASSES.format(""))
    Path("next.py").write_text(CLASSES.format(" + 1"))
    summary = cli("convert right.py").out
    assert "100% of the elements" in summary
    assert "dB" not in summary
    np.save("late.npy", floats(0, 20, 1000) + np.arange(1000))  # Near class 999, one off is 60 dB.
    assert "dB" not in cli("compare right.py next.py --inputs late.npy --min-sqnr 40", status=1).out
    (row,) = cli("compare right.py next.py --json", status=1).json["comparisons"]
    assert (row["outputs"][0]["agreement"], row["outputs"][0]["sqnr_db"]) == (0, None)


def test_pixels_are_still_judged_by_their_distance(cli):
    script = "import pocketgraph as pg\nexample_inputs = pg.ones(1, 64)\nmodel = lambda x: (x * 9 + {}).to(pg.uint8)"
    Path("a.py").write_text(script.format(128))
    Path("b.py").write_text(script.format(128.5))
    assert "agrees" in cli("compare a.py b.py --min-sqnr 40").out


def test_files_with_the_same_integer_weights_should_be_close(cli):
    cli("convert small.pocket --quantize int8 --calibration samples.npy -o good.pocket")

    def with_less_bias(node):
        if node.name != "head":
            return node
        x, weight, bias = node.inputs
        return replace(node, inputs=(x, weight, constant(bias.elements * 4 // 5, bias.quantization)))

    good = reader.load("good.pocket")
    writer.save(good.transformed(lambda g: replace(g, nodes=tuple(map(with_less_bias, g.nodes)))), "bad.pocket")
    (output,) = cli("compare good.pocket bad.pocket --inputs samples.npy --json").json["comparisons"][0]["outputs"]
    assert 15 < output["sqnr_db"] < 30
    assert (output["verdict"], output["passed"]) == ("doubtful", True)
    assert "same integer weights" in output["reason"]
    assert "agrees" in cli("compare small.pocket good.pocket --inputs samples.npy").out


def test_the_summary_inspect_and_the_interpreter_place_nodes_alike(cli):
    def with_positions(x):
        return x + pg.arange(x.shape[1]).double().sin().float()  # No kernel takes float64.

    pg.convert(with_positions, floats(0, 1, 8), input_shape={"x": "1,n:1..64"}).save("free.pocket")
    placement = pg.Interpreter("free.pocket").placement
    assert set(placement.values()) == {"cpu", "reference"}
    for line in "inspect free.pocket", "convert free.pocket":
        assert {node["name"]: node["delegate"] for node in cli(f"{line} --json").json["nodes"]} == placement
    assert "worked out at load" in cli("convert free.pocket").out


@pytest.mark.parametrize("leading", [(dims.symbol("n"),), (5,), (1, dims.symbol("length"))], ids=str)
def test_labels_are_counted_against_the_classes_alone(leading):
    b = Builder()
    model = Model.of(b.graph(b(ops.Linear(), b.input("x", (*leading, 8)), b.constant(floats(0, 4, 8)))))
    assert pg.Interpreter(pg.convert(model, labels=list("abcd"))).labels == list("abcd")
    with pytest.raises(pg.Error, match="5 labels"):
        pg.convert(model, labels=list("abcde"))
