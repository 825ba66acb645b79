"""The ops of a transformer that decodes: a cache of keys and values, attention on it, and two fused steps.

A cache is float16, and holds its positions in tiles. Values are (heads, tiles, positions, features). Keys are
(heads, tiles, features, positions), so that a vector of scores needs no sum across its lanes. How many positions are
filled is data, and not a size, so one plan serves every step.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pocketgraph.schema import dims
from pocketgraph.schema.errors import Error, require
from pocketgraph.schema.op import Emitter, Op, T
from pocketgraph.schema.ops.base import check_rank, check_shape
from pocketgraph.schema.ops.elementwise import ADD, MUL, SUB, Unary, UnaryKind
from pocketgraph.schema.ops.families import Compound
from pocketgraph.schema.ops.movement import Concat, Reshape, Slice
from pocketgraph.schema.ops.special import softmax
from pocketgraph.schema.types import Array, DType, TensorType

CACHE_TILE = 64
"""The positions in one tile of a cache."""


def _check_operands(rows: TensorType, position: TensorType, *caches: TensorType) -> None:
    check_rank("input", rows, 3)
    require(rows.dtype is DType.FLOAT32, f"it takes float32 positions, not {rows.dtype}")
    require(position == TensorType(DType.INT32, ()), f"a cache's length must be an int32 scalar, not {position}")
    for cache in caches:
        check_rank("cache", cache, 4)
        require(cache.dtype is DType.FLOAT16 and dims.is_static(cache.shape), "a cache is float16, of a fixed size")


@dataclass(frozen=True)
class CacheWrite(Op):
    """The cache with `rows`, which are (positions, heads, features), from position `start` on.

    Where the cache and `start` are both states, a runtime may write in place. A call that fails later has then changed
    only positions from `start` on, which count as empty.
    """

    transposed: bool = False
    """Whether the cache holds keys."""

    sees_storage = True

    def infer(self, cache: TensorType, rows: TensorType, start: TensorType) -> TensorType:
        _check_operands(rows, start, cache)
        tile = (rows.shape[2], CACHE_TILE) if self.transposed else (CACHE_TILE, rows.shape[2])
        check_shape("cache", cache, (rows.shape[1], cache.shape[1], *tile))
        return cache

    def compute(self, cache: Array, rows: Array, start: Array) -> Array:
        capacity = cache.shape[1] * CACHE_TILE
        if not 0 <= int(start) <= capacity - len(rows):
            raise Error(f"a cache of {capacity} positions cannot take {len(rows)} more after {start}")
        result, positions = cache.copy(), int(start) + np.arange(len(rows))
        by_position = result.swapaxes(2, 3) if self.transposed else result
        by_position[:, positions // CACHE_TILE, positions % CACHE_TILE] = rows.swapaxes(0, 1)
        return result


@dataclass(frozen=True)
class CachedAttention(Op):
    """Attention of `query`, which is (positions, heads, features), on the first `length` positions of the caches.

    The caches may have fewer heads, of which each then serves a run of the query's.
    """

    scale: float
    causal: bool = False
    """The queries are the last of the `length` positions, and none sees a later one."""

    sees_storage = True

    def multiply_accumulates(self, inputs: Sequence[TensorType], output: TensorType) -> int:
        """For caches that are half full."""
        return output.size * inputs[1].static_shape[1] * CACHE_TILE

    def infer(self, query: TensorType, keys: TensorType, values: TensorType, length: TensorType) -> TensorType:
        _check_operands(query, length, keys, values)
        heads, tiles = keys.static_shape[:2]
        check_shape("cache of keys", keys, (heads, tiles, query.shape[2], CACHE_TILE))
        check_shape("cache of values", values, (heads, tiles, CACHE_TILE, query.shape[2]))
        if not heads or query.shape[1] % heads != 0:
            raise Error(f"{query.shape[1]} heads of queries cannot share {heads} of keys")
        return query

    def compute(self, query: Array, keys: Array, values: Array, length: Array) -> Array:
        (count, _, features), heads, filled = query.shape, len(keys), int(length)
        capacity = keys.shape[1] * CACHE_TILE
        if not (count if self.causal else 1) <= filled <= capacity:
            raise Error(f"{count} queries cannot attend to {filled} positions of a cache of {capacity}")
        tiles, group = math.ceil(filled / CACHE_TILE), query.shape[1] // heads
        hidden = np.arange(filled) > filled - count + np.arange(count)[:, None]
        result = np.empty_like(query)
        for head in range(heads):
            key = keys[head, :tiles].swapaxes(1, 2).reshape(-1, features)[:filled].astype(np.float32)
            value = values[head, :tiles].reshape(-1, features)[:filled].astype(np.float32)
            served = np.s_[:, head * group : (head + 1) * group]
            scores = (query[served].swapaxes(0, 1) * np.float32(self.scale)) @ key.T
            weights = softmax(np.where(hidden, -np.inf, scores) if self.causal else scores, -1)
            result[served] = (weights @ value).swapaxes(0, 1)
        return result


@dataclass(frozen=True)
class Rotary(Compound):
    """The rotary position embedding of `x`, which is (positions, heads, features).

    The cosines and sines are (positions, pairs). Feature `i` turns with feature `pairs + i`, and any others stay.
    """

    def decompose(self, emit: Emitter[T], x: T, cos: T, sin: T) -> T:
        check_rank("input", x.type, 3)
        check_rank("table of cosines", cos.type, 2)
        shape, pairs = x.type.shape, cos.type.shape[1]
        check_shape("table of sines", sin.type, (shape[0], pairs))
        cos, sin = (emit(Reshape((shape[0], 1, pairs)), table) for table in (cos, sin))
        first, second = (emit(Slice.along(shape, 2, start, pairs), x) for start in (0, pairs))
        parts = [
            emit(SUB, emit(MUL, first, cos), emit(MUL, second, sin)),
            emit(ADD, emit(MUL, second, cos), emit(MUL, first, sin)),
        ]
        if shape[2] != 2 * pairs:
            parts.append(emit(Slice.along(shape, 2, 2 * pairs, shape[2] - 2 * pairs), x))
        return emit(Concat(2), *parts)


@dataclass(frozen=True)
class Gated(Compound):
    """`activation(gate) * x`, for two tensors of one shape."""

    activation: UnaryKind = UnaryKind.SILU

    def decompose(self, emit: Emitter[T], gate: T, x: T) -> T:
        check_shape("gate", gate.type, x.type.shape)
        return emit(MUL, emit(Unary(self.activation), gate), x)
