"""Gathers and scatters, NumPy-style indexing among them."""

from collections.abc import Sequence

from pocketgraph.converter.formats.pytorch.context import Context, Operand, axis_of, converts, replaced
from pocketgraph.converter.formats.pytorch.movement import window_corner
from pocketgraph.converter.formats.pytorch.tensors import Untranslatable
from pocketgraph.schema import ops
from pocketgraph.schema.dims import Shape
from pocketgraph.schema.graph import Value
from pocketgraph.schema.ops.base import broadcast
from pocketgraph.schema.types import DType

_COMBINE = {
    "sum": ops.Combine.ADD,
    "add": ops.Combine.ADD,
    "mean": ops.Combine.ADD,
    "prod": ops.Combine.MULTIPLY,
    "multiply": ops.Combine.MULTIPLY,
    "amax": ops.Combine.MAXIMUM,
    "amin": ops.Combine.MINIMUM,
}


def _with_axis(c: Context, x: Value) -> Value:
    return c.reshape(x, x.shape or (1,))


@converts("embedding")
def _embedding(c: Context, table: Value, indices: Value, padding_index: int, by_frequency: bool, sparse: bool) -> Value:
    return c(ops.Gather(), table, indices)  # The other arguments concern gradients.


@converts("index_select")
def _index_select(c: Context, x: Value, dim: int, indices: Value) -> Value:
    return c.reshape(c(ops.Gather(axis_of(x, dim)), _with_axis(c, x), indices), c.shape)


@converts("gather")
def _gather(c: Context, x: Value, dim: int, indices: Value, sparse_grad: bool) -> Value:
    return c.reshape(c(ops.GatherElements(axis_of(x, dim)), _with_axis(c, x), _with_axis(c, indices)), c.shape)


@converts("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce", "scatter_reduce.two")
def _scatter(
    c: Context, x: Value, dim: int, indices: Value, source: Operand, reduce: str = "", include_self: bool = True
) -> Value:
    x, indices, source, axis = _with_axis(c, x), _with_axis(c, indices), c.tensor(source), axis_of(x, dim)
    rank = indices.type.rank
    if not source.shape:
        source = c.broadcast(source, indices.shape)
    elif source.shape != indices.shape:
        source = c(ops.Slice((0,) * rank, indices.shape, (1,) * rank), source)
    return c.reshape(_scattered(c, x, axis, indices, source, reduce, include_self), c.shape)


def _scattered(
    c: Context, x: Value, axis: int, indices: Value, source: Value, reduce: str, include_self: bool
) -> Value:
    if not include_self:  # What is written to starts from the neutral element, or for an extreme from any update.
        neutral = source if reduce in ("amax", "amin") else c.full(source.shape, reduce == "prod")
        x = c(ops.ScatterElements(axis), x, indices, neutral)
    combined = c(ops.ScatterElements(axis, _COMBINE.get(reduce, ops.Combine.REPLACE)), x, indices, source)
    if reduce != "mean":
        return combined
    counts = _scattered(c, c.full(x.shape, 1), axis, indices, c.full(source.shape, 1), "sum", include_self)
    return c.binary("div" if c.dtype.is_float else "floor_div", combined, counts)


@converts("index_reduce")
def _index_reduce(
    c: Context, x: Value, dim: int, indices: Value, source: Value, reduce: str, include_self: bool
) -> Value:
    source = _with_axis(c, source)
    along = c.reshape(indices, replaced((1,) * source.type.rank, axis_of(x, dim), -1))
    return _scatter(c, x, dim, c.broadcast(along, source.shape), source, reduce, include_self)


@converts("masked_scatter")
def _masked_scatter(c: Context, x: Value, mask: Value, source: Value) -> Value:
    """Each chosen element takes the next of the source. The others read one too, which is not used."""
    mask = c.broadcast(mask, c.shape)
    taken = c(ops.Cumsum(0), c.reshape(c.tensor(mask, DType.INT64), (-1,)))
    picked = c(ops.Gather(), c.reshape(source, (-1,)), c.binary("sub", taken, 1, DType.INT64))
    return c.where(mask, c.reshape(picked, c.shape), x)


