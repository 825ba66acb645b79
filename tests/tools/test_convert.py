import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.schema import dims, ops, reader, writer
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.model import Model
from tests.commands import SCRIPT
from tests.small_models import classifier, counter, floats
from tests.support import need, sqnr


def source_outputs(x):
    with pg.no_grad():
        return runpy.run_path("model.py")["model"](pg.tensor(x)).numpy()


def run(path, x):
    return next(iter(pg.Interpreter(path).run(x).values()))


def folder():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_the_main_command_as_it_is_typed(cli):
    command = [Path(sys.executable).with_name("convert"), "model", "--to", "flatbuf", "--quantize", "int8"]
    before, done = folder(), subprocess.run(command, capture_output=True, text=True, check=True)
    assert 'reading "model.py"' in done.stderr
    assert "int8 is int8-dynamic; for full-integer, give --calibration" in done.stderr
    assert done.stdout.startswith("Wrote model.pocket")
    assert all(word in done.stdout for word in ("before", "after", "arena", "dB", "the example inputs"))
    assert folder().keys() - before.keys() == {Path("model.pocket")}
    assert before.items() <= folder().items()
    assert sqnr(source_outputs(x := floats(1, 1, 3, 8, 8)), run("model.pocket", x)) > 25


@pytest.mark.parametrize(
    ("scheme", "least"),
    [("none", 100), ("fp16", 50), ("int16x8", 35), ("int8", 25), ("int8-dynamic", 30), ("int4", 12)],
)
def test_each_scheme_follows_the_source_and_says_how_well(cli, scheme, least):
    summary = cli(f"convert model.py --quantize {scheme} --calibration samples.npy --json").json
    held_out = floats(1, 16, 1, 3, 8, 8).clip(-2, 2)
    measured = np.mean([min(sqnr(source_outputs(x), run("model.pocket", x)), 100) for x in held_out])
    assert measured >= least
    assert min(summary["sqnr_db"], 100) == pytest.approx(measured, abs=4)
    assert summary["size_bytes"] == Path("model.pocket").stat().st_size
    assert summary["ops_after"] < summary["ops_before"]


def test_the_python_call_writes_what_the_command_writes(cli):
    cli("convert small.pocket --quantize int8 --calibration samples.npy -o command.pocket")
    converted = pg.convert("small.pocket", quantize="int8", calibration=np.load("samples.npy"))
    converted.save("call.pocket")
    assert Path("call.pocket").read_bytes() == Path("command.pocket").read_bytes()
    np.testing.assert_array_equal(run(converted, x := floats(1, 1, 3, 8, 8)), run("call.pocket", x))


def test_a_symbol_in_the_input_shape_frees_that_size(cli):
    name = cli("inspect model.py --json").json["inputs"][0]["name"]
    cli(f"convert model.py --input-shape {name}=n:1..4,3,8,8")
    assert sqnr(source_outputs(x := floats(1, 3, 3, 8, 8)), run("model.pocket", x)) > 100


def test_channels_last_changes_the_input_but_not_the_samples(cli):
    cli("convert model.py --channels-last --quantize int8 --calibration samples.npy")
    x = floats(1, 1, 3, 8, 8)
    assert sqnr(source_outputs(x), run("model.pocket", x.transpose(0, 2, 3, 1))) > 20
    assert "transpose" not in {node["op"] for node in cli("inspect model.pocket --json").json["nodes"]}


def test_a_pass_can_be_switched_off(cli):
    assert "batch_norm" in {
        n["op"] for n in cli("convert model.py --disable-pass fold_batch_norm --json").json["nodes"]
    }


def test_labels_may_be_typed_anywhere_in_any_script(cli):
    Path("mes étiquettes.txt").write_bytes("\ufeffété\r\n\r\n 猫 \r\nكلب\r\na b\r\n\r\n".encode())
    cli("convert model.py --mean 0.4,0.5,0.6 --resize 9 -o", "le modèle.pocket", "--labels", "mes étiquettes.txt")
    model = reader.load("le modèle.pocket")
    assert model.labels == ("été", "猫", "كلب", "a b")
    assert (model.preprocessing.mean, model.preprocessing.std, model.preprocessing.resize) == (
        (0.4, 0.5, 0.6),
        (0.25,),
        9,
    )


def test_the_default_output_never_replaces_the_source(cli):
    before = folder()
    assert cli("convert small.pocket --json").json["output"] == "small.converted.pocket"
    assert before.items() <= folder().items()


def test_a_target_of_fixed_sizes_takes_batch_one(cli):
    writer.save(classifier(dims.symbol("batch")), "free.pocket")
    summary = cli("convert free.pocket --quantize int8 --calibration samples.npy --device microcontroller --json").json
    assert summary["inputs"][0]["shape"] == [1, 3, 8, 8]
    assert "npu" in {node["delegate"] for node in summary["nodes"]}


