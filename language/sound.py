"""From a recording to the samples that a speech model hears: one channel of float32 at 16 kHz."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from pocketgraph.schema import files
from pocketgraph.schema.errors import Error, printable, quoted, require
from pocketgraph.schema.extras import import_extra
from pocketgraph.schema.types import Array

SAMPLE_RATE = 16_000
_BLOCK_FRAMES = 1 << 16
_RATES = range(1_000, 768_001)
_LOUDEST = 8.0
"""Samples run from -1 to 1, but a decoder or a filter may overshoot."""


def blocks(sound: Any) -> Iterator[Array]:
    """Of a file or an array. A file is read as it is heard, so that memory does not grow with its length."""
    for block in _read(sound) if isinstance(sound, str | os.PathLike) else [_given(sound)]:
        in_range = np.abs(block).max(initial=0) <= _LOUDEST
        require(in_range, "the sound has samples that are NaN, or far outside -1 to 1; scale it to that range")
        yield block


def seconds(path: files.PathLike) -> float:
    """0 if the file cannot be read, which `blocks` then explains."""
    try:
        return float(_soundfile().info(os.fspath(path)).duration)
    except RuntimeError:
        return 0.0


def _soundfile() -> Any:
    return import_extra("soundfile", "speech", "reading sound")


def _given(sound: Any) -> Array:
    samples = np.asarray(sound)
    fits = samples.ndim == 1 and samples.dtype.kind == "f"
    found = f"{samples.dtype} of shape {samples.shape}"
    require(fits, f"the sound is {found}; give a file's path, or one row of float samples at 16 kHz")
    return samples.astype(np.float32, copy=False)


def _read(path: files.PathLike) -> Iterator[Array]:
    soundfile, soxr = _soundfile(), import_extra("soxr", "speech", "reading sound")
    try:
        with files.reading(path), open(path, "rb") as file, soundfile.SoundFile(file.fileno(), closefd=False) as sound:
            require(sound.samplerate in _RATES, f"{quoted(path)} claims {sound.samplerate} samples a second; mend it")
            resampler = soxr.ResampleStream(sound.samplerate, SAMPLE_RATE, 1)
            while len(frames := sound.read(_BLOCK_FRAMES, "float32", always_2d=True)):
                mixed = frames.mean(axis=1)
                yield mixed if sound.samplerate == SAMPLE_RATE else resampler.resample_chunk(mixed)
            yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)
    except soundfile.LibsndfileError as error:
        cause = printable(error.error_string.rstrip("."))
        raise Error(f"{quoted(path)} cannot be read as sound ({cause}); save it as WAV, FLAC, Ogg or MP3") from error
