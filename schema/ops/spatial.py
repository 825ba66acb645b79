"""Convolution, pooling and resizing, on images of shape (batch, height, width, channels).

Padding is (top, bottom, left, right), in explicit numbers. A one-dimensional op is the case of height 1.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pocketgraph.schema import dims, limits
from pocketgraph.schema.dims import Dim, Shape
from pocketgraph.schema.errors import Error, require
from pocketgraph.schema.op import UNBOUNDED, Bounds, Op
from pocketgraph.schema.ops.base import (
    check_bounds,
    check_rank,
    check_shape,
    check_sizes,
    float_dtype,
)
from pocketgraph.schema.ops.families import Weighted
from pocketgraph.schema.types import Array, DType, TensorType

Pair: TypeAlias = tuple[int, int]
Padding: TypeAlias = tuple[Dim, Dim, Dim, Dim]
NO_PADDING: Padding = (0, 0, 0, 0)

_TILE_ELEMENTS = 1 << 24
"""A convolution copies about so many elements of its windows at a time."""


class Spatial(Op, abstract=True):
    """Its first input and its output are images: (batch, height, width, channels)."""


class Windowed(Spatial, abstract=True):
    """It slides a window over the padded image."""

    strides: Pair
    padding: Padding
    dilations = (1, 1)

    def window_size(self, inputs: Sequence[TensorType]) -> Pair:
        """The window's height and width in taps, for inputs of these types."""
        height, width = dims.static(inputs[1].shape[1:3])
        return height, width


class Pool(Windowed, abstract=True):
    window: Pair

    def window_size(self, inputs: Sequence[TensorType]) -> Pair:
        return self.window


def same_padding(size: Dim, window: int, stride: int = 1, dilation: int = 1) -> tuple[Dim, Dim]:
    """The padding before and after that gives `ceil(size / stride)` outputs. An odd element goes after."""
    reach = (window - 1) * dilation + 1
    total = (dims.ceil_div(size, stride) - 1) * stride + reach - size
    if reach < stride:  # Only then can it be negative. A needless maximum would make symbolic sizes grow by the layer.
        total = dims.maximum(total, 0)
    return total // 2, total - total // 2


def ceil_padding(size: Dim, window: int, stride: int, before: Dim, after: Dim, dilation: int = 1) -> Dim:
    """The padding after that gives the outputs of `ceil_mode`, whose last window must start before the padding."""
    reach = (window - 1) * dilation + 1
    overhanging = after + stride - 1  # With this much, rounding down gives what rounding up would.
    enough = dims.minimum(overhanging, reach - 1)
    if isinstance(size, int):
        return dims.maximum(enough - (size + before + enough - reach) % stride, 0)
    return enough


