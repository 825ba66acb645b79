"""The front ends of audio models and the back ends of detectors."""

from __future__ import annotations

import math

import numpy as np

from pocketgraph.schema.dims import Dim
from pocketgraph.schema.errors import require
from pocketgraph.schema.op import Op
from pocketgraph.schema.ops.base import check_rank, check_shape, check_sizes, float_dtype
from pocketgraph.schema.records import record
from pocketgraph.schema.types import Array, DType, TensorType


@record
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


@record
class NonMaxSuppression(Op):
    """Greedy selection among boxes (n, 4), each two opposite corners, with scores (n,).

    It gives the int64 positions of at most `limit` boxes, best first and filled up with 0, and how many there are:
    no size in a graph depends on data. Of equal scores, the first is taken first.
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
