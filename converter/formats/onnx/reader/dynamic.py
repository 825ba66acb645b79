"""Dynamic quantization as ONNX Runtime's quantizer writes it, gathered into one node.

    q, scale, zero = DynamicQuantizeLinear(x)
    y = Mul(Cast(MatMulInteger(q, weight, zero, weight_zero)), Mul(scale, weight_scale))

becomes `y = DynamicQuantizeMatMul(x, weight, weight_scale, weight_zero)`, and likewise with `ConvInteger`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import permutations
from typing import Any

import onnx

from pocketgraph.converter.formats.onnx.reader.nodes import op_name, schedule, source_name
from pocketgraph.converter.formats.onnx.reader.table import Datum
from pocketgraph.schema.graph import Value

_FUSED = {"MatMulInteger": ("com.microsoft", "DynamicQuantizeMatMul"), "ConvInteger": ("pocketgraph", "DynamicConv")}


def fuse(nodes: Sequence[Any], outputs: Sequence[str], names: Mapping[str, Datum]) -> Sequence[Any]:
    if not any(node.op_type == "DynamicQuantizeLinear" for node in nodes):
        return nodes
    makers = {name: node for node in nodes for name in node.output}
    return schedule([_fused(node, makers, names) or node for node in nodes], outputs)


def _fused(node: Any, makers: Mapping[str, Any], names: Mapping[str, Datum]) -> Any:
    def made(name: str, *kinds: str, inputs: range) -> Any:
        maker = makers.get(name)
        return maker if maker is not None and op_name(maker) in kinds and len(maker.input) in inputs else None

    def rank(name: str) -> int | None:
        found = names.get(name)
        return found.type.rank if isinstance(found, Value) and found.is_constant else None

    if op_name(node) != "Mul" or len(node.input) != 2:
        return None
    for left, right in permutations(node.input):
        cast, scales = made(left, "Cast", inputs=range(1, 2)), made(right, "Mul", inputs=range(2, 3))
        layer = cast and scales and made(cast.input[0], *_FUSED, inputs=range(3, 5))
        source = layer and made(layer.input[0], "DynamicQuantizeLinear", inputs=range(1, 2))
        if not source or not any(a.name == "to" and a.i == onnx.TensorProto.FLOAT for a in cast.attribute):
            continue
        for scale, weight_scale in permutations(scales.input):
            # A vector of scales multiplies the last axis, which holds the output channels only in a matrix product.
            fits = (rank(layer.input[1]), rank(weight_scale)) in (
                ((2, 0), (2, 1)) if layer.op_type == "MatMulInteger" else ((3, 0), (4, 0))
            )
            inputs = [source.input[0], layer.input[1], weight_scale, *layer.input[3:]]
            readable = all(isinstance(name, str) for name in (*inputs, *node.output))
            if fits and readable and list(source.output) == [layer.input[0], scale, layer.input[2]]:
                domain, kind = _FUSED[layer.op_type]
                fields = {"input": inputs, "output": node.output, "attribute": layer.attribute}
                return onnx.NodeProto(domain=domain, op_type=kind, name=source_name(layer), **fields)
    return None
