"""The facts about a model that `inspect`, its report and the summary of `convert` show, as plain data."""

import json
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from pocketgraph.converter.check.trials import NOISE, ONE_SAMPLE
from pocketgraph.runtime import registry
from pocketgraph.runtime.delegate import Options
from pocketgraph.runtime.executable import Executable
from pocketgraph.runtime.interpreter import Interpreter
from pocketgraph.runtime.loader import Loader
from pocketgraph.schema.errors import Notice
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.model import Entry, Model, Placement
from pocketgraph.schema.specialize import example_sizes, free_sizes, specialize
from pocketgraph.schema.types import Arithmetic
from pocketgraph.schema.work import multiply_accumulates
from pocketgraph.tools import npu, terminal

_REASONS_SHOWN = 6
_UNPLANNED = "the file has no plan for a GPU or NPU"
_OLDER_CAVEATS = {"random inputs": NOISE, "the example inputs": ONE_SAMPLE}
"""For files that store a figure without its caveat."""


def describe(model: Model) -> dict[str, Any]:
    """`nodes` and the figures are the default entry's. With free sizes, they are for those under `sizes`."""
    entry = model.entry()
    sizes = example_sizes(entry.graph)
    graph = specialize(entry.graph, sizes)

    nodes = list(_nodes(model, entry, graph))
    weights = {id(value.data): value for each in model.entries for value in each.graph.constants()}
    return {
        **_signature(entry),
        "entries": [{"name": each.name, **_signature(each)} for each in model.entries],
        "states": _tensors(model.states),
        "sizes": sizes,
        "rounding": model.rounding,
        "arithmetic": model.arithmetic,
        "preprocessing": model.preprocessing and vars(model.preprocessing),
        "labels": len(model.labels),
        "weight_bytes": sum(value.type.nbytes for value in weights.values()),
        "arena_bytes": load_on_cpu(model, sizes).arena_bytes,
        "macs": sum(node["macs"] for node in nodes),
        "nodes": nodes,
        **({"npu": figures} if (figures := npu.figures(model)) else {}),
    }


def stored_accuracy(model: Model) -> dict[str, str | None]:
    """What `convert` measured when it quantized the model. Metadata may hold any text."""
    stored = {key: model.metadata.get(key) for key in ("sqnr_db", "checked_on", "caveat")}
    return stored | {"caveat": stored["caveat"] or _OLDER_CAVEATS.get(stored["checked_on"] or "")}


def stored_noise(model: Model) -> dict[str, float]:
    """Each layer's share of the outputs' noise, as the converter measured it. Metadata may hold anything."""
    try:
        shares = json.loads(model.metadata.get("noise_by_layer", "{}"))
        return {name: float(share) for name, share in shares.items() if 0 <= share <= 1}
    except (ValueError, TypeError, AttributeError, RecursionError):
        return {}


def load_on_cpu(model: Model, sizes: Mapping[str, int]) -> Executable:
    """The default entry as one thread runs it with no accelerator, which is what the arena's figures are for."""
    with warnings.catch_warnings(action="ignore", category=Notice):
        return Loader(model, ["cpu"], threads=1).load(model.entry(), sizes)


def _signature(entry: Entry) -> dict[str, Any]:
    symbols = {symbol.name: [symbol.low, symbol.high] for symbol in free_sizes(entry.graph.inputs)}
    return {"inputs": _tensors(entry.inputs), "outputs": _tensors(entry.outputs), "symbols": symbols}


def _tensors(values: Mapping[str, Value]) -> list[dict[str, Any]]:
    return [{"name": name, **_type(value)} for name, value in values.items()]


def _type(value: Value) -> dict[str, Any]:
    described = {"dtype": value.dtype, "shape": [size if isinstance(size, int) else str(size) for size in value.shape]}
    if value.quantization is not None and value.quantization.per_tensor:
        return described | {"scale": float(value.quantization.scale), "zero_point": value.quantization.zero_point}
    return described


