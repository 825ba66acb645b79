"""Sizes that depend on data.

An op that selects gives a result of its greatest size, and a count. `BindSize` turns the count into a symbol, and a
slice by that symbol gives the result its true size. So every op that computes has sizes that are known before it runs.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pocketgraph.schema import dims, limits
from pocketgraph.schema.dims import Dim, Symbol
from pocketgraph.schema.errors import Error, require
from pocketgraph.schema.op import Emitter, Op, T
from pocketgraph.schema.ops.base import check_rank, scalar
from pocketgraph.schema.ops.conversion import Cast
from pocketgraph.schema.ops.elementwise import MUL
from pocketgraph.schema.ops.indexing import Combine, ScatterElements
from pocketgraph.schema.ops.movement import Arange, Broadcast, Slice
from pocketgraph.schema.ops.reduction import Cumsum, Reduce, ReduceKind
from pocketgraph.schema.types import Array, DType, TensorType


@dataclass(frozen=True)
class BindSize(Op):
    """Gives the symbol `size` the value of an int64 scalar, for all later nodes. More than `most` is an error.

    It stands only in an entry point's own graph, and nothing reads its output. Once the graph is specialized, `size` is
    a number, and the node checks that the count is that number.
    """

    size: Dim
    most: Dim
    is_limit: bool = False
    """Whether `most` is `limits.DATA_SIZE`, for want of a bound that follows from the tensors."""

    @property
    def binds(self) -> Symbol | None:
        return dims.as_symbol(self.size)

    def infer(self, count: TensorType) -> TensorType:
        require(count == TensorType(DType.INT64, ()), f"its count is {count}, but must be one int64")
        return count

    def compute(self, count: Array) -> Array:
        require(count == self.size, f"it was specialized for a size of {self.size}, but finds {count}")
        return count

    def checked(self, count: int) -> int:
        """The size for this count. `most` must be a number by now."""
        most = min(int(self.most), dims.bounds(self.size)[1])
        if count > most and self.is_limit:
            raise Error(
                f"it computes a size of {count:,}, over the limit of {most:,}; "
                f"check the inputs, or convert with a higher {limits.DATA_SIZE.variable}"
            )
        require(0 <= count <= most, f"it computes a size of {count:,}, where 0 to {most:,} fit; check the inputs")
        return count


@dataclass(frozen=True)
class NonZero(Op):
    """The int64 positions at which a vector of bools is true, rising and filled up with 0, and how many there are."""

    def infer(self, mask: TensorType) -> tuple[TensorType, TensorType]:
        check_rank("mask", mask, 1)
        require(mask.dtype is DType.BOOL, f"its mask is {mask.dtype}; compare it with 0 first")
        return TensorType(DType.INT64, mask.shape), TensorType(DType.INT64, ())

    def compute(self, mask: Array) -> tuple[Array, Array]:
        found = np.flatnonzero(mask).astype(np.int64)
        return np.pad(found, (0, mask.size - found.size)), np.asarray(found.size, np.int64)

    def decompose(self, emit: Emitter[T], mask: T) -> tuple[T, T]:
        """Each true position goes to the place of its rank, counted from 1. The false ones add 0 to place 0."""
        (length,), ones = mask.type.shape, emit(Cast(DType.INT64), mask)
        places, positions = emit(MUL, emit(Cumsum(0), ones), ones), emit(MUL, emit(Arange(length)), ones)
        zeros = emit(Broadcast((length + 1,)), scalar(emit, 0, ones))
        placed = emit(ScatterElements(0, Combine.ADD), zeros, places, positions)
        return emit(Slice((1,), (length,), (1,)), placed), emit(Reduce(ReduceKind.SUM, (0,)), ones)
