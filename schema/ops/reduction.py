"""Ops that combine or rank the elements along axes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import StrEnum, auto

import numpy as np

from pocketgraph.schema import dims
from pocketgraph.schema.dims import Dim, Shape
from pocketgraph.schema.errors import require
from pocketgraph.schema.op import Emitter, Op, Order, T
from pocketgraph.schema.ops.base import check_axis, check_sizes, float_dtype
from pocketgraph.schema.ops.elementwise import DIV, SUB, Unary, UnaryKind
from pocketgraph.schema.ops.families import (
    AlongAxis,
)
from pocketgraph.schema.ops.special import softmax
from pocketgraph.schema.types import Array, DType, TensorType


def _reduced(x: TensorType, axes: tuple[int, ...], keep_dims: bool) -> Shape:
    for axis in axes:
        check_axis(axis, x)
    require(len(set(axes)) == len(axes), "an axis is named twice")
    return tuple(1 if i in axes else size for i, size in enumerate(x.shape) if keep_dims or i not in axes)


def _without(order: Order, dropped: tuple[int, ...]) -> Order:
    return tuple(axis - sum(other < axis for other in dropped) for axis in order if axis not in dropped)


class ReduceKind(StrEnum):
    SUM = auto()
    MEAN = auto()
    PROD = auto()
    MAX = auto()
    """On bool this is "any", and `MIN` is "all"."""
    MIN = auto()


@dataclass(frozen=True)
class Reduce(Op):
    """Global average pooling is the mean over axes 1 and 2."""

    kind: ReduceKind
    axes: tuple[int, ...]
    keep_dims: bool = False

    kinds = ReduceKind

    @property
    def linear(self) -> bool:
        return self.kind in (ReduceKind.SUM, ReduceKind.MEAN)

    @property
    def selects(self) -> bool:
        return self.kind in (ReduceKind.MAX, ReduceKind.MIN)

    @property
    def any_order(self) -> bool:
        return True

    def before_transpose(self, order: Order) -> tuple[Op, Order]:
        axes = tuple(sorted(order[axis] for axis in self.axes))
        return replace(self, axes=axes), order if self.keep_dims else _without(order, axes)

    def infer(self, x: TensorType) -> TensorType:
        if self.kind is ReduceKind.MEAN:
            float_dtype(x)
        require(x.dtype is not DType.BOOL or self.kind in (ReduceKind.MAX, ReduceKind.MIN), "cast bool to a number")
        return x.with_shape(_reduced(x, self.axes, self.keep_dims))

    def compute(self, x: Array) -> Array:
        if self.kind is ReduceKind.PROD:
            return np.asarray(x.prod(self.axes, x.dtype, keepdims=self.keep_dims))
        if self.kind in (ReduceKind.SUM, ReduceKind.MEAN):
            # Along any axis but the last, NumPy adds one by one, and float32 would lose the small terms.
            total = x.sum(self.axes, np.float64 if x.dtype.kind == "f" else x.dtype, keepdims=self.keep_dims)
            count = np.prod([x.shape[axis] for axis in self.axes])
            return np.asarray(total / count if self.kind is ReduceKind.MEAN else total, x.dtype)
        least, most = {"f": (-np.inf, np.inf), "b": (False, True)}.get(x.dtype.kind) or DType.of(x.dtype).range
        if self.kind is ReduceKind.MAX:
            return np.asarray(x.max(self.axes, keepdims=self.keep_dims, initial=least))
        return np.asarray(x.min(self.axes, keepdims=self.keep_dims, initial=most))


class ArgKind(StrEnum):
    ARGMAX = auto()
    ARGMIN = auto()


@dataclass(frozen=True)
class ArgReduce(AlongAxis):
    """The first position of the extreme, as int64."""

    kind: ArgKind
    axis: int
    keep_dims: bool = False

    kinds = ArgKind

    def before_transpose(self, order: Order) -> tuple[Op, Order]:
        axis = order[self.axis]
        return replace(self, axis=axis), order if self.keep_dims else _without(order, (axis,))

    def infer(self, x: TensorType) -> TensorType:
        shape = _reduced(x, (self.axis,), self.keep_dims)
        require(x.shape[self.axis] != 0, "an empty axis has no extreme")
        return TensorType(DType.INT64, shape)

    def compute(self, x: Array) -> Array:
        return np.asarray(getattr(x, self.kind)(self.axis, keepdims=self.keep_dims), np.int64)


@dataclass(frozen=True)
class Cumsum(AlongAxis):
    axis: int

    @property
    def linear(self) -> bool:
        return True

    def infer(self, x: TensorType) -> TensorType:
        check_axis(self.axis, x)
        require(x.dtype is not DType.BOOL, "cast bool to a number")
        return x

    def compute(self, x: Array) -> Array:
        return np.cumsum(x, self.axis, x.dtype)


@dataclass(frozen=True)
class TopK(Op):
    """The `k` largest or smallest along an axis, in order, and their int64 positions. Ties keep their order."""

    k: Dim
    axis: int
    largest: bool = True

    def infer(self, x: TensorType) -> tuple[TensorType, TensorType]:
        check_axis(self.axis, x)
        require(not dims.at_most(x.shape[self.axis] + 1, self.k), f"k is {self.k}, but the shape is {x.shape}")
        shape = check_sizes((*x.shape[: self.axis], self.k, *x.shape[self.axis + 1 :]))
        return x.with_shape(shape), TensorType(DType.INT64, shape)

    def compute(self, x: Array) -> tuple[Array, Array]:
        if self.largest:
            order = x.shape[self.axis] - 1 - np.flip(np.flip(x, self.axis).argsort(self.axis, "stable"), self.axis)
        else:
            order = x.argsort(self.axis, "stable")
        chosen = order.take(np.arange(int(self.k)), self.axis).astype(np.int64)
        return np.take_along_axis(x, chosen, self.axis), chosen


@dataclass(frozen=True)
class Softmax(AlongAxis):
    axis: int

    def infer(self, x: TensorType) -> TensorType:
        check_axis(self.axis, x)
        float_dtype(x)
        return x

    def compute(self, x: Array) -> Array:
        return softmax(x, self.axis)

    def decompose(self, emit: Emitter[T], x: T) -> T:
        powers = emit(Unary(UnaryKind.EXP), emit(SUB, x, emit(Reduce(ReduceKind.MAX, (self.axis,), True), x)))
        return emit(DIV, powers, emit(Reduce(ReduceKind.SUM, (self.axis,), True), powers))


@dataclass(frozen=True)
class LogSoftmax(AlongAxis):
    axis: int

    def infer(self, x: TensorType) -> TensorType:
        return Softmax(self.axis).infer(x)

    def compute(self, x: Array) -> Array:
        shifted = x - x.max(self.axis, keepdims=True, initial=-np.inf)
        # The peak's own 1 stays out of the sum, which would else lose the terms of a class that is nearly certain.
        peaks = shifted == 0
        others = np.where(peaks, 0, np.exp(shifted)).sum(self.axis, keepdims=True)
        return np.asarray(shifted - np.log1p(others + (peaks.sum(self.axis, x.dtype, keepdims=True) - 1)))

    def decompose(self, emit: Emitter[T], x: T) -> T:
        shifted = emit(SUB, x, emit(Reduce(ReduceKind.MAX, (self.axis,), True), x))
        total = emit(Reduce(ReduceKind.SUM, (self.axis,), True), emit(Unary(UnaryKind.EXP), shifted))
        return emit(SUB, shifted, emit(Unary(UnaryKind.LOG), total))
