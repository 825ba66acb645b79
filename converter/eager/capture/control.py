"""Control flow that depends on tensors. Eagerly it is Python's; under capture it becomes `If` and `While` nodes.

The functions may read any tensor from outside. Subgraphs are closed, so what they read becomes an operand of the node.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from pocketgraph.converter.eager.autodiff.sweeps import history, pull, sources
from pocketgraph.converter.eager.core import trees
from pocketgraph.converter.eager.core.context import Storage, context, enable_grad, tick, watching
from pocketgraph.converter.eager.core.tensor import (
    Edge,
    Gradients,
    Pullback,
    Step,
    Tensor,
    alias,
    is_traced,
    snapshot,
    type_of,
    wrap,
)
from pocketgraph.converter.eager.core.user_code import user_error
from pocketgraph.converter.eager.functions.creation import as_tensor, cast, zeros
from pocketgraph.converter.eager.nn.module import ModuleTrace, current_trace
from pocketgraph.schema import ops
from pocketgraph.schema.builder import captures, close
from pocketgraph.schema.errors import Error
from pocketgraph.schema.graph import Graph, Value
from pocketgraph.schema.types import DType, TensorType

_OfState: TypeAlias = Callable[[Sequence[Tensor]], Any]


@dataclass(frozen=True)
class _Branch:
    """A function as it was captured, before it is closed."""

    graph: Graph
    outputs: list[Tensor]
    rebuild: Callable[[Sequence[Tensor]], Any]
    paths: list[trees.Path]
    edges: dict[Edge, TensorType]
    """The tensors from outside that its gradient reaches."""
    read: dict[Storage, int]

    @staticmethod
    def of(trace: ModuleTrace, call: Callable[[], Any], inputs: Sequence[Value] = ()) -> _Branch:
        with trace.branch(inputs) as nodes, watching() as watch:
            try:
                result = _tensors(call())
                outputs, rebuild = trees.flatten(result)
                outputs = list(map(snapshot, outputs))
                values = tuple(trace.value(y._payload, y._storage) for y in outputs)
                attributes = {place: getattr(*place) for place in trace.rebound}
            finally:
                watch.undo()
        if watch.written or any(getattr(*place) is not held for place, held in attributes.items()):
            raise user_error(
                "a function given to pg.cond or pg.while_loop changes a tensor outside it; return a new one"
            )
        types = {y._edge: type_of(y._payload) for y in outputs}
        for step in history(outputs, watch.start):
            types |= {edge: type_of(saved[0]) for edge, saved in zip(step.edges, step.inputs, strict=False)}
        edges = {edge: types[edge] for edge in sources(outputs, watch.start)}
        graph = Graph(tuple(inputs), tuple(nodes), values).pruned()
        return _Branch(graph, outputs, rebuild, [path for path, _ in trees.items(result)], edges, watch.read)


def _tensors(tree: Any) -> Any:
    leaves, rebuild = trees.flatten(tree)
    if any(leaf is None for leaf in leaves):
        raise user_error("pg.cond and pg.while_loop pass only tensors and numbers, not None")
    return rebuild(map(as_tensor, leaves))


def _predicate(truth: Any) -> Tensor:
    tensor = as_tensor(truth)
    if not set(tensor._shape) <= {1}:
        raise user_error(
            f"a condition has shape {tensor.shape}, but must be one element; use .any(), .all() or pg.where"
        )
    return cast(tensor, DType.BOOL)


def _check_same(what: str, first: Sequence[Tensor], second: Sequence[Tensor]) -> None:
    types = [[type_of(x._payload) for x in tensors] for tensors in (first, second)]
    if types[0] != types[1]:
        one, other = (", ".join(map(str, each)) for each in types)
        raise user_error(f"{what} ({one}) and ({other}); make their types and shapes the same")


def _values(trace: ModuleTrace, tensors: Sequence[Tensor]) -> list[Value]:
    return [trace.value(x._payload, x._storage) for x in tensors]


def _record(
    name: str,
    results: list[Tensor],
    edges: Sequence[tuple[Edge | None, TensorType]],
    pullback: Pullback,
    read: dict[Storage, int],
) -> None:
    """Record a node whose `pullback` runs the user's functions again, which is right while what they `read` stays."""

    def checked(grads: Gradients) -> Gradients:
        if any(storage.version != version for storage, version in read.items()):
            raise Error(f"a tensor that the gradient of pg.{name} needs was changed in place; change a .clone() of it")
        return pullback(grads)

    if context.grad_enabled and any(edge for edge, _ in edges):
        Step(name, [wrap(Value("", type), edge) for edge, type in edges], checked).produce(results)


def _gradients(call: Callable[[], Any], grads: Gradients, edges: dict[Edge, TensorType]) -> list[Tensor]:
    """Run `call` again, and give its gradient at each of `edges`."""
    with enable_grad():
        since, outputs = tick(), trees.tensors(_tensors(call()))
    return _or_zeros(pull(outputs, grads, list(edges), since, keep=True), edges.values())


def _or_zeros(grads: Gradients, types: Iterable[TensorType]) -> list[Tensor]:
    return [zeros(t.shape, dtype=t.dtype) if grad is None else grad for grad, t in zip(grads, types, strict=True)]


