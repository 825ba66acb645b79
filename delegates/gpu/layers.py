"""Convolution, linear, matmul and attention, with the activation or residual sum that follows fused in."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace

import numpy as np

from pocketgraph.delegates.gpu import images, moves, pointwise, rows
from pocketgraph.delegates.gpu.arguments import (
    OP,
    TYPES,
    AddScaling,
    Epilogue,
    Format,
    Product,
    Slide,
    reading,
    writing,
)
from pocketgraph.delegates.gpu.lowering import (
    Argument,
    Constant,
    DeviceTensor,
    KernelName,
    Lowering,
    ceil_div,
    scratch,
    table,
)
from pocketgraph.schema import integer, ops
from pocketgraph.schema.graph import Node, Value
from pocketgraph.schema.types import Array, DType, TensorType

_C_TYPES = {
    DType.FLOAT32: "float",
    DType.FLOAT16: "half",
    DType.INT8: "char",
    DType.UINT8: "uchar",
    DType.INT16: "short",
    DType.INT32: "int",
    DType.INT64: "long",
}
_FUSED_ACTIVATIONS = ("hard_sigmoid", "hard_swish", "sigmoid", "silu", "gelu")
_PACK = KernelName("pack", ("pack.cl",))
_TILE_PIXELS, _BLOCK, _QUAD, _BAND = 4, 8, 4, 8
_HALF_MAX = 65504.0


@dataclass(frozen=True)
class _Operands:
    """What a layer's kernel multiplies, and what it does to the sums. Arrays for each channel are padded already."""

    x: DeviceTensor
    weights: Argument
    weight_type: DType
    sum_type: DType = DType.FLOAT32
    biases: Argument = None
    scales: Argument = None
    offsets: Argument = None
    image_scales: Argument = None

    @property
    def zero(self) -> int:
        return self.x.type.quantization.zero_point if self.x.type.quantization else 0

    def kernel(self, name: str) -> KernelName:
        types = {"INPUT": self.x.type.dtype, "WEIGHT": self.weight_type, "SUM": self.sum_type}
        defines = [f"{role} {_C_TYPES[dtype]}" for role, dtype in types.items()]
        return KernelName(name, ("layer.cl", f"{name}.cl"), (*defines, *["INTEGER"] * self.sum_type.is_integer))


@dataclass(frozen=True)
class _Output:
    """Where a layer's kernel writes, its epilogue, and the residual or table that the epilogue reads."""

    y: DeviceTensor
    epilogue: Epilogue
    other: Argument = None

    def arguments(self, operands: _Operands) -> tuple[Argument, ...]:
        epilogue = replace(self.epilogue, dynamic=operands.image_scales is not None)
        return operands.scales, operands.offsets, operands.image_scales, self.other, self.y.memory, epilogue


