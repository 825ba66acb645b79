"""LSTM, GRU and RNN. The usual forms become our ops; peepholes, clips, other activations and lengths become a loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from pocketgraph.converter.formats.onnx.reader.builder import OnnxBuilder
from pocketgraph.converter.formats.onnx.reader.converters import elementwise
from pocketgraph.converter.formats.onnx.reader.converters.control import iterate
from pocketgraph.converter.formats.onnx.reader.converters.movement import cut
from pocketgraph.converter.formats.onnx.reader.converters.quantization import dequantize
from pocketgraph.converter.formats.onnx.reader.table import Floats, Strings, Table, choice
from pocketgraph.converter.formats.onnx.tables import GRU_GATES, LSTM_GATES, gate_rows
from pocketgraph.schema import ops
from pocketgraph.schema.errors import require
from pocketgraph.schema.graph import Value, constant
from pocketgraph.schema.types import DType, Quantization

table = Table()

Activation: TypeAlias = Callable[[Value], Value]


_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


@dataclass(frozen=True)
class Direction:
    """One direction of a layer, with the batch first and the gates in ONNX's order."""

    b: OnnxBuilder
    index: int
    reverse: bool
    x: Value
    weight_ih: Value
    weight_hh: Value
    bias_ih: Value
    bias_hh: Value
    state: list[Value]
    lengths: Value | None
    activations: Sequence[Activation]
    is_plain: bool
    """Whether the activations are the default ones, unclipped, and every sequence has the full length."""

    def gates(self, x: Value, count: int, axis: int = 1) -> list[Value]:
        return cut(self.b, x, axis, (x.shape[axis] // count,) * count)

    def reordered(self, x: Value, gates: Sequence[int]) -> Value:
        """A weight or bias with its gates in our order."""
        rows = np.argsort(gate_rows(int(x.shape[0]), gates))
        if x.is_constant and (found := x.quantization) is not None and found.axis == 0 and not found.block_size:
            moved = Quantization(found.dtype, found.scales[rows], found.zero_points[rows], 0)
            return constant(x.elements[rows], moved, x.name)
        return self.b(ops.Gather(), x, constant(rows))

    def recurrent(self, hidden: Value) -> Value:
        return self.b(ops.Linear(), hidden, self.weight_hh, self.bias_hh)

    def loop(self, cell: Callable[..., Sequence[Value]]) -> Sequence[Value]:
        """Every hidden state and the last state, where `cell(projected input, *state)` gives the next state."""
        b, length = self.b, self.x.shape[1]
        projected = b(ops.Linear(), self.x, self.weight_ih, self.bias_ih)

        def step(index: Value, *state: Value) -> list[Value]:
            time = b.binary("sub", b(ops.Size(length - 1)), index) if self.reverse else index
            new = cell(b(ops.Gather(1), projected, time), *state)
            if self.lengths is None:
                return [*new, new[0]]
            live = b.compare("less", time, self.lengths)
            return [*(b.where(live, x, old) for x, old in zip(new, state, strict=True)), b.where(live, new[0], 0)]

        *last, states = iterate(b, length, self.state, step)[1:]
        return b.move_axis(b.flip(states, 0) if self.reverse else states, 0, 1), *last


def _activations(b: OnnxBuilder, names: Strings, alphas: Floats, betas: Floats) -> list[Activation]:
    waiting, functions = {"alpha": list(alphas), "beta": list(betas)}, list[Activation]()
    for name in names:
        count, function = choice("activation", name, elementwise.ACTIVATIONS)
        given = {key: values.pop(0) for key, values in list(waiting.items())[:count] if values}
        functions.append(partial(function, b, **given))
    return functions


def _layer(
    b: OnnxBuilder,
    run: Callable[[Direction], Sequence[Value]],
    defaults: Strings,
    x: Value,
    weights: Sequence[tuple[Value, Value]],
    bias: Value | None,
    lengths: Value | None,
    state: Sequence[Value | None],
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Strings = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> list[Value]:
    """What the three layers share: directions, layouts, and the defaults of absent inputs."""
    reversals = choice("direction", direction, _DIRECTIONS)
    require(x.type.rank == 3, "its input needs 3 axes")
    require(len(weights) == len(reversals), f"its weights are not those of a {direction} layer")
    width, size = weights[0][1].shape
    require(hidden_size in (None, size), f"its weights are not of hidden size {hidden_size}")
    x = x if layout else b.move_axis(x, 0, 1)
    names = tuple(name.lower() for name in activations or defaults * len(reversals))
    require(len(names) >= len(defaults) * len(reversals), "it has too few activations")
    functions = _activations(b, names, activation_alpha, activation_beta)
    if clip is not None:  # It holds the gates, and not the cell on its way out.
        clamp = ops.Clamp((-clip, clip))
        functions = [f if i % len(defaults) == 2 else partial(_after, b, clamp, f) for i, f in enumerate(functions)]
    if lengths is not None:
        known = b.elements(lengths)
        full = known is not None and all(length == x.shape[1] for length in known.flat)
        lengths = None if full else b.along(b.cast(lengths, DType.INT64), 0, 2)
    results = []
    for i, reverse in enumerate(reversals):
        biases = cut(b, b.pick(bias, 0, i), 0, (width, width)) if bias else [b.full((width,), 0, x)] * 2
        first = [b.pick(s, int(bool(layout)), i) if s else b.full((x.shape[0], size), 0, x) for s in state]
        own = slice(i * len(defaults), (i + 1) * len(defaults))
        plain = names[own] == defaults and clip is None and lengths is None
        parameters = *weights[i], biases[0], biases[1]
        results.append(run(Direction(b, i, reverse, x, *parameters, first, lengths, functions[own], plain)))
    states, *last = zip(*results, strict=True)
    every = b.concat(
        [b.unsqueeze(y, 2) if layout else b.unsqueeze(b.move_axis(y, 1, 0), 1) for y in states], 2 if layout else 1
    )
    axis = int(bool(layout))
    return [every, *(b.concat([b.unsqueeze(y, axis) for y in directions], axis) for directions in last)]


def _after(b: OnnxBuilder, op: ops.Op, function: Activation, x: Value) -> Value:
    return function(b(op, x))


def _by_direction(b: OnnxBuilder, weight_ih: Value, weight_hh: Value) -> list[tuple[Value, Value]]:
    require(weight_ih.type.rank == weight_hh.type.rank == 3 and weight_ih.shape[0] in (1, 2), "its weights do not fit")
    return [(b.pick(weight_ih, 0, i), b.pick(weight_hh, 0, i)) for i in range(int(weight_ih.shape[0]))]


@table("LSTM", like=[_layer])
def lstm(
    b: OnnxBuilder, x: Value, w: Value, r: Value, *others: Value | None, input_forget: int = 0, **attributes: Any
) -> list[Value]:
    require(len(others) <= 5, f"it cannot take {3 + len(others)} inputs")
    return _lstm(b, x, _by_direction(b, w, r), *others, input_forget=input_forget, **attributes)


@table("com.microsoft.DynamicQuantizeLSTM", like=[_layer])
def dynamic_lstm(
    b: OnnxBuilder, x: Value, w: Value, r: Value, *others: Value | None, input_forget: int = 0, **attributes: Any
) -> list[Value]:
    """The weights are transposed integers, whose scales and zero points come last. Activations stay float here."""
    parameters = list(filter(None, others[5:]))
    require(len(parameters) == 4, "each weight needs a scale and a zero point")

    def dequantized(i: int, weight: Value, scale: Value, zero: Value) -> Value:
        scale, zero = (b.pick(p, 0, i) if p.shape else p for p in (scale, zero))
        return dequantize(b, b.transpose(weight, (1, 0)), scale, zero, axis=0)

    pairs = enumerate(_by_direction(b, w, r))
    weights = [(dequantized(i, ih, *parameters[:2]), dequantized(i, hh, *parameters[2:])) for i, (ih, hh) in pairs]
    return _lstm(b, x, weights, *others[:5], input_forget=input_forget, **attributes)


def _lstm(
    b: OnnxBuilder,
    x: Value,
    weights: Sequence[tuple[Value, Value]],
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    cell: Value | None = None,
    peepholes: Value | None = None,
    *,
    input_forget: int,
    **attributes: Any,
) -> list[Value]:
    """ONNX's gates are input, output, forget, cell."""
    peeps = None if peepholes is None or (peepholes.is_constant and not peepholes.real.any()) else peepholes

    def run(d: Direction) -> Sequence[Value]:
        if d.is_plain and peeps is None and not input_forget:
            weights = d.weight_ih, d.weight_hh, b.plus(d.bias_ih, d.bias_hh)
            return b.apply(ops.Lstm(d.reverse), [d.x, *d.state, *(d.reordered(w, LSTM_GATES) for w in weights)])
        gate, squash_in, squash_out = d.activations
        looks = d.gates(b.pick(peeps, 0, d.index), 3, axis=0) if peeps else []

        def opened(gates: list[Value], i: int, cell: Value) -> Value:
            return gate(b.plus(gates[i], b.times(cell, looks[i])) if looks else gates[i])

        def advance(projected: Value, hidden: Value, cell: Value) -> list[Value]:
            gates = d.gates(b.plus(projected, d.recurrent(hidden)), 4)
            write = opened(gates, 0, cell)
            keep = b.binary("sub", b.scalar(1, x), write) if input_forget else opened(gates, 2, cell)
            cell = b.plus(b.times(keep, cell), b.times(write, squash_in(gates[3])))
            return [b.times(opened(gates, 1, cell), squash_out(cell)), cell]

        return d.loop(advance)

    return _layer(b, run, ("sigmoid", "tanh", "tanh"), x, weights, bias, lengths, [hidden, cell], **attributes)


@table("GRU", like=[_layer])
def gru(
    b: OnnxBuilder,
    x: Value,
    weight_ih: Value,
    weight_hh: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> list[Value]:
    """ONNX's gates are update, reset, new."""

    def run(d: Direction) -> Sequence[Value]:
        if d.is_plain:
            weights = (d.reordered(w, GRU_GATES) for w in (d.weight_ih, d.weight_hh, d.bias_ih, d.bias_hh))
            return b.apply(ops.Gru(d.reverse, bool(linear_before_reset)), [d.x, *d.state, *weights])
        gate, squash = d.activations

        def advance(projected: Value, hidden: Value) -> list[Value]:
            present, past = d.gates(projected, 3), d.gates(d.recurrent(hidden), 3)
            keep, reset = (gate(b.plus(present[i], past[i])) for i in range(2))
            memory = (
                b.times(reset, past[2]) if linear_before_reset else d.gates(d.recurrent(b.times(reset, hidden)), 3)[2]
            )
            new = squash(b.plus(present[2], memory))
            return [b.plus(new, b.times(keep, b.binary("sub", hidden, new)))]

        return d.loop(advance)

    weights = _by_direction(b, weight_ih, weight_hh)
    return _layer(b, run, ("sigmoid", "tanh"), x, weights, bias, lengths, [hidden], **attributes)


@table("RNN", like=[_layer])
def rnn(
    b: OnnxBuilder,
    x: Value,
    weight_ih: Value,
    weight_hh: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    **attributes: Any,
) -> list[Value]:
    def run(d: Direction) -> Sequence[Value]:
        return d.loop(lambda projected, hidden: [d.activations[0](b.plus(projected, d.recurrent(hidden)))])

    weights = _by_direction(b, weight_ih, weight_hh)
    return _layer(b, run, ("tanh",), x, weights, bias, lengths, [hidden], **attributes)
