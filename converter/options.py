"""The choices of a conversion that more than one stage reads."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Protocol, TypeVar

from pocketgraph.schema.types import DType

T = TypeVar("T")


class Scheme(StrEnum):
    NONE = "none"
    INT8 = "int8"
    INT8_DYNAMIC = "int8-dynamic"
    INT16X8 = "int16x8"
    FP16 = "fp16"
    INT4 = "int4"
    INT4_DYNAMIC = "int4-dynamic"


class Effort(StrEnum):
    FAST = "fast"
    BEST = "best"


@dataclass(frozen=True)
class QuantizeOptions:
    scheme: Scheme
    effort: Effort = Effort.FAST
    min_sqnr: float | None = None
    keep_float: tuple[str, ...] = ()
    """Globs over the nodes' source names."""
    io_type: DType = DType.FLOAT32
    float_accumulators: bool = True
    """Whether an integer layer may give floats straight from its accumulator, which not every target can express."""
    float_epilogues: bool = False
    """Whether float ops between a layer and its rounding are nearly free, as they are on our CPU kernels."""
    widen: bool = False
    """Whether nodes of a damaged int8 model may be raised unasked."""
    integer_norms: bool = False
    """Whether norms, attention and the ops near them are to be integer too, for an NPU."""
    integer_weights: DType = DType.INT8
    """How integer layers store their weights."""
    synthetic: bool = False
    """Whether the samples were made up, so that real inputs will reach further than they do."""

    def for_our_kernels(self) -> "QuantizeOptions":
        return replace(self, float_accumulators=True, float_epilogues=True, integer_norms=False)


class Progress(Protocol):
    """Wraps the items of a long step, to show how far it is."""

    def __call__(self, items: Iterable[T], description: str, total: int, /) -> Iterable[T]: ...


def silent(items: Iterable[T], description: str, total: int) -> Iterable[T]:
    return items
