"""Which tensors have a range that follows a free size, so that samples of one size say nothing of another.

Each tensor gets an exponent for each free size, as in dimensional analysis. The size of an axis, a position on it and
a sum along it have 1. A product adds exponents and a quotient subtracts them, so a sum that is divided by its count has
0 again, and can be calibrated. NaN stands for an unknown exponent, which only a norm or a softmax clears.
"""

import math
from collections.abc import Iterable

import numpy as np

from pocketgraph.converter.quantize.layers import activations
from pocketgraph.schema import dims, ops
from pocketgraph.schema.dims import Dim
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.ops import BinaryKind, ReduceKind, UnaryKind
from pocketgraph.schema.specialize import free_sizes
from pocketgraph.schema.types import Array, DType

_POWERS = {
    **dict.fromkeys((UnaryKind.ABS, UnaryKind.NEG, UnaryKind.SILU, UnaryKind.GELU, UnaryKind.HARD_SWISH), 1.0),
    **dict.fromkeys((UnaryKind.FLOOR, UnaryKind.CEIL, UnaryKind.ROUND, UnaryKind.TRUNC), 1.0),
    UnaryKind.SQRT: 0.5,
    UnaryKind.RSQRT: -0.5,
    UnaryKind.RECIPROCAL: -1.0,
}
"""The functions whose range is a power of their input's."""


def size_dependent(graph: Graph) -> set[Value]:
    """The float tensors that cannot be given a scale."""
    exponents, positional = _Exponents(graph), set[Value]()
    for node in graph.nodes:  # Positions divided by their count have the exponent 0, but only approach their bound.
        sources = [value for value in node.inputs if not value.is_constant]
        counts = isinstance(node.op, ops.Size | ops.Arange) and node.op.sizes
        if counts or (sources and positional.issuperset(sources)):
            positional.update(node.outputs)
    return {value for value in activations(graph.producers) if value in positional or exponents.of(value).any()}


class _Exponents:
    def __init__(self, graph: Graph) -> None:
        self._names = np.array([symbol.name for symbol in free_sizes(graph.inputs)], str)
        self._zero = np.zeros(len(self._names))
        self._unknown = self._zero + math.nan
        self._found: dict[Value, Array] = {}
        self._follow(graph)

    def of(self, value: Value) -> Array:
        return self._found.get(value, self._zero)

    def _follow(self, graph: Graph) -> None:
        for node in graph.nodes:
            for subgraph in node.op.subgraphs:
                self._follow(subgraph)
            found = self._of_node(node)
            if found.any() and all(map(math.isfinite, node.op.output_bounds)):
                found = self._unknown
            self._found.update((value, found) for value in node.outputs if value.dtype is not DType.BOOL)
            if isinstance(node.op, ops.ArgReduce | ops.TopK):
                self._found[node.outputs[-1]] = self._of_size(node.inputs[0].shape[node.op.axis])

    def _of_node(self, node: Node) -> Array:
        op, inputs = node.op, [self.of(value) for value in node.inputs]
        shape = node.inputs[0].shape if node.inputs else ()
        match op:
            case ops.Size(size) | ops.Arange(size):
                return self._of_size(size)
            case ops.Reduce(ReduceKind.SUM, axes):
                return np.asarray(inputs[0] + self._of_size(dims.product(shape[axis] for axis in axes)))
            case ops.Reduce(ReduceKind.PROD, axes):
                return self._unknown_if([inputs[0], *(self._of_size(shape[axis]) for axis in axes)])
            case ops.Cumsum(axis):
                return np.asarray(inputs[0] + self._of_size(shape[axis]))
            case ops.Rfft():
                return np.asarray(inputs[0] + self._of_size(shape[-1]))
            case ops.Softmax(axis):
                return -self._of_size(shape[axis])
            case ops.LogSoftmax(axis):
                return self._unknown_if([inputs[0], self._of_size(shape[axis])])
            case ops.Norm():
                return self._joined([self._zero, *inputs[1:]])
            case ops.Attention():
                return inputs[2]
            case ops.Matmul() | ops.Weighted():
                depth = shape[-1] if isinstance(op, ops.Matmul) else dims.product(node.inputs[1].shape[1:])
                return self._joined([inputs[0] + inputs[1] + self._of_size(depth), *inputs[2:]])
            case ops.ScatterElements() | ops.ScatterNd():
                count = 1 if op.combine is ops.Combine.REPLACE else dims.product(node.inputs[1].shape)
                return self._joined([inputs[0], inputs[2] + self._of_size(count)])
            case ops.Binary(BinaryKind.MUL):
                return np.asarray(inputs[0] + inputs[1])
            case ops.Binary(BinaryKind.DIV | BinaryKind.FLOOR_DIV | BinaryKind.TRUNC_DIV):
                return np.asarray(inputs[0] - inputs[1])
            case ops.Binary(BinaryKind.POW) if node.inputs[1].is_constant and node.inputs[1].type.size == 1:
                return np.asarray(inputs[0] * node.inputs[1].real.item())
            case ops.Unary(kind) if kind in _POWERS:
                return inputs[0] * _POWERS[kind]
            case ops.Binary(BinaryKind.ADD | BinaryKind.SUB) | ops.Clamp() | ops.LeakyRelu() | ops.Conversion():
                return self._joined(inputs)
        if op.reads_part and node.inputs[0].is_constant:  # Other sizes reach other rows of a table of positions.
            return self._unknown_if([*inputs, *map(self._of_size, op.sizes)])
        if op.selects or op.linear:
            return self._joined(inputs[op.moved_inputs] or inputs)
        inner = (self.of(value) for subgraph in op.subgraphs for value in subgraph.outputs)
        return self._unknown_if([*inputs, *inner])

    def _of_size(self, size: Dim) -> Array:
        if not isinstance(size, dims.Expr):
            return self._zero
        return np.asarray(np.max([sum(map(self._of_atom, atoms), self._zero) for atoms, _ in size.terms], axis=0))

    def _of_atom(self, atom: dims.Atom) -> Array:
        match atom:
            case dims.Symbol(name):
                return np.asarray(self._names == name, float)
            case dims.Quotient(numerator, denominator):
                return np.asarray(self._of_size(numerator) - self._of_size(denominator))
            case dims.Minimum(first, second):
                return self._joined([self._of_size(first), self._of_size(second)])

    def _joined(self, parts: list[Array]) -> Array:
        """Of a sum or a concatenation: the part that grows fastest rules, unless another shrinks."""
        most, least = np.max(parts, axis=0), np.min(parts, axis=0)
        return np.where((least < 0) & (least != most), math.nan, most)

    def _unknown_if(self, causes: Iterable[Array]) -> Array:
        return self._unknown if any(cause.any() for cause in causes) else self._zero
