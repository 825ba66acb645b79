"""Which ops the GPU runs: the rule that lowers each, and the reasons for declining a node."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from pocketgraph.delegates.gpu import images, layers, moves, pointwise, rows
from pocketgraph.delegates.gpu.arguments import BINARY_OPS, BITWISE_OPS, COMPARISONS, MAX_RANK, TYPES, UNARY_OPS
from pocketgraph.delegates.gpu.lowering import Lowering, Step
from pocketgraph.schema import fixed_point, integer, ops
from pocketgraph.schema.decomposition import decompose
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.types import DType, Rounding

RULES: dict[str, Callable[[Lowering, Node[Any]], None]] = {
    **dict.fromkeys(("conv", "conv_transpose", "linear"), layers.layer),
    "matmul": layers.matmul,
    "attention": layers.attention,
    **dict.fromkeys(("max_pool", "average_pool"), images.pool),
    "resize": images.resize,
    **dict.fromkeys((*UNARY_OPS, "not", "relu", "relu6", "clamp", "leaky_relu"), pointwise.unary),
    **dict.fromkeys((*BINARY_OPS, "and", "or", "xor"), pointwise.binary),
    **dict.fromkeys((*COMPARISONS, "where"), pointwise.compare_or_choose),
    **dict.fromkeys(("quantize", "dequantize", "cast"), pointwise.convert),
    **dict.fromkeys(map(str, ops.ReduceKind), rows.reduce),
    **dict.fromkeys(("softmax", "log_softmax"), rows.softmax),
    **dict.fromkeys(("layer_norm", "rms_norm"), rows.norm),
    "reshape": moves.reshape,
    "reinterpret": moves.reinterpret,
    "transpose": moves.transpose,
    "broadcast": moves.broadcast,
    "slice": moves.slice_,
    "concat": moves.concat,
    "pad": moves.pad,
    "gather": moves.gather,
    "gather_nd": moves.gather_nd,
}
BY_PARTS = "batch_norm", "log2", "log10"
"""Like every compound op, these run as their decompositions."""

# Beside the ops that only rearrange, these run on plain integers.
_PLAIN_ARITHMETIC = (*COMPARISONS, *BITWISE_OPS, "add", "sub", "mul", "maximum", "minimum")
_PLAIN_OPS = (*_PLAIN_ARITHMETIC, "where", "cast", "reinterpret", "pad")
# On quantized tensors these round at most once between dequantizing and quantizing, so every device agrees.
_EXACT_IN_FLOAT = ("pad", "where", "max_pool", "max", "min", "add", "sub", "mul", "maximum", "minimum", "prelu")
_QUANTIZED_TYPES = (DType.INT8, DType.UINT8, DType.INT16)
_MOST_ELEMENTS = 1 << 27  # Kernels index in 32 bits, and a packed tensor is up to 8 times its size.
_LONGEST_REACH = 1 << 15


def lower(graph: Graph, rounding: Rounding) -> Lowering:
    graph = decompose(graph, keep=lambda node: objection(node, rounding) is None)
    lowering = Lowering(graph, rounding)
    for node in graph.nodes:
        if node.output not in lowering.tensors:  # Otherwise it was fused into a layer.
            lowering.steps.append(Step([node]))
            (pointwise.unary if pointwise.uses_table(node) else RULES[node.op.name])(lowering, node)
    return lowering


def objection(node: Node, rounding: Rounding) -> str | None:
    """Why the kernels cannot run the node, if they cannot."""
    if node.op.name not in RULES and not pointwise.uses_table(node):
        return f"the GPU has no kernel for {node.op.name}"
    for value in node.inputs + node.outputs:
        if reason := _tensor_objection(node, value):
            return reason
    if isinstance(node.op, ops.GatherNd) and not node.inputs[1].is_constant:
        return "the GPU's gather_nd needs constant indices"
    if integer.is_integer_norm(node):
        return "the GPU computes norms in float, and this one has exact integer arithmetic"
    rescales = type(node.op) in fixed_point.KERNELS and not pointwise.uses_table(node)  # A table follows the rounding.
    if rounding is Rounding.FIXED and rescales and integer.is_activation(node.inputs[0]):
        return "the GPU's integer kernels do not have fixed rounding"
    return _plain_objection(node) or _layer_objection(node) or _window_objection(node) or _quantized_objection(node)


def _tensor_objection(node: Node, value: Value) -> str | None:
    found = value.quantization
    if not 0 < value.type.size <= _MOST_ELEMENTS:
        return f"a tensor of {value.type.size:,} elements is outside the GPU's range of 1 to {_MOST_ELEMENTS:,}"
    if value.type.rank > MAX_RANK:
        return f"{value.type.rank} axes are over the GPU's limit of {MAX_RANK}"
    if found is None:
        return None if value.dtype in TYPES else f"the GPU has no kernels for {value.dtype}"
    decoded_on_upload = value.is_constant and not node.op.sees_storage and not integer.is_activation(value)
    if decoded_on_upload or (found.per_tensor and value.dtype in _QUANTIZED_TYPES):
        return None
    return "the GPU takes only activations of int8, uint8 or int16 with one scale"


def _plain_objection(node: Node) -> str | None:
    op, x, y = node.op, node.inputs[0].type, node.output.type
    changes_kind = isinstance(op, ops.Cast) and pointwise.is_plain(x) != pointwise.is_plain(y)
    if changes_kind and y.dtype not in (DType.FLOAT32, DType.BOOL):
        return f"the GPU has no cast from {x.dtype} to {y.dtype}"
    if not pointwise.is_plain(x) or isinstance(op, ops.Where):
        return None
    if not (op.rearranges or op.name in _PLAIN_OPS) or op.clamp != ops.UNBOUNDED:
        return f"the GPU has no {op.name} of plain {x.dtype}"
    return None


def _layer_objection(node: Node) -> str | None:
    if isinstance(node.op, ops.Attention | ops.Matmul):
        (*batch, height, depth), other = node.inputs[0].type.static_shape, node.inputs[1].type.static_shape
        matrices = node.output.type.size // math.prod(node.output.type.static_shape[-2:])
        scores = math.prod(batch) * height * other[2] if isinstance(node.op, ops.Attention) else 0
        if max(scores, matrices * height * depth, matrices * math.prod(other[-2:])) > _MOST_ELEMENTS:
            return f"it needs a temporary tensor over the GPU's limit of {_MOST_ELEMENTS:,} elements"
    if (
        isinstance(node.op, ops.Matmul)
        and all(map(integer.is_activation, node.inputs))
        and node.inputs[1].dtype.bits > 8
    ):
        return "the GPU's integer matmul needs a second input of 8 bits"
    if isinstance(node.op, ops.Weighted) and not all(value.is_constant for value in node.inputs[1:]):
        return "its weights are computed, and the GPU packs weights once"
    if node.op.dynamic and not (integer.is_weight(node.inputs[1]) and node.output.quantization is None):
        return "a dynamic layer on the GPU needs 8-bit weights and a float output"
    return None


def _window_objection(node: Node) -> str | None:
    for slide in images.slides(node):
        if max(slide.stride, slide.spread, abs(slide.before), abs(slide.dilation) * slide.taps) > _LONGEST_REACH:
            return f"its window, stride or padding is over the GPU's limit of {_LONGEST_REACH}"
    return None


def _quantized_objection(node: Node) -> str | None:
    """A quantized output must be the reference's, bit for bit."""
    op, x = node.op, node.inputs[0]
    if node.output.quantization is None or isinstance(op, ops.Quantize | ops.Reinterpret) or pointwise.uses_table(node):
        return None
    is_nearest = isinstance(op, ops.Resize) and op.interpolation is ops.Interpolation.NEAREST
    if isinstance(op, ops.Weighted):
        exact = integer.is_integer_layer(node)
    elif any(value.type.dtype.is_float and not value.is_constant for value in node.inputs):
        exact = False  # Only the quantize kernel looks for NaN.
    elif op.rearranges or op.name in _EXACT_IN_FLOAT or is_nearest:
        exact = True
    elif not integer.all_activations(node):
        exact = False
    elif isinstance(op, ops.AveragePool):  # It sums in float32.
        exact = math.prod(op.window) << x.dtype.bits <= 1 << 24
    elif op.name in ("sum", "mean"):
        exact = x.type.size // node.output.type.size << x.dtype.bits <= 1 << 31
    elif isinstance(op, ops.Resize):
        exact = op.interpolation is ops.Interpolation.LINEAR and x.quantization == node.output.quantization
    else:
        exact = isinstance(op, ops.Matmul | ops.Softmax)
    return None if exact else f"the GPU has no {op.name} from {x.dtype} to {node.output.dtype} that is exact"
