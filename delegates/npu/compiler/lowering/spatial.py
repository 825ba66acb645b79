"""Ops with a window or a matrix: convolution, fully connected, matmul and pooling."""

import math
from dataclasses import replace

import numpy as np

from pocketgraph.delegates.npu import isa
from pocketgraph.delegates.npu.compiler.lowering import geometry, scaling
from pocketgraph.delegates.npu.compiler.lowering.state import (
    Lowering,
    check_activations,
    check_product,
    elementwise,
    shape_of,
    stage,
    table,
    zero_point,
    zero_points,
)
from pocketgraph.delegates.npu.compiler.network import Layer, Operand, Read, Rows, Tile
from pocketgraph.delegates.npu.view import Triple
from pocketgraph.schema import dims, integer, ops
from pocketgraph.schema.errors import Error, require
from pocketgraph.schema.graph import Node, Value

_POINT = isa.Window((1, 1), (1, 1), (1, 1), (0, 0))


def image(value: Value) -> Triple:
    batch, height, width, channels = shape_of(value)
    require(batch == 1, f"the NPU takes one image at a time, not a batch of {batch}")
    return height, width, channels


def _slide(lowering: Lowering, node: Node, op: ops.Windowed) -> tuple[isa.Window, Triple, Triple]:
    """The window, and the shapes of source and target. A sequence, which is an image of height 1, is stood upright."""
    source, target = image(node.inputs[0]), image(node.output)
    size, dilations = op.window_size([value.type for value in node.inputs]), op.dilations
    top, _, left, _ = dims.static(op.padding)
    strides = (op.strides[0] if target[0] > 1 else 1, op.strides[1] if target[1] > 1 else 1)
    if source[0] == target[0] == size[0] == 1 and top == 0:
        window = lowering.window(size[::-1], strides[::-1], (dilations[1], 1), (left, 0))
        return window, (source[1], 1, source[2]), (target[1], 1, target[2])
    return lowering.window(size, strides, dilations, (top, left)), source, target


def _window_rows(window: isa.Window, outputs: int, inputs: int) -> Rows:
    first = np.arange(outputs) * window.strides[0] - window.padding[0]
    return np.clip(first, 0, inputs), np.clip(first + window.reach[0], 0, inputs)


def _tile_window(window: isa.Window, read: Read, tile: Tile) -> isa.Window:
    above = read.row_range(tile.rows)[0] - tile.rows.start * window.strides[0] + window.padding[0]
    return replace(window, padding=(above, window.padding[1]))


def conv(lowering: Lowering, node: Node, op: ops.Conv) -> Layer:
    _check_weighted(node, op)
    return _weighted(lowering, node, op, *_slide(lowering, node, op))


def linear(lowering: Lowering, node: Node, op: ops.Linear) -> Layer:
    _check_weighted(node, op)
    return _weighted(
        lowering, node, op, _POINT, lowering.operand(node.inputs[0]).shape, lowering.operand(node.output).shape
    )


def _check_weighted(node: Node, op: ops.Weighted) -> None:
    require(not op.dynamic, "the NPU cannot quantize as it runs; convert with --calibration")
    x, weight, *bias = node.inputs
    check_product(node, x)
    require(integer.is_integer_layer(node) and weight.dtype.bits == 8, "the NPU takes 8-bit weights and integer biases")
    require(all(value.is_constant for value in (weight, *bias)), "the NPU takes only constant weights and biases")
    require(np.ptp(integer.quantization(weight).zero_points) == 0, "the NPU takes one zero point for all weights")


