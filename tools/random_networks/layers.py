"""The layers of a random network, and the ops that each adds to a graph.

Every tensor is (batch, height, width, channels), and any layer can follow any other: one that does not suit its input
adapts to it. So a network is still a network when a layer is taken out or a number is lowered.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from pocketgraph.schema import dims, ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.dims import Shape
from pocketgraph.schema.graph import Graph, Value
from pocketgraph.schema.ops.spatial import NO_PADDING, Padding, same_padding

T = TypeVar("T")

_MOST_ENLARGED = 24
"""A longer side is not enlarged again, which keeps the tensors small."""


class Layer(NamedTuple):
    """The defaults are the simplest values. Each kind reads only the fields that mean something to it."""

    kind: str
    channels: int = 1
    rows: int = 1
    columns: int = 1
    stride: int = 1
    dilation: int = 1
    padded: int = 0
    variant: int = 0
    """Chooses among the forms of a kind, such as the activation functions."""
    output: int = 0
    """Whether its result is an output of the network, as that of the last layer always is."""

    def pick(self, choices: Sequence[T]) -> T:
        return choices[self.variant % len(choices)]


class _Stack(Builder):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.random = np.random.default_rng(0)
        self.results = [self.input("x", shape)]

    def uniform(self, *shape: int, low: float = -1, high: float = 1) -> Value:
        return self.constant(self.random.uniform(low, high, shape).astype(np.float32))

    def weighted(self, op: ops.Op, x: Value, *shape: int, bias: bool = True) -> Value:
        limit = math.sqrt(4 / math.prod(shape[1:]))
        return self(op, x, self.uniform(*shape, low=-limit, high=limit), *([self.uniform(shape[0])] if bias else []))

    def earlier(self, layer: Layer, x: Value, axes: slice = slice(None)) -> Value:
        """An earlier result that has the sizes of `x` on these axes, or else `x` itself."""
        return layer.pick([value for value in self.results[:-1] if value.shape[axes] == x.shape[axes]] or [x])


def build(shape: Shape, layers: Sequence[Layer]) -> Graph:
    stack = _Stack(shape)
    for index, layer in enumerate(layers):
        with stack.named(f"{layer.kind}{index}"):
            stack.results.append(KINDS[layer.kind](stack, layer, stack.results[-1]))
    marked = [value for layer, value in zip(layers, stack.results[1:], strict=True) if layer.output]
    return stack.graph(*dict.fromkeys([stack.results[-1], *marked]))


def _channels(x: Value) -> int:
    return int(x.shape[3])


def _padding(layer: Layer, x: Value, dilation: int) -> Padding:
    """An axis that may be shorter than the window is always padded."""
    amounts: list[dims.Dim] = []
    for size, window in zip(x.shape[1:3], (layer.rows, layer.columns), strict=True):
        fits = dims.at_most((window - 1) * dilation + 1, size)
        stride = layer.stride if layer.padded == 2 else 1  # With a stride, the amounts depend on the size.
        amounts += (0, 0) if fits and not layer.padded else same_padding(size, window, stride, dilation)
    top, bottom, left, right = amounts
    return top, bottom, left, right


def _convolution(b: _Stack, layer: Layer, x: Value, groups: int, channels: int) -> Value:
    op = ops.Conv((layer.stride,) * 2, _padding(layer, x, layer.dilation), (layer.dilation,) * 2, groups)
    return b.weighted(op, x, channels, layer.rows, layer.columns, _channels(x) // groups, bias=layer.variant % 5 < 4)


def _conv(b: _Stack, layer: Layer, x: Value) -> Value:
    return _convolution(b, layer, x, 1, layer.channels)


def _pointwise(b: _Stack, layer: Layer, x: Value) -> Value:
    """It may go back to the channels of an earlier result, so that a residual sum can follow."""
    channels = layer.channels if layer.variant % 2 == 0 else _channels(b.earlier(layer, x, slice(3)))
    return b.weighted(ops.Conv(), x, channels, 1, 1, _channels(x))


def _depthwise(b: _Stack, layer: Layer, x: Value) -> Value:
    return _convolution(b, layer, x, _channels(x), _channels(x) * layer.pick([1, 1, 1, 1, 1, 1, 2]))


def _grouped(b: _Stack, layer: Layer, x: Value) -> Value:
    groups = layer.pick([count for count in (2, 3, 4, 5) if _channels(x) % count == 0] or [1])
    return _convolution(b, layer, x, groups, groups * math.ceil(layer.channels / groups))


def _may_grow(x: Value) -> bool:
    return all(dims.at_most(size, _MOST_ENLARGED) for size in x.shape[1:3])


def _conv_transpose(b: _Stack, layer: Layer, x: Value) -> Value:
    crop = (*same_padding(1, layer.rows), *same_padding(1, layer.columns)) if layer.padded else NO_PADDING
    op = ops.ConvTranspose((layer.stride if _may_grow(x) else 1,) * 2, crop)
    return b.weighted(op, x, layer.channels, layer.rows, layer.columns, _channels(x))


def _linear(b: _Stack, layer: Layer, x: Value) -> Value:
    if layer.variant % 2 and dims.is_static(x.shape[1:]):
        flat = b(ops.Reshape((x.shape[0], dims.product(x.shape[1:]))), x)
        y = b.weighted(ops.Linear(), flat, layer.channels, int(flat.shape[1]))
        return b(ops.Reshape((x.shape[0], 1, 1, layer.channels)), y)
    return b.weighted(ops.Linear(), x, layer.channels, _channels(x))


def _pool(b: _Stack, layer: Layer, x: Value) -> Value:
    window, strides, padding = (layer.rows, layer.columns), (layer.stride,) * 2, _padding(layer, x, 1)
    averages = (ops.AveragePool(window, strides, padding, counted) for counted in (NO_PADDING, padding))
    return b(layer.pick([ops.MaxPool(window, strides, padding), *averages]), x)


def _reduce(b: _Stack, layer: Layer, x: Value) -> Value:
    kinds = ops.ReduceKind.MEAN, ops.ReduceKind.MAX, ops.ReduceKind.SUM
    return b(layer.pick([ops.Reduce(kind, axes, True) for axes in ((1, 2), (1,), (3,)) for kind in kinds]), x)


def _clamp(b: _Stack, layer: Layer, x: Value) -> Value:
    return b(layer.pick([ops.RELU, ops.RELU6, ops.Clamp((-1.0, 1.5))]), x)


def _activation(b: _Stack, layer: Layer, x: Value) -> Value:
    names = "sigmoid", "tanh", "silu", "gelu", "gelu_tanh", "hard_swish", "hard_sigmoid", "elu", "abs", "neg"
    return b(layer.pick([ops.LeakyRelu(0.2), *(ops.Unary(ops.UnaryKind(name)) for name in names)]), x)


def _with_constant(b: _Stack, layer: Layer, x: Value) -> Value:
    op = layer.pick([ops.ADD, ops.MUL, ops.SUB, ops.DIV, ops.Binary(ops.BinaryKind.PRELU)])
    return b(op, x, b.uniform(*([_channels(x)] if layer.channels > 1 else []), low=0.4, high=1.6))


def _residual(b: _Stack, layer: Layer, x: Value) -> Value:
    other = b.earlier(layer, x)
    op = layer.pick([ops.ADD, ops.ADD, ops.MUL, ops.Binary(ops.BinaryKind.MAXIMUM), ops.ADD if other is x else ops.SUB])
    return b(op, *((other, x) if layer.padded else (x, other)))


def _gate(b: _Stack, layer: Layer, x: Value) -> Value:
    """Squeeze and excite."""
    squeezed = b(ops.Reduce(ops.ReduceKind.MEAN, (1, 2), True), x)
    mixed = b.weighted(ops.Conv(), squeezed, _channels(x), 1, 1, _channels(x))
    return b(ops.MUL, x, b(ops.Unary(layer.pick([ops.UnaryKind.SIGMOID, ops.UnaryKind.HARD_SIGMOID])), mixed))


def _concat(b: _Stack, layer: Layer, x: Value) -> Value:
    if layer.padded == 2 and _may_grow(x):
        return b(ops.Concat(1), b.earlier(layer, x), x)
    return b(ops.Concat(3), x, b.earlier(layer, x, slice(3)))


def _norm(b: _Stack, layer: Layer, x: Value) -> Value:
    op, parameters = layer.pick([(ops.BatchNorm(), 4), (ops.LayerNorm(), 2), (ops.BatchNorm(), 4), (ops.RmsNorm(), 1)])
    return b(op, x, *(b.uniform(_channels(x), low=0.3, high=1.3) for _ in range(parameters)))


def _softmax(b: _Stack, layer: Layer, x: Value) -> Value:
    return b(layer.pick([ops.Softmax(3), ops.Softmax(1), ops.LogSoftmax(3)]), x)


def _attention(b: _Stack, layer: Layer, x: Value) -> Value:
    key, value = (b.weighted(ops.Linear(), x, count, _channels(x)) for count in (_channels(x), layer.channels))
    if layer.variant % 3 == 2:
        return b(ops.Matmul(), b(ops.Unary(ops.UnaryKind.TANH), b(ops.Matmul(transpose_b=True), x, key)), value)
    return b(ops.Attention(_channels(x) ** -0.5, causal=layer.variant % 3 == 1), x, key, value)


def _pad(b: _Stack, layer: Layer, x: Value) -> Value:
    mode = layer.pick([ops.PadMode.CONSTANT, ops.PadMode.CONSTANT, ops.PadMode.EDGE, ops.PadMode.REFLECT])
    amounts = [layer.rows // 2 + 1, layer.columns // 2]
    if mode is ops.PadMode.REFLECT:
        amounts = [min(amount, dims.bounds(size)[0] - 1) for amount, size in zip(amounts, x.shape[1:3], strict=True)]
    rows, columns = (max(amount, 0) for amount in amounts)
    return b(ops.Pad((0, rows, columns, 0), (0, rows // 2, columns, 0), mode), x)


def _resize(b: _Stack, layer: Layer, x: Value) -> Value:
    height, width = (size * 2 if _may_grow(x) else dims.ceil_div(size, 2) for size in x.shape[1:3])
    nearest = ops.Interpolation.NEAREST, ops.Coordinates.ASYMMETRIC
    linear = [(ops.Interpolation.LINEAR, each) for each in (ops.Coordinates.HALF_PIXEL, ops.Coordinates.ALIGN_CORNERS)]
    return b(ops.Resize((height, width), *layer.pick([nearest, *linear])), x)


def _slice(b: _Stack, layer: Layer, x: Value) -> Value:
    axis = layer.pick([3, 1, 2])
    start = 1 if dims.at_most(2, x.shape[axis]) else 0
    return b(ops.Slice.along(x.shape, axis, start, dims.ceil_div(x.shape[axis] - start, layer.stride), layer.stride), x)


def _rearrange(b: _Stack, layer: Layer, x: Value) -> Value:
    batch, height, width, channels = x.shape
    choices = [ops.Transpose((0, 2, 1, 3)), ops.Reshape((batch, height * width, 1, channels))]
    return b(layer.pick([*choices, ops.Transpose((0, 1, 3, 2))] if isinstance(width, int) else choices), x)


KINDS: dict[str, Callable[[_Stack, Layer, Value], Value]] = {
    "conv": _conv,
    "pointwise": _pointwise,
    "depthwise": _depthwise,
    "grouped": _grouped,
    "conv_transpose": _conv_transpose,
    "linear": _linear,
    "pool": _pool,
    "reduce": _reduce,
    "clamp": _clamp,
    "activation": _activation,
    "with_constant": _with_constant,
    "residual": _residual,
    "gate": _gate,
    "concat": _concat,
    "norm": _norm,
    "softmax": _softmax,
    "attention": _attention,
    "pad": _pad,
    "resize": _resize,
    "slice": _slice,
    "rearrange": _rearrange,
}
