"""Functions whose results' sizes depend on the elements. In a converted model, each such size is a symbol."""

from __future__ import annotations

from typing import Any

import numpy as np

from pocketgraph.converter.eager.core.context import context
from pocketgraph.converter.eager.core.symbolic import as_axis
from pocketgraph.converter.eager.core.tensor import Tensor, apply, is_traced, wrap
from pocketgraph.converter.eager.core.user_code import escaped
from pocketgraph.schema import dims, ops, selection
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.dims import Dim
from pocketgraph.schema.errors import require
from pocketgraph.schema.graph import Value


def _captured(x: Tensor) -> tuple[Builder, Value]:
    if context.trace is None:
        raise escaped()
    return context.trace.counting_builder(), context.trace.value(x._payload, x._storage)


def as_size(x: Tensor) -> Dim:
    """One integer, as a size."""
    if not is_traced(x):
        return x.__index__()
    require(x.dtype.is_integer and dims.product(x._shape) == 1, f"a size is one integer, not {x.dtype} {x.shape}")
    b, value = _captured(x)
    return b.bind(value)


def slice_end(x: Tensor, size: Dim) -> Dim:
    """An end of a slice with a positive step, counted from the start of an axis of `size`."""
    b, value = _captured(x)
    return b.bind(selection.clamped_index(b, value, size, 0, size), size)


def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    if not is_traced(input):
        found = np.nonzero(np.atleast_1d(input._array()))
        return tuple(wrap(axis.astype(np.int64)) for axis in found) if as_tuple else wrap(np.stack(found, 1))
    b, value = _captured(input)
    rows = selection.coordinates(b, b.true_positions(value), value.shape or (1,))
    return tuple(wrap(b.pick(rows, 1, axis)) for axis in range(input.ndim or 1)) if as_tuple else wrap(rows)


def repeated_positions(counts: Tensor) -> Tensor:
    """Each position of a vector of counts, as often as its count says."""
    if is_traced(counts):
        return wrap(selection.repeated_positions(*_captured(counts)))
    return wrap(np.arange(len(counts), dtype=np.int64).repeat(counts._array()))


def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """The result is always sorted."""
    x = apply(ops.Reshape((dims.product(input._shape),)), input) if dim is None else input
    axis = as_axis(dim or 0, x.ndim)
    if is_traced(x):
        found = selection.unique(*_captured(x), axis)
        firsts, inverse, counts = map(wrap, (found.firsts, found.inverse, found.counts))
    else:
        _, *parts = np.unique(x._array(), True, True, True, None if dim is None else axis, equal_nan=False)
        firsts, inverse, counts = (wrap(part.astype(np.int64).ravel()) for part in parts)
    results = [apply(ops.Gather(axis), x, firsts)]
    results += [apply(ops.Reshape(input._shape), inverse) if dim is None else inverse] * return_inverse
    results += [counts] * return_counts
    return results[0] if len(results) == 1 else tuple(results)
