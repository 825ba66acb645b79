"""A model with free sizes is calibrated at one size, and must hold at the others."""

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph import nn
from pocketgraph.converter.eager.capture.model import capture
from pocketgraph.schema import dims
from pocketgraph.schema.types import DType
from tests.converter.eager.twins import lines, run
from tests.converter.quantize.networks import quantized, summary
from tests.support import run_reference, sqnr

VARYING = """
x + n
x.mean(1, True) * n
x / n
(x + positions) * 8
torch.cat([(x + positions) * 8, x.sigmoid()], 1)
(x + positions).relu() + x
x + table[:n]
x + table[torch.arange(n)]
x + (positions / 100).sin() * 8
x.sum(1, True)
x.sum(1, True) / n**0.5
(x.sum(1, True) / 200).tanh()
x.cumsum(1)
x.mT @ x
x.softmax(1)
x.log_softmax(1)
(x + positions).argmax(1, True).float()
torch.cond(x.mean() > 0, lambda: x.sum(1, True), lambda: x.mean(1, True))
"""
STEADY = """
x.sum(1, True) / n
(x * x).sum(1, True).sqrt() * n**-0.5
(x * (x > 0.2)).sum(1, True) / (x > 0.2).sum(1, True).clamp(min=1)
(x @ x.mT).softmax(2) @ x
F.layer_norm(x + table[:n], (8,))
F.adaptive_avg_pool1d(x.mT, 2).mT
x.amax(1, True)
x.sum(2, True) + x
"""


def sequences(count, length):
    rng = np.random.default_rng(length)
    return (rng.random((count, 1, 1, 8)) * 0.8 + rng.random((count, 1, length, 8)) * 0.2).astype(np.float32)


def network(program):
    """`program` stands between two layers."""
    pg.manual_seed(0)
    first, last, table = nn.Linear(8, 8), nn.Linear(8, 8), pg.linspace(0, 20, 128)[:, None] * pg.rand(8)
    nn.init.uniform_(first.weight, 0, 0.3)
    nn.init.zeros_(last.bias)

    def forward(x):
        n = x.shape[1]
        return last(run(program, pg, x=first(x), n=n, positions=pg.arange(n)[:, None] + 0.5, table=table))

    return capture(forward, (sequences(1, 32)[0],), {"x": (1, dims.symbol("n", 1, 128), 8)})


SAMPLES = [{"x": x} for x in sequences(32, 32)]


@pytest.mark.parametrize("program", lines(VARYING + STEADY))
@pytest.mark.parametrize("scheme", ["int8", "int16x8"])
def test_other_sizes_than_the_samples_keep_their_signal(program, scheme):
    model = network(program)
    result = quantized(model, scheme, SAMPLES)
    for length in 4, 128:
        inputs = sequences(4, length)
        assert sqnr(*(np.stack([run_reference(each, x)[0] for x in inputs]) for each in (model, result))) > 25
    *_, last = (node for node in result.graph.nodes if node.op.name == "linear")
    assert (last.inputs[0].quantization is not None) == (program in lines(STEADY)), summary(result)


def test_an_output_that_grows_stays_float_and_says_so():
    model = network("x + positions")
    with pytest.warns(pg.Notice, match='output "output" stays float32.*--input-shape'):
        result = quantized(model, samples=SAMPLES, io_type=DType.INT8)
    assert [value.dtype for value in (*result.graph.inputs, *result.graph.outputs)] == [DType.INT8, DType.FLOAT32]
