"""What the checks, `compare` and `bench` need of a runtime."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pocketgraph.converter.formats.annotations import Annotations
from pocketgraph.runtime.data.metrics import Precision
from pocketgraph.runtime.data.samples import Sample
from pocketgraph.schema.errors import Error
from pocketgraph.schema.graph import Value
from pocketgraph.schema.model import Entry
from pocketgraph.schema.types import Array, Quantization

Run = Callable[[Sample], list[Array]]
"""From an entry's stored inputs to the real numbers that its outputs stand for."""


@dataclass(frozen=True)
class Port:
    """An input or output as the runtime takes or gives it."""

    name: str
    shape: tuple[int | None, ...]
    """None where a size is free."""
    dtype: np.dtype[Any]
    quantization: Quantization | None = None

    @staticmethod
    def of(name: str, value: Value) -> Port:
        shape = tuple(size if isinstance(size, int) else None for size in value.shape)
        return Port(name, shape, value.dtype.numpy, value.quantization)

    def to_real(self, stored: Array) -> Array:
        return stored if self.quantization is None else self.quantization.dequantize(stored)

    def to_stored(self, real: Array) -> Array:
        return np.asarray(real if self.quantization is None else self.quantization.quantize(real), self.dtype, "C")


class Runner(ABC):
    """One model, loaded. A runtime's own complaints are raised as `Error`."""

    runtime: str
    """What runs it, for a table: "LiteRT 2.4.1"."""
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    """Like `inputs`, in the order and under the names that our importer gives the same file."""
    annotations = Annotations()
    precision = Precision.FLOAT16
    """What to hold it to where its graph cannot be read."""

    @abstractmethod
    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """One call, on arrays of the ports' types. State is kept from call to call. The results are the caller's."""

    def adapted(self, entry: Entry) -> Run:
        """In the order and types of `entry`, which is the same model as a graph. Outputs that it lacks are kept."""
        inputs, outputs = _matched(self.inputs, entry.inputs), _matched(self.outputs, entry.outputs)
        if len(inputs) != len(entry.input_names):
            raise Error(f"{self.runtime} takes {len(inputs)} input(s), and the graph {len(entry.input_names)}")
        values = list(entry.inputs.values())

        def run(sample: Sample) -> list[Array]:
            given = list(sample.values())
            results = self.run([port.to_stored(values[i].type.to_real(given[i])) for i, port in inputs])
            real = {i: port.to_real(np.asarray(result)) for (i, port), result in zip(outputs, results, strict=True)}
            return [real[i] for i in sorted(real)]

        return run


def pairing(ours: Sequence[str], theirs: Sequence[str]) -> list[int]:
    """For each of `theirs`, the position of its counterpart in `ours`: by name if the names agree, else its own."""
    if sorted(ours) == sorted(theirs) and len(set(ours)) == len(ours):
        return list(map(ours.index, theirs))
    return list(range(len(theirs)))


def _matched(ports: Sequence[Port], values: Mapping[str, Value]) -> list[tuple[int, Port]]:
    """Each port with its position in `values`. Where only one side knows a scale, the integers are what is meant."""
    order, matched = pairing(list(values), [port.name for port in ports]), []
    by_position = dict(enumerate(values.values()))
    for i, port in zip(order, ports, strict=True):
        value = by_position.get(i)
        if value is not None and value.dtype.numpy == port.dtype and None in (value.quantization, port.quantization):
            port = replace(port, quantization=value.quantization)
        matched.append((i, port))
    return matched
