"""Running a quantized model beside its float source, to see what it has lost."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pocketgraph.converter.quantize.boundary import as_inputs
from pocketgraph.converter.quantize.layers import is_float
from pocketgraph.converter.quantize.probe import Sample, results
from pocketgraph.runtime.data.metrics import sqnr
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
    """Of the worst output, in dB."""

    mean: float
    assured: float
    """Less the margin for having few samples."""


@dataclass(frozen=True)
class LostChannels:
    output: str
    mask: Array
    """True for those channels. It broadcasts against the output."""


class Judge:
    def __init__(self, floats: Model, samples: Sequence[Sample]) -> None:
        self._floats, self._samples = floats, samples
        self._expected = list(results(floats, samples))

    def _actual(self, quantized: Model) -> Iterator[list[Array]]:
        return results(quantized, (as_inputs(self._floats, quantized, sample) for sample in self._samples))

    def score(self, quantized: Model) -> Score:
        pairs = zip(self._expected, self._actual(quantized), strict=True)
        table = np.array([list(map(sqnr, *pair)) for pair in pairs])
        margins = _MARGIN * table.std(axis=0) / math.sqrt(max(len(table) - 1, 1))
        means = table.mean(axis=0)
        return Score(float(means.min(initial=math.inf)), float((means - margins).min(initial=math.inf)))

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
