import json
import statistics
from argparse import Namespace
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from pocketgraph.devices import host
from pocketgraph.runtime.data.samples import load_samples, random_samples
from pocketgraph.runtime.interpreter import listed_delegates
from pocketgraph.runtime.loader import Loader
from pocketgraph.schema import files, reader
from pocketgraph.schema.errors import located, quoted
from pocketgraph.schema.graph import Node
from pocketgraph.schema.model import Model
from pocketgraph.schema.specialize import bind
from pocketgraph.schema.types import Array
from pocketgraph.schema.work import multiply_accumulates
from pocketgraph.tools import npu, reconcile, subjects, terminal, timing
from pocketgraph.tools.commands import bench_tokens
from pocketgraph.tools.describe import npu_fields
from pocketgraph.tools.models import find_model
from pocketgraph.tools.timing import Span

_PROFILED_RUNS = 15


def run(arguments: Namespace) -> int:
    model, threads = reader.load(arguments.model), arguments.threads or host.default_threads()
    if arguments.sram_sweep:
        return _sweep(model, arguments.json)
    if model.metadata.get("task") == "generate" and not (arguments.per_layer or arguments.trace or arguments.inputs):
        return bench_tokens.run(arguments, model, threads)
    if arguments.trace:
        files.check_destination(arguments.trace, arguments.model, *arguments.against, arguments.inputs or "")
    entry = model.entry()
    samples = load_samples(arguments.inputs, entry, model.preprocessing) if arguments.inputs else random_samples(entry)
    inputs = list(samples[0].values())
    loader = Loader(model, listed_delegates(arguments.delegate), threads)
    executable = loader.load(entry, bind(entry.inputs, [x.shape for x in inputs]))
    simulated = [step.graph for step in executable.steps if step.delegate == "npu"]
    if simulated:
        terminal.say("note", "the NPU is simulated, so its share of these times is the simulator's; see its cycles")

    result: dict[str, Any] = {
        "machine": host.processor_name(),
        "threads": threads,
        "input_shapes": {name: array.shape for name, array in samples[0].items()},
        "arena_bytes": executable.arena_bytes,
        "results": _race(arguments, model, inputs, threads),
    }
    if simulated:
        result["npu"] = npu.figures(model) or npu.figures_of(simulated, executable.graph, model)
    if arguments.per_layer or arguments.trace:
        states = [model.states[name].elements for name in entry.reads]
        runs = timing.timeline(executable, [*inputs, *states], 1 if simulated else _PROFILED_RUNS)
        if arguments.per_layer:
            result["layers"] = list(_layers(runs))
        if arguments.trace:
            events = [*_events(runs[-1]), *npu.trace_events(model)]
            files.write_bytes(arguments.trace, json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}).encode())
            terminal.say("note", f"wrote {quoted(arguments.trace)}; open it in Perfetto")
    terminal.print_json(result) if arguments.json else _print(result)
    return 0


def _race(arguments: Namespace, model: Model, inputs: Sequence[Array], threads: int) -> list[dict[str, Any]]:
    ours = subjects.of_model(arguments.model, model, threads, arguments.delegate)
    others = [subjects.open_subject(find_model(name, subjects.SUFFIXES), threads) for name in arguments.against]
    calls = [partial(ours.runner.run, inputs)]
    for other in others:
        with located(quoted(other.name)):
            calls.append(partial(other.runner.run, reconcile.inputs_for(other, ours, inputs)))
    rounds, results = timing.interleaved(calls), []
    for subject, seconds in zip([ours, *others], rounds, strict=True):
        low, middle, high = statistics.quantiles([a / b for a, b in zip(seconds, rounds[0], strict=True)], n=4)
        results.append(
            {
                "model": subject.name,
                "runtime": subject.runner.runtime,
                "median_ms": 1e3 * statistics.median(seconds),
                "best_ms": 1e3 * min(seconds),
                **({} if subject is ours else {"our_speed": middle, "our_speed_quartiles": [low, high]}),
            }
        )
    return results


