"""Whisper. Listening fills a cache for each layer's cross-attention, which all the steps of decoding then read."""

from dataclasses import dataclass, replace

import numpy as np

from pocketgraph.converter.eager.capture.model import capture
from pocketgraph.converter.eager.core.tensor import Tensor
from pocketgraph.converter.eager.functions.creation import tensor
from pocketgraph.converter.eager.nn import functional
from pocketgraph.converter.eager.nn.containers import ModuleList
from pocketgraph.converter.eager.nn.decoding import KeyValueCache
from pocketgraph.converter.formats.hub import mel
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
from pocketgraph.converter.formats.hub.repository import Repository
from pocketgraph.converter.formats.hub.weights import Weights
from pocketgraph.language.sound import SAMPLE_RATE
from pocketgraph.language.transcriber import SpeechSettings
from pocketgraph.schema import dims
from pocketgraph.schema.errors import Error
from pocketgraph.schema.model import MAIN, Model
from pocketgraph.schema.types import DType

FRONT_END = "log_mel"
"""Its nodes must stay in float: a spectrum spans 80 dB."""

_FOR_TRAINING = (
    *("apply_spec_augment", "classifier_proj_size", "use_weighted_layer_sum", "median_filter_width"),
    *("mask_time_prob", "mask_time_length", "mask_time_min_masks"),
    *("mask_feature_prob", "mask_feature_length", "mask_feature_min_masks"),
)


@dataclass(frozen=True)
class Shape:
    width: int
    heads: int
    hidden: int
    activation: Activation

    @staticmethod
    def read(config: Config, side: str) -> "Shape":
        width, heads = config.count("d_model"), config.count(f"{side}_attention_heads")
        if width % heads:
            config.refuse(f"{side}_attention_heads", "it must divide d_model")
        return Shape(width, heads, config.count(f"{side}_ffn_dim"), activation(config, "activation_function", "gelu"))


class Projections(Layer):
    """The four layers of an attention. What lies between them is (positions, heads, features)."""

    def __init__(self, weights: Weights, shape: Shape) -> None:
        self.heads = shape.heads
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            Linear.read(weights / name, shape.width, shape.width, bias=name != "k_proj")
            for name in ("q_proj", "k_proj", "v_proj", "out_proj")
        )

    def in_heads(self, x: Tensor, *layers: Linear) -> list[Tensor]:
        return [layer(x).unflatten(1, (self.heads, -1)) for layer in layers]


class EncoderAttention(Projections):
    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (each.transpose(0, 1) for each in self.in_heads(x, self.q_proj, self.k_proj, self.v_proj))
        return self.out_proj(functional.scaled_dot_product_attention(q, k, v).transpose(0, 1).flatten(1))


