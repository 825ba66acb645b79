"""Tensor types: element type, shape and quantization.

A type says how a tensor is *stored*. Ops are defined on the numbers that it stands for, its `real` type: a quantized or
float16 tensor stands for float32 numbers, and any other for itself.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from pocketgraph.schema import dims
from pocketgraph.schema.dims import Shape
from pocketgraph.schema.errors import Error, require

Array: TypeAlias = NDArray[Any]


class DType(StrEnum):
    FLOAT32 = "float32"
    FLOAT16 = "float16"
    FLOAT64 = "float64"
    INT4 = "int4"
    """Only for quantized constants. In memory as on disk, two to a byte: see `pack_int4`."""
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    UINT8 = "uint8"
    UINT16 = "uint16"
    UINT32 = "uint32"
    UINT64 = "uint64"
    BOOL = "bool"

    @staticmethod
    def of(dtype: DTypeLike) -> DType:
        found = np.dtype(dtype)
        try:
            return _BY_NUMPY.get(found) or DType(found.name)
        except ValueError:
            raise Error(f"the type {found} is not supported; cast to float32, an integer type or bool") from None

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        """The NumPy type of one element."""
        return np.dtype("int8" if self is DType.INT4 else self.value)

    @cached_property
    def bits(self) -> int:
        return 4 if self is DType.INT4 else 8 * self.numpy.itemsize

    @cached_property
    def is_float(self) -> bool:
        return self.numpy.kind == "f"

    @cached_property
    def is_integer(self) -> bool:
        return self.numpy.kind in "iu"

    @cached_property
    def range(self) -> tuple[int, int]:
        """The least and greatest value of an integer type."""
        return (-8, 7) if self is DType.INT4 else (int(np.iinfo(self.numpy).min), int(np.iinfo(self.numpy).max))


_BY_NUMPY = {dtype.numpy: dtype for dtype in DType if dtype is not DType.INT4}


class Rounding(StrEnum):
    """How integer ops scale their accumulators."""

    FLOAT32 = "float32"
    """Multiply in float32 and round to even, as XNNPACK does."""
    FIXED = "fixed"
    """A 32-bit multiplier and two roundings, as tflite-micro does. Needs no floating point."""


class Arithmetic(StrEnum):
    """What a convolution or linear layer with float16 weights may compute in."""

    FP32 = "fp32"
    FP16 = "fp16"
    """Half precision, on a processor that has it."""
    FP16_EVERYWHERE = "fp16-everywhere"
    """The same roundings, which the CPU emulates slowly where it has not. The converter measures with this."""


@dataclass(frozen=True, eq=False, init=False)
class Quantization:
    """A stored integer `q` stands for `(q - zero_point) * scale`.

    Per tensor, `axis` is None and there is one scale. Per channel, there is one scale for each index along `axis`.
    Block-wise, `scales` has the tensor's shape, but one entry for each run of `block_size` elements along `axis`.
    """

    dtype: DType
    scales: Array
    zero_points: Array
    axis: int | None
    block_size: int
    compact: bool
    """Whether block-wise scales are all float16 numbers, and a file stores them so."""

    def __init__(
        self,
        dtype: DType,
        scales: ArrayLike,
        zero_points: ArrayLike = 0,
        axis: int | None = None,
        block_size: int = 0,
        compact: bool = False,
    ) -> None:
        scales, zero_points = np.atleast_1d(np.asarray(scales, np.float32)), np.asarray(zero_points)
        require(dtype.is_integer, f"a quantized tensor must hold integers, not {dtype}")
        require(((scales > 0) & (scales < np.inf)).all(), "quantization scales must be finite and above zero")
        require(
            zero_points.size == 1 or zero_points.shape == scales.shape, "give one zero point, or one for each scale"
        )
        low, high = dtype.range
        require(((low <= zero_points) & (zero_points <= high)).all(), f"a zero point is outside the range of {dtype}")
        require(axis is not None or (scales.shape == (1,) and not block_size), "several scales need an axis")
        if compact:
            require(block_size and np.array_equal(scales.astype(np.float16), scales), "compact scales are float16")
        zero_points = zero_points.astype(np.int32).reshape(() if zero_points.size == 1 else scales.shape)
        vars(self).update(
            dtype=dtype,
            scales=scales,
            zero_points=np.broadcast_to(zero_points, scales.shape),
            axis=axis,
            block_size=block_size,
            compact=compact,
        )

    @property
    def per_tensor(self) -> bool:
        return self.axis is None

    @property
    def symmetric(self) -> bool:
        return not self.zero_points.any()

    @property
    def scale(self) -> np.float32:
        assert self.per_tensor
        return np.float32(self.scales[0])

    @property
    def zero_point(self) -> int:
        assert self.per_tensor
        return int(self.zero_points[0])

    def spread(self, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """Scales and zero points, shaped to broadcast against a tensor of `shape`."""
        if self.axis is None:
            return self.scales.reshape(()), self.zero_points.reshape(())
        if self.block_size:
            blocks = np.arange(shape[self.axis]) // self.block_size
            return self.scales.take(blocks, self.axis), self.zero_points.take(blocks, self.axis)
        along = (-1,) + (1,) * (len(shape) - self.axis - 1)
        return self.scales.reshape(along), self.zero_points.reshape(along)

    def quantize(self, real: ArrayLike) -> Array:
        """`rint(real * (1 / scale)) + zero_point`, in float32, saturated. NaN has no integer: callers rule it out."""
        values, scales, zero_points = self._aligned(np.asarray(real, np.float32))
        with np.errstate(over="ignore", invalid="ignore"):
            if self.dtype.bits > 16:  # A bias has more digits than float32 holds.
                steps = np.rint(values.astype(np.float64) / scales) + zero_points
            else:
                steps = np.rint(values * (np.float32(1) / scales)) + zero_points.astype(np.float32)
            return np.asarray(np.clip(steps, *self.dtype.range)).astype(self.dtype.numpy).reshape(np.shape(real))

    def dequantize(self, stored: Array) -> Array:
        real, scales, zero_points = self._aligned(stored.astype(np.float32))
        real -= zero_points.astype(np.float32)
        real *= scales
        return np.asarray(real).reshape(stored.shape)

    def _aligned(self, x: Array) -> tuple[Array, Array, Array]:
        """`x` and `spread` for it. Whole blocks get an axis of their own, which spares a scale for each element."""
        if self.axis is None or not self.block_size or x.shape[self.axis] % self.block_size:
            return x, *self.spread(x.shape)
        within = self.axis + 1
        blocks = x.reshape(*self.scales.shape[:within], self.block_size, *x.shape[within:])
        return blocks, np.expand_dims(self.scales, within), np.expand_dims(self.zero_points, within)

    @cached_property
    def _key(self) -> tuple[object, ...]:
        return self.dtype, self.axis, self.block_size, self.compact, self.scales.tobytes(), self.zero_points.tobytes()

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Quantization) and self._key == other._key)

    def __hash__(self) -> int:
        return hash(self._key)

    def __str__(self) -> str:
        if self.per_tensor:
            return f"scale={self.scale:.4g}, zero_point={self.zero_point}"
        return f"axis={self.axis}" + (f", block={self.block_size}" if self.block_size else "")


@dataclass(frozen=True, slots=True)
class TensorType:
    dtype: DType
    shape: Shape
    quantization: Quantization | None = field(default=None)

    @staticmethod
    def of(array: Array) -> TensorType:
        return TensorType(DType.of(array.dtype), array.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def static_shape(self) -> tuple[int, ...]:
        return dims.static(self.shape)

    @property
    def size(self) -> int:
        """The number of elements. Like `nbytes`, it needs a static shape."""
        return int(dims.product(self.shape))

    @property
    def nbytes(self) -> int:
        return (self.size * self.dtype.bits + 7) // 8

    @property
    def real(self) -> TensorType:
        if self.quantization is None and self.dtype is not DType.FLOAT16:
            return self
        return TensorType(DType.FLOAT32, self.shape)

    def with_shape(self, shape: Shape) -> TensorType:
        return TensorType(self.dtype, shape, self.quantization)

    def quantized(self, quantization: Quantization) -> TensorType:
        return TensorType(quantization.dtype, self.shape, quantization)

    def to_real(self, stored: Array) -> Array:
        """The numbers that a tensor of this type stands for."""
        if self.quantization is not None:
            return self.quantization.dequantize(stored)
        return stored.astype(np.float32) if self.dtype is DType.FLOAT16 else stored

    def __str__(self) -> str:
        text = f"{self.dtype}[{', '.join(map(str, self.shape))}]"
        return text if self.quantization is None else f"{text}{{{self.quantization}}}"


def pack_int4(elements: Array) -> Array:
    """Flat bytes, in row-major order, with each even element in the low four bits."""
    flat = elements.astype(np.int8).ravel().view(np.uint8) & 15
    flat = np.pad(flat, (0, flat.size % 2))
    packed: Array = flat[::2] | flat[1::2] << 4
    return packed


def unpack_int4(packed: Array, shape: tuple[int, ...]) -> Array:
    pairs = np.stack([(packed << 4).view(np.int8) >> 4, packed.view(np.int8) >> 4], axis=-1)
    return pairs.ravel()[: int(np.prod(shape))].reshape(shape)
