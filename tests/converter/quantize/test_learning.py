"""`--effort best`."""

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.converter.options import Effort, QuantizeOptions, Scheme, silent
from pocketgraph.converter.quantize.layers import with_graph
from pocketgraph.converter.quantize.learning import learn
from pocketgraph.converter.quantize.lowering import Lowering
from pocketgraph.converter.quantize.preparation import Job, prepare
from pocketgraph.schema import ops
from tests.converter.quantize.networks import Network, fidelity, inverted_residual, noise, sentences, transformer


def before_and_after(model, scheme, samples):
    prepared, recipe = prepare(model, Job(QuantizeOptions(Scheme(scheme), Effort.BEST), samples, silent))
    lowering = Lowering(prepared.graph, recipe)
    return (with_graph(prepared, graph) for graph in (lowering.graph, learn(prepared, lowering, samples, silent)))


def test_a_later_block_learns_to_round_against_the_errors_of_an_earlier_one():
    b = Network()
    x = b.input("x", (64, 32))
    for i in range(6):
        x = b(ops.ADD, x, b.linear(f"layer{i}", x, 32))
    model = b.model(x)
    before, after = before_and_after(model, "int4", noise(model, 16))
    assert fidelity(model, after) > fidelity(model, before) + 1
    assert not np.array_equal(before.graph.nodes[-2].inputs[1].elements, after.graph.nodes[-2].inputs[1].elements)


def test_a_range_shrinks_to_the_channels_that_matter():
    b = Network()
    gains = np.where(np.arange(16) == 0, 8.0, 1.0)
    x = b(ops.Unary(ops.UnaryKind.ABS), b.conv("wide", b.input("x", (1, 8, 8, 8)), 16, 1, gains=gains))
    model = b.model(b(ops.Conv(), x, b.floats(b.rng.normal(size=(8, 1, 1, 16)) * (gains == 1))))
    before, after = before_and_after(model, "int8", noise(model, 48))
    assert fidelity(model, after) > fidelity(model, before) + 1


@pytest.mark.parametrize(
    ("model", "samples"),
    [(transformer(), sentences(24)), (inverted_residual(), noise(inverted_residual(), 24))],
    ids=["transformer", "depthwise"],
)
def test_best_does_no_harm(model, samples):
    samples, unseen = samples[:16], samples[16:]
    fast, best = (pg.convert(model, quantize="int8", calibration=samples, effort=e)._model for e in Effort)
    assert fidelity(model, best, unseen) > fidelity(model, fast, unseen) - 0.3


def test_best_needs_samples():
    with pytest.raises(pg.Error, match="--effort best learns from samples"):
        pg.convert(transformer(), quantize="int4", effort="best")
