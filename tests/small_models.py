"""Small models that between them use each part of the file format."""

from dataclasses import replace

import numpy as np

from pocketgraph.schema import dims, ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.graph import constant
from pocketgraph.schema.model import Entry, Layout, Model, Preprocessing
from pocketgraph.schema.types import DType, Quantization


def floats(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def classifier(batch=1):
    """Takes `image` (batch, 3, 8, 8), and gives four `scores`."""
    b = Builder()
    x = b(ops.TO_NHWC, b.input("image", (batch, 3, 8, 8)))
    for i, (inputs, outputs) in enumerate([(3, 8), (8, 16)]):
        with b.named(f"conv{i}"):
            weight = floats(i, outputs, 3, 3, inputs) / np.float32(3 * inputs**0.5)
            x = b(
                ops.RELU, b(ops.Conv(padding=(1, 1, 1, 1)), x, b.constant(weight), b.constant(floats(5, outputs) / 4))
            )
    with b.named("pool"):
        x = b(ops.Reduce(ops.ReduceKind.MEAN, (1, 2)), x)
    with b.named("head"):
        x = b(ops.Linear(), x, b.constant(floats(2, 4, 16)), b.constant(floats(3, 4)))
    steps = Preprocessing((0.5,), (0.25,), 0, Layout.NCHW)
    return replace(Model.of(b.graph(x), ("scores",)), preprocessing=steps, labels=("ant", "bee", "猫", "dog"))


def counter():
    """`add` adds its input to a state and gives the sum; `read` gives twice the state."""
    b = Builder()
    total = b(ops.ADD, b.input("x", (2,)), b.input("total", (2,)))
    add = Entry("add", b.graph(total, total), ("x",), ("sum",), ("total",), ("total",))
    b = Builder()
    state = b.input("total", (2,))
    read = Entry("read", b.graph(b(ops.ADD, state, state)), (), ("twice",), ("total",))
    return Model((add, read), {"total": constant(np.array([10, 20], np.float32))})


def collatz():
    """How many steps the integer `n` takes to reach 1: a branch inside a loop."""

    def graph(build):
        b = Builder()
        n, steps = b.input("n", (), DType.INT32), b.input("steps", (), DType.INT32)
        return b.graph(*build(b, n, steps, lambda number: b.constant(np.int32(number))))

    halve = graph(lambda b, n, _, c: [b(ops.Binary(ops.BinaryKind.FLOOR_DIV), n, c(2))])
    triple = graph(lambda b, n, _, c: [b(ops.ADD, b(ops.MUL, n, c(3)), c(1))])

    def step(b, n, steps, c):
        even = b(ops.Compare(ops.CompareKind.EQUAL), b(ops.Binary(ops.BinaryKind.MOD), n, c(2)), c(0))
        return b(ops.If(halve, triple), even, n, steps), b(ops.ADD, steps, c(1))

    loop = ops.While(graph(lambda b, n, _, c: [b(ops.Compare(ops.CompareKind.NOT_EQUAL), n, c(1))]), graph(step))
    b = Builder()
    return Model.of(b.graph(b.apply(loop, [b.input("n", (), DType.INT32), b.constant(np.int32(0))])[1]), ("steps",))


def embedder():
    """The mean of the rows of a block-wise int4 table at `ids` (1, tokens), with `tokens` from 1 to 32."""
    b = Builder()
    rows = np.arange(10 * 8).reshape(10, 8) % 15 - 7
    table = b.constant(rows, Quantization(DType.INT4, np.arange(1, 21).reshape(10, 2) / 8, axis=1, block_size=4))
    found = b(ops.Gather(), table, b.input("ids", (1, dims.symbol("tokens", 1, 32)), DType.INT64))
    return Model.of(b.graph(b(ops.Reduce(ops.ReduceKind.MEAN, (1,)), found)), ("mean",))


def quantized_dense():
    """Float in and out, with an int8 layer between: `y = x @ [[1, 2], [3, -4]].T`, in steps of 1/8."""
    b = Builder()
    eighths = Quantization(DType.INT8, 1 / 8)
    x = b(ops.Quantize(), b.input("x", (1, 2)), quantization=eighths)
    weight = b.constant([[2, 4], [12, -16]], Quantization(DType.INT8, [1 / 2, 1 / 4], axis=0))
    return Model.of(b.graph(b(ops.Dequantize(), b(ops.Linear(), x, weight, quantization=eighths))), ("y",))


ALL = classifier, counter, collatz, embedder, quantized_dense
