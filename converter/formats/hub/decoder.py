"""What every language model's file has in common: a cache with its length, and three entry points."""

import numpy as np

from pocketgraph.converter.eager.capture.model import capture
from pocketgraph.converter.eager.core.tensor import Tensor
from pocketgraph.converter.eager.functions.creation import arange, zeros
from pocketgraph.converter.eager.nn.module import Module
from pocketgraph.converter.formats.hub.config import Config
from pocketgraph.schema import dims
from pocketgraph.schema.errors import require
from pocketgraph.schema.model import MAIN, Model
from pocketgraph.schema.types import DType

_DEFAULT_CONTEXT = 2048


def choose_context(asked: int | None, config: Config, key: str, default: int) -> int:
    longest = config.count(key, default)
    require((asked or 0) <= longest, f"--context is {asked}, but the model takes at most {longest} tokens; lower it")
    return asked or min(longest, _DEFAULT_CONTEXT)


class Decoder(Module):
    """A family gives `logits`. A position past the context is an index out of range, which leaves the state alone."""

    def __init__(self, context: int) -> None:
        self.context = context
        self.register_buffer("length", zeros((), dtype=DType.INT32))

    def logits(self, tokens: Tensor, positions: Tensor, last_only: bool) -> Tensor:
        """(tokens, vocabulary), or one row."""
        raise NotImplementedError

    def forward(self, tokens: Tensor, last_only: bool, *others: Tensor) -> Tensor:
        logits = self.logits(tokens, self.length + arange(tokens.shape[0], dtype=DType.INT32), last_only, *others)
        self.length += tokens.shape[0]
        return logits[0] if last_only else logits

    def rewind(self, length: Tensor) -> dict[str, Tensor]:
        """Forget all but the first `length` tokens."""
        self.length.copy_(self.length.minimum(length.clamp_min(0)))
        return {"kept": self.length.clone()}

    def captured(self) -> Model:
        entries = {
            MAIN: lambda tokens: {"logits": self(tokens, True)},
            "all_logits": lambda tokens: {"logits": self(tokens, False)},
            "rewind": self.rewind,
        }
        tokens = np.zeros(1, np.int32)
        examples = {MAIN: tokens, "all_logits": tokens, "rewind": np.int32(0)}
        return capture(entries, examples, {"tokens": (dims.symbol("count", 1, self.context),)})
