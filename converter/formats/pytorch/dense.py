"""Matrix products, normalization and attention."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pocketgraph.converter.formats.pytorch.context import Context, Operand, converts, refuse_training, replaced
from pocketgraph.converter.formats.pytorch.elementwise import scaled
from pocketgraph.schema import dims, ops
from pocketgraph.schema.dims import Dim
from pocketgraph.schema.graph import Value
from pocketgraph.schema.ops.base import broadcast
from pocketgraph.schema.types import DType


@converts("linear")
def _linear(c: Context, x: Value, weight: Value, bias: Value | None) -> Value:
    if weight.type.rank == 2 and (bias is None or bias.shape == weight.shape[:1]):
        return c(ops.Linear(), x, weight, *([bias] if bias else []))
    product = _matmul(c, x, c.transpose(weight, reversed(range(weight.type.rank))))
    return c.binary("add", product, bias) if bias else product


@converts("matmul", "mm", "bmm", "mv", "dot")
def _matmul(c: Context, a: Value, b: Value) -> Value:
    rows = a if a.type.rank > 1 else c.reshape(a, (1, *a.shape))
    product = c(ops.Matmul(), rows, b if b.type.rank > 1 else c.reshape(b, (*b.shape, 1)))
    return c.reshape(product, (*product.shape[:-2], *a.shape[-2:-1], *b.shape[1:][-1:]))


@converts("addmm", "baddbmm")
def _addmm(c: Context, x: Value, a: Value, b: Value, beta: Operand, alpha: Operand) -> Value:
    product = scaled(c, _matmul(c, a, b), alpha)
    return product if beta == 0 else c.binary("add", product, scaled(c, x, beta))


@converts("addbmm")
def _addbmm(c: Context, x: Value, a: Value, b: Value, beta: Operand, alpha: Operand) -> Value:
    rows = c.reshape(c.move_axis(a, 0, 1), (a.shape[1], a.shape[0] * a.shape[2]))
    return _addmm(c, x, rows, c.reshape(b, (rows.shape[1], b.shape[2])), beta, alpha)


@converts("bilinear")
def _bilinear(c: Context, a: Value, b: Value, weight: Value, bias: Value | None) -> Value:
    pairs = c(ops.MUL, c.reshape(a, (*a.shape, 1)), c.reshape(b, (*b.shape[:-1], 1, b.shape[-1])))
    size = a.shape[-1] * b.shape[-1]
    return _linear(c, c.reshape(pairs, (*a.shape[:-1], size)), c.reshape(weight, (weight.shape[0], size)), bias)


def _parameter(c: Context, given: Value | None, default: float, size: Dim) -> Value:
    if given is None and isinstance(size, int):
        return c.constant(np.full(size, default, c.dtype.numpy))
    return c.full((size,), default) if given is None else c.reshape(c.tensor(given), (size,))


@converts("_native_batch_norm_legit_no_training")
def _batch_norm(
    c: Context, x: Value, weight: Value | None, bias: Value | None, mean: Value, variance: Value, _: float, eps: float
) -> tuple[Value]:
    affine = _parameter(c, weight, 1, x.shape[1]), _parameter(c, bias, 0, x.shape[1])
    return (c.move_axis(c(ops.BatchNorm(eps), c.move_axis(x, 1, -1), *affine, mean, variance), -1, 1),)


@converts("_native_batch_norm_legit_functional")
def _updating_batch_norm(c: Context, *_: object) -> None:
    refuse_training(True)


@converts("_native_batch_norm_legit.no_stats")
def _batch_statistics(
    c: Context, x: Value, weight: Value | None, bias: Value | None, training: bool, momentum: float, eps: float
) -> tuple[Value]:
    """Instance norm arrives so, and a batch norm that keeps no statistics."""
    return (_affine(c, _standardized(c, x, (0, *range(2, x.type.rank)), eps), weight, bias),)


@converts("group_norm")
def _group_norm(
    c: Context, x: Value, groups: int, weight: Value | None, bias: Value | None, eps: float, _: bool
) -> Value:
    """The spatial axes are kept apart, so that the layout pass can put the channels last."""
    grouped = c.reshape(x, replaced(x.shape, 1, groups, x.shape[1] // groups))
    return _affine(c, c.reshape(_standardized(c, grouped, range(2, grouped.type.rank), eps), x.shape), weight, bias)


@converts("native_group_norm")
def _native_group_norm(c: Context, x: Value, weight: Value | None, bias: Value | None, *settings: Any) -> tuple[Value]:
    *_, groups, eps = settings
    return (_group_norm(c, x, groups, weight, bias, eps, False),)


def _standardized(c: Context, x: Value, axes: Sequence[int], eps: float) -> Value:
    centred = c.binary("sub", x, c.reduce("mean", x, axes))
    variance = c.reduce("mean", c.binary("mul", centred, centred), axes)
    return c.binary("mul", centred, c.unary("rsqrt", c.binary("add", variance, eps)))


def _affine(c: Context, x: Value, weight: Value | None, bias: Value | None) -> Value:
    for kind, parameter in ("mul", weight), ("add", bias):
        if parameter is not None:
            x = c.binary(kind, x, c.reshape(parameter, (-1, *(1,) * (x.type.rank - 2))))
    return x


def _rows(c: Context, x: Value, normalized: Sequence[Dim]) -> Value:
    return c.reshape(x, (*x.shape[: -len(normalized)], dims.product(x.shape[-len(normalized) :])))


@converts("layer_norm")
def _layer_norm(
    c: Context, x: Value, normalized: Sequence[Dim], weight: Value | None, bias: Value | None, eps: float, *_: bool
) -> Value:
    rows = _rows(c, x, normalized)
    affine = _parameter(c, weight, 1, rows.shape[-1]), _parameter(c, bias, 0, rows.shape[-1])
    return c.reshape(c(ops.LayerNorm(eps), rows, *affine), x.shape)


@converts("native_layer_norm")
def _native_layer_norm(
    c: Context, x: Value, normalized: Sequence[Dim], weight: Value | None, bias: Value | None, eps: float
) -> tuple[Value]:
    return (_layer_norm(c, x, normalized, weight, bias, eps),)


@converts("rms_norm")
def _rms_norm(c: Context, x: Value, normalized: Sequence[Dim], weight: Value | None, eps: float | None) -> Value:
    rows, op = _rows(c, x, normalized), ops.RmsNorm(float(np.finfo(x.dtype.numpy).eps) if eps is None else eps)
    return c.reshape(c(op, rows, _parameter(c, weight, 1, rows.shape[-1])), x.shape)


@converts("scaled_dot_product_attention")
def _attention(
    c: Context,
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
        key, value = (_repeat_heads(c, x, query.shape[-3]) for x in (key, value))
    leading = broadcast(query.shape[:-2], key.shape[:-2], value.shape[:-2])
    batch = (dims.product(leading[:-1]), dims.product(leading[-1:]))
    if scale is None:
        depth = query.shape[-1]
        scale = 1 / math.sqrt(depth) if isinstance(depth, int) else c.unary("rsqrt", c.tensor(depth))
    if not isinstance(scale, int | float):
        query, scale = scaled(c, query, scale), 1.0
    inputs = [c.reshape(c.broadcast(x, leading + x.shape[-2:]), batch + x.shape[-2:]) for x in (query, key, value)]
    if mask is not None:
        mask = c.where(mask, 0, -math.inf) if mask.dtype is DType.BOOL else c.tensor(mask)
        if len(leading) > 2 and mask.type.rank > 3:
            mask = c.reshape(c.broadcast(mask, leading[:-1] + mask.shape[-3:]), batch[:1] + mask.shape[-3:])
        inputs.append(mask)
    mixed = c(ops.Attention(float(scale), is_causal), *inputs)
    return c.reshape(mixed, leading + mixed.shape[2:])


def _repeat_heads(c: Context, x: Value, heads: Dim) -> Value:
    axis = x.type.rank - 3
    if x.shape[axis] == heads:
        return x
    apart = c.reshape(x, replaced(x.shape, axis, x.shape[axis], 1))
    copies = c.broadcast(apart, replaced(apart.shape, axis + 1, heads // x.shape[axis]))
    return c.reshape(copies, replaced(x.shape, axis, heads))
