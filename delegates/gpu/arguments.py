"""The values that kernels take. Each class is the struct of its name in kernels/, where its fields are explained."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from pocketgraph.schema.ops import UNBOUNDED, Bounds
from pocketgraph.schema.types import DType, TensorType

MAX_RANK = 6
TYPES = (DType.FLOAT32, DType.FLOAT16, DType.INT8, DType.UINT8, DType.INT16, DType.INT32, DType.INT64, DType.BOOL)

UNARY_OPS = (
    *("abs", "neg", "sign", "floor", "ceil", "round", "trunc", "reciprocal", "sqrt", "rsqrt", "exp", "tanh"),
    *("log", "log1p", "expm1", "sin", "cos", "erf", "elu", "softplus", "gelu_tanh"),
    *("hard_sigmoid", "hard_swish", "sigmoid", "silu", "gelu"),
)
BINARY_OPS = ("add", "sub", "mul", "div", "maximum", "minimum", "prelu", "pow")
COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
BITWISE_OPS = ("and", "or", "xor", "not")
_OTHER_OPS = ("none", "where", "scaled_add", "look_up", "softmax", "log_softmax", "attend")
OP = {name: code for code, name in enumerate(_OTHER_OPS + UNARY_OPS + BINARY_OPS + COMPARISONS + BITWISE_OPS)}

PRELUDE = (
    *(f"TYPE_{dtype.name} {code}" for code, dtype in enumerate(TYPES)),
    *(f"OP_{name.upper()} {code}" for name, code in OP.items()),
)
"""The defines that every program gets."""


@dataclass(frozen=True)
class Struct:
    """Its fields are 32-bit numbers, arrays of `MAX_RANK` integers or other structs, so there is no padding."""

    def __bytes__(self) -> bytes:
        parts = []
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, Struct):
                parts.append(bytes(value))
            elif isinstance(value, Sequence):
                parts.append(struct.pack(f"{MAX_RANK}i", *value, *[0] * (MAX_RANK - len(value))))
            else:
                parts.append(float32(value) if field.type == "float" else struct.pack("i", value))
        return b"".join(parts)


def float32(number: float) -> bytes:
    with np.errstate(over="ignore"):
        return np.float32(number).tobytes()


@dataclass(frozen=True)
class Format(Struct):
    type: int = 0
    zero: float = 0
    scale: float = 1
    low: float = -math.inf
    high: float = math.inf


def reading(type: TensorType, centred: bool = False) -> Format:
    """Gives the real numbers; or, if `centred`, the stored integers less their zero point."""
    found = type.quantization
    if found is None:
        return Format(TYPES.index(type.dtype))
    return Format(TYPES.index(type.dtype), found.zero_point, 1 if centred else float(found.scale))


def writing(type: TensorType, clamp: Bounds = UNBOUNDED, factor: float | None = None) -> Format:
    """Takes real numbers; or numbers that `factor` turns into steps of the output."""
    found = type.quantization
    if found is None:
        return Format(TYPES.index(type.dtype), 0, 1 if factor is None else factor, *clamp)
    with np.errstate(over="ignore"):
        inverse = float(np.float32(1) / found.scale) if factor is None else factor
        return Format(TYPES.index(type.dtype), found.zero_point, inverse, *map(float, found.quantize(clamp)))


@dataclass(frozen=True)
class Slide(Struct):
    input: int = 1
    output: int = 1
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    spread: int = 1


@dataclass(frozen=True)
class AddScaling(Struct):
    first: int = 0
    second: int = 0
    shift: int = 0


@dataclass(frozen=True)
class Epilogue(Struct):
    y: Format
    fused: int = OP["none"]
    dynamic: bool = False
    layer: Format = Format()
    other: Format = Format()
    sum: AddScaling = AddScaling()


@dataclass(frozen=True)
class Product(Struct):
    pixels: int
    groups: int
    depth: int
    outputs: int
    x_pixel: int
    x_group: int
    y_pixel: int
    y_group: int
    zero: int
    band: int


@dataclass(frozen=True)
class Walk(Struct):
    items: int
    rank: int
    sizes: Sequence[int]
    a: Sequence[int]
    b: Sequence[int] = ()
    c: Sequence[int] = ()


@dataclass(frozen=True)
class Copy(Struct):
    items: int
    rank: int
    x_start: int
    y_start: int
    sizes: Sequence[int]
    x: Sequence[int]
    y: Sequence[int]


@dataclass(frozen=True)
class Rows(Struct):
    rows: int
    length: int
    inner: int = 1


def strides(shape: Sequence[int], within: Sequence[int] | None = None) -> list[int]:
    """Of a dense tensor, in elements; or of its broadcast to the shape `within`."""
    dense = [math.prod(shape[axis + 1 :]) * (size != 1) for axis, size in enumerate(shape)]
    return dense if within is None else [0] * (len(within) - len(shape)) + dense


def collapsed(shape: Sequence[int], *views: Sequence[int]) -> list[list[int]]:
    """The sizes and each view's strides, innermost axis first, with axes merged wherever every view allows it."""
    axes: list[list[int]] = []
    for size, *steps in reversed(list(zip(shape, *views, strict=True))):
        if axes and all(step == inner * axes[-1][0] for step, inner in zip(steps, axes[-1][1:], strict=True)):
            axes[-1][0] *= size
        elif size != 1:
            axes.append([size, *steps])
    return [list(column) for column in zip(*axes or [[1] * (1 + len(views))], strict=True)]
