"""Orders of axes, and which axes a reshape keeps together."""

from itertools import pairwise

from pocketgraph.schema import dims, ops
from pocketgraph.schema.dims import Shape
from pocketgraph.schema.op import Order as Order
from pocketgraph.schema.ops.base import inverse as inverse
from pocketgraph.schema.ops.base import permuted as permuted

ANY_ORDER = ops.Activation, ops.Conversion, ops.Binary, ops.Compare, ops.Where, ops.AlongAxis
ANY_ORDER += ops.Pad, ops.Slice, ops.Broadcast, ops.Reduce  # type: ignore[assignment]


def is_identity(order: Order) -> bool:
    return list(order) == sorted(order)


def before_transpose(op: ops.Op, order: Order) -> tuple[ops.Op, Order]:
    return op.before_transpose(order)


def reshape_groups(source: Shape, target: Shape) -> list[tuple[Order, Order]] | None:
    """The shortest runs of axes of the two shapes that hold the same elements. Axes of size 1 are in none."""
    if 0 in source or dims.product(source) != dims.product(target):
        return None
    old, new = (tuple(axis for axis, size in enumerate(shape) if size != 1) for shape in (source, target))
    ends = {dims.product(permuted(target, new[:j])): j for j in range(len(new) + 1)}
    cuts = [(i, ends[size]) for i in range(len(old) + 1) if (size := dims.product(permuted(source, old[:i]))) in ends]
    return [(old[a:c], new[b:d]) for (a, b), (c, d) in pairwise(cuts)]
