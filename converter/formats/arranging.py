"""Ways of arranging elements that several formats have an op for, in terms of ours. Axes are never negative."""

from pocketgraph.schema import dims, ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.dims import Dim, Shape
from pocketgraph.schema.graph import Value
from pocketgraph.schema.types import DType


def tiled(b: Builder, x: Value, counts: Shape) -> Value:
    """`numpy.tile`, with a count for each axis."""
    for axis, count in enumerate(counts):
        before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        if size == 1:
            x = b.broadcast(x, (*before, count, *after))
        elif count != 1:
            copies = b.broadcast(b.unsqueeze(x, axis), (*before, count, size, *after))
            x = b.reshape(copies, (*before, count * size, *after))
    return x


def repeated_heads(b: Builder, x: Value, heads: Dim) -> Value:
    """Keys or values as (..., heads, positions, features), where each of theirs serves a run of the query's heads."""
    *batch, shared, positions, features = x.shape
    if shared == heads:
        return x
    copies = b.broadcast(b.unsqueeze(x, len(batch) + 1), (*batch, shared, heads // shared, positions, features))
    return b.reshape(copies, (*batch, heads, positions, features))


def frames(b: Builder, x: Value, axis: int, size: Dim, step: Dim) -> Value:
    """The axis becomes two: windows of `size` that lie `step` apart, and their elements."""
    starts = b.times(b(ops.Arange((x.shape[axis] - size) // step + 1)), step)
    return b(ops.Gather(axis), x, b.plus(b.unsqueeze(starts, 1), b(ops.Arange(size))))


def fitted(b: Builder, x: Value, axis: int, length: Dim) -> Value:
    """Cut to `length`, or filled up with zeros."""
    kept = dims.minimum(x.shape[axis], length)
    return b.pad(b.slice(x, axis, 0, kept), axis, 0, length - kept)


def shifted(b: Builder, x: Value, axis: int, distance: int, fill: float) -> Value:
    """Each element moves on by `distance`, and `fill` comes in."""
    length = x.shape[axis]
    return b.slice(b.pad(x, axis, dims.minimum(distance, length), 0, fill), axis, 0, length)


def reversed_sequences(b: Builder, x: Value, lengths: Value, batch_axis: int, time_axis: int) -> Value:
    """The first `lengths[i]` steps of sequence `i` run backwards, and the others stay."""
    times = b.along(b(ops.Arange(x.shape[time_axis])), time_axis, x.type.rank)
    ends = b.along(b.cast(lengths, DType.INT64), batch_axis, x.type.rank)
    sources = b.where(b.compare("less", times, ends), b.binary("sub", b.plus(ends, -1), times), times)
    return b(ops.GatherElements(time_axis), x, b.broadcast(sources, x.shape))