def _main_name(nodes: Sequence[Node]) -> str:
    return max(nodes, key=multiply_accumulates).name if nodes else ""


def _layers(runs: Sequence[Sequence[Span]]) -> Iterator[dict[str, Any]]:
    for spans in zip(*runs, strict=True):
        for parts in zip(*(span.parts for span in spans), strict=True):
            nodes = parts[0].nodes
            yield {
                "name": _main_name(nodes),
                "ops": [node.op.name for node in nodes],
                "delegate": spans[0].step.delegate,
                "kernel": parts[0].kernel,
                "macs": sum(map(multiply_accumulates, nodes)),
                "ms": 1e3 * statistics.median(part.seconds for part in parts),
            }


def _events(spans: Sequence[Span]) -> Iterator[dict[str, Any]]:
    """In Chrome's trace format, whose times are microseconds."""
    tracks = {name: i + 1 for i, name in enumerate(dict.fromkeys(span.step.delegate for span in spans))}
    yield {"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "pocketgraph, measured"}}
    for name, track in tracks.items():
        yield {"ph": "M", "pid": 1, "tid": track, "name": "thread_name", "args": {"name": name}}
    for span in spans:
        start = span.start
        for part in span.parts:
            yield {
                "ph": "X",
                "pid": 1,
                "tid": tracks[span.step.delegate],
                "name": _main_name(part.nodes) or part.kernel,
                "ts": 1e6 * start,
                "dur": 1e6 * part.seconds,
                "args": {"kernel": part.kernel, "nodes": [node.name for node in part.nodes]},
            }
            start += part.seconds


def _sweep(model: Model, as_json: bool) -> int:
    points = npu.sram_sweep(model, terminal.progress)
    if as_json:
        terminal.print_json({"sram_sweep": points})
        return 0
    headers = [">SRAM, KiB", ">simulated cycles", ">off-chip traffic", ">peak SRAM", ""]
    terminal.table(headers, ([point["sram_kib"], *_sweep_cells(point)] for point in points))
    return 0


def _sweep_cells(point: dict[str, Any]) -> list[str]:
    if "refusal" in point:
        return ["", "", "", point["refusal"]]
    return [f"{point['cycles']:,}", terminal.size(point["dram_bytes"]), terminal.size(point["sram_peak_bytes"]), ""]


def _print(result: dict[str, Any]) -> None:
    shapes = ", ".join(f"{name} {shape}" for name, shape in result["input_shapes"].items())
    terminal.line(f"{result['machine']}, {result['threads']} thread(s), {shapes}")
    rows = []
    for row in result["results"]:
        speed = (
            "{:.2f}x ({:.2f} to {:.2f})".format(row["our_speed"], *row["our_speed_quartiles"])
            if "our_speed" in row
            else ""
        )
        rows.append([row["model"], row["runtime"], f"{row['median_ms']:.3f}", f"{row['best_ms']:.3f}", speed])
    terminal.table(
        ["model", "runtime", ">median, ms", ">best, ms", ">our speed over it (quartiles)" * (len(rows) > 1)], rows
    )
    if result.get("npu"):
        terminal.fields(npu_fields(result))
    if "layers" in result:
        total = sum(layer["ms"] for layer in result["layers"]) or 1
        terminal.line()
        terminal.table(
            ["layer", "ops", "delegate", "kernel", ">ms", ">share", ">GMAC/s"],
            (
                [
                    terminal.elided(layer["name"]),
                    " + ".join(layer["ops"]) if len(layer["ops"]) <= 6 else f"{len(layer['ops'])} ops",
                    layer["delegate"],
                    layer["kernel"],
                    f"{layer['ms']:.3f}",
                    f"{layer['ms'] / total:.1%}",
                    f"{layer['macs'] / layer['ms'] / 1e6:.1f}" if layer["macs"] and layer["ms"] else "",
                ]
                for layer in result["layers"]
            ),
        )
