"""The builder that the formats use. It folds constants and size arithmetic as nodes arrive."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from pocketgraph.schema import dims, limits, ops, storage
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.dims import Dim, Shape
from pocketgraph.schema.errors import Error, quoted, require
from pocketgraph.schema.evaluate import folded
from pocketgraph.schema.graph import Node, Value, constant
from pocketgraph.schema.sizes import KnownElements, is_small
from pocketgraph.schema.types import Array, DType, Quantization, Rounding

_FREE_ELEMENTS = 1 << 18
"""A result that is larger than this and than its inputs stays a node."""
_FOLDS_PER_WEIGHT = 8


@dataclass
class Folding:
    """How much to fold, and what has been worked out. The builders of one file's graphs share it."""

    largest: float = math.inf
    """The most elements in a result. A reader that leaves weights to the passes sets it low."""
    growth: float = math.inf
    """The most bytes by which a result may be larger than its inputs. A writer that keeps files small sets it."""
    rounding: Rounding = Rounding.FLOAT32
    known: KnownElements = field(default_factory=KnownElements)
    budget: int = 1 << 25
    """How many more elements all results may hold. Else a few dozen nodes that each double one would fill memory."""
    results: dict[object, tuple[Value, ...]] = field(default_factory=dict)
    """By op and inputs, so that a weight that two layers share stays one constant."""

    def admit(self, value: Value) -> Value:
        """Raise the budget for a constant that the source holds, as a model's folds grow with its weights."""
        self.budget += _FOLDS_PER_WEIGHT * value.type.size
        return value

    def wants(self, node: Node) -> bool:
        """Layers are left alone even on constants, as their work is not bounded by their sizes."""
        op, inputs, outputs = node.op, node.inputs, node.outputs
        if not all(value.is_constant for value in inputs) or op.sizes or op.subgraphs or not op.folds:
            return False
        if isinstance(op, ops.Windowed | ops.ConvTranspose | ops.Recurrent):
            return False
        most = min(max(_FREE_ELEMENTS, sum(value.type.size for value in inputs)), self.largest)
        if any(math.prod(size or 1 for size in value.type.static_shape) > most for value in outputs):
            return False
        return sum(value.type.nbytes for value in outputs) - sum(value.type.nbytes for value in inputs) <= self.growth

    def spend(self, outputs: Sequence[Value]) -> bool:
        cost = sum(value.type.size for value in outputs if not is_small(value))
        if affordable := cost <= self.budget:
            self.budget -= cost
        return affordable


class FoldingBuilder(Builder):
    """A node on constants gives constants, and so does size arithmetic in which no symbol is left.

    An error does not name our op, as the caller knows the source's. A writer overrides `append`, and so can say one op
    in terms of others with all the shorthands of a builder.
    """

    def __init__(self, folding: Folding | None = None) -> None:
        super().__init__()
        self.folding = folding or Folding()

    def __call__(self, op: ops.Op, *inputs: Value, quantization: Quantization | None = None) -> Value:
        """A float16 or quantized constant that is only rearranged stays as small, with its scales on their axis."""
        if quantization is None and op.rearranges and all(value.is_constant for value in inputs):
            narrow = all(value.is_narrow for value in inputs[op.moved_inputs])
            if narrow and (kept := self._rearranged(self._node(op, inputs, ()))):
                return kept
        return super().__call__(op, *inputs, quantization=quantization)

    def apply(
        self, op: ops.Op, inputs: Sequence[Value], quantizations: Sequence[Quantization | None] = ()
    ) -> tuple[Value, ...]:
        node, folding = self._node(op, inputs, quantizations), self.folding
        if folding.wants(node):
            key = op, node.inputs, *(value.quantization for value in node.outputs)
            if key not in folding.results and folding.spend(node.outputs):
                folding.results[key] = folded(node, folding.rounding)
            if key in folding.results:
                return folding.results[key]
        if (elements := folding.known.learn(node)) is not None:
            return (constant(elements, name=self.name),)
        return self.append(node)

    def append(self, node: Node) -> tuple[Value, ...]:
        """Take a node that was not folded, and give the values that stand for its outputs."""
        self.add(node)
        return node.outputs

    def _node(self, op: ops.Op, inputs: Sequence[Value], quantizations: Sequence[Quantization | None]) -> Node:
        types = op.output_types([value.type for value in inputs], quantizations)
        for type in types:
            limits.RANK.check(type.rank, "its output")
        return self.node_of(op, inputs, types)

    def _rearranged(self, node: Node) -> Value | None:
        op, folding, moved = node.op, self.folding, node.inputs[node.op.moved_inputs]
        key, stored = (op, node.inputs), Value("", moved[0].type.with_shape(node.output.shape))
        if key not in folding.results and folding.wants(Node(op, node.inputs, (stored,), node.name)):
            kept = storage.rearranged(op, moved[0])
            if kept is None and all(value.dtype is DType.FLOAT16 for value in moved):
                (wide,) = folded(node)
                kept = constant(wide.elements.astype(np.float16), name=wide.name)
            if kept is not None and folding.spend([kept]):
                folding.results[key] = (kept,)
        return folding.results[key][0] if key in folding.results else None

    # What is known before the model runs. `role` names the input in an error, as in "its axes".

    def elements(self, value: Value) -> Array | None:
        """A small tensor's `sizes.Element`s, if they are known."""
        return self.folding.known.of(value)

    def array(self, value: Value, role: str) -> Array:
        if not value.is_constant:
            known = self.elements(value)
            from_sizes = known is not None and self.folding.known.are_sizes(known.flat)
            way = "fix the sizes with --input-shape" if from_sizes else "export it as a constant"
            raise Error(f"its {role} ({quoted(value.name)}) is known only at run time; {way}")
        return value.real

    def number(self, value: Value, role: str) -> float:
        require(dims.product(value.shape) == 1, f"its {role} must be one number")
        number: float = self.array(value, role).item()
        return number

    def ints(self, value: Value, role: str) -> tuple[int, ...]:
        require(value.type.real.dtype.is_integer, f"its {role} must be integers, not {value.type.real.dtype}")
        return tuple(self.array(value, role).ravel().tolist())

    def sizes_in(self, value: Value, role: str) -> Shape:
        """The inverse of `shape_tensor`. An element that only the running model knows becomes a size from data."""
        require(value.type.real.dtype.is_integer or not value.is_constant, f"its {role} must be integers")
        if (known := self.known_sizes(value)) is not None:
            return known
        fixed = dims.is_static(value.shape) and is_small(value)
        require(fixed, f"its {role} ({quoted(value.name)}) has no fixed length; export it as a constant")
        match self.producers.get(value):
            case Node(ops.Concat(), parts) if value.type.rank == 1:
                return tuple(size for part in parts for size in self.sizes_in(part, role))
            case Node(ops.Reshape() | ops.Cast(DType.INT64), (source,)) if source.dtype.is_integer:
                return self.sizes_in(source, role)
        flat, count = self.reshape(value, (-1,)), value.type.size
        sizes = (self.bind(value),) if count == 1 else tuple(self.bind(self.pick(flat, 0, i)) for i in range(count))
        self.folding.known.state(value, sizes)
        return sizes

    def known_sizes(self, value: Value) -> Shape | None:
        if value.is_constant:
            return super().known_sizes(value)
        known = self.elements(value)
        return tuple(known.flat) if known is not None and self.folding.known.are_sizes(known.flat) else None

    def size_in(self, value: Value, role: str) -> Dim:
        found = self.sizes_in(value, role)
        require(len(found) == 1, f"its {role} must be one number")
        return found[0]
