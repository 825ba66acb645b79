"""From a float model and its samples to a recipe: the steps of `--effort fast`, in order."""

import copy
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from pocketgraph.converter.options import Effort, Progress, QuantizeOptions, Scheme
from pocketgraph.converter.quantize import calibration
from pocketgraph.converter.quantize.affine import IDENTITY, Affine, fold_into_readers
from pocketgraph.converter.quantize.chains import find_chains
from pocketgraph.converter.quantize.equalization import (
    WORTH_AN_EPILOGUE,
    WORTH_AN_OP,
    WORTH_FOLDING,
    Steps,
    equalized,
    evening,
)
from pocketgraph.converter.quantize.growth import size_dependent
from pocketgraph.converter.quantize.histogram import Histogram, Range
from pocketgraph.converter.quantize.layers import (
    activations,
    all_activations,
    all_nodes,
    is_layer,
    rearranges,
    shared_constants,
    with_graph,
)
from pocketgraph.converter.quantize.lowering import Recipe
from pocketgraph.converter.quantize.precision import (
    NodePrecision,
    NodePrecisions,
    Widths,
    after_norms,
    around_values,
    epilogues,
    float_nodes,
    for_weights,
    is_mask,
    residual_stream,
)
from pocketgraph.converter.quantize.probe import Sample
from pocketgraph.converter.quantize.ranges import Ranges
from pocketgraph.converter.quantize.rounding import Moments, has_patches, round_with_feedback
from pocketgraph.converter.quantize.techniques import Technique
from pocketgraph.schema import ops
from pocketgraph.schema.decomposition import decompose
from pocketgraph.schema.errors import Notice, quoted
from pocketgraph.schema.graph import Graph, Node, Value, constant
from pocketgraph.schema.model import Entry, Model
from pocketgraph.schema.types import DType, Quantization

_PRECISIONS = {
    Scheme.NONE: NodePrecision.FLOAT,
    Scheme.INT8: NodePrecision.INT8,
    Scheme.INT8_DYNAMIC: NodePrecision.DYNAMIC,
    Scheme.INT16X8: NodePrecision.INT16,
    Scheme.FP16: NodePrecision.FP16_WEIGHTS,
    Scheme.INT4: NodePrecision.INT4_WEIGHTS,
}

_CLAMPED_SQNR = 35
"""What a model is sure to keep, in dB, when it is equalized through its clamps."""

_LARGE_WEIGHT = 1 << 14
"""From so many elements, the weight of a layer that is raised to float is stored in float16."""


@dataclass(frozen=True)
class Job:
    options: QuantizeOptions
    samples: Sequence[Sample]
    progress: Progress
    without: Collection[Technique] = ()
    pinned: Mapping[Value, Quantization] = field(default_factory=dict)
    shared: Collection[Value] = ()
    """Weights that other graphs read too."""

    @property
    def wanted(self) -> NodePrecision:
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
    def float_epilogues(self) -> bool:
        is_possible = self.options.float_epilogues and self.float_accumulators and self.wanted is NodePrecision.INT8
        return is_possible and self.uses(Technique.EPILOGUES)

    @property
    def has_float_io(self) -> bool:
        return self.options.io_type is DType.FLOAT32

    def keeps(self, node: Node) -> bool:
        return any(fnmatchcase(node.name, glob) for glob in self.options.keep_float)

    def float_nodes(
        self, model: Model, bounds: Mapping[Value, Range], raised: Collection[Node] = (), integer_norms: bool = False
    ) -> set[Node]:
        nodes, varying = model.graph.nodes, size_dependent(model.graph)
        kept = {node for node in nodes if self.keeps(node) or not varying.isdisjoint(node.inputs + node.outputs)}
        float_tail = self.float_accumulators and self.has_float_io
        return float_nodes(model.entry(), bounds, kept.union(raised), float_tail, integer_norms)


