"""The checks and small functions that the ops' type rules and references share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import TypeVar

import numpy as np

from pocketgraph.schema import dims
from pocketgraph.schema.dims import Dim, Shape
from pocketgraph.schema.errors import Error
from pocketgraph.schema.op import UNBOUNDED, Bounds, Emitter, Order, T
from pocketgraph.schema.types import Array, DType, TensorType

Item = TypeVar("Item")


def broadcast(*shapes: Shape) -> Shape:
    """NumPy's rule."""
    if all(shape == shapes[0] for shape in shapes):
        return shapes[0]
    rank = max(map(len, shapes))
    result: list[Dim] = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        wide = [size for size in sizes if size != 1] or [1]
        size = reduce(_broadcast_size, sorted(wide, key=lambda size: not isinstance(size, int)))
        if not all(dims.may_equal(other, size) or dims.may_equal(other, 1) for other in wide):
            raise Error(f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
        result.append(size)
    return tuple(result)


def _broadcast_size(a: Dim, b: Dim) -> Dim:
    """The size that two sizes broadcast to, if they do. Either may turn out to be the 1 that gives way."""
    if a == b or not dims.may_be_one(a):
        return a
    if not dims.may_be_one(b):
        return b
    larger = a if dims.at_most_by_cases(b, a) else b if dims.at_most_by_cases(a, b) else dims.maximum(a, b)
    if all(symbol.low > 0 for symbol in dims.symbols([a, b])):
        return larger
    return larger * dims.minimum(dims.minimum(a, b), 1)  # A 1 gives way to a 0 too.


def permuted(items: Sequence[Item], order: Order) -> tuple[Item, ...]:
    return tuple(items[axis] for axis in order)


def inverse(order: Order) -> Order:
    return tuple(map(order.index, range(len(order))))


def same_shape(a: Shape, b: Shape) -> bool:
    """False only when the two provably differ."""
    return a == b or (len(a) == len(b) and all(map(dims.may_equal, a, b)))


def check_shape(role: str, type: TensorType, shape: Shape) -> None:
    if not same_shape(type.shape, shape):
        raise Error(f"its {role} has shape {type.shape}, but must have {shape}")


def check_rank(role: str, type: TensorType, least: int, most: float | None = None) -> None:
    if not least <= type.rank <= (least if most is None else most):
        raise Error(f"its {role} has shape {type.shape}, but needs {'at least ' * (most is not None)}{least} axes")


def check_axis(axis: int, type: TensorType) -> None:
    if not 0 <= axis < type.rank:
        raise Error(f"axis {axis} is not in a tensor of shape {type.shape}")


def check_sizes(shape: Shape) -> Shape:
    if any(dims.bounds(size)[1] < 0 for size in shape):
        raise Error(f"its output would have shape {shape}")
    return shape


def check_indices(type: TensorType) -> None:
    if type.dtype not in (DType.INT32, DType.INT64):
        raise Error(f"its indices are {type.dtype}; cast them to int32 or int64")


def common_dtype(*types: TensorType | None) -> DType:
    """The element type that all have. Graphs never promote: whoever builds one inserts the casts."""
    found = {type.dtype for type in types if type is not None}
    if len(found) != 1:
        raise Error(f"its inputs mix {' and '.join(sorted(found))}; cast them to one type")
    return found.pop()


def float_dtype(*types: TensorType | None) -> DType:
    dtype = common_dtype(*types)
    if not dtype.is_float:
        raise Error(f"it takes floating-point inputs, not {dtype}; cast them first")
    return dtype


def check_bounds(bounds: Bounds) -> None:
    if not bounds[0] <= bounds[1]:
        raise Error(f"the clamp {bounds} is empty")


def clamped(x: Array, bounds: Bounds) -> Array:
    """`x` held to `bounds`. NaN stays NaN."""
    low, high = bounds
    if x.dtype.kind != "f" and bounds != UNBOUNDED:
        least, most = DType.of(x.dtype).range
        return np.asarray(np.clip(x, int(min(max(low, least), most)), int(min(max(high, least), most))))
    if low != -math.inf:
        x = np.maximum(x, x.dtype.type(low))
    return x if high == math.inf else np.minimum(x, x.dtype.type(high))


def scalar(emit: Emitter[T], number: float, like: T) -> T:
    """A number as a constant that can meet `like` in an op."""
    return emit.constant(np.asarray(number, like.type.real.dtype.numpy))
