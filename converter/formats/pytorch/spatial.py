"""Convolution. Like every spatial op it is wrapped in transposes, and a one-dimensional op gets a height of 1."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from pocketgraph.converter.formats.pytorch.builder import FxBuilder, converts, replaced
from pocketgraph.schema import dims, ops
from pocketgraph.schema.dims import Dim
from pocketgraph.schema.graph import Value

T = TypeVar("T")


def pair(values: Sequence[T], rank: int, unit: T) -> tuple[T, T]:
    """For height and width. PyTorch lets one number stand for both."""
    return (unit, values[0]) if rank == 1 else (values[0], values[-1])


def on_image(g: FxBuilder, x: Value, rank: int, apply: Callable[[Value], Value]) -> Value:
    """Apply a function of NHWC images to a tensor with `rank` spatial axes, with or without a batch axis."""
    batch = x.shape[: -rank - 1]
    image = g.reshape(x, (dims.product(batch), x.shape[-rank - 1], *pair(x.shape[-rank:], rank, 1)))
    result = g(ops.TO_NCHW, apply(g(ops.TO_NHWC, image)))
    return g.reshape(result, (*batch, result.shape[1], *result.shape[-rank:]))


@converts("convolution")
def _convolution(
    g: FxBuilder,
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
    if rank == 3:
        return _in_three_dimensions(g, x, weight, bias, stride, padding, dilation, output_padding, transposed, groups)
    strides, dilations, (top, left) = pair(stride, rank, 1), pair(dilation, rank, 1), pair(padding, rank, 0)
    window, op = pair(weight.shape[2:], rank, 1), None
    if transposed:
        extra = pair(output_padding, rank, 0)
        op = ops.ConvTranspose(strides, (top, top - extra[0], left, left - extra[1]), dilations, groups)
        by_group = g.transpose(g.reshape(weight, (groups, -1, weight.shape[1], *window)), (0, 2, 3, 4, 1))
        weight = g.reshape(by_group, (-1, *by_group.shape[2:]))
    else:
        weight = g(ops.TO_NHWC, g.reshape(weight, (*weight.shape[:2], *window)))
    layer = op or ops.Conv(strides, (top, top, left, left), dilations, groups)
    return on_image(g, x, rank, lambda image: g(layer, image, weight, *([bias] if bias else [])))


def _in_three_dimensions(g: FxBuilder, x: Value, weight: Value, bias: Value | None, *settings: Any) -> Value:
    """The frames that one output frame reads are stacked as channels, and the output frames as a batch.

    Along the depth, a transposed convolution is an ordinary one, with its weight flipped, on frames spread apart.
    """
    *lists, transposed, groups = settings
    stride, padding, dilation, extra = (list(setting) * (3 // len(setting)) for setting in lists)
    taps, step = weight.shape[2], stride[0]
    reach, before, after = (taps - 1) * dilation[0] + 1, padding[0], padding[0]
    if transposed:
        apart = g.pad(g.reshape(x, (*x.shape[:3], 1, x.shape[3] * x.shape[4])), 3, 0, step - 1)
        x = g.reshape(apart, replaced(x.shape, 2, x.shape[2] * step))
        weight, before, after, step = g.flip(weight, 2), reach - 1, reach - step + extra[0], 1
    x = g.pad(x, 2, before, dims.maximum(after, 0))
    x = g.slice(x, 2, padding[0], g.shape[2] + reach - 1) if transposed else x
    batch, channels, _, *plane = x.shape
    read = (g.move_axis(g.slice(x, 2, tap * dilation[0], g.shape[2], step), 2, 1) for tap in range(taps))
    stacks = g.concat([g.reshape(frames, (batch * g.shape[2], channels, 1, *plane)) for frames in read], 2)
    images = g.reshape(stacks, (batch * g.shape[2], channels * taps, *plane))
    if transposed:
        filters = g.reshape(g.move_axis(weight, 2, 1), (weight.shape[0] * taps, weight.shape[1], *weight.shape[3:]))
    else:
        filters = g.reshape(weight, (weight.shape[0], weight.shape[1] * taps, *weight.shape[3:]))
    planes = _convolution(
        g, images, filters, bias, stride[1:], padding[1:], dilation[1:], transposed, extra[1:], groups
    )
    return g.move_axis(g.reshape(planes, (batch, g.shape[2], *planes.shape[1:])), 1, 2)
