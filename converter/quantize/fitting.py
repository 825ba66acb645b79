"""Calibrating every graph of a model, judging each, and mending those that int8 damages."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from pocketgraph.converter.options import Scheme, silent
from pocketgraph.converter.quantize import widening
from pocketgraph.converter.quantize.calls import as_model, calls_of_bodies
from pocketgraph.converter.quantize.growth import size_dependent
from pocketgraph.converter.quantize.judging import Judge, Score
from pocketgraph.converter.quantize.layers import is_layer, rearranges, with_graph
from pocketgraph.converter.quantize.lowering import Recipe, lower
from pocketgraph.converter.quantize.precision import NodePrecision, after_norms, epilogues
from pocketgraph.converter.quantize.preparation import Job, Survey
from pocketgraph.converter.quantize.probe import Sample, free_sizes_in, spread
from pocketgraph.converter.quantize.timing import Timing
from pocketgraph.schema import ops
from pocketgraph.schema.errors import Error, Notice, listed
from pocketgraph.schema.graph import Graph, Node, Value, has_op
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import DType

MOST_NAMED = 40

TIME_SHARE = 0.22
"""How much longer than pure int8 a widened model may be estimated to take."""

_DAMAGED_DB, _DAMAGED_SEQUENCE_DB = 22.5, 37.0
"""Under this, a model is widened. One wrong step spoils a decoded sequence, so those need more."""

_MENDED_DB = 28.0
"""Once widening has begun, it goes on up to this, while there is time to spend."""

_MARGIN_DB = 9.0
"""How far past its bar widening aims, as its own forecast is hopeful."""

_NOTICEABLE_DB, _AMPLE_DB = 1.0, 30.0
_FEWEST_CALLS, _JUDGED_CALLS = 8, 16
_ROUND_SHARES = 0.62, 0.7, 0.9, 0.9
"""What each round may spend of the time that is left. The first knows least, as its scales are those of pure int8."""

_LEAST_SPARE = 0.015
"""There is no further round for less than this share of the model's time."""


@dataclass(frozen=True)
class Fit:
    model: Model
    """The float model that the recipe is for."""
    recipe: Recipe
    notes: tuple[str, ...] = ()


def fit(model: Model, job: Job, judge: Judge | None, others: Mapping[str, Sequence[Sample]]) -> Fit:
    """`job` has the samples of the first entry point, and `others` those of the rest. `judge` is for the first."""
    survey, found = _calibrated(model, job, others)
    if judge is None:
        return found
    uncalibrated = _without_samples(survey, judge)
    found, score, is_short = _mended(survey, found, judge, uncalibrated)
    notes = list(found.notes)
    if (
        job.wanted is NodePrecision.INT8
        and not job.options.float_epilogues
        and (is_short or epilogues(survey.model.graph))
    ):
        free = survey.for_job(replace(job, options=job.options.for_our_kernels()))
        if (best := judge.mean(lower(*free.prepare()))) > score.mean + _NOTICEABLE_DB:
            note = f"this target needs one scale for each tensor, which costs {best - score.mean:.1f} dB"
            notes.append(f"{note}: as a .pocket file for the CPU, int8 keeps {best:.1f} dB")
    if uncalibrated is not None and uncalibrated > score.mean:
        notes.append(f"int8-dynamic with no samples keeps {uncalibrated:.1f} dB, and this {score.mean:.1f}")
        if score.mean < _least_beside(uncalibrated):
            warnings.warn(f"calibration has made the result worse than none would: {notes[-1]}", Notice, stacklevel=2)
    return replace(found, notes=tuple(notes))


def _calibrated(model: Model, job: Job, others: Mapping[str, Sequence[Sample]]) -> tuple[Survey, Fit]:
    parts = list[Fit]()
    if job.samples and job.wanted is not NodePrecision.FP16_WEIGHTS:
        model = _with_entries_fitted(_with_bodies_fitted(model, job, parts), job, others, parts)
    survey = Survey(model, job, [part.recipe for part in parts])
    return survey, Fit(*survey.prepare(), tuple(note for part in parts for note in part.notes))


def _fit_part(model: Model, job: Job, samples: Sequence[Sample]) -> Fit:
    """Of a body or a further entry point, which is judged by its own outputs."""
    job = replace(job, samples=samples, pinned={}, options=replace(job.options, io_type=DType.FLOAT32))
    survey, found = _calibrated(model, job, {})
    if not job.options.widen or job.wanted is not NodePrecision.INT8:
        return found
    judge = Judge(model, list(spread(samples, _JUDGED_CALLS)))
    return _mended(survey, found, judge, _without_samples(survey, judge))[0]


def _has_layers(graph: Graph) -> bool:
    return any(map(is_layer, graph.walk()))


def _with_entries_fitted(model: Model, job: Job, others: Mapping[str, Sequence[Sample]], parts: list[Fit]) -> Model:
    entries = list(model.entries)
    for i, entry in enumerate(entries):
        if others.get(entry.name) and _has_layers(entry.graph):
            parts.append(_fit_part(replace(model, entries=(entry,)), job, others[entry.name]))
            entries[i] = parts[-1].model.entry()
    return replace(model, entries=tuple(entries))


