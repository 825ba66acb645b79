"""Multi-head attention and the transformer's layers."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any

from pocketgraph.converter.eager.core.tensor import Tensor, snapshot
from pocketgraph.converter.eager.functions.creation import full, ones, zeros
from pocketgraph.converter.eager.functions.movement import split
from pocketgraph.converter.eager.nn import functional, init
from pocketgraph.converter.eager.nn.containers import ModuleList
from pocketgraph.converter.eager.nn.functional.dense import additive_mask
from pocketgraph.converter.eager.nn.layers import LayerNorm, Linear
from pocketgraph.converter.eager.nn.module import Module, Parameter
from pocketgraph.converter.eager.nn.stateless import Dropout
from pocketgraph.schema.errors import quoted, require


def _projection(outputs: int, inputs: int) -> Parameter:
    return Parameter(init.xavier_uniform_(zeros(outputs, inputs)))


class MultiheadAttention(Module):
    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
    ) -> None:
        require(embed_dim % num_heads == 0, f"{embed_dim} features do not make {num_heads} heads")
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.dropout, self.batch_first = dropout, batch_first
        sizes = embed_dim, kdim or embed_dim, vdim or embed_dim
        self.in_proj_weight = _projection(3 * embed_dim, embed_dim) if len(set(sizes)) == 1 else None
        if self.in_proj_weight is None:
            self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = (_projection(embed_dim, n) for n in sizes)
        self.in_proj_bias = Parameter(zeros(3 * embed_dim)) if bias else None
        self.out_proj = Linear(embed_dim, embed_dim, bias)
        if self.out_proj.bias is not None:
            init.zeros_(self.out_proj.bias)

    def _heads(self, *inputs: Tensor) -> list[Tensor]:
        """The query, key and value, projected, as (batch, heads, positions, features)."""
        if self.in_proj_weight is None:
            weights: tuple[Tensor, ...] = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        else:
            weights = split(self.in_proj_weight, self.embed_dim)
        biases = (None,) * 3 if self.in_proj_bias is None else split(self.in_proj_bias, self.embed_dim)
        parts = [x.unflatten(-1, (self.num_heads, -1)) for x in map(functional.linear, inputs, weights, biases)]
        if inputs[0].ndim == 2:
            return [x.transpose(0, 1).unsqueeze(0) for x in parts]
        return [x.permute((0, 2, 1, 3) if self.batch_first else (1, 2, 0, 3)) for x in parts]

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """A bool mask is True where attention is forbidden. With `attn_mask`, `is_causal` is only a hint."""
        require(query.ndim in (2, 3), f"attention takes 2 or 3 axes, not {query.shape}")
        q, k, v = self._heads(query, key, value)
        (batch, _, rows, _), columns, masks = q.shape, k.shape[2], []
        causal = is_causal and attn_mask is None
        if attn_mask is not None:
            masks.append(attn_mask if attn_mask.ndim == 2 else attn_mask.view(batch, self.num_heads, rows, columns))
        if key_padding_mask is not None:
            masks.append(key_padding_mask.view(batch, 1, 1, columns))
        masks = [additive_mask(mask, q.dtype, hidden=True) for mask in masks]
        dropout, weights = self.dropout if self.dropout and self.training else 0.0, None
        if need_weights:  # Where nothing reads them, they drop out of a captured graph.
            scores = sum(masks, q @ k.mT * self.head_dim**-0.5)
            scores = scores.masked_fill(ones(rows, columns, dtype=bool).triu(1), -math.inf) if causal else scores
            weights = functional.dropout(scores.softmax(-1), dropout)
        if weights is not None and dropout:
            mixed = weights @ v
        else:
            mask = sum(masks[1:], masks[0]) if masks else None
            mixed = functional.scaled_dot_product_attention(q, k, v, mask, dropout, causal)
        mixed = mixed.permute((0, 2, 1, 3) if self.batch_first or query.ndim == 2 else (2, 0, 1, 3))
        if weights is not None:
            weights = weights.mean(1) if average_attn_weights else weights
            weights = snapshot(weights if query.ndim == 3 else weights.squeeze(0))
        return self.out_proj(mixed.reshape(query.shape)), weights


class _TransformerLayer(Module):
    """Attention, for a decoder attention to the memory, and a feed-forward block, each with a residual and a norm."""

    _attentions: tuple[str, ...]

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
    ) -> None:
        require(callable(activation) or activation in ("relu", "gelu"), f"{quoted(activation)} is not relu or gelu")
        for name in self._attentions:
            self.add_module(name, MultiheadAttention(d_model, nhead, dropout, bias, batch_first=batch_first))
        self.linear1, self.dropout = Linear(d_model, dim_feedforward, bias), Dropout(dropout)
        self.linear2, self.norm_first = Linear(dim_feedforward, d_model, bias), norm_first
        for i in range(1, len(self._attentions) + 2):
            self.add_module(f"norm{i}", LayerNorm(d_model, layer_norm_eps, bias=bias))
            self.add_module(f"dropout{i}", Dropout(dropout))
        self.activation = activation

    def _feed_forward(self, x: Tensor) -> Any:
        activate = self.activation if callable(self.activation) else getattr(functional, self.activation)
        return self.linear2(self.dropout(activate(self.linear1(x))))

    def _through(self, x: Tensor, *blocks: Callable[[Tensor], Tensor]) -> Tensor:
        for i, block in enumerate([*blocks, self._feed_forward], 1):
            norm, dropout = getattr(self, f"norm{i}"), getattr(self, f"dropout{i}")
            x = x + dropout(block(norm(x))) if self.norm_first else norm(x + dropout(block(x)))
        return x


class TransformerEncoderLayer(_TransformerLayer):
    _attentions = ("self_attn",)

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        masks = src_key_padding_mask, False, src_mask
        return self._through(src, lambda x: self.self_attn(x, x, x, *masks, is_causal=is_causal)[0])


class TransformerDecoderLayer(_TransformerLayer):
    _attentions = "self_attn", "multihead_attn"

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        own, other = (tgt_key_padding_mask, False, tgt_mask), (memory_key_padding_mask, False, memory_mask)
        return self._through(
            tgt,
            lambda x: self.self_attn(x, x, x, *own, is_causal=tgt_is_causal)[0],
            lambda x: self.multihead_attn(x, memory, memory, *other, is_causal=memory_is_causal)[0],
        )


class _Stack(Module):
    def _repeat(self, layer: Module, count: int, norm: Module | None) -> None:
        self.layers = ModuleList(copy.deepcopy(layer) for _ in range(count))
        self.num_layers, self.norm = count, norm

    def _through(self, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        for layer in self.layers:
            x = layer(x, *arguments, **options)
        return x if self.norm is None else self.norm(x)


class TransformerEncoder(_Stack):
    def __init__(
        self, encoder_layer: Module, num_layers: int, norm: Module | None = None, enable_nested_tensor: bool = False
    ) -> None:
        """`enable_nested_tensor` is PyTorch's switch for a faster path, and has no effect."""
        self._repeat(encoder_layer, num_layers, norm)

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        return self._through(src, mask, src_key_padding_mask, bool(is_causal))


