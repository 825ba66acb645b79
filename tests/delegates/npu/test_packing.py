"""The code for weights."""

import numpy as np
import pytest

from pocketgraph.delegates.npu.packing import NIBBLES, Codec, best_codec
from pocketgraph.schema.errors import Error


def test_a_run_worked_by_hand():
    # They fold to 0, 1, 6, 0, 2. Less 1, those that are not 0 have the low bits 0, 1, 1 and the high bits 0, 2, 0.
    packed = Codec(0, 1, unary=True, sparse=True).pack(np.array([0, -1, 3, 0, 1], np.int8))
    assert packed.tolist() == [0b01101000, 0b01100000, 0b10011000]


@pytest.mark.parametrize("seed", range(40))
def test_any_weights_come_back_from_any_code(seed):
    rng = np.random.default_rng(seed)
    codec = Codec(int(rng.choice([0, 128, 77])), seed % 8, unary=True, sparse=seed % 3 == 0)
    weights = rng.integers(0, 256, rng.integers(1, 70), np.uint8) if seed % 5 else np.full(9, codec.centre, np.uint8)
    packed = codec.pack(weights)
    assert len(packed) == codec.size(weights)
    np.testing.assert_array_equal(codec.unpack(packed, len(weights)), weights)


def test_the_best_code_is_near_the_entropy():
    weights = np.rint(np.random.default_rng(0).laplace(0, 10, 20000)).clip(-128, 127).astype(np.int8)
    shares = np.unique(weights, return_counts=True)[1] / weights.size
    assert 8 * best_codec(weights, 0).size(weights) / weights.size < 0.2 - shares @ np.log2(shares)


def test_weights_that_are_all_zero_still_take_bytes():
    weights = np.zeros(4096, np.int8)
    assert 0 < best_codec(weights, 0).size(weights[:1]) <= best_codec(weights, 0).size(weights) == 512


def test_a_code_that_would_lose_bits_is_refused():
    with pytest.raises(Error, match="do not fit"):
        NIBBLES.size(np.array([8], np.int8))
