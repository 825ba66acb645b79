"""The tensor, and the one way in which an op is applied to it.

`apply` computes an op with its NumPy reference, or adds a node to the graph that is being captured, and either way
records the step for `backward`. So differentiation works the same on numbers and on graphs.

Arrays are never written to. A change in place computes a new payload for the storage, which views then read again.
That keeps captured graphs free of side effects, and lets a recorded step see that its operand has changed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np

from pocketgraph.converter.eager.core.context import (
    Payload,
    Storage,
    context,
    enable_grad,
    note_read,
    tick,
    undoable_set,
)
from pocketgraph.converter.eager.core.symbolic import as_axis, shown
from pocketgraph.converter.eager.core.user_code import escaped, user_error
from pocketgraph.schema import ops
from pocketgraph.schema.dims import Shape
from pocketgraph.schema.errors import Error, located, require
from pocketgraph.schema.graph import Value
from pocketgraph.schema.types import Array, DType, TensorType

Edge: TypeAlias = "tuple[Step, int]"
"""Where a tensor's gradient goes: to an output of the step that made it."""
Gradients: TypeAlias = "Sequence[Tensor | None]"
Pullback: TypeAlias = "Callable[[Gradients], Gradients]"
Hook: TypeAlias = "Callable[[Tensor], Tensor | None]"
Saved: TypeAlias = tuple[Payload, Storage, int]


_element_type = cache(DType.of)


class Step:
    """A recorded computation, which is what `grad_fn` shows: an op, or anything else that has a `pullback`.

    A step is made after those that it reads, so `serial` is a topological order.
    """

    __slots__ = ("edges", "hooks", "inputs", "op", "outputs", "pullback", "serial", "title")

    def __init__(self, source: ops.Op | str, inputs: Sequence[Tensor] = (), pullback: Pullback | None = None) -> None:
        self.serial = tick()
        self.op = source if isinstance(source, ops.Op) else None
        self.title = source
        self.pullback = pullback
        self.inputs: Sequence[Saved] = [x._saved() for x in inputs]
        self.edges: Sequence[Edge | None] = [x._edge for x in inputs]
        self.outputs: Sequence[Saved] = ()
        self.hooks: Sequence[tuple[int, Hook]] = ()

    def name(self) -> str:
        return self.title if isinstance(self.title, str) else self.title.name

    def produce(self, outputs: Sequence[Tensor]) -> None:
        """Make this the step that the float ones of `outputs` come from."""
        self.outputs = [y._saved() for y in outputs]
        for i, y in enumerate(outputs):
            if y.dtype.is_float:
                y._edge = self, i

    def input(self, i: int) -> Tensor:
        return restored(self.inputs[i], self.edges[i], self)

    def output(self, i: int = 0) -> Tensor:
        is_float = type_of(self.outputs[i][0]).dtype.is_float
        return restored(self.outputs[i], (self, i) if is_float else None, self)

    def input_shape(self, i: int) -> Shape:
        return self.inputs[i][0].shape

    def release(self) -> None:
        self.inputs = self.outputs = ()
        self.pullback = None

    def __repr__(self) -> str:
        return f"<backward of {self.name()}>"


class Leaf(Step):
    """Where the gradient of a tensor that the user made comes to rest."""

    __slots__ = ("frozen", "grad")

    def __init__(self) -> None:
        super().__init__("a leaf")
        self.grad: Tensor | None = None
        self.frozen = False

    def set(self, grad: Tensor | None) -> None:
        if context.trace is not None:
            context.trace.graded[self] = None
        undoable_set(self, "grad", grad)


