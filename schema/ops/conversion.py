"""Ops that change how numbers are stored. The quantization itself is in the types of their tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pocketgraph.schema.errors import require
from pocketgraph.schema.op import Op
from pocketgraph.schema.ops.families import (
    Conversion,
)
from pocketgraph.schema.types import Array, DType, Quantization, TensorType


@dataclass(frozen=True)
class Cast(Conversion):
    """Floats become integers by dropping the fraction. It is the only op whose output may be float16."""

    dtype: DType

    @property
    def linear(self) -> bool:
        return True

    @property
    def discontinuous(self) -> bool:
        return not self.dtype.is_float

    def infer(self, x: TensorType) -> TensorType:
        require(self.dtype is not DType.INT4, "only quantized constants can be int4")
        return TensorType(self.dtype, x.shape)

    def compute(self, x: Array) -> Array:
        return x.astype(self.dtype.numpy)


@dataclass(frozen=True)
class BitCast(Op):
    """The same bits as another type of the same width."""

    dtype: DType

    elementwise = sees_storage = True

    @property
    def discontinuous(self) -> bool:
        return True

    def infer(self, x: TensorType) -> TensorType:
        plain = x.quantization is None and self.dtype not in (DType.BOOL, DType.INT4)
        require(plain and x.dtype.bits == self.dtype.bits, f"the bits of {x.dtype} cannot be read as {self.dtype}")
        return TensorType(self.dtype, x.shape)

    def compute(self, x: Array) -> Array:
        return x.view(self.dtype.numpy)


@dataclass(frozen=True)
class Quantize(Conversion):
    """The same numbers in the output's quantization. The input is float, or quantized another way."""

    def output_types(
        self, inputs: Sequence[TensorType], quantizations: Sequence[Quantization | None] = ()
    ) -> tuple[TensorType, ...]:
        require(any(quantizations), "its output must be quantized")
        return super().output_types(inputs, quantizations)

    def infer(self, x: TensorType) -> TensorType:
        return x

    def compute(self, x: Array) -> Array:
        return x


@dataclass(frozen=True)
class Dequantize(Conversion):
    """The float32 numbers that a quantized or float16 tensor stands for."""

    def infer(self, x: TensorType) -> TensorType:
        require(x.dtype is DType.FLOAT32, f"a tensor of plain {x.dtype} has no scale; use a cast")
        return x

    def compute(self, x: Array) -> Array:
        return x


@dataclass(frozen=True)
class Reinterpret(Conversion):
    """The same stored integers, with the output's quantization or with none."""

    sees_storage = True

    def infer(self, x: TensorType) -> TensorType:
        require(x.dtype.is_integer and x.dtype is not DType.INT4, f"it takes whole-byte integers, not {x.dtype}")
        return TensorType(x.dtype, x.shape)

    def quantized_output(self, inferred: TensorType, quantization: Quantization) -> TensorType:
        require(inferred.dtype is quantization.dtype, f"it cannot turn {inferred.dtype} into {quantization.dtype}")
        return inferred.quantized(quantization)

    def compute(self, x: Array) -> Array:
        return x
