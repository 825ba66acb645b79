"""Modules, which hold parameters."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from pocketgraph.converter.eager.core.context import Handle, context, no_grad, tick, undoable_set
from pocketgraph.converter.eager.core.tensor import Tensor
from pocketgraph.converter.eager.core.trace import Constants, Trace
from pocketgraph.converter.eager.functions.creation import as_tensor, cast, zeros
from pocketgraph.schema.errors import Error, listed, quoted, require
from pocketgraph.schema.types import DType


class Parameter(Tensor):
    """A tensor that a module counts among its parameters."""

    def __init__(self, data: Any = None, requires_grad: bool = True) -> None:
        self._own(as_tensor(() if data is None else data)._payload)
        self.requires_grad = requires_grad


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


class Module:
    """As in PyTorch: the parameters and modules among its attributes are its own, in the order of their assignment."""

    _training = True
    _buffers: Mapping[str, bool] = {}
    """Whether each buffer is persistent."""
    _hooks_before: tuple[Callable[..., Any], ...] = ()
    _hooks_after: tuple[Callable[..., Any], ...] = ()
    _born: int
    _revision = 0
    """Changes with any attribute but the mode, which tells `pg.jit` to capture again."""

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        module = super().__new__(cls)
        vars(module)["_born"] = tick()
        return module

    def __init__(self) -> None:
        pass

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_born", "_revision")}

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def forward(self, *arguments: Any, **options: Any) -> Any:
        raise Error(f"the module {type(self).__name__} has no forward method")

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        arguments = tuple(as_tensor(x) if isinstance(x, np.ndarray) else x for x in arguments)
        with nullcontext() if (trace := current_trace()) is None else trace.inside(self):
            for hook in self._hooks_before:
                if (changed := hook(self, arguments)) is not None:
                    arguments = changed if isinstance(changed, tuple) else (changed,)
            result = self.forward(*arguments, **options)
            for hook in self._hooks_after:
                if (changed := hook(self, arguments, result)) is not None:
                    result = changed
            return result

    def __setattr__(self, name: str, value: Any) -> None:
        old, trace = vars(self).get(name), current_trace()
        if isinstance(old, Parameter) and isinstance(value, Tensor) and not isinstance(value, Parameter):
            raise Error(f"{quoted(name)} is a parameter; assign an nn.Parameter, or use .copy_() under pg.no_grad()")
        if name == "training" or (value is old and name in vars(self)):
            object.__setattr__(self, name, value)
        elif trace is None or self._born > trace.start:
            object.__setattr__(self, name, value)
            vars(self)["_revision"] = tick()
        else:
            if isinstance(old, Tensor) and (self, name) not in trace.carried:
                trace.rebound.setdefault((self, name), old)
            else:
                trace.carried[self, name] = value
            undoable_set(self, name, value)

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self, name)
        vars(self)["_revision"] = tick()

    def register_forward_pre_hook(self, hook: Callable[..., Any]) -> Handle:
        """`hook(module, arguments)` runs before `forward`, and may return other arguments."""
        return _add_hook(self, "_hooks_before", hook)

    def register_forward_hook(self, hook: Callable[..., Any]) -> Handle:
        """`hook(module, arguments, output)` runs after `forward`, and may return another output."""
        return _add_hook(self, "_hooks_after", hook)

    # Modes

    @property
    def training(self) -> bool:
        if (trace := current_trace()) is None or self in trace.modes_set:
            return self._training and not context.evaluating
        trace.modes_read[self] = self._training
        return self._training and not trace.deploying

    @training.setter
    def training(self, mode: bool) -> None:
        if (trace := current_trace()) is not None:
            trace.modes_set[self] = mode
        undoable_set(self, "_training", mode, self._born)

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

    register_module = add_module

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return _once(members(self, Module).items())

    def named_modules(self, *, prefix: str = "") -> Iterator[tuple[str, Module]]:
        return _once(_tree(self, prefix))

    def named_parameters(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Parameter]]:
        return _named(self, prefix, recurse, lambda module: members(module, Parameter))

    def named_buffers(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Tensor]]:
        return _named(self, prefix, recurse, _own_buffers)

    def children(self) -> Iterator[Module]:
        return (module for _, module in self.named_children())

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def get_submodule(self, target: str) -> Module:
        found = dict(_tree(self, "")).get(target)
        if found is None:
            raise Error(f"{type(self).__name__} has no module {quoted(target)}")
        return found

    def apply(self, fn: Callable[[Module], object]) -> Self:
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    # State

    def state_dict(self, *, prefix: str = "") -> dict[str, Tensor]:
        """Parameters and persistent buffers, which follow later changes to the module."""
        return {name: tensor.detach() for name, tensor in persistent_tensors(self, prefix).items()}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Takes tensors or arrays. If any does not fit, nothing is changed."""
        require(
            isinstance(state_dict, Mapping), f"weights come as a dict, not {type(state_dict).__name__}; use pg.load"
        )
        own = persistent_tensors(self)
        missing = [name for name in own if name not in state_dict and not name.endswith("num_batches_tracked")]
        unexpected = [name for name in state_dict if name not in own]
        if strict and (missing or unexpected):
            faults = [f"{verb} {listed(names, 3)}" for verb, names in (("lack", missing), ("add", unexpected)) if names]
            raise Error(f"the weights {' and '.join(faults)}; check the module's names, or pass strict=False")
        given = {name: _as_weight(x, own[name].dtype) for name, x in state_dict.items() if name in own}
        for name, weight in given.items():
            if weight.shape != own[name].shape:
                raise Error(f"the weight {quoted(name)} has shape {weight.shape}, but must have {own[name].shape}")
        with no_grad():
            for name, weight in given.items():
                own[name].copy_(weight)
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
            dtype = zeros((), dtype=tensor.dtype).to(*targets, **options).dtype
            if tensor.dtype.is_float and dtype != tensor.dtype:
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
        children = [f"({name}): {child!r}".replace("\n", "\n  ") for name, child in members(self, Module).items()]
        if children:
            return "\n  ".join([f"{type(self).__name__}(", *children]) + "\n)"
        settings = (f"{name}={x}" for name, x in vars(self).items() if name[0] != "_" and not isinstance(x, Tensor))
        return f"{type(self).__name__}({', '.join(settings)})"


