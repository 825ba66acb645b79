"""Convolution, pooling, padding and resizing in PyTorch's layouts, around the graph's channels-last ops."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, TypeAlias

from pocketgraph.converter.eager.autodiff.spatial_gradients import padded
from pocketgraph.converter.eager.core.symbolic import as_dim
from pocketgraph.converter.eager.core.tensor import Tensor, apply, snapshot
from pocketgraph.converter.eager.functions.movement import cat, narrow, permute, reshaped, view
from pocketgraph.converter.eager.functions.reductions import amax, mean
from pocketgraph.schema import dims, ops
from pocketgraph.schema.dims import Dim
from pocketgraph.schema.errors import Error, Notice, quoted, require
from pocketgraph.schema.ops.spatial import Padding, Pair

Sizes: TypeAlias = int | Sequence[int]


def per_axis(value: Any, rank: int) -> tuple[Any, ...]:
    given = tuple(value) if isinstance(value, Sequence) else (value,)
    require(len(given) in (1, rank), f"{value} does not give one figure, or one for each of {rank} axes")
    return given * rank if len(given) == 1 else given


def _pair(value: Sizes, rank: int, neutral: int = 1) -> Pair:
    """A one-dimensional op is the case of height 1."""
    height, width = ((neutral, *per_axis(value, rank)))[-2:]
    return int(height), int(width)


def _around(padding: Sizes, rank: int) -> Padding:
    height, width = _pair(padding, rank, 0)
    return height, height, width, width


def _as_image(x: Tensor, rank: int) -> Tensor:
    if x.ndim not in (rank + 1, rank + 2):
        raise Error(
            f"a {rank}-D layer takes (batch, channels, {'height, width' if rank == 2 else 'length'}), not {x.shape}"
        )
    x = x if x.ndim == rank + 2 else x.unsqueeze(0)
    return apply(ops.TO_NHWC, x) if rank == 2 else permute(x, 0, 2, 1).unsqueeze(1)


def _like_input(image: Tensor, x: Tensor, rank: int) -> Tensor:
    y = apply(ops.TO_NCHW, image) if rank == 2 else permute(image.squeeze(1), 0, 2, 1)
    return snapshot(y if x.ndim == rank + 2 else y.squeeze(0))


def _filters(weight: Tensor, rank: int) -> Tensor:
    require(weight.ndim == rank + 2, f"the weight of a {rank}-D convolution cannot have shape {weight.shape}")
    return _as_image(weight, rank)


def _convolution(rank: int) -> Callable[..., Tensor]:
    def conv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Tensor:
        image, filters = _as_image(input, rank), _filters(weight, rank)
        strides, dilations = _pair(stride, rank), _pair(dilation, rank)
        if padding == "same":
            require(strides == (1, 1), 'padding="same" needs a stride of 1; give the padding in numbers')
            rows, columns = (ops.same_padding(1, filters.shape[1 + i], 1, dilations[i]) for i in range(2))
            amounts = (*rows, *columns)
        else:
            require(padding == "valid" or not isinstance(padding, str), 'padding is "same", "valid" or numbers')
            amounts = _around(0 if isinstance(padding, str) else padding, rank)
        op = ops.Conv(strides, amounts, dilations, groups)
        return _like_input(apply(op, image, filters, *([] if bias is None else [bias])), input, rank)

    return conv


def _transposed_convolution(rank: int) -> Callable[..., Tensor]:
    def conv_transpose(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
    ) -> Tensor:
        inputs, height, width, each = (filters := _filters(weight, rank)).shape
        grouped = permute(view(filters, groups, inputs // groups, height, width, each), 0, 4, 2, 3, 1)
        filters = view(grouped, groups * each, height, width, inputs // groups)
        (top, left), (down, right) = _pair(padding, rank, 0), _pair(output_padding, rank, 0)
        op = ops.ConvTranspose(
            _pair(stride, rank), (top, top - down, left, left - right), _pair(dilation, rank), groups
        )
        return _like_input(apply(op, _as_image(input, rank), filters, *([] if bias is None else [bias])), input, rank)

    return conv_transpose


def _pool_padding(image: Tensor, window: Pair, strides: Pair, given: Padding, dilations: Pair, ceil: bool) -> Padding:
    require(all(given[2 * i] * 2 <= window[i] for i in range(2)), "a pool's padding is at most half of its window")
    if not ceil:
        return given
    bottom, right = (
        ops.ceil_padding(image._shape[1 + i], window[i], strides[i], given[2 * i], given[2 * i], dilations[i])
        for i in range(2)
    )
    return given[0], bottom, given[2], right


def _max_pool(rank: int) -> Callable[..., Tensor]:
    def max_pool(
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
    ) -> Tensor:
        image, window, dilations = _as_image(input, rank), _pair(kernel_size, rank), _pair(dilation, rank)
        strides = _pair(stride or kernel_size, rank)
        amounts = _pool_padding(image, window, strides, _around(padding, rank), dilations, ceil_mode)
        return _like_input(apply(ops.MaxPool(window, strides, amounts, dilations), image), input, rank)

    return max_pool


def _average_pool(rank: int) -> Callable[..., Tensor]:
    def avg_pool(
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> Tensor:
        image, window, given = _as_image(input, rank), _pair(kernel_size, rank), _around(padding, rank)
        strides = _pair(stride or kernel_size, rank)
        amounts = _pool_padding(image, window, strides, given, (1, 1), ceil_mode)
        top, bottom, left, right = map(dims.minimum, amounts, given if count_include_pad else ops.NO_PADDING)
        op = ops.AveragePool(window, strides, amounts, (top, bottom, left, right))
        return _like_input(apply(op, image), input, rank)

    return avg_pool


def _adaptive_pool(
    rank: int, reduce: Callable[..., Tensor], pool: type[ops.MaxPool | ops.AveragePool]
) -> Callable[..., Tensor]:
    def adaptive_pool(input: Tensor, output_size: Any) -> Tensor:
        image = _as_image(input, rank)
        wanted = ((1, *per_axis(output_size, rank)))[-2:]
        counts = [image.shape[1 + i] if count is None else count for i, count in enumerate(wanted)]
        if wanted == (1, 1):
            image = reduce(image, (1, 2), True)
        elif all(isinstance(image._shape[1 + i], int) and image.shape[1 + i] % counts[i] == 0 for i in range(2)):
            window = image.shape[1] // counts[0], image.shape[2] // counts[1]
            image = apply(pool(window, window), image)
        else:
            for axis, count in enumerate(wanted, 1):
                if count is not None:
                    size = image._shape[axis]
                    spans = [(i * size // count, dims.ceil_div((i + 1) * size, count)) for i in range(count)]
                    image = cat([reduce(narrow(image, axis, a, b - a), axis, True) for a, b in spans], axis)
        return _like_input(image, input, rank)

    return adaptive_pool


conv1d, conv2d = _convolution(1), _convolution(2)
conv_transpose1d, conv_transpose2d = _transposed_convolution(1), _transposed_convolution(2)
max_pool1d, max_pool2d = _max_pool(1), _max_pool(2)
avg_pool1d, avg_pool2d = _average_pool(1), _average_pool(2)
adaptive_avg_pool1d, adaptive_avg_pool2d = (_adaptive_pool(rank, mean, ops.AveragePool) for rank in (1, 2))
adaptive_max_pool1d, adaptive_max_pool2d = (_adaptive_pool(rank, amax, ops.MaxPool) for rank in (1, 2))

_PAD_MODES = {"reflect": ops.PadMode.REFLECT, "replicate": ops.PadMode.EDGE, "circular": ops.PadMode.WRAP}


def pad(input: Tensor, pad: Sequence[Any], mode: str = "constant", value: float | None = None) -> Tensor:
    """`pad` holds the amounts before and after each axis, from the last axis on. A negative amount crops."""
    require(len(pad) % 2 == 0 and len(pad) <= 2 * input.ndim, f"the padding {pad} does not fit shape {input.shape}")
    require(mode in ("constant", *_PAD_MODES), f"the mode {quoted(mode)} is not constant, {', '.join(_PAD_MODES)}")
    before, after = ((0,) * (input.ndim - len(pad) // 2) + tuple(map(as_dim, pad[i::2]))[::-1] for i in range(2))
    if mode == "constant":
        return padded(input, before, after, value or 0.0).clone()
    return apply(ops.Pad(before, after, _PAD_MODES[mode]), input)


_INTERPOLATIONS = {
    "nearest": ops.Interpolation.NEAREST,
    "nearest-exact": ops.Interpolation.NEAREST,
    "linear": ops.Interpolation.LINEAR,
    "bilinear": ops.Interpolation.LINEAR,
    "bicubic": ops.Interpolation.CUBIC,
}


SMALL_RESIZE = 128
"""Up to this height plus width of the result, PyTorch's 2-D "nearest" takes a kernel that looks for plain ratios."""


