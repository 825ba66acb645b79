"""Any other model, through the classes that transformers itself has: classifiers and encoders of text and pictures."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pocketgraph.converter.formats.foreign import delegated
from pocketgraph.converter.formats.hub.repository import CONFIG, Repository
from pocketgraph.language.attachments import TOKENIZER_JSON
from pocketgraph.runtime.data.images import load_image
from pocketgraph.schema import dims
from pocketgraph.schema.errors import Error, Notice, listed, quoted, require
from pocketgraph.schema.extras import import_extra
from pocketgraph.schema.graph import Value
from pocketgraph.schema.model import InputShapes, Layout, Preprocessing
from pocketgraph.schema.types import TensorType

_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt"),
)
_EXAMPLE = "The river had risen overnight, and by morning the little bridge was gone."
_CLOSE = 0.03
"""Of a picture's spread. Another filter for scaling stays below it, and another crop does not."""
_LOCAL = {"local_files_only": True, "trust_remote_code": False}


@dataclass(frozen=True)
class Pretrained:
    module: Any
    examples: Mapping[str, Any]
    shapes: InputShapes
    labels: tuple[str, ...]
    preprocessing: Preprocessing | None
    attachments: Mapping[str, bytes]

    def shapes_with(self, asked: InputShapes) -> InputShapes:
        """A mask and token types have the shape that is asked for the tokens."""
        tokens = asked.get("input_ids")
        return {**(self.shapes if tokens is None else dict.fromkeys(self.shapes, tokens)), **asked}


def load(repository: Repository, families: str) -> Pretrained:
    settings = repository.json(CONFIG)
    advice = "load it yourself, and give pg.convert the module with example inputs"
    require("model_type" in settings, f"its config.json has no model_type, so it is not for transformers; {advice}")
    purpose = f"a model of type {quoted(settings.get('model_type'))}"
    torch, transformers = (import_extra(name, "transformers", purpose) for name in ("torch", "transformers"))
    known = str(settings.get("model_type")) in transformers.CONFIG_MAPPING
    require(known, f"transformers does not know {purpose}, and code from a hub is never run; upgrade transformers")
    with delegated("transformers cannot read its config.json", "check that it loads there"):
        config = transformers.AutoConfig.from_pretrained(repository.folder, **_LOCAL)
        kind = _module_class(transformers, config)
    require(not kind.can_generate(), f"{purpose} generates, and of such models pocketgraph converts {families}")
    takes_text = kind.main_input_name == "input_ids"
    require(takes_text or kind.main_input_name == "pixel_values", f"it takes neither text nor pictures; {advice}")

    repository.weight_files()
    with delegated("transformers cannot load it", "check that it loads there"):
        module, report = kind.from_pretrained(
            repository.folder, use_safetensors=True, dtype=torch.float32, output_loading_info=True, **_LOCAL
        )
    missing = sorted(name for name in report["missing_keys"] if "pooler" not in name)
    require(not missing, f"the weights lack {listed(missing, 3)}; check that config.json belongs to them")
    if report["missing_keys"]:
        module.pooler = None  # It would give noise.
    module.config.use_cache = False
    labels = tuple(str(config.id2label[i]) for i in sorted(config.id2label)) * kind.__name__.endswith("Classification")
    return (_with_text if takes_text else _with_pictures)(repository, transformers, module.eval(), labels)


def save(module: Any, folder: Path) -> None:
    """A live model, with the tokenizer of the place that it was loaded from."""
    with delegated("transformers cannot save the model", "convert it by its name or its folder"):
        module.save_pretrained(folder)
    if module.name_or_path:
        with suppress(Error), delegated("", ""):  # The reader says what the file then lacks.
            tokenizers = import_module("transformers").AutoTokenizer
            tokenizers.from_pretrained(module.name_or_path, **_LOCAL).save_pretrained(folder)


def _module_class(transformers: Any, config: Any) -> Any:
    """A checkpoint from pre-training gives its encoder, without the head that guesses hidden words."""
    name = (config.architectures or [""])[0]
    if not name or name.endswith(("ForMaskedLM", "ForPreTraining")):
        return transformers.MODEL_MAPPING[type(config)]
    kind = getattr(transformers, name, None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise Error(f"transformers has no class {quoted(name)}, and code from a hub is never run; upgrade transformers")
    return kind


def _with_text(repository: Repository, transformers: Any, module: Any, labels: tuple[str, ...]) -> Pretrained:
    found = [name for name in _TOKENIZER_FILES if repository.find(name)]
    require({"tokenizer.json", "vocab.txt", "vocab.json"} & set(found), "it has no tokenizer.json; save its tokenizer")
    with delegated("transformers cannot load its tokenizer", "check that it loads there"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(repository.folder, **_LOCAL)
        positions = getattr(module.config, "max_position_embeddings", 512)
        offset = getattr(getattr(module.base_model, "embeddings", None), "padding_idx", -1) + 1  # As RoBERTa has.
        longest = min(tokenizer.model_max_length, positions - offset)
        examples = tokenizer(_EXAMPLE, truncation=True, max_length=longest, return_tensors="pt")
        stored = tokenizer.backend_tokenizer
        stored.enable_padding(pad_id=tokenizer.pad_token_id or 0, pad_token=tokenizer.pad_token or "")
    examples = {name: examples[name] for name in inspect.signature(module.forward).parameters if name in examples}
    shapes = dict.fromkeys(examples, (1, dims.symbol("length", 1, longest)))
    return Pretrained(module, examples, shapes, labels, None, {TOKENIZER_JSON: stored.to_str().encode()})


def _with_pictures(repository: Repository, transformers: Any, module: Any, labels: tuple[str, ...]) -> Pretrained:
    """Our steps are held against the model's own processor, on a wide picture of smooth waves."""
    repository.file("preprocessor_config.json")
    rows, columns, colours = np.ogrid[:300, :400, :3]
    wide = Image.fromarray((127.5 + 127 * np.sin(rows / 40 + colours) * np.cos(columns / 50)).astype(np.uint8))
    with delegated("transformers cannot load its pre-processing", "check that it loads there"):
        processor = transformers.AutoImageProcessor.from_pretrained(repository.folder, **_LOCAL)
        square, expected = (processor(x, return_tensors="np")["pixel_values"] for x in (wide.resize((300, 300)), wide))
        settings = processor.to_dict()
        size = dict(settings.get("size") or {})
    side = size.get("shortest_edge") or size.get("height") or 0
    if settings.get("crop_pct") and side < 384:  # ConvNeXt's rule, which ResNet's checkpoints share.
        side = int(side / settings["crop_pct"])
    steps = Preprocessing(resize=side, layout=Layout.NCHW)
    if settings.get("do_normalize"):
        mean, std = (tuple(np.ravel(settings[key]).tolist()) for key in ("image_mean", "image_std"))
        steps = replace(steps, mean=mean, std=std)
    actual = load_image(wide, "pixel_values", Value("pixel_values", TensorType.of(square)), steps)
    if actual.shape != expected.shape or np.abs(actual - expected).mean() > _CLOSE * expected.std():
        ours = f"pictures are scaled evenly, and their central {square.shape[-1]} by {square.shape[-2]} pixels taken"
        warnings.warn(f"{ours}; transformers prepares them otherwise, so results may differ", Notice, stacklevel=1)
    return Pretrained(module, {"pixel_values": square}, {}, labels, steps, {})
