"""`torch.cond` and `torch.while_loop`. Weights and sizes that PyTorch passes in are read by the subgraph directly."""

from collections.abc import Callable, Sequence
from typing import Any

from pocketgraph.converter.formats.pytorch.context import Context, Operand, converts
from pocketgraph.converter.formats.pytorch.scalars import scalar_dtype
from pocketgraph.converter.formats.pytorch.tensors import Untranslatable
from pocketgraph.schema import ops
from pocketgraph.schema.graph import Graph, Value
from pocketgraph.schema.types import DType


def _computed(operands: Sequence[Any]) -> list[Value]:
    return list(dict.fromkeys(x for x in operands if isinstance(x, Value) and not x.is_constant))


def _subgraph(
    outer: Context,
    module: Any,
    carried: Sequence[Value],
    others: Sequence[Any],
    finish: Callable[[Context, list[Any]], Sequence[Value]],
) -> Graph:
    """A graph of the carried tensors and then the computed ones among `others`."""
    c = Context(outer.sizes, outer.inline_module)
    arguments = [c.input(x.name, x.shape, x.dtype) for x in carried]
    inner = {x: c.input(x.name, x.shape, x.dtype) for x in _computed(others)}
    results = outer.inline_module(c, module, [*arguments, *(inner.get(x, x) for x in others)])
    if not all(isinstance(result, Operand) for result in results):
        raise Untranslatable("whose results are not all real tensors of known size")
    return c.graph(*finish(c, results)).pruned()


def _tensors(c: Context, results: Sequence[Any]) -> list[Value]:
    return [x if isinstance(x, Value) else c.tensor(x, scalar_dtype(x)) for x in results]


@converts("cond")
def _cond(c: Context, predicate: Operand, then: Any, otherwise: Any, operands: Sequence[Any]) -> tuple[Value, ...]:
    first, second = (_subgraph(c, module, (), operands, _tensors) for module in (then, otherwise))
    if [x.shape for x in first.outputs] != [x.shape for x in second.outputs]:
        raise Untranslatable("whose branches give different shapes")
    return c.apply(ops.If(first, second), [c.tensor(predicate, DType.BOOL), *_computed(operands)])


@converts("while_loop")
def _while_loop(
    c: Context, condition: Any, body: Any, carried: Sequence[Any], others: Sequence[Any]
) -> tuple[Value, ...]:
    first = _tensors(c, carried)
    test = _subgraph(c, condition, first, others, lambda inner, results: [inner.tensor(results[0], DType.BOOL)])
    step = _subgraph(
        c, body, first, others, lambda inner, results: _tensors(inner, results) + inner.inputs[len(first) :]
    )
    return c.apply(ops.While(test, step), [*first, *_computed(others)])[: len(first)]
