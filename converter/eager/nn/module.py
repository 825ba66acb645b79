"""Modules, which hold parameters, and the containers of modules."""

from __future__ import annotations

from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from pocketgraph.converter.eager.context import context, no_grad, undoable_set
from pocketgraph.converter.eager.core import Tensor
from pocketgraph.converter.eager.creation import as_tensor, cast, zeros
from pocketgraph.schema.errors import Error, quoted, require
from pocketgraph.schema.types import DType


class Parameter(Tensor):
    """A tensor that a module counts among its parameters."""

    def __init__(self, data: Any = (), requires_grad: bool = True) -> None:
        self._own(as_tensor(data)._payload)
        self.requires_grad = requires_grad


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _some(names: list[str]) -> str:
    return ", ".join(map(quoted, names[:3])) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


class Module:
    """As in PyTorch: the parameters and modules among its attributes are its own, in the order of their assignment."""

    _training = True
    _buffers: Mapping[str, bool] = {}
    """Whether each buffer is persistent."""

    def __init__(self) -> None:
        pass

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def forward(self, *arguments: Any, **options: Any) -> Any:
        raise Error(f"the module {type(self).__name__} has no forward method")

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        arguments = tuple(as_tensor(x) if isinstance(x, np.ndarray) else x for x in arguments)
        if context.trace is None:
            return self.forward(*arguments, **options)
        with context.trace.inside(self):
            return self.forward(*arguments, **options)

    def __setattr__(self, name: str, value: Any) -> None:
        old, trace = vars(self).get(name), context.trace
        if isinstance(old, Parameter) and isinstance(value, Tensor) and not isinstance(value, Parameter):
            raise Error(f"{quoted(name)} is a parameter; assign an nn.Parameter, or use .copy_() under pg.no_grad()")
        if trace is None or name not in vars(self):
            object.__setattr__(self, name, value)
            return
        if isinstance(old, Tensor):
            trace.rebound.setdefault((self, name), old)
        undoable_set(self, name, value)

    # Modes

    @property
    def training(self) -> bool:
        if (trace := context.trace) is None or self in trace.modes_set:
            return self._training
        trace.modes_read[self] = self._training
        return self._training and not trace.deploying

    @training.setter
    def training(self, mode: bool) -> None:
        if context.trace is not None:
            context.trace.modes_set.add(self)
        undoable_set(self, "_training", mode)

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    # Members

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        self._buffers = {**self._buffers, name: persistent}
        setattr(self, name, None if tensor is None else as_tensor(tensor))

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        setattr(self, name, param)

    def add_module(self, name: str, module: Module | None) -> None:
        setattr(self, name, module)

    def _members(self, kind: type[Any]) -> list[tuple[str, Any]]:
        return [(name, value) for name, value in vars(self).items() if isinstance(value, kind)]

    def _own_buffers(self) -> list[tuple[str, Tensor]]:
        return [(name, value) for name, value in self._members(Tensor) if name in self._buffers]

    def _tree(self, prefix: str) -> Iterator[tuple[str, Module]]:
        """Every module by every path to it."""
        yield prefix, self
        for name, child in self._members(Module):
            yield from child._tree(_joined(prefix, name))

    def _named(self, prefix: str, recurse: bool, members: Callable[[Module], Any]) -> Iterator[tuple[str, Any]]:
        modules = self._tree(prefix) if recurse else [(prefix, self)]
        return _once((_joined(path, name), x) for path, module in modules for name, x in members(module))

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return _once(self._members(Module))

    def named_modules(self, prefix: str = "") -> Iterator[tuple[str, Module]]:
        return _once(self._tree(prefix))

    def named_parameters(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Parameter]]:
        return self._named(prefix, recurse, lambda module: module._members(Parameter))

    def named_buffers(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Tensor]]:
        return self._named(prefix, recurse, Module._own_buffers)

    def children(self) -> Iterator[Module]:
        return (module for _, module in self.named_children())

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def get_submodule(self, target: str) -> Module:
        found = dict(self._tree("")).get(target)
        if found is None:
            raise Error(f"{type(self).__name__} has no module {quoted(target)}")
        return found

    def apply(self, fn: Callable[[Module], object]) -> Self:
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    # State

    def _state(self, prefix: str = "") -> dict[str, Tensor]:
        return {
            prefix + _joined(path, name): tensor
            for path, module in self._tree("")
            for name, tensor in [*module._members(Parameter), *module._own_buffers()]
            if module._buffers.get(name, True)
        }

    def state_dict(self, prefix: str = "") -> dict[str, Tensor]:
        """Parameters and persistent buffers, which follow later changes to the module."""
        return {name: tensor.detach() for name, tensor in self._state(prefix).items()}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Takes tensors or arrays. If any does not fit, nothing is changed."""
        own = self._state()
        missing = [name for name in own if name not in state_dict and not name.endswith("num_batches_tracked")]
        unexpected = [name for name in state_dict if name not in own]
        if strict and (missing or unexpected):
            faults = [f"lack {_some(missing)}"] * bool(missing) + [f"add {_some(unexpected)}"] * bool(unexpected)
            raise Error(f"the weights {' and '.join(faults)}; check the module's names, or pass strict=False")
        given = {name: as_tensor(np.asarray(x), own[name].dtype) for name, x in state_dict.items() if name in own}
        for name, tensor in given.items():
            if tensor.shape != own[name].shape:
                raise Error(f"the weight {quoted(name)} has shape {tensor.shape}, but must have {own[name].shape}")
        with no_grad():
            for name, tensor in given.items():
                own[name].copy_(tensor)
        return IncompatibleKeys(missing, unexpected)

    def zero_grad(self, set_to_none: bool = True) -> None:
        clear_grads(self.parameters(), set_to_none)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def to(self, *targets: Any, **options: Any) -> Self:
        """Takes a float type, or the device "cpu"."""
        for tensor in [*self.parameters(), *self.buffers()]:
            if (
                tensor.dtype.is_float
                and (dtype := zeros((), dtype=tensor.dtype).to(*targets, **options).dtype) != tensor.dtype
            ):
                require(dtype.is_float, f"a module's parameters cannot be {dtype}")
                tensor.data, tensor.grad = cast(tensor.detach(), dtype), None
        return self

    def cpu(self) -> Self:
        return self

    def double(self) -> Self:
        return self.to(DType.FLOAT64)

    def float(self) -> Self:
        return self.to(DType.FLOAT32)

    def __repr__(self) -> str:
        children = [f"({name}): {child!r}".replace("\n", "\n  ") for name, child in self._members(Module)]
        if children:
            return "\n  ".join([f"{type(self).__name__}(", *children]) + "\n)"
        settings = (f"{name}={x}" for name, x in vars(self).items() if name[0] != "_" and not isinstance(x, Tensor))
        return f"{type(self).__name__}({', '.join(settings)})"


def _once(named: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Each object under its first name."""
    seen = set()
    for name, member in named:
        if id(member) not in seen:
            seen.add(id(member))
            yield name, member


