"""A checkpoint, whole or in shards. Its files are mapped, and each tensor is read when a layer asks for it."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from pocketgraph.converter.eager import safetensors
from pocketgraph.converter.eager.nn.module import Parameter
from pocketgraph.schema import files
from pocketgraph.schema.errors import listed, located, quoted, require
from pocketgraph.schema.types import Array

_DERIVED = re.compile(r".*\.(rotary_emb\.inv_freq|attn\.bias|attn\.masked_bias)")
"""Older checkpoints hold these tables, which follow from the settings."""


@dataclass(frozen=True)
class Weights:
    """The tensors under one name. `weights / "mlp"` are those under a longer one."""

    _stored: dict[str, safetensors.Stored]
    _prefix: str = ""
    _used: set[str] = field(default_factory=set)

    @staticmethod
    def open(paths: Iterable[Path]) -> Weights:
        stored: dict[str, safetensors.Stored] = {}
        for path in paths:
            content = files.mapped(path)
            with located(quoted(path.name)):
                require(content, "it is empty; fetch it again")
                stored |= safetensors.index(content)
        return Weights(stored)

    def __truediv__(self, name: str | int) -> Weights:
        return replace(self, _prefix=f"{self._prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._stored

    def array(self, name: str, *shape: int) -> Array:
        key, advice = self._prefix + name, "check that config.json belongs to these weights"
        require(name in self, f"the weights lack {quoted(key)}; {advice}")
        stored = self._stored[key]
        require(stored.shape == shape, f"the weight {quoted(key)} has shape {stored.shape}, not {shape}; {advice}")
        require("F" in stored.kind, f"the weight {quoted(key)} is quantized; convert the float model")
        array = stored.read().astype(np.float32, copy=False)
        require(np.isfinite(array).all(), f"the weight {quoted(key)} holds NaN or infinity; fetch it again")
        self._used.add(key)
        return array

    def parameter(self, name: str, *shape: int) -> Parameter:
        return Parameter(self.array(name, *shape), requires_grad=False)

    def check_all_used(self) -> None:
        left = [name for name in self._stored if name not in self._used and not _DERIVED.fullmatch(name)]
        advice = "check that it belongs to these weights"
        require(not left, f"the model of config.json has no place for the weights {listed(left, 3)}; {advice}")
