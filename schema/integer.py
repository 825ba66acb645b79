"""The exact arithmetic of integer ops under `float32` rounding.

A backend gives these bits or declines the node, and takes its multipliers and tables from the functions here.
Every float32 step is rounded on its own, so a fused multiply-add gives other bits.

Quantized nodes without a kernel here mean "dequantize, compute in float32, quantize" (see `evaluate.py`). That is exact
for ops that only move data and for `evaluate.lookup_table`. For the rest, such as attention between int8 tensors,
backends may differ by the last step.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from pocketgraph.schema import ops
from pocketgraph.schema.graph import Node, Value
from pocketgraph.schema.integer_norm import LONGEST_ROW, NormScaling, norm_steps
from pocketgraph.schema.op import UNBOUNDED, Bounds
from pocketgraph.schema.ops.base import clamped
from pocketgraph.schema.ops.spatial import blend
from pocketgraph.schema.types import Array, DType, Quantization

Kernel: TypeAlias = Callable[..., Array | None]
"""`kernel(op, node, *stored inputs)` gives the stored output, or None if the node's types are not its case."""


SOFTMAX_BITS = 20
RESIZE_BITS = 11

BLOCK = 32
"""The inputs that share a scale in a dynamic layer whose weight is in blocks."""
_LEAST_BLOCK = np.float32(1e-30)


def is_activation(value: Value) -> bool:
    """Whether integer kernels can read or write it: quantized per tensor, in 8 or 16 bits."""
    return value.quantization is not None and value.quantization.per_tensor and value.dtype.bits in (8, 16)


def is_weight(value: Value) -> bool:
    """Whether integer kernels can multiply by it: at most 8 bits, with one scale or one for each output channel."""
    found = value.quantization
    return found is not None and value.dtype.bits <= 8 and found.axis in (None, 0) and not found.block_size


def is_block_weight(value: Value) -> bool:
    """Whether it is a matrix of int4, or of symmetric int8, with a compact scale for each `BLOCK` of a row."""
    found = value.quantization
    if found is None or not value.is_constant or not found.compact or (found.axis, found.block_size) != (1, BLOCK):
        return False
    is_narrow = value.dtype is DType.INT4 or (value.dtype is DType.INT8 and found.symmetric)
    return is_narrow and value.type.rank == 2 and value.shape[1] % BLOCK == 0


def is_integer_layer(node: Node) -> bool:
    """Whether a convolution or linear node accumulates in integers. Its output may be quantized or float32.

    An integer bias is added to the accumulator as it is stored, so its scale is the input's times the weight's.
    """
    x, weight, *bias = node.inputs
    return (
        is_activation(x)
        and is_weight(weight)
        and all(value.dtype in (DType.INT32, DType.INT64) for value in bias)
        and (node.output.quantization is None or is_activation(node.output))
    )


def quantization(value: Value) -> Quantization:
    assert value.quantization is not None, f"{value!r} is not quantized"
    return value.quantization


def centred(value: Value, stored: Array, dtype: type[np.number[Any]] = np.int64) -> Array:
    """The stored integers less their zero points."""
    return np.asarray(stored.astype(dtype) - quantization(value).spread(stored.shape)[1].astype(dtype))


def output_range(value: Value, clamp: Bounds = UNBOUNDED) -> tuple[int, int]:
    """The least and greatest integer that a node with this fused clamp may store in `value`."""
    low, high = quantization(value).quantize(clamp)
    return int(low), int(high)


def saturate(steps: Array, output: Value, clamp: Bounds = UNBOUNDED) -> Array:
    """Whole numbers of steps from zero, as stored in `output`."""
    stored = np.clip(steps + quantization(output).zero_point, *output_range(output, clamp))
    return np.asarray(stored).astype(output.dtype.numpy)


def requantize(accumulator: Array, multiplier: Array | np.float32, output: Value, clamp: Bounds = UNBOUNDED) -> Array:
    """`rint(float32(accumulator) * multiplier)`, with ties to even. A float output is left unrounded."""
    scaled = accumulator.astype(np.float32) * multiplier
    return clamped(scaled, clamp) if output.quantization is None else saturate(np.rint(scaled), output, clamp)


def product_multipliers(node: Node) -> Array:
    """For a convolution, linear, matmul or mul: the first two inputs' scales times each other, over the output's.

    There is one for each output channel, or one for all.
    """
    product: Array = quantization(node.inputs[0]).scales * quantization(node.inputs[1]).scales
    return product if node.output.quantization is None else product / node.output.quantization.scale


def average_multipliers(node: Node, counts: Array | int) -> Array:
    """What turns a sum of `counts` centred inputs into steps of the output. With 1, it is a requantization's."""
    divisor = quantization(node.output).scale * np.asarray(counts, np.float32)
    return np.asarray(quantization(node.inputs[0]).scale / divisor)


