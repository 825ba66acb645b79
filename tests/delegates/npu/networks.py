"""Quantized graphs for the NPU's tests, built by hand or at random, and ways to run them."""

import math
import random
from dataclasses import replace
from itertools import combinations

import numpy as np

from pocketgraph.converter.partition.integer_forms import with_integer_forms
from pocketgraph.delegates.npu.compiler import Settings, compile_graph
from pocketgraph.delegates.npu.compiler.cuts import least_bytes
from pocketgraph.delegates.npu.compiler.lowering import lower
from pocketgraph.delegates.npu.compiler.settings import SWITCHES
from pocketgraph.delegates.npu.delegate import NpuProgram, machine_of
from pocketgraph.delegates.npu.encoding import decode, encode
from pocketgraph.delegates.npu.figures import measure
from pocketgraph.delegates.npu.verifier import verify
from pocketgraph.schema import ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.evaluate import evaluate_graph
from pocketgraph.schema.fixed_point import PROBABILITIES
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import DType, Quantization, Rounding

_LEAST_ROWS = 5  # Of any axis that an input of indices is for.
_DEFAULT_MACHINE = machine_of(None)
_WEIGHTS = "even", "peaked", "sparse", "int4"


def machine(sram_bytes, **changes):
    return replace(_DEFAULT_MACHINE, **{"macs_per_cycle": 256, "sram_bytes": sram_bytes, **changes})


