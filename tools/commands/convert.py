import shlex
from argparse import Namespace
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pocketgraph.converter import settings
from pocketgraph.converter.check.conversion import Check
from pocketgraph.converter.check.export import ExportCheck
from pocketgraph.converter.check.findings import Verdict
from pocketgraph.converter.pipeline import convert, files_read
from pocketgraph.converter.result import Conversion, check_destination
from pocketgraph.converter.targets import Format
from pocketgraph.delegates.cpu import program
from pocketgraph.runtime.data.metrics import EXACT_DB, Precision, decibels, percent
from pocketgraph.tools import terminal
from pocketgraph.tools.describe import arithmetic_fields, describe, npu_fields, placement_fields
from pocketgraph.tools.models import find_model

_NOT_KEYWORDS = "command", "words", "model", "output", "json"


def run(arguments: Namespace) -> int:
    keywords = {key: value for key, value in vars(arguments).items() if key not in _NOT_KEYWORDS}
    location, format = find_model(arguments.model), settings.choose("--to", arguments.to, Format)
    output = Path(arguments.output or location.stem + format.suffix)
    if not arguments.output and output.exists() and location.path.exists() and output.samefile(location.path):
        output = output.with_suffix(f".converted{format.suffix}")
    check_destination(output, files_read(location, arguments.calibration, arguments.labels, arguments.device), format)

    conversion = Conversion.of(convert(location, **keywords, progress=terminal.progress))
    summary = _summary(conversion)
    summary["remedy"] = shlex.join(["pocketgraph", *arguments.words, *conversion.remedy]) if conversion.remedy else None
    facts, export = conversion.write(output)
    if export is not None:
        tried = {"runtime": export.runtime, "sqnr_db": export.sqnr} if export.runtime else None
        facts |= {"export": tried, "export_check": vars(export.finding)}
    written = output.rglob("*") if output.is_dir() else [output]
    size = sum(path.stat().st_size for path in written if path.is_file())
    summary = {"output": str(output), "size_bytes": size, **summary, **facts}
    terminal.print_json(summary) if arguments.json else _print(summary, conversion, export)
    return 0


def _summary(conversion: Conversion) -> dict[str, Any]:
    checks = list(map(_figures, conversion.checks))
    return {
        "format": conversion.settings.format,
        "quantize": conversion.settings.quantization.scheme,
        "arithmetic_sqnr_db": conversion.in_halves and conversion.in_halves.sqnr,
        "ops_before": conversion.ops_before,
        "ops_after": conversion.model.node_count,
        **{key: checks[0][key] if checks else None for key in ("sqnr_db", "checked_on", "caveat", "checked_against")},
        **_agreement(conversion.model.metadata),
        "checks": checks,
        "notes": conversion.notes,
        "library_refusal": program.model_refusal(conversion.model),
        **describe(conversion.model),
    }


def _agreement(metadata: Mapping[str, str]) -> dict[str, Any]:
    """Of a quantized language model with the float one."""
    if "compared_on" not in metadata:
        return {}
    figures = {key: float(metadata[key]) for key in ("kl_divergence", "same_top_token")}
    return {**figures, "compared_on": metadata["compared_on"]}


def _figures(check: Check) -> dict[str, Any]:
    return {
        "entry": check.trial.entry,
        "sqnr_db": check.accuracy.sqnr,
        "agreement": {name: each.share for name, each in check.accuracy.outputs.items() if each.discrete},
        "outputs": {name: each.reported_sqnr for name, each in check.accuracy.outputs.items()},
        "tasks": list(map(vars, check.accuracy.tasks.figures())),
        "checked_on": check.trial.description,
        "caveat": check.trial.caveat or None,
        "checked_against": check.against,
        "reading": check.reading and vars(check.reading),
        "kernels": vars(check.kernels),
    }


def _check_fields(check: Check, *others: Check) -> Iterator[tuple[str, str]]:
    outputs = check.accuracy.outputs
    if ratios := [each.sqnr for each in outputs.values() if not each.discrete]:
        yield "signal to noise", f"{decibels(min(ratios))} {check.circumstances}"
    if min(ratios, default=EXACT_DB) < Precision.FLOAT32:
        yield from (("", f"  {name}: {each}") for name, each in outputs.items() if len(ratios) > 1 or each.scores)
        yield from (("task", figure.text) for figure in check.accuracy.tasks.figures())
    for name, each in outputs.items():
        if each.share is not None:
            yield "agreement", f"{percent(each.share)} of the elements of {name} are equal {check.circumstances}"
    if check.reading is not None:
        yield "source as read", str(check.reading)
    yield "CPU kernels", str(check.kernels)
    for other in others:
        yield "also checked", str(other)
        for subject, found in ("source as read", other.reading), ("CPU kernels", other.kernels):
            if found is not None and found.verdict is Verdict.DIFFERS:
                yield "", f"  {subject} {found}"


def _library_field(summary: dict[str, Any]) -> tuple[str, str]:
    if refusal := summary["library_refusal"]:
        return "in an app", f"libpocketgraph cannot run it, only Python can: {refusal}"
    return "in an app", "libpocketgraph runs all of it, on the CPU"


def _print(summary: dict[str, Any], conversion: Conversion, export: ExportCheck | None) -> None:
    scheme = "" if summary["quantize"] == "none" else f", {summary['quantize']}"
    header = f" and {summary['header']}" if "header" in summary else ""
    terminal.line(f"Wrote {summary['output']} ({terminal.size(summary['size_bytes'])}{scheme}){header}")
    rows = [("ops", f"{summary['ops_before']} before, {summary['ops_after']} after")]
    checks = list(_check_fields(*conversion.checks)) if conversion.checks else [("result", "not checked")]
    if "compared_on" in summary:  # It says much more than the noise in the logits of a few tokens.
        unseen = f"against float, on {summary['compared_on']}, which calibration did not see"
        rows.append(("KL divergence", f"{summary['kl_divergence']:.3f} {unseen}"))
        rows.append(("same top token", percent(summary["same_top_token"])))
        checks = [row for row in checks if row[0] != "signal to noise"]
    rows += [*checks, *arithmetic_fields(summary)]
    if conversion.in_halves:
        rows.append(("", f"  {conversion.in_halves} in fp16 arithmetic, emulated on {summary['checked_on']}"))
        rows += [("", f"  {figure.text}") for figure in conversion.in_halves.tasks.figures()]
    if export is not None:
        rows.append(("export", str(export.finding)))
    else:
        rows.append(("arena", terminal.size(summary["arena_bytes"])))
    if summary["format"] is Format.FLATBUF:
        rows += [*placement_fields(summary), *npu_fields(summary), _library_field(summary)]
    rows += [("note", note) for note in summary["notes"]]
    terminal.fields(rows + [("to mend it", summary["remedy"])] * bool(summary["remedy"]))
