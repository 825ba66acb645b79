"""Which nodes of a float16 program compute in float16.

That type ends at 65,504, loses numbers below 0.00006, and counts exactly only up to 2,048. So it is kept to the layers,
where the time goes, and to plain arithmetic on their results. An op that needs range or digits, such as a square,
a norm, a logarithm or a floor, is float32, and so is all the arithmetic between the layers around it.

Range is judged without data: each input and each layer's result is taken to reach about a thousand, and that magnitude
is followed through the graph. A layer that would read a square, as a mel filter bank does, is then float32 too.
"""

from collections.abc import Sequence

import numpy as np

from pocketgraph.converter.quantize.precision import NodePrecision, for_weights
from pocketgraph.schema import dims, ops
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.types import DType

_ORDINARY, _UNLIMITED = 2.0**10, 2.0**40
_LEAST, _MOST = 2.0**-10, 2.0**15
"""The magnitudes that float16 is trusted with. Smaller elements than the largest need digits too."""
_WEIGHT_GAIN = 64
"""How many times its largest weight a layer's result is taken to reach, if that is more than is ordinary."""

_BOUNDED = {"sigmoid", "hard_sigmoid", "tanh", "erf", "softmax"}
_PLAIN = _BOUNDED | {"add", "sub", "mul", "abs", "neg", "mean", "max", "min", "average_pool", "dequantize"}
_PLAIN |= {"relu", "relu6", "clamp", "leaky_relu", "prelu", "elu", "silu", "gelu", "gelu_tanh", "hard_swish"}
"""With the ops that only select elements, those that are as good in float16 as their operands and results are."""
_ABOUT_ONE = _BOUNDED | {"sign", "sin", "cos", "atan", "atan2", "asinh", "log", "log1p", "log2", "log10"}
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1.0}


def is_calibrated_for_float16(graph: Graph) -> bool:
    """Whether it has quantized activations, whose steps and ranges all fit."""
    values = (value for node in graph.walk() for value in node.inputs + node.outputs if not value.is_constant)
    activations = [value.quantization for value in values if value.quantization is not None]
    half = np.finfo(np.float16)
    return bool(activations) and all(
        found.dtype.bits == 8 and half.smallest_normal <= found.scales.min() and found.scales.max() * 255 <= half.max
        for found in activations
    )


def float16_nodes(graph: Graph) -> set[Node]:
    """Those of subgraphs too."""
    magnitudes: dict[Value, float] = {}
    halved, wide = set(), {value for value in graph.inputs if _is_float(value)}
    for node in graph.nodes:
        given = [magnitudes[x] if x in magnitudes else _first_magnitude(x) for x in node.inputs]
        with np.errstate(all="ignore"):
            result = min(_magnitude(node, list(map(np.float64, given))), max(map(abs, node.op.output_bounds)))
        magnitudes.update({x: result for x in node.outputs if _is_float(x)})
        if _is_layer(node):
            suits = _fits(result, *given[:2]) and not _is_kept_float(node)
        else:
            floats = (size for x, size in zip(node.inputs, given, strict=True) if _is_float(x))
            suits = _is_plain(node) and _fits(result, *floats) and wide.isdisjoint(node.inputs)
        if suits or isinstance(node.op, ops.Quantize):
            halved.add(node)
        else:
            wide.update(filter(_is_float, node.outputs))

    for node in reversed(graph.nodes):
        if node not in halved and not _is_layer(node):
            sources = (graph.producers.get(x) for x in node.inputs if _is_float(x))
            halved -= {source for source in sources if source is not None and not _is_layer(source)}
    return halved.union(*(float16_nodes(subgraph) for node in graph.nodes for subgraph in node.op.subgraphs))


def _is_float(x: Value) -> bool:
    """A quantized tensor is known to fit, and has few digits to lose."""
    return x.dtype.is_float


def _fits(*magnitudes: float) -> bool:
    return all(size == 0 or _LEAST <= size <= _MOST for size in magnitudes)


def _is_layer(node: Node) -> bool:
    return isinstance(node.op, ops.Weighted | ops.Recurrent | ops.Matmul)


def _is_kept_float(node: Node) -> bool:
    """Whether quantizing would have narrowed its weight, but for --keep-float or --min-sqnr."""
    is_wide = any(x.is_constant and x.dtype is DType.FLOAT32 for x in node.inputs[1:] if x.type.rank > 1)
    return is_wide and for_weights(node, NodePrecision.FP16_WEIGHTS) is NodePrecision.FP16_WEIGHTS


def _is_plain(node: Node) -> bool:
    if isinstance(node.op, ops.Resize) and not dims.is_static((*node.inputs[0].shape[1:3], *node.op.size)):
        return False  # It may have to work out positions.
    divides_by_constant = node.op.name == "div" and node.inputs[1].is_constant
    return node.op.name in _PLAIN or node.op.selects or divides_by_constant


def _first_magnitude(x: Value) -> float:
    """That of a tensor that no float arithmetic has made. A mask's infinities are infinite in float16 too."""
    if x.is_constant:
        sizes = np.abs(x.real)
        return float(sizes.max(initial=0, where=np.isfinite(sizes)))
    if x.quantization is not None:
        return min(float(x.quantization.scales.max()) * 255, _MOST)
    return 1.0 if x.dtype is DType.BOOL else _ORDINARY if x.dtype.is_float else min(x.dtype.range[1], 4 * _MOST)


def _magnitude(node: Node, given: Sequence[float]) -> float:
    op, name = node.op, node.op.name
    if node.output.quantization is not None:
        return _first_magnitude(node.output)
    if name == "mul" or (name == "matmul" and not any(x.is_constant for x in node.inputs)):
        return given[0] * given[1]
    if _is_layer(node) or isinstance(op, ops.Norm | ops.ControlFlow):
        weights = (size for x, size in zip(node.inputs, given, strict=True) if x.is_constant)
        return max(_ORDINARY, _WEIGHT_GAIN * max(weights, default=0))
    if name in _ABOUT_ONE or not node.output.dtype.is_float:
        return 1.0
    if name == "div":
        return given[0] / given[1]
    if name in _POWERS or (name == "pow" and node.inputs[1].is_constant):
        return float(given[0] ** (_POWERS.get(name) or node.inputs[1].real.max()))
    if name in ("exp", "expm1", "sinh", "cosh", "pow", "prod"):
        return _UNLIMITED
    if name in ("sum", "cumsum", "rfft"):
        axes = op.axes if isinstance(op, ops.Reduce) else [op.axis if isinstance(op, ops.Cumsum) else -1]
        return given[0] * dims.bounds(dims.product(node.inputs[0].shape[axis] for axis in axes))[1]
    return max(given[op.moved_inputs] or given)