class Survey:
    """A model, and what a first look at the samples shows of its first entry point. It serves several recipes."""

    def __init__(self, model: Model, job: Job, parts: Sequence[Recipe] = ()) -> None:
        """`parts` are the recipes of the other graphs that are calibrated."""
        self.shared = {*shared_constants(model), *job.shared}
        if job.wanted.is_integer and job.uses(Technique.FOLDING):
            kept = set(filter(job.keeps, model.graph.nodes))
            model = with_graph(model, fold_into_readers(model.graph, self.shared, kept))
        self.model, self.job, self.parts = model, job, parts
        self.channels = calibration.survey(model, job.samples, job.depth, job.progress) if job.wanted.is_integer else {}
        self._moments: dict[Value, tuple[Moments, Affine]] = {}
        """By a layer's output: the moments that the first recipe saw, and what its input had been put through."""

    def for_job(self, job: Job) -> "Survey":
        """With other options for the same samples."""
        other = copy.copy(self)
        other.job = job
        return other

    def widths(self, raised: Mapping[Value, NodePrecision], masks: Mapping[Value, Range] | None = None) -> Widths:
        """By the rules of `precision.py`, and with the nodes that make the tensors in `raised` as it says."""
        job, graph = self.job, self.model.graph
        bounds = {value: channels.bounds for value, channels in self.channels.items()} | dict(masks or {})
        wide = dict.fromkeys(job.float_nodes(self.model, bounds), NodePrecision.FLOAT)
        integer_norms = job.options.integer_norms and job.wanted is NodePrecision.INT8 and bool(after_norms(graph))
        if integer_norms:
            floats = job.float_nodes(self.model, bounds, integer_norms=True)
            wide = dict.fromkeys(residual_stream(graph, wide.keys() - floats), NodePrecision.INT16)
            wide |= dict.fromkeys(floats, NodePrecision.FLOAT)
        if job.float_epilogues:
            wide |= dict.fromkeys(epilogues(graph), NodePrecision.FLOAT)
        wide |= {node: raised[node.output] for node in graph.nodes if node.output in raised}
        return Widths(graph, wide, job.float_accumulators or integer_norms)

    def prepare(self, raised: Mapping[Value, NodePrecision] | None = None) -> tuple[Model, Recipe]:
        """A float model that computes what this one does but suits integers better, and how to quantize that one."""
        model, job, wanted = self.model, self.job, self.job.wanted
        functions: dict[Value, Affine] = {}
        if wanted.is_integer and job.uses(Technique.EQUALIZATION):
            graph, functions = self._equalized(self.widths(raised or {}))
            model = with_graph(model, graph)
        if raised:
            model = with_graph(model, _by_row(model.graph, raised))
        # What calibration does not reach, such as the body of a loop, finds its ranges as it runs.
        stored = NodePrecision.DYNAMIC if wanted is NodePrecision.INT8 else wanted
        precisions = {node: for_weights(node, stored) for node in all_nodes(model) if not job.keeps(node)}
        for node in (node for entry in model.entries for node in around_values(entry.graph)):
            if precisions.get(node) is NodePrecision.INT4_WEIGHTS:
                precisions[node] = NodePrecision.INT8_WEIGHTS
        recipe = Recipe(precisions, job.float_accumulators, job.options.integer_weights)
        for part in self.parts:
            precisions.update(part.precisions)
            recipe.weights |= part.weights
            recipe.ranges, recipe.bias_shifts = {**recipe.ranges, **part.ranges}, recipe.bias_shifts | part.bias_shifts
        if not job.samples or wanted is NodePrecision.FP16_WEIGHTS:
            return model, recipe

        graph = model.graph
        layers = [node for node in graph.nodes if is_layer(node) and has_patches(node) and not job.keeps(node)]
        layers = [node for node in layers if (raised or {}).get(node.output) is not NodePrecision.FLOAT]
        values = all_activations(graph) if wanted.is_integer else []
        histograms, moments = self._observe(model, values, layers, functions)
        if wanted.is_integer:
            ranges = Ranges(graph, histograms, job.uses(Technique.RANGES), dict(job.pinned), job.options.synthetic)
            masks = {value: bounds for value, bounds in ranges.bounds.items() if is_mask(bounds)}
            precisions.update(self._precisions(graph, raised or {}, masks))
            recipe.ranges, recipe.int16_accumulators = {**recipe.ranges, graph: ranges}, job.options.integer_norms
            _settle_boundary(model, recipe, job)
        _round_weights(recipe, moments, self.shared, job)
        recipe.moments = moments if job.options.effort is Effort.BEST else {}
        return model, recipe

    def _observe(
        self, model: Model, values: Sequence[Value], layers: Sequence[Node], functions: Mapping[Value, Affine]
    ) -> tuple[dict[Value, Histogram], dict[Node, Moments]]:
        """A layer's moments are gathered once. For other scales of its input, they follow by arithmetic."""
        job, unseen = self.job, [layer for layer in layers if layer.output not in self._moments]
        histograms, moments = calibration.observe(
            model, values, unseen, job.samples, job.depth, job.progress, job.uses(Technique.PADDING)
        )
        for layer in layers:
            function = functions.get(layer.output, IDENTITY)
            if layer in moments:
                self._moments[layer.output] = moments[layer], function
            elif layer.output in self._moments:
                first, earlier = self._moments[layer.output]
                moments[layer] = first.through(earlier.inverse.then(function), layer)
        return histograms, moments

    def _precisions(
        self, graph: Graph, raised: Mapping[Value, NodePrecision], masks: Mapping[Value, Range]
    ) -> NodePrecisions:
        """For the equalized `graph`. A float node with weights is left out, as it stores them as it can."""
        widths, found = self.widths(raised, masks), NodePrecisions()
        for node in graph.nodes:
            if (before := widths.graph.producers.get(node.output)) is not None:
                precision = widths.wide.get(before, self.job.wanted)
            else:  # Equalization has added it.
                follows = found.get(maker := graph.producers.get(node.inputs[0], node))
                has_16_bits = follows is NodePrecision.INT16 or (follows is not None and is_layer(maker))
                precision = (
                    NodePrecision.INT16 if has_16_bits and self.job.options.integer_norms else NodePrecision.FLOAT
                )
            if precision.is_integer or node.output in raised:
                is_large = is_layer(node) and node.inputs[1].type.size >= _LARGE_WEIGHT
                found[node] = NodePrecision.FP16_WEIGHTS if precision is NodePrecision.FLOAT and is_large else precision
        for node in reversed(graph.nodes):  # An input's transpose waits for its rounding until after its factors.
            readers = graph.consumers(node.output)
            if (
                rearranges(node)
                and readers
                and not any(x.output in widths.graph.producers or x in found for x in readers)
            ):
                found.pop(node, None)
        return found

    def _equalized(self, widths: Widths) -> tuple[Graph, dict[Value, Affine]]:
        """The graph, and by each layer's output, what its input has been put through."""
        job, graph, evened = self.job, widths.graph, []
        steps = Steps(2**job.wanted.activations.bits - 1, job.options.integer_weights.range[1])
        # A clamp such as ReLU6 cuts a channel that is scaled up sooner than it did. An 8-bit range does that anyway.
        through_clamps = job.wanted is NodePrecision.INT8 and (job.options.min_sqnr or 0) <= _CLAMPED_SQNR
        normed, inputs = after_norms(graph), _rearranged_inputs(graph)
        moves = (graph.producers[value] for value in inputs.difference(graph.inputs))
        widths = replace(widths, wide={**widths.wide, **dict.fromkeys(moves, NodePrecision.FLOAT)})
        for chain in find_chains(widths, self.shared):
            given = [value for value in chain.entries if value in inputs]
            if (chain.clamps and not through_clamps) or (given and not (job.has_float_io and steps == Steps(255, 127))):
                continue
            # Where float ops are dear, one may follow a chain only in a residual stream, which is float anyway.
            leaving = [graph.consumers(value) if value not in graph.outputs else [] for value in chain.exits]
            is_allowed = job.wanted is NodePrecision.INT8 and not job.options.integer_norms
            if leaving and not (is_allowed and (job.float_epilogues or all(normed.intersection(x) for x in leaving))):
                continue
            centres = job.uses(Technique.CENTRING) and not (chain.entries and job.options.integer_norms)
            by_row = bool(chain.readers) and all(widths.wide.get(x) is NodePrecision.DYNAMIC for x in chain.readers)
            if chain.exits or given or (chain.entries and not job.float_epilogues):
                worth = WORTH_AN_OP
            else:
                worth = WORTH_AN_EPILOGUE if chain.entries else WORTH_FOLDING
            if functions := evening(chain, self.channels, steps, worth, centres, by_row and not chain.links):
                evened.append((chain, functions))
        at_inputs = {node.output: found[node.inputs[0]] for chain, found in evened for node in chain.readers}
        return equalized(widths, evened), at_inputs


