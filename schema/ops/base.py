"""What an op is. An instance is the op together with its attributes: frozen, hashable and comparable."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Protocol, Self, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from pocketgraph.schema import dims
from pocketgraph.schema.dims import Dim, Expr, Shape
from pocketgraph.schema.errors import Error, require
from pocketgraph.schema.graph import Graph
from pocketgraph.schema.records import record
from pocketgraph.schema.types import Array, DType, Quantization, TensorType

Bounds: TypeAlias = tuple[float, float]
UNBOUNDED: Bounds = (-math.inf, math.inf)

OPS: dict[str, type[Op]] = {}
"""Every op class, by the name that files know it by."""


class Operand(Protocol):
    @property
    def type(self) -> TensorType: ...


T = TypeVar("T", bound=Operand)


class Emitter(Protocol[T]):
    """Whatever applies ops: a `Builder` on values, or eager execution on tensors."""

    def __call__(self, op: Op, /, *inputs: T) -> T: ...

    def constant(self, elements: ArrayLike, /) -> T: ...


@record
class Op:
    """Subclasses give the attributes as fields, the type rule as `infer` and the NumPy reference as `compute`.

    Both see real types (see `types.py`); `evaluate.py` says what a node means when its tensors are quantized.
    The parameters of `infer` are the op's inputs, and those with defaults are optional. Axes are never negative.
    A new attribute needs a default that keeps the old meaning, as older files do not have it.
    """

    key: ClassVar[str]
    arity: ClassVar[tuple[int, float]]
    sees_storage: ClassVar[bool] = False
    """Whether `infer` and `compute` get stored types and elements instead."""
    moved_inputs: ClassVar[slice] = slice(0)
    """The inputs whose elements reach the output unchanged, for an op that computes no new ones."""

    def __init_subclass__(cls, abstract: bool = False) -> None:
        if not abstract:
            cls.key = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", cls.__name__).lower()
            code = cls.infer.__code__
            most = math.inf if code.co_flags & inspect.CO_VARARGS else code.co_argcount - 1
            cls.arity = code.co_argcount - 1 - len(cls.infer.__defaults__ or ()), most
            OPS[cls.key] = cls

    def infer(self, *args: Any, **kwargs: Any) -> TensorType | tuple[TensorType, ...]:
        raise NotImplementedError

    def compute(self, *args: Any, **kwargs: Any) -> Array | tuple[Array, ...]:
        """Never changes its inputs, but may return a view of one."""
        raise NotImplementedError

    def decompose(self, *args: Any, **kwargs: Any) -> Any:
        """`decompose(emit, *inputs)` gives the same outputs from simpler ops, or None if this op has no such form."""
        return None

    @property
    def name(self) -> str:
        """What people call it: `conv`, and for an op with kinds the kind, such as `add`."""
        return str(getattr(self, "kind", self.key))

    @property
    def told_by_name(self) -> tuple[str, ...]:
        return ("kind",)

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return ()

    def map_subgraphs(self, transform: Callable[[Graph], Graph]) -> Self:
        changes: dict[str, Any] = {key: transform(v) for key, v in vars(self).items() if isinstance(v, Graph)}
        return replace(self, **changes)

    @property
    def sizes(self) -> list[Expr]:
        """The symbolic sizes among the attributes."""
        values = (v for value in vars(self).values() for v in (value if isinstance(value, tuple) else (value,)))
        return [value for value in values if isinstance(value, Expr)]

    def substituted(self, sizes: Mapping[str, Dim]) -> Self:
        def fill(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(fill, value))
            return dims.substitute(value, sizes) if isinstance(value, Expr) else value

        return replace(self, **{key: fill(value) for key, value in vars(self).items()}) if self.sizes else self

    def output_types(
        self, inputs: Sequence[TensorType], quantizations: Sequence[Quantization | None] = ()
    ) -> tuple[TensorType, ...]:
        """The stored types of the outputs, for inputs of these stored types. `Error` if the op cannot take them."""
        least, most = self.arity
        if not least <= len(inputs) <= most:
            raise Error(f"it cannot take {len(inputs)} inputs")
        inferred = self.infer(*(inputs if self.sees_storage else [type.real for type in inputs]))
        types = list(inferred) if isinstance(inferred, tuple) else [inferred]
        for i, quantization in enumerate(quantizations[: len(types)]):
            if quantization is not None:
                types[i] = self.quantized_output(types[i], quantization)
        return tuple(types)

    def quantized_output(self, inferred: TensorType, quantization: Quantization) -> TensorType:
        require(inferred.real.dtype is DType.FLOAT32, f"an output of {inferred.dtype} cannot be quantized")
        require(not self.sees_storage or inferred.quantization == quantization, "an output's quantization differs")
        return inferred.quantized(quantization)

    def inherited_quantization(self, inputs: Sequence[TensorType]) -> Quantization | None:
        """The per-tensor quantization that all moved inputs share, if there is one."""
        found = {type.quantization for type in inputs[self.moved_inputs]}
        shared = found.pop() if len(found) == 1 else None
        return shared if shared is not None and shared.per_tensor and shared.dtype is not DType.INT4 else None


def broadcast(*shapes: Shape) -> Shape:
    """NumPy's rule."""
    if all(shape == shapes[0] for shape in shapes):
        return shapes[0]
    rank = max(map(len, shapes))
    result: list[Dim] = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        wide = [size for size in sizes if size != 1] or [1]
        size = next((size for size in wide if isinstance(size, int)), wide[0])
        if not all(dims.may_equal(other, size) or dims.may_equal(other, 1) for other in wide):
            raise Error(f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
        result.append(size)
    return tuple(result)


def same_shape(a: Shape, b: Shape) -> bool:
    """False only when the two provably differ."""
    return a == b or (len(a) == len(b) and all(map(dims.may_equal, a, b)))


def check_shape(role: str, type: TensorType, shape: Shape) -> None:
    if not same_shape(type.shape, shape):
        raise Error(f"its {role} has shape {type.shape}, but must have {shape}")


def check_rank(role: str, type: TensorType, least: int, most: float | None = None) -> None:
    if not least <= type.rank <= (least if most is None else most):
        raise Error(f"its {role} has shape {type.shape}, but needs {'at least ' * (most is not None)}{least} axes")


def check_axis(axis: int, type: TensorType) -> None:
    if not 0 <= axis < type.rank:
        raise Error(f"axis {axis} is not in a tensor of shape {type.shape}")


def check_sizes(shape: Shape) -> Shape:
    if any(dims.bounds(size)[1] < 0 for size in shape):
        raise Error(f"its output would have shape {shape}")
    return shape


def check_indices(type: TensorType) -> None:
    if type.dtype not in (DType.INT32, DType.INT64):
        raise Error(f"its indices are {type.dtype}; cast them to int32 or int64")


def common_dtype(*types: TensorType | None) -> DType:
    """The element type that all have. Graphs never promote: whoever builds one inserts the casts."""
    found = {type.dtype for type in types if type is not None}
    if len(found) != 1:
        raise Error(f"its inputs mix {' and '.join(sorted(found))}; cast them to one type")
    return found.pop()


def float_dtype(*types: TensorType | None) -> DType:
    dtype = common_dtype(*types)
    if not dtype.is_float:
        raise Error(f"it takes floating-point inputs, not {dtype}; cast them first")
    return dtype


def check_bounds(bounds: Bounds) -> None:
    if not bounds[0] <= bounds[1]:
        raise Error(f"the clamp {bounds} is empty")


def clamped(x: Array, bounds: Bounds) -> Array:
    """`x` held to `bounds`. NaN stays NaN."""
    low, high = bounds
    if x.dtype.kind != "f" and bounds != UNBOUNDED:
        least, most = DType.of(x.dtype).range
        return np.asarray(np.clip(x, int(min(max(low, least), most)), int(min(max(high, least), most))))
    if low != -math.inf:
        x = np.maximum(x, x.dtype.type(low))
    return x if high == math.inf else np.minimum(x, x.dtype.type(high))


def scalar(emit: Emitter[T], number: float, like: T) -> T:
    return emit.constant(np.asarray(number, like.type.real.dtype.numpy))
