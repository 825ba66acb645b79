"""`If`, `Loop` and `Scan`. A branch that the import can decide is inlined; a loop that changes sizes is unrolled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import count
from typing import TypeAlias

import numpy as np

from pocketgraph.converter.formats.onnx.reader.builder import OnnxBuilder
from pocketgraph.converter.formats.onnx.reader.table import Body, Datum, Ints, Items, Table
from pocketgraph.schema import dims, ops, selection
from pocketgraph.schema.builder import SizeInSubgraph, axis_of, captures, close
from pocketgraph.schema.dims import Dim
from pocketgraph.schema.errors import Error, require
from pocketgraph.schema.graph import Graph, Value, has_op
from pocketgraph.schema.ops.base import same_shape
from pocketgraph.schema.sizes import Equality

table = Table()

_MAX_UNROLLED = 1024

Step: TypeAlias = Callable[..., Sequence[Value]]
"""`step(index, *state)` gives the next state, and then one row for each stacked output."""


def tensors(data: Sequence[Datum]) -> list[Value]:
    values = [datum for datum in data if isinstance(datum, Value)]
    require(len(values) == len(data), "a sequence cannot pass through control flow that is decided at run time")
    return values


@table("If")
def if_(b: OnnxBuilder, condition: Value, *, then_branch: Body, else_branch: Body) -> Sequence[Datum]:
    if condition.is_constant:
        return (then_branch if b.number(condition, "condition") else else_branch)()
    try:
        then, otherwise = (b.subgraph((), lambda body=body: tensors(body())) for body in (then_branch, else_branch))
    except SizeInSubgraph:
        return _both(b, condition, tensors(then_branch()), tensors(else_branch()))
    if (size := _squeezed_if_one(b, condition, then)) is not None:
        b.squeezed.setdefault(size, b.name)
        return b.inline(then, ())
    counted = dims.symbols(b.bound.values())
    for first, second in zip(then.outputs, otherwise.outputs, strict=True):
        may_differ = first.shape != second.shape and counted & dims.symbols(first.shape + second.shape)
        if may_differ or not same_shape(first.shape, second.shape):
            return _both(b, condition, b.inline(then, ()), b.inline(otherwise, ()))
    captured = captures(then, otherwise)
    return b.apply(ops.If(close(then, captured), close(otherwise, captured)), [condition, *captured])


def _both(b: OnnxBuilder, condition: Value, then: Sequence[Value], otherwise: Sequence[Value]) -> list[Value]:
    """A branch cannot decide a size. So both have been computed, and the condition chooses between their results."""
    known = b.elements(condition)
    test = known.item() if known is not None and known.size == 1 else None
    results = []
    for first, second in zip(map(b.widened, then), map(b.widened, otherwise), strict=True):
        require(
            first.type.rank == second.type.rank,
            f"its branches give shapes {first.shape} and {second.shape}, and a rank cannot depend on data; "
            "if its condition follows from the inputs' sizes, fix those with --input-shape",
        )
        guards_nothing = isinstance(test, Equality) and test.second == 0 and _is_empty_with(b, second, test.first)
        alike = guards_nothing and first.shape == (0, *second.shape[1:])
        results.append(second if alike else selection.either(b, condition, first, second))
    return results


def _is_empty_with(b: OnnxBuilder, x: Value, size: Dim) -> bool:
    """Whether `x` has no rows if `size` is 0, as where torchvision spares its suppression an empty list of boxes."""
    rows = x.shape[0] if x.shape else 1
    most = next((node.op.most for node in b.nodes if has_op(node, ops.BindSize) and node.op.size == rows), rows)
    return isinstance(times := size // most, int) and times > 0 and times * most == size if most != 0 else True


def _squeezed_if_one(b: OnnxBuilder, condition: Value, then: Graph) -> Dim | None:
    """The free size, if this is PyTorch's `squeeze` of one axis, which drops that axis only if its size is 1."""
    known = b.elements(condition)
    if known is None or known.size != 1 or not isinstance(test := known.item(), Equality) or test.second != 1:
        return None
    if len(then.nodes) != 1 or not isinstance((node := then.nodes[0]).op, ops.Reshape):
        return None
    dropped = dims.product(node.inputs[0].shape) == dims.product(node.output.shape) * test.first
    return test.first if dropped and then.outputs == node.outputs else None


def iterate(
    b: OnnxBuilder, length: Dim | None, state: Sequence[Value], step: Step, keep_going: Step | None = None
) -> list[Value]:
    """A `While` that gives its number of trips, the last state, and each step's other outputs stacked on a new axis.

    It runs `length` times, or while `keep_going(index, *state)`. Only a loop of known length can stack outputs.
    """
    first = [b.constant(np.int64(0)), *map(b.widened, state)]
    once = b.subgraph([value.type for value in first], step)
    for old, new in zip(first[1:], once.outputs[: len(state)], strict=True):
        require(same_shape(old.shape, new.shape), f"a tensor that it carries grows from {old.shape} to {new.shape}")
    for row in once.outputs[len(state) :]:
        if length is None:
            raise Error("it stacks outputs, but its number of trips depends on data; give it a fixed trip count")
        first.append(b.full((length, *row.shape), 0, row))

    def advance(index: Value, *carried: Value) -> list[Value]:
        results, stacks = b.inline(once, (index, *carried[: len(state)])), []
        for stack, row in zip(carried[len(state) :], results[len(state) :], strict=True):
            corner = b.concat([b.reshape(index, (1,)), *[b.shape_tensor((0,))] * row.type.rank], 0)
            stacks.append(b(ops.UpdateSlice(), stack, b.unsqueeze(row, 0), corner))
        return [b.plus(index, 1), *results[: len(state)], *stacks]

    def test(index: Value, *carried: Value) -> Sequence[Value]:
        if keep_going is not None:
            return keep_going(index, *carried[: len(state)])
        assert length is not None
        return [b.compare("less", index, b(ops.Size(length)))]

    condition, body = (b.subgraph([value.type for value in first], build) for build in (test, advance))
    captured = captures(condition, body)
    op = ops.While(close(condition, captured), close(body, captured, returned=True))
    return list(b.apply(op, [*first, *captured])[: len(first)])


