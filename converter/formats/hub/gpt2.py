"""GPT-2. Its checkpoints store each matrix as (inputs, outputs), and queries, keys and values as one."""

import numpy as np

from pocketgraph.converter.eager.core.tensor import Tensor
from pocketgraph.converter.eager.nn import functional
from pocketgraph.converter.eager.nn.containers import ModuleList
from pocketgraph.converter.eager.nn.decoding import KeyValueCache
from pocketgraph.converter.formats.hub.config import Config
from pocketgraph.converter.formats.hub.decoder import Decoder, choose_context
from pocketgraph.converter.formats.hub.layers import (
    Activation,
    Embedding,
    Layer,
    LayerNorm,
    Linear,
    activation,
    fixed,
    head,
)
from pocketgraph.converter.formats.hub.weights import Weights


def _layers(weights: Weights, inputs: int, outputs: int, count: int = 1) -> list[Linear]:
    matrices = np.split(weights.array("weight", inputs, count * outputs).T, count)
    biases = np.split(weights.array("bias", count * outputs), count)
    return [Linear(fixed(matrix), fixed(bias)) for matrix, bias in zip(matrices, biases, strict=True)]


class Attention(Layer):
    def __init__(self, weights: Weights, width: int, heads: int, context: int, scale: float) -> None:
        self.heads, self.scale = heads, scale
        self.q_proj, self.k_proj, self.v_proj = _layers(weights / "c_attn", width, width, 3)
        (self.c_proj,) = _layers(weights / "c_proj", width, width)
        self.cache = KeyValueCache(context, heads, width // heads)

    def forward(self, x: Tensor, length: Tensor) -> Tensor:
        q, k, v = (layer(x).unflatten(1, (self.heads, -1)) for layer in (self.q_proj, self.k_proj, self.v_proj))
        return self.c_proj(self.cache(q, k, v, length, self.scale).flatten(1))


class Block(Layer):
    def __init__(self, weights: Weights, attention: Attention, hidden: int, act: Activation, epsilon: float) -> None:
        width = attention.c_proj.weight.shape[0]
        self.ln_1, self.attn = LayerNorm(weights / "ln_1", width, epsilon), attention
        self.ln_2, self.act = LayerNorm(weights / "ln_2", width, epsilon), act
        (self.c_fc,) = _layers(weights / "mlp.c_fc", width, hidden)
        (self.c_proj,) = _layers(weights / "mlp.c_proj", hidden, width)

    def forward(self, x: Tensor, length: Tensor, last_only: bool) -> Tensor:
        x = x + self.attn(self.ln_1(x), length)
        x = x[-1:] if last_only else x
        return x + self.c_proj(self.act(self.c_fc(self.ln_2(x))))


class Gpt2(Decoder):
    def __init__(self, config: Config, weights: Weights, context: int | None) -> None:
        super().__init__(choose_context(context, config, "n_positions", 1024))
        width, heads, depth = config.count("n_embd", 768), config.count("n_head", 12), config.count("n_layer", 12)
        if width % heads:
            config.refuse("n_head", "it must divide n_embd")
        vocabulary, hidden = config.count("vocab_size", 50257), config.count("n_inner", 4 * width)
        act, epsilon = activation(config, "activation_function", "gelu_new"), config.number("layer_norm_epsilon", 1e-5)
        scale = (width // heads) ** -0.5 if config.flag("scale_attn_weights", True) else 1.0
        fades = config.flag("scale_attn_by_inverse_layer_idx", False)
        is_tied = config.flag("tie_word_embeddings", True)
        config.choice("add_cross_attention", [False])
        config.pass_over("n_ctx", "reorder_and_upcast_attn")  # An older name of n_positions, and an aid to float16.
        config.check_all_honoured()

        body = weights / "transformer" if "transformer.wte.weight" in weights else weights
        self.wte = Embedding(body / "wte", vocabulary, width)
        self.wpe = fixed((body / "wpe").array("weight", config.count("n_positions", 1024), width)[: self.context])
        self.h = ModuleList()
        for i in range(depth):
            attention = Attention(body / "h" / i / "attn", width, heads, self.context, scale / (i + 1 if fades else 1))
            self.h.append(Block(body / "h" / i, attention, hidden, act, epsilon))
        self.ln_f = LayerNorm(body / "ln_f", width, epsilon)
        self.lm_head = head(weights / "lm_head", self.wte, is_tied)

    def logits(self, tokens: Tensor, positions: Tensor, last_only: bool) -> Tensor:
        x = self.wte(tokens) + functional.embedding(positions, self.wpe)
        for block in self.h:
            x = block(x, self.length, last_only and block is self.h[-1])
        return self.lm_head(self.ln_f(x))
