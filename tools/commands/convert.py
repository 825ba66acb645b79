import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

from pocketgraph.converter import settings
from pocketgraph.converter.check import Damage
from pocketgraph.converter.pipeline import convert, files_read
from pocketgraph.converter.result import Converted, check_destination
from pocketgraph.converter.sources import Location
from pocketgraph.converter.targets import Format
from pocketgraph.runtime.data.metrics import EXACT_DB, sqnr
from pocketgraph.schema.errors import Error, Notice
from pocketgraph.tools import reconcile, subjects, terminal
from pocketgraph.tools.describe import describe, npu_fields, placement_fields
from pocketgraph.tools.models import find_model

_OURS = Format.FLATBUF, Format.C
"""The formats that run on our own kernels."""


def run(arguments: Namespace) -> int:
    keywords = {
        key: value for key, value in vars(arguments).items() if key not in ("command", "model", "output", "json")
    }
    location, format = find_model(arguments.model), settings.choose("--to", arguments.to, Format)
    output = Path(arguments.output or location.path.stem + format.suffix)
    if not arguments.output and output.exists() and output.samefile(location.path):
        output = output.with_suffix(f".converted{format.suffix}")
    check_destination(output, files_read(location, arguments.calibration, arguments.labels, arguments.device), format)

    converted = convert(location, **keywords, progress=terminal.progress)
    summary = _summary(converted)
    summary |= converted._write(output)
    if format not in _OURS:
        summary["export"] = _check_export(converted, output)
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
        "ops_after": converted._model.node_count,
        "sqnr_db": converted.sqnr,
        "checked_on": report.check and report.check.inputs,
        "notes": report.notes,
        **described,
    }


def _check_export(converted: Converted, path: Path) -> dict[str, Any] | None:
    """Run the written file once in its own runtime, beside the model that it was made from."""
    if (check := converted._report.check) is None:
        return None
    try:
        ours, theirs = subjects.of_model("the model", converted._model), subjects.open_subject(Location(path))
        expected = reconcile.real_outputs(ours, inputs := list(check.example.values()))
        actual = reconcile.outputs_like(expected, theirs, ours, inputs)
    except Error as error:
        warnings.warn(f"the written file was not tried in its own runtime: {error}", Notice, stacklevel=1)
        return None
    ratio, runtime = min(map(sqnr, expected, actual), default=EXACT_DB), theirs.runner.runtime
    if ratio < ours.precision:
        advice = "find where with `pocketgraph compare --per-layer`"
        warnings.warn(f"{runtime} agrees with our run to only {ratio:.1f} dB; {advice}", Damage, stacklevel=1)
    return {"runtime": runtime, "sqnr_db": ratio}


def _print(summary: dict[str, Any]) -> None:
    scheme = "" if summary["quantize"] == "none" else f", {summary['quantize']}"
    header = f" and {summary['header']}" if "header" in summary else ""
    terminal.line(f"Wrote {summary['output']} ({terminal.size(summary['size_bytes'])}{scheme}){header}")
    rows = [("ops", f"{summary['ops_before']} before, {summary['ops_after']} after")]
    if summary["sqnr_db"] is not None:
        ratio = terminal.decibels(summary["sqnr_db"])
        rows.append(("signal to noise", f"{ratio} against the source, on {summary['checked_on']}"))
    if summary["format"] in _OURS:
        rows.append(("arena", terminal.size(summary["arena_bytes"])))
    if summary["format"] is Format.FLATBUF:
        rows += [*placement_fields(summary), *npu_fields(summary)]
    if export := summary.get("export"):
        rows.append(("export", f"{terminal.decibels(export['sqnr_db'])} against our run, in {export['runtime']}"))
    terminal.fields([*rows, *(("note", note) for note in summary["notes"])])
