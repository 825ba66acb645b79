"""The exact arithmetic of integer ops under `fixed` rounding: tflite-micro's, which needs no floating point to run.

A backend gives these bits or declines the node, and takes its multipliers and tables from the functions here.
Ops without a kernel here use those of `integer.py`, and elementwise ops of one input are `evaluate.lookup_table`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from pocketgraph.schema import integer, ops
from pocketgraph.schema.graph import Node, Value
from pocketgraph.schema.integer import Kernel, all_activations, centred, quantization, saturate
from pocketgraph.schema.types import Array, DType, Quantization

_ONE = 1 << 31
"""In the 32-bit fractions below. They stop one step short of it."""

PROBABILITIES = Quantization(DType.INT8, 1 / 256, -128)
_SUM_BITS = 12
"""A softmax adds its powers with this many bits before the point, which limits the length of a row."""


def high_product(a: ArrayLike, b: ArrayLike) -> Array:
    """`a * b / 2**31` with ties upwards: Arm's SQRDMULH."""
    return np.asarray((np.asarray(a, np.int64) * np.asarray(b, np.int64) + (1 << 30)) >> 31)


def rounding_shift(x: Array, bits: Array | int) -> Array:
    """`x / 2**bits` with ties away from zero."""
    return np.asarray(np.sign(x) * ((np.abs(x) + ((1 << bits) >> 1)) >> bits))


def _saturating_shift(x: Array, bits: Array | int) -> Array:
    return np.asarray(np.clip(np.clip(x, -_ONE, _ONE - 1) << bits, -_ONE, _ONE - 1))


@dataclass(frozen=True, eq=False)
class Multiplier:
    """Stands for `significand * 2**(shift - 31)`, with `0 <= significand < 2**31` and `-31 <= shift <= 30`.

    Both are int64 arrays of one shape: one entry, or one for each channel or output position.
    """

    significand: Array
    shift: Array

    @staticmethod
    def of(real: ArrayLike) -> Multiplier:
        fraction, exponent = np.frexp(np.minimum(np.asarray(real, np.float64), 2.0**30 - 1))
        significand = np.floor(fraction * _ONE + 0.5).astype(np.int64)
        carry = (significand == _ONE).astype(np.int64)
        shift = exponent + carry
        return Multiplier(np.where(shift < -31, 0, significand >> carry), np.where(shift < -31, 0, shift))

    def scale(self, x: Array) -> Array:
        """For int32 `x`: a saturating shift to the left, `high_product`, then a `rounding_shift`."""
        raised = _saturating_shift(x, np.maximum(self.shift, 0))
        return rounding_shift(high_product(raised, self.significand), np.maximum(-self.shift, 0))

    @property
    def short(self) -> Array:
        """The significand rounded to 15 bits."""
        return np.asarray(np.minimum((self.significand + (1 << 15)) >> 16, 0x7FFF))

    def scale_wide(self, x: Array) -> Array:
        """For `x` of up to 48 bits: its product with `short` is rounded once, with ties upwards."""
        bits = np.maximum(15 - self.shift, 1)
        return np.asarray((x * self.short + (1 << bits - 1)) >> bits)


def _scale(value: Value) -> float:
    return float(quantization(value).scale)


def product_multiplier(node: Node) -> Multiplier:
    """For a convolution, linear, matmul or mul: one for each output channel, or one for all."""
    first, second = (quantization(value) for value in node.inputs[:2])
    # tflite-micro multiplies the two scales in float32 for these, and in float64 for the rest.
    single = isinstance(node.op, ops.Linear | ops.Matmul) and second.scales.size == 1
    product = first.scales * (second.scales if single else second.scales.astype(np.float64))
    return Multiplier.of(product.astype(np.float64) / _scale(node.output))


def is_wide(node: Node) -> bool:
    """Whether a layer or matmul scales with `scale_wide`: its input has 16 bits, and it has no int32 bias."""
    return node.inputs[0].dtype.bits == 16 and all(bias.dtype is DType.INT64 for bias in node.inputs[2:])


def _scaled_sums(node: Node, sums: Array, clamp: ops.Bounds = ops.UNBOUNDED) -> Array:
    multiplier = product_multiplier(node)
    return saturate(multiplier.scale_wide(sums) if is_wide(node) else multiplier.scale(sums), node.output, clamp)


def _layer(op: ops.Weighted, node: Node, x: Array, weight: Array, bias: Array | None = None) -> Array | None:
    if node.output.quantization is None or not integer.is_integer_layer(node):
        return None
    return _scaled_sums(node, integer.accumulate(op, node, x, weight, bias), op.clamp)


