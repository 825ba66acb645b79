"""Integer inputs and outputs, and pictures taken as their bytes.

`(pixel / 255 - mean) / std → conv` becomes a convolution of the pixels themselves. Its zero padding stood for the mean
colour, so where the channels' means differ, a frame of that colour is joined to the picture instead.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from pocketgraph.converter.quantize.layers import groups, is_float, is_layer, with_graph
from pocketgraph.converter.quantize.probe import Sample
from pocketgraph.schema import dims, ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.graph import Graph, Node, Value, constant, has_op
from pocketgraph.schema.model import Layout, Model, Preprocessing
from pocketgraph.schema.ops.spatial import Padding
from pocketgraph.schema.types import Array, DType, Quantization


@dataclass(frozen=True)
class PixelModel:
    """A float model whose pictures have one mean and std for all channels, so that one scale gives their bytes."""

    model: Model
    pinned: dict[Value, Quantization] = field(default_factory=dict)
    """The tensors that hold pixels, in int8."""
    float_nodes: frozenset[str] = frozenset()
    """The names of those that normalize where no layer could."""


def with_pixel_inputs(model: Model) -> PixelModel:
    found, old = pictures(model), model.preprocessing
    if old is None or not found:
        return PixelModel(model)
    zero, std = int(np.clip(round(255 * np.mean(old.mean)), 0, 255)), float(np.mean(old.std))
    new = replace(old, mean=(zero / 255,), std=(std,))
    grid = Quantization(DType.INT8, 1 / (255 * std), zero - 128)
    graph, pixels, floats = model.graph, [], set[str]()
    for name, axis in found.items():
        value = model.entry().inputs[name]
        gain, shift = (np.broadcast_to(x, int(value.shape[axis])) for x in _between(new, old))
        pixels.append(value)
        if layers := _first_layers(graph, value, axis):
            graph = _folded(graph, layers, gain, shift, grid, pixels)
        else:
            graph = _normalized(graph, value, _along(gain, axis), _along(shift, axis))
            floats.add(f"{name}/normalize")
    changed = replace(with_graph(model, graph), preprocessing=new)
    return PixelModel(changed, dict.fromkeys(pixels, grid), frozenset(floats))


def as_inputs(floats: Model, quantized: Model, sample: Sample) -> dict[str, Array]:
    """A sample of the float model, as the quantized one takes it."""
    before, found = floats.entry().inputs, dict(sample)
    old, new = floats.preprocessing, quantized.preprocessing
    if old is not None and new is not None and old != new:
        gain, shift = _between(old, new)
        for name, axis in pictures(floats).items():
            found[name] = found[name] * _along(gain, axis) + _along(shift, axis)
    for name, value in quantized.entry().inputs.items():
        if value.quantization is not None and before[name].quantization is None:
            found[name] = value.quantization.quantize(found[name])
    return found


def pictures(model: Model) -> dict[str, int]:
    """The inputs that the stored pre-processing is for, each with its axis of colours, counted from the end."""
    steps, found = model.preprocessing or Preprocessing(), {}
    axes = {Layout.NCHW: (-3,), Layout.NHWC: (-1,), None: (-3, -1)}[steps.layout]
    channels = (3,) if max(len(steps.mean), len(steps.std)) > 1 else (1, 3)
    for name, value in model.entry().inputs.items():
        fitting = [
            axis for axis in axes if is_float(value) and value.type.rank in (3, 4) and value.shape[axis] in channels
        ]
        if len(fitting) == 1:
            found[name] = fitting[0]
    return found


def pixel_bounds(model: Model, name: str) -> tuple[Array, Array] | None:
    """What black and white become in an input, to broadcast against it, if the pre-processing says."""
    axis, steps = pictures(model).get(name), model.preprocessing
    if axis is None or steps is None:
        return None
    gain, shift = _between(Preprocessing(), steps)
    return _along(shift, axis), _along(gain + shift, axis)


def _between(source: Preprocessing, target: Preprocessing) -> tuple[Array, Array]:
    """The gain and shift of each channel that turn one normalization into the other."""
    return np.divide(source.std, target.std), np.subtract(source.mean, target.mean) / target.std


def _along(numbers: Array, axis: int) -> Array:
    return numbers.astype(np.float32).reshape(-1, *(1,) * (-1 - axis))


def _first_layers(graph: Graph, value: Value, axis: int) -> list[Node]:
    """The convolutions that read the picture, if nothing else does."""
    if axis == -3:
        if (turn := graph.sole_consumer(value)) is None or turn.op != ops.TO_NHWC:
            return []
        value = turn.output
    readers = graph.consumers(value)
    foldable = all(is_layer(node) and isinstance(node.op, ops.Conv) for node in readers)
    return readers if foldable and value not in graph.outputs else []


def _folded(
    graph: Graph, layers: list[Node], gain: Array, shift: Array, grid: Quantization, pixels: list[Value]
) -> Graph:
    """The graph in which the `layers` apply `x * gain + shift` themselves. Their inputs are added to `pixels`."""
    b, colour = Builder(), grid.dequantize(grid.quantize(-shift / gain))
    for node in graph.nodes:
        if not (has_op(node, ops.Conv) and node in layers):
            b.add(node)
            continue
        op, (x, weight, *bias) = node.op, node.inputs
        pixels.append(x)
        if colour.any():
            with b.named(f"{node.name}/frame"):
                x, op = _framed(b, x, op.padding, colour, pixels), replace(op, padding=ops.NO_PADDING)
        grouped = weight.real.reshape(groups(node), int(weight.shape[0]) // groups(node), -1, int(weight.shape[3]))
        gains, shifts = (numbers.reshape(groups(node), 1, 1, -1) for numbers in (gain, shift))
        offsets = (grouped * shifts).sum(axis=(2, 3)).ravel() + (bias[0].real if bias else 0)
        weight = constant((grouped * gains).reshape(weight.type.static_shape).astype(np.float32), name=weight.name)
        bias = [constant(offsets.astype(np.float32), name=f"{node.name}.bias")]
        b.add(Node(op, (x, weight, *bias), node.outputs, node.name))
    return Graph(graph.inputs, tuple(b.nodes), graph.outputs)


def _framed(b: Builder, x: Value, padding: Padding, colour: Array, pixels: list[Value]) -> Value:
    def strip(axis: int, width: dims.Dim) -> list[Value]:
        shape = (*x.shape[:axis], width, *x.shape[axis + 1 :])
        if dims.is_static(shape):
            return [constant(np.broadcast_to(colour, dims.static(shape)))] if width else []
        pixels.append(b(ops.Broadcast(shape), constant(colour)))
        return [pixels[-1]]

    for axis in 2, 1:
        if len(parts := [*strip(axis, padding[2 * axis - 2]), x, *strip(axis, padding[2 * axis - 1])]) > 1:
            pixels.append(x := b(ops.Concat(axis), *parts))
    return x


def _normalized(graph: Graph, value: Value, gain: Array, shift: Array) -> Graph:
    b = Builder()
    with b.named(f"{value.name}/normalize"):
        new = b(ops.ADD, b(ops.MUL, value, constant(gain)), constant(shift))
    for node in graph.nodes:
        b.add(replace(node, inputs=tuple(new if x is value else x for x in node.inputs)))
    return Graph(graph.inputs, tuple(b.nodes), tuple(new if x is value else x for x in graph.outputs))
