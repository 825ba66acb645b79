"""Ops that work on each element alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import groupby

from pocketgraph.converter.formats import formulas
from pocketgraph.converter.formats.tflite.file import CLAMPS, Activation
from pocketgraph.converter.formats.tflite.writer.emitter import Emitter, Inexpressible, writes
from pocketgraph.converter.formats.tflite.writer.storage import one_scale, one_type
from pocketgraph.schema import dims, integer, ops
from pocketgraph.schema.graph import Node, Value
from pocketgraph.schema.ops import BinaryKind, UnaryKind
from pocketgraph.schema.types import DType, Quantization, Rounding, TensorType

_BROADCAST_RANK = 4
"""The most axes that every kernel broadcasts over."""

_SAME_NAME = "ABS CEIL COS ELU EXP FLOOR GELU HARD_SWISH LOG NEG ROUND RSQRT SIGN SIN SQRT TANH"
_UNARY = {UnaryKind[code]: code for code in _SAME_NAME.split()} | {UnaryKind.SIGMOID: "LOGISTIC"}

_CLAMPS: dict[ops.Bounds, str] = {(0, math.inf): "RELU", (0, 6): "RELU6", (-1, 1): "RELU_N1_TO_1"}

_FUSING = {BinaryKind.ADD: "ADD", BinaryKind.SUB: "SUB", BinaryKind.MUL: "MUL", BinaryKind.DIV: "DIV"}
_BINARY = {
    BinaryKind.FLOOR_DIV: "FLOOR_DIV",
    BinaryKind.MOD: "FLOOR_MOD",
    BinaryKind.POW: "POW",
    BinaryKind.MAXIMUM: "MAXIMUM",
    BinaryKind.MINIMUM: "MINIMUM",
    BinaryKind.ATAN2: "ATAN2",
}
_LOGICAL = {BinaryKind.AND: "LOGICAL_AND", BinaryKind.OR: "LOGICAL_OR", BinaryKind.XOR: "NOT_EQUAL"}
_TAKE_INT64 = {BinaryKind(kind) for kind in ("add", "sub", "mul", "mod", "fmod", "maximum", "minimum")}

PROBABILITIES = {
    DType.INT8: Quantization(DType.INT8, 1 / 256, -128),
    DType.UINT8: Quantization(DType.UINT8, 1 / 256, 0),
    DType.INT16: Quantization(DType.INT16, 1 / 32768),
}
"""The only outputs that the integer LOGISTIC and SOFTMAX give."""
_TANGENTS = {DType.INT8: Quantization(DType.INT8, 1 / 128), DType.INT16: Quantization(DType.INT16, 1 / 32768)}


def fused(clamp: ops.Bounds) -> tuple[int, ops.Bounds]:
    """The activation that TFLite can fuse, and the clamp that is still to be applied after it."""
    for activation, bounds in CLAMPS.items():
        if bounds == clamp:
            return activation, ops.UNBOUNDED
    return Activation.NONE, clamp


def _unary_of_integers(w: Emitter, node: Node) -> bool:
    assert isinstance(node.op, ops.Unary)
    outputs = {UnaryKind.SIGMOID: PROBABILITIES, UnaryKind.TANH: _TANGENTS}.get(node.op.kind)
    if outputs is not None:
        return one_type(w, node) and node.output.quantization == outputs.get(node.output.dtype)
    # XNNPACK lacks the integer form, but a microcontroller needs it.
    wanted = node.op.kind is UnaryKind.HARD_SWISH and w.context.rounding is Rounding.FIXED
    return wanted and one_type(w, node) and node.output.dtype is DType.INT8


@writes(ops.Unary, narrow=_unary_of_integers)
def unary(w: Emitter, op: ops.Unary, node: Node) -> Value:
    (x,) = node.inputs
    if x.dtype is DType.BOOL:
        return w.builtin("LOGICAL_NOT", [x], x.type)
    if x.type.real.dtype.is_integer:
        return formulas.ON_INTEGERS[op.kind](formulas.Term(w, x)).value
    if op.kind is UnaryKind.GELU_TANH:
        return w.builtin("GELU", [x], x.type, approximate=True)
    if op.kind in _UNARY:
        return w.builtin(_UNARY[op.kind], [x], node.output.type)
    return op.decompose(w, x) or formulas.ON_FLOATS[op.kind](formulas.Term(w, x)).value


@writes(ops.Clamp, narrow=one_type)
def clamp(w: Emitter, op: ops.Clamp, node: Node) -> Value:
    (x,), found = node.inputs, node.output.quantization
    if w.context.rounding is Rounding.FIXED and op != ops.RELU:  # tflite-micro's RELU6 does not rescale.
        x = w.stored(x, found)
    if op.bounds in _CLAMPS and x.dtype in (DType.FLOAT32, DType.INT8, DType.UINT8) and x.type.real.dtype.is_float:
        return w.builtin(_CLAMPS[op.bounds], [x], node.output.type)
    x, bounds = w.stored(x, found), op.bounds
    limits = x.dtype.range if x.dtype.is_integer else ops.UNBOUNDED
    if found is not None:
        reached: Sequence[float] = integer.output_range(x, bounds)
    else:
        reached = bounds = min(max(bounds[0], limits[0]), limits[1]), max(min(bounds[1], limits[1]), limits[0])
    for side, kind in enumerate((BinaryKind.MAXIMUM, BinaryKind.MINIMUM)):
        if reached[side] != limits[side]:
            x = w(ops.Binary(kind), x, w.scalar(bounds[side], x), quantization=found)
    return x


@writes(ops.LeakyRelu, narrow=lambda w, node: one_type(w, node) and node.output.dtype is DType.INT8)
def leaky_relu(w: Emitter, op: ops.LeakyRelu, node: Node) -> Value:
    return w.builtin("LEAKY_RELU", node.inputs, node.output.type, alpha=op.slope)


def _broadcasting(w: Emitter, code: str, inputs: Sequence[Value], type: TensorType, **options: object) -> Value:
    """A builtin that broadcasts. Above its rank, neighbouring axes that broadcast alike are merged."""
    if type.rank <= _BROADCAST_RANK:
        return w.builtin(code, inputs, type, **options)
    shapes = [type.shape, *((1,) * (type.rank - value.type.rank) + value.shape for value in inputs)]
    axes = [sizes for sizes in zip(*shapes, strict=True) if sizes[0] != 1]
    runs = [list(run) for _, run in groupby(axes, key=lambda sizes: [size == 1 for size in sizes])]
    merged = [tuple(dims.product(sizes[i] for sizes in run) for run in runs) for i in range(len(shapes))]
    if len(runs) > _BROADCAST_RANK:
        inputs = [w(ops.Broadcast(type.shape), value) for value in inputs]
        merged = [(dims.product(type.shape),)] * len(shapes)
    flat = [w.reshape(value, shape) for value, shape in zip(inputs, merged[1:], strict=True)]
    return w.reshape(w.builtin(code, flat, type.with_shape(merged[0]), **options), type.shape)


def _binary_of_integers(w: Emitter, node: Node) -> bool:
    """The ranges are those of XNNPACK's kernels."""
    assert isinstance(node.op, ops.Binary)
    if not one_type(w, node):
        return False
    a, b, output = (float(integer.quantization(value).scale) for value in node.inputs + node.outputs)
    if node.op.kind in (BinaryKind.ADD, BinaryKind.SUB):
        return all(2**-10 <= scale / output < 2**8 for scale in (a, b))
    if node.op.kind is BinaryKind.MUL:
        return 2**-16 <= a * b / output < 2**8 or node.output.dtype is DType.INT16
    return node.op.kind in (BinaryKind.MAXIMUM, BinaryKind.MINIMUM) and one_scale(w, node)


