"""From a float model and its samples to a recipe: the steps of `--effort fast`, in order."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from pocketgraph.converter.options import Effort, Progress, QuantizeOptions, Scheme
from pocketgraph.converter.quantize import calibration
from pocketgraph.converter.quantize.equalization import Steps, equalize, is_smoothing
from pocketgraph.converter.quantize.growth import size_dependent
from pocketgraph.converter.quantize.histogram import Range
from pocketgraph.converter.quantize.layers import (
    activations,
    all_activations,
    all_nodes,
    is_layer,
    shared_constants,
    with_graph,
)
from pocketgraph.converter.quantize.lowering import Recipe
from pocketgraph.converter.quantize.precision import Precision, around_values, float_nodes, for_weights, is_mask
from pocketgraph.converter.quantize.probe import Sample
from pocketgraph.converter.quantize.ranges import Ranges
from pocketgraph.converter.quantize.rounding import Moments, has_patches, round_with_feedback
from pocketgraph.converter.quantize.techniques import Technique
from pocketgraph.schema import ops
from pocketgraph.schema.decomposition import decompose
from pocketgraph.schema.errors import Notice, quoted, require
from pocketgraph.schema.graph import Node, Value, constant
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import DType, Quantization

_PRECISIONS = {
    Scheme.NONE: Precision.FLOAT,
    Scheme.INT8: Precision.INT8,
    Scheme.INT8_DYNAMIC: Precision.DYNAMIC,
    Scheme.INT16X8: Precision.INT16,
    Scheme.FP16: Precision.FP16_WEIGHTS,
    Scheme.INT4: Precision.INT4_WEIGHTS,
}

_CLAMPED_SQNR = 35
"""What a model is sure to keep, in dB, when it is equalized through its clamps."""


@dataclass(frozen=True)
class Job:
    options: QuantizeOptions
    samples: Sequence[Sample]
    progress: Progress
    without: Collection[Technique] = ()
    pinned: Mapping[Value, Quantization] = field(default_factory=dict)
    integer_weights: DType = DType.INT8

    @property
    def wanted(self) -> Precision:
        return _PRECISIONS[self.options.scheme]

    @property
    def depth(self) -> calibration.Depth:
        return calibration.DEPTHS[self.options.effort]

    def uses(self, technique: Technique) -> bool:
        return technique not in self.without

    @property
    def float_accumulators(self) -> bool:
        return self.options.float_accumulators and self.uses(Technique.FLOAT_ACCUMULATORS)

    @property
    def has_float_io(self) -> bool:
        return self.options.io_type is DType.FLOAT32

    def keeps(self, node: Node) -> bool:
        return is_smoothing(node) or any(fnmatchcase(node.name, glob) for glob in self.options.keep_float)

    def float_nodes(self, model: Model, bounds: Mapping[Value, Range], raised: Collection[Node] = ()) -> set[Node]:
        nodes, varying = model.graph.nodes, size_dependent(model.graph)
        kept = {node for node in nodes if self.keeps(node) or not varying.isdisjoint(node.inputs + node.outputs)}
        return float_nodes(model.entry(), bounds, kept.union(raised), self.float_accumulators and self.has_float_io)


def prepare(model: Model, job: Job) -> tuple[Model, Recipe]:
    """A float model that computes what `model` does but suits integers better, and how to quantize that one."""
    wanted = job.wanted
    require(job.samples or not wanted.is_integer, f"{job.options.scheme} needs samples; give them with --calibration")
    entries = (entry.with_graph(decompose(entry.graph, keep=_is_not_compound)) for entry in model.entries)
    model = replace(model, entries=tuple(entries))
    if wanted.is_integer and job.uses(Technique.EQUALIZATION):
        model = _equalized(model, job)
    # What calibration does not reach, such as the body of a loop, finds its ranges as it runs.
    stored = Precision.DYNAMIC if wanted is Precision.INT8 else wanted
    precisions = {node: for_weights(node, stored) for node in all_nodes(model) if not job.keeps(node)}
    for node in (node for entry in model.entries for node in around_values(entry.graph)):
        if precisions.get(node) is Precision.INT4_WEIGHTS:
            precisions[node] = Precision.INT8_WEIGHTS
    recipe = Recipe(precisions, job.float_accumulators, job.integer_weights)
    if not job.samples or wanted is Precision.FP16_WEIGHTS:
        return model, recipe

    graph = model.graph
    layers = [node for node in graph.nodes if is_layer(node) and has_patches(node) and not job.keeps(node)]
    values = all_activations(graph) if wanted.is_integer else []
    skip_padding = job.uses(Technique.PADDING)
    histograms, moments = calibration.observe(model, values, layers, job.samples, job.depth, job.progress, skip_padding)
    if wanted.is_integer:
        ranges = Ranges(graph, histograms, job.uses(Technique.RANGES), dict(job.pinned), job.options.synthetic)
        floats = job.float_nodes(model, ranges.bounds)
        precisions.update({node: wanted for node in graph.nodes if node not in floats})
        recipe.ranges = {graph: ranges}
        _settle_boundary(model, recipe, job)
    _round_weights(recipe, moments, shared_constants(model), job)
    recipe.moments = moments if job.options.effort is Effort.BEST else {}
    return model, recipe


def _is_not_compound(node: Node) -> bool:
    """A compound op is taken apart, so that the layers inside it are quantized like any others."""
    return not isinstance(node.op, ops.Compound)


def _equalized(model: Model, job: Job) -> Model:
    seen = calibration.survey(model, job.samples, job.depth, job.progress)
    floats = job.float_nodes(model, {value: channels.bounds for value, channels in seen.items()})
    steps = Steps(2**job.wanted.activations.bits - 1, job.integer_weights.range[1])
    through_clamps = job.wanted is Precision.INT8 and (job.options.min_sqnr or 0) <= _CLAMPED_SQNR
    at_inputs = job.has_float_io and steps == Steps(255, 127)
    graph = equalize(model.graph, seen, floats, shared_constants(model), steps, through_clamps, at_inputs)
    return with_graph(model, graph)


def _settle_boundary(model: Model, recipe: Recipe, job: Job) -> None:
    entry, ranges = model.entry(), recipe.ranges[model.graph]
    states = {*entry.graph.inputs[len(entry.input_names) :], *entry.graph.outputs[len(entry.output_names) :]}
    ends = activations([*entry.inputs.values(), *entry.outputs.values()])
    ends = [value for value in ends if value not in states and not is_mask(ranges.histograms[value].bounds)]
    for name, value in entry.inputs.items():
        if value in ends and job.uses(Technique.RANGES):
            ranges.fit_input(value, calibration.some_numbers(job.samples, name), may_clip=job.has_float_io)
    if job.has_float_io:
        return
    varying = size_dependent(entry.graph)
    recipe.boundary = {value: job.options.io_type for value in ends if value not in varying}
    for name, value in entry.outputs.items():
        if value in varying:
            message = f"output {quoted(name)} stays float32, as its range follows a free size"
            warnings.warn(f"{message}; fix the size with --input-shape", Notice, stacklevel=2)


def _round_weights(recipe: Recipe, moments: Mapping[Node, Moments], shared: Collection[Value], job: Job) -> None:
    for node, seen in job.progress(moments.items(), "Rounding weights", len(moments)):
        source, dtype = node.inputs[1], recipe.weight_type(node)
        if dtype not in (DType.INT8, DType.INT4) or source.dtype.bits <= dtype.bits:
            continue
        stored = recipe.weight(source, dtype)
        if job.uses(Technique.FEEDBACK) and source not in shared:
            assert stored.quantization is not None
            steps = round_with_feedback(source.real, stored.quantization, seen)
            stored = recipe.weights[source, dtype] = constant(steps, stored.quantization, source.name)
        if job.uses(Technique.BIAS_CORRECTION):
            recipe.bias_shifts[node, dtype] = seen.mean_output(source.real - stored.real)
