"""Free sizes: the model is right at every size that it takes, and takes no other."""

import pytest

import pocketgraph as pg
from pocketgraph.converter import settings
from pocketgraph.converter.formats import pytorch
from pocketgraph.schema import dims
from pocketgraph.schema.errors import Notice
from tests.converter.formats.pytorch.support import Call, assert_agrees, imported, normal, torch
from tests.support import run_reference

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


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_pools_convolutions_pads_and_resizes_take_free_sizes(rank):
    def function(x):
        def layer(name, *args, **kwargs):
            return getattr(F, f"{name}{rank}d")(x, *args, **kwargs)

        return (
            *(layer("max_pool", 2), layer("max_pool", 3, 2, 1, 2, ceil_mode=True, return_indices=True)),
            *(layer("avg_pool", 3, 2, 1, ceil_mode=True), layer("adaptive_max_pool", 3, return_indices=True)),
            *(layer("conv", weight, padding="same"), layer("conv_transpose", weight, None, 2, 1, 1)),
            *(F.pad(x, [1, 2] * rank, "reflect"), F.interpolate(x, scale_factor=1.5)),
        )

    weight, sizes = normal(2, 2, *[2] * rank), ",".join(f"{name}:5..20" for name in "dhw"[:rank])
    model = imported(function, normal(1, 2, *(10, 8, 12)[:rank]), x_0=f"1,2,{sizes}")
    assert_agrees(model, function, normal(1, 2, *(7, 5, 6)[:rank]))


def test_the_mean_of_ones_over_free_windows_is_one():
    model = imported(lambda x: F.adaptive_avg_pool1d(x, 2).floor(), normal(1, 1, 8), x_0="1,1,n:2..99")
    assert all(run_reference(model, torch.ones(1, 1, n).numpy())[0].min() == 1 for n in range(2, 100))


def test_a_size_rounded_from_a_float_is_narrowed_to_where_that_is_exact():
    assert (int(0.7 * 90), 7 * 90 // 10) == (62, 63)
    with pytest.warns(Notice, match="holds only for n from 4 to 89,"):
        imported(lambda x: F.interpolate(x, scale_factor=0.7), normal(1, 1, 20), x_0="1,1,n:4..200")
    with pytest.warns(Notice, match="holds only for n from 8 to 50,"):  # Below that, PyTorch gives back its input.
        imported(lambda x: F.interpolate(x, scale_factor=1.125, mode="linear"), normal(1, 1, 20), x_0="1,1,n:2..50")


def test_a_squeezed_axis_is_never_taken_to_be_free_at_one():
    def function(x):
        return x.squeeze(0).softmax(0)

    program = torch.export.export(Call(function), (normal(3, 4),), dynamic_shapes=[({0: torch.export.Dim.DYNAMIC},)])
    for convert in lambda: imported(function, normal(1, 4), x_0="n:0..9,4"), lambda: pytorch.from_program(program):
        with pytest.warns(Notice, match="from 2 to .* fixed in --input-shape"):
            assert_agrees(convert(), function, normal(2, 4))
    with pytest.raises(pg.Error, match="--input-shape makes 0 or 1"):
        pytorch.from_program(program, {"x_0": (1, 4)})
    assert_agrees(imported(function, normal(3, 4), x_0="1,4"), function, normal(1, 4))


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
        model = pytorch.from_program(pytorch.read_program(path))
    assert_agrees(model, function, normal(1, 12))
    for shape in (3, 6), (50, 8):
        with pytest.raises(pg.Error, match="but the model takes"):
            pg.Interpreter(model).run(normal(*shape).numpy())
    with pytest.raises(pg.Error, match=r"holds only where .*% 4"):
        pytorch.from_program(pytorch.read_program(path), settings.parse_shapes(["x_0=3,6"]))


def test_a_guard_between_two_sizes_is_refused_unless_the_bounds_keep_it():
    def function(a, b):
        return a.sum() + b.sum() if a.shape[0] < b.shape[0] else a.sum()

    with pytest.raises(pg.Error, match=r"holds only where .*size\(\)\[0\] < "):
        imported(function, normal(3), normal(6), x_0="m:2..8", x_1="n:5..8")
    assert_agrees(imported(function, normal(3), normal(6), x_0="m:2..4", x_1="n:5..8"), function, normal(4), normal(5))


def test_a_size_that_the_code_fixes_is_named():
    with pytest.raises(pg.Error, match=r'^the module fixes axis 0 of "x_0" to 3, as len'):
        imported(lambda x: x / len(x), normal(3), x_0="n")


@pytest.mark.parametrize(("width", "sizes"), [(20, "2 to 62"), (100, "63 to 200")])
def test_a_free_width_stays_on_one_of_the_kernels_for_nearest(width, sizes):
    def function(x):
        return F.interpolate(x, scale_factor=(1.15, 2.0))

    with pytest.warns(Notice, match=f"holds only for n from {sizes},"):
        model = imported(function, normal(1, 1, 3, width), x_0="1,1,3,n:2..200")
    assert_agrees(model, function, normal(1, 1, 3, width + 1))
