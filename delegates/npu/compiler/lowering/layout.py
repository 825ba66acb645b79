"""Where the elements of a tensor of any rank lie in its storage."""

from __future__ import annotations

import math
from dataclasses import dataclass

from pocketgraph.delegates.npu.compiler.lowering import geometry
from pocketgraph.delegates.npu.compiler.lowering.geometry import Shape
from pocketgraph.delegates.npu.compiler.network import Operand, Storage
from pocketgraph.delegates.npu.view import Triple
from pocketgraph.schema.op import Order


@dataclass(frozen=True)
class Layout:
    """Element `index` is the storage's element `offset + index . strides`."""

    tensor: Storage
    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def dense(tensor: Storage, shape: Shape) -> Layout:
        return Layout(tensor, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    @property
    def is_dense(self) -> bool:
        """Whether it is all of its storage, in order."""
        return self._runs() in ([(self.tensor.size, 1)], [] if self.tensor.size == 1 else None)

    @property
    def has_whole_pixels(self) -> bool:
        """Whether the last axis is contiguous and the others step forwards, as the MAC array reads its operands."""
        runs = self._runs()
        return not runs or (runs[0][1] == 1 and self.shape[-1] > 1 and all(stride > 0 for _, stride in runs))

    @property
    def order(self) -> Order:
        """Its axes from the outermost in storage to the innermost. Those of size 1 keep their places."""
        long = [axis for axis, size in enumerate(self.shape) if size > 1]
        by_stride = iter(sorted(long, key=lambda axis: -self.strides[axis]))
        return tuple(next(by_stride) if axis in long else axis for axis in range(len(self.shape)))

    def permuted(self, order: Order) -> Layout:
        shape, strides = (tuple(numbers[axis] for axis in order) for numbers in (self.shape, self.strides))
        return Layout(self.tensor, shape, strides, self.offset)

    def reshaped(self, shape: Shape) -> Layout | None:
        """None if strides cannot express it."""
        runs, strides, left, stride = self._runs()[::-1], [], 1, 1
        for size in reversed(shape):
            if size > 1 and left == 1:
                left, stride = runs.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return Layout(self.tensor, shape, tuple(reversed(strides)), self.offset)

    def operand(self, shape: Triple) -> Operand | None:
        if (folded := self.reshaped(shape)) is None:
            return None
        rows, columns, channels = folded.strides
        return Operand(self.tensor, shape, (rows, columns, channels), self.offset)

    def folded(self) -> Operand | None:
        """In the fold nearest to the natural one that strides can express."""
        return next(filter(None, (self.operand(fold(self.shape)) for fold in geometry.folds(self.shape))), None)

    def _runs(self) -> list[tuple[int, int]]:
        """The size and stride of each run of axes that steps evenly, from the innermost."""
        runs: list[tuple[int, int]] = []
        for size, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if size > 1 and runs and stride == runs[-1][0] * runs[-1][1]:
                runs[-1] = runs[-1][0] * size, runs[-1][1]
            elif size > 1:
                runs.append((size, stride))
        return runs
