"""Writing nodes as MIL ops.

Core ML's spatial ops take channels first, and ours channels last. So a transpose writes nothing at first: it is noted
with the tensor, carried through the ops that work in any order, and written only where one needs the true order.
A quantized tensor is held as the floats that it stands for, rounded by a `quantize` and a `dequantize`.
"""

import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from pocketgraph.converter.formats.common import Unsupported
from pocketgraph.converter.formats.coreml.mil import BYTES, Inexpressible, Var, constant, mil
from pocketgraph.converter.formats.coreml.rank import MOST_AXES, in_fewer_axes
from pocketgraph.converter.formats.size_writer import SizeWriter
from pocketgraph.converter.passes.axes import is_identity
from pocketgraph.schema import dims, ops
from pocketgraph.schema.decomposition import take_apart
from pocketgraph.schema.dims import Dim, Shape
from pocketgraph.schema.folding import Folding, FoldingBuilder
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.ops import BinaryKind, Order
from pocketgraph.schema.ops.base import inverse, permuted
from pocketgraph.schema.types import TensorType

Writer = TypeVar("Writer", bound=Callable[..., Any])

WRITERS: dict[type[ops.Op], Callable[..., Any]] = {}
"""`writer(emitter, op, *inputs)` gives a `Var` for each output, or a `Value` that it has made from other ops."""

_FOLD_GROWTH = 1 << 12
"""In bytes. It keeps narrow weights narrow."""


def writes(*kinds: type[ops.Op]) -> Callable[[Writer], Writer]:
    def register(writer: Writer) -> Writer:
        WRITERS.update(dict.fromkeys(kinds, writer))
        return writer

    return register


@dataclass(frozen=True)
class _Held:
    var: Var
    """For a tensor of more than five axes, its elements in any shape."""
    order: Order = ()
    """The transpose that is still to be applied to `var`, if any."""


