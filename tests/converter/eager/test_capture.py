import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph import nn
from pocketgraph.converter.eager.capture.graphs import fake_quantize, run_graph
from pocketgraph.converter.eager.capture.model import capture
from pocketgraph.schema import dims
from pocketgraph.schema.types import DType, Quantization
from tests.converter.eager.twins import assert_same, lines, normal, run
from tests.support import run_reference


def test_names_come_from_the_source():
    class Net(nn.Module):
        def __init__(self):
            self.body = nn.Sequential(nn.Linear(2, 2), nn.ReLU())

        def forward(self, features, extra):
            return {"hidden": self.body(features), "pair": (extra["b"], extra["a"])}

    entry = capture(Net(), (pg.ones(2), {"a": pg.ones(1), "b": np.ones(1)})).entry()
    assert (entry.input_names, entry.output_names) == (
        ("features", "extra_a", "extra_b"),
        ("hidden", "pair_0", "pair_1"),
    )
    assert [node.name for node in entry.graph.nodes] == ["body.0", "body.1"]
    assert [value.name for value in entry.graph.constants()] == ["body.0.weight", "body.0.bias"]


FREE_SIZES = """
x.view(x.size(0), -1).mean(1), x.flatten(1), x.var(2), x.sum(2) / x.shape[2], x.mean(2) * x.shape[2] ** -0.5
x[:, :, -1], x[..., 1:], x[..., ::2], x[..., : x.shape[2] // 2], x.flip(2), x.roll(1, 2), x.repeat(1, 1, 2)
x + torch.arange(x.shape[2]), torch.cat([x, x.new_zeros(x.shape)], 2), (x.mT @ x).tril(), x.sort().values
z = x.clone(); z[..., 1:] += x[..., :-1]; z[:, 0] = 1; z[z > 1] = 0; z
F.interpolate(F.max_pool1d(F.conv1d(x, torch.ones(2, 4, 3), padding=1), 2, ceil_mode=True), scale_factor=2)
x * x.shape[2] ** -1, x * 2 ** -x.shape[2], x * x.shape[2] ** 2, F.max_pool1d(x, 3, 2, 1), F.avg_pool1d(x, 2), x, x
F.adaptive_avg_pool1d(x, 2), F.group_norm(x, 2), F.pad(x, (1, 1), "reflect")
lstm(x.mT), block(x.mT, torch.ones(x.shape[2], x.shape[2]).triu(1).bool())
torch.grad(lambda x: F.cross_entropy(block(x.mT), x.mT.softmax(1)))(x)
"""


@pytest.mark.parametrize("program", lines(FREE_SIZES))
def test_free_sizes_stay_free(program):
    layers = {
        "lstm": nn.LSTM(4, 2, batch_first=True),
        "block": nn.TransformerEncoderLayer(4, 2, 4, batch_first=True).eval(),
    }
    shape = dims.symbol("batch"), 4, dims.symbol("length", 2, 64)
    model = capture(lambda x: run(program, pg, x=x, **layers), (normal(1, 4, 6),), {"x": shape})
    for x in normal(3, 4, 5), normal(1, 4, 8):
        assert_same(run_reference(model, x), run(program, pg, x=pg.tensor(x), **layers))


@pytest.mark.parametrize(
    "use", [lambda x: len(x), lambda x: x.shape[0] == 1, lambda x: range(x.size(0)), lambda x: x.squeeze()]
)
def test_a_free_size_is_never_frozen_in(use):
    with pytest.raises(pg.Error, match=r"test_capture\.py:\d+: the size batch .*--input-shape"):
        capture(use, (pg.ones(1, 2),), {"x": (dims.symbol("batch"), 2)})


def test_a_factor_that_only_small_sizes_disregard_is_warned_of():
    with pytest.warns(pg.Notice, match="factor 1.2.*--input-shape"):
        capture(nn.Upsample(None, 1.2, "linear").eval(), (pg.ones(1, 1, 9),), {"input": (1, 1, dims.symbol("n"))})


