"""Text from a language model, as it comes."""

import codecs
import operator
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, takewhile
from random import Random
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pocketgraph.language import attachments
from pocketgraph.language.chat import ChatFormat, Message
from pocketgraph.language.tokenizer import Tokenizer, sample
from pocketgraph.runtime.interpreter import Interpreter
from pocketgraph.schema.errors import Error, require
from pocketgraph.schema.types import Array

TEMPERATURE, TOP_K, TOP_P = 0.6, 0, 0.9
_PROMPT_PIECE = 256
"""Tokens in one run. More would grow the arena, and gain no speed."""


class ContextFull(Error):
    pass


class TextGenerator:
    """Runs a language model's file, given as `Interpreter` takes one. One thread at a time may use it.

    Its cache stays between calls: of a prompt that begins as the last one did, only the rest is read.
    """

    def __init__(self, model: Any, threads: int | None = None) -> None:
        self._interpreter = interpreter = model if isinstance(model, Interpreter) else Interpreter(model, None, threads)
        self._stored = interpreter._engine.attachments()
        context = self._stored.get(attachments.CONTEXT, b"")
        require(context.isdigit() and len(context) < 10, "it is no language model; make one with `convert hf:ORG/NAME`")
        self._context, self._vocabulary = int(context), int(interpreter.outputs[0].shape[0])
        self._tokens: list[int] = []
        """Those in the cache, which may also hold others after them while `_is_exact` is false."""
        self._is_exact = False
        self._changes = 0

    def chat(
        self,
        messages: Iterable[Message],
        max_tokens: int | None = None,
        *,
        temperature: float = TEMPERATURE,
        top_k: int = TOP_K,
        top_p: float = TOP_P,
        seed: int | None = None,
    ) -> Iterator[str]:
        """The answer to a whole conversation, in pieces of whole characters. A temperature of 0 is greedy."""
        tokenizer = self._tokenizer
        require(self._can_chat, "the model has no chat template; let it complete a text")
        prompt = tokenizer.encode(*ChatFormat.read(self._stored[attachments.CHAT]).parts(messages))
        return self._generate(prompt, max_tokens, temperature, top_k, top_p, seed)

    def complete(
        self,
        prompt: str,
        max_tokens: int | None = None,
        *,
        temperature: float = TEMPERATURE,
        top_k: int = TOP_K,
        top_p: float = TOP_P,
        seed: int | None = None,
    ) -> Iterator[str]:
        """What follows `prompt`, with no template."""
        return self._generate(self._tokenizer.encode_prompt(prompt), max_tokens, temperature, top_k, top_p, seed)

    def feed(self, ids: ArrayLike, all_logits: bool = False) -> Array:
        """Append tokens to the cache. It gives the last one's logits, or a row for each. On failure it appends none."""
        tokens = np.asarray(ids)
        require(tokens.ndim == 1 and tokens.size and tokens.dtype.kind in "iu", "give a list of one or more token ids")
        if not 0 <= tokens.min() <= tokens.max() < self._vocabulary:
            raise Error(f"a token is outside 0 to {self._vocabulary - 1}; use this model's own tokenizer")
        self._changes += 1
        return self._append(tokens.tolist(), all_logits)

    def reset(self) -> None:
        """Empty the cache."""
        self._keep(0)

    @property
    def _tokenizer(self) -> Tokenizer:
        require(attachments.TOKENIZER in self._stored, "the file holds no tokenizer; convert the model with its own")
        return Tokenizer(self._stored[attachments.TOKENIZER])

    @property
    def _can_chat(self) -> bool:
        return attachments.CHAT in self._stored

    def _keep(self, length: int) -> None:
        self._is_exact, self._changes = False, self._changes + 1
        del self._tokens[length:]

    def _check_room(self, length: int) -> None:
        if length > self._context:
            advice = "start afresh with less, or convert with a larger --context"
            raise ContextFull(f"the model's context of {self._context} tokens is full ({length} are needed); {advice}")

    def _append(self, tokens: Sequence[int], all_logits: bool = False) -> Array:
        self._check_room(len(self._tokens) + len(tokens))
        run, entry = self._interpreter.run, "all_logits" if all_logits else "main"
        if not self._is_exact:
            run(np.int32(len(self._tokens)), entry="rewind")
        self._is_exact = False  # Ctrl-C may come at any moment.
        pieces = (np.array(tokens[i : i + _PROMPT_PIECE], np.int32) for i in range(0, len(tokens), _PROMPT_PIECE))
        logits = [run(piece, entry=entry)["logits"] for piece in pieces]
        self._tokens += tokens
        self._is_exact = True
        return np.concatenate(logits) if all_logits else logits[-1]

    def _generate(
        self, prompt: list[int], max_tokens: Any, temperature: float, top_k: int, top_p: float, seed: Any
    ) -> Iterator[str]:
        """Bad arguments are refused at the call, and not at the first piece."""
        for name, number in ("max_tokens", max_tokens), ("seed", seed):
            is_count = number is None or (hasattr(number, "__index__") and operator.index(number) >= 0)
            require(is_count, f"{name} is {number!r}; give a whole number of 0 or more")
        sample(np.zeros(1, np.float32), temperature, top_k, top_p, 0.0)
        require(prompt, "the prompt is empty; give some text")
        self._check_room(len(prompt))
        tokenizer, random = self._tokenizer, Random(None if seed is None else operator.index(seed))

        def pieces() -> Iterator[str]:
            pairs = zip(self._tokens, prompt[:-1], strict=False)  # The last token is always run, for its logits.
            self._keep(sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs)))
            unfed, changes = prompt[len(self._tokens) :], self._changes
            characters = codecs.getincrementaldecoder("utf-8")("replace")
            for _ in count() if max_tokens is None else range(max_tokens):
                require(changes == self._changes, "the generator has been used since this text began; ask again")
                unfed = [sample(self._append(unfed), temperature, top_k, top_p, random.random())]
                text = tokenizer.text_of(unfed[0])
                if text is None:
                    return
                if piece := characters.decode(text):
                    yield piece

        return pieces()
