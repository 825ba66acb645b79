"""Ops on more than five axes, which Core ML does not have, as ops on views with fewer.

A reshape to such a shape writes nothing, so each rule here merges the axes that its op treats alike, and whoever
called it reshapes the result.
"""

from collections.abc import Sequence
from itertools import groupby

from pocketgraph.schema import dims, ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.dims import Dim, Shape
from pocketgraph.schema.graph import Node, Value
from pocketgraph.schema.ops.base import inverse, permuted

MOST_AXES = 5


def in_fewer_axes(b: Builder, node: Node) -> Sequence[Value] | None:
    """Tensors with the elements of the node's outputs. None if it needs no rule, or has none."""
    if all(x.type.rank <= MOST_AXES for x in node.inputs + node.outputs):
        return None
    op, (x, *others), shape = node.op, node.inputs, node.output.shape
    match op:
        case _ if op.elementwise:
            return b.apply(op, _aligned(b, node.inputs, shape), [node.output.quantization])
        case ops.Transpose():
            return [_transposed(b, x, op.permutation)]
        case ops.Reduce() | ops.Slice() | ops.Pad() | ops.Broadcast():
            return [_axis_by_axis(b, op, x)]
        case ops.Gather():
            return [b(ops.Gather(1), _around(b, x, op.axis), b.reshape(others[0], _merged(others[0].shape)))]
        case ops.AlongAxis() | ops.TopK() | ops.GatherElements() | ops.ScatterElements():
            alike = len({(*v.shape[: op.axis], *v.shape[op.axis + 1 :]) for v in node.inputs}) == 1
            return b.apply(op.changed(axis=1), [_around(b, v, op.axis) for v in node.inputs]) if alike else None
        case ops.Norm():
            return [b(op, b.reshape(x, _merged(x.shape, -1)), *others)]
        case ops.Matmul():
            stacks = (b.broadcast(v, shape[:-2] + v.shape[-2:]) if v.type.rank > 2 else v for v in node.inputs)
            return [b(op, *(b.reshape(v, _merged(v.shape, -2)) for v in stacks))]
        case ops.GatherNd(batch_axes=0) | ops.ScatterNd() if (depth := int(others[0].shape[-1])) < MOST_AXES:
            rows = b.reshape(x, x.shape[:depth] + _merged(x.shape[depth:]))
            indices = b.reshape(others[0], _merged(others[0].shape, -1))
            return [b(op, rows, indices, *(b.reshape(v, (indices.shape[0], rows.shape[-1])) for v in others[1:]))]
    return None


def _merged(shape: Shape, end: int | None = None) -> Shape:
    """With the axes up to `end` as one."""
    return dims.product(shape[:end]), *(() if end is None else shape[end:])


def _around(b: Builder, x: Value, axis: int) -> Value:
    """With three axes, of which `axis` is the middle one."""
    return b.reshape(x, (dims.product(x.shape[:axis]), x.shape[axis], dims.product(x.shape[axis + 1 :])))


def _axis_by_axis(b: Builder, op: ops.Op, x: Value) -> Value:
    if isinstance(op, ops.Broadcast):
        x = b.reshape(x, (1,) * (len(op.shape) - x.type.rank) + x.shape)
    for axis in range(x.type.rank):
        view = part = _around(b, x, axis)
        match op:
            case ops.Reduce() if axis in op.axes:
                part = b.reduce(op.kind, view, (1,))
            case ops.Slice():
                part = b.slice(view, 1, op.starts[axis], op.shape[axis], op.steps[axis])
            case ops.Pad() if (op.before[axis], op.after[axis]) != (0, 0):
                part = b(op.changed(before=(0, op.before[axis], 0), after=(0, op.after[axis], 0)), view)
            case ops.Broadcast():
                part = b.broadcast(view, (view.shape[0], op.shape[axis], view.shape[2]))
        if part is not view:
            x = b.reshape(part, (*x.shape[:axis], part.shape[1], *x.shape[axis + 1 :]))
    return x


def _aligned(b: Builder, operands: Sequence[Value], shape: Shape) -> list[Value]:
    """Neighbouring axes are merged where the same operands are broadcast along them."""
    shapes = [(1,) * (len(shape) - x.type.rank) + x.shape for x in operands]

    def broadcast_along(axis: int) -> list[Dim | None]:
        return [None if sizes[axis] == shape[axis] else sizes[axis] for sizes in shapes]

    runs = [list(run) for _, run in groupby((i for i, size in enumerate(shape) if size != 1), broadcast_along)]
    if len(runs) > MOST_AXES:
        return [b.reshape(b.broadcast(x, shape), _merged(shape)) for x in operands]
    return [
        b.reshape(x, (dims.product(sizes[axis] for axis in run) for run in runs)) if x.shape else x
        for x, sizes in zip(operands, shapes, strict=True)
    ]


def _transposed(b: Builder, x: Value, order: ops.Order) -> Value:
    """Axes that stay neighbours are merged. If too many remain, one is moved to its place, and then the rest."""
    kept = [axis for axis in range(x.type.rank) if x.shape[axis] != 1]
    moved = enumerate(axis for axis in order if axis in kept)
    runs = [[axis for _, axis in run] for _, run in groupby(moved, lambda pair: kept.index(pair[1]) - pair[0])]
    x = b.reshape(x, (dims.product(x.shape[axis] for axis in run) for run in sorted(runs)))
    order = tuple(map(sorted(runs).index, runs))
    if len(order) <= MOST_AXES:
        return b.transpose(x, order)
    place = next(i for i, axis in enumerate(order) if axis != i)
    first = (*order[: place + 1], *sorted(order[place + 1 :]))
    return b.transpose(b.transpose(x, first), permuted(inverse(first), order))
