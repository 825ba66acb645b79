"""What a package records of its source's signature, since Core ML changes names, types and ranks at its edges."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from pocketgraph.schema import dims
from pocketgraph.schema.model import Layout, Model

MANIFEST_KEY = "pocketgraph.signature"
"""In the package's user-defined metadata."""


@dataclass(frozen=True)
class Feature:
    """An input or output."""

    name: str
    feature: str
    """Its name in the package."""
    shape: tuple[int | None, ...]
    dtype: str


@dataclass(frozen=True)
class State:
    """A tensor that the app passes in, and takes from the outputs for the next call."""

    input: Feature
    output: str | None
    initial: Any
    """One number for all its elements, or nested lists."""


@dataclass(frozen=True)
class Picture:
    """How the pixels of an image input, from 0 to 255, become the source's input."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    channels_last: bool

    @staticmethod
    def of(model: Model) -> Picture | None:
        """A model that knows how to prepare a picture, and whose first input is one, takes it as an image."""
        steps, inputs = model.preprocessing, list(model.entry().inputs.values())
        if steps is None or not inputs or inputs[0].type.rank != 4 or not inputs[0].type.real.dtype.is_float:
            return None
        shape = inputs[0].shape
        layouts = [layout for layout, axis in ((Layout.NCHW, 1), (Layout.NHWC, 3)) if shape[axis] in (1, 3)]
        layouts = [layout for layout in layouts if steps.layout in (None, layout)]
        if len(layouts) != 1 or not (shape[0] == 1 or (dims.as_symbol(shape[0]) and dims.may_equal(shape[0], 1))):
            return None
        return Picture(steps.mean, steps.std, layouts[0] is Layout.NHWC)


@dataclass
class Manifest:
    inputs: list[Feature] = field(default_factory=list)
    outputs: list[Feature] = field(default_factory=list)
    states: list[State] = field(default_factory=list)
    picture: Picture | None = None
    precision: str = "FLOAT16"
    """The name of a `Precision`: how closely the package can be expected to follow a float32 source."""

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def from_json(text: str) -> Manifest:
        def feature(fields: dict[str, Any]) -> Feature:
            return Feature(**{**fields, "shape": tuple(fields["shape"])})

        found = json.loads(text)
        return Manifest(
            list(map(feature, found["inputs"])),
            list(map(feature, found["outputs"])),
            [State(feature(state["input"]), state["output"], state["initial"]) for state in found["states"]],
            found["picture"] and Picture(**found["picture"]),
            found["precision"],
        )