def test_a_budget_that_cannot_be_met_is_status_1_and_no_file(cli):
    assert "--min-sqnr" in cli("convert model --quantize fp16 --calibration samples.npy --min-sqnr 300", status=1).err
    assert not Path("model.pocket").exists()


def test_an_export_is_tried_in_its_own_runtime(cli, monkeypatch):
    need("ai_edge_litert")
    assert cli("convert small.pocket --to tflite --json").json["export"]["sqnr_db"] > 100
    from pocketgraph.converter.formats.tflite import writer as tflite

    export = tflite.export
    monkeypatch.setattr(tflite, "export", lambda model: export(model).replace(floats(3, 4).tobytes(), bytes(16)))
    assert "WARNING: LiteRT" in cli("convert small.pocket --to tflite").err


def test_code_that_does_not_repeat_itself_is_warned_of(cli):
    Path("counting.py").write_text(
        "import itertools, numpy\ncalls = itertools.count(1)\nmodel = lambda x: x * next(calls)\n"
        "example_inputs = (numpy.arange(4, dtype='float32'),)"
    )
    assert "WARNING: output" in cli("convert counting.py").err


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("absent", 'no model "absent"'),
        ("absent.onnx", '"absent.onnx" does not exist'),
        ("photo.png", "not a kind of model"),
        ("cut.pocket", '"cut.pocket": it is cut short'),
        ("broken.py", '"broken.py": line 2: ZeroDivisionError'),
        ("unfinished.py", '"unfinished.py": line 1'),
        ("model.py:other", 'defines no "other"'),
        ("model --to flat", "choose from flatbuf, tflite"),
        ("model --quantize int7", "choose from none, int8"),
        ("model --to c --target sse", "choose from portable, avx2"),
        ("model --target neon", "--target is for --to c"),
        ("model --quantise int8", "unrecognized arguments"),
        ("model --quantize int8 --calibration empty", "no samples in empty"),
        ("model --quantize int8 --calibration nan.npy", '"nan.npy"'),
        ("model --quantize int8 --calibration last.npy", "transpose it"),
        ("model --quantize int8 --device phone", "--calibration"),
        ("model --quantize int8 --calibration samples.npy --keep-float nothing*", "nothing*"),
        ("model --io-type uint8", "needs --quantize int8"),
        ("model --device tablet", "tablet"),
        ("model --place nothing=gpu", "matches no node"),
        ("model --input-shape nothing=1,3,8,8", '"nothing"'),
        ("model --input-shape 1,3,8,8", "has no '='"),
        ("small.pocket --input-shape image=1,3,-8,8", '"-8" in --input-shape'),
        ("model --disable-pass nothing", '"nothing"'),
        ("model --mean 124,116,104", "write --mean 0.4863"),
        ("model --std 0", "above zero"),
        ("model --labels broken.py", "2 labels"),
        ("model -o absent/model.pocket", 'no folder "absent"'),
        ("model -o empty", "it is a folder"),
        ("model -o model.py", "it is the source"),
        ("model -o model.tflite", "--to tflite"),
    ],
)
def test_bad_input_is_one_line_and_changes_nothing(cli, line, words):
    Path("empty").mkdir()
    Path("model.pocket").write_text("an earlier result")
    Path("cut.pocket").write_bytes(Path("small.pocket").read_bytes()[:-100])
    Path("broken.py").write_text("x = 1\nx / 0\n")
    Path("unfinished.py").write_text("model = (\n")
    np.save("nan.npy", np.full((4, 3, 8, 8), np.nan))
    np.save("last.npy", floats(0, 4, 8, 8, 3))
    before = folder()
    assert words in cli.error(f"convert {line}")
    assert folder() == before


def test_no_file_that_was_read_is_written_over(cli):
    Path("names.txt").write_text("a\nb\nc\nd\n")
    Path("chip.toml").write_text('base = "host"')
    before, flags = folder(), "--calibration samples.npy --labels names.txt --device chip.toml"
    for name in "samples.npy", "names.txt", "chip.toml":
        assert "it is the source" in cli.error(f"convert model.py {flags} -o {name}")
    with pytest.raises(pg.Error, match="it is the source"):
        pg.convert("model.py", calibration=Path("samples.npy")).save("samples.npy")
    assert folder() == before


@pytest.mark.parametrize(
    "keywords",
    [
        {"device": None},
        {"quantize": "fp16", "min_sqnr": "30"},
        {"quantize": "fp16", "keep_float": 3},
        {"input_shape": (1, 3, 8, 8)},
        {"input_shape": {"image": (None, 3, None, None)}},
        {"place": "conv1=cpu", "to": "c"},
    ],
)
def test_a_keyword_that_cannot_be_followed_is_an_error(keywords):
    with pytest.raises(pg.Error, match="--"):
        pg.convert(classifier(), **keywords)


