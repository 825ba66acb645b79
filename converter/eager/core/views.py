"""Views, and changes in place.

A view remembers the ops that lead to it from its base. A change to it is carried back along them, which gives the base
a whole new payload; other views then apply their ops again when they are next read.
"""

from __future__ import annotations

import numpy as np

from pocketgraph.converter.eager.core.context import context, undoable_set
from pocketgraph.converter.eager.core.tensor import Leaf, Tensor, apply, sharing, snapshot, wrap
from pocketgraph.schema import dims, ops
from pocketgraph.schema.errors import Error


def apply_view(op: ops.Op, x: Tensor) -> Tensor:
    """Apply a reshape, transpose, slice or broadcast, so that the result and `x` see each other's changes."""
    result, base = apply(op, x), x._root()
    if not context.grad_enabled and base._edge is not None:
        base = base.detach()
    return sharing(result, x._storage, base, (*x._path, op))


def assign(target: Tensor, value: Tensor) -> None:
    """Change `target` in place to `value`, which has its type."""
    base = target._root()
    if context.grad_enabled and base._edge is not None and isinstance(base._edge[0], Leaf):
        raise Error("a leaf tensor that requires a gradient is changed in place; do that under pg.no_grad()")
    sources = [snapshot(base)]
    for op in target._path[:-1]:
        sources.append(apply(op, sources[-1]))
    for op, source in zip(reversed(target._path), reversed(sources), strict=False):
        value = _written_back(op, source, value)
    base._storage.write(value._payload)
    if context.trace is not None and value._edge and base._storage.born < context.trace.start:
        context.trace.stores_gradient |= context.grad_enabled
    if context.grad_enabled:
        undoable_set(base, "_edge", value._edge, base._storage.born)


def _written_back(op: ops.Op, source: Tensor, part: Tensor) -> Tensor:
    """`source`, with `part` where the view `op` reads it."""
    if isinstance(op, ops.Transpose):
        return apply(op.inverse, part)
    if not isinstance(op, ops.Slice):
        if isinstance(op, ops.Broadcast) and dims.product(op.shape) != dims.product(source._shape):
            raise Error("an expanded tensor is changed in place, but its elements share memory; .clone() it first")
        return apply(ops.Reshape(source._shape), part)
    if 0 in op.shape:
        return source
    if set(op.steps) <= {1} and not op.sizes:
        return apply(ops.UpdateSlice(), source, part, wrap(np.array(op.starts, np.int64)))
    return scattered(source, apply(op, positions(source)), part)


def positions(x: Tensor) -> Tensor:
    """The place of each element of `x` in row-major order."""
    return apply(ops.Reshape(x._shape), apply(ops.Arange(dims.product(x._shape))))


def scattered(x: Tensor, places: Tensor, values: Tensor) -> Tensor:
    """`x` with `values` at `places`, which are some of its `positions`."""
    flat, places, values = (apply(ops.Reshape.to((-1,), source=t._shape), t) for t in (x, places, values))
    return apply(ops.Reshape(x._shape), apply(ops.ScatterElements(0), flat, places, values))
