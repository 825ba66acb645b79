"""Ops with a window or a matrix: convolution, fully connected, matmul and pooling."""

import math
from dataclasses import replace

import numpy as np

from pocketgraph.delegates.npu import isa
from pocketgraph.delegates.npu.compiler.lowering import scaling
from pocketgraph.delegates.npu.compiler.lowering.state import (
    Lowering,
    check_activations,
    check_product,
    elementwise,
    parameter,
    shape_of,
    stage,
    table,
    zero_point,
    zero_points,
)
from pocketgraph.delegates.npu.compiler.network import Kind, Layer, Need, Operand, Read, Storage, Tile, same, windows
from pocketgraph.delegates.npu.machine import ceil_div
from pocketgraph.delegates.npu.view import Triple, View
from pocketgraph.schema import dims, integer, ops
from pocketgraph.schema.errors import Error, require
from pocketgraph.schema.graph import Node, Value

_POINT = isa.Window((1, 1), (1, 1), (1, 1), (0, 0))


def image(value: Value) -> Triple:
    batch, height, width, channels = shape_of(value)
    require(batch == 1, f"the NPU takes one image at a time, not a batch of {batch}")
    return height, width, channels


def _slide(node: Node, op: ops.Windowed) -> tuple[isa.Window, Triple, Triple]:
    """The window, and the shapes of source and target. A sequence, which is an image of height 1, is stood upright."""
    source, target = image(node.inputs[0]), image(node.output)
    size, dilations = op.window_size([value.type for value in node.inputs]), op.dilations
    top, _, left, _ = dims.static(op.padding)
    strides = (op.strides[0] if target[0] > 1 else 1, op.strides[1] if target[1] > 1 else 1)
    if source[0] == target[0] == size[0] == 1 and top == 0:
        window = isa.Window(size[::-1], strides[::-1], (dilations[1], 1), (left, 0))
        return window, (source[1], 1, source[2]), (target[1], 1, target[2])
    return isa.Window(size, strides, dilations, (top, left)), source, target


class _Sliding:
    """A window on a feature map. Where its stride down the rows is over the limit, each row is an instruction."""

    def __init__(self, lowering: Lowering, window: isa.Window, source: Operand, target: Triple, channels: Need | None):
        self._by_row = window.strides[0] > lowering.machine.max_stride
        self._strides = (1, window.strides[1]) if self._by_row else window.strides
        lowering.check_window(replace(window, strides=self._strides))
        self._window = window
        self._rows, self._columns = (
            windows(target[axis], source.shape[axis], window.strides[axis], window.padding[axis], window.reach[axis])
            for axis in (0, 1)
        )
        self.read = Read(source, (self._rows, self._columns, channels))

    def parts(self, tile: Tile) -> list[tuple[int, View, View, isa.Window]]:
        """For each instruction: its first row within the tile, its target, its source and its window."""
        (top, bottom), (left, _), _ = tile.box
        source = tile.views["source"]
        if not self._by_row:
            return [(0, tile.target, source, self._window_at(top, left))]
        origin, found = self._rows.firsts.item(top), []
        for row in range(bottom - top):
            first, stop = self._rows.of((top + row, top + row + 1))
            rows = source.part(0, first - origin, stop - origin)
            found.append((row, tile.target.part(0, row, row + 1), rows, self._window_at(top + row, left)))
        return found

    def _window_at(self, row: int, column: int) -> isa.Window:
        window = self._window
        above = self._rows.firsts.item(row) - row * window.strides[0] + window.padding[0]
        beside = self._columns.firsts.item(column) - column * window.strides[1] + window.padding[1]
        return isa.Window(window.size, self._strides, window.dilations, (above, beside))


