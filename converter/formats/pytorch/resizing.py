"""`interpolate`, in each of its conventions."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from pocketgraph.converter.formats.pytorch.context import CONVERTERS, Context, converts
from pocketgraph.converter.formats.pytorch.spatial import on_image, pair
from pocketgraph.converter.formats.pytorch.tensors import Untranslatable, constant_of, torch
from pocketgraph.schema import dims, ops
from pocketgraph.schema.graph import Value


def _resize(
    c: Context,
    x: Value,
    factors: Sequence[float] | None,
    interpolation: ops.Interpolation,
    coordinates: ops.Coordinates,
    nearest: ops.Nearest = ops.Nearest.FLOOR,
) -> Value:
    rank = x.type.rank - 2
    size, source = pair(c.shape[2:], rank, 1), pair(x.shape[2:], rank, 1)
    steps = [0.0, 0.0]
    if factors and coordinates is not ops.Coordinates.ALIGN_CORNERS:
        for i, factor in enumerate(pair(factors, rank, 1.0)):
            # A scale factor matters only where the output's size was rounded.
            numerator, denominator = float(factor).as_integer_ratio()
            steps[i] = 0.0 if source[i] * numerator == size[i] * denominator else 1 / factor
    op = ops.Resize(size, interpolation, coordinates, nearest, (steps[0], steps[1]))
    return on_image(c, x, rank, partial(c, op))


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
        raise Untranslatable("with antialias and a free height or width (fix them with --input-shape)")
    for axis in (3, 2):
        length = int(x.shape[axis])
        identity = torch().from_numpy(np.eye(length, dtype=x.dtype.numpy))[None, None]
        asked = (None, corners, [1.0, factors[axis - 2]]) if factors else ([length, c.shape[axis]], corners, None)
        weight = constant_of(c.node.target(identity, *asked)[0, 0].T)
        x = c.move_axis(c(ops.Linear(), c.move_axis(x, axis, -1), weight), -1, axis)
    return x
