"""What the page shows beyond `describe`: edges, costs, noise, and where memory lies over time."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np

from pocketgraph.delegates.cpu.delegate import CpuProgram
from pocketgraph.delegates.cpu.plans import ARENA
from pocketgraph.devices import parse_profile
from pocketgraph.runtime import registry
from pocketgraph.runtime.delegate import Delegate, Options
from pocketgraph.runtime.executable import Step
from pocketgraph.schema.errors import Error
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.model import Model
from pocketgraph.schema.specialize import specialize
from pocketgraph.tools import npu
from pocketgraph.tools.describe import load_on_cpu, stored_noise


def gather(model: Model, described: Mapping[str, Any]) -> dict[str, Any]:
    graph = specialize(model.graph, described["sizes"])
    profile = parse_profile(model.profile) if model.profile else None
    noise, sources = stored_noise(model), dict(_sources(graph))
    rows = {node: row for row, node in enumerate(graph.walk())}

    @cache
    def delegate(name: str) -> Delegate | None:
        try:
            return registry.find(name)(Options(rounding=model.rounding, profile=profile))
        except Error:
            return None

    def layer(node: Node, facts: Mapping[str, Any]) -> dict[str, Any]:
        runner = delegate(facts["delegate"])
        runs = runner is not None and not node.op.subgraphs and runner.supports(node) is None
        return {
            **facts,
            "sources": [rows[source] for source in sources[node]],
            "attributes": node.op.stated_attributes,
            "operands": [f"{value.type}{', constant' * value.is_constant}" for value in node.inputs],
            "seconds": runner.cost(node) if runner and runs else 0,
            "noise": noise.get(node.name, 0),
            "weight_db": next((_rounding_db(v) for v in node.inputs if v.is_constant and v.quantization), None),
        }

    return {
        **described,
        "device": profile and profile.name,
        "nodes": [layer(*pair) for pair in zip(rows, described["nodes"], strict=True)],
        "arena": _arena(model, described["sizes"]),
        "timeline": npu.timeline(model),
    }


def _sources(graph: Graph, holder: Node | None = None) -> Iterator[tuple[Node, list[Node]]]:
    """The nodes that each node reads from. A subgraph's inputs come from the node that holds it."""
    for node in graph.nodes:
        makers = (graph.producers.get(value, holder) for value in node.inputs if not value.is_constant)
        yield node, [maker for maker in dict.fromkeys(makers) if maker]
        for subgraph in node.op.subgraphs:
            yield from _sources(subgraph, node)


def _rounding_db(weight: Value) -> float | None:
    """The signal to noise that steps of this size leave: rounding adds a twelfth of a step squared."""
    assert weight.quantization is not None
    signal = np.square(weight.real, dtype=np.float64).sum() / max(weight.type.size, 1)
    noise = np.square(weight.quantization.scales, dtype=np.float64).mean() / 12
    return float(10 * np.log10(signal / noise)) if 0 < signal < np.inf else None


def _arena(model: Model, sizes: Mapping[str, int]) -> dict[str, Any]:
    """The arena of a run on the CPU alone. Time is counted in kernel calls."""
    executable = load_on_cpu(model, sizes)
    plans = {step: step.program.plan for step in executable.steps if isinstance(step.program, CpuProgram)}
    lengths = (len(plans[step].steps) if step in plans else 1 for step in executable.steps)
    starts = np.cumsum([0, *(length or 1 for length in lengths)]).tolist()
    buffers = []

    def add(role: str, node: str, address: int, size: int, start: int, end: int) -> None:
        buffers.append({"role": role, "node": node, "address": address, "size": size, "start": start, "end": end})

    for block in executable.blocks:
        owner, start = block.owner, starts[block.start]
        if not isinstance(owner, Step):
            add("tensor", owner.name, block.offset, block.size, start, starts[block.end])
        elif owner not in plans:
            add("workspace", owner.graph.nodes[0].name, block.offset, block.size, start, starts[block.end])
        else:
            for buffer in (buffer for buffer in plans[owner].buffers if buffer.home == ARENA):
                born = plans[owner].steps[buffer.first - 1]
                is_space = born.call and born.call.space and born.call.space.buffer == buffer
                name, life = born.nodes[-1].name if born.nodes else "", (start + buffer.first - 1, start + buffer.last)
                add("workspace" if is_space else "tensor", name, block.offset + buffer.position, buffer.nbytes, *life)
    return {"calls": starts[-1], "buffers": buffers}
