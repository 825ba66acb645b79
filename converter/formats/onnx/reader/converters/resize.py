"""Resizing. What our op can express becomes that op; the rest is a weighted gather along each axis."""

from __future__ import annotations

from dataclasses import replace
from fractions import Fraction
from functools import partial, reduce

import numpy as np

from pocketgraph.converter.formats.onnx.reader.builder import OnnxBuilder
from pocketgraph.converter.formats.onnx.reader.table import Ints, Table, choice
from pocketgraph.converter.formats.onnx.sampling import COORDINATE_MODES, NEAREST_MODES, Sampler, Stretch, scaled
from pocketgraph.schema import dims, ops
from pocketgraph.schema.builder import axes_of
from pocketgraph.schema.dims import Dim, Expr
from pocketgraph.schema.errors import Error, require
from pocketgraph.schema.graph import Value
from pocketgraph.schema.ops.spatial import Interpolation, Nearest
from pocketgraph.schema.types import DType

table = Table()

_MODES = {**{mode.value: mode for mode in Interpolation}, "bilinear": Interpolation.LINEAR}
_CROP = "tf_crop_and_resize"


def _gathered(b: OnnxBuilder, x: Value, axis: int, s: Stretch, sampler: Sampler) -> Value:
    require(dims.is_static((s.source, s.target)), "this kind of resize needs fixed sizes; give them with --input-shape")
    (pixels, weights), rank = sampler.taps(s), x.type.rank
    if sampler.interpolation is Interpolation.NEAREST:
        return b(ops.Gather(axis), x, b.constant(pixels[:, 0]))
    factors = b.constant(weights.reshape(weights.shape + (1,) * (rank - axis - 1)).astype(x.type.real.dtype.numpy))
    return b.reduce("sum", b.times(b(ops.Gather(axis), x, b.constant(pixels)), factors), [axis + 1], keep_dims=False)


def _resized(b: OnnxBuilder, x: Value, stretches: dict[int, Stretch], sampler: Sampler) -> Value:
    if not x.type.real.dtype.is_float and sampler.interpolation is not Interpolation.NEAREST:
        return _blended_integers(b, x, stretches, sampler)
    require(not any(dims.at_most(n, 0) for s in stretches.values() for n in (s.source, s.target)), "an image is empty")
    changed = {axis: s for axis, s in stretches.items() if s != Stretch(s.source, s.source)}
    for axis, s in changed.items() if sampler.coordinates == "pytorch_half_pixel" else ():
        if isinstance(s.target, Expr) and dims.may_equal(s.target, 1) and not dims.at_most(s.source, s.target):
            # In this mode a single output pixel is the first input pixel, so the others are then cut off.
            x = b.slice(x, axis, 0, dims.minimum(s.source, 1 + (s.target - 1) * dims.bounds(s.source)[1]))
            changed[axis] = replace(s, source=x.shape[axis])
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


def _blended_integers(b: OnnxBuilder, x: Value, stretches: dict[int, Stretch], sampler: Sampler) -> Value:
    """ONNX Runtime truncates a plain linear blend, and rounds the others."""
    blend = partial(_resized, b, stretches=stretches, sampler=sampler)
    y = blend(b.cast(x, DType.FLOAT32 if x.dtype.bits <= 16 else DType.FLOAT64))
    if sampler.interpolation is Interpolation.CUBIC or sampler.antialias:
        low, high = x.dtype.range
        return b.cast(b(ops.Clamp((float(low), float(high))), b.unary("round", y)), x.dtype)
    # A blend of equal pixels may fall a rounding error short of them, which truncation would make a full step.
    result = b.cast(b.times(y, 1 + 8 * float(np.finfo(y.dtype.numpy).eps)), x.dtype)
    if sampler.coordinates != _CROP:
        b.blends[result] = x, blend
    return result


def _by_scale(b: OnnxBuilder, size: Dim, scale: float, sampler: Sampler) -> Stretch:
    require(0 < scale < 1 << 20, f"its scale is {scale}")
    ratio = Fraction(scale)
    if (target := scaled(size, scale)) is None:
        raise Error(f"at some sizes a scale of {scale:g} rounds to another size; fix or bound them with --input-shape")
    exact = target * ratio.denominator == size * ratio.numerator
    if sampler.coordinates == "align_corners" and b.producer == "pytorch":  # It aligns those of the rounded size.
        return Stretch(size, target)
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
def upsample(b: OnnxBuilder, x: Value, scales: Value, *, mode: str = "nearest") -> Value:
    factors = b.array(scales, "scales").ravel().tolist()
    # ONNX Runtime rounds up when it shrinks by nearest pixels at opset 10.
    nearest = Nearest.CEIL if min(factors) < 1 else Nearest.FLOOR
    sampler = Sampler(choice("mode", mode, _MODES), "asymmetric", nearest)
    require(mode != "nearest" or not min(factors) < 1 < max(factors), "shrinking and growing at once needs opset 11")
    stretches = [_by_scale(b, size, scale, sampler) for size, scale in zip(x.shape, factors, strict=True)]
    return _resized(b, x, dict(enumerate(stretches)), sampler)


