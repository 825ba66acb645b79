"""Ops that rearrange elements by rules known before the model runs, and ops that make tensors from sizes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import StrEnum, auto

import numpy as np

from pocketgraph.schema import dims
from pocketgraph.schema.dims import Dim, Shape
from pocketgraph.schema.errors import Error, require
from pocketgraph.schema.op import Op, Order
from pocketgraph.schema.ops.base import (
    broadcast,
    check_axis,
    check_sizes,
    common_dtype,
    inverse,
    permuted,
    same_shape,
)
from pocketgraph.schema.ops.families import (
    AlongAxis,
)
from pocketgraph.schema.types import Array, DType, TensorType


@dataclass(frozen=True)
class Reshape(Op):
    """Every size is spelled out: `Reshape.to` works out a -1."""

    shape: Shape

    moved_inputs = slice(1)
    rearranges = True

    @staticmethod
    def to(shape: Shape, *, source: Shape) -> Reshape:
        if -1 not in shape:
            return Reshape(shape)
        known = dims.product(size for size in shape if size != -1)
        require(shape.count(-1) == 1 and known != 0, f"the shape {shape} does not say what -1 stands for")
        return Reshape(tuple(dims.product(source) // known if size == -1 else size for size in shape))

    @property
    def told_by_name(self) -> tuple[str, ...]:
        return ("shape",)  # The output's type shows it.

    def infer(self, x: TensorType) -> TensorType:
        if not dims.may_equal(dims.product(x.shape), dims.product(check_sizes(self.shape))):
            raise Error(f"a tensor of shape {x.shape} cannot become {self.shape}")
        return x.with_shape(self.shape)

    def compute(self, x: Array) -> Array:
        return x.reshape(dims.static(self.shape))


@dataclass(frozen=True)
class Transpose(Op):
    """Axis `i` of the output is axis `permutation[i]` of the input."""

    permutation: tuple[int, ...]

    moved_inputs = slice(1)
    rearranges = True

    @property
    def inverse(self) -> Transpose:
        return Transpose(inverse(self.permutation))

    def infer(self, x: TensorType) -> TensorType:
        if sorted(self.permutation) != list(range(x.rank)):
            raise Error(f"{self.permutation} is not an order of the axes of {x.shape}")
        return x.with_shape(permuted(x.shape, self.permutation))

    def compute(self, x: Array) -> Array:
        return x.transpose(self.permutation)


TO_NHWC, TO_NCHW = Transpose((0, 2, 3, 1)), Transpose((0, 3, 1, 2))


@dataclass(frozen=True)
class Broadcast(Op):
    shape: Shape

    moved_inputs = slice(1)
    rearranges = True

    @property
    def any_order(self) -> bool:
        return True

    def before_transpose(self, order: Order) -> tuple[Op, Order]:
        return Broadcast(permuted(self.shape, inverse(order))), order

    def infer(self, x: TensorType) -> TensorType:
        if not same_shape(broadcast(check_sizes(self.shape), x.shape), self.shape):
            raise Error(f"a tensor of shape {x.shape} does not broadcast to {self.shape}")
        return x.with_shape(self.shape)

    def compute(self, x: Array) -> Array:
        return np.broadcast_to(x, dims.static(self.shape))


@dataclass(frozen=True)
class Concat(AlongAxis):
    axis: int

    moved_inputs = slice(None)
    rearranges = True

    def infer(self, first: TensorType, *others: TensorType) -> TensorType:
        check_axis(self.axis, first)
        before, length, after = first.shape[: self.axis], first.shape[self.axis], first.shape[self.axis + 1 :]
        for other in others:
            if other.rank != first.rank or not same_shape(other.shape, (*before, other.shape[self.axis], *after)):
                raise Error(f"the shapes {first.shape} and {other.shape} cannot be joined along axis {self.axis}")
            length = length + other.shape[self.axis]
        return TensorType(common_dtype(first, *others), (*before, length, *after))

    def compute(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)


@dataclass(frozen=True)
class Slice(Op):
    """Along each axis, `shape[i]` elements from `starts[i]` on, `steps[i]` apart. A step may be negative."""

    starts: Shape
    shape: Shape
    steps: tuple[int, ...]

    moved_inputs = slice(1)
    rearranges = reads_part = True

    @staticmethod
    def along(source: Shape, axis: int, start: Dim, length: Dim, step: int = 1) -> Slice:
        """A slice of one axis, which takes all of the others."""
        before, after = axis, len(source) - axis - 1
        shape = (*source[:axis], length, *source[axis + 1 :])
        return Slice((0,) * before + (start,) + (0,) * after, shape, (1,) * before + (step,) + (1,) * after)

    @staticmethod
    def extent(size: Dim, start: Dim | None, stop: Dim | None, step: int = 1) -> tuple[Dim, Dim]:
        """The first index and the length of Python's `[start:stop:step]` on an axis of `size`."""
        require(step != 0, "a slice's step cannot be 0")
        low, high = (0, size) if step > 0 else (-1, size - 1)

        def position(index: Dim | None, default: Dim) -> Dim:
            if index is None:
                return default
            return dims.maximum(index + size, low) if index < 0 else dims.minimum(index, high)

        first, end = position(start, low if step > 0 else high), position(stop, high if step > 0 else low)
        return first, dims.maximum(dims.ceil_div(end - first if step > 0 else first - end, abs(step)), 0)

    @property
    def any_order(self) -> bool:
        return True

    def before_transpose(self, order: Order) -> tuple[Op, Order]:
        back = inverse(order)
        return Slice(permuted(self.starts, back), permuted(self.shape, back), permuted(self.steps, back)), order

    def infer(self, x: TensorType) -> TensorType:
        require(len(self.starts) == len(self.shape) == len(self.steps) == x.rank, "it needs a range for each axis")
        for size, start, length, step in zip(x.shape, self.starts, check_sizes(self.shape), self.steps, strict=True):
            ends = (start, start + (length - 1) * step) if length != 0 else ()
            if step == 0 or any(dims.at_most(end, -1) or dims.at_most(size, end) for end in ends):
                raise Error(f"{length} elements from {start}, {step} apart, are not in an axis of {size}")
        return x.with_shape(self.shape)

    @property
    def index(self) -> tuple[slice, ...]:
        """The same selection for NumPy."""
        ranges = zip(dims.static(self.starts), dims.static(self.shape), self.steps, strict=True)
        return tuple(
            slice(start, None if (stop := start + length * step) < 0 else stop, step) if length else slice(0)
            for start, length, step in ranges
        )

    def compute(self, x: Array) -> Array:
        return x[self.index]


