"""What a TFLite tensor becomes while its subgraph is read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from pocketgraph.schema.dims import Shape
from pocketgraph.schema.errors import Error
from pocketgraph.schema.graph import Value


@dataclass(frozen=True)
class Complex:
    real: Value
    imaginary: Value


@dataclass(frozen=True)
class Resource:
    """A handle to a variable."""

    name: str


@dataclass(frozen=True)
class Window:
    """A slice whose length only the running model knows. It is no tensor, but it may be put together into one."""

    source: Value
    begin: Value
    lengths: Value
    starts: Shape
    shape: Shape


Item: TypeAlias = Value | Complex | Resource | Window
"""What a TFLite tensor becomes."""


class Variant(Error):
    """An op that we know, in a form that we cannot take. The message reads on from the op's name: "with strings"."""


KINDS = {Complex: "a complex tensor", Resource: "a variable", Window: "a slice whose length depends on data"}


def as_value(item: Item) -> Value:
    if not isinstance(item, Value):
        raise Variant(f"on {KINDS[type(item)]}")
    return item
