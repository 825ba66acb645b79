"""How a converter is declared: a function whose signature says all that it takes.

    @table("Gemm")
    def gemm(b: OnnxBuilder, x: Value, w: Value, bias: Value | None = None, *, alpha: float = 1.0) -> Value:

Positional parameters are the node's inputs, and keyword-only ones its attributes, whose types are checked. A node
with anything else is refused, so no attribute is ever dropped. An attribute with a positional parameter's name
arrives there as a constant, which serves the many that later opsets turned into inputs.

A converter that is declared `like=[gemm]` also takes the attributes of `gemm`, as `**attributes`, to pass them on.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

from pocketgraph.converter.formats.onnx.reader.builder import OnnxBuilder
from pocketgraph.schema.errors import Error, quoted, require
from pocketgraph.schema.graph import Value, constant

Ints: TypeAlias = tuple[int, ...]
Floats: TypeAlias = tuple[float, ...]
Strings: TypeAlias = tuple[str, ...]


@dataclass(frozen=True)
class Items:
    """An ONNX sequence. It exists only during the import, so its length must be known by then."""

    values: tuple[Value, ...]


Datum: TypeAlias = Value | Items
Result: TypeAlias = Datum | Sequence[Datum | None] | None
"""None asks for the function by which the standard defines the op."""


class Body(Protocol):
    """A graph attribute, together with the names that it can see."""

    def __call__(self, *inputs: Datum) -> list[Datum]: ...


@dataclass(frozen=True)
class Attribute:
    kind: str
    """The annotation of a parameter that takes it, such as `Ints`."""
    value: Any


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Result]
    like: Sequence[Callable[..., object]] = ()

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        own = list(inspect.signature(self.function).parameters.values())[1:]
        borrowed = (p for other in self.like for p in inspect.signature(other).parameters.values())
        return [p for p in own if p.kind is not p.VAR_KEYWORD] + [p for p in borrowed if p.kind is p.KEYWORD_ONLY]

    def __call__(self, b: OnnxBuilder, inputs: Sequence[Datum | None], attributes: Mapping[str, Attribute]) -> Result:
        waiting, unread = list(inputs), dict(attributes)
        arguments, keywords = [], {}
        for position, parameter in enumerate(self._parameters, 1):
            if parameter.kind is parameter.VAR_POSITIONAL:
                arguments += [_checked_input(parameter, datum, i) for i, datum in enumerate(waiting, position)]
                waiting.clear()
            elif parameter.kind is not parameter.KEYWORD_ONLY:
                datum = waiting.pop(0) if waiting else None
                if datum is None and parameter.name in unread:
                    datum = _as_input(parameter.name, unread.pop(parameter.name))
                arguments.append(_checked_input(parameter, datum, position))
            elif (attribute := unread.pop(parameter.name, None)) is not None:
                require(attribute.kind in _kinds(parameter), f"its attribute {parameter.name} has the wrong type")
                keywords[parameter.name] = attribute.value
            else:
                require(parameter.default is not parameter.empty, f"it lacks the attribute {parameter.name}")
        require(not any(waiting), f"it cannot take {len(inputs)} inputs")
        if unread:
            raise Error(f"its attribute {quoted(min(unread))} is not supported")
        return self.function(b, *arguments, **keywords)


def _kinds(parameter: inspect.Parameter) -> list[str]:
    return str(parameter.annotation).replace("Datum", "Value | Items").split(" | ")


def _checked_input(parameter: inspect.Parameter, datum: Datum | None, position: int) -> Datum | None:
    if datum is None:
        require("None" in _kinds(parameter), f"it lacks its input number {position}")
    elif type(datum).__name__ not in _kinds(parameter):
        raise Error(f"its input number {position} cannot be a {'tensor' if isinstance(datum, Value) else 'sequence'}")
    return datum


def _as_input(name: str, attribute: Attribute) -> Value:
    dtype = {"int": np.int64, "Ints": np.int64, "float": np.float32, "Floats": np.float32}.get(attribute.kind)
    require(dtype is not None, f"its attribute {name} has the wrong type")
    return constant(np.array(attribute.value, dtype), name=name)


F = TypeVar("F", bound=Callable[..., Result])


class Table(dict[str, Converter]):
    """Converters by op type, with `domain.` before those outside the standard."""

    def __call__(self, *names: str, like: Sequence[Callable[..., object]] = ()) -> Callable[[F], F]:
        def register(function: F) -> F:
            self.update(dict.fromkeys(names, Converter(function, like)))
            return function

        return register


def choice(name: str, value: str, options: Mapping[str, Any]) -> Any:
    """What the text of the attribute `name` stands for."""
    require(value in options, f"its {name} is {quoted(value)}; use one of {', '.join(options)}")
    return options[value]
