"""`interpolate`, in each of its conventions."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from pocketgraph.converter.eager.nn.functional.spatial import SMALL_RESIZE
from pocketgraph.converter.formats.pytorch.builder import CONVERTERS, FxBuilder, converts
from pocketgraph.converter.formats.pytorch.sizes import expression_of
from pocketgraph.converter.formats.pytorch.spatial import on_image, pair
from pocketgraph.converter.formats.pytorch.tensors import Untranslatable, constant_of, torch
from pocketgraph.schema import dims, ops
from pocketgraph.schema.dims import Dim, Shape
from pocketgraph.schema.graph import Value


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
        plain_ratios = _plain_ratios(g, x, factors, interpolation, coordinates)
        steps = [_step(g, *axis, plain_ratios) for axis in zip(x.shape[2:], sizes, factors, strict=True)]
    x = last_axes(x, sizes[-2:], steps[-2:])
    return g.move_axis(last_axes(g.move_axis(x, 2, -1), sizes[:1], steps[:1]), -1, 2) if len(sizes) == 3 else x


def _plain_ratios(
    g: FxBuilder, x: Value, factors: Sequence[float], interpolation: ops.Interpolation, coordinates: ops.Coordinates
) -> tuple[int, ...]:
    """The ratios of sizes at which PyTorch's kernel disregards the scale factor."""
    if coordinates is not ops.Coordinates.ASYMMETRIC or len(factors) != 2:
        return (1,) if interpolation is ops.Interpolation.LINEAR else ()
    extent = g.shape[2] + g.shape[3]
    if dims.at_most(extent, SMALL_RESIZE) or _has_channel_vectors(g.node.args[0].meta["val"]):
        return 1, 2
    axes = zip(x.shape[2:], g.shape[2:], factors, strict=True)
    if any(source != 1 and size in (source, 2 * source) and factor not in (1, 2) for source, size, factor in axes):
        is_small = dims.at_most(dims.substitute(extent, g.sizes.examples), SMALL_RESIZE)
        g.sizes.assume("{} <= {}" if is_small else "{} > {}", extent, SMALL_RESIZE)
        return (1, 2) if is_small else ()
    return () if dims.at_most(SMALL_RESIZE + 1, extent) else (1, 2)


def _has_channel_vectors(image: Any) -> bool:
    """Such an image takes the kernel for small results at any size."""
    is_dense = expression_of(image.stride(1)) == 1 and image.is_contiguous(memory_format=torch().channels_last)
    return is_dense and expression_of(image.shape[1]) not in (1, 2, 3)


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
