import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph import nn
from tests.converter.eager.twins import assert_same, normal


def converted(function, *examples, **options):
    """The function that runs the converted model, and the names of its ops."""
    model = pg.convert(function, examples, **options)
    interpreter = pg.Interpreter(model)
    return lambda *inputs: [*interpreter.run(*inputs).values()], [node.op.name for node in model._model.graph.nodes]


def collatz(n):
    def advance(n, steps):
        return pg.cond(n % 2 == 0, lambda n: n // 2, lambda n: 3 * n + 1, (n,)), steps + 1

    return pg.while_loop(lambda n, steps: n > 1, advance, (n, 0))[1]


def test_a_converted_loop_runs_as_often_as_its_input_says():
    run, names = converted(collatz, pg.tensor(3))
    assert names == ["while"]
    assert [run(n)[0] for n in (1, 6, 27)] == [collatz(pg.tensor(n)).item() for n in (1, 6, 27)] == [0, 8, 111]


def test_python_control_flow_unrolls():
    def model(x, deep):
        for _ in range(3 if deep else 1):
            x = x.sin()
        return x

    assert converted(model, pg.ones(2), True)[1] == ["sin"] * 3


def test_branches_and_bodies_read_layers_and_tensors_from_outside():
    layer = nn.Linear(3, 3)

    def model(x):
        outside = x.exp()
        y = pg.cond(x.sum() > 0, lambda: {"y": layer(x) + outside, "k": 1}, lambda: {"y": outside, "k": 2})
        _, z = pg.while_loop(lambda i, z: i < y["k"], lambda i, z: (i + 1, layer(z) * outside), (0, y["y"]))
        return y["y"], z

    run, _ = converted(model, pg.ones(2, 3), input_shape=["x=rows:1..9,3"])
    for x in abs(normal(2, 3)), -abs(normal(5, 3)):
        assert_same(run(x), model(pg.tensor(x)))


def test_the_gradient_of_a_branch_is_a_branch():
    def loss(x, w):
        outside = w * w
        return pg.cond(x.sum() > 0, lambda x: x * x * outside, lambda x: -3 * x, (x,)).sum()

    run, _ = converted(pg.grad(loss, (0, 1)), pg.ones(2), pg.ones(2))
    assert [x.tolist() for x in run([1, 2], [3, 1])] == [[18, 4], [6, 8]]
    assert [x.tolist() for x in run([1, -2], [3, 1])] == [[-3, -3], [0, 0]]


def test_the_gradient_of_a_loop_is_a_loop():
    def power(x, scale):
        outside = x * scale
        return pg.while_loop(lambda i, y: y < 100, lambda i, y: (i + 1, y * outside), (0, x))[1]

    slopes = pg.grad(power, (0, 1))
    run, _ = converted(slopes, pg.tensor(2.0), pg.tensor(2.0))
    for point, expected in ((3.0, 1.0), [5 * 3**4, 4 * 3**5]), ((5.0, 2.0), [3 * 100, 500]), ((200.0, 1.0), [1, 0]):
        assert run(*point) == [x.item() for x in slopes(*point)] == expected
    curvature = pg.jit(pg.grad(pg.grad(power)))
    assert curvature(pg.tensor(3.0), pg.tensor(1.0)).item() == 20 * 3**3


@pytest.mark.parametrize("capture", [lambda f, x: pg.convert(f, (x,)), lambda f, x: pg.jit(f)(x)])
@pytest.mark.parametrize(
    "model",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x * max(x[0], x[1]),
        lambda x: x * x[0].item(),
        lambda x: pg.tensor(np.asarray(x)),
        lambda x: pg.tensor([x[0], x[1]]),
    ],
)
def test_a_value_is_never_frozen_in(capture, model):
    with pytest.raises(pg.Error, match=rf"test_control\.py:{model.__code__.co_firstlineno}: .*pg\.cond"):
        capture(model, pg.ones(2))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: pg.cond(x > 0, lambda: x, lambda: x), "one element"),
        (lambda x: pg.cond(x[0] > 0, lambda: x, lambda: x[0]), r"\(float32\[2\]\) and \(float32\[\]\)"),
        (lambda x: pg.cond(x[0] > 0, lambda: {"a": x}, lambda: {"b": x}), "arrange their results differently"),
        (lambda x: pg.cond(x[0] > 0, lambda: x.add_(1), lambda: x), "changes a tensor outside it"),
        (lambda x: pg.cond(x[0] > 0, lambda: None, lambda: None), "not None"),
        (lambda x: pg.while_loop(lambda y: y[0] > 0, lambda y: pg.cat([y, y]), (x,)), "types and shapes"),
    ],
)
def test_a_slip_is_one_clear_error(model, message):
    with pytest.raises(pg.Error, match=message):
        pg.convert(model, (pg.ones(2),))
