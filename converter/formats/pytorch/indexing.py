"""Gathers and scatters, NumPy-style indexing among them."""

from collections.abc import Sequence

from pocketgraph.converter.formats.pytorch.builder import FxBuilder, axis_of, converts, replaced
from pocketgraph.converter.formats.pytorch.movement import window_corner
from pocketgraph.schema import ops
from pocketgraph.schema.builder import Operand
from pocketgraph.schema.dims import Shape
from pocketgraph.schema.graph import Value
from pocketgraph.schema.ops.base import broadcast
from pocketgraph.schema.selection import columns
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


def _with_axis(g: FxBuilder, x: Value) -> Value:
    return g.reshape(x, x.shape or (1,))


@converts("embedding")
def _embedding(
    g: FxBuilder, table: Value, indices: Value, padding_index: int, by_frequency: bool, sparse: bool
) -> Value:
    return g(ops.Gather(), table, indices)  # The other arguments concern gradients.


@converts("index_select")
def _index_select(g: FxBuilder, x: Value, dim: int, indices: Value) -> Value:
    return g.reshape(g(ops.Gather(axis_of(x, dim)), _with_axis(g, x), indices), g.shape)


@converts("gather")
def _gather(g: FxBuilder, x: Value, dim: int, indices: Value, sparse_grad: bool) -> Value:
    return g.reshape(g(ops.GatherElements(axis_of(x, dim)), _with_axis(g, x), _with_axis(g, indices)), g.shape)


@converts("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce", "scatter_reduce.two")
def _scatter(
    g: FxBuilder, x: Value, dim: int, indices: Value, source: Operand, reduce: str = "", include_self: bool = True
) -> Value:
    x, indices, source, axis = _with_axis(g, x), _with_axis(g, indices), g.tensor(source), axis_of(x, dim)
    rank = indices.type.rank
    if not source.shape:
        source = g.broadcast(source, indices.shape)
    elif source.shape != indices.shape:
        source = g(ops.Slice((0,) * rank, indices.shape, (1,) * rank), source)
    return g.reshape(_scattered(g, x, axis, indices, source, reduce, include_self), g.shape)


def _scattered(
    g: FxBuilder, x: Value, axis: int, indices: Value, source: Value, reduce: str, include_self: bool
) -> Value:
    if not include_self:  # What is written to starts from the neutral element, or for an extreme from any update.
        neutral = source if reduce in ("amax", "amin") else g.filled(source.shape, reduce == "prod")
        x = g(ops.ScatterElements(axis), x, indices, neutral)
    combined = g(ops.ScatterElements(axis, _COMBINE.get(reduce, ops.Combine.REPLACE)), x, indices, source)
    if reduce != "mean":
        return combined
    counts = _scattered(g, g.filled(x.shape, 1), axis, indices, g.filled(source.shape, 1), "sum", include_self)
    return g.promoted("div" if g.dtype.is_float else "floor_div", combined, counts)


@converts("index_reduce")
def _index_reduce(
    g: FxBuilder, x: Value, dim: int, indices: Value, source: Value, reduce: str, include_self: bool
) -> Value:
    source = _with_axis(g, source)
    along = g.along(indices, axis_of(x, dim), source.type.rank)
    return _scatter(g, x, dim, g.broadcast(along, source.shape), source, reduce, include_self)


@converts("masked_scatter")
def _masked_scatter(g: FxBuilder, x: Value, mask: Value, source: Value) -> Value:
    """Each chosen element takes the next of the source. The others read one too, which is not used."""
    mask = g.broadcast(mask, g.shape)
    taken = g(ops.Cumsum(0), g.reshape(g.tensor(mask, DType.INT64), (-1,)))
    picked = g(ops.Gather(), g.reshape(source, (-1,)), g.binary("sub", taken, 1))
    return g.choice(mask, g.reshape(picked, g.shape), x)


