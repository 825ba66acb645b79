"""What pocketgraph writes beside the graph of an `.onnx` or `.tflite` file, as JSON texts, and reads back."""

from __future__ import annotations

import json
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from pocketgraph.schema.errors import Error, Notice
from pocketgraph.schema.model import Layout, Model, Preprocessing
from pocketgraph.schema.verify import check_preprocessing

_LABELS, _PREPROCESSING, _SOURCE = (f"pocketgraph.{key}" for key in ("labels", "preprocessing", "source_preprocessing"))


@dataclass(frozen=True)
class Annotations:
    labels: tuple[str, ...] = ()
    preprocessing: Preprocessing | None = None
    source_preprocessing: Preprocessing | None = None
    """The float source's, where quantizing has moved a part of it into the graph."""

    @staticmethod
    def of(model: Model) -> Annotations:
        return replace(Annotations.parse(model.metadata), labels=model.labels, preprocessing=model.preprocessing)

    @staticmethod
    def parse(texts: Mapping[str, str | bytes]) -> Annotations:
        """The model runs without these, so damage to them is only a notice."""
        try:
            labels, *steps = (json.loads(texts.get(key, "null")) for key in (_LABELS, _PREPROCESSING, _SOURCE))
            return Annotations(tuple(map(str, labels or ())), *(fields and _preprocessing(fields) for fields in steps))
        except (Error, KeyError, OverflowError, RecursionError, TypeError, ValueError):
            text = "the file's metadata cannot be read; give what it held with --labels, --mean and --std"
            warnings.warn(text, Notice, stacklevel=1)
            return Annotations()

    def texts(self) -> dict[str, str]:
        steps = {_PREPROCESSING: self.preprocessing, _SOURCE: self.source_preprocessing}
        found = {_LABELS: self.labels} | {key: asdict(value) for key, value in steps.items() if value}
        return {key: json.dumps(value) for key, value in found.items() if value}

    def on(self, model: Model) -> Model:
        """`model` with those that there are, over its own."""
        return replace(
            model,
            labels=self.labels or model.labels,
            preprocessing=self.preprocessing or model.preprocessing,
            metadata={**model.metadata, **Annotations(source_preprocessing=self.source_preprocessing).texts()},
        )


def _preprocessing(fields: dict[str, Any]) -> Preprocessing:
    mean, std = (tuple(map(float, fields[key])) for key in ("mean", "std"))
    layout = None if fields["layout"] is None else Layout(fields["layout"])
    check_preprocessing(found := Preprocessing(mean, std, int(fields["resize"]), layout))
    return found
