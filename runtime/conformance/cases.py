"""The graphs of the conformance suite: each op at awkward sizes, the chains that backends fuse, and known traps.

A case is named `STORAGE/WHAT`. Most are written once, in float, and `Maker` stores their tensors in each way.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from pocketgraph.schema import ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.evaluate import evaluate
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.integer import BLOCK
from pocketgraph.schema.types import Array, DType, Quantization


@dataclass(frozen=True)
class Case:
    graph: Graph
    inputs: tuple[Array, ...]
    tolerance: float
    """For float outputs, as a share of the largest. Integer outputs must be equal."""
    bad_inputs: tuple[Array, ...] = ()
    """Inputs on which the program must raise `Error`."""


class Storage(StrEnum):
    FLOAT32 = "float32"
    FLOAT16 = "float16"
    """Of weights. A backend may keep the activations between layers so too."""
    INT8 = "int8"
    UINT8 = "uint8"
    INT16 = "int16x8"
    DYNAMIC = "dynamic"
    INT4 = "int4"


_ACTIVATIONS = {Storage.INT8: DType.INT8, Storage.UINT8: DType.UINT8, Storage.INT16: DType.INT16}


class Maker:
    """Builds a graph on seeded data, running it as it goes to find the range of each quantized tensor."""

    def __init__(self, storage: Storage, seed: int = 0) -> None:
        self.storage, self.builder, self.random = storage, Builder(), np.random.default_rng(seed)
        self.arrays: dict[Value, Array] = {}
        self.bad: dict[Value, Array] = {}

    def input(self, *shape: int, low: float = -3, high: float = 4) -> Value:
        real = self.random.uniform(low, high, shape).astype(np.float32)
        return self.given(real, self.spanning(real))

    def given(self, real: ArrayLike, quantization: Quantization | None = None) -> Value:
        array = np.asarray(quantization.quantize(real) if quantization else real)
        value = self.builder.input(f"input{len(self.builder.inputs)}", array.shape, DType.of(array.dtype), quantization)
        self.arrays[value] = array
        return value

    def constant(self, *shape: int, low: float = -1, high: float = 1) -> Value:
        real = self.random.uniform(low, high, shape).astype(np.float32)
        if found := self.spanning(real):
            return self.builder.constant(found.quantize(real), found)
        return self.builder.constant(real.astype(np.float16) if self.storage is Storage.FLOAT16 else real)

    def __call__(self, op: ops.Op, *inputs: Value) -> Value:
        arrays = [value.elements if value.is_constant else self.arrays[value] for value in inputs]
        types = op.output_types([value.type for value in inputs])
        real = evaluate(Node(op, inputs, tuple(Value("", type) for type in types), ""), arrays)[0]
        inherited = op.inherited_quantization([value.type for value in inputs])
        quantized = real.dtype == np.float32 and any(value.quantization for value in inputs)
        return self.stored(op, inherited or (self.spanning(real) if quantized else None), *inputs)

    def stored(self, op: ops.Op, quantization: Quantization | None, *inputs: Value) -> Value:
        outputs = self.builder.apply(op, inputs, [quantization])
        arrays = [value.elements if value.is_constant else self.arrays[value] for value in inputs]
        self.arrays.update(zip(outputs, evaluate(self.builder.nodes[-1], arrays), strict=True))
        return outputs[0]

    def layer(self, op: ops.Conv | ops.ConvTranspose | ops.Linear, x: Value, *shape: int, bias: bool = True) -> Value:
        real = self.random.normal(0, math.prod(shape[1:]) ** -0.5, shape).astype(np.float32)
        offsets = self.random.normal(0, 0.5, shape[0]).astype(np.float32)
        found, bias_found = self._of_weight(real), None
        if self.storage is Storage.FLOAT16:
            real, offsets = real.astype(np.float16), offsets.astype(np.float16)
        if x.quantization and found:
            dtype = DType.INT64 if self.storage is Storage.INT16 else DType.INT32
            bias_found = Quantization(dtype, x.quantization.scale * found.scales, 0, found.axis)
        if self.storage is Storage.DYNAMIC and not isinstance(op, ops.ConvTranspose):
            op = replace(op, dynamic=True)
        pairs = [(real, found), (offsets, bias_found)][: 1 + bias]
        return self(op, x, *(self.builder.constant(q.quantize(array) if q else array, q) for array, q in pairs))

    def spanning(self, real: Array, dtype: DType | None = None) -> Quantization | None:
        """A little narrower than the numbers, so that some saturate."""
        if (dtype := dtype or _ACTIVATIONS.get(self.storage)) is None:
            return None
        finite = real[np.isfinite(real)]
        low, high = 0.95 * float(finite.min(initial=0)), 0.95 * float(finite.max(initial=1e-3))
        if dtype is DType.INT16:
            return Quantization(dtype, max(-low, high) / 32767)
        scale = (high - low) / 255
        return Quantization(dtype, scale, dtype.range[0] - round(low / scale))

    def _of_weight(self, real: Array) -> Quantization | None:
        if self.storage is Storage.UINT8:
            return self.spanning(real)
        if self.storage is Storage.INT4:
            blocks = [np.abs(real[..., i : i + 16]).max(-1) for i in range(0, real.shape[-1], 16)]
            return Quantization(DType.INT4, np.stack(blocks, -1) / 7, 0, real.ndim - 1, 16)
        if self.storage in (Storage.FLOAT32, Storage.FLOAT16):
            return None
        return Quantization(DType.INT8, np.abs(real).reshape(len(real), -1).max(1) / 127, 0, 0)


_Recipe: TypeAlias = Callable[[Maker], Value | Sequence[Value]]
_RELU, _RELU6, _SAME = ops.RELU.bounds, ops.RELU6.bounds, (1, 1, 1, 1)
_IMAGE = 2, 7, 6, 5


def _one(op: ops.Op, *shapes: tuple[int, ...], low: float = -3, high: float = 4) -> _Recipe:
    return lambda m: m(op, *(m.input(*shape, low=low, high=high) for shape in shapes))


def _layer(
    op: ops.Conv | ops.ConvTranspose | ops.Linear, x: tuple[int, ...], *weight: int, bias: bool = True
) -> _Recipe:
    return lambda m: m.layer(op, m.input(*x), *weight, bias=bias)


def _inverted_residual(m: Maker) -> Value:
    x = m.input(1, 6, 7, 6)
    wide = m.layer(ops.Conv(clamp=_RELU6), x, 18, 1, 1, 6)
    mixed = m.layer(ops.Conv(padding=_SAME, groups=18, clamp=_RELU6), wide, 18, 3, 3, 1)
    return m(ops.ADD, x, m.layer(ops.Conv(), mixed, 6, 1, 1, 18))


def _down_a_column(m: Maker) -> Value:
    """A signal as a picture one pixel wide, which a backend may turn on its side."""
    mixed = m.layer(ops.Conv((2, 1), (1, 1, 0, 0), groups=19), m.input(2, 23, 1, 19), 19, 3, 1, 1)
    return m.layer(ops.Conv(), mixed, 7, 1, 1, 19)


def _two_branches(m: Maker, shape: tuple[int, ...] = _IMAGE) -> Sequence[Value]:
    """The first branch is an output too, so it cannot vanish into a fusion."""
    x = m.input(*shape)
    left, right = m.layer(ops.Conv(padding=_SAME), x, 9, 3, 3, 5), m.layer(ops.Conv(), x, 9, 1, 1, 5)
    return left, m(ops.Binary(ops.BinaryKind.ADD, _RELU), right, left)


def _squeeze_and_excite(m: Maker, shape: tuple[int, ...] = _IMAGE) -> Value:
    x = m(ops.Unary(ops.UnaryKind.HARD_SWISH), m.layer(ops.Conv(padding=_SAME, groups=5), m.input(*shape), 5, 3, 3, 1))
    gate = m.layer(ops.Conv(), m(ops.Reduce(ops.ReduceKind.MEAN, (1, 2), True), x), 5, 1, 1, 5)
    return m(ops.MUL, x, m(ops.Unary(ops.UnaryKind.SIGMOID), gate))


def _doubled(m: Maker) -> Value:
    y = m.layer(ops.Linear(), m.input(3, 5), 6, 5)
    return m(ops.ADD, y, y)


def _embedding(m: Maker, dtype: type[np.integer], wrong: int) -> Value:
    indices = m.given(np.array([[0, 10, -11], [3, -1, 3]], dtype))
    m.bad[indices] = np.array([[0, 1, 2], [3, wrong, 4]], dtype)
    return m(ops.Gather(), m.constant(11, 6), indices)


def _gather_nd(m: Maker) -> Value:
    rows_and_columns = np.array([[[5, 0], [-2, 3]], [[1, -6], [1, 5]]], np.int32)
    indices = m.given(rows_and_columns)
    m.bad[indices] = np.where(rows_and_columns == 3, 6, rows_and_columns)  # There is a row 6, but no such column.
    return m(ops.GatherNd(1), m.input(*_IMAGE), indices)


def _attention(m: Maker, causal: bool, masked: bool) -> Value:
    mask = np.where(m.random.random((2, 1, 5, 19)) < 0.3, -np.inf, 0).astype(np.float32)
    mask[1, 0, 2] = -np.inf
    inputs = m.input(2, 3, 5, 6), m.input(2, 3, 19, 6), m.input(2, 3, 19, 9), *([m.given(mask)] if masked else [])
    return m(ops.Attention(0.4, causal), *inputs)


def _quantize(m: Maker) -> Value:
    x = m.given(np.append(np.arange(-300, 300) / 4, [np.inf, -np.inf, 1e30]).astype(np.float32))
    m.bad[x] = np.where(np.arange(603) == 601, np.nan, 0).astype(np.float32)
    return m.stored(ops.Quantize(), Quantization(_ACTIVATIONS[m.storage], 0.5, 3 * (m.storage is not Storage.INT16)), x)


def _requantize(m: Maker, dtype: DType) -> Value:
    x = m.input(3, 50)
    return m.stored(ops.Quantize(), m.spanning(np.array([-1.1, 2.9]), dtype), x)


def _extreme_products(m: Maker) -> Value:
    """The sum of two byte products is over 16 bits, and that of 600 products of int16 is over 32."""
    dtype = _ACTIVATIONS[m.storage]
    low, high = dtype.range
    x = m.given(np.full((2, 600), 1e9), Quantization(dtype, 1, 0 if dtype is DType.INT16 else low))
    weight = m.builder.constant(np.repeat([[127], [-127]], 600, 1), Quantization(DType.INT8, 1))
    return m.stored(ops.Linear(), Quantization(dtype, 2e5, (low + high + 1) // 2), x, weight)


def _with_nan(m: Maker, op: ops.Op) -> Value:
    real = m.random.normal(size=(1, 4, 4, 5)).astype(np.float32)
    real[0, 1, 2, 3], real[0, 3, 0, 0] = np.nan, -np.inf
    return m(op, m.given(real))


def _plain(m: Maker, op: ops.Op, dtype: DType) -> Value:
    large = 0 if dtype is DType.BOOL else dtype.range[1] // 3  # Too many digits for a float.
    arrays = [m.random.integers(0, 2 if dtype is DType.BOOL else 5, shape) + large for shape in ((3, 7), (7,))]
    inputs = [m.given(array.astype(dtype.numpy)) for array in arrays[: op.arity[0]]]
    if op.name in ("floor_div", "trunc_div", "mod", "fmod"):
        m.bad[inputs[1]] = np.where(np.arange(7) == 5, 0, 3).astype(dtype.numpy)
    return m(op, *inputs)


def _where(m: Maker) -> Value:
    return m(ops.Where(), m.given(m.random.random((3, 1)) < 0.6), m.input(2, 3, 7), m.input(7))


def _recurrent(m: Maker, op: ops.Op, gates: int) -> Value:
    states = [m.input(2, 5, low=-1, high=1) for _ in range(gates - 2)]
    weights = m.constant(gates * 5, 6), m.constant(gates * 5, 5)
    return m(op, m.input(2, 4, 6), *states, *weights, *(m.constant(gates * 5) for _ in range(5 - gates)))


def block_weight(m: Maker, dtype: DType, columns: int, blocks: int) -> Value:
    """With every integer that the type has, and in int4 every zero point."""
    low, high = dtype.range
    scales = m.random.uniform(0.1, 1, (columns, blocks)) / (8 * high)
    zero_points = m.random.integers(low, high + 1, scales.shape) if dtype is DType.INT4 else 0
    found = Quantization(dtype, scales.astype(np.float16), zero_points, 1, BLOCK, compact=True)
    return m.builder.constant(m.random.integers(low, high + 1, (columns, blocks * BLOCK)), found)


def _in_blocks(m: Maker, dtype: DType, rows: int) -> Value:
    real = m.random.normal(size=(rows, 3 * BLOCK)).astype(np.float32)
    real[0, :BLOCK] = 0
    y = m(ops.Linear((-2, 3), dynamic=True), m.given(real), block_weight(m, dtype, 71, 3), m.constant(71))
    return m(ops.ADD, m(ops.Unary(ops.UnaryKind.GELU), y), m.input(rows, 71))


def _extreme_blocks(m: Maker, dtype: DType) -> Value:
    """The largest sums that 16 bits are asked to hold, and a row with NaN."""
    real = np.repeat(np.array([[1], [-1], [1], [-1], [1], [-1]], np.float32), 2 * BLOCK, 1)
    real[[2, 5], 40] = np.nan
    found = Quantization(dtype, np.ones((2, 2)), 0, 1, BLOCK, compact=True)
    weight = m.builder.constant(np.repeat(np.array(dtype.range)[:, None], 2 * BLOCK, 1), found)
    return m(ops.Linear(dynamic=True), m.given(real), weight)


def _tied_blocks(m: Maker, dtype: DType) -> Sequence[Value]:
    indices, table = m.given(np.array([0, 69, -70, 33, 17], np.int32)), block_weight(m, dtype, 70, 2)
    m.bad[indices] = np.array([0, 1, 70, 3, 4], np.int32)
    return m(ops.Gather(), table, indices), m(ops.Linear(dynamic=True), m.input(4, 2 * BLOCK), table)


def cached(m: Maker, positions: int, start: int, group: int, features: int, causal: bool = True) -> Sequence[Value]:
    """What lies beyond the filled length is NaN, and must not be read."""
    old = m.random.normal(size=(2, 2, 3 * ops.CACHE_TILE, features)).astype(np.float16)
    old[:, :, start:] = np.nan
    keys, values = old.reshape(2, 2, 3, ops.CACHE_TILE, features)
    first, length = m.given(np.int32(start)), m.given(np.int32(start + positions))
    overflowing = first if causal else length
    m.bad[overflowing] = np.array(3 * ops.CACHE_TILE + 1 - (positions if causal else 0), np.int32)
    keys = m(ops.CacheWrite(True), m.given(keys.swapaxes(2, 3).copy()), m.input(positions, 2, features), first)
    values = m(ops.CacheWrite(), m.given(values), m.input(positions, 2, features), first)
    return m(ops.CachedAttention(0.1, causal), m.input(positions, 2 * group, features), keys, values, length), keys


_BLOCK_RECIPES: dict[str, Callable[..., Value | Sequence[Value]]] = {
    "linear of one row": partial(_in_blocks, rows=1),
    "linear": partial(_in_blocks, rows=135),
    "linear of extreme products": _extreme_blocks,
    "tied embedding": _tied_blocks,
}
_BLOCKS: dict[str, _Recipe] = {
    f"{name} in blocks of {dtype}": partial(recipe, dtype=dtype)
    for dtype in (DType.INT4, DType.INT8)
    for name, recipe in _BLOCK_RECIPES.items()
}

_CACHES: dict[str, _Recipe] = {
    "cached_attention of one query": partial(cached, positions=1, start=128, group=3, features=64),
    "cached_attention of a prompt": partial(cached, positions=67, start=0, group=1, features=22),
    "cached_attention that fills the cache": partial(cached, positions=13, start=179, group=2, features=80),
    "cached_attention that is not causal": partial(cached, positions=5, start=62, group=1, features=16, causal=False),
}

_LAYERS: dict[str, _Recipe] = {
    "conv 1x1": _layer(ops.Conv(), (1, 5, 7, 19), 21, 1, 1, 19),
    "conv 3x3 of three channels": _layer(ops.Conv((2, 2), (0, 1, 0, 1), clamp=_RELU6), (2, 10, 8, 3), 16, 3, 3, 3),
    "conv dilated": _layer(ops.Conv((1, 2), (2, 3, 0, 4), (2, 3)), (1, 8, 9, 6), 3, 2, 3, 6, bias=False),
    "conv of even width": _layer(ops.Conv(padding=(0, 0, 3, 4)), (1, 1, 40, 4), 5, 1, 8, 4),
    "conv with stride 4": _layer(ops.Conv((4, 4)), (1, 9, 9, 1), 10, 4, 4, 1),
    "conv grouped": _layer(ops.Conv(padding=_SAME, groups=3), (2, 4, 5, 15), 30, 3, 3, 5),
    "conv depthwise": _layer(ops.Conv((2, 1), (2, 2, 2, 2), groups=22, clamp=_RELU), (2, 7, 5, 22), 22, 5, 5, 1),
    "conv depthwise twice": _layer(ops.Conv(padding=_SAME, groups=5), _IMAGE, 10, 3, 3, 1),
    "conv depthwise down a column": _layer(ops.Conv(padding=(4, 1, 0, 0), groups=17), (1, 21, 1, 17), 17, 7, 1, 1),
    "conv depthwise down columns": _layer(ops.Conv(groups=9), (1, 11, 3, 9), 9, 5, 1, 1),
    "conv depthwise along a row": _layer(ops.Conv((1, 2), (0, 0, 2, 2), groups=17), (1, 1, 21, 17), 17, 1, 5, 1),
    "conv_transpose": _layer(ops.ConvTranspose((3, 2), (1, -1, 2, 1)), (2, 3, 4, 5), 6, 5, 3, 5),
    "conv_transpose depthwise": _layer(ops.ConvTranspose((2, 2), _SAME, (2, 1), 6), (1, 3, 4, 6), 6, 3, 4, 1),
    "linear of one row": _layer(ops.Linear(_RELU), (1, 70), 11, 70),
    "linear": _layer(ops.Linear(), (3, 13, 37), 17, 37, bias=False),
    "chain with a residual": _inverted_residual,
    "chain with two branches": _two_branches,
    "chain down a column": _down_a_column,
    "chain with a gate": _squeeze_and_excite,
    "chain with gelu": lambda m: m(ops.Unary(ops.UnaryKind.GELU), m.layer(ops.Linear(), m.input(5, 9), 14, 9)),
    "chain that adds a tensor to itself": _doubled,
    "add a constant": lambda m: m(ops.ADD, m.input(*_IMAGE), m.constant(5)),
    "concat a constant": lambda m: m(ops.Concat(1), m.constant(2, 1, 8), m.input(2, 3, 8)),
    "gather": partial(_embedding, dtype=np.int32, wrong=11),
    "gather by int64": partial(_embedding, dtype=np.int64, wrong=1 << 32),
}

_DOMAINS = dict.fromkeys(("log", "log2", "log10", "log1p", "sqrt", "rsqrt", "reciprocal", "acosh"), (1.1, 9.0))
_DOMAINS |= dict.fromkeys(("asin", "acos", "atanh", "tan"), (-0.9, 0.9))
_BITWISE = ops.BinaryKind.AND, ops.BinaryKind.OR, ops.BinaryKind.XOR
_COORDINATES = np.array([[[6, 0], [-2, 3]], [[1, -6], [1, 5]]], np.int32)
_NORM = 3, 2, 77

_OPS: dict[str, _Recipe] = {
    **{
        str(kind): _one(ops.Unary(kind), (3, 41), low=low, high=high)
        for kind in ops.UnaryKind
        for low, high in [_DOMAINS.get(kind, (-6, 6))]
        if kind is not ops.UnaryKind.NOT
    },
    **{
        str(kind): _one(ops.Binary(kind), (2, 1, 5, 7), (3, 1, 7), low=0.5 if kind in ("div", "pow") else -3)
        for kind in ops.BinaryKind
        if kind not in _BITWISE
    },
    **{str(kind): _one(ops.Compare(kind), (4, 9), (4, 1)) for kind in ops.CompareKind},
    "sub from a scalar": _one(ops.Binary(ops.BinaryKind.SUB, (-1, 2)), (), (3, 6)),
    "relu6": _one(ops.RELU6, (2, 33), high=9),
    "clamp": _one(ops.Clamp((-1.5, 0.7)), (2, 33)),
    "leaky_relu": _one(ops.LeakyRelu(0.1), (2, 33)),
    "where": _where,
    "matmul": _one(ops.Matmul(), (2, 3, 5, 13), (2, 3, 13, 10)),
    "matmul broadcast": _one(ops.Matmul(transpose_b=True), (2, 1, 6, 7), (3, 9, 7)),
    "matmul by one matrix": _one(ops.Matmul(), (3, 5, 8), (8, 3)),
    "max_pool of negatives": _one(ops.MaxPool((3, 3), (3, 3), (1, 2, 1, 2)), _IMAGE, high=-1),
    "max_pool dilated": _one(ops.MaxPool((2, 2), (1, 2), dilations=(2, 1)), (1, 6, 6, 16)),
    "max_pool down a column": _one(ops.MaxPool((3, 1), (2, 1), (1, 0, 0, 0)), (1, 13, 1, 9)),
    "average_pool": _one(ops.AveragePool((3, 2), (2, 1), _SAME), _IMAGE),
    "average_pool with an overhang": _one(ops.AveragePool((3, 3), (2, 2), (1, 2, 1, 2), _SAME), (1, 4, 4, 9)),
    **{
        f"resize {mode} {where}": _one(ops.Resize((12, 5), mode, where), _IMAGE)
        for mode in ops.Interpolation
        for where in ops.Coordinates
    },
    **{
        f"{kind} over {axes}": _one(ops.Reduce(kind, axes), (3, 4, 2, 67), low=0.7, high=1.3)
        for kind in ops.ReduceKind
        for axes in ((1, 2), (3,), (2, 0))
    },
    "mean of a large image": _one(ops.Reduce(ops.ReduceKind.MEAN, (1, 2)), (1, 112, 112, 2), low=9, high=11),
    "argmax": _one(ops.ArgReduce(ops.ArgKind.ARGMAX, 1), (3, 21, 2)),
    "cumsum": _one(ops.Cumsum(1), (3, 21, 2)),
    "softmax": _one(ops.Softmax(1), (5, 45), low=-9, high=9),
    "softmax of large numbers": _one(ops.Softmax(1), (2, 5, 3), low=90, high=110),
    "log_softmax": _one(ops.LogSoftmax(2), (2, 3, 19)),
    "reshape": _one(ops.Reshape((6, 70)), _IMAGE),
    "transpose": _one(ops.TO_NCHW, _IMAGE),
    "transpose heads": _one(ops.Transpose((0, 2, 1, 3)), (2, 3, 4, 8)),
    "broadcast": _one(ops.Broadcast((2, 3, 4, 6)), (3, 1, 6)),
    "slice": _one(ops.Slice((1, 6, 0, 1), (1, 3, 2, 4), (1, -2, 3, 1)), _IMAGE),
    "gather_nd": lambda m: m(ops.GatherNd(1), m.input(*_IMAGE), m.builder.constant(_COORDINATES)),
    "gather_nd by an input": _gather_nd,
    "concat channels": _one(ops.Concat(3), (1, 3, 4, 8), (1, 3, 4, 1), (1, 3, 4, 7)),
    "concat rows": _one(ops.Concat(1), (2, 1, 3, 4), (2, 3, 3, 4)),
    **{f"pad {mode}": _one(ops.Pad((0, 2, 1, 0), (0, 1, 3, 2), mode, 0.5), _IMAGE) for mode in ops.PadMode},
    "layer_norm in integers": lambda m: m(ops.LayerNorm(integer=True), m.input(*_NORM), m.constant(77), m.constant(77)),
    "rms_norm in integers": lambda m: m(ops.RmsNorm(integer=True), m.input(*_NORM), m.constant(77)),
}

_PICTURE = 1, *_IMAGE[1:]
_BLENDS = ops.Interpolation.NEAREST, ops.Interpolation.LINEAR
_BORDERS = ops.PadMode.CONSTANT, ops.PadMode.REFLECT

# Many accelerators take integers only, one image at a time, and would decline most of the cases above.
_OF_ONE_IMAGE: dict[str, _Recipe] = {
    "conv grouped": _layer(ops.Conv((2, 2), (0, 1, 0, 1), groups=3, clamp=_RELU6), (1, 8, 6, 15), 30, 3, 3, 5),
    "conv depthwise twice": _layer(ops.Conv(padding=_SAME, groups=5), _PICTURE, 10, 3, 3, 1),
    "chain with two branches": partial(_two_branches, shape=_PICTURE),
    "chain with a gate": partial(_squeeze_and_excite, shape=_PICTURE),
    **{op.name: _one(op, _PICTURE, (1, 7, 1, 5)) for op in (ops.ADD, ops.SUB, ops.MUL)},
    "average_pool": _one(ops.AveragePool((3, 2), (2, 1), _SAME), _PICTURE),
    **{f"resize {mode}": _one(ops.Resize((12, 5), mode, ops.Coordinates.HALF_PIXEL), _PICTURE) for mode in _BLENDS},
    **{f"pad {mode}": _one(ops.Pad((0, 2, 1, 0), (0, 1, 3, 0), mode, 0.5), _PICTURE) for mode in _BORDERS},
}

_FLOAT_OPS: dict[str, _Recipe] = {
    "layer_norm": lambda m: m(ops.LayerNorm(), m.input(*_NORM, low=20, high=30), m.constant(77), m.constant(77)),
    "rms_norm": lambda m: m(ops.RmsNorm(), m.input(*_NORM), m.constant(77)),
    "batch_norm": lambda m: m(ops.BatchNorm(), m.input(*_NORM), *(m.constant(77, low=0.2) for _ in range(4))),
    "attention": partial(_attention, causal=False, masked=False),
    "attention causal": partial(_attention, causal=True, masked=False),
    "attention with a hidden row": partial(_attention, causal=False, masked=True),
    "rotary": _one(ops.Rotary(), (5, 3, 44), (5, 19), (5, 19)),
    "gated": _one(ops.Gated(), (3, 101), (3, 101)),
    "lstm": partial(_recurrent, op=ops.Lstm(), gates=4),
    "gru": partial(_recurrent, op=ops.Gru(), gates=3),
}

_TRAPS: dict[str, _Recipe] = {
    **{
        f"{op.name} keeps NaN": partial(_with_nan, op=op)
        for op in (ops.RELU, ops.MaxPool((2, 2)), ops.Reduce(ops.ReduceKind.MAX, (3,)), ops.Softmax(3))
    },
    "softmax of a mask": lambda m: m(ops.Softmax(1), m.given(np.array([[1, 1, -np.inf], [1, -3.4e38, 1]], "f4"))),
    **{f"cast to {dtype}": _one(ops.Cast(dtype), (3, 7)) for dtype in (DType.BOOL, DType.INT32, DType.FLOAT16)},
}

_CONVERSIONS: dict[str, _Recipe] = {
    "quantize": _quantize,
    "dequantize": lambda m: m.stored(ops.Dequantize(), None, m.input(3, 50)),
    "reinterpret": lambda m: m.stored(ops.Reinterpret(), None, m.input(3, 5)),
    **{f"requantize to {dtype}": partial(_requantize, dtype=dtype) for dtype in _ACTIVATIONS.values()},
    "linear of extreme products": _extreme_products,
}

_ON_INTEGERS = (
    *(ops.Binary(kind) for kind in ops.BinaryKind if kind not in ("div", "atan2", "pow", "prelu")),
    *(ops.Compare(kind) for kind in ops.CompareKind),
    *(ops.Cast(dtype) for dtype in (DType.FLOAT32, DType.INT8, DType.BOOL)),
    ops.Unary(ops.UnaryKind.NOT),
    ops.Transpose((1, 0)),
)
_ON_BOOLS = *map(ops.Binary, _BITWISE), ops.Unary(ops.UnaryKind.NOT), ops.Cast(DType.FLOAT32), ops.Cast(DType.INT64)


def make_case(storage: Storage, recipe: _Recipe, seed: int = 0) -> Case:
    m = Maker(storage, seed)
    outputs = recipe(m)
    graph = m.builder.graph(*([outputs] if isinstance(outputs, Value) else outputs))
    bad = tuple(m.bad.get(value, m.arrays[value]) for value in graph.inputs) if m.bad else ()
    # Between the nodes of a chain, fp16 may be stored, and a dynamic layer may round an input the other way.
    rounds_between = storage in (Storage.FLOAT16, Storage.DYNAMIC) and len(graph.nodes) > 1
    return Case(graph, tuple(m.arrays[value] for value in graph.inputs), 2e-3 if rounds_between else 2e-5, bad)


CASES: dict[str, Callable[[], Case]] = {
    **{
        f"{storage}/{name}": partial(make_case, storage, recipe)
        for storages, recipes in [
            (tuple(Storage), _LAYERS),
            ((Storage.FLOAT32, *_ACTIVATIONS), _OPS),
            ((Storage.FLOAT32, Storage.FLOAT16), _FLOAT_OPS),
            ((Storage.FLOAT32,), _TRAPS),
            (tuple(_ACTIVATIONS), _CONVERSIONS),
            (tuple(_ACTIVATIONS), {f"{name} of one image": recipe for name, recipe in _OF_ONE_IMAGE.items()}),
        ]
        for storage in storages
        for name, recipe in recipes.items()
    },
    **{
        f"{dtype}/cast to {op.dtype}" if isinstance(op, ops.Cast) else f"{dtype}/{op.name}": partial(
            make_case, Storage.FLOAT32, partial(_plain, op=op, dtype=dtype)
        )
        for dtype, chosen in [(DType.INT32, _ON_INTEGERS), (DType.INT64, _ON_INTEGERS), (DType.BOOL, _ON_BOOLS)]
        for op in chosen
    },
    **{f"decoding/{name}": partial(make_case, Storage.FLOAT32, each) for name, each in (_BLOCKS | _CACHES).items()},
}
