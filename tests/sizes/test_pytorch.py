"""Sizes that depend on data in PyTorch's code, imported from PyTorch and captured from our own API."""

import numpy as np
import pytest

import pocketgraph as pg
from tests.converter.formats.pytorch.support import Call, normal, results, torch
from tests.sizes.support import assert_gives, assert_same, converted


def positives(x):
    return (x[:, 0] > 0).sum()


def assigned(x):
    y = x.clone()
    y[x > 0] = x[x > 0].cumsum(0)
    return y


BOTH = {
    "rows by a mask": lambda t, x: x[x[:, 0] > 0].softmax(0),
    "elements by a mask": lambda t, x: (x[x > 0] * 2, x.masked_select(x[0] > 0).sum()),
    "columns by a mask": lambda t, x: x[1:, x[0] > 0],
    "a mask of a selection": lambda t, x: (y := x[x[:, 0] > 0])[y[:, 1] > 0][:2],
    "assignment": lambda t, x: assigned(x),
    "nonzero": lambda t, x: (x.relu().nonzero(), *t.where(x > 0)),
    "unique": lambda t, x: t.unique(x.round() + 0, return_inverse=True, return_counts=True),
    "unique rows": lambda t, x: t.unique((x > 0).long(), dim=0, return_inverse=True),
    "repeats": lambda t, x: x.repeat_interleave((x[:, 0] * 2).relu().long(), dim=0),
    "a product of none": lambda t, x: (y := x[x[:, 0] > 0]).T @ y,
}
BY_A_NUMBER = {
    "top k": lambda t, x, n: tuple(x[:, 1].topk(n)),
    "slice": lambda t, x, n: (x[:n], x[n:] * 2, x[: n - 4]),
    "range": lambda t, x, n: t.arange(n) * 2,
    "zeros": lambda t, x, n: t.zeros(n, 2),
}
SAMPLES = normal(6, 3), -1 - normal(6, 3).abs(), normal(6, 3).abs() + 0.1


def check(model, function):
    for x in SAMPLES:
        assert_gives(model, [x], results(function, x))


@pytest.mark.parametrize("name", BOTH)
def test_selections(name):
    def function(x):
        return BOTH[name](torch, x)

    check(converted(Call(function), SAMPLES[0]), function)
    check(converted(lambda x: BOTH[name](pg, x), SAMPLES[0].numpy()), function)
    eager = BOTH[name](pg, pg.tensor(SAMPLES[0].numpy()))
    assert_same([y.numpy() for y in (eager if isinstance(eager, tuple) else [eager])], results(function, SAMPLES[0]))


@pytest.mark.parametrize("name", BY_A_NUMBER)
def test_a_computed_number_as_a_size(name):
    def function(x):
        return BY_A_NUMBER[name](torch, x, positives(x).item())

    check(converted(Call(function), SAMPLES[0]), function)
    check(converted(lambda x: BY_A_NUMBER[name](pg, x, positives(x)), SAMPLES[0].numpy()), function)


def test_runs_of_equal_elements():
    def function(x):
        return torch.unique_consecutive((x > 0).long(), return_inverse=True, return_counts=True)

    check(converted(Call(function), SAMPLES[0]), function)


def test_a_free_batch_beside_a_count():
    model = converted(Call(lambda x: x[x[:, 0] > 0]), SAMPLES[0], input_shape={"x_0": "batch,3"})
    for x in normal(1, 3), normal(40, 3):
        assert_gives(model, [x], [x[x[:, 0] > 0]])


def test_counts_that_must_fit_together_can_be_placed():
    def function(x):
        return torch.cat([x[x > 0], x[x <= 0]]).reshape(6, 3)

    model = converted(Call(function), SAMPLES[0], device="phone")
    check(model, function)


def test_a_count_inside_a_branch_is_refused():
    def function(x):
        return pg.cond(x.sum() > 0, lambda x: x[x > 0].sum(), lambda x: x.sum(), (x,))

    with pytest.raises(pg.Error, match=r"a size cannot depend on data inside pg\.cond"):
        pg.convert(function, (np.ones(3, np.float32),))


@pytest.mark.parametrize("arguments", [(), (0,), (1, True)])
def test_median(arguments):
    for x in normal(6, 3), normal(5, 4).index_fill(0, torch.tensor(1), np.nan):
        found = pg.tensor(x.numpy()).median(*arguments)
        assert_same([y.numpy() for y in (found if arguments else [found])], results(lambda x: x.median(*arguments), x))
