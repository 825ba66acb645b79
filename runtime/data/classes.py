"""From a classifier's output to its most likely classes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pocketgraph.schema.ops.special import softmax
from pocketgraph.schema.types import Array


@dataclass(frozen=True)
class Prediction:
    index: int
    label: str
    probability: float


def top_classes(scores: Array, labels: Sequence[str], count: int = 5) -> list[Prediction]:
    """`scores` has one number for each class. Unless they are probabilities already, they are taken as logits."""
    scores = scores.astype(np.float64).ravel()
    probabilities = scores if scores.min() >= 0 and scores.max() <= 1 and scores.sum() > 0 else softmax(scores, 0)
    best = np.argsort(-scores, kind="stable")[:count].tolist()
    return [Prediction(i, labels[i] if labels else f"class {i}", float(probabilities[i])) for i in best]
