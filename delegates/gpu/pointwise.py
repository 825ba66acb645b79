"""Elementwise ops, and conversions between types."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import astuple, replace

import numpy as np

from pocketgraph.delegates.gpu.arguments import (
    OP,
    TYPES,
    AddScaling,
    Format,
    Walk,
    collapsed,
    reading,
    strides,
    writing,
)
from pocketgraph.delegates.gpu.lowering import (
    UNCHECKED,
    Constant,
    DeviceTensor,
    Fault,
    KernelName,
    Lowering,
    ceil_div,
    scratch,
    table,
)
from pocketgraph.schema import integer, ops
from pocketgraph.schema.errors import quoted
from pocketgraph.schema.evaluate import lookup_table
from pocketgraph.schema.graph import Node
from pocketgraph.schema.types import DType, TensorType

_COMMON = KernelName("elementwise", ("elementwise.cl",))
_RARE = replace(_COMMON, defines=("RARE",))
_PLAIN = replace(_COMMON, defines=("PLAIN",))
_RARE_OPS = ("pow", "log", "log1p", "expm1", "sin", "cos", "erf", "elu", "softplus", "gelu_tanh")


def is_plain(type: TensorType) -> bool:
    """Whether it holds integers or bools that stand for themselves."""
    return not type.real.dtype.is_float


def apply(
    lowering: Lowering,
    op: str,
    inputs: Sequence[DeviceTensor],
    y: DeviceTensor,
    y_format: Format | None = None,
    centred: bool = False,
    scaling: AddScaling | None = None,
    fault: Fault = UNCHECKED,
) -> DeviceTensor:
    """Launches `op` on real numbers, or on centred integers."""
    sizes, *views = collapsed(y.shape, *(strides(x.shape, y.shape) for x in inputs))
    absent = 3 - len(inputs)
    buffers = *(x.memory for x in inputs), *[None] * absent, y.memory
    if all(is_plain(x.type) for x in inputs):
        types = *(TYPES.index(x.type.dtype) for x in inputs), *[0] * absent, TYPES.index(y.type.dtype)
        lowering.launch(_PLAIN, y.type.size, OP[op], *buffers, *types, Walk(y.type.size, len(sizes), sizes, *views))
        return y
    formats = *(reading(x.type, centred) for x in inputs), *[Format()] * absent, y_format or writing(y.type)
    walk = Walk(ceil_div(sizes[0], 4) * math.prod(sizes[1:]), len(sizes), sizes, *views)
    kernel = _RARE if op in _RARE_OPS else _COMMON
    lowering.launch(kernel, walk.items, OP[op], *buffers, *formats, walk, scaling or AddScaling(), fault)
    return y


def converted(lowering: Lowering, x: DeviceTensor, like: TensorType) -> DeviceTensor:
    """The numbers of `x`, stored as `like` stores them."""
    type = like.with_shape(x.shape)
    return x if type == x.type else apply(lowering, "none", [x], scratch(type))


def number(value: float, dtype: DType = DType.FLOAT32) -> DeviceTensor:
    return DeviceTensor(table(np.asarray(value), dtype.numpy.type), TensorType(dtype, ()))


def uses_table(node: Node) -> bool:
    """Whether the node is a function of one quantized tensor, and so a lookup."""
    return isinstance(node.op, ops.Activation) and integer.is_activation(node.inputs[0])


def table_of(lowering: Lowering, node: Node) -> tuple[Constant, Format]:
    """The node's outputs in steps from zero, and the format that reads its input as positions among them."""
    outputs, found = lookup_table(node, lowering.rounding).astype(np.float32), node.output.quantization
    dtype = node.inputs[0].dtype
    return table(outputs - (found.zero_point if found else 0), np.float32), Format(TYPES.index(dtype), dtype.range[0])


def unary(lowering: Lowering, node: Node) -> None:
    x, y = lowering.read(node.inputs[0]), lowering.write(node.output)
    if uses_table(node):
        outputs, positions = table_of(lowering, node)
        walk = Walk(ceil_div(y.type.size, 4), 1, [y.type.size], [1])
        formats = positions, Format(), Format(), writing(y.type, factor=1)
        buffers = x.memory, outputs, None, y.memory
        lowering.launch(_COMMON, walk.items, OP["look_up"], *buffers, *formats, walk, AddScaling(), UNCHECKED)
    elif isinstance(node.op, ops.Clamp):
        apply(lowering, "none", [x], y, writing(y.type, node.op.bounds))
    elif isinstance(node.op, ops.LeakyRelu):
        apply(lowering, "prelu", [x, number(node.op.slope)], y)
    else:
        apply(lowering, node.op.name, [x], y)


def binary(lowering: Lowering, node: Node) -> None:
    inputs, y, clamp = [lowering.read(value) for value in node.inputs], lowering.write(node.output), node.op.clamp
    if integer.all_activations(node) and node.op.name in ("add", "sub"):
        scaling = AddScaling(*astuple(integer.add_scaling(node)))
        apply(lowering, "scaled_add", inputs, y, writing(y.type, clamp, 1), centred=True, scaling=scaling)
    elif integer.all_activations(node) and node.op.name == "mul":
        # A float32 product is the exact one rounded, as is the reference's integer product when it becomes a float.
        apply(lowering, "mul", inputs, y, writing(y.type, clamp, integer.product_multipliers(node)[0]), centred=True)
    else:
        apply(lowering, node.op.name, inputs, y, writing(y.type, clamp))


def compare_or_choose(lowering: Lowering, node: Node) -> None:
    apply(lowering, node.op.name, [lowering.read(value) for value in node.inputs], lowering.write(node.output))


def convert(lowering: Lowering, node: Node) -> None:
    """Quantize, dequantize or cast."""
    x, y = lowering.read(node.inputs[0]), lowering.write(node.output)
    if integer.all_activations(node):
        factor = float(integer.average_multipliers(node, 1))
        apply(lowering, "none", [x], y, writing(y.type, factor=factor), centred=True)
    elif y.type.quantization is not None:
        message = f"{node}: the tensor {quoted(node.inputs[0].name)} holds NaN, which {y.type.dtype} cannot"
        apply(lowering, "none", [x], y, fault=Fault(f"{message}; check the inputs"))
    elif y.type.dtype is DType.BOOL and not is_plain(x.type):
        apply(lowering, "not_equal", [x, number(0)], y)
    else:
        apply(lowering, "none", [x], y)
