"""Reductions, ranking and softmax."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from pocketgraph.converter.formats.pytorch.builder import CONVERTERS, FxBuilder, axis_of, converts, known
from pocketgraph.schema import dims, ops
from pocketgraph.schema.builder import Operand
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


def _reduce(kind: str, g: FxBuilder, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    logical = str(g.node.target.name()).startswith(("aten::any", "aten::all"))
    x = g.tensor(x, DType.BOOL if logical else None)
    return x if logical and dim == [] else g.reduce(kind, x, _axes(x, dim), keepdim)


CONVERTERS.update({name: partial(_reduce, kind) for kind, names in _REDUCTIONS.items() for name in names})


def _position(kind: str, g: FxBuilder, x: Value, dim: int | None, keepdim: bool) -> Value:
    if dim is None or not x.shape:
        return g.reshape(g(ops.ArgReduce(ops.ArgKind(kind), 0), g.reshape(x, (-1,))), g.shape)
    return g(ops.ArgReduce(ops.ArgKind(kind), axis_of(x, dim), keepdim), x)


def _extreme(kind: str, g: FxBuilder, x: Value, dim: int, keepdim: bool) -> tuple[Value, Value]:
    return _reduce(kind, g, x, dim, keepdim), _position(f"arg{kind}", g, x, dim, keepdim)


for _kind in ("max", "min"):
    CONVERTERS[f"arg{_kind}"] = partial(_position, f"arg{_kind}")
    CONVERTERS[f"{_kind}.dim"] = partial(_extreme, _kind)


@converts("var_mean.correction")
def _variance_and_mean(
    g: FxBuilder, x: Value, dim: Axes, correction: Operand | None, keepdim: bool
) -> tuple[Value, Value]:
    axes = _axes(x, dim)
    mean = g.reduce("mean", x, axes)
    centred = g.promoted("sub", x, mean)
    variance = g.reduce("mean", g.promoted("mul", centred, centred), axes, keepdim)
    if correction != 0:
        count = dims.product(x.shape[axis] for axis in axes)
        freedom = g.promoted("maximum", g.promoted("sub", count, 1 if correction is None else correction), 0)
        variance = g.promoted("mul", variance, g.promoted("div", count, freedom))
    return variance, g.reshape(mean, variance.shape)


@converts("var.correction")
def _variance(g: FxBuilder, x: Value, dim: Axes, correction: Operand | None, keepdim: bool) -> Value:
    return _variance_and_mean(g, x, dim, correction, keepdim)[0]


@converts("linalg_vector_norm")
def _vector_norm(g: FxBuilder, x: Value, order: Operand, dim: Axes, keepdim: bool) -> Value:
    x, axes, order = g.tensor(x), _axes(x, dim), known(order, "order")
    if order == 2:
        return g.unary("sqrt", g.reduce("sum", g.promoted("mul", x, x), axes, keepdim))
    if order == 0:
        return g.reduce("sum", g.tensor(g.compare("not_equal", x, 0)), axes, keepdim)
    if order == 1 or math.isinf(order):
        return g.reduce("sum" if order == 1 else "max" if order > 0 else "min", g.unary("abs", x), axes, keepdim)
    return g.promoted("pow", g.reduce("sum", g.promoted("pow", g.unary("abs", x), order), axes, keepdim), 1 / order)


def _along(op: type[ops.Softmax | ops.LogSoftmax | ops.Cumsum], g: FxBuilder, x: Value, dim: int, *_: bool) -> Value:
    return g.reshape(g(op(axis_of(x, dim)), g.reshape(g.tensor(x), x.shape or (1,))), x.shape)


CONVERTERS.update(
    _softmax=partial(_along, ops.Softmax),
    _log_softmax=partial(_along, ops.LogSoftmax),
    cumsum=partial(_along, ops.Cumsum),
)


@converts("topk")
def _topk(g: FxBuilder, x: Value, k: Dim | Value, dim: int, largest: bool, in_order: bool) -> tuple[Value, ...]:
    k = g.bind(k, (x.shape or (1,))[dim]) if isinstance(k, Value) else k
    ranked = g.apply(ops.TopK(k, axis_of(x, dim), largest), [g.reshape(x, x.shape or (1,))])
    return tuple(result if x.shape else g.reshape(result, ()) for result in ranked)


@converts("sort", "sort.stable")
def _sort(g: FxBuilder, x: Value, dim: int, descending: bool, stable: bool | None = None) -> tuple[Value, ...]:
    return _topk(g, x, (x.shape or (1,))[dim], dim, descending, in_order=True)


@converts("kthvalue")
def _kth_value(g: FxBuilder, x: Value, k: Dim, dim: int, keepdim: bool) -> tuple[Value, ...]:
    least = _topk(g, g.reshape(x, x.shape or (1,)), k, dim, largest=False, in_order=True)
    return tuple(g.reshape(g.slice(result, axis_of(x, dim), k - 1, 1), g.shape) for result in least)


@converts("median", "median.dim")
def _median(g: FxBuilder, x: Value, dim: int | None = None, keepdim: bool = False) -> Value | tuple[Value, Value]:
    """Of two middle elements, the lower. It is NaN if any element is."""
    rows, axis = (g.reshape(x, (-1,)), 0) if dim is None or not x.shape else (x, axis_of(x, dim))
    middle, position = _kth_value(g, rows, (rows.shape[axis] + 1) // 2, axis, keepdim)
    largest, first_nan = (g.reshape(result, g.shape) for result in _extreme("max", g, rows, axis, keepdim))
    spoilt = g.compare("not_equal", largest, largest)
    middle = g.choice(spoilt, largest, middle)
    return middle if dim is None else (middle, g.where(spoilt, first_nan, position))


def _scan(g: FxBuilder, x: Value, dim: int, combine: Callable[[Value, Value], Value]) -> Value:
    """Each round combines every element with the one twice as far before it as in the last."""
    if not x.shape:
        return x
    axis, length = axis_of(x, dim), x.shape[dim]
    for distance in (1 << i for i in range((dims.bounds(length)[1] - 1).bit_length())):
        head = dims.minimum(distance, length)
        later = combine(g.slice(x, axis, 0, length - head), g.slice(x, axis, head, length - head))
        x = g.reshape(g.concat([g.slice(x, axis, 0, head), later], axis), x.shape)
    return x


@converts("cumprod")
def _cumprod(g: FxBuilder, x: Value, dim: int) -> Value:
    return _scan(g, g.tensor(x), dim, partial(g, ops.MUL))


@converts("logcumsumexp")
def _logcumsumexp(g: FxBuilder, x: Value, dim: int) -> Value:
    def log_add(a: Value, b: Value) -> Value:
        gap = g.choice(g.compare("equal", a, b), 0, g.unary("abs", g(ops.SUB, a, b)))  # Infinities have no difference.
        return g(ops.ADD, g.promoted("maximum", a, b), g.unary("softplus", g.unary("neg", gap)))

    return _scan(g, x, dim, log_add)


def _running_extreme(kind: str, g: FxBuilder, x: Value, dim: int) -> tuple[Value, Value]:
    extremes = _scan(g, x, dim, partial(g.promoted, kind))
    positions = g.along(g(ops.Arange(x.shape[dim])), axis_of(x, dim), x.type.rank) if x.shape else g.constant(0)
    is_new = g.binary("or", g.compare("equal", x, extremes), g.compare("not_equal", x, x))
    return extremes, _scan(g, g.where(is_new, positions, 0), dim, partial(g.binary, "maximum"))


CONVERTERS.update(cummax=partial(_running_extreme, "maximum"), cummin=partial(_running_extreme, "minimum"))


@converts("_cdist_forward")
def _distances(g: FxBuilder, a: Value, b: Value, order: float, compute_mode: int | None) -> Value:
    rows, columns = g.reshape(a, (*a.shape[:-1], 1, a.shape[-1])), g.reshape(b, (*b.shape[:-2], 1, *b.shape[-2:]))
    return _vector_norm(g, g(ops.SUB, rows, columns), order, -1, keepdim=False)


@converts("searchsorted.Tensor", "searchsorted.Scalar")
def _search_sorted(
    g: FxBuilder,
    edges: Value,
    x: Operand,
    out_int32: bool,
    right: bool,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    """The position is the number of edges that are not above the value, in whichever order they lie."""
    dtype = g.operand_dtype
    x = g.tensor(x, dtype)
    rows = g.reshape(edges, (*edges.shape[:-1], 1, edges.shape[-1])) if edges.type.rank > 1 else edges
    kind = "greater" if right or side == "right" else "greater_equal"
    above = g.compare(kind, g.tensor(rows, dtype), g.reshape(x, (*x.shape, 1)))
    return g.reduce("sum", g.tensor(g.unary("not", above)), (x.type.rank,), keep_dims=False)


@converts("bucketize.Tensor", "bucketize.Scalar")
def _bucketize(g: FxBuilder, x: Operand, edges: Value, out_int32: bool, right: bool) -> Value:
    return _search_sorted(g, edges, x, out_int32, right)
