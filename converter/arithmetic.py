"""Half-precision arithmetic: whether a result may have it, and what it loses by it.

The machine that converts seldom has the instructions. So the CPU's own planner and kernels run the result with their
roundings emulated, and that is held against the graph as it was read.
"""

import warnings
from collections.abc import Callable
from dataclasses import replace

from pocketgraph.converter.check.conversion import Check
from pocketgraph.converter.check.findings import Damage, Tally, our_run
from pocketgraph.converter.options import Scheme
from pocketgraph.converter.settings import Settings
from pocketgraph.converter.targets import Format
from pocketgraph.runtime.data.metrics import Precision
from pocketgraph.runtime.data.samples import Sample
from pocketgraph.schema.errors import BudgetError
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import Arithmetic

FIGURE = "arithmetic_sqnr_db"
"""The key of the measured signal to noise in a model's metadata."""

_NOTABLE_DB = 1
"""With a smaller loss than this, a low figure is the weights' doing, and has had its warning."""


def chosen(settings: Settings, source: Model) -> Arithmetic:
    """A source's own choice stays for as long as its weights stay float16, in a file that can state it."""
    if settings.arithmetic is not None:
        return settings.arithmetic
    keeps_weights = settings.quantization.scheme in (Scheme.NONE, Scheme.FP16) and settings.format is Format.FLATBUF
    return Arithmetic.FP16 if keeps_weights and source.arithmetic is not Arithmetic.FP32 else Arithmetic.FP32


def measure(
    original: Model, result: Model, as_result: Callable[[str, Sample], Sample], check: Check, settings: Settings
) -> Tally:
    """On the samples of `check`. It warns of a large loss, and raises `BudgetError` for one beyond --min-sqnr."""
    trial, entry = check.trial, original.entry(check.trial.entry)
    emulated = replace(result, arithmetic=Arithmetic.FP16_EVERYWHERE)
    expected, actual, loss = our_run(original, entry), our_run(emulated, emulated.entry(entry.name)), Tally(entry)
    for sample in settings.progress(trial.samples, "Checking fp16 arithmetic", len(trial.samples)):
        loss.add(expected(sample), actual(as_result(entry.name, sample)))

    found = f"with --arithmetic fp16 the result keeps only {loss} on {trial.description}"
    advice = "leave out --arithmetic, or give --keep-float the layers that need more precision"
    if (budget := settings.quantization.min_sqnr) is not None and loss.score < budget:
        raise BudgetError(f"--min-sqnr {budget:g} cannot be met: {found}; {advice}")
    if budget is None and loss.score < min(Precision.FLOAT16, check.accuracy.score - _NOTABLE_DB):
        warnings.warn(f"{found}, and without it {check.accuracy}; {advice}", Damage, stacklevel=1)
    return loss
