"""Matrix products, normalization and attention."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pocketgraph.converter.formats.arranging import repeated_heads
from pocketgraph.converter.formats.pytorch.builder import FxBuilder, converts, refuse_training, replaced
from pocketgraph.converter.formats.pytorch.elementwise import scaled
from pocketgraph.schema import dims, ops
from pocketgraph.schema.builder import Operand
from pocketgraph.schema.dims import Dim
from pocketgraph.schema.graph import Value
from pocketgraph.schema.ops.base import broadcast
from pocketgraph.schema.types import DType


@converts("linear")
def _linear(g: FxBuilder, x: Value, weight: Value, bias: Value | None) -> Value:
    if weight.type.rank == 2 and (bias is None or bias.shape == weight.shape[:1]):
        return g(ops.Linear(), x, weight, *([bias] if bias else []))
    product = _matmul(g, x, g.transpose(weight, reversed(range(weight.type.rank))))
    return g.promoted("add", product, bias) if bias else product


@converts("matmul", "mm", "bmm", "mv", "dot")
def _matmul(g: FxBuilder, a: Value, b: Value) -> Value:
    rows = a if a.type.rank > 1 else g.reshape(a, (1, *a.shape))
    product = g(ops.Matmul(), rows, b if b.type.rank > 1 else g.reshape(b, (*b.shape, 1)))
    return g.reshape(product, (*product.shape[:-2], *a.shape[-2:-1], *b.shape[1:][-1:]))


@converts("addmm", "baddbmm")
def _addmm(g: FxBuilder, x: Value, a: Value, b: Value, beta: Operand, alpha: Operand) -> Value:
    product = scaled(g, _matmul(g, a, b), alpha)
    return product if beta == 0 else g.promoted("add", product, scaled(g, x, beta))


@converts("addbmm")
def _addbmm(g: FxBuilder, x: Value, a: Value, b: Value, beta: Operand, alpha: Operand) -> Value:
    rows = g.reshape(g.move_axis(a, 0, 1), (a.shape[1], a.shape[0] * a.shape[2]))
    return _addmm(g, x, rows, g.reshape(b, (rows.shape[1], b.shape[2])), beta, alpha)


@converts("bilinear")
def _bilinear(g: FxBuilder, a: Value, b: Value, weight: Value, bias: Value | None) -> Value:
    pairs = g(ops.MUL, g.reshape(a, (*a.shape, 1)), g.reshape(b, (*b.shape[:-1], 1, b.shape[-1])))
    size = a.shape[-1] * b.shape[-1]
    return _linear(g, g.reshape(pairs, (*a.shape[:-1], size)), g.reshape(weight, (weight.shape[0], size)), bias)


def _parameter(g: FxBuilder, given: Value | None, default: float, size: Dim) -> Value:
    if given is None and isinstance(size, int):
        return g.constant(np.full(size, default, g.dtype.numpy))
    return g.filled((size,), default) if given is None else g.reshape(g.tensor(given), (size,))


@converts("_native_batch_norm_legit_no_training")
def _batch_norm(
    g: FxBuilder, x: Value, weight: Value | None, bias: Value | None, mean: Value, variance: Value, _: float, eps: float
) -> tuple[Value]:
    affine = _parameter(g, weight, 1, x.shape[1]), _parameter(g, bias, 0, x.shape[1])
    return (g.move_axis(g(ops.BatchNorm(eps), g.move_axis(x, 1, -1), *affine, mean, variance), -1, 1),)


@converts("_native_batch_norm_legit_functional")
def _updating_batch_norm(g: FxBuilder, *_: object) -> None:
    refuse_training(True)


@converts("_native_batch_norm_legit.no_stats")
def _batch_statistics(
    g: FxBuilder, x: Value, weight: Value | None, bias: Value | None, training: bool, momentum: float, eps: float
) -> tuple[Value]:
    """Instance norm arrives so, and a batch norm that keeps no statistics."""
    return (_affine(g, _standardized(g, x, (0, *range(2, x.type.rank)), eps), weight, bias),)


@converts("group_norm")
def _group_norm(
    g: FxBuilder, x: Value, groups: int, weight: Value | None, bias: Value | None, eps: float, _: bool
) -> Value:
    """The spatial axes are kept apart, so that the layout pass can put the channels last."""
    grouped = g.reshape(x, replaced(x.shape, 1, groups, x.shape[1] // groups))
    return _affine(g, g.reshape(_standardized(g, grouped, range(2, grouped.type.rank), eps), x.shape), weight, bias)


@converts("native_group_norm")
def _native_group_norm(
    g: FxBuilder, x: Value, weight: Value | None, bias: Value | None, *settings: Any
) -> tuple[Value]:
    *_, groups, eps = settings
    return (_group_norm(g, x, groups, weight, bias, eps, False),)


def _standardized(g: FxBuilder, x: Value, axes: Sequence[int], eps: float) -> Value:
    centred = g.promoted("sub", x, g.reduce("mean", x, axes))
    variance = g.reduce("mean", g.promoted("mul", centred, centred), axes)
    return g.promoted("mul", centred, g.unary("rsqrt", g.promoted("add", variance, eps)))


def _affine(g: FxBuilder, x: Value, weight: Value | None, bias: Value | None) -> Value:
    for kind, parameter in ("mul", weight), ("add", bias):
        if parameter is not None:
            x = g.promoted(kind, x, g.along(parameter, 1, x.type.rank))
    return x


def _rows(g: FxBuilder, x: Value, normalized: Sequence[Dim]) -> Value:
    return g.reshape(x, (*x.shape[: -len(normalized)], dims.product(x.shape[-len(normalized) :])))


@converts("layer_norm")
def _layer_norm(
    g: FxBuilder, x: Value, normalized: Sequence[Dim], weight: Value | None, bias: Value | None, eps: float, *_: bool
) -> Value:
    rows = _rows(g, x, normalized)
    affine = _parameter(g, weight, 1, rows.shape[-1]), _parameter(g, bias, 0, rows.shape[-1])
    return g.reshape(g(ops.LayerNorm(eps), rows, *affine), x.shape)


@converts("native_layer_norm")
def _native_layer_norm(
    g: FxBuilder, x: Value, normalized: Sequence[Dim], weight: Value | None, bias: Value | None, eps: float
) -> tuple[Value]:
    return (_layer_norm(g, x, normalized, weight, bias, eps),)


@converts("rms_norm")
def _rms_norm(g: FxBuilder, x: Value, normalized: Sequence[Dim], weight: Value | None, eps: float | None) -> Value:
    rows, op = _rows(g, x, normalized), ops.RmsNorm(float(np.finfo(x.dtype.numpy).eps) if eps is None else eps)
    return g.reshape(g(op, rows, _parameter(g, weight, 1, rows.shape[-1])), x.shape)


@converts("scaled_dot_product_attention")
def _attention(
    g: FxBuilder,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    dropout: float,
    is_causal: bool,
    scale: Operand | None,
    enable_gqa: bool,
) -> Value:
    refuse_training(dropout)
    if enable_gqa:
        key, value = (repeated_heads(g, x, query.shape[-3]) for x in (key, value))
    leading = broadcast(query.shape[:-2], key.shape[:-2], value.shape[:-2])
    batch = (dims.product(leading[:-1]), dims.product(leading[-1:]))
    if scale is None:
        depth = query.shape[-1]
        scale = 1 / math.sqrt(depth) if isinstance(depth, int) else g.unary("rsqrt", g.tensor(depth))
    if not isinstance(scale, int | float):
        query, scale = scaled(g, query, scale), 1.0
    inputs = [g.reshape(g.broadcast(x, leading + x.shape[-2:]), batch + x.shape[-2:]) for x in (query, key, value)]
    if mask is not None:
        mask = g.choice(mask, 0, -math.inf) if mask.dtype is DType.BOOL else g.tensor(mask)
        if len(leading) > 2 and mask.type.rank > 3:
            mask = g.reshape(g.broadcast(mask, leading[:-1] + mask.shape[-3:]), batch[:1] + mask.shape[-3:])
        inputs.append(mask)
    mixed = g(ops.Attention(float(scale), is_causal), *inputs)
    return g.reshape(mixed, leading + mixed.shape[2:])
