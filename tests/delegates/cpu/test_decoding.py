"""A decoder's cache as a state. The kernels themselves have their cases in the conformance suite."""

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.converter.eager.nn.decoding import KeyValueCache
from tests.support import need

CONTEXT, HEADS, KEY_HEADS, FEATURES = 128, 6, 2, 24


class Attending(pg.nn.Module):
    """A bad `index` fails the call after the cache has been written."""

    def __init__(self, restarts=False):
        super().__init__()
        self.cache, self.restarts = KeyValueCache(CONTEXT, KEY_HEADS, FEATURES), restarts
        self.register_buffer("length", pg.tensor(np.int32(0)))

    def forward(self, query, key, value, index):
        if self.restarts:
            before = self.cache.attend(query, pg.tensor(np.int32(1)))
            self.cache.write(key, value, pg.tensor(np.int32(0)))
            return before + self.cache.attend(query, pg.tensor(np.int32(1)))[index]
        mixed = self.cache(query, key, value, self.length)
        self.length += query.shape[0]
        return mixed + 0 * mixed[index]


def positions(count, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=(count, heads, FEATURES)).astype(np.float32) for heads in (HEADS, KEY_HEADS, KEY_HEADS)]


def converted(**options):
    shapes = {
        name: f"n,{x.shape[1]},{FEATURES}" for name, x in zip(("query", "key", "value"), positions(1), strict=True)
    }
    return pg.convert(Attending(**options).eval(), (*positions(3), np.int32([0])), input_shape=shapes)


def opened(delegate="cpu", **options):
    return pg.Interpreter(converted(**options), [delegate], threads=2)


def feed(interpreter, inputs, first=0, end=None, index=0):
    return interpreter.run(*(x[first:end] for x in inputs), np.int32([index]))["output"]


@pytest.mark.parametrize("delegate", ["cpu", "reference"])
@pytest.mark.parametrize("piece", [1, 37, CONTEXT])
def test_pieces_give_pytorchs_attention(delegate, piece):
    torch = need("torch")
    query, key, value = inputs = positions(CONTEXT)
    stored = (torch.tensor(x).transpose(0, 1) for x in (query, *(x.astype("f2").astype("f4") for x in (key, value))))
    expected = torch.nn.functional.scaled_dot_product_attention(*stored, is_causal=True, enable_gqa=True)
    interpreter = opened(delegate)
    found = np.concatenate([feed(interpreter, inputs, i, i + piece) for i in range(0, CONTEXT, piece)])
    np.testing.assert_allclose(found, expected.transpose(0, 1), atol=1e-5)
    assert set(interpreter.placement.values()) == {delegate}


@pytest.mark.parametrize("delegate", ["cpu", "reference"])
def test_a_failed_call_leaves_the_cache_as_it_was(delegate):
    inputs, interpreter = positions(20), opened(delegate)
    expected = feed(interpreter, inputs)
    interpreter.reset()
    feed(interpreter, inputs, 0, 9)
    with pytest.raises(pg.Error, match="out of range"):
        feed(interpreter, [np.full_like(x, np.nan) for x in positions(30)], index=99)
    with pytest.raises(pg.Error, match="cache"):
        feed(interpreter, positions(CONTEXT - 8))
    np.testing.assert_allclose(feed(interpreter, inputs, 9), expected[9:], atol=1e-6)


def test_a_write_over_filled_positions_is_not_in_place():
    first, second, interpreter = positions(1), positions(1, seed=1), opened(restarts=True)
    feed(interpreter, first)
    with pytest.raises(pg.Error, match="out of range"):
        feed(interpreter, positions(1, seed=2), index=99)
    expected = np.repeat(first[2] + second[2], HEADS // KEY_HEADS, axis=1)
    np.testing.assert_allclose(feed(interpreter, second), expected, atol=3e-3)
