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
_DB_PER_NINE = 30

_DWARFING = 16
_RESOLVED_SCORE = 2**-12
"""A smaller error in a score is no finding, however small the score is."""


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
        return _ratio(float(a @ a), float(np.square(a - b).sum()))


def _ratio(signal: float, noise: float) -> float:
    if noise == 0:
        return EXACT_DB
    if not (signal > 0 and math.isfinite(noise)):
        return -EXACT_DB
    return min(max(10 * (math.log10(signal) - math.log10(noise)), -EXACT_DB), EXACT_DB)


def decibels(ratio: float) -> str:
    return "exact" if ratio >= EXACT_DB else f"{ratio:.1f} dB"


def percent(share: float) -> str:
    """Rounded down, so that 100% means all."""
    return f"{math.floor(share * 1000 + 1e-9) / 10:g}%"


def least_share(ratio: float) -> float:
    """The share of equal elements that counts as much as `ratio` dB: 99% for 60, 90% for 30 and 68% for 15."""
    return float(1 - 10 ** (-ratio / _DB_PER_NINE))


def score_mask(x: Array) -> Array | None:
    """Where a tensor holds scores, if a run of its channels is from 0 to 1 and the others are far larger, as boxes are.

    The mask broadcasts against `x`, for any size of its other axes.
    """
    if x.dtype.kind != "f" or x.ndim < 2 or not x.size or not _DWARFING < np.abs(x).max() < math.inf:
        return None
    for axis in sorted({1, x.ndim - 1}, key=x.shape.__getitem__):
        rows = np.moveaxis(x, axis, -1).reshape(-1, x.shape[axis])
        are_scores = (rows.min(axis=0) >= 0) & (rows.max(axis=0) <= 1)
        runs = np.count_nonzero(np.diff(are_scores, prepend=False, append=False)) // 2
        if len(rows) >= _DWARFING and runs == 1 and rows[:, are_scores].any():
            return np.asarray(are_scores.reshape(-1, *(1,) * (x.ndim - 1 - axis)))
    return None


@dataclass
class Agreement:
    """One output's agreement with its reference, gathered sample by sample."""

    discrete: bool = False
    """Whether an element is right or wrong, as a class number is, so that signal to noise means nothing."""
    has_classes: bool = False
    """Whether it is shaped like a classifier's scores, so that `top1` means something."""
    samples: int = 0
    max_error: float = 0.0
    worst_sqnr: float = EXACT_DB
    scores: "Agreement | None" = None
    """That of the scores alone, if they share the output with far larger numbers."""
    _score_mask: Array | None = None
    _sqnr: float = 0.0
    _signal: float = 0.0
    _noise: float = 0.0
    _cosine: float = 0.0
    _rows: int = 0
    _agreeing: int = 0
    _elements: int = 0
    _unequal: int = 0

    def add(self, expected: Array, actual: Array) -> None:
        a, b = _comparable(expected, actual)
        ratio = sqnr(a, b)
        self._add_scores(expected, actual)
        self.samples += 1
        self._elements += expected.size
        self._unequal += int(np.count_nonzero(expected != actual))
        self.worst_sqnr = min(self.worst_sqnr, ratio)
        self._sqnr += ratio
        with np.errstate(all="ignore"):
            self._signal, self._noise = self._signal + float(a @ a), self._noise + float(np.square(a - b).sum())
            error, lengths = float(np.abs(a - b).max(initial=0)), float(np.linalg.norm(a) * np.linalg.norm(b))
        self.max_error = max(self.max_error, math.inf if math.isnan(error) else error)
        self._cosine += float(a @ b) / lengths if 0 < lengths < math.inf else float(error == 0)
        self.has_classes = expected.ndim in (1, 2) or (expected.ndim > 2 and expected.size == expected.shape[-1])
        if expected.ndim >= 1 and expected.shape[-1] > 1 and expected.size:
            same = np.asarray(expected.argmax(-1) == actual.argmax(-1))
            self._rows, self._agreeing = self._rows + same.size, self._agreeing + int(same.sum())

    def _add_scores(self, expected: Array, actual: Array) -> None:
        if not self.samples and (mask := score_mask(expected)) is not None:
            self.scores, self._score_mask = Agreement(), mask
        if self.scores is not None and (mask := self._score_mask) is not None:
            if expected.shape[-mask.ndim] != len(mask):  # It is a free size, and so no axis of channels.
                self.scores = None
                return
            where = np.broadcast_to(mask, expected.shape)
            self.scores.add(expected[where], actual[where])

    @property
    def _worse_scores(self) -> "Agreement | None":
        is_resolved = self.scores is not None and self.scores.max_error > _RESOLVED_SCORE
        return self.scores if is_resolved and self.scores is not None and self.scores.sqnr < self.sqnr else None

    @property
    def sqnr(self) -> float:
        """The mean over the samples, in dB, held down where many exact ones would hide a few wrong ones."""
        return min(self._sqnr / self.samples, _ratio(self._signal, self._noise) + _MEAN_OVER_POOLED_DB)

    @property
    def reported_sqnr(self) -> float | None:
        """None for a discrete output, unless it is exact."""
        return None if self.discrete and self._unequal else self.sqnr

    @property
    def is_blank(self) -> bool:
        """Whether the reference gave no finite number but 0, which a wrong model may well give too."""
        return self._signal == 0

    @property
    def share(self) -> float | None:
        """That of the elements that are equal, if the output is discrete."""
        return 1 - self._unequal / max(self._elements, 1) if self.discrete else None

    @property
    def score(self) -> float:
        """What to hold against a bar in dB: the signal to noise of the worse part, or the inverse of `least_share`."""
        if not self.discrete:
            return (self._worse_scores or self).sqnr
        return _DB_PER_NINE * math.log10(self._elements / self._unequal) if self._unequal else EXACT_DB

    def __str__(self) -> str:
        if self._worse_scores is not None:
            return f"{self._worse_scores} in its scores ({decibels(self.sqnr)} in all)"
        return decibels(self.sqnr) if self.share is None else f"{percent(self.share)} agreement"

    @property
    def cosine(self) -> float:
        return self._cosine / self.samples

    @property
    def other_top1(self) -> int:
        return self._rows - self._agreeing

    @property
    def top1(self) -> float | None:
        """The share of rows, along the last axis, whose greatest element is the same one."""
        return self._agreeing / self._rows if self._rows else None
