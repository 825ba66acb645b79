"""Slices, whose bounds may be known beforehand, follow from shapes, or be computed as the model runs."""

from __future__ import annotations

from pocketgraph.converter.formats.tflite.reader.call import Call, converts
from pocketgraph.converter.formats.tflite.reader.items import Complex, Item, Variant, Window
from pocketgraph.converter.formats.tflite.reader.movement import also_complex
from pocketgraph.schema import limits, ops, selection
from pocketgraph.schema.builder import axis_of
from pocketgraph.schema.dims import Dim, Shape
from pocketgraph.schema.errors import require
from pocketgraph.schema.graph import Value
from pocketgraph.schema.types import DType

_OPEN_END = 1 << 62


@converts("SLICE")
def slice_(call: Call) -> Item:
    if isinstance(item := call.item(0), Complex):
        real, imaginary = (slice_(call.with_items([x, *call.items[1:]])) for x in (item.real, item.imaginary))
        if not isinstance(real, Value) or not isinstance(imaginary, Value):
            raise Variant("of complex numbers, with a length that depends on data")
        return Complex(real, imaginary)
    x, starts, size = call.operand(0), call.indices(1), call.indices(2)
    if starts is None or size is None or not len(starts) == len(size) == x.type.rank:
        raise Variant("without a start and a size for each axis")
    shape = tuple(extent - start if n == -1 else n for extent, start, n in zip(x.shape, starts, size, strict=True))
    if not call.are_sizes(shape):
        return Window(x, call.operand(1, 1), call.operand(2, 1), starts, shape)
    if not call.are_sizes(starts):
        return call(ops.DynamicSlice(shape), x, call.operand(1))
    return call(ops.Slice(starts, shape, (1,) * x.type.rank), x)


def _picked(call: Call, x: Value, count: int) -> tuple[Value, Shape, Shape]:
    """`x` with its begins and ends, after taking each `x[i]` whose `i` only the running model knows, as in a loop."""
    begins, ends = list(call.indices(1) or ()), list(call.indices(2) or ())
    if not len(begins) == len(ends) == count:
        raise Variant("without a begin and an end for each index")
    by_axis = not (call.option("ellipsis_mask") or call.option("new_axis_mask") or call.option("offset"))
    for axis in range(min(count, x.type.rank) if by_axis else 0):
        if call.option("shrink_axis_mask") >> axis & 1 and not call.are_sizes([begins[axis], ends[axis]]):
            if not call.option("begin_mask") >> axis & 1:
                x = call(ops.Gather(axis), x, call.slice(call.operand(1, 1), 0, axis, 1))
            begins[axis], ends[axis] = 0, 1
    for axis in range(min(count, x.type.rank) if by_axis and not call.scope.depth else 0):
        if not call.are_sizes([begins[axis], ends[axis]]):
            step = call.integers(3)[axis]
            first, last = (
                call.tensor(side * _OPEN_END * (1 if step > 0 else -1), DType.INT64)
                if call.option(f"{name}_mask") >> axis & 1
                else call.pick(call.operand(position, 1), 0, axis)
                for position, name, side in ((1, "begin", -1), (2, "end", 1))
            )
            x = selection.computed_slice(call.scope, x, axis, first, last, 1 if step > 0 else -1)
            x = x if step > 0 else call.flip(x, axis)  # What follows takes all of this axis, with the step.
            begins[axis], ends[axis] = (0, _OPEN_END) if step > 0 else (-1, -_OPEN_END)
    if not call.are_sizes([*begins, *ends]):
        raise Variant("with a range that depends on data")
    return x, tuple(begins), tuple(ends)


@converts("STRIDED_SLICE")
@also_complex
def strided_slice(call: Call) -> Value:
    """Entry `i` of its inputs, with bit `i` of its masks, is one item of a NumPy index."""
    x, steps = call.operand(0), call.integers(3)
    limits.RANK.check(len(steps) // 2, "its index")

    def flagged(mask: str, i: int) -> bool:
        return bool(call.option(f"{mask}_mask") >> i & 1)

    x, begins, ends = _picked(call, x, len(steps))
    ellipsis = next((i for i in range(len(steps)) if flagged("ellipsis", i)), len(steps))
    skipped = x.type.rank - sum(i != ellipsis and not flagged("new_axis", i) for i in range(len(steps)))
    require(skipped >= 0, f"it has more indices than a tensor of shape {x.shape} has axes")
    ranges: list[tuple[Dim, Dim, int]] = []
    shape: list[Dim] = []
    for i in range(max(len(steps), ellipsis + 1)):
        if i == ellipsis:
            shape += (passed := x.shape[len(ranges) : len(ranges) + skipped])
            ranges += [(0, size, 1) for size in passed]
        elif flagged("new_axis", i):
            shape.append(1)
        elif flagged("shrink_axis", i):
            index = 0 if flagged("begin", i) else begins[i]
            ranges.append((index + x.shape[len(ranges)] if index < 0 else index, 1, 1))
        else:
            end = begins[i] + ends[i] if call.option("offset") else ends[i]
            bounds = None if flagged("begin", i) else begins[i], None if flagged("end", i) else end
            ranges.append((*ops.Slice.extent(x.shape[len(ranges)], *bounds, steps[i]), steps[i]))
            shape.append(ranges[-1][1])
    if any(part != (0, size, 1) for part, size in zip(ranges, x.shape, strict=True)):
        x = call(ops.Slice(*zip(*ranges, strict=True)), x)
    return call.reshape(x, shape)


@converts("REVERSE_V2")
def reverse(call: Call) -> Value:
    x = call.operand(0)
    for axis in {axis_of(axis, x.type.rank) for axis in call.integers(1)}:
        x = call.flip(x, axis)
    return x
