"""Python arithmetic on sizes and on `Tensor.item()`. A result that is a size stays symbolic; others are tensors."""

from collections.abc import Sequence
from typing import Any

from pocketgraph.converter.formats.pytorch.context import Context, Operand
from pocketgraph.converter.formats.pytorch.elementwise import COMPARISONS
from pocketgraph.converter.formats.pytorch.tensors import Untranslatable, torch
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


def convert_scalar(c: Context, name: str, args: Sequence[Any]) -> Operand:
    result = c.node.meta["val"]
    if isinstance(result, int | float):
        return result
    if isinstance(result, torch().SymInt):
        try:
            return c.sizes.dim(result)
        except Untranslatable:
            pass  # It depends on data, so it is computed as the model runs.
    dtype = scalar_dtype(result)
    if name in COMPARISONS:
        common = DType.FLOAT32 if any(_is_float(x) for x in args) else DType.INT64
        return c.compare(COMPARISONS[name], c.tensor(args[0], common), args[1])
    if name in _BINARY:
        return c.binary(_BINARY[name], args[0], args[1], dtype)
    if name in _UNARY:
        return c.unary(_UNARY[name], c.tensor(args[0], dtype))
    if name in _ROUNDING and len(args) == 1:
        return c.tensor(c.unary(name, c.tensor(args[0], DType.FLOAT32)), dtype)
    if name in ("item", "_local_scalar_dense", "sym_float"):
        return c.reshape(c.tensor(args[0], dtype), ())
    raise Untranslatable("on a number that depends on data")


def scalar_dtype(number: Any) -> DType:
    if isinstance(number, bool | torch().SymBool):
        return DType.BOOL
    return DType.FLOAT32 if isinstance(number, float | torch().SymFloat) else DType.INT64


def _is_float(x: Operand) -> bool:
    return isinstance(x, float) or (isinstance(x, Value) and x.dtype.is_float)
