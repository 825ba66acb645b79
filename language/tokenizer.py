"""The C library's byte-level BPE and its sampler, which apps use too."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from pocketgraph.delegates.cpu import _native, library
from pocketgraph.schema.errors import Error, require

T = TypeVar("T")


class Tokenizer:
    def __init__(self, tables: bytes) -> None:
        self._tables = tables

    def encode(self, *parts: str) -> list[int]:
        """The tokens of the joined parts. In every second part, the name of a special token is plain text."""
        return _call(_native.tokenize, self._tables, list(map(_utf8, parts)))

    def encode_prompt(self, text: str) -> list[int]:
        """With the tokens that the model expects before a text."""
        return _call(_native.tokenize, self._tables, _utf8(text))

    def text_of(self, token: int) -> bytes | None:
        """None for a token that ends an answer. A special token has no text, and any other may end in mid-character."""
        return _call(_native.token_text, self._tables, token)

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(self.text_of(token) or b"" for token in tokens).decode(errors="replace")


def sample(logits: NDArray[np.float32], temperature: float, top_k: int, top_p: float, uniform: float) -> int:
    """`uniform` is a random number from 0 to below 1. A `top_k` of 0 keeps every token."""
    try:
        require(top_p != 0, "top-p is 0; give a share above 0, and 1 at most")
        return _call(_native.sample, logits, temperature, min(top_k, len(logits)), top_p, uniform)
    except (TypeError, OverflowError):
        raise Error("give the temperature and top-p as numbers, and top-k as a whole number of 0 or more") from None


def _utf8(text: str) -> bytes:
    """Half of a surrogate pair, as Python makes of bytes in another encoding, is for the library to refuse."""
    require(isinstance(text, str), f"the text is {type(text).__name__}; give a str")
    return text.encode(errors="surrogatepass")


def _call(function: Callable[..., T], *arguments: Any) -> T:
    try:
        return function(*arguments)
    except _native.Failure as failure:
        raise library.as_error(failure) from None
