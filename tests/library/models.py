"""Small models for the library, beside those of tests/small_models.py."""

from dataclasses import replace

import numpy as np

from pocketgraph.delegates.cpu import program
from pocketgraph.schema import dims, ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.model import Model
from pocketgraph.schema.randomness import with_key
from pocketgraph.schema.types import DType
from tests import small_models
from tests.small_models import floats


def save(model, path):
    """With its stored program."""
    program.save(model, path)
    return path


def identity(shape, dtype=DType.FLOAT32, quantization=None, preprocessing=None):
    """Gives its input `x` back."""
    b = Builder()
    x = b.input("x", shape, dtype, quantization)
    return replace(Model.of(b.graph(x)), preprocessing=preprocessing)


def two_outputs():
    """Of `x` (1000,), its first element and then its double."""
    b = Builder()
    x = b.input("x", (1000,))
    return Model.of(b.graph(b.slice(x, 0, 0, 1), b.plus(x, x)))


def convolutions():
    """Takes `image` (1, height, width, 16), each from 4 to 40. It is wide enough for Winograd's algorithm."""
    b = Builder()
    x = b.input("image", (1, dims.symbol("height", 4, 40), dims.symbol("width", 4, 40), 16))
    x = b(ops.RELU, b(ops.Conv(padding=(1, 1, 1, 1)), x, b.constant(floats(0, 32, 3, 3, 16) / 12)))
    x = b(ops.Conv((2, 2), (1, 1, 1, 1), groups=32), x, b.constant(floats(1, 32, 3, 3, 1) / 3))
    return Model.of(b.graph(b(ops.Conv(), x, b.constant(floats(2, 5, 1, 1, 32) / 6))))


def encoder():
    """A layer of a text model, on `ids` below 10 and `mask`, each (1, length), with `length` from 1 to 64."""
    b, length = Builder(), dims.symbol("length", 1, 64)
    ids, mask = b.input("ids", (1, length), DType.INT64), b.input("mask", (1, length), DType.INT64)
    positions = b(ops.Gather(), b.constant(floats(0, 64, 16)), b(ops.Arange(length)))
    x = b.plus(b(ops.Gather(), b.constant(floats(1, 10, 16)), ids), positions)
    x = b(ops.LayerNorm(), x, b.constant(floats(2, 16)), b.constant(floats(3, 16)))

    def heads(seed):
        projected = b(ops.Linear(), x, b.constant(floats(seed, 16, 16) / 4))
        return b.transpose(b.reshape(projected, (1, length, 2, 8)), (0, 2, 1, 3))

    is_seen = b.reshape(b.compare("not_equal", mask, 0), (1, 1, 1, length))
    bias = b.where(is_seen, b.constant(np.float32(0)), -1e9)
    mixed = b(ops.Attention(8**-0.5), heads(4), heads(5), heads(6), bias)
    tokens = b.reshape(b.transpose(mixed, (0, 2, 1, 3)), (1, length, 16))
    return Model.of(b.graph(tokens, b.reduce("sum", mask, (1,))), ("tokens", "count"))


def selector():
    """Of `x` (6,), the elements above 0, each with a uniform draw added, and then their sum."""
    b = Builder()
    x = b.input("x", (6,))
    kept = b(ops.Gather(), x, b.true_positions(b.compare("greater", x, 0)))
    noisy = b.plus(kept, b.draw("uniform", kept.shape))
    return with_key(Model.of(b.graph(noisy, b.reduce("sum", kept, [0]))))


ALL = *small_models.ALL, convolutions, encoder, selector
