"""Random ops: the generator, its seeds, and what the checks say of it."""

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.converter.runners import open_file
from pocketgraph.converter.targets import Format
from pocketgraph.schema import ops
from tests.sizes.support import converted
from tests.support import need

X = np.zeros(10_001, np.float32)


@pytest.fixture(scope="module")
def model():
    return converted(lambda x: (pg.rand_like(x), pg.rand_like(x), pg.randn_like(x), pg.randint(3, 7, x.shape)), X)


def drawn(model, calls=1, **options):
    interpreter = pg.Interpreter(model, **options)
    return [list(interpreter.run(X).values()) for _ in range(calls)]


def test_philox_gives_the_known_answers_of_its_authors():
    assert ops.philox((0, 0, 0, 0), (0, 0)).tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    pi = ops.philox((0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344), (0xA4093822, 0x299F31D0))
    assert pi.tolist() == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


def test_the_draws_have_their_distributions(model):
    ((uniform, other, normal, integers),) = drawn(model, seed=1)
    np.testing.assert_allclose(np.sort(uniform), np.linspace(0, 1, X.size), atol=0.02)
    np.testing.assert_allclose(np.quantile(normal, [0.0228, 0.1587, 0.5, 0.8413, 0.9772]), range(-2, 3), atol=0.08)
    assert np.abs(np.corrcoef([uniform, other, normal, np.roll(normal, 1)]) - np.eye(4)).max() < 0.04
    np.testing.assert_allclose(np.bincount(integers) / X.size, [0, 0, 0, 0.25, 0.25, 0.25, 0.25], atol=0.02)


def test_one_seed_gives_the_same_on_every_backend(model):
    seed = 2**40 + 5
    expected = drawn(model, 2, seed=seed, delegates=["reference"])
    for threads in 1, 3:
        for found, wanted in zip(drawn(model, 2, seed=seed, threads=threads), expected, strict=True):
            assert all(np.array_equal(found[i], wanted[i]) for i in (0, 1, 3))
            np.testing.assert_allclose(found[2], wanted[2], atol=1e-5)


def test_seeds_and_calls_differ_and_a_reset_repeats(model):
    firsts = [each[0] for seed in (1, 2, None, None) for each in drawn(model, 2, seed=seed)]
    assert len({x.tobytes() for x in firsts}) == 8
    interpreter = pg.Interpreter(model, seed=1)
    interpreter.run(X)
    interpreter.reset()
    assert np.array_equal(next(iter(interpreter.run(X).values())), firsts[0])
    with pytest.raises(pg.Error, match="the seed is -1"):
        pg.Interpreter(model, seed=-1)


def test_each_trip_of_a_loop_draws_anew():
    def total(x):
        return pg.while_loop(lambda i, y: i < 16, lambda i, y: (i + 1, y + pg.randn_like(y)), (pg.tensor(0), x))[1]

    for delegate in "cpu", "reference":
        ((y,),) = drawn(converted(total, X), seed=0, delegates=[delegate])
        assert y.std() == pytest.approx(4, abs=0.1)


@pytest.mark.parametrize(("format", "package"), [(Format.ONNX, "onnxruntime"), (Format.TFLITE, "ai_edge_litert")])
def test_an_export_draws_in_its_own_runtime_and_imports_again(format, package, tmp_path):
    need(package)
    path = tmp_path / f"model{format.suffix}"
    converted(lambda x: (x + pg.randn_like(x) * 2, pg.rand_like(x)), X, to=format).save(path)
    again = converted(path)
    for normal, uniform in open_file(format, path).run([X]), drawn(again, seed=0)[0]:
        assert (normal.std(), uniform.mean()) == pytest.approx((2, 0.5), abs=0.1)


def test_pytorchs_random_functions_have_their_means():
    torch = need("torch")

    class Draws(torch.nn.Module):
        def forward(self, x):
            classes = torch.multinomial(torch.tensor([1.0, 0, 3]), len(x), replacement=True)
            plain = torch.bernoulli(x + 0.25), torch.normal(x + 2, 0.5), x.clone().uniform_(2, 4), torch.rand_like(x)
            return *plain, torch.randint(2, 5, x.shape), torch.randperm(len(x)) / len(x), classes, torch.randn(len(x))

    means = [y.mean() for y in drawn(converted(Draws(), torch.tensor(X)), seed=0)[0]]
    assert means == pytest.approx([0.25, 2, 3, 0.5, 3, 0.5, 1.5, 0], abs=0.04)


def test_a_generator_repeats_and_leaves_the_default_one_alone():
    def draws(generator):
        data = pg.utils.data.TensorDataset(pg.arange(20))
        part, _ = pg.utils.data.random_split(data, [15, 5], generator=generator)
        (batch,) = next(iter(pg.utils.data.DataLoader(part, 15, shuffle=True, generator=generator)))
        return [*batch.tolist(), *pg.randn(3, generator=generator).tolist()]

    pg.manual_seed(0)
    first, second, other = (draws(pg.Generator().manual_seed(seed)) for seed in (4, 4, 5))
    after = pg.rand(3)
    pg.manual_seed(0)
    assert first == second != other
    assert pg.equal(after, pg.rand(3))