@converts("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(
    c: Context,
    table: Value,
    indices: Value,
    starts: Value,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Value | None,
    has_end: bool,
    padding_index: int,
) -> tuple[Value]:
    """A bag is the run of indices from its start to the next. The modes are 0 for sum, 1 for mean and 2 for max."""
    count, rows = c.shape[0], c(ops.Gather(), table, indices)
    rows = c(ops.MUL, rows, c.reshape(weights, (-1, 1))) if weights else rows
    begun = c.compare("greater_equal", c.reshape(c(ops.Arange(indices.shape[0])), (-1, 1)), starts)
    bags = c.binary("sub", c.reduce("sum", c.tensor(begun, DType.INT64), (1,)), 1, DType.INT64)
    if padding_index >= 0:  # Padding goes to a spare bag, as does whatever lies beyond the end.
        bags = c.where(c.compare("equal", c.reshape(indices, (-1, 1)), padding_index), count, bags, DType.INT64)
    empty, reduce = c.full((count + 1, c.shape[1]), 0), ("sum", "mean", "amax")[mode]
    return (c.slice(_scattered(c, empty, 0, c.broadcast(bags, rows.shape), rows, reduce, False), 0, 0, count),)


@converts("scatter_add")
def _scatter_add(c: Context, x: Value, dim: int, indices: Value, source: Value) -> Value:
    return _scatter(c, x, dim, indices, source, "add")


class _Selection:
    """NumPy's advanced indexing, as `GatherNd` or `ScatterNd` on a tensor whose indexed axes come first."""

    def __init__(self, c: Context, x: Value, indices: Sequence[Value | None]) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        if any(index.dtype in (DType.BOOL, DType.UINT8) for index in given.values()):
            raise Untranslatable("by a mask, whose size depends on data (use torch.where)")
        self.order = (*given, *(axis for axis in range(x.type.rank) if axis not in given))
        self.shape = broadcast(*(index.shape for index in given.values()))
        columns = [c.broadcast(c.tensor(index, DType.INT64), self.shape) for index in given.values()]
        self.coordinates = c.concat([c.reshape(column, (*self.shape, 1)) for column in columns], len(self.shape))
        self.rest: Shape = tuple(x.shape[axis] for axis in self.order[len(given) :])
        # Indexed axes that are neighbours keep their place in the result; others go to the front.
        place, count = min(given) if max(given) - min(given) < len(given) else 0, len(self.shape)
        self.result = ops.Transpose(
            (*range(count, count + place), *range(count), *range(count + place, count + len(self.rest)))
        )


@converts("index.Tensor", "_unsafe_index.Tensor")
def _index(c: Context, x: Value, indices: Sequence[Value | None]) -> Value:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].dtype in (DType.INT32, DType.INT64):
        return c(ops.Gather(given[0][0]), x, given[0][1])
    selection = _Selection(c, x, indices)
    picked = c(ops.GatherNd(), c.transpose(x, selection.order), selection.coordinates)
    return c.transpose(picked, selection.result.permutation)


@converts("index_put", "_unsafe_index_put")
def _index_put(c: Context, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool) -> Value:
    values, mask = c.tensor(values), indices[-1]
    if mask is not None and mask.dtype is DType.BOOL and not any(indices[:-1]) and set(values.shape) <= {1}:
        mask = c.reshape(mask, (*mask.shape, *(1,) * (x.type.rank - len(indices) + 1 - mask.type.rank)))
        values = c.reshape(values, ())
        return c.where(mask, c.binary("add", x, values) if accumulate else values, x)
    selection = _Selection(c, x, indices)
    shape = tuple((*selection.shape, *selection.rest)[axis] for axis in selection.result.permutation)
    values = c.broadcast(c.reshape(values, values.shape[max(values.type.rank - len(shape), 0) :]), shape)
    op = ops.ScatterNd(ops.Combine.ADD if accumulate else ops.Combine.REPLACE)
    updates = c.transpose(values, selection.result.inverse.permutation)
    written = c(op, c.transpose(x, selection.order), selection.coordinates, updates)
    return c.transpose(written, ops.Transpose(selection.order).inverse.permutation)


@converts("index_copy")
def _index_copy(c: Context, x: Value, dim: int, indices: Value, source: Value) -> Value:
    """How key-value caches are written. One position is a window, which needs no transposes."""
    axis = axis_of(x, dim)
    if not x.shape:
        return c.reshape(source, ())
    if set(indices.shape) <= {1}:
        corner = window_corner(c, x, axis, c.reshape(indices, ()))
        return c(ops.UpdateSlice(), x, c.reshape(source, replaced(x.shape, axis, 1)), corner)
    return _index_put(c, x, [*[None] * axis, indices], source, accumulate=False)