def test_a_float64_array_is_an_example_for_a_float32_module():
    layer, x = pg.nn.Linear(3, 2).eval(), np.random.default_rng(0).standard_normal((1, 3))
    assert sqnr(x @ layer.weight.numpy().T + layer.bias.numpy(), run(pg.convert(layer, x), x)) > 100
    assert pg.Interpreter(pg.convert(pg.sin, x)).inputs[0].dtype == np.float32


def test_a_pytorch_function_is_sent_to_a_module():
    torch = need("torch")
    with pytest.raises(pg.Error, match="put PyTorch code in a Module"):
        pg.convert(lambda x: torch.relu(x), torch.ones(2))


def test_labels_that_come_with_calibration_samples_are_passed_over(cli):
    x = np.load("samples.npy")
    dataset = pg.utils.data.TensorDataset(pg.tensor(x), pg.arange(len(x)))
    results = [
        run(pg.convert("small.pocket", quantize="int8", calibration=data), x[:1])
        for data in (x, [(sample, 3) for sample in x], pg.utils.data.DataLoader(dataset, 8))
    ]
    assert all(np.array_equal(results[0], result) for result in results[1:])


def test_a_size_that_the_source_cannot_take_is_blamed_on_the_flag(cli):
    assert "--input-shape" in cli.error("convert model.py --input-shape input=1,3,12,12")


@pytest.mark.filterwarnings("ignore::pocketgraph.schema.errors.Notice")
@pytest.mark.parametrize(("spread", "keywords"), [(1, {}), (1, {"effort": "best"}), (1, {"min_sqnr": 42}), (50, {})])
def test_a_convolution_whose_padding_follows_a_free_size_is_quantized(spread, keywords):
    b, height = Builder(), dims.symbol("height", 3, 32)
    same = ops.Conv(strides=(2, 2), padding=(height % 2, 1, 0, 1))
    source = Model.of(b.graph(b(same, b.input("x", (1, height, 6, 3)), b.constant(floats(1, 4, 3, 3, 3)))))
    model = pg.convert(source, quantize="int8", calibration=spread * abs(floats(0, 16, 7, 6, 3)), **keywords)
    other = spread * abs(floats(2, 1, 10, 6, 3))
    assert sqnr(run(source, other), run(model, other)) > 25


@pytest.mark.parametrize(
    ("model", "examples", "cause"),
    [
        ("pg.nn.ReLU", "pg.ones(2)", "is a class"),
        ("pg.sin", "[[1.0, 2.0]]", "holds no tensor"),
        ("pg.sin", "(1, 3)", "holds no tensor"),
        ("pg.sin", "lambda: pg.ones(2)", "holds no tensor"),
    ],
)
def test_a_script_that_offers_the_wrong_kind_of_thing_is_told_so(cli, model, examples, cause):
    Path("odd.py").write_text(f"import pocketgraph as pg\nmodel = {model}\nexample_inputs = {examples}")
    assert cause in cli.error("convert odd.py")


def test_a_script_does_not_see_the_flags_of_the_command(cli, monkeypatch):
    monkeypatch.setattr(sys, "argv", argv := ["convert", "flags.py", "--json"])
    Path("flags.py").write_text("import argparse\nargparse.ArgumentParser().parse_args()\n" + SCRIPT)
    cli("convert flags.py --json")
    assert sys.argv is argv


def test_a_pin_that_cannot_hold_is_reported_once_as_it_was_typed(cli):
    notes = cli("convert model.py --quantize int8 --calibration samples.npy --device phone --place *=npu").err
    assert notes.count("despite --place") == notes.count("despite --place *=npu,") == 1


@pytest.mark.parametrize("text", ["{", "[1]", '{"initial": {"x": "a"}}', '{"initial": {"total": [1, 2, 3]}}'])
def test_damaged_metadata_of_an_onnx_export_is_an_error_only_if_it_is_the_state(cli, text):
    onnx = need("onnx")
    writer.save(counter(), "counter.pocket")
    cli("convert counter.pocket --to onnx")
    proto = onnx.load("counter.onnx")
    for key, status, message in ("states", 2, "does not fit its graph"), ("preprocessing", 0, "cannot be read"):
        onnx.helper.set_model_props(proto, {f"pocketgraph.{key}": text})
        onnx.save(proto, "damaged.onnx")
        assert message in cli("convert damaged.onnx", status=status).err


def test_sigterm_while_writing_leaves_nothing(cli, monkeypatch):
    before = set(Path().iterdir())
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(signal.SIGTERM))
    cli("convert small.pocket -o new.pocket", status=143)
    assert set(Path().iterdir()) == before
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
