"""Changes of type, and which quantized tensors TFLite's kernels take."""

from __future__ import annotations

import numpy as np

from pocketgraph.converter.formats.tflite.quantization import in_type, same_steps
from pocketgraph.converter.formats.tflite.writer.emitter import Emitter, Inexpressible, always, writes
from pocketgraph.schema import dims, integer, ops
from pocketgraph.schema.dims import Dim
from pocketgraph.schema.graph import Node, Value, constant
from pocketgraph.schema.types import DType, Quantization, TensorType


def is_activation(value: Value) -> bool:
    """Per tensor, in 8 bits or in 16 without a zero point."""
    if not integer.is_activation(value):
        return False
    return value.dtype.bits == 8 or (value.dtype is DType.INT16 and integer.quantization(value).symmetric)


def one_type(w: Emitter, node: Node) -> bool:
    """Whether all of the node's tensors are activations of one element type."""
    return all(is_activation(value) and value.dtype is node.output.dtype for value in node.inputs + node.outputs)


def one_scale(w: Emitter, node: Node) -> bool:
    """Whether the node moves integers that keep their meaning."""
    moved = node.inputs[node.op.moved_inputs] or node.inputs
    return is_activation(node.output) and all(value.quantization == node.output.quantization for value in moved)


def sums_fit(x: Value, count: Dim) -> bool:
    """Whether the kernels' int32 holds a sum of `count` elements. In 8 bits, only a count that must overflow fails."""
    least, most = dims.bounds(count)
    return most <= 1 << 16 if x.dtype.bits == 16 else least <= 1 << 23


@writes(ops.Cast, narrow=lambda w, node: node.inputs[0].quantization is None and node.output.quantization is None)
def cast(w: Emitter, op: ops.Cast, node: Node) -> Value:
    (x,) = node.inputs
    if DType.UINT64 in (x.dtype, op.dtype):
        raise Inexpressible("on uint64, where TFLite needs int64")
    if x.dtype is DType.FLOAT16 and (x.is_constant or op.dtype is not DType.FLOAT32):
        return w.cast(w.widened(x), op.dtype)
    if op.dtype is DType.FLOAT16 and x.dtype is not DType.FLOAT32:
        x = w.cast(x, DType.FLOAT32)
    if (source := w.uncast(x)) is not x:
        return w.cast(source, op.dtype)
    return x if x.dtype is op.dtype else w.builtin("CAST", [x], node.output.type)


@writes(ops.Reinterpret, narrow=always)
def reinterpret(w: Emitter, op: ops.Reinterpret, node: Node) -> Value:
    """CAST reads and writes the stored integers. Going by int32 keeps a delegate from taking it for a rescaling."""
    wide = w.builtin("CAST", node.inputs, TensorType(DType.INT32, node.output.shape))
    return w.builtin("CAST", [wide], node.output.type)


@writes(ops.Quantize, narrow=always)
def quantize(w: Emitter, op: ops.Quantize, node: Node) -> Value:
    (x,), wanted = node.inputs, integer.quantization(node.output)
    if not is_activation(node.output):
        raise Inexpressible("to anything but 8 bits or symmetric int16, with one scale")
    if (shorter := w.unwound(x)) is not x or x.quantization == wanted:
        return w.quantized(shorter, wanted)
    if w.for_micro and wanted.dtype is DType.UINT8 and not same_steps(x.quantization, wanted):
        return w.builtin("QUANTIZE", [w.quantized(x, in_type(wanted, DType.INT8))], node.output.type)
    direct = is_activation(x) and (x.dtype.bits == wanted.dtype.bits or wanted.dtype is DType.INT8)
    if direct and 2**-7 <= integer.quantization(x).scale / wanted.scale <= 2**7:  # The range of XNNPACK's kernel.
        return w.builtin("QUANTIZE", [x], node.output.type)
    real = w.widened(x)
    wraps = wanted.dtype is DType.INT16 or (w.for_micro and x not in w.inputs)
    if wraps and x.quantization is None:  # These kernels wrap huge numbers, such as a mask's or the logarithm of 0.
        low, high = wanted.dequantize(np.array(wanted.dtype.range)).tolist()
        real = w(ops.Clamp((low, high)), real)
    return w.builtin("QUANTIZE", [real], node.output.type)


@writes(ops.Dequantize, narrow=always)
def dequantize(w: Emitter, op: ops.Dequantize, node: Node) -> Value:
    """Several scales are applied by a MUL: tflite-micro's DEQUANTIZE reads only the first, and the GPU's takes one."""
    x = w.unwound(node.inputs[0])
    found = x.quantization
    if found is None and x.dtype is not DType.FLOAT16:
        return x
    if found is None:
        return w.builtin("DEQUANTIZE" if x.is_constant else "CAST", [x], x.type.real)
    if found.block_size and x.is_constant:
        return _dequantized_blocks(w, x, found)
    if is_activation(x) or x.dtype is DType.INT4:
        return w.builtin("DEQUANTIZE", [x], x.type.real)
    scales, zero_points = found.spread(x.type.static_shape if found.axis is not None else ())
    steps = w.builtin("CAST", [x], x.type.real)
    steps = steps if found.symmetric else w(ops.SUB, steps, constant(zero_points.astype(np.float32)))
    return w(ops.MUL, steps, constant(scales))


def _dequantized_blocks(w: Emitter, x: Value, found: Quantization) -> Value:
    """With each block as a row of its own, the scales are per channel."""
    assert found.axis is not None
    last = ops.Transpose((*(axis for axis in range(x.type.rank) if axis != found.axis), found.axis))
    elements, length = last.compute(x.elements), x.shape[found.axis]
    padded = np.pad(elements, [(0, 0)] * (x.type.rank - 1) + [(0, -int(length) % found.block_size)])
    by_row = Quantization(found.dtype, last.compute(found.scales).ravel(), last.compute(found.zero_points).ravel(), 0)
    rows = w.widened(constant(padded.reshape(-1, found.block_size), by_row, x.name))
    return w(last.inverse, w.slice(w.reshape(rows, dims.static(padded.shape)), x.type.rank - 1, 0, length))
