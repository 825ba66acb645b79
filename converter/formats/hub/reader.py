"""The families that are written in our own define-by-run API, and so need no PyTorch."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from pocketgraph.converter.formats.hub import llama, vocabulary, whisper
from pocketgraph.converter.formats.hub.chat import chat_format
from pocketgraph.converter.formats.hub.config import Config
from pocketgraph.converter.formats.hub.decoder import Decoder
from pocketgraph.converter.formats.hub.gpt2 import Gpt2
from pocketgraph.converter.formats.hub.repository import CONFIG, Repository
from pocketgraph.converter.formats.hub.weights import Weights
from pocketgraph.language import attachments
from pocketgraph.schema.errors import Error, Notice, require
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import Array

FAMILIES: dict[str, Callable[[Config, Weights, int | None], Decoder]] = {
    **dict.fromkeys(llama.FAMILIES, llama.Llama),
    "gpt2": Gpt2,
    "whisper": whisper.Whisper,
}
"""By the `model_type` of config.json."""

_EXAMPLE_TOKENS, _EXAMPLE_CALLS = 8, 3
"""The checks feed the example several times."""


def is_ours(repository: Repository) -> bool:
    """A classifier that is built on one of these families is not."""
    repository.file(CONFIG)
    settings = repository.json(CONFIG)
    classes = str(settings.get("architectures"))
    return str(settings.get("model_type")) in FAMILIES and "Classification" not in classes


def load(repository: Repository, context: int | None) -> tuple[Model, tuple[Array]]:
    """The model, and an input to check it on."""
    config, weights = Config(repository.json(CONFIG)), Weights.open(repository.weight_files())
    decoder = FAMILIES[config.get("model_type")](config, weights, context)
    weights.check_all_used()
    if isinstance(decoder, whisper.Whisper):
        settings = whisper.speech_settings(repository, decoder)
        tables = vocabulary.tables(vocabulary.open_tokenizer(repository), [settings.end])
        stored = {attachments.TOKENIZER: tables, attachments.SPEECH: settings.stored()}
        noise = np.random.default_rng(0).uniform(-0.1, 0.1, decoder.window).astype(np.float32)
        return replace(decoder.captured(), metadata={"task": "transcribe"}, attachments=stored), (noise,)

    ends = _end_tokens(repository, config)
    stored = {attachments.CONTEXT: str(decoder.context).encode()}
    with _or_notice("the file takes tokens, as TextGenerator.feed gives them, and no text"):
        tokenizer = vocabulary.open_tokenizer(repository)
        ends += vocabulary.named_end_tokens(repository, tokenizer)
        stored[attachments.TOKENIZER] = vocabulary.tables(tokenizer, ends)
        with _or_notice("the file can complete a text, but not chat"):
            if form := chat_format(repository):
                stored[attachments.CHAT] = form.stored()
    metadata = {"task": "generate", "context": str(decoder.context), "end_tokens": ",".join(map(str, sorted({*ends})))}
    example = np.arange(np.clip(decoder.context // _EXAMPLE_CALLS, 1, _EXAMPLE_TOKENS), dtype=np.int32)
    return replace(decoder.captured(), metadata=metadata, attachments=stored), (example,)


def float_layers(model: Model) -> tuple[str, ...]:
    return (whisper.FRONT_END,) if attachments.SPEECH in model.attachments else ()


def _end_tokens(repository: Repository, config: Config) -> list[int]:
    ends = Config(repository.json("generation_config.json")).get("eos_token_id", config.get("eos_token_id", []))
    ends = ends if isinstance(ends, list) else [ends]
    require(all(type(end) is int and 0 <= end < 2**31 for end in ends), "its eos_token_id is no token; mend it")
    return ends


@contextmanager
def _or_notice(consequence: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        warnings.warn(f"{consequence}: {error}", Notice, stacklevel=1)
