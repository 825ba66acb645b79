"""What the globs of `--keep-float` name, once the passes have merged and removed some of the source's nodes."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase

from pocketgraph.converter import naming
from pocketgraph.converter.options import QuantizeOptions, Scheme
from pocketgraph.converter.quantize.layers import activations, all_nodes, rearranges, weight_positions
from pocketgraph.schema.errors import Error, Notice, listed, quoted
from pocketgraph.schema.graph import Graph, Node
from pocketgraph.schema.model import Model

_NAMED = 3


def check_kept(options: QuantizeOptions, source: Model, optimized: Model) -> None:
    """Refuses a glob that matches no node, and warns of one that matches none which the scheme would round."""
    rounds_activations = options.scheme in (Scheme.INT8, Scheme.INT16X8)
    for glob in options.keep_float:
        flag, found = f"--keep-float {quoted(glob)}", _matching(glob, optimized)
        if not found and not _matching(glob, source):
            raise Error(f"{flag} matches no layer; they have names like {listed(_layer_names(optimized), _NAMED)}")
        if any(weight_positions(node) or (rounds_activations and _computes(node)) for node in found):
            continue
        nearest = _nearest_layers(glob, source, optimized) or _layer_names(optimized)
        advice = f"name a layer with weights, such as {listed(nearest, _NAMED)}"
        if not found:
            raise Error(f"{flag} matches no layer that is left, as it was merged into another or removed; {advice}")
        reason = (
            "does no arithmetic on floats" if rounds_activations else f"has no weights for {options.scheme} to round"
        )
        warnings.warn(f"{flag} keeps no layer in float, as what it names {reason}; {advice}", Notice, stacklevel=2)


def _computes(node: Node) -> bool:
    return bool(activations(node.inputs)) and not (rearranges(node) or node.op.subgraphs)


def _matching(glob: str, model: Model) -> list[Node]:
    globs = list(naming.covering(glob, model))
    return [node for node in all_nodes(model) if any(fnmatchcase(node.name, each) for each in globs)]


def _layer_names(model: Model) -> list[str]:
    nodes = all_nodes(model)
    return [node.name for node in [node for node in nodes if weight_positions(node)] or nodes]


def _nearest_layers(glob: str, source: Model, optimized: Model) -> list[str]:
    """The names of the layers just before and after what the glob matches in the source."""
    layers, matched = set(_layer_names(optimized)), set(_matching(glob, source))
    found: list[str] = []
    for entry in source.entries:
        starts = [node for node in entry.graph.nodes if node in matched]
        for step in _makers, _readers:
            found += _first_named(entry.graph, starts, step, layers)
    return [name for name in found if not fnmatchcase(name, glob)]


def _makers(graph: Graph, node: Node) -> list[Node]:
    return [graph.producers[value] for value in node.inputs if value in graph.producers]


def _readers(graph: Graph, node: Node) -> list[Node]:
    return [reader for value in node.outputs for reader in graph.consumers(value)]


def _first_named(
    graph: Graph, starts: Sequence[Node], step: Callable[[Graph, Node], list[Node]], names: set[str]
) -> Iterator[str]:
    """On each path from `starts`, the first of the `names` that it meets."""
    pending, seen = list(starts), set(starts)
    while pending:
        node = pending.pop(0)
        if node.name in names:
            yield node.name
        else:
            pending += [other for other in step(graph, node) if other not in seen]
            seen.update(pending)