class ModuleTrace(Trace):
    """A trace that names nodes after modules, and notes what the captured code reads of them and sets on them."""

    def __init__(self, constants: Constants, deploying: bool) -> None:
        super().__init__(constants, deploying, tick())
        self.paths: dict[Module, str] = {}
        self.modes_read: dict[Module, bool] = {}
        self.modes_set: dict[Module, bool] = {}
        self.rebound: dict[tuple[Module, str], Tensor] = {}
        """The tensor that each attribute held before the captured code put another there."""
        self.carried: dict[tuple[Module, str], object] = {}
        """What the captured code left in attributes that held no tensor before."""

    def inside(self, module: Module) -> AbstractContextManager[None]:
        """Name new nodes by the module's path. The first module met names all those within it."""
        if module not in self.paths:
            taken = self.builder.name or ("" if not self.paths else type(module).__name__.lower())
            for path, inner in module.named_modules(prefix=taken):
                self.paths.setdefault(inner, path)
            for name, tensor in [*module.named_parameters(taken), *module.named_buffers(taken)]:
                self.constants.names.setdefault(tensor._storage, name)
        return self.builder.named(self.paths[module])


def current_trace() -> ModuleTrace | None:
    return context.trace if isinstance(context.trace, ModuleTrace) else None


def members(module: Module, kind: type[Any]) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if isinstance(value, kind)}


def _own_buffers(module: Module) -> dict[str, Tensor]:
    return {name: value for name, value in members(module, Tensor).items() if name in module._buffers}


def _tree(module: Module, prefix: str) -> Iterator[tuple[str, Module]]:
    """Every module by every path to it."""
    yield prefix, module
    for name, child in members(module, Module).items():
        yield from _tree(child, _joined(prefix, name))


def _named(
    root: Module, prefix: str, recurse: bool, own: Callable[[Module], Mapping[str, Any]]
) -> Iterator[tuple[str, Any]]:
    modules = _tree(root, prefix) if recurse else [(prefix, root)]
    return _once((_joined(path, name), x) for path, module in modules for name, x in own(module).items())


def persistent_tensors(root: Module, prefix: str = "") -> dict[str, Tensor]:
    return {
        prefix + _joined(path, name): x
        for path, module in _tree(root, "")
        for name, x in (members(module, Parameter) | _own_buffers(module)).items()
        if module._buffers.get(name, True)
    }


def _as_weight(given: Any, dtype: DType) -> Tensor:
    """It may be another framework's tensor, which must be detached before NumPy may read it."""
    return as_tensor(np.asarray(given.detach() if hasattr(given, "detach") else given), dtype)


def _add_hook(module: Module, kind: str, hook: Callable[..., Any]) -> Handle:
    setattr(module, kind, (*getattr(module, kind), hook))
    return Handle(lambda: setattr(module, kind, tuple(other for other in getattr(module, kind) if other is not hook)))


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