def _check_canvas(subject: str, x: TensorType, sizes: Sequence[Dim], channels: Dim) -> None:
    """Padding or cropping can make the image that an op works on far larger than any of its tensors."""
    if dims.is_static(sizes):
        least = (max(dims.bounds(size)[0], 1) for size in (x.shape[0], *sizes, channels))
        limits.TENSOR_BYTES.check(math.prod(least) * x.dtype.bits // 8, subject)


def _slid(x: TensorType, window: Shape, strides: Pair, dilations: Pair, padding: Padding) -> Shape:
    """The output's batch, height and width."""
    check_rank("input", x, 4)
    require(min(*dims.static(window), *strides, *dilations) >= 1, "its window, strides and dilations must be positive")
    require(not any(dims.at_most(amount, -1) for amount in padding), "its padding is negative")
    padded = [x.shape[1 + i] + padding[2 * i] + padding[2 * i + 1] for i in range(2)]
    _check_canvas("its padded input", x, padded, x.shape[3])
    sizes = [(padded[i] - (window[i] - 1) * dilations[i] - 1) // strides[i] + 1 for i in range(2)]
    if any(dims.at_most(size, 0) for size in sizes):
        raise Error(f"an image of {x.shape[1]}x{x.shape[2]} is too small for its window of {window[0]}x{window[1]}")
    return x.shape[0], *sizes


def windows(
    x: Array, window: tuple[int, ...], strides: Pair, dilations: Pair, padding: Padding, fill: float = 0
) -> Array:
    """A view of the padded image with axes (batch, row, column, window row, window column, channel)."""
    top, bottom, left, right = dims.static(padding)
    if top or bottom or left or right:
        batch, height, width, channels = x.shape
        padded = np.full((batch, top + height + bottom, left + width + right, channels), fill, x.dtype)
        padded[:, top : top + height, left : left + width] = x
        x = padded
    reach = [(size - 1) * dilation + 1 for size, dilation in zip(window, dilations, strict=True)]
    view: Array = sliding_window_view(x, reach, (1, 2))  # type: ignore[call-overload, unused-ignore]
    return view[:, :: strides[0], :: strides[1], :, :: dilations[0], :: dilations[1]].transpose(0, 1, 2, 4, 5, 3)


def _taps(view: Array) -> Iterator[Array]:
    return (view[:, :, :, row, column] for row, column in np.ndindex(view.shape[3:5]))


def _check_filter(x: TensorType, weight: TensorType, bias: TensorType | None, groups: int) -> DType:
    check_rank("input", x, 4)
    check_rank("weight", weight, 4)
    require(groups >= 1 and min(weight.static_shape) >= 1, "its weight is empty, or it has no groups")
    if weight.shape[0] % groups or not dims.may_equal(x.shape[3], weight.shape[3] * groups):
        raise Error(f"its input has {x.shape[3]} channels, but its weight takes {weight.shape[3]} in {groups} group(s)")
    if bias is not None:
        check_shape("bias", bias, weight.shape[:1])
    return float_dtype(x, weight, bias)


@dataclass(frozen=True)
class Conv(Weighted, Windowed):
    """The weight is (output channels, height, width, input channels / groups). Depthwise has a group per channel."""

    strides: Pair = (1, 1)
    padding: Padding = NO_PADDING
    dilations: Pair = (1, 1)
    groups: int = 1
    clamp: Bounds = UNBOUNDED
    dynamic: bool = False
    """Each image is quantized on its own. The weight must be int8."""

    def infer(self, x: TensorType, weight: TensorType, bias: TensorType | None = None) -> TensorType:
        check_bounds(self.clamp)
        dtype = _check_filter(x, weight, bias, self.groups)
        return TensorType(
            dtype, (*_slid(x, weight.shape[1:3], self.strides, self.dilations, self.padding), weight.shape[0])
        )

    def products(self, x: Array, weight: Array) -> Array:
        return self._window_products(windows(x, weight.shape[1:3], self.strides, self.dilations, self.padding), weight)

    def _window_products(self, view: Array, weight: Array) -> Array:
        outputs, height, width, depth = weight.shape
        positions = view.shape[:3]
        count = math.prod(positions)
        copies_windows = self.groups == 1 or depth > 1
        if copies_windows and view.size > _TILE_ELEMENTS and count > 1:
            axis = positions.index(max(positions))
            return np.concatenate([self._window_products(half, weight) for half in np.array_split(view, 2, axis)], axis)
        if self.groups == 1:
            return np.asarray(view.reshape(count, height * width * depth) @ weight.reshape(outputs, -1).T).reshape(
                *positions, outputs
            )
        if depth == 1:
            filters = weight.reshape(self.groups, -1, height * width)
            total = np.zeros((*positions, *filters.shape[:2]), view.dtype)
            for i, tap in enumerate(_taps(view)):
                total += tap[..., None] * np.ascontiguousarray(filters[..., i])
            return total.reshape(*positions, outputs)
        patches = view.reshape(count, height * width, self.groups, depth).transpose(2, 0, 1, 3)
        filters = weight.reshape(self.groups, outputs // self.groups, -1).transpose(0, 2, 1)
        grouped: Array = patches.reshape(self.groups, count, height * width * depth) @ filters
        return grouped.transpose(1, 0, 2).reshape(*positions, outputs)


@dataclass(frozen=True)
class ConvTranspose(Weighted, Spatial):
    """Each input pixel adds its product with the weight, unflipped, to the output at `stride` times its position.

    The weight is laid out as for `Conv`. `crop` is taken off the full result; a negative amount extends it with zeros,
    before the bias, which is what other formats call output padding.
    """

    strides: Pair = (1, 1)
    crop: Padding = NO_PADDING
    dilations: Pair = (1, 1)
    groups: int = 1
    clamp: Bounds = UNBOUNDED

    def multiply_accumulates(self, inputs: Sequence[TensorType], output: TensorType) -> int:
        return inputs[0].size // inputs[0].static_shape[3] * inputs[1].size

    def infer(self, x: TensorType, weight: TensorType, bias: TensorType | None = None) -> TensorType:
        check_bounds(self.clamp)
        dtype = _check_filter(x, weight, bias, self.groups)
        require(min(*self.strides, *self.dilations) >= 1, "its strides and dilations must be positive")
        require(0 not in x.shape[1:3], "its input is empty")
        full = [self._full(x.shape, weight.shape, i) for i in range(2)]
        extended = [full[i] - sum(dims.minimum(crop, 0) for crop in self.crop[2 * i : 2 * i + 2]) for i in range(2)]
        _check_canvas("its result before the crop", x, extended, weight.shape[0])
        sizes = (full[i] - self.crop[2 * i] - self.crop[2 * i + 1] for i in range(2))
        return TensorType(dtype, check_sizes((x.shape[0], *sizes, weight.shape[0])))

    def _full(self, x: Shape, weight: Shape, i: int) -> Dim:
        return (x[1 + i] - 1) * self.strides[i] + (weight[1 + i] - 1) * self.dilations[i] + 1

    def products(self, x: Array, weight: Array) -> Array:
        batch, height, width, _ = x.shape
        outputs, _, _, depth = weight.shape
        top, bottom, left, right = dims.static(self.crop)
        rows, columns = (int(self._full(x.shape, weight.shape, i)) for i in range(2))
        up, back = max(-top, 0), max(-left, 0)
        full = np.zeros((batch, up + rows + max(-bottom, 0), back + columns + max(-right, 0), outputs), x.dtype)
        pixels = x.reshape(-1, self.groups, depth).transpose(1, 0, 2)
        for i, j in np.ndindex(weight.shape[1:3]):
            tap = pixels @ weight[:, i, j].reshape(self.groups, -1, depth).transpose(0, 2, 1)
            target = full[
                :, up + i * self.dilations[0] :: self.strides[0], back + j * self.dilations[1] :: self.strides[1]
            ]
            target[:, :height, :width] += tap.transpose(1, 0, 2).reshape(batch, height, width, outputs)
        return full[:, up + top : up + rows - bottom, back + left : back + columns - right]


@dataclass(frozen=True)
class MaxPool(Pool):
    """Padding never wins."""

    window: Pair
    strides: Pair = (1, 1)
    padding: Padding = NO_PADDING
    dilations: Pair = (1, 1)

    moved_inputs = slice(1)

    def infer(self, x: TensorType) -> TensorType:
        require(x.dtype is not DType.BOOL, "it takes numbers, not bool")
        return x.with_shape((*_slid(x, self.window, self.strides, self.dilations, self.padding), x.shape[3]))

    def compute(self, x: Array) -> Array:
        least = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
        taps = _taps(windows(x, self.window, self.strides, self.dilations, self.padding, least))
        result = next(taps).copy()
        for tap in taps:
            np.maximum(result, tap, out=result)
        return result


@dataclass(frozen=True)
class AveragePool(Pool):
    window: Pair
    strides: Pair = (1, 1)
    padding: Padding = NO_PADDING
    counted: Padding = NO_PADDING
    """How much of the padding counts as zeros in the average. The overhang of `ceil_mode` never does."""

    @property
    def linear(self) -> bool:
        return True

    def infer(self, x: TensorType) -> TensorType:
        float_dtype(x)
        require(not any(dims.at_most(amount, -1) for amount in self.counted), "its counted padding is negative")
        return x.with_shape((*_slid(x, self.window, self.strides, (1, 1), self.padding), x.shape[3]))

    def sums(self, x: Array) -> Array:
        taps = _taps(windows(x, self.window, self.strides, (1, 1), self.padding))
        result = next(taps).copy()
        for tap in taps:
            result += tap
        return result

    def counts(self, height: int, width: int) -> Array:
        """The divisor at each output position, as (rows, columns, 1), for an input of this size."""
        padding, lengths = dims.static(self.padding), []
        counted = list(map(min, dims.static(self.counted), padding))
        for i, size in enumerate((height, width)):
            starts = np.arange(-padding[2 * i], size + padding[2 * i + 1] - self.window[i] + 1, self.strides[i])
            ends = np.minimum(starts + self.window[i], size + counted[2 * i + 1])
            lengths.append(np.maximum(ends - np.maximum(starts, -counted[2 * i]), 1))
        return np.asarray(np.outer(*lengths)[..., None])

    def compute(self, x: Array) -> Array:
        return np.asarray(self.sums(x) / self.counts(*x.shape[1:3]).astype(x.dtype))


class Interpolation(StrEnum):
    NEAREST = auto()
    LINEAR = auto()
    CUBIC = auto()
    """Keys' kernel with a = -0.75, as in PyTorch and by default in ONNX."""


class Coordinates(StrEnum):
    """Where output pixel `i` lies in the input, with `step` the ratio of input to output size."""

    HALF_PIXEL = auto()
    """`(i + 1/2) * step - 1/2`"""
    ASYMMETRIC = auto()
    """`i * step`"""
    ALIGN_CORNERS = auto()
    """The first and last pixels coincide."""


class Nearest(StrEnum):
    """Which pixel is nearest to a position between two."""

    FLOOR = auto()
    CEIL = auto()
    HALF_UP = auto()
    HALF_DOWN = auto()

    @property
    def rule(self) -> tuple[str, float]:
        """`floor` or `ceil`, and what is added to the position first."""
        function = "floor" if self in (Nearest.FLOOR, Nearest.HALF_UP) else "ceil"
        return function, {Nearest.HALF_UP: 0.5, Nearest.HALF_DOWN: -0.5}.get(self, 0)

    def pixels(self, positions: Array) -> Array:
        function, shift = self.rule
        return np.asarray(getattr(np, function)(positions + shift))


@dataclass(frozen=True)
class Resize(Spatial):
    """Positions outside the input take the nearest edge pixel. There is no antialiasing."""

    size: tuple[Dim, Dim]
    interpolation: Interpolation
    coordinates: Coordinates
    nearest: Nearest = Nearest.FLOOR
    steps: tuple[float, float] = (0.0, 0.0)
    """Where not 0, the step to use in place of the ratio of sizes: the inverse of a source's scale factor."""

    moved_inputs = slice(1)  # Blends of pixels stay in their range, so the quantization serves too.

    @property
    def linear(self) -> bool:
        return True

    def infer(self, x: TensorType) -> TensorType:
        check_rank("input", x, 4)
        if self.interpolation is not Interpolation.NEAREST:
            float_dtype(x)
        require(not any(dims.at_most(size, 0) for size in (*x.shape[1:3], *self.size)), "an image is empty")
        require(all(0 <= step < 1e9 for step in self.steps), f"its steps are {self.steps}")
        return x.with_shape((x.shape[0], *self.size, x.shape[3]))

    def taps(self, axis: int, length: int) -> tuple[Array, Array]:
        """For the height (0) or width (1) of an input of `length`: the pixels that each output reads, and weights.

        Both are (outputs, 1, 2 or 4). Positions are worked out in float32, as PyTorch and TFLite do.
        """
        count = int(self.size[axis])
        index, half = np.arange(count, dtype=np.float32), np.float32(0.5)
        step = np.float32(self.steps[axis] or length / count)
        if self.coordinates is Coordinates.ALIGN_CORNERS:
            position = index * np.float32((length - 1) / max(count - 1, 1))
        else:
            position = (index + half) * step - half if self.coordinates is Coordinates.HALF_PIXEL else index * step
        position = position[:, None].astype(np.float64)
        if self.interpolation is Interpolation.NEAREST:
            pixels = self.nearest.pixels(position)
            weights = np.ones_like(pixels)
        elif self.interpolation is Interpolation.LINEAR:
            pixels = np.floor(position) + np.arange(2)
            weights = 1 - np.abs(position - pixels)
        else:
            pixels = np.floor(position) + np.arange(-1, 3)
            d = np.abs(position - pixels)
            weights = np.where(d <= 1, (1.25 * d - 2.25) * d * d + 1, -0.75 * (((d - 5) * d + 8) * d - 4))
        return np.clip(pixels, 0, length - 1).astype(np.int64), weights

    def compute(self, x: Array) -> Array:
        for axis in (2, 1):
            pixels, weights = self.taps(axis - 1, x.shape[axis])
            if self.interpolation is Interpolation.NEAREST:
                x = x.take(pixels[:, 0], axis)
            else:
                x = blend(x, axis, pixels, weights.astype(x.dtype))
        return x


def blend(x: Array, axis: int, pixels: Array, weights: Array) -> Array:
    """Weighted sums of rows or columns, from `Resize.taps`."""
    along = (-1,) + (1,) * (3 - axis)
    return np.asarray(sum(x.take(p, axis) * w.reshape(along) for p, w in zip(pixels.T, weights.T, strict=True)))
