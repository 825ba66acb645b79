"""The parts of a transformer that decodes. Tensors are (positions, heads, features), with no batch axis."""

from __future__ import annotations

import math

import numpy as np

from pocketgraph.converter.eager.core.context import no_grad
from pocketgraph.converter.eager.core.tensor import Tensor, apply, wrap
from pocketgraph.converter.eager.nn.module import Module
from pocketgraph.schema import ops


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The tables are (positions, pairs). Feature `i` turns with feature `pairs + i`, and any others stay."""
    return apply(ops.Rotary(), x, cos, sin)


def gated(gate: Tensor, x: Tensor, activation: str = "silu") -> Tensor:
    """`activation(gate) * x`."""
    return apply(ops.Gated(ops.UnaryKind(activation)), gate, x)


class KeyValueCache(Module):
    """The keys and values of one attention layer, in float16, for at least `context` positions.

    The caller keeps the filled length, as an int32 scalar. If that is a buffer, a converted model writes in place.
    """

    keys: Tensor
    values: Tensor

    def __init__(self, context: int, heads: int, features: int) -> None:
        super().__init__()
        tiles = math.ceil(context / ops.CACHE_TILE)
        for name, tile in ("keys", (features, ops.CACHE_TILE)), ("values", (ops.CACHE_TILE, features)):
            self.register_buffer(name, wrap(np.zeros((heads, tiles, *tile), np.float16)), persistent=False)

    def write(self, key: Tensor, value: Tensor, start: Tensor) -> None:
        with no_grad():
            self.keys.copy_(apply(ops.CacheWrite(transposed=True), self.keys, key, start))
            self.values.copy_(apply(ops.CacheWrite(), self.values, value, start))

    def attend(self, query: Tensor, length: Tensor, causal: bool = False, scale: float | None = None) -> Tensor:
        """Attention on the first `length` positions. If it is `causal`, the queries are the last of those."""
        op = ops.CachedAttention(1 / math.sqrt(query.shape[-1]) if scale is None else scale, causal)
        with no_grad():
            return apply(op, query, self.keys, self.values, length)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, length: Tensor, scale: float | None = None) -> Tensor:
        """Causal attention of new positions, which follow the `length` that are filled."""
        self.write(key, value, length)
        return self.attend(query, length + query.shape[0], True, scale)
