"""What the rules in `rules/` write to: it knows where each value lies, and appends calls."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

import numpy as np

from pocketgraph.delegates.cpu import _native
from pocketgraph.delegates.cpu.abi import KERNELS, PG, TYPES, Struct
from pocketgraph.delegates.cpu.calls import Buffer, Call, Home, Operand
from pocketgraph.delegates.cpu.target import Target
from pocketgraph.delegates.cpu.tensors import Sizes, Tensor, merge_axes, with_last
from pocketgraph.schema import ops
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.integer import quantization
from pocketgraph.schema.types import Array, DType

T = TypeVar("T")
Field = float | Struct | Sequence[int]

_ANY_STRIDE, _CONTIGUOUS, _OR_REPEATED = (), (1,), (0, 1)
_ROWS = {"binary": _OR_REPEATED, "binary_quantized": _OR_REPEATED} | dict.fromkeys(
    ("copy", "cast", "choose", "binary_scalar"), _ANY_STRIDE
)
"""The strides along a row that an elementwise kernel can read, where that is more than contiguous."""
_SHORTEST_ROW = 5
"""A copy runs along a longer axis instead, if it has one."""


class ConstantCache:
    """What has been made of constants, such as packed weights. It serves every size, and lives as long as they do."""

    def __init__(self) -> None:
        self._made: WeakKeyDictionary[Value, dict[Hashable, Any]] = WeakKeyDictionary()

    def get(self, value: Value, key: Hashable, make: Callable[[], T]) -> T:
        made = self._made.setdefault(value, {})
        if key not in made:
            made[key] = make()
        return cast(T, made[key])


def shape_of(value: Value) -> Sizes:
    return value.type.shape  # type: ignore[return-value]  # Lowered graphs are static.


def stored_alike(a: Value, b: Value) -> bool:
    return a.dtype is b.dtype and a.quantization == b.quantization


def single(number: float) -> float:
    """The nearest float32, which may be infinite."""
    return number if abs(number) <= 3.4028235e38 else number * math.inf


def constant(data: Array) -> Tensor:
    return Tensor.constant(np.require(data, requirements=("C", "A")))


class Lowering:
    def __init__(self, graph: Graph, target: Target, cache: ConstantCache) -> None:
        self.graph, self.target, self.cache = graph, target, cache
        self.calls: list[Call] = []
        self.nodes: tuple[Node, ...] = ()
        """Those being lowered."""
        self._tensors = {v: Tensor.new(v.dtype, shape_of(v), Home.INPUT, i) for i, v in enumerate(graph.inputs)}
        self._derived: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """For a form of a tensor that several nodes may read."""
        if key not in self._derived:
            self._derived[key] = make()
        return cast(T, self._derived[key])

    def stored(self, value: Value) -> Tensor:
        """The value as it is stored, with any strides."""
        if value not in self._tensors:
            self._tensors[value] = self.cache.get(value, "stored", lambda: constant(value.elements))
        return self._tensors[value]

    def real(self, value: Value) -> Tensor:
        """The numbers that the value stands for, with any strides."""
        if value.quantization is None and value.dtype is not DType.FLOAT16:
            return self.stored(value)
        if value.is_constant:
            return self.cache.get(value, "real", lambda: constant(value.real))
        return self.once((value, "real"), lambda: self.widened(self.stored(value), value))

    def widened(self, x: Tensor, like: Value) -> Tensor:
        """The numbers that `x` stands for, if it is stored as `like` is."""
        if like.quantization is None:
            return self.cast(x, DType.FLOAT32) if x.dtype is DType.FLOAT16 else x
        return self.rescale(x, DType.FLOAT32, like.quantization.zero_point, like.quantization.scale)

    def define(self, value: Value, x: Tensor) -> None:
        self._tensors[value] = x

    def define_real(self, value: Value, x: Tensor) -> None:
        """Store these numbers as `value`, quantizing them if it is quantized."""
        self._tensors[value] = x if value.quantization is None else self.narrowed(x, value)

    def narrowed(self, x: Tensor, like: Value) -> Tensor:
        found = quantization(like)
        return self.rescale(x, like.dtype, 0, np.float32(1) / found.scale, found.zero_point)

    def result(self, value: Value) -> Tensor:
        """A new dense tensor that is the value."""
        self._tensors[value] = Tensor.new(value.dtype, shape_of(value))
        return self._tensors[value]

    def destination(self, value: Value) -> Tensor:
        """Where a kernel whose pixels may lie apart should write the value: in the concatenation that it is for."""
        reader, shape = self.graph.sole_consumer(value), shape_of(value)
        if reader and isinstance(reader.op, ops.Concat) and reader.inputs.count(value) == 1:
            axis, joined = reader.op.axis, reader.output
            if stored_alike(value, joined) and (axis == len(shape) - 1 or math.prod(shape[:axis]) == 1):
                start = sum(shape_of(other)[axis] for other in reader.inputs[: reader.inputs.index(value)])
                return self.once(reader, lambda: self.result(joined)).along(axis, start, shape[axis])
        return Tensor.new(value.dtype, shape)

    def dense(self, x: Tensor) -> Tensor:
        return x if x.is_dense else self.once(x, lambda: self.copy(x))

    def copy(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        out = out or Tensor.new(x.dtype, x.shape)
        if not out.size or out == x:
            return out
        sizes, (strides,) = merge_axes(x.shape, [x.strides])
        pixels, planes = (1, *sizes)[-2:]
        images = x.size // (pixels * planes)
        if x.itemsize in (1, 4) and out.is_dense and strides == (pixels * planes, 1, pixels)[-max(len(sizes), 2) :]:
            share = self.share(pixels, images * planes, multiple=64)
            self.call(
                "interleave",
                [out, x],
                x.size,
                images=images,
                planes=planes,
                pixels=pixels,
                share=share,
                size=x.itemsize,
            )
        else:
            self.walk("copy", out, [x], size=x.itemsize)
        return out

    def cast(self, x: Tensor, dtype: DType) -> Tensor:
        if dtype is DType.FLOAT32 and x.dtype not in (DType.INT64, DType.BOOL):
            return self.rescale(x, dtype, 0, 1)
        return self.map("cast", dtype, [x], cycles=3, in_type=TYPES[x.dtype], out_type=TYPES[dtype])

    def rescale(
        self, x: Tensor, dtype: DType, in_zero_point: int, multiplier: float | np.float32, zero_point: int = 0
    ) -> Tensor:
        low, high = (0, 0) if dtype is DType.FLOAT32 else dtype.range
        return self.map(
            "rescale", dtype, [x], in_type=TYPES[x.dtype], out_type=TYPES[dtype], in_zero_point=in_zero_point,
            zero_point=zero_point, multiplier=float(multiplier), low=low - zero_point, high=high - zero_point,
        )  # fmt: skip

    def map(
        self,
        kernel: str,
        dtype: DType,
        inputs: Sequence[Tensor],
        table: Tensor | None = None,
        cycles: float = 0.25,
        **fields: Field,
    ) -> Tensor:
        """The dense result of an elementwise kernel on inputs that broadcast. `cycles` is a guess for one element."""
        shape = inputs[0].shape if len(inputs) == 1 else np.broadcast_shapes(*(x.shape for x in inputs))
        out, rows = Tensor.new(dtype, shape), _ROWS.get(kernel, _CONTIGUOUS)
        last = max((axis for axis, size in enumerate(shape) if size > 1), default=None)
        views = [x.broadcast(shape) for x in inputs]
        if rows and last is not None:
            views = [
                v if v.strides[last] in rows else self.dense(x).broadcast(shape)
                for x, v in zip(inputs, views, strict=True)
            ]
        self.walk(kernel, out, views, table, cycles, **fields)
        return out

    def walk(
        self,
        kernel: str,
        out: Tensor,
        inputs: Sequence[Tensor],
        table: Tensor | None = None,
        cycles: float = 0.25,
        **fields: Field,
    ) -> None:
        """An elementwise kernel on tensors of one shape."""
        tensors = [out, *inputs]
        sizes, strides = merge_axes(out.shape, [x.strides for x in tensors])
        if kernel in ("copy", "cast") and sizes[-1] < _SHORTEST_ROW < max(sizes):
            order = with_last(max(range(len(sizes)), key=lambda axis: (sizes[axis] > _SHORTEST_ROW, axis)), len(sizes))
            sizes, *strides = (tuple(each[axis] for axis in order) for each in (sizes, *strides))
        if len(sizes) > PG.RANK:
            for i in range(sizes[0]):
                parts = [x.view(sizes[1:], steps[1:], i * steps[0]) for x, steps in zip(tensors, strides, strict=True)]
                self.walk(kernel, parts[0], parts[1:], table, cycles, **fields)
            return
        views: dict[str, Struct] = {}
        operands, missing = [], PG.RANK - len(sizes)
        for name, x, steps in zip(("out", "a", "b", "c"), tensors, strides, strict=False):
            below = sum((1 - size) * step for size, step in zip(sizes, steps, strict=True) if step < 0)
            views[name] = Struct("pg_view", start=below, strides=(0,) * missing + steps)
            operands.append(x.view((), (), -below))
        walk = Struct("pg_walk", sizes=(1,) * missing + sizes, share=self.share(out.size, cycles, multiple=64), **views)
        reusable = self.reusable(out, inputs) if kernel != "copy" else ()
        self.call(kernel, [*operands, table], out.size * cycles, reusable, walk=walk, **fields)

    @staticmethod
    def reusable(out: Tensor, inputs: Sequence[Tensor]) -> tuple[Buffer, ...]:
        """For a kernel that reads each element of these inputs just before it writes that of the output."""
        same = [x.is_whole and x.size == out.size and x.itemsize == out.itemsize for x in inputs]
        other = {x.buffer for x, matches in zip(inputs, same, strict=True) if not matches}
        return tuple(x.buffer for x in inputs if x.buffer not in other) if out.is_whole else ()

    def share(self, count: int, cycles: float, multiple: int = 1) -> int:
        """How many of `count` things, which take `cycles` each, make a task."""
        if self.target.threads == 1 or count * cycles < self.target.shared_cycles:
            return count
        return min(-(-count // (2 * self.target.threads * multiple)) * multiple, count)

    def split(self, images: int, lines: int, cycles: float) -> Struct:
        """Tasks of whole lines, which take `cycles` each."""
        return Struct("pg_split", images=images, lines=min(self.share(images * lines, cycles), lines), parts=1)

    def call(
        self,
        kernel: str,
        operands: Sequence[Tensor | None],
        cycles: float,
        reusable: tuple[Buffer, ...] = (),
        /,
        **fields: Field,
    ) -> None:
        params = Struct(KERNELS[kernel].params, **fields)
        tasks, space, _ = _native.measure(kernel, bytes(params), self.target.kernels.tiling)
        shared = self.target.threads > 1 and tasks > 1 and cycles >= self.target.shared_cycles
        places: tuple[Operand | None, ...] = tuple([None if x is None else x.operand for x in operands])
        working = Buffer(space * (self.target.threads if shared else 1)) if space else None
        self.calls.append(Call(kernel, params, places, working, tasks, shared, self.nodes, reusable))

    def deliver(self, value: Value, position: int) -> None:
        """Make the value output `position`: by moving its buffer there if that is all it holds, or else by a copy."""
        x = self.stored(value)
        if x.buffer.home is Home.SCRATCH and x.is_whole:
            x.buffer.home, x.buffer.position = Home.OUTPUT, position
        else:
            self.copy(x, Tensor.new(x.dtype, x.shape, Home.OUTPUT, position))
