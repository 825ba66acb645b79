"""One name for each node. A source layer that became several nodes gives `conv1`, `conv1:transpose` and so on."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatchcase

from pocketgraph.schema import ops
from pocketgraph.schema.graph import Graph, Node
from pocketgraph.schema.model import Entry, Model


def with_unique_names(model: Model) -> Model:
    """The layer's main op keeps the plain name, as does any node whose name is its own already."""
    return replace(model, entries=tuple(map(_renamed, model.entries)))


def _renamed(entry: Entry) -> Entry:
    def rank(node: Node) -> int:
        if isinstance(node.op, ops.Weighted | ops.Attention | ops.Recurrent | ops.ControlFlow):
            return 0
        plumbing = ops.Transpose | ops.Reshape | ops.Quantize | ops.Dequantize | ops.Cast | ops.Pad
        return 2 if isinstance(node.op, plumbing) else 1

    # Subgraphs are rebuilt before the nodes that hold them, so a node is known by its outputs.
    keepers = {node.name: node.outputs for node in sorted(entry.graph.walk(), key=rank)[::-1]}
    taken, counts = set(keepers), Counter[str]()

    def rename(node: Node) -> Node:
        if keepers.get(node.name) == node.outputs:
            del keepers[node.name]
            return node
        stem = name = node.name if node.name == node.op.name else f"{node.name}:{node.op.name}"
        while name in taken:
            counts[stem] += 1
            name = f"{stem}:{counts[stem] + 1}"
        taken.add(name)
        return replace(node, name=name)

    return entry.with_graph(entry.graph.transformed(lambda g: Graph(g.inputs, tuple(map(rename, g.nodes)), g.outputs)))


def covering(glob: str, model: Model) -> Iterable[str]:
    """`glob`, and with it one for the other nodes that the layers it names became, if there are any."""
    parts = f"{glob}:*"
    found = any(fnmatchcase(node.name, parts) for entry in model.entries for node in entry.graph.walk())
    return (glob, parts) if found else (glob,)
