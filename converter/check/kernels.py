"""Holding the CPU's kernels against the reference, on the graph that they will run.

The two cannot be compared by a model's outputs alone. A last softmax can hide a wrong layer, and a float that differs
in its last bit can round to another integer, which later layers magnify. So the graph is cut into short groups, and
each runs on the reference's inputs. Inside one, fusions still fire, and integers must be equal bit for bit.
"""

import warnings
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from pocketgraph.converter.check.findings import Finding, Tally, Verdict, finding, judge, our_run
from pocketgraph.converter.runners import as_model
from pocketgraph.runtime.data.metrics import Precision
from pocketgraph.runtime.data.samples import Sample
from pocketgraph.runtime.interpreter import Interpreter
from pocketgraph.schema.errors import Error, Notice
from pocketgraph.schema.evaluate import evaluate_graph
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.model import Entry, Model
from pocketgraph.schema.ops import RANDOM_KEY
from pocketgraph.schema.randomness import with_seed
from pocketgraph.schema.specialize import bind, fold_sizes, specialize
from pocketgraph.schema.stretches import Stretch, run_stretches, stretches
from pocketgraph.schema.types import Array, DType, Rounding

_LONGEST_GROUP = 16
CALLS_WITH_STATE = 3
"""A state starts as zeros, on which most wrong kernels are right."""


class _Departure(Exception):
    pass


def check_kernels(model: Model, entry: Entry, samples: Sequence[Sample]) -> Finding:
    """On the first sample, or the first few if there is state. It costs one run of the reference for each."""
    samples = samples[: CALLS_WITH_STATE if set(entry.reads) - {RANDOM_KEY} else 1]
    native, tally = our_run(model, entry), Tally(entry)
    states = {name: value.elements for name, value in with_seed(model, 0).states.items()}
    parts = stretches(entry.graph)

    def run(part: Stretch, sizes: dict[str, int], inputs: list[Array]) -> list[Array]:
        graph = fold_sizes(specialize(part.graph, sizes), model.rounding).pruned()
        return _run_in_parts(graph, _groups(graph), inputs, model.rounding)

    for sample in samples:
        actual = native(sample)
        sizes = bind(entry.inputs, [array.shape for array in sample.values()])
        inputs = [*sample.values(), *(states[name] for name in entry.reads)]
        try:
            expected = run_stretches(entry.graph, parts, inputs, sizes, run)
        except _Departure as departure:
            return Finding(Verdict.DIFFERS, str(departure))
        except Error as error:
            return Finding(Verdict.UNCHECKED, f"the reference cannot run it: {error}")
        tally.add(_real(entry.outputs.values(), expected), actual)
        states.update(zip(entry.writes, expected[len(actual) :], strict=True))
    if judge(tally, model, entry, samples, Precision.of(model)) is Verdict.DIFFERS:
        return finding(Verdict.DIFFERS, tally, "the reference in the whole graph, though each part agrees")
    return Finding(Verdict.AGREES, "every layer gives what the reference gives")


def kernel_fault(found: Finding) -> str:
    """What to tell the user of a finding that differs."""
    return (
        f"pocketgraph's CPU kernels give a wrong result: {found.detail}. This is a bug in pocketgraph, not in the "
        "model; please report it with the output of `pocketgraph devices --check`, and until it is mended, run with "
        "--delegate reference"
    )


def _groups(graph: Graph) -> Iterator[list[Node]]:
    """A node that rounds floats gets them from the reference, and control flow, which may round inside, runs alone."""
    nodes: list[Node] = []
    for node in graph.nodes:
        rounds = node.op.dynamic or node.op.discontinuous or not all(value.dtype.is_float for value in node.outputs)
        reads_floats = any(value.dtype.is_float and graph.producers.get(value) in nodes for value in node.inputs)
        apart = (rounds and reads_floats) or node.op.subgraphs or any(last.op.subgraphs for last in nodes[-1:])
        if nodes and (apart or len(nodes) == _LONGEST_GROUP):
            yield nodes
            nodes = []
        nodes.append(node)
    if nodes:
        yield nodes


def _run_in_parts(
    graph: Graph, groups: Iterable[Sequence[Node]], inputs: Sequence[Array], rounding: Rounding
) -> list[Array]:
    """The reference's outputs. `_Departure` names the first group that the kernels get wrong, or a node in it."""
    parts = list(map(graph.extract, groups))
    last_reader = {value: part for part in parts for value in part.inputs}
    live = dict(zip(graph.inputs, inputs, strict=True))
    for part in parts:
        operands = [live[value] for value in part.inputs]
        expected = evaluate_graph(part, operands, rounding)
        if (figure := _difference(part, operands, expected, rounding)) is not None:
            if len(part.nodes) == 1:
                raise _Departure(f"{figure} against the reference at {part.nodes[0]}")
            _run_in_parts(part, ([node] for node in part.nodes), operands, rounding)
            raise _Departure(f"{figure} against the reference where {part.nodes[0]} to {part.nodes[-1]} run together")
        live.update(zip(part.outputs, expected, strict=True))
        for value in part.inputs:
            if last_reader[value] is part and value not in graph.outputs:
                del live[value]
    return [value.elements if value.is_constant else live[value] for value in graph.outputs]


def _difference(part: Graph, operands: Sequence[Array], expected: Sequence[Array], rounding: Rounding) -> str | None:
    """How far the kernels are from `expected`, if that is more than rounding."""
    model = as_model(part, rounding)
    entry = model.entry()
    sample = dict(zip(entry.input_names, operands, strict=True))
    with warnings.catch_warnings(action="ignore", category=Notice):  # The whole model has had its say.
        actual = list(Interpreter(model, ["cpu"]).run(sample).values())
    tally = Tally(entry)
    tally.add(_real(part.outputs, expected), _real(part.outputs, actual))
    figure = str(min(tally.outputs.values(), key=lambda agreement: agreement.score))
    if part.nodes[0].op.subgraphs:
        precision = Precision.of(model)
    elif any(a.dtype.kind != "f" and not np.array_equal(a, b) for a, b in zip(expected, actual, strict=True)):
        return figure
    else:
        halved = any(value.dtype is DType.FLOAT16 for node in part.nodes for value in node.outputs)
        precision = Precision.FLOAT16 if halved else Precision.FLOAT32
    return figure if judge(tally, model, entry, [sample], precision, "reference") is Verdict.DIFFERS else None


def _real(values: Iterable[Value], stored: Sequence[Array]) -> list[Array]:
    return [value.type.to_real(array) for value, array in zip(values, stored, strict=False)]
