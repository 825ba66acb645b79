"""Convolution and pooling. ONNX puts channels first, so each op is wrapped in transposes for a pass to remove."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from pocketgraph.converter.importers.onnx.builder import FoldingBuilder
from pocketgraph.converter.importers.onnx.table import Ints, Table, choice
from pocketgraph.schema import dims, limits, ops
from pocketgraph.schema.dims import Dim, Shape
from pocketgraph.schema.errors import require
from pocketgraph.schema.graph import Value
from pocketgraph.schema.ops.spatial import Padding, Pair, ceil_padding, same_padding

table = Table()

_AUTO_PAD = {name: name for name in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")}


@dataclass(frozen=True)
class Slide:
    """How a window moves along one axis."""

    window: int = 1
    stride: int = 1
    dilation: int = 1
    before: Dim = 0
    after: Dim = 0
    overhang: Dim = 0
    """How much more `ceil_mode` pads after; less than 0 where its last window ends inside the padding."""

    @property
    def reach(self) -> int:
        return (self.window - 1) * self.dilation + 1


@dataclass(frozen=True)
class Plane:
    """Two slides, as the attributes of our ops."""

    rows: Slide
    columns: Slide

    def pair(self, field: str) -> Pair:
        return getattr(self.rows, field), getattr(self.columns, field)

    @property
    def stated_padding(self) -> Padding:
        return self.rows.before, self.rows.after, self.columns.before, self.columns.after

    @property
    def padding(self) -> Padding:
        top, bottom, left, right = self.stated_padding
        return top, bottom + self.rows.overhang, left, right + self.columns.overhang


def _slides(window: Shape, strides: Ints, dilations: Ints, pads: Ints) -> list[Slide]:
    count = len(window)
    strides, dilations, pads = strides or (1,) * count, dilations or (1,) * count, pads or (0,) * 2 * count
    require(count and len(strides) == len(dilations) == len(pads) / 2 == count, "its attributes do not fit its axes")
    require(min(*dims.static(window), *strides, *dilations) >= 1, "its window, strides and dilations must be positive")
    return [Slide(int(window[i]), strides[i], dilations[i], pads[i], pads[count + i]) for i in range(count)]


def _fitted(x: Value, slides: Sequence[Slide], auto_pad: str, ceil_mode: int = 0) -> list[Slide]:
    """The slides with the padding that `auto_pad` and `ceil_mode` stand for."""
    require(x.type.rank == len(slides) + 2, f"its window has {len(slides)} axes, but its input has shape {x.shape}")
    mode, fitted = choice("auto_pad", auto_pad or "NOTSET", _AUTO_PAD), []
    for size, slide in zip(x.shape[2:], slides, strict=True):
        if mode.startswith("SAME"):
            less, more = same_padding(size, slide.window, slide.stride, slide.dilation)
            before, after = (less, more) if mode == "SAME_UPPER" else (more, less)
            slide = replace(slide, before=before, after=after)
        elif mode == "VALID":
            slide = replace(slide, before=0, after=0)
        if ceil_mode and not mode.startswith("SAME"):
            after = ceil_padding(size, slide.window, slide.stride, slide.before, slide.after, slide.dilation)
            slide = replace(slide, overhang=after - slide.after)
        fitted.append(slide)
    return fitted


def _channels_last(b: FoldingBuilder, x: Value) -> Value:
    return b.transpose(b.unsqueeze(x, 2) if x.type.rank == 3 else x, (0, 2, 3, 1))


def _on_plane(b: FoldingBuilder, x: Value, slides: Sequence[Slide], apply: Callable[[Value, Plane], Value]) -> Value:
    """`apply` on an image with its channels last. The axes of `x` before those of the one or two slides are a batch."""
    plane, outer = Plane(*[Slide(), *slides][-2:]), x.shape[2 : -len(slides)]
    if outer:
        x = b.move_axis(x, 1, 1 + len(outer))
        y = _on_plane(b, b.reshape(x, (-1, *x.shape[1 + len(outer) :])), slides, apply)
        return b.move_axis(b.reshape(y, (x.shape[0], *outer, *y.shape[1:])), 1 + len(outer), 1)
    y = b.transpose(apply(_channels_last(b, x), plane), (0, 3, 1, 2))
    return y if len(slides) == 2 else b.reshape(y, (*y.shape[:2], y.shape[3]))


def _taps(b: FoldingBuilder, x: Value, axis: int, slide: Slide) -> list[Value]:
    """For each position of the window along one axis, the elements that it meets, padded with zeros."""
    limits.NODES.check(slide.window, "its window")
    before, after = (
        tuple(amount if i == axis else 0 for i in range(x.type.rank))
        for amount in (slide.before, slide.after + slide.overhang)
    )
    x = b(ops.Pad(before, after), x) if any(amount != 0 for amount in before + after) else x
    length = (x.shape[axis] - slide.reach) // slide.stride + 1
    return [b.slice(x, axis, i * slide.dilation, length, slide.stride) for i in range(slide.window)]


def convolve(
    b: FoldingBuilder, x: Value, weight: Value, bias: Value | None, slides: Sequence[Slide], op: ops.Conv
) -> Value:
    """`op` gives the groups and whether it is dynamic. More than two axes are a sum over the outer window."""
    if len(slides) > 2:
        taps = enumerate(_taps(b, x, 2, slides[0]))
        require(len(slides) == 3, "more than three spatial axes are not supported")
        parts = (convolve(b, tap, b.pick(weight, 2, i), None if i else bias, slides[1:], op) for i, tap in taps)
        return reduce(b.plus, parts)

    def apply(image: Value, plane: Plane) -> Value:
        placed = replace(op, strides=plane.pair("stride"), padding=plane.padding, dilations=plane.pair("dilation"))
        return b(placed, image, _channels_last(b, weight), *filter(None, [bias]))

    return _on_plane(b, x, slides, apply)


def conv_slides(
    x: Value, weight: Value, auto_pad: str, dilations: Ints, kernel_shape: Ints, pads: Ints, strides: Ints
) -> list[Slide]:
    require(kernel_shape in ((), weight.shape[2:]), f"its kernel shape is not that of its weight, {weight.shape}")
    return _fitted(x, _slides(weight.shape[2:], strides, dilations, pads), auto_pad)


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
    mode = choice("auto_pad", auto_pad or "NOTSET", _AUTO_PAD)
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
        return b(op, image, _channels_last(b, filters), *filter(None, [bias]))

    return _on_plane(b, x, slides, apply)


def _pool(b: FoldingBuilder, x: Value, slides: Sequence[Slide], apply: Callable[[Value, Plane], Value]) -> Value:
    """Pooling is separable, so the axes before the last two are pooled one at a time."""
    x, last = _on_plane(b, x, slides[-2:], apply), x.type.rank - 1
    for axis, slide in enumerate(slides[:-2], 2):
        x = b.move_axis(_on_plane(b, b.move_axis(x, axis, last), [slide], apply), last, axis)
    return x


@table("MaxPool")
def max_pool(
    b: FoldingBuilder,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
) -> Value:
    """`storage_order` concerns only the indices, which are refused."""

    def apply(image: Value, plane: Plane) -> Value:
        return b(ops.MaxPool(plane.pair("window"), plane.pair("stride"), plane.padding, plane.pair("dilation")), image)

    return _pool(b, x, _fitted(x, _slides(kernel_shape, strides, dilations, pads), auto_pad, ceil_mode), apply)


@table("AveragePool")
def average_pool(
    b: FoldingBuilder,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    slides = _fitted(x, _slides(kernel_shape, strides, dilations, pads), auto_pad, ceil_mode)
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


def _window_sums(b: FoldingBuilder, x: Value, slides: Sequence[Slide]) -> Value:
    def apply(image: Value, plane: Plane) -> Value:
        channels = int(image.shape[3])
        op = ops.Conv(plane.pair("stride"), plane.padding, plane.pair("dilation"), channels)
        return b(op, image, b.full((channels, *plane.pair("window"), 1), 1, x))

    return _pool(b, x, slides, apply)


@table("LpPool")
def lp_pool(
    b: FoldingBuilder,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    slides = _fitted(x, _slides(kernel_shape, strides, dilations, pads), auto_pad, ceil_mode)
    return b.binary("pow", _window_sums(b, b.binary("pow", b.unary("abs", x), p), slides), 1 / p)


@table("GlobalAveragePool")
def global_average_pool(b: FoldingBuilder, x: Value) -> Value:
    return b.reduce("mean", x, range(2, x.type.rank))


@table("GlobalMaxPool")
def global_max_pool(b: FoldingBuilder, x: Value) -> Value:
    return b.reduce("max", x, range(2, x.type.rank))


@table("GlobalLpPool")
def global_lp_pool(b: FoldingBuilder, x: Value, *, p: int = 2) -> Value:
    return b.binary("pow", b.reduce("sum", b.binary("pow", b.unary("abs", x), p), range(2, x.type.rank)), 1 / p)


@table("MaxUnpool")
def max_unpool(
    b: FoldingBuilder,
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    slides = _fitted(x, _slides(kernel_shape, strides, (), pads), "NOTSET")
    sizes = ((n - 1) * s.stride + s.window - s.before - s.after for n, s in zip(x.shape[2:], slides, strict=True))
    shape = (*x.shape[:2], *sizes)
    # Runtimes differ on whether the indices then count in this shape or in the given one.
    require(output_shape is None or b.dims(output_shape, "shape") == shape, "another output shape is not supported")
    zeros = b.full((dims.product(shape),), 0, x)
    return b.reshape(b(ops.ScatterElements(0), zeros, b.reshape(indices, (-1,)), b.reshape(x, (-1,))), shape)
