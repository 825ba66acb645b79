"""Changes of a quantization that keep its numbers, which both the reader and the writer make."""

from pocketgraph.schema.types import DType, Quantization


def in_type(quantization: Quantization, dtype: DType) -> Quantization:
    """An 8-bit quantization as int8 or as uint8."""
    shift = dtype.range[0] - quantization.dtype.range[0]
    return Quantization(dtype, quantization.scales, quantization.zero_points + shift, quantization.axis)


def same_steps(a: Quantization | None, b: Quantization | None) -> bool:
    """Whether the two hold the same set of numbers."""
    if a is None or b is None or not a.per_tensor or a.dtype.bits != b.dtype.bits:
        return False
    return in_type(a, b.dtype) == b
