"""Branches and loops, and non-max suppression as a loop, since Core ML's own gives no count and needs other boxes."""

from collections.abc import Sequence

import numpy as np

from pocketgraph.converter.formats.coreml.emitter import Emitter, writes
from pocketgraph.converter.formats.coreml.mil import Var
from pocketgraph.converter.formats.formulas import Term
from pocketgraph.schema import ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.graph import Graph, Value
from pocketgraph.schema.ops import BinaryKind, CompareKind
from pocketgraph.schema.types import DType


def _several(result: Var) -> tuple[Var, ...]:
    return tuple(result) if isinstance(result, list | tuple) else (result,)


@writes(ops.If)
def _if(w: Emitter, op: ops.If, predicate: Value, *operands: Value) -> tuple[Var, ...]:
    given = [w.var(x) for x in operands]
    return _several(
        w.mb.cond(
            pred=w.var(w.reshape(predicate, ())),
            _true_fn=lambda: w.block(op.then, given),
            _false_fn=lambda: w.block(op.otherwise, given),
        )
    )


@writes(ops.While)
def _while(w: Emitter, op: ops.While, *carried: Value) -> tuple[Var, ...]:
    return _several(
        w.mb.while_loop(
            _cond=lambda *given: w.shaped(w.block(op.condition, given)[0], ()),
            _body=lambda *given: w.block(op.body, given),
            loop_vars=tuple(w.var(x) for x in carried),
        )
    )


@writes(ops.NonMaxSuppression)
def _non_max_suppression(w: Emitter, op: ops.NonMaxSuppression, boxes: Value, scores: Value) -> tuple[Value, ...]:
    floats = Term(w, w.cast(scores, DType.FLOAT32))
    waiting = floats.choose(CompareKind.GREATER, op.score_threshold, floats, -np.inf).value
    zero = w.constant(np.int64(0))
    carried = w.broadcast(zero, (op.limit,)), zero, waiting, w.cast(boxes, DType.FLOAT32)
    return w.apply(ops.While(_any_left(op, carried), _choose_best(op, carried)), carried)[:2]


class _Loop(Builder):
    """A graph over the chosen positions, their count, the scores of the boxes that are left, and the boxes."""

    def __init__(self, carried: Sequence[Value]) -> None:
        super().__init__()
        self.carried = [Term(self, self.input(x.name, x.shape, x.type.real.dtype)) for x in carried]


def _any_left(op: ops.NonMaxSuppression, carried: Sequence[Value]) -> Graph:
    b = _Loop(carried)
    _, count, scores, _ = b.carried
    room = count.apply(ops.Compare(CompareKind.LESS), Term(b, b(ops.Size(op.limit))))
    left = scores.apply(ops.Reduce(ops.ReduceKind.MAX, (0,))).apply(ops.Compare(CompareKind.GREATER), -np.inf)
    return b.graph(room.binary(BinaryKind.AND, left).value)


def _choose_best(op: ops.NonMaxSuppression, carried: Sequence[Value]) -> Graph:
    b = _Loop(carried)
    chosen, count, scores, boxes = b.carried
    best = scores.apply(ops.ArgReduce(ops.ArgKind.ARGMAX, 0))
    first, second = (boxes.apply(ops.Slice.along(boxes.value.shape, 1, start, 2)) for start in (0, 2))
    low, high = first.binary(BinaryKind.MINIMUM, second), first.binary(BinaryKind.MAXIMUM, second)

    def of_best(x: Term) -> Term:
        return x.apply(ops.Gather(), best)

    def area(sides: Term) -> Term:
        return sides.apply(ops.RELU).apply(ops.Reduce(ops.ReduceKind.PROD, (1,)))

    def placed(x: Term, position: Term, new: Term | float) -> Term:
        here = Term(b, b(ops.Arange(x.value.shape[0]))).apply(ops.Compare(CompareKind.EQUAL), position)
        return here.apply(ops.Where(), x.term(new), x)

    areas = area(high - low)
    shared = area(high.binary(BinaryKind.MINIMUM, of_best(high)) - low.binary(BinaryKind.MAXIMUM, of_best(low)))
    overlap = shared / (areas + of_best(areas) - shared)
    left = placed(overlap.choose(CompareKind.GREATER, op.iou_threshold, -np.inf, scores), best, -np.inf)
    return b.graph(placed(chosen, count, best).value, (count + 1).value, left.value, boxes.value)