@table("Resize")
def resize(
    b: OnnxBuilder,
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
    choice("coordinate mode", coordinate_transformation_mode, COORDINATE_MODES)
    sampler = Sampler(
        choice("mode", mode, _MODES),
        coordinate_transformation_mode,
        choice("nearest mode", nearest_mode, NEAREST_MODES),
        cubic_coeff_a,
        bool(exclude_outside),
        bool(antialias),
        extrapolation_value,
    )
    chosen = axes_of(axes or range(x.type.rank), x.type.rank)
    source = tuple(x.shape[axis] for axis in chosen)
    if sizes is not None and sizes.shape != (0,):
        stretches = _by_sizes(source, b.sizes_in(sizes, "size"), keep_aspect_ratio_policy)
    else:
        factors = b.array(scales, "scales").ravel().tolist() if scales else []
        require(len(factors) == len(chosen), "it needs a scale or a size for each axis")
        stretches = [_by_scale(b, size, scale, sampler) for size, scale in zip(source, factors, strict=True)]
    if sampler.coordinates == _CROP and roi is not None:
        regions = b.array(b.cast(roi, DType.FLOAT32), "region").reshape(2, -1).T.tolist()
        stretches = [replace(s, region=tuple(region)) for s, region in zip(stretches, regions, strict=True)]
    return _resized(b, x, dict(zip(chosen, stretches, strict=True)), sampler)


@table("GridSample", "com.microsoft.GridSample")
def grid_sample(
    b: OnnxBuilder,
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    interpolation, sizes = choice("mode", mode, _MODES | {"bicubic": Interpolation.CUBIC}), x.shape[2:]
    choice("padding mode", padding_mode, dict.fromkeys(("zeros", "border", "reflection")))
    require(grid.shape[-1] == len(sizes) <= 3, f"a grid of shape {grid.shape} does not fit {x.shape}")
    points = b.reshape(b.cast(grid, x.type.real.dtype), (grid.shape[0], 1, -1, len(sizes)))
    corners = [(b.constant(np.int64(0)), b.scalar(1, x))]
    for axis, size in enumerate(sizes):
        count = b(ops.Size(size))
        last = b.cast(b(ops.Size(size - 1)), x.type.real.dtype)
        at = b.pick(points, 3, len(sizes) - 1 - axis)
        if interpolation is Interpolation.CUBIC:
            taps = _cubic_taps(b, at, last, bool(align_corners), padding_mode)
        elif interpolation is Interpolation.NEAREST:
            taps = [(b.unary("round", _unnormalized(b, at, last, bool(align_corners), padding_mode)), b.scalar(1, x))]
        else:
            at = _unnormalized(b, at, last, bool(align_corners), padding_mode)
            part = b.binary("sub", at, floor := b.unary("floor", at))
            taps = [(floor, b.binary("sub", b.scalar(1, x), part)), (b.plus(floor, 1), part)]
        held = [(b.binary("minimum", b(ops.RELU, pixel), last), pixel, weight) for pixel, weight in taps]
        taps = [(b.cast(near, DType.INT64), b.where(b.compare("equal", near, p), w, 0)) for near, p, w in held]
        corners = [(b.plus(b.times(i, count), j), b.times(u, w)) for i, u in corners for j, w in taps]
    flat, shape = b.reshape(x, (*x.shape[:2], -1)), (*x.shape[:2], points.shape[2])
    terms = (b.times(b(ops.GatherElements(2), flat, b.broadcast(index, shape)), weight) for index, weight in corners)
    return b.reshape(reduce(b.plus, terms), (*x.shape[:2], *grid.shape[1:-1]))


def _cubic_taps(
    b: OnnxBuilder, at: Value, last: Value, align_corners: bool, padding_mode: str
) -> list[tuple[Value, Value]]:
    """Four pixels and their weights. Here the padding applies to each pixel, and not to the position."""
    at = _unnormalized(b, at, last, align_corners, "zeros")
    floor, taps = b.unary("floor", at), []
    for offset in -1, 0, 1, 2:
        pixel = b.plus(floor, offset)
        distance = b.unary("abs", b.binary("sub", at, pixel))
        first, *others = (1.25, -2.25, 0, 1) if offset in (0, 1) else (-0.75, 3.75, -6, 3)
        weight = b.scalar(first, at)
        for coefficient in others:
            weight = b.plus(b.times(distance, weight), coefficient)
        if padding_mode == "reflection":
            mirror = b.plus(b.times(last, 2), 0 if align_corners else 1)
            pixel = b.binary("mod", pixel, b.binary("maximum", b.plus(mirror, 0 if align_corners else 1), 1))
            pixel = b.binary("minimum", pixel, b.binary("sub", mirror, pixel))
        taps.append((pixel if padding_mode == "zeros" else b.binary("minimum", b(ops.RELU, pixel), last), weight))
    return taps


def _unnormalized(b: OnnxBuilder, at: Value, last: Value, align_corners: bool, padding_mode: str) -> Value:
    """From -1..1 to pixels. With any padding but zeros, the result lies inside the image."""
    if padding_mode == "reflection":
        at = b.plus(b.unary("abs", b.plus(b.binary("mod", b.plus(at, -1), 4), -2)), -1)
    at = b.times(b.plus(b.times(at, b.plus(last, 0 if align_corners else 1)), last), 0.5)
    return at if padding_mode == "zeros" else b.binary("minimum", b(ops.RELU, at), last)
