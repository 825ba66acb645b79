"""Integer layers on the kernels of `direct.h`, which suit microcontrollers and have `fixed` rounding."""

from __future__ import annotations

import math

import numpy as np

from pocketgraph.delegates.cpu import weights
from pocketgraph.delegates.cpu.abi import PG, TYPES, Struct
from pocketgraph.delegates.cpu.epilogues import steps_range
from pocketgraph.delegates.cpu.fusion import Mode, is_int8, is_layer, mode_of
from pocketgraph.delegates.cpu.layers import window_of
from pocketgraph.delegates.cpu.lowering import Field, Lowering, constant, shape_of
from pocketgraph.delegates.cpu.schedule import Window
from pocketgraph.delegates.cpu.tensors import Tensor
from pocketgraph.schema import fixed_point, integer, ops
from pocketgraph.schema.graph import Node, Value
from pocketgraph.schema.types import Array, Rounding


def stored_as(value: Value, clamp: ops.Bounds = ops.UNBOUNDED) -> Struct:
    return Struct("pg_stored", type=TYPES[value.dtype], **steps_range(value, clamp))


def multiplier_table(multiplier: fixed_point.Multiplier, shape: tuple[int, ...]) -> Array:
    """`pg_multiplier`s, broadcast to `shape`."""
    parts = multiplier.significand, multiplier.shift
    return np.stack([np.broadcast_to(part, shape) for part in parts], axis=-1).astype(np.int32)


def _biases(node: Node) -> Array:
    given = node.inputs[2].elements if len(node.inputs) > 2 else 0
    return np.broadcast_to(given, shape_of(node.output)[-1]).astype(np.int64)


def is_int8_layer(node: Node) -> bool:
    """Whether its input, centred weights and output are int8, and its sums fit in 32 bits."""
    if not (is_layer(node) and mode_of(node) is Mode.INTEGER and is_int8(node.inputs[0]) and is_int8(node.output)):
        return False
    filters = weights.integers(node.inputs[1])
    sizes = np.abs(filters, dtype=np.int16).reshape(len(filters), -1).sum(1, dtype=np.int64)
    return filters.itemsize == 1 and bool((255 * sizes + np.abs(_biases(node).astype(np.float64)) < 2**31).all())


