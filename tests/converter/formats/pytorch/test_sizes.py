"""Free sizes: the model is right at every size that it takes, and takes no other."""

import pytest

import pocketgraph as pg
from pocketgraph.converter import settings
from pocketgraph.converter.formats import pytorch
from pocketgraph.schema import dims
from pocketgraph.schema.errors import Notice
from tests.converter.formats.pytorch.support import Call, assert_agrees, imported, normal, torch

F, nn = torch.nn.functional, torch.nn
pytestmark = pytest.mark.filterwarnings("error::pocketgraph.schema.errors.Notice")


def test_a_batch_traced_at_one_is_not_baked_into_a_reshape():
    def function(x):
        return x.view(x.shape[0], -1) / x.shape[0]

    model = imported(function, normal(1, 2, 3), x_0="batch,2,3")
    for batch in 1, 3:
        assert_agrees(model, function, normal(batch, 2, 3))
    with pytest.raises(pg.Error, match="--input-shape"):
        pg.Interpreter(imported(function, normal(1, 2, 3))).run(normal(3, 2, 3).numpy())


def test_a_sequence_model_runs_from_one_token_to_its_last_position():
    positions = normal(1, 8, 4)

    def function(x):
        x = x + positions[:, : x.shape[1]] + torch.arange(x.shape[1])[:, None]
        return F.scaled_dot_product_attention(x, x, x, is_causal=True)[:, -1], x[:, 1 - x.shape[1]], x.cumprod(1)

    model = imported(function, normal(1, 5, 4), x_0="1,tokens:1..8,4")
    for tokens in 1, 2, 8:
        assert_agrees(model, function, normal(1, tokens, 4))


def test_a_recurrent_layer_takes_any_length():
    module = nn.LSTM(3, 2, batch_first=True)
    model = imported(module, normal(1, 4, 3), input="1,time:2..9,3")
    assert [node.op.name for node in model.graph.nodes].count("lstm") == 1
    assert_agrees(model, module, normal(1, 7, 3))


def test_adaptive_pooling_takes_any_height():
    def function(x):
        return F.adaptive_avg_pool2d(x, (3, 2)), F.adaptive_max_pool2d(x, (4, 1))

    model = imported(function, normal(1, 2, 7, 4), x_0="1,2,height:2..16,4")
    for height in 2, 6, 11:
        assert_agrees(model, function, normal(1, 2, height, 4))


def test_a_size_that_the_code_branches_on_is_narrowed():
    with pytest.warns(Notice, match="holds only for n from 2 to 5, so the model takes no other"):
        model = imported(lambda x: x + 1 if 1 < x.shape[0] < 6 else x * 3, normal(3), x_0="n:1..9")
    assert model.graph.inputs[0].shape == (dims.symbol("n", 2, 5),)


def test_a_file_keeps_the_guards_of_its_trace(tmp_path):
    def function(x):
        return x * 2 if x.shape[1] % 4 == 0 and x.shape[0] < 50 else x

    free, path = torch.export.Dim.DYNAMIC, tmp_path / "model.pt2"
    torch.export.save(
        torch.export.export(Call(function), (normal(3, 8),), dynamic_shapes=[({0: free, 1: free},)]), path
    )
    with pytest.warns(Notice, match="x_0_1 from 4 to 1048576 in steps of 4"):
        model = pytorch.load(path)
    assert_agrees(model, function, normal(1, 12))
    for shape in (3, 6), (50, 8):
        with pytest.raises(pg.Error, match="but the model takes"):
            pg.Interpreter(model).run(normal(*shape).numpy())
    with pytest.raises(pg.Error, match=r"holds only where .*% 4"):
        pytorch.load(path, settings.parse_shapes(["x_0=3,6"]))


def test_a_guard_between_two_sizes_is_refused_unless_the_bounds_keep_it():
    def function(a, b):
        return a.sum() + b.sum() if a.shape[0] < b.shape[0] else a.sum()

    with pytest.raises(pg.Error, match=r"holds only where .*size\(\)\[0\] < "):
        imported(function, normal(3), normal(6), x_0="m:2..8", x_1="n:5..8")
    assert_agrees(imported(function, normal(3), normal(6), x_0="m:2..4", x_1="n:5..8"), function, normal(4), normal(5))


def test_a_size_that_the_code_fixes_is_named():
    with pytest.raises(pg.Error, match=r'^the module fixes axis 0 of "x_0" to 3, as len'):
        imported(lambda x: x / len(x), normal(3), x_0="n")
