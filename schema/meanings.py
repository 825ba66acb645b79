"""What a model's outputs are, where its source says so: a detector's boxes, or sound. The metadata holds it."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, replace

from pocketgraph.schema.model import Entry, Model

_DETECTIONS, _SAMPLE_RATE = "pocketgraph.detections", "pocketgraph.sample_rate"


@dataclass(frozen=True)
class Detections:
    """The names of a detector's outputs. The defaults are torchvision's."""

    boxes: str = "boxes"
    scores: str = "scores"
    classes: str = "labels"
    """It may be missing."""
    count: str = ""
    """How many rows are real, if the others are padding."""
    fractions_y_first: bool = False
    """Whether a box is top, left, bottom and right, from 0 to 1. If not, x comes first, in pixels."""

    def on(self, model: Model) -> Model:
        return replace(model, metadata={**model.metadata, _DETECTIONS: json.dumps(asdict(self))})

    @staticmethod
    def of(model: Model, entry: Entry) -> Detections | None:
        with suppress(TypeError, ValueError, RecursionError):
            found = Detections(**json.loads(model.metadata.get(_DETECTIONS, "{}")))
            if {found.boxes, found.scores} <= set(entry.output_names) and all(
                isinstance(x, str | bool) for x in vars(found).values()
            ):
                return found
        return None


def with_sample_rate(model: Model, rate: object) -> Model:
    """Say that the first output is sound, from -1 to 1. What is no rate is passed over."""
    return replace(model, metadata={**model.metadata, _SAMPLE_RATE: str(rate)}) if _as_rate(rate) else model


def sample_rate(model: Model) -> int | None:
    return _as_rate(model.metadata.get(_SAMPLE_RATE))


def _as_rate(rate: object) -> int | None:
    text = str(rate)
    return int(text) if text.isdecimal() and len(text) <= 6 and int(text) else None
