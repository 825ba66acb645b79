"""Ops that work on each element alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import groupby

from pocketgraph.converter.formats import formulas
from pocketgraph.converter.formats.formulas import Term
from pocketgraph.converter.formats.tflite import builtins
from pocketgraph.converter.formats.tflite.file import Activation
from pocketgraph.converter.formats.tflite.writer.activations import integer_function, integer_prelu
from pocketgraph.converter.formats.tflite.writer.emitter import Emitter, Inexpressible, always, writes
from pocketgraph.converter.formats.tflite.writer.storage import one_scale, one_type
from pocketgraph.schema import dims, integer, ops
from pocketgraph.schema.graph import Node, Value
from pocketgraph.schema.ops import BinaryKind, CompareKind, UnaryKind
from pocketgraph.schema.types import DType, TensorType

_BROADCAST_RANK = 4
"""The most axes that every kernel broadcasts over."""

_FUSING = BinaryKind.ADD, BinaryKind.SUB, BinaryKind.MUL, BinaryKind.DIV
_TAKE_INT64 = {BinaryKind(kind) for kind in ("add", "sub", "mul", "mod", "fmod", "maximum", "minimum")}


def fused(clamp: ops.Bounds) -> tuple[int, ops.Bounds]:
    """The activation that TFLite can fuse, and the clamp that is still to be applied after it."""
    return (builtins.ACTIVATIONS[clamp], ops.UNBOUNDED) if clamp in builtins.ACTIVATIONS else (Activation.NONE, clamp)


def _gelu(x: Term) -> Term:
    """With the normal distribution's tail from Abramowitz and Stegun's formula 7.1.26, which is within 1e-7."""
    size = x("abs").binary(BinaryKind.MINIMUM, 16)
    t = 1 / (size * (0.3275911 * math.sqrt(0.5)) + 1)
    series = ((((t * 1.061405429 - 1.453152027) * t + 1.421413741) * t - 0.284496736) * t + 0.254829592) * t
    return x.apply(ops.RELU) - size * series * (size * size * -0.5)("exp") * 0.5


_NOT_ON_MICRO: dict[UnaryKind, Callable[[Term], Term]] = {
    UnaryKind.GELU: _gelu,
    UnaryKind.SIGN: lambda x: x.choose(CompareKind.GREATER, 0, 1, x.choose(CompareKind.LESS, 0, -1, x)),
}


@writes(ops.Unary, narrow=always)
def unary(w: Emitter, op: ops.Unary, node: Node) -> Value:
    (x,) = node.inputs
    if x.is_narrow or node.output.quantization is not None:
        return integer_function(w, op, node) or w.in_float(node)[0]
    if x.dtype.is_integer:
        return formulas.ON_INTEGERS[op.kind](Term(w, x)).value
    if w.for_micro and op.kind in _NOT_ON_MICRO:
        return _NOT_ON_MICRO[op.kind](Term(w, x)).value
    if op.kind is UnaryKind.GELU_TANH and not w.for_micro:
        return w.builtin("GELU", [x], x.type, approximate=True)
    if op.kind in builtins.UNARY:
        return w.builtin(builtins.UNARY[op.kind], [x], x.type)
    if op.kind in formulas.ON_FLOATS:
        return formulas.ON_FLOATS[op.kind](Term(w, x)).value
    return w.in_parts(node)[0]


@writes(ops.Clamp, narrow=one_type)
def clamp(w: Emitter, op: ops.Clamp, node: Node) -> Value:
    (x,), found = node.inputs, node.output.quantization
    if w.for_micro and op != ops.RELU:  # tflite-micro's RELU6 does not rescale.
        x = w.quantized(x, found)
    if found is not None and x.quantization == found and integer.output_range(x, op.bounds) == x.dtype.range:
        return x
    code = builtins.CLAMPS.get(op.bounds)
    if code and x.type.real.dtype.is_float and x.dtype is not DType.INT16 and not (w.for_micro and op.bounds[0]):
        return w.builtin(code, [x], node.output.type)
    x, bounds = w.quantized(x, found), op.bounds
    limits = x.dtype.range if x.dtype.is_integer else ops.UNBOUNDED
    if found is not None:
        reached: Sequence[float] = integer.output_range(x, bounds)
    else:
        reached = bounds = min(max(bounds[0], limits[0]), limits[1]), max(min(bounds[1], limits[1]), limits[0])
    for side, kind in enumerate((BinaryKind.MAXIMUM, BinaryKind.MINIMUM)):
        if reached[side] != limits[side]:
            x = w(ops.Binary(kind), x, w.stored_scalar(bounds[side], x), quantization=found)
    return x


def _leaks_integers(w: Emitter, node: Node) -> bool:
    return one_type(w, node) and (node.output.dtype is DType.INT8 or (w.for_micro and node.output.dtype is DType.INT16))


@writes(ops.LeakyRelu, narrow=_leaks_integers)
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


def _binary_of_integers(w: Emitter, node: Node[ops.Binary]) -> bool:
    """The ranges are those of XNNPACK's kernels."""
    if not one_type(w, node):
        return False
    a, b, output = (float(integer.quantization(value).scale) for value in node.inputs + node.outputs)
    if node.op.kind in (BinaryKind.ADD, BinaryKind.SUB):
        return all(2**-10 <= scale / output < 2**8 for scale in (a, b))
    if node.op.kind is BinaryKind.MUL:
        return 2**-16 <= a * b / output < 2**8 or node.output.dtype is DType.INT16
    if node.op.kind is BinaryKind.PRELU:
        return w.for_micro and node.output.dtype is not DType.UINT8
    return node.op.kind in (BinaryKind.MAXIMUM, BinaryKind.MINIMUM) and one_scale(w, node)


