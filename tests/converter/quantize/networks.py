"""Small seeded networks, and the means to quantize and judge them."""

import numpy as np

from pocketgraph.converter.options import QuantizeOptions, Scheme
from pocketgraph.converter.quantize import quantize
from pocketgraph.schema import ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import DType
from tests.support import run_reference, sqnr

RELU, RELU6 = ops.RELU.bounds, ops.RELU6.bounds


class Network(Builder):
    def __init__(self, seed=0):
        super().__init__()
        self.rng = np.random.default_rng(seed)

    def floats(self, numbers):
        return self.constant(np.asarray(numbers, np.float32))

    def normal(self, *shape, scale=1.0):
        return self.floats(self.rng.normal(size=shape) * scale)

    def conv(self, name, x, channels, size=3, groups=1, clamp=ops.UNBOUNDED, gains=1.0):
        """`gains` scales each output channel."""
        depth, gains = x.shape[3] // groups, np.broadcast_to(gains, channels)
        weight = self.rng.normal(size=(channels, size, size, depth)) / (size * depth**0.5) * gains[:, None, None, None]
        bias = self.rng.normal(size=channels) * 0.1 * np.minimum(gains, 1)
        op = ops.Conv(padding=(size // 2,) * 4, groups=groups, clamp=clamp)
        with self.named(name):
            return self(op, x, self.floats(weight), self.floats(bias))

    def linear(self, name, x, features, clamp=ops.UNBOUNDED):
        weight = self.normal(features, x.shape[-1], scale=x.shape[-1] ** -0.5)
        with self.named(name):
            return self(ops.Linear(clamp), x, weight, self.normal(features, scale=0.1))

    def model(self, *outputs):
        return Model.of(self.graph(*outputs))


def residual_network(batch=1):
    b = Network()
    x = b.conv("stem", b(ops.TO_NHWC, b.input("x", (batch, 3, 12, 12))), 16, clamp=RELU)
    x = b(ops.MaxPool((2, 2), (2, 2)), x)
    y = b.conv("block.conv2", b.conv("block.conv1", x, 16, clamp=RELU), 16)
    x = b(ops.Binary(ops.BinaryKind.ADD, RELU), x, y)
    return b.model(b.linear("head", b(ops.Reduce(ops.ReduceKind.MEAN, (1, 2)), x), 64))


def noise(model, count=24, seed=1):
    """Samples of unit normal noise."""
    rng = np.random.default_rng(seed)
    shapes = {name: [s if isinstance(s, int) else 2 for s in v.shape] for name, v in model.entry().inputs.items()}
    return [{name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()} for _ in range(count)]


def quantized(model, scheme="int8", samples=None, without=(), **options):
    return quantize(model, QuantizeOptions(Scheme(scheme), **options), samples or noise(model), without=without).model


def outputs(model, samples, index=0):
    return np.stack([run_reference(model, *sample.values())[index] for sample in samples])


def fidelity(model, result, samples=None):
    """The signal to noise of the first output, on samples that calibration did not see."""
    samples = samples or noise(model, 8, seed=2)
    return sqnr(outputs(model, samples), outputs(result, samples))


def summary(model):
    """Each node as `op:type`."""
    return " ".join(f"{node.op.name}:{node.output.dtype}" for node in model.graph.nodes)


def named(model, name):
    return next(node for node in model.graph.nodes if node.name == name)


def inverted_residual():
    """Its expanded channels differ a hundredfold in width, and the depthwise layer undoes that."""
    b, gains = Network(), np.geomspace(0.01, 1, 32)
    x = b.conv("stem", b.input("x", (1, 10, 10, 8)), 16)
    y = b.conv("expand", x, 32, 1, clamp=RELU6, gains=gains)
    y = b.conv("depthwise", y, 32, groups=32, clamp=RELU6, gains=1 / gains)
    return b.model(b.conv("head", b(ops.ADD, x, b.conv("project", y, 16, 1)), 8, 1))


def transformer(tokens=16, width=64, hidden=-np.inf, outliers=False):
    """One encoder block, with a padding mask and two outlier channels after its first norm.

    With `outliers`, two channels of its residual stream are far larger than the rest too, until a last norm.
    """
    b, gains = Network(), np.ones(width)
    gains[[3, 40]] = 40
    ids, shown = b.input("ids", (1, tokens), DType.INT64), b.input("shown", (1, 1, 1, tokens), DType.BOOL)
    with b.named("embedding"):
        x = b(ops.Gather(0), b.normal(50, width), ids)
    y = b(ops.LayerNorm(), x, b.floats(gains), b.floats(np.zeros(width)))

    def heads(name):
        with b.named(name):
            z = b(ops.Linear(), y, b.floats(b.rng.normal(size=(width, width)) / width**0.5 / gains))
        return b(ops.Transpose((0, 2, 1, 3)), b(ops.Reshape((1, tokens, 2, width // 2)), z))

    mask = b(ops.Where(), shown, b.floats(0), b.floats(hidden))
    mixed = b(ops.Attention(0.18), heads("query"), heads("key"), heads("value"), mask)
    mixed = b(ops.Reshape((1, tokens, width)), b(ops.Transpose((0, 2, 1, 3)), mixed))
    x = b(ops.ADD, x, b.linear("out", mixed, width))
    y = b(ops.LayerNorm(), x, b.floats(np.ones(width)), b.floats(np.zeros(width)))
    y = b(ops.Unary(ops.UnaryKind.GELU), b.linear("up", y, 128))
    if not outliers:
        return b.model(b(ops.ADD, x, b.linear("down", y, width)))
    with b.named("down"):
        y = b(ops.Linear(), y, b.normal(width, 128, scale=128**-0.5), b.floats((gains - 1) * 4))
    return b.model(b(ops.LayerNorm(), b(ops.ADD, x, y), b.floats(1 / gains**2), b.floats(np.zeros(width))))


def sentences(count=24, seed=1, tokens=16):
    rng = np.random.default_rng(seed)
    masks = np.arange(tokens) < rng.integers(4, tokens, (count, 1, 1, 1, 1))
    return [{"ids": rng.integers(1, 50, (1, tokens)) * shown[0, 0], "shown": shown} for shown in masks]


def pictures(count=24, size=12, seed=1):
    """Smooth, colourful bytes, as (count, 3, size, size)."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, 3, size, size)).cumsum(2).cumsum(3) * 100 / size + rng.normal(120, 50, (count, 3, 1, 1))
    return x.clip(0, 255).astype(np.uint8)


def fragile(spread=300, classify=False):
    """Behind a function that equalization cannot pass, one layer's channels are of very unlike widths."""
    b, gains = Network(), np.geomspace(1 / spread, 1, 16)
    x = b.conv("second", b.conv("first", b.input("x", (1, 8, 8, 8)), 16, clamp=RELU), 16, clamp=RELU)
    x = b.conv("uneven", x, 16, 1, gains=gains)
    x = b(ops.MaxPool((2, 2)), x)
    with b.named("swish"):
        x = b(ops.Unary(ops.UnaryKind.HARD_SWISH), x)
    x = b.conv("last", b.conv("depthwise", x, 16, groups=16, gains=1 / gains), 16)
    return b.model(b(ops.ArgReduce(ops.ArgKind("argmax"), 3), x) if classify else x)


def gated(activation, offset=0.5):
    """A MobileNetV3 block with learned affine steps, whose wide channels differ a hundredfold in width."""
    b, gains = Network(), np.geomspace(0.01, 1, 32)
    x = b(activation, b.conv("expand", b.input("x", (1, 12, 12, 16)), 32, 1, gains=gains))
    x = b(ops.ADD, b(ops.MUL, x, b.floats([0.7])), b.floats(gains * offset))
    x = b(activation, b.conv("depthwise", x, 32, groups=32, gains=gains[::-1] / gains))
    mean = b(ops.Reduce(ops.ReduceKind.MEAN, (1, 2), True), x)
    x = b(ops.MUL, b(ops.Unary(ops.UnaryKind.SIGMOID), b.conv("gate", mean, 32, 1)), x)
    with b.named("project"):
        return b.model(b(ops.Conv(), x, b.floats(b.rng.normal(size=(16, 1, 1, 32)) / gains[::-1])))
