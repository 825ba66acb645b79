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
_ENOUGH_SAMPLES = 100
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
    _peaks: list[float] = field(default_factory=list)
    """The greatest absolute value in each of the first samples."""

    def add(self, x: Array) -> None:
        flat = np.ascontiguousarray(x, np.float32).reshape(-1)
        self.largest = max(self.largest, flat.size)
        ends = np.array([flat.min(initial=0), flat.max(initial=0)])
        self.low, self.high = float(np.minimum(self.low, ends[0])), float(np.maximum(self.high, ends[1]))
        if len(self._peaks) < _ENOUGH_SAMPLES:
            self._peaks.append(float(np.abs(ends).max()))
        # A large tensor is sampled, with a stride that meets every channel. Its extremes always count.
        stride = next(n for n in itertools.count(flat.size // _COUNTED + 1) if math.gcd(n, flat.size) == 1)
        self.counts += stride * np.bincount(flat[::stride].view(np.uint32) >> _DROPPED_BITS, minlength=_BINS)
        if stride > 1:
            self.counts[ends.view(np.uint32) >> _DROPPED_BITS] += 1

    @property
    def bounds(self) -> Range:
        return self.low, self.high

    @property
    def growth(self) -> float:
        """How much further enough samples would reach, if the samples' peaks have an exponential tail."""
        top = sorted(self._peaks, reverse=True)[: len(self._peaks) // 3 + 2]
        if len(top) < 2 or not 0 < top[0] < math.inf:
            return 1
        excess = sum(top[:-1]) / (len(top) - 1) - top[-1]
        return 1 + excess * math.log(_ENOUGH_SAMPLES / len(self._peaks)) / top[0]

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
