"""Which nodes the C library takes. Of free sizes it knows only the bounds: the library judges each size itself."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pocketgraph.delegates.cpu import _native, unsigned
from pocketgraph.schema import dims, integer, ops
from pocketgraph.schema.decomposition import with_compounds
from pocketgraph.schema.graph import Node, Value
from pocketgraph.schema.ops import BinaryKind
from pocketgraph.schema.types import DType, Rounding

_OPS = frozenset(_native.ops())
_LACKING_TYPES = DType.FLOAT64, DType.UINT16, DType.UINT32, DType.UINT64
_MOST_AXES, _MOST_INDEXED_AXES = 12, 5
_MOST_ELEMENTS = 2**31 - 2**16
_LONGEST_STEP = 2**16
_MOST_PHASES = 1024
_LEAST_LONG_SHIFT = 12
_TAKES_EMPTY_INPUTS = (
    *(ops.Concat, ops.Pad, ops.ScatterNd, ops.ScatterElements, ops.UpdateSlice, ops.ControlFlow),
    *(ops.Reduce, ops.Linear, ops.Matmul, ops.NonZero, ops.NonMaxSuppression),
)
_INTEGER_ARITHMETIC = BinaryKind.ADD, BinaryKind.SUB, BinaryKind.MUL
_ALWAYS_FINITE = *_INTEGER_ARITHMETIC, BinaryKind.MAXIMUM, BinaryKind.MINIMUM, BinaryKind.PRELU

_TOO_LARGE = "its sums may be too large for its accumulators"
_PLAIN_INTEGERS = "its elements are plain integers"
_INEXACT = "it might not give the reference's integers"


def supported_ops() -> frozenset[str]:
    """The `Op.name`s that run natively, for some types at least."""
    return with_compounds(name for key in _OPS for name in ops.OPS[key].names())


def decline(node: Node, rounding: Rounding = Rounding.FLOAT32) -> str | None:
    """Why the library cannot run the node as it stands, if it cannot. Subgraphs are not entered."""
    if node.op.key not in _OPS:
        return "there is no kernel for it"
    for value in node.inputs + node.outputs:
        if reason := decline_value(value):
            return reason
    if all(0 in value.shape for value in node.outputs):
        return None
    if any(0 in value.shape for value in node.inputs + node.outputs) and not isinstance(node.op, _TAKES_EMPTY_INPUTS):
        return "a tensor is empty"
    if isinstance(node.op, ops.Windowed | ops.ConvTranspose):
        edges = node.op.crop if isinstance(node.op, ops.ConvTranspose) else node.op.padding
        if any(isinstance(n, int) and abs(n) > _LONGEST_STEP for n in (*node.op.strides, *node.op.dilations, *edges)):
            return "its strides or padding are too long"
    if has_fixed_kernel(node, rounding):
        return _fixed(node)
    return next((rule(unsigned.twin(node) or node) for kind, rule in _RULES if isinstance(node.op, kind)), None)


def decline_value(value: Value) -> str | None:
    if value.dtype in _LACKING_TYPES:
        return f"there are no kernels for {value.dtype}"
    if len(value.shape) > _MOST_AXES:
        return f"a tensor has more than {_MOST_AXES} axes"
    if _least_size(value) > _MOST_ELEMENTS:
        return "a tensor has more than 2**31 elements"
    if value.quantization is not None and not value.is_constant and not integer.is_activation(value):
        return "a computed tensor has several scales, or more than 16 bits"
    return None


def has_fixed_kernel(node: Node, rounding: Rounding) -> bool:
    """Whether `fixed` rounding gives it a kernel of its own, which takes integers of either sign."""
    if rounding is not Rounding.FIXED:
        return False
    if isinstance(node.op, ops.Weighted):
        return not node.op.dynamic and integer.is_integer_layer(node) and node.output.quantization is not None
    has_kernel = isinstance(node.op, ops.Matmul | ops.Quantize | ops.AveragePool)
    return (has_kernel or node.op.name in (*_INTEGER_ARITHMETIC, "sum", "mean")) and integer.all_activations(node)


def _least_size(value: Value) -> int:
    return math.prod(size if isinstance(size, int) else max(size.bounds[0], 1) for size in value.shape)


def _depth(node: Node[Any]) -> int:
    """The fewest terms that each of its sums has."""
    if isinstance(node.op, ops.Weighted):
        return math.prod(node.inputs[1].type.static_shape[1:])
    if isinstance(node.op, ops.AveragePool):
        return math.prod(node.op.window)
    shape = node.inputs[0].shape
    axes = node.op.axes if isinstance(node.op, ops.Reduce) else (-1,) if isinstance(node.op, ops.Matmul) else ()
    return math.prod(dims.bounds(shape[axis])[0] for axis in axes)


def _largest_bias(node: Node) -> float:
    return max((np.abs(bias.elements.astype(np.float64)).max() for bias in node.inputs[2:]), default=0)


def _has_constant_weights(node: Node) -> bool:
    return all(value.is_constant for value in node.inputs[1:])


def _has_floats(node: Node) -> bool:
    return node.inputs[0].type.real.dtype is DType.FLOAT32


def _fixed(node: Node) -> str | None:
    bits = node.inputs[0].dtype.bits
    if not isinstance(node.op, ops.Weighted | ops.Matmul):
        return None if _depth(node) << bits < 2**31 else _TOO_LARGE
    if isinstance(node.op, ops.Weighted) and not _has_constant_weights(node):
        return "its weight or bias is not a constant"
    bits += max(node.inputs[1].dtype.bits, 8)
    return None if _largest_bias(node) + (_depth(node) + 1 << bits) < 2**47 else _TOO_LARGE


def _layer(node: Node[Any]) -> str | None:
    has_integers = integer.is_integer_layer(node)
    if not _has_constant_weights(node):
        is_product = isinstance(node.op, ops.Linear) and not has_integers and not node.op.dynamic
        return None if is_product else "its weight or bias is not a constant"
    if isinstance(node.op, ops.ConvTranspose) and math.prod(node.op.strides) > _MOST_PHASES:
        return "its strides are too long"
    if node.op.dynamic and not integer.is_block_weight(node.inputs[1]):
        return None if _depth(node) * 255 * 255 < 2**31 else _TOO_LARGE
    if has_integers and _largest_bias(node) + (_depth(node) * 255 << node.inputs[0].dtype.bits) >= 2**40:
        return _TOO_LARGE
    return None


def _matmul(node: Node) -> str | None:
    if not all(map(integer.is_activation, node.inputs)):
        return None if _has_floats(node) else _PLAIN_INTEGERS
    if any(value.dtype.bits == 16 for value in node.inputs):
        return _fixed(node) if integer.all_activations(node) else _TOO_LARGE
    fits = _depth(node) * 255 * 255 < 2**31
    return None if fits else _TOO_LARGE


def _recurrent(node: Node) -> str | None:
    if isinstance(node.op, ops.Gru) and not node.op.reset_after:
        return "its reset gate comes before the recurrent product"
    parameters = node.inputs[3 if isinstance(node.op, ops.Lstm) else 2 :]
    return None if all(value.is_constant for value in parameters) else "its weights are not constants"


def _pool(node: Node) -> str | None:
    if isinstance(node.op, ops.AveragePool) and integer.all_activations(node):
        if node.inputs[0].dtype is not node.output.dtype:
            return "its input and output differ in width"
        return None if _depth(node) << node.output.dtype.bits < 2**31 else _TOO_LARGE
    return None if _has_floats(node) else _PLAIN_INTEGERS


def _resize(node: Node[ops.Resize]) -> str | None:
    if node.op.interpolation is ops.Interpolation.CUBIC and node.output.quantization is not None:
        return _INEXACT
    is_integer = integer.all_activations(node) and node.inputs[0].quantization == node.output.quantization
    is_blended = node.op.interpolation is ops.Interpolation.LINEAR
    return "its integers are not int8" if is_integer and is_blended and node.output.dtype is not DType.INT8 else None


def _activation(node: Node) -> str | None:
    both_quantized = node.inputs[0].quantization is not None and node.output.quantization is not None
    has_table = integer.all_activations(node) and node.inputs[0].dtype.bits == node.output.dtype.bits
    return "its input and output differ in width" if both_quantized and not has_table else None


def _binary(node: Node[ops.Binary]) -> str | None:
    if not (integer.all_activations(node) and node.op.kind in _INTEGER_ARITHMETIC):
        return _INEXACT if node.output.quantization is not None and node.op.kind not in _ALWAYS_FINITE else None
    if node.inputs[0].dtype is not node.inputs[1].dtype:
        return "its integers differ in width"
    is_long_sum = node.inputs[0].dtype is DType.INT16 and node.op.kind is not BinaryKind.MUL
    return (
        "its scales are too far apart" if is_long_sum and integer.add_scaling(node).shift < _LEAST_LONG_SHIFT else None
    )


def _reduce(node: Node) -> str | None:
    is_integer = integer.all_activations(node) and node.op.name in ("sum", "mean")
    return _TOO_LARGE if is_integer and _depth(node) << node.inputs[0].dtype.bits >= 2**31 else None


def _gated(node: Node[ops.Gated]) -> str | None:
    return None if node.op.activation in ("silu", "gelu", "gelu_tanh", "sigmoid") else "its gate has no kernel"


def _indexing(node: Node) -> str | None:
    return f"it has more than {_MOST_INDEXED_AXES} axes" if len(node.inputs[0].shape) > _MOST_INDEXED_AXES else None


_RULES: list[tuple[Any, Callable[[Node[Any]], str | None]]] = [
    (ops.Weighted, _layer),
    (ops.Matmul, _matmul),
    (ops.Recurrent, _recurrent),
    (ops.Pool, _pool),
    (ops.Resize, _resize),
    (ops.Activation, _activation),
    (ops.Binary, _binary),
    (ops.Reduce, _reduce),
    (ops.Gated, _gated),
    (ops.Random, lambda node: None if node.inputs else "it has no key"),
    (ops.BindSize, lambda node: None if node.op.binds else "it only checks a size"),
    (ops.GatherNd | ops.GatherElements | ops.ScatterNd | ops.ScatterElements, _indexing),
    (ops.DynamicSlice | ops.UpdateSlice, _indexing),
]
