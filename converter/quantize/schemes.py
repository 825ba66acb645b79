"""The quantizer's steps, in order, and what it tells the user."""

import math
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from glob import escape

from pocketgraph.converter.options import Effort, Progress, QuantizeOptions, Scheme, silent
from pocketgraph.converter.quantize import sensitivity
from pocketgraph.converter.quantize.boundary import PixelModel, as_inputs, with_pixel_inputs
from pocketgraph.converter.quantize.budget import meet_budget
from pocketgraph.converter.quantize.calls import with_states
from pocketgraph.converter.quantize.fitting import MOST_NAMED, fit
from pocketgraph.converter.quantize.gradients import Focus
from pocketgraph.converter.quantize.growth import size_dependent
from pocketgraph.converter.quantize.judging import Judge
from pocketgraph.converter.quantize.layers import (
    activations,
    all_nodes,
    is_layer,
    moved,
    shared_constants,
    weight_positions,
    with_graph,
)
from pocketgraph.converter.quantize.learning import learn
from pocketgraph.converter.quantize.lowering import Lowering, Recipe, lower
from pocketgraph.converter.quantize.precision import NodePrecision
from pocketgraph.converter.quantize.preparation import Job, without_compounds
from pocketgraph.converter.quantize.probe import Sample, free_sizes_in, spread
from pocketgraph.converter.quantize.techniques import Technique
from pocketgraph.runtime.data.samples import Samples
from pocketgraph.schema.errors import Error, Notice, listed, quoted, require
from pocketgraph.schema.graph import Node
from pocketgraph.schema.model import Model
from pocketgraph.schema.specialize import specialize
from pocketgraph.schema.types import DType
from pocketgraph.schema.work import multiply_accumulates

_EXAMINED, _BLAMING = 16, 3
_QUICKLY_TRACED = 3e9
"""Multiply-accumulates, over all samples."""


class LostSignal(Notice):
    prominent = True


@dataclass(frozen=True)
class Result:
    model: Model
    notes: tuple[str, ...]
    """Lines for the summary."""
    budget_met: bool
    held_out: Sequence[int]
    """The positions of the samples that calibration did not see."""
    _source: Model = field(repr=False)
    _prepared: Model = field(repr=False)
    _recipe: Recipe = field(repr=False)

    def worst_layers(self, samples: Sequence[Sample], focus: Focus = None) -> list[sensitivity.LayerNoise]:
        """The layers by their share of the noise in the outputs, on samples of the float model."""
        chosen = _lazy(samples).map(partial(as_inputs, self._source, self._prepared))
        noise = sensitivity.attribute(self._prepared, self._recipe, chosen, silent, focus)
        return sensitivity.by_layer(self._prepared.graph, noise)

    def noise_shares(self, samples: Sequence[Sample]) -> dict[str, float]:
        """A rough `worst_layers`, from a sample or two, to store in the file. Empty where it would take long."""
        graph = specialize(self._prepared.graph, free_sizes_in(self._prepared, samples[0]))
        if not (count := min(int(_QUICKLY_TRACED / max(sum(map(multiply_accumulates, graph.nodes)), 1)), 2)):
            return {}
        try:
            layers = self.worst_layers(list(spread(samples, count)))
        except Error:
            return {}
        return {layer.name: round(layer.share, 3) for layer in layers if layer.share >= 0.0005}


