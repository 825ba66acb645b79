"""Pooling, over any number of axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from pocketgraph.converter.formats.onnx.reader.builder import OnnxBuilder
from pocketgraph.converter.formats.onnx.reader.table import Ints, Table
from pocketgraph.converter.formats.onnx.reader.windows import Plane, Slide, fitted, on_plane, slides_of, taps
from pocketgraph.schema import dims, ops
from pocketgraph.schema.errors import require
from pocketgraph.schema.graph import Value
from pocketgraph.schema.types import DType

table = Table()


def _pool(b: OnnxBuilder, x: Value, slides: Sequence[Slide], apply: Callable[[Value, Plane], Value]) -> Value:
    """Pooling is separable, so the axes before the last two are pooled one at a time."""
    x, last = on_plane(b, x, slides[-2:], apply), x.type.rank - 1
    for axis, slide in enumerate(slides[:-2], 2):
        x = b.move_axis(on_plane(b, b.move_axis(x, axis, last), [slide], apply), last, axis)
    return x


def pool_slides(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> list[Slide]:
    return fitted(x, slides_of(kernel_shape, strides, dilations, pads), auto_pad, ceil_mode)


@table("MaxPool", like=[pool_slides])
def max_pool(b: OnnxBuilder, x: Value, *, storage_order: int = 0, **attributes: Any) -> tuple[Value, Value | None]:
    def apply(image: Value, plane: Plane) -> Value:
        return b(ops.MaxPool(plane.pair("window"), plane.pair("stride"), plane.padding, plane.pair("dilation")), image)

    slides = pool_slides(x, **attributes)
    return _pool(b, x, slides, apply), _peak_positions(b, x, slides, storage_order) if any(b.wanted[1:]) else None


def _peak_positions(b: OnnxBuilder, x: Value, slides: Sequence[Slide], column_major: int) -> Value:
    """Where in all of `x` the first maximum of each window lies, found one axis at a time from the last."""
    rank = x.type.rank
    order = (0, 1, *range(rank - 1, 1, -1)) if column_major else tuple(range(rank))
    positions = b.transpose(b.reshape(b(ops.Arange(dims.product(x.shape))), (x.shape[i] for i in order)), order)
    x = b.cast(x, x.type.real.dtype if x.type.real.dtype.is_float else DType.FLOAT32)
    for axis, slide in reversed(list(enumerate(slides, 2))):
        x, positions = (
            b.concat([b.unsqueeze(tap, rank) for tap in taps(b, source, axis, slide, fill)], rank)
            for source, fill in ((x, -math.inf), (positions, 0.0))
        )
        first = b(ops.ArgReduce(ops.ArgKind.ARGMAX, rank, True), x)
        x, positions = (b.pick(b(ops.GatherElements(rank), met, first), rank, 0) for met in (x, positions))
    return positions


@table("AveragePool", like=[pool_slides])
def average_pool(b: OnnxBuilder, x: Value, *, count_include_pad: int = 0, **attributes: Any) -> Value:
    slides = pool_slides(x, **attributes)
    if any(slide.dilation != 1 for slide in slides):
        sizes = x.shape[2:]
        if count_include_pad:
            require(
                all(dims.at_most(slide.overhang, 0) for slide in slides),
                "runtimes disagree on whether a dilated window counts the overhang of ceil_mode; pad explicitly",
            )
            sizes = tuple(slide.before + size + slide.after for size, slide in zip(sizes, slides, strict=True))
        counted = [replace(slide, before=0, after=0) if count_include_pad else slide for slide in slides]
        counted = [replace(slide, overhang=dims.maximum(slide.overhang, -slide.after)) for slide in counted]
        return b.binary("div", _window_sums(b, x, slides), _window_sums(b, b.full((1, 1, *sizes), 1, x), counted))

    def apply(image: Value, plane: Plane) -> Value:
        top, bottom, left, right = map(dims.minimum, plane.stated_padding, plane.padding)
        counted = (top, bottom, left, right) if count_include_pad else (0, 0, 0, 0)
        return b(ops.AveragePool(plane.pair("window"), plane.pair("stride"), plane.padding, counted), image)

    return _pool(b, x, slides, apply)


def _window_sums(b: OnnxBuilder, x: Value, slides: Sequence[Slide]) -> Value:
    def apply(image: Value, plane: Plane) -> Value:
        channels = int(image.shape[3])
        op = ops.Conv(plane.pair("stride"), plane.padding, plane.pair("dilation"), channels)
        return b(op, image, b.full((channels, *plane.pair("window"), 1), 1, x))

    return _pool(b, x, slides, apply)


@table("LpPool", like=[pool_slides])
def lp_pool(b: OnnxBuilder, x: Value, *, p: int = 2, **attributes: Any) -> Value:
    slides = pool_slides(x, **attributes)
    return b.binary("pow", _window_sums(b, b.binary("pow", b.unary("abs", x), p), slides), 1 / p)


@table("GlobalAveragePool")
def global_average_pool(b: OnnxBuilder, x: Value) -> Value:
    return b.reduce("mean", x, range(2, x.type.rank))


@table("GlobalMaxPool")
def global_max_pool(b: OnnxBuilder, x: Value) -> Value:
    return b.reduce("max", x, range(2, x.type.rank))


@table("GlobalLpPool")
def global_lp_pool(b: OnnxBuilder, x: Value, *, p: int = 2) -> Value:
    return b.binary("pow", b.reduce("sum", b.binary("pow", b.unary("abs", x), p), range(2, x.type.rank)), 1 / p)


@table("MaxUnpool")
def max_unpool(
    b: OnnxBuilder,
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    slides = fitted(x, slides_of(kernel_shape, strides, (), pads), "NOTSET")
    sizes = ((n - 1) * s.stride + s.window - s.before - s.after for n, s in zip(x.shape[2:], slides, strict=True))
    shape = (*x.shape[:2], *sizes)
    # Runtimes differ on whether the indices then count in this shape or in the given one.
    require(output_shape is None or b.sizes_in(output_shape, "shape") == shape, "another output shape is not supported")
    zeros = b.full((dims.product(shape),), 0, x)
    return b.reshape(b(ops.ScatterElements(0), zeros, b.reshape(indices, (-1,)), b.reshape(x, (-1,))), shape)
