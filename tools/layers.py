"""Comparing two versions of a model layer by layer. Each layer gets the reference's inputs, so errors do not add up."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pocketgraph.converter.runners import as_model
from pocketgraph.runtime.data.metrics import Precision, sqnr
from pocketgraph.schema import ops
from pocketgraph.schema.errors import Error, quoted
from pocketgraph.schema.evaluate import evaluate, trace
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.model import Model
from pocketgraph.schema.specialize import bind, counts_of, specialize
from pocketgraph.schema.types import Array
from pocketgraph.tools import reconcile
from pocketgraph.tools.subjects import Subject

_LIKENESS_DB = 6.0
"""Two tensors of one op and shape that agree this well are taken to be the same layer's."""


@dataclass(frozen=True)
class LayerResult:
    name: str
    op: str
    sqnr_db: float
    max_error: float
    max_steps: int | None
    """The largest difference in steps, if both are quantized alike."""
    departs: bool


def compare_layers(reference: Subject, other: Subject, inputs: Sequence[Array]) -> list[LayerResult]:
    """The layers of `other` that have a counterpart in the reference, in order."""
    ours, theirs = _graph_of(reference), _graph_of(other)
    graph, arrays = _ready(ours, inputs)
    waiting: dict[tuple[object, ...], dict[Node, Array]] = {}
    for node, _, outputs in trace(graph, arrays, ours.rounding):
        waiting.setdefault(_kind(node), {})[node] = outputs[0]

    # Quantizing may move a factor between the channels of neighbouring layers, which changes no result.
    rescaled = (reference.precision is Precision.QUANTIZED) != (other.precision is Precision.QUANTIZED)
    bar = min(reference.precision, other.precision)
    graph, arrays = _ready(theirs, reconcile.inputs_for(other, reference, inputs))
    live, results = dict(zip(graph.inputs, arrays, strict=True)), []
    for node in graph.nodes:
        live.update(zip(node.outputs, _run(node, live, other, theirs), strict=True))
        actual = node.output.type.to_real(live[node.output])
        if (match := _counterpart(node, actual, waiting.get(_kind(node), {}))) is None:
            continue
        stored = waiting[_kind(node)].pop(match)
        expected = match.output.type.to_real(stored)
        if rescaled and expected.dtype.kind == "f":
            expected = _with_gains_of(actual, expected)
        ratio, steps = sqnr(expected, actual), None
        if node.output.quantization is not None and node.output.quantization == match.output.quantization:
            steps = int(np.abs(stored.astype(np.int64) - live[node.output]).max(initial=0))
        error = float(np.abs(np.nan_to_num(expected.astype(np.float64) - actual)).max(initial=0))
        results.append(
            LayerResult(node.name, node.op.name, ratio, error, steps, ratio < bar if steps is None else steps > 1)
        )
        live[node.output] = _stored(node.output, expected)
    if not results:
        raise Error(f"{quoted(other.name)} has no layer in common with {quoted(reference.name)}; leave out --per-layer")
    return results


def _graph_of(subject: Subject) -> Model:
    if subject.model is None:
        raise Error(f"--per-layer cannot read the graph of {quoted(subject.name)}; leave the flag out")
    return subject.model


def _ready(model: Model, inputs: Sequence[Array]) -> tuple[Graph, list[Array]]:
    entry = model.entry()
    graph = specialize(entry.graph, bind(entry.inputs, [array.shape for array in inputs]))
    arrays = [*inputs, *(model.states[name].elements for name in entry.reads)]
    counts = counts_of(graph, arrays, model.rounding)
    return specialize(graph, counts).pruned() if counts else graph, arrays


def _kind(node: Node) -> tuple[object, ...]:
    return node.op.name, node.output.shape, node.inputs[1].shape if isinstance(node.op, ops.Weighted) else None


def _run(node: Node, live: dict[Value, Array], subject: Subject, model: Model) -> Sequence[Array]:
    """In the subject's own runtime if that can take the layer alone; else by the op's definition."""
    inputs = tuple(dict.fromkeys(value for value in node.inputs if not value.is_constant))
    if subject.runner_for is not None and inputs:
        try:
            runner = subject.runner_for(as_model(Graph(inputs, (node,), node.outputs), model.rounding))
            return runner.run([np.asarray(live[value], order="C") for value in inputs])
        except Error:
            pass
    return evaluate(
        node, [value.elements if value.is_constant else live[value] for value in node.inputs], model.rounding
    )


def _counterpart(node: Node, actual: Array, candidates: dict[Node, Array]) -> Node | None:
    def likeness(candidate: Node) -> float:
        return sqnr(candidate.output.type.to_real(candidates[candidate]), actual)

    def ranked() -> Iterator[Node]:
        # A name that is only the op's, numbered, says nothing about which layer it is.
        yield from (c for c in candidates if c.name == node.name and node.name.partition(":")[0] != node.op.name)
        if candidates and likeness(best := max(candidates, key=likeness)) > _LIKENESS_DB:
            yield best
        if isinstance(node.op, ops.Weighted):
            yield from candidates

    return next(ranked(), None)


def _with_gains_of(actual: Array, expected: Array) -> Array:
    """`expected` with each channel scaled by the positive factor that brings it closest to `actual`."""
    if expected.ndim < 3 or not np.isfinite(expected).all():
        return expected
    axes = tuple(range(expected.ndim - 1))
    power = np.square(expected).sum(axes)
    gains = (expected * actual).sum(axes) / np.where(power > 0, power, 1)
    return np.asarray(expected * np.where(gains > 0, gains, 1), expected.dtype)


def _stored(value: Value, real: Array) -> Array:
    return np.asarray(real, value.dtype.numpy) if value.quantization is None else value.quantization.quantize(real)
