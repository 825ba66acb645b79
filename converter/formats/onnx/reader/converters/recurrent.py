"""LSTM, GRU and RNN. The usual forms become our ops; peepholes, clips, other activations and lengths become a loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from pocketgraph.converter.formats.onnx.reader.builder import FoldingBuilder
from pocketgraph.converter.formats.onnx.reader.converters import elementwise
from pocketgraph.converter.formats.onnx.reader.converters.control import iterate
from pocketgraph.converter.formats.onnx.reader.converters.movement import cut
from pocketgraph.converter.formats.onnx.reader.table import Floats, Strings, Table, choice
from pocketgraph.schema import ops
from pocketgraph.schema.errors import require
from pocketgraph.schema.graph import Value
from pocketgraph.schema.types import DType

table = Table()

Activation: TypeAlias = Callable[[Value], Value]


def _affine(b: FoldingBuilder, x: Value, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return b.plus(b.times(x, alpha), beta)


def _scaled_tanh(b: FoldingBuilder, x: Value, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return b.times(b.unary("tanh", b.times(x, beta)), alpha)


_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_ACTIVATIONS: dict[str, tuple[int, Callable[..., Value]]] = {
    "sigmoid": (0, lambda b, x: b.unary("sigmoid", x)),
    "tanh": (0, lambda b, x: b.unary("tanh", x)),
    "softplus": (0, lambda b, x: b.unary("softplus", x)),
    "relu": (0, elementwise.relu),
    "softsign": (0, elementwise.softsign),
    "leakyrelu": (1, elementwise.leaky_relu),
    "thresholdedrelu": (1, elementwise.thresholded_relu),
    "elu": (1, elementwise.elu),
    "hardsigmoid": (2, elementwise.hard_sigmoid),
    "affine": (2, _affine),
    "scaledtanh": (2, _scaled_tanh),
}
"""Each with how many of alpha and beta it takes."""


@dataclass(frozen=True)
class Direction:
    """One direction of a layer, with the batch first and the gates in ONNX's order."""

    b: FoldingBuilder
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

    def reordered(self, x: Value, order: Sequence[int]) -> Value:
        gates = self.gates(x, len(order), axis=0)
        return self.b.concat([gates[i] for i in order], 0)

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

        *last, states = iterate(b, length, self.state, step)
        return b.move_axis(b.flip(states, 0) if self.reverse else states, 0, 1), *last


def _activations(b: FoldingBuilder, names: Strings, alphas: Floats, betas: Floats) -> list[Activation]:
    waiting, functions = {"alpha": list(alphas), "beta": list(betas)}, []
    for name in names:
        count, function = choice("activation", name, _ACTIVATIONS)
        given = {key: values.pop(0) for key, values in list(waiting.items())[:count] if values}
        functions.append(partial(function, b, **given))
    return list(functions)


def _layer(
    b: FoldingBuilder,
    run: Callable[[Direction], Sequence[Value]],
    defaults: Strings,
    inputs: tuple[Value, Value, Value, Value | None, Value | None],
    state: Sequence[Value | None],
    attributes: tuple[Floats, Floats, Strings, float | None, str, int | None, int],
) -> list[Value]:
    """What the three layers share: directions, layouts, and the defaults of absent inputs."""
    x, weight_ih, weight_hh, bias, lengths = inputs
    alphas, betas, activations, clip, direction, hidden_size, layout = attributes
    reversals = choice("direction", direction, _DIRECTIONS)
    require(x.type.rank == weight_ih.type.rank == weight_hh.type.rank == 3, "its input and weights need 3 axes")
    require(weight_ih.shape[0] == len(reversals), f"its weights are not those of a {direction} layer")
    require(hidden_size in (None, size := weight_hh.shape[2]), f"its weights are not of hidden size {hidden_size}")
    x, width = x if layout else b.move_axis(x, 0, 1), weight_hh.shape[1]
    names = tuple(name.lower() for name in activations or defaults * len(reversals))
    require(len(names) >= len(defaults) * len(reversals), "it has too few activations")
    functions = _activations(b, names, alphas, betas)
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
        weights = b.pick(weight_ih, 0, i), b.pick(weight_hh, 0, i), biases[0], biases[1]
        results.append(run(Direction(b, i, reverse, x, *weights, first, lengths, functions[own], plain)))
    states, *last = zip(*results, strict=True)
    every = b.concat(
        [b.unsqueeze(y, 2) if layout else b.unsqueeze(b.move_axis(y, 1, 0), 1) for y in states], 2 if layout else 1
    )
    axis = int(bool(layout))
    return [every, *(b.concat([b.unsqueeze(y, axis) for y in directions], axis) for directions in last)]


def _after(b: FoldingBuilder, op: ops.Op, function: Activation, x: Value) -> Value:
    return function(b(op, x))


@table("LSTM")
def lstm(
    b: FoldingBuilder,
    x: Value,
    weight_ih: Value,
    weight_hh: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    cell: Value | None = None,
    peepholes: Value | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Strings = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
) -> list[Value]:
    """ONNX's gates are input, output, forget, cell."""
    peeps = None if peepholes is None or (peepholes.is_constant and not peepholes.real.any()) else peepholes

    def run(d: Direction) -> Sequence[Value]:
        if d.is_plain and peeps is None and not input_forget:
            weights = d.weight_ih, d.weight_hh, b.plus(d.bias_ih, d.bias_hh)
            return b.apply(ops.Lstm(d.reverse), [d.x, *d.state, *(d.reordered(w, (0, 2, 3, 1)) for w in weights)])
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

    attributes = activation_alpha, activation_beta, activations, clip, direction, hidden_size, layout
    inputs = x, weight_ih, weight_hh, bias, lengths
    return _layer(b, run, ("sigmoid", "tanh", "tanh"), inputs, [hidden, cell], attributes)


@table("GRU")
def gru(
    b: FoldingBuilder,
    x: Value,
    weight_ih: Value,
    weight_hh: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Strings = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Value]:
    """ONNX's gates are update, reset, new."""

    def run(d: Direction) -> Sequence[Value]:
        if d.is_plain:
            weights = (d.reordered(w, (1, 0, 2)) for w in (d.weight_ih, d.weight_hh, d.bias_ih, d.bias_hh))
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

    attributes = activation_alpha, activation_beta, activations, clip, direction, hidden_size, layout
    return _layer(b, run, ("sigmoid", "tanh"), (x, weight_ih, weight_hh, bias, lengths), [hidden], attributes)


@table("RNN")
def rnn(
    b: FoldingBuilder,
    x: Value,
    weight_ih: Value,
    weight_hh: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Strings = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> list[Value]:
    def run(d: Direction) -> Sequence[Value]:
        return d.loop(lambda projected, hidden: [d.activations[0](b.plus(projected, d.recurrent(hidden)))])

    attributes = activation_alpha, activation_beta, activations, clip, direction, hidden_size, layout
    return _layer(b, run, ("tanh",), (x, weight_ih, weight_hh, bias, lengths), [hidden], attributes)
