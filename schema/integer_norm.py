"""The exact arithmetic of a layer norm or RMS norm with the attribute `integer`. It is the same under both roundings.

For a row of `n` centred inputs `x` with the sum `s`, which an RMS norm takes as 0, all in int64:

    spread = n * sum(x * x) - s * s + epsilon      n * n times the variance
    k = (62 - bit_length(spread)) // 2             so that `root` has 31 bits
    root = isqrt(spread << 2 * k)
    unit = round_shift((n * x - s) * (2**61 // root), 45 - k)
    steps = round_shift(unit * gain + (offset << 16), 16 + shift)

`unit` is the normalized element with 16 bits after the point. `round_shift` rounds halves upwards.
"""

import math
from dataclasses import dataclass

import numpy as np

from pocketgraph.schema.types import Array

LONGEST_ROW = 1 << 14
"""With 16-bit inputs, `spread` then has at most 61 bits."""
MOST_EPSILON = 1 << 59
MOST_SHIFT = 24
_UNIT_BITS = 16


@dataclass(frozen=True, eq=False)
class NormScaling:
    """`gains` and `offsets` are the weight and the bias in steps of the output, as int32 with `shift` more bits."""

    epsilon: int
    shift: int
    gains: Array
    offsets: Array

    @staticmethod
    def of(epsilon: float, input_scale: float, output_scale: float, weight: Array, bias: Array) -> "NormScaling":
        """Every step is one rounded operation in float64, so that C gets the same numbers."""
        steps = np.nan_to_num(np.stack([weight, bias]).astype(np.float64) / output_scale).clip(-(2**30), 2**30)
        shift = min(max(30 - math.frexp(np.abs(steps).max())[1], 0), MOST_SHIFT)
        gains, offsets = np.rint(steps * 2.0**shift).astype(np.int32)
        ratio = len(weight) / input_scale
        return NormScaling(
            int(np.rint(np.fmin(np.fmax(epsilon * ratio * ratio, 1), MOST_EPSILON))), shift, gains, offsets
        )


def norm_steps(x: Array, centres: bool, scaling: NormScaling) -> Array:
    """The output in steps from zero, for centred int64 rows on the last axis."""
    length, total = x.shape[-1], x.sum(-1, keepdims=True) * centres
    spreads = length * (x * x).sum(-1, keepdims=True) - total * total + scaling.epsilon
    factors = np.array([_inverse_root(spread) for spread in spreads.ravel().tolist()], np.int64)
    inverses, shifts = factors.T.reshape(2, *spreads.shape)
    units = _round_shift((length * x - total) * inverses, shifts)
    offsets = scaling.offsets.astype(np.int64) << _UNIT_BITS
    return _round_shift(units * scaling.gains + offsets, _UNIT_BITS + scaling.shift)


def _inverse_root(spread: int) -> tuple[int, int]:
    """A multiplier and a shift that divide by the root of `spread`, and leave `_UNIT_BITS` after the point."""
    raised = (62 - spread.bit_length()) // 2
    return (1 << 61) // math.isqrt(spread << 2 * raised), 61 - _UNIT_BITS - raised


def _round_shift(x: Array, bits: Array | int) -> Array:
    return np.asarray((x + (1 << bits - 1)) >> bits)
