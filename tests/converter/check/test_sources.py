"""A conversion is held against the source's own runtime, at more than one size, and so is an export."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.converter import passes
from pocketgraph.schema import dims
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.model import Model
from tests.converter.check.support import damages, write_onnx
from tests.small_models import classifier, counter, floats
from tests.support import need

RUNTIMES = {"onnx": ("onnxruntime", "ONNX Runtime"), "tflite": ("ai_edge_litert", "LiteRT")}


def followed_by(change):
    """A wrong step: `change(builder, outputs)` gives the model's new outputs."""

    def changed(model):
        b, entry = Builder(), model.entry()
        inputs = [b.input(value.name, value.shape, value.dtype, value.quantization) for value in entry.graph.inputs]
        outputs = change(b, list(b.inline(entry.graph, inputs)))
        names = (*entry.output_names, "extra")[: len(outputs)]
        return replace(model, entries=(replace(entry.with_graph(b.graph(*outputs)), output_names=names),))

    return changed


SCALED = followed_by(lambda b, outputs: [b.times(outputs[0], 1.1)])
FLATTENED = followed_by(lambda b, outputs: [b.reshape(outputs[0], (4,))])
DOUBLED = followed_by(lambda b, outputs: [*outputs, b.times(outputs[0], 2.0)])


def exported(model, format, folder, **options):
    need(RUNTIMES[format][0])
    pg.convert(model, to=format, **options).save(path := folder / f"model.{format}")
    return path


def spoil_reader(monkeypatch, format, change):
    reader = sys.modules[f"pocketgraph.converter.formats.{format}.reader"]
    load = reader.load
    monkeypatch.setattr(reader, "load", lambda *arguments: change(load(*arguments)))


@pytest.mark.parametrize("format", RUNTIMES)
@pytest.mark.parametrize(
    ("change", "words"),
    [(SCALED, "20.0 dB"), (FLATTENED, "shape (4,) where (1, 4)"), (DOUBLED, "2 output(s) where 1")],
    ids=["values", "shape", "count"],
)
def test_a_wrong_reading_is_found(tmp_path, monkeypatch, format, change, words):
    path = exported(classifier(), format, tmp_path)
    converted, warned = damages(pg.convert, path)
    assert not warned
    assert f"against the source in {RUNTIMES[format][1]}" in repr(converted)
    spoil_reader(monkeypatch, format, change)
    (warning,) = damages(pg.convert, path)[1]
    assert all(each in warning for each in (words, RUNTIMES[format][1], "bug in how pocketgraph reads"))


@pytest.mark.parametrize("format", RUNTIMES)
def test_a_quantized_source_is_held_to_its_own_rounding(tmp_path, monkeypatch, format):
    path = exported(classifier(), format, tmp_path, quantize="int8", calibration=floats(0, 16, 3, 8, 8).clip(-2, 2))
    assert not damages(pg.convert, path)[1]
    spoil_reader(monkeypatch, format, SCALED)
    assert damages(pg.convert, path)[1]


@pytest.mark.parametrize("format", RUNTIMES)
def test_state_runs_in_step(tmp_path, format):
    converted, warned = damages(pg.convert, exported(counter(), format, tmp_path))
    assert (warned, converted.sqnr) == ([], 200)
    assert RUNTIMES[format][1] in repr(converted)


def test_without_the_runtime_it_says_so(cli, tmp_path, monkeypatch):
    exported(classifier(), "onnx", tmp_path)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    result = cli("convert model.onnx")
    assert "against pocketgraph's own reading of the source" in result.out
    assert "not checked: running ONNX needs the package onnxruntime" in result.out
    assert "not tried in its own runtime" in cli("convert small.pocket --to onnx").err


def test_a_size_that_the_runtime_refuses_is_no_alarm(cli, tmp_path):
    need("onnxruntime")
    write_onnx(tmp_path / "fixed.onnx", "(float[1,4] x) => (float[1,4] y) { y = Relu(x) }")
    result = cli("convert fixed.onnx --input-shape x=3,4")
    assert "not checked: ONNX Runtime" in result.out
    assert not result.err


@pytest.mark.parametrize("body", ["l = Log(x) y = Relu(l)", "s = Sub(x, k) y = Sigmoid(s)"], ids=["nan", "sigmoid"])
def test_where_runtimes_may_differ_is_no_alarm(tmp_path, body):
    need("onnxruntime")
    text = f"(float[1,64] x) => (float[1,64] y) {{ k = Constant<value_float=14.0>() {body} }}"
    assert not damages(pg.convert, write_onnx(tmp_path / "m.onnx", text))[1]