class Emitter(FoldingBuilder):
    """A builder that writes each node as it is added, so that a writer can say its op in terms of others."""

    def __init__(self, inputs: Iterable[tuple[Var, Shape]], float16_nodes: Collection[Node]) -> None:
        super().__init__(Folding(growth=_FOLD_GROWTH, budget=sys.maxsize))
        self.mb = mil().Builder
        self.unsupported = Unsupported()
        self.size: SizeWriter[Var] = SizeWriter(inputs, np.int32, self._axis_size, self._combined_sizes)
        """Gives a size as an int32 scalar."""
        self.node: Node | None = None
        """The node of the model that is being written. Nodes that are added meanwhile are parts of it."""
        self.float16_ops: set[Any] = set()
        """Everything is written in float32. These are the ops that coremltools is then to halve."""
        self._float16_nodes = float16_nodes
        self._held: dict[Value, _Held] = {}
        self._made: dict[tuple[object, bool], Var] = {}
        """Constants and transposes, written on first use, and apart for each precision."""

    def write(self, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        """A graph of the model. An op that cannot be written is noted, so that the walk finds every one."""
        new, outer = dict(zip(graph.inputs, inputs, strict=True)), self.node
        for node in graph.nodes:
            with self._writing(node):
                try:
                    quantizations = [value.quantization for value in node.outputs]
                    results = self.apply(node.op, [new.get(x, x) for x in node.inputs], quantizations)
                    for value, result in zip(node.outputs, results, strict=True):
                        new[value] = result if isinstance(node.op, ops.Transpose) else self.stored(result, value.type)
                except (Inexpressible, ValueError) as error:
                    form = error if isinstance(error, Inexpressible) else "in a form that coremltools does not take"
                    self.unsupported.add(f"{node.op.name} {form}".strip(), node.name)
                    new.update({value: self._stand_in(value) for value in node.outputs})
        self.node = outer
        return [new.get(value, value) for value in graph.outputs]

    def block(self, graph: Graph, given: Sequence[Var]) -> tuple[Var, ...]:
        """The body of a branch or loop. It must make its own outputs, and what it makes cannot be seen outside."""
        outer = dict(self._made), dict(self.size.written)
        inputs = [self.hold(var, value.type) for var, value in zip(given, graph.inputs, strict=True)]
        outputs = tuple(self.mb.identity(x=self.var(x)) for x in self.write(graph, inputs))
        self._made, self.size.written = outer
        return outputs

    def hold(self, var: Var, type: TensorType, order: Order = ()) -> Value:
        """A value of this type, which is `var` transposed by `order`."""
        value = Value("", type)
        self._held[value] = _Held(var, order)
        return value

    def stored(self, x: Value, type: TensorType) -> Value:
        """`x` rounded to the steps of `type`, if it has any."""
        if x.is_constant and x.type == type:
            return x
        held = self._find(x)
        var, found = held.var, type.quantization
        if found is not None and not found.per_tensor:
            raise Inexpressible("with a scale for each channel of its result")
        if found is not None and found.dtype in BYTES:
            scaling = {"scale": found.scale, "zero_point": found.dtype.numpy.type(found.zero_point)}
            steps = self.mb.quantize(input=var, output_dtype=str(found.dtype), **scaling)
            var = self.mb.dequantize(input=steps, **scaling)
        elif found is not None:  # Core ML's own op gives only bytes.
            low, high = (float(end - found.zero_point) for end in found.dtype.range)
            steps = self.mb.clip(x=self.mb.round(x=self.mb.mul(x=var, y=1 / found.scale)), alpha=low, beta=high)
            var = self.mb.mul(x=steps, y=found.scale)
        return self.hold(var, type, held.order)

    def var(self, x: Value, order: Order = ()) -> Var:
        """`x`, or its transpose by `order`, as a tensor of the program."""
        if x.type.rank > MOST_AXES:
            raise Inexpressible("on more than five axes")
        held = self._find(self.transpose(x, order) if order else x)
        if is_identity(held.order):
            return held.var
        return self._once(held, lambda: self.mb.transpose(x=held.var, perm=list(held.order)))

    def flat(self, x: Value) -> Var:
        """A tensor that has the elements of `x` in their order, in any shape."""
        held = self._find(x)
        moved = [axis for axis, size in zip(held.order, x.shape, strict=False) if size != 1]
        return held.var if moved == sorted(moved) else self.var(x)

    def vector(self, sizes: Iterable[Dim]) -> Var:
        sizes = tuple(sizes)
        if dims.is_static(sizes):
            return np.array(sizes, np.int32)
        return self.mb.concat(values=[self.size(size) for size in sizes], axis=0)

    def shaped(self, var: Var, shape: Shape) -> Var:
        if not shape:
            return self.mb.squeeze(x=var) if var.rank else var
        if not var.rank:
            return self.mb.expand_dims(x=var, axes=list(range(len(shape))))
        if sum(isinstance(size, dims.Expr) for size in shape) == 1:
            shape = tuple(-1 if isinstance(size, dims.Expr) else size for size in shape)
        return self.mb.reshape(x=var, shape=self.vector(shape))

    def append(self, node: Node) -> tuple[Value, ...]:
        if (views := in_fewer_axes(self, node)) is not None:
            return tuple(self.reshape(view, value.shape) for view, value in zip(views, node.outputs, strict=True))
        if isinstance(node.op, ops.Transpose):
            held, order = self._find(node.inputs[0]), node.op.permutation
            return (self.hold(held.var, node.output.type, permuted(held.order, order) if held.order else order),)
        if type(node.op) not in WRITERS:
            if (parts := take_apart(self, node)) is None:
                raise Inexpressible("")
            return parts
        op, inputs, after = self._in_held_order(node)
        results = WRITERS[type(op)](self, op, *inputs)
        pairs = zip(results if isinstance(results, tuple) else [results], node.outputs, strict=True)
        return tuple(self._output(result, value.type, after) for result, value in pairs)

    def _output(self, result: Var | Value, type: TensorType, after: Order) -> Value:
        if isinstance(result, Value):
            return self.transpose(result, after) if after else result
        shape = permuted(type.shape, inverse(after)) if after else type.shape
        # MIL forgets all of a tensor's sizes when one argument of its op is computed.
        forgot = any(isinstance(a, int) and a != b for a, b in zip(shape, result.shape, strict=True))
        return self.hold(self.shaped(result, shape) if forgot else result, type, after)

    def _in_held_order(self, node: Node) -> tuple[ops.Op, list[Value], Order]:
        """The op and inputs that spare a waiting transpose, and the transpose that then waits on the result."""
        count = 1 if isinstance(node.op, ops.Gather) else len(node.inputs)
        operands, rank = node.inputs[:count], max((x.type.rank for x in node.inputs[:count]), default=0)
        regrouped = isinstance(node.op, ops.Gather | ops.Broadcast) and node.output.type.rank != rank
        waiting = [self._held[x].order for x in operands if x.type.rank == rank and not x.is_constant]
        if regrouped or not node.op.any_order or all(map(is_identity, waiting)):
            return node.op, list(node.inputs), ()
        order = next(order for order in waiting if not is_identity(order))
        op, after = node.op.before_transpose(order)
        full = (self.reshape(x, (1,) * (rank - x.type.rank) + x.shape) if x.shape else x for x in operands)
        return op, [*(self.transpose(x, inverse(order)) if x.shape else x for x in full), *node.inputs[count:]], after

    @contextmanager
    def _writing(self, node: Node) -> Iterator[None]:
        self.node, written = node, mil().block.curr_block().operations
        known = len(written)
        with self.named(node.name):
            yield
        if node in self._float16_nodes:
            self.float16_ops.update(islice(reversed(written), len(written) - known))

    def _find(self, x: Value) -> _Held:
        if x.is_constant:
            return _Held(self._once(x, lambda: constant(x, halved=self.node in self._float16_nodes)))
        return self._held[x]

    def _once(self, key: object, make: Callable[[], Var]) -> Var:
        if (key := (key, self.node in self._float16_nodes)) not in self._made:
            self._made[key] = make()
        return self._made[key]

    def _axis_size(self, var: Var, axis: int) -> Var:
        return self.mb.gather(x=self.mb.shape(x=var), indices=np.int32(axis))

    def _combined_sizes(self, kind: BinaryKind, a: Var, b: Var) -> Var:
        return getattr(self.mb, "floor_div" if kind is BinaryKind.TRUNC_DIV else kind)(x=a, y=b)

    def _stand_in(self, value: Value) -> Value:
        held = self._find(self.full(value.shape, 1, value))
        return self.hold(held.var, value.type, held.order)
