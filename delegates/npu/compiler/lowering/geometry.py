"""Folding tensors of any rank into rows, columns and channels: three runs of consecutive axes."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from pocketgraph.delegates.npu.view import Triple
from pocketgraph.schema.errors import Error

Shape: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Fold:
    """Columns begin at one axis and channels at another."""

    columns: int
    channels: int

    def groups(self, numbers: Sequence[int]) -> tuple[Sequence[int], Sequence[int], Sequence[int]]:
        return numbers[: self.columns], numbers[self.columns : self.channels], numbers[self.channels :]

    def __call__(self, shape: Shape) -> Triple:
        rows, columns, channels = map(math.prod, self.groups(shape))
        return rows, columns, channels

    def group_of(self, axis: int) -> int:
        return (axis >= self.columns) + (axis >= self.channels)

    def isolates(self, axes: Collection[int], *shapes: Shape) -> bool:
        """Whether each of `axes` shares its group only with axes of size 1."""
        return not any(
            size != 1 and other != axis and self.group_of(other) == self.group_of(axis)
            for axis in axes
            for shape in shapes
            for other, size in enumerate(shape)
        )

    def broadcasts(self, shape: Shape, to: Shape) -> bool:
        return all(size in (1, full) for size, full in zip(self(shape), self(to), strict=True))


def natural(shape: Shape) -> Fold:
    """Rows are the first axis that is longer than 1, and channels the last axis. Layers that agree can cascade."""
    last = max(len(shape) - 1, 0)
    return Fold(next((axis + 1 for axis in range(last) if shape[axis] > 1), last), last)


def find(shape: Shape, suits: Callable[[Fold], bool], what: str) -> Fold:
    """The natural fold if it suits, or else the nearest that does."""
    for fold in folds(shape):
        if suits(fold):
            return fold
    raise Error(f"{what} needs more than the NPU's three dimensions")


def folds(shape: Shape) -> Iterator[Fold]:
    """From the natural one outwards."""
    yield (best := natural(shape))
    every = [Fold(columns, channels) for channels in range(len(shape) + 1) for columns in range(channels + 1)]
    yield from sorted(every, key=lambda fold: (abs(fold.columns - best.columns), abs(fold.channels - best.channels)))[
        1:
    ]


def with_rank(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape
