"""Pooling in one, two and three dimensions."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from pocketgraph.converter.formats.pytorch.builder import CONVERTERS, FxBuilder, replaced
from pocketgraph.converter.formats.pytorch.spatial import on_image, pair
from pocketgraph.schema import dims, ops
from pocketgraph.schema.dims import Dim
from pocketgraph.schema.graph import Value
from pocketgraph.schema.ops.spatial import Padding, Pair


def _padding(image: Value, window: Pair, strides: Pair, amounts: Pair, dilations: Pair, ceil_mode: bool) -> Padding:
    after = (
        ops.ceil_padding(image.shape[1 + i], window[i], strides[i], amounts[i], amounts[i], dilations[i])
        if ceil_mode
        else amounts[i]
        for i in range(2)
    )
    return amounts[0], next(after), amounts[1], next(after)


def _max_pool(
    rank: int,
    g: FxBuilder,
    x: Value,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> Value:
    if rank == 3:
        return _by_planes(g, x, partial(_max_pool, ceil_mode=ceil_mode), kernel, stride or kernel, padding, dilation)
    window, strides, dilations = (pair(sizes, rank, 1) for sizes in (kernel, stride or kernel, dilation))

    def pool(image: Value) -> Value:
        amounts = _padding(image, window, strides, pair(padding, rank, 0), dilations, ceil_mode)
        return g(ops.MaxPool(window, strides, amounts, dilations), image)

    return on_image(g, x, rank, pool)


def _average_pool(
    rank: int,
    g: FxBuilder,
    x: Value,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None = None,
) -> Value:
    if rank == 3:
        plane = partial(_average_pool, ceil_mode=ceil_mode, count_include_pad=count_include_pad, divisor=divisor and 1)
        pooled = _by_planes(g, x, plane, kernel, stride or kernel, padding)
        return g.promoted("div", pooled, divisor) if divisor else pooled
    window, strides, (top, left) = pair(kernel, rank, 1), pair(stride or kernel, rank, 1), pair(padding, rank, 0)

    def pool(image: Value) -> Value:
        amounts = _padding(image, window, strides, (top, left), (1, 1), ceil_mode)
        if divisor is not None:  # A mean times the window's size would not be the exact sum.
            planes = g.reshape(g(ops.TO_NCHW, image), (-1, *image.shape[1:3], 1))
            sums = g(ops.Conv(strides, amounts), planes, g.constant(np.ones((1, *window, 1), g.dtype.numpy)))
            pooled = g.reshape(g.promoted("div", sums, divisor), (image.shape[0], image.shape[3], *sums.shape[1:3]))
            return g(ops.TO_NHWC, pooled)
        counted = top, dims.minimum(top, amounts[1]), left, dims.minimum(left, amounts[3])
        return g(ops.AveragePool(window, strides, amounts, counted if count_include_pad else ops.NO_PADDING), image)

    return on_image(g, x, rank, pool)


def _adaptive_pool(kind: str, rank: int, g: FxBuilder, x: Value, size: Sequence[Dim]) -> Value:
    if rank == 3:
        return _by_planes(g, x, partial(_adaptive_pool, kind), size)
    sizes = pair(size, rank, 1)

    def pool(image: Value) -> Value:
        if sizes == (1, 1):
            return g.reduce(kind, image, (1, 2))
        if not dims.is_static((*sizes, *image.shape[1:3])):
            return _over_free_windows(g, kind, _over_free_windows(g, kind, image, 2, sizes[1]), 1, sizes[0])
        rows, columns = (_windows(int(image.shape[1 + i]), int(sizes[i])) for i in range(2))
        if (down := _regular(rows)) and (across := _regular(columns)):
            op = ops.AveragePool if kind == "mean" else ops.MaxPool
            return g(op((down[0], across[0]), (down[1], across[1])), image)
        for axis, windows in (1, rows), (2, columns):
            parts = [g.reduce(kind, g.slice(image, axis, span.start, len(span)), (axis,)) for span in windows]
            image = g.concat(parts, axis)
        return image

    return on_image(g, x, rank, pool)


def _windows(size: int, count: int) -> list[range]:
    return [range(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]


def _regular(windows: list[range]) -> Pair | None:
    """The window and stride of an ordinary pool that reads the same."""
    length, stride = len(windows[0]), windows[1].start if len(windows) > 1 else 1
    alike = all(span == range(i * stride, i * stride + length) for i, span in enumerate(windows))
    return (length, stride) if alike and stride else None


def _over_free_windows(g: FxBuilder, kind: str, image: Value, axis: int, count: Dim) -> Value:
    """Where the windows depend on a free size, each is a mask over the whole axis."""
    size = image.shape[axis]
    if count in (1, size):
        return image if count == size else g.reduce(kind, image, (axis,))
    # Element j lies in window i if the spans j/size to (j+1)/size and i/count to (i+1)/count overlap.
    windows = g.reshape(g.multiples(count, size), (count, 1))
    offsets = g(ops.SUB, g.multiples(size, count), windows)
    inside = g.binary("and", g.compare("less", offsets, size), g.compare("greater", offsets, -count))
    rows = g.move_axis(image, axis, -1)
    if kind == "max":
        masked = g.choice(inside, g.reshape(rows, replaced(rows.shape, 3, 1, size)), -np.inf)
        return g.move_axis(g.reduce("max", masked, (4,), keep_dims=False), -1, axis)
    weights = g.tensor(inside)  # Divided afterwards, so that the mean of ones is exactly one.
    sums = g(ops.Matmul(transpose_b=True), rows, weights)
    return g.move_axis(g(ops.DIV, sums, g.reduce("sum", weights, (1,), keep_dims=False)), -1, axis)


def _by_planes(g: FxBuilder, x: Value, pool: Callable[..., Value], *settings: Sequence[Any]) -> Value:
    """A box is pooled by pooling each plane, and then along the depth."""
    spelled = [list(setting) * (3 // len(setting)) for setting in settings]
    planes = pool(2, g, x, *(setting[1:] for setting in spelled))
    return g.move_axis(pool(1, g, g.move_axis(planes, -3, -1), *(setting[:1] for setting in spelled)), -1, -3)


def _winners(g: FxBuilder, x: Value, windows: Sequence[Value]) -> Value:
    """The flat position of each window's maximum. For each axis, `windows` has a row of the positions that each reads,
    in order. A short one repeats its first or last.
    """
    rank, table = len(windows), g.constant(np.zeros((1, 1), np.int64))
    for size, along in zip(x.shape[-rank:], windows, strict=True):
        (count, taps), (more, longer) = table.shape, along.shape
        rows = g.times(g.reshape(table, (count, 1, taps, 1)), size)
        table = g.reshape(g(ops.ADD, rows, g.reshape(along, (more, 1, longer))), (count * more, taps * longer))
    count, taps = table.shape
    flat = g.reshape(x, (*x.shape[:-rank], dims.product(x.shape[-rank:])))
    best = g(ops.ArgReduce(ops.ArgKind.ARGMAX, flat.type.rank), g(ops.Gather(flat.type.rank - 1), flat, table))
    chosen = g(ops.ADD, best, g.multiples(count, taps))
    return g.reshape(g(ops.Gather(), g.reshape(table, (count * taps,)), chosen), g.shape)


def _max_pool_with_indices(
    rank: int, g: FxBuilder, x: Value, kernel: Sequence[int], stride: Sequence[int], *others: Any
) -> tuple[Value, Value | None]:
    pooled = _max_pool(rank, g, x, kernel, stride, *others)
    if not g.is_used(1):
        return pooled, None

    def windows(size: Dim, count: Dim, length: int, step: int, padding: int, dilation: int) -> Value:
        starts = g.reshape(g.plus(g.multiples(count, step), -padding), (count, 1))
        first = g.binary("mod", starts, dilation)  # The first and last positions of the axis that are in step with it.
        last = g.plus(g.binary("mod", g.plus(starts, -size), dilation), size - dilation)
        return g.binary("minimum", g.binary("maximum", g.plus(starts, g.multiples(length, dilation)), first), last)

    settings = (np.broadcast_to(setting, rank).tolist() for setting in (kernel, stride or kernel, *others[:2]))
    return pooled, _winners(g, x, list(map(windows, x.shape[-rank:], g.shape[-rank:], *settings)))


def _adaptive_max_pool(rank: int, g: FxBuilder, x: Value, size: Sequence[Dim]) -> tuple[Value, Value | None]:

    def windows(size: Dim, count: Dim) -> Value:
        edges = g.reshape(g.multiples(count, size), (count, 1))
        first, last = (g.binary("floor_div", g.plus(edges, shift), count) for shift in (0, size - 1))
        return g.binary("minimum", g.plus(first, g(ops.Arange(dims.ceil_div(size, count) + 1))), last)

    indices = _winners(g, x, list(map(windows, x.shape[-rank:], g.shape[-rank:]))) if g.is_used(1) else None
    return _adaptive_pool("max", rank, g, x, size), indices


for _rank in (1, 2, 3):
    CONVERTERS[f"max_pool{_rank}d"] = partial(_max_pool, _rank)
    CONVERTERS[f"max_pool{_rank}d_with_indices"] = partial(_max_pool_with_indices, _rank)
    CONVERTERS[f"avg_pool{_rank}d"] = partial(_average_pool, _rank)
    CONVERTERS[f"adaptive_avg_pool{_rank}d"] = partial(_adaptive_pool, "mean", _rank)
    CONVERTERS[f"adaptive_max_pool{_rank}d"] = partial(_adaptive_max_pool, _rank)
CONVERTERS.update({f"_adaptive_avg_pool{rank}d": CONVERTERS[f"adaptive_avg_pool{rank}d"] for rank in (2, 3)})