@converts("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(
    g: FxBuilder,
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
    count, rows = g.shape[0], g(ops.Gather(), table, indices)
    rows = g(ops.MUL, rows, g.reshape(weights, (-1, 1))) if weights else rows
    begun = g.compare("greater_equal", g.reshape(g(ops.Arange(indices.shape[0])), (-1, 1)), g.cast(starts, DType.INT64))
    bags = g.binary("sub", g.reduce("sum", g.cast(begun, DType.INT64), (1,)), 1)
    if padding_index >= 0:  # Padding goes to a spare bag, as does whatever lies beyond the end.
        bags = g.where(g.compare("not_equal", g.reshape(indices, (-1, 1)), padding_index), bags, count)
    empty, reduce = g.filled((count + 1, g.shape[1]), 0), ("sum", "mean", "amax")[mode]
    return (g.slice(_scattered(g, empty, 0, g.broadcast(bags, rows.shape), rows, reduce, False), 0, 0, count),)


@converts("scatter_add")
def _scatter_add(g: FxBuilder, x: Value, dim: int, indices: Value, source: Value) -> Value:
    return _scatter(g, x, dim, indices, source, "add")


def _without_masks(g: FxBuilder, indices: Sequence[Value | None]) -> list[Value | None]:
    """A mask stands for the coordinates of its true elements, one vector for each of its axes."""
    plain: list[Value | None] = []
    for index in indices:
        if index is None or index.dtype not in (DType.BOOL, DType.UINT8):
            plain.append(index)
        else:
            plain += columns(g, g.true_positions(index), index.shape)
    return plain


class _Selection:
    """NumPy's advanced indexing, as `GatherNd` or `ScatterNd` on a tensor whose indexed axes come first."""

    def __init__(self, g: FxBuilder, x: Value, indices: Sequence[Value | None]) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        self.order = (*given, *(axis for axis in range(x.type.rank) if axis not in given))
        self.shape = broadcast(*(index.shape for index in given.values()))
        parts = [g.broadcast(g.tensor(index, DType.INT64), self.shape) for index in given.values()]
        self.coordinates = g.concat([g.unsqueeze(column, len(self.shape)) for column in parts], len(self.shape))
        self.rest: Shape = tuple(x.shape[axis] for axis in self.order[len(given) :])
        # Indexed axes that are neighbours keep their place in the result; others go to the front.
        place, count = min(given) if max(given) - min(given) < len(given) else 0, len(self.shape)
        self.result = ops.Transpose(
            (*range(count, count + place), *range(count), *range(count + place, count + len(self.rest)))
        )


@converts("index.Tensor", "_unsafe_index.Tensor")
def _index(g: FxBuilder, x: Value, indices: Sequence[Value | None]) -> Value:
    indices = _without_masks(g, indices)
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1:
        return g(ops.Gather(given[0][0]), x, given[0][1])
    selection = _Selection(g, x, indices)
    picked = g(ops.GatherNd(), g.transpose(x, selection.order), selection.coordinates)
    return g.transpose(picked, selection.result.permutation)


@converts("index_put", "_unsafe_index_put")
def _index_put(g: FxBuilder, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool) -> Value:
    values, mask = g.tensor(values), indices[-1]
    if mask is not None and mask.dtype is DType.BOOL and not any(indices[:-1]) and set(values.shape) <= {1}:
        mask = g.reshape(mask, (*mask.shape, *(1,) * (x.type.rank - len(indices) + 1 - mask.type.rank)))
        values = g.reshape(values, ())
        return g.choice(mask, g.promoted("add", x, values) if accumulate else values, x)
    selection = _Selection(g, x, _without_masks(g, indices))
    shape = tuple((*selection.shape, *selection.rest)[axis] for axis in selection.result.permutation)
    values = g.broadcast(g.reshape(values, values.shape[max(values.type.rank - len(shape), 0) :]), shape)
    op = ops.ScatterNd(ops.Combine.ADD if accumulate else ops.Combine.REPLACE)
    updates = g.transpose(values, selection.result.inverse.permutation)
    written = g(op, g.transpose(x, selection.order), selection.coordinates, updates)
    return g.transpose(written, ops.Transpose(selection.order).inverse.permutation)


@converts("index_copy")
def _index_copy(g: FxBuilder, x: Value, dim: int, indices: Value, source: Value) -> Value:
    """How key-value caches are written. One position is a window, which needs no transposes."""
    axis = axis_of(x, dim)
    if not x.shape:
        return g.reshape(source, ())
    if set(indices.shape) <= {1}:
        corner = window_corner(g, x, axis, g.reshape(indices, ()))
        return g(ops.UpdateSlice(), x, g.reshape(source, replaced(x.shape, axis, 1)), corner)
    return _index_put(g, x, [*[None] * axis, indices], source, accumulate=False)
