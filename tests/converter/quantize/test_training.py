"""Quantization-aware training, on scikit-learn's digits."""

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph import nn
from pocketgraph.schema import reader
from pocketgraph.schema.types import DType
from tests.support import need, sqnr


class Net(nn.Module):
    def __init__(self):
        self.conv1, self.norm = nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.conv2 = nn.Conv2d(4, 4, 3, padding=1)
        self.head = nn.Linear(64, 10)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.norm(self.conv1(x)).relu(), 2)
        return self.head((x + self.conv2(x)).relu().flatten(1))


def train(module, x, labels, epochs, rate):
    optimizer, order = pg.optim.Adam(module.parameters(), lr=rate), np.random.default_rng(0)
    for _ in range(epochs):
        for batch in order.permutation(len(x)).reshape(-1, 100):
            optimizer.zero_grad()
            nn.functional.cross_entropy(module(pg.tensor(x[batch])), pg.tensor(labels[batch])).backward()
            optimizer.step()
    return module.eval()


@pytest.fixture(scope="module")
def digits():
    data = need("sklearn.datasets").load_digits()
    order = np.random.default_rng(0).permutation(len(data.target))
    x, labels = (data.images[order, None] / 16).astype(np.float32), data.target[order]
    pg.manual_seed(0)
    return train(Net(), x[:1000], labels[:1000], 10, 0.02), x[:1000], labels[:1000], x[1000:], labels[1000:]


def logits(model, x):
    return next(iter(pg.Interpreter(model).run(x).values()))


def loss(scores, labels):
    return float(nn.functional.cross_entropy(pg.tensor(scores), pg.tensor(labels)))


def test_training_in_four_bits_lowers_the_loss_and_converts_exactly(digits, tmp_path):
    net, x, labels, unseen, answers = digits
    module = pg.prepare_qat(net, (x[:1],), calibration=x[:100], weight_bits=4)
    afterwards = logits(pg.convert(module), x)
    first_scales = [node.output.quantization for node in pg.convert(module)._model.graph.nodes]
    train(module, x, labels, 6, 0.003)
    pg.convert(module).save(tmp_path / "digits.pocket")

    trained, converted = module(pg.tensor(unseen)).detach().numpy(), logits(tmp_path / "digits.pocket", unseen)
    assert (converted.argmax(1) == trained.argmax(1)).all()
    assert sqnr(trained, converted) > 55
    assert (converted.argmax(1) == answers).mean() > 0.95
    assert loss(logits(tmp_path / "digits.pocket", x), labels) < 0.8 * loss(afterwards, labels)

    nodes = reader.load(tmp_path / "digits.pocket").graph.nodes
    assert [node.inputs[1].dtype for node in nodes if node.op.name in ("conv", "linear")] == [DType.INT4] * 3
    index = next(i for i, node in enumerate(nodes) if node.name == "conv2")
    gain = module.state_dict()["conv2.gain"].numpy()
    assert gain != 0
    assert nodes[index].output.quantization.scales == first_scales[index].scales * np.exp(gain)


def test_asking_for_int8_again_changes_nothing(digits):
    net, x, *_ = digits
    module = pg.prepare_qat(net, (x[:50],))
    with pytest.warns(pg.Notice, match="already quantized"):
        again = pg.convert(module, quantize="int8")
    np.testing.assert_array_equal(logits(again, x[:7]), logits(pg.convert(module), x[:7]))


def test_a_checkpoint_restores_the_scales(digits):
    net, x, labels, *_ = digits
    trained, restored = (pg.prepare_qat(net, (x[:20],)) for _ in range(2))
    restored.load_state_dict(train(trained, x[:200], labels[:200], 1, 0.01).state_dict())
    np.testing.assert_array_equal(logits(pg.convert(restored), x[:7]), logits(pg.convert(trained), x[:7]))


def test_bad_requests_are_refused(digits):
    net, x, *_ = digits
    with pytest.raises(pg.Error, match="give 8 or 4"):
        pg.prepare_qat(net, (x[:20],), weight_bits=3)
    module = pg.prepare_qat(net, (x[:20],))
    with pytest.raises(pg.Error, match="needs a float model"):
        pg.prepare_qat(module, (x[:20],))
    with pg.no_grad():
        module.state_dict()["head.weight"].fill_(float("nan"))
    with pytest.raises(pg.Error, match="lower the learning rate"):
        pg.convert(module)
