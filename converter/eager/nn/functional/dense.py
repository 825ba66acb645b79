"""Linear layers, embeddings, normalization and attention."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pocketgraph.converter.eager.core.context import no_grad
from pocketgraph.converter.eager.core.symbolic import as_shape
from pocketgraph.converter.eager.core.tensor import Tensor, apply, is_traced, snapshot
from pocketgraph.converter.eager.functions.creation import arange, cast, ones, zeros
from pocketgraph.converter.eager.functions.indexing import as_indices
from pocketgraph.converter.eager.functions.movement import (
    broadcast,
    movedim,
    numel,
    repeat_interleave,
    reshaped,
    tril,
    view,
)
from pocketgraph.converter.eager.functions.pointwise import where
from pocketgraph.converter.eager.nn.functional.activation import dropout
from pocketgraph.schema import dims, ops
from pocketgraph.schema.dims import Shape
from pocketgraph.schema.errors import Error, require
from pocketgraph.schema.ops.base import broadcast as broadcast_shapes
from pocketgraph.schema.types import DType


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return apply(ops.Linear(), input, weight, *([] if bias is None else [bias]))


def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    require(is_traced(input) or (input.numpy() >= 0).all(), "an embedding's indices cannot be negative")
    rows = apply(ops.Gather(), weight, as_indices(input))
    if padding_idx is not None and rows.requires_grad:
        tokens = snapshot(input)
        rows.register_hook(lambda grad: where(tokens.eq(padding_idx % len(weight)).unsqueeze(-1), 0, grad))
        return rows.clone()  # Whose own gradient is whole.
    return rows


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    count = int(tensor.max()) + 1 if num_classes == -1 else num_classes
    require(is_traced(tensor) or ((tensor >= 0) & (tensor < count)).all(), f"a class is outside 0 to {count - 1}")
    return cast(as_indices(tensor).unsqueeze(-1).eq(arange(count)), DType.INT64)


def _affine(weight: Tensor | None, bias: Tensor | None, size: dims.Dim, like: Tensor) -> tuple[Tensor, Tensor]:
    return (
        ones(size, dtype=like.dtype) if weight is None else view(weight, -1),
        zeros(size, dtype=like.dtype) if bias is None else view(bias, -1),
    )


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    require(input.ndim >= 2, f"batch norm takes (batch, channels, ...), not {input.shape}")
    x = movedim(input, 1, -1) if input.ndim > 2 else input
    if training:
        count, axes = numel(x) // x.shape[-1], range(x.ndim - 1)
        if isinstance(count, int) and count <= 1:
            raise Error(f"batch norm cannot train on one value for each channel, as in {input.shape}; call .eval()")
        mean = x.mean(axes)
        variance = (x - mean).square().mean(axes)
        if running_mean is not None and running_var is not None:
            with no_grad():
                running_mean.lerp_(mean, momentum)
                running_var.lerp_(variance * (count / (count - 1)), momentum)
    elif running_mean is None or running_var is None:
        raise Error("batch norm needs running statistics when it is not training")
    else:
        mean, variance = snapshot(running_mean), snapshot(running_var)
    y = apply(ops.BatchNorm(eps), x, *_affine(weight, bias, x._shape[-1], x), mean, variance)
    return snapshot(movedim(y, -1, 1)) if input.ndim > 2 else y


def _merged(x: Tensor, normalized_shape: Sequence[int] | int) -> Tensor:
    """`x` with the normalized axes made one."""
    last = as_shape([normalized_shape])
    require(last and x._shape[-len(last) :] == last, f"a tensor of shape {x.shape} does not end in {last}")
    return x if len(last) == 1 else view(x, *x._shape[: -len(last)], dims.product(last))


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int] | int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    x = _merged(input, normalized_shape)
    return reshaped(apply(ops.LayerNorm(eps), x, *_affine(weight, bias, x._shape[-1], x)), input._shape)


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int] | int, weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    x, rounding = _merged(input, normalized_shape), 2.0 ** (-52 if input.dtype is DType.FLOAT64 else -23)
    op = ops.RmsNorm(rounding if eps is None else eps)
    return reshaped(apply(op, x, _affine(weight, None, x._shape[-1], x)[0]), input._shape)


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    fits = input.ndim >= 2 and input.shape[1] % num_groups == 0
    require(fits, f"the channels of {input.shape} do not make {num_groups} groups")
    length = dims.product(input._shape[1:]) // num_groups
    y = reshaped(layer_norm(view(input, input._shape[0], num_groups, length), [length], eps=eps), input._shape)  # type: ignore[list-item]
    along = (-1,) + (1,) * (input.ndim - 2)
    y = y if weight is None else y * view(weight, along)
    return y if bias is None else y + view(bias, along)


def normalize(input: Tensor, p: float = 2.0, dim: int | Sequence[int] = 1, eps: float = 1e-12) -> Tensor:
    return input / input.norm(p, dim, True).clamp_min(eps)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    shape = broadcast_shapes(x1._shape, x2._shape)
    return (normalize(broadcast(x1, shape), 2, dim, eps) * normalize(broadcast(x2, shape), 2, dim, eps)).sum(dim)


def additive_mask(mask: Tensor, dtype: DType, hidden: bool) -> Tensor:
    """A float mask as it is. A bool mask as minus infinity where it equals `hidden`, and zero elsewhere."""
    if mask.dtype is not DType.BOOL:
        return cast(mask, dtype)
    return cast(where(mask, -math.inf, 0.0) if hidden else where(mask, 0.0, -math.inf), dtype)


def _in_heads(x: Tensor, batch: Shape) -> Tensor:
    """(..., rows, columns) as the four axes of the attention op."""
    if len(batch) <= 2:
        return reshaped(x, (1,) * (4 - x.ndim) + x._shape)
    return reshaped(broadcast(x, (*batch, *x._shape[-2:])), (dims.product(batch[:-1]), batch[-1], *x._shape[-2:]))


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    masks = [] if attn_mask is None else [additive_mask(attn_mask, query.dtype, hidden=False)]
    if enable_gqa:
        key, value = (repeat_interleave(x, query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    if dropout_p:
        scores = sum(masks, query @ key.mT * scale)
        scores = where(tril(ones(scores._shape[-2:], dtype=bool)), scores, -math.inf) if is_causal else scores
        blind = scores.detach().amax(-1, True).eq(-math.inf)
        return dropout(where(blind, 0, where(blind, 0, scores).softmax(-1)), dropout_p) @ value
    batch = broadcast_shapes(query._shape[:-2], key._shape[:-2], value._shape[:-2])
    operands = [broadcast(x, (*batch, *x._shape[-2:])) for x in (query, key, value)]
    mixed = apply(ops.Attention(float(scale), is_causal), *(_in_heads(x, batch) for x in operands + masks))
    return reshaped(mixed, (*batch, *mixed._shape[2:]))
