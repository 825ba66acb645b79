"""Convolution, pooling and resizing. Each is wrapped in transposes, and a one-dimensional op gets a height of 1."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from pocketgraph.converter.importers.pytorch.context import CONVERTERS, Context, converts
from pocketgraph.converter.importers.pytorch.tensors import Untranslatable, constant_of, torch
from pocketgraph.schema import dims, ops
from pocketgraph.schema.dims import Dim
from pocketgraph.schema.graph import Value
from pocketgraph.schema.ops.spatial import Padding, Pair

T = TypeVar("T")


def _pair(values: Sequence[T] | T, rank: int, unit: T) -> tuple[T, T]:
    """For height and width. PyTorch lets one number stand for both."""
    given = list(values) if isinstance(values, Sequence) else [values]
    return (unit, given[0]) if rank == 1 else (given[0], given[-1])


def _on_image(c: Context, x: Value, rank: int, apply: Callable[[Value], Value]) -> Value:
    """Apply a function of NHWC images to a tensor with `rank` spatial axes, with or without a batch axis."""
    batch = x.shape[: -rank - 1]
    image = c.reshape(x, (dims.product(batch), x.shape[-rank - 1], *_pair(x.shape[-rank:], rank, 1)))
    result = c(ops.TO_NCHW, apply(c(ops.TO_NHWC, image)))
    return c.reshape(result, (*batch, result.shape[1], *result.shape[-rank:]))


@converts("convolution")
def _convolution(
    c: Context,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[Dim],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Value:
    rank = weight.type.rank - 2
    if rank > 2:
        raise Untranslatable("in three dimensions")
    strides, dilations, (top, left) = _pair(stride, rank, 1), _pair(dilation, rank, 1), _pair(padding, rank, 0)
    window, op = _pair(weight.shape[2:], rank, 1), None
    if transposed:
        extra = _pair(output_padding, rank, 0)
        op = ops.ConvTranspose(strides, (top, top - extra[0], left, left - extra[1]), dilations, groups)
        by_group = c.transpose(c.reshape(weight, (groups, -1, weight.shape[1], *window)), (0, 2, 3, 4, 1))
        weight = c.reshape(by_group, (-1, *by_group.shape[2:]))
    else:
        weight = c(ops.TO_NHWC, c.reshape(weight, (*weight.shape[:2], *window)))
    layer = op or ops.Conv(strides, (top, top, left, left), dilations, groups)
    return _on_image(c, x, rank, lambda image: c(layer, image, weight, *([bias] if bias else [])))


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
    c: Context,
    x: Value,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> Value:
    window, strides, dilations = (_pair(sizes, rank, 1) for sizes in (kernel, stride or kernel, dilation))

    def pool(image: Value) -> Value:
        amounts = _padding(image, window, strides, _pair(padding, rank, 0), dilations, ceil_mode)
        return c(ops.MaxPool(window, strides, amounts, dilations), image)

    return _on_image(c, x, rank, pool)


def _average_pool(
    rank: int,
    c: Context,
    x: Value,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None = None,
) -> Value:
    window, strides, (top, left) = _pair(kernel, rank, 1), _pair(stride or kernel, rank, 1), _pair(padding, rank, 0)

    def pool(image: Value) -> Value:
        amounts = _padding(image, window, strides, (top, left), (1, 1), ceil_mode)
        if divisor is not None:
            means = c(ops.AveragePool(window, strides, amounts, amounts), image)
            return c.binary("mul", means, window[0] * window[1] / divisor)
        counted = top, dims.minimum(top, amounts[1]), left, dims.minimum(left, amounts[3])
        return c(ops.AveragePool(window, strides, amounts, counted if count_include_pad else ops.NO_PADDING), image)

    return _on_image(c, x, rank, pool)


def _adaptive_pool(kind: str, rank: int, c: Context, x: Value, _: Sequence[Dim]) -> Value:
    sizes = _pair(c.shape[-rank:], rank, 1)

    def pool(image: Value) -> Value:
        if sizes == (1, 1):
            return c.reduce(kind, image, (1, 2))
        if not dims.is_static((*sizes, *image.shape[1:3])):
            raise Untranslatable("with a free height or width")
        rows, columns = (_windows(int(image.shape[1 + i]), int(sizes[i])) for i in range(2))
        if (down := _regular(rows)) and (across := _regular(columns)):
            op = ops.AveragePool if kind == "mean" else ops.MaxPool
            return c(op((down[0], across[0]), (down[1], across[1])), image)
        for axis, windows in (1, rows), (2, columns):
            parts = [c.reduce(kind, c.slice(image, axis, span.start, len(span)), (axis,)) for span in windows]
            image = c.concat(parts, axis)
        return image

    return _on_image(c, x, rank, pool)


def _windows(size: int, count: int) -> list[range]:
    return [range(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]


def _regular(windows: list[range]) -> Pair | None:
    """The window and stride of an ordinary pool that reads the same."""
    length, stride = len(windows[0]), windows[1].start if len(windows) > 1 else 1
    alike = all(span == range(i * stride, i * stride + length) for i, span in enumerate(windows))
    return (length, stride) if alike and stride else None


def _without_indices(pool: Callable[..., Value]) -> Callable[..., tuple[Value]]:
    return lambda *args: (pool(*args),)


for _rank in (1, 2):
    CONVERTERS[f"max_pool{_rank}d"] = partial(_max_pool, _rank)
    CONVERTERS[f"max_pool{_rank}d_with_indices"] = _without_indices(partial(_max_pool, _rank))
    CONVERTERS[f"avg_pool{_rank}d"] = partial(_average_pool, _rank)
    CONVERTERS[f"adaptive_avg_pool{_rank}d"] = partial(_adaptive_pool, "mean", _rank)
    CONVERTERS[f"adaptive_max_pool{_rank}d"] = _without_indices(partial(_adaptive_pool, "max", _rank))
CONVERTERS["_adaptive_avg_pool2d"] = CONVERTERS["adaptive_avg_pool2d"]


def _resize(
    c: Context,
    x: Value,
    factors: Sequence[float] | None,
    interpolation: ops.Interpolation,
    coordinates: ops.Coordinates,
    nearest: ops.Nearest = ops.Nearest.FLOOR,
) -> Value:
    rank = x.type.rank - 2
    size, source = _pair(c.shape[2:], rank, 1), _pair(x.shape[2:], rank, 1)
    steps = [0.0, 0.0]
    if factors and coordinates is not ops.Coordinates.ALIGN_CORNERS:
        for i, factor in enumerate(_pair(factors, rank, 1.0)):
            # A scale factor matters only where the output's size was rounded.
            numerator, denominator = float(factor).as_integer_ratio()
            steps[i] = 0.0 if source[i] * numerator == size[i] * denominator else 1 / factor
    op = ops.Resize(size, interpolation, coordinates, nearest, (steps[0], steps[1]))
    return _on_image(c, x, rank, partial(c, op))


@converts("upsample_nearest1d.vec", "upsample_nearest2d.vec")
def _nearest(c: Context, x: Value, size: object, factors: Sequence[float] | None) -> Value:
    return _resize(c, x, factors, ops.Interpolation.NEAREST, ops.Coordinates.ASYMMETRIC)


@converts("_upsample_nearest_exact1d.vec", "_upsample_nearest_exact2d.vec")
def _nearest_exact(c: Context, x: Value, size: object, factors: Sequence[float] | None) -> Value:
    return _resize(c, x, factors, ops.Interpolation.NEAREST, ops.Coordinates.HALF_PIXEL, ops.Nearest.HALF_UP)


def _blend(
    interpolation: ops.Interpolation, c: Context, x: Value, size: object, corners: bool, factors: Sequence[float] | None
) -> Value:
    coordinates = ops.Coordinates.ALIGN_CORNERS if corners else ops.Coordinates.HALF_PIXEL
    return _resize(c, x, factors, interpolation, coordinates)


CONVERTERS["upsample_linear1d.vec"] = CONVERTERS["upsample_bilinear2d.vec"] = partial(_blend, ops.Interpolation.LINEAR)
CONVERTERS["upsample_bicubic2d.vec"] = partial(_blend, ops.Interpolation.CUBIC)


@converts("_upsample_bilinear2d_aa.vec", "_upsample_bicubic2d_aa.vec")
def _antialiased(c: Context, x: Value, size: object, corners: bool, factors: Sequence[float] | None) -> Value:
    """The filter is separable, so each axis is a linear layer, whose weight PyTorch gives by resizing an identity."""
    if not dims.is_static((*x.shape[2:], *c.shape[2:])):
        raise Untranslatable("with a free height or width")
    for axis in (3, 2):
        length = int(x.shape[axis])
        identity = torch().from_numpy(np.eye(length, dtype=x.dtype.numpy))[None, None]
        asked = (None, corners, [1.0, factors[axis - 2]]) if factors else ([length, c.shape[axis]], corners, None)
        weight = constant_of(c.node.target(identity, *asked)[0, 0].T)
        x = c.move_axis(c(ops.Linear(), c.move_axis(x, axis, -1), weight), -1, axis)
    return x