def test_logarithms_of_powers_are_whole_numbers():
    def floors(x, y):
        return x.log2().floor(), y.log10().floor()

    inputs = np.float32(2.0 ** np.arange(-20, 21)), np.float32(10.0 ** np.arange(10))
    for found in floors(*map(pg.tensor, inputs)), run_reference(capture(floors, inputs), *inputs):
        assert [x.tolist() for x in found] == [list(range(-20, 21)), list(range(10))]


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda x: model(x)])
def test_a_module_in_training_mode_is_captured_in_eval_mode_and_left_alone(wrap, recwarn):
    model, x = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout()), normal(4, 2)
    found = pg.Interpreter(pg.convert(wrap(model), (x,))).run(x)
    assert "training mode" in str(recwarn.pop(pg.Notice).message)
    assert (model.training, model[0].num_batches_tracked.item()) == (True, 0)
    assert_same(found, model.eval()(x))


class Smoother(nn.Module):
    def __init__(self):
        self.register_buffer("history", pg.zeros(2))
        self.level, self.last, self.calls = pg.zeros(()), None, 0

    def forward(self, x):
        self.history[:] = pg.stack([self.history[1], x])
        self.level = self.level * 0.5 + self.history.sum()
        self.last, self.calls = x, self.calls + 1  # Nothing reads these, so they do no harm.
        return self.level


def test_what_the_code_changes_becomes_state():
    model = Smoother()
    interpreter = pg.Interpreter(pg.convert(model, (pg.tensor(9.0),)))
    assert (model.history.tolist(), model.level.item(), model.last, model.calls) == ([0, 0], 0, None, 0)
    assert [interpreter.run(x)["output"] for x in (1.0, 2.0, 4.0)] == [1, 3.5, 7.75]
    interpreter.reset()
    assert interpreter.run(1.0)["output"] == 1


@pytest.mark.parametrize(
    "forward",
    [
        "self.position += 1; return x * self.position",
        "self.position += 1; return x[self.position]",
        "self.cache = x if self.cache is None else self.cache + x; return self.cache",
    ],
)
def test_state_in_python_is_an_error(forward):
    model = run(f"class Net(nn.Module):\n def forward(self, x): {forward}\nNet()", pg)
    model.position, model.cache = 0, None
    with pytest.raises(pg.Error, match=r'keeps "(position|cache)" from one call to the next'):
        pg.convert(model, (pg.ones(4),))


def test_entry_points_share_what_training_changes():
    head = nn.Linear(3, 2)
    optimizer, x, y = pg.optim.Adam(head.parameters(), 0.1), normal(4, 3), np.int64([0, 1, 1, 0])

    def train(x, y):
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(head(x), y)).backward()
        optimizer.step()
        return loss

    interpreter = pg.Interpreter(pg.convert({"predict": head, "train": train}, {"predict": (x,), "train": (x, y)}))
    assert_same([interpreter.run(x, y, entry="train") for _ in range(5)], [train(x, y) for _ in range(5)])
    assert_same(interpreter.run(x, entry="predict"), head(x))


@pytest.mark.parametrize(
    ("model", "examples", "message"),
    [
        (lambda x, y: x, (pg.ones(1),), "do not fit the model's arguments"),
        (lambda x: None, (pg.ones(1),), "returns no tensor"),
        (lambda x: 3, (pg.ones(1),), "returns int"),
        (lambda x: nn.functional.dropout(x), (pg.ones(1),), "random numbers"),
        (nn.Module(), (pg.ones(1),), "no forward method"),
        ({"a": pg.sin}, (pg.ones(1),), "keys of the entry points"),
    ],
)
def test_a_slip_is_one_clear_error(model, examples, message):
    with pytest.raises(pg.Error, match=message):
        pg.convert(model, examples)


def test_a_graph_runs_on_tensors_with_gradients():
    layer, x = nn.Conv1d(2, 3, 2), pg.tensor(normal(2, 2, 5), requires_grad=True)
    graph = capture(lambda x: layer(x).tanh(), (x,), {"x": (dims.symbol("batch"), 2, 5)}).graph
    (bias,) = (value for value in graph.constants() if value.name == "bias")
    (y,) = run_graph(graph, [x], {bias: layer.bias})
    assert_same(*(pg.autograd.grad(each.sum(), [x, layer.bias]) for each in (y, layer(x).tanh())))


def test_fake_quantization_passes_gradients_straight_through_and_is_captured_as_a_pair():
    halves, x = Quantization(DType.INT8, 0.5), pg.tensor([0.3, -1.1, 100.0], requires_grad=True)
    y = fake_quantize(x, halves)
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([0.5, -1, 63.5], [1, 1, 0])
    model = capture(lambda x: fake_quantize(x, halves), (x,))
    assert [node.op.name for node in model.graph.nodes] == ["quantize", "dequantize"]
    assert_same(run_reference(model, x.numpy()), y)