class TransformerDecoder(_Stack):
    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        self._repeat(decoder_layer, num_layers, norm)

    def forward(self, tgt: Tensor, memory: Tensor, *masks: Any, **options: Any) -> Tensor:
        return self._through(tgt, memory, *masks, **options)


class Transformer(Module):
    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = "relu",
        **options: Any,
    ) -> None:
        """The `options` are those of the layers."""
        sizes = d_model, nhead, dim_feedforward, dropout, activation
        encoder, decoder = TransformerEncoderLayer(*sizes, **options), TransformerDecoderLayer(*sizes, **options)
        self.encoder = TransformerEncoder(encoder, num_encoder_layers, copy.deepcopy(encoder.norm1))
        self.decoder = TransformerDecoder(decoder, num_decoder_layers, copy.deepcopy(decoder.norm1))
        self.d_model, self.nhead = d_model, nhead
        for parameter in self.parameters():
            if parameter.ndim > 1:
                init.xavier_uniform_(parameter)

    def forward(
        self,
        src: Tensor,
        tgt: Tensor,
        src_mask: Tensor | None = None,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
    ) -> Any:
        memory = self.encoder(src, src_mask, src_key_padding_mask)
        return self.decoder(tgt, memory, tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask)

    @staticmethod
    def generate_square_subsequent_mask(sz: int, device: object = None) -> Tensor:
        return full((sz, sz), -math.inf, device=device).triu(1)
