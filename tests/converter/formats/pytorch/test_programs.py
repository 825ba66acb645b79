"""Signatures, state, control flow, files and refusals."""

from collections import OrderedDict, namedtuple

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.converter import passes
from pocketgraph.converter.formats import pytorch
from pocketgraph.schema.errors import Notice
from tests.converter.formats.pytorch.support import Call, assert_agrees, imported, normal, results, torch

nn = torch.nn


def test_a_file_converts_with_its_layers_fused_and_named_and_is_left_untouched(tmp_path):
    layers = OrderedDict(conv=nn.Conv2d(3, 4, 3), norm=nn.BatchNorm2d(4), relu=nn.ReLU(inplace=True))
    module = nn.Sequential(OrderedDict(stem=nn.Sequential(layers), flat=nn.Flatten(), head=nn.Linear(16, 2)))
    x, path = normal(1, 3, 4, 4), tmp_path / "model.pt2"
    module(x)  # Gives the batch norm statistics of its own.
    torch.export.save(torch.export.export(module.eval(), (x,)), path)
    before = path.read_bytes()
    model = pytorch.from_program(pytorch.read_program(path))
    assert_agrees(model, module, x)
    layers = [(node.op.name, node.name) for node in passes.optimize(model).graph.nodes if node.op.name != "reshape"]
    assert layers == [("transpose", "stem.conv"), ("conv", "stem.conv"), ("linear", "head")]
    assert path.read_bytes() == before
    with pytest.raises(pg.Error, match=r"holds only for \(1, 3, 4, 4\); export it again with dynamic_shapes"):
        pytorch.from_program(pytorch.read_program(path), {"input": (3, 3, 4, 4)})
    path.write_bytes(before[: len(before) // 2])
    with pytest.raises(pg.Error, match=r'model\.pt2": it is cut short'):
        pg.convert(path)


def test_inputs_and_outputs_keep_their_names_and_order():
    Pair = namedtuple("Pair", "low high")

    class Nested(nn.Module):
        def forward(self, Image, extra, scale, unused):
            same = Image * scale + extra["b"] - extra["a"]
            return {"z": same, "a": Pair(Image, same), "none": None, "many": [Image + i for i in range(12)]}

    x = normal(3)
    model = pytorch.from_module(Nested(), (x, {"b": x, "a": np.ones(3)}, 2, x))
    assert model.entry().input_names == ("Image", "extra_b", "extra_a", "unused")
    assert model.entry().output_names == ("z", "a_low", "a_high", *(f"many_{i}" for i in range(12)))
    assert_agrees(model, lambda x, b, a, unused: Nested()(x, {"b": b, "a": a}, 2, unused), x, x * 5, x + 7, x)


def test_a_transformer_layer_keeps_attention_and_norms_whole_and_its_mode():
    module, x = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True), normal(2, 5, 8)
    model = imported(module, x)
    assert module.training
    assert_agrees(model, module.eval(), x)
    names = [node.op.name for node in passes.optimize(model).graph.nodes]
    assert [names.count(name) for name in ("attention", "layer_norm", "gelu", "linear", "softmax")] == [1, 2, 1, 4, 0]


def test_tied_weights_are_stored_once():
    module = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50, bias=False))
    module[1].weight = module[0].weight
    assert len(passes.optimize(imported(module, torch.tensor([1, 2]))).graph.constants()) == 1


def test_a_buffer_that_changes_is_state_and_a_recurrent_layer_has_none():
    class Running(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = nn.Buffer(torch.ones(3))
            self.lstm, self.gru = nn.LSTM(3, 2, 2, bidirectional=True), nn.GRU(3, 2, bias=False, batch_first=True)

        def forward(self, x):
            self.total += x.sum((0, 1))
            return self.total * 2, self.lstm(x), self.gru(x)

    module, x = Running().eval(), normal(2, 2, 3)
    interpreter = pg.Interpreter(imported(module, x), ["reference"])
    calls = [list(interpreter.run(x.numpy()).values()) for _ in range(2)]
    for found in calls:
        for ours, theirs in zip(found, results(module, x), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-6)
    np.testing.assert_array_equal(calls[0][1], calls[1][1])
    interpreter.reset()
    np.testing.assert_array_equal(interpreter.run(x.numpy())["output_0"], calls[0][0])


def test_branches_and_loops_follow_the_data():
    layer = nn.Linear(3, 3)

    def function(x):
        chosen = torch.cond(x.sum() > 0, layer, lambda y: y * 2, (x,))
        return torch.while_loop(lambda n, y: y.abs().max() < 20, lambda n, y: (n + 1, y * 2), (torch.tensor(0), chosen))

    def plainly(x):
        count, y = 0, layer(x) if x.sum() > 0 else x * 2
        while y.abs().max() < 20:
            count, y = count + 1, y * 2
        return count, y

    model = imported(Call(function, layer=layer), normal(3))
    for x in torch.ones(3), -torch.ones(3), -30 * torch.ones(3):
        assert_agrees(model, plainly, x)


def test_half_precision_computes_in_float32_and_a_changed_input_is_pointed_out():
    layer, x = nn.Linear(3, 2).bfloat16(), normal(1, 3).bfloat16()
    with pytest.warns(Notice, match='changes its input "x_0" in place'):
        model = imported(Call(lambda x: layer(x.add_(1)), layer=layer), x)
    assert_agrees(model, lambda x: layer.float()(x + 1), x.float())


def test_one_error_lists_every_unsupported_op():
    def function(x):
        return torch.lgamma(x) + torch.lgamma(x + 1), x.nonzero() + 1, x[x > 0].digamma()

    with pytest.raises(pg.Error) as refusal:
        imported(nn.Sequential(OrderedDict(block=Call(function))), normal(3))
    assert str(refusal.value).startswith(
        'unsupported ops: lgamma (2x, first at "block.lgamma"), digamma (1x, at "block.digamma");'
    )


def test_what_pytorch_cannot_trace_is_one_line(capsys):
    with pytest.raises(pg.Error, match=r"^PyTorch .* at test_programs\.py:\d+, where .* torch\.cond[^\n]*$"):
        imported(lambda x: x if x.sum() > 0 else -x, normal(3))

    def failing(message):
        def function(x):
            raise ValueError(message)

        return function

    for message, shown in ("It is\nodd. See more:\n" + "x" * 900, "It is odd"), ("word " * 90, "ValueError"):
        with pytest.raises(pg.Error, match=rf"test_programs\.py:\d+ \({shown}\); check that it runs"):
            imported(failing(message), normal(3))
    with pytest.raises(pg.Error, match="do not fit the module's forward"):
        imported(nn.ReLU(), normal(3), normal(3))
    assert capsys.readouterr() == ("", "")


def test_a_program_in_training_mode_is_refused():
    program = torch.export.export(nn.Sequential(nn.BatchNorm1d(3), nn.Dropout()), (normal(2, 3),))
    with pytest.raises(pg.Error, match=r": batch_norm in training mode.*, dropout in training mode"):
        pytorch.from_program(program)
