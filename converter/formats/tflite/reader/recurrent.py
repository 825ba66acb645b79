"""The fused recurrent layers. Their states are variable tensors, which TFLite keeps from one call to the next.

A plain LSTM on floats becomes one `Lstm`. The other forms are spelled out step by step.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pocketgraph.converter.formats.tflite.file import Activation
from pocketgraph.converter.formats.tflite.reader.call import Call, converts
from pocketgraph.converter.formats.tflite.reader.items import Variant
from pocketgraph.converter.formats.tflite.reader.layers import stored_weight
from pocketgraph.schema import integer, ops
from pocketgraph.schema.errors import require
from pocketgraph.schema.graph import Value, constant
from pocketgraph.schema.types import DType, Quantization

_SIGMOID, _TANH = ops.Unary(ops.UnaryKind.SIGMOID), ops.Unary(ops.UnaryKind.TANH)
_INPUT, _FORGET, _CELL, _OUTPUT = range(4)
_MOST_STEPS = 2048
"""Of a layer that is spelled out."""
_GATE_STEPS = Quantization(DType.INT16, 2.0**-12)
"""How the integer LSTM holds a gate before its activation."""


def _activated(call: Call, x: Value) -> Value:
    if call.option("fused_activation_function") == Activation.TANH:
        return call(_TANH, x)
    return x if call.clamp == ops.UNBOUNDED else call(ops.Clamp(call.clamp), x)


def _clipped(call: Call, x: Value, option: str) -> Value:
    return call(ops.Clamp((-bound, bound)), x) if (bound := call.option(option)) > 0 else x


def _real_bias(call: Call, position: int) -> Value:
    bias, scaling = call.operand(position, 1), call.declared(position).scaling
    if bias.dtype is not DType.INT32 or scaling is None:
        return bias
    return call(ops.MUL, call.cast(bias, DType.FLOAT32), constant(scaling.scales))


def _stacked(call: Call, weights: Sequence[Value]) -> Value:
    """The gates' weights as one. Quantized ones stay so, with a scale for each row."""
    joined = ops.Concat(0)
    if not all(w.is_constant and w.dtype is DType.INT8 and integer.is_weight(w) for w in weights):
        return call(joined, *map(call.scope.widened, weights))
    joined.output_types([weight.type for weight in weights])
    found = [(integer.quantization(weight), weight.type.static_shape[:1]) for weight in weights]
    scales = np.concatenate([np.broadcast_to(q.scales, rows) for q, rows in found])
    zero_points = np.concatenate([np.broadcast_to(q.zero_points, rows) for q, rows in found])
    elements = np.concatenate([weight.elements for weight in weights])
    return constant(elements, Quantization(DType.INT8, scales, zero_points, 0), weights[0].name)


def _stored_like(call: Call, x: Value, state: Value) -> Value:
    return x if state.quantization is None else call.scope.requantized(x, state.quantization)


def _unrolled(call: Call, sequence: Value, reverse: bool, step: Callable[[Value], Value]) -> Value:
    batch, length, _ = sequence.shape
    require(0 < length <= _MOST_STEPS, f"it has {length} steps; give it 1 to {_MOST_STEPS} with --input-shape")
    order = -1 if reverse else 1
    states = [step(call.pick(sequence, 1, t)) for t in range(length)[::order]]
    return call(ops.Concat(1), *(call.reshape(state, (batch, 1, -1)) for state in states[::order]))


@dataclass
class _Lstm:
    """One direction. From `first` on, its inputs are four groups in the order of the gates, then the projection."""

    call: Call
    first: int
    state: int
    """The position of the hidden state. The cell's is the next."""
    norms: int | None = None
    reverse: bool = False

    @cached_property
    def _gates(self) -> range:
        """Without weights of its own, the input gate is one less the forget gate."""
        return range(_INPUT if self.call.has(self.first) else _FORGET, 4)

    @cached_property
    def _recurrent_weight(self) -> Value:
        return self._weights(self.first + 4)

    @cached_property
    def _is_normalized(self) -> bool:
        return self.norms is not None and self.call.has(self.norms + _FORGET)

    def _weights(self, first: int) -> Value:
        return _stacked(self.call, [stored_weight(self.call, first + gate, 2) for gate in self._gates])

    def run(self, x: Value) -> Value:
        call, first = self.call, self.first
        if call.option("diagonal_recurrent_tensors"):
            raise Variant("with diagonal recurrent weights")
        rows = x.shape[0], -1
        hidden, cell = (call.reshape(call.operand(self.state + i), rows) for i in range(2))
        weight = self._weights(first)
        bias = call(ops.Concat(0), *(_real_bias(call, first + 11 + gate) for gate in self._gates))
        extras = self._is_normalized or len(self._gates) < 4 or any(map(call.has, (first + 9, first + 15)))
        if not extras and x.quantization is None and call.option("fused_activation_function") == Activation.TANH:
            op = ops.Lstm(self.reverse, call.option("cell_clip") if call.option("cell_clip") > 0 else math.inf)
            outputs, hidden, cell = call.apply(op, [x, hidden, cell, weight, self._recurrent_weight, bias])
        else:

            def step(projected: Value) -> Value:
                nonlocal hidden, cell
                hidden, cell = self._step(projected, hidden, cell, bias)
                return hidden

            projected = call(ops.Linear(), x, weight)
            projected = projected if self._is_normalized else self._held(call(ops.ADD, projected, bias), cell)
            outputs = _unrolled(call, projected, self.reverse, step)
        call.update(self.state, hidden)
        call.update(self.state + 1, cell)
        return outputs

    def _held(self, gates: Value, cell: Value) -> Value:
        """The integer kernel saturates each of a gate's terms, which matters where they have opposite signs."""
        if cell.quantization is None or self._is_normalized:
            return gates
        return self.call.scope.widened(self.call.scope.requantized(gates, _GATE_STEPS))

    def _step(self, projected: Value, hidden: Value, cell: Value, bias: Value) -> tuple[Value, Value]:
        call, first, size = self.call, self.first, cell.shape[1]
        sums = self._held(call(ops.ADD, projected, call(ops.Linear(), hidden, self._recurrent_weight)), cell)

        def gate(which: int, seen: Value) -> Value:
            start, peephole = self._gates.index(which) * size, first + 8 + min(which, 2)
            total = call.slice(sums, 1, start, size)
            if which != _CELL and call.has(peephole):
                total = call(ops.ADD, total, call(ops.MUL, seen, stored_weight(call, peephole, 1)))
            if self.norms is not None and self._is_normalized:
                total = call(
                    ops.LayerNorm(1e-8), total, call.operand(self.norms + which), call.slice(bias, 0, start, size)
                )
            return _activated(call, total) if which == _CELL else call(_SIGMOID, total)

        old = call.scope.widened(cell)
        keep = gate(_FORGET, old)
        write = gate(_INPUT, old) if _INPUT in self._gates else call(ops.SUB, call.scalar(1, keep), keep)
        new = call(ops.ADD, call(ops.MUL, keep, old), call(ops.MUL, write, gate(_CELL, old)))
        cell = _stored_like(call, _clipped(call, new, "cell_clip"), cell)
        new = call.scope.widened(cell)
        shown = call(ops.MUL, gate(_OUTPUT, new), _activated(call, new))
        if call.has(first + 15):
            addend = [_real_bias(call, first + 16)] if call.has(first + 16) else []
            shown = _clipped(call, call(ops.Linear(), shown, stored_weight(call, first + 15, 2), *addend), "proj_clip")
        return _stored_like(call, shown, hidden), cell


