"""Gives quantized norms and attention the forms in which an NPU computes them.

Between quantized tensors these ops mean "dequantize, compute in float, quantize", which a processor without floats
cannot match. A norm gets the attribute `integer`. Attention becomes integer ops that every backend has:

    matmul → add the mask → softmax → matmul

Scores and probabilities have 16 bits and fixed scales, so they need no calibration.
"""

import math
from dataclasses import replace

import numpy as np

from pocketgraph.schema import integer, ops
from pocketgraph.schema.builder import Builder, rewrite
from pocketgraph.schema.graph import Graph, Node, Value, has_op
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import DType, Quantization

SCORES = Quantization(DType.INT16, 1 / 64)
"""They reach ±512. A step changes a probability by 1.6%, and the softmax's table has 930 entries."""
_PROBABILITIES = Quantization(DType.INT16, 1 / 32768)
_TRUTH = Quantization(DType.INT8, 1)


def with_integer_forms(model: Model) -> Model:
    return replace(model, entries=tuple(entry.with_graph(_rewritten(entry.graph)) for entry in model.entries))


def _rewritten(graph: Graph) -> Graph:
    masks: dict[Value, tuple[Value, Value | None]] = {}

    def rule(b: Builder, node: Node) -> Value | None:
        if has_op(node, ops.Norm) and not node.op.integer and integer.suits_integer_norm(node):
            return b(node.op.changed(integer=True), *node.inputs, quantization=node.output.quantization)
        if has_op(node, ops.Attention) and all(map(integer.is_activation, (*node.inputs[:3], node.output))):
            return _attention(b, node, masks) if 0 < node.op.scale < math.inf else None
        return None

    return rewrite(graph, rule)


def _attention(b: Builder, node: Node[ops.Attention], masks: dict[Value, tuple[Value, Value | None]]) -> Value:
    """`masks` keeps the quantized forms of those that earlier layers have used."""
    query, key, value, *given = node.inputs
    unscaled = Quantization(DType.INT16, SCORES.scale / node.op.scale)
    products = b(ops.Matmul(transpose_b=True), query, key, quantization=unscaled)
    scores, sighted = b(ops.Reinterpret(), products, quantization=SCORES), None
    mask = given[0] if given else None
    if node.op.causal:
        future = np.triu(np.full(scores.type.static_shape[2:], -np.inf, np.float32), 1)
        if mask is None or mask.is_constant:
            mask = b.constant(future if mask is None else future + mask.real)
        else:
            mask = b.plus(b.widened(mask), b.constant(future))
    if mask is not None:
        if mask not in masks:
            masks[mask] = _quantized_mask(b, mask)
        addend, sighted = masks[mask]
        scores = b(ops.ADD, scores, addend, quantization=SCORES)
    probabilities = b(ops.Softmax(3), scores, quantization=_PROBABILITIES)
    mixed = b(ops.Matmul(), probabilities, value, quantization=node.output.quantization)
    return mixed if sighted is None else b(ops.MUL, mixed, sighted, quantization=node.output.quantization)


def _quantized_mask(b: Builder, mask: Value) -> tuple[Value, Value | None]:
    """The mask in the scale of the scores, and a 0 for each query that sees no key, if there can be one."""
    if mask.is_constant:
        sighted = np.atleast_1d(mask.real).max(-1, keepdims=True) > -np.inf
        addend = b.constant(SCORES.quantize(mask.real), SCORES)
        return addend, None if sighted.all() else b.constant(sighted.astype(np.int8), _TRUTH)
    mask = b.widened(mask)
    highest = b.reduce("max", mask, [mask.type.rank - 1]) if mask.type.rank else mask
    sees = b.cast(b.compare("greater", highest, -math.inf), DType.FLOAT32)
    return b.quantized(mask, SCORES), b.quantized(sees, _TRUTH)
