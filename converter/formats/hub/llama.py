"""Llama, and the families that differ from it in a bias or a norm: Mistral, Qwen2 and Qwen3."""

from dataclasses import dataclass

from pocketgraph.converter.eager.core.tensor import Tensor
from pocketgraph.converter.eager.nn import functional
from pocketgraph.converter.eager.nn.containers import ModuleList
from pocketgraph.converter.eager.nn.decoding import KeyValueCache, gated, rotary
from pocketgraph.converter.formats.hub.config import Config
from pocketgraph.converter.formats.hub.decoder import Decoder, choose_context
from pocketgraph.converter.formats.hub.layers import SMOOTH_ACTIVATIONS, Embedding, Layer, Linear, RmsNorm, fixed, head
from pocketgraph.converter.formats.hub.rotary import rotary_tables
from pocketgraph.converter.formats.hub.weights import Weights

_LONGEST_CONTEXTS = {"llama": 2048, "mistral": 131072, "qwen2": 32768, "qwen3": 32768}
"""By `model_type`, for a config.json that does not say."""
FAMILIES = tuple(_LONGEST_CONTEXTS)


@dataclass(frozen=True)
class Shape:
    context: int
    width: int
    hidden: int
    heads: int
    key_heads: int
    head_size: int
    epsilon: float
    gate: str
    input_bias: bool
    """Of queries, keys and values."""
    output_bias: bool
    mlp_bias: bool
    normalizes_heads: bool


def _read_shape(config: Config, asked_context: int | None) -> Shape:
    family, width, heads = config.get("model_type"), config.count("hidden_size"), config.count("num_attention_heads")
    context = choose_context(asked_context, config, "max_position_embeddings", _LONGEST_CONTEXTS[family])
    key_heads = config.count("num_key_value_heads", heads)
    if heads % key_heads:
        config.refuse("num_key_value_heads", "it must divide the number of heads")
    _check_full_attention(config, family, context)
    config.choice("rope_interleaved", [False])
    bias = config.choice("attention_bias", {"qwen2": [True], "mistral": [False]}.get(family, [False, True]))
    return Shape(
        context=context,
        width=width,
        hidden=config.count("intermediate_size"),
        heads=heads,
        key_heads=key_heads,
        head_size=config.count("head_dim", 128 if family == "qwen3" else width // heads),
        epsilon=config.number("rms_norm_eps", 1e-6),
        gate=SMOOTH_ACTIVATIONS[config.choice("hidden_act", SMOOTH_ACTIVATIONS)],
        input_bias=bias,
        output_bias=bias and family != "qwen2",
        mlp_bias=config.choice("mlp_bias", [False, True] if family == "llama" else [False]),
        normalizes_heads=family == "qwen3",
    )


def _check_full_attention(config: Config, family: str, context: int) -> None:
    """A sliding window that holds the whole context changes nothing."""
    kinds, window = config.get("layer_types", []), config.get("sliding_window")
    if not isinstance(kinds, list) or any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
        config.refuse("layer_types", "pocketgraph can convert only full attention")
    if family.startswith("qwen"):
        config.choice("use_mrope", [False])
        config.pass_over("max_window_layers")
        window = config.count("sliding_window", 4096) if config.flag("use_sliding_window", False) else None
    if window is not None and config.count("sliding_window", window) < context:
        config.refuse("sliding_window", f"pocketgraph attends to the whole context; give --context {window} or less")


class Attention(Layer):
    def __init__(self, weights: Weights, shape: Shape) -> None:
        self.head_size = size = shape.head_size
        self.q_proj = Linear.read(weights / "q_proj", shape.width, shape.heads * size, shape.input_bias)
        self.k_proj = Linear.read(weights / "k_proj", shape.width, shape.key_heads * size, shape.input_bias)
        self.v_proj = Linear.read(weights / "v_proj", shape.width, shape.key_heads * size, shape.input_bias)
        self.o_proj = Linear.read(weights / "o_proj", shape.heads * size, shape.width, shape.output_bias)
        self.q_norm = RmsNorm(weights / "q_norm", size, shape.epsilon) if shape.normalizes_heads else None
        self.k_norm = RmsNorm(weights / "k_norm", size, shape.epsilon) if shape.normalizes_heads else None
        self.cache = KeyValueCache(shape.context, shape.key_heads, size)

    def forward(self, x: Tensor, angles: tuple[Tensor, Tensor], length: Tensor) -> Tensor:
        q, k, v = (layer(x).unflatten(1, (-1, self.head_size)) for layer in (self.q_proj, self.k_proj, self.v_proj))
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        return self.o_proj(self.cache(rotary(q, *angles), rotary(k, *angles), v, length).flatten(1))


class FeedForward(Layer):
    def __init__(self, weights: Weights, shape: Shape) -> None:
        self.gate = shape.gate
        self.gate_proj = Linear.read(weights / "gate_proj", shape.width, shape.hidden, shape.mlp_bias)
        self.up_proj = Linear.read(weights / "up_proj", shape.width, shape.hidden, shape.mlp_bias)
        self.down_proj = Linear.read(weights / "down_proj", shape.hidden, shape.width, shape.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(gated(self.gate_proj(x), self.up_proj(x), self.gate))


class Block(Layer):
    def __init__(self, weights: Weights, shape: Shape) -> None:
        self.input_layernorm = RmsNorm(weights / "input_layernorm", shape.width, shape.epsilon)
        self.self_attn = Attention(weights / "self_attn", shape)
        self.post_attention_layernorm = RmsNorm(weights / "post_attention_layernorm", shape.width, shape.epsilon)
        self.mlp = FeedForward(weights / "mlp", shape)

    def forward(self, x: Tensor, angles: tuple[Tensor, Tensor], length: Tensor, last_only: bool) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), angles, length)
        x = x[-1:] if last_only else x
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(Decoder):
    def __init__(self, config: Config, weights: Weights, context: int | None) -> None:
        shape = _read_shape(config, context)
        super().__init__(shape.context)
        self.cosines, self.sines = map(fixed, rotary_tables(config, shape.head_size, shape.context))
        vocabulary, depth = config.count("vocab_size"), config.count("num_hidden_layers")
        is_tied = config.flag("tie_word_embeddings", False)
        config.check_all_honoured()

        body = weights / "model"
        self.embed_tokens = Embedding(body / "embed_tokens", vocabulary, shape.width)
        self.layers = ModuleList(Block(body / "layers" / i, shape) for i in range(depth))
        self.norm = RmsNorm(body / "norm", shape.width, shape.epsilon)
        self.lm_head = head(weights / "lm_head", self.embed_tokens, is_tied)

    def logits(self, tokens: Tensor, positions: Tensor, last_only: bool) -> Tensor:
        angles = functional.embedding(positions, self.cosines), functional.embedding(positions, self.sines)
        x = self.embed_tokens(tokens)
        for layer in self.layers:
            x = layer(x, angles, self.length, last_only and layer is self.layers[-1])
        return self.lm_head(self.norm(x))
