"""coremltools, imported on use, and our types and constants as MIL's."""

import math
import platform
from functools import cache
from importlib import import_module
from typing import Any, TypeAlias

import numpy as np

from pocketgraph.converter.formats.foreign import quietly
from pocketgraph.schema.errors import Error
from pocketgraph.schema.extras import import_extra
from pocketgraph.schema.graph import Value
from pocketgraph.schema.types import Array, DType, Quantization, TensorType

Var: TypeAlias = Any
"""A tensor of a MIL program."""

FIX_SIZES = " (fix it with --input-shape)"
BYTES = DType.INT8, DType.UINT8


class Inexpressible(Exception):
    """Core ML has no way to say this node. The message completes the op's name: "with a free height"."""


@cache
def coremltools() -> Any:
    """Where it has no wheel, pip installs coremltools without the libraries that read and write packages."""
    with quietly():
        module = import_extra("coremltools", "coreml", "Core ML")
    try:
        for library in "libmilstoragepython", "libmodelpackage":
            import_module(f"coremltools.{library}")
    except ImportError as error:
        raise Error(
            f"coremltools {module.__version__} lacks its native libraries for Python {platform.python_version()} on "
            f"{platform.system()} {platform.machine()}, so it cannot read or write any package; use a Python and a "
            "system for which it has a wheel, such as Python 3.11 on macOS or x86-64 Linux"
        ) from error
    return module


@cache
def mil() -> Any:
    coremltools()
    return import_module("coremltools.converters.mil.mil")


def computed_as(type: TensorType) -> str:
    """Core ML computes in these three types. Floats are halved later, where that is wanted."""
    dtype = type.real.dtype
    return "fp32" if dtype.is_float else "bool" if dtype is DType.BOOL else "int32"


def fits_int32(integers: Array) -> bool:
    least, most = DType.INT32.range
    return least <= int(integers.min(initial=0)) and int(integers.max(initial=0)) <= most


def plain(value: Value) -> Array:
    """The numbers that a constant stands for, in a type that Core ML computes in."""
    numbers = value.real
    if numbers.dtype.kind in "iu" and not fits_int32(numbers):
        raise Inexpressible("with integers beyond 32 bits")
    return numbers.astype({"f": np.float32, "b": np.bool_}.get(numbers.dtype.kind, np.int32))


def constant(value: Value, halved: bool) -> Var:
    """A quantized or float16 weight stays so in the package. Core ML widens it as it loads or runs the model.

    coremltools itself narrows the constants of an op that is to be `halved`.
    """
    mb, found = mil().Builder, value.quantization
    if value.dtype is DType.FLOAT16 and value.shape and not halved:
        return mb.constexpr_cast(source_val=value.elements, output_dtype="fp32")
    if found is None or found.dtype not in (DType.INT4, *BYTES) or not value.shape:
        return mb.const(val=plain(value)[()])
    if found.block_size or found.dtype is DType.INT4:
        return _blockwise(value, found)
    part = 0 if found.per_tensor else slice(None)
    return mb.constexpr_affine_dequantize(
        quantized_data=value.elements,
        zero_point=found.zero_points.astype(found.dtype.numpy)[part],
        scale=found.scales[part],
        axis=found.axis or 0,
    )


def _blockwise(value: Value, found: Quantization) -> Var:
    """Core ML's blocks must divide the axis, so a ragged last block makes them all smaller."""
    shape, axis = value.type.static_shape, found.axis or 0
    step = math.gcd(found.block_size, shape[axis]) if found.block_size else 1
    dtype = mil().types.np_int4_dtype if found.dtype is DType.INT4 else found.dtype.numpy
    scales, zero_points = (
        x.reshape((1,) * (len(shape) - x.ndim) + x.shape)[(*[slice(None)] * axis, slice(None, None, step))]
        for x in found.spread(shape)
    )
    return mil().Builder.constexpr_blockwise_shift_scale(
        data=value.elements.astype(dtype),
        scale=np.ascontiguousarray(scales),
        offset=None if found.symmetric else zero_points.astype(dtype),
    )
