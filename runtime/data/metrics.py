"""How close one result is to another."""

import math
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike

from pocketgraph.schema.model import Model
from pocketgraph.schema.types import Array, DType

EXACT_DB = 200.0
"""What an exact match counts as, so that it can be averaged and printed. float32 rounding alone gives about 140."""
_MEAN_OVER_POOLED_DB = 10.0
"""How far the mean of the samples' figures may lie above the figure of all samples taken as one."""


class Precision(IntEnum):
    """How coarsely a model stores its numbers. The value is the signal to noise, in dB, below which it is doubted."""

    QUANTIZED = 15
    FLOAT16 = 35
    FLOAT32 = 60

    @staticmethod
    def of(model: Model) -> "Precision":
        graphs = [entry.graph for entry in model.entries]
        values = [value for graph in graphs for node in graph.walk() for value in node.inputs + node.outputs]
        values += [value for graph in graphs for value in graph.inputs]
        if any(value.quantization is not None for value in values):
            return Precision.QUANTIZED
        return Precision.FLOAT16 if any(value.dtype is DType.FLOAT16 for value in values) else Precision.FLOAT32


def _comparable(expected: ArrayLike, actual: ArrayLike) -> tuple[Array, Array]:
    """Both as flat float64, without the places where both hold the same infinity or NaN."""
    a, b = np.asarray(expected, np.float64), np.asarray(actual, np.float64)
    assert a.shape == b.shape, f"{a.shape} and {b.shape} cannot be compared"
    if np.isfinite(a).all():
        return a.ravel(), b.ravel()
    keep = np.isfinite(a) | ~((a == b) | (np.isnan(a) & np.isnan(b)))
    return a[keep], b[keep]


def sqnr(expected: ArrayLike, actual: ArrayLike) -> float:
    """Signal to noise in dB, within plus and minus `EXACT_DB`. An infinity or NaN on one side only is the worst."""
    a, b = _comparable(expected, actual)
    with np.errstate(all="ignore"):
        return _decibels(float(a @ a), float(np.square(a - b).sum()))


def _decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return EXACT_DB
    if not (signal > 0 and math.isfinite(noise)):
        return -EXACT_DB
    return min(max(10 * (math.log10(signal) - math.log10(noise)), -EXACT_DB), EXACT_DB)


@dataclass
class Agreement:
    """One output's agreement with its reference, gathered sample by sample."""

    samples: int = 0
    max_error: float = 0.0
    worst_sqnr: float = EXACT_DB
    _sqnr: float = 0.0
    _signal: float = 0.0
    _noise: float = 0.0
    _cosine: float = 0.0
    _rows: int = 0
    _agreeing: int = 0

    def add(self, expected: Array, actual: Array) -> None:
        a, b = _comparable(expected, actual)
        ratio = sqnr(a, b)
        self.samples += 1
        self.worst_sqnr = min(self.worst_sqnr, ratio)
        self._sqnr += ratio
        with np.errstate(all="ignore"):
            self._signal, self._noise = self._signal + float(a @ a), self._noise + float(np.square(a - b).sum())
            error, lengths = float(np.abs(a - b).max(initial=0)), float(np.linalg.norm(a) * np.linalg.norm(b))
        self.max_error = max(self.max_error, math.inf if math.isnan(error) else error)
        self._cosine += float(a @ b) / lengths if 0 < lengths < math.inf else float(error == 0)
        if expected.ndim >= 1 and expected.shape[-1] > 1 and expected.size:
            same = np.asarray(expected.argmax(-1) == actual.argmax(-1))
            self._rows, self._agreeing = self._rows + same.size, self._agreeing + int(same.sum())

    @property
    def sqnr(self) -> float:
        """The mean over the samples, in dB, held down where many exact ones would hide a few wrong ones."""
        return min(self._sqnr / self.samples, _decibels(self._signal, self._noise) + _MEAN_OVER_POOLED_DB)

    @property
    def cosine(self) -> float:
        return self._cosine / self.samples

    @property
    def top1(self) -> float | None:
        """The share of rows, along the last axis, whose greatest element is the same one."""
        return self._agreeing / self._rows if self._rows else None
