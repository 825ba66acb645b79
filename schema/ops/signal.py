"""The front ends of audio models and the back ends of detectors."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import StrEnum, auto

import numpy as np

from pocketgraph.schema.dims import Dim
from pocketgraph.schema.errors import require
from pocketgraph.schema.op import Op
from pocketgraph.schema.ops.base import check_indices, check_rank, check_shape, check_sizes, float_dtype
from pocketgraph.schema.ops.indexing import OutOfRange
from pocketgraph.schema.types import Array, DType, TensorType


@dataclass(frozen=True)
class Rfft(Op):
    """The Fourier transform of the real last axis: (..., n) gives (..., n // 2 + 1, 2), real and imaginary parts."""

    @property
    def linear(self) -> bool:
        return True

    def infer(self, x: TensorType) -> TensorType:
        check_rank("input", x, 1, math.inf)
        require(x.shape[-1] != 0, "its input is empty")
        return TensorType(float_dtype(x), (*x.shape[:-1], x.shape[-1] // 2 + 1, 2))

    def compute(self, x: Array) -> Array:
        spectrum = np.fft.rfft(x)
        return np.stack([spectrum.real, spectrum.imag], axis=-1).astype(x.dtype)


@dataclass(frozen=True)
class NonMaxSuppression(Op):
    """Greedy selection among boxes (n, 4), each two opposite corners, with scores (n,).

    It gives the int64 positions of at most `limit` boxes, best first and filled up with 0, and how many there are.
    Of equal scores, the first is taken first.
    """

    limit: Dim
    iou_threshold: float
    """A box goes if its intersection over union with a chosen one is above this."""
    score_threshold: float = -math.inf
    """Only scores above this count."""

    def infer(self, boxes: TensorType, scores: TensorType) -> tuple[TensorType, TensorType]:
        check_rank("score tensor", scores, 1)
        check_shape("box tensor", boxes, (scores.shape[0], 4))
        float_dtype(boxes, scores)
        return TensorType(DType.INT64, check_sizes((self.limit,))), TensorType(DType.INT64, ())

    def compute(self, boxes: Array, scores: Array) -> tuple[Array, Array]:
        low, high = np.minimum(boxes[:, :2], boxes[:, 2:]), np.maximum(boxes[:, :2], boxes[:, 2:])
        areas = (high - low).prod(axis=1)
        waiting = np.argsort(-scores, kind="stable")
        waiting = waiting[scores[waiting] > self.score_threshold]
        chosen, count = np.zeros(int(self.limit), np.int64), 0
        while waiting.size and count < chosen.size:
            best, waiting = waiting[0], waiting[1:]
            chosen[count], count = best, count + 1
            sides = np.minimum(high[waiting], high[best]) - np.maximum(low[waiting], low[best])
            shared = np.maximum(sides, 0).prod(axis=1)
            waiting = waiting[~(shared / (areas[waiting] + areas[best] - shared) > self.iou_threshold)]
        return chosen, np.asarray(count, np.int64)


class RoiPooling(StrEnum):
    AVERAGE = auto()
    MAX = auto()
    """ONNX's: the greatest of the weighted pixels, not of the interpolated samples."""


MOST_ROI_SAMPLES = 1024
"""Along one side of a bin. A larger box is sampled no more finely, so that the work has a bound."""


@dataclass(frozen=True)
class RoiAlign(Op):
    """Each box of an NHWC tensor, cut into `size` bins that each pool a grid of bilinear samples.

    `images` (n,) says which image each of `boxes` (n, 4) lies in. A box is left, top, right and bottom. A sample that
    is more than a pixel outside the image is 0.
    """

    size: tuple[int, int]
    scale: float = 1.0
    """From the boxes' units to pixels."""
    samples: int = 0
    """Along each side of a bin; 0 takes as many as the bin has pixels, rounded up."""
    aligned: bool = True
    """Whether a pixel's centre lies at its half. If not, a box is at least one pixel wide and high."""
    pooling: RoiPooling = RoiPooling.AVERAGE

    def infer(self, x: TensorType, images: TensorType, boxes: TensorType) -> TensorType:
        check_rank("input", x, 4)
        check_rank("image index", images, 1)
        check_indices(images)
        check_shape("box tensor", boxes, (images.shape[0], 4))
        require(min(self.size) >= 1 and 0 not in x.shape[1:3], "its images and its bins cannot be empty")
        require(0 <= self.samples <= MOST_ROI_SAMPLES, f"it takes 0 to {MOST_ROI_SAMPLES} samples, not {self.samples}")
        return TensorType(float_dtype(x, boxes), (images.shape[0], *self.size, x.shape[3]))

    def compute(self, x: Array, images: Array, boxes: Array) -> Array:
        result = np.zeros((len(boxes), *self.size, x.shape[3]), x.dtype)
        for out, image, box in zip(result, images, boxes, strict=True):
            if not 0 <= image < len(x):
                raise OutOfRange(f"index {image} is out of range for an axis of {len(x)}")
            rows, row_weights = self._taps(box[1], box[3], self.size[0], x.shape[1])
            columns, column_weights = self._taps(box[0], box[2], self.size[1], x.shape[2])
            if not rows.size or not columns.size:
                continue
            combine = np.max if self.pooling is RoiPooling.MAX else np.sum
            lines = combine(x[image][rows] * row_weights[..., None, None], 1)
            out[...] = combine(lines[:, columns] * column_weights[..., None], 2)
        return result

    def _taps(self, start: Array, end: Array, bins: int, length: int) -> tuple[Array, Array]:
        """For each bin of one axis, the pixels that its samples read and their weights."""
        real = start.dtype.type
        start, end = (edge * real(self.scale) - real(0.5 * self.aligned) for edge in (start, end))
        step = (end - start if self.aligned else np.maximum(end - start, real(1))) / real(bins)
        count = self.samples or int(np.clip(np.nan_to_num(np.ceil(step)), 0, MOST_ROI_SAMPLES))
        offsets = (np.arange(count, dtype=real) + real(0.5)) * step / real(max(count, 1))
        at = start + np.arange(bins, dtype=real)[:, None] * step + offsets
        inside = (at >= -1) & (at <= length)
        at = np.clip(np.where(inside, at, 0), 0, length - 1)
        low = np.floor(at)
        weights = np.concatenate([(1 - (at - low)) * inside, (at - low) * inside], 1)
        pixels = np.concatenate([low, np.minimum(low + 1, length - 1)], 1).astype(np.intp)
        return pixels, weights if self.pooling is RoiPooling.MAX else weights / real(max(count, 1))
