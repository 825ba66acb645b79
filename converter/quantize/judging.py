"""Running a quantized model beside its float source, to see what it has lost."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pocketgraph.converter.quantize.boundary import as_inputs
from pocketgraph.converter.quantize.layers import is_float
from pocketgraph.converter.quantize.probe import Sample, results
from pocketgraph.runtime.data.metrics import score_mask, sqnr
from pocketgraph.runtime.data.tasks import Kind, Tasks
from pocketgraph.schema.graph import Value
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import Array

_MARGIN = 1.5
"""Standard errors by which a mean must clear a budget, so that it holds on other samples too."""

_SMALL, _DEAD = 1 / 16, 1e-6
"""Between these shares of an output's peak, a channel hardly counts in its signal to noise, yet means something."""

_LOST_DB = 6
_LEAST_ELEMENTS = 8


@dataclass(frozen=True)
class Score:
    """Of the worst output, or part of one, in dB."""

    mean: float
    assured: float
    """Less the margin for having few samples."""
    has_sequences: bool
    parts: tuple[float, ...]
    """The mean over all samples of each output, and then of each one's scores."""


@dataclass(frozen=True)
class LostChannels:
    output: str
    mask: Array
    """True for those channels. It broadcasts against the output."""


class Judge:
    def __init__(self, floats: Model, samples: Sequence[Sample], unseen: int | None = None) -> None:
        """The first `unseen` samples, or else all, were kept out of calibration. The rest only narrow the margin."""
        self._floats, self._samples, self._unseen = floats, samples, unseen or len(samples)
        self._expected = list(results(floats, samples))

    def _actual(self, quantized: Model) -> Iterator[list[Array]]:
        return results(quantized, (as_inputs(self._floats, quantized, sample) for sample in self._samples))

    @cached_property
    def _score_masks(self) -> dict[int, Array]:
        """By output, where scores stand beside far larger numbers."""
        masks = {i: mask for i, x in enumerate(self._expected[0]) if (mask := score_mask(x)) is not None}
        return {i: m for i, m in masks.items() if all(x[i].shape[-m.ndim] == len(m) for x in self._expected)}

    def parts(self, model: Model) -> list[tuple[Value, Array]]:
        """Those of `Score.parts`, each as an output of `model` and a mask of its elements."""
        outputs = list(model.entry().outputs.values())
        return [
            *((value, np.array(True)) for value in outputs),
            *((outputs[i], m) for i, m in self._score_masks.items()),
        ]

    def _ratios(self, expected: Sequence[Array], actual: Sequence[Array]) -> Iterator[float]:
        yield from map(sqnr, expected, actual)
        for i, mask in self._score_masks.items():
            yield sqnr(expected[i] * mask, actual[i] * mask)

    def mean(self, quantized: Model) -> float:
        """`Score.mean` alone, which takes only the unseen samples."""
        pairs = zip(self._expected[: self._unseen], self._actual(quantized), strict=False)
        return float(np.mean([list(self._ratios(*pair)) for pair in pairs], axis=0).min(initial=math.inf))

    def score(self, quantized: Model) -> Score:
        tasks, rows = Tasks(self._floats.entry()), []
        for pair in zip(self._expected, self._actual(quantized), strict=True):
            tasks.add(*pair)
            rows.append(list(self._ratios(*pair)))
        table = np.array(rows)
        margins = _MARGIN * table.std(axis=0) / math.sqrt(max(len(table) - 1, 1))
        means = table[: self._unseen].mean(axis=0)
        least = np.minimum(means, table.mean(axis=0) - margins)
        has_sequences = any(figure.kind is Kind.SEQUENCES for figure in tasks.figures())
        worst, assured = (float(each.min(initial=math.inf)) for each in (means, least))
        return Score(worst, assured, has_sequences, tuple(table.mean(axis=0).tolist()))

    def lost_channels(self, quantized: Model) -> Iterator[LostChannels]:
        """Small channels of the outputs that are mostly noise, such as scores that share a scale with boxes."""
        actual: list[list[Array]] = []
        for i, (name, value) in enumerate(self._floats.entry().outputs.items()):
            rank = value.type.rank
            for axis in {1, rank - 1} if rank > 1 and is_float(value) else ():
                if not isinstance(value.shape[axis], int) or not value.shape[axis]:
                    continue
                expected = _by_channel(self._expected, i, axis)
                if not (small := _small_channels(expected)).any():
                    continue
                actual = actual or list(self._actual(quantized))
                noise = np.square(_by_channel(actual, i, axis) - expected).sum(axis=0)
                if (lost := small & (np.square(expected).sum(axis=0) < noise * 10 ** (_LOST_DB / 10))).any():
                    yield LostChannels(name, lost.reshape(-1, *(1,) * (rank - 1 - axis)))
                    break


def _by_channel(outputs: Sequence[Sequence[Array]], index: int, axis: int) -> Array:
    parts = (np.moveaxis(arrays[index], axis, -1) for arrays in outputs)
    return np.concatenate([part.reshape(-1, part.shape[-1]) for part in parts])


def _small_channels(rows: Array) -> Array:
    """Those of a tensor of probabilities do not count, nor do channels that rarely fire."""
    peaks = np.abs(rows).max(axis=0, initial=0)
    if len(rows) < _LEAST_ELEMENTS or not np.isfinite(peaks).all() or (rows.min() >= 0 and rows.max() <= 1):
        return np.zeros(len(peaks), bool)
    is_busy = (np.abs(rows) > peaks / 8).mean(axis=0) > 0.25
    return np.asarray(is_busy & (peaks < peaks.max() * _SMALL) & (peaks > peaks.max() * _DEAD))
