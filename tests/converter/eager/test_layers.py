"""Each module has PyTorch's parameter names, and from PyTorch's weights gives its outputs, gradients and statistics."""

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph import nn
from pocketgraph.converter import passes
from pocketgraph.converter.eager.capture.model import capture
from tests.converter.eager.twins import assert_same, gradients, normal, run
from tests.support import run_reference

IMAGE, SEQUENCE, ROWS = (2, 4, 6, 5), (3, 4, 6), (5, 4)
CAUSAL = "torch.ones(4, 4, dtype=torch.bool).triu(1)"
PADDING = "torch.arange(4) >= torch.tensor([[4], [2], [3]])"

CASES = [
    ("nn.Linear(6, 3)", SEQUENCE),
    ("nn.Linear(4, 3, bias=False)", (4,)),
    ("nn.Conv1d(4, 6, 3, stride=2, padding=1, groups=2)", SEQUENCE),
    ("nn.Conv1d(4, 2, 4, padding='same', padding_mode='reflect')", SEQUENCE),
    ("nn.Conv2d(4, 3, (3, 2), (2, 1), (0, 2), (1, 2))", IMAGE),
    ("nn.Conv2d(4, 8, 3, 2, 1, groups=4, bias=False, padding_mode='circular')", IMAGE),
    ("nn.Conv2d(4, 2, 1, 3, 2)", IMAGE),
    ("nn.ConvTranspose1d(4, 2, 3, 2, 1, 1)", SEQUENCE),
    ("nn.ConvTranspose2d(4, 6, (2, 3), (3, 2), (0, 2), (2, 1), groups=2, dilation=2)", IMAGE),
    ("nn.BatchNorm1d(4)", ROWS),
    ("nn.BatchNorm1d(4, momentum=None, affine=False)", SEQUENCE),
    ("nn.BatchNorm2d(4, 1e-3, 0.3)", IMAGE),
    ("nn.BatchNorm2d(4, track_running_stats=False)", IMAGE),
    ("nn.LayerNorm([4, 6])", SEQUENCE),
    ("nn.LayerNorm(6, bias=False)", SEQUENCE),
    ("nn.RMSNorm(6)", SEQUENCE),
    ("nn.GroupNorm(2, 4)", IMAGE),
    ("nn.Sequential(nn.InstanceNorm2d(4, affine=True), nn.Flatten(2), nn.InstanceNorm1d(4))", IMAGE),
    ("nn.Sequential(nn.PReLU(4), nn.MaxPool2d(2, ceil_mode=True), nn.Upsample(scale_factor=2), nn.PReLU())", IMAGE),
    ("nn.Sequential(nn.ZeroPad2d((1, 0, 2, 1)), nn.ReflectionPad2d(1), nn.AvgPool2d(2), nn.Softmax(1))", IMAGE),
    ("nn.Sequential(nn.ConstantPad1d(1, 2.0), nn.AdaptiveAvgPool1d(3), nn.GELU('tanh'), nn.LeakyReLU(0.2))", SEQUENCE),
    ("nn.Sequential(nn.Linear(4, 4), nn.Hardswish(True), nn.Unflatten(1, (2, 2)), nn.ReLU6(inplace=True))", ROWS),
    ("nn.Embedding(7, 3, padding_idx=-1)", ROWS, "m((x.detach() * 9).long() % 7)"),
    ("nn.RNN(6, 3, 2, 'relu', bidirectional=True)", SEQUENCE),
    ("nn.GRU(6, 3, 2, batch_first=True, bidirectional=True)", SEQUENCE),
    ("nn.GRU(4, 3, bias=False)", ROWS, "m(x, x[:1, :3])"),
    ("nn.LSTM(6, 3, 2, bidirectional=True)", SEQUENCE),
    ("nn.LSTM(6, 3, batch_first=True)", SEQUENCE, "m(x, (x[None, :, 0, :3], x[None, :, 1, :3]))"),
    ("nn.RNNCell(4, 4)", ROWS, "m(x, m(x))"),
    ("nn.GRUCell(4, 3)", (4,)),
    ("nn.LSTMCell(4, 3)", ROWS, "m(x, m(x))"),
    ("nn.MultiheadAttention(6, 2)", SEQUENCE, "m(x, x[:2], x[1:])"),
    ("nn.MultiheadAttention(4, 2, kdim=3, vdim=2, bias=False)", ROWS, "m(x, x[:, :3], x[:, :2])"),
    ("nn.MultiheadAttention(6, 3, batch_first=True)", SEQUENCE, f"m(x, x, x, {PADDING}, True, {CAUSAL}, False)"),
    ("nn.TransformerEncoderLayer(6, 2, 8, 0.0, 'gelu', norm_first=True)", SEQUENCE),
    ("nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 8, 0.0), 2, nn.LayerNorm(6))", SEQUENCE),
    ("nn.Transformer(6, 2, 1, 2, 8, 0.0, batch_first=True)", SEQUENCE, f"m(x, x, None, {CAUSAL}, None, {PADDING})"),
    ("nn.CrossEntropyLoss(torch.arange(4.0), reduction='sum')", ROWS, "m(x, torch.arange(5) % 4)"),
    ("nn.BCEWithLogitsLoss(pos_weight=torch.arange(4.0))", ROWS, "m(x, (x > 1).float())"),
]
CASES = [(*case, "m(x)")[:3] for case in CASES]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("source", "shape", "call"), CASES)
def test_training_and_inference_are_pytorchs(torch, source, shape, call):
    torch.manual_seed(0)
    ours, theirs = run(source, pg), run(source, torch)
    for parameter in theirs.parameters():
        parameter.data += torch.randn_like(parameter) / 4
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())

    def outcome(library, module):
        x = library.tensor(normal(*shape), requires_grad=True)
        trained = run(call, library, m=module, x=x)
        grads = gradients(trained, [x, *module.parameters()])
        return trained, grads, module.state_dict(), run(call, library, m=module.eval(), x=x)

    assert_same(outcome(pg, ours), outcome(torch, theirs))