def _scaled(size: Dim, factor: float) -> Dim:
    if isinstance(size, int):
        return math.floor(size * factor)
    ratio = Fraction(factor).limit_denominator(1 << 16)
    return size * ratio.numerator // ratio.denominator


def _step(size: Dim, factor: float, mode: str, extent: Dim | None) -> float:
    """Between output pixels, in input pixels. 0 leaves it to the ratio of the sizes.

    PyTorch disregards the factor where the size stays in linear modes, and where it stays or doubles in a small 2-D
    "nearest". `extent` is the height plus the width of a 2-D result.
    """
    least = size if isinstance(size, int) else max(dims.bounds(size)[0], 2)  # One pixel gives the same either way.
    may_be_small = mode == "nearest" and extent is not None and not dims.at_most(SMALL_RESIZE + 1, extent)
    ratios = (1,) if mode.endswith("linear") else (1, 2) if may_be_small else ()
    if size == 1 or not any(_scaled(least, factor) == least * ratio for ratio in ratios):
        return 1 / factor
    if not isinstance(size, int):
        message = f"interpolate disregards the factor {factor} for a size as small as {least}, but a free size uses it"
        warnings.warn(f"{message}; give {size} a higher lower bound with --input-shape", Notice, stacklevel=3)
        return 1 / factor
    if may_be_small and extent is not None and not dims.at_most(extent, SMALL_RESIZE):
        message = f"interpolate uses the factor {factor} on {size} pixels only where {extent} > {SMALL_RESIZE}"
        warnings.warn(f"{message}, but the model never does; narrow that with --input-shape", Notice, stacklevel=3)
    return 0.0