def _with_bodies_fitted(model: Model, job: Job, parts: list[Fit]) -> Model:
    graph, new = model.graph, dict[Node, Node]()
    for node in graph.nodes:
        if not has_op(node, ops.ControlFlow) or not any(map(_has_layers, node.op.subgraphs)):
            continue
        if size_dependent(graph).isdisjoint(node.inputs) and not any(value.quantization for value in node.inputs):
            bodies: dict[Graph, Graph] = {}
            with suppress(Error):  # A body cannot run alone if its sizes do not follow from its operands'.
                for body, calls in calls_of_bodies(model, node, job.samples).items():
                    if len(calls) >= _FEWEST_CALLS and _has_layers(body):
                        parts.append(_fit_part(as_model(body, model), job, calls))
                        bodies[body] = parts[-1].model.graph
            new[node] = replace(node, op=node.op.map_subgraphs(lambda body: bodies.get(body, body)))  # noqa: B023
    nodes = tuple(new.get(node, node) for node in graph.nodes)
    return with_graph(model, Graph(graph.inputs, nodes, graph.outputs)) if new else model


def _mended(survey: Survey, plain: Fit, judge: Judge, uncalibrated: float | None) -> tuple[Fit, Score, bool]:
    """`plain`, widened if it needs to be and may be; its score; and whether it needed that."""
    score = judge.score(lower(plain.model, plain.recipe))
    bar = _DAMAGED_SEQUENCE_DB if score.has_sequences else _DAMAGED_DB
    if uncalibrated is None:
        rival = -math.inf
    elif after_norms(survey.model.graph):  # In a transformer, scales for each row cost little time.
        rival = uncalibrated + _NOTICEABLE_DB
    else:
        rival = _least_beside(uncalibrated)

    def shortfall(each: Score) -> float:
        return max(bar - each.assured, rival - each.mean)

    is_short = survey.job.wanted is NodePrecision.INT8 and shortfall(score) > 0
    if is_short and survey.job.options.widen:
        return *_widened(survey, plain, judge, score, shortfall), True
    return plain, score, is_short


def _least_beside(uncalibrated: float) -> float:
    """Under this, calibration has done harm that matters."""
    return min(uncalibrated - _NOTICEABLE_DB, _AMPLE_DB)


def _without_samples(survey: Survey, judge: Judge) -> float | None:
    """The dB that the same command keeps without samples. None where it gives no model, or one that is all float."""
    options = survey.job.options
    if not survey.job.has_float_io or options.integer_norms:
        return None
    job = replace(survey.job, options=replace(options, scheme=Scheme.INT8_DYNAMIC), samples=(), progress=silent)
    first = replace(survey.model, entries=survey.model.entries[:1])
    model, recipe = Survey(first, job).prepare()
    is_quantized = any(precision is not NodePrecision.FLOAT for precision in recipe.precisions.values())
    return judge.mean(lower(model, recipe)) if is_quantized else None


def _widened(
    survey: Survey, plain: Fit, judge: Judge, score: Score, shortfall: Callable[[Score], float]
) -> tuple[Fit, Score]:
    """A further round traces what is left once the scales suit the last one."""
    job, sizes = survey.job, free_sizes_in(plain.model, survey.job.samples[0])

    def time_of(each: Fit) -> float:
        return Timing(each.model.graph, sizes).total(widening.widths_of(each.model.graph, each.recipe))

    before, limit, spare = score, time_of(plain) * (1 + TIME_SHARE), time_of(plain) * TIME_SHARE
    last, raised, noise = plain, dict[Value, NodePrecision](), None
    best = plain, score, raised
    for round_share in _ROUND_SHARES:
        graph = last.model.graph
        worst = min(score.parts)
        parts = [
            widening.Part(*part, noise=10 ** ((worst - ratio) / 10))
            for part, ratio in zip(judge.parts(last.model), score.parts, strict=True)
            if ratio < worst + max(shortfall(score), 0) + _MARGIN_DB
        ]
        noise = noise or widening.trace(last.model, last.recipe, job.samples, parts, job.progress)
        share = 10 ** (-(shortfall(score) + _MARGIN_DB) / 10) / sum(part.noise for part in parts)
        widths = widening.widths_of(graph, last.recipe)
        chosen = widening.choose(widths, noise, Timing(graph, sizes), share, spare * round_share)
        if not chosen:
            break
        more = raised | {node.output: precision for node, precision in chosen.items()}
        tried = Fit(*survey.prepare(more))
        if (excess := time_of(tried) - limit) > 0:  # The new scales have needed ops of their own.
            spare = spare * round_share - 2 * excess
            continue
        last, raised, noise, spare = tried, more, None, -excess
        score = judge.score(lower(last.model, last.recipe))
        if score.mean > best[1].mean + _NOTICEABLE_DB * (best[0] is plain):
            best = last, score, raised
        is_mended = shortfall(score) < -_NOTICEABLE_DB and score.mean > _MENDED_DB
        if is_mended or spare < time_of(plain) * _LEAST_SPARE:
            break
    found, score, raised = best
    if found is plain:
        return plain, score
    longer = max(time_of(found) / time_of(plain) - 1, 0)
    note = f"widened from {before.mean:.1f} to {score.mean:.1f} dB, for an estimated {longer:.0%} more time than"
    note += f" --no-widen (the limit is {TIME_SHARE:.0%})"
    note = "; ".join([note, *_names(survey.model.graph, raised)])
    return replace(found, notes=(note, *plain.notes)), score


def _names(graph: Graph, raised: Mapping[Value, NodePrecision]) -> Iterator[str]:
    """The layers first, and not what only moves data."""
    nodes = [node for node in graph.nodes if node.output in raised and not rearranges(node)]
    nodes.sort(key=lambda node: not is_layer(node))
    for precision in NodePrecision.DYNAMIC, NodePrecision.FLOAT:
        if names := [node.name for node in nodes if raised[node.output] is precision]:
            yield f"{precision}: {listed(names, MOST_NAMED)}"
    if not nodes:
        readers = (reader.name for value in raised for reader in graph.consumers(value) if is_layer(reader))
        yield f"a scale for each input channel: {listed(readers, MOST_NAMED)}"
