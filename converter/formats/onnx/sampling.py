"""Which pixels ONNX's `Resize` reads, and with what weights. The writer asks too."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from pocketgraph.schema import dims, limits, ops
from pocketgraph.schema.dims import Dim, Expr
from pocketgraph.schema.ops.spatial import Coordinates, Interpolation, Nearest
from pocketgraph.schema.types import Array

_LONGEST = 1 << 16
"""Of an image's side, as far as its pixels are checked when its size is free."""

NEAREST_MODES = {
    "round_prefer_floor": Nearest.HALF_DOWN,
    "round_prefer_ceil": Nearest.HALF_UP,
    "floor": Nearest.FLOOR,
    "ceil": Nearest.CEIL,
}
COORDINATE_MODES: dict[str, Coordinates | None] = {
    **{kind.value: kind for kind in Coordinates},
    "pytorch_half_pixel": Coordinates.HALF_PIXEL,
    "half_pixel_symmetric": None,
    "tf_half_pixel_for_nn": None,
    "tf_crop_and_resize": None,
}


def scaled(size: Dim, scale: float) -> Dim | None:
    """The size that a scale gives, in float32 as ONNX Runtime has it. None if no fraction gives it for a free size."""
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    (low, high), ratio = size.bounds, Fraction(scale).limit_denominator(64)
    if ratio != scale:
        sizes = np.arange(max(low, 0), min(high, dims.DEFAULT_HIGH) + 1)
        rounded = (sizes.astype(np.float32) * np.float32(scale)).astype(np.int64)
        if high > dims.DEFAULT_HIGH or np.any(rounded != sizes * ratio.numerator // ratio.denominator):
            return None
    return size * ratio.numerator // ratio.denominator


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
        coordinates, nearest, both = COORDINATE_MODES[self.coordinates], self.nearest, (rows, columns)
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
            if is_nearest and (s.scale or dims.is_static((s.source, s.target))) and not self._same_pixels(op, axis, s):
                return None
        return op

    def _same_pixels(self, op: ops.Resize, axis: int, s: Stretch) -> bool:
        """With a scale, a position does not depend on the sizes, so the largest stands for all."""
        source, target = (min(dims.bounds(n)[1], _LONGEST) if isinstance(n, Expr) else n for n in (s.source, s.target))
        ours = op.changed(size=(target, target)).taps(axis, source)[0]
        return np.array_equal(ours, self.taps(replace(s, source=source, target=target))[0])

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
            pixels = self.nearest.pixels(at)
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
