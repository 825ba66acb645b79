"""Random ops. A node's own `seed` names a sequence of one runtime's generator, and is passed over."""

from __future__ import annotations

from typing import Any

from pocketgraph.converter.formats.onnx.reader.builder import OnnxBuilder
from pocketgraph.converter.formats.onnx.reader.table import Ints, Table
from pocketgraph.converter.formats.onnx.tables import dtype_of
from pocketgraph.schema import ops
from pocketgraph.schema.dims import Shape
from pocketgraph.schema.graph import Value
from pocketgraph.schema.selection import sampled_classes
from pocketgraph.schema.types import DType

table = Table()


def _normal(b: OnnxBuilder, shape: Shape, *, mean: float = 0.0, scale: float = 1.0, seed: float = 0.0) -> Value:
    return b.plus(b.times(b.draw("normal", shape), scale), mean)


def _uniform(b: OnnxBuilder, shape: Shape, *, low: float = 0.0, high: float = 1.0, seed: float = 0.0) -> Value:
    return b.plus(b.times(b.draw("uniform", shape), high - low), low)


def _typed(b: OnnxBuilder, x: Value, dtype: int | None, default: DType) -> Value:
    return b.widened(b.cast(x, default if dtype is None else dtype_of(dtype)))


@table("RandomNormal", like=[_normal])
def random_normal(b: OnnxBuilder, *, shape: Ints, dtype: int = 1, **attributes: Any) -> Value:
    return _typed(b, _normal(b, shape, **attributes), dtype, DType.FLOAT32)


@table("RandomUniform", like=[_uniform])
def random_uniform(b: OnnxBuilder, *, shape: Ints, dtype: int = 1, **attributes: Any) -> Value:
    return _typed(b, _uniform(b, shape, **attributes), dtype, DType.FLOAT32)


@table("RandomNormalLike", like=[_normal])
def random_normal_like(b: OnnxBuilder, x: Value, *, dtype: int | None = None, **attributes: Any) -> Value:
    return _typed(b, _normal(b, x.shape, **attributes), dtype, x.type.real.dtype)


@table("RandomUniformLike", like=[_uniform])
def random_uniform_like(b: OnnxBuilder, x: Value, *, dtype: int | None = None, **attributes: Any) -> Value:
    return _typed(b, _uniform(b, x.shape, **attributes), dtype, x.type.real.dtype)


@table("Bernoulli")
def bernoulli(b: OnnxBuilder, x: Value, *, dtype: int | None = None, seed: float = 0.0) -> Value:
    real = x.type.real.dtype
    return _typed(b, b.compare("less", b.cast(b.draw("uniform", x.shape), real), x), dtype, real)


@table("Multinomial")
def multinomial(b: OnnxBuilder, logits: Value, *, dtype: int = 6, sample_size: int = 1, seed: float = 0.0) -> Value:
    weights = b(ops.Softmax(1), b.cast(logits, DType.FLOAT32))
    return b.cast(sampled_classes(b, weights, sample_size), dtype_of(dtype))
