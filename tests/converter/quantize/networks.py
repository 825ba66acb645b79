"""Small seeded networks, and the means to quantize and judge them."""

import numpy as np

from pocketgraph.converter.options import QuantizeOptions, Scheme
from pocketgraph.converter.quantize import quantize
from pocketgraph.schema import ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.model import Model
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
        bias = self.rng.normal(size=channels) * 0.1 * gains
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


def quantized(model, scheme="int8", samples=None, **options):
    return quantize(model, QuantizeOptions(Scheme(scheme), **options), samples or noise(model)).model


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
