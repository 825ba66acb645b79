"""Which channels of which 8-bit tensors can only be scaled together.

A *chain* is a set of tensors joined by ops that let a factor through, such as ReLU, pools, sums and gates. It begins at
layers, which fold the factors into their weights, or at wide tensors, which get a multiplication. It ends at layers,
which fold in the inverse, or at wide ops, which get another multiplication.
"""

import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import numpy as np

from pocketgraph.converter.quantize.affine import takes_factors
from pocketgraph.converter.quantize.layers import activations, all_activations, channel_count, is_layer
from pocketgraph.converter.quantize.precision import Widths
from pocketgraph.schema import ops
from pocketgraph.schema.graph import Node, Value
from pocketgraph.schema.ops import BinaryKind, ReduceKind, UnaryKind
from pocketgraph.schema.types import Array

_GATES = ops.Unary(UnaryKind.SIGMOID), ops.Unary(UnaryKind.HARD_SIGMOID)


@dataclass
class Chain:
    tensors: dict[Value, Array] = field(default_factory=dict)
    """In running order, each with the numbers of its channels' factors."""
    makers: list[Node] = field(default_factory=list)
    entries: list[Value] = field(default_factory=list)
    """Wide tensors, of which the chain holds a scaled copy."""
    links: list[Node] = field(default_factory=list)
    readers: list[Node] = field(default_factory=list)
    exits: list[Value] = field(default_factory=list)
    """Tensors that wide ops or the caller read."""

    @property
    def factor_count(self) -> int:
        return 1 + max(int(numbers.max()) for numbers in self.tensors.values())

    @property
    def clamps(self) -> dict[Value, ops.Bounds]:
        """The tensors that are clamped to something other than zero, as by ReLU6."""
        return {node.output: node.op.output_bounds for node in self.makers + self.links if _has_ceiling(node)}


def _has_ceiling(node: Node) -> bool:
    return any(bound not in (0, -math.inf, math.inf) for bound in node.op.output_bounds)


def carried(node: Node, widths: Widths) -> tuple[Value, ...]:
    """The inputs whose channels' positive factors reach the output. Empty if the node lets none through."""
    inputs, last = tuple(activations(node.inputs)), node.output.type.rank - 1
    if not inputs or len(node.outputs) > 1 or not _is_scalable(node):
        return ()
    alone = inputs == node.inputs
    match node.op:
        case ops.Concat(axis) if axis == last:
            return inputs if alone else ()
        case ops.Slice(starts):
            return inputs if isinstance(starts[last], int) else ()
        case ops.Pad(before, _, mode, value):
            return inputs if mode is ops.PadMode.CONSTANT and value == 0 and _is_count(before[last]) else ()
        case ops.Binary(BinaryKind.PRELU):
            inputs, passes = node.inputs[:1], not node.inputs[0].is_constant
        case ops.Binary(BinaryKind.MUL):
            inputs, passes = (max(inputs, key=lambda value: _is_gated(value, node, widths)),), True
        case ops.Binary(kind):
            passes = alone and kind in (BinaryKind.ADD, BinaryKind.SUB, BinaryKind.MAXIMUM, BinaryKind.MINIMUM)
        case ops.Reduce(kind, axes):
            passes = kind is not ReduceKind.PROD and inputs[0].type.rank - 1 not in axes
        case ops.Transpose(permutation):
            passes = permutation[-1:] == (last,)
        case op:
            passes = alone and isinstance(
                op, ops.Pool | ops.Resize | ops.Reshape | ops.Concat | ops.Clamp | ops.LeakyRelu
            )
    return inputs if passes and all(value.shape[-1:] == node.output.shape[-1:] for value in inputs) else ()


def _is_count(size: object) -> bool:
    return isinstance(size, int) and size >= 0


def _is_scalable(node: Node) -> bool:
    low, high = node.op.output_bounds
    return low <= 0 <= high and all(map(_has_channels, activations(node.outputs)))


def _has_channels(value: Value) -> bool:
    return value.shape[-1:] == (channel_count(value),)


def _is_gated(value: Value, product: Node, widths: Widths) -> tuple[bool, bool]:
    """Greater for the factor of a product that is the signal, and less for its gate."""
    maker = widths.graph.producers.get(value)
    return value.shape == product.output.shape, maker is None or maker.op not in _GATES