def accumulate(op: ops.Weighted, node: Node, x: Array, weight: Array, bias: Array | None = None) -> Array:
    """The int64 accumulators of an integer layer. float64 holds the sums exactly, and lets BLAS do them."""
    total = op.products(centred(node.inputs[0], x, np.float64), centred(node.inputs[1], weight, np.float64))
    return total.astype(np.int64) if bias is None else total.astype(np.int64) + bias


def quantize_dynamically(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """int8 elements, scales and zero points that span the range of `x` over `axes`, and zero."""
    low, high = x.min(axes, keepdims=True, initial=0), x.max(axes, keepdims=True, initial=0)
    scales = (high - low) / np.float32(255)
    scales = np.where(scales < np.finfo(np.float32).tiny, np.float32(1), scales)
    inverse = np.float32(1) / scales
    zero_points = -128 - np.rint(low * inverse)
    return np.clip(np.rint(x * inverse) + zero_points, -128, 127), scales, zero_points


def round_blocks(x: Array) -> Array:
    """The numbers that `x` stands for in symmetric int8, with a scale for each `BLOCK` of its last axis."""
    blocks = x.reshape(-1, BLOCK)
    largest = np.abs(blocks).max(1, keepdims=True)
    inverse = np.where(largest < _LEAST_BLOCK, 0, 127 / np.maximum(largest, _LEAST_BLOCK))
    return np.asarray(np.rint(blocks * inverse) * (largest / 127)).reshape(x.shape)


def _dynamic_layer(op: ops.Weighted, node: Node, x: Array, weight: Array, bias: Array | None) -> Array:
    """The integers are exact. The float32 steps after them may differ by rounding between backends."""
    if is_block_weight(node.inputs[1]):
        biases = [] if bias is None else [node.inputs[2].type.to_real(bias)]
        return op.compute(round_blocks(node.inputs[0].type.to_real(x)), node.inputs[1].type.to_real(weight), *biases)
    axes = (1, 2, 3) if isinstance(op, ops.Conv) else (-1,)
    stored, scales, zero_points = quantize_dynamically(node.inputs[0].type.to_real(x), axes)
    total = op.products((stored - zero_points).astype(np.float64), centred(node.inputs[1], weight, np.float64))
    real = total.astype(np.float32) * scales * quantization(node.inputs[1]).scales
    return clamped(real if bias is None else real + node.inputs[2].type.to_real(bias), op.clamp)


def _layer(op: ops.Weighted, node: Node, x: Array, weight: Array, bias: Array | None = None) -> Array | None:
    if op.dynamic:
        return _dynamic_layer(op, node, x, weight, bias)
    if not is_integer_layer(node):
        return None
    return requantize(accumulate(op, node, x, weight, bias), product_multipliers(node), node.output, op.clamp)


def _matmul(op: ops.Matmul, node: Node, a: Array, b: Array) -> Array | None:
    if not all(map(is_activation, node.inputs)) or not (node.output.quantization is None or is_activation(node.output)):
        return None
    total = op.compute(centred(node.inputs[0], a, np.float64), centred(node.inputs[1], b, np.float64))
    return requantize(total, product_multipliers(node), node.output)


def all_activations(node: Node) -> bool:
    return all(map(is_activation, node.inputs + node.outputs))


@dataclass(frozen=True)
class AddScaling:
    """A sum or difference is `(a * first + b * second + (1 << shift - 1)) >> shift`, of centred inputs.

    The multipliers are at most 2**21 in size, so 8-bit inputs need only int32.
    """

    first: int
    second: int
    shift: int


def add_scaling(node: Node) -> AddScaling:
    ratios = [float(quantization(value).scale / quantization(node.output).scale) for value in node.inputs]
    shift = min(max(21 - math.frexp(max(ratios))[1], 1), 30)
    first, second = (round(min(ratio * 2.0**shift, 2.0**21)) for ratio in ratios)
    return AddScaling(first, -second if node.op.name == ops.BinaryKind.SUB else second, shift)


def _binary(op: ops.Binary, node: Node, a: Array, b: Array) -> Array | None:
    if not all_activations(node) or op.kind not in (ops.BinaryKind.ADD, ops.BinaryKind.SUB, ops.BinaryKind.MUL):
        return None
    a, b = centred(node.inputs[0], a), centred(node.inputs[1], b)
    if op.kind is ops.BinaryKind.MUL:
        return requantize(np.asarray(a * b), product_multipliers(node)[0], node.output, op.clamp)
    scaling = add_scaling(node)
    total = a * scaling.first + b * scaling.second + (1 << scaling.shift - 1)
    return saturate(total >> scaling.shift, node.output, op.clamp)


def _quantize(op: ops.Quantize, node: Node, x: Array) -> Array | None:
    if not all_activations(node):
        return None
    return requantize(centred(node.inputs[0], x), average_multipliers(node, 1), node.output)


def _average_pool(op: ops.AveragePool, node: Node, x: Array) -> Array | None:
    if not all_activations(node):
        return None
    multipliers = average_multipliers(node, op.counts(*x.shape[1:3]))
    return requantize(op.sums(centred(node.inputs[0], x)), multipliers, node.output)


def _reduce(op: ops.Reduce, node: Node, x: Array) -> Array | None:
    if not all_activations(node) or op.kind not in (ops.ReduceKind.MEAN, ops.ReduceKind.SUM) or not x.size:
        return None
    count = math.prod(x.shape[axis] for axis in op.axes) if op.kind is ops.ReduceKind.MEAN else 1
    total = np.asarray(centred(node.inputs[0], x).sum(op.axes, keepdims=op.keep_dims))
    return requantize(total, average_multipliers(node, count), node.output)


def softmax_table(node: Node) -> tuple[Array, int]:
    """`powers` and `unit`, for a softmax in integers alone.

    With `p = powers[max(row) - x]`, an output is `(p * (unit // sum(p)) + 2**31) >> 32` steps, in int64.
    """
    distances = np.arange(1 << node.inputs[0].dtype.bits) * float(quantization(node.inputs[0]).scale)
    powers = np.rint(np.exp(-distances) * 2**SOFTMAX_BITS).astype(np.int32)
    return powers, round(min(2**32 / float(quantization(node.output).scale), 2.0**62))


def _softmax(op: ops.Softmax, node: Node, x: Array) -> Array | None:
    if not all_activations(node) or not x.size:
        return None
    table, unit = softmax_table(node)
    powers = table[x.max(op.axis, keepdims=True).astype(np.int32) - x].astype(np.int64)
    return saturate((powers * (unit // powers.sum(op.axis, keepdims=True)) + (1 << 31)) >> 32, node.output)


def suits_integer_norm(node: Node) -> bool:
    x, *parameters = node.inputs
    fits = isinstance(x.shape[-1], int) and 0 < x.shape[-1] <= LONGEST_ROW
    return fits and is_activation(x) and is_activation(node.output) and all(value.is_constant for value in parameters)


def is_integer_norm(node: Node) -> bool:
    return isinstance(node.op, ops.Norm) and node.op.integer and suits_integer_norm(node)


def norm_scaling(node: Node[ops.Norm]) -> NormScaling:
    x, weight, *bias = node.inputs
    scales = float(quantization(x).scale), float(quantization(node.output).scale)
    return NormScaling.of(node.op.epsilon, *scales, weight.real, bias[0].real if bias else np.zeros_like(weight.real))


def _norm(op: ops.Norm, node: Node[ops.Norm], x: Array, *parameters: Array) -> Array | None:
    if not is_integer_norm(node) or not x.size:
        return None
    steps = norm_steps(centred(node.inputs[0], x), isinstance(op, ops.LayerNorm), norm_scaling(node))
    return saturate(steps, node.output)


def resize_taps(op: ops.Resize, axis: int, length: int) -> tuple[Array, Array]:
    """`Resize.taps` for linear interpolation, with each pair of weights in integers that sum to `1 << RESIZE_BITS`."""
    pixels, weights = op.taps(axis, length)
    second = np.rint(weights[:, 1] * (1 << RESIZE_BITS)).astype(np.int64)
    return pixels, np.stack([(1 << RESIZE_BITS) - second, second], axis=1)


def _resize(op: ops.Resize, node: Node, x: Array) -> Array | None:
    """Both axes are blended exactly, and the result is rounded once, half up."""
    same = all_activations(node) and node.inputs[0].quantization == node.output.quantization
    if not same or op.interpolation is not ops.Interpolation.LINEAR:
        return None
    total = x.astype(np.int64)
    for axis in (2, 1):
        total = blend(total, axis, *resize_taps(op, axis - 1, x.shape[axis]))
    return ((total + (1 << 2 * RESIZE_BITS - 1)) >> 2 * RESIZE_BITS).astype(x.dtype)


KERNELS: dict[type[ops.Op], Kernel] = {
    ops.Conv: _layer,
    ops.ConvTranspose: _layer,
    ops.Linear: _layer,
    ops.Matmul: _matmul,
    ops.Binary: _binary,
    ops.Quantize: _quantize,
    ops.AveragePool: _average_pool,
    ops.Reduce: _reduce,
    ops.Softmax: _softmax,
    ops.LayerNorm: _norm,
    ops.RmsNorm: _norm,
    ops.Resize: _resize,
}
