"""Reductions, ranking and softmax."""

from pocketgraph.converter.formats.coreml.elementwise import as_number
from pocketgraph.converter.formats.coreml.emitter import Emitter, writes
from pocketgraph.converter.formats.coreml.mil import FIX_SIZES, Inexpressible, Var
from pocketgraph.schema import ops
from pocketgraph.schema.graph import Value
from pocketgraph.schema.types import DType


@writes(ops.Reduce)
def _reduce(w: Emitter, op: ops.Reduce, x: Value) -> Var:
    if not op.axes:
        return x
    if x.dtype is DType.BOOL:
        return w.cast(w(op, as_number(w, x)), DType.BOOL)
    return getattr(w.mb, f"reduce_{op.kind}")(x=w.var(x), axes=list(op.axes), keep_dims=op.keep_dims)


@writes(ops.ArgReduce)
def _arg_reduce(w: Emitter, op: ops.ArgReduce, x: Value) -> Var:
    return getattr(w.mb, f"reduce_{op.kind}")(x=w.var(as_number(w, x)), axis=op.axis, keep_dims=op.keep_dims)


@writes(ops.Cumsum, ops.Softmax)
def _along(w: Emitter, op: ops.Cumsum | ops.Softmax, x: Value) -> Var:
    return getattr(w.mb, op.name)(x=w.var(x), axis=op.axis)


@writes(ops.TopK)
def _top_k(w: Emitter, op: ops.TopK, x: Value) -> tuple[Var, ...]:
    if not isinstance(op.k, int):
        raise Inexpressible(f"of a free number of elements{FIX_SIZES}")
    values, positions = w.mb.topk(x=w.var(as_number(w, x)), k=op.k, axis=op.axis, ascending=not op.largest)
    return w.mb.cast(x=values, dtype="bool") if x.dtype is DType.BOOL else values, positions