@writes(ops.Binary, narrow=_binary_of_integers)
def binary(w: Emitter, op: ops.Binary, node: Node) -> Value:
    (a, b), type, kind = node.inputs, node.output.type, op.kind
    dtype, rest = type.real.dtype, op.clamp
    if dtype is DType.BOOL:
        return _broadcasting(w, _LOGICAL[kind], [a, b], type)
    if kind in (BinaryKind.AND, BinaryKind.OR):
        raise Inexpressible("on integers")
    if dtype.is_integer and dtype is not DType.INT32 and not (dtype is DType.INT64 and kind in _TAKE_INT64):
        y = w.cast(w(ops.Binary(kind), w.narrowed(a), w.narrowed(b)), dtype)
    elif kind in _FUSING:
        activation, rest = fused(op.clamp) if dtype.is_float else (Activation.NONE, rest)
        general = {"pot_scale_int16": False} if type.dtype is DType.INT16 and kind is not BinaryKind.MUL else {}
        y = _broadcasting(w, _FUSING[kind], [a, b], type, fused_activation_function=activation, **general)
    elif kind is BinaryKind.XOR:
        y = _broadcasting(w, "BITWISE_XOR", [a, b], type)
    elif kind is BinaryKind.TRUNC_DIV and dtype.is_integer:
        y = _broadcasting(w, "DIV", [a, b], type, fused_activation_function=Activation.NONE)
    elif kind is BinaryKind.PRELU and dtype.is_float and _is_per_channel(a, b):
        y = w.builtin("PRELU", [a, b], type)
    elif kind is BinaryKind.ATAN2:
        y = w.builtin("ATAN2", [w(ops.Broadcast(type.shape), value) for value in (a, b)], type)
    elif kind in _BINARY:
        y = _broadcasting(w, _BINARY[kind], [a, b], type)
    else:
        y = formulas.BINARY[kind](formulas.Term(w, a), formulas.Term(w, b)).value
    return w(ops.Clamp(rest), y, quantization=y.quantization)


def _is_per_channel(x: Value, slope: Value) -> bool:
    return 0 < slope.type.rank <= x.type.rank <= 4 and dims.product(slope.shape) == slope.shape[-1] == x.shape[-1]


@writes(ops.Compare)
def compare(w: Emitter, op: ops.Compare, node: Node) -> Value:
    inputs = node.inputs
    if inputs[0].dtype is DType.UINT64:
        raise Inexpressible("on uint64")
    if inputs[0].dtype not in (DType.FLOAT32, DType.INT32, DType.INT64):
        inputs = tuple(w.cast(value, DType.INT64 if value.dtype.bits == 32 else DType.INT32) for value in inputs)
    return _broadcasting(w, op.kind.name, inputs, node.output.type)


@writes(ops.Where, narrow=one_scale)
def where(w: Emitter, op: ops.Where, node: Node) -> Value:
    condition, a, b = node.inputs
    if condition.is_constant and (condition.elements.all() or not condition.elements.any()):
        return w(ops.Broadcast(node.output.shape), a if condition.elements.all() else b)
    return _broadcasting(w, "SELECT_V2", node.inputs, node.output.type)
