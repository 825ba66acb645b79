"""The builder that converters get. It folds constants and shape arithmetic as nodes are added."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import numpy as np

from pocketgraph.converter.formats.onnx.reader import sizes
from pocketgraph.schema import dims, limits, ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.dims import Dim, Expr, Shape
from pocketgraph.schema.errors import Error, quoted, require
from pocketgraph.schema.evaluate import evaluate
from pocketgraph.schema.graph import Graph, Node, Value, constant, needed
from pocketgraph.schema.types import Array, DType, Quantization, TensorType

Operand: TypeAlias = Value | float
_FOLD_ELEMENTS = 1 << 18
"""A result that is larger than this and than its inputs stays a node."""
_FOLD_BUDGET, _FOLDS_PER_WEIGHT = 1 << 25, 8
"""All results together hold at most this many elements, and so many times those of the file's own constants."""
_LAYERS = ops.Conv, ops.ConvTranspose, ops.MaxPool, ops.AveragePool, ops.Lstm, ops.Gru, ops.ControlFlow
_REARRANGING = ops.Reshape, ops.Transpose, ops.Broadcast, ops.Concat, ops.Slice, ops.Gather, ops.GatherElements
"""Their outputs hold their inputs' elements and no others."""


class FoldingBuilder(Builder):
    """A tensor that is float to ONNX may be a float16 constant or a quantized value here: see `real`."""

    def __init__(self) -> None:
        super().__init__()
        self.opset = 0
        self.wanted: tuple[bool, ...] = ()
        """For each output that the source node declares, whether anything reads it."""
        self.four_bit: set[Value] = set()
        """The constants that are int4 or uint4 in the source, and take a byte each here."""
        self.weights: dict[tuple[Value, Quantization], Value] = {}
        """Constants that were given a quantization, so that one that is dequantized twice is stored once."""
        self.resized: set[tuple[int, int, Dim]] = set()
        """Each fixed size of an input that the user replaced: its axis, the source's size and the new one."""
        self._known: dict[Value, Array] = {}
        self._budget = _FOLD_BUDGET
        self._folded: dict[tuple[object, ...], tuple[Value, ...]] = {}

    def __call__(self, op: ops.Op, *inputs: Value, quantization: Quantization | None = None) -> Value:
        if quantization is None and isinstance(op, (*_REARRANGING, ops.MaxPool)):
            quantization = op.inherited_quantization([value.type for value in inputs])
        return self.apply(op, inputs, [quantization])[0]

    def apply(
        self, op: ops.Op, inputs: Sequence[Value], quantizations: Sequence[Quantization | None] = ()
    ) -> tuple[Value, ...]:
        types = op.output_types([value.type for value in inputs], quantizations)
        for type in types:
            limits.RANK.check(type.rank, "its output")
        node = Node(op, tuple(inputs), tuple(Value(self.name, type) for type in types), self.name)
        if _can_fold(node):
            key = op, node.inputs, *quantizations  # A weight that two layers share stays one constant.
            if key not in self._folded and self._affords(node):
                self._folded[key] = self._fold(node)
            if key in self._folded:
                return self._folded[key]
        if (known := self._propagate(node)) is not None:
            if (fixed := sizes.lower(known, node.output.dtype)) is not None:
                return (constant(fixed),)
            self._known[node.output] = known
        self.add(node)
        return node.outputs

    def stored(self, elements: Array, name: str) -> Value:
        """A constant that the file holds."""
        self._budget += _FOLDS_PER_WEIGHT * elements.size
        return constant(elements, name=name)

    def _affords(self, node: Node) -> bool:
        """Without a budget, a few dozen nodes that each double a constant would fill the memory."""
        cost = sum(value.type.size for value in node.outputs if not _is_small(value))
        if affordable := cost <= self._budget:
            self._budget -= cost
        return affordable

    def _fold(self, node: Node) -> tuple[Value, ...]:
        if (kept := _with_moved_scales(node)) is not None:
            return (kept,)
        results = evaluate(node, [value.elements for value in node.inputs])
        name = node.inputs[0].name if node.inputs else ""
        moved = node.inputs[node.op.moved_inputs] if isinstance(node.op, _REARRANGING) else ()
        if moved and all(value.dtype is DType.FLOAT16 for value in moved):
            return (constant(results[0].astype(np.float16), name=name),)
        outputs = tuple(constant(x, v.quantization, name) for x, v in zip(results, node.outputs, strict=True))
        if moved and self.four_bit.issuperset(moved):
            self.four_bit.update(outputs)
        return outputs

    def _propagate(self, node: Node) -> Array | None:
        if not all(value.is_constant or value in self._known for value in node.inputs):
            return None
        if not all(_is_small(value) for value in node.inputs + node.outputs):
            return None
        inputs = [self.elements(value) for value in node.inputs]
        known = [array for array in inputs if array is not None]
        return sizes.propagate(node.op, known) if len(known) == len(inputs) else None

    # What is known before the model runs.

    def elements(self, value: Value) -> Array | None:
        """A small tensor's `sizes.Element`s, if they are known."""
        return sizes.lift(value.real) if value.is_constant and _is_small(value) else self._known.get(value)

    def array(self, value: Value, role: str) -> Array:
        if not value.is_constant:
            way = "fix the sizes with --input-shape" if value in self._known else "export it as a constant"
            raise Error(f"its {role} ({quoted(value.name)}) is known only at run time; {way}")
        return value.real

    def number(self, value: Value, role: str) -> float:
        require(dims.product(value.shape) == 1, f"its {role} must be one number")
        number: float = self.array(value, role).item()
        return number

    def ints(self, value: Value, role: str) -> tuple[int, ...]:
        require(value.dtype.is_integer, f"its {role} must be integers, not {value.dtype}")
        return tuple(self.array(value, role).ravel().tolist())

    def dims(self, value: Value, role: str) -> Shape:
        if value.is_constant:
            return self.ints(value, role)
        known = self._known.get(value)
        if known is None or not all(isinstance(element, int | Expr) for element in known.flat):
            way = "if it follows from the inputs' sizes, fix those with --input-shape; else export it as a constant"
            raise Error(f"its {role} ({quoted(value.name)}) decides a size, which cannot depend on data; {way}")
        return tuple(known.flat)

    def dim(self, value: Value, role: str) -> Dim:
        found = self.dims(value, role)
        require(len(found) == 1, f"its {role} must be one number")
        return found[0]

    def sizes(self, shape: Shape) -> Value:
        """The inverse of `dims`."""
        if dims.is_static(shape):
            return constant(np.array(shape, np.int64))
        return self(ops.Concat(0), *(self.reshape(self(ops.Size(size)), (1,)) for size in shape))

    # Shorthands.

    def scalar(self, number: Operand, like: Value) -> Value:
        if isinstance(number, Value):
            return number
        with np.errstate(all="ignore"):
            return constant(np.asarray(number).astype(like.type.real.dtype.numpy))

    def full(self, shape: Shape, number: float, like: Value) -> Value:
        return self.broadcast(self.scalar(number, like), shape)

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

    def cast(self, x: Value, dtype: DType) -> Value:
        return x if x.type.real.dtype is dtype else self(ops.Cast(dtype), x)

    def real(self, x: Value) -> Value:
        """`x` stored as the numbers that it stands for."""
        return x if x.type.real == x.type else self(ops.Dequantize(), x)

    def reshape(self, x: Value, shape: Iterable[Dim]) -> Value:
        op = ops.Reshape.to(tuple(shape), source=x.shape)
        return x if op.shape == x.shape else self(op, x)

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

    def pick(self, x: Value, axis: int, index: Dim) -> Value:
        """One position of an axis, without that axis."""
        return self.reshape(self.slice(x, axis, index, 1), x.shape[:axis] + x.shape[axis + 1 :])

    def flip(self, x: Value, axis: int) -> Value:
        return self.slice(x, axis, x.shape[axis] - 1, x.shape[axis], -1)

    # Subgraphs.

    def subgraph(self, types: Iterable[TensorType], build: Callable[..., Sequence[Value]]) -> Graph:
        """The nodes that `build(*inputs)` adds, kept out of this graph. They may read its values: see `close`."""
        inputs = tuple(Value(f"input{i}", type) for i, type in enumerate(types))
        outer, self.nodes = self.nodes, []
        try:
            outputs = tuple(map(self.real, build(*inputs)))
            return Graph(inputs, needed(self.nodes, outputs), outputs)
        finally:
            self.nodes = outer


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