class PadMode(StrEnum):
    """As `numpy.pad` means them."""

    CONSTANT = auto()
    REFLECT = auto()
    SYMMETRIC = auto()
    EDGE = auto()
    WRAP = auto()


@dataclass(frozen=True)
class Pad(Op):
    before: Shape
    after: Shape
    mode: PadMode = PadMode.CONSTANT
    value: float = 0.0

    moved_inputs = slice(1)

    @property
    def linear(self) -> bool:
        return self.value == 0

    @property
    def any_order(self) -> bool:
        return True

    def before_transpose(self, order: Order) -> tuple[Op, Order]:
        back = inverse(order)
        return replace(self, before=permuted(self.before, back), after=permuted(self.after, back)), order

    def infer(self, x: TensorType) -> TensorType:
        require(len(self.before) == len(self.after) == x.rank, "it needs an amount for each axis")
        require(not any(dims.at_most(n, -1) for n in self.before + self.after), "padding is negative; use a slice")
        require(self.mode is PadMode.CONSTANT or 0 not in x.shape, "an empty tensor has nothing to pad with")
        if x.dtype.is_integer:
            require(x.dtype.range[0] <= self.value <= x.dtype.range[1], f"{x.dtype} cannot hold {self.value}")
        return x.with_shape(tuple(a + size + b for a, size, b in zip(self.before, x.shape, self.after, strict=True)))

    def compute(self, x: Array) -> Array:
        widths = list(zip(dims.static(self.before), dims.static(self.after), strict=True))
        if not widths:
            return x
        if self.mode is PadMode.CONSTANT:
            return np.pad(x, widths, constant_values=self.value)
        return np.asarray(np.pad(x, widths, self.mode.value))  # type: ignore[call-overload]


@dataclass(frozen=True)
class Size(Op):
    """A size as an int64 scalar. It is a constant once the model is specialized."""

    size: Dim

    def infer(self) -> TensorType:
        return TensorType(DType.INT64, ())

    def compute(self) -> Array:
        require(abs(int(self.size)) < 1 << 63, "the size does not fit in int64")
        return np.asarray(int(self.size), np.int64)


@dataclass(frozen=True)
class Arange(Op):
    """0, 1, ... `length` - 1, as int64."""

    length: Dim

    def infer(self) -> TensorType:
        return TensorType(DType.INT64, check_sizes((self.length,)))

    def compute(self) -> Array:
        return np.arange(int(self.length), dtype=np.int64)
