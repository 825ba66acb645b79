"""Resizing. What our op can express becomes that op; the rest is a weighted gather along each axis."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from pocketgraph.converter.importers.onnx.builder import FoldingBuilder, axes_of
from pocketgraph.converter.importers.onnx.table import Ints, Table, choice
from pocketgraph.schema import dims, limits, ops
from pocketgraph.schema.dims import Dim
from pocketgraph.schema.errors import require
from pocketgraph.schema.graph import Value
from pocketgraph.schema.ops.spatial import Coordinates, Interpolation, Nearest
from pocketgraph.schema.types import Array, DType

table = Table()

_MODES = {**{mode.value: mode for mode in Interpolation}, "bilinear": Interpolation.LINEAR}
_NEAREST = {
    "round_prefer_floor": Nearest.HALF_DOWN,
    "round_prefer_ceil": Nearest.HALF_UP,
    "floor": Nearest.FLOOR,
    "ceil": Nearest.CEIL,
}
_COORDINATES: dict[str, Coordinates | None] = {
    **{kind.value: kind for kind in Coordinates},
    "pytorch_half_pixel": Coordinates.HALF_PIXEL,
    "half_pixel_symmetric": None,
    "tf_half_pixel_for_nn": None,
    "tf_crop_and_resize": None,
}
_CROP = "tf_crop_and_resize"


@dataclass(frozen=True)
class Stretch:
    """What happens to one axis."""

    source: Dim
    target: Dim
    scale: float = 0.0
    """Where not 0, it places the pixels in place of `target / source`."""
    region: tuple[float, float] = (0.0, 1.0)


@dataclass(frozen=True)
class Sampler:
    interpolation: Interpolation
    coordinates: str
    nearest: Nearest
    cubic: float = -0.75
    exclude_outside: bool = False
    antialias: bool = False
    outside_value: float = 0.0

    def native(self, rows: Stretch, columns: Stretch) -> ops.Resize | None:
        """Our op, if it reads the same pixels with the same weights."""
        coordinates, nearest, both = _COORDINATES[self.coordinates], self.nearest, (rows, columns)
        is_nearest = self.interpolation is Interpolation.NEAREST
        if self.coordinates == "tf_half_pixel_for_nn" and is_nearest and nearest is Nearest.FLOOR:
            coordinates, nearest = Coordinates.HALF_PIXEL, Nearest.HALF_UP
        if (
            coordinates is None
            or (self.interpolation is Interpolation.CUBIC and (self.cubic != -0.75 or self.exclude_outside))
            or (self.antialias and not is_nearest and not all(dims.at_most(s.source, s.target) for s in both))
            or (self.coordinates == "pytorch_half_pixel" and any(s.target == 1 != s.source for s in both))
        ):
            return None
        first, second = (1 / s.scale if s.scale else 0.0 for s in both)
        nearest = nearest if is_nearest else Nearest.FLOOR
        op = ops.Resize((rows.target, columns.target), self.interpolation, coordinates, nearest, (first, second))
        for axis, s in enumerate(both):
            # Ours multiplies by a step where ONNX divides by a scale, and the two may round to different pixels.
            fixed = is_nearest and dims.is_static((s.source, s.target))
            if fixed and not np.array_equal(op.taps(axis, int(s.source))[0], self.taps(s)[0]):
                return None
        return op

    def positions(self, s: Stretch) -> Array:
        """Where each output pixel lies in the input, worked out in float32 as ONNX Runtime does."""
        source, target = np.float32(int(s.source)), np.float32(int(s.target))
        scale, index = np.float32(s.scale) or target / source, np.arange(int(s.target), dtype=np.float32)
        start, end = np.float32(s.region[0]), np.float32(s.region[1])
        positions: Array
        match self.coordinates:
            case "asymmetric":
                positions = index / scale
            case "tf_half_pixel_for_nn":
                positions = (index + 0.5) / scale
            case "align_corners" | "pytorch_half_pixel" if target == 1:
                positions = index
            case "tf_crop_and_resize" if target == 1:
                positions = index + (start + end) / 2 * (source - 1)
            case "align_corners" | "tf_crop_and_resize":
                positions = start * (source - 1) + index * (end - start) * (source - 1) / (target - 1)
            case "half_pixel_symmetric":
                positions = source / 2 * (1 - target / (scale * source)) + (index + 0.5) / scale - 0.5
            case _:
                positions = (index + 0.5) / scale - 0.5
        return positions.astype(np.float64)

    def taps(self, s: Stretch) -> tuple[Array, Array]:
        """The pixels that each output reads and their weights, both as (outputs, taps)."""
        source, target = int(s.source), int(s.target)
        squeeze = min(s.scale or target / source, 1.0) if self.antialias else 1.0
        radius = math.ceil((2 if self.interpolation is Interpolation.CUBIC else 1) / squeeze)
        limits.TENSOR_BYTES.check(target * radius * 1024, "its table of pixels")
        at = self.positions(s)[:, None]
        if self.interpolation is Interpolation.NEAREST:
            shift = {Nearest.HALF_UP: 0.5, Nearest.HALF_DOWN: -0.5}.get(self.nearest, 0)
            pixels = (np.floor if self.nearest in (Nearest.FLOOR, Nearest.HALF_UP) else np.ceil)(at + shift)
            return np.clip(pixels, 0, source - 1).astype(np.int64), np.ones_like(pixels)
        pixels = np.floor(at) + np.arange(1 - radius, radius + 1)
        d, a = np.abs(pixels - at) * squeeze, self.cubic
        if self.interpolation is Interpolation.LINEAR:
            weights = np.maximum(1 - d, 0)
        else:
            weights = np.where(d <= 1, ((a + 2) * d - a - 3) * d * d + 1, a * (((d - 5) * d + 8) * d - 4) * (d < 2))
        if self.exclude_outside:
            weights *= (pixels >= 0) & (pixels < source)
        totals = weights.sum(1, keepdims=True)
        return np.clip(pixels, 0, source - 1).astype(np.int64), weights / np.where(totals == 0, 1, totals)


def _gathered(b: FoldingBuilder, x: Value, axis: int, s: Stretch, sampler: Sampler) -> Value:
    require(dims.is_static((s.source, s.target)), "this kind of resize needs fixed sizes; give them with --input-shape")
    (pixels, weights), rank = sampler.taps(s), x.type.rank
    if sampler.interpolation is Interpolation.NEAREST:
        return b(ops.Gather(axis), x, b.constant(pixels[:, 0]))
    factors = b.constant(weights.reshape(weights.shape + (1,) * (rank - axis - 1)).astype(x.type.real.dtype.numpy))
    return b.reduce("sum", b.times(b(ops.Gather(axis), x, b.constant(pixels)), factors), [axis + 1], keep_dims=False)


def _resized(b: FoldingBuilder, x: Value, stretches: dict[int, Stretch], sampler: Sampler) -> Value:
    require(x.type.real.dtype.is_float or sampler.interpolation is Interpolation.NEAREST, "it cannot blend integers")
    require(not any(dims.at_most(n, 0) for s in stretches.values() for n in (s.source, s.target)), "an image is empty")
    changed = {axis: s for axis, s in stretches.items() if s != Stretch(s.source, s.source)}
    for first in (2, 1) if x.type.rank == 4 and changed else ():
        rows, columns = (changed.get(i, Stretch(x.shape[i], x.shape[i])) for i in (first, first + 1))
        if set(changed) <= {first, first + 1} and (op := sampler.native(rows, columns)):
            return b(op, x) if first == 1 else b(ops.TO_NCHW, b(op, b(ops.TO_NHWC, x)))
    for axis, s in changed.items():
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        if op := sampler.native(Stretch(1, 1), s):
            row = b.reshape(x, (dims.product(before), 1, s.source, dims.product(after)))
            x = b.reshape(b(op, row), (*before, s.target, *after))
        else:
            x = _gathered(b, x, axis, s, sampler)
    for axis, s in changed.items() if sampler.coordinates == _CROP else ():
        inside = b.constant(((at := sampler.positions(s)) >= 0) & (at <= int(s.source) - 1))
        x = b.where(b.along(inside, axis, x.type.rank), x, sampler.outside_value)
    return x


def _by_scale(size: Dim, scale: float, sampler: Sampler) -> Stretch:
    require(0 < scale < 1 << 20, f"its scale is {scale}")
    ratio = Fraction(scale)
    if isinstance(size, int):
        target: Dim = int(np.float32(size) * np.float32(scale))
    else:
        require(ratio.denominator <= 64, f"a scale of {scale:g} needs fixed sizes; give them with --input-shape")
        target = size * ratio.numerator // ratio.denominator
    exact = target * ratio.denominator == size * ratio.numerator
    require(
        exact
        or sampler.coordinates != "align_corners"
        or (isinstance(size, int) and target == np.float32(size * scale)),
        "runtimes disagree on align_corners where a scale gives no whole size; export it with sizes",
    )
    return Stretch(size, target, 0.0 if exact else scale)


def _by_sizes(source: dims.Shape, target: dims.Shape, policy: str) -> list[Stretch]:
    pick = choice("aspect ratio policy", policy, {"stretch": None, "not_larger": min, "not_smaller": max})
    if pick is None:
        return [Stretch(*pair) for pair in zip(source, target, strict=True)]
    scale = pick(int(new) / int(old) for old, new in zip(source, target, strict=True))
    return [Stretch(size, int(int(size) * scale + 0.5), scale) for size in source]


@table("Upsample")
def upsample(b: FoldingBuilder, x: Value, scales: Value, *, mode: str = "nearest") -> Value:
    factors = b.array(scales, "scales").ravel().tolist()
    # ONNX Runtime rounds up when it shrinks by nearest pixels at opset 10.
    nearest = Nearest.CEIL if min(factors) < 1 else Nearest.FLOOR
    sampler = Sampler(choice("mode", mode, _MODES), "asymmetric", nearest)
    require(mode != "nearest" or not min(factors) < 1 < max(factors), "shrinking and growing at once needs opset 11")
    stretches = [_by_scale(size, scale, sampler) for size, scale in zip(x.shape, factors, strict=True)]
    return _resized(b, x, dict(enumerate(stretches)), sampler)


@table("Resize")
def resize(
    b: FoldingBuilder,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: Ints = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    if b.opset < 11 and roi is not None:  # The second input held the scales then.
        return upsample(b, x, roi, mode=mode)
    choice("coordinate mode", coordinate_transformation_mode, _COORDINATES)
    sampler = Sampler(
        choice("mode", mode, _MODES),
        coordinate_transformation_mode,
        choice("nearest mode", nearest_mode, _NEAREST),
        cubic_coeff_a,
        bool(exclude_outside),
        bool(antialias),
        extrapolation_value,
    )
    chosen = axes_of(axes or range(x.type.rank), x.type.rank)
    source = tuple(x.shape[axis] for axis in chosen)
    if sizes is not None and sizes.shape != (0,):
        stretches = _by_sizes(source, b.dims(sizes, "size"), keep_aspect_ratio_policy)
    else:
        factors = b.array(scales, "scales").ravel().tolist() if scales else []
        require(len(factors) == len(chosen), "it needs a scale or a size for each axis")
        stretches = [_by_scale(size, scale, sampler) for size, scale in zip(source, factors, strict=True)]
    if sampler.coordinates == _CROP and roi is not None:
        regions = b.array(b.cast(roi, DType.FLOAT32), "region").reshape(2, -1).T.tolist()
        stretches = [replace(s, region=tuple(region)) for s, region in zip(stretches, regions, strict=True)]
    return _resized(b, x, dict(zip(chosen, stretches, strict=True)), sampler)


@table("GridSample")
def grid_sample(
    b: FoldingBuilder,
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    interpolation, sizes = choice("mode", mode, _MODES | {"bicubic": Interpolation.CUBIC}), x.shape[2:]
    require(interpolation is not Interpolation.CUBIC, "cubic sampling is not supported")
    choice("padding mode", padding_mode, dict.fromkeys(("zeros", "border", "reflection")))
    require(grid.shape[-1] == len(sizes) <= 3, f"a grid of shape {grid.shape} does not fit {x.shape}")
    points = b.reshape(b.cast(grid, x.type.real.dtype), (grid.shape[0], 1, -1, len(sizes)))
    corners = [(b.constant(np.int64(0)), b.scalar(1, x))]
    for axis, size in enumerate(sizes):
        count = b(ops.Size(size))
        last = b.cast(b(ops.Size(size - 1)), x.type.real.dtype)
        at = _unnormalized(b, b.pick(points, 3, len(sizes) - 1 - axis), last, bool(align_corners), padding_mode)
        if interpolation is Interpolation.NEAREST:
            taps = [(b.unary("round", at), b.scalar(1, x))]
        else:
            part = b.binary("sub", at, floor := b.unary("floor", at))
            taps = [(floor, b.binary("sub", b.scalar(1, x), part)), (b.plus(floor, 1), part)]
        held = [(b.binary("minimum", b(ops.RELU, pixel), last), pixel, weight) for pixel, weight in taps]
        taps = [(b.cast(near, DType.INT64), b.where(b.compare("equal", near, p), w, 0)) for near, p, w in held]
        corners = [(b.plus(b.times(i, count), j), b.times(u, w)) for i, u in corners for j, w in taps]
    flat, shape, total = b.reshape(x, (*x.shape[:2], -1)), (*x.shape[:2], points.shape[2]), None
    for index, weight in corners:
        total = b.plus(b.times(b(ops.GatherElements(2), flat, b.broadcast(index, shape)), weight), total)
    assert total is not None
    return b.reshape(total, (*x.shape[:2], *grid.shape[1:-1]))


def _unnormalized(b: FoldingBuilder, at: Value, last: Value, align_corners: bool, padding_mode: str) -> Value:
    """From -1..1 to pixels. With any padding but zeros, the result lies inside the image."""
    if padding_mode == "reflection":
        at = b.plus(b.unary("abs", b.plus(b.binary("mod", b.plus(at, -1), 4), -2)), -1)
    at = b.times(b.plus(b.times(at, b.plus(last, 0 if align_corners else 1)), last), 0.5)
    return at if padding_mode == "zeros" else b.binary("minimum", b(ops.RELU, at), last)
