"""Frozen dataclasses that are quick to define.

`dataclass` compiles six methods for each class, which for the ops alone takes longer than loading a model.
"""

from collections.abc import Callable
from dataclasses import MISSING, FrozenInstanceError, dataclass, fields
from operator import attrgetter
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")


def _refuse(self: object, name: str, *_: object) -> None:
    raise FrozenInstanceError(f"cannot change {name!r}")


def _repr(self: Any) -> str:
    return f"{type(self).__qualname__}({', '.join(f'{f.name}={getattr(self, f.name)!r}' for f in fields(self))})"


def _initializer(defaults: dict[str, Any], check: Callable[[Any], None] | None) -> Callable[..., None]:
    names, required = tuple(defaults), {name for name, default in defaults.items() if default is MISSING}

    def initialize(self: Any, /, *positional: Any, **given: Any) -> None:
        count, state = len(positional) + len(given), self.__dict__
        if positional:
            given.update(zip(names, positional, strict=False))
        state.update(defaults)
        state.update(given)
        if len(state) != len(names) or len(given) != count or not required <= given.keys():
            raise TypeError(f"{type(self).__qualname__} takes {', '.join(names) or 'no arguments'}")
        if check:
            check(self)

    return initialize


@dataclass_transform(frozen_default=True)
def record(cls: type[T]) -> type[T]:
    """As `@dataclass(frozen=True)`, for fields with plain defaults or none."""
    cls.__doc__ = cls.__doc__ or cls.__name__  # Or else `dataclass` makes one, slowly.
    made: Any = dataclass(cls, init=False, repr=False, eq=False)
    defaults = {field.name: field.default for field in fields(made)}
    key = attrgetter("__class__", *defaults)
    methods = {
        "__init__": _initializer(defaults, getattr(cls, "__post_init__", None)),
        "__eq__": lambda self, other: key(self) == key(other) if type(other) is type(self) else NotImplemented,
        "__hash__": lambda self: hash(key(self)),
        "__repr__": _repr,
        "__setattr__": _refuse,
        "__delattr__": _refuse,
    }
    for name, method in methods.items():
        if name not in vars(cls):
            setattr(cls, name, method)
    return cls
