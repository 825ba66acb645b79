from argparse import Namespace
from pathlib import Path
from typing import Any

from pocketgraph.converter import settings
from pocketgraph.converter.pipeline import convert
from pocketgraph.converter.result import Converted, check_destination
from pocketgraph.converter.targets import Format
from pocketgraph.tools import terminal
from pocketgraph.tools.describe import describe, npu_fields, placement_fields
from pocketgraph.tools.models import find_model


def run(arguments: Namespace) -> int:
    keywords = {
        key: value for key, value in vars(arguments).items() if key not in ("command", "model", "output", "json")
    }
    location, format = find_model(arguments.model), settings.choose("--to", arguments.to, Format)
    output = Path(arguments.output or location.path.stem + format.suffix)
    if not arguments.output and output.exists() and output.samefile(location.path):
        output = output.with_suffix(f".converted{format.suffix}")
    check_destination(output, location.path, format)

    converted = convert(location, **keywords, progress=terminal.progress)
    summary = _summary(converted)
    converted.save(output)
    written = output.rglob("*") if output.is_dir() else [output]
    summary = {"output": str(output), "size_bytes": sum(p.stat().st_size for p in written if p.is_file()), **summary}
    terminal.print_json(summary) if arguments.json else _print(summary)
    return 0


def _summary(converted: Converted) -> dict[str, Any]:
    report, described = converted._report, describe(converted._model)
    return {
        "format": report.format,
        "quantize": report.scheme,
        "ops_before": report.ops_before,
        "ops_after": sum(1 for entry in converted._model.entries for _ in entry.graph.walk()),
        "sqnr_db": converted.sqnr,
        "checked_on": report.check and report.check.inputs,
        "notes": report.notes,
        **described,
    }


def _print(summary: dict[str, Any]) -> None:
    scheme = "" if summary["quantize"] == "none" else f", {summary['quantize']}"
    terminal.line(f"Wrote {summary['output']} ({terminal.size(summary['size_bytes'])}{scheme})")
    rows = [("ops", f"{summary['ops_before']} before, {summary['ops_after']} after")]
    if summary["sqnr_db"] is not None:
        ratio = terminal.decibels(summary["sqnr_db"])
        rows.append(("signal to noise", f"{ratio} against the source, on {summary['checked_on']}"))
    if summary["format"] in (Format.FLATBUF, Format.C):
        rows += [("arena", terminal.size(summary["arena_bytes"])), *placement_fields(summary), *npu_fields(summary)]
    else:
        rows.append(
            ("next", f"that is before export; check the file itself: pocketgraph compare SOURCE {summary['output']}")
        )
    terminal.fields([*rows, *(("note", note) for note in summary["notes"])])
