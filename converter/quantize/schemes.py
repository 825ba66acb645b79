"""The quantizer's steps, in order."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from pocketgraph.converter.options import Progress, QuantizeOptions, Scheme, silent
from pocketgraph.converter.quantize.histogram import Histogram
from pocketgraph.converter.quantize.layers import all_activations
from pocketgraph.converter.quantize.lowering import Lowering, Recipe
from pocketgraph.converter.quantize.precision import Precision, float_nodes, for_weights
from pocketgraph.converter.quantize.probe import Sample, watch
from pocketgraph.converter.quantize.ranges import Ranges
from pocketgraph.schema.errors import Error
from pocketgraph.schema.model import Model

_PRECISIONS = {
    Scheme.NONE: Precision.FLOAT,
    Scheme.INT8: Precision.INT8,
    Scheme.INT8_DYNAMIC: Precision.DYNAMIC,
    Scheme.INT16X8: Precision.INT16,
    Scheme.FP16: Precision.FP16_WEIGHTS,
    Scheme.INT4: Precision.INT4_WEIGHTS,
}


@dataclass(frozen=True)
class Result:
    model: Model
    notes: tuple[str, ...] = ()
    """Lines for the summary."""
    budget_met: bool = True


def quantize(
    model: Model, options: QuantizeOptions, samples: Sequence[Sample] | None = None, progress: Progress = silent
) -> Result:
    wanted = _PRECISIONS[options.scheme]
    nodes = [node for entry in model.entries for node in entry.graph.walk()]
    kept = {node for node in nodes if any(fnmatchcase(node.name, glob) for glob in options.keep_float)}
    precisions = {node: for_weights(node, wanted) for node in nodes if node not in kept}
    ranges = {}
    if wanted.is_integer:
        if not samples:
            raise Error(f"{options.scheme} needs samples to calibrate on; give them with --calibration")
        entry = model.entries[0]
        histograms = {value: Histogram() for value in all_activations(entry.graph)}
        for arrays in watch(model, entry, list(histograms), progress(samples, "Calibrating", len(samples))):
            for histogram, array in zip(histograms.values(), arrays, strict=True):
                histogram.add(array)
        floats = float_nodes(entry, histograms, kept, options.float_accumulators)
        precisions.update({node: wanted for node in entry.graph.nodes if node not in floats})
        ranges[entry.graph] = Ranges(entry.graph, histograms)
    recipe = Recipe(precisions, options.float_accumulators, ranges)
    entries = tuple(entry.with_graph(Lowering(entry.graph, recipe).graph) for entry in model.entries)
    return Result(replace(model, entries=entries))
