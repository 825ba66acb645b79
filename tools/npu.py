"""What the commands and the report say of the simulated NPU, as plain data.

Everything is for one inference of the default entry point, and is read from the streams in the file. With several NPU
partitions, they count as running one after another, with no time for what runs between them.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from pocketgraph.converter.options import Progress, silent
from pocketgraph.delegates.npu.compiler import Compiled, compile_graph
from pocketgraph.delegates.npu.delegate import NpuDelegate, machine_of
from pocketgraph.delegates.npu.executable import GroupNote
from pocketgraph.delegates.npu.figures import coverage, measure
from pocketgraph.delegates.npu.listing import disassemble
from pocketgraph.delegates.npu.machine import Engine
from pocketgraph.delegates.npu.simulator.timing import Span, run_clock
from pocketgraph.devices import Profile, parse_profile
from pocketgraph.runtime.delegate import Options
from pocketgraph.schema.errors import Error, require
from pocketgraph.schema.graph import Graph
from pocketgraph.schema.model import Model
from pocketgraph.schema.specialize import example_sizes, specialize

_SWEPT_KIB = 32, 64, 128, 256, 512, 1024, 2048, 4096
_TRACE_PROCESS = 2  # The measured times of `bench` are process 1.
_NOT_PLACED = (
    "no node of this model is placed on an NPU; convert it with --quantize int8 --device phone, "
    "and with --place '*=npu' if it is too small to be worth a launch"
)


def figures(model: Model) -> dict[str, Any] | None:
    """The fields of `Figures` and `Coverage`, or None if no node is placed on an NPU."""
    parts = _compiled(model)
    return _total(_graph(model), parts) if parts else None


def figures_of(graphs: Sequence[Graph], whole: Graph, model: Model) -> dict[str, Any]:
    """Those of the parts of `whole` that were given to the NPU at load, where the model stores no plan."""
    return _total(whole, [_delegate(model).compiled(graph) for graph in graphs])


def listing(model: Model) -> str:
    parts, lines = _compiled(model), []
    require(parts, _NOT_PLACED)
    for number, part in enumerate(parts, 1):
        lines.append(f"partition {number} of {len(parts)}: {len(part.network.nodes)} nodes")
        lines += disassemble(part.executable, [node.name for node in part.network.nodes])
    return "\n".join(lines)


def timeline(model: Model) -> dict[str, Any] | None:
    """The engines' work and the SRAM's map on one clock, or None if no node is placed on an NPU.

    `spans` has an item for each instruction: `engine`, `instruction`, `node`, `start` and `end`, in simulated cycles.
    `buffers` has one for each rectangle of the map: `role`, `node`, `address`, `size`, `start` and `end`.
    `groups` has one for each run of layers that are scheduled together: `kind`, `node`, `layers`, `strips`, `slices`,
    `streams_weights`, `start` and `end`.
    """
    parts, spans, buffers, groups, now = _compiled(model), [], [], [], 0
    if not parts:
        return None
    for part in parts:
        timed, cycles = run_clock(part.executable)
        names = [part.network.nodes[span.operation.node].name for span in timed]
        spans += [
            {
                "engine": span.operation.engine.name.lower(),
                "instruction": span.operation.mnemonic,
                "node": name,
                "start": now + span.start,
                "end": now + span.end,
            }
            for span, name in zip(timed, names, strict=True)
        ]
        buffers += [
            {
                "role": buffer.role.name.lower(),
                "node": names[buffer.first],
                "address": buffer.address,
                "size": buffer.size,
                "start": now + timed[buffer.first].start,
                "end": now + timed[buffer.last].end,
            }
            for buffer in part.executable.allocations
        ]
        groups += [_group(note, timed, names, now) for note in part.executable.groups]
        now += cycles
    machine = parts[0].executable.machine
    return {
        "cycles": now,
        "clock_mhz": machine.clock_mhz,
        "sram_bytes": machine.sram_bytes,
        "engines": [engine.name.lower() for engine in Engine],
        "spans": spans,
        "buffers": buffers,
        "groups": groups,
    }


def _group(note: GroupNote, timed: Sequence[Span], names: Sequence[str], now: int) -> dict[str, Any]:
    """It starts with its first computation, as its weights may have been loaded long before."""
    own = timed[note.first : note.last + 1]
    computing = [span for span in own if not span.operation.engine.is_dma] or own
    kind = "cascade" if note.layers > 1 else "one layer"
    return {
        "kind": "recomputed" if note.repeats else "in strips" if note.strips > 1 else kind,
        "node": names[note.first],
        **{name: getattr(note, name) for name in ("layers", "strips", "slices", "streams_weights")},
        "start": now + min(span.start for span in computing),
        "end": now + max(span.end for span in computing),
    }


def trace_events(model: Model) -> list[dict[str, Any]]:
    """A track for each engine, in Chrome's trace format, whose times are microseconds."""
    if (timed := timeline(model)) is None:
        return []
    tracks = {engine: number for number, engine in enumerate(timed["engines"], 1)}
    events: list[dict[str, Any]] = [{"ph": "M", "name": "process_name", "args": {"name": "NPU, simulated"}}]
    events += [{"ph": "M", "tid": tid, "name": "thread_name", "args": {"name": name}} for name, tid in tracks.items()]
    events += [
        {
            "ph": "X",
            "tid": tracks[span["engine"]],
            "name": span["node"],
            "ts": span["start"] / timed["clock_mhz"],
            "dur": (span["end"] - span["start"]) / timed["clock_mhz"],
            "args": {"instruction": span["instruction"], "cycles": span["end"] - span["start"]},
        }
        for span in timed["spans"]
    ]
    return [{"pid": _TRACE_PROCESS, **event} for event in events]


