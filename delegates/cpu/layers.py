"""A convolution or linear layer as a kernel sees it: its shape, its packed constants and its epilogue."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from pocketgraph.delegates.cpu import schedule, weights
from pocketgraph.delegates.cpu.abi import PG, TYPES, Struct
from pocketgraph.delegates.cpu.biases import Sums, sums_of
from pocketgraph.delegates.cpu.epilogues import epilogue_of, table_of
from pocketgraph.delegates.cpu.fusion import Layer, Mode
from pocketgraph.delegates.cpu.lowering import Lowering, shape_of
from pocketgraph.delegates.cpu.schedule import Product, Window
from pocketgraph.delegates.cpu.tensors import Tensor
from pocketgraph.delegates.cpu.weights import Arrangement, Packed
from pocketgraph.schema import integer, ops
from pocketgraph.schema.graph import Node
from pocketgraph.schema.integer import quantization
from pocketgraph.schema.types import Array, DType

T = TypeVar("T")

_WINOGRAD_LIMITS = {2: 2**29, 4: 2**25}
"""The sums that can be recovered from 4 and 576 times themselves, modulo 2**32."""
_WINOGRAD_OFFSET = 128


def window_of(node: Node, kernel: tuple[int, ...]) -> Window:
    """Of a convolution or a pool. A stride or dilation that is never stepped over is 1."""
    op = node.op
    assert isinstance(op, ops.Conv | ops.MaxPool | ops.AveragePool)
    size, out = shape_of(node.inputs[0])[1:3], shape_of(node.output)[1:3]
    stride_y, stride_x = (stride if count > 1 else 1 for stride, count in zip(op.strides, out, strict=True))
    dilation_y, dilation_x = (
        d if taps > 1 else 1 for d, taps in zip(getattr(op, "dilations", (1, 1)), kernel, strict=True)
    )
    top, left = int(op.padding[0]), int(op.padding[2])
    return Window(
        size[0], size[1], out[0], out[1], kernel[0], kernel[1], stride_y, stride_x, dilation_y, dilation_x, top, left
    )


def _merged_groups(groups: int, outputs: int, lanes: int) -> int:
    """How many groups to run as one: as many as one vector holds."""
    return max(count for count in range(1, max(lanes // outputs, 1) + 1) if groups % count == 0)


class Prepared:
    """`taps` picks part of the window, for one phase of a transposed convolution."""

    def __init__(
        self,
        b: Lowering,
        layer: Layer,
        images: int,
        window: Window,
        taps: tuple[tuple[int, ...], tuple[int, ...]] | None = None,
    ) -> None:
        self._b, self.layer, self._node, self._kernels = b, layer, layer.node, b.target.kernels
        self._weight, self._bias = self._node.inputs[1], next(iter(self._node.inputs[2:]), None)
        self.mode = Mode.FLOAT if layer.is_depthwise and layer.mode is Mode.DYNAMIC else layer.mode
        self.in_dtype = {Mode.FLOAT: DType.FLOAT32, Mode.DYNAMIC: DType.INT8}.get(self.mode, layer.input.dtype)
        self.out_dtype = layer.output.dtype if self.mode is Mode.INTEGER else DType.FLOAT32
        self._zero_point = quantization(layer.input).zero_point if self.mode is Mode.INTEGER else 0

        self._outputs, inputs = shape_of(self._weight)[0], shape_of(self._weight)[-1]
        groups = getattr(self._node.op, "groups", 1)
        merged = 1 if layer.is_depthwise else _merged_groups(groups, self._outputs // groups, self._kernels.lanes)
        self._arrangement = Arrangement(groups, merged, taps, window.dilation_x > 1)
        self._made: dict[Hashable, Any] = b.cache.get(self._weight, (self.mode, self._arrangement), dict)
        # What the numbers of each channel depend on, beside the weight.
        clamp = getattr(self._node.op, "clamp", None)
        self._key = self._bias, layer.input.quantization, self._node.output.quantization, clamp
        self.wide = self.mode is not Mode.FLOAT and not layer.is_depthwise and self._sums.largest >= 2**31
        in_bytes = self.in_dtype is DType.INT8 and not self.wide and self._is_narrow()
        arithmetic = PG.FLOAT if self.mode is Mode.FLOAT else PG.BYTES if in_bytes and self._kernels.dot else PG.PAIRS
        self.product = Product(
            window, images, groups // merged, inputs * merged, self._outputs // groups * merged, arithmetic
        )
        self.tile, self.thin = 0, False
        self._offset = self._kernels.dot_offset if self.product.arithmetic == PG.BYTES else 0

    def _cached(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._made:
            self._made[key] = make()
        made: T = self._made[key]
        return made

    @cached_property
    def _integers(self) -> Array:
        return weights.integers(self._weight)

    def _is_narrow(self) -> bool:
        return self._cached("narrow", lambda: self._integers.itemsize == 1)

    def _filters(self) -> Array:
        """The integers of each output, as a row."""
        if self._arrangement.taps is None:
            return self._integers.reshape(self._outputs, -1)
        return self._arrangement._replace(merged=1).filters(self._integers).reshape(self._outputs, -1)

    @cached_property
    def _sums(self) -> Sums:
        low, high = self.in_dtype.range
        reach = high - low if self.mode is Mode.DYNAMIC else max(high - self._zero_point, self._zero_point - low)
        biased = self._bias is not None and self.mode is Mode.INTEGER
        return self._cached(("largest", self._key), lambda: sums_of(self._node, self._filters(), reach, biased))

    def choose_filter(self, by_bytes: bool) -> None:
        """For a depthwise layer: floats, or where there is one and `by_bytes` the dot product of bytes."""
        if self.product.arithmetic != PG.BYTES or not by_bytes or self._sums.largest >= 2**31:
            self.product, self._offset = self.product._replace(arithmetic=PG.FLOAT), 0

    def choose_algorithm(self) -> None:
        """Takes Winograd's where it is quicker, exact for integers, and no small weights would grow."""
        plain = self.mode is Mode.FLOAT and len(self.layer.nodes) == 1
        self.thin = plain and schedule.is_thin(self.product, self._b.target)
        if self.thin or self.wide or self._arrangement.taps or self.in_dtype is DType.INT16:
            return
        self.tile = next(filter(self._allows_tile, schedule.winograd_tiles(self.product, self._b.target)), 0)
        if self.tile and self.mode is not Mode.FLOAT:
            self.product, self._offset = self.product._replace(arithmetic=PG.PAIRS), _WINOGRAD_OFFSET

    def _allows_tile(self, tile: int) -> bool:
        if self.mode is Mode.FLOAT:
            return self._weight.dtype is DType.FLOAT32
        return self._is_narrow() and self._largest_half_sum() * 255 < _WINOGRAD_LIMITS[tile]

    def _largest_half_sum(self) -> int:
        """Of an output's positive or negative weights. Staged inputs are not negative, so this bounds their sums."""
        return self._cached(
            "half",
            lambda: int(max(self._filters().clip(0, None).sum(1).max(), -self._filters().clip(None, 0).sum(1).min())),
        )

    @property
    def packed(self) -> Packed:
        def pack() -> Packed:
            if self.layer.is_depthwise or self.tile:
                numbers = self._weight.real if self.mode is Mode.FLOAT else self._integers
                if self.tile:
                    return weights.pack_winograd(self._arrangement.filters(numbers)[0], self.tile, self._kernels)
                return Packed(weights.pack_depthwise(numbers, self.product.arithmetic, self._kernels))
            if self.thin:
                return Packed(weights.pack_thin(self._weight.real, self._arrangement, self._kernels))
            if self.mode is Mode.FLOAT:
                return weights.pack_floats(self._weight, self._arrangement, self._kernels)
            return weights.pack_integers(self._integers, self._arrangement, self.product.arithmetic, self._kernels)

        return self._cached((self.product.arithmetic, self.tile, self.thin, self.layer.is_depthwise), pack)

    @property
    def has_split_biases(self) -> bool:
        """For a depthwise layer: whether its biases are too large to add in floats."""
        return self.mode is Mode.INTEGER and self.product.arithmetic == PG.FLOAT and self._sums.largest >= 2**24

    def _pack_channels(self) -> Tensor:
        depthwise = self.layer.is_depthwise
        where = self._outputs, 1 if depthwise else self.product.groups, self._kernels
        real_bias = self._bias.real if self._bias and self.mode is not Mode.INTEGER else None
        if self.mode is Mode.FLOAT:
            return weights.pack_channels(*where, bias=real_bias, real_bias=real_bias)
        bias = self._sums.biases
        scales = (
            quantization(self._weight).scales if self.mode is Mode.DYNAMIC else integer.product_multipliers(self._node)
        )
        if self.product.arithmetic == PG.FLOAT:
            low = bias & 0xFFFF if self.has_split_biases else bias
            return weights.pack_channels(*where, None, scales, (bias - low).astype(np.float32), low.astype(np.float32))
        sums = self._cached("sums", lambda: self._filters().sum(1, dtype=np.int64))
        bias = bias - (self._zero_point + self._offset) * sums
        if self.wide:
            return weights.pack_channels(*where, bias & 0xFFFF, scales, bias >> 16)
        return weights.pack_channels(*where, bias, scales, sums, real_bias)

    @property
    def constants(self) -> list[Tensor | None]:
        """The operands from `PG_WEIGHTS` on."""
        channels = self._cached((self._key, self._offset, self.wide, self.product.arithmetic), self._pack_channels)
        table = table_of(self.layer.activation) if self.layer.activation and self.out_dtype is DType.INT8 else None
        packed = self.packed
        return [packed.weights, channels, table or packed.scales]

    def struct(self, rows: int) -> Struct:
        """For tasks of `rows` pixels."""
        p, packed = self.product, self.packed
        chunk, block_rows = schedule.chunking(p.depth, rows, packed.format != PG.AS_READ, self._b.target)
        by_row = self.mode is Mode.DYNAMIC and isinstance(self._node.op, ops.Linear)
        epilogue = epilogue_of(self._node, self.layer.activation, self.layer.sum, self.out_dtype, by_row)
        if self.wide:
            chunk, block_rows = min(chunk, 254 if self._is_narrow() else 126), min(rows, 96)
        return Struct(
            "pg_layer",
            window=p.window.struct,
            groups=p.groups,
            in_channels=p.inputs,
            out_channels=p.outputs,
            arithmetic=p.arithmetic,
            in_type=TYPES[self.in_dtype],
            in_zero_point=self._zero_point,
            in_offset=self._offset,
            weights=packed.format,
            block=packed.block,
            has_zero_points=packed.has_zero_points,
            chunk=chunk,
            block_rows=block_rows,
            epilogue=epilogue,
        )