class Net(Builder):
    """Scales are chosen so that tensors use their range without saturating much."""

    def __init__(self, seed=0, dtype=DType.INT8):
        super().__init__()
        self.rng, self.dtype = np.random.default_rng(seed), dtype

    def scale(self, reach=4.0):
        low, high = self.dtype.range
        zero_point = 0 if self.dtype is DType.INT16 else (low + high) // 2 + int(self.rng.integers(-20, 20))
        return Quantization(self.dtype, self.rng.uniform(0.8, 1.25) * 2 * reach / (high - low), zero_point)

    def image(self, *shape):
        return self.input(f"x{len(self.inputs)}", shape, quantization=self.scale())

    def noise(self, *shape):
        return self.constant(self.rng.integers(*self.dtype.range, shape), self.scale())

    def weighted(self, op, x, shape, bias=True, weights="even"):
        """The `weights` are "even", which no code can pack, or "peaked", "sparse" or "int4"."""
        if weights in ("even", "int4"):
            steps = self.rng.integers(-127, 128, shape) if weights == "even" else self.rng.integers(-8, 8, shape)
        else:
            steps = np.rint(self.rng.laplace(0, 12, shape)).clip(-128, 127).astype(int)
            steps *= self.rng.random(shape) < (0.15 if weights == "sparse" else 1)
        scales = self.rng.uniform(0.7, 1.3, shape[0]) / max(steps.std(), 1) / math.sqrt(math.prod(shape[1:]))
        operands = [self.constant(steps, Quantization(DType.INT4 if weights == "int4" else DType.INT8, scales, 0, 0))]
        if bias:
            stored = Quantization(
                DType.INT64 if x.dtype.bits == 16 else DType.INT32, scales * x.quantization.scale, 0, 0
            )
            operands.append(self.constant(stored.quantize(self.rng.normal(0, 0.3, shape[0])), stored))
        return self(op, x, *operands, quantization=self.scale())

    def conv(self, x, channels, size=1, stride=1, groups=1, weights="even"):
        op = ops.Conv((stride, stride), (size // 2,) * 4, groups=groups)
        return self.weighted(op, x, (channels, size, size, x.shape[3] // groups), weights=weights)

    def apply_scaled(self, op, *inputs):
        return self(op, *inputs, quantization=self.scale())

    def bottleneck(self, x, expansion=6):
        wide = self.conv(x, x.shape[3] * expansion)
        wide = self.conv(wide, wide.shape[3], 3, groups=wide.shape[3])
        return self.apply_scaled(ops.ADD, x, self.conv(wide, x.shape[3]))

    def linear(self, x, channels):
        return self.weighted(ops.Linear(), x, (channels, x.shape[-1]))

    def excite(self, x):
        mean = self.apply_scaled(ops.Reduce(ops.ReduceKind.MEAN, (1, 2), True), x)
        gate = self.apply_scaled(ops.Unary(ops.UnaryKind.SIGMOID), self.conv(mean, x.shape[3]))
        return self.apply_scaled(ops.MUL, x, gate)

    def shuffle(self, *parts):
        joined = self(ops.Concat(3), *parts, quantization=parts[-1].quantization)
        grouped = self.reshape(joined, (*joined.shape[:3], len(parts), parts[0].shape[3]))
        return self.reshape(self.transpose(grouped, (0, 1, 2, 4, 3)), joined.shape)

    def norm(self, x, centres=True, quantization=None):
        parameters = (
            self.constant(self.rng.normal(mean, 0.3, x.shape[-1]).astype(np.float32)) for mean in (1, 0)[: 1 + centres]
        )
        op = (ops.LayerNorm if centres else ops.RmsNorm)(integer=True)
        return self(op, x, *parameters, quantization=quantization or self.scale())

    def attend(self, x, heads, size, mask=None, causal=False):
        """On (1, tokens, channels). `integer_forms` turns it into the ops that the NPU takes."""
        tokens, packed = x.shape[1], self.linear(x, 3 * heads * size)
        parts = (self.slice(packed, 2, part * heads * size, heads * size) for part in range(3))
        operands = [self.transpose(self.reshape(part, (1, tokens, heads, size)), (0, 2, 1, 3)) for part in parts]
        mixed = self.apply_scaled(ops.Attention(size**-0.5, causal), *operands, *([] if mask is None else [mask]))
        return self.reshape(self.transpose(mixed, (0, 2, 1, 3)), (1, tokens, heads * size))

    def encoder_block(self, x, heads):
        width = x.shape[2]
        x = self.apply_scaled(ops.ADD, x, self.linear(self.attend(self.norm(x), heads, width // heads), width))
        hidden = self.apply_scaled(ops.Unary(ops.UnaryKind.GELU), self.linear(self.norm(x), 4 * width))
        return self.apply_scaled(ops.ADD, x, self.linear(hidden, width))

    def indices(self, *shape):
        return self.input(f"x{len(self.inputs)}", shape, [DType.INT32, DType.INT64][self.rng.integers(2)])


def integer_forms(graph):
    return with_integer_forms(Model.of(graph)).graph


def residual_network(size=32, blocks=2):
    net = Net()
    x = net.conv(net.image(1, size, size, 3), 8, 3)
    for _ in range(blocks):
        x = net.bottleneck(x)
    return net.graph(net.conv(x, 4, 3, 2))


def random_inputs(graph, seed=0):
    rng = np.random.default_rng(seed)
    ranges = (x.dtype.range if x.quantization else (-_LEAST_ROWS, _LEAST_ROWS - 1) for x in graph.inputs)
    return [
        rng.integers(*ends, x.shape, x.dtype.numpy, endpoint=True) for x, ends in zip(graph.inputs, ranges, strict=True)
    ]


def run_program(program, graph, inputs):
    outputs = [np.zeros(value.shape, value.dtype.numpy) for value in graph.outputs]
    program.run(inputs, outputs, np.zeros(0, np.uint8))
    return outputs


def assert_exact(graph, compiled, rounding=Rounding.FLOAT32):
    inputs = random_inputs(graph)
    for actual, expected in zip(
        run_program(NpuProgram(compiled), graph, inputs), evaluate_graph(graph, inputs, rounding), strict=True
    ):
        np.testing.assert_array_equal(actual, expected)


def _window(net, rng, x):
    size = [rng.randint(1, 4) for _ in range(2)]
    dilations, strides = (tuple(rng.choice([1, 1, 1, 2, 3]) for _ in range(2)) for _ in range(2))
    kind = rng.choice(["conv", "conv", "conv", "max", "average"])
    padding = []
    for axis in range(2):
        reach = (size[axis] - 1) * (1 if kind == "average" else dilations[axis]) + 1
        before = rng.randint(0, reach - (kind != "conv"))
        padding += [before, max(rng.randrange(reach), reach - before - x.shape[1 + axis])]
    padding = tuple(padding)
    if kind == "max":
        return net(ops.MaxPool(tuple(size), strides, padding, dilations), x)
    if kind == "average":
        counted = rng.choice([padding, (0, 0, 0, 0)])
        return net(ops.AveragePool(tuple(size), strides, padding, counted), x, quantization=x.quantization)
    groups = rng.choice([1, 1, *(count for count in (2, 3, x.shape[3]) if x.shape[3] % count == 0)])
    channels = groups * rng.randint(1, max(24 // groups, 2))
    op = ops.Conv(strides, padding, dilations, groups, rng.choice([(-math.inf, math.inf), (-1.0, 2.0)]))
    return net.weighted(op, x, (channels, *size, x.shape[3] // groups), rng.random() < 0.8, rng.choice(_WEIGHTS))


def _branches(net, rng, x):
    other = x
    for _ in range(rng.randint(1, 3)):
        other = net.conv(other, x.shape[3], rng.choice([1, 3, 5]))
    if rng.random() < 0.6:
        return net.apply_scaled(rng.choice([ops.ADD, ops.SUB, ops.MUL]), *rng.sample([x, other], 2))
    return net(ops.Concat(rng.randint(1, 3)), other, x, quantization=x.quantization) if x.dtype.bits == 8 else other


def _broadcast(net, rng, x):
    axes = tuple(sorted(rng.sample([1, 2, 3], rng.randint(1, 3))))
    kind = rng.choice([ops.ReduceKind.MEAN, ops.ReduceKind.MEAN, ops.ReduceKind.MAX, ops.ReduceKind.MIN])
    other = net(ops.Reduce(kind, axes, True), x, quantization=x.quantization)
    other = rng.choice([other, other, x, net.noise(*other.shape[1:])])
    return net.apply_scaled(rng.choice([ops.ADD, ops.MUL]), x, other)


def _table(net, rng, x):
    op = rng.choice([ops.Unary(ops.UnaryKind.HARD_SWISH), ops.Unary(ops.UnaryKind.TANH), ops.LeakyRelu(0.3)])
    return net.apply_scaled(op, x) if x.dtype.bits == 8 else x


def _slice(net, rng, x):
    axis, step = rng.randint(1, 3), rng.choice([1, 1, 1, 2, -1])
    start = rng.randint(0, x.shape[axis] // 3)
    first, length = ops.Slice.extent(x.shape[axis], start if step > 0 else -1 - start, None, step)
    return net(ops.Slice.along(x.shape, axis, first, length, step), x)


def _pad(net, rng, x):
    mode = rng.choice([ops.PadMode.CONSTANT] * 4 + list(ops.PadMode))
    sides = [(0, rng.randint(0, 3), rng.randint(0, 2), rng.randint(0, mode is ops.PadMode.CONSTANT)) for _ in range(2)]
    return net(ops.Pad(*sides, mode, 0.5), x)


def _resize(net, rng, x):
    interpolation = rng.choice([ops.Interpolation.NEAREST, ops.Interpolation.LINEAR])
    return net(
        ops.Resize((rng.randint(1, 30), rng.randint(1, 12)), interpolation, rng.choice(list(ops.Coordinates))), x
    )


def _rearrange(net, rng, x):
    order = (0, *rng.sample([1, 2, 3], 3))
    return net(rng.choice([ops.Transpose(order), ops.Reshape(tuple(x.shape[axis] for axis in order))]), x)


def _dense(net, rng, x):
    match rng.randrange(4):
        case 0:
            return net.weighted(ops.Linear(), x, (rng.randint(1, 40), x.shape[3]))
        case 1:
            return net(ops.Matmul(True), x, x, quantization=net.scale(8 * x.shape[3] ** 0.5))
        case 2:
            return net(ops.Matmul(), x, net.noise(x.shape[3], 9), quantization=net.scale(8 * x.shape[3] ** 0.5))
    scale = PROBABILITIES if x.dtype is DType.INT8 else net.scale(1)
    return net(ops.Softmax(rng.randint(1, 3)), x, quantization=scale) if x.dtype.bits == 8 else x


def _patches(net, rng, x):
    across = rng.choice([size for size in (1, 4, 5, 6) if x.shape[2] % size == 0])
    down, size = rng.choice([2, 4, 5]), rng.randint(1, min(x.shape[1], 5))
    shape = rng.randint(1, 16), size, across, x.shape[3]
    return net.weighted(ops.Conv((down, across)), x, shape, weights=rng.choice(_WEIGHTS))


def _split_and_join(net, rng, x):
    half = x.shape[3] // 2
    if not half:
        return net.conv(x, 8, stride=2)
    kept, other = net.slice(x, 3, 0, half), net.conv(net.slice(x, 3, half, half), half, 3, groups=rng.choice([1, half]))
    kept = rng.choice([kept, net(ops.Quantize(), kept, quantization=other.quantization)])
    return (
        net.shuffle(kept, other)
        if rng.random() < 0.6
        else net(ops.Concat(3), other, kept, quantization=other.quantization)
    )


def _excite(net, rng, x):
    return net.excite(net.conv(x, x.shape[3] * 4)) if x.dtype.bits == 8 else x


def _norm(net, rng, x):
    wide = net.norm(x, rng.random() < 0.7, Quantization(DType.INT16, 1 / 4096))
    return rng.choice([net.apply_scaled(ops.Quantize(), wide), net.norm(wide)])


def _rescale(net, rng, x):
    other = Net(rng.randrange(100), rng.choice([DType.INT8, DType.UINT8, DType.INT16])).scale(rng.choice([1, 4, 9]))
    return net.apply_scaled(ops.Quantize(), net(ops.Quantize(), x, quantization=other))


def _attention(net, rng, x):
    tokens, heads = x.shape[1], rng.randint(1, 3)
    hidden = np.where(net.rng.random((rng.choice([1, tokens]), tokens)) < 0.3, -np.inf, 0).astype(np.float32)
    mask = rng.choice([None, net.constant(hidden)])
    mixed = net.attend(
        net.reshape(x, (1, tokens, x.shape[2] * x.shape[3])), heads, rng.randint(2, 8), mask, rng.random() < 0.3
    )
    return net.reshape(mixed, (1, tokens, heads, mixed.shape[2] // heads))


def _gather(net, rng, x):
    axis = rng.randint(1, 3)
    if x.shape[axis] >= _LEAST_ROWS and rng.random() < 0.5:
        return net(ops.Gather(axis), x, net.indices(rng.randint(1, 9)))
    return net.apply_scaled(ops.ADD, x, net(ops.Gather(), net.noise(40, x.shape[3]), net.indices(*x.shape[:3])))


_MOVES = [_window] * 5 + [_branches] * 3 + [_broadcast, _table, _table, _slice, _pad, _resize, _rearrange, _dense]
_MOVES += [_patches, _split_and_join, _excite, _norm, _rescale, _attention, _gather]


def random_graph(seed):
    rng = random.Random(seed)
    net = Net(seed, rng.choice([DType.INT8] * 4 + [DType.UINT8, DType.INT16]))
    values = [net.image(1, rng.randint(1, 30), rng.randint(1, 20), rng.randint(1, 8)) for _ in range(rng.randint(1, 2))]
    while len(net.nodes) < 12:
        values.append(rng.choice(_MOVES)(net, rng, values[-1] if rng.random() < 0.8 else rng.choice(values)))
    made = [node.output for node in net.nodes]
    return integer_forms(net.graph(*dict.fromkeys([made[-1], *rng.sample(made, rng.randint(0, 2))])))


def random_machine(seed, least_bytes):
    rng = random.Random(seed)
    return machine(
        min(least_bytes * rng.choice([1, 2, 4, 10, 30, 300]), 1 << 22),
        macs_per_cycle=rng.choice([4, 32, 100, 256, 2048]),
        vector_lanes=rng.choice([1, 16, 256]),
        dram_bytes_per_cycle=rng.choice([1, 8, 24]),
        decoder_weights_per_cycle=rng.choice([1, 16, 64]),
        dram_latency_cycles=rng.choice([1, 32, 500]),
    )


def check_random_graph(seed):
    """On a random machine, with random switches."""
    graph, rng, rounding = random_graph(seed), random.Random(seed), list(Rounding)[seed % 2]
    settings = Settings(**{switch: rng.random() < 0.85 for switch in SWITCHES})
    network = lower(graph, machine(1), rounding, settings)
    least = max(least_bytes(network, machine(1), settings, index) for index in range(len(network.layers)))
    chip = random_machine(seed, least)
    compiled = compile_graph(graph, chip, rounding, settings)
    assert decode(encode(compiled.executable)) == compiled.executable
    verify(compiled.executable, compiled.network)
    assert_exact(graph, compiled, rounding)
    for one, other in combinations(compiled.executable.allocations[:200], 2):
        share_bytes = max(one.address, other.address) < min(one.address + one.size, other.address + other.size)
        assert not share_bytes or one.last < other.first or other.last < one.first
    figures = measure(compiled)
    assert figures.sram_peak_bytes <= chip.sram_bytes
    assert figures.cycles >= figures.cycles_bound
    assert figures.dram_bytes >= figures.dram_bound_bytes
    return compiled
