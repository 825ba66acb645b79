"""Holding a conversion's result against its source, and saying which step is to blame for a difference.

the source in its own runtime  ← reading →  the graph as read  ← passes, quantization →  the result
                                                                   the reference  ← kernels →  the CPU
"""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from pocketgraph.converter.check import trials
from pocketgraph.converter.check.findings import (
    OWN_NUMBERS,
    Damage,
    Finding,
    Mismatch,
    Tally,
    Verdict,
    finding,
    judge,
    our_run,
    warn_of_doubt,
)
from pocketgraph.converter.check.kernels import check_kernels, kernel_fault
from pocketgraph.converter.check.trials import Trial
from pocketgraph.converter.formats.runner import Run
from pocketgraph.converter.options import Progress
from pocketgraph.converter.sources import Source
from pocketgraph.runtime.data.metrics import Precision
from pocketgraph.runtime.data.samples import Sample, Samples
from pocketgraph.schema.errors import Error, Notice, quoted
from pocketgraph.schema.model import Entry, Model
from pocketgraph.schema.randomness import draws
from pocketgraph.schema.specialize import free_sizes

_SIZES_TRIED = 3


@dataclass(frozen=True)
class Versions:
    source: Source
    original: Model
    """The graph as it was read."""
    result: Model
    as_result: Callable[[str, Sample], Sample]
    """Turns a sample for the named entry of `original` into one for `result`."""
    explain_loss: Callable[[Trial], str | None] | None
    """If this conversion quantized: gives the advice for a low figure, or None where it needs no warning."""
    least: float | None = None
    """The signal to noise, in dB, under which the first trial is warned of. None for that of the result's types."""


@dataclass(frozen=True)
class Check:
    """What one trial showed."""

    trial: Trial
    examples: Sequence[Sample]
    """The first of its samples, as the result takes them."""
    kernels: Finding
    reading: Finding | None
    """The graph as read against the source's own runtime. None if the source is a graph of ours."""
    runtime: str | None
    """The source's own, if it ran."""
    accuracy: Tally
    """The result against that runtime, or else against the graph as read."""
    is_damaged: bool = False
    """Whether the conversion's own loss was warned of."""

    @property
    def against(self) -> str:
        if self.runtime is not None:
            return f"the source in {self.runtime}"
        return "the source" if self.reading is None else "pocketgraph's own reading of the source"

    @property
    def found_fault(self) -> bool:
        return any(each and each.verdict is Verdict.DIFFERS for each in (self.kernels, self.reading))

    @property
    def circumstances(self) -> str:
        """What must stand beside any figure of `accuracy`."""
        caveat = f" ({self.trial.caveat})" if self.trial.caveat else ""
        return f"against {self.against}, on {self.trial.description}{caveat}"

    def __str__(self) -> str:
        return f"{self.accuracy} {self.circumstances}"


def check_conversion(
    versions: Versions, trial: Trial, progress: Progress, others: Mapping[str, Samples]
) -> list[Check]:
    """On `trial`, then at another size, then at the other entry points, on `others`. It warns of what it finds."""
    checks, entry = [_check(versions, trial, progress)], versions.original.entry()
    if checks[0].found_fault or versions.source.has_cache:  # More noise would overfill it, and take minutes.
        return checks
    versions = replace(versions, least=None)
    if versions.explain_loss and (checks[0].is_damaged or checks[0].accuracy.score < Precision.of(versions.result)):
        versions = replace(versions, explain_loss=lambda trial: None)  # Once is enough.
    if any(symbol.low < symbol.high for symbol in free_sizes(entry.graph.inputs)):
        subject, sizes = "at a second size", islice(trials.other_sizes(trial, entry), _SIZES_TRIED)
        checks += _first_that_runs(versions, sizes, subject, progress)
    for other in trials.other_entries(versions.original, others):
        checks += _first_that_runs(versions, [other], f"at the entry point {quoted(other.entry)}", progress)
    return checks


def _first_that_runs(versions: Versions, choices: Iterable[Trial], subject: str, progress: Progress) -> list[Check]:
    reason = "none of those tried suits the model; fix its sizes with --input-shape"
    for trial in choices:
        try:
            return [_check(versions, trial, progress)]
        except Mismatch:  # One of our own steps has changed a shape.
            raise
        except Error as error:
            reason = f"on {trial.description}: {error}"
    warnings.warn(f"the result was not checked {subject}: {reason}", Notice, stacklevel=1)
    return []


