"""What stands behind an `Interpreter`: the C library's session for a whole model, or a dispatcher among delegates."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pocketgraph.runtime.signature import Signature
from pocketgraph.schema.errors import Error, quoted

if TYPE_CHECKING:
    from pocketgraph.schema.types import Array


class Handover(Exception):
    """A session has no kernel for these sizes. The dispatcher can go on from its states, in the model's order."""

    def __init__(self, states: Sequence[bytes]) -> None:
        self.states = states


class Engine(ABC):
    """One thread at a time uses it. An entry point of None is the default."""

    def __init__(self, signatures: dict[str, Signature], labels: Sequence[str]) -> None:
        self.signatures, self.labels = signatures, labels

    def signature(self, entry: str | None) -> Signature:
        if entry is None:
            return next(iter(self.signatures.values()))
        if entry not in self.signatures:
            known = ", ".join(map(quoted, self.signatures))
            raise Error(f"the model has no entry point {quoted(entry)}; choose from {known}")
        return self.signatures[entry]

    @abstractmethod
    def run(self, entry: str | None, inputs: tuple[Any, ...]) -> dict[str, Array]:
        """The inputs are as the user gave them."""

    @abstractmethod
    def reset(self) -> None: ...

    @abstractmethod
    def attachments(self) -> Mapping[str, bytes]: ...

    @abstractmethod
    def placement(self) -> dict[str, str]: ...
