"""Whatever changes between calls, `pg.jit` gives what the function itself gives."""

from functools import partial

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph import nn
from tests.converter.eager.twins import assert_same, normal


def network():
    pg.manual_seed(0)
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(), nn.Flatten(), nn.Linear(16, 2))


def counted(function):
    """`pg.jit` of it, and a list that grows whenever its Python code runs."""
    runs = []
    return pg.jit(lambda *given, **named: runs.append(1) or function(*given, **named)), runs


X = pg.tensor(normal(3, 2, 4, 4))


def test_it_captures_once_for_each_signature():
    fast, runs = counted(lambda x, scale=1: {"y": (x * scale, "text")})
    for _ in range(2):
        for x, scale in (X, 2), (X[:1], 2), (X.long(), 2), (X.long(), 2.0), (X.numpy(), 2):
            y, text = fast(x, scale=scale)["y"]
            assert_same(y, pg.as_tensor(x) * scale)
    assert (len(runs), text) == (4, "text")


@pytest.mark.parametrize(("delegates", "expected"), [(None, "cpu"), (["reference"], "reference")])
def test_it_runs_the_optimized_graph_on_the_delegates(delegates, expected):
    model = network().eval()
    fast = pg.jit(model, delegates)
    assert_same(fast(X), model(X))
    assert fast.placement["0"] == expected
    assert "1" not in fast.placement  # The batch norm is folded.


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[0].weight.data.mul_(2),
        lambda model: model[1].running_mean[1:].add_(1),
        lambda model: setattr(model[5].bias, "data", pg.ones(2)),
        lambda model: setattr(model[5], "bias", nn.Parameter(pg.ones(2))),
        lambda model: setattr(model[1], "eps", 1.0),
        lambda model: model.load_state_dict({name: x + 1 for name, x in model.state_dict().items()}),
        lambda model: model.append(nn.Tanh()),
        lambda model: model[2].register_forward_hook(lambda module, inputs, y: y + 1),
        lambda model: model[1].train(),
    ],
)
def test_it_sees_a_change_to_the_module(change):
    model = network().eval()
    fast = pg.jit(model)
    before = fast(X)
    change(model)
    assert_same(fast(X), model(X))
    assert not pg.allclose(fast(X), before)


def test_it_sees_a_change_to_a_module_that_it_does_not_call():
    model = network().eval()
    compiled = [pg.jit(model.forward), pg.jit(lambda x: model.forward(x)), partial(pg.jit(type(model).forward), model)]
    for _ in range(2):
        assert_same([fast(X) for fast in compiled], [model(X)] * 3)
        model[5] = nn.Linear(16, 2)


def test_a_gradient_is_of_the_code_that_ran():
    model = network()
    y = pg.jit(model)(X)
    model.eval()
    with pytest.raises(pg.Error, match="has changed since"):
        y.sum().backward()


@pytest.mark.parametrize("as_argument", [False, True])
def test_a_gradient_passes_what_it_changes_in_place(as_argument):
    weight, total = pg.tensor(2.0, requires_grad=True), pg.zeros(())
    with pytest.warns(pg.Notice, match="eagerly"):
        pg.jit(lambda x=total: x.add_(weight * 3) > 0)(*[total] * as_argument)
    total.backward()
    assert weight.grad.item() == 3


def test_a_weight_that_changes_on_every_call_becomes_an_input():
    weight = pg.zeros(3)
    fast, runs = counted(lambda x: x + weight)
    for step in range(1, 9):
        weight += 1
        assert fast(pg.ones(3)).tolist() == [step + 1] * 3
    assert len(runs) == 2


def test_it_sees_a_new_gradient():
    weight = pg.zeros(1, requires_grad=True)
    step = pg.jit(pg.optim.SGD([weight], 1).step)
    for grad in 1.0, None, 2.0, 4.0:
        weight.grad = grad and pg.tensor([grad])
        step()
    assert weight.item() == -7


