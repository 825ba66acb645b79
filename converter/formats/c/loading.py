"""An entry point loaded as the interpreter would load it, but with lists of calls in the place of running programs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from pocketgraph.delegates.cpu import rules
from pocketgraph.delegates.cpu.calls import CallList
from pocketgraph.delegates.cpu.lowering import ConstantCache
from pocketgraph.delegates.cpu.target import KERNEL_SETS, Target
from pocketgraph.runtime.delegate import Delegate, Program
from pocketgraph.runtime.executable import Executable
from pocketgraph.runtime.loader import Loader
from pocketgraph.schema.errors import Error
from pocketgraph.schema.graph import Graph, Node
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import Array

_SMALL_CACHE_BYTES = 64 << 10
"""Portable C may be for a microcontroller, and working space grows with the cache."""


class Listing(Program):
    def __init__(self, lowered: CallList) -> None:
        self.calls, self.scratch_bytes = lowered.calls, lowered.scratch_bytes

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], scratch: Array) -> None:
        raise NotImplementedError("a listing is printed, and may be for another processor")


class _Lister(Delegate):
    name = "cpu"

    def __init__(self, target: Target) -> None:
        super().__init__()
        self._target, self._cache = target, ConstantCache()

    def supports(self, node: Node) -> str | None:
        """There is nothing to fall back on, so a node that is declined ends the export."""
        if reason := rules.decline(node, self._target.rounding):
            advice = "end the model before it, or convert --to flatbuf, whose interpreter runs it in NumPy"
            raise Error(f"cannot write {node} as C: {reason}; {advice}")
        return None

    def cost(self, node: Node) -> float:
        return 0

    def load(self, graph: Graph, blob: bytes = b"") -> Program:
        return Listing(rules.lower(graph, self._target, self._cache))


def load_entries(model: Model, instruction_set: str) -> list[Executable]:
    """Of a model of fixed sizes. Each step's program is a `Listing` or a `ControlProgram`."""
    target = Target(KERNEL_SETS[instruction_set], rounding=model.rounding)
    if instruction_set == "portable":
        target = replace(target, cache_bytes=_SMALL_CACHE_BYTES, lean=True)
    loader = Loader(model, [_Lister(target)], threads=1)
    return [loader.load(replace(entry, plan=None), {}) for entry in model.entries]
