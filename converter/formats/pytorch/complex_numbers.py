"""Complex tensors, as pairs of real ones. They arise in spectra and rotary position embeddings."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from pocketgraph.converter.formats.pytorch.context import CONVERTERS, Context, Operand, converts
from pocketgraph.converter.formats.pytorch.tensors import Untranslatable, torch
from pocketgraph.schema import ops
from pocketgraph.schema.graph import Value


@dataclass(frozen=True)
class Complex:
    real: Value
    imag: Value


Number: TypeAlias = Complex | Operand | complex

_ON_COMPLEX: dict[str, Callable[..., Any]] = {}
"""The converters that take the place of the usual ones where an operand or the result is complex."""

_PART_BY_PART = {
    *("clone", "alias", "detach", "lift_fresh_copy", "_to_copy", "view", "_unsafe_view", "squeeze.dim", "squeeze.dims"),
    *("unsqueeze", "expand", "permute", "cat", "split_with_sizes", "slice.Tensor", "select.int", "flip", "roll"),
    *("repeat", "slice_scatter", "select_scatter", "copy", "index.Tensor", "index_select", "gather", "where.self"),
    *("neg", "sum", "sum.dim_IntList", "mean", "mean.dim", "cumsum"),
}
"""The ops that do to each part what they do to a real tensor."""
_POSITIONS = {"condition", "index", "indices", "start", "end"}
"""Their arguments that are not data."""

_TAKE_EITHER = {"view_as_real", "view_as_complex", "complex", "polar", "angle", "_conj", "_conj_physical"}
_TAKE_EITHER |= {"conj_physical", "_fft_r2c", "_fft_c2c", "_fft_c2r", "stft"}
"""The ops whose usual converter knows of complex numbers."""


on_complex = partial(converts, table=_ON_COMPLEX)


def complex_converter(name: str, c: Context) -> Callable[..., Any]:
    """For an op with a complex operand or result."""
    if name in _PART_BY_PART and (c.result.is_complex() or name in ("_to_copy", "copy")) and c.dtype.is_float:
        return partial(_part_by_part, CONVERTERS[name])
    if name not in _ON_COMPLEX and name not in _TAKE_EITHER:
        raise Untranslatable("on complex numbers")
    return _ON_COMPLEX.get(name) or CONVERTERS[name]


def _part_by_part(converter: Callable[..., Any], c: Context, *args: Any, **kwargs: Any) -> Any:
    each = torch().utils._pytree.tree_map

    def arguments(part: str) -> Iterator[Any]:
        def take(x: Any) -> Any:
            return getattr(as_complex(c, x), part) if isinstance(x, Complex | Value) else x

        for declared, given in zip(c.node.target._schema.arguments, args, strict=False):
            yield given if declared.name in _POSITIONS else each(take, given)

    real, imag = (converter(c, *arguments(part), **kwargs) for part in ("real", "imag"))
    return each(Complex, real, imag) if c.result.is_complex() else real


def as_complex(c: Context, x: Number) -> Complex:
    if isinstance(x, complex):
        return Complex(c.tensor(x.real), c.tensor(x.imag))
    return x if isinstance(x, Complex) else Complex(real := c.tensor(x), c.full(real.shape, 0))


@converts("view_as_real")
def stacked(c: Context, x: Complex) -> Value:
    return c.concat([c.reshape(part, (*part.shape, 1)) for part in (x.real, x.imag)], x.real.type.rank)


@converts("view_as_complex")
def unstacked(c: Context, x: Value) -> Complex:
    return Complex(*(c.reshape(c.slice(x, x.type.rank - 1, i, 1), x.shape[:-1]) for i in range(2)))


@converts("complex")
def _from_parts(c: Context, real: Value, imag: Value) -> Complex:
    return Complex(c.broadcast(real, c.shape), c.broadcast(imag, c.shape))


@converts("polar")
def _polar(c: Context, length: Value, angle: Value) -> Complex:
    return Complex(*(c(ops.MUL, length, c.unary(kind, angle)) for kind in ("cos", "sin")))


@converts("angle")
def _angle(c: Context, x: Value | Complex) -> Value:
    z = as_complex(c, x)
    return c.binary("atan2", z.imag, z.real)


@converts("_conj", "_conj_physical", "conj_physical")
def conjugate(c: Context, x: Value | Complex) -> Value | Complex:
    return Complex(x.real, c.unary("neg", x.imag)) if isinstance(x, Complex) else x


def _power(c: Context, x: Complex) -> Value:
    return c(ops.ADD, c(ops.MUL, x.real, x.real), c(ops.MUL, x.imag, x.imag))


@on_complex("abs")
def _abs(c: Context, x: Complex) -> Value:
    return c.unary("sqrt", _power(c, x))


@on_complex("exp")
def _exp(c: Context, x: Complex) -> Complex:
    return _polar(c, c.unary("exp", x.real), x.imag)


@on_complex("mul.Tensor", "mul.Scalar")
def _product(c: Context, first: Number, second: Number) -> Complex:
    for x, factor in (first, second), (second, first):
        if isinstance(x, Complex) and not isinstance(factor, Complex | complex):
            return Complex(c.binary("mul", x.real, factor), c.binary("mul", x.imag, factor))
    a, b = as_complex(c, first), as_complex(c, second)
    real = c(ops.SUB, c(ops.MUL, a.real, b.real), c(ops.MUL, a.imag, b.imag))
    return Complex(real, c(ops.ADD, c(ops.MUL, a.real, b.imag), c(ops.MUL, a.imag, b.real)))


@on_complex("div.Tensor", "div.Scalar")
def _div(c: Context, first: Number, second: Number) -> Complex:
    if isinstance(second, Complex | complex):
        divisor = as_complex(c, second)
        first, second = _product(c, first, conjugate(c, divisor)), _power(c, divisor)
    x = as_complex(c, first)
    return Complex(c.binary("div", x.real, second), c.binary("div", x.imag, second))


def _sum(op: ops.Op, c: Context, first: Number, second: Number, alpha: Number = 1) -> Complex:
    a, b = as_complex(c, first), as_complex(c, second)
    b = b if alpha == 1 else _product(c, b, alpha)
    return Complex(c(op, a.real, b.real), c(op, a.imag, b.imag))


for _overload in ("Tensor", "Scalar"):
    _ON_COMPLEX.update({f"add.{_overload}": partial(_sum, ops.ADD), f"sub.{_overload}": partial(_sum, ops.SUB)})


@on_complex("constant_pad_nd")
def _pad(c: Context, x: Complex, amounts: Any, value: Number = 0) -> Complex:
    if value != 0:
        raise Untranslatable("of complex numbers with a value")
    return Complex(*(CONVERTERS["constant_pad_nd"](c, part, amounts) for part in (x.real, x.imag)))
