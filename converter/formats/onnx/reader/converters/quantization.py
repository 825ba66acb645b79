"""`QuantizeLinear` and `DequantizeLinear`.

ONNX keeps integers and scales in separate tensors; here a scale is part of a type. So `quantize` ends in a
`Reinterpret` to plain integers, and `dequantize` looks back through that to the quantized value, which our ops read as
floats. Unsigned types become signed ones, with the zero point moved. `pairs.py` then folds what is left.
Scales that are not constants, or that a type cannot hold, become arithmetic.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pocketgraph.converter.formats.onnx.reader.builder import OnnxBuilder
from pocketgraph.converter.formats.onnx.reader.table import Table
from pocketgraph.converter.formats.onnx.tables import DTYPES, FOUR_BIT, dtype_of
from pocketgraph.schema import dims, ops
from pocketgraph.schema.builder import axis_of
from pocketgraph.schema.errors import require
from pocketgraph.schema.graph import Value, constant
from pocketgraph.schema.types import Array, DType, Quantization

table = Table()

_SIGNED = {DType.UINT8: DType.INT8, DType.UINT16: DType.INT16}
_STORAGE = DType.INT8, DType.UINT8, DType.INT16, DType.UINT16
_MAX_LOOK_BACK = 32


def _signed(q: Quantization, four_bit: bool = False) -> tuple[Quantization, int]:
    """The same steps in a signed type, and what to add to each stored integer."""
    dtype = DType.INT4 if four_bit else _SIGNED.get(q.dtype, q.dtype)
    shift = dtype.range[0] if q.dtype in _SIGNED else 0
    return Quantization(dtype, q.scales, q.zero_points + shift, q.axis, q.block_size), shift


def _stated(
    x: Value, dtype: DType, scale: Value, zero: Value | None, axis: int, block_size: int
) -> Quantization | None:
    """The parameters as a tensor type holds them, if one can."""
    if not scale.is_constant or not (zero is None or zero.is_constant):
        return None
    scales, zero_points = scale.real, np.zeros((), np.int32) if zero is None else zero.real
    if not np.all(np.isfinite(scales) & (scales >= np.finfo(np.float32).tiny)):
        return None
    if scales.size == 1:
        return Quantization(dtype, scales.ravel(), zero_points.ravel())
    axis = axis_of(axis, x.type.rank)
    shape = (x.shape[axis],)
    if block_size > 0:
        shape = (*x.shape[:axis], dims.ceil_div(x.shape[axis], block_size), *x.shape[axis + 1 :])  # type: ignore[assignment]
    require(scales.shape == shape, f"its scales have shape {scales.shape}, not {shape}")
    return Quantization(dtype, scales, zero_points, axis, max(block_size, 0)) if x.is_constant else None


def _spread(b: OnnxBuilder, parameter: Value, x: Value, axis: int, block_size: int) -> Value:
    """Scales or zero points as floats that broadcast against `x`."""
    parameter = b.cast(parameter, DType.FLOAT32)
    if dims.product(parameter.shape) == 1:
        return b.reshape(parameter, ())
    axis = axis_of(axis, x.type.rank)
    if not block_size:
        return b.along(parameter, axis, x.type.rank)
    return b(ops.Gather(axis), parameter, b.binary("floor_div", b(ops.Arange(x.shape[axis])), block_size))


@table("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(
    b: OnnxBuilder,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    """The division is always in float32, and `saturate` concerns only 8-bit floats, which are refused."""
    dtype = zero.dtype if zero else dtype_of(output_dtype, DTYPES | FOUR_BIT) if output_dtype else DType.UINT8
    require(dtype in (*_STORAGE, DType.INT32), f"it cannot quantize to {dtype}")
    x, four_bit = b.cast(x, DType.FLOAT32), zero in b.four_bit or output_dtype in FOUR_BIT
    stated = _stated(x, dtype, scale, zero, axis, block_size)
    if stated is not None and dtype in _STORAGE and not (x.is_constant or four_bit):
        stored = b(ops.Quantize(), x, quantization=_signed(stated)[0])
        return b(ops.Reinterpret(), b(ops.Quantize(), stored, quantization=stated) if dtype in _SIGNED else stored)
    low, high = dtype.range if not four_bit else (0, 15) if dtype in _SIGNED else DType.INT4.range
    steps = b.unary("round", b.binary("div", x, _spread(b, scale, x, axis, block_size)))
    steps = b.plus(steps, zero and _spread(b, zero, x, axis, block_size))
    result = b.cast(b(ops.Clamp((float(low), float(min(high, (1 << 31) - 128)))), steps), dtype)
    if four_bit:
        b.four_bit.add(result)
    return result


@table("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(
    b: OnnxBuilder,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    """The result is float32 whichever float `output_dtype` names."""
    require(x.type.real.dtype.is_integer, f"it takes integers, not {x.type.real.dtype}")
    require(zero is None or zero.dtype is x.dtype, "its zero point has another type than its input")
    stated = _stated(x, x.dtype, scale, zero, axis, block_size)
    if stated is not None and (x.dtype in _STORAGE or (x.is_constant and x.dtype is DType.INT32)):
        return _typed(b, x, stated, {})
    centred = b.cast(x, DType.FLOAT32)
    if zero is not None:
        centred = b.binary("sub", centred, _spread(b, zero, x, axis, block_size))
    return b.times(centred, _spread(b, scale, x, axis, block_size))


def weight(elements: Array, stated: Quantization, four_bit: bool, name: str) -> Value:
    signed, shift = _signed(stated, four_bit)
    return constant((elements.astype(np.int32) + shift) if shift else elements, signed, name)


def _typed(b: OnnxBuilder, x: Value, stated: Quantization, done: dict[Value, Value], depth: int = 0) -> Value:
    """Plain integers as a quantized value. Ops that only moved them are done again on quantized values."""
    if x.is_constant:
        if (x, stated) not in b.weights:
            b.weights[x, stated] = weight(x.elements, stated, x in b.four_bit, x.name)
        return b.weights[x, stated]
    if x in done:
        return done[x]
    signed, maker = _signed(stated)[0], b.producers.get(x)
    if maker is not None and isinstance(maker.op, ops.Reinterpret) and maker.inputs[0].quantization == stated:
        result = b.producers[maker.inputs[0]].inputs[0] if stated != signed else maker.inputs[0]
    elif x in b.blends and depth < _MAX_LOOK_BACK:
        source, blend = b.blends[x]
        result = b(ops.Quantize(), blend(_typed(b, source, stated, done, depth + 1)), quantization=signed)
    elif maker is not None and (op := maker.op).moved_inputs != slice(0) and depth < _MAX_LOOK_BACK:
        inputs = list(maker.inputs)
        inputs[op.moved_inputs] = [_typed(b, value, stated, done, depth + 1) for value in inputs[op.moved_inputs]]
        if isinstance(op, ops.Pad):
            op = replace(op, value=float(stated.dequantize(np.asarray(op.value))))
        with b.named(maker.name):
            result = b(op, *inputs, quantization=signed)
    else:
        result = b(ops.Reinterpret(), x, quantization=stated)
        result = result if stated == signed else b(ops.Quantize(), result, quantization=signed)
    done[x] = result
    return result


@table("DynamicQuantizeLinear")
def dynamic_quantize(b: OnnxBuilder, x: Value) -> tuple[Value, Value, Value]:
    """On its own. Before an integer product, `patterns.py` has made it part of that."""
    axes = range(x.type.rank)
    low = b.binary("minimum", b.reduce("min", x, axes, keep_dims=False), 0)
    span = b.binary("sub", b(ops.RELU, b.reduce("max", x, axes, keep_dims=False)), low)
    scale = b.where(b.compare("greater", span, 0), b.binary("div", span, 255), 1)
    zero = quantize(b, b.unary("neg", low), scale)
    outputs = quantize(b, x, scale, zero), scale, zero
    b.dynamic[outputs] = x
    return outputs
