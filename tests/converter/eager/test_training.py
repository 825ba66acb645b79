"""Training follows PyTorch's from the same start."""

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph import nn, optim
from tests.converter.eager.twins import assert_same, normal, run

CNN = """nn.Sequential(
    nn.Conv2d(1, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2),
    nn.Conv2d(4, 8, 3, stride=2), nn.ReLU(), nn.Flatten(), nn.Linear(8, 3))"""
LSTM = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 8, batch_first=True), nn.Linear(8, 3)
    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])
Net()"""
TRANSFORMER = """nn.Sequential(
    nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True), nn.Flatten(), nn.Linear(32, 3))"""


@pytest.mark.parametrize(
    ("source", "shape", "optimizer"),
    [
        (CNN, (8, 1, 8, 8), "torch.optim.SGD(parameters, 0.05, momentum=0.9)"),
        (LSTM, (8, 4, 4), "torch.optim.Adam(parameters, 0.03)"),
        (TRANSFORMER, (8, 4, 8), "torch.optim.AdamW(parameters, 0.01)"),
    ],
    ids=["cnn", "lstm", "transformer"],
)
def test_twenty_steps_follow_pytorchs_losses(torch, source, shape, optimizer):
    torch.manual_seed(0)
    ours, theirs = run(source, pg), run(source, torch)
    ours.load_state_dict(theirs.state_dict())

    def losses(library, model):
        stepper = run(optimizer, library, parameters=model.parameters())
        for step in range(20):
            scores = model(library.tensor(normal(*shape, seed=step % 2)))
            loss = library.nn.functional.cross_entropy(scores, library.arange(8) % 3)
            stepper.zero_grad()
            loss.backward()
            stepper.step()
            yield loss.item()

    expected = list(losses(torch, theirs))
    assert expected[-1] < 0.7 * expected[0]
    assert list(losses(pg, ours)) == pytest.approx(expected, abs=1e-3)


OPTIMIZERS = [
    ("SGD(groups, 0.1, weight_decay=0.1)", "StepLR(optimizer, 2, 0.5)"),
    ("SGD(groups, 0.1, momentum=0.8, dampening=0.3)", "ExponentialLR(optimizer, 0.9)"),
    ("SGD(groups, 0.1, momentum=0.8, nesterov=True)", "MultiStepLR(optimizer, [1, 4, 4])"),
    ("Adam(groups, 0.1, (0.8, 0.9), 1e-3, 0.1)", "CosineAnnealingLR(optimizer, 3, 0.01)"),
    ("AdamW(groups, 0.1, weight_decay=0.3)", "LambdaLR(optimizer, lambda t: min(t / 3, 1))"),
    ("RMSprop(groups, 0.01, momentum=0.5, weight_decay=0.1)", "LambdaLR(optimizer, [lambda t: 1, lambda t: t])"),
    ("Adadelta(groups, 0.9, 0.8, weight_decay=0.1)", "LinearLR(optimizer, 0.2, 0.9, 4)"),
    ("Adagrad(groups, 0.1, 0.2, 0.1, 0.5)", "OneCycleLR(optimizer, 0.2, 9, cycle_momentum=False, three_phase=True)"),
    ("Adam(groups, 0.1, (0.8, 0.3), amsgrad=True)", "OneCycleLR(optimizer, [0.5, 0.2], epochs=2, steps_per_epoch=4)"),
    ("SGD(groups, 0.1, momentum=0.5)", "OneCycleLR(optimizer, 0.3, 10, anneal_strategy='linear')"),
]


def descend(library, optimizer, schedule, wrap=lambda step: step):
    a, b, unused = (library.tensor(normal(3, seed=i), requires_grad=True) for i in range(3))
    groups = [{"params": [a, unused]}, {"params": b, "lr": 0.03}]
    optimizer = run(f"torch.optim.{optimizer}", library, groups=groups)
    schedule = run(f"torch.optim.lr_scheduler.{schedule}", library, optimizer=optimizer)

    @wrap
    def step():
        optimizer.zero_grad()
        (a * b).sin().sum().backward()
        optimizer.step()

    for _ in range(8):
        step()
        schedule.step()
    return a, b, a.grad, unused, np.float64(schedule.get_last_lr())


@pytest.mark.parametrize(("optimizer", "schedule"), OPTIMIZERS)
def test_optimizers_and_schedules_are_pytorchs(torch, optimizer, schedule):
    assert_same(descend(pg, optimizer, schedule), descend(torch, optimizer, schedule))


@pytest.mark.parametrize(("optimizer", "schedule"), OPTIMIZERS)
def test_a_step_under_jit_is_the_eager_step(optimizer, schedule):
    assert_same(descend(pg, optimizer, schedule, pg.jit), descend(pg, optimizer, schedule))


@pytest.mark.parametrize("settings", ["patience=1", "'max', 0.5, 0, 0.2, 'abs', 1, [0.02, 0]"])
def test_the_rate_falls_on_a_plateau_as_in_pytorch(torch, settings):
    def rates(library):
        groups = [{"params": library.zeros(1, requires_grad=True)} for _ in range(2)]
        optimizer = library.optim.SGD(groups, 0.1)
        schedule = run(
            f"torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, {settings})", library, optimizer=optimizer
        )
        for metric in 3, 2, 2, 2.1, 2.5, 1, 4, 4, 4.1, 4, 4:
            schedule.step(library.tensor(metric))
            yield from schedule.get_last_lr()

    assert list(rates(pg)) == pytest.approx(list(rates(torch)))


def test_training_resumes_from_a_file(tmp_path):
    def start():
        model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
        optimizer = optim.AdamW(model.parameters(), 0.1)
        return {"model": model, "optimizer": optimizer, "schedule": optim.lr_scheduler.StepLR(optimizer, 2)}

    def train(model, optimizer, schedule):
        for _ in range(3):
            optimizer.zero_grad()
            model(normal(4, 3)).exp().sum().backward()
            optimizer.step()
            schedule.step()
        return model.state_dict()

    first, second = start(), start()
    train(**first)
    pg.save({name: part.state_dict() for name, part in first.items()}, tmp_path / "run.npz")
    for name, state in pg.load(tmp_path / "run.npz").items():
        second[name].load_state_dict(state)
    assert_same(train(**second), train(**first), 0)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("SGD([])", "no parameters"),
        ("SGD(x)", "put this one in a list"),
        ("SGD([x * 2])", "only leaf tensors"),
        ("SGD([nn.Linear(1, 1)])", "not Linear"),
        ("SGD([x], -1)", "lr is -1"),
        ("SGD([{'params': x}, {'params': x}])", "more than one group"),
        ("Adam([x], betas=(0.9, 1))", "below 1"),
    ],
)
def test_a_slip_is_one_clear_error(source, message):
    with pytest.raises(pg.Error, match=message):
        run(f"torch.optim.{source}", pg, x=pg.ones(1, requires_grad=True))
