"""Activation functions on quantized tensors.

XNNPACK runs most of them fastest in float32. A microcontroller has little memory and often no floating point, so for
tflite-micro they are made from the integer kernels that it has.
"""

import numpy as np

from pocketgraph.converter.formats.tflite import builtins
from pocketgraph.converter.formats.tflite.writer.emitter import Emitter
from pocketgraph.converter.formats.tflite.writer.storage import one_type
from pocketgraph.schema import integer, ops
from pocketgraph.schema.evaluate import lookup_table
from pocketgraph.schema.folding import Folding, FoldingBuilder
from pocketgraph.schema.graph import Node, Value, constant
from pocketgraph.schema.ops import BinaryKind, UnaryKind
from pocketgraph.schema.types import DType, Quantization, Rounding, TensorType

PROBABILITIES = {
    DType.INT8: Quantization(DType.INT8, 1 / 256, -128),
    DType.UINT8: Quantization(DType.UINT8, 1 / 256, 0),
    DType.INT16: Quantization(DType.INT16, 1 / 32768),
}
"""The only outputs that the integer LOGISTIC and SOFTMAX give."""
_TANGENTS = {DType.INT8: Quantization(DType.INT8, 1 / 128), DType.INT16: Quantization(DType.INT16, 1 / 32768)}
_OUTPUTS = {UnaryKind.SIGMOID: PROBABILITIES, UnaryKind.TANH: _TANGENTS}

_GATED = UnaryKind.SILU, UnaryKind.HARD_SIGMOID, UnaryKind.HARD_SWISH
_COARSE_SCALE = 8
"""From here on, tflite-micro's LOGISTIC and TANH take zero for a large negative number."""
_MOST_SWISH_GAIN = 128
"""HARD_SWISH takes no input whose scale is this many times the output's."""


def integer_function(w: Emitter, op: ops.Unary, node: Node) -> Value | None:
    """The node in integer builtins, or None if it is to be computed in float32."""
    (x,), output = node.inputs, node.output.quantization
    if output is None or not one_type(w, node):
        return None
    scale = integer.quantization(x).scale
    coarse = w.for_micro and x.dtype is DType.INT8 and scale >= _COARSE_SCALE
    if output == _OUTPUTS.get(op.kind, {}).get(x.dtype) and not coarse:
        return w.builtin(builtins.UNARY[op.kind], [x], node.output.type)
    if not w.for_micro or x.dtype is DType.UINT8:
        return None
    if x.dtype is DType.INT16:
        return _gated(w, op.kind, x, output) if op.kind in _GATED else None
    if op.kind is UnaryKind.HARD_SWISH and scale < _MOST_SWISH_GAIN * output.scale:
        return w.builtin("HARD_SWISH", [x], node.output.type)
    table = lookup_table(node, Rounding.FIXED)
    if op.kind in _GATED and 2**-7 < scale / output.scale < 2**7:  # Else ADD or MUL would leave their ranges.
        every_input = constant(np.arange(-128, 128), x.quantization)
        tried = _gated(FoldingBuilder(Folding(rounding=Rounding.FIXED)), op.kind, every_input, output)
        if np.abs(tried.elements.astype(int) - table).max() <= 1:
            return _gated(w, op.kind, x, output)
    return _looked_up(w, x, constant(table, output))


def _looked_up(w: Emitter, x: Value, table: Value) -> Value:
    """Exact for any function, but its int32 positions take eight times the memory of `x` while it runs."""
    stored = w.builtin("CAST", [x], TensorType(DType.INT32, x.shape))
    positions = w.plus(stored, 128)
    return w.builtin("GATHER", [table, positions], table.type.with_shape(x.shape), axis=0)


def _number(number: float, like: Value) -> Value:
    """A positive constant, stored exactly in the element type of `like`."""
    steps = 1 << like.dtype.bits - 2
    return constant(steps, Quantization(like.dtype, number / steps))


def _gated(w: FoldingBuilder, kind: UnaryKind, x: Value, output: Quantization) -> Value:
    """In the builtins that TFLite's own converter writes, and that the compilers of small NPUs take."""
    if kind is not UnaryKind.HARD_SIGMOID:
        gate = ops.Unary(UnaryKind.SIGMOID if kind is UnaryKind.SILU else UnaryKind.HARD_SIGMOID)
        return w(ops.MUL, x, w(gate, x, quantization=PROBABILITIES[x.dtype]), quantization=output)
    sixfold = Quantization(x.dtype, 6 * output.scale, output.zero_point)
    shifted = w(ops.Binary(BinaryKind.ADD, ops.RELU6.bounds), x, _number(3, x), quantization=sixfold)
    return w(ops.MUL, shifted, _number(1 / 6, x), quantization=output)


def integer_prelu(w: Emitter, x: Value, slope: Value, output: Quantization) -> Value:
    """Where PRELU does not serve. One of the two terms is always zero, so each fits the output's range."""
    below = w(ops.MUL, w(ops.Clamp((-np.inf, 0.0)), x, quantization=x.quantization), slope, quantization=output)
    return w(ops.ADD, w(ops.RELU, x, quantization=x.quantization), below, quantization=output)
