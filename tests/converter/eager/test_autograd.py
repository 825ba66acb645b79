import gc
import math
import tracemalloc

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph import nn
from tests.converter.eager.twins import assert_same


def textbook(a, b):
    return pg.log(a) + a * b - pg.sin(b)


def test_the_textbook_function_in_both_modes():
    a, b = pg.tensor(2.0, requires_grad=True), pg.tensor(5.0, requires_grad=True)
    textbook(a, b).backward()
    forward = [pg.jvp(textbook, (2.0, 5.0), direction)[1] for direction in ((1.0, 0.0), (0.0, 1.0))]
    for found in (a.grad, b.grad), pg.grad(textbook, (0, 1))(2.0, 5.0), forward:
        assert [x.item() for x in found] == pytest.approx([5.5, 1.7163], abs=1e-4)


def test_derivatives_nest_in_any_order():
    def forward(function):
        return lambda x: pg.jvp(function, (x,), (1.0,))[1]

    for outer, middle, inner in np.ndindex(2, 2, 2):
        modes = pg.grad, forward
        assert modes[outer](modes[middle](modes[inner](pg.sin)))(1.0).item() == pytest.approx(-math.cos(1))


def test_an_inner_derivative_is_not_confused_with_the_outer_one():
    assert pg.grad(lambda x: x * pg.grad(lambda y: x + y)(x))(3.0).item() == 1


def test_grad_takes_nested_arguments_and_leaves_no_trace():
    weights = {"w": pg.tensor([1.0, 2.0], requires_grad=True), "unused": [pg.ones(1)]}
    grads, extra = pg.grad(lambda p: ((p["w"] ** 2).sum(), "extra"), has_aux=True)(weights)
    assert (grads["w"].tolist(), grads["unused"][0].tolist(), extra, weights["w"].grad) == ([2, 4], [0], "extra", None)


def test_the_graph_is_freed_unless_it_is_retained():
    x = pg.tensor(3.0, requires_grad=True)
    y = x * x
    y.backward(retain_graph=True)
    y.backward()
    assert x.grad.item() == 12
    with pytest.raises(pg.Error, match=r"freed.*retain_graph=True"):
        y.backward()


class Square(pg.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return grad.mul_(ctx.saved_tensors[0]) * 2


@pytest.mark.parametrize(
    "function", [pg.sin, Square.apply, pg.jit(pg.sin), lambda x: pg.checkpoint(pg.sin, x), lambda x: x.clamp(0, 3)]
)
@pytest.mark.parametrize("change", [lambda x: x.add_(1), lambda x: x[0].zero_(), lambda x: x.data.mul_(2)])
def test_changing_what_a_gradient_needs_is_an_error(function, change):
    x = pg.ones(2, requires_grad=True) * 2
    y = function(x).sum()
    change(x)
    with pytest.raises(pg.Error, match="changed in place"):
        y.backward()


def test_changing_a_leaf_in_place_needs_no_grad():
    with pytest.raises(pg.Error, match="no_grad"):
        pg.ones(2, requires_grad=True)[0] = 3


def test_a_custom_backward_may_change_its_gradient_in_place():
    x = pg.tensor([3.0], requires_grad=True)
    (x * 1 + Square.apply(x)).backward()
    assert x.grad.item() == 7


class NumpySine(pg.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = np.cos(x.numpy())
        return pg.tensor(np.sin(x.numpy()))

    @staticmethod
    def backward(ctx, grad):
        return pg.tensor(grad.numpy() * ctx.slope)


def test_a_custom_op_converts_if_it_is_written_in_our_ops():
    x = np.float32([1, 2])
    assert pg.Interpreter(pg.convert(lambda x: Square.apply(x), (x,))).run(x)["output"].tolist() == [1, 4]
    assert pg.grad(NumpySine.apply)(1.0).item() == pytest.approx(math.cos(1))
    with pytest.raises(pg.Error, match="custom op NumpySine"):
        pg.convert(lambda x: NumpySine.apply(x), (x,))


def test_forward_mode_passes_a_custom_op_if_its_backward_is_in_our_ops():
    assert pg.jvp(Square.apply, (3.0,), (1.0,))[1].item() == 6
    with pytest.raises(pg.Error, match="NumpySine"):
        pg.jvp(NumpySine.apply, (3.0,), (1.0,))


@pytest.mark.parametrize(("returned", "message"), [((), "returns 0 gradients"), (pg.ones(3), r"returns shape \(3,\)")])
def test_a_custom_backward_is_checked(returned, message):
    class Wrong(Square):
        backward = staticmethod(lambda ctx, grad: returned)

    with pytest.raises(pg.Error, match=f"Wrong.backward {message}"):
        Wrong.apply(pg.ones(2, requires_grad=True)).sum().backward()


def test_a_chain_of_ten_thousand_ops_differentiates():
    x = y = pg.tensor(1.0, dtype=pg.float64, requires_grad=True)
    for _ in range(10_000):
        y = y * 1.0001
    y.backward()
    del y  # Freeing the chain must not recurse either.
    assert x.grad.item() == pytest.approx(1.0001**10_000)


def test_memory_stays_flat_over_a_thousand_steps():
    weight = pg.ones(256, requires_grad=True)
    optimizer, counts = pg.optim.SGD([weight], 1e-3, momentum=0.9), []
    gc.collect()
    gc.disable()  # A step's tensors must go at once, not when a cycle is collected.
    try:
        for step in range(1000):
            optimizer.zero_grad()
            weight.tanh().sum().backward()
            optimizer.step()
            if step in (100, 999):
                counts.append(len(gc.get_objects()))
    finally:
        gc.enable()
    assert counts[1] - counts[0] < 100


def test_checkpointing_changes_no_gradient_statistic_or_random_number():
    def outcome(call):
        pg.manual_seed(0)
        block = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, momentum=None), nn.Dropout(), nn.Tanh())
        x = pg.randn(6, 4, requires_grad=True)
        outside = x.exp()
        inner = call(lambda h, scale: {"y": call(block, h) * outside * scale, "top": h.argmax()}, x, scale=2)
        y = call(block, inner["y"]) + call(block, x.detach())
        (slope,) = pg.autograd.grad(y.sum(), x, create_graph=True)
        slope.square().sum().backward()
        return y, inner, x.grad, [p.grad for p in block.parameters()], block.state_dict(), pg.rand(1)

    assert_same(outcome(pg.checkpoint), outcome(lambda function, *given, **named: function(*given, **named)))


def test_checkpointing_halves_the_peak_of_a_deep_stack():
    segments = [nn.Sequential(*(nn.Tanh() for _ in range(8))) for _ in range(8)]

    def peak(call):
        tracemalloc.start()
        x = pg.ones(1 << 15, requires_grad=True)
        for segment in segments:
            x = call(segment, x)
        x.sum().backward()
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(pg.checkpoint) < peak(lambda segment, x: segment(x)) / 2