def _nodes(model: Model, entry: Entry, graph: Graph) -> Iterator[dict[str, Any]]:
    """Where a node runs is what the interpreter says, but for the processors of a plan, which may not be here."""
    planned = dict(zip(graph.nodes, entry.plan.placements, strict=True)) if entry.plan else {}
    with warnings.catch_warnings(action="ignore", category=Notice):
        running = Interpreter(model, ["cpu"], threads=1).placement
    cpu = registry.find("cpu")(Options(rounding=model.rounding))
    known: set[Value] = set()

    def placement(node: Node) -> Placement:
        delegate, plan = running.get(node.name, "reference"), planned.get(node)
        if not node.op.subgraphs and all(value.is_constant or value in known for value in node.inputs):
            known.update(node.outputs)
            if delegate == "reference":
                return Placement(delegate, "it reads no input, so it is worked out at load, once for each size")
        if plan is not None and (plan.delegate == delegate or plan.delegate not in ("cpu", "reference")):
            return plan
        if node.op.subgraphs:
            return Placement(delegate, "the interpreter runs control flow")
        if delegate == "reference":
            return Placement(delegate, cpu.supports(node) or "the CPU's kernels could not be loaded for it")
        return Placement(delegate, "a plan does not reach inside control flow" if planned else _UNPLANNED)

    for node in graph.walk():
        yield {
            "name": node.name,
            "op": node.op.name,
            **_type(node.output),
            **vars(placement(node)),
            "macs": multiply_accumulates(node),
            "weight_bytes": sum(value.type.nbytes for value in node.inputs if value.is_constant),
        }


def placement_fields(described: Mapping[str, Any]) -> list[tuple[str, str]]:
    """How much runs where; and why, but for an accelerator that does most of the work."""
    by_delegate: dict[str, list[dict[str, Any]]] = {}
    for node in described["nodes"]:
        by_delegate.setdefault(node["delegate"], []).append(node)
    ranked = sorted(by_delegate.items(), key=lambda item: (-sum(node["macs"] for node in item[1]), -len(item[1])))
    rows = []
    for rank, (delegate, nodes) in enumerate(ranked):
        work = (
            f", {sum(node['macs'] for node in nodes) / described['macs']:.0%} of the work" if described["macs"] else ""
        )
        rows.append((f"on {delegate}", f"{len(nodes)} of {len(described['nodes'])} nodes{work}"))
        reasons: dict[str, list[str]] = {}
        for node in nodes:
            if node["reason"] != _UNPLANNED and (rank or delegate in ("cpu", "reference")):
                reasons.setdefault(node["reason"], []).append(node["name"])
        for reason, names in list(reasons.items())[:_REASONS_SHOWN]:
            name = terminal.elided(names[0])
            rows.append(("", f"  {name}{f' and {len(names) - 1} more' * (len(names) > 1)}: {reason}"))
        if len(reasons) > _REASONS_SHOWN:
            rows.append(("", "  `pocketgraph inspect` gives the other reasons"))
    return rows


def arithmetic_fields(described: Mapping[str, Any]) -> list[tuple[str, str]]:
    if described["arithmetic"] is Arithmetic.FP32:
        return []
    return [("arithmetic", "fp16 on Arm cores that have it, and fp32 on other processors")]


def npu_fields(described: Mapping[str, Any]) -> list[tuple[str, str]]:
    if (figures := described.get("npu")) is None:
        return []
    traffic, bound, whole = (
        terminal.size(figures[key]) for key in ("dram_bytes", "dram_bound_bytes", "model_dram_bound_bytes")
    )
    nodes = f"{figures['nodes']} of {figures['model_nodes']} nodes"
    cycles = f"{figures['cycles']:,} simulated; the bound is {figures['cycles_bound']:,}"
    return [
        ("NPU share", f"{figures['mac_share']:.0%} of the MACs; {nodes}, in {figures['partitions']} partition(s)"),
        ("NPU cycles", f"{cycles}; {figures['mac_utilization']:.0%} of the MAC array is used"),
        ("NPU traffic", f"{traffic} off chip; the bound is {bound}, and the whole model's is {whole}"),
        ("NPU SRAM", f"{terminal.size(figures['sram_peak_bytes'])} at the peak"),
    ]
