"""One weight to integers, with a float16 scale for each block of its inputs, and in int4 a zero point too.

Given its inputs' second moments, the columns are rounded one at a time, and each one's error is made up for by those
that are still to come (Frantar et al., "GPTQ", 2022).
"""

import numpy as np

from pocketgraph.schema.graph import Value, constant
from pocketgraph.schema.integer import BLOCK
from pocketgraph.schema.types import Array, DType, Quantization

_HALF = np.finfo(np.float16)
_SHRINKS = np.linspace(1.04, 0.76, 8, dtype=np.float32)
"""Of a block's range. A narrower one clips the ends, and has finer steps for the rest."""
_ELEMENTS_AT_ONCE = 1 << 16
_COLUMNS_AT_ONCE = 64


def nearest(weight: Value, dtype: DType, search: bool = True) -> Value:
    grid = _grid(weight.real, dtype, np.ones(weight.real.shape[1], np.float32), search)
    return constant(grid.quantize(weight.real), grid, weight.name)


def compensated(name: str, weight: Array, dtype: DType, feedback: "Feedback") -> Value:
    grid = _grid(weight, dtype, feedback.importance, search=True)
    order, spread = feedback.order, feedback.spread
    scales, zero_points = grid.scales.T.copy(), grid.zero_points.T.astype(np.float32, order="C")
    low, high = dtype.range[0] - zero_points, dtype.range[1] - zero_points
    columns, errors = weight.T[order], np.empty(weight.shape[::-1], np.float32)
    steps = np.empty(weight.shape[::-1], np.int8)
    for first in range(0, len(order), _COLUMNS_AT_ONCE):
        end = min(first + _COLUMNS_AT_ONCE, len(order))
        wanted = columns[first:end] + spread[first:end, :first] @ errors[:first]
        for i in range(first, end):
            block = order[i] // BLOCK
            target = wanted[i - first] + spread[i, first:i] @ errors[first:i]
            chosen = np.minimum(np.maximum(np.rint(target / scales[block]), low[block]), high[block])
            errors[i], steps[order[i]] = columns[i] - chosen * scales[block], chosen + zero_points[block]
    return constant(steps.T, grid, name)


class Feedback:
    """What the second moments of a layer's inputs say about how to round its weight."""

    def __init__(self, moments: Array) -> None:
        """They must be positive definite."""
        self.order = np.argsort(-moments.diagonal(), kind="stable")
        """Of the columns. The strongest inputs go first, while there are most columns left to make up for them."""
        backwards = self.order[::-1]
        factor = np.linalg.cholesky(moments[np.ix_(backwards, backwards)])[::-1, ::-1]
        self.spread = np.ascontiguousarray((factor / factor.diagonal()).T, np.float32)
        """Row `i` has what the `i`th column to be rounded takes on of each earlier one's error."""
        self.importance = np.square(factor.diagonal(), dtype=np.float32)[np.argsort(self.order)]
        """For each column, the cost of an error that later ones cannot make up for."""
        root = _inverse(factor.astype(np.float32))[:, np.argsort(self.order)]
        self.inverse = root.T @ root
        """Of the moments."""


def _inverse(upper: Array) -> Array:
    """Of a triangular matrix, by halves. NumPy has only the general inverse, which takes ten times as long."""
    if len(upper) <= _COLUMNS_AT_ONCE:
        return np.linalg.inv(upper)
    half = len(upper) // 2
    first, second = _inverse(upper[:half, :half]), _inverse(upper[half:, half:])
    return np.block([[first, -first @ upper[:half, half:] @ second], [np.zeros_like(upper[half:, :half]), second]])


def _grid(weight: Array, dtype: DType, importance: Array, search: bool) -> Quantization:
    blocks = weight.reshape(len(weight), -1, BLOCK)
    if dtype is DType.INT8:
        return Quantization(dtype, _as_half(np.maximum(blocks.max(-1), -blocks.min(-1)) / 127), 0, 1, BLOCK, True)
    rows = max(_ELEMENTS_AT_ONCE // weight.shape[1], 1)
    costs = (importance / importance.mean()).reshape(-1, BLOCK).T[:, None]
    shrinks = _SHRINKS if search else np.ones(1, np.float32)
    parts = [_least_error(blocks[i : i + rows], costs, shrinks) for i in range(0, len(blocks), rows)]
    scales, zero_points = map(np.concatenate, zip(*parts, strict=True))
    return Quantization(dtype, scales, zero_points, 1, BLOCK, True)


def _least_error(blocks: Array, costs: Array, shrinks: Array) -> tuple[Array, Array]:
    """Scales and zero points. The axis within a block is put first, where NumPy reduces quickly."""
    blocks = np.ascontiguousarray(blocks.transpose(2, 0, 1))
    low, high = blocks.min(0, initial=0), blocks.max(0, initial=0)
    candidates, errors = [], []
    for shrink in shrinks:
        scales = _as_half((high - low) * (shrink / 15))
        zero_points = np.rint(-0.5 - (high + low) / (2 * scales)).clip(-8, 7)
        exact = blocks / scales
        exact -= np.minimum(np.maximum(np.rint(exact), -8 - zero_points), 7 - zero_points)
        errors.append((exact * exact * costs).sum(0) * scales * scales)
        candidates.append((scales, zero_points))
    scales, zero_points = np.take_along_axis(np.array(candidates), np.argmin(errors, 0)[None, None], 0)[0]
    return scales, zero_points.astype(np.int8)


def _as_half(scales: Array) -> Array:
    """Rounded so that a scale which has few digits in float16 does not fall short."""
    least = float(_HALF.smallest_subnormal)
    return np.asarray(np.minimum(scales + least, float(_HALF.max)).astype(np.float16), np.float32)
