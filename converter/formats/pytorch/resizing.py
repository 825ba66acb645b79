"""`interpolate`, in each of its conventions."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from pocketgraph.converter.formats.pytorch.builder import CONVERTERS, FxBuilder, converts
from pocketgraph.converter.formats.pytorch.spatial import on_image, pair
from pocketgraph.converter.formats.pytorch.tensors import Untranslatable, constant_of, torch
from pocketgraph.schema import dims, ops
from pocketgraph.schema.dims import Dim, Shape
from pocketgraph.schema.graph import Value

_SMALL_IMAGE = 128
"""Up to this height plus width of the result, PyTorch has another kernel for nearest neighbours."""


def _resize(
    g: FxBuilder,
    x: Value,
    factors: Sequence[float] | None,
    interpolation: ops.Interpolation,
    coordinates: ops.Coordinates,
    nearest: ops.Nearest = ops.Nearest.FLOOR,
) -> Value:
    def last_axes(x: Value, sizes: Shape, steps: Sequence[float]) -> Value:
        op = ops.Resize(pair(sizes, len(sizes), 1), interpolation, coordinates, nearest, pair(steps, len(sizes), 0.0))
        return on_image(g, x, len(sizes), partial(g, op))

    sizes = g.shape[2:]
    steps = [0.0] * len(sizes)
    if factors and coordinates is not ops.Coordinates.ALIGN_CORNERS:
        plain_ratios = _plain_ratios(interpolation, coordinates, sizes)
        steps = [_step(g, *axis, plain_ratios) for axis in zip(x.shape[2:], sizes, factors, strict=True)]
    x = last_axes(x, sizes[-2:], steps[-2:])
    return g.move_axis(last_axes(g.move_axis(x, 2, -1), sizes[:1], steps[:1]), -1, 2) if len(sizes) == 3 else x


def _plain_ratios(interpolation: ops.Interpolation, coordinates: ops.Coordinates, sizes: Shape) -> tuple[int, ...]:
    """The ratios of sizes at which PyTorch's kernel disregards the scale factor."""
    if coordinates is ops.Coordinates.ASYMMETRIC and len(sizes) == 2:
        return () if dims.at_most(_SMALL_IMAGE + 1, sizes[0] + sizes[1]) else (1, 2)
    return (1,) if interpolation is ops.Interpolation.LINEAR else ()


def _step(g: FxBuilder, source: Dim, size: Dim, factor: float, plain_ratios: Sequence[int]) -> float:
    """A scale factor matters only where the output's size was rounded. 0 stands for the ratio of the sizes."""
    numerator, denominator = float(factor).as_integer_ratio()
    if source * numerator == size * denominator or size in (source * ratio for ratio in plain_ratios):
        return 0.0
    for ratio in plain_ratios:
        g.sizes.assume("{} != {} or {} == 1", size, source * ratio, source)
    return 1 / factor


@converts("upsample_nearest1d.vec", "upsample_nearest2d.vec")
def _nearest(g: FxBuilder, x: Value, size: object, factors: Sequence[float] | None) -> Value:
    return _resize(g, x, factors, ops.Interpolation.NEAREST, ops.Coordinates.ASYMMETRIC)


@converts("_upsample_nearest_exact1d.vec", "_upsample_nearest_exact2d.vec")
def _nearest_exact(g: FxBuilder, x: Value, size: object, factors: Sequence[float] | None) -> Value:
    return _resize(g, x, factors, ops.Interpolation.NEAREST, ops.Coordinates.HALF_PIXEL, ops.Nearest.HALF_UP)


def _blend(
    interpolation: ops.Interpolation,
    g: FxBuilder,
    x: Value,
    size: object,
    corners: bool,
    factors: Sequence[float] | None,
) -> Value:
    coordinates = ops.Coordinates.ALIGN_CORNERS if corners else ops.Coordinates.HALF_PIXEL
    return _resize(g, x, factors, interpolation, coordinates)


for _name in "linear1d", "bilinear2d", "trilinear3d":
    CONVERTERS[f"upsample_{_name}.vec"] = partial(_blend, ops.Interpolation.LINEAR)
CONVERTERS["upsample_bicubic2d.vec"] = partial(_blend, ops.Interpolation.CUBIC)


@converts("_upsample_bilinear2d_aa.vec", "_upsample_bicubic2d_aa.vec")
def _antialiased(g: FxBuilder, x: Value, size: object, corners: bool, factors: Sequence[float] | None) -> Value:
    """The filter is separable, so each axis is a linear layer, whose weight PyTorch gives by resizing an identity."""
    if not dims.is_static((*x.shape[2:], *g.shape[2:])):
        raise Untranslatable("with antialias and a free height or width (fix them with --input-shape)")
    for axis in (3, 2):
        length = int(x.shape[axis])
        identity = torch().from_numpy(np.eye(length, dtype=x.dtype.numpy))[None, None]
        asked = (None, corners, [1.0, factors[axis - 2]]) if factors else ([length, g.shape[axis]], corners, None)
        weight = constant_of(g.node.target(identity, *asked)[0, 0].T)
        x = g.move_axis(g(ops.Linear(), g.move_axis(x, axis, -1), weight), -1, axis)
    return x
