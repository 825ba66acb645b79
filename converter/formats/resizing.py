"""Resizing in any convention and at any size as weighted sums of gathers, for a format that lacks that form."""

from collections.abc import Iterator
from functools import reduce

import numpy as np

from pocketgraph.converter.formats.formulas import Term
from pocketgraph.schema import dims, ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.graph import Value
from pocketgraph.schema.ops import Coordinates, Interpolation, Nearest
from pocketgraph.schema.types import DType

_OFFSETS = {Interpolation.NEAREST: (0,), Interpolation.LINEAR: (0, 1), Interpolation.CUBIC: (-1, 0, 1, 2)}


def resized(b: Builder, op: ops.Resize, x: Value) -> Value:
    for axis in 2, 1:
        terms = []
        for pixels, weights in taps(b, op, axis - 1, x.shape[axis]):
            term = b(ops.Gather(axis), x, pixels)
            if op.interpolation is not Interpolation.NEAREST:
                term = b.times(term, b.along(b.cast(weights, x.type.real.dtype), axis, 4))
            terms.append(term)
        x = reduce(b.plus, terms)
    return x


def taps(b: Builder, op: ops.Resize, axis: int, length: dims.Dim) -> Iterator[tuple[Value, Value]]:
    """The columns of `Resize.taps`, as int32 and float32. For free sizes, they are worked out as the model runs."""
    count = op.size[axis]
    if isinstance(length, int) and isinstance(count, int):
        for pixels, weights in zip(*(table.T for table in op.taps(axis, length)), strict=True):
            yield b.constant(pixels.astype(np.int32)), b.constant(weights.astype(np.float32))
        return

    def floats(x: Value | dims.Dim) -> Term:
        return Term(b, b.tensor(x, DType.FLOAT32))

    index, last = floats(b(ops.Arange(count))), floats(length - 1)
    if op.coordinates is Coordinates.ALIGN_CORNERS:
        position = index * (last / floats(dims.maximum(count - 1, 1)))
    else:
        step = op.steps[axis] or floats(length) / floats(count)
        position = (index + 0.5) * step - 0.5 if op.coordinates is Coordinates.HALF_PIXEL else index * step
    function, shift = (op.nearest if op.interpolation is Interpolation.NEAREST else Nearest.FLOOR).rule
    first = (position + shift)(function)
    for offset in _OFFSETS[op.interpolation]:
        d = (position - (first + offset))("abs")
        if op.interpolation is not Interpolation.CUBIC:
            weight = 1 - d
        else:
            weight = (d * 1.25 - 2.25) * d * d + 1 if offset in (0, 1) else (((d - 5) * d + 8) * d - 4) * -0.75
        pixel = (first + offset).apply(ops.RELU).binary(ops.BinaryKind.MINIMUM, last)
        yield b.cast(pixel.value, DType.INT32), weight.value
