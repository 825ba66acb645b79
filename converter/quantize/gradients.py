"""The gradient of a random projection of a model's outputs, at the tensors inside it."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeAlias

import numpy as np

from pocketgraph.converter import eager
from pocketgraph.converter.eager.autodiff.autograd import grad
from pocketgraph.converter.eager.capture.graphs import run_graph
from pocketgraph.converter.eager.capture.recording import record
from pocketgraph.converter.eager.core.trace import Constants
from pocketgraph.converter.eager.nn.module import ModuleTrace
from pocketgraph.converter.quantize.layers import activations
from pocketgraph.converter.quantize.probe import Sample, quietly, watch
from pocketgraph.runtime.interpreter import Interpreter
from pocketgraph.schema.errors import Error
from pocketgraph.schema.graph import Graph, Value
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import Array, TensorType

_SHORTEST = 1e-30
_ALL = np.array(True)

_WORTH_COMPILING = 4
"""From so many samples of one shape, the backward pass is captured, and runs on the CPU's kernels instead of NumPy."""

Focus: TypeAlias = Mapping[Value, Array] | None
"""The outputs that count, each with a mask of its elements that do. None for all of them."""

Arrays: TypeAlias = dict[Value, Array]


def gradients(
    model: Model, wanted: Collection[Value], samples: Sequence[Sample], foci: Sequence[Focus] = (None,)
) -> Iterator[tuple[Arrays, Arrays]]:
    """For each sample, every tensor, and the gradient at those `wanted`. The samples take the `foci` in turn."""
    graph, generator, wanted = model.graph, np.random.default_rng(0), list(dict.fromkeys(wanted))
    masks = [focus or dict.fromkeys(_ends(graph), _ALL) for focus in foci]
    ends = list(dict.fromkeys(value for each in masks for value in each))
    values = [*graph.inputs, *(value for node in graph.nodes if not node.op.binds for value in node.outputs)]
    shapes = {tuple(x.shape for x in sample.values()) for sample in samples}
    is_fixed = len(shapes) == 1 and not graph.binders and not any(node.op.subgraphs for node in graph.nodes)
    sweep, compiled = partial(_sweep, graph, ends, wanted), None
    for i, (found, mask) in enumerate(zip(watch(model, values, samples), itertools.cycle(masks))):
        arrays = dict(zip(values, found, strict=True))
        directions = [_direction(arrays[value], mask.get(value, ~_ALL), generator) for value in ends]
        operands = [*found[: len(graph.inputs)], *directions]
        if i == 0 and is_fixed and len(samples) >= _WORTH_COMPILING:
            with suppress(Error):
                compiled = _compiled(sweep, operands)
        try:
            grads = compiled(operands) if compiled else [x.numpy() for x in sweep(list(map(eager.tensor, operands)))]
        except Error:  # An op has no gradient. Then each tensor's own noise is the best guess.
            grads = [_direction(arrays[value], _ALL, generator) for value in wanted]
        yield arrays, dict(zip(wanted, grads, strict=True))


def _sweep(
    graph: Graph, ends: Sequence[Value], wanted: Sequence[Value], operands: Sequence[eager.Tensor]
) -> list[eager.Tensor]:
    """`operands` are the graph's inputs, and then a direction for each of its `ends`."""
    tensors, is_wanted = dict[Value, eager.Tensor](), set(wanted).__contains__

    def keep(value: Value, x: eager.Tensor) -> eager.Tensor:
        if is_wanted(value):
            x = x.clone() if x.requires_grad else x.detach().requires_grad_()
        tensors[value] = x
        return x

    inputs, directions = operands[: len(graph.inputs)], operands[len(graph.inputs) :]
    with eager.enable_grad():
        run_graph(graph.pruned(), list(map(keep, graph.inputs, inputs)), observe=keep)
    seeds = {end: direction for end, direction in zip(ends, directions, strict=True) if tensors[end].requires_grad}
    reached = [value for value in wanted if value in tensors and seeds]
    found = grad([tensors[x] for x in seeds], [tensors[x] for x in reached], [*seeds.values()], allow_unused=True)
    grads = {value: x for value, x in zip(reached, found, strict=True) if x is not None}
    return [grads[value] if value in grads else eager.zeros(()) for value in wanted]


def _compiled(
    function: Callable[[list[eager.Tensor]], list[eager.Tensor]], examples: Sequence[Array]
) -> Callable[[Sequence[Array]], list[Array]]:
    types = [(f"operand {i}", TensorType.of(x)) for i, x in enumerate(examples)]
    recording = record(function, types, (), ModuleTrace(Constants(), deploying=True))
    graph = recording.graph(*recording.outputs)
    with quietly():
        interpreter = Interpreter(Model.of(Graph(tuple(recording.inputs), graph.nodes, graph.outputs)), seed=0)

    def run(operands: Sequence[Array]) -> list[Array]:
        with quietly():
            return list(interpreter.run(*operands).values())

    return run


def _direction(y: Array, mask: Array, generator: np.random.Generator) -> Array:
    counted = np.isfinite(y) & mask
    length = max(np.linalg.norm(y[counted].astype(np.float64)), _SHORTEST) if y[counted].any() else 1
    return np.asarray(generator.choice([-1, 1], y.shape) * counted / length, np.float32)


def _ends(graph: Graph) -> list[Value]:
    """The float outputs, and in place of the others, such as a class's index, the floats that they are made from."""
    seen, pending = dict.fromkeys(graph.outputs), list(graph.outputs)
    while pending:
        if not activations([value := pending.pop()]) and value in graph.producers:
            pending += [source for source in graph.producers[value].inputs if source not in seen]
            seen.update(dict.fromkeys(graph.producers[value].inputs))
    return activations(seen)
