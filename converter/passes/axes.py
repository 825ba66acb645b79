"""How each op reads when its tensors' axes are in another order. This is the table behind `layout.py`."""

from dataclasses import replace
from itertools import pairwise
from typing import TypeAlias, TypeVar

from pocketgraph.schema import dims, ops
from pocketgraph.schema.dims import Shape

Order: TypeAlias = tuple[int, ...]
"""The permutation of a transpose."""
T = TypeVar("T")

ELEMENTWISE = (
    *(ops.Unary, ops.Clamp, ops.LeakyRelu, ops.Binary, ops.Compare, ops.Where),
    *(ops.Cast, ops.Quantize, ops.Dequantize, ops.Reinterpret),
)
ANY_ORDER = (
    *ELEMENTWISE,
    *(ops.Concat, ops.Pad, ops.Slice, ops.Broadcast, ops.Gather),
    *(ops.Reduce, ops.ArgReduce, ops.Softmax, ops.LogSoftmax, ops.Cumsum),
)


def inverse(order: Order) -> Order:
    return ops.Transpose(order).inverse.permutation


def permuted(items: tuple[T, ...], order: Order) -> tuple[T, ...]:
    return tuple(items[axis] for axis in order)


def is_identity(order: Order) -> bool:
    return list(order) == sorted(order)


def before_transpose(op: ops.Op, order: Order) -> tuple[ops.Op, Order]:
    """`new` and `after`, such that `op(transpose(x, order))` is `transpose(new(x), after)`."""
    back = inverse(order)
    match op:
        case ops.Pad():
            return replace(op, before=permuted(op.before, back), after=permuted(op.after, back)), order
        case ops.Slice():
            return ops.Slice(permuted(op.starts, back), permuted(op.shape, back), permuted(op.steps, back)), order
        case ops.Broadcast():
            return ops.Broadcast(permuted(op.shape, back)), order
        case ops.Reduce():
            axes = tuple(sorted(order[axis] for axis in op.axes))
            return replace(op, axes=axes), order if op.keep_dims else _without(order, axes)
        case ops.ArgReduce():
            return replace(op, axis=order[op.axis]), order if op.keep_dims else _without(order, (order[op.axis],))
        case ops.Concat() | ops.Gather() | ops.Softmax() | ops.LogSoftmax() | ops.Cumsum():
            return replace(op, axis=order[op.axis]), order
    return op, order


def _without(order: Order, dropped: tuple[int, ...]) -> Order:
    return tuple(axis - sum(other < axis for other in dropped) for axis in order if axis not in dropped)


def reshape_groups(source: Shape, target: Shape) -> list[tuple[Order, Order]] | None:
    """The shortest runs of axes of the two shapes that hold the same elements. Axes of size 1 are in none."""
    if 0 in source or dims.product(source) != dims.product(target):
        return None
    old, new = (tuple(axis for axis, size in enumerate(shape) if size != 1) for shape in (source, target))
    ends = {dims.product(permuted(target, new[:j])): j for j in range(len(new) + 1)}
    cuts = [(i, ends[size]) for i in range(len(old) + 1) if (size := dims.product(permuted(source, old[:i]))) in ends]
    return [(old[a:c], new[b:d]) for (a, b), (c, d) in pairwise(cuts)]
