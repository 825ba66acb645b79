"""Gives `Tensor` its methods and operators. Each is a function of this package, with the tensor first."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from pocketgraph.converter.eager.autodiff import autograd
from pocketgraph.converter.eager.core.symbolic import SymbolicSize
from pocketgraph.converter.eager.core.tensor import Tensor, sharing, snapshot
from pocketgraph.converter.eager.core.views import assign
from pocketgraph.converter.eager.functions import (
    counting,
    creation,
    indexing,
    movement,
    pointwise,
    products,
    randomness,
    reductions,
)
from pocketgraph.converter.eager.functions.creation import cast
from pocketgraph.schema.errors import Error, require
from pocketgraph.schema.types import DType

_WITH_IN_PLACE = {
    pointwise: """abs acos acosh add addcdiv addcmul asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or
        bitwise_xor ceil clamp clamp_max clamp_min clip cos cosh div erf exp expm1 floor floor_divide fmod lerp log
        log10 log1p log2 masked_fill mul nan_to_num neg pow reciprocal relu remainder round rsqrt sigmoid sign sin sinh
        sqrt square sub tan tanh trunc""",
    movement: "tril triu",
    indexing: "scatter scatter_add",
}
_PLAIN = {
    pointwise: """clone eq ge gt isfinite isclose isinf isnan le logical_and logical_not logical_or logical_xor lt
        maximum minimum ne""",
    movement: """broadcast_to chunk contiguous expand flatten flip is_contiguous movedim narrow numel permute repeat
        repeat_interleave reshape roll select split squeeze t tile transpose unbind unflatten unsqueeze view""",
    indexing: "copy_ diag diagonal gather index_select masked_select",
    counting: "nonzero unique",
    reductions: """all allclose amax amin any argmax argmin argsort cumsum equal log_softmax logsumexp max mean median
        min norm prod softmax sort std sum topk var""",
    products: "bmm dot matmul mm outer",
    autograd: "backward register_hook retain_grad",
}
_ARITHMETIC: dict[str, Callable[..., Tensor]] = {
    "add": pointwise.add,
    "sub": pointwise.sub,
    "mul": pointwise.mul,
    "truediv": pointwise.div,
    "floordiv": pointwise.floor_divide,
    "mod": pointwise.remainder,
    "pow": pointwise.pow,
    "and": pointwise.bitwise_and,
    "or": pointwise.bitwise_or,
    "xor": pointwise.bitwise_xor,
}
_CASTS = {
    "float": DType.FLOAT32,
    "double": DType.FLOAT64,
    "int": DType.INT32,
    "long": DType.INT64,
    "bool": DType.BOOL,
    "byte": DType.UINT8,
}
_OPERANDS = Tensor, int, float, np.ndarray, np.generic, SymbolicSize


def in_place(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def change(self: Tensor, *arguments: Any, **options: Any) -> Tensor:
        # The step may need the operands as they were, which is no fault of the caller's.
        operands = [snapshot(x) if isinstance(x, Tensor) and x._storage is self._storage else x for x in arguments]
        result = function(snapshot(self), *operands, **options)
        if result._shape != self._shape or pointwise.category(result.dtype) > pointwise.category(self.dtype):
            raise Error(
                f"{function.__name__} gives {result.dtype} of shape {result.shape}, which does not fit in place in "
                f"{self.dtype} of shape {self.shape}; assign the result to a new tensor"
            )
        assign(self, cast(result, self.dtype))
        return self

    return change


def _operator(function: Callable[..., Tensor], reflected: bool = False) -> Callable[[Tensor, Any], Any]:
    def operate(self: Tensor, other: Any) -> Any:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        return function(other, self) if reflected else function(self, other)

    return operate


def to(self: Tensor, *targets: Any, dtype: Any = None, device: Any = None, non_blocking: bool = False) -> Tensor:
    """Takes an element type, a tensor whose type to take, or the device "cpu"."""
    creation.check_device(device)
    for target in targets:
        if isinstance(target, str) and target not in list(DType):
            creation.check_device(target)
        else:
            dtype = target.dtype if isinstance(target, Tensor) else target
    return cast(self, dtype)


def _reshaping(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The tensor itself becomes the view that `function` gives."""

    def change(self: Tensor, *arguments: Any) -> Tensor:
        require(not self.requires_grad, f"{function.__name__}_ cannot keep a gradient; use {function.__name__}")
        view = function(self.detach(), *arguments)
        self._cached = view._payload
        return sharing(self, view._storage, view._base, view._path)

    return change


def _maker(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda self, *arguments, dtype=None, **options: make(*arguments, dtype=dtype or self.dtype, **options)


def _uniform(self: Tensor, a: float = 0.0, b: float = 1.0, **source: Any) -> Tensor:
    return indexing.copy_(self, randomness.rand_like(self, **source) * (b - a) + a)


def _normal(self: Tensor, mean: float = 0.0, std: float = 1.0, **source: Any) -> Tensor:
    return indexing.copy_(self, randomness.randn_like(self, **source) * std + mean)


_OTHERS: dict[str, Any] = {
    "__getitem__": indexing.get_item,
    "__setitem__": indexing.set_item,
    "__iter__": lambda self: iter(movement.unbind(self)),
    "__contains__": lambda self, item: bool(self.eq(item).any()),
    "__neg__": pointwise.neg,
    "__pos__": lambda self: self,
    "__abs__": pointwise.abs,
    "__invert__": pointwise.bitwise_not,
    "__matmul__": _operator(products.matmul),
    "__rmatmul__": _operator(products.matmul, reflected=True),
    "T": property(lambda self: movement.permute(self, range(self.ndim)[::-1])),
    "mT": property(lambda self: movement.transpose(self, -1, -2)),
    "_as_size": counting.as_size,
    "to": to,
    "type": lambda self, dtype: cast(self, dtype),
    "type_as": to,
    "cpu": lambda self: self,
    "nelement": movement.numel,
    "squeeze_": _reshaping(movement.squeeze),
    "unsqueeze_": _reshaping(movement.unsqueeze),
    "is_floating_point": lambda self: self.dtype.is_float,
    "view_as": lambda self, other: movement.view(self, other._shape),
    "reshape_as": lambda self, other: movement.reshape(self, other._shape),
    "expand_as": lambda self, other: movement.expand(self, other._shape),
    "where": lambda self, condition, other: pointwise.where(condition, self, other),
    "fill_": indexing.copy_,
    "zero_": lambda self: indexing.copy_(self, 0),
    "uniform_": _uniform,
    "normal_": _normal,
}


def install() -> None:
    methods = dict(_OTHERS)
    for module, names in [*_PLAIN.items(), *_WITH_IN_PLACE.items()]:
        methods |= {name: getattr(module, name) for name in names.split()}
    for names in _WITH_IN_PLACE.values():
        methods |= {f"{name}_": in_place(methods[name]) for name in names.split()}
    for name, function in _ARITHMETIC.items():
        methods[f"__{name}__"] = _operator(function)
        methods[f"__r{name}__"] = _operator(function, reflected=True)
        methods[f"__i{name}__"] = _operator(in_place(function))
    methods |= {f"__{name}__": _operator(methods[name]) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
    methods |= {name: lambda self, dtype=dtype: cast(self, dtype) for name, dtype in _CASTS.items()}
    methods |= {f"new_{name}": _maker(getattr(creation, name)) for name in ("zeros", "ones", "empty", "full", "tensor")}
    for name, method in methods.items():
        setattr(Tensor, name, method)
    SymbolicSize.as_tensor = creation.as_tensor
