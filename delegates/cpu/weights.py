"""Packing weights, biases and scales into the layouts that `native/kernels/` describes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pocketgraph.delegates.cpu.abi import PG
from pocketgraph.delegates.cpu.target import KernelSet
from pocketgraph.delegates.cpu.tensors import Tensor
from pocketgraph.runtime.delegate import ALIGNMENT
from pocketgraph.schema.graph import Value
from pocketgraph.schema.integer import centred, quantization
from pocketgraph.schema.records import record
from pocketgraph.schema.types import Array, DType

# Winograd's G for each size of tile, times what makes it whole, and the square of that factor.
_WINOGRAD = {
    2: (np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]), 4),
    4: (np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 6]]), 576),
}


@record
class Packed:
    weights: Tensor
    format: int = PG.AS_READ
    scales: Tensor | None = None
    block: int = 0
    has_zero_points: bool = False


class Arrangement(NamedTuple):
    """How a weight becomes the filters of a kernel: (groups, outputs, height, width, inputs)."""

    groups: int = 1
    merged: int = 1
    """This many narrow groups become one, with zeros between them, to fill a vector."""
    taps: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    """The lines and pixels of the window that are used, in order, if not all."""
    dilated: bool = False

    def filters(self, weight: Array) -> Array:
        if weight.ndim == 2:
            weight = weight[:, None, None, :]
        if self.taps is not None:
            weight = weight.take(self.taps[0], 1).take(self.taps[1], 2) if all(self.taps) else 0 * weight[:, :1, :1]
        _, height, width, inputs = weight.shape
        narrow = weight.reshape(self.groups // self.merged, self.merged, -1, height, width, inputs)
        if self.merged == 1:
            return narrow[:, 0]
        wide = np.zeros((*narrow.shape[:5], self.merged, inputs), weight.dtype)
        for i in range(self.merged):
            wide[:, i, :, :, :, i] = narrow[:, i]
        return wide.reshape(len(wide), -1, height, width, self.merged * inputs)

    def runs(self, weight: Array) -> Array:
        """(groups, outputs, runs, weights), where a run is a part of the window whose inputs lie together."""
        filters = self.filters(weight)
        groups, outputs, _, width, inputs = filters.shape
        return filters.reshape(groups, outputs, -1, inputs if groups > 1 or self.dilated else width * inputs)

    def rows(self, weight: Array, unit: int) -> Array:
        """(groups, outputs, steps): a step is `unit` weights seen as one number. Runs are padded to whole steps."""
        steps = _in_steps(self.runs(weight), unit)
        return steps.reshape(*steps.shape[:2], -1)


def _padded(x: Array, axis: int, multiple: int) -> Array:
    missing = -x.shape[axis] % multiple
    return (
        np.concatenate([x, np.zeros((*x.shape[:axis], missing, *x.shape[axis + 1 :]), x.dtype)], axis) if missing else x
    )


def _in_steps(x: Array, unit: int) -> Array:
    return np.ascontiguousarray(_padded(x, x.ndim - 1, unit)).view(f"u{unit * x.itemsize}")


def _aligned(count: int, dtype: np.dtype[np.generic]) -> Array:
    memory = np.empty(count * dtype.itemsize + ALIGNMENT, np.uint8)
    start = -memory.__array_interface__["data"][0] % ALIGNMENT
    return memory[start : start + count * dtype.itemsize].view(dtype)


def _panels(rows: Array, lanes: int, columns: int) -> Tensor:
    """(groups, outputs, steps) as [group][panel][step][column]. The last panel has as few vectors as will do."""
    rows = _padded(rows, 1, lanes)
    groups, outputs, steps = rows.shape
    packed, whole = _aligned(rows.size, rows.dtype), outputs // columns * columns
    by_group = packed.reshape(groups, -1)
    for first, count, width in (0, whole, columns), (whole, outputs - whole, outputs - whole):
        if count:
            target = by_group[:, first * steps : (first + count) * steps].reshape(groups, -1, steps, width)
            target[...] = rows[:, first : first + count].reshape(groups, -1, width, steps).swapaxes(2, 3)
    return Tensor.constant(packed.view(np.uint8))


def integers(weight: Value) -> Array:
    """The stored weights less their zero points: int8 if they fit, or else int16."""
    if quantization(weight).symmetric and weight.dtype is not DType.UINT8:
        return weight.elements
    wide = centred(weight, weight.elements, np.int16)
    return wide.astype(np.int8) if wide.min() >= -128 and wide.max() <= 127 else wide


def pack_integers(weights: Array, arrangement: Arrangement, arithmetic: int, kernels: KernelSet) -> Packed:
    packed = _panels(
        arrangement.rows(weights, kernels.dot if arithmetic == PG.BYTES else 2), kernels.lanes, kernels.columns
    )
    return Packed(packed, PG.NARROW_PAIRS if arithmetic == PG.PAIRS and weights.itemsize == 1 else PG.AS_READ)


def pack_floats(weight: Value, arrangement: Arrangement, kernels: KernelSet) -> Packed:
    """Float16 and quantized weights stay that small, unless their scales follow no layout that a kernel has."""
    if weight.quantization is not None and (packed := _pack_scaled(weight, arrangement, kernels)):
        return packed
    halves = weight.dtype is DType.FLOAT16
    rows = arrangement.rows(weight.elements if halves else weight.real, 1)
    return Packed(_panels(rows, kernels.lanes, kernels.columns), PG.HALVES if halves else PG.AS_READ)


def _pack_scaled(weight: Value, arrangement: Arrangement, kernels: KernelSet) -> Packed | None:
    found, shape = quantization(weight), weight.type.static_shape
    if weight.dtype.bits > 8 or arrangement.merged > 1 or (arrangement.taps is not None and not all(arrangement.taps)):
        return None
    if found.axis not in ((len(shape) - 1,) if found.block_size else (None, 0)):
        return None
    unsigned = weight.dtype is DType.UINT8
    rows = arrangement.rows((weight.elements ^ 128).view(np.int8) if unsigned else weight.elements, 1)
    groups, outputs, depth = rows.shape
    block, numbers = found.block_size or depth, [found.scales, (found.zero_points - 128 * unsigned).astype(np.float32)]
    if not found.block_size:
        numbers = [np.broadcast_to(x, shape[0]).reshape(groups, outputs, 1) for x in numbers]
    elif shape[-1] % block == 0 or depth == shape[-1]:
        numbers = [arrangement.filters(x).reshape(groups, outputs, -1) for x in numbers]
    else:
        return None
    has_zero_points = bool(numbers[1].any())
    scales = np.stack(numbers[: 1 + has_zero_points], axis=-1).reshape(groups, outputs, -1)
    nibbles = weight.dtype is DType.INT4 and block % 2 == 0 and shape[-1] % 2 == 0
    if nibbles:
        rows = rows[..., ::2] & 15 | rows[..., 1::2] << 4
    return Packed(
        _panels(rows, kernels.lanes, kernels.columns),
        PG.SCALED_NIBBLES if nibbles else PG.SCALED_BYTES,
        _panels(scales, kernels.lanes, kernels.columns),
        block,
        has_zero_points,
    )


def pack_winograd(weights: Array, tile: int, kernels: KernelSet) -> Packed:
    """For float32 or int8 weights. Points run down the columns of the transformed window."""
    transform, factor = _WINOGRAD[tile]
    real = weights.dtype == np.float32
    both = np.einsum("yi,xj->xyij", transform, transform).reshape(-1, 9) / (factor if real else 1)
    outputs, inputs = len(weights), weights.shape[3]
    points, steps = len(both), inputs if real else -(-inputs // 2)
    packed = _aligned(-(-outputs // kernels.lanes) * kernels.lanes * points * steps, np.dtype(np.float32))
    for first in range(0, outputs, kernels.columns):
        panel = _padded(_padded(weights[first : first + kernels.columns], 0, kernels.lanes), 3, 1 if real else 2)
        taps = panel.reshape(len(panel), 9, steps, -1).transpose(1, 2, 0, 3).astype(np.float32, order="C")
        target = packed[first * points * steps : (first + len(panel)) * points * steps]
        (target if real else target.view(np.int16))[:] = (both.astype(np.float32) @ taps.reshape(9, -1)).ravel()
    return Packed(Tensor.constant(packed.view(np.uint8)))


def pack_depthwise(weights: Array, arithmetic: int, kernels: KernelSet) -> Tensor:
    words = _in_steps(weights[..., 0], 4) if arithmetic == PG.BYTES else weights.astype(np.float32)
    return _panels(words.reshape(1, len(weights), -1), kernels.lanes, kernels.lanes)


def pack_thin(weights: Array, arrangement: Arrangement, kernels: KernelSet) -> Tensor:
    return _panels(_padded(arrangement.runs(weights), 3, kernels.lanes).reshape(1, 1, -1), 1, 1)


def pack_channels(
    outputs: int, groups: int, kernels: KernelSet, bias: Array | None = None, scales: Array | None = None,
    weight_sums: Array | None = None, real_bias: Array | None = None,
) -> Tensor:  # fmt: skip
    """The numbers of each output channel: float32, or integers of which the low 32 bits are kept."""
    fields = np.zeros((outputs, 4), np.uint32)
    for i, field in enumerate((bias, scales, weight_sums, real_bias)):
        if field is not None:
            fields[:, i] = field.view(np.uint32) if field.dtype == np.float32 else field.astype(np.uint32)
    return _panels(fields.reshape(groups, -1, 4), kernels.lanes, kernels.lanes)