def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
) -> Tensor:
    require(input.ndim in (3, 4), f"interpolate takes 3 or 4 axes, not {input.shape}")
    require((size is None) != (scale_factor is None), "give interpolate either size or scale_factor")
    require(mode in ("area", *_INTERPOLATIONS), f"the mode {quoted(mode)} is not area, {', '.join(_INTERPOLATIONS)}")
    rank = input.ndim - 2
    image, steps = _as_image(input, rank), [0.0, 0.0]
    if size is None:
        factors = ((1, *per_axis(scale_factor, rank)))[-2:]
        sizes = [_scaled(image._shape[1 + i], factors[i]) for i in range(2)]
        for i, factor in enumerate(factors):
            if not (recompute_scale_factor or float(factor).is_integer()):
                steps[i] = _step(image._shape[1 + i], factor, mode, sizes[0] + sizes[1] if rank == 2 else None)
    else:
        sizes = [as_dim(each) for each in ((1, *per_axis(size, rank)))[-2:]]
    if mode == "area":
        return (adaptive_avg_pool1d if rank == 1 else adaptive_avg_pool2d)(input, sizes[-rank:])
    coordinates = ops.Coordinates.ALIGN_CORNERS if align_corners else ops.Coordinates.HALF_PIXEL
    if mode.startswith("nearest"):
        require(align_corners is None, "align_corners has no meaning for the nearest pixel; leave it out")
        coordinates = ops.Coordinates.ASYMMETRIC if mode == "nearest" else coordinates
    nearest = ops.Nearest.HALF_UP if mode == "nearest-exact" else ops.Nearest.FLOOR
    op = ops.Resize((sizes[0], sizes[1]), _INTERPOLATIONS[mode], coordinates, nearest, (steps[0], steps[1]))
    return _like_input(apply(op, image), input, rank)


def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    (*batch, channels, height, width), r = input._shape, upscale_factor
    blocks = reshaped(input, (dims.product(batch), channels // r**2, r, r, height, width))
    return reshaped(permute(blocks, 0, 1, 4, 2, 5, 3), (*batch, channels // r**2, height * r, width * r))


def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    (*batch, channels, height, width), r = input._shape, downscale_factor
    blocks = reshaped(input, (dims.product(batch), channels, height // r, r, width // r, r))
    return reshaped(permute(blocks, 0, 1, 3, 5, 2, 4), (*batch, channels * r**2, height // r, width // r))