def quantize(
    source: Model,
    options: QuantizeOptions,
    samples: Sequence[Sample] | None = None,
    progress: Progress = silent,
    without: Collection[Technique] = (),
    other_samples: Mapping[str, Sequence[Sample]] | None = None,
) -> Result:
    """`source` should be optimized, so that ranges are taken after fused clamps.

    `samples` are for its first entry point, and `other_samples` for others, by name.
    """
    samples = _lazy(samples or ())
    _check(source, options, len(samples))
    fitting, held_out = _split(len(samples), options, is_stream=bool(source.entry().reads))
    pixels = with_pixel_inputs(source) if options.io_type is DType.UINT8 else PixelModel(source)
    floats = without_compounds(pixels.model)
    given = {source.entry().name: samples.select(fitting).map(partial(as_inputs, source, floats))}
    given |= {name: _lazy(each) for name, each in (other_samples or {}).items()}
    others = with_states(floats, given) if samples else given
    options = replace(options, keep_float=(*options.keep_float, *map(escape, pixels.float_nodes)))
    job = Job(options, others.pop(source.entry().name), progress, without, pixels.pinned, shared_constants(floats))
    has_budget, judge = options.min_sqnr is not None, None
    if samples and (job.wanted.is_integer or job.wanted is NodePrecision.DYNAMIC or has_budget):
        more = [] if has_budget else [fitting[i] for i in spread(range(len(fitting)), _EXAMINED - len(held_out))]
        judge = Judge(source, samples.select([*held_out, *more]), len(held_out))
    is_judged = options.scheme in (Scheme.INT8, Scheme.INT8_DYNAMIC) and not (has_budget or options.synthetic)
    fitted = fit(floats, job, judge if is_judged else None, others)
    model, recipe = fitted.model, fitted.recipe
    notes, met = [*_coverage(model, recipe, job), *fitted.notes], True
    if judge is not None and has_budget:
        recipe, note, met = _within_budget(model, recipe, job, judge)
        notes = [*notes, note] if met else [note]
    quantized = lower(model, recipe)
    if options.effort is Effort.BEST and options.scheme is not Scheme.FP16 and met:
        learned = with_graph(quantized, learn(model, Lowering(model.graph, recipe), job.samples, progress))
        quantized = quantized if judge and has_budget and judge.mean(learned) < judge.mean(quantized) else learned
    result = Result(quantized, tuple(notes), met, held_out, source, model, recipe)
    if judge is not None and job.wanted.is_integer and met:
        examined = samples.spread(_EXAMINED)
        _warn_of_lost_channels(result, Judge(source, examined) if has_budget else judge, examined)
    return result


def _lazy(samples: Sequence[Sample]) -> Samples:
    return samples if isinstance(samples, Samples) else Samples.of(map(dict, samples), "the given data")


def _check(model: Model, options: QuantizeOptions, samples: int) -> None:
    if options.scheme in (Scheme.INT8, Scheme.INT16X8):
        require(samples, f"{options.scheme} needs samples; give them with --calibration")
    if options.io_type is not DType.FLOAT32:
        require(options.scheme is Scheme.INT8, f"--io-type {options.io_type} needs --quantize int8")
        require(len(model.entries) == 1, "--io-type needs a model with one entry point; leave the flag out")
    if options.min_sqnr is not None:
        require(math.isfinite(options.min_sqnr), f"--min-sqnr is {options.min_sqnr}; give a number of dB, such as 30")
        require(samples >= 2, "--min-sqnr is measured on samples kept out of calibration; give --calibration several")
    if options.effort is Effort.BEST and options.scheme is not Scheme.FP16:
        require(samples, "--effort best learns from samples; give them with --calibration")