@pytest.mark.parametrize(("source", "shape", "call"), CASES)
def test_the_captured_graph_gives_the_same(source, shape, call):
    module, x = run(source, pg).eval(), normal(*shape)
    model = passes.optimize(capture(lambda x: run(call, pg, m=module, x=x), (x,)))
    assert_same(run_reference(model, x), run(call, pg, m=module, x=pg.tensor(x)))


@pytest.mark.parametrize(
    "source", ["nn.Linear(90, 60)", "nn.Conv2d(16, 32, 3, groups=2)", "nn.ConvTranspose2d(32, 9, 3)", "nn.GRU(20, 30)"]
)
def test_first_weights_are_spread_as_pytorchs(torch, source):
    ours, theirs = (next(run(source, library).parameters()).detach() for library in (pg, torch))
    assert float(ours.std()) == pytest.approx(float(theirs.std()), rel=0.05)


def test_dropout_keeps_the_mean_and_only_acts_in_training():
    layer, x = nn.Dropout(0.25), pg.ones(100, 100, requires_grad=True)
    y = layer(x)
    y.sum().backward()
    assert set(np.unique(y.numpy())) == {0, np.float32(4 / 3)}
    assert float(y.mean()) == pytest.approx(1, abs=0.02)
    assert pg.equal(x.grad, y)
    assert layer.eval()(x) is x
    channels = nn.Dropout2d()(pg.ones(4, 8, 3, 3)).flatten(2)
    assert pg.equal(channels.amin(2), channels.amax(2))


def test_a_seed_repeats_weights_dropout_and_shuffling():
    def sample(seed):
        pg.manual_seed(seed)
        return nn.Sequential(nn.Linear(9, 9), nn.Dropout())(pg.randn(9))[pg.randperm(9)].tolist()

    assert sample(1) == sample(1) != sample(2)


@pytest.mark.parametrize("replacement", [False, True])
def test_multinomial_follows_its_weights(replacement):
    drawn = pg.multinomial(pg.tensor([1.0, 0, 3]).expand(4000, 3), 2, replacement)
    assert np.bincount(drawn[:, 0]) / 4000 == pytest.approx([0.25, 0, 0.75], abs=0.03)
    assert bool((drawn[:, 0] == drawn[:, 1]).any()) == replacement
