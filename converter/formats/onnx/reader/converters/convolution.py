"""Convolution. ONNX puts channels first, so each op is wrapped in transposes for a pass to remove."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from pocketgraph.converter.formats.onnx.reader.builder import OnnxBuilder
from pocketgraph.converter.formats.onnx.reader.converters.movement import padded
from pocketgraph.converter.formats.onnx.reader.table import Ints, Table, choice
from pocketgraph.converter.formats.onnx.reader.windows import (
    AUTO_PAD,
    Plane,
    Slide,
    channels_last,
    fitted,
    on_plane,
    slides_of,
    taps,
)
from pocketgraph.schema import dims, limits, ops
from pocketgraph.schema.errors import require
from pocketgraph.schema.graph import Value

table = Table()


def convolve(
    b: OnnxBuilder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    dynamic: bool = False,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    slides = _slides(x, weight, auto_pad, dilations, kernel_shape, pads, strides)

    def planar(x: Value, weight: Value, bias: Value | None) -> Value:
        def apply(image: Value, plane: Plane) -> Value:
            op = ops.Conv(plane.pair("stride"), plane.padding, plane.pair("dilation"), group, dynamic=dynamic)
            return b(op, image, channels_last(b, weight), *filter(None, [bias]))

        return on_plane(b, x, slides[-2:], apply)

    return _over_depth(b, planar, x, weight, bias, slides)


def _slides(
    x: Value, weight: Value, auto_pad: str, dilations: Ints, kernel_shape: Ints, pads: Ints, strides: Ints
) -> list[Slide]:
    require(kernel_shape in ((), weight.shape[2:]), f"its kernel shape is not that of its weight, {weight.shape}")
    require(weight.type.rank <= 5, "more than three spatial axes are not supported")
    return fitted(x, slides_of(weight.shape[2:], strides, dilations, pads), auto_pad)


def _over_depth(
    b: OnnxBuilder, planar: Callable[..., Value], x: Value, weight: Value, bias: Value | None, slides: list[Slide]
) -> Value:
    """A convolution of volumes is a sum of planar ones, one for each position in the depth of its window."""
    if len(slides) < 3:
        return planar(x, weight, bias)
    met = enumerate(taps(b, x, 2, slides[0]))
    return reduce(b.plus, (planar(tap, b.pick(weight, 2, i), None if i else bias) for i, tap in met))


@table("Conv", like=[convolve])
def conv(b: OnnxBuilder, x: Value, weight: Value, bias: Value | None = None, **attributes: Any) -> Value:
    return convolve(b, x, weight, bias, **attributes)


@table("ConvTranspose")
def conv_transpose(
    b: OnnxBuilder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    slides = _slides(x, weight, "NOTSET", dilations, kernel_shape, pads, strides)
    mode = choice("auto_pad", auto_pad or "NOTSET", AUTO_PAD)
    for i, (size, slide) in enumerate(zip(x.shape[2:], slides, strict=True)):
        extra, before, after = output_padding[i] if output_padding else 0, slide.before, slide.after
        if output_shape or mode.startswith("SAME"):
            wanted = output_shape[i - len(slides)] if output_shape else size * slide.stride
            total = (size - 1) * slide.stride + slide.reach + extra - wanted
            cropped = dims.maximum(total, 0)
            before = cropped // 2 if mode == "SAME_UPPER" else cropped - cropped // 2
            after = total - before
        slides[i] = replace(slide, before=before, after=after - extra)
    inputs, outputs, *window = weight.shape
    require(group >= 1 and inputs % group == 0, f"its {inputs} input channels make no {group} groups")
    if group == 1:
        filters = b.move_axis(weight, 1, 0)
    else:
        grouped = b.move_axis(b.reshape(weight, (group, inputs // group, outputs, *window)), 2, 1)
        filters = b.reshape(grouped, (group * outputs, inputs // group, *window))

    def planar(x: Value, weight: Value, bias: Value | None) -> Value:
        def apply(image: Value, plane: Plane) -> Value:
            op = ops.ConvTranspose(plane.pair("stride"), plane.padding, plane.pair("dilation"), group)
            return b(op, image, channels_last(b, weight), *filter(None, [bias]))

        return on_plane(b, x, slides[-2:], apply)

    if len(slides) == 3:  # Along the depth, this is an ordinary convolution, flipped, of frames spread apart.
        x, slides[0] = _spread(b, x, slides[0]), Slide(slides[0].window, dilation=slides[0].dilation)
        filters = b.flip(filters, 2)
    return _over_depth(b, planar, x, filters, bias, slides)


def _spread(b: OnnxBuilder, x: Value, slide: Slide) -> Value:
    """A volume's frames a stride apart, and as many zeros around them as the cropped result reads."""
    batch, channels, depth, *plane = x.shape
    apart = b.pad(b.unsqueeze(x, 3), 3, 0, slide.stride - 1)
    frames = b.reshape(apart, (batch, channels, depth * slide.stride, *plane))
    after = slide.reach - slide.stride - slide.after
    return padded(b, frames, (0, 0, slide.reach - 1 - slide.before, 0, 0), (0, 0, after, 0, 0))


@table("Col2Im")
def column_to_image(
    b: OnnxBuilder,
    x: Value,
    image: Value,
    block: Value,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    """One axis at a time, a transposed convolution puts each element of a window in its place."""
    sizes, slides = b.sizes_in(image, "image shape"), slides_of(b.ints(block, "block shape"), strides, dilations, pads)
    counts = [(size + s.before + s.after - s.reach) // s.stride + 1 for size, s in zip(sizes, slides, strict=True)]
    window = [slide.window for slide in slides]
    channels = x.shape[1] // dims.product(window)
    x = b.reshape(x, (x.shape[0] * channels, *window, *counts))
    for size, count, slide in zip(sizes, counts, slides, strict=True):
        # The axes are (images, windows that are left, counts that are left, sizes that are done).
        x = b.move_axis(b.move_axis(x, x.type.rank - len(slides), x.type.rank - 1), 1, x.type.rank - 1)
        limits.TENSOR_BYTES.check(slide.window**2 * 8, "its block")
        identity = b.constant(np.eye(slide.window, dtype=x.type.real.dtype.numpy)[None, None])
        after = (count - 1) * slide.stride + slide.reach - slide.before - size
        op = ops.ConvTranspose((1, slide.stride), (0, 0, slide.before, after), (1, slide.dilation))
        rows = b.reshape(x, (dims.product(x.shape[:-2]), 1, count, slide.window))
        x = b.reshape(b(op, rows, identity), (*x.shape[:-2], size))
    return b.reshape(x, (-1, channels, *sizes))
