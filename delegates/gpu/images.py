"""Pooling and resizing."""

from __future__ import annotations

import math

import numpy as np

from pocketgraph.delegates.gpu.arguments import Slide, reading, writing
from pocketgraph.delegates.gpu.lowering import DeviceTensor, KernelName, Lowering, ceil_div, table
from pocketgraph.delegates.gpu.moves import moved_input, taken
from pocketgraph.schema import integer, ops
from pocketgraph.schema.graph import Node

_POOL, _RESIZE = KernelName("pool", ("images.cl",)), KernelName("resize", ("images.cl",))


def slides(node: Node) -> list[Slide]:
    """How the op's window moves down and across. An op without one stays on a single pixel."""
    op, inputs, outputs = node.op, node.inputs[0].type.static_shape[1:], node.output.type.static_shape[1:]
    if isinstance(op, ops.ConvTranspose):
        taps = node.inputs[1].type.static_shape[1:3]
        return [
            Slide(inputs[i], outputs[i], taps[i], 1, -op.dilations[i], -int(op.crop[2 * i]), op.strides[i])
            for i in range(2)
        ]
    if isinstance(op, ops.Windowed):
        taps = op.window_size([value.type for value in node.inputs])
        return [
            Slide(inputs[i], outputs[i], taps[i], op.strides[i], op.dilations[i], int(op.padding[2 * i]))
            for i in range(2)
        ]
    return [Slide(), Slide()]


def pool(lowering: Lowering, node: Node) -> None:
    x, y = lowering.read(node.inputs[0]), lowering.write(node.output)
    factors, formats = None, (reading(x.type), writing(y.type))
    if isinstance(node.op, ops.AveragePool):
        counts = node.op.counts(*x.shape[1:3])
        factors = table(1 / counts, np.float32)
        if integer.all_activations(node):
            factors = table(integer.average_multipliers(node, counts), np.float32)
            formats = reading(x.type, centred=True), writing(y.type, factor=1)
    sizes = _quads(y), y.shape[3]
    lowering.launch(_POOL, _quads(y), x.memory, factors, y.memory, *formats, *sizes, *slides(node))


def resize(lowering: Lowering, node: Node[ops.Resize]) -> None:
    op = node.op
    if op.interpolation is ops.Interpolation.NEAREST:
        x = moved_input(lowering, node)
        for axis in (2, 1):
            x = taken(lowering, x, axis, op.taps(axis - 1, x.shape[axis])[0][:, 0])
        lowering.tensors[node.output] = x
        return
    x, y, exact = lowering.read(node.inputs[0]), lowering.write(node.output), integer.all_activations(node)
    taps = [integer.resize_taps(op, i, x.shape[1 + i]) if exact else op.taps(i, x.shape[1 + i]) for i in range(2)]
    pixels, weights = (np.concatenate(both) for both in zip(*taps, strict=True))
    lowering.launch(
        _RESIZE,
        _quads(y),
        *(x.memory, table(pixels, np.int32), table(weights, np.float32), y.memory),
        *(reading(x.type, centred=exact), writing(y.type, factor=1), _quads(y), y.shape[3]),
        *(Slide(x.shape[axis], y.shape[axis], pixels.shape[1]) for axis in (1, 2)),
        2 * integer.RESIZE_BITS if exact else 0,
    )


def _quads(image: DeviceTensor) -> int:
    return math.prod(image.shape[:3]) * ceil_div(image.shape[3], 4)
