"""Making graphs, and rewriting them in one linear sweep."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from numpy.typing import ArrayLike

from pocketgraph.schema.dims import Dim
from pocketgraph.schema.errors import located, quoted, require
from pocketgraph.schema.graph import Graph, Node, Value, constant, needed
from pocketgraph.schema.ops.base import Op
from pocketgraph.schema.types import DType, Quantization, TensorType


class Builder:
    """Appends nodes, inferring and checking their types:

    b = Builder()
    x = b.input("x", (1, 8))
    graph = b.graph(b(ops.RELU, b(ops.Linear(), x, b.constant(weight))))
    """

    def __init__(self) -> None:
        self.inputs: list[Value] = []
        self.nodes: list[Node] = []
        self.producers: dict[Value, Node] = {}
        self.name = ""
        """The source name that new nodes get. Without one they are named after their op."""

    def input(
        self, name: str, shape: Iterable[Dim], dtype: DType = DType.FLOAT32, quantization: Quantization | None = None
    ) -> Value:
        self.inputs.append(
            Value(name, TensorType(quantization.dtype if quantization else dtype, (*shape,), quantization))
        )
        return self.inputs[-1]

    def constant(self, elements: ArrayLike, quantization: Quantization | None = None, name: str = "") -> Value:
        return constant(elements, quantization, name)

    def __call__(self, op: Op, *inputs: Value, quantization: Quantization | None = None) -> Value:
        """Append a node of one output, stored with `quantization` if that is given.

        Without it, the output of an op that only moves data keeps its input's per-tensor quantization,
        and that of any other op is not quantized.
        """
        (output,) = self.apply(op, inputs, [quantization or op.inherited_quantization([v.type for v in inputs])])
        return output

    def apply(
        self, op: Op, inputs: Sequence[Value], quantizations: Sequence[Quantization | None] = ()
    ) -> tuple[Value, ...]:
        """Append a node of any number of outputs. Each is quantized exactly as `quantizations` says."""
        name = self.name or op.name
        with located(f"{op.name} {quoted(name)}"):
            types = op.output_types([value.type for value in inputs], quantizations)
        outputs = tuple(Value(name if len(types) == 1 else f"{name}:{i}", type) for i, type in enumerate(types))
        self.add(Node(op, tuple(inputs), outputs, name))
        return outputs

    def add(self, node: Node) -> None:
        """Append a node as it is."""
        self.nodes.append(node)
        self.producers.update(dict.fromkeys(node.outputs, node))

    def inline(self, graph: Graph, inputs: Sequence[Value]) -> tuple[Value, ...]:
        """Append a copy of `graph` that reads `inputs`, and return its outputs."""
        require(len(inputs) == len(graph.inputs), f"a graph of {len(graph.inputs)} inputs is given {len(inputs)}")
        new = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            with self.named(node.name):
                outputs = self.apply(
                    node.op, [new.get(v, v) for v in node.inputs], [v.quantization for v in node.outputs]
                )
            new.update(zip(node.outputs, outputs, strict=True))
        return tuple(new.get(value, value) for value in graph.outputs)

    @contextmanager
    def named(self, name: str) -> Iterator[None]:
        outer, self.name = self.name, name
        try:
            yield
        finally:
            self.name = outer

    def graph(self, *outputs: Value) -> Graph:
        return Graph(tuple(self.inputs), tuple(self.nodes), outputs)


class Rewriter(Builder):
    """The builder that a rule gets. It holds the new graph so far, and knows how often each value is read."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.inputs = list(graph.inputs)
        self._uses = Counter([*graph.outputs, *(value for node in graph.nodes for value in node.inputs)])
        self._unread: set[Node] = set()

    def uses(self, value: Value) -> int:
        """How many operands and graph outputs are `value`, counting those that the sweep has not reached."""
        return self._uses[value]

    def add(self, node: Node) -> None:
        super().add(node)
        self._unread.add(node)  # Its own reads count from when something reads it.

    def _count(self, values: Iterable[Value], change: int) -> None:
        pending = [(value, change) for value in values]
        while pending:
            value, change = pending.pop()
            self._uses[value] += change
            node = self.producers.get(value)
            if node is not None and any(self._uses[output] for output in node.outputs) == (node in self._unread):
                self._unread ^= {node}
                pending += [(operand, -1 if node in self._unread else 1) for operand in node.inputs]


Rule: TypeAlias = Callable[[Rewriter, Node], Value | Sequence[Value] | None]


def rewrite(graph: Graph, rule: Rule) -> Graph:
    """Offer each node to `rule`, in order, with its inputs already those of the new graph.

    The rule returns None to keep the node, or values of the same shapes and real types to stand for its outputs.
    New nodes take the old one's name. Nodes that a rewrite leaves unread are dropped. Values that are kept keep their
    identity, and if nothing changes, so does the graph. Subgraphs are not entered: see `Graph.transformed`.
    """
    b = Rewriter(graph)
    new: dict[Value, Value] = {}
    kept: list[Node] = []
    for node in graph.nodes:
        if any(value in new for value in node.inputs):
            node = Node(node.op, tuple(new.get(value, value) for value in node.inputs), node.outputs, node.name)
        b.name = node.name
        result = rule(b, node)
        if result is None:
            Builder.add(b, node)
            kept.append(node)
            continue
        for old, value in zip(node.outputs, [result] if isinstance(result, Value) else result, strict=True):
            new[old] = value
            b._count([value], b.uses(old))
        b._count(node.inputs, -1)
    if not new:
        return graph
    outputs = tuple(new.get(value, value) for value in graph.outputs)
    dead_before = [value for node in kept if node not in b._unread for value in node.outputs]
    return Graph(tuple(b.inputs), needed(b.nodes, [*outputs, *dead_before]), outputs)
