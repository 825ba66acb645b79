"""TFLite's sparse tensors: a tree with one level for each axis and block axis, each level dense or compressed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pocketgraph.schema import limits
from pocketgraph.schema.errors import require
from pocketgraph.schema.types import Array

_DAMAGED = "its sparse index is damaged; export the model again"


@dataclass(frozen=True, eq=False)
class Level:
    dense_size: int
    segments: Array | None = None
    """In a compressed level, the children of node `i` of the level above are `indices[segments[i]:segments[i + 1]]`."""
    indices: Array | None = None


def densify(
    values: Array, shape: tuple[int, ...], levels: Sequence[Level], order: Sequence[int], blocked: Sequence[int]
) -> Array:
    """`order` names the axis of each level. Axis `len(shape) + i` runs inside the blocks that cut axis `blocked[i]`."""
    size = math.prod(shape)
    limits.TENSOR_BYTES.check(size * values.itemsize, "it")
    require(sorted(order) == list(range(len(levels))) and len(levels) == len(shape) + len(blocked), _DAMAGED)
    limits.RANK.check(len(blocked), "its block")
    paths = np.zeros((1, 0), np.int64)
    for level in levels:
        if level.segments is None or level.indices is None:
            require(level.dense_size > 0 and len(paths) * level.dense_size <= size, _DAMAGED)
            counts, children = np.full(len(paths), level.dense_size), np.tile(np.arange(level.dense_size), len(paths))
        else:
            counts, children = np.diff(level.segments), level.indices
            require(len(counts) == len(paths) and (counts >= 0).all() and counts.sum() == len(children), _DAMAGED)
        paths = np.column_stack([paths.repeat(counts, axis=0), children])
    require(len(paths) == len(values), _DAMAGED)
    coordinates = [paths[:, order.index(axis)] for axis in range(len(shape))]
    for i, axis in enumerate(blocked):
        position = order.index(len(shape) + i)
        coordinates[axis] = coordinates[axis] * levels[position].dense_size + paths[:, position]
    dense = np.zeros(size, values.dtype)
    dense[np.ravel_multi_index(tuple(coordinates), shape)] = values
    return dense.reshape(shape)
