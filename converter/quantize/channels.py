"""Running statistics of each channel of a tensor."""

import numpy as np

from pocketgraph.converter.quantize.histogram import Range
from pocketgraph.schema.types import Array

_ROW = 1024
"""NumPy reduces across rows at full speed only when they are about this long."""


class Channels:
    def __init__(self, count: int) -> None:
        self.lows, self.highs = np.zeros((2, 2, count), np.float32)
        """The extremes, widened to hold zero, of the even and of the odd samples. They differ as unseen ones will."""
        self.samples = self.rows = 0
        self._sums, self._squares = np.zeros(count), np.zeros(count)

    def add(self, x: Array) -> None:
        count, half = len(self._sums), self.samples % 2
        rows = x.size // count
        fold = max(n for n in (1, 2, 4, 7, 8, 16, 32, 64, 256) if n == 1 or (rows % n == 0 and n * count <= _ROW))
        wide = x.reshape(-1, fold * count)
        with np.errstate(all="ignore"):
            self.lows[half] = np.minimum(self.lows[half], wide.min(axis=0, initial=0).reshape(fold, count).min(axis=0))
            self.highs[half] = np.maximum(
                self.highs[half], wide.max(axis=0, initial=0).reshape(fold, count).max(axis=0)
            )
            self._sums += wide.sum(axis=0).reshape(fold, count).sum(axis=0)
            self._squares += np.einsum("ij,ij->j", wide, wide).reshape(fold, count).sum(axis=0)
        self.rows += rows
        self.samples += 1

    @property
    def low(self) -> Array:
        return np.asarray(self.lows.min(axis=0))

    @property
    def high(self) -> Array:
        return np.asarray(self.highs.max(axis=0))

    @property
    def bounds(self) -> Range:
        return float(self.low.min()), float(self.high.max())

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
