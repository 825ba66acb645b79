"""The delegate that runs every op, through its NumPy definition. Others are judged against it, and fall back to it."""

import time
from collections.abc import Sequence

from pocketgraph.runtime.delegate import Delegate, Program, Timing
from pocketgraph.schema.evaluate import trace
from pocketgraph.schema.graph import Graph, Node
from pocketgraph.schema.types import Array, Rounding
from pocketgraph.schema.work import bytes_moved, multiply_accumulates

# Rough figures for NumPy on one core. They only need to rank it behind real backends.
_CALL_SECONDS, _MACS_PER_SECOND, _BYTES_PER_SECOND = 20e-6, 2e9, 0.5e9


class ReferenceDelegate(Delegate):
    name = "reference"

    def supports(self, node: Node) -> str | None:
        return None

    def cost(self, node: Node) -> float:
        return _CALL_SECONDS + multiply_accumulates(node) / _MACS_PER_SECOND + bytes_moved(node) / _BYTES_PER_SECOND

    def load(self, graph: Graph, blob: bytes = b"") -> Program:
        return _Program(graph, self.options.rounding)


class _Program(Program):
    def __init__(self, graph: Graph, rounding: Rounding) -> None:
        self._graph, self._rounding = graph, rounding

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], scratch: Array) -> None:
        self.profile(inputs, outputs, scratch)

    def profile(self, inputs: Sequence[Array], outputs: Sequence[Array], scratch: Array) -> list[Timing]:
        targets, timings = dict(zip(self._graph.outputs, outputs, strict=True)), []
        start = time.perf_counter()
        for node, _, results in trace(self._graph, inputs, self._rounding):
            for value, result in zip(node.outputs, results, strict=True):
                if value in targets:
                    targets[value][...] = result
            end = time.perf_counter()
            timings.append(Timing((node,), end - start, "numpy"))
            start = end
        return timings
