"""A `.tflite` file as plain data, in the terms of its schema: what the reader makes and the writer takes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from types import ModuleType
from typing import Any

from pocketgraph.schema.extras import import_extra
from pocketgraph.schema.types import Array, DType

IDENTIFIER = b"TFL3"
BLOCKWISE = 2
"""The kind of a quantization's details. It is newer than the bindings."""
ABSENT = -1
"""In place of a tensor's index, for an optional input that is left out."""


def bindings() -> ModuleType:
    return import_extra("tflite", "tflite", "reading or writing TFLite")


class Type(IntEnum):
    FLOAT32 = 0
    FLOAT16 = 1
    INT32 = 2
    UINT8 = 3
    INT64 = 4
    STRING = 5
    BOOL = 6
    INT16 = 7
    COMPLEX64 = 8
    INT8 = 9
    FLOAT64 = 10
    COMPLEX128 = 11
    UINT64 = 12
    RESOURCE = 13
    VARIANT = 14
    UINT32 = 15
    UINT16 = 16
    INT4 = 17
    BFLOAT16 = 18
    INT2 = 19
    UINT4 = 20
    FLOAT8_E4M3FN = 21
    FLOAT8_E5M2 = 22


TYPES = {dtype: Type[dtype.name] for dtype in DType}
DTYPES = {type: dtype for dtype, type in TYPES.items()}


class Padding(IntEnum):
    SAME = 0
    VALID = 1


class Activation(IntEnum):
    NONE = 0
    RELU = 1
    RELU_N1_TO_1 = 2
    RELU6 = 3
    TANH = 4


@dataclass(frozen=True, eq=False)
class Scaling:
    """TFLite's `QuantizationParameters`, unchecked: converters leave stray ones on tensors that no kernel scales."""

    scales: Array
    zero_points: Array
    axis: int = 0


@dataclass(frozen=True)
class Blocks:
    """Block-wise quantization along the last axis. The scales and zero points are tensors of the same subgraph."""

    scales: int
    zero_points: int
    size: int


@dataclass(frozen=True, eq=False)
class DeclaredTensor:
    name: str
    type: Type
    shape: tuple[int, ...]
    data: Array | None = None
    """A constant's bytes, dense."""
    scaling: Scaling | None = None
    blocks: Blocks | None = None
    signature: tuple[int, ...] = ()
    """If there is one, the shape with -1 for each free size."""
    is_variable: bool = False


@dataclass(frozen=True, eq=False)
class Operator:
    code: str
    """The name of a builtin, such as `CONV_2D`, or a custom op's own."""
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    options_table: str = ""
    options: Mapping[str, Any] = field(default_factory=dict)
    """The fields of `options_table`, by their names in the schema."""
    custom_options: bytes | None = None
    """None for a builtin."""
    intermediates: tuple[int, ...] = ()
    version: int = 1


@dataclass(frozen=True, eq=False)
class Subgraph:
    name: str
    tensors: tuple[DeclaredTensor, ...]
    operators: tuple[Operator, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class Signature:
    key: str
    subgraph: int
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]


@dataclass(frozen=True, eq=False)
class File:
    subgraphs: tuple[Subgraph, ...]
    signatures: tuple[Signature, ...] = ()
    metadata: Mapping[str, bytes] = field(default_factory=dict)
