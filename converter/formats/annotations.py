"""What pocketgraph writes beside the graph of a file, as JSON texts, and reads back."""

from __future__ import annotations

import json
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from pocketgraph.schema.errors import Error, Notice
from pocketgraph.schema.model import Layout, Model, Preprocessing
from pocketgraph.schema.verify import check_preprocessing

_PREFIX = "pocketgraph."
UNREADABLE = "the file's metadata cannot be read; give what it held with --labels, --mean and --std"


@dataclass(frozen=True)
class Annotations:
    labels: tuple[str, ...] = ()
    preprocessing: Preprocessing | None = None
    source_preprocessing: Preprocessing | None = None
    """The float source's, where quantizing has moved a part of it into the graph."""
    source_shapes: Mapping[str, str] = field(default_factory=dict)
    """The `--input-shape` that the source was read with."""

    @staticmethod
    def of(model: Model) -> Annotations:
        return replace(Annotations.parse(model.metadata), labels=model.labels, preprocessing=model.preprocessing)

    @staticmethod
    def parse(texts: Mapping[str, str | bytes]) -> Annotations:
        """The model runs without these, so damage to them is only a notice."""
        try:
            labels, ours, theirs, shapes = (
                json.loads(texts.get(_PREFIX + f.name, "null")) for f in fields(Annotations)
            )
            shapes = {str(name): str(shape) for name, shape in dict(shapes or {}).items()}
            return Annotations(tuple(map(str, labels or ())), _preprocessing(ours), _preprocessing(theirs), shapes)
        except (Error, KeyError, OverflowError, RecursionError, TypeError, ValueError):
            warnings.warn(UNREADABLE, Notice, stacklevel=1)
            return Annotations()

    def texts(self) -> dict[str, str]:
        return {_PREFIX + key: json.dumps(value) for key, value in asdict(self).items() if value}

    def on(self, model: Model) -> Model:
        """`model` with those that there are, over its own."""
        return replace(
            model,
            labels=self.labels or model.labels,
            preprocessing=self.preprocessing or model.preprocessing,
            metadata={**model.metadata, **replace(self, labels=(), preprocessing=None).texts()},
        )


def _preprocessing(stored: dict[str, Any] | None) -> Preprocessing | None:
    if stored is None:
        return None
    mean, std = (tuple(map(float, stored[key])) for key in ("mean", "std"))
    layout = None if stored["layout"] is None else Layout(stored["layout"])
    check_preprocessing(found := Preprocessing(mean, std, int(stored["resize"]), layout))
    return found