def _in_blocks(x: Array, groups: int) -> Array:
    """(outputs, ...) as [group][block][...][channel], with zeros to fill each group's last block."""
    rows = x.reshape(groups, len(x) // groups, -1)
    rows = np.pad(rows, ((0, 0), (0, -rows.shape[1] % PG.DIRECT_BLOCK), (0, 0)))
    return rows.reshape(groups, -1, PG.DIRECT_BLOCK, rows.shape[2]).swapaxes(2, 3)


def _int8_constants(node: Node, rounding: Rounding) -> list[Tensor]:
    filters, groups = weights.integers(node.inputs[1]), getattr(node.op, "groups", 1)
    if len(filters) == groups and filters.shape[-1] == 1:
        groups = 1  # A depthwise layer's blocks run across its groups.
    if rounding is Rounding.FIXED:
        multipliers = _in_blocks(multiplier_table(fixed_point.product_multiplier(node), (len(filters),)), groups)
    else:
        multipliers = _in_blocks(np.broadcast_to(integer.product_multipliers(node), len(filters)), groups)
    biases = _in_blocks(_biases(node).astype(np.int32), groups)
    return [constant(x) for x in (_in_blocks(filters, groups), biases, multipliers.swapaxes(2, 3))]


def _wide_channels(node: Node) -> list[Tensor]:
    biases = _biases(node)
    return [constant(biases), constant(multiplier_table(fixed_point.product_multiplier(node), biases.shape))]


def _geometry(node: Node) -> tuple[int, Window]:
    """The images and the window. Where pixels are independent, each is a line."""
    op, shape, kernel = node.op, shape_of(node.inputs[0]), shape_of(node.inputs[1])[1:3]
    if isinstance(op, ops.ConvTranspose):
        sizes = *shape[1:3], *shape_of(node.output)[1:3], *kernel, *op.strides, *op.dilations
        return shape[0], Window(*sizes)._replace(pad_top=int(op.crop[0]), pad_left=int(op.crop[2]))
    if isinstance(op, ops.Conv) and not (window := window_of(node, kernel)).is_pointwise:
        return shape[0], window
    rows = math.prod(shape[:-1])
    return 1, Window(rows, 1, rows, 1)


def _held_lines(b: Lowering, node: Node, x: Tensor, out: Tensor, w: Window) -> int:
    """How many lines must wait for the output to take the input's place; 0 if it cannot, or little is saved."""
    dies = b.graph.sole_consumer(node.inputs[0]) is node and x.buffer.home is out.buffer.home
    same = w.height == w.out_height and w.stride_y == 1 and x.buffer.nbytes == out.buffer.nbytes
    held = max(w.pad_top, 0) + 1
    worth = b.target.threads == 1 and 2 * held <= w.height and not isinstance(node.op, ops.ConvTranspose)
    return held if dies and same and worth and x.is_whole else 0


def _call(
    b: Lowering, kernel: str, node: Node, x: Tensor, constants: list[Tensor], images: int, w: Window, **fields: Field
) -> None:
    out, groups = b.result(node.output), getattr(node.op, "groups", 1)
    inputs, held = x.shape[-1] // groups, 0 if isinstance(node.op, ops.Matmul) else _held_lines(b, node, x, out, w)
    cycles = w.out_width * out.shape[-1] * (w.taps * inputs / 2 + 4)
    b.call(
        kernel, [out, x, *constants], images * w.out_height * cycles, (x.buffer,) if held else (), window=w.struct,
        split=b.split(images, w.out_height, cycles), groups=groups, in_channels=inputs, held=held,
        out_channels=out.shape[-1] // groups, transposed=isinstance(node.op, ops.ConvTranspose),
        input=stored_as(node.inputs[0]), out=stored_as(node.output, getattr(node.op, "clamp", ops.UNBOUNDED)),
        short_multipliers=fixed_point.is_wide(node), **fields,
    )  # fmt: skip


def layer(b: Lowering, node: Node) -> None:
    """Under `float32` rounding, for those that pass `is_int8_layer`; under `fixed`, for any with constant weights."""
    x, weight, rounding = b.dense(b.stored(node.inputs[0])), node.inputs[1], b.target.rounding
    key = (
        "direct",
        getattr(node.op, "groups", 1),
        node.inputs[2:],
        node.inputs[0].quantization,
        node.output.quantization,
    )
    if is_int8_layer(node):
        kernel = "conv_fixed" if rounding is Rounding.FIXED else "conv_direct"
        constants = b.cache.get(weight, key, lambda: _int8_constants(node, rounding))
    else:
        kernel = "conv_fixed_wide"
        constants = b.cache.get(weight, key, lambda: [constant(weights.integers(weight)), *_wide_channels(node)])
    _call(b, kernel, node, x, constants, *_geometry(node), weights=Struct("pg_stored", type=TYPES[constants[0].dtype]))


def matmul(b: Lowering, node: Node) -> None:
    """Under `fixed` rounding: a linear layer whose weights differ for each matrix."""
    assert isinstance(node.op, ops.Matmul)
    (x, y), (*batch, rows, _) = map(b.stored, node.inputs), shape_of(node.output)
    if not node.op.transpose_b:
        y = y.transposed([*range(len(y.shape) - 2), -1, -2])
    x, y = (b.dense(each.broadcast((*batch, *each.shape[-2:]))) for each in (x, y))
    _call(
        b, "conv_fixed_wide", node, x, [y, *_wide_channels(node)], math.prod(batch), Window(rows, 1, rows, 1),
        weights=stored_as(node.inputs[1]), weights_for_each_image=True,
    )  # fmt: skip
