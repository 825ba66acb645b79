"""`torch.cond` and `torch.while_loop`. Weights and sizes that PyTorch passes in are read by the subgraph directly."""

from collections.abc import Callable, Sequence
from typing import Any

from pocketgraph.converter.formats.pytorch.builder import FxBuilder, converts
from pocketgraph.converter.formats.pytorch.scalars import scalar_dtype
from pocketgraph.converter.formats.pytorch.tensors import Untranslatable
from pocketgraph.schema import ops
from pocketgraph.schema.builder import Operand
from pocketgraph.schema.graph import Graph, Value
from pocketgraph.schema.types import DType


def _computed(operands: Sequence[Any]) -> list[Value]:
    return list(dict.fromkeys(x for x in operands if isinstance(x, Value) and not x.is_constant))


def _subgraph(
    outer: FxBuilder,
    module: Any,
    carried: Sequence[Value],
    others: Sequence[Any],
    finish: Callable[[FxBuilder, list[Any]], Sequence[Value]],
) -> Graph:
    """A graph of the carried tensors and then the computed ones among `others`."""
    g = FxBuilder(outer.sizes, outer.inline_module)
    g.depth = outer.depth + 1
    arguments = [g.input(x.name, x.shape, x.dtype) for x in carried]
    inner = {x: g.input(x.name, x.shape, x.dtype) for x in _computed(others)}
    results = outer.inline_module(g, module, [*arguments, *(inner.get(x, x) for x in others)])
    if not all(isinstance(result, Operand) for result in results):
        raise Untranslatable("whose results are not all real tensors of known size")
    return g.graph(*finish(g, results)).pruned()


def _tensors(g: FxBuilder, results: Sequence[Any]) -> list[Value]:
    return [x if isinstance(x, Value) else g.tensor(x, scalar_dtype(x)) for x in results]


@converts("cond")
def _cond(g: FxBuilder, predicate: Operand, then: Any, otherwise: Any, operands: Sequence[Any]) -> tuple[Value, ...]:
    first, second = (_subgraph(g, module, (), operands, _tensors) for module in (then, otherwise))
    if [x.shape for x in first.outputs] != [x.shape for x in second.outputs]:
        raise Untranslatable("whose branches give different shapes")
    return g.apply(ops.If(first, second), [g.tensor(predicate, DType.BOOL), *_computed(operands)])


@converts("while_loop")
def _while_loop(
    g: FxBuilder, condition: Any, body: Any, carried: Sequence[Any], others: Sequence[Any]
) -> tuple[Value, ...]:
    first = _tensors(g, carried)
    test = _subgraph(g, condition, first, others, lambda inner, results: [inner.tensor(results[0], DType.BOOL)])
    step = _subgraph(
        g, body, first, others, lambda inner, results: _tensors(inner, results) + inner.inputs[len(first) :]
    )
    return g.apply(ops.While(test, step), [*first, *_computed(others)])[: len(first)]
