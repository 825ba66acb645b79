"""Attention: the standard's op, and those that ONNX Runtime's optimizer for transformers writes."""

from __future__ import annotations

import math
from typing import Any

from pocketgraph.converter.formats.arranging import repeated_heads
from pocketgraph.converter.formats.onnx.reader.builder import OnnxBuilder
from pocketgraph.converter.formats.onnx.reader.converters import dense
from pocketgraph.converter.formats.onnx.reader.converters.integer import matmul_integer_to_float
from pocketgraph.converter.formats.onnx.reader.converters.movement import cut
from pocketgraph.converter.formats.onnx.reader.table import Ints, Table
from pocketgraph.schema import dims, ops
from pocketgraph.schema.dims import Dim
from pocketgraph.schema.errors import Error, require
from pocketgraph.schema.graph import Value
from pocketgraph.schema.types import DType

table = Table()

_GPU_FORM = "this form is for ONNX Runtime's GPU kernels; convert the model from before its optimizer ran"


@table("Attention")
def attention(
    b: OnnxBuilder,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    *caches: Value | None,
    scale: float | None = None,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    softcap: float = 0.0,
    qk_matmul_output_mode: int = 0,
    softmax_precision: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> Value | None:
    """The plain case stays one op. The standard's own definition serves caches, windows, caps and extra outputs."""
    if any(caches) or any(b.wanted[1:]) or softcap or (left_window_size, right_window_size) != (-1, -1):
        return None
    packed = query.type.rank == 3
    if mask is not None and mask.shape[-1:] != (key.shape[1 if packed else 2],):
        return None
    if packed:
        require(min(q_num_heads, kv_num_heads) > 0, "it needs the numbers of heads")
        query, key, value = (
            _split_heads(b, x, heads) for x, heads in ((query, q_num_heads), (key, kv_num_heads), (value, kv_num_heads))
        )
    key, value = (repeated_heads(b, x, query.shape[1]) for x in (key, value))
    if mask is not None and mask.dtype is DType.BOOL:
        mask = b.where(mask, b.scalar(0, query), -math.inf)
    op = ops.Attention(1 / math.sqrt(int(query.shape[3])) if scale is None else scale, bool(is_causal))
    mixed = b(op, query, key, value, *filter(None, [mask]))
    return _joined_heads(b, mixed) if packed else mixed


def _split_heads(b: OnnxBuilder, x: Value, heads: int) -> Value:
    """From (batch, positions, heads * features) to (batch, heads, positions, features)."""
    return b.move_axis(b.reshape(x, (*x.shape[:2], heads, -1)), 2, 1)


def _joined_heads(b: OnnxBuilder, x: Value) -> Value:
    return b.reshape(b.move_axis(x, 1, 2), (x.shape[0], x.shape[2], -1))


def _attend(
    b: OnnxBuilder,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    bias: Value | None,
    *,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Value:
    """ONNX Runtime's attention, on split heads. The queries are the last positions, after any cached ones."""
    queries, keys = query.shape[2], key.shape[2]
    if mask is not None:
        penalty = b.where(_visible(b, mask, query.shape[0], keys), b.scalar(0, query), mask_filter_value)
        bias = b.plus(penalty, bias)
    if unidirectional and queries != keys:
        positions = b.plus(b.unsqueeze(b(ops.Arange(queries)), 1), b(ops.Size(keys - queries)))
        bias = b.where(b.compare("less_equal", b(ops.Arange(keys)), positions), bias or b.scalar(0, query), -math.inf)
    op = ops.Attention(scale or 1 / math.sqrt(int(query.shape[3])), bool(unidirectional) and queries == keys)
    return _joined_heads(b, b(op, query, key, value, *filter(None, [bias])))


def _visible(b: OnnxBuilder, mask: Value, batch: Dim, keys: Dim) -> Value:
    """A mask has a flag for each key, or for each query and key. Or it lists each row's end, and maybe its start."""
    if mask.type.rank in (2, 3):
        flags = b.compare("greater", mask, 0)
        return b.unsqueeze(flags if mask.type.rank == 3 else b.unsqueeze(flags, 1), 1)
    require(mask.type.rank == 1, f"a mask of shape {mask.shape} is not supported")
    positions, count = b(ops.Arange(keys)), 2 if mask.shape[0] == 2 * batch else 1
    limits = b.reshape(b.cast(mask, DType.INT64), (count, batch, 1, 1, 1))
    visible = b.compare("less", positions, b.pick(limits, 0, 0))
    return visible if count == 1 else b.binary("and", visible, b.compare("less_equal", b.pick(limits, 0, 1), positions))


def _self_attention(
    b: OnnxBuilder,
    projected: Value,
    mask: Value | None,
    past: Value | None,
    bias: Value | None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Ints = (),
    rotary_embedding_dim: int = 0,
    **attributes: Any,
) -> tuple[Value, Value | None]:
    """`projected` holds query, key and value side by side. The cache has the keys and values along its first axis."""
    require(not do_rotary and not past_present_share_buffer, _GPU_FORM)
    parts = cut(b, projected, 2, qkv_hidden_sizes or (projected.shape[2] // 3,) * 3)
    query, key, value = (_split_heads(b, part, num_heads) for part in parts)
    if past is not None:
        key, value = (b.concat([b.pick(past, 0, i), x], 2) for i, x in enumerate((key, value)))
    present = b.concat([b.unsqueeze(key, 0), b.unsqueeze(value, 0)], 0) if any(b.wanted[1:]) else None
    return _attend(b, query, key, value, mask, bias, **attributes), present


@table("com.microsoft.Attention", like=[_self_attention, _attend])
def projected_attention(
    b: OnnxBuilder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    score_bias: Value | None = None,
    **attributes: Any,
) -> tuple[Value, Value | None]:
    return _self_attention(b, b.plus(dense.matmul(b, x, weight), bias), mask, past, score_bias, **attributes)


@table("com.microsoft.QAttention", like=[_self_attention, _attend])
def quantized_attention(
    b: OnnxBuilder,
    x: Value,
    weight: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    **attributes: Any,
) -> tuple[Value, Value | None]:
    projected = matmul_integer_to_float(b, x, weight, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _self_attention(b, projected, mask, past, None, **attributes)


@table("com.microsoft.MultiHeadAttention", like=[_attend])
def multi_head_attention(
    b: OnnxBuilder,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    score_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    *,
    num_heads: int,
    **attributes: Any,
) -> tuple[Value, Value, Value]:
    """Keys and values of 4 axes come from a cache, and have their bias already."""
    if key is None or value is None:
        raise Error(_GPU_FORM)
    width = query.shape[2]
    biases = cut(b, bias, 0, (width, width, bias.shape[0] - 2 * width)) if bias else [None] * 3
    query, key, value = (
        x if x.type.rank == 4 else _split_heads(b, b.plus(x, part), num_heads)
        for x, part in zip((query, key, value), biases, strict=True)
    )
    is_self = dims.may_equal(query.shape[2], key.shape[2])
    require(is_self or not attributes.get("unidirectional"), "it is causal, but has more keys than queries, or fewer")
    if past_key and past_value:
        key, value = b.concat([past_key, key], 2), b.concat([past_value, value], 2)
    return _attend(b, query, key, value, mask, score_bias, **attributes), key, value


@table("com.microsoft.GroupQueryAttention")
def group_query_attention(
    b: OnnxBuilder,
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_positions: Value,
    total_length: Value,
    cosines: Value | None = None,
    sines: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
) -> tuple[Value, Value, Value]:
    """Each row's new keys go into the cache so that they end at its last position. A first prompt starts at 0."""
    if key is None or value is None:
        size = query.shape[2] // (num_heads + 2 * kv_num_heads)
        query, key, value = cut(b, query, 2, (num_heads * size, kv_num_heads * size, kv_num_heads * size))
    query = _split_heads(b, query, num_heads)
    key, value = (_split_heads(b, x, kv_num_heads) for x in (key, value))
    length, total = query.shape[2], b.size_in(total_length, "total length")
    last = b.reshape(b.cast(last_positions, DType.INT64), (-1, 1))
    positions = b.plus(b.binary("maximum", b.plus(last, b(ops.Size(1 - length))), 0), b(ops.Arange(length)))
    if do_rotary:
        if cosines is None or sines is None:
            raise Error("it lacks its rotary tables")
        query, key = (_rotated(b, x, positions, cosines, sines, rotary_interleaved) for x in (query, key))
    rows = b.reshape(positions, (-1, 1, length, 1))

    def cached(new: Value, past: Value | None) -> Value:
        past = past or b.slice(new, 2, 0, 0)
        room = b.pad(past, 2, 0, dims.maximum(total - past.shape[2], 0))
        return b(ops.ScatterElements(2), room, b.broadcast(rows, new.shape), new)

    key, value = cached(key, past_key), cached(value, past_value)
    ages = b.binary("sub", rows, b(ops.Arange(key.shape[2])))
    visible = b.compare("greater_equal", ages, 0)
    if local_window_size >= 0:
        visible = b.binary("and", visible, b.compare("less", ages, local_window_size))
    repeated = [repeated_heads(b, x, num_heads) for x in (key, value)]
    bias = b.where(visible, b.scalar(0, query), -math.inf)
    return _attend(b, query, repeated[0], repeated[1], None, bias, scale=scale), key, value


@table("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    b: OnnxBuilder,
    x: Value,
    positions: Value,
    cosines: Value,
    sines: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    """One number in place of the positions is the first of them."""
    require(not is_packed_batching and scale == 1, "packed batches and a scale are not supported")
    heads = x if x.type.rank == 4 else _split_heads(b, x, num_heads or int(x.shape[2] // (2 * cosines.shape[1])))
    if positions.type.rank < 2:
        positions = b.plus(b.reshape(positions, (1, 1)), b(ops.Arange(heads.shape[2])))
    half = rotary_embedding_dim // 2 or cosines.shape[1]
    rotated = _rotated(b, heads, positions, b.slice(cosines, 1, 0, half), b.slice(sines, 1, 0, half), interleaved)
    return rotated if x.type.rank == 4 else _joined_heads(b, rotated)


def _rotated(b: OnnxBuilder, x: Value, positions: Value, cosines: Value, sines: Value, interleaved: int) -> Value:
    """Each head's leading features, as many as the tables have angles for, turned in pairs."""
    half = cosines.shape[1]
    cosine, sine = (b.unsqueeze(b(ops.Gather(), angles, positions), 1) for angles in (cosines, sines))
    first, second = (b.slice(x, 3, i, half, 2) if interleaved else b.slice(x, 3, i * half, half) for i in range(2))
    parts = [
        b.binary("sub", b.times(first, cosine), b.times(second, sine)),
        b.plus(b.times(second, cosine), b.times(first, sine)),
    ]
    if interleaved:
        parts = [b.reshape(b.concat([b.unsqueeze(part, 4) for part in parts], 4), (*x.shape[:3], 2 * half))]
    if (rest := x.shape[3] - 2 * half) != 0:
        parts.append(b.slice(x, 3, 2 * half, rest))
    return b.concat(parts, 3)