@writes(ops.Binary, narrow=_binary_of_integers)
def binary(w: Emitter, op: ops.Binary, node: Node) -> Value:
    (a, b), type, kind = node.inputs, node.output.type, op.kind
    dtype, rest = type.real.dtype, op.clamp
    if dtype is DType.BOOL:
        return _broadcasting(w, builtins.LOGICAL.get(kind, "NOT_EQUAL"), [a, b], type)
    if kind in (BinaryKind.AND, BinaryKind.OR):
        raise Inexpressible("on integers, where TFLite needs bool")
    if dtype.is_integer and dtype is not DType.INT32 and not (dtype is DType.INT64 and kind in _TAKE_INT64):
        y = w.cast(w(ops.Binary(kind), w.narrowed(a), w.narrowed(b)), dtype)
    elif kind in _FUSING:
        activation, rest = fused(op.clamp) if dtype.is_float else (Activation.NONE, rest)
        general = {"pot_scale_int16": False} if type.dtype is DType.INT16 and kind is not BinaryKind.MUL else {}
        y = _broadcasting(w, builtins.BINARY[kind], [a, b], type, fused_activation_function=activation, **general)
    elif kind is BinaryKind.TRUNC_DIV and dtype.is_integer:
        y = _broadcasting(w, "DIV", [a, b], type, fused_activation_function=Activation.NONE)
    elif kind is BinaryKind.PRELU and dtype.is_float and _is_per_channel(a, b) and type.dtype is not DType.INT16:
        y = w.builtin("PRELU", [a, b], type)
    elif kind is BinaryKind.PRELU and type.quantization is not None:
        y = integer_prelu(w, a, b, type.quantization)
    elif kind is BinaryKind.ATAN2:
        y = w.builtin("ATAN2", [w(ops.Broadcast(type.shape), value) for value in (a, b)], type)
    elif kind in builtins.BINARY and kind is not BinaryKind.PRELU:
        y = _broadcasting(w, builtins.BINARY[kind], [a, b], type)
    else:
        y = formulas.BINARY[kind](Term(w, a), Term(w, b)).value
    return w(ops.Clamp(rest), y, quantization=y.quantization)


def _is_per_channel(x: Value, slope: Value) -> bool:
    return 0 < slope.type.rank <= x.type.rank <= 4 and dims.product(slope.shape) == slope.shape[-1] == x.shape[-1]


def _all_hidden(w: Emitter, largest: Value, bound: Value) -> Value | None:
    """`max(x) == -inf`, as attention asks of a mask. tflite-micro's maximum never goes below the least finite float."""
    node = w.producers.get(largest)
    if node is None or not bound.is_constant or bound.shape or bound.elements != -math.inf:
        return None
    match node.op:
        case ops.Reduce(ops.ReduceKind.MAX, axes, keep_dims):
            hidden = w(ops.Compare(CompareKind.EQUAL), node.inputs[0], bound)
            return w(ops.Reduce(ops.ReduceKind.MIN, axes, keep_dims), hidden)
    return None


@writes(ops.Compare)
def compare(w: Emitter, op: ops.Compare, node: Node) -> Value:
    inputs = node.inputs
    if w.for_micro and op.kind is CompareKind.EQUAL and (hidden := _all_hidden(w, *inputs)):
        return hidden
    if inputs[0].dtype is DType.UINT64:
        raise Inexpressible("on uint64, where TFLite needs int64")
    if inputs[0].dtype not in (DType.FLOAT32, DType.INT32, DType.INT64):
        inputs = tuple(w.cast(value, DType.INT64 if value.dtype.bits == 32 else DType.INT32) for value in inputs)
    return _broadcasting(w, op.kind.name, inputs, node.output.type)


@writes(ops.Where, narrow=one_scale)
def where(w: Emitter, op: ops.Where, node: Node) -> Value:
    condition, a, b = node.inputs
    if condition.is_constant and (condition.elements.all() or not condition.elements.any()):
        return w(ops.Broadcast(node.output.shape), a if condition.elements.all() else b)
    return _broadcasting(w, "SELECT_V2", node.inputs, node.output.type)
