"""A graph whose sizes depend on data, cut into stretches. All sizes of one are known once those before it have run."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from pocketgraph.schema import dims, ops
from pocketgraph.schema.dims import Symbol
from pocketgraph.schema.errors import located
from pocketgraph.schema.graph import Graph, Node, Value, has_op
from pocketgraph.schema.types import Array


@dataclass(frozen=True, eq=False)
class Stretch:
    graph: Graph
    """Its outputs are what later stretches read, the counts among them."""
    binders: tuple[Node[ops.BindSize], ...]
    symbols: tuple[str, ...]
    """Those that `graph` depends on."""


def _grouped(graph: Graph) -> list[list[Node]]:
    """As few groups as can be, each in running order. The nodes that bind sizes come last in theirs."""
    found: defaultdict[int, list[Node]] = defaultdict(list)
    ready: dict[Value | Symbol, int] = {}
    for node in graph.nodes:
        needs: list[Value | Symbol] = [*node.inputs, *node.symbols]
        index = max((ready.get(need, 0) for need in needs), default=0)
        ready.update(dict.fromkeys(node.outputs, index))
        if node.op.binds is not None:
            ready[node.op.binds] = index + 1
        found[index].append(node)
    return [sorted(found[index], key=lambda node: node.op.binds is not None) for index in sorted(found)]


def in_stretches(graph: Graph) -> Graph:
    """The same graph, with its nodes in the order of their stretches."""
    if not graph.binders:
        return graph
    return Graph(graph.inputs, tuple(node for nodes in _grouped(graph) for node in nodes), graph.outputs)


def stretches(graph: Graph) -> list[Stretch]:
    found = []
    for nodes in _grouped(graph):
        part = graph.extract(node for node in nodes if node.op.binds is None)
        symbols = dims.symbols(size for value in part.inputs for size in value.shape)
        names = sorted(symbol.name for symbol in symbols.union(*(node.symbols for node in part.nodes)))
        binders = tuple(node for node in nodes if has_op(node, ops.BindSize) and node.op.binds)
        found.append(Stretch(part, binders, tuple(names)))
    return found


def run_stretches(
    graph: Graph,
    parts: Sequence[Stretch],
    inputs: Sequence[Array],
    sizes: Mapping[str, int],
    run: Callable[[Stretch, dict[str, int], list[Array]], Sequence[Array]],
) -> list[Array]:
    """The graph's outputs. `sizes` are those of its inputs, and `run` gets each stretch with its own."""
    live, known = dict(zip(graph.inputs, inputs, strict=True)), dict(sizes)

    def array(value: Value) -> Array:
        return value.elements if value.is_constant else live[value]

    for part in parts:
        results = run(part, {name: known[name] for name in part.symbols}, [*map(array, part.graph.inputs)])
        live.update(zip(part.graph.outputs, results, strict=True))
        for node in part.binders:
            with located(str(node)):
                known[str(node.op.size)] = node.op.substituted(known).checked(int(array(node.inputs[0])))
    return [*map(array, graph.outputs)]
