"""Graphs and quantized types as seen from eager code. The quantizer takes its gradients from here."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, cast

import numpy as np

from pocketgraph.converter.eager.core.context import context
from pocketgraph.converter.eager.core.tensor import Step, Tensor, apply_many, is_traced, wrap
from pocketgraph.converter.eager.functions.pointwise import where
from pocketgraph.schema import dims, ops
from pocketgraph.schema.errors import located
from pocketgraph.schema.evaluate import evaluate
from pocketgraph.schema.graph import Graph, Node, Value, constant
from pocketgraph.schema.specialize import bind, specialize
from pocketgraph.schema.stretches import Stretch, run_stretches, stretches
from pocketgraph.schema.types import DType, Quantization


def fake_quantize(x: Tensor, quantization: Quantization) -> Tensor:
    """`x` rounded to `quantization`. The gradient passes straight through wherever nothing is clipped.

    Under capture this is Quantize and Dequantize, or for a weight the Dequantize of a quantized constant.
    """
    if (trace := context.trace) is None:
        result = wrap(quantization.dequantize(quantization.quantize(x.numpy())))
    else:
        if is_traced(x):
            (stored,) = trace.emit(ops.Quantize(), [trace.value(x._payload, x._storage)], [quantization])
        else:
            stored = constant(quantization.quantize(x.numpy()), quantization, trace.constants.names.get(x._storage, ""))
        result = wrap(trace.emit(ops.Dequantize(), [stored])[0])
    if context.grad_enabled and x.requires_grad:
        before, after = wrap(x._payload), wrap(result._payload)

        def pullback(grads: Sequence[Tensor | None]) -> list[Tensor]:
            scales = quantization.spread(() if quantization.per_tensor else dims.static(before._shape))[0]
            return [where(abs(before - after) <= wrap(np.asarray(scales * np.float32(0.501))), grads[0], 0)]

        Step("fake_quantize", [x], pullback).produce([result])
    return result


def run_graph(
    graph: Graph,
    inputs: Sequence[Tensor],
    replaced: Mapping[Value, Tensor] = MappingProxyType({}),
    observe: Callable[[Value, Tensor], Tensor | None] | None = None,
) -> list[Tensor]:
    """The outputs of `graph`, differentiable with respect to the inputs and the tensors that replace constants.

    All tensors hold real numbers: a quantized output is rounded by `fake_quantize`. `observe` sees each value that a
    node of `graph` makes, and may return a tensor to take its place.
    """
    declared = {f"{i}": value for i, value in enumerate(graph.inputs)}
    sizes = bind(declared, [x.shape for x in inputs])
    if not graph.binders:
        return _run_at(graph, sizes, inputs, replaced, observe)

    def run(part: Stretch, sizes: Mapping[str, int], tensors: Any) -> Any:
        return _run_at(part.graph, sizes, tensors, replaced, observe)

    results: list[Any] = run_stretches(graph, stretches(graph), cast(Any, inputs), sizes, run)
    return [wrap(v.real) if v.is_constant else x for v, x in zip(graph.outputs, results, strict=True)]


def _run_at(
    graph: Graph,
    sizes: Mapping[str, int],
    inputs: Sequence[Tensor],
    replaced: Mapping[Value, Tensor],
    observe: Callable[[Value, Tensor], Tensor | None] | None,
) -> list[Tensor]:
    static = specialize(graph, sizes)
    live = dict(zip(static.inputs, inputs, strict=True))

    def read(value: Value) -> Tensor:
        return replaced[value] if value in replaced else wrap(value.real) if value.is_constant else live[value]

    for node, original in zip(static.nodes, graph.nodes, strict=True):
        with located(str(node)):
            results = _run_node(node, list(map(read, node.inputs)), replaced)
        for value, named, result in zip(node.outputs, original.outputs, results, strict=True):
            changed = observe(named, result) if observe else None
            live[value] = result if changed is None else changed
        for value in node.inputs:
            if static.consumers(value)[-1] is node and value not in static.outputs:
                live.pop(value, None)
    return list(map(read, static.outputs))


def _run_node(node: Node, inputs: list[Tensor], replaced: Mapping[Value, Tensor]) -> list[Tensor]:
    match op := node.op:
        case ops.If(then, otherwise):
            return run_graph(then if inputs[0] else otherwise, inputs[1:], replaced)
        case ops.While(condition, body):
            while run_graph(condition, inputs, replaced)[0]:
                inputs = run_graph(body, inputs, replaced)
            return inputs
        case ops.Reinterpret():
            found, real = node.inputs[0].quantization, inputs[0].numpy()
            return [wrap(node.output.type.to_real(evaluate(node, [found.quantize(real) if found else real])[0]))]
        case ops.Quantize() | ops.Dequantize() | ops.Cast(DType.FLOAT16):
            results = [inputs[0].float()]
        case _:
            results = apply_many(op, *inputs)
    return [
        fake_quantize(result, value.quantization) if value.quantization else result
        for value, result in zip(node.outputs, results, strict=True)
    ]