def _weighted(
    lowering: Lowering, node: Node, op: ops.Weighted, window: isa.Window, source: Triple, target: Triple
) -> Layer:
    x, weight, *bias = node.inputs
    channels, depth = target[2], shape_of(weight)[-1]
    groups = source[2] // depth
    mode, scales = scaling.of_product(node, lowering.rounding)
    features = Read(lowering.operand(x, source), _window_rows(window, target[0], source[0]), 2 if groups > 1 else None)
    reads = {
        "source": features,
        "weights": Read(Operand.dense(lowering.tensor(weight), (channels, window.taps, depth)), sliced_axis=0),
        "scales": Read(table(scales), sliced_axis=2 if scales.size > 1 else None),
    }
    if bias:
        reads["bias"] = Read(Operand.dense(lowering.tensor(bias[0]), (1, 1, channels)), sliced_axis=2)
    output, activation = lowering.fuse_table_after(node)
    if activation:
        reads["table"] = activation
    centres = zero_point(x), int(integer.quantization(weight).zero_points[0])
    finish = stage(node.output, mode, op.clamp)
    kind = isa.Depthwise if depth == 1 and groups > 1 else isa.Convolve

    def instructions(tile: Tile) -> list[isa.Operation]:
        views, slid = tile.views, _tile_window(window, features, tile)
        operands = views["source"], views["weights"], views["scales"], views.get("bias"), views.get("table")
        return [kind(tile.target, *operands, slid, centres, finish)]

    return Layer(node, reads, lowering.operand(output, target), instructions, channels // groups if groups > 1 else 1)


def matmul(lowering: Lowering, node: Node, op: ops.Matmul) -> Layer:
    a, b = node.inputs
    check_product(node, a, b)
    *_, m, n = shape_of(node.output)
    depth = shape_of(a)[-1]
    batches, first_batches, second_batches = (math.prod(shape_of(v)[:-2]) for v in (node.output, a, b))
    if not {first_batches, second_batches} <= {1, batches}:
        raise Error("the NPU broadcasts a matmul's factor over all of the batch or none of it")
    # With one second factor, rows of the first are independent, so they can roll.
    target = geometry.natural(shape_of(a))(shape_of(node.output)) if second_batches == 1 else (batches, m, n)
    first = lowering.operand(a, (*target[:2], depth) if second_batches == 1 else (first_batches, m, depth))
    second = Operand(
        lowering.tensor(b), (second_batches, n, depth), (n * depth, *((depth, 1) if op.transpose_b else (1, n)))
    )
    mode, scales = scaling.of_product(node, lowering.rounding)
    weight_like = b.is_constant and second_batches == 1
    reads = {
        "first": Read(first, elementwise(first, target).rows),
        "second": Read(second, None if weight_like else elementwise(second, target).rows, sliced_axis=1),
        "scales": Read(table(scales)),
    }
    centres, finish = zero_points(node.inputs), stage(node.output, mode)

    def instructions(tile: Tile) -> list[isa.Operation]:
        views = tile.views
        return [isa.Matmul(tile.target, views["first"], views["second"], views["scales"], centres, finish)]

    return Layer(node, reads, lowering.operand(node.output, target), instructions)


def max_pool(lowering: Lowering, node: Node, op: ops.MaxPool) -> Layer:
    check_activations(*node.inputs, node.output)
    require(node.inputs[0].quantization == node.output.quantization, "the NPU's max pool cannot change the scale")
    return _pool(lowering, node, *_slide(lowering, node, op), isa.Combine.MAX, stage(node.output), {})


def average_pool(lowering: Lowering, node: Node, op: ops.AveragePool) -> Layer:
    check_activations(*node.inputs, node.output)
    window, source, target = _slide(lowering, node, op)
    counts = op.counts(*image(node.inputs[0])[:2]).reshape(*target[:2], 1)
    uniform = np.ptp(counts) == 0
    mode, scales = scaling.of_average(node, lowering.rounding, counts[:1, :1] if uniform else counts)
    read = Read(table(scales)) if uniform else replace(elementwise(table(scales), target), sliced_axis=None)
    return _pool(lowering, node, window, source, target, isa.Combine.SUM, stage(node.output, mode), {"scales": read})


def _pool(
    lowering: Lowering,
    node: Node,
    window: isa.Window,
    source: Triple,
    target: Triple,
    combine: isa.Combine,
    finish: isa.Stage,
    scales: dict[str, Read],
) -> Layer:
    features = Read(lowering.operand(node.inputs[0], source), _window_rows(window, target[0], source[0]), 2)
    centre = zero_point(node.inputs[0])

    def instructions(tile: Tile) -> list[isa.Operation]:
        views, slid = tile.views, _tile_window(window, features, tile)
        return [isa.Pool(tile.target, views["source"], views.get("scales"), combine, slid, centre, finish)]

    return Layer(node, {"source": features, **scales}, lowering.operand(node.output, target), instructions)
