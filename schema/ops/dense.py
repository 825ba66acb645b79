"""Matrix products, normalization and attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pocketgraph.schema import dims
from pocketgraph.schema.errors import Error, require
from pocketgraph.schema.op import UNBOUNDED, Bounds, Emitter, Op, T
from pocketgraph.schema.ops.base import (
    broadcast,
    check_bounds,
    check_rank,
    check_shape,
    common_dtype,
    float_dtype,
    same_shape,
    scalar,
)
from pocketgraph.schema.ops.elementwise import ADD, MUL, SUB, Compare, CompareKind, Unary, UnaryKind, Where
from pocketgraph.schema.ops.families import (
    Norm,
    Weighted,
)
from pocketgraph.schema.ops.movement import Arange, Reshape
from pocketgraph.schema.ops.reduction import Reduce, ReduceKind, Softmax
from pocketgraph.schema.ops.special import softmax
from pocketgraph.schema.types import Array, DType, TensorType

_TILE_SCORES, _LEAST_TILE = 1 << 20, 16
"""Attention holds about so many scores at a time, but those of at least so many queries."""


@dataclass(frozen=True)
class Linear(Weighted):
    """A fully connected layer on the last axis. The weight is (outputs, inputs)."""

    clamp: Bounds = UNBOUNDED
    dynamic: bool = False
    """Each row is quantized on its own, or each block of it if the weight is: see `integer.is_block_weight`."""

    def infer(self, x: TensorType, weight: TensorType, bias: TensorType | None = None) -> TensorType:
        check_bounds(self.clamp)
        check_rank("input", x, 1, math.inf)
        check_rank("weight", weight, 2)
        if not dims.may_equal(x.shape[-1], weight.shape[1]):
            raise Error(f"its input has shape {x.shape}, but its weight takes {weight.shape[1]} features")
        if bias is not None:
            check_shape("bias", bias, weight.shape[:1])
        return TensorType(float_dtype(x, weight, bias), (*x.shape[:-1], weight.shape[0]))

    def products(self, x: Array, weight: Array) -> Array:
        rows: Array = x.reshape(math.prod(x.shape[:-1]), x.shape[-1]) @ weight.T
        return rows.reshape(*x.shape[:-1], weight.shape[0])


@dataclass(frozen=True)
class Matmul(Op):
    """The product of the last two axes. The axes before them broadcast."""

    transpose_b: bool = False

    def multiply_accumulates(self, inputs: Sequence[TensorType], output: TensorType) -> int:
        return output.size * inputs[0].static_shape[-1]

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        check_rank("first input", a, 2, math.inf)
        check_rank("second input", b, 2, math.inf)
        require(a.dtype is not DType.BOOL, "it takes numbers, not bool")
        depth, columns = b.shape[:-3:-1] if self.transpose_b else b.shape[-2:]
        if not dims.may_equal(a.shape[-1], depth):
            raise Error(f"matrices of shapes {a.shape} and {(*b.shape[:-2], depth, columns)} cannot be multiplied")
        return TensorType(common_dtype(a, b), (*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], columns))

    def compute(self, a: Array, b: Array) -> Array:
        return np.asarray(a @ (b.swapaxes(-1, -2) if self.transpose_b else b))


def _per_channel(x: TensorType, *parameters: TensorType) -> TensorType:
    check_rank("input", x, 1, math.inf)
    for parameter in parameters:
        check_shape("parameter", parameter, x.shape[-1:])
    float_dtype(x, *parameters)
    return x


@dataclass(frozen=True)
class BatchNorm(Op):
    """With stored statistics, on the last axis."""

    epsilon: float = 1e-5

    def infer(
        self, x: TensorType, weight: TensorType, bias: TensorType, mean: TensorType, variance: TensorType
    ) -> TensorType:
        return _per_channel(x, weight, bias, mean, variance)

    def compute(self, x: Array, weight: Array, bias: Array, mean: Array, variance: Array) -> Array:
        return np.asarray((x - mean) * (weight / np.sqrt(variance + self.epsilon)) + bias)

    def decompose(self, emit: Emitter[T], x: T, weight: T, bias: T, mean: T, variance: T) -> T:
        factor = emit(MUL, weight, emit(Unary(UnaryKind.RSQRT), emit(ADD, variance, scalar(emit, self.epsilon, x))))
        return emit(ADD, emit(MUL, x, factor), emit(SUB, bias, emit(MUL, mean, factor)))


@dataclass(frozen=True)
class RmsNorm(Norm):
    """`x / sqrt(mean(x * x) + epsilon) * weight`, on the last axis."""

    epsilon: float = 1e-5
    integer: bool = False

    def infer(self, x: TensorType, weight: TensorType) -> TensorType:
        return _per_channel(x, weight)

    def compute(self, x: Array, weight: Array) -> Array:
        return np.asarray(x / np.sqrt((x * x).sum(-1, keepdims=True) / x.shape[-1] + self.epsilon) * weight)

    def decompose(self, emit: Emitter[T], x: T, weight: T) -> T:
        power = emit(Reduce(ReduceKind.MEAN, (x.type.rank - 1,), True), emit(MUL, x, x))
        factor = emit(Unary(UnaryKind.RSQRT), emit(ADD, power, scalar(emit, self.epsilon, x)))
        return emit(MUL, emit(MUL, x, factor), weight)


@dataclass(frozen=True)
class LayerNorm(Norm):
    """On the last axis. Group and instance norm are this on a reshaped tensor."""

    epsilon: float = 1e-5
    integer: bool = False

    def infer(self, x: TensorType, weight: TensorType, bias: TensorType) -> TensorType:
        return _per_channel(x, weight, bias)

    def compute(self, x: Array, weight: Array, bias: Array) -> Array:
        centred = x - x.sum(-1, keepdims=True) / x.shape[-1]
        return np.asarray(RmsNorm(self.epsilon).compute(centred, weight) + bias)

    def decompose(self, emit: Emitter[T], x: T, weight: T, bias: T) -> T:
        centred = emit(SUB, x, emit(Reduce(ReduceKind.MEAN, (x.type.rank - 1,), True), x))
        return emit(ADD, RmsNorm(self.epsilon).decompose(emit, centred, weight), bias)


@dataclass(frozen=True)
class Attention(Op):
    """`softmax(scale * query @ key.T + mask) @ value`, each (batch, heads, positions, features).

    The mask is float and broadcasts against the scores. A query whose keys are all at -inf gives zeros, as in PyTorch.
    """

    scale: float
    causal: bool = False
    """Query `i` sees only the keys up to `i`."""

    def multiply_accumulates(self, inputs: Sequence[TensorType], output: TensorType) -> int:
        return (inputs[0].size + output.size) * inputs[1].static_shape[2]

    def infer(
        self, query: TensorType, key: TensorType, value: TensorType, mask: TensorType | None = None
    ) -> TensorType:
        for role, type in ("query", query), ("key", key), ("value", value):
            check_rank(role, type, 4)
        check_shape("key", key, (*query.shape[:2], key.shape[2], query.shape[3]))
        check_shape("value", value, (*key.shape[:3], value.shape[3]))
        scores = (*query.shape[:3], key.shape[2])
        if mask is not None and not same_shape(broadcast(scores, mask.shape), scores):
            raise Error(f"its mask of shape {mask.shape} does not broadcast to the scores' {scores}")
        return TensorType(float_dtype(query, key, value, mask), (*query.shape[:3], value.shape[3]))

    def compute(self, query: Array, key: Array, value: Array, mask: Array | None = None) -> Array:
        queries, keys = query.shape[2], key.shape[2]
        tile = max(_TILE_SCORES // max(math.prod(key.shape[:3]), 1), _LEAST_TILE)
        result = np.empty((*query.shape[:3], value.shape[3]), query.dtype)
        for first in range(0, queries, tile):
            rows = np.s_[:, :, first : first + tile]
            scores = (query[rows] * self.scale) @ key.swapaxes(-1, -2)
            if mask is not None:
                scores += np.broadcast_to(mask, (*query.shape[:3], keys))[rows]
            if self.causal:
                scores[..., np.arange(keys) > first + np.arange(scores.shape[2])[:, None]] = -np.inf
            blind = scores.max(-1, keepdims=True, initial=-np.inf) == -np.inf
            result[rows] = np.where(blind, 0, softmax(scores, -1)) @ value
        return result

    def decompose(self, emit: Emitter[T], query: T, key: T, value: T, mask: T | None = None) -> T:
        scores = emit(Matmul(transpose_b=True), emit(MUL, query, scalar(emit, self.scale, query)), key)
        zero, hidden, masked = scalar(emit, 0, query), scalar(emit, -math.inf, query), mask is not None
        if self.causal:
            rows, columns = scores.type.shape[2:]
            positions = emit(Reshape((rows, 1)), emit(Arange(rows)))
            seen = emit(Compare(CompareKind.LESS_EQUAL), emit(Arange(columns)), positions)
            mask = emit(Where(), seen, zero if mask is None else mask, hidden)
        if mask is None or not masked or not mask.type.rank:
            return emit(Matmul(), emit(Softmax(3), scores if mask is None else emit(ADD, scores, mask)), value)
        # A row that is wholly hidden is opened for the softmax, and zeroed after it.
        blind = emit(
            Compare(CompareKind.EQUAL), emit(Reduce(ReduceKind.MAX, (mask.type.rank - 1,), True), mask), hidden
        )
        mixed = emit(Matmul(), emit(Softmax(3), emit(ADD, scores, emit(Where(), blind, zero, mask))), value)
        return emit(Where(), blind, zero, mixed)
