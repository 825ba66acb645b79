"""Functions that NumPy lacks."""

import math

import numpy as np

from pocketgraph.schema.types import Array

# erf is tabulated on a grid by the standard library, and carried to the points between by its Taylor series.
_ERF_STEP = 1 / 128
_ERF_END = 6.0  # erf rounds to 1 from here on.
_ERF_AT = np.array([math.erf(i * _ERF_STEP) for i in range(int(_ERF_END / _ERF_STEP) + 1)])


def erf(x: Array) -> Array:
    """Right to about 1e-14 in float64, and to rounding in float32."""
    size = np.minimum(np.abs(x), _ERF_END)
    index = np.rint(np.nan_to_num(size) / _ERF_STEP)
    near = index * _ERF_STEP
    h, square = size - near, near * near
    series = (2 * square - 1) / 3
    if x.dtype == np.float64:
        series = series + h * (near * (3 - 2 * square) / 6 + h * (4 * square * (square - 3) + 3) / 30)
    step = 2 / math.sqrt(math.pi) * np.exp(-square) * h * (1 + h * (h * series - near))
    return np.asarray(np.copysign(_ERF_AT[index.astype(np.intp)] + step, x), x.dtype)


def sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def softmax(x: Array, axis: int) -> Array:
    powers = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return np.asarray(powers / powers.sum(axis, keepdims=True))
