"""What `compare` and `bench` need of a runtime."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pocketgraph.converter.formats.annotations import Annotations
from pocketgraph.runtime.data.metrics import Precision
from pocketgraph.schema.types import Array


@dataclass(frozen=True)
class Port:
    """An input or output as the runtime takes or gives it."""

    name: str
    shape: tuple[int | None, ...]
    """None where a size is free."""
    dtype: np.dtype[Any]
    scale: float | None = None
    """If it is quantized, `q` stands for `(q - zero_point) * scale`."""
    zero_point: int = 0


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
