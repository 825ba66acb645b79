"""The gradient rules of convolution, pooling and resizing. Images are (batch, height, width, channels)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pocketgraph.converter.eager.core.tensor import Step, Tensor, apply
from pocketgraph.converter.eager.functions.creation import tensor, zeros
from pocketgraph.converter.eager.functions.movement import broadcast, permute, reshaped
from pocketgraph.schema import dims, ops
from pocketgraph.schema.dims import Dim, Shape
from pocketgraph.schema.ops.spatial import Padding

_ENDS_SWAPPED = ops.Transpose((3, 1, 2, 0))


def padded(x: Tensor, before: Sequence[Dim], after: Sequence[Dim], value: float = 0.0) -> Tensor:
    """Pad each axis, or crop it where the amount is negative."""
    if all(amount == 0 for amount in (*before, *after)):
        return x
    grown = [tuple(dims.maximum(amount, 0) for amount in side) for side in (before, after)]
    final = tuple(a + size + b for a, size, b in zip(before, x._shape, after, strict=True))
    if any(amount != 0 for side in grown for amount in side):
        x = apply(ops.Pad(grown[0], grown[1], value=value), x)
    if x._shape != final:
        x = apply(ops.Slice(tuple(dims.maximum(-amount, 0) for amount in before), final, (1,) * x.ndim), x)
    return x


def _padded_image(x: Tensor, padding: Sequence[Dim], value: float = 0.0) -> Tensor:
    return padded(x, (0, *padding[::2], 0), (0, *padding[1::2], 0), value)


def _convolved(op: ops.Conv, x: Tensor, padding: Sequence[Dim], weight: Tensor) -> Tensor:
    """`op` with a padding that may be negative."""
    top, bottom, left, right = (dims.maximum(amount, 0) for amount in padding)
    if (top, bottom, left, right) != tuple(padding):
        x = _padded_image(x, [dims.minimum(amount, 0) for amount in padding])
    return apply(replace(op, padding=(top, bottom, left, right)), x, weight)


def unslice(values: Tensor, place: ops.Slice, shape: Shape) -> Tensor:
    """Zeros of `shape`, with `values` where `place` reads."""
    if 0 in place.shape:
        return zeros(shape, dtype=values.dtype)
    starts = list(place.starts)
    for axis, step in enumerate(place.steps):
        before, length, after = values._shape[:axis], values._shape[axis], values._shape[axis + 1 :]
        if step < 0:
            values, starts[axis] = values.flip(axis), starts[axis] + (length - 1) * step
        if abs(step) > 1:
            column = reshaped(values, (dims.product(before) * length, 1, dims.product(after)))
            values = reshaped(padded(column, (0, 0, 0), (0, abs(step) - 1, 0)), (*before, length * abs(step), *after))
    return padded(values, starts, [size - a - b for size, a, b in zip(shape, starts, values._shape, strict=True)])


def _swapped(weight: Tensor, groups: int) -> Tensor:
    """The weight of the convolution that leads from this one's output channels to its input channels."""
    if groups == 1:
        return apply(_ENDS_SWAPPED, weight)
    outputs, height, width, depth = weight.shape
    grouped = reshaped(weight, (groups, outputs // groups, height, width, depth))
    return reshaped(permute(grouped, 0, 4, 2, 3, 1), (groups * depth, height, width, outputs // groups))


def _covered(small: Shape, large: Shape, window: Shape, op: ops.Conv | ops.ConvTranspose, given: Padding) -> Padding:
    """The padding of `large` that the windows of `small` cover exactly. After the last window it may be negative."""
    bottom, right = (
        (small[1 + i] - 1) * op.strides[i] + (window[i] - 1) * op.dilations[i] + 1 - given[2 * i] - large[1 + i]
        for i in range(2)
    )
    return given[0], bottom, given[2], right


def _weight_gradient(large: Tensor, small: Tensor, op: ops.Conv | ops.ConvTranspose, padding: Padding) -> Tensor:
    """A convolution in which batch and channels change places, and so do strides and dilations."""
    across = ops.Conv(op.dilations, ops.NO_PADDING, op.strides, op.groups)
    return apply(_ENDS_SWAPPED, _convolved(across, _regrouped(large, op.groups), padding, apply(_ENDS_SWAPPED, small)))


def _regrouped(x: Tensor, groups: int) -> Tensor:
    """Images whose batch is the channels of one group of `x`, and whose channels are its groups and its batch."""
    if groups == 1:
        return apply(_ENDS_SWAPPED, x)
    batch, height, width, channels = x._shape
    grouped = reshaped(x, (batch, height, width, groups, channels // groups))
    return reshaped(permute(grouped, 4, 1, 2, 3, 0), (channels // groups, height, width, groups * batch))


def conv(op: ops.Conv, step: Step, g: Tensor, i: int) -> Tensor:
    window = step.input_shape(1)[1:3]
    padding = _covered(g._shape, step.input_shape(0), window, op, op.padding)
    if i:
        return _weight_gradient(step.input(0), g, op, padding) if i == 1 else g
    weight = _swapped(step.input(1), op.groups)
    if op.strides != (1, 1):
        return apply(ops.ConvTranspose(op.strides, padding, op.dilations, op.groups), g, weight)
    full = [(window[side // 2] - 1) * op.dilations[side // 2] - amount for side, amount in enumerate(padding)]
    return _convolved(ops.Conv(dilations=op.dilations, groups=op.groups), g, full, weight.flip(1, 2))


def conv_transpose(op: ops.ConvTranspose, step: Step, g: Tensor, i: int) -> Tensor:
    if i:
        return _swapped(_weight_gradient(g, step.input(0), op, op.crop), op.groups) if i == 1 else g
    forward = ops.Conv(op.strides, ops.NO_PADDING, op.dilations, op.groups)
    return _convolved(forward, g, op.crop, _swapped(step.input(1), op.groups))


def _taps(op: ops.MaxPool | ops.AveragePool, output: Shape) -> list[ops.Slice]:
    """For each place in the window, the pixels of the padded image that fall there."""
    return [
        ops.Slice((0, row * op.dilations[0], column * op.dilations[1], 0), output, (1, *op.strides, 1))
        for row, column in np.ndindex(op.window)
    ]


def _spread(op: ops.MaxPool | ops.AveragePool, shares: list[Tensor], shape: Shape) -> Tensor:
    """The image of `shape` in which each pixel has the sum of the shares of the taps that read it."""
    (batch, rows, columns, channels), (height, width) = shares[0]._shape, op.window
    top, bottom, left, right = op.padding
    if op.strides == op.window and op.dilations == (1, 1):
        lines = [apply(ops.Concat(3), *shares[i : i + width]) for i in range(0, len(shares), width)]
        image = reshaped(apply(ops.Concat(2), *lines), (batch, rows * height, columns * width, channels))
    else:
        framed = batch, top + shape[1] + bottom, left + shape[2] + right, channels
        parts = (unslice(share, tap, framed) for share, tap in zip(shares, _taps(op, shares[0]._shape), strict=True))
        image = sum(parts, next(parts))
    return _padded_image(image, (-top, top + shape[1] - image._shape[1], -left, left + shape[2] - image._shape[2]))


def max_pool(op: ops.MaxPool, step: Step, g: Tensor, i: int) -> Tensor:
    """Of equal maxima the first takes the gradient, as in PyTorch."""
    image, peaks, shares = _padded_image(step.input(0).detach(), op.padding, -np.inf), step.output().detach(), []
    zero = tensor(0, g.dtype)
    for tap in _taps(op, g._shape):
        shares.append(apply(ops.Where(), apply(tap, image) < peaks, zero, g))
        g = apply(ops.SUB, g, shares[-1])
    return _spread(op, shares, step.input_shape(0))


def average_pool(op: ops.AveragePool, step: Step, g: Tensor, i: int) -> Tensor:
    shape = step.input_shape(0)
    share = broadcast(g / tensor(op.counts(*dims.static(shape[1:3])), g.dtype), g._shape)
    return _spread(op, [share] * (op.window[0] * op.window[1]), shape)


def resize(op: ops.Resize, step: Step, g: Tensor, i: int) -> Tensor:
    for axis in (1, 2):
        length = int(step.input_shape(0)[axis])
        pixels, weights = op.taps(axis - 1, length)
        matrix = np.zeros((length, len(pixels)))
        np.add.at(matrix, (pixels, np.arange(len(pixels))[:, None]), weights)
        g = apply(ops.Linear(), g.transpose(axis, 3), tensor(matrix, g.dtype)).transpose(axis, 3)
    return g