def _matmul(op: ops.Matmul, node: Node, a: Array, b: Array) -> Array | None:
    if not all_activations(node):
        return None
    sums = op.compute(centred(node.inputs[0], a, np.float64), centred(node.inputs[1], b, np.float64))
    return _scaled_sums(node, sums.astype(np.int64))


@dataclass(frozen=True)
class AddScaling:
    """A sum is `output.scale(first.scale(a << headroom) + second.scale(b << headroom))`, of centred inputs.

    A difference subtracts the second term.
    """

    headroom: int
    first: Multiplier
    second: Multiplier
    output: Multiplier


def add_scaling(node: Node) -> AddScaling:
    headroom = 15 if any(value.dtype.bits == 16 for value in node.inputs) else 20
    a, b = map(_scale, node.inputs)
    common = 2 * max(a, b)
    ratios = a / common, b / common, common / (2**headroom * _scale(node.output))
    return AddScaling(headroom, *map(Multiplier.of, ratios))


def _binary(op: ops.Binary, node: Node, a: Array, b: Array) -> Array | None:
    if not all_activations(node) or op.kind not in (ops.BinaryKind.ADD, ops.BinaryKind.SUB, ops.BinaryKind.MUL):
        return None
    a, b = centred(node.inputs[0], a), centred(node.inputs[1], b)
    if op.kind is ops.BinaryKind.MUL:
        steps = product_multiplier(node).scale(a * b)
        return saturate(steps.reshape(np.broadcast_shapes(a.shape, b.shape)), node.output, op.clamp)
    scaling = add_scaling(node)
    a, b = scaling.first.scale(a << scaling.headroom), scaling.second.scale(b << scaling.headroom)
    return saturate(scaling.output.scale(a - b if op.kind is ops.BinaryKind.SUB else a + b), node.output, op.clamp)