class Tensor:
    """An array that records how it was made. Its methods are the functions of the same names: see `methods.py`."""

    __slots__ = ("__dict__", "__weakref__", "_base", "_cached", "_edge", "_leaf", "_path", "_seen", "_storage")
    __array_ufunc__ = None  # NumPy then leaves mixed arithmetic to the tensor.

    _storage: Storage
    _cached: Payload
    _seen: int
    """The version of the storage that `_cached` and `_edge` belong to."""
    _edge: Edge | None
    _leaf: Leaf | None
    _base: Tensor | None
    _path: tuple[ops.Op, ...]
    """For a view, the ops that lead to it from `_base`, which is not a view."""

    def __init__(self, *data: Any) -> None:
        """A float32 tensor of the given elements, or of zeros in the given sizes. `pg.tensor` is the usual way."""
        self._own(elements_or_zeros(data, DType.FLOAT32))

    def _own(self, payload: Payload, edge: Edge | None = None) -> None:
        self._storage = storage = Storage(payload)
        self._cached, self._seen, self._edge = payload, storage.version, edge
        self._leaf = self._base = None
        self._path = ()

    @property
    def _payload(self) -> Payload:
        if self._seen != self._storage.version:
            self._catch_up()
        if context.watches:
            note_read(self._storage)
        return self._cached

    def _catch_up(self) -> None:
        if self._base is None:
            self._cached = self._storage.payload
        else:
            now = self._root()
            with enable_grad():
                for op in self._path:
                    now = apply(op, now)
            self._cached, self._edge = now._cached, now._edge
            if context.watches:  # A value of a captured graph or branch is of no use after it.
                context.watches[-1].restorers.append(lambda: setattr(self, "_seen", 0))
        self._seen = self._storage.version

    def _root(self) -> Tensor:
        """The tensor that is not a view, and holds this one's storage."""
        if self._base is not None and self._base._storage is not self._storage:  # Its `data` was replaced.
            self._base = sharing(wrap(self._storage.payload), self._storage, None, ())
        return self if self._base is None else self._base

    def _saved(self) -> Saved:
        return self._payload, self._storage, self._seen

    @property
    def _shape(self) -> Shape:
        return self._payload.shape

    @property
    def shape(self) -> tuple[int, ...]:
        """Under capture with symbolic shapes, some sizes may be `SymbolicSize`s."""
        payload = self._payload
        return tuple(map(shown, payload.shape)) if isinstance(payload, Value) else payload.shape

    @property
    def dtype(self) -> DType:
        payload = self._payload
        return payload.dtype if isinstance(payload, Value) else _element_type(payload.dtype)

    @property
    def ndim(self) -> int:
        return len(self._payload.shape)

    @property
    def device(self) -> str:
        return "cpu"

    is_cuda = False

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[as_axis(dim, self.ndim)]

    def __len__(self) -> int:
        require(self.ndim, "a scalar tensor has no length")
        return self.shape[0].__index__()

    # Values

    def _array(self, use: str = "reading it") -> Array:
        payload = self._payload
        if not isinstance(payload, Value):
            return payload
        if context.trace is None:
            raise escaped()
        raise user_error(
            f"a tensor's value is not known while the model is captured, so {use} cannot be converted; "
            "use pg.cond, pg.while_loop or pg.where"
        )

    def numpy(self) -> Array:
        """The elements, read-only. Later changes to the tensor do not reach them."""
        elements = self._array().view()
        elements.flags.writeable = False
        return elements

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    def item(self) -> Any:
        return self._number("reading it")

    def _number(self, use: str) -> Any:
        elements = self._array(use)
        require(elements.size == 1, f"{use} needs a tensor of one element, not one of shape {elements.shape}")
        return elements.item()

    def tolist(self) -> Any:
        return self._array().tolist()

    def __bool__(self) -> bool:
        return bool(self._number("branching on it"))

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.dtype.is_float:
            raise TypeError("only an integer tensor can serve as an index")
        return int(self)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 and not is_traced(self) else format(str(self), spec)

    def __repr__(self) -> str:
        payload = self._payload
        if isinstance(payload, Value):
            return f"tensor(<captured {payload.type}>)"
        parts = [np.array2string(payload, precision=4, separator=", ", prefix="tensor(")]
        if self.dtype not in (DType.FLOAT32, DType.INT64, DType.BOOL):
            parts.append(f"dtype={self.dtype}")
        if self.requires_grad:
            parts.append("requires_grad=True" if self.is_leaf else f"grad_fn={self.grad_fn}")
        return f"tensor({', '.join(parts)})"

    def __hash__(self) -> int:
        return id(self)

    def __reduce__(self) -> tuple[Any, ...]:
        require(self.is_leaf, "only a leaf tensor can be copied or pickled; .detach() it first")
        return _rebuilt, (type(self), self._array(), self.requires_grad)

    # Gradients

    @property
    def _gradient_edge(self) -> Edge | None:
        if self._seen != self._storage.version:
            self._catch_up()
        return self._edge

    @property
    def requires_grad(self) -> bool:
        return self._gradient_edge is not None

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted == self.requires_grad:
            return
        require(self.is_leaf, "only a leaf tensor can stop requiring a gradient; use .detach()")
        require(self.dtype.is_float, f"a tensor of {self.dtype} cannot have a gradient; make it float")
        if self._base is not None:
            self._own(self._payload)
        self._leaf = self._leaf or Leaf()
        self._edge = (self._leaf, 0) if wanted else None
        self._storage.tracked, self._leaf.frozen = wanted, not wanted

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    @property
    def grad_fn(self) -> Step | None:
        edge = self._gradient_edge
        return None if edge is None or isinstance(edge[0], Leaf) else edge[0]

    @property
    def is_leaf(self) -> bool:
        return self.grad_fn is None

    @property
    def grad(self) -> Tensor | None:
        if (leaf := self._leaf) is None:
            return None
        if context.trace is not None and leaf not in context.trace.graded:
            context.trace.grads_read[leaf] = leaf.grad
        return leaf.grad

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        if grad is not None and (grad._shape, grad.dtype) != (self._shape, self.dtype):
            raise Error(f"a tensor of {type_of(self._payload)} cannot have a gradient of {type_of(grad._payload)}")
        self._leaf = self._leaf or Leaf()
        self._leaf.set(grad)

    def detach(self) -> Tensor:
        """The same storage, cut off from the record."""
        base = None if self._base is None else self._root().detach()
        return sharing(wrap(self._payload), self._storage, base, self._path)

    def detach_(self) -> Self:
        require(self._base is None, "a view cannot be detached in place; use .detach()")
        undoable_set(self, "_edge", None, self._storage.born)
        return self

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """What shared the old elements keeps them. Under capture, where a state is known by its storage, it follows."""
        require(isinstance(value, Tensor), f"data must be a tensor, not {type(value).__name__}; use pg.tensor")
        old, payload, edge = self._storage, value._payload, self._gradient_edge
        if value._storage is old and value._path == self._path:
            return
        if context.trace is not None and self._base is None:
            old.write(payload)
            return
        old.write(old.payload)  # Steps and compiled functions that read this tensor learn of it by the version.
        self._cached, self._edge = payload, edge
        sharing(self, value._storage if value._base is None else Storage(payload), None, ())

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Callable[..., Tensor]: ...
        def __getitem__(self, index: Any) -> Tensor: ...
        def __setitem__(self, index: Any, value: Any) -> None: ...
        def __neg__(self) -> Tensor: ...
        def _operator(self, other: Any) -> Tensor: ...

        __invert__ = __abs__ = __neg__
        __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _operator
        __floordiv__ = __mod__ = __pow__ = __rpow__ = __matmul__ = __and__ = __or__ = __xor__ = _operator
        __lt__ = __le__ = __gt__ = __ge__ = _operator
        T: Tensor
        mT: Tensor


