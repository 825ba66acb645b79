"""Whisper's front end, from samples to a log-mel spectrogram, as ordinary ops."""

import numpy as np

from pocketgraph.converter.eager.core.tensor import Tensor
from pocketgraph.converter.eager.functions.movement import cat
from pocketgraph.converter.eager.nn import functional
from pocketgraph.converter.formats.hub.layers import Layer, fixed
from pocketgraph.language.sound import SAMPLE_RATE
from pocketgraph.schema.types import Array

WINDOW, HOP = 400, 160
_BINS = WINDOW // 2 + 1


def _filters(bands: int) -> Array:
    """Triangles of equal area on Slaney's mel scale, which is linear up to 1 kHz, at 15 mels, and logarithmic above."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(SAMPLE_RATE / 2000) / step, bands + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * step))
    hertz = np.linspace(0, SAMPLE_RATE / 2, _BINS)
    return np.array([np.interp(hertz, edges[i : i + 3], [0, 2 / (edges[i + 2] - edges[i]), 0]) for i in range(bands)])


class LogMel(Layer):
    """(samples,) gives (samples / HOP, bands). For so short a window, the Fourier transform is best a product."""

    def __init__(self, bands: int) -> None:
        angles = np.outer(np.arange(_BINS), np.arange(WINDOW)) * 2 * np.pi / WINDOW
        self.fourier = fixed(np.concatenate([np.cos(angles), np.sin(angles)]) * np.hanning(WINDOW + 1)[:-1])
        self.filters = fixed(_filters(bands))

    def forward(self, samples: Tensor) -> Tensor:
        count = len(samples) // HOP
        rows = functional.pad(samples[None], (WINDOW // 2, 2 * HOP - WINDOW // 2), "reflect").view(-1, HOP)
        frames = cat([rows[:count], rows[1 : count + 1], rows[2:, : WINDOW - 2 * HOP]], 1)
        squares = functional.linear(frames, self.fourier).square()
        levels = functional.linear(squares[:, :_BINS] + squares[:, _BINS:], self.filters).clamp_min(1e-10).log10()
        return levels.maximum(levels.amax() - 8) / 4 + 1
