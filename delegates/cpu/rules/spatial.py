"""Pooling and resizing."""

from __future__ import annotations

import math

import numpy as np

from pocketgraph.delegates.cpu.abi import TYPES
from pocketgraph.delegates.cpu.epilogues import steps_range
from pocketgraph.delegates.cpu.layers import window_of
from pocketgraph.delegates.cpu.lowering import Lowering, constant, shape_of
from pocketgraph.delegates.cpu.rules.movement import as_output, take
from pocketgraph.delegates.cpu.tensors import Tensor
from pocketgraph.schema import integer, ops
from pocketgraph.schema.graph import Node
from pocketgraph.schema.types import DType


def _is_one_signed_type(node: Node) -> bool:
    return node.inputs[0].dtype is node.output.dtype and node.output.dtype in (DType.INT8, DType.INT16)


def decline_pool(node: Node) -> str | None:
    assert isinstance(node.op, ops.MaxPool | ops.AveragePool)
    if isinstance(node.op, ops.AveragePool) and integer.all_activations(node):
        fits = math.prod(node.op.window) << node.output.dtype.bits < 2**31
        return None if fits and _is_one_signed_type(node) else "its integers are unsigned or too wide"
    return None if node.inputs[0].type.real.dtype is DType.FLOAT32 else "its elements are plain integers"


def pool(b: Lowering, node: Node) -> None:
    op, source = node.op, node.inputs[0]
    assert isinstance(op, ops.MaxPool | ops.AveragePool)
    average = isinstance(op, ops.AveragePool)
    whole = (
        integer.all_activations(node)
        and _is_one_signed_type(node)
        and (average or source.quantization == node.output.quantization)
    )
    x, window = b.dense(b.stored(source) if whole else b.real(source)), window_of(node, op.window)
    out, factors, fields = Tensor.new(x.dtype, shape_of(node.output)), None, {}
    if isinstance(op, ops.AveragePool):
        counts = op.counts(window.height, window.width)
        factors = constant(integer.average_multipliers(node, counts) if whole else counts.astype(np.float32))
    if whole:
        fields = {"in_zero_point": integer.quantization(source).zero_point, **steps_range(node.output)}
    cycles = window.out_width * window.taps * (1 + x.shape[3] / 8)
    b.call(
        "pool_quantized" if whole else "pool_float",
        [out, x, factors],
        x.shape[0] * window.out_height * cycles,
        window=window.struct,
        split=b.split(x.shape[0], window.out_height, cycles),
        channels=x.shape[3],
        type=TYPES[x.dtype],
        average=average,
        **fields,
    )
    (b.define if whole else b.define_real)(node.output, out)


def _is_integer_resize(node: Node) -> bool:
    assert isinstance(node.op, ops.Resize)
    same = integer.all_activations(node) and node.inputs[0].quantization == node.output.quantization
    return same and node.op.interpolation is ops.Interpolation.LINEAR


def decline_resize(node: Node) -> str | None:
    assert isinstance(node.op, ops.Resize)
    if node.op.interpolation is ops.Interpolation.CUBIC and node.output.quantization is not None:
        return "it might not give the reference's integers"
    return "its integers are not int8" if _is_integer_resize(node) and node.output.dtype is not DType.INT8 else None


def resize(b: Lowering, node: Node) -> None:
    op, (images, height, width, channels) = node.op, shape_of(node.inputs[0])
    assert isinstance(op, ops.Resize)
    if op.interpolation is ops.Interpolation.NEAREST:
        x = as_output(b, node.inputs[0], node)
        for axis in 2, 1:
            x = take(b, x, axis, constant(op.taps(axis - 1, x.shape[axis])[0].astype(np.int32)))
        return b.define(node.output, x)
    whole = _is_integer_resize(node)
    x = b.dense(b.stored(node.inputs[0]) if whole else b.real(node.inputs[0]))
    out, tables = Tensor.new(x.dtype, shape_of(node.output)), []
    for axis, length in enumerate((height, width)):
        pixels, weights = integer.resize_taps(op, axis, length) if whole else op.taps(axis, length)
        tables += [constant(pixels.astype(np.int32)), constant(weights.astype(np.int32 if whole else np.float32))]
    cycles = out.shape[2] * (4 + channels / 4)
    b.call(
        "resize_quantized" if whole else "resize_float",
        [out, x, *tables],
        images * out.shape[1] * cycles,
        split=b.split(images, out.shape[1], cycles),
        height=height,
        width=width,
        out_height=out.shape[1],
        out_width=out.shape[2],
        channels=channels,
        taps=tables[0].shape[1],
        type=TYPES[x.dtype],
    )
    (b.define if whole else b.define_real)(node.output, out)
