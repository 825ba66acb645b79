"""Unicode's tables for the C tokenizer. Versions of Unicode differ, so `tokenizers` itself is asked what it knows."""

import sys
import unicodedata
from functools import cache
from typing import Any

import numpy as np

from pocketgraph.language.encoders import import_tokenizers
from pocketgraph.schema.types import Array

_LETTER, _NUMBER, _SPACE, _DIGIT = 1, 2, 4, 8
_MOST_PARTS = 4
_UNUSED_PLANES = range(0x40000, sys.maxunicode + 1)
"""They hold no letters, numbers or spaces, and nothing that normalization changes."""
_SURROGATES = range(0xD800, 0xE000)


def tokenizers() -> Any:
    return import_tokenizers("reading a tokenizer")


def _characters() -> str:
    return "".join(map(chr, [*range(_SURROGATES.start), *range(_SURROGATES.stop, _UNUSED_PLANES.start)]))


@cache
def classes() -> Array:
    """Rows of the first code point of a range, and its bits."""
    library, everything = tokenizers(), _characters()
    bits = np.zeros(_UNUSED_PLANES.start + 1, np.uint32)
    for bit, others in (_LETTER, r"\P{L}+"), (_NUMBER, r"\P{N}+"), (_SPACE, r"\S+"):
        members = library.normalizers.Replace(library.Regex(others), "").normalize_str(everything)
        bits[list(map(ord, members))] |= bit
    runs = library.pre_tokenizers.Digits().pre_tokenize_str(everything)
    bits[[ord(digit) for run, _ in runs[1::2] for digit in run]] |= _DIGIT
    starts = np.flatnonzero(np.diff(bits))
    return np.stack([starts + 1, bits[starts + 1]], axis=1)


@cache
def normalization() -> tuple[list[tuple[int, ...]], ...]:
    """The rows of combining classes, decompositions and compositions for NFC."""
    normalizers = tokenizers().normalizers
    decomposed, composed = normalizers.NFD().normalize_str, normalizers.NFC().normalize_str
    combining: list[tuple[int, ...]] = []
    decompositions: list[tuple[int, ...]] = []
    compositions: list[tuple[int, ...]] = []
    for character in _characters():
        if unicodedata.combining(character):
            between = f"\u0345{character}\u0334"  # The highest class and the lowest, which swap only across a mark.
            if not decomposed(between).startswith("\u0345") and decomposed(character) == character:
                combining.append((ord(character), unicodedata.combining(character)))
        pair = unicodedata.decomposition(character).split()
        if pair and not pair[0].startswith("<") and (parts := decomposed(character)) != character:
            decompositions.append((ord(character), *map(ord, parts.ljust(_MOST_PARTS, "\0"))))
            if len(pair) == 2 and composed(character) == character:
                compositions.append((int(pair[0], 16), int(pair[1], 16), ord(character)))
    return combining, decompositions, sorted(compositions)