@table("Loop")
def loop(
    b: OnnxBuilder, trips: Value | None = None, condition: Value | None = None, *state: Datum, body: Body
) -> Sequence[Datum]:
    trips = trips and b.reshape(trips, ())
    condition = b.reshape(condition or b.constant(True), ())
    try:
        return _rolled(b, trips, condition, tensors(state), body, may_stop=False)
    except Error:
        results = None if trips and not trips.is_constant else _unrolled(b, trips, condition, state, body)
        return _rolled(b, trips, condition, tensors(state), body, may_stop=True) if results is None else results


def _rolled(
    b: OnnxBuilder, trips: Value | None, condition: Value, state: list[Value], body: Body, *, may_stop: bool
) -> list[Value]:
    """With `may_stop`, the length of the stacked outputs depends on data if the condition can end the loop."""

    def step(index: Value, running: Value, *carried: Value) -> list[Value]:
        # The body runs only while the condition holds, which lets one that merely passes it on be told.
        going, *results = tensors(body(index, b.constant(True), *carried))
        stops.append(not (going.is_constant and going.real.all()))
        return [b.reshape(going, ()), *results]

    def keep_going(index: Value, running: Value, *carried: Value) -> list[Value]:
        return [running if trips is None else b.binary("and", running, b.compare("less", index, trips))]

    stops = [not (condition.is_constant and condition.real.all())]
    stacks = len(b.wanted) > len(state)
    length = b.bind(b.binary("maximum", trips, 0)) if stacks and trips is not None else None
    made, _, *results = iterate(b, length, [condition, *state], step, keep_going)
    if length is None or not any(b.wanted[len(state) :]) or not any(stops):
        return results
    require(may_stop and dims.at_most(length, 1 << 31), "it stacks outputs, but has no bound on its number of trips")
    return results[: len(state)] + [b.slice(x, 0, 0, b.bind(made, length)) for x in results[len(state) :]]


def _unrolled(
    b: OnnxBuilder, trips: Value | None, condition: Value, state: Sequence[Datum], body: Body
) -> list[Datum] | None:
    """None unless constants end the loop in time."""
    rows: list[list[Value]] = []
    for index in count():
        if trips is not None and index >= b.number(trips, "trip count"):
            break
        if not condition.is_constant or index > _MAX_UNROLLED:
            return None
        if not b.number(condition, "condition"):
            break
        going, *results = body(b.constant(np.int64(index)), b.constant(True), *state)
        (condition,), state = tensors([going]), results[: len(state)]
        rows.append(tensors(results[len(state) :]))
    return [*state, *(b.concat([b.unsqueeze(row, 0) for row in stack], 0) for stack in zip(*rows, strict=True))]


@table("Scan")
def scan(
    b: OnnxBuilder,
    *inputs: Value | None,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> list[Value]:
    require(b.opset >= 9, "its form with a batch axis is not supported; export with opset 9 or later")
    given = [value for value in inputs if value is not None]
    require(0 < num_scan_inputs <= len(given) == len(inputs), f"it cannot scan {num_scan_inputs} inputs")
    state, scanned = given[:-num_scan_inputs], given[-num_scan_inputs:]
    for i, x in enumerate(scanned):
        x = b.move_axis(x, axis_of(scan_input_axes[i] if scan_input_axes else 0, x.type.rank), 0)
        scanned[i] = b.flip(x, 0) if scan_input_directions and scan_input_directions[i] else x

    def step(index: Value, *carried: Value) -> list[Value]:
        return tensors(body(*carried, *(b(ops.Gather(), x, index) for x in scanned)))

    results = iterate(b, scanned[0].shape[0], state, step)[1:]
    for i, x in enumerate(results[len(state) :]):
        x = b.flip(x, 0) if scan_output_directions and scan_output_directions[i] else x
        results[len(state) + i] = b.move_axis(
            x, 0, axis_of(scan_output_axes[i] if scan_output_axes else 0, x.type.rank)
        )
    return results


@table("SequenceMap")
def sequence_map(b: OnnxBuilder, first: Items, *others: Datum, body: Body) -> list[Items]:
    rows = [
        tensors(body(*(x.values[i] if isinstance(x, Items) else x for x in (first, *others))))
        for i in range(len(first.values))
    ]
    return [Items(tuple(row[i] for row in rows)) for i in range(len(b.wanted))]
