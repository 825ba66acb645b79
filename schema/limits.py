"""Bounds on what a model may ask for: far above real models, and each raised by an environment variable."""

import os
from dataclasses import dataclass

from pocketgraph.schema.errors import Error, quoted


@dataclass(frozen=True)
class Limit:
    variable: str
    default: int
    unit: str

    @property
    def value(self) -> int:
        text = os.environ.get(self.variable)
        if text is None:
            return self.default
        try:
            return int(text)
        except ValueError:
            raise Error(f"{self.variable} is {quoted(text)}; set it to a whole number of {self.unit}") from None

    def check(self, amount: int, subject: str) -> None:
        if amount > self.value:
            raise Error(
                f"{subject} has {amount:,} {self.unit}, over the limit of {self.value:,}; "
                f"if that is meant, raise {self.variable}"
            )


FILE_BYTES = Limit("POCKETGRAPH_MAX_FILE_BYTES", 16 << 30, "bytes")
NODES = Limit("POCKETGRAPH_MAX_NODES", 1_000_000, "nodes")
RANK = Limit("POCKETGRAPH_MAX_RANK", 12, "axes")
TENSOR_BYTES = Limit("POCKETGRAPH_MAX_TENSOR_BYTES", 4 << 30, "bytes")
NESTING = Limit("POCKETGRAPH_MAX_NESTING", 32, "levels of subgraphs")
DATA_SIZE = Limit("POCKETGRAPH_MAX_DATA_SIZE", 1 << 20, "elements")
"""Of an axis whose size the model computes, where nothing else bounds it. It is read when the model is converted."""
LOOP_TRIPS = Limit("POCKETGRAPH_MAX_LOOP_TRIPS", 1_000_000, "trips")