def conv(lowering: Lowering, node: Node, op: ops.Conv) -> Layer:
    _check_weighted(node, op)
    window, (height, width, channels), target = _slide(node, op)
    stride = window.strides[1]
    in_patches = not (window.size[1] % stride or window.padding[1] % stride or width % stride)
    if stride > lowering.machine.max_stride and in_patches and op.groups == 1 == window.dilations[1]:
        # As at the start of a vision transformer. The pixels of one stride count as the channels of one wide pixel.
        size, padding = (window.size[0], window.size[1] // stride), (window.padding[0], window.padding[1] // stride)
        window = isa.Window(size, (window.strides[0], 1), window.dilations, padding)
        width, channels = width // stride, channels * stride
    source = lowering.operand(node.inputs[0], (height, width, channels))
    skips = window.size == (1, 1) != window.strides and target[:2] == _skipped(source, window)[:2]
    if skips and window.padding == (0, 0) and source.nbytes > lowering.machine.sram_bytes // 2:
        source, window = _subsampled(lowering, node, source, window), _POINT
    return _weighted(lowering, node, op, window, source, target)


def _skipped(source: Operand, window: isa.Window) -> Triple:
    height, width, channels = source.shape
    return ceil_div(height, window.strides[0]), ceil_div(width, window.strides[1]), channels


def _subsampled(lowering: Lowering, node: Node, source: Operand, window: isa.Window) -> Operand:
    """The pixels that a strided 1x1 convolution reads. They can be picked as a large image passes, and kept for it."""
    shape, x = _skipped(source, window), node.inputs[0]
    output = Operand.dense(Storage(f"pixels for {node.name}", source.tensor.element, math.prod(shape)), shape)
    return lowering.add(_pool(lowering, node, window, source, output, isa.Combine.MAX, stage(x), {}))


def linear(lowering: Lowering, node: Node, op: ops.Linear) -> Layer:
    _check_weighted(node, op)
    source = lowering.operand(node.inputs[0])
    return _weighted(lowering, node, op, _POINT, source, (*source.shape[:2], shape_of(node.output)[-1]))


def _check_weighted(node: Node, op: ops.Weighted) -> None:
    require(not op.dynamic, "the NPU cannot quantize as it runs; convert with --calibration")
    x, weight, *bias = node.inputs
    check_product(node, x)
    require(
        integer.is_integer_layer(node),
        "the NPU takes 4- or 8-bit weights with a scale for each channel, and integer biases",
    )
    require(all(value.is_constant for value in (weight, *bias)), "the NPU takes only constant weights and biases")
    centres = integer.quantization(weight).zero_points
    require((centres == centres[0]).all(), "the NPU takes one zero point for all weights")


def _weighted(
    lowering: Lowering, node: Node, op: ops.Weighted, window: isa.Window, source: Operand, target: Triple
) -> Layer:
    x, weight, *bias = node.inputs
    channels, groups = target[2], op.groups
    depth, group_channels = source.shape[2] // groups, channels // groups
    mode, scales = scaling.of_product(node, lowering.rounding)
    firsts = np.arange(channels) // group_channels * depth
    sliding = _Sliding(lowering, window, source, target, Need(firsts, firsts + depth) if groups > 1 else None)
    reads = {
        "source": sliding.read,
        "weights": Read(
            lowering.operand(weight, (channels, window.taps, depth)), (None, None, same(channels)), Kind.WEIGHTS
        ),
        "scales": parameter(table(scales), by_channel=scales.size > 1),
    }
    if bias:
        reads["bias"] = parameter(lowering.operand(bias[0], (1, 1, channels)), by_channel=True)
    output, activation = lowering.fuse_table_after(node)
    if activation:
        reads["table"] = activation
    centres = zero_point(x), int(integer.quantization(weight).zero_points[0])
    finish = stage(node.output, mode, op.clamp)
    kind = isa.Depthwise if depth == 1 and groups > 1 else isa.Convolve

    def instructions(tile: Tile) -> list[isa.Operation]:
        views = tile.views
        operands = views["weights"], views["scales"], views.get("bias"), views.get("table")
        return [kind(to, rows, *operands, slid, centres, finish) for _, to, rows, slid in sliding.parts(tile)]

    steps = 1, 1, group_channels if groups > 1 else 1
    return Layer(node, reads, lowering.output(output, target), instructions, steps)


def matmul(lowering: Lowering, node: Node, op: ops.Matmul) -> Layer:
    """The rows of the first factor are the layer's rows, and the batch its columns: in attention, queries and heads."""
    a, b = node.inputs
    check_product(node, a, b)
    *batch, m, n = shape_of(node.output)
    depth, leading = shape_of(a)[-1], range(len(batch))
    batches, first_batches, second_batches = (math.prod(shape_of(v)[:-2]) for v in (node.output, a, b))
    if not {first_batches, second_batches} <= {1, batches}:
        raise Error("the NPU broadcasts a matmul's factor over all of the batch or none of it")
    rows_first = (len(batch), *leading, len(batch) + 1)
    if second_batches == 1:  # All rows of the first factor are then alike, and it can keep its natural fold.
        first = lowering.operand(a)
        output = lowering.output(node.output, (*first.shape[:2], n))
    else:
        first = lowering.operand(a, (m, first_batches, depth), rows_first)
        output = lowering.output(node.output, (m, batches, n), rows_first)
    depth_first = (len(batch) + 1, *leading, len(batch)) if op.transpose_b else rows_first
    second = lowering.operand(b, (depth, second_batches, n), depth_first)
    mode, scales = scaling.of_product(node, lowering.rounding)
    weight_like = b.is_constant and second_batches == 1
    reads = {
        "first": Read(first, (*elementwise(first, output.shape).needs[:2], None)),
        "second": parameter(second, True)
        if weight_like
        else Read(second, (None, *elementwise(second, output.shape).needs[1:])),
        "scales": parameter(table(scales)),
    }
    centres, finish = zero_points(node.inputs), stage(node.output, mode)

    def instructions(tile: Tile) -> list[isa.Operation]:
        views = tile.views
        return [isa.Matmul(tile.target, views["first"], views["second"], views["scales"], centres, finish)]

    return Layer(node, reads, output, instructions)


def max_pool(lowering: Lowering, node: Node, op: ops.MaxPool) -> Layer:
    check_activations(*node.inputs, node.output)
    require(node.inputs[0].quantization == node.output.quantization, "the NPU's max pool cannot change the scale")
    return _pool(lowering, node, *_pooled(lowering, node, op), isa.Combine.MAX, stage(node.output), {})


def average_pool(lowering: Lowering, node: Node, op: ops.AveragePool) -> Layer:
    check_activations(*node.inputs, node.output)
    window, source, output = _pooled(lowering, node, op)
    target = output.shape
    counts = op.counts(*image(node.inputs[0])[:2]).reshape(*target[:2], 1)
    uniform = np.ptp(counts) == 0
    mode, scales = scaling.of_average(node, lowering.rounding, counts[:1, :1] if uniform else counts)
    read = parameter(table(scales)) if uniform else elementwise(table(scales), target)
    return _pool(lowering, node, window, source, output, isa.Combine.SUM, stage(node.output, mode), {"scales": read})


def _pooled(lowering: Lowering, node: Node, op: ops.Pool) -> tuple[isa.Window, Operand, Operand]:
    window, source, target = _slide(node, op)
    return window, lowering.operand(node.inputs[0], source), lowering.output(node.output, target)


def _pool(
    lowering: Lowering,
    node: Node,
    window: isa.Window,
    source: Operand,
    output: Operand,
    combine: isa.Combine,
    finish: isa.Stage,
    scales: dict[str, Read],
) -> Layer:
    sliding = _Sliding(lowering, window, source, output.shape, same(output.shape[2]))
    centre = zero_point(node.inputs[0])

    def instructions(tile: Tile) -> list[isa.Operation]:
        found: list[isa.Operation] = []
        for row, to, rows, slid in sliding.parts(tile):
            own = tile.views.get("scales")
            if own is not None and own.shape[0] > 1:
                own = own.part(0, row, row + to.shape[0])
            found.append(isa.Pool(to, rows, own, combine, slid, centre, finish))
        return found

    return Layer(node, {"source": sliding.read, **scales}, output, instructions)