def test_it_sees_a_variable_that_is_bound_anew():
    weight = pg.ones(1)
    fast = pg.jit(lambda x: x * weight)
    assert fast(pg.ones(1)).item() == 1
    weight = weight * 3
    assert fast(pg.ones(1)).item() == 3


@pytest.mark.parametrize("whole_step", [False, True])
def test_training_through_it_is_eager_training(whole_step):
    def outcome(wrap):
        model = network()
        model[0].requires_grad_(False)
        optimizer, forward = pg.optim.SGD(model.parameters(), 0.1, 0.5), model if whole_step else wrap(model)

        def step(x):
            optimizer.zero_grad()
            loss = forward(x).square().mean()
            loss.backward()
            optimizer.step()
            return loss

        step = wrap(step) if whole_step else step
        losses = [step(X + i) for i in range(3)]
        model.requires_grad_(True)
        return losses, [step(X) for _ in range(2)], model.state_dict(), model.eval()(X), pg.rand(1)

    assert_same(outcome(pg.jit), outcome(lambda function: function))


def test_it_composes_with_derivatives_and_conversion():
    def cube(x, y):
        return (x * x * y).sum()

    fast, x = pg.jit(cube), pg.tensor(2.0, requires_grad=True)
    fast(x, x).backward()
    assert x.grad.item() == 12
    assert pg.grad(pg.grad(fast))(2.0, pg.tensor(3.0)).item() == pg.jit(pg.grad(pg.grad(fast)))(x, x + 1).item() == 6
    assert pg.jvp(fast, (2.0, 3.0), (1.0, 1.0))[1].item() == 16
    assert pg.Interpreter(pg.convert(fast, (x, x))).run({"x": 2.0, "y": 3.0})["output"] == 12


def test_it_changes_arguments_in_place_and_serves_as_a_method():
    class Counter(nn.Module):
        def __init__(self):
            self.total = pg.zeros(2)

        @pg.jit(threads=1)
        def forward(self, x):
            self.total = self.total + x.mul_(2)
            return self.total

    first, second, x = Counter(), Counter(), pg.ones(3)
    assert [counter(x[1:])[0].item() for counter in (first, first, second)] == [2, 6, 8]
    assert x.tolist() == [1, 8, 8]


def test_it_sets_the_attributes_that_the_code_sets():
    class Cell(nn.Module):
        def __init__(self):
            self.weight, self.state, self.penalty = nn.Parameter(pg.tensor(2.0)), pg.zeros(()), None

        def forward(self, x):
            self.state, self.penalty = self.state * self.weight + x, x * x
            return x

    fast, seen = pg.jit(cell := Cell()), []
    with pg.no_grad():
        for x in 1.0, 2.0, 3.0:
            fast(pg.tensor(x))
            seen.append((cell.state, cell.penalty))
    assert [(state.item(), penalty.item()) for state, penalty in seen] == [(1, 1), (4, 4), (11, 9)]
    with pytest.warns(pg.Notice, match="eagerly"):
        fast(pg.tensor(0.0))
    cell.state.backward()
    assert cell.weight.grad.item() == 11


def test_a_result_is_not_overwritten_by_the_next_call():
    fast = pg.jit(pg.exp)
    first = fast(pg.zeros(2))
    fast(pg.ones(2))
    assert first.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (lambda x, y: x.add_(1) + y, [pg.ones(1)] * 2, "reaches it twice"),
        (lambda x: x.exp().backward(), [pg.ones(1, requires_grad=True)], r"use pg\.grad"),
        (lambda x, options: x, [pg.ones(1), {1}], "cannot take a set"),
        (lambda x: pg.while_loop(lambda y: y < 9, lambda y: y + pg.rand(1), x), [np.ones(1)], "random numbers"),
    ],
)
def test_what_it_cannot_follow_is_an_error(function, arguments, message):
    with pytest.raises(pg.Error, match=message):
        pg.jit(function)(*arguments)
