"""Ops that rearrange elements, and those that make tensors from sizes."""

import numpy as np

from pocketgraph.converter.formats.coreml.emitter import Emitter, writes
from pocketgraph.converter.formats.coreml.mil import Var
from pocketgraph.converter.formats.coreml.rank import MOST_AXES
from pocketgraph.schema import dims, ops
from pocketgraph.schema.dims import Dim
from pocketgraph.schema.graph import Value

_PAD_MODES = {ops.PadMode.REFLECT: "reflect", ops.PadMode.EDGE: "replicate"}


@writes(ops.Reshape)
def _reshape(w: Emitter, op: ops.Reshape, x: Value) -> Var:
    if len(op.shape) > MOST_AXES:
        return w.hold(w.flat(x), op.infer(x.type.real))
    return x if op.shape == x.shape else w.shaped(w.flat(x), op.shape)


@writes(ops.Broadcast)
def _broadcast(w: Emitter, op: ops.Broadcast, x: Value) -> Var:
    x = w.reshape(x, (1,) * (len(op.shape) - x.type.rank) + x.shape)
    counts = [new // old for old, new in zip(x.shape, op.shape, strict=True)]
    return x if set(counts) <= {1} else w.mb.tile(x=w.var(x), reps=w.vector(counts))


@writes(ops.Concat)
def _concat(w: Emitter, op: ops.Concat, *parts: Value) -> Var:
    """MIL takes a small join of known and computed tensors for sizes, and makes integers of the known elements.
    So those are passed through a choice that depends on a computed one, which hides them from it.
    """
    values = [w.var(x) for x in parts if x.shape[op.axis] != 0]
    joined = w.mb.concat(values=values, axis=op.axis)
    is_partly_known = joined.val is None and joined.sym_val is not None and any(v.val is not None for v in values)
    if not is_partly_known or parts[0].type.real.dtype.is_integer:
        return joined
    computed = w.mb.cast(x=next(v for v in values if v.val is None), dtype="fp32")
    either = w.mb.greater(x=w.mb.reduce_max(x=computed), y=np.float32(0))
    return w.mb.concat(
        values=[v if v.val is None else w.mb.select(cond=either, a=v, b=v) for v in values], axis=op.axis
    )


@writes(ops.Slice)
def _slice(w: Emitter, op: ops.Slice, x: Value) -> Var:
    if not x.shape:
        return x
    starts, ends = zip(*map(_span, x.shape, op.starts, op.shape, op.steps), strict=True)
    return w.mb.slice_by_index(
        x=w.var(x),
        begin=w.vector(0 if start is None else start for start in starts),
        end=w.vector(0 if end is None else end for end in ends),
        stride=list(op.steps),
        begin_mask=[start is None for start in starts],
        end_mask=[end is None for end in ends],
    )


def _span(size: Dim, start: Dim, length: Dim, step: int) -> tuple[Dim | None, Dim | None]:
    """The start and stop of a Python slice, each None where it is the edge of the axis."""
    end = start + length * step
    if step > 0:
        return None if start == 0 else start, None if dims.at_most(size, end) else end
    stop = end if dims.at_most(0, end) else end - size  # From the back, it can also lie before the first element.
    return None if start == size - 1 else start, None if dims.at_most(end, -1) else stop


@writes(ops.Pad)
def _pad(w: Emitter, op: ops.Pad, x: Value) -> Var:
    """Core ML pads floats with a constant on any axis, and by reflection or with the edge on the last two."""
    widths = list(zip(op.before, op.after, strict=True))
    padded = [axis for axis, pair in enumerate(widths) if pair != (0, 0)]
    amounts, is_float = [amount for pair in widths for amount in pair], x.type.real.dtype.is_float
    if padded and is_float and op.mode is ops.PadMode.CONSTANT:
        return w.mb.pad(x=w.var(x), pad=w.vector(amounts), constant_val=float(op.value))
    fits = all(dims.at_most(amount + 1, x.shape[axis]) for axis in padded for amount in widths[axis])
    if padded and is_float and op.mode in _PAD_MODES and fits and padded[0] >= x.type.rank - 2:
        return w.mb.pad(x=w.var(x), pad=w.vector(amounts), mode=_PAD_MODES[op.mode])
    for axis in padded:
        if op.mode is ops.PadMode.CONSTANT:
            shapes = [(*x.shape[:axis], amount, *x.shape[axis + 1 :]) for amount in widths[axis]]
            before, after = ([w.full(s, op.value, x)] if s[axis] != 0 else [] for s in shapes)
            x = w(ops.Concat(axis), *before, x, *after)
        else:
            x = w(ops.Gather(axis), x, _padded_positions(w, op.mode, x.shape[axis], *widths[axis]))
    return x


def _padded_positions(w: Emitter, mode: ops.PadMode, size: Dim, before: Dim, after: Dim) -> Value:
    """Where each element of a padded axis comes from."""
    positions = w.plus(w(ops.Arange(before + size + after)), -before)
    if mode is ops.PadMode.EDGE:
        return w.binary("minimum", w.binary("maximum", positions, 0), size - 1)
    if mode is ops.PadMode.WRAP:
        return w.binary("mod", positions, size)
    repeats_edge = mode is ops.PadMode.SYMMETRIC
    period = 2 * size if repeats_edge else dims.maximum(2 * size - 2, 1)
    phase = w.binary("mod", positions, period)
    return w.binary("minimum", phase, w.binary("sub", w.scalar(period - int(repeats_edge), phase), phase))


@writes(ops.Size)
def _size(w: Emitter, op: ops.Size) -> Var:
    return w.size(op.size)


@writes(ops.Arange)
def _arange(w: Emitter, op: ops.Arange) -> Var:
    return w.mb.range_1d(start=np.int32(0), end=w.size(op.length), step=np.int32(1))
