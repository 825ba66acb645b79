"""Recurrent layers: one layer in one direction, over (batch, time, features), with PyTorch's order of gates.

The first state is an input and the last an output, so nothing is kept between calls.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pocketgraph.schema.errors import require
from pocketgraph.schema.op import Emitter, T
from pocketgraph.schema.ops.base import check_rank, check_shape, clamped, float_dtype
from pocketgraph.schema.ops.dense import Linear
from pocketgraph.schema.ops.elementwise import ADD, MUL, SUB, Clamp, Unary, UnaryKind
from pocketgraph.schema.ops.families import (
    Recurrent,
)
from pocketgraph.schema.ops.movement import Concat, Reshape, Slice
from pocketgraph.schema.ops.special import sigmoid
from pocketgraph.schema.types import Array, TensorType

_SIGMOID, _TANH = Unary(UnaryKind.SIGMOID), Unary(UnaryKind.TANH)


def _sequence_type(
    gates: int, x: TensorType, hidden: TensorType, weight_ih: TensorType, weight_hh: TensorType, *biases: TensorType
) -> TensorType:
    check_rank("input", x, 3)
    check_rank("state", hidden, 2)
    require(x.shape[1] != 0, "its sequence is empty")
    size = hidden.shape[1]
    check_shape("state", hidden, (x.shape[0], size))
    check_shape("input weight", weight_ih, (gates * size, x.shape[2]))
    check_shape("recurrent weight", weight_hh, (gates * size, size))
    for bias in biases:
        check_shape("bias", bias, (gates * size,))
    return TensorType(float_dtype(x, hidden, weight_ih, weight_hh, *biases), (*x.shape[:2], size))


def _split(emit: Emitter[T], x: T, parts: int, axis: int) -> list[T]:
    size = x.type.shape[axis] // parts
    return [emit(Slice.along(x.type.shape, axis, i * size, size), x) for i in range(parts)]


def _unroll(emit: Emitter[T], projected: T, reverse: bool, step: Callable[[T], T]) -> T:
    """The hidden states that `step` gives for each time of `projected`. The length must be static."""
    batch, length, width = projected.type.shape
    inputs, direction = _split(emit, projected, int(length), 1), -1 if reverse else 1
    states = [step(emit(Reshape((batch, width)), x)) for x in inputs[::direction]][::direction]
    return emit(Concat(1), *(emit(Reshape((batch, 1, state.type.shape[1])), state) for state in states))


@dataclass(frozen=True)
class Lstm(Recurrent):
    """Gives every hidden state, the last one, and the last cell. The gates are input, forget, cell, output."""

    reverse: bool = False
    cell_clip: float = math.inf

    weight_inputs = 3, 4

    def infer(
        self,
        x: TensorType,
        hidden: TensorType,
        cell: TensorType,
        weight_ih: TensorType,
        weight_hh: TensorType,
        bias: TensorType,
    ) -> tuple[TensorType, TensorType, TensorType]:
        require(self.cell_clip > 0, "its cell clip must be positive")
        check_shape("cell", cell, hidden.shape)
        float_dtype(x, cell)
        return _sequence_type(4, x, hidden, weight_ih, weight_hh, bias), hidden, cell

    def compute(
        self, x: Array, hidden: Array, cell: Array, weight_ih: Array, weight_hh: Array, bias: Array
    ) -> tuple[Array, Array, Array]:
        projected = Linear().compute(x, weight_ih, bias)
        states = np.empty((*x.shape[:2], hidden.shape[1]), x.dtype)
        for t in range(x.shape[1])[:: -1 if self.reverse else 1]:
            write, keep, new, show = np.split(projected[:, t] + hidden @ weight_hh.T, 4, axis=1)
            cell = clamped(sigmoid(keep) * cell + sigmoid(write) * np.tanh(new), (-self.cell_clip, self.cell_clip))
            states[:, t] = hidden = sigmoid(show) * np.tanh(cell)
        return states, hidden, cell

    def step(self, emit: Emitter[T], projected: T, hidden: T, cell: T, weight_hh: T) -> tuple[T, T]:
        """The next hidden state and cell, given one time's input after its weight and the bias."""
        write, keep, new, show = _split(emit, emit(ADD, projected, emit(Linear(), hidden, weight_hh)), 4, 1)
        cell = emit(ADD, emit(MUL, emit(_SIGMOID, keep), cell), emit(MUL, emit(_SIGMOID, write), emit(_TANH, new)))
        if self.cell_clip != math.inf:
            cell = emit(Clamp((-self.cell_clip, self.cell_clip)), cell)
        return emit(MUL, emit(_SIGMOID, show), emit(_TANH, cell)), cell

    def decompose(
        self, emit: Emitter[T], x: T, hidden: T, cell: T, weight_ih: T, weight_hh: T, bias: T
    ) -> tuple[T, T, T]:
        def advance(projected: T) -> T:
            nonlocal hidden, cell
            hidden, cell = self.step(emit, projected, hidden, cell, weight_hh)
            return hidden

        return _unroll(emit, emit(Linear(), x, weight_ih, bias), self.reverse, advance), hidden, cell


