"""Holding two runs of one entry point against each other, and telling a fault from rounding."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from pocketgraph.converter.formats.runner import Run
from pocketgraph.converter.runners import PocketRunner
from pocketgraph.runtime.data.metrics import EXACT_DB, Agreement, Precision
from pocketgraph.runtime.data.samples import Sample
from pocketgraph.runtime.data.tasks import Tasks
from pocketgraph.schema import dims, ops
from pocketgraph.schema.errors import Error, Notice, quoted
from pocketgraph.schema.graph import Graph, Value
from pocketgraph.schema.model import Entry, Model
from pocketgraph.schema.types import Array

SAME_WEIGHTS_DB = 30
"""What two runtimes reach on the same integer weights, unless the model magnifies a step of rounding."""

_NUDGE = {Precision.FLOAT32: 2**-20, Precision.FLOAT16: 2**-10, Precision.QUANTIZED: 2**-6}
"""A relative change of the inputs that is about as large as the rounding at each precision."""
_NUDGED_RUNS, _MARGIN_DB = 8, 10
_UNRELATED_DB = 6
"""Under this, rounding explains nothing, even in a quantized model whose inputs cannot be nudged."""
_APPROXIMATED = 2**-21
"""Runtimes approximate a sigmoid to about this absolute error, which is all of a score near 0."""

OWN_NUMBERS = "the model is random, and {} draws its own numbers"


class Damage(Notice):
    """The result is far enough from its source that it should not be shipped unexamined."""

    prominent = True


class Mismatch(Error):
    """Two runs differ in the number or the shapes of their outputs."""


class Verdict(StrEnum):
    AGREES = "agrees"
    DOUBTFUL = "doubtful"
    DIFFERS = "differs"
    UNCHECKED = "not checked"


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    detail: str
    """A figure and what it was taken against, or the reason why there is none."""

    def __str__(self) -> str:
        return f"{self.verdict}: {self.detail}"


class Tally:
    """The agreement of each output of an entry, by name, and of all in the terms of their task."""

    def __init__(self, entry: Entry) -> None:
        self.outputs = {name: Agreement(is_discrete(entry.graph, value)) for name, value in entry.outputs.items()}
        self.tasks = Tasks(entry)
        self._counted = {
            name: [bool(dims.symbols([size]) & entry.graph.binders.keys()) for size in value.shape]
            for name, value in entry.outputs.items()
        }
        self.uneven = False
        """Whether the two runs came to different sizes from their data. What only one has then meets zeros."""

    def add(self, expected: Sequence[Array], actual: Sequence[Array]) -> None:
        if not len(expected) == len(actual) == len(self.outputs):
            raise Mismatch(f"there are {len(actual)} output(s) where {len(expected)} are expected")
        for (name, agreement), wanted, found in zip(self.outputs.items(), expected, actual, strict=True):
            if wanted.shape != found.shape:
                counted = self._counted[name]
                axes = zip(wanted.shape, found.shape, counted, strict=False)
                if not wanted.ndim == found.ndim == len(counted) or any(a != b and not free for a, b, free in axes):
                    raise Mismatch(f"output {quoted(name)} has shape {found.shape} where {wanted.shape} is expected")
                shape, self.uneven = np.maximum(wanted.shape, found.shape), True
                wanted, found = (np.pad(x, [(0, more) for more in shape - x.shape]) for x in (wanted, found))
            agreement.add(wanted, found)
        if not self.uneven:
            self.tasks.add(expected, actual)

    @property
    def sqnr(self) -> float | None:
        """That of the worst output that has one."""
        figures = (agreement.reported_sqnr for agreement in self.outputs.values())
        return min((figure for figure in figures if figure is not None), default=None)

    @property
    def score(self) -> float:
        return min((agreement.score for agreement in self.outputs.values()), default=EXACT_DB)

    def __str__(self) -> str:
        """The figure of the worst output, which is named if there are several."""
        if self.score >= EXACT_DB:
            blank = self.outputs and all(agreement.is_blank for agreement in self.outputs.values())
            return "exact (but the outputs hold only zeros or NaN)" if blank else "exact"
        name = min(self.outputs, key=lambda name: self.outputs[name].score)
        where = f" in output {quoted(name)}" if len(self.outputs) > 1 else ""
        return f"{self.outputs[name]}{where}" + " (whose size, which depends on the data, differs)" * self.uneven


def is_discrete(graph: Graph, value: Value) -> bool:
    """Whether its elements are right or wrong, as class numbers are. Pixels or sound cast from floats may be near."""
    if value.type.real.dtype.is_float:
        return False
    if not value.dtype.is_integer or value.dtype.bits > 16:
        return True
    while (node := graph.producers.get(value)) is not None and node.inputs:
        value = node.inputs[0]
        if value.type.real.dtype.is_float:
            return not isinstance(node.op, ops.Cast | ops.Reinterpret)
    return True


def our_run(model: Model, entry: Entry, delegate: str = "cpu") -> Run:
    return PocketRunner(model, delegates=delegate, entry=entry.name).adapted(entry)


def judge(
    tally: Tally, model: Model, entry: Entry, samples: Sequence[Sample], precision: Precision, delegate: str = "cpu"
) -> Verdict:
    """For two runs that should differ only by rounding at `precision`.

    Some models magnify rounding: deep integer networks, and those that sort or compare. So a low figure is doubtful,
    and no fault, if the outputs of `model` move about as far when its inputs are nudged by a rounding error.
    """
    short = {
        name: agreement.score
        for name, agreement in tally.outputs.items()
        if agreement.score < max(precision, SAME_WEIGHTS_DB)
        and agreement.max_error > 1.5 * _resolution(entry.graph, entry.outputs[name])
    }
    if not short:
        return Verdict.AGREES
    floors = _nudged_scores(model, entry, samples, precision, delegate)

    def least(name: str) -> float:
        if name not in floors:
            return _UNRELATED_DB if precision is Precision.QUANTIZED else precision
        if precision is Precision.FLOAT32 and floors[name] < precision and _ranks(entry.graph):
            return min(floors[name] - _MARGIN_DB, _UNRELATED_DB)  # Near ties change places, and how many is chance.
        return min(floors[name] - _MARGIN_DB, precision if _is_hybrid(entry.graph) else EXACT_DB)

    explained = all(score >= least(name) for name, score in short.items())
    return Verdict.DOUBTFUL if explained else Verdict.DIFFERS


def finding(verdict: Verdict, tally: Tally, against: str) -> Finding:
    excuse = ", which the model's own rounding may explain" if verdict is Verdict.DOUBTFUL else ""
    return Finding(verdict, f"{tally} against {against}{excuse}")


def warn_of_doubt(subject: str, found: Finding, tally: Tally, precision: Precision) -> None:
    """Rounding may explain a figure under the bar, but then the check has shown little."""
    if found.verdict is Verdict.DOUBTFUL and tally.score < precision:
        warnings.warn(f"{subject} is {found}; try real samples with `pocketgraph compare --inputs`", Notice, 2)


def _ranks(graph: Graph) -> bool:
    return any(isinstance(node.op, ops.TopK | ops.NonMaxSuppression) for node in graph.walk())


def _is_hybrid(graph: Graph) -> bool:
    """Whether integer weights meet float inputs, which each runtime is free to quantize in its own way."""
    return any(
        node.inputs[0].dtype.is_float and any(value.is_constant and value.quantization for value in node.inputs)
        for node in graph.walk()
        if node.inputs
    )


def _resolution(graph: Graph, value: Value) -> float:
    """The least difference that means something in an output, however small the output is."""
    while value.quantization is None and (node := graph.producers.get(value)) is not None:
        if isinstance(node.op, ops.Unary) and node.op.kind in (ops.UnaryKind.SIGMOID, ops.UnaryKind.TANH):
            return _APPROXIMATED
        if not (node.op.rearranges or isinstance(node.op, ops.Dequantize)):
            break
        value = node.inputs[0]
    return 0 if value.quantization is None else float(value.quantization.scales.min())


def _nudged_scores(
    model: Model, entry: Entry, samples: Sequence[Sample], precision: Precision, delegate: str
) -> dict[str, float]:
    """How well each output agrees with itself on nudged inputs. Empty if there is none to nudge, as with tokens."""
    generator = np.random.default_rng(0)
    movable = {
        name: value.dtype
        for name, value in entry.inputs.items()
        if value.dtype.is_float or (precision is Precision.QUANTIZED and value.quantization is not None)
    }

    def nudged(name: str, array: Array) -> Array:
        change = generator.uniform(-1, 1, array.shape)
        if movable[name].is_float:
            return np.asarray(array * (1 + _NUDGE[precision] * change), array.dtype)
        return np.asarray(np.clip(array + change.round(), *movable[name].range), array.dtype)

    scores: dict[str, float] = {}
    for _ in range(max(_NUDGED_RUNS // len(samples), 1) if movable else 0):
        plain, moved, tally = our_run(model, entry, delegate), our_run(model, entry, delegate), Tally(entry)
        for sample in samples:
            tally.add(plain(sample), moved(sample | {name: nudged(name, sample[name]) for name in movable}))
        scores = {name: min(each.score, scores.get(name, EXACT_DB)) for name, each in tally.outputs.items()}
    return scores
