"""Random numbers, as a function of a key and a position, so that every backend and thread count draws the same."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import StrEnum, auto

import numpy as np

from pocketgraph.schema import dims
from pocketgraph.schema.dims import Shape
from pocketgraph.schema.errors import require
from pocketgraph.schema.op import Op
from pocketgraph.schema.ops.base import check_sizes
from pocketgraph.schema.types import Array, DType, TensorType

RANDOM_KEY = "pocketgraph.random_key"
"""The state of a model that draws random numbers: its seed and its count of calls, as two int64."""

_WORD = 0xFFFFFFFF


def philox(counter: tuple[Array | int, ...], key: tuple[int, int]) -> Array:
    """Philox4x32 with ten rounds (Salmon and others, 2011): four words for each counter of four, along a last axis."""
    a, b, c, d = np.broadcast_arrays(*(np.asarray(word, np.uint64) for word in counter))
    for _ in range(10):
        first, second = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, c = (second >> np.uint64(32)) ^ b ^ np.uint64(key[0]), (first >> np.uint64(32)) ^ d ^ np.uint64(key[1])
        b, d = second & np.uint64(_WORD), first & np.uint64(_WORD)
        key = (key[0] + 0x9E3779B9) & _WORD, (key[1] + 0xBB67AE85) & _WORD
    return np.stack([a, b, c, d], -1).astype(np.uint32)


class RandomKind(StrEnum):
    UNIFORM = auto()
    """From 0 up to 1: the top 24 bits of a word."""
    NORMAL = auto()
    """Of mean 0 and variance 1: Box and Muller's transform of each two uniform numbers."""


@dataclass(frozen=True)
class Random(Op):
    """float32 draws. Elements `4 * i` and on come from Philox keyed by the seed, at the counter `(i, stream, calls)`.

    An importer leaves the key out. `randomness.with_key` then supplies it, and gives each node a stream of its own.
    """

    kind: RandomKind
    shape: Shape
    stream: int = 0

    kinds = RandomKind
    folds = False

    def infer(self, key: TensorType | None = None) -> TensorType:
        require(key in (None, TensorType(DType.INT64, (2,))), f"its key is {key}, but must be two int64")
        require(0 <= self.stream < 1 << 31, f"its stream is {self.stream}")
        return TensorType(DType.FLOAT32, check_sizes(self.shape))

    def compute(self, key: Array | None = None) -> Array:
        shape, (seed, calls) = dims.static(self.shape), (0, 0) if key is None else key.tolist()
        count = math.prod(shape)
        counter = np.arange(-(-count // 4)), self.stream, calls & _WORD, calls >> 32 & _WORD
        draws = (philox(counter, (seed & _WORD, seed >> 32 & _WORD)) >> 8).reshape(-1, 2) * 2.0**-24
        if self.kind is RandomKind.NORMAL:
            radius, angle = np.sqrt(-2 * np.log(1 - draws[:, :1])), 2 * math.pi * draws[:, 1:]
            draws = radius * np.concatenate([np.cos(angle), np.sin(angle)], 1)
        return np.asarray(draws.ravel()[:count].reshape(shape), np.float32)
