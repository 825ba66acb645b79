"""Deformable convolution, in terms of gathers and a plain one."""

from __future__ import annotations

import numpy as np

from pocketgraph.schema import dims, ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.dims import Shape
from pocketgraph.schema.errors import require
from pocketgraph.schema.graph import Value
from pocketgraph.schema.types import DType


def deformed_convolution(
    b: Builder,
    x: Value,
    weight: Value,
    offsets: Value,
    mask: Value | None,
    bias: Value | None,
    strides: tuple[int, ...],
    before: Shape,
    dilations: tuple[int, ...],
) -> Value:
    """A convolution whose taps are moved by `offsets`, and read bilinearly. All tensors have their channels first.

    The taps are gathered into the channels of an image, which a convolution of 1 by 1 then weighs.
    """
    require(x.type.rank == weight.type.rank == offsets.type.rank == 4, "it takes images, of four axes")
    (batch, channels, *sizes), (outputs, depth, *window), plane = x.shape, weight.shape, offsets.shape[2:]
    taps, places, real = int(dims.product(window)), dims.product(plane), x.type.real.dtype
    parts, groups = int(offsets.shape[1]) // (2 * taps), int(channels) // int(depth)
    require(parts and channels % parts == 0, f"offsets of shape {offsets.shape} do not fit {x.shape}")
    offsets = b.reshape(offsets, (batch, parts, taps, 2, *plane))
    corners = []
    for axis, size in enumerate(sizes):
        in_window = np.indices(dims.static(window))[axis].reshape(-1, 1, 1) * dilations[axis]
        starts = b.plus(b.times(b.along(b(ops.Arange(plane[axis])), axis, 2), strides[axis]), -before[axis])
        at = b.plus(b.cast(b.plus(starts, b.constant(in_window.astype(np.int64))), real), b.pick(offsets, 3, axis))
        low = b.unary("floor", at)
        share = b.binary("sub", at, low)
        sides = []
        for pixel, part in (low, b.plus(b.unary("neg", share), 1)), (b.plus(low, 1), share):
            inside = b.binary("and", b.compare("greater_equal", pixel, 0), b.compare("less", pixel, size))
            sides.append((b.cast(b.where(inside, pixel, 0), DType.INT64), b.where(inside, part, 0)))
        corners.append(sides)
    share_of_channels = channels // parts
    pixels = b.transpose(b.reshape(x, (batch, parts, share_of_channels, dims.product(sizes))), (0, 1, 3, 2))
    total = None
    for row, row_weight in corners[0]:
        for column, column_weight in corners[1]:
            read = b(ops.GatherNd(2), pixels, b.unsqueeze(b.plus(b.times(row, sizes[1]), column), 5))
            total = b.plus(b.times(read, b.unsqueeze(b.times(row_weight, column_weight), 5)), total)
    assert total is not None
    total = b.times(total, mask and b.reshape(mask, (batch, parts, taps, *plane, 1)))
    by_place = b.transpose(b.reshape(total, (batch, parts, taps, places, share_of_channels)), (0, 3, 1, 4, 2))
    image = b.reshape(by_place, (batch, *plane, channels * taps))
    filters = b.reshape(weight, (outputs, 1, 1, depth * taps))
    return b(ops.TO_NCHW, b(ops.Conv(groups=groups), image, filters, *filter(None, [bias])))