def clear_grads(tensors: Iterable[Tensor], set_to_none: bool) -> None:
    for x in tensors:
        x.grad = None if set_to_none or x.grad is None else zeros(x.shape, dtype=x.dtype)


class _Numbered(Module):
    """Members that are named by their positions, unless they came with names."""

    _kind: type[Any] = Module

    def __init__(self, members: Iterable[Any] | None = None) -> None:
        self.extend(members or ())

    def append(self, member: Any) -> Self:
        fits = isinstance(member, self._kind)
        require(fits, f"{type(self).__name__} holds {self._kind.__name__}s, not {type(member).__name__}")
        setattr(self, str(len(self)), member)
        return self

    def extend(self, members: Iterable[Any]) -> Self:
        for member in members:
            self.append(member)
        return self

    __iadd__ = extend

    def __len__(self) -> int:
        return len(self._members(self._kind))

    def __iter__(self) -> Iterator[Any]:
        return (member for _, member in self._members(self._kind))

    def __getitem__(self, index: int | slice) -> Any:
        members = self._members(self._kind)
        if not isinstance(index, slice):
            return members[index][1]
        if isinstance(self, Sequential):
            return Sequential(dict(members[index]))
        return (ModuleList if self._kind is Module else ParameterList)(member for _, member in members[index])

    def __setitem__(self, index: int, member: Any) -> None:
        setattr(self, self._members(self._kind)[index][0], member)


class ModuleList(_Numbered):
    pass


class ParameterList(_Numbered):
    _kind = Parameter


class Sequential(_Numbered):
    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self.add_module(name, module)
        else:
            self.extend(modules)

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class ModuleDict(Module):
    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] = ()) -> None:
        self.update(modules)

    def update(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]]) -> None:
        for name, module in dict(modules).items():
            self[name] = module

    def __setitem__(self, name: str, module: Module) -> None:
        require(not hasattr(type(self), name), f"a ModuleDict cannot have the key {quoted(name)}, which is a method")
        self.add_module(name, module)

    def __getitem__(self, name: str) -> Any:
        return dict(self._members(Module))[name]

    def __len__(self) -> int:
        return len(self.keys())

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def keys(self) -> KeysView[str]:
        return dict(self._members(Module)).keys()

    def values(self) -> ValuesView[Module]:
        return dict(self._members(Module)).values()

    def items(self) -> ItemsView[str, Module]:
        return dict(self._members(Module)).items()