def _split(count: int, options: QuantizeOptions, is_stream: bool) -> tuple[Sequence[int], Sequence[int]]:
    """The samples to calibrate on, and those on which the result is judged. Rounding flatters the first."""
    if options.min_sqnr is not None:
        judged = min(math.ceil(count / 4), 32)
    else:
        spares = count >= 12 and options.scheme is not Scheme.FP16 and not options.synthetic
        judged = min(max(count // 8, 2), 8) if spares else 0
    held_out = [count - 1 - i for i in (range(judged) if is_stream else spread(range(count), judged))][::-1]
    return sorted(set(range(count)).difference(held_out)), held_out


def _within_budget(model: Model, recipe: Recipe, job: Job, judge: Judge) -> tuple[Recipe, str, bool]:
    """The recipe with what had to be raised, a line that says what that was, and whether it is enough."""
    budget, graph = job.options.min_sqnr, model.graph
    assert budget is not None

    def settled(tried: Recipe) -> Recipe:
        """Cheap nodes that would only convert for a float layer join it."""
        if graph not in tried.ranges:
            return tried
        raised = [n for n in graph.nodes if recipe.precision(n).is_integer and not tried.precision(n).is_integer]
        floats = job.float_nodes(model, tried.ranges[graph].bounds, raised).difference(raised)
        joining = (node for node in floats if tried.precision(node) is job.wanted)
        return replace(tried, precisions={**tried.precisions, **dict.fromkeys(joining, NodePrecision.FLOAT)})

    final, score = recipe, judge.score(lower(model, recipe))
    if score.assured < budget:
        noise = sensitivity.attribute(model, recipe, job.samples, job.progress)

        def suffices(tried: Recipe) -> bool:
            return judge.score(lower(model, settled(tried))).assured >= budget

        final = settled(meet_budget(graph, free_sizes_in(model, job.samples[0]), recipe, noise, suffices, job.progress))
        plain, score = score, judge.score(lower(model, final))
        layers = [node for node in all_nodes(model) if weight_positions(node)]
        if layers and all(final.precision(node) is NodePrecision.FLOAT for node in layers):
            if plain.mean < budget:
                note = f"{job.options.scheme} keeps {plain.mean:.1f} dB, and no mix of precisions is enough"
                return final, note, False
            final, score = recipe, plain  # Only the margin was out of reach.
    raised = [node for node in graph.nodes if final.precision(node) is not recipe.precision(node)]
    named = [node for node in raised if weight_positions(node)] or raised
    names: dict[NodePrecision, list[str]] = {}
    for node in named:
        names.setdefault(final.precision(node), []).append(node.name)
    parts = [f"{precision}: {listed(each, MOST_NAMED)}" for precision, each in names.items()]
    if score.mean < budget:
        return final, f"the most that was reached is {score.mean:.1f} dB", False
    return final, f"{score.mean:.1f} dB meets --min-sqnr {budget:g}, with {'; '.join(parts) or 'no layer raised'}", True


def _coverage(model: Model, recipe: Recipe, job: Job) -> Iterator[str]:
    """What did not get the precision that was asked for."""
    weighted = [node for node in all_nodes(model) if weight_positions(node)]
    if kept := [node.name for node in weighted if job.keeps(node)]:
        yield f"kept in float: {listed(kept, MOST_NAMED)}"
    if not job.wanted.is_integer:
        if all(recipe.precision(node) is NodePrecision.FLOAT for node in weighted):
            yield "no weight is large enough to be worth storing small, so the model stays in float"
        elif job.wanted is NodePrecision.INT4_WEIGHTS and not job.samples:
            yield "weights are rounded to nearest; with --calibration samples, their errors are made to cancel"
        return
    own = {node for graph in recipe.ranges for node in graph.nodes}
    if unseen := [node.name for node in weighted if is_layer(node) and node not in own and not job.keeps(node)]:
        yield f"not calibrated, being in a branch, loop or entry point that too few samples reach: {listed(unseen, 3)}"
    varying = size_dependent(model.graph)
    if ranged := [node.name for node in weighted if is_layer(node) and node.inputs[0] in varying]:
        yield f"not calibrated, as their inputs' ranges follow a free size (see --input-shape): {listed(ranged, 3)}"
    if floats := _float_work(model.graph.nodes, recipe):
        yield f"on float activations: {', '.join(floats)}"


def _float_work(nodes: Iterable[Node], recipe: Recipe) -> list[str]:
    """The ops that do arithmetic in float, with their counts."""
    names = [
        node.op.name
        for node in nodes
        if not (recipe.precision(node).is_integer or recipe.precision(node) is NodePrecision.DYNAMIC)
        if not (moved(node) or node.op.subgraphs) and activations(node.inputs)
    ]
    return [f"{count} {name}" for name, count in Counter(names).most_common()]


def _warn_of_lost_channels(result: Result, judge: Judge, samples: Sequence[Sample]) -> None:
    for lost in judge.lost_channels(result.model):
        focus = {result._prepared.entry().outputs[lost.output]: lost.mask}
        worst = [
            layer.name for layer in result.worst_layers(list(spread(samples, _BLAMING)), focus)[:3] if layer.share > 0.1
        ]
        channels = lost.mask.ravel().nonzero()[0]
        message = f"output {quoted(lost.output)} loses {len(channels)} small channel(s), from channel {channels[0]}, "
        message += "beside much larger ones" + f" at {listed(worst, 3)}" * bool(worst)
        advice = "try --keep-float there, --quantize int16x8, or float outputs that each hold one kind of number"
        warnings.warn(f"{message}; {advice}", LostSignal, stacklevel=3)
