"""Gathers and scatters. Core ML's indices never count from the end, and it does not check them."""

from collections.abc import Callable

import numpy as np

from pocketgraph.converter.formats.coreml.elementwise import as_number
from pocketgraph.converter.formats.coreml.emitter import Emitter, writes
from pocketgraph.converter.formats.coreml.mil import Inexpressible, Var
from pocketgraph.converter.formats.formulas import Term
from pocketgraph.schema import ops
from pocketgraph.schema.dims import Dim, Shape
from pocketgraph.schema.graph import Value
from pocketgraph.schema.ops import BinaryKind, CompareKind
from pocketgraph.schema.types import DType

_MODES = {"replace": "update", "add": "add", "multiply": "mul", "maximum": "max", "minimum": "min"}


def _from_front(w: Emitter, indices: Value, *sizes: Dim) -> Var:
    """`sizes` is that of the one axis that is indexed, or one for each coordinate."""
    var = w.var(indices)
    if indices.is_constant and indices.elements.min(initial=0) >= 0:
        return var
    wrapped = w.mb.add(x=var, y=w.size(sizes[0]) if len(sizes) == 1 else w.vector(sizes))
    return w.mb.select(cond=w.mb.less(x=var, y=np.int32(0)), a=wrapped, b=var)


def _moved(w: Emitter, x: Value, move: Callable[[Var], Var]) -> Var:
    result = move(w.var(as_number(w, x)))
    return w.mb.cast(x=result, dtype="bool") if x.dtype is DType.BOOL else result


@writes(ops.Gather)
def _gather(w: Emitter, op: ops.Gather, x: Value, indices: Value) -> Var:
    positions = _from_front(w, indices, x.shape[op.axis])
    return _moved(w, x, lambda var: w.mb.gather(x=var, indices=positions, axis=op.axis))


@writes(ops.GatherElements)
def _gather_elements(w: Emitter, op: ops.GatherElements, x: Value, indices: Value) -> Var:
    positions, reached = _from_front(w, indices, x.shape[op.axis]), _reached(x, indices, op.axis)
    if reached != x.shape:
        x = w(ops.Slice((0,) * len(reached), reached, (1,) * len(reached)), x)
    return _moved(w, x, lambda var: w.mb.gather_along_axis(x=var, indices=positions, axis=op.axis))


def _reached(x: Value, indices: Value, axis: int) -> Shape:
    return (*indices.shape[:axis], x.shape[axis], *indices.shape[axis + 1 :])


@writes(ops.GatherNd)
def _gather_nd(w: Emitter, op: ops.GatherNd, x: Value, indices: Value) -> Var:
    positions = _from_front(w, indices, *x.shape[op.batch_axes :][: int(indices.shape[-1])])
    return _moved(w, x, lambda var: w.mb.gather_nd(x=var, indices=positions, batch_dims=op.batch_axes))


@writes(ops.ScatterElements)
def _scatter_elements(w: Emitter, op: ops.ScatterElements, x: Value, indices: Value, updates: Value) -> Var:
    if _reached(x, indices, op.axis) != x.shape:
        raise Inexpressible("into a part of a tensor")
    given = {"indices": _from_front(w, indices, x.shape[op.axis]), "updates": w.var(as_number(w, updates))}
    return _moved(w, x, lambda var: w.mb.scatter_along_axis(data=var, axis=op.axis, mode=_MODES[op.combine], **given))


@writes(ops.ScatterNd)
def _scatter_nd(w: Emitter, op: ops.ScatterNd, x: Value, indices: Value, updates: Value) -> Var:
    positions = _from_front(w, indices, *x.shape[: int(indices.shape[-1])])
    given = {"indices": positions, "updates": w.var(as_number(w, updates))}
    return _moved(w, x, lambda var: w.mb.scatter_nd(data=var, mode=_MODES[op.combine], **given))


def _start(w: Emitter, starts: Value, axis: int, room: Dim) -> Term:
    start = Term(w, w.cast(w(ops.Slice((axis,), (1,), (1,)), starts), DType.INT64))
    return start.binary(BinaryKind.MAXIMUM, 0).binary(BinaryKind.MINIMUM, Term(w, w(ops.Size(room))))


@writes(ops.DynamicSlice)
def _dynamic_slice(w: Emitter, op: ops.DynamicSlice, x: Value, starts: Value) -> Value:
    for axis, (size, length) in enumerate(zip(x.shape, op.shape, strict=True)):
        if length != size:
            x = w(ops.Gather(axis), x, (Term(w, w(ops.Arange(length))) + _start(w, starts, axis, size - length)).value)
    return x


@writes(ops.UpdateSlice)
def _update_slice(w: Emitter, op: ops.UpdateSlice, x: Value, update: Value, starts: Value) -> Value:
    """The update is stretched over the whole tensor, and chosen where the window is."""
    inside = Term(w, w.constant(np.True_))
    for axis, (size, length) in enumerate(zip(x.shape, update.shape, strict=True)):
        if length != size:
            offsets = Term(w, w(ops.Arange(size))) - _start(w, starts, axis, size - length)
            last = Term(w, w(ops.Size(length - 1)))
            nearest = offsets.binary(BinaryKind.MAXIMUM, 0).binary(BinaryKind.MINIMUM, last)
            update = update if length == 1 else w(ops.Gather(axis), update, nearest.value)
            here = offsets.apply(ops.Compare(CompareKind.EQUAL), nearest).value
            inside = inside.binary(BinaryKind.AND, Term(w, w.reshape(here, (size, *[1] * len(x.shape[axis + 1 :])))))
    return w(ops.Where(), inside.value, update, x)
