"""Complex tensors, as pairs of real ones. They arise in spectra and rotary position embeddings."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from pocketgraph.converter.formats.formulas import Term, hypot
from pocketgraph.converter.formats.pytorch.builder import CONVERTERS, FxBuilder, converts
from pocketgraph.converter.formats.pytorch.tensors import Untranslatable, torch
from pocketgraph.schema import ops
from pocketgraph.schema.builder import Operand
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


def complex_converter(name: str, g: FxBuilder) -> Callable[..., Any]:
    """For an op with a complex operand or result."""
    if name in _PART_BY_PART and (g.result.is_complex() or name in ("_to_copy", "copy")) and g.dtype.is_float:
        return partial(_part_by_part, CONVERTERS[name])
    if name not in _ON_COMPLEX and name not in _TAKE_EITHER:
        raise Untranslatable("on complex numbers")
    return _ON_COMPLEX.get(name) or CONVERTERS[name]


def _part_by_part(converter: Callable[..., Any], g: FxBuilder, *args: Any, **kwargs: Any) -> Any:
    each = torch().utils._pytree.tree_map

    def arguments(part: str) -> Iterator[Any]:
        def take(x: Any) -> Any:
            return getattr(as_complex(g, x), part) if isinstance(x, Complex | Value) else x

        for declared, given in zip(g.node.target._schema.arguments, args, strict=False):
            yield given if declared.name in _POSITIONS else each(take, given)

    real, imag = (converter(g, *arguments(part), **kwargs) for part in ("real", "imag"))
    return each(Complex, real, imag) if g.result.is_complex() else real


def as_complex(g: FxBuilder, x: Number) -> Complex:
    if isinstance(x, complex):
        return Complex(g.tensor(x.real), g.tensor(x.imag))
    return x if isinstance(x, Complex) else Complex(real := g.tensor(x), g.filled(real.shape, 0))


@converts("view_as_real")
def stacked(g: FxBuilder, x: Complex) -> Value:
    return g.concat([g.reshape(part, (*part.shape, 1)) for part in (x.real, x.imag)], x.real.type.rank)


@converts("view_as_complex")
def unstacked(g: FxBuilder, x: Value) -> Complex:
    return Complex(*(g.pick(x, x.type.rank - 1, i) for i in range(2)))


@converts("complex")
def _from_parts(g: FxBuilder, real: Value, imag: Value) -> Complex:
    return Complex(g.broadcast(real, g.shape), g.broadcast(imag, g.shape))


@converts("polar")
def _polar(g: FxBuilder, length: Value, angle: Value) -> Complex:
    return Complex(*(g(ops.MUL, length, g.unary(kind, angle)) for kind in ("cos", "sin")))


@converts("angle")
def _angle(g: FxBuilder, x: Value | Complex) -> Value:
    z = as_complex(g, x)
    return g.promoted("atan2", z.imag, z.real)


@converts("_conj", "_conj_physical", "conj_physical")
def conjugate(g: FxBuilder, x: Value | Complex) -> Value | Complex:
    return Complex(x.real, g.unary("neg", x.imag)) if isinstance(x, Complex) else x


@on_complex("abs")
def _abs(g: FxBuilder, x: Complex) -> Value:
    return hypot(Term(g, x.real), Term(g, x.imag)).value


@on_complex("exp")
def _exp(g: FxBuilder, x: Complex) -> Complex:
    return _polar(g, g.unary("exp", x.real), x.imag)


@on_complex("mul.Tensor", "mul.Scalar")
def _product(g: FxBuilder, first: Number, second: Number) -> Complex:
    for x, factor in (first, second), (second, first):
        if isinstance(x, Complex) and not isinstance(factor, Complex | complex):
            return Complex(g.promoted("mul", x.real, factor), g.promoted("mul", x.imag, factor))
    a, b = as_complex(g, first), as_complex(g, second)
    real = g(ops.SUB, g(ops.MUL, a.real, b.real), g(ops.MUL, a.imag, b.imag))
    return Complex(real, g(ops.ADD, g(ops.MUL, a.real, b.imag), g(ops.MUL, a.imag, b.real)))


@on_complex("div.Tensor", "div.Scalar")
def _div(g: FxBuilder, first: Number, second: Number) -> Complex:
    if isinstance(second, Complex | complex):
        divisor = as_complex(g, second)
        second = _abs(g, divisor)  # Its square may overflow, so each factor is divided by it once.
        first = _product(g, first, conjugate(g, _div(g, divisor, second)))
    x = as_complex(g, first)
    return Complex(g.promoted("div", x.real, second), g.promoted("div", x.imag, second))


def _sum(op: ops.Op, g: FxBuilder, first: Number, second: Number, alpha: Number = 1) -> Complex:
    a, b = as_complex(g, first), as_complex(g, second)
    b = b if alpha == 1 else _product(g, b, alpha)
    return Complex(g(op, a.real, b.real), g(op, a.imag, b.imag))


for _overload in ("Tensor", "Scalar"):
    _ON_COMPLEX.update({f"add.{_overload}": partial(_sum, ops.ADD), f"sub.{_overload}": partial(_sum, ops.SUB)})


@on_complex("constant_pad_nd")
def _pad(g: FxBuilder, x: Complex, amounts: Any, value: Number = 0) -> Complex:
    if value != 0:
        raise Untranslatable("of complex numbers with a value")
    return Complex(*(CONVERTERS["constant_pad_nd"](g, part, amounts) for part in (x.real, x.imag)))
