"""How large an integer layer's sums can get, and biases that keep them within 32 bits where no result changes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pocketgraph.schema import integer, ops
from pocketgraph.schema.graph import Node
from pocketgraph.schema.types import Array

_LARGEST_INT32 = 2**31 - 1


class Sums(NamedTuple):
    biases: Array
    """As int64, for each output channel."""
    largest: int
    """No sum, with its bias, is larger in size."""


def _eased(node: Node, biases: Array, reaches: Array) -> Array:
    """Converters give a dead channel a bias at the end of int32. A smaller one keeps its output, which is fixed."""
    assert isinstance(node.op, ops.Conv | ops.ConvTranspose | ops.Linear)
    room = np.maximum(_LARGEST_INT32 - reaches, 0)
    smaller, multipliers = np.clip(biases, -room, room), integer.product_multipliers(node)
    ends = np.minimum(biases, smaller) - reaches, np.maximum(biases, smaller) + reaches
    least, most = (integer.requantize(end, multipliers, node.output, node.op.clamp) for end in ends)
    return np.where(least == most, smaller, biases)


def sums_of(node: Node, filters: Array, reach: int, biased: bool) -> Sums:
    """`filters` has a row of centred weights for each output, and no centred input is larger in size than `reach`."""
    reaches = reach * np.abs(filters, dtype=np.int16).sum(1, dtype=np.int64)
    biases = node.inputs[2].elements.astype(np.int64) if biased else np.zeros_like(reaches)
    if biased and (np.abs(biases) + reaches).max() > _LARGEST_INT32:
        biases = _eased(node, biases, reaches)
    return Sums(biases, int((np.abs(biases) + reaches).max()))
