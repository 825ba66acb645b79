"""Convolutions, transposed convolutions and linear layers with constant weights."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from pocketgraph.delegates.cpu import schedule
from pocketgraph.delegates.cpu.abi import TYPES, Struct
from pocketgraph.delegates.cpu.fusion import Block, Layer, Mode, is_layer, mode_of
from pocketgraph.delegates.cpu.layers import Prepared, window_of
from pocketgraph.delegates.cpu.lowering import Lowering, shape_of
from pocketgraph.delegates.cpu.schedule import Window
from pocketgraph.delegates.cpu.tensors import Tensor
from pocketgraph.schema import integer, ops
from pocketgraph.schema.graph import Node, Value
from pocketgraph.schema.records import record
from pocketgraph.schema.types import DType

_MOST_PHASES = 1024
_LARGEST_SUM = 2**40


def decline(node: Node) -> str | None:
    mode, weight = mode_of(node), node.inputs[1]
    if not is_layer(node):
        multiplies = isinstance(node.op, ops.Linear) and mode is Mode.FLOAT
        return None if multiplies else "its weight or bias is not a constant"
    if isinstance(node.op, ops.ConvTranspose) and math.prod(node.op.strides) > _MOST_PHASES:
        return "its strides are too long"
    if mode is Mode.FLOAT:
        return None
    depth = math.prod(shape_of(weight)[1:])
    if mode is Mode.DYNAMIC:
        return None if integer.is_weight(weight) and depth * 255 * 255 < 2**31 else "its sums may not fit in 32 bits"
    if not all(value.dtype in (DType.INT8, DType.INT16, DType.FLOAT32) for value in (node.inputs[0], node.output)):
        return "its integers are unsigned"
    bias = max((np.abs(value.elements.astype(np.float64)).max() for value in node.inputs[2:]), default=0)
    if bias + (depth * 255 << node.inputs[0].dtype.bits) >= _LARGEST_SUM:
        return "its sums may be too large for its accumulators"
    return None


def _quantized_rows(b: Lowering, value: Value, rows: int, dtype: DType) -> tuple[Tensor, Tensor | None]:
    def quantize() -> tuple[Tensor, Tensor | None]:
        x = b.dense(b.real(value))
        out, length = Tensor.new(dtype, x.shape), x.size // rows
        ranges = Tensor.new(DType.INT32, (rows, 2)) if dtype is DType.INT8 else None
        b.call(
            "quantize_rows",
            [out, x, ranges],
            x.size / 3,
            rows=rows,
            length=length,
            share=b.share(rows, length / 3),
            out_type=TYPES[dtype],
        )
        return out, ranges

    return b.once((value, rows, dtype), quantize)


def _input(b: Lowering, layer: Layer) -> tuple[Tensor, Tensor | None]:
    """What the kernel reads, and the ranges if it is quantized as it runs. A depthwise kernel reads that as floats."""
    mode, shape = layer.mode, shape_of(layer.input)
    if mode is Mode.DYNAMIC:
        rows = math.prod(shape[:-1]) if isinstance(layer.node.op, ops.Linear) else shape[0]
        return _quantized_rows(b, layer.input, rows, DType.FLOAT32 if layer.is_depthwise else DType.INT8)
    return b.dense(b.stored(layer.input) if mode is Mode.INTEGER else b.real(layer.input)), None


def _output(b: Lowering, layer: Layer) -> tuple[Tensor, Tensor | None]:
    """What the kernel writes, and the residual that it adds."""
    dtype = layer.output.dtype if layer.mode is Mode.INTEGER else DType.FLOAT32
    if layer.residual:
        return Tensor.new(dtype, shape_of(layer.output)), b.dense(b.stored(layer.residual))
    return b.destination(layer.output) if dtype is layer.output.dtype else Tensor.new(
        dtype, shape_of(layer.output)
    ), None


def _pixel_step(out: Tensor) -> int:
    return out.shape[-1] if out.is_dense else out.strides[-2]


def _define(b: Lowering, layer: Layer, out: Tensor) -> None:
    (b.define if out.dtype is layer.output.dtype else b.define_real)(layer.output, out)


def _prepare(b: Lowering, layer: Layer, flatten: bool) -> Prepared:
    """Where pixels are independent, `flatten` makes each a line, so that strips can have any size."""
    shape = shape_of(layer.input)
    if isinstance(layer.node.op, ops.Linear):
        rows = math.prod(shape[:-1])
        return Prepared(b, layer, 1, Window(rows, 1, rows, 1))
    images, window = shape[0], window_of(layer.node, shape_of(layer.node.inputs[1])[1:3])
    if flatten and window.is_pointwise:
        images = images if layer.mode is Mode.DYNAMIC else 1
        rows = math.prod(shape[:-1]) // images
        window = Window(rows, 1, rows, 1)
    return Prepared(b, layer, images, window)


def convolve(
    b: Lowering, p: Prepared, x: Tensor, out: Tensor, residual: Tensor | None = None, ranges: Tensor | None = None
) -> None:
    """`out` is (images, lines, pixels, channels), with any strides but the last; the residual has the same."""
    p.choose_algorithm()
    if p.tile:
        kernel = "winograd_float" if p.mode is Mode.FLOAT else "winograd_integer"
        split = schedule.split_winograd(p.product, p.tile, b.target)
    else:
        integers = "conv_wide" if p.wide else "conv_dequantized" if out.dtype is DType.FLOAT32 else "conv_quantized"
        kernel = "conv_thin" if p.thin else "conv_float" if p.mode is Mode.FLOAT else integers
        split = schedule.split_product(p.product, b.target)
    reusable = b.reusable(out, [residual]) if residual and residual.buffer is not x.buffer else ()
    b.call(
        kernel, [out, x, residual, ranges, *p.constants], p.product.cycles(b.target), reusable,
        layer=p.struct(split.lines * p.product.window.out_width), split=split.struct, out_image=out.strides[0],
        out_line=out.strides[1], out_step=out.strides[2], dynamic=ranges is not None, tile=p.tile, wide=p.wide,
    )  # fmt: skip


def lower_layer(b: Lowering, layer: Layer) -> None:
    b.nodes = layer.nodes
    (x, ranges), (out, residual) = _input(b, layer), _output(b, layer)
    if isinstance(layer.node.op, ops.ConvTranspose):
        _transposed(b, layer, layer.node.op, x, out, residual)
    else:
        p = _prepare(b, layer, flatten=True)
        w, step = p.product.window, _pixel_step(out)
        shape = p.product.images, w.out_height, w.out_width, out.shape[-1]
        convolve(b, p, x, out.view(shape, (w.pixels * step, w.out_width * step, step, 1)), residual, ranges)
    _define(b, layer, out)


@record
class _Phase:
    """Along one axis, the outputs `first`, `first + stride`, ... of a transposed convolution, as a plain one."""

    first: int
    count: int
    taps: tuple[int, ...]
    dilation: int
    padding: int


def _phases(size: int, out_size: int, kernel: int, stride: int, dilation: int, crop: int) -> list[_Phase]:
    phases = []
    for first in range(min(stride, out_size)):
        taps = tuple(k for k in reversed(range(kernel)) if (first + crop - k * dilation) % stride == 0)
        padding = (taps[0] * dilation - first - crop) // stride if taps else -size
        apart = dilation // math.gcd(dilation, stride) if len(taps) > 1 else 1
        phases.append(_Phase(first, schedule.divide_up(out_size - first, stride), taps, apart, padding))
    return phases


def _transposed(
    b: Lowering, layer: Layer, op: ops.ConvTranspose, x: Tensor, out: Tensor, residual: Tensor | None
) -> None:
    kernel = shape_of(layer.node.inputs[1])
    down, across = (
        _phases(x.shape[i + 1], out.shape[i + 1], kernel[i + 1], op.strides[i], op.dilations[i], int(op.crop[2 * i]))
        for i in range(2)
    )
    for y in down:
        for z in across:
            window = Window(x.shape[1], x.shape[2], y.count, z.count, pad_top=y.padding, pad_left=z.padding)
            if y.taps and z.taps:
                window = window._replace(
                    kernel_y=len(y.taps), kernel_x=len(z.taps), dilation_y=y.dilation, dilation_x=z.dilation
                )
            part = (0, y.first, z.first, 0), (out.shape[0], y.count, z.count, out.shape[3]), (1, *op.strides, 1)
            p = Prepared(b, layer, x.shape[0], window, (y.taps, z.taps))
            convolve(b, p, x, out.sliced(*part), residual.sliced(*part) if residual else None)


def _depthwise(b: Lowering, layer: Layer) -> Prepared:
    """The kernel runs along lines, so an image that is one column is read as one line."""
    w = window_of(layer.node, shape_of(layer.node.inputs[1])[1:3])
    if w.width == w.out_width == w.kernel_x == 1 and not w.pad_left:
        w = Window(
            1,
            w.height,
            1,
            w.out_height,
            kernel_x=w.kernel_y,
            stride_x=w.stride_y,
            dilation_x=w.dilation_y,
            pad_left=w.pad_top,
        )
    return Prepared(b, layer, shape_of(layer.input)[0], w)


def lower_block(b: Lowering, block: Block) -> None:
    expand, project = (_prepare(b, layer, flatten=False) if layer else None for layer in (block.expand, block.project))
    middle = _depthwise(b, block.depthwise)
    if expand and expand.wide:
        lower_layer(b, expand.layer)
        return lower_block(b, replace(block, expand=None))
    w = middle.product.window
    alone = not (expand or project or block.depthwise.sum) and w.is_whole_image
    middle.choose_filter(by_bytes=not alone and schedule.filters_bytes(w, expanded=expand is not None))
    split = schedule.split_block(
        expand.product if expand else None, middle.product, project.product if project else None, b.target
    )
    if project and (project.wide or not split):
        lower_block(b, replace(block, project=None))
        return lower_layer(b, project.layer)
    assert split is not None

    b.nodes, absent = block.nodes, Struct("pg_layer")
    (x, _), (out, residual) = _input(b, block.layers[0]), _output(b, block.layers[-1])
    constants = [operand for p in (middle, expand, project) for operand in (p.constants if p else [None] * 3)]
    b.call(
        "depthwise_pixel" if alone else "block_float" if middle.mode is Mode.FLOAT else "block_quantized",
        [out, x, residual, None, *constants],
        schedule.block_cycles(middle.product, [p.product for p in (expand, project) if p], b.target),
        b.reusable(out, [residual]) if residual and residual.buffer is not x.buffer else (),
        expand=expand.struct(min(split.lines * w.stride_y + w.halo, w.height) * w.width) if expand else absent,
        depthwise=middle.struct(1),
        project=project.struct(split.lines * w.out_width) if project else absent,
        has_expand=expand is not None,
        has_project=project is not None,
        split_biases=middle.has_split_biases,
        out_step=_pixel_step(out),
        split=(split._replace(parts=1) if alone else split).struct,
    )
    _define(b, block.layers[-1], out)