def test_outputs_that_show_nothing_are_not_simply_exact():
    assert "exact (but the outputs hold only zeros" in repr(pg.convert(lambda x: (x - 99).relu(), floats(0, 4)))


def test_a_wrong_pass_is_called_our_bug(monkeypatch):
    monkeypatch.setattr(passes, "optimize", lambda model, disabled: SCALED(model))
    (warning,) = damages(pg.convert, classifier())[1]
    assert "--disable-pass" in warning


def test_code_that_differs_at_a_second_size():
    def scaled(x):
        return x * (2 if x.shape[1] == 10 else 1) if isinstance(x.shape[1], int) else x

    converted, (warning,) = damages(pg.convert, scaled, floats(0, 1, 8), input_shape={"x": "1,n:1..64"})
    assert converted.sqnr == 200
    assert "another size, n = 10" in warning


def test_a_range_that_does_not_hold_at_a_second_size():
    pg.manual_seed(0)
    layer, samples = pg.nn.Linear(4, 4).eval(), floats(0, 16, 2, 4)
    samples[:, 0] *= 8  # The last row, which alone is read, is the first of another sample at a length of 3.
    options = {"input_shape": {"x": "1,n:1..8,4"}, "quantize": "int8", "calibration": samples}
    (warning,) = damages(pg.convert, lambda x: layer(layer(x[:, -1])), samples[:1], **options)[1]
    assert "another size, n = 3" in warning


def test_the_second_size_is_one_that_the_graph_takes(cli):
    b, height = Builder(), dims.symbol("height", 32, 512)
    x = b.input("x", (1, height, 4))
    model = Model.of(b.graph(b.reshape(x, (1, height // 32, 128))))
    pg.convert(model).save("blocks.pocket")
    assert "another size, height = 160" in cli("convert blocks.pocket").out


@pytest.mark.parametrize("fault", ["values", "second size", "unreadable"])
def test_save_tries_an_export(tmp_path, monkeypatch, fault):
    need("onnxruntime")
    from pocketgraph.converter.formats.onnx import writer

    model, export = classifier(dims.symbol("batch")), writer.export
    converted = pg.convert(model, to="onnx")
    assert not damages(converted.save, tmp_path / "m.onnx")[1]
    wrong = {"values": export(SCALED(model)), "second size": export(classifier()), "unreadable": b"nonsense"}
    monkeypatch.setattr(writer, "export", lambda model: wrong[fault])
    (warning,) = damages(converted.save, tmp_path / "m.onnx")[1]
    assert "ONNX Runtime" in warning
    assert ("batch = 2" in warning) == (fault == "second size")


def test_pytorch_modules_as_entry_points():
    torch = need("torch")
    shared, x = torch.nn.Linear(4, 4), torch.randn(1, 4)
    modules = {"a": shared.eval(), "b": torch.nn.Sequential(shared, torch.nn.Linear(4, 3)).eval()}
    converted, warned = damages(pg.convert, modules, {"a": x, "b": (x,)})
    interpreter = pg.Interpreter(converted)
    for name, module in modules.items():
        (found,) = interpreter.run(x.numpy(), entry=name).values()
        np.testing.assert_allclose(found, module(x).detach(), atol=1e-6)
    assert not warned
    with pytest.raises(pg.Error, match='entry "b": it is no PyTorch module'):
        pg.convert({"a": shared, "b": pg.sin}, {"a": x, "b": x})


def test_a_pytorch_module_with_state_is_checked_on_a_copy(cli):
    torch = need("torch")

    class Total(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(2))

        def forward(self, x):
            return self.total.add_(x) * 1

    module, x = Total(), torch.tensor([1.0, 2.0])
    converted, warned = damages(pg.convert, module, x, calibration=list(floats(0, 3, 2)))
    assert (warned, module.total.tolist()) == ([], [0, 0])
    assert "exact against the source in PyTorch" in repr(converted)
    with pytest.raises(pg.Error, match="another entry point holds too"):
        pg.convert({"a": module, "b": torch.nn.Sequential(module)}, {"a": x, "b": x})
    torch.export.save(torch.export.export(Total(), (x,)), Path("total.pt2"))
    assert "exact against the source in PyTorch, on the example inputs" in cli("convert total.pt2").out


def test_other_entry_points_are_checked_too():
    calls = iter(range(1, 99))
    functions = {"steady": lambda x: x + 1, "counting": lambda x: x * next(calls)}
    (warning,) = damages(pg.convert, functions, dict.fromkeys(functions, floats(0, 4)))[1]
    assert all(words in warning for words in ("entry point counting", "does not repeat"))
