"""Functions of single elements, with PyTorch's rules of type promotion."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from pocketgraph.converter.eager.core.context import context
from pocketgraph.converter.eager.core.symbolic import SymbolicSize
from pocketgraph.converter.eager.core.tensor import Tensor, alias, apply, restored, wrap
from pocketgraph.converter.eager.functions.creation import as_tensor, cast, finfo
from pocketgraph.schema import ops
from pocketgraph.schema.errors import Error, quoted, require
from pocketgraph.schema.ops import BinaryKind, CompareKind, UnaryKind
from pocketgraph.schema.types import DType

_NUMBERS = bool, int, float, np.bool_, np.number


def category(dtype: DType) -> int:
    """Bool, integer or float, as 0, 1 or 2."""
    return 2 if dtype.is_float else int(dtype.is_integer)


def _wider(a: DType, b: DType) -> DType:
    if category(a) != category(b):
        return max(a, b, key=category)
    return DType.of(np.promote_types(a.numpy, b.numpy))


def _standing(x: Any) -> tuple[int, DType]:
    if isinstance(x, Tensor):
        return (0 if x.ndim else 1), x.dtype
    if isinstance(x, bool | np.bool_):
        return 2, DType.BOOL
    return 2, DType.FLOAT32 if isinstance(x, float | np.floating) else DType.INT64


def promoted(*operands: Any, floating: bool = False) -> list[Tensor]:
    """Tensors of one type. Tensors with axes decide it; scalars count only if they are of a higher category."""
    first = operands[0]
    dtype = first.dtype if isinstance(first, Tensor) else DType.BOOL
    if dtype.is_float and all(x.dtype is dtype if isinstance(x, Tensor) else type(x) in (int, float) for x in operands):
        return [x if isinstance(x, Tensor) else _scalar(x, dtype) for x in operands]
    given = [x if isinstance(x, (*_NUMBERS, SymbolicSize)) else as_tensor(x) for x in operands]
    standings = list(map(_standing, given))
    tiers = [[dtype for tier, dtype in standings if tier == level] for level in range(3)]
    dtype = max((reduce(_wider, tier) for tier in tiers if tier), key=category)
    dtype = DType.FLOAT32 if floating and not dtype.is_float else dtype
    return [_scalar(x, dtype) if isinstance(x, _NUMBERS) else as_tensor(x, dtype) for x in given]


def _scalar(number: Any, dtype: DType) -> Tensor:
    if dtype.is_float and -1e38 < number < 1e38:
        return wrap(np.asarray(number, dtype.numpy))
    with np.errstate(over="ignore"):
        return wrap(np.asarray(number).astype(dtype.numpy))


def floating(x: Any) -> Tensor:
    tensor = as_tensor(x)
    return tensor if tensor.dtype.is_float else cast(tensor, DType.FLOAT32)


def clone(input: Tensor) -> Tensor:
    """A tensor with a storage of its own, through which gradients still flow."""
    if context.grad_enabled and input.requires_grad:
        return alias(input)
    return wrap(input._payload)


def unary(kind: UnaryKind, integers: Callable[[Tensor], Tensor] | None = None) -> Callable[[Tensor], Tensor]:
    """`integers` says what the function does to those; without it they become floats."""
    op = ops.Unary(kind)

    def function(input: Tensor) -> Tensor:
        x = as_tensor(input)
        return integers(x) if integers and not x.dtype.is_float else apply(op, floating(x))

    function.__name__ = function.__qualname__ = str(kind)
    return function


def _exact(kind: UnaryKind) -> Callable[[Tensor], Tensor]:
    return unary(kind, lambda x: apply(ops.Unary(kind), x))


abs, neg, sign = _exact(UnaryKind.ABS), _exact(UnaryKind.NEG), _exact(UnaryKind.SIGN)
floor, ceil = unary(UnaryKind.FLOOR, clone), unary(UnaryKind.CEIL, clone)
round, trunc = unary(UnaryKind.ROUND, clone), unary(UnaryKind.TRUNC, clone)
reciprocal, sqrt, rsqrt = unary(UnaryKind.RECIPROCAL), unary(UnaryKind.SQRT), unary(UnaryKind.RSQRT)
exp, expm1 = unary(UnaryKind.EXP), unary(UnaryKind.EXPM1)
log, log1p = unary(UnaryKind.LOG), unary(UnaryKind.LOG1P)
log2, log10 = unary(UnaryKind.LOG2), unary(UnaryKind.LOG10)
sin, cos, tan = unary(UnaryKind.SIN), unary(UnaryKind.COS), unary(UnaryKind.TAN)
asin, acos, atan = unary(UnaryKind.ASIN), unary(UnaryKind.ACOS), unary(UnaryKind.ATAN)
sinh, cosh, tanh = unary(UnaryKind.SINH), unary(UnaryKind.COSH), unary(UnaryKind.TANH)
asinh, acosh, atanh = unary(UnaryKind.ASINH), unary(UnaryKind.ACOSH), unary(UnaryKind.ATANH)
erf, sigmoid = unary(UnaryKind.ERF), unary(UnaryKind.SIGMOID)

_ON_BOOL = {
    BinaryKind.ADD: BinaryKind.OR,
    BinaryKind.MUL: BinaryKind.AND,
    BinaryKind.MAXIMUM: BinaryKind.OR,
    BinaryKind.MINIMUM: BinaryKind.AND,
}


def _binary(name: str, kind: BinaryKind) -> Callable[[Any, Any], Tensor]:
    op, on_bool = ops.Binary(kind), ops.Binary(_ON_BOOL.get(kind, kind))

    def function(input: Any, other: Any) -> Tensor:
        a, b = promoted(input, other, floating=kind in (BinaryKind.DIV, BinaryKind.ATAN2))
        return apply(on_bool if a.dtype is DType.BOOL else op, a, b)

    function.__name__ = function.__qualname__ = name
    return function


def _comparison(name: str, kind: CompareKind) -> Callable[[Any, Any], Tensor]:
    def function(input: Any, other: Any) -> Tensor:
        return apply(ops.Compare(kind), *promoted(input, other))

    function.__name__ = function.__qualname__ = name
    return function


def _logical(name: str, kind: BinaryKind) -> Callable[[Any, Any], Tensor]:
    def function(input: Any, other: Any) -> Tensor:
        return apply(ops.Binary(kind), as_tensor(input, DType.BOOL), as_tensor(other, DType.BOOL))

    function.__name__ = function.__qualname__ = name
    return function


_add, _sub, _pow = _binary("add", BinaryKind.ADD), _binary("sub", BinaryKind.SUB), _binary("pow", BinaryKind.POW)
mul, atan2 = _binary("mul", BinaryKind.MUL), _binary("atan2", BinaryKind.ATAN2)
floor_divide = _binary("floor_divide", BinaryKind.FLOOR_DIV)
remainder, fmod = _binary("remainder", BinaryKind.MOD), _binary("fmod", BinaryKind.FMOD)
maximum, minimum = _binary("maximum", BinaryKind.MAXIMUM), _binary("minimum", BinaryKind.MINIMUM)
bitwise_and, bitwise_or = _binary("bitwise_and", BinaryKind.AND), _binary("bitwise_or", BinaryKind.OR)
bitwise_xor = _binary("bitwise_xor", BinaryKind.XOR)
logical_and, logical_or = _logical("logical_and", BinaryKind.AND), _logical("logical_or", BinaryKind.OR)
logical_xor = _logical("logical_xor", BinaryKind.XOR)
eq, ne = _comparison("eq", CompareKind.EQUAL), _comparison("ne", CompareKind.NOT_EQUAL)
lt, le = _comparison("lt", CompareKind.LESS), _comparison("le", CompareKind.LESS_EQUAL)
gt, ge = _comparison("gt", CompareKind.GREATER), _comparison("ge", CompareKind.GREATER_EQUAL)
_DIVISIONS = {
    None: _binary("div", BinaryKind.DIV),
    "floor": floor_divide,
    "trunc": _binary("div", BinaryKind.TRUNC_DIV),
}


def _times(x: Any, factor: Any) -> Any:
    return x if type(factor) is int and factor == 1 else x * factor


def add(input: Any, other: Any, *, alpha: Any = 1) -> Tensor:
    return _add(input, _times(other, alpha))


def sub(input: Any, other: Any, *, alpha: Any = 1) -> Tensor:
    return _sub(input, _times(other, alpha))


def div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode not in _DIVISIONS:
        raise Error(f'rounding_mode is {quoted(rounding_mode)}; give None, "floor" or "trunc"')
    return _DIVISIONS[rounding_mode](input, other)


def pow(input: Any, exponent: Any) -> Tensor:
    if isinstance(exponent, int | float) and exponent == 2:
        return square(promoted(input, exponent)[0])
    return sqrt(input) if type(exponent) is float and exponent == 0.5 else _pow(input, exponent)


def square(input: Tensor) -> Tensor:
    return mul(input, input)


def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    return add(input, tensor1 * tensor2, alpha=value)


def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    return add(input, tensor1 / tensor2, alpha=value)


def lerp(input: Tensor, end: Tensor, weight: Any) -> Tensor:
    return add(input, (end - input) * weight)


def bitwise_not(input: Tensor) -> Tensor:
    return apply(ops.Unary(UnaryKind.NOT), input)


def logical_not(input: Tensor) -> Tensor:
    return bitwise_not(cast(input, DType.BOOL))


def isnan(input: Tensor) -> Tensor:
    return ne(input, input)


def isinf(input: Tensor) -> Tensor:
    return eq(abs(input), math.inf)


def isfinite(input: Tensor) -> Tensor:
    return lt(abs(input), math.inf)


def isclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8) -> Tensor:
    return eq(input, other) | (isfinite(other) & le(abs(input - other), abs(other) * rtol + atol))


def nan_to_num(input: Tensor, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Tensor:
    if not input.dtype.is_float:
        return clone(input)
    most = finfo(input.dtype).max
    x = where(eq(input, math.inf), most if posinf is None else posinf, input)
    return where(isnan(input), nan, where(eq(input, -math.inf), -most if neginf is None else neginf, x))


def where(condition: Tensor, input: Any, other: Any) -> Tensor:
    return apply(ops.Where(), as_tensor(condition), *promoted(input, other))


def masked_fill(input: Tensor, mask: Tensor, value: Any) -> Tensor:
    return where(mask, as_tensor(value, input.dtype), input)


def relu(input: Tensor) -> Tensor:
    return apply(ops.RELU, input)


def clamp(input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """At a bound itself the gradient passes, as in PyTorch, and unlike that of `relu` and `hardtanh`."""
    require(min is not None or max is not None, "clamp needs min or max")
    if not all(bound is None or isinstance(bound, _NUMBERS) for bound in (min, max)):
        x = input if min is None else where(lt(input, min), min, input)
        return x if max is None else where(gt(x, max), max, x)
    x = promoted(input, *(bound for bound in (min, max) if bound is not None))[0]
    low, high = -math.inf if min is None else float(min), math.inf if max is None else float(max)
    result = apply(ops.Clamp((low if low <= high else high, high)), x)
    if (step := result.grad_fn) is not None:
        saved, edge = step.inputs[0], step.edges[0]

        def pullback(grads: Any) -> list[Tensor]:
            before = restored(saved, edge, "clamp")
            return [where((before >= low) & (before <= high), grads[0], 0)]

        step.pullback = pullback
    return result


def clamp_min(input: Tensor, min: Any) -> Tensor:
    return clamp(input, min=min)


def clamp_max(input: Tensor, max: Any) -> Tensor:
    return clamp(input, max=max)


clip = clamp