def average_multiplier(node: Node, counts: Array | int = 1) -> Multiplier:
    """What turns a sum of `counts` centred inputs into steps of the output. With 1, it is a requantization's."""
    ratio, counts = Multiplier.of(_scale(node.inputs[0]) / _scale(node.output)), np.asarray(counts, np.int64)
    extra = np.minimum(np.frexp(counts)[1] - 1, 31 + ratio.shift)
    return Multiplier((ratio.significand << extra) // counts, ratio.shift - extra)


def _rescale(op: ops.Quantize | ops.Clamp, node: Node, x: Array) -> Array | None:
    if not all_activations(node):
        return None
    return saturate(average_multiplier(node).scale(centred(node.inputs[0], x)), node.output, op.output_bounds)


def _leaky_relu(op: ops.LeakyRelu, node: Node, x: Array) -> Array | None:
    if not all_activations(node) or op.slope < 0:
        return None
    steps, source, target = centred(node.inputs[0], x), quantization(node.inputs[0]), quantization(node.output)
    ratios = np.where(steps < 0, source.scale * np.float32(op.slope), source.scale) / target.scale
    return saturate(Multiplier.of(ratios).scale(steps), node.output)


def _short_product(x: Array, multiplier: Multiplier) -> Array:
    return np.asarray((x * multiplier.short + (1 << 14)) >> 15)


def _unary(op: ops.Unary, node: Node, x: Array) -> Array | None:
    """An 8-bit hard swish works in 16-bit fractions. tflite-micro's other functions are close enough to exact."""
    if op.kind is not ops.UnaryKind.HARD_SWISH or not all_activations(node) or x.itemsize != 1:
        return None
    fine = quantization(node.inputs[0]).scale / np.float32(128)
    to_output, to_gate = (
        Multiplier.of(fine / quantization(node.output).scale),
        Multiplier.of(fine / np.float32(3 / 32768)),
    )
    if to_output.shift > 0:
        return None
    steps, shift, ends = centred(node.inputs[0], x) << 7, int(to_gate.shift), DType.INT16.range
    gate = _short_product(np.clip(steps << max(shift - 1, 0), *ends), to_gate)
    gate = np.clip(gate << 1, *ends) if shift > 0 else rounding_shift(gate, -shift)
    product = ((gate + (1 << 15)) >> 1) * _short_product(steps, to_output)
    return saturate(rounding_shift(np.sign(product) * (np.abs(product) >> 15), -to_output.shift), node.output)


def _average_pool(op: ops.AveragePool, node: Node, x: Array) -> Array | None:
    """Within one quantization it divides the sum of the stored integers, with ties away from the integer 0."""
    if not all_activations(node):
        return None
    sums, counts = op.sums(centred(node.inputs[0], x)), op.counts(*x.shape[1:3])
    if node.inputs[0].quantization != node.output.quantization:
        return saturate(average_multiplier(node, counts).scale(sums), node.output)
    stored = sums + counts * quantization(node.output).zero_point
    return np.asarray(np.sign(stored) * ((np.abs(stored) + counts // 2) // counts), x.dtype)


def _reduce(op: ops.Reduce, node: Node, x: Array) -> Array | None:
    if not all_activations(node) or op.kind not in (ops.ReduceKind.MEAN, ops.ReduceKind.SUM) or not x.size:
        return None
    count = math.prod(x.shape[axis] for axis in op.axes) if op.kind is ops.ReduceKind.MEAN else 1
    sums = np.asarray(centred(node.inputs[0], x).sum(op.axes, keepdims=op.keep_dims))
    return saturate(average_multiplier(node, count).scale(sums), node.output)


def _fraction(real: float) -> int:
    return round(real * _ONE)


def _exp(x: Array) -> Array:
    """Of `x <= 0` with 26 bits after the point, as a fraction.

    A Taylor series about -1/8 covers the last quarter, and each bit of the whole quarters brings a factor.
    """
    within = (x & (1 << 24) - 1) - (1 << 24)
    quarters, t = (within - x) >> 24, (within << 5) + _fraction(1 / 8)
    square = high_product(t, t)
    higher = rounding_shift(high_product(square, square), 2) + high_product(square, t)
    series = t + rounding_shift(high_product(higher, _fraction(1 / 3)) + square, 1)
    power = _fraction(math.exp(-1 / 8)) + high_product(series, _fraction(math.exp(-1 / 8)))
    for bit in range(7):
        power = np.where(quarters >> bit & 1, high_product(power, _fraction(math.exp(-(2**bit) / 4))), power)
    return np.where(x == 0, _ONE - 1, power)


def _reciprocal(half: Array) -> Array:
    """`1 / (2 * half)` of a fraction from 1/2 to 1, by three steps of Newton's method with 29 bits after the point."""
    estimate = _fraction(48 / 17 / 4) + high_product(half, _fraction(-32 / 17 / 4))
    for _ in range(3):
        estimate = estimate + (high_product(estimate, (1 << 29) - high_product(half, estimate)) << 2)
    return _saturating_shift(estimate, 1)


def softmax_table(node: Node) -> Array | None:
    """The int32 `powers` by distance from a row's maximum, or None if the softmax is that of `integer.py`."""
    (x,) = node.inputs
    if not all_activations(node) or x.dtype is not DType.INT8 or node.output.quantization != PROBABILITIES:
        return None
    if not isinstance(node.op, ops.Softmax) or not 0 < int(x.shape[node.op.axis]) < 1 << _SUM_BITS:
        return None
    multiplier, distances = Multiplier.of(_scale(x) * 2**26), np.arange(256)
    counted = distances <= math.floor(31 * 2.0 ** (26 - int(multiplier.shift)))
    return np.where(counted, _exp(multiplier.scale(-distances * counted)), 0).astype(np.int32)


def _softmax(op: ops.Softmax, node: Node, x: Array) -> Array | None:
    if (table := softmax_table(node)) is None:
        return None
    powers = table[x.max(op.axis, keepdims=True).astype(np.int32) - x].astype(np.int64)
    return saturate(softmax_steps(powers, op.axis), node.output)


def softmax_steps(powers: Array, axis: int) -> Array:
    """Each power's share of their sum along `axis`, in steps of 1/256."""
    sums = rounding_shift(powers, _SUM_BITS).sum(axis, keepdims=True)
    length = np.frexp(sums)[1].astype(np.int64)  # In bits, from 20 to 31.
    shares = high_product(powers, _reciprocal(sums << 31 - length))
    return rounding_shift(shares, length + 3)


KERNELS: dict[type[ops.Op], Kernel] = {
    ops.Conv: _layer,
    ops.ConvTranspose: _layer,
    ops.Linear: _layer,
    ops.Matmul: _matmul,
    ops.Binary: _binary,
    ops.Quantize: _rescale,
    ops.Clamp: _rescale,
    ops.LeakyRelu: _leaky_relu,
    ops.Unary: _unary,
    ops.AveragePool: _average_pool,
    ops.Reduce: _reduce,
    ops.Softmax: _softmax,
}
