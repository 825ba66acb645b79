"""Python arithmetic on sizes and on `Tensor.item()`. A result that is a size stays symbolic; others are tensors."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from pocketgraph.converter.formats.pytorch.builder import FxBuilder
from pocketgraph.converter.formats.pytorch.elementwise import COMPARISONS
from pocketgraph.converter.formats.pytorch.sizes import expression_of
from pocketgraph.converter.formats.pytorch.tensors import Untranslatable, torch
from pocketgraph.schema.builder import Operand
from pocketgraph.schema.graph import Value
from pocketgraph.schema.types import DType

_BINARY = {
    **{name: name for name in ("add", "sub", "mul", "mod", "pow")},
    "truediv": "div",
    "floordiv": "floor_div",
    "sym_max": "maximum",
    "sym_min": "minimum",
    "and_": "and",
    "or_": "or",
}
_UNARY = {"neg": "neg", "abs": "abs", "sym_not": "not", "_sym_sqrt": "sqrt", "sym_sqrt": "sqrt"}
_ROUNDING = "floor", "ceil", "trunc", "round"


def convert_scalar(g: FxBuilder, name: str, args: Sequence[Any]) -> Operand:
    result = g.node.meta["val"]
    if isinstance(result, int | float):
        return result
    if not isinstance(result, torch().SymInt):
        return _computed(g, name, args, result)
    if g.sizes.knows(result):
        with suppress(Untranslatable):
            return g.sizes.dim(result)
    value = _computed(g, name, args, result)
    if (symbol := expression_of(result)).is_Symbol:
        g.sizes.items.setdefault(symbol, partial(g.bind, value))
    return value


def _computed(g: FxBuilder, name: str, args: Sequence[Any], result: Any) -> Value:
    dtype = scalar_dtype(result)
    if name in COMPARISONS:
        common = DType.FLOAT32 if any(_is_float(x) for x in args) else DType.INT64
        return g.compare(COMPARISONS[name], g.tensor(args[0], common), g.tensor(args[1], common))
    if name in _BINARY:
        return g.binary(_BINARY[name], g.tensor(args[0], dtype), g.tensor(args[1], dtype))
    if name in _UNARY:
        return g.unary(_UNARY[name], g.tensor(args[0], dtype))
    if name in _ROUNDING and len(args) == 1:
        return g.tensor(g.unary(name, g.tensor(args[0], DType.FLOAT32)), dtype)
    if name == "sym_size.int":
        return g.tensor(args[0].shape[args[1]], dtype)
    if name in ("item", "_local_scalar_dense", "sym_float"):
        return g.reshape(g.tensor(args[0], dtype), ())
    raise Untranslatable("on a number that depends on data")


def scalar_dtype(number: Any) -> DType:
    if isinstance(number, bool | torch().SymBool):
        return DType.BOOL
    return DType.FLOAT32 if isinstance(number, float | torch().SymFloat) else DType.INT64


def _is_float(x: Operand) -> bool:
    return isinstance(x, float) or (isinstance(x, Value) and x.dtype.is_float)