def _check(versions: Versions, trial: Trial, progress: Progress) -> Check:
    """`Error` if pocketgraph cannot run the samples. It runs first, as other runtimes may crash on bad data."""
    original, entry = versions.original, versions.original.entry(trial.entry)
    examples = [versions.as_result(trial.entry, sample) for sample in trial.samples[:3]]
    kernels = check_kernels(versions.result, versions.result.entry(trial.entry), examples)
    reading, runtime = None, None
    if versions.source.runner is not None and draws(entry.graph):
        reading = Finding(Verdict.UNCHECKED, OWN_NUMBERS.format("the source"))
    elif versions.source.runner is not None:
        try:
            runner = versions.source.runner(entry)
            loss, imported, accuracy = _measure(versions, trial, runner.adapted(entry), progress)
            verdict = judge(imported, original, entry, trial.samples, Precision.of(original))
            reading, runtime = finding(verdict, imported, runner.runtime), runner.runtime
            warn_of_doubt("the graph as read", reading, imported, Precision.of(original))
        except Mismatch as mismatch:
            reading = Finding(Verdict.DIFFERS, f"{mismatch} by {runner.runtime}")
        except Error as error:
            reading = Finding(Verdict.UNCHECKED, str(error))
    if runtime is None:
        loss, _, accuracy = _measure(versions, trial, None, progress)

    if kernels.verdict is Verdict.DIFFERS:
        warnings.warn(kernel_fault(kernels), Damage, stacklevel=1)
    elif reading is not None and reading.verdict is Verdict.DIFFERS:
        warnings.warn(_explain_reading(versions, trial, entry, reading), Damage, stacklevel=1)
    elif (message := _explain_loss(versions, trial, entry, loss)) is not None:
        warnings.warn(message, Damage, stacklevel=1)
        return Check(trial, examples, kernels, reading, runtime, accuracy, is_damaged=True)
    return Check(trial, examples, kernels, reading, runtime, accuracy)


def _measure(versions: Versions, trial: Trial, source: Run | None, progress: Progress) -> tuple[Tally, Tally, Tally]:
    """The result against the graph as read, that against the `source`, and the result against the `source`."""
    entry = versions.original.entry(trial.entry)
    is_large = versions.source.has_cache and versions.explain_loss  # The kernels would pack a copy of its floats.
    original = our_run(versions.original, entry, "reference" if is_large else "cpu")
    result = our_run(versions.result, versions.result.entry(entry.name))
    loss, imported, accuracy = Tally(entry), Tally(entry), Tally(entry)
    for sample in progress(trial.samples, "Checking the result", len(trial.samples)):
        as_read, actual = original(sample), result(versions.as_result(entry.name, sample))
        loss.add(as_read, actual)
        if source is not None:
            imported.add(expected := source(sample), as_read)
            accuracy.add(expected, actual)
    return loss, imported, loss if source is None else accuracy


def _explain_reading(versions: Versions, trial: Trial, entry: Entry, reading: Finding) -> str:
    if (kernels := check_kernels(versions.original, entry, trial.samples)).verdict is Verdict.DIFFERS:
        return kernel_fault(kernels)
    subject = f"outputs of the graph are not what the source gives on {trial.description}: {reading.detail}"
    if versions.source.runner is not None and not entry.reads:
        with suppress(Error):
            source, twice = versions.source.runner(entry).adapted(entry), Tally(entry)
            twice.add(source(trial.samples[0]), source(trial.samples[0]))
            if twice.score < Precision.FLOAT32:
                causes = "randomness, training mode, or Python state that changes between calls"
                return f"{subject}. The source does not repeat its own result; look for {causes}"
    causes = "Unless its code depends on a size or on Python state that a graph cannot follow, this"
    return (
        f"{subject}. {causes if versions.source.is_code else 'This'} is most likely a bug in how pocketgraph reads "
        "it; please report it"
    )


def _explain_loss(versions: Versions, trial: Trial, entry: Entry, loss: Tally) -> str | None:
    precision = Precision.of(versions.result)
    if loss.score >= (precision if versions.least is None else versions.least):
        return None
    message = f"the result keeps only {loss} on {trial.description}"
    if versions.explain_loss is not None:
        advice = versions.explain_loss(trial)
        return advice and f"{message}; {advice}"
    verdict = judge(loss, versions.original, entry, trial.samples, precision)
    warn_of_doubt("the result", finding(verdict, loss, "the graph as read"), loss, precision)
    if verdict is not Verdict.DIFFERS:
        return None
    return f"{message}. This is a bug in one of pocketgraph's passes; find it with --disable-pass, and please report it"
