"""Rounding a graph's layers in order, each to suit what the rounded layers before it really give.

Samples go through the float graph and the quantized one side by side. A layer is first refitted, by ridge regression,
so that from its damaged input it comes nearer to the float graph's output. Where that output joins a residual stream,
the layer is also asked to undo the stream's damage. Then `rounding.compensated` rounds it.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from pocketgraph.converter.options import Progress
from pocketgraph.converter.quantize.int4 import rounding
from pocketgraph.converter.quantize.probe import Sample
from pocketgraph.runtime.interpreter import Interpreter
from pocketgraph.schema import ops
from pocketgraph.schema.errors import Notice, quoted, require
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.model import Model
from pocketgraph.schema.specialize import bind, specialize
from pocketgraph.schema.types import Array, DType

_DAMPING = 0.03
"""Of the inputs' mean square. It stands for the directions that the samples do not show."""
_REFIT = 0.5
"""The share of the regression's change that is kept. The rest would fit the samples' noise."""
_LONGEST_ROW = 3.0
"""In median lengths. A few positions of a transformer are a thousand times the others, and would be all that counts."""

Arrays: TypeAlias = dict[Value, Sequence[Array]]
"""For each live tensor, its contents in each sample."""


def sweep(
    model: Model,
    entry: str,
    samples: Sequence[Sample],
    wanted: Mapping[Value, DType],
    quantized: Callable[[Node, Mapping[Value, Value]], Node],
    nearest: Mapping[Value, Value],
    progress: Progress,
) -> dict[Value, Value]:
    """The `wanted` weights that the entry's layers read, rounded.

    `quantized` gives a node with rounded weights, and `nearest` has those that are not fitted.
    Only the samples of the commonest shapes are used, each from the model's first state.
    """
    found = model.entry(entry)
    shapes = [tuple(sample[name].shape for name in found.input_names) for sample in samples]
    commonest = Counter(shapes).most_common(1)[0][0]
    chosen = [sample for sample, shape in zip(samples, shapes, strict=True) if shape == commonest]
    whole = specialize(found.graph, bind(found.inputs, commonest))
    layers = [node for node in whole.nodes if isinstance(node.op, ops.Linear) and node.inputs[1] in wanted]
    graph = Graph(whole.inputs, whole.nodes, tuple(node.output for node in layers)).pruned()

    inputs = [[sample[name] for sample in chosen] for name in found.input_names]
    inputs += [[model.states[name].elements] * len(chosen) for name in found.reads]
    exact: Arrays = dict(zip(graph.inputs, inputs, strict=True))
    damaged = dict(exact)
    rounded: dict[Value, Value] = {}
    seen: _Inputs | None = None
    for node in progress(graph.nodes, "Rounding the weights", len(graph.nodes)):
        _run(node, exact, len(chosen))
        if node in layers and (weight := node.inputs[1]) not in rounded:
            if seen is None or seen.value is not node.inputs[0]:
                seen = _Inputs.of(node.inputs[0], damaged)
            refitted = _refitted(weight.real, seen, _target(node, whole, exact, damaged))
            rounded[weight] = rounding.compensated(weight.name, refitted, wanted[weight], seen.feedback)
        _run(quantized(node, {**nearest, **rounded}), damaged, len(chosen))
        for value in node.inputs + node.outputs:
            if node is (graph.consumers(value) or [node])[-1]:
                exact.pop(value, None)
                damaged.pop(value, None)
    return rounded


def _run(node: Node, arrays: Arrays, count: int) -> None:
    inputs = {str(i): value for i, value in enumerate(dict.fromkeys(v for v in node.inputs if not v.is_constant))}
    own = {value: Value(name, value.type) for name, value in inputs.items()}
    alone = Node(node.op, tuple(own.get(value, value) for value in node.inputs), node.outputs, node.name)
    with warnings.catch_warnings(action="ignore", category=Notice):  # Where these runs fall back is not news.
        interpreter = Interpreter(Model.of(Graph(tuple(own.values()), (alone,), node.outputs)))
        outputs = [interpreter.run(*(arrays[value][i] for value in inputs.values())).values() for i in range(count)]
    arrays.update(zip(node.outputs, zip(*outputs, strict=True), strict=True))


def _rows(arrays: Sequence[Array]) -> Array:
    return np.concatenate([array.reshape(-1, array.shape[-1]) for array in arrays])


@dataclass(frozen=True)
class _Inputs:
    """What the layers that read one tensor share."""

    value: Value
    factors: Array
    """By which long rows are shortened."""
    rows: Array
    moments: Array
    feedback: rounding.Feedback

    @staticmethod
    def of(value: Value, damaged: Arrays) -> "_Inputs":
        rows = _rows(damaged[value])
        lengths = np.linalg.norm(rows, axis=1, keepdims=True)
        require(np.isfinite(lengths).all(), f"the tensor {quoted(value.name)} is not finite on the samples; check them")
        longest = _LONGEST_ROW * float(np.median(lengths) or lengths.max()) or 1.0
        factors = longest / np.maximum(lengths, longest)
        rows *= factors
        moments = rows.T @ rows
        # With few rows, the moments are mostly chance.
        damping = _DAMPING * max(1, 4 * len(moments) / len(rows)) * (float(moments.diagonal().mean()) or 1)
        return _Inputs(value, factors, rows, moments, rounding.Feedback(moments + damping * np.eye(len(moments))))


def _target(node: Node, graph: Graph, exact: Arrays, damaged: Arrays) -> Array:
    """What the products of the layer should be."""
    target = _rows(exact[node.inputs[0]]) @ node.inputs[1].real.T if _has_epilogue(node) else _rows(exact[node.output])
    reader = graph.sole_consumer(node.output)
    if reader is not None and reader.op == ops.ADD and node.op.clamp == ops.UNBOUNDED:
        for stream in set(reader.inputs) & exact.keys() - {node.output}:
            if stream.shape == node.output.shape:
                target += _rows(exact[stream]) - _rows(damaged[stream])
    return target


def _has_epilogue(node: Node) -> bool:
    return len(node.inputs) > 2 or node.op.clamp != ops.UNBOUNDED


def _refitted(weight: Array, inputs: _Inputs, target: Array) -> Array:
    target *= inputs.factors
    gradient = target.T @ inputs.rows - weight @ inputs.moments
    return np.asarray(weight + _REFIT * gradient @ inputs.feedback.inverse)
