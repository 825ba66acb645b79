"""From a byte-level BPE tokenizer to the tables that the C library reads: see native/text/vocabulary.h."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from pocketgraph.converter.formats.foreign import delegated
from pocketgraph.converter.formats.hub import unicode
from pocketgraph.converter.formats.hub.repository import Repository
from pocketgraph.language.tokenizer import Tokenizer
from pocketgraph.schema.errors import Error, quoted, require

_IDENTIFIER = b"BPE1"
_NO_TOKEN = 2**32 - 1

_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {byte: byte for byte in _VISIBLE} | dict(enumerate(sorted(set(range(256)) - set(_VISIBLE)), 256))
"""A token spells each byte as one character: itself if it is visible, and else the next from U+0100 on."""

_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|NUMBER| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_NUMBER_LENGTHS = {_PATTERN.replace("NUMBER", r"\p{N}"): 1, _PATTERN.replace("NUMBER", r"\p{N}{1,3}"): 3}
"""The patterns of Qwen and of Llama 3."""

_PROBE = "It's 12345.6  O'Clock,\tisn'T it?\r\n\n  cafe\u0301 \u00a0\u4e2d\u6587 \u0663\u00bd \U0001f680 "


def open_tokenizer(repository: Repository) -> Any:
    """As an object of `tokenizers`. GPT-2 and its kin may have only the two older files."""
    library, settings = unicode.tokenizers(), repository.json("tokenizer_config.json")
    with delegated("its tokenizer cannot be read", "fetch it again"):
        if path := repository.find("tokenizer.json"):
            tokenizer = library.Tokenizer.from_file(str(path))
            tokenizer.no_truncation()
            tokenizer.no_padding()
            return tokenizer
        is_gpt2 = str(settings.get("tokenizer_class", "GPT2Tokenizer")).startswith("GPT2Tokenizer")
        words, merges = repository.find("vocab.json"), repository.find("merges.txt")
        require(is_gpt2 and words and merges, "it has no tokenizer.json")
        tokenizer = library.Tokenizer(library.models.BPE.from_file(str(words), str(merges)))
        tokenizer.pre_tokenizer = library.pre_tokenizers.ByteLevel(settings.get("add_prefix_space", False))
        added = sorted(settings.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
        for _, token in added or [("", {"content": "<|endoftext|>", "special": True})]:
            tokenizer.add_tokens([library.AddedToken(**token)])
        return tokenizer


def named_end_tokens(repository: Repository, tokenizer: Any) -> list[int]:
    """A chat model's tokenizer may name the end of a turn, where its config.json has only the end of a document."""
    name = repository.json("tokenizer_config.json").get("eos_token")
    token = tokenizer.token_to_id(str(name.get("content") if isinstance(name, dict) else name)) if name else None
    return [] if token is None else [token]


def tables(tokenizer: Any, end_tokens: Iterable[int]) -> bytes:
    """`Error` says what the C library lacks for this tokenizer."""
    described = json.loads(tokenizer.to_str())
    model, added = described["model"], described["added_tokens"]
    extras = "dropout", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback"
    require(model["type"] == "BPE" and not any(map(model.get, extras)), "its tokenizer is not byte-level BPE")
    settings, normalizer = _word_settings(described["pre_tokenizer"]), _steps(described["normalizer"], "normalizers")
    require(normalizer in ([], [{"type": "NFC"}]), "its tokenizer normalizes text in another way than NFC")
    for token in added:
        plain = not (token["lstrip"] or token["rstrip"] or token["single_word"])
        require(plain, f"its tokenizer treats the spaces around {quoted(token['content'])} specially")

    ids: Mapping[str, int] = model["vocab"]
    texts = {token: _bytes(spelling) for spelling, token in ids.items()}
    texts |= {token["id"]: token["content"].encode() for token in added}
    require(max(texts, default=0) < 2 * len(texts), "its tokenizer's ids have wide gaps")
    by_id = [texts.get(token, b"") for token in range(max(texts) + 1)]
    byte_tokens = {byte: ids.get(chr(spelling), _NO_TOKEN) for spelling, byte in _BYTES.items()}
    complete = model["unk_token"] is None or _NO_TOKEN not in byte_tokens.values()
    require(complete, "its tokenizer has a token for unknown bytes")
    pairs = (pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"])
    merges = {(ids[left], ids[right]): (rank, ids[left + right]) for rank, (left, right) in enumerate(pairs)}
    wrapped = tokenizer.encode("a")
    parts: Sequence[Any] = (
        settings,
        np.cumsum([0, *map(len, by_id)]),
        b"".join(by_id),
        [byte_tokens[byte] for byte in range(256)],
        sorted((*pair, *made) for pair, made in merges.items()),
        sorted((token["id"] for token in added), key=by_id.__getitem__),
        sorted(ids.values(), key=by_id.__getitem__) if model.get("ignore_merges") else [],
        sorted(token["id"] for token in added if token["special"]),
        wrapped.ids[: wrapped.special_tokens_mask.index(0)],
        sorted(set(end_tokens)),
        unicode.classes(),
        *(unicode.normalization() if normalizer else ([], [], [])),
    )
    contents = (part if isinstance(part, bytes) else np.array(part, "<u4").tobytes() for part in parts)
    stored = _IDENTIFIER + b"".join(len(content).to_bytes(4, "little") + content for content in contents)

    probe = _PROBE + _PROBE.join(token["content"] for token in added[:100])
    agrees = Tokenizer(stored).encode(probe) == tokenizer.encode(probe, add_special_tokens=False).ids
    require(agrees, "its tokenizer cuts text in a way that pocketgraph does not follow")
    return stored


def _bytes(spelling: str) -> bytes:
    return spelling.translate(_BYTES).encode("latin-1", "replace")


def _steps(step: Any, key: str) -> list[Any]:
    if step is None:
        return []
    return [inner for each in step[key] for inner in _steps(each, key)] if step["type"] == "Sequence" else [step]


def _word_settings(pre_tokenizer: Any) -> tuple[int, int, bool]:
    """The longest number, how digits are cut out, and whether a space is put first."""
    match _steps(pre_tokenizer, "pretokenizers"):
        case [{"type": "ByteLevel", "use_regex": True, "add_prefix_space": space}]:
            return 0, 0, space
        case [
            {"type": "Digits", "individual_digits": singly},
            {"type": "ByteLevel", "use_regex": True, "add_prefix_space": False},
        ]:
            return 0, 1 if singly else 2, False
        case [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", "use_regex": False, "add_prefix_space": False},
        ] if pattern in _NUMBER_LENGTHS:
            return _NUMBER_LENGTHS[pattern], 0, False
    raise Error("its tokenizer finds words in another way than those of GPT-2, SmolLM2, Qwen and Llama 3")
