"""The interface between the interpreter and whatever computes. Ours are found the same way as anyone's."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from pocketgraph.schema.graph import Graph, Node
from pocketgraph.schema.types import Arithmetic, Array, Rounding

if TYPE_CHECKING:
    from pocketgraph.devices import Profile

ALIGNMENT = 64
"""Of the scratch memory that a program gets, in bytes."""


@dataclass(frozen=True)
class Options:
    threads: int = 1
    rounding: Rounding = Rounding.FLOAT32
    profile: Profile | None = None
    """The device that the model is, or was, planned for. None if it has no plan."""
    arithmetic: Arithmetic = Arithmetic.FP32


class Program(ABC):
    """A loaded partition. It is run by one thread at a time."""

    scratch_bytes: int = 0
    """How much of the interpreter's arena it needs while it runs. Nothing stays there between runs."""

    @abstractmethod
    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], scratch: Array) -> None:
        """Fill `outputs` from `inputs`, which follow the graph's: C-contiguous, of its types, and never overlapping.

        Inputs must not be changed, and may be aligned only to their elements. Bad data, such as an index
        out of range, raises `Error`.
        """

    def profile(self, inputs: Sequence[Array], outputs: Sequence[Array], scratch: Array) -> list[Timing] | None:
        """Run as `run` does, and say how long each step took. None, without running, if the program cannot tell."""
        return None


@dataclass(frozen=True)
class Timing:
    nodes: tuple[Node, ...]
    """The nodes that ran as one fused step."""
    seconds: float
    kernel: str = ""


class Delegate(ABC):
    """A backend. It sees static shapes only, and never control flow.

    Making one is cheap and touches no hardware, as the converter asks `supports`, `cost` and `compile` about a device
    that is not at hand. One instance serves one interpreter, so it can keep what it makes of a constant `Value`
    across the loads for different sizes.
    """

    name: ClassVar[str]
    version: ClassVar[int] = 1
    """Raise it when the meaning of a blob changes."""

    def __init__(self, options: Options | None = None) -> None:
        self.options = options or Options()

    @abstractmethod
    def supports(self, node: Node) -> str | None:
        """None if it can run the node, integer ops bit for bit as the reference does. Otherwise, the reason why not."""

    @abstractmethod
    def cost(self, node: Node) -> float:
        """Estimated seconds for a node that it supports, without launch and transfers."""

    def compile(self, graph: Graph) -> bytes:
        """Work done ahead of time, to be stored in the file. `Error`, with the reason, if the graph cannot be taken."""
        return b""

    @abstractmethod
    def load(self, graph: Graph, blob: bytes = b"") -> Program:
        """Get a straight-line graph of supported nodes ready to run. Its outputs are distinct outputs of its nodes.

        `blob` is what `compile` gave for this graph, or empty. On `Error`, the interpreter falls back and says why.
        """

    def standby(self) -> str | None:
        """Why a stored plan should not use this delegate here unless the user names it, if so: "it is simulated"."""
        return None
