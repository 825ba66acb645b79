"""Reductions, ranking and softmax."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from pocketgraph.converter.formats.pytorch.context import CONVERTERS, Context, Operand, axis_of, converts, known
from pocketgraph.converter.formats.pytorch.tensors import Untranslatable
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
    ranked = c.apply(ops.TopK(k, axis_of(x, dim), largest), [c.reshape(x, x.shape or (1,))])
    return tuple(result if x.shape else c.reshape(result, ()) for result in ranked)


@converts("sort", "sort.stable")
def _sort(c: Context, x: Value, dim: int, descending: bool, stable: bool | None = None) -> tuple[Value, ...]:
    return _topk(c, x, (x.shape or (1,))[dim], dim, descending, in_order=True)


@converts("kthvalue")
def _kth_value(c: Context, x: Value, k: Dim, dim: int, keepdim: bool) -> tuple[Value, ...]:
    least = _topk(c, c.reshape(x, x.shape or (1,)), k, dim, largest=False, in_order=True)
    return tuple(c.reshape(c.slice(result, axis_of(x, dim), k - 1, 1), c.shape) for result in least)


@converts("median", "median.dim")
def _median(c: Context, x: Value, dim: int | None = None, keepdim: bool = False) -> Value | tuple[Value, Value]:
    """Of two middle elements, the lower. It is NaN if any element is."""
    rows, axis = (c.reshape(x, (-1,)), 0) if dim is None or not x.shape else (x, axis_of(x, dim))
    middle, position = _kth_value(c, rows, (rows.shape[axis] + 1) // 2, axis, keepdim)
    largest, first_nan = (c.reshape(result, c.shape) for result in _extreme("max", c, rows, axis, keepdim))
    spoilt = c.compare("not_equal", largest, largest)
    middle = c.where(spoilt, largest, middle)
    return middle if dim is None else (middle, c.where(spoilt, first_nan, position, DType.INT64))


def _scan(c: Context, x: Value, dim: int, combine: Callable[[Value, Value], Value]) -> Value:
    """Each round combines every element with the one twice as far before it as in the last."""
    if not x.shape:
        return x
    axis, length = axis_of(x, dim), x.shape[dim]
    for distance in (1 << i for i in range((dims.bounds(length)[1] - 1).bit_length())):
        head = dims.minimum(distance, length)
        later = combine(c.slice(x, axis, 0, length - head), c.slice(x, axis, head, length - head))
        x = c.reshape(c.concat([c.slice(x, axis, 0, head), later], axis), x.shape)
    return x


@converts("cumprod")
def _cumprod(c: Context, x: Value, dim: int) -> Value:
    return _scan(c, c.tensor(x), dim, partial(c, ops.MUL))


@converts("logcumsumexp")
def _logcumsumexp(c: Context, x: Value, dim: int) -> Value:
    def log_add(a: Value, b: Value) -> Value:
        gap = c.where(c.compare("equal", a, b), 0, c.unary("abs", c(ops.SUB, a, b)))  # Infinities have no difference.
        return c(ops.ADD, c.binary("maximum", a, b), c.unary("softplus", c.unary("neg", gap)))

    return _scan(c, x, dim, log_add)


def _running_extreme(kind: str, c: Context, x: Value, dim: int) -> tuple[Value, Value]:
    extremes = _scan(c, x, dim, partial(c.binary, kind))
    positions = c.reshape(c(ops.Arange(x.shape[dim])), (-1, *(1,) * len(x.shape[dim:][1:]))) if x.shape else 0
    is_new = c.binary("or", c.compare("equal", x, extremes), c.compare("not_equal", x, x), DType.BOOL)
    return extremes, _scan(
        c, c.where(is_new, positions, 0, DType.INT64), dim, partial(c.binary, "maximum", dtype=DType.INT64)
    )


CONVERTERS.update(cummax=partial(_running_extreme, "maximum"), cummin=partial(_running_extreme, "minimum"))


@converts("_cdist_forward")
def _distances(c: Context, a: Value, b: Value, order: float, compute_mode: int | None) -> Value:
    rows, columns = c.reshape(a, (*a.shape[:-1], 1, a.shape[-1])), c.reshape(b, (*b.shape[:-2], 1, *b.shape[-2:]))
    return _vector_norm(c, c(ops.SUB, rows, columns), order, -1, keepdim=False)


@converts("searchsorted.Tensor", "searchsorted.Scalar")
def _search_sorted(
    c: Context,
    edges: Value,
    x: Operand,
    out_int32: bool,
    right: bool,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    """The position is the number of edges that are not above the value, in whichever order they lie."""
    dtype = c.operand_dtype
    x = c.tensor(x, dtype)
    rows = c.reshape(edges, (*edges.shape[:-1], 1, edges.shape[-1])) if edges.type.rank > 1 else edges
    kind = "greater" if right or side == "right" else "greater_equal"
    above = c.compare(kind, c.tensor(rows, dtype), c.reshape(x, (*x.shape, 1)))
    return c.reduce("sum", c.tensor(c.unary("not", above)), (x.type.rank,), keep_dims=False)


@converts("bucketize.Tensor", "bucketize.Scalar")
def _bucketize(c: Context, x: Operand, edges: Value, out_int32: bool, right: bool) -> Value:
    return _search_sorted(c, edges, x, out_int32, right)