def layer(lowering: Lowering, node: Node[ops.Weighted]) -> None:
    op = node.op
    outputs, *_, depth = node.inputs[1].type.static_shape
    groups, pixels = op.groups, node.output.type.size // outputs
    slides = images.slides(node)
    if depth == 1 and outputs == groups > 1:
        operands = _operands(lowering, node, "depthwise", lambda array: np.moveaxis(_padded(array, 0, _QUAD), 0, -1))
        items = ceil_div(pixels, _TILE_PIXELS) * ceil_div(outputs, _QUAD)
        buffers = operands.x.memory, operands.weights, operands.biases
        output = _output(lowering, node).arguments(operands)
        lowering.launch(operands.kernel("depthwise"), items, *buffers, pixels, outputs, operands.zero, *slides, *output)
        return

    def in_blocks(array: Array) -> Array:
        grouped = _padded(array.reshape(groups, outputs // groups, -1), 1, _BLOCK)
        return grouped.reshape(-1, _BLOCK, grouped.shape[2]).transpose(0, 2, 1)

    operands = _operands(lowering, node, f"{groups} groups", in_blocks)
    sizes = pixels, groups, depth, outputs // groups, depth * groups, depth, outputs, outputs // groups
    _multiply(lowering, operands, sizes, slides, _output(lowering, node))


def matmul(lowering: Lowering, node: Node[ops.Matmul]) -> None:
    a, b = map(lowering.read, node.inputs)
    multiplier = integer.product_multipliers(node)[0] if all(map(integer.is_activation, node.inputs)) else None
    _matrices(lowering, a, b, node.op.transpose_b, _output(lowering, node), multiplier)


def attention(lowering: Lowering, node: Node[ops.Attention]) -> None:
    query, key, value, *mask = map(lowering.read, node.inputs)
    scores = scratch(TensorType(DType.FLOAT32, (*query.shape[:3], key.shape[2])))
    _matrices(lowering, query, key, True, _Output(scores, Epilogue(writing(scores.type, factor=node.op.scale))))
    if mask:
        scores = pointwise.apply(lowering, "add", [scores, *mask], scratch(scores.type))
    weights, y = rows.attention_weights(lowering, scores, node.op.causal), lowering.write(node.output)
    _matrices(lowering, weights, value, False, _Output(y, Epilogue(writing(y.type))))


def _matrices(
    lowering: Lowering,
    a: DeviceTensor,
    b: DeviceTensor,
    transpose_b: bool,
    output: _Output,
    multiplier: float | None = None,
) -> None:
    """A product of floats; or, given the `multiplier` that scales their sums, of integers."""
    *batch, height, width = output.y.shape
    depth, groups = a.shape[-1], math.prod(batch)
    if multiplier is None:
        a = pointwise.converted(lowering, a, a.type.real)
    if math.prod(b.shape[:-2]) == 1:
        height, groups = height * groups, 1
    else:
        a, b = (moves.broadcast_to(lowering, x, (*batch, *x.shape[-2:])) for x in (a, b))
    padded = groups * ceil_div(width, _BLOCK) * _BLOCK
    packed = scratch(TensorType(DType.FLOAT32 if multiplier is None else DType.INT16, (padded * depth,)))
    formats = reading(b.type, centred=multiplier is not None), Format(TYPES.index(packed.type.dtype))
    quads = padded * depth // _QUAD
    lowering.launch(_PACK, quads, b.memory, packed.memory, *formats, quads, depth, width, transpose_b)

    operands = _Operands(a, packed.memory, packed.type.dtype)
    if multiplier is not None:
        scales, offsets = table(np.full(padded, multiplier), np.float32), table(np.zeros(padded), np.float32)
        operands = replace(operands, sum_type=_sum_type(a, depth * 255), scales=scales, offsets=offsets)
    sizes = height, groups, depth, width, depth, height * depth, width, height * width
    _multiply(lowering, operands, sizes, [Slide(), Slide()], output)


def _multiply(
    lowering: Lowering, operands: _Operands, sizes: tuple[int, ...], slides: list[Slide], output: _Output
) -> None:
    """`sizes` are the fields of `Product` up to its zero point."""
    pixels, groups, depth, outputs, x_pixel, x_group, y_pixel, y_group = sizes
    tiles = ceil_div(pixels, _TILE_PIXELS)
    band = min(tiles, _BAND)
    product = Product(pixels, groups, depth, outputs, x_pixel, x_group, y_pixel, y_group, operands.zero, band)
    items = ceil_div(tiles, band) * band * groups * ceil_div(outputs, _BLOCK)
    buffers = operands.x.memory, operands.weights, operands.biases
    lowering.launch(operands.kernel("convolution"), items, *buffers, product, *slides, *output.arguments(operands))


def _operands(lowering: Lowering, node: Node, layout: str, arrange: Callable[[Array], Array]) -> _Operands:
    """`arrange` lays out any array whose first axis is the output channels, and `layout` names what it does."""
    x, weight, bias = lowering.read(node.inputs[0]), node.inputs[1], node.inputs[2] if node.inputs[2:] else None
    outputs = weight.type.static_shape[0]

    def weights(dtype: DType, numbers: Callable[[], Array]) -> Constant:
        return Constant(lambda: arrange(numbers().astype(dtype.numpy, copy=False)), weight, (layout, dtype))

    def channels(numbers: Array | float, dtype: DType = DType.FLOAT32) -> Constant:
        return table(arrange(np.broadcast_to(numbers, outputs)), dtype.numpy.type)

    if not node.op.dynamic and not integer.is_integer_layer(node):
        x = x if x.type.dtype.is_float else pointwise.converted(lowering, x, x.type.real)
        dtype = DType.FLOAT16 if weight.dtype is DType.FLOAT16 else DType.FLOAT32
        return _Operands(x, weights(dtype, lambda: weight.real), dtype, biases=channels(bias.real if bias else 0))

    found = integer.quantization(weight)
    dtype = DType.INT8 if found.symmetric and weight.dtype is not DType.UINT8 else DType.INT16
    packed = weights(dtype, lambda: integer.centred(weight, weight.elements, np.int16))
    reach = weight.type.size // outputs * (128 if dtype is DType.INT8 else 255)
    if node.op.dynamic:
        length = x.shape[-1] if isinstance(node.op, ops.Linear) else math.prod(x.shape[1:])
        x, image_scales = rows.quantized_rows(lowering, x, length)
        sum_type = DType.INT32 if 255 * reach < 1 << 31 else DType.INT64
        factors = channels(found.scales), channels(bias.real if bias else 0)
        return _Operands(x, packed, dtype, sum_type, channels(0, sum_type), *factors, image_scales.memory)
    biases = bias.elements.astype(np.int64) if bias else np.zeros(1, np.int64)
    sum_type = _sum_type(x, reach, int(np.abs(biases).max()))
    factors = channels(integer.product_multipliers(node)), channels(0)
    return _Operands(x, packed, dtype, sum_type, channels(biases, sum_type), *factors)


def _sum_type(x: DeviceTensor, reach: int, bias: int = 0) -> DType:
    """32 bits where they cannot overflow. `reach` bounds the summed sizes of the weights of one output."""
    return DType.INT32 if (reach << x.type.dtype.bits) + bias < 1 << 31 else DType.INT64


def _output(lowering: Lowering, node: Node) -> _Output:
    """Where the layer's output goes, through the next node if the epilogue can do that one's work."""
    clamp = node.op.clamp
    own = writing(node.output.type, clamp, factor=1)
    follower = lowering.graph.sole_consumer(node.output)
    if follower is not None and (fusion := _fusion(lowering, node.output, follower)) is not None:
        lowering.steps[-1].nodes.append(follower)
        return replace(fusion, epilogue=replace(fusion.epilogue, layer=own))
    type = node.output.type
    if node.inputs[1].dtype is DType.FLOAT16 and _fits_half(lowering, node.output, clamp):
        type = TensorType(DType.FLOAT16, type.shape)
    return _Output(lowering.write(node.output, type), Epilogue(writing(type, clamp, factor=1)))


def _fusion(lowering: Lowering, value: Value, node: Node) -> _Output | None:
    floats = all(each.type.real == each.type for each in node.inputs + node.outputs)
    if floats and node.op.name in _FUSED_ACTIVATIONS:
        return _Output(lowering.write(node.output), Epilogue(writing(node.output.type), OP[node.op.name]))
    if pointwise.uses_table(node):
        outputs, positions = pointwise.table_of(lowering, node)
        epilogue = Epilogue(writing(node.output.type, factor=1), OP["look_up"], other=positions)
        return _Output(lowering.write(node.output), epilogue, outputs)

    bytewise = integer.all_activations(node) and all(each.dtype.bits == 8 for each in node.inputs)
    if node.op.name != "add" or not (floats or bytewise):
        return None
    first = node.inputs[0] is value
    other = node.inputs[first]
    if other not in lowering.tensors or other.shape != value.shape:  # It is computed later, or it broadcasts.
        return None
    scaling, residual = AddScaling(), lowering.read(other)
    if bytewise:
        scaling = AddScaling(*astuple(integer.add_scaling(node)))
        scaling = scaling if first else replace(scaling, first=scaling.second, second=scaling.first)
    y_format = writing(node.output.type, node.op.clamp, factor=1)
    epilogue = Epilogue(y_format, OP["add"], other=reading(residual.type, centred=True), sum=scaling)
    return _Output(lowering.write(node.output), epilogue, residual.memory)


def _fits_half(lowering: Lowering, value: Value, clamp: ops.Bounds) -> bool:
    """Whether an fp16 model's tensor can be kept in half the bytes, with no chance of overflow."""
    return value.quantization is None and max(map(abs, clamp)) <= _HALF_MAX and value not in lowering.graph.outputs


def _padded(array: Array, axis: int, multiple: int) -> Array:
    return np.pad(array, [(0, -size % multiple * (i == axis)) for i, size in enumerate(array.shape)])
