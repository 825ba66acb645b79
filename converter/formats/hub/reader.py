"""The families that are written in our own define-by-run API, and so need no PyTorch."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pocketgraph.converter.formats.hub import llama
from pocketgraph.converter.formats.hub.config import Config
from pocketgraph.converter.formats.hub.decoder import Decoder
from pocketgraph.converter.formats.hub.gpt2 import Gpt2
from pocketgraph.converter.formats.hub.repository import CONFIG, Repository
from pocketgraph.converter.formats.hub.weights import Weights
from pocketgraph.schema.errors import quoted, require
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import Array

_DECODERS: dict[str, Callable[[Config, Weights, int | None], Decoder]] = {
    **dict.fromkeys(llama.FAMILIES, llama.Llama),
    "gpt2": Gpt2,
}


def load(repository: Repository, context: int | None) -> tuple[Model, tuple[Array, ...]]:
    repository.file(CONFIG)
    config = Config(repository.json(CONFIG))
    family = str(config.get("model_type"))
    require(family in _DECODERS, f"its model_type is {quoted(family)}; choose from {', '.join(_DECODERS)}")
    weights = Weights.open(repository.weight_files())
    decoder = _DECODERS[family](config, weights, context)
    weights.check_all_used()
    ends = Config(repository.json("generation_config.json")).get("eos_token_id", config.get("eos_token_id", []))
    ends = ends if isinstance(ends, list) else [ends]
    metadata = {"task": "generate", "context": str(decoder.context), "end_tokens": ",".join(map(str, ends))}
    return replace(decoder.captured(), metadata=metadata), (np.arange(min(8, decoder.context), dtype=np.int32),)
