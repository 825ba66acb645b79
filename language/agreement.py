"""How closely one language model follows another, on the same tokens."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

MOST_DIVERGENCE = 0.5
"""In nats. A model that is further off than this says other things, and is broken rather than rounded."""


def log_softmax(logits: Floats) -> Floats:
    shifted: Floats = logits - logits.max(axis=-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


@dataclass
class TextAgreement:
    """Sums over positions."""

    tokens: int = 0
    reference_surprise: float = 0.0
    surprise: float = 0.0
    divergence: float = 0.0
    same_top: int = 0

    def add(self, reference: Floats, logits: Floats, following: NDArray[np.int32]) -> None:
        """Each model's logits, (positions, vocabulary), and the token that really follows each position."""
        expected, actual, positions = log_softmax(reference), log_softmax(logits), np.arange(len(following))
        self.tokens += len(following)
        self.reference_surprise -= float(expected[positions, following].sum(dtype=np.float64))
        self.surprise -= float(actual[positions, following].sum(dtype=np.float64))
        self.divergence += float((np.exp(expected) * (expected - actual)).sum(dtype=np.float64))
        self.same_top += int((expected.argmax(axis=1) == actual.argmax(axis=1)).sum())

    def figures(self) -> dict[str, float]:
        """The KL divergence is the mean for a token, in nats."""
        return {
            "reference_perplexity": math.exp(min(self.reference_surprise / self.tokens, 700)),
            "perplexity": math.exp(min(self.surprise / self.tokens, 700)),
            "kl_divergence": max(self.divergence / self.tokens, 0.0),
            "same_top_token": self.same_top / self.tokens,
        }
