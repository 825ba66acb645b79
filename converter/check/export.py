"""Holding a written `.tflite`, `.onnx` or `.mlpackage`, in its own runtime, against the model that it was made from."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pocketgraph.converter.check.conversion import Check
from pocketgraph.converter.check.findings import (
    OWN_NUMBERS,
    Damage,
    Finding,
    Tally,
    Verdict,
    finding,
    judge,
    our_run,
    warn_of_doubt,
)
from pocketgraph.converter.runners import open_file
from pocketgraph.converter.targets import Format
from pocketgraph.runtime.data.metrics import Precision
from pocketgraph.schema.errors import Error, Notice, quoted
from pocketgraph.schema.model import Model
from pocketgraph.schema.randomness import draws, without_key


@dataclass(frozen=True)
class ExportCheck:
    finding: Finding
    runtime: str | None = None
    sqnr: float | None = None


def check_export(model: Model, format: Format, path: Path, checks: Sequence[Check]) -> ExportCheck:
    """On the samples of the conversion's `checks`, so at a second size too. It warns of what it finds."""
    entry, place = model.entry(), ""
    found = ExportCheck(Finding(Verdict.UNCHECKED, "there are no inputs to try it on; give --calibration samples"))
    try:
        runner = open_file(format, path)
        for check in (check for check in checks if check.trial.entry == entry.name):
            place = f" on {check.trial.description}"
            if entry.reads and check is not checks[0]:
                runner = open_file(format, path)
            if draws(entry.graph):
                runner.adapted(without_key(model).entry())(check.examples[0])
                reason = f"it runs, but {OWN_NUMBERS.format(runner.runtime)}"
                return ExportCheck(Finding(Verdict.UNCHECKED, reason), runner.runtime)
            delegate = "reference" if check.kernels.verdict is Verdict.DIFFERS else "cpu"
            ours, theirs, tally = our_run(model, entry, delegate), runner.adapted(entry), Tally(entry)
            for sample in check.examples:
                tally.add(ours(sample), theirs(sample))
            verdict = judge(tally, model, entry, check.examples, Precision.of(model), delegate)
            this = finding(verdict, tally, f"our run, in {runner.runtime}")
            warn_of_doubt("the written file", this, tally, Precision.of(model))
            if verdict is Verdict.DIFFERS or check is checks[0]:
                found = ExportCheck(this, runner.runtime, tally.sqnr)
            if verdict is Verdict.DIFFERS:
                advice = "find where with `pocketgraph compare --per-layer`, and please report it"
                message = f"{runner.runtime} agrees with our run of {quoted(path)} to only {tally}{place}; {advice}"
                warnings.warn(message, Damage, stacklevel=1)
                break
    except Error as error:
        if isinstance(error.__cause__, ImportError):
            found = ExportCheck(Finding(Verdict.UNCHECKED, str(error)))
        else:
            found = ExportCheck(Finding(Verdict.DIFFERS, str(error)))
            warnings.warn(f"the written file fails in its own runtime{place}: {error}", Damage, stacklevel=1)
    if found.finding.verdict is Verdict.UNCHECKED:
        warnings.warn(f"the written file was not tried in its own runtime: {found.finding.detail}", Notice, 1)
    return found
