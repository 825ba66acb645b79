"""`nn.LSTM` and `nn.GRU`: one node for each layer and direction."""

from collections.abc import Sequence
from functools import partial

from pocketgraph.converter.formats.pytorch.builder import CONVERTERS, FxBuilder, refuse_training
from pocketgraph.converter.formats.pytorch.tensors import Untranslatable
from pocketgraph.schema import ops
from pocketgraph.schema.graph import Value


def _recurrent(
    op: type[ops.Lstm | ops.Gru],
    g: FxBuilder,
    x: Value,
    initial: Value | Sequence[Value],
    parameters: Sequence[Value],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Value]:
    refuse_training(training and dropout)
    states = [initial] if isinstance(initial, Value) else initial
    directions, each = 1 + bidirectional, 2 + 2 * has_biases
    if len(parameters) != layers * directions * each:
        raise Untranslatable("with a projection")
    x = x if batch_first else g.transpose(x, (1, 0, 2))
    finals = []
    for layer in range(layers):
        sequences = []
        for i in range(layer * directions, (layer + 1) * directions):
            weight_ih, weight_hh, *biases = parameters[i * each : (i + 1) * each]
            biases = biases or [g.filled(weight_ih.shape[:1], 0)] * 2
            if op is ops.Lstm:
                biases = [g(ops.ADD, *biases)]
            first = [g.pick(state, 0, i) for state in states]
            sequence, *last = g.apply(op(reverse=i % directions == 1), [x, *first, weight_ih, weight_hh, *biases])
            sequences.append(sequence)
            finals.append([g.unsqueeze(state, 0) for state in last])
        x = g.concat(sequences, 2)
    stacked = (g.concat(parts, 0) for parts in zip(*finals, strict=True))
    return [x if batch_first else g.transpose(x, (1, 0, 2)), *stacked]


CONVERTERS.update({"lstm.input": partial(_recurrent, ops.Lstm), "gru.input": partial(_recurrent, ops.Gru)})