def wrap(payload: Payload, edge: Edge | None = None) -> Tensor:
    """A tensor with a storage of its own."""
    tensor = object.__new__(Tensor)
    tensor._own(payload, edge)
    return tensor


def elements_or_zeros(data: tuple[Any, ...], dtype: DType) -> Array:
    """What PyTorch's typed constructors take: one sequence of elements, or sizes."""
    if all(isinstance(size, int | np.integer) for size in data):
        return np.zeros(data or 0, dtype.numpy)
    require(len(data) == 1, "give one list of elements, or the sizes")
    return np.array(data[0], dtype.numpy)


def _rebuilt(kind: type[Tensor], array: Array, requires_grad: bool) -> Tensor:
    tensor = object.__new__(kind)
    tensor._own(array)
    return tensor.requires_grad_(requires_grad)


def sharing(tensor: Tensor, storage: Storage, base: Tensor | None, path: tuple[ops.Op, ...]) -> Tensor:
    tensor._storage, tensor._seen, tensor._base, tensor._path = storage, storage.version, base, path
    return tensor


def snapshot(x: Tensor) -> Tensor:
    """`x` as it is now, with its place in the record, whatever is done to it later."""
    return wrap(x._payload, x._edge)


def alias(x: Tensor) -> Tensor:
    """`x` behind a step of its own, which is always recorded, so that its gradient can be told from that of `x`."""
    result = wrap(x._payload)
    Step("clone", [x], lambda grads: grads).produce([result])
    return result


def restored(saved: Saved, edge: Edge | None, reader: Step | str) -> Tensor:
    """A tensor that was saved for a gradient, if it still is what it was."""
    payload, storage, version = saved
    if storage.version != version:
        raise Error(
            f"a tensor of shape {payload.shape} that the gradient of "
            f"{reader if isinstance(reader, str) else reader.name()} needs was changed in place; "
            "change a .clone() of it, or use the operation that is not in place"
        )
    return wrap(payload, edge)


def is_traced(x: Tensor) -> bool:
    return isinstance(x._payload, Value)


def type_of(payload: Payload) -> TensorType:
    return payload.type if isinstance(payload, Value) else TensorType.of(payload)


@lru_cache(maxsize=4096)
def _check(op: ops.Op, *operands: tuple[np.dtype[Any], tuple[int, ...]]) -> bool:
    """Apply the op's type rule. Returns whether the op can be computed now, as it names no symbolic size."""
    with located(op.name):
        op.output_types([TensorType(DType.of(dtype), shape) for dtype, shape in operands])
    return not op.sizes


def apply_many(op: ops.Op, *inputs: Tensor) -> list[Tensor]:
    try:
        payloads: list[Any] = [x._payload for x in inputs]
    except AttributeError:
        wrong = next(type(x).__name__ for x in inputs if not isinstance(x, Tensor))
        raise Error(f"{op.name} takes tensors, not {wrong}; make one with pg.tensor") from None
    if Value not in map(type, payloads) and _check(op, *[(x.dtype, x.shape) for x in payloads]):
        with np.errstate(all="ignore"):
            result = op.compute(*payloads)
        outputs = [wrap(np.asarray(y)) for y in result] if type(result) is tuple else [wrap(np.asarray(result))]
    elif (trace := context.trace) is not None:
        outputs = [wrap(y) for y in trace.emit(op, [trace.value(x._cached, x._storage) for x in inputs])]
    else:
        raise escaped()
    if context.grad_enabled and any(x._edge for x in inputs):
        Step(op, inputs).produce(outputs)
    return outputs


def apply(op: ops.Op, *inputs: Tensor) -> Tensor:
    return apply_many(op, *inputs)[0]
