"""Modules that hold a list or a dict of modules or parameters."""

from __future__ import annotations

from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from itertools import count
from typing import Any, ClassVar, Self

from pocketgraph.converter.eager.core.tensor import Tensor
from pocketgraph.converter.eager.nn.module import Module, Parameter, members
from pocketgraph.schema.errors import quoted, require


class _Container(Module):
    _kind: ClassVar[type[Any]] = Module

    def _held(self) -> dict[str, Any]:
        return members(self, self._kind)

    def _hold(self, name: str, member: Any) -> None:
        if self._kind is Parameter and type(member) is Tensor:
            member = Parameter(member)
        fits = isinstance(member, self._kind)
        require(fits, f"{type(self).__name__} holds {self._kind.__name__}s, not {type(member).__name__}")
        require(not hasattr(type(self), name), f"{type(self).__name__} cannot have the key {quoted(name)}, a method")
        setattr(self, name, member)

    def __len__(self) -> int:
        return len(self._held())


class _List(_Container):
    """Members are named by their positions, unless they came with names."""

    def __init__(self, members: Iterable[Any] | None = None) -> None:
        self.extend(members or ())

    def append(self, member: Any) -> Self:
        self._hold(next(name for i in count(len(self)) if (name := str(i)) not in vars(self)), member)
        return self

    def extend(self, members: Iterable[Any]) -> Self:
        for member in list(members):
            self.append(member)
        return self

    __iadd__ = extend

    def _renumber(self, members: list[Any]) -> None:
        for name in self._held():
            delattr(self, name)
        self.extend(members)

    def insert(self, index: int, member: Any) -> None:
        held = list(self)
        held.insert(index, member)
        self._renumber(held)

    def pop(self, index: int = -1) -> Any:
        member = self[index]
        del self[index]
        return member

    def __iter__(self) -> Iterator[Any]:
        return iter(self._held().values())

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return list(self)[index]
        if isinstance(self, Sequential):
            return Sequential(dict(list(self._held().items())[index]))
        return (ModuleList if self._kind is Module else ParameterList)(list(self)[index])

    def __setitem__(self, index: int, member: Any) -> None:
        self._hold(list(self._held())[index], member)

    def __delitem__(self, index: int | slice) -> None:
        held = list(self)
        del held[index]
        self._renumber(held)


class ModuleList(_List):
    pass


class ParameterList(_List):
    _kind = Parameter


class Sequential(_List):
    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self._hold(name, module)
        else:
            self.extend(modules)

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class _Dict(_Container):
    def __init__(self, members: Mapping[str, Any] | Iterable[tuple[str, Any]] | None = None) -> None:
        self.update(members or ())

    def update(self, members: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        for name, member in dict(members).items():
            self[name] = member

    def __setitem__(self, name: str, member: Any) -> None:
        self._hold(name, member)

    def __getitem__(self, name: str) -> Any:
        return self._held()[name]

    def __delitem__(self, name: str) -> None:
        delattr(self, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._held())

    def keys(self) -> KeysView[str]:
        return self._held().keys()

    def values(self) -> ValuesView[Any]:
        return self._held().values()

    def items(self) -> ItemsView[str, Any]:
        return self._held().items()


class ModuleDict(_Dict):
    pass


class ParameterDict(_Dict):
    _kind = Parameter