def cond(pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Any = ()) -> Any:
    """`true_fn(*operands) if pred else false_fn(*operands)`. The two return tensors of the same types and shapes."""
    operands = tuple(operands) if isinstance(operands, tuple | list) else (operands,)
    predicate, trace = _predicate(pred), current_trace()
    if trace is None or not is_traced(predicate):
        return _tensors((true_fn if predicate else false_fn)(*operands))
    then, otherwise = (_Branch.of(trace, partial(f, *operands)) for f in (true_fn, false_fn))
    _check_same("the branches of pg.cond return", then.outputs, otherwise.outputs)
    if then.paths != otherwise.paths:
        raise user_error("the branches of pg.cond arrange their results differently; return the same tuple or dict")
    free = captures(then.graph, otherwise.graph)
    op = ops.If(close(then.graph, free), close(otherwise.graph, free))
    results = list(map(wrap, trace.emit(op, [*_values(trace, [predicate]), *free])))
    edges, chosen = then.edges | otherwise.edges, snapshot(predicate)

    def pullback(grads: Gradients) -> Any:
        """Another `If`, whose branches run their function again and then its gradient."""

        def gradient(function: Callable[..., Any]) -> list[Tensor]:
            return _gradients(lambda: function(*operands), grads, edges)

        return cond(chosen, lambda: gradient(true_fn), lambda: gradient(false_fn))

    _record("cond", results, list(edges.items()), pullback, then.read | otherwise.read)
    return then.rebuild(results)


def while_loop(cond_fn: Callable[..., Any], body_fn: Callable[..., Any], carried: Any) -> tuple[Any, ...]:
    """`while cond_fn(*carried): carried = body_fn(*carried)`, and then `carried`, which keeps its types and shapes."""

    def as_carried(items: Any) -> Any:
        return _tensors(tuple(items) if isinstance(items, tuple | list) else (items,))

    first, rebuild = trees.flatten(as_carried(carried))

    def goes_on(state: Sequence[Tensor]) -> Tensor:
        return _predicate(cond_fn(*rebuild(state)))

    def advance(state: Sequence[Tensor]) -> list[Tensor]:
        following = trees.tensors(as_carried(body_fn(*rebuild(x.clone() for x in state))))
        _check_same("the body of pg.while_loop takes and returns", first, following)
        return following

    if (trace := current_trace()) is not None:
        return tuple(rebuild(_captured_loop(trace, goes_on, advance, list(map(snapshot, first)))))
    state = first
    while goes_on(state):
        state = advance(state)
    return tuple(rebuild(state))


def _captured_loop(trace: ModuleTrace, goes_on: _OfState, advance: _OfState, first: list[Tensor]) -> list[Tensor]:
    inputs = [Value("carried", type_of(x._payload)) for x in first]
    condition, body = (_Branch.of(trace, partial(f, list(map(wrap, inputs))), inputs) for f in (goes_on, advance))
    free = captures(condition.graph, body.graph)
    op = ops.While(close(condition.graph, free), close(body.graph, free, returned=True))
    results = list(map(wrap, trace.emit(op, [*_values(trace, first), *free])[: len(first)]))
    edges = [*((x._edge, value.type) for x, value in zip(first, inputs, strict=True)), *body.edges.items()]
    pullback = partial(_loop_gradients, goes_on, advance, first, body.edges)
    _record("while_loop", results, edges, pullback, condition.read | body.read)
    return results


def _loop_gradients(
    goes_on: _OfState, advance: _OfState, first: list[Tensor], outside: dict[Edge, TensorType], grads: Gradients
) -> Gradients:
    """The gradients of `first`, then of `outside`, by a loop over the trips from last to first.

    What a loop carries keeps its shape, so there is no tape: each trip's state is computed again from the start.
    """

    def run_while(test: Callable[[Tensor, list[Tensor]], Tensor]) -> tuple[Any, ...]:
        return while_loop(test, lambda trips, state: (trips + 1, advance(state)), (0, first))

    floats = [i for i, x in enumerate(first) if x.dtype.is_float]
    types = [type_of(first[i]._payload) for i in floats]

    def step_back(left: Tensor, flowing: list[Tensor], totals: list[Tensor]) -> tuple[Any, ...]:
        state = list(map(alias, run_while(lambda trips, _: trips < left - 1)[1]))
        edges = dict(zip(filter(None, (state[i]._edge for i in floats)), types, strict=True)) | outside
        parts = _gradients(lambda: [y for y in advance(state) if y.dtype.is_float], flowing, edges)
        return left - 1, parts[: len(floats)], [a + b for a, b in zip(totals, parts[len(floats) :], strict=True)]

    trips = run_while(lambda _, state: goes_on(state))[0]
    start = _or_zeros([grads[i] for i in floats], types), _or_zeros([None] * len(outside), outside.values())
    _, flowing, totals = while_loop(lambda left, *_: left > 0, step_back, (trips, *start))
    by_position = dict(zip(floats, flowing, strict=True))
    return [*map(by_position.get, range(len(first))), *totals]