def _rnn(call: Call, x: Value, first: int, reverse: bool = False) -> Value:
    """From `first` on, its inputs are the two weights, the bias and the state."""
    hidden, recurrent_weight = call.operand(first + 3, 2), stored_weight(call, first + 1, 2)

    def step(projected: Value) -> Value:
        nonlocal hidden
        hidden = _activated(call, call(ops.ADD, projected, call(ops.Linear(), hidden, recurrent_weight)))
        return hidden

    projected = call(ops.Linear(), x, stored_weight(call, first, 2), call.operand(first + 2))
    outputs = _unrolled(call, projected, reverse, step)
    call.update(first + 3, hidden)
    return outputs


def _batch_major(call: Call, x: Value) -> Value:
    """Its own inverse."""
    return call.transpose(x, (1, 0, 2)) if call.option("time_major") else x


@converts("LSTM", "RNN")
def single_step(call: Call) -> Value:
    if call.option("kernel_type"):
        raise Variant("of the basic kind")
    x = call.operand(0, 2)
    x = call.reshape(x, (x.shape[0], 1, x.shape[1]))
    y = _Lstm(call, 1, 18, 20).run(x) if call.operator.code == "LSTM" else _rnn(call, x, 1)
    return call.reshape(y, y.shape[::2])


@converts("UNIDIRECTIONAL_SEQUENCE_LSTM", "UNIDIRECTIONAL_SEQUENCE_RNN")
def one_way(call: Call) -> Value:
    x = _batch_major(call, call.operand(0, 3))
    return _batch_major(call, _Lstm(call, 1, 18, 20).run(x) if "LSTM" in call.operator.code else _rnn(call, x, 1))


@converts("BIDIRECTIONAL_SEQUENCE_LSTM", "BIDIRECTIONAL_SEQUENCE_RNN")
def both_ways(call: Call) -> list[Value]:
    x, is_lstm = _batch_major(call, call.operand(0, 3)), "LSTM" in call.operator.code
    if call.has(39 if is_lstm else 9):
        raise Variant("with an auxiliary input")
    if is_lstm:
        outputs = [_Lstm(call, 1, 35).run(x), _Lstm(call, 18, 37, reverse=True).run(x)]
    else:
        outputs = [_rnn(call, x, 1), _rnn(call, x, 5, reverse=True)]
    outputs = [call(ops.Concat(2), *outputs)] if call.option("merge_outputs") else outputs
    return [_batch_major(call, y) for y in outputs]


@converts("SVDF")
def svdf(call: Call) -> Value:
    """Each filter keeps its last few responses and weighs them by age. A unit is the sum of `rank` filters."""
    x, by_age, state, rank = call.operand(0, 2), stored_weight(call, 2, 2), call.operand(4, 2), call.option("rank")
    require(rank >= 1, "its rank must be positive")
    batch, (filters, memory) = x.shape[0], by_age.shape
    responses = _stored_like(call, call(ops.Linear(), x, stored_weight(call, 1, 2)), state)
    older = call.slice(call.reshape(state, (batch, filters, memory)), 2, 1, memory - 1)
    state = call(ops.Concat(2), older, call.reshape(responses, (batch, filters, 1)))
    call.update(4, state)
    products = call.reshape(call(ops.MUL, state, by_age), (batch, filters // rank, rank * memory))
    y = call(ops.Reduce(ops.ReduceKind.SUM, (2,)), products)
    y = call(ops.ADD, y, _real_bias(call, 3)) if call.has(3) else y
    # The integer kernel leaves the activation to the range of its output.
    return _activated(call, y) if x.quantization is None else call.result(ops.Quantize(), y)
