"""Branches, loops and recurrent layers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pocketgraph.converter.formats.tflite.writer.emitter import Emitter, always, writes
from pocketgraph.schema import ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.graph import Graph, Node, Value, constant

_MOST_UNROLLED = 8
"""A longer sequence becomes a loop."""


def _subgraph(w: Emitter, role: str, graph: Graph, is_loop: bool = False) -> int:
    inner = Emitter(w.file, w.example)
    outputs = inner.inline(graph, [inner.input_like(value, value.name) for value in graph.inputs])
    inner.finish(f"{w.name}/{role}", outputs, is_loop=is_loop)
    return inner.index


@writes(ops.If, narrow=always)
def if_(w: Emitter, op: ops.If, node: Node) -> Sequence[Value]:
    return w.builtins(
        "IF",
        node.inputs,
        [value.type for value in node.outputs],
        then_subgraph_index=_subgraph(w, "then", op.then),
        else_subgraph_index=_subgraph(w, "else", op.otherwise),
    )


@writes(ops.While, narrow=always)
def while_(w: Emitter, op: ops.While, node: Node) -> Sequence[Value]:
    condition = Builder()
    condition.inputs = list(op.condition.inputs)
    scalar = condition.reshape(condition.inline(op.condition, condition.inputs)[0], ())
    return w.builtins(
        "WHILE",
        node.inputs,
        [value.type for value in node.outputs],
        cond_subgraph_index=_subgraph(w, "condition", condition.graph(scalar)),
        body_subgraph_index=_subgraph(w, "body", op.body, is_loop=True),
    )


@writes(ops.Lstm, ops.Gru, narrow=always)
def recurrent(w: Emitter, op: ops.Lstm | ops.Gru, node: Node) -> Sequence[Value]:
    """TFLite's own LSTM keeps its state from call to call and hides its last cell, so the steps are spelled out."""
    count = 2 if isinstance(op, ops.Lstm) else 1
    x, *states = (w.widened(value) for value in node.inputs[: 1 + count])
    weights, length = node.inputs[1 + count :], x.shape[1]
    if isinstance(length, int) and length <= _MOST_UNROLLED:
        outputs: Sequence[Value] = op.decompose(w, x, *states, *weights)
    else:
        weight_ih, weight_hh, bias_ih, *bias_hh = weights
        projected = w.transpose(w(ops.Linear(), x, weight_ih, bias_ih), (1, 0, 2))
        history = w.full((length, *states[0].shape), 0, x)
        first = w.size(length - 1 if op.reverse else 0)
        carried = [first, history, *states, projected, *(v for v in (weight_hh, *bias_hh) if not v.is_constant)]
        _, history, *finals = w.apply(_loop(w.name, op, carried, [weight_hh, *bias_hh]), carried)
        outputs = [w.transpose(history, (1, 0, 2)), *finals[:count]]
    return [w.quantized(new, old.quantization) for new, old in zip(outputs, node.outputs, strict=True)]


def _loop(name: str, op: ops.Lstm | ops.Gru, carried: Sequence[Value], weights: Sequence[Value]) -> ops.While:
    """It carries the time, all hidden states, the last states, the projected inputs, and weights that are computed."""
    test, b = Builder(), Builder()
    test.name = b.name = name
    for builder in test, b:
        for value in carried:
            builder.input(value.name, value.shape, value.dtype, value.quantization)
    if op.reverse:
        more = test.compare("greater", test.inputs[0], -1)
    else:
        more = test.compare("less", test.inputs[0], carried[1].shape[0])
    count, inner = 2 if isinstance(op, ops.Lstm) else 1, dict(zip(carried, b.inputs, strict=True))
    time, history, *rest = b.inputs
    states, projected = rest[:count], rest[count]
    corner = b(ops.MUL, time, constant(np.array([1, 0, 0], np.int32)))
    row = b(ops.Reshape(projected.shape[1:]), b(ops.DynamicSlice((1, *projected.shape[1:])), projected, corner))
    step = op.step(b, row, *states, *(value if value.is_constant else inner[value] for value in weights))
    states = list(step) if isinstance(step, tuple) else [step]
    history = b(ops.UpdateSlice(), history, b.unsqueeze(states[0], 0), corner)
    time = b.plus(time, -1 if op.reverse else 1)
    return ops.While(test.graph(more), b.graph(time, history, *states, *rest[count:]))
