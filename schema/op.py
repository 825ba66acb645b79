"""What an op is. An instance is the op together with its attributes: frozen, hashable and comparable.

The ops themselves are in `ops/`. Each states its nature beside its type rule, through the attributes of `Op` and the
families in `ops/families.py`, so that passes, delegates and writers ask the op and keep no lists of their own.
"""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields, replace
from typing import Any, ClassVar, Protocol, Self, TypeAlias, TypeVar

from numpy.typing import ArrayLike

from pocketgraph.schema import dims
from pocketgraph.schema.dims import Dim, Expr, Symbol
from pocketgraph.schema.errors import Error, require
from pocketgraph.schema.types import Array, DType, Quantization, TensorType

Bounds: TypeAlias = tuple[float, float]
UNBOUNDED: Bounds = (-math.inf, math.inf)

Order: TypeAlias = tuple[int, ...]
"""The permutation of a transpose."""

OPS: dict[str, type[Op]] = {}
"""Every op class, by the name that files know it by. Defining a class enters it."""


class Typed(Protocol):
    @property
    def type(self) -> TensorType: ...


T = TypeVar("T", bound=Typed)


class Emitter(Protocol[T]):
    """Whatever applies ops: a `Builder` on values, or eager execution on tensors."""

    def __call__(self, op: Op, /, *inputs: T) -> T: ...

    def constant(self, elements: ArrayLike, /) -> T: ...


@dataclass(frozen=True)
class Op:
    """Subclasses give the attributes as fields, the type rule as `infer` and the NumPy reference as `compute`.

    Both see real types (see `types.py`); `evaluate.py` says what a node means when its tensors are quantized.
    The parameters of `infer` are the op's inputs, and those with defaults are optional. Axes are never negative.
    A new attribute needs a default that keeps the old meaning, as older files do not have it.
    """

    key: ClassVar[str]
    arity: ClassVar[tuple[int, float]]
    kinds: ClassVar[Iterable[str]] = ()
    """The values of its attribute `kind`, if it has one."""

    sees_storage: ClassVar[bool] = False
    """Whether `infer` and `compute` get stored types and elements instead."""
    elementwise: ClassVar[bool] = False
    """Whether each output element depends only on the inputs' elements at its position, after broadcasting."""
    moved_inputs: ClassVar[slice] = slice(0)
    """The inputs whose elements reach the output unchanged, for an op that computes no new ones."""
    rearranges: ClassVar[bool] = False
    """Whether the output holds elements of the moved inputs and no others, chosen by position alone."""
    reads_part: ClassVar[bool] = False
    """Whether it reads only as much of its first input as it writes."""
    folds: ClassVar[bool] = True
    """Whether its result on constants may be stored in its place."""
    weight_inputs: ClassVar[tuple[int, ...]] = ()
    """The inputs that are matrices or filters, with one output channel to each row."""

    # Some ops have these as attributes. Any op can be asked.
    clamp = UNBOUNDED
    """The fused activation."""
    dynamic = False
    """Whether it quantizes its float input to int8 as the model runs, and multiplies in integers."""

    def __init_subclass__(cls, abstract: bool = False) -> None:
        if not abstract:
            cls.key = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", cls.__name__).lower()
            cls.arity = cls._arity()
            OPS[cls.key] = cls

    @classmethod
    def _arity(cls) -> tuple[int, float]:
        return arity_of(cls.infer, leading=1)

    def changed(self, **attributes: Any) -> Self:
        """A copy with other attributes. Unlike `dataclasses.replace`, it type-checks on a family of ops."""
        return replace(self, **attributes)

    # The definition.

    def infer(self, *args: Any, **kwargs: Any) -> TensorType | tuple[TensorType, ...]:
        raise NotImplementedError

    def compute(self, *args: Any, **kwargs: Any) -> Array | tuple[Array, ...]:
        """Never changes its inputs, but may return a view of one."""
        raise NotImplementedError

    def decompose(self, *args: Any, **kwargs: Any) -> Any:
        """`decompose(emit, *inputs)` gives the same outputs from simpler ops, or None if this op has no such form."""
        return None

    # What depends on the attributes.

    @property
    def output_bounds(self) -> Bounds:
        """What a clamp, fused or not, holds the output to."""
        return self.clamp

    @property
    def linear(self) -> bool:
        """Whether the op, applied to the tangents of its float inputs, gives the tangent of its output."""
        return self.rearranges

    @property
    def selects(self) -> bool:
        """Whether each output element is one of an input's, or lies between two, so that one scale serves all."""
        return self.moved_inputs != slice(0)

    @property
    def discontinuous(self) -> bool:
        """Whether the last bit of a float input can change the output by a whole step, as at a floor."""
        return False

    @property
    def any_order(self) -> bool:
        """Whether it works with its tensors' axes in any order: see `before_transpose`."""
        return self.elementwise

    def before_transpose(self, order: Order) -> tuple[Op, Order]:
        """`new` and `after`, such that `self(transpose(x, order))` is `transpose(new(x), after)`."""
        return self, order

    def multiply_accumulates(self, inputs: Sequence[TensorType], output: TensorType) -> int:
        """Those of its matrix products, for static sizes."""
        return 0

    # Names.

    @classmethod
    def names(cls) -> tuple[str, ...]:
        """Every value that `name` takes."""
        return tuple(map(str, cls.kinds)) or (cls.key,)

    @property
    def name(self) -> str:
        """What people call it: `conv`, and for an op with kinds the kind, such as `add`."""
        return str(vars(self).get("kind", self.key))

    @property
    def told_by_name(self) -> tuple[str, ...]:
        return ("kind",)

    @property
    def stated_attributes(self) -> list[str]:
        """`name=value` for each attribute that is not at its default, and that the op's name does not already tell."""
        return [
            f"{field.name}={vars(self)[field.name]}"
            for field in fields(self)
            if field.name not in self.told_by_name
            and (field.default is MISSING or vars(self)[field.name] != field.default)
        ]

    # Subgraphs and sizes among the attributes.

    @property
    def subgraphs(self) -> tuple[Any, ...]:
        """The `Graph`s that control flow runs."""
        return ()

    def map_subgraphs(self, transform: Callable[[Any], Any]) -> Self:
        return self

    @property
    def sizes(self) -> list[Expr]:
        """The symbolic sizes among the attributes."""
        values = (v for value in vars(self).values() for v in (value if isinstance(value, tuple) else (value,)))
        return [value for value in values if isinstance(value, Expr)]

    @property
    def binds(self) -> Symbol | None:
        """The symbol to which it gives a value as the model runs."""
        return None

    def substituted(self, sizes: Mapping[str, Dim]) -> Self:
        def fill(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(fill, value))
            return dims.substitute(value, sizes) if isinstance(value, Expr) else value

        return replace(self, **{key: fill(value) for key, value in vars(self).items()}) if self.sizes else self

    # Stored types.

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


def arity_of(method: Callable[..., Any], leading: int) -> tuple[int, float]:
    """The least and most inputs that a method takes after its `leading` parameters."""
    code = method.__code__
    named = code.co_argcount - leading
    return named - len(method.__defaults__ or ()), math.inf if code.co_flags & inspect.CO_VARARGS else named
