"""What the samples show of a float graph. Statistics are running ones, so memory does not grow with the samples."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pocketgraph.converter.options import Effort, Progress
from pocketgraph.converter.quantize.channels import Channels
from pocketgraph.converter.quantize.histogram import Histogram
from pocketgraph.converter.quantize.layers import all_activations, channel_count
from pocketgraph.converter.quantize.precision import MASKED_SCORE
from pocketgraph.converter.quantize.probe import Sample, sizes_of, spread, watch
from pocketgraph.converter.quantize.rounding import Moments, patches
from pocketgraph.schema import ops
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import Array


@dataclass(frozen=True)
class Depth:
    """How closely the samples are studied. The time goes with `rows` times `columns`."""

    surveyed: int
    """The samples that tell wide channels from narrow ones."""
    rows: int
    """The patches that are drawn for a layer's covariance."""
    columns: int
    """The most columns of a weight whose errors can make up for each other."""


DEPTHS = {Effort.FAST: Depth(64, 4096, 768), Effort.BEST: Depth(256, 12288, 2304)}


def survey(model: Model, samples: Sequence[Sample], depth: Depth, progress: Progress) -> dict[Value, Channels]:
    """The channels of every activation of the first entry point."""
    count = min(len(samples), depth.surveyed)
    seen = {value: Channels(channel_count(value), count) for value in all_activations(model.graph)}
    chosen = progress(spread(samples, count), "Surveying channels", count)
    for arrays in watch(model, list(seen), chosen):
        for channels, array in zip(seen.values(), arrays, strict=True):
            channels.add(array)
    return seen


def observe(
    model: Model,
    values: Sequence[Value],
    layers: Collection[Node],
    samples: Sequence[Sample],
    depth: Depth,
    progress: Progress,
    skip_padding: bool,
) -> tuple[dict[Value, Histogram], dict[Node, Moments]]:
    """A histogram of each of `values`, and the moments of what each of `layers` multiplies."""
    histograms = {value: Histogram() for value in values}
    moments = {node: Moments(node, depth.columns) for node in layers}
    masks = _padding_masks(model.graph) if skip_padding else []
    watched = list(dict.fromkeys([*values, *(node.inputs[0] for node in layers), *masks, *model.graph.inputs]))
    generator, count = np.random.default_rng(0), math.ceil(depth.rows / len(samples))
    for arrays in watch(model, watched, progress(samples, "Calibrating", len(samples))):
        found = dict(zip(watched, arrays, strict=True))
        for value, histogram in histograms.items():
            histogram.add(found[value])
        shown = _shown([found[mask] for mask in masks])
        sizes = sizes_of(model, found)
        for node, sums in moments.items():
            x, sized = found[node.inputs[0]], replace(node, op=node.op.substituted(sizes))
            if np.isfinite(rows := patches(sized, x, count, generator, shown.get(x.shape[:-1]))).all():
                sums.add(rows)
    for sums in moments.values():
        sums.flush()
    return histograms, {node: sums for node, sums in moments.items() if sums.rows}


def some_numbers(samples: Sequence[Sample], name: str) -> Array:
    """A few thousand of the numbers that an input takes."""
    generator = np.random.default_rng(0)
    arrays = (sample[name].ravel() for sample in spread(samples, 8))
    return np.concatenate([x if x.size <= 1024 else generator.choice(x, 1024) for x in arrays])


def _padding_masks(graph: Graph) -> list[Value]:
    masks = (mask for node in graph.nodes if isinstance(node.op, ops.Attention) for mask in node.inputs[3:])
    return [mask for mask in dict.fromkeys(masks) if not mask.is_constant and mask.type.rank == 4]


def _shown(masks: Sequence[Array]) -> dict[tuple[int, ...], Array]:
    """By (batch, positions): the positions that some query attends to. The rest is padding."""
    found: dict[tuple[int, ...], Array] = {}
    for mask in masks:
        visible = np.asarray((mask > MASKED_SCORE).any(axis=(1, 2)))
        found[visible.shape] = visible | found.get(visible.shape, False)
    return found
