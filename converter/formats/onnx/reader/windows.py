"""How the windows of convolutions and pools slide. Our ops take images with the channels last, and ONNX's do not."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from pocketgraph.converter.formats.onnx.reader.builder import OnnxBuilder
from pocketgraph.converter.formats.onnx.reader.table import Ints, choice
from pocketgraph.schema import dims, limits
from pocketgraph.schema.dims import Dim, Shape
from pocketgraph.schema.errors import require
from pocketgraph.schema.graph import Value
from pocketgraph.schema.ops.spatial import Padding, Pair, ceil_padding, same_padding

AUTO_PAD = {name: name for name in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")}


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


def slides_of(window: Shape, strides: Ints, dilations: Ints, pads: Ints) -> list[Slide]:
    count = len(window)
    strides, dilations, pads = strides or (1,) * count, dilations or (1,) * count, pads or (0,) * 2 * count
    require(count and len(strides) == len(dilations) == len(pads) / 2 == count, "its attributes do not fit its axes")
    require(min(*dims.static(window), *strides, *dilations) >= 1, "its window, strides and dilations must be positive")
    return [Slide(int(window[i]), strides[i], dilations[i], pads[i], pads[count + i]) for i in range(count)]


def fitted(x: Value, slides: Sequence[Slide], auto_pad: str, ceil_mode: int = 0) -> list[Slide]:
    """The slides with the padding that `auto_pad` and `ceil_mode` stand for."""
    require(x.type.rank == len(slides) + 2, f"its window has {len(slides)} axes, but its input has shape {x.shape}")
    mode, result = choice("auto_pad", auto_pad or "NOTSET", AUTO_PAD), []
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
        result.append(slide)
    return result


def channels_last(b: OnnxBuilder, x: Value) -> Value:
    return b.transpose(b.unsqueeze(x, 2) if x.type.rank == 3 else x, (0, 2, 3, 1))


def on_plane(b: OnnxBuilder, x: Value, slides: Sequence[Slide], apply: Callable[[Value, Plane], Value]) -> Value:
    """`apply` on an image with its channels last. The axes of `x` before those of the one or two slides are a batch."""
    plane, outer = Plane(*[Slide(), *slides][-2:]), x.shape[2 : -len(slides)]
    if outer:
        x = b.move_axis(x, 1, 1 + len(outer))
        y = on_plane(b, b.reshape(x, (-1, *x.shape[1 + len(outer) :])), slides, apply)
        return b.move_axis(b.reshape(y, (x.shape[0], *outer, *y.shape[1:])), 1 + len(outer), 1)
    y = b.transpose(apply(channels_last(b, x), plane), (0, 3, 1, 2))
    return y if len(slides) == 2 else b.reshape(y, (*y.shape[:2], y.shape[3]))


def taps(b: OnnxBuilder, x: Value, axis: int, slide: Slide, fill: float = 0.0) -> list[Value]:
    """For each position of the window along one axis, the elements that it meets, padded with `fill`."""
    limits.NODES.check(slide.window, "its window")
    x = b.pad(x, axis, slide.before, slide.after + slide.overhang, fill)
    length = (x.shape[axis] - slide.reach) // slide.stride + 1
    return [b.slice(x, axis, i * slide.dilation, length, slide.stride) for i in range(slide.window)]