@dataclass(frozen=True)
class Gru(Recurrent):
    """Gives every hidden state and the last one. The gates are reset, update, new."""

    reverse: bool = False
    reset_after: bool = True
    """Whether the reset gate scales the recurrent product, as in PyTorch, or the state that goes into it."""

    weight_inputs = 2, 3

    def infer(
        self,
        x: TensorType,
        hidden: TensorType,
        weight_ih: TensorType,
        weight_hh: TensorType,
        bias_ih: TensorType,
        bias_hh: TensorType,
    ) -> tuple[TensorType, TensorType]:
        return _sequence_type(3, x, hidden, weight_ih, weight_hh, bias_ih, bias_hh), hidden

    def compute(
        self, x: Array, hidden: Array, weight_ih: Array, weight_hh: Array, bias_ih: Array, bias_hh: Array
    ) -> tuple[Array, Array]:
        projected, size = Linear().compute(x, weight_ih, bias_ih), hidden.shape[1]
        states = np.empty((*x.shape[:2], size), x.dtype)
        for t in range(x.shape[1])[:: -1 if self.reverse else 1]:
            recurrent = hidden @ weight_hh.T + bias_hh
            reset, keep = np.split(sigmoid(projected[:, t, : 2 * size] + recurrent[:, : 2 * size]), 2, axis=1)
            if self.reset_after:
                past = reset * recurrent[:, 2 * size :]
            else:
                past = (reset * hidden) @ weight_hh[2 * size :].T + bias_hh[2 * size :]
            new = np.tanh(projected[:, t, 2 * size :] + past)
            states[:, t] = hidden = new + keep * (hidden - new)
        return states, hidden

    def step(self, emit: Emitter[T], projected: T, hidden: T, weight_hh: T, bias_hh: T) -> T:
        """The next hidden state, given one time's input after its weight and bias."""
        present, recurrent = (
            _split(emit, projected, 3, 1),
            _split(emit, emit(Linear(), hidden, weight_hh, bias_hh), 3, 1),
        )
        reset, keep = (emit(_SIGMOID, emit(ADD, present[i], recurrent[i])) for i in range(2))
        if self.reset_after:
            past = emit(MUL, reset, recurrent[2])
        else:
            past = _split(emit, emit(Linear(), emit(MUL, reset, hidden), weight_hh, bias_hh), 3, 1)[2]
        new = emit(_TANH, emit(ADD, present[2], past))
        return emit(ADD, new, emit(MUL, keep, emit(SUB, hidden, new)))

    def decompose(
        self, emit: Emitter[T], x: T, hidden: T, weight_ih: T, weight_hh: T, bias_ih: T, bias_hh: T
    ) -> tuple[T, T]:
        def advance(projected: T) -> T:
            nonlocal hidden
            hidden = self.step(emit, projected, hidden, weight_hh, bias_hh)
            return hidden

        return _unroll(emit, emit(Linear(), x, weight_ih, bias_ih), self.reverse, advance), hidden