def sram_sweep(model: Model, progress: Progress = silent) -> list[dict[str, Any]]:
    """For each size, `sram_kib` with the figures or a `refusal`. Nodes keep their placement, so the sizes compare."""
    graphs = [graph for graph, _ in _partitions(model)]
    require(graphs, _NOT_PLACED)
    whole, machine, points = _graph(model), machine_of(_profile(model)), []
    sizes = sorted({*_SWEPT_KIB, machine.sram_bytes >> 10})
    for kib in progress(sizes, "Compiling for each size of SRAM", len(sizes)):
        resized = replace(machine, sram_bytes=kib << 10)
        try:
            parts = [compile_graph(graph, resized, model.rounding) for graph in graphs]
        except Error as error:
            points.append({"sram_kib": kib, "refusal": str(error)})
        else:
            points.append({"sram_kib": kib, **_total(whole, parts)})
    return points


def _profile(model: Model) -> Profile | None:
    return parse_profile(model.profile) if model.profile else None


def _graph(model: Model) -> Graph:
    return specialize(model.graph, example_sizes(model.graph))


def _partitions(model: Model) -> Iterator[tuple[Graph, bytes]]:
    """Each of the NPU's, with its stream if the file holds one that this version can run."""
    entry = model.entry()
    ours = [each for each in (entry.plan.partitions if entry.plan else ()) if each.delegate == NpuDelegate.name]
    if not ours:
        return
    sizes = example_sizes(entry.graph)
    graph = specialize(entry.graph, sizes)
    for partition in ours:
        current = partition.version == NpuDelegate.version and not sizes
        yield graph.extract(graph.nodes[index] for index in partition.nodes), partition.blob if current else b""


def _delegate(model: Model) -> NpuDelegate:
    return NpuDelegate(Options(rounding=model.rounding, profile=_profile(model)))


def _compiled(model: Model) -> list[Compiled]:
    delegate = _delegate(model)
    return [delegate.compiled(graph, blob) for graph, blob in _partitions(model) if graph.outputs]


def _total(whole: Graph, parts: Sequence[Compiled]) -> dict[str, Any]:
    return {**reduce(operator.add, map(measure, parts)).to_json(), **vars(coverage(whole, parts))}
