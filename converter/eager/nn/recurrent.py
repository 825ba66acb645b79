"""Recurrent layers and their cells. LSTM and GRU are single ops of the graph, which take sequences of any length."""

from __future__ import annotations

from typing import Any, ClassVar

from pocketgraph.converter.eager.core.tensor import Tensor, apply_many, snapshot
from pocketgraph.converter.eager.functions.creation import zeros
from pocketgraph.converter.eager.functions.movement import cat, stack, unbind
from pocketgraph.converter.eager.nn import functional
from pocketgraph.converter.eager.nn.layers import uniform_parameter
from pocketgraph.converter.eager.nn.module import Module
from pocketgraph.schema import ops
from pocketgraph.schema.dims import Shape
from pocketgraph.schema.errors import Error, quoted, require


class _Recurrence(Module):
    """What a layer and a cell share: one set of weights for each suffix, and a sweep through time with it."""

    _gates: ClassVar[int]
    """1 for the plain RNN, 3 for the GRU and 4 for the LSTM, whose state is a pair."""
    input_size: int
    hidden_size: int
    bias: bool
    nonlinearity = "tanh"

    def _make_weights(self, suffix: str, inputs: int) -> None:
        rows = self._gates * self.hidden_size
        shapes = {"weight_ih": (rows, inputs), "weight_hh": (rows, self.hidden_size)}
        for name, shape in (shapes | ({"bias_ih": (rows,), "bias_hh": (rows,)} if self.bias else {})).items():
            setattr(self, name + suffix, uniform_parameter(self.hidden_size, *shape))

    def _sweep(self, suffix: str, x: Tensor, state: list[Tensor]) -> list[Tensor]:
        """Every hidden state for `x` of (batch, time, features), and then the parts of the last state."""
        weight_ih, weight_hh = getattr(self, f"weight_ih{suffix}"), getattr(self, f"weight_hh{suffix}")
        none, reverse = zeros(len(weight_hh), dtype=weight_hh.dtype), suffix.endswith("reverse")
        bias_ih, bias_hh = getattr(self, f"bias_ih{suffix}", none), getattr(self, f"bias_hh{suffix}", none)
        if self._gates == 4:
            return apply_many(ops.Lstm(reverse), x, *state, weight_ih, weight_hh, bias_ih + bias_hh)
        if self._gates == 3:
            return apply_many(ops.Gru(reverse), x, *state, weight_ih, weight_hh, bias_ih, bias_hh)
        require(
            self.nonlinearity in ("tanh", "relu"), f"nonlinearity is {quoted(self.nonlinearity)}; give tanh or relu"
        )
        direction = -1 if reverse else 1
        for projected in unbind(functional.linear(x, weight_ih, bias_ih), 1)[::direction]:
            total = projected + functional.linear(state[-1], weight_hh, bias_hh)
            state = [*state, total.tanh() if self.nonlinearity == "tanh" else total.relu()]
        return [stack(state[1:][::direction], 1), state[-1]]

    def _state_parts(self, hx: Any, shape: Shape, like: Tensor) -> list[Tensor]:
        count = 2 if self._gates == 4 else 1
        parts = [zeros(shape, dtype=like.dtype)] * count if hx is None else [hx] if isinstance(hx, Tensor) else list(hx)
        if [part._shape for part in parts] != [shape] * count:
            raise Error(f"the state must be {count} of shape {shape}, not {' and '.join(str(x.shape) for x in parts)}")
        return parts


class _Layers(_Recurrence):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        self.input_size, self.hidden_size, self.num_layers, self.bias = input_size, hidden_size, num_layers, bias
        self.batch_first, self.dropout, self.bidirectional = batch_first, dropout, bidirectional
        for layer in range(num_layers):
            for suffix in self._suffixes(layer):
                self._make_weights(suffix, hidden_size * (1 + bidirectional) if layer else input_size)

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    def forward(self, input: Tensor, hx: Any = None) -> tuple[Tensor, Any]:
        require(input.ndim in (2, 3), f"{type(self).__name__} takes 2 or 3 axes, not {input.shape}")
        batched = input.ndim == 3
        x = input.unsqueeze(0) if not batched else input if self.batch_first else input.transpose(0, 1)
        shape = (self.num_layers * (1 + self.bidirectional), *x._shape[:batched], self.hidden_size)
        first = [part if batched else part.unsqueeze(1) for part in self._state_parts(hx, shape, x)]
        last: list[list[Tensor]] = []
        for layer in range(self.num_layers):
            if layer and self.dropout:
                x = functional.dropout(x, self.dropout, self.training)
            outputs = []
            for suffix in self._suffixes(layer):
                output, *state = self._sweep(suffix, x, [part[len(last)] for part in first])
                outputs.append(output)
                last.append(state)
            x = cat(outputs, 2)
        final = [stack(parts) if batched else cat(parts) for parts in zip(*last, strict=True)]
        output = x.squeeze(0) if not batched else x if self.batch_first else x.transpose(0, 1)
        return snapshot(output), tuple(final) if len(final) > 1 else final[0]

    def flatten_parameters(self) -> None:
        """PyTorch's hint for cuDNN, which has no meaning here."""


class RNN(_Layers):
    _gates = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *more: Any,
        **options: Any,
    ) -> None:
        super().__init__(input_size, hidden_size, num_layers, *more, **options)
        self.nonlinearity = nonlinearity


class GRU(_Layers):
    _gates = 3


class LSTM(_Layers):
    _gates = 4


class _Cell(_Recurrence):
    def __init__(self, input_size: int, hidden_size: int, bias: bool = True) -> None:
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias
        self._make_weights("", input_size)

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        require(input.ndim in (1, 2), f"{type(self).__name__} takes 1 or 2 axes, not {input.shape}")
        shape = (*input._shape[:-1], self.hidden_size)
        state = [part.view(-1, self.hidden_size) for part in self._state_parts(hx, shape, input)]
        final = [part.view(shape) for part in self._sweep("", input.view(-1, 1, input.shape[-1]), state)[1:]]
        return tuple(final) if len(final) > 1 else final[0]


class RNNCell(_Cell):
    _gates = 1

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True, nonlinearity: str = "tanh") -> None:
        super().__init__(input_size, hidden_size, bias)
        self.nonlinearity = nonlinearity


class GRUCell(_Cell):
    _gates = 3


class LSTMCell(_Cell):
    _gates = 4
