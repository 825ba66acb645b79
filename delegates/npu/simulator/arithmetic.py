"""What the MAC array and the vector unit compute. Accumulators have 64 bits.

Each function takes an instruction and a way to read SRAM, and gives the elements of the instruction's target.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from pocketgraph.delegates.npu import isa
from pocketgraph.delegates.npu.machine import ceil_div
from pocketgraph.delegates.npu.view import Element, View
from pocketgraph.schema import fixed_point, integer_norm
from pocketgraph.schema.types import Array

Read: TypeAlias = Callable[[View], Array]
Index: TypeAlias = tuple[slice, slice]

_RESAMPLE_BITS = 11
_BEYOND = 1 << 20  # Further from zero than any centred element or clamp.
_COMBINE: dict[isa.Combine, tuple[np.ufunc, int]] = {
    isa.Combine.SUM: (np.add, 0),
    isa.Combine.MAX: (np.maximum, -_BEYOND),
    isa.Combine.MIN: (np.minimum, _BEYOND),
}


def _finish_product(total: Array, op: isa.Convolve | isa.Matmul, read: Read) -> Array:
    if op.target.element is not Element.FLOAT32:
        return _finish(total, op.stage, read(op.scales))
    low, high = np.array([op.stage.low, op.stage.high], np.int32).view(np.float32)
    return np.asarray(np.clip(total.astype(np.float32) * read(op.scales), low, high))


def _finish(total: Array, stage: isa.Stage, scales: Array | None = None) -> Array:
    steps = total if scales is None else _scaled(total, stage, scales)
    return np.asarray(np.minimum(np.maximum(steps + stage.zero_point, stage.low), stage.high)).astype(np.int32)


def _scaled(total: Array, stage: isa.Stage, scales: Array) -> Array:
    match stage.scaling:
        case isa.Scaling.FLOAT:
            return np.asarray(np.rint(total.astype(np.float32) * scales))
        case isa.Scaling.FIXED:
            return isa.unpack_multiplier(scales).scale(total)
        case isa.Scaling.WIDE:
            return isa.unpack_multiplier(scales).scale_wide(total)
        case isa.Scaling.DIVIDE:
            stored = total + scales * stage.zero_point
            return np.asarray(np.sign(stored) * ((np.abs(stored) + scales // 2) // scales) - stage.zero_point)


def _look_up(table: Array, elements: Array, source: View) -> Array:
    return table.ravel().take(elements.astype(np.int32) - source.element.range[0], mode="clip")


def _overlaps(window: isa.Window, axis: int, source: int, target: int) -> Iterator[tuple[int, slice, slice]]:
    """For each tap along one axis: the outputs for which it lies inside the source, and what they read."""
    stride = window.strides[axis]
    for tap in range(window.size[axis]):
        offset = tap * window.dilations[axis] - window.padding[axis]
        first, stop = max(ceil_div(-offset, stride), 0), min(ceil_div(source - offset, stride), target)
        if first < stop:
            yield tap, slice(first, stop), slice(first * stride + offset, (stop - 1) * stride + offset + 1, stride)


def _taps(window: isa.Window, source: View, target: View) -> Iterator[tuple[int, Index, Index]]:
    across = list(_overlaps(window, 1, source.shape[1], target.shape[1]))
    for row, rows_out, rows_in in _overlaps(window, 0, source.shape[0], target.shape[0]):
        for column, columns_out, columns_in in across:
            yield row * window.size[1] + column, (rows_out, columns_out), (rows_in, columns_in)


def _convolve(op: isa.Convolve, read: Read) -> Array:
    # float64 holds these sums exactly, and lets BLAS do them.
    x = read(op.source).astype(np.float64) - op.zero_points[0]
    weights = read(op.weights).astype(np.float64) - op.zero_points[1]
    channels, _, depth = weights.shape
    total = np.zeros(op.target.shape)
    for tap, outputs, inputs in _taps(op.window, op.source, op.target):
        patch = x[inputs]
        if depth == 1 and op.groups == channels:
            total[outputs] += patch * weights[:, tap, 0].copy()
        else:
            filters = weights[:, tap].reshape(op.groups, -1, depth).transpose(0, 2, 1)
            products = patch.reshape(-1, op.groups, depth).transpose(1, 0, 2) @ filters
            total[outputs] += products.transpose(1, 0, 2).reshape(*patch.shape[:2], channels)
    sums = total.astype(np.int64)
    result = _finish_product(sums if op.bias is None else sums + read(op.bias), op, read)
    return result if op.table is None else _look_up(read(op.table), result, op.target)


def _centred(
    op: isa.Matmul | isa.Add | isa.AddFixed | isa.Multiply, read: Read, dtype: type = np.int64
) -> tuple[Array, Array]:
    return read(op.first).astype(dtype) - op.zero_points[0], read(op.second).astype(dtype) - op.zero_points[1]


def _matmul(op: isa.Matmul, read: Read) -> Array:
    first, second = _centred(op, read, np.float64)
    return _finish_product((first.swapaxes(0, 1) @ second.swapaxes(0, 1)).swapaxes(0, 1).astype(np.int64), op, read)


def _pool(op: isa.Pool, read: Read) -> Array:
    combine, start = _COMBINE[op.combine]
    x, total = read(op.source).astype(np.int64) - op.zero_point, np.full(op.target.shape, start, np.int64)
    for _, outputs, inputs in _taps(op.window, op.source, op.target):
        combine(total[outputs], x[inputs], out=total[outputs])
    return _finish(total, op.stage, read(op.scales) if op.scales else None)


def _reduce(op: isa.Reduce, read: Read) -> Array:
    combine, start = _COMBINE[op.combine]
    axes = tuple(axis for axis, size in enumerate(op.target.shape) if size == 1)
    total = combine.reduce(read(op.source).astype(np.int64) - op.zero_point, axes, keepdims=True, initial=start)
    return _finish(total, op.stage, read(op.scales) if op.scales else None)


def _rescale(op: isa.Rescale, read: Read) -> Array:
    is_float = op.stage.scaling is isa.Scaling.FLOAT
    scale = np.array(op.scale, np.int32).view(np.float32) if is_float else np.array(op.scale, np.int64)
    return _finish(read(op.source).astype(np.int64) - op.zero_point, op.stage, scale)


def _add(op: isa.Add, read: Read) -> Array:
    first, second = _centred(op, read)
    total = first * op.multipliers[0] + second * op.multipliers[1] + (1 << op.shift - 1)
    return _finish(total >> op.shift, op.stage)


def _add_fixed(op: isa.AddFixed, read: Read) -> Array:
    (a, b), (first, second, last) = _centred(op, read), map(isa.unpack_multiplier, op.multipliers)
    return _finish(last.scale(first.scale(a << op.headroom) + op.sign * second.scale(b << op.headroom)), op.stage)


def _multiply(op: isa.Multiply, read: Read) -> Array:
    first, second = _centred(op, read)
    return _finish(first * second, op.stage, read(op.scales))


def _powers(op: isa.Softmax, read: Read) -> Array:
    """A table may stop early: distances beyond it take its last entry."""
    x = read(op.source).astype(np.int32)
    return np.asarray(read(op.powers).ravel().take(x.max(op.axis, keepdims=True) - x, mode="clip"), np.int64)


def _softmax(op: isa.Softmax, read: Read) -> Array:
    powers = _powers(op, read)
    if op.unit is None:
        return _finish(fixed_point.softmax_steps(powers, op.axis), op.stage)
    return _finish((powers * (op.unit // powers.sum(op.axis, keepdims=True)) + (1 << 31)) >> 32, op.stage)


def _normalize(op: isa.Normalize, read: Read) -> Array:
    scaling = integer_norm.NormScaling(op.epsilon, op.shift, read(op.gains), read(op.offsets))
    return _finish(
        integer_norm.norm_steps(read(op.source).astype(np.int64) - op.zero_point, op.centres, scaling), op.stage
    )


def _resample(op: isa.Resample, read: Read) -> Array:
    x = read(op.source).astype(np.int64)
    passes = [(0, op.rows, op.origin[0]), (1, op.columns, op.origin[1])]
    # Both orders give the same bits. The one that shrinks first keeps the array between them small.
    for axis, table, origin in sorted(passes, key=lambda item: item[1].shape[item[0]] > x.shape[item[0]]):
        taps = read(table).reshape(-1, 3).astype(np.int64)
        pixels, weight = taps[:, :2] - origin, taps[:, 2].reshape((-1, 1, 1)[: 3 - axis])
        if pixels.min() < 0 or pixels.max() >= x.shape[axis]:
            raise isa.Trap("the NPU trapped in a resample: a pixel is out of range")
        x = x.take(pixels[:, 0], axis) * ((1 << _RESAMPLE_BITS) - weight) + x.take(pixels[:, 1], axis) * weight
    return (x + (1 << 2 * _RESAMPLE_BITS - 1)) >> 2 * _RESAMPLE_BITS


class IndexTrap(isa.Trap):
    """The one trap that depends on data."""

    def __init__(self, operation: isa.Operation, index: int, size: int) -> None:
        super().__init__(f"index {index} is out of range for an axis of {size}")
        self.node = operation.node


def checked_indices(operation: isa.Operation, indices: Array, size: int) -> Array:
    if len(wrong := indices[(indices < -size) | (indices >= size)]):
        raise IndexTrap(operation, int(wrong[0]), size)
    return indices


def _gather(op: isa.Gather, read: Read) -> Array:
    return read(op.source).take(checked_indices(op, read(op.indices), op.source.shape[1]).ravel(), axis=1)


def _copy(op: isa.Copy, read: Read) -> Array:
    return read(op.source) if op.table is None else _look_up(read(op.table), read(op.source), op.source)


def _fill(op: isa.Fill, read: Read) -> Array:
    return np.asarray(op.value)


RESULTS: dict[type[isa.Operation], Callable[[Any, Read], Array]] = {
    isa.Convolve: _convolve,
    isa.Depthwise: _convolve,
    isa.Matmul: _matmul,
    isa.Pool: _pool,
    isa.Reduce: _reduce,
    isa.Rescale: _rescale,
    isa.Add: _add,
    isa.AddFixed: _add_fixed,
    isa.Multiply: _multiply,
    isa.Softmax: _softmax,
    isa.Normalize: _normalize,
    isa.Resample: _resample,
    isa.Gather: _gather,
    isa.Copy: _copy,
    isa.Fill: _fill,
}
