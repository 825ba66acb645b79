"""Writing nodes as MIL ops.

Core ML's spatial ops take channels first, and ours channels last. So a transpose writes nothing at first: it is noted
with the tensor, carried through the ops that work in any order, and written only where one needs the true order.
A quantized tensor is held as the floats that it stands for, rounded by a `quantize` and a `dequantize`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from pocketgraph.converter.formats.common import Unsupported
from pocketgraph.converter.formats.coreml.mil import (
    BYTES,
    FLOAT16_MAX,
    Inexpressible,
    Var,
    constant,
    mil,
)
from pocketgraph.converter.passes import storage
from pocketgraph.converter.passes.axes import ANY_ORDER, Order, before_transpose, inverse, is_identity, permuted
from pocketgraph.schema import dims, ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.dims import Dim, Shape
from pocketgraph.schema.errors import Error
from pocketgraph.schema.graph import Node, Value
from pocketgraph.schema.types import DType, TensorType

Writer = TypeVar("Writer", bound=Callable[..., Any])

WRITERS: dict[type[ops.Op], Callable[..., Any]] = {}
"""`writer(emitter, op, *inputs)` gives a `Var` for each output, or a `Value` that it has made from other ops."""

_LONG_SUMS = "rms_norm", "sum", "prod", "cumsum", "rfft", "non_max_suppression"
"""Nodes whose partial results can overflow float16, or lose what matters in it."""


def writes(*kinds: type[ops.Op]) -> Callable[[Writer], Writer]:
    def register(writer: Writer) -> Writer:
        WRITERS.update(dict.fromkeys(kinds, writer))
        return writer

    return register


@dataclass(frozen=True)
class _Held:
    var: Var
    order: Order = ()
    """The transpose that is still to be applied to `var`, if any."""


class Emitter(Builder):
    """A builder that writes each node as it is added, so that a writer can say its op in terms of others."""

    def __init__(self, outer: Emitter | None = None) -> None:
        """`outer` holds the node of which this writes a subgraph. What is made in here cannot be seen out there."""
        super().__init__()
        self.mb = mil().Builder
        self.unsupported: Unsupported = outer.unsupported if outer else Unsupported()
        self.sizes: dict[dims.Atom, Var] = dict(outer.sizes) if outer else {}
        self._wide: set[str] = outer._wide if outer else set()
        self._held: dict[Value, _Held] = {}
        self._transposes: dict[tuple[Var, Order], Var] = {}
        self.node: Node | None = None
        """The node of the model that is being written. Nodes that are added meanwhile are parts of it."""

    def hold(self, var: Var, type: TensorType, order: Order = ()) -> Value:
        """A value of this type, which is `var` transposed by `order`."""
        value = Value("", type)
        self._held[value] = _Held(var, order)
        return value

    def var(self, x: Value, order: Order = ()) -> Var:
        """`x`, or its transpose by `order`, as a tensor of the program."""
        if order:
            return self.var(self.transposed(x, order))
        held = self._find(x)
        if is_identity(held.order):
            return held.var
        if (held.var, held.order) not in self._transposes:
            self._transposes[held.var, held.order] = self.mb.transpose(x=held.var, perm=list(held.order))
        return self._transposes[held.var, held.order]

    def flat(self, x: Value) -> Var:
        """A tensor that has the elements of `x` in their order, in any shape."""
        held = self._find(x)
        moved = [axis for axis, size in zip(held.order, x.shape, strict=False) if size != 1]
        return held.var if moved == sorted(moved) else self.var(x)

    def transposed(self, x: Value, order: Order) -> Value:
        op = ops.Transpose(order)
        return storage.transposed(x, op) if x.is_constant else self(op, x)

    def reshaped(self, x: Value, shape: Iterable[Dim]) -> Value:
        shape = tuple(shape)
        if x.shape == shape:
            return x
        return (x.is_constant and storage.reshaped(x, shape)) or self(ops.Reshape(shape), x)

    def cast(self, x: Value, dtype: DType) -> Value:
        return x if x.type.real.dtype is dtype else self(ops.Cast(dtype), x)

    def scalar(self, number: float, like: Value) -> Value:
        return self.constant(np.asarray(number, like.type.real.dtype.numpy))

    def size(self, size: Dim) -> Var:
        """An int32 scalar, computed from the shapes of the inputs."""
        if not isinstance(size, dims.Expr):
            return np.int32(size)
        total = None
        for monomial, coefficient in size.terms:
            factors = [*map(self._atom, monomial), *([np.int32(coefficient)] * (coefficient != 1 or not monomial))]
            term = factors[0]
            for factor in factors[1:]:
                term = self.mb.mul(x=term, y=factor)
            total = term if total is None else self.mb.add(x=total, y=term)
        return total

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

    @contextmanager
    def keeping_float32(self, wanted: bool = True) -> Iterator[None]:
        """The ops that are written meanwhile are not halved in a float16 program."""
        written = mil().block.curr_block().operations
        known = len(written)
        yield
        if wanted:
            self._wide.update(op.name for op in islice(reversed(written), len(written) - known))

    def needs_float32(self, op: Any) -> bool:
        return op.name in self._wide

    def add(self, node: Node) -> None:
        if isinstance(node.op, ops.Transpose):
            held, order = self._find(node.inputs[0]), node.op.permutation
            self._held[node.output] = _Held(held.var, permuted(held.order, order) if held.order else order)
        elif self.node is not None:
            self._write(node)
        else:
            self._write_source(node)

    def _write_source(self, node: Node) -> None:
        """A node of the model itself, and not a part of one."""
        self.node = node
        try:
            with self.keeping_float32(node.op.name in _LONG_SUMS or any(map(_overflows_float16, node.inputs))):
                self._write(node)
        except Inexpressible as form:
            self.unsupported.add(f"{node.op.name} {form}".strip(), node.name)
            self._held.update({value: _Held(self._stand_in(value)) for value in node.outputs})
        self.node = None

    def _write(self, node: Node) -> None:
        op, inputs, after = self._in_held_order(node)
        if type(op) in WRITERS:
            results = WRITERS[type(op)](self, op, *inputs)
        elif (results := op.decompose(self, *inputs)) is None:
            raise Inexpressible("")
        for value, result in zip(node.outputs, results if isinstance(results, tuple) else [results], strict=True):
            if isinstance(result, Value):
                held = self._find(self.transposed(result, after) if after else result)
            else:
                shape = permuted(value.shape, inverse(after)) if after else value.shape
                # MIL forgets all of a tensor's sizes when one argument of its op is computed.
                forgot = any(isinstance(a, int) and a != b for a, b in zip(shape, result.shape, strict=True))
                held = _Held(self.shaped(result, shape) if forgot else result, after)
            self._held[value] = _Held(self._rounded(held.var, value), held.order) if node is self.node else held

    def _in_held_order(self, node: Node) -> tuple[ops.Op, list[Value], Order]:
        """The op and inputs that spare a waiting transpose, and the transpose that then waits on the result."""
        count = 1 if isinstance(node.op, ops.Gather) else len(node.inputs)
        operands, rank = node.inputs[:count], max((x.type.rank for x in node.inputs[:count]), default=0)
        regrouped = isinstance(node.op, ops.Gather | ops.Broadcast) and node.output.type.rank != rank
        waiting = [self._held[x].order for x in operands if x.type.rank == rank and not x.is_constant]
        if regrouped or not isinstance(node.op, ANY_ORDER) or all(map(is_identity, waiting)):
            return node.op, list(node.inputs), ()
        order = next(order for order in waiting if not is_identity(order))
        op, after = before_transpose(node.op, order)
        full = (self.reshaped(x, (1,) * (rank - x.type.rank) + x.shape) if x.shape else x for x in operands)
        return op, [*(self.transposed(x, inverse(order)) if x.shape else x for x in full), *node.inputs[count:]], after

    def _rounded(self, var: Var, value: Value) -> Var:
        found = value.quantization
        if found is None:
            return var
        if not found.per_tensor:
            raise Inexpressible("with a scale for each channel of its result")
        if found.dtype not in BYTES:  # Core ML's own op gives only bytes.
            low, high = (float(end - found.zero_point) for end in found.dtype.range)
            steps = self.mb.clip(x=self.mb.round(x=self.mb.mul(x=var, y=1 / found.scale)), alpha=low, beta=high)
            return self.mb.mul(x=steps, y=found.scale)
        scaling = {"scale": found.scale, "zero_point": found.dtype.numpy.type(found.zero_point)}
        return self.mb.dequantize(
            input=self.mb.quantize(input=var, output_dtype=str(found.dtype), **scaling), **scaling
        )

    def _find(self, x: Value) -> _Held:
        if x not in self._held:
            self._held[x] = _Held(constant(x))
        return self._held[x]

    def _atom(self, atom: dims.Atom) -> Var:
        if atom not in self.sizes:
            if isinstance(atom, dims.Symbol):
                raise Error(f"no axis of an input gives the size {atom} alone; fix it with --input-shape")
            first, second = map(self.size, vars(atom).values())
            combine = self.mb.floor_div if isinstance(atom, dims.Quotient) else self.mb.minimum
            self.sizes[atom] = combine(x=first, y=second)
        return self.sizes[atom]

    def _stand_in(self, value: Value) -> Var:
        """A tensor of the right type, so that the walk can go on and find every unsupported op."""
        return self.var(self(ops.Broadcast(value.shape), self.scalar(1, value)))


def _overflows_float16(x: Value) -> bool:
    """Such as the -3.4e38 of a mask, which would become an infinity, and give NaN when multiplied by zero."""
    if not x.is_constant or not x.dtype.is_float or x.type.size != 1:
        return False
    return FLOAT16_MAX < abs(float(x.elements.item())) < np.inf
