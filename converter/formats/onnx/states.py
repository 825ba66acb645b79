"""ONNX keeps no state, so an export carries it in its last inputs and outputs. Its metadata says which those are."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from pocketgraph.schema.errors import Error, quoted, require
from pocketgraph.schema.graph import constant
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import Array

_KEY = "pocketgraph.states"
_DAMAGED = f"its metadata {quoted(_KEY)} does not fit its graph; export it again, or remove that key"


@dataclass(frozen=True)
class States:
    initial: dict[str, Any] = field(default_factory=dict)
    """For each input that is a state, one number for all its elements, or nested lists."""
    updates: dict[str, str] = field(default_factory=dict)
    """For each output that is a state's next value, that state's input."""

    def texts(self) -> dict[str, str]:
        return {_KEY: json.dumps(asdict(self))} if self.initial else {}

    @staticmethod
    def parse(texts: Mapping[str, str], inputs: list[str], outputs: list[str]) -> States:
        """`inputs` and `outputs` are the names in the file."""
        try:
            found = States(**{key: dict(value) for key, value in json.loads(texts.get(_KEY, "{}")).items()})
            known = set(found.updates.values()) <= found.initial.keys()
        except (AttributeError, RecursionError, TypeError, ValueError) as error:
            raise Error(_DAMAGED) from error
        for last, names in (found.initial, inputs), (found.updates, outputs):
            require(known and list(last) == names[len(names) - len(last) :], _DAMAGED)
        return found

    def first_value(self, name: str, shape: tuple[Any, ...], dtype: np.dtype[Any]) -> Array:
        try:
            return np.full(shape, np.array(self.initial[name], dtype))
        except (OverflowError, TypeError, ValueError) as error:
            raise Error(_DAMAGED) from error

    def on(self, model: Model) -> Model:
        """`model`, as it was read from the file, with its states made states again."""
        entry = model.entry()
        states = {
            name: constant(self.first_value(name, value.shape, value.dtype.numpy), value.quantization)
            for name, value in entry.inputs.items()
            if name in self.initial
        }
        entry = replace(
            entry,
            input_names=tuple(name for name in entry.input_names if name not in self.initial),
            output_names=tuple(name for name in entry.output_names if name not in self.updates),
            reads=tuple(self.initial),
            writes=tuple(self.updates.values()),
        )
        return replace(model, entries=(entry,), states=states)
