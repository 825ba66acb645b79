"""Making graphs, and rewriting them in one linear sweep. `folding.py` adds constant folding and size arithmetic."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from pocketgraph.schema import dims, limits, ops
from pocketgraph.schema.dims import Dim, Expr, Shape
from pocketgraph.schema.errors import Error, located, quoted, require
from pocketgraph.schema.graph import Graph, Node, Value, constant, needed
from pocketgraph.schema.op import Op
from pocketgraph.schema.types import DType, Quantization, TensorType

Operand: TypeAlias = Value | Dim | float
"""A number or a size takes the type of the tensor that it meets."""


class SizeInSubgraph(Error):
    """A size depends on data inside a branch or a loop. An importer may then try without the subgraph."""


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
        self.bound: dict[Value, Dim] = {}
        """The size that each count has been made."""
        self.depth = 0
        """How many branches and loops the new nodes lie in."""
        self._renamed: dict[Dim, Dim] = {}
        self._positions: dict[Value, Value] = {}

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
        (output,) = self.apply(op, inputs, [quantization or self.inherited_quantization(op, inputs)])
        return output

    def inherited_quantization(self, op: Op, inputs: Sequence[Value]) -> Quantization | None:
        return op.inherited_quantization([value.type for value in inputs])

    def apply(
        self, op: Op, inputs: Sequence[Value], quantizations: Sequence[Quantization | None] = ()
    ) -> tuple[Value, ...]:
        """Append a node of any number of outputs. Each is quantized exactly as `quantizations` says."""
        with located(f"{op.name} {quoted(self.name or op.name)}"):
            node = self.node_of(op, inputs, op.output_types([value.type for value in inputs], quantizations))
        self.add(node)
        return node.outputs

    def node_of(self, op: Op, inputs: Sequence[Value], types: Sequence[TensorType]) -> Node:
        """A named node with new outputs of these types. It is not appended."""
        name = self.name or op.name
        outputs = tuple(Value(name if len(types) == 1 else f"{name}:{i}", type) for i, type in enumerate(types))
        return Node(op, tuple(inputs), outputs, name)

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

    def subgraph(self, types: Iterable[TensorType], build: Callable[..., Sequence[Value]]) -> Graph:
        """The nodes that `build(*inputs)` adds, kept out of this graph. They may read its values: see `close`."""
        inputs = tuple(Value(f"input{i}", type) for i, type in enumerate(types))
        outer, self.nodes = self.nodes, []
        self.depth += 1
        try:
            outputs = tuple(map(self.widened, build(*inputs)))
            return Graph(inputs, needed(self.nodes, outputs), outputs)
        finally:
            self.nodes = outer
            self.depth -= 1

    def bind(self, count: Value, most: Dim | None = None) -> Dim:
        """An integer that the model computes, as a size from 0 to `most`, or else to `limits.DATA_SIZE`."""
        if known := self.known_sizes(count):
            return known[0]
        return self._new_size(count, most)

    def renamed(self, size: Dim) -> Dim:
        """A symbol that stands for `size`, and keeps later expressions short."""
        if size not in self._renamed:
            self._renamed[size] = self._new_size(self(ops.Size(size)), size)
        return self._renamed[size]

    def _new_size(self, count: Value, most: Dim | None) -> Dim:
        if count not in self.bound:
            if self.depth:
                raise SizeInSubgraph("a size cannot depend on data inside a branch or a loop; move it outside")
            is_limit, most = most is None, limits.DATA_SIZE.value if most is None else most
            taken = {symbol.name for value in self.inputs for symbol in dims.symbols(value.shape)}
            name = f"count{len(self.bound)}"
            while name in taken:
                name += "_"
            size = self.bound[count] = dims.symbol(name, 0, min(dims.bounds(most)[1], 1 << 61))
            if isinstance(size, Expr):
                self(ops.BindSize(size, most, is_limit), self.cast(self.reshape(count, ()), DType.INT64))
        return self.bound[count]

    def known_sizes(self, value: Value) -> Shape | None:
        """Its elements, if they are sizes already."""
        whole = value.is_constant and not (value.type.real.dtype.is_float and (value.real % 1).any())
        return tuple(map(int, value.real.ravel().tolist())) if whole else None

    def true_positions(self, mask: Value) -> Value:
        """Where a tensor is not 0, counted in row-major order. One mask gives one size, however often it is used."""
        if mask.is_constant:
            return constant(np.flatnonzero(mask.real).astype(np.int64))
        if mask not in self._positions or self.depth:
            flat = self.flatten(self.cast(self.widened(mask), DType.BOOL))
            positions, count = self.apply(ops.NonZero(), [flat])
            self._positions[mask] = self.slice(positions, 0, 0, self.bind(count, flat.shape[0]))
        return self._positions[mask]

    # Shorthands. None adds a node that would give back its input, and axes are never negative.

    def tensor(self, x: Operand, dtype: DType) -> Value:
        """A number, size or tensor as a tensor of `dtype`."""
        if isinstance(x, Value | Expr):
            return self.cast(self(ops.Size(x)) if isinstance(x, Expr) else x, dtype)
        with np.errstate(all="ignore"):
            return constant(np.asarray(x).astype(dtype.numpy))

    def scalar(self, x: Operand, like: Value) -> Value:
        """A number or size as a tensor that can meet `like` in an op. A tensor stays as it is."""
        return x if isinstance(x, Value) else self.tensor(x, like.type.real.dtype)

    def full(self, shape: Shape, x: Operand, like: Value) -> Value:
        return self.broadcast(self.scalar(x, like), shape)

    def shape_tensor(self, shape: Shape, dtype: DType = DType.INT64) -> Value:
        """Sizes as a vector."""
        if dims.is_static(shape):
            fits = all(dtype.range[0] <= size <= dtype.range[1] for size in shape)
            require(fits, f"the sizes {shape} do not fit in {dtype}")
            return constant(np.array(shape, dtype.numpy))
        return self.cast(self.concat([self.reshape(self(ops.Size(size)), (1,)) for size in shape], 0), dtype)

    def draw(self, kind: str, shape: Shape) -> Value:
        return self(ops.Random(ops.RandomKind(kind), shape))

    def cast(self, x: Value, dtype: DType) -> Value:
        return x if x.type.real.dtype is dtype else self(ops.Cast(dtype), x)

    def widened(self, x: Value) -> Value:
        """`x` stored as the numbers that it stands for."""
        return self(ops.Dequantize(), x) if x.is_narrow else x

    def quantized(self, x: Value, quantization: Quantization | None) -> Value:
        if quantization is None or x.quantization == quantization:
            return x
        return self(ops.Quantize(), x, quantization=quantization)

    def unary(self, kind: str, x: Value) -> Value:
        return self(ops.Unary(ops.UnaryKind(kind)), x)

    def binary(self, kind: str, a: Value, b: Operand) -> Value:
        return self(ops.Binary(ops.BinaryKind(kind)), a, self.scalar(b, a))

    def compare(self, kind: str, a: Value, b: Operand) -> Value:
        return self(ops.Compare(ops.CompareKind(kind)), a, self.scalar(b, a))

    def plus(self, a: Value, b: Operand | None) -> Value:
        return a if b is None or b == 0 else self.binary("add", a, b)

    def times(self, a: Value, b: Operand | None) -> Value:
        return a if b is None or b == 1 else self.binary("mul", a, b)

    def where(self, condition: Value, a: Value, b: Operand) -> Value:
        return self(ops.Where(), condition, a, self.scalar(b, a))

    def reduce(self, kind: str, x: Value, axes: Iterable[int], keep_dims: bool = True) -> Value:
        ordered = tuple(sorted(axes))
        return self(ops.Reduce(ops.ReduceKind(kind), ordered, keep_dims), x) if ordered else x

    def reshape(self, x: Value, shape: Iterable[Dim]) -> Value:
        op = ops.Reshape.to(tuple(shape), source=x.shape)
        return x if op.shape == x.shape else self(op, x)

    def flatten(self, x: Value) -> Value:
        return self.reshape(x, (dims.product(x.shape),))

    def unsqueeze(self, x: Value, axis: int) -> Value:
        return self.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))

    def along(self, vector: Value, axis: int, rank: int) -> Value:
        """A vector shaped to broadcast along one axis of a tensor of `rank`."""
        return self.reshape(vector, (dims.product(vector.shape),) + (1,) * (rank - axis - 1))

    def broadcast(self, x: Value, shape: Shape) -> Value:
        return x if shape == x.shape else self(ops.Broadcast(shape), x)

    def transpose(self, x: Value, order: Iterable[int]) -> Value:
        op = ops.Transpose(tuple(order))
        return x if op.permutation == tuple(range(x.type.rank)) else self(op, x)

    def move_axis(self, x: Value, source: int, target: int) -> Value:
        order = [axis for axis in range(x.type.rank) if axis != source]
        return self.transpose(x, (*order[:target], source, *order[target:]))

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        return parts[0] if len(parts) == 1 else self(ops.Concat(axis), *parts)

    def slice(self, x: Value, axis: int, start: Dim, length: Dim, step: int = 1) -> Value:
        if (start, length, step) == (0, x.shape[axis], 1):
            return x
        return self(ops.Slice.along(x.shape, axis, start, length, step), x)

    def pad(self, x: Value, axis: int, before: Dim, after: Dim, value: float = 0.0) -> Value:
        first, last = (tuple(n if i == axis else 0 for i in range(x.type.rank)) for n in (before, after))
        return x if before == after == 0 else self(ops.Pad(first, last, value=value), x)

    def pick(self, x: Value, axis: int, index: Dim) -> Value:
        """One position of an axis, without that axis."""
        return self.reshape(self.slice(x, axis, index, 1), x.shape[:axis] + x.shape[axis + 1 :])

    def flip(self, x: Value, axis: int) -> Value:
        return self.slice(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def captures(*graphs: Graph) -> tuple[Value, ...]:
    """What open subgraphs read from outside."""
    return tuple(
        dict.fromkeys(
            value
            for graph in graphs
            for value in (*(value for node in graph.nodes for value in node.inputs), *graph.outputs)
            if not (value.is_constant or value in graph.producers or value in graph.inputs)
        )
    )


def close(graph: Graph, captured: Sequence[Value], *, returned: bool = False) -> Graph:
    """A copy of an open subgraph that takes `captured` as further inputs, and gives them back if `returned`."""
    b, inputs = Builder(), (*graph.inputs, *captured)
    b.inputs = [Value(f"input{i}", value.type) for i, value in enumerate(inputs)]
    outputs = (*graph.outputs, *captured) if returned else graph.outputs
    return b.graph(*b.inline(Graph(inputs, graph.nodes, outputs), b.inputs))


def axis_of(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is not in a tensor of {rank} axes")
    return axis % rank


def axes_of(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    found = tuple(axis_of(axis, rank) for axis in axes)
    require(len(set(found)) == len(found), "an axis is named twice")
    return found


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
