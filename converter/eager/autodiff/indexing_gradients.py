"""The gradient rules of the ops that read or write at given positions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from pocketgraph.converter.eager.core.tensor import Step, Tensor, apply
from pocketgraph.converter.eager.core.views import positions
from pocketgraph.converter.eager.functions.creation import cast, zeros
from pocketgraph.converter.eager.functions.movement import broadcast, movedim, reshaped
from pocketgraph.converter.eager.functions.pointwise import where
from pocketgraph.schema import ops
from pocketgraph.schema.ops import Combine


def product_of_others(x: Tensor, product: Callable[[Tensor], Tensor], total: Callable[[Tensor], Tensor]) -> Tensor:
    """For each factor, the product of the rest of its group, with no division by zero."""
    is_zero = cast(x.eq(0), x.dtype)
    zero, nonzero = where(x.eq(0), x, 0), where(x.eq(0), 1, x)
    others = total(is_zero) - is_zero
    return product(nonzero) / nonzero * where(others.eq(0), 1, where(others.eq(1), total(zero) - zero, 0))


def _zero_input(step: Step, g: Tensor) -> Tensor:
    return zeros(step.input_shape(0), dtype=g.dtype)


def pad(op: ops.Pad, step: Step, g: Tensor, i: int) -> Tensor:
    shape = step.input_shape(0)
    if op.mode is ops.PadMode.CONSTANT:
        return apply(ops.Slice(op.before, shape, (1,) * len(shape)), g)
    blank = _zero_input(step, g)
    flat, sources, g = (reshaped(x, (-1,)) for x in (blank, apply(op, positions(blank)), g))
    return reshaped(apply(ops.ScatterElements(0, Combine.ADD), flat, sources, g), shape)


def gather(op: ops.Gather, step: Step, g: Tensor, i: int) -> Tensor:
    indices, blank = step.input(1), _zero_input(step, g)
    if op.axis:
        blank = movedim(blank, op.axis, 0)
        g = movedim(g, range(op.axis, op.axis + indices.ndim), range(indices.ndim))
    summed = apply(ops.ScatterNd(Combine.ADD), blank, indices.unsqueeze(-1), g)
    return movedim(summed, 0, op.axis) if op.axis else summed


def gather_nd(op: ops.GatherNd, step: Step, g: Tensor, i: int) -> Tensor:
    indices = step.input(1)
    column = (*indices._shape[:-1], 1)
    for axis in reversed(range(op.batch_axes)):
        counted = reshaped(apply(ops.Arange(column[axis])), (column[axis],) + (1,) * (len(column) - axis - 1))
        indices = apply(ops.Concat(len(column) - 1), broadcast(cast(counted, indices.dtype), column), indices)
    return apply(ops.ScatterNd(Combine.ADD), _zero_input(step, g), indices, g)


def scatter(op: ops.ScatterElements | ops.ScatterNd, step: Step, g: Tensor, i: int) -> Tensor:
    indices = step.input(1)

    def read(x: Tensor) -> Tensor:
        return apply(ops.GatherNd() if isinstance(op, ops.ScatterNd) else ops.GatherElements(op.axis), x, indices)

    def write(combine: Combine, x: Tensor, updates: Tensor) -> Tensor:
        return apply(replace(op, combine=combine), x, indices, updates)

    if op.combine is Combine.ADD:
        return read(g) if i else g
    if op.combine is Combine.REPLACE:
        if not i:
            return write(Combine.REPLACE, g, zeros(step.input_shape(2), dtype=g.dtype))
        order = positions(grads := read(g))  # Of several updates to one place, only the last counts.
        return where(read(write(Combine.REPLACE, zeros(g._shape, dtype=order.dtype), order)).eq(order), grads, 0)
    x, updates = step.input(0), step.input(2)
    if op.combine is Combine.MULTIPLY:
        if not i:
            return write(Combine.MULTIPLY, g, updates)
        return product_of_others(
            updates, lambda u: read(write(Combine.MULTIPLY, g * x, u)), lambda u: read(write(Combine.ADD, x * 0, u))
        )
    kept, written = cast(x.eq(step.output()), g.dtype), cast(updates.eq(read(step.output())), g.dtype)
    shares = g / write(Combine.ADD, kept, written)
    return read(shares) * written if i else shares * kept


def update_slice(op: ops.UpdateSlice, step: Step, g: Tensor, i: int) -> Tensor:
    if i:
        return apply(ops.DynamicSlice(step.input_shape(1)), g, step.input(2))
    return apply(op, g, zeros(step.input_shape(1), dtype=g.dtype), step.input(2))


def gather_elements(op: ops.GatherElements, step: Step, g: Tensor, i: int) -> Tensor:
    return apply(ops.ScatterElements(op.axis, Combine.ADD), _zero_input(step, g), step.input(1), g)


def dynamic_slice(op: ops.DynamicSlice, step: Step, g: Tensor, i: int) -> Tensor:
    return apply(ops.UpdateSlice(), _zero_input(step, g), g, step.input(1))


def top_k(op: ops.TopK, step: Step, g: Tensor, i: int) -> Tensor:
    return apply(ops.ScatterElements(op.axis), _zero_input(step, g), step.output(1), g)
