"""Histograms that need no range beforehand, and the choice of a quantized range from one."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from pocketgraph.schema.types import Array

Range: TypeAlias = tuple[float, float]

_DROPPED_BITS = 18
"""A number's bin is the rest of its float32 bits: sign, exponent and five of the mantissa. So bins are 2 to 3% wide."""

_BINS = 1 << 32 - _DROPPED_BITS
_COUNTED = 1 << 16
_SHRINKS = np.geomspace(1, 1 / 16, 49)
"""The fractions of each end of the observed range that are tried."""


@dataclass
class Histogram:
    counts: Array = field(default_factory=lambda: np.zeros(_BINS, np.int64))
    low: float = 0.0
    high: float = 0.0
    """With `low`, the exact extremes, widened to hold zero. They are infinite or NaN if the numbers were."""
    largest: int = 0
    """The most numbers that came at once."""

    def add(self, x: Array) -> None:
        flat = np.ascontiguousarray(x, np.float32).reshape(-1)
        self.largest = max(self.largest, flat.size)
        ends = np.array([flat.min(initial=0), flat.max(initial=0)])
        self.low, self.high = float(np.minimum(self.low, ends[0])), float(np.maximum(self.high, ends[1]))
        # A large tensor is sampled, with a stride that meets every channel. Its extremes always count.
        stride = next(n for n in itertools.count(flat.size // _COUNTED + 1) if math.gcd(n, flat.size) == 1)
        self.counts += stride * np.bincount(flat[::stride].view(np.uint32) >> _DROPPED_BITS, minlength=_BINS)
        if stride > 1:
            self.counts[ends.view(np.uint32) >> _DROPPED_BITS] += 1

    @property
    def bounds(self) -> Range:
        return self.low, self.high

    def bins(self) -> tuple[Array, Array]:
        """The centres and the counts of the bins that hold something, leaving out zero, which is always exact."""
        (filled,) = np.nonzero(self.counts)
        filled = filled[filled % (_BINS // 2) != 0]
        bits = (filled.astype(np.uint32) << _DROPPED_BITS) | np.uint32(1 << _DROPPED_BITS - 1)
        return np.clip(bits.view(np.float32).astype(np.float64), self.low, self.high), self.counts[filled]

    def best_range(self, steps: int, clipping_weight: float, function: Callable[[Array], Array] = np.asarray) -> Range:
        """The range whose rounding and clipping give the least squared error in `function` of the numbers."""
        x, counts = self.bins()
        if not x.size:
            return self.low, self.high
        exact, width = function(x), (self.high - self.low) / steps
        slopes = (function(x + width / 2) - function(x - width / 2)) / width
        lows, highs = self.low * _SHRINKS[:, None], self.high * _SHRINKS[:, None]
        below, above = ((function(bounded) - exact) ** 2 @ counts for bounded in (x.clip(lows), x.clip(None, highs)))
        rounding = ((highs.T - lows) / steps) ** 2 / 12 * (slopes**2 @ counts)
        error = rounding + clipping_weight * (below[:, None] + above)
        i, j = np.unravel_index(error.argmin(), error.shape)
        return float(lows[i, 0]), float(highs[j, 0])