def find_chains(widths: Widths, shared: Collection[Value]) -> Iterator[Chain]:
    """Those whose every end can take factors. Weights that are `shared` cannot."""
    graph, order = widths.graph, {value: i for i, value in enumerate(all_activations(widths.graph))}
    links = {node: found for node in graph.nodes if not widths.is_wide(node) and (found := carried(node, widths))}
    visited: set[Value] = set()
    for start in order:
        tensors, pending = [], [start]
        while pending:
            if (value := pending.pop()) not in visited:
                visited.add(value)
                tensors.append(value)
                pending += links.get(graph.producers[value], ()) if value in graph.producers else ()
                pending += [reader.output for reader in graph.consumers(value) if value in links.get(reader, ())]
        if tensors and (chain := _chain(sorted(tensors, key=order.__getitem__), links, widths, shared)):
            yield chain


def _chain(
    tensors: list[Value], links: dict[Node, tuple[Value, ...]], widths: Widths, shared: Collection[Value]
) -> Chain | None:
    chain, graph = Chain(), widths.graph
    for value in tensors:
        maker, readers = graph.producers.get(value), graph.consumers(value)
        narrow = [reader for reader in readers if widths.rounds_input(reader)]
        others = [reader for reader in readers if reader not in narrow]
        is_wide, is_wanted = widths.is_made_wide(value), bool(others) or value in graph.outputs
        if not _has_channels(value) or (is_wide and not narrow):
            return None
        if maker in links:
            chain.links.append(maker)
        elif maker and _makes_factors(maker, shared) and not (is_wide and (is_wanted or _has_ceiling(maker))):
            chain.makers.append(maker)
        elif is_wide:
            chain.entries.append(value)
        else:
            return None
        for reader in narrow if is_wide else readers:
            if takes_factors(reader, shared):
                chain.readers.append(reader)
            elif reader in narrow and (value not in links.get(reader, ()) or reader.inputs == (value, value)):
                return None
        if not is_wide and (value in graph.outputs or not all(takes_factors(reader, shared) for reader in others)):
            chain.exits.append(value)
    chain.tensors = _numbered(tensors, {link.output: link for link in chain.links}, links)
    return chain


def _makes_factors(node: Node, shared: Collection[Value]) -> bool:
    is_norm = isinstance(node.op, ops.Norm) and all(value.is_constant for value in node.inputs[1:])
    return is_norm or (is_layer(node) and takes_factors(node, shared) and _is_scalable(node))


def _numbered(
    tensors: list[Value], makers: dict[Value, Node], links: dict[Node, tuple[Value, ...]]
) -> dict[Value, Array]:
    """Channels that meet in a sum get the same number."""
    numbers: dict[Value, Array] = {}
    parents = np.arange(sum(map(channel_count, tensors)))
    starts = itertools.accumulate(map(channel_count, tensors), initial=0)

    def roots(found: Array) -> Array:
        while (parents[found] != found).any():
            found = parents[found]
        return found

    for value, start in zip(tensors, starts, strict=False):
        own, link = np.arange(start, start + channel_count(value)), makers.get(value)
        parts = [numbers[part] for part in links[link]] if link else [own]
        match link and link.op:
            case ops.Concat(axis) if axis == value.type.rank - 1:
                numbers[value] = np.concatenate(parts)
            case ops.Slice(firsts, _, steps):
                numbers[value] = parts[0][firsts[-1] :: steps[-1]][: len(own)]
            case ops.Pad(before):
                kept = parts[0][: len(own) - before[-1]]
                numbers[value] = np.concatenate([own[: before[-1]], kept, own[before[-1] + len(kept) :]])
            case _:
                numbers[value] = parts[0]
                for part in parts[1:]:
                    while ((pair := np.stack([roots(parts[0]), roots(part)]))[0] != pair[1]).any():
                        np.minimum.at(parents, pair.max(axis=0), pair.min(axis=0))
    used = np.unique(roots(np.concatenate(list(numbers.values()))))
    return {value: np.searchsorted(used, roots(found)) for value, found in numbers.items()}
