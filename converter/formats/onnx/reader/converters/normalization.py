"""Normalization layers. `stash_type` asks for statistics in at least float32, which they always are here."""

from __future__ import annotations

from pocketgraph.converter.formats.onnx.reader.builder import OnnxBuilder
from pocketgraph.converter.formats.onnx.reader.table import Table
from pocketgraph.schema import dims, ops
from pocketgraph.schema.builder import axis_of
from pocketgraph.schema.errors import require
from pocketgraph.schema.graph import Value

table = Table()


@table("BatchNormalization")
def batch_norm(
    b: OnnxBuilder,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Value:
    """Training mode is also how PyTorch exports a layer that keeps no statistics, and so takes those of the batch."""
    require(not any(b.wanted[1:]), "it updates its statistics; export the model for inference")
    if training_mode:
        axes = [axis for axis in range(x.type.rank) if axis != 1]
        centred = b.binary("sub", x, b.reduce("mean", x, axes))
        factor = b.unary("rsqrt", b.plus(b.reduce("mean", b.times(centred, centred), axes), epsilon))
        return _scaled(b, b.times(centred, factor), scale, bias)
    parameters = [b.reshape(b.cast(p, x.type.real.dtype), (-1,)) for p in (scale, bias, mean, variance)]
    op, last = ops.BatchNorm(epsilon), x.type.rank - 1
    if not spatial or last < 1:
        return b.reshape(b(op, b.reshape(x, (x.shape[0], -1)), *parameters), x.shape)
    return b.move_axis(b(op, b.move_axis(x, 1, last), *parameters), last, 1)


def _normalized(b: OnnxBuilder, op: ops.Op, x: Value, axis: int, scale: Value, bias: Value | None) -> Value:
    """`op` over all the axes from `axis` on. Parameters that vary along other axes are applied after it."""
    inner = x.shape[axis:]
    size = dims.product(inner)
    inside = scale.shape == inner and (bias is None or bias.shape == inner)
    parameters = [b.reshape(scale, (size,)) if inside else b.full((size,), 1, x)]
    if isinstance(op, ops.LayerNorm):
        parameters.append(b.reshape(bias, (size,)) if inside and bias else b.full((size,), 0, x))
    y = b.reshape(b(op, b.reshape(x, (*x.shape[:axis], size)), *parameters), x.shape)
    return y if inside else b.plus(b.times(y, scale), bias)


@table("LayerNormalization")
def layer_norm(
    b: OnnxBuilder,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value | None:
    if any(b.wanted[1:]):
        return None
    return _normalized(b, ops.LayerNorm(epsilon), x, axis_of(axis, x.type.rank), scale, bias)


@table("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(
    b: OnnxBuilder, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    return _normalized(b, ops.RmsNorm(epsilon), x, axis_of(axis, x.type.rank), scale, None)


@table("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    b: OnnxBuilder,
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, None, None, Value]:
    total = b.plus(b.plus(x, bias), skip)
    return _normalized(b, ops.LayerNorm(epsilon), total, x.type.rank - 1, scale, shift), None, None, total


@table("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    b: OnnxBuilder, x: Value, skip: Value, scale: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> tuple[Value, None, None, Value]:
    total = b.plus(b.plus(x, bias), skip)
    return rms_norm(b, total, scale, epsilon=epsilon), None, None, total


def _standardized(b: OnnxBuilder, x: Value, groups: dims.Dim, epsilon: float) -> Value:
    """As (batch, groups, rest), with each group of mean 0 and variance 1."""
    require(x.type.rank >= 2 and dims.may_equal(x.shape[1] % groups, 0), f"{x.shape} has no {groups} equal groups")
    rows = b.reshape(x, (x.shape[0], groups, dims.product(x.shape[2:]) * (x.shape[1] // groups)))
    return b(ops.LayerNorm(epsilon), rows, b.full(rows.shape[2:], 1, x), b.full(rows.shape[2:], 0, x))


def _scaled(b: OnnxBuilder, x: Value, scale: Value, bias: Value) -> Value:
    return b.plus(b.times(x, b.along(scale, 1, x.type.rank)), b.along(bias, 1, x.type.rank))


@table("InstanceNormalization")
def instance_norm(b: OnnxBuilder, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return _scaled(b, b.reshape(_standardized(b, x, x.shape[1], epsilon), x.shape), scale, bias)


@table("GroupNormalization")
def group_norm(
    b: OnnxBuilder,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    """The parameters are by group before opset 21, and by channel from then on."""
    groups = _standardized(b, x, num_groups, epsilon)
    if b.opset < 21:
        return b.reshape(_scaled(b, groups, scale, bias), x.shape)
    return _scaled(b, b.reshape(groups, x.shape), scale, bias)


@table("LpNormalization")
def lp_norm(b: OnnxBuilder, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    require(p in (1, 2), f"its p is {p}; use 1 or 2")
    total = b.reduce("sum", b.unary("abs", x) if p == 1 else b.times(x, x), [axis_of(axis, x.type.rank)])
    norm = total if p == 1 else b.unary("sqrt", total)
    return b.binary("div", x, b.where(b.compare("not_equal", norm, 0), norm, 1))


@table("LRN")
def local_response_norm(
    b: OnnxBuilder, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    padding = ((size - 1) // 2, size // 2, 0, 0)
    squares = b.reshape(b.times(x, x), (*x.shape[:2], 1, dims.product(x.shape[2:])))
    means = b.reshape(b(ops.AveragePool((size, 1), (1, 1), padding, padding), squares), x.shape)
    return b.times(x, b.binary("pow", b.plus(b.times(means, alpha), bias), -beta))
