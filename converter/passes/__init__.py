"""Graph simplification and fusion. Each pass is a function from a graph to a graph, linear in the graph's size.

Every pass keeps the stored types of the graph's inputs and outputs, and returns the graph itself if it finds nothing
to do. On quantized tensors a pass makes only those rewrites that keep every bit.
"""

from collections.abc import Callable, Collection
from dataclasses import replace

from pocketgraph.converter.passes.activations import fuse_activations
from pocketgraph.converter.passes.affine import fold_affine, fold_batch_norm
from pocketgraph.converter.passes.attention import fuse_attention
from pocketgraph.converter.passes.chains import merge_chains
from pocketgraph.converter.passes.clamps import fuse_clamps
from pocketgraph.converter.passes.constants import fold_constants
from pocketgraph.converter.passes.flatten import fold_flatten
from pocketgraph.converter.passes.identities import remove_identities
from pocketgraph.converter.passes.layout import sink_transposes
from pocketgraph.converter.passes.linear import form_linear
from pocketgraph.converter.passes.norms import fuse_norms
from pocketgraph.converter.passes.padding import fold_padding
from pocketgraph.converter.passes.pooling import global_pool_to_mean
from pocketgraph.converter.passes.reshapes import sink_reshapes
from pocketgraph.converter.passes.shapes import infer_shapes
from pocketgraph.converter.passes.signature import channels_first_inputs, with_channels_last
from pocketgraph.converter.passes.statistics import keep_reduced_axes
from pocketgraph.converter.passes.subexpressions import merge_subexpressions
from pocketgraph.converter.passes.suppression import limit_suppression
from pocketgraph.schema.errors import quoted, require
from pocketgraph.schema.graph import Graph
from pocketgraph.schema.model import Model

__all__ = ["NAMES", "channels_first_inputs", "channels_last", "optimize"]

_PASSES: dict[str, Callable[[Graph], Graph]] = {
    # Simplify.
    "infer_shapes": infer_shapes,
    "dead_code": Graph.pruned,
    "common_subexpressions": merge_subexpressions,
    "form_linear": form_linear,
    "fold_constants": fold_constants,
    "remove_identities": remove_identities,
    "keep_reduced_axes": keep_reduced_axes,
    # Recognize what other exporters took apart, while it still has the shape that they gave it.
    "fuse_activations": fuse_activations,
    "fuse_norms": fuse_norms,
    "fuse_attention": fuse_attention,
    # Layout.
    "sink_transposes": sink_transposes,
    "fold_flatten": fold_flatten,
    "merge_chains": merge_chains,
    "sink_reshapes": sink_reshapes,
    # Fuse into layers.
    "fold_padding": fold_padding,
    "global_pool_to_mean": global_pool_to_mean,
    "fold_batch_norm": fold_batch_norm,
    "fold_affine": fold_affine,
    "fuse_clamps": fuse_clamps,
    "limit_suppression": limit_suppression,
}

NAMES = tuple(_PASSES)

_MAX_ROUNDS = 6
"""One pass makes work for another, so the list is run until it changes nothing. Real models take about four."""


def optimize(model: Model, disabled: Collection[str] = ()) -> Model:
    """Run all passes but the `disabled` ones on every graph and subgraph."""
    for name in disabled:
        require(name in _PASSES, f"there is no pass {quoted(name)}; choose from {', '.join(NAMES)}")
    chosen = [run for name, run in _PASSES.items() if name not in disabled]

    def settle(graph: Graph) -> Graph:
        for _ in range(_MAX_ROUNDS):
            before = graph
            for run in chosen:
                graph = run(graph)
            if (graph.nodes, graph.outputs) == (before.nodes, before.outputs):
                break
        return graph

    return model.transformed(settle)


def channels_last(model: Model) -> Model:
    """The model with its NCHW image inputs taken as NHWC. It works before or after `optimize` and quantization."""
    changed = with_channels_last(model)
    entries = (entry.with_graph(merge_chains(sink_transposes(entry.graph))) for entry in changed.entries)
    return replace(changed, entries=tuple(entries))
