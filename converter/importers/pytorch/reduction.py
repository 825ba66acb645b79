"""Reductions, ranking and softmax."""

import math
from collections.abc import Sequence
from functools import partial

from pocketgraph.converter.importers.pytorch.context import CONVERTERS, Context, Operand, axis_of, converts, known
from pocketgraph.converter.importers.pytorch.tensors import Untranslatable
from pocketgraph.schema import dims, ops
from pocketgraph.schema.dims import Dim
from pocketgraph.schema.graph import Value
from pocketgraph.schema.types import DType

Axes = Sequence[int] | int | None

_REDUCTIONS = {
    "sum": ("sum", "sum.dim_IntList"),
    "mean": ("mean", "mean.dim"),
    "prod": ("prod", "prod.dim_int"),
    "max": ("max", "amax", "any", "any.dim", "any.dims"),
    "min": ("min", "amin", "all", "all.dim", "all.dims"),
}


def _axes(x: Value, dim: Axes) -> tuple[int, ...]:
    """None and an empty list both mean every axis."""
    given = [dim] if isinstance(dim, int) else dim or range(x.type.rank)
    return tuple(sorted(axis_of(x, axis) for axis in given)) if x.shape else ()


def _reduce(kind: str, c: Context, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    logical = str(c.node.target.name()).startswith(("aten::any", "aten::all"))
    x = c.tensor(x, DType.BOOL if logical else None)
    return x if logical and dim == [] else c.reduce(kind, x, _axes(x, dim), keepdim)


CONVERTERS.update({name: partial(_reduce, kind) for kind, names in _REDUCTIONS.items() for name in names})


def _position(kind: str, c: Context, x: Value, dim: int | None, keepdim: bool) -> Value:
    if dim is None or not x.shape:
        return c.reshape(c(ops.ArgReduce(ops.ArgKind(kind), 0), c.reshape(x, (-1,))), c.shape)
    return c(ops.ArgReduce(ops.ArgKind(kind), axis_of(x, dim), keepdim), x)


def _extreme(kind: str, c: Context, x: Value, dim: int, keepdim: bool) -> tuple[Value, Value]:
    return _reduce(kind, c, x, dim, keepdim), _position(f"arg{kind}", c, x, dim, keepdim)


for _kind in ("max", "min"):
    CONVERTERS[f"arg{_kind}"] = partial(_position, f"arg{_kind}")
    CONVERTERS[f"{_kind}.dim"] = partial(_extreme, _kind)


@converts("var_mean.correction")
def _variance_and_mean(
    c: Context, x: Value, dim: Axes, correction: Operand | None, keepdim: bool
) -> tuple[Value, Value]:
    axes = _axes(x, dim)
    mean = c.reduce("mean", x, axes)
    centred = c.binary("sub", x, mean)
    variance = c.reduce("mean", c.binary("mul", centred, centred), axes, keepdim)
    if correction != 0:
        count = dims.product(x.shape[axis] for axis in axes)
        freedom = c.binary("maximum", c.binary("sub", count, 1 if correction is None else correction), 0)
        variance = c.binary("mul", variance, c.binary("div", count, freedom))
    return variance, c.reshape(mean, variance.shape)


@converts("var.correction")
def _variance(c: Context, x: Value, dim: Axes, correction: Operand | None, keepdim: bool) -> Value:
    return _variance_and_mean(c, x, dim, correction, keepdim)[0]


@converts("linalg_vector_norm")
def _vector_norm(c: Context, x: Value, order: Operand, dim: Axes, keepdim: bool) -> Value:
    x, axes, order = c.tensor(x), _axes(x, dim), known(order, "order")
    if order == 2:
        return c.unary("sqrt", c.reduce("sum", c.binary("mul", x, x), axes, keepdim))
    if order == 0:
        return c.reduce("sum", c.tensor(c.compare("not_equal", x, 0)), axes, keepdim)
    if order == 1 or math.isinf(order):
        return c.reduce("sum" if order == 1 else "max" if order > 0 else "min", c.unary("abs", x), axes, keepdim)
    return c.binary("pow", c.reduce("sum", c.binary("pow", c.unary("abs", x), order), axes, keepdim), 1 / order)


def _along(op: type[ops.Softmax | ops.LogSoftmax | ops.Cumsum], c: Context, x: Value, dim: int, *_: bool) -> Value:
    return c.reshape(c(op(axis_of(x, dim)), c.reshape(c.tensor(x), x.shape or (1,))), x.shape)


CONVERTERS.update(
    _softmax=partial(_along, ops.Softmax),
    _log_softmax=partial(_along, ops.LogSoftmax),
    cumsum=partial(_along, ops.Cumsum),
)


@converts("topk")
def _topk(c: Context, x: Value, k: Dim | Value, dim: int, largest: bool, in_order: bool) -> tuple[Value, ...]:
    if isinstance(k, Value):
        raise Untranslatable("with a k that depends on data")
    return c.apply(ops.TopK(k, axis_of(x, dim), largest), [x])


@converts("sort", "sort.stable")
def _sort(c: Context, x: Value, dim: int, descending: bool, stable: bool | None = None) -> tuple[Value, ...]:
    return _topk(c, x, x.shape[dim], dim, descending, in_order=True)