class SelfAttention(Projections):
    def __init__(self, weights: Weights, shape: Shape, context: int) -> None:
        super().__init__(weights, shape)
        self.cache = KeyValueCache(context, shape.heads, shape.width // shape.heads)

    def forward(self, x: Tensor, length: Tensor) -> Tensor:
        return self.out_proj(self.cache(*self.in_heads(x, self.q_proj, self.k_proj, self.v_proj), length).flatten(1))


class CrossAttention(Projections):
    def __init__(self, weights: Weights, shape: Shape, positions: int) -> None:
        super().__init__(weights, shape)
        self.positions, self.cache = positions, KeyValueCache(positions, shape.heads, shape.width // shape.heads)

    def forward(self, x: Tensor, heard: Tensor | None) -> Tensor:
        if heard is not None:
            key, value = self.in_heads(heard, self.k_proj, self.v_proj)
            self.cache.write(key, value, tensor(0, DType.INT32))
        (query,) = self.in_heads(x, self.q_proj)
        return self.out_proj(self.cache.attend(query, tensor(self.positions, DType.INT32)).flatten(1))


class Block(Layer):
    def __init__(self, weights: Weights, shape: Shape) -> None:
        self.self_attn_layer_norm = LayerNorm(weights / "self_attn_layer_norm", shape.width)
        self.final_layer_norm, self.activation = LayerNorm(weights / "final_layer_norm", shape.width), shape.activation
        self.fc1 = Linear.read(weights / "fc1", shape.width, shape.hidden)
        self.fc2 = Linear.read(weights / "fc2", shape.hidden, shape.width)

    def fed_forward(self, x: Tensor) -> Tensor:
        return x + self.fc2(self.activation(self.fc1(self.final_layer_norm(x))))


class EncoderBlock(Block):
    def __init__(self, weights: Weights, shape: Shape) -> None:
        super().__init__(weights, shape)
        self.self_attn = EncoderAttention(weights / "self_attn", shape)

    def forward(self, x: Tensor) -> Tensor:
        return self.fed_forward(x + self.self_attn(self.self_attn_layer_norm(x)))


class DecoderBlock(Block):
    def __init__(self, weights: Weights, shape: Shape, context: int, positions: int) -> None:
        super().__init__(weights, shape)
        self.self_attn = SelfAttention(weights / "self_attn", shape, context)
        self.encoder_attn_layer_norm = LayerNorm(weights / "encoder_attn_layer_norm", shape.width)
        self.encoder_attn = CrossAttention(weights / "encoder_attn", shape, positions)

    def forward(self, x: Tensor, length: Tensor, heard: Tensor | None) -> Tensor:
        x = x + self.self_attn(self.self_attn_layer_norm(x), length)
        return self.fed_forward(x + self.encoder_attn(self.encoder_attn_layer_norm(x), heard))


class Convolution(Layer):
    def __init__(self, weights: Weights, inputs: int, outputs: int, stride: int) -> None:
        self.weight, self.bias = weights.parameter("weight", outputs, inputs, 3), weights.parameter("bias", outputs)
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        return functional.gelu(functional.conv1d(x, self.weight, self.bias, self.stride, padding=1))


class Encoder(Layer):
    def __init__(self, weights: Weights, shape: Shape, bands: int, positions: int, depth: int) -> None:
        self.conv1 = Convolution(weights / "conv1", bands, shape.width, 1)
        self.conv2 = Convolution(weights / "conv2", shape.width, shape.width, 2)
        self.embed_positions = (weights / "embed_positions").parameter("weight", positions, shape.width)
        self.layers = ModuleList(EncoderBlock(weights / "layers" / i, shape) for i in range(depth))
        self.layer_norm = LayerNorm(weights / "layer_norm", shape.width)

    def forward(self, spectrogram: Tensor) -> Tensor:
        x = self.conv2(self.conv1(spectrogram.t()[None]))[0].t() + self.embed_positions
        for layer in self.layers:
            x = layer(x)
        return self.layer_norm(x)


class Whisper(Decoder):
    def __init__(self, config: Config, weights: Weights, context: int | None) -> None:
        super().__init__(choose_context(context, config, "max_target_positions", 448))
        listening, writing = Shape.read(config, "encoder"), Shape.read(config, "decoder")
        bands, positions = config.count("num_mel_bins", 80), config.count("max_source_positions", 1500)
        encoder_depth, depth = config.count("encoder_layers"), config.count("decoder_layers")
        vocabulary, is_tied = config.count("vocab_size"), config.flag("tie_word_embeddings", True)
        self.window, self.start = 2 * positions * mel.HOP, config.count("decoder_start_token_id")
        config.choice("scale_embedding", [False])
        config.choice("is_encoder_decoder", [True])
        # generation_config.json has the last three as well, and the transcriber gives the language and the task.
        config.pass_over(*_FOR_TRAINING, "num_hidden_layers")
        config.pass_over("suppress_tokens", "begin_suppress_tokens", "forced_decoder_ids")
        config.check_all_honoured()

        self.encoder = Encoder(weights / "model.encoder", listening, bands, positions, encoder_depth)
        self.log_mel, body = mel.LogMel(bands), weights / "model.decoder"
        self.embed_tokens = Embedding(body / "embed_tokens", vocabulary, writing.width)
        table = (body / "embed_positions").array("weight", config.count("max_target_positions", 448), writing.width)
        self.embed_positions = fixed(table[: self.context])
        self.layers = ModuleList(
            DecoderBlock(body / "layers" / i, writing, self.context, positions) for i in range(depth)
        )
        self.layer_norm = LayerNorm(body / "layer_norm", writing.width)
        self.proj_out = head(weights / "proj_out", self.embed_tokens, is_tied)

    def logits(self, tokens: Tensor, positions: Tensor, last_only: bool, samples: Tensor | None = None) -> Tensor:
        heard = None if samples is None else self.encoder(self.log_mel(samples))
        x = self.embed_tokens(tokens) + functional.embedding(positions, self.embed_positions)
        for layer in self.layers:
            x = layer(x, self.length, heard)
        return self.proj_out(self.layer_norm(x[-1:] if last_only else x))

    def listen(self, samples: Tensor) -> dict[str, Tensor]:
        """Start afresh on one window. What may follow the first token tells its language, and whether it is speech."""
        self.length.zero_()
        return {"log_probabilities": self(tensor([self.start], DType.INT32), True, samples).log_softmax(0)}

    def captured(self) -> Model:
        entries = {MAIN: self.listen, "next": lambda tokens: {"logits": self(tokens, True)}, "rewind": self.rewind}
        examples = {MAIN: np.zeros(self.window, np.float32), "next": np.zeros(1, np.int32), "rewind": np.int32(0)}
        return capture(entries, examples, {"tokens": (dims.symbol("count", 1, self.context),)})


def speech_settings(repository: Repository, whisper: Whisper) -> SpeechSettings:
    front_end, generation = repository.json("preprocessor_config.json"), repository.json("generation_config.json")
    for key, ours in ("n_fft", mel.WINDOW), ("hop_length", mel.HOP), ("sampling_rate", SAMPLE_RATE), ("dither", 0):
        if front_end.get(key, ours) != ours:
            raise Error(f'preprocessor_config.json changes "{key}", but pocketgraph can convert only {ours}')
    try:
        settings = SpeechSettings(
            window=whisper.window,
            context=whisper.context,
            end=int(np.ravel(generation["eos_token_id"])[0]),
            no_timestamps=int(generation["no_timestamps_token_id"]),
            suppressed=tuple(map(int, generation.get("suppress_tokens") or ())),
            suppressed_first=tuple(map(int, generation.get("begin_suppress_tokens") or ())),
        )
        if generation.get("is_multilingual", True):
            languages = {name.strip("<|>"): int(token) for name, token in generation["lang_to_id"].items()}
            return replace(settings, languages=languages, task=int(generation["task_to_id"]["transcribe"]))
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        advice = "take that file from the OpenAI model that this one was tuned from"
        raise Error(f"generation_config.json does not give Whisper's special tokens; {advice}") from error
    return settings
