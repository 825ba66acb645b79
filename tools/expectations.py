"""What should be expected of two versions of one model, and the verdict of `compare` that follows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pocketgraph.converter.check.findings import SAME_WEIGHTS_DB, Finding, Verdict
from pocketgraph.runtime.data.metrics import Agreement, Precision, least_share, percent
from pocketgraph.schema.model import Model
from pocketgraph.tools.subjects import Subject

_HEADROOM_DB = 5
_USUAL_TOP1 = 0.9


@dataclass(frozen=True)
class Expectation:
    least: float
    """In dB. An output under it differs."""
    usual: float
    """An output under it is doubtful."""
    pair: str = ""
    """What the two models are, unless the user has set the bar."""
    forgiving: bool = False
    """Whether a quantized model gets noise, on which its classes are near ties."""

    @staticmethod
    def of(reference: Subject, other: Subject, min_sqnr: float | None, on_noise: bool) -> Expectation:
        if min_sqnr is not None:
            return Expectation(min_sqnr, min_sqnr)
        precision = min(reference.precision, other.precision)
        if precision is not Precision.QUANTIZED:
            return Expectation(float(precision), precision + _HEADROOM_DB, f"{precision.name.lower()} models")
        ours, theirs = _integer_weights(reference.model), _integer_weights(other.model)
        if 2 * len(ours & theirs) > max(len(ours), len(theirs)):
            return Expectation(float(precision), SAME_WEIGHTS_DB, "models with the same integer weights", on_noise)
        return Expectation(float(precision), precision + _HEADROOM_DB, "quantized models", on_noise)

    def judge(self, agreement: Agreement) -> Finding:
        def bar(ratio: float) -> str:
            return percent(least_share(ratio)) if agreement.discrete else f"{ratio:g} dB"

        if agreement.score < self.least and not (self.forgiving and agreement.sqnr >= self.least):
            return Finding(Verdict.DIFFERS, f"under {bar(self.least)}")
        if agreement.score < self.usual:
            return Finding(Verdict.DOUBTFUL, f"{self.pair} usually reach {bar(self.usual)}")
        # One changed class may be a near tie.
        changed = agreement.has_classes and agreement.other_top1 > 1 and (agreement.top1 or 0) < _USUAL_TOP1
        if self.pair and changed and not agreement.discrete:
            return Finding(Verdict.DOUBTFUL, f"the top class is the same in under {percent(_USUAL_TOP1)} of the rows")
        return Finding(Verdict.AGREES, "")


def _integer_weights(model: Model | None) -> set[bytes]:
    """How often each integer stands in each weight, which neither a layout nor a shift to unsigned changes."""
    constants = model.graph.constants() if model else ()
    weights = (v.elements for v in constants if v.quantization and v.dtype.bits <= 8 and v.type.rank > 1)
    return {np.unique(weight, return_counts=True)[1].tobytes() for weight in weights if weight.size > 1}
