"""Convolution. ONNX puts channels first, so each op is wrapped in transposes for a pass to remove."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from pocketgraph.converter.formats.onnx.reader.builder import FoldingBuilder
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
from pocketgraph.schema import dims, ops
from pocketgraph.schema.errors import require
from pocketgraph.schema.graph import Value

table = Table()


def convolve(
    b: FoldingBuilder, x: Value, weight: Value, bias: Value | None, slides: Sequence[Slide], op: ops.Conv
) -> Value:
    """`op` gives the groups and whether it is dynamic. More than two axes are a sum over the outer window."""
    if len(slides) > 2:
        met = enumerate(taps(b, x, 2, slides[0]))
        require(len(slides) == 3, "more than three spatial axes are not supported")
        parts = (convolve(b, tap, b.pick(weight, 2, i), None if i else bias, slides[1:], op) for i, tap in met)
        return reduce(b.plus, parts)

    def apply(image: Value, plane: Plane) -> Value:
        placed = replace(op, strides=plane.pair("stride"), padding=plane.padding, dilations=plane.pair("dilation"))
        return b(placed, image, channels_last(b, weight), *filter(None, [bias]))

    return on_plane(b, x, slides, apply)


def conv_slides(
    x: Value, weight: Value, auto_pad: str, dilations: Ints, kernel_shape: Ints, pads: Ints, strides: Ints
) -> list[Slide]:
    require(kernel_shape in ((), weight.shape[2:]), f"its kernel shape is not that of its weight, {weight.shape}")
    return fitted(x, slides_of(weight.shape[2:], strides, dilations, pads), auto_pad)


@table("Conv")
def conv(
    b: FoldingBuilder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    slides = conv_slides(x, weight, auto_pad, dilations, kernel_shape, pads, strides)
    return convolve(b, x, weight, bias, slides, ops.Conv(groups=group))


@table("ConvTranspose")
def conv_transpose(
    b: FoldingBuilder,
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
    slides = conv_slides(x, weight, "NOTSET", dilations, kernel_shape, pads, strides)
    require(len(slides) <= 2, "more than two spatial axes are not supported")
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

    def apply(image: Value, plane: Plane) -> Value:
        op = ops.ConvTranspose(plane.pair("stride"), plane.padding, plane.pair("dilation"), group)
        return b(op, image, channels_last(b, filters), *filter(None, [bias]))

    return on_plane(b, x, slides, apply)
