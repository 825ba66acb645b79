"""Running statistics of each channel of a tensor."""

import numpy as np

from pocketgraph.converter.quantize.histogram import Range
from pocketgraph.schema.types import Array

_ROW = 1024
"""NumPy reduces across rows at full speed only when they are about this long."""


class Channels:
    def __init__(self, count: int, samples: int) -> None:
        self._lows = np.full((2, 2, count), np.inf, np.float32)
        """The extremes, by whether a sample is odd and whether it is in the later half."""
        self._highs = -self._lows
        self._ends = np.zeros((2, 2, count))
        """The sums, and the sums of the squares, of each sample's least and greatest numbers."""
        self._middle = samples / 2
        self.samples = self.rows = 0
        self._sums, self._squares = np.zeros(count), np.zeros(count)

    def add(self, x: Array) -> None:
        count, part = len(self._sums), (self.samples % 2, int(self.samples >= self._middle))
        rows = x.size // count
        fold = max(n for n in (1, 2, 4, 7, 8, 16, 32, 64, 256) if n == 1 or (rows % n == 0 and n * count <= _ROW))
        wide = x.reshape(-1, fold * count)
        with np.errstate(all="ignore"):
            lows, highs = wide.min(axis=0, initial=np.inf), wide.max(axis=0, initial=-np.inf)
            lows, highs = lows.reshape(fold, count).min(axis=0), highs.reshape(fold, count).max(axis=0)
            self._lows[part] = np.minimum(self._lows[part], lows)
            self._highs[part] = np.maximum(self._highs[part], highs)
            if rows:
                self._ends += np.array([[lows, highs]], np.float64) ** [[[1]], [[2]]]
            self._sums += wide.sum(axis=0).reshape(fold, count).sum(axis=0)
            self._squares += np.einsum("ij,ij->j", wide, wide).reshape(fold, count).sum(axis=0)
        self.rows += rows
        self.samples += 1

    @property
    def low(self) -> Array:
        return np.asarray(self._lows.min(axis=(0, 1)))

    @property
    def high(self) -> Array:
        return np.asarray(self._highs.max(axis=(0, 1)))

    def halves(self, centre: Array) -> Array:
        """(way of halving the samples, half, channel): the greatest distances from `centre`.

        They differ as unseen ones will. Samples that are alike, such as crops of one picture, come in runs or in turns.
        One of the ways parts them.
        """
        peaks = np.maximum(self._highs - centre, centre - self._lows).clip(0)
        return np.stack([peaks.max(axis=1), peaks.max(axis=0)])

    def likely_peaks(self, centre: Array, deviations: float) -> Array:
        """The mean distance of a sample's extremes from `centre`, plus so many of their standard deviations.

        Scales that made every channel's greatest number alike would hide the tail from which a range is then chosen.
        """
        means, squares = self._ends / max(self.samples, 1)
        below, above = deviations * np.sqrt(np.maximum(squares - means**2, 0))
        return np.asarray(np.maximum(means[1] + above - centre, centre - means[0] + below))

    @property
    def bounds(self) -> Range:
        """Widened to hold zero."""
        return float(self.low.min(initial=0)), float(self.high.max(initial=0))

    @property
    def magnitude(self) -> float:
        """The greatest absolute value. Infinite if any was NaN."""
        low, high = self.bounds
        return np.inf if np.isnan(low + high) else max(-low, high)

    @property
    def mean(self) -> Array:
        return self._sums / max(self.rows, 1)

    @property
    def variance(self) -> Array:
        return np.asarray(np.maximum(self._squares / max(self.rows, 1) - self.mean**2, 0))