def prepare(model: Model, job: Job) -> tuple[Model, Recipe]:
    return Survey(without_compounds(model), job).prepare()


def without_compounds(model: Model) -> Model:
    """A compound op is taken apart, so that the layers inside it are quantized like any others."""
    graphs = (
        decompose(entry.graph, keep=lambda node: not isinstance(node.op, ops.Compound)) for entry in model.entries
    )
    return replace(model, entries=tuple(map(Entry.with_graph, model.entries, graphs)))


def _by_row(graph: Graph, raised: Mapping[Value, NodePrecision]) -> Graph:
    """With linear layers for the convolutions that are to be dynamic, as those would give a whole image one scale."""

    def linear(node: Node) -> Node:
        x, weight, *bias = node.inputs
        matrix = constant(weight.real.reshape(len(weight.real), -1), name=weight.name)
        return replace(node, op=ops.Linear(node.op.clamp), inputs=(x, matrix, *bias))

    chosen = (
        node
        for node in graph.nodes
        if isinstance(node.op, ops.Conv) and raised.get(node.output) is NodePrecision.DYNAMIC
    )
    changed = {node: linear(node) for node in chosen}
    return Graph(graph.inputs, tuple(changed.get(node, node) for node in graph.nodes), graph.outputs)


def _rearranged_inputs(graph: Graph) -> set[Value]:
    found = set(graph.inputs)
    for node in graph.nodes:
        if rearranges(node) and all(graph.sole_consumer(x) and x in found for x in activations(node.inputs)):
            found.update(node.outputs if activations(node.inputs) else ())
    return found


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