def _is_small(value: Value) -> bool:
    return dims.is_static(value.shape) and value.type.size <= sizes.MAX_ELEMENTS


def _can_fold(node: Node) -> bool:
    if not all(value.is_constant for value in node.inputs) or node.op.sizes or isinstance(node.op, _LAYERS):
        return False
    most = max(_FOLD_ELEMENTS, sum(value.type.size for value in node.inputs))
    return all(dims.product(size or 1 for size in value.shape) <= most for value in node.outputs)


def _with_moved_scales(node: Node) -> Value | None:
    """A transposed or reshaped weight that keeps its scales by channel or by block, where they can follow."""
    if not isinstance(node.op, ops.Transpose | ops.Reshape) or (old := node.inputs[0].quantization) is None:
        return None
    (weight,), shape = node.inputs, node.output.shape
    scales, zero_points, axis = old.scales, old.zero_points, old.axis
    if axis is not None and isinstance(node.op, ops.Transpose):
        axis = node.op.permutation.index(axis)
        if old.block_size:
            scales, zero_points = node.op.compute(scales), node.op.compute(zero_points)
    elif axis is not None:
        place = dims.product(weight.shape[:axis]), weight.shape[axis]
        axis = next((i for i, size in enumerate(shape) if (dims.product(shape[:i]), size) == place), None)
        if axis is None or old.block_size:
            return None
    moved = Quantization(old.dtype, scales, zero_points, axis, old.block_size)
    return constant(node.op.compute(weight.elements), moved, weight.name)
