"""Orders of axes, and which axes a reshape keeps together."""

from itertools import pairwise

from pocketgraph.schema import dims
from pocketgraph.schema.dims import Shape
from pocketgraph.schema.op import Order
from pocketgraph.schema.ops.base import permuted


def is_identity(order: Order) -> bool:
    return list(order) == sorted(order)


def with_rank(shape: Shape, rank: int) -> Shape:
    """`shape` as broadcasting sees it: with leading axes of size 1, where it has fewer than `rank`."""
    return (1,) * (rank - len(shape)) + shape


def reshape_groups(source: Shape, target: Shape) -> list[tuple[Order, Order]] | None:
    """The shortest runs of axes of the two shapes that hold the same elements. Axes of size 1 are in none."""
    if 0 in source or dims.product(source) != dims.product(target):
        return None
    old, new = (tuple(axis for axis, size in enumerate(shape) if size != 1) for shape in (source, target))
    ends = {dims.product(permuted(target, new[:j])): j for j in range(len(new) + 1)}
    cuts = [(i, ends[size]) for i in range(len(old) + 1) if (size := dims.product(permuted(source, old[:i]))) in ends]
    return [(old[a:c], new[b:d]) for (a, b), (c, d) in pairwise(cuts)]
