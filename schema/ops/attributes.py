"""What the annotations of an op's fields say about its attributes, for the reader and the writer."""

from dataclasses import MISSING, dataclass, fields
from functools import cache
from typing import Any, get_args, get_origin, get_type_hints

from pocketgraph.schema.op import OPS


@dataclass(frozen=True)
class Attribute:
    element: Any
    """Its type, or that of its items if it is a tuple: `bool`, `int`, `Dim`, `float`, an enumeration or `Graph`."""
    is_tuple: bool
    length: int | None
    """How many items it must have; None if any number will do."""
    required: bool


@cache
def attributes(key: str) -> dict[str, Attribute]:
    """Those of the op that files know by `key`."""
    op = OPS[key]
    hints, found = get_type_hints(op), {}
    for field in fields(op):
        is_tuple = get_origin(hints[field.name]) is tuple
        items = get_args(hints[field.name]) if is_tuple else (hints[field.name],)
        found[field.name] = Attribute(
            items[0], is_tuple, None if ... in items else len(items), field.default is MISSING
        )
    return found
