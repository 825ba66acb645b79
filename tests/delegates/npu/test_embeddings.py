"""The mean over a mask and the unit vector that end an embedding model, as they are commonly written."""

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.schema import ops
from pocketgraph.tools import npu
from tests.support import need

torch = need("torch")
F = torch.nn.functional
TOKENS = 40


def expanded_mean(x, mask):
    wide = mask.unsqueeze(-1).expand(x.size()).float()
    return torch.sum(x * wide, 1) / torch.clamp(wide.sum(1), min=1e-9)


def narrow_mean(x, mask):
    return (mask[..., None] * x).sum(1) / mask.sum(1, keepdim=True)


def mean_with_addend(x, mask):
    shown = (mask != 0).float()
    return (x * shown[:, :, None]).sum(1) / (shown.sum(1) + 1e-6)[:, None]


def first_token(x, mask):
    return x[:, 0]


def over_norm(x):
    return x / x.norm(dim=-1, keepdim=True)


def over_root_of_magnitudes(x):
    return x / x.abs().square().sum(-1).sqrt().clamp(min=1e-12)[:, None]


def times_inverse_root(x):
    return torch.rsqrt(x.square().sum(-1, keepdim=True) + 2.0) * x


class Encoder(torch.nn.Module):
    def __init__(self, pool, finish, projects=False):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.dense, self.norm = torch.nn.Embedding(50, 32), torch.nn.Linear(32, 32), torch.nn.LayerNorm(32)
        self.pool, self.finish = pool, finish
        self.project = torch.nn.Linear(32, 16) if projects else torch.nn.Identity()
        self.norm.bias.data.normal_()

    def forward(self, ids, mask):
        return self.finish(self.project(self.pool(self.norm(self.dense(self.table(ids))), mask)))


def sentences(lengths, seed=0):
    ids = np.random.default_rng(seed).integers(0, 50, (len(lengths), TOKENS))
    return ids, (np.arange(TOKENS) < np.array(lengths)[:, None]).astype(np.int64)


def converted(encoder, batch=1, **options):
    """It is calibrated on short sentences only."""
    samples = [sentences([4 + seed % 3] * batch, seed) for seed in range(32)]
    example = tuple(map(torch.from_numpy, samples[0]))
    return pg.convert(
        encoder.eval(), example, quantize="int8", calibration=samples, device="microcontroller", **options
    )


def run_near_pytorch(encoder, result, lengths, delegates=("npu", "cpu")):
    inputs = sentences(lengths, 99)
    (found,) = pg.Interpreter(result, list(delegates)).run(*inputs).values()
    expected = encoder(*map(torch.from_numpy, inputs)).detach().numpy()
    assert 10 * np.log10(np.square(expected).sum() / np.square(found - expected).sum()) > 30
    return found


@pytest.mark.parametrize(
    ("pool", "finish", "projects", "rounding"),
    [
        (expanded_mean, F.normalize, False, "float32"),
        (narrow_mean, over_norm, True, "fixed"),
        (mean_with_addend, times_inverse_root, False, "float32"),
        (narrow_mean, lambda x: x, False, "float32"),
        (narrow_mean, over_root_of_magnitudes, False, "float32"),
        (first_token, F.normalize, False, "float32"),
    ],
)
def test_the_npu_makes_the_embedding_of_a_sentence_of_any_length(pool, finish, projects, rounding):
    encoder = Encoder(pool, finish, projects)
    result = converted(encoder, rounding=rounding)
    nodes, placement = result._model.graph.nodes, pg.Interpreter(result, ["npu", "cpu"]).placement
    after = {nodes[0].output}
    for node in nodes:
        after.update(node.outputs if after.intersection(node.inputs) else ())
    assert isinstance(nodes[0].op, ops.Gather)
    left = {node.op.name for node in nodes if node.output in after and placement[node.name] != "npu"}
    assert left <= {"reshape", "dequantize"}
    assert npu.figures(result._model)["partitions"] == 1
    assert set(pg.Interpreter(result, ["cpu"]).placement.values()) == {"cpu"}
    for length in 5, TOKENS:
        found = run_near_pytorch(encoder, result, [length])
        for other in "cpu", "reference":
            np.testing.assert_array_equal(found, run_near_pytorch(encoder, result, [length], [other]))


def test_each_sentence_of_a_batch_has_its_own_count_and_an_empty_one_gives_zeros():
    encoder = Encoder(expanded_mean, F.normalize)
    result = converted(encoder, batch=3)
    assert any(isinstance(node.op, ops.Matmul) for node in result._model.graph.nodes)
    assert not run_near_pytorch(encoder, result, [1, 0, TOKENS])[1].any()


@pytest.mark.parametrize(
    ("pool", "finish", "options"),
    [
        (lambda x, mask: (x * mask[..., None]).sum(1) / mask.sum(1, True).float().clamp(min=8), lambda x: x, {}),
        (lambda x, mask: (x * mask[..., None]).sum(1) / (1 - mask).sum(1, True), lambda x: x, {}),
        (first_token, lambda x: F.normalize(x, eps=20.0), {}),
        (first_token, lambda x: x / (x + 1).norm(dim=-1, keepdim=True), {}),
        (lambda x, mask: x[:, :32], lambda x: x / x.norm(dim=-1)[:, None], {}),
        (narrow_mean, F.normalize, {"keep_float": "div*"}),
    ],
    ids=["floor", "another mask", "epsilon", "another length", "another axis", "kept"],
)
def test_what_only_looks_alike_stays_as_it_is(pool, finish, options):
    encoder = Encoder(pool, finish)
    result = converted(encoder, **options)
    assert not any(isinstance(node.op, ops.Matmul | ops.RmsNorm) for node in result._model.graph.nodes)
    run_near_pytorch(encoder, result, [5])
