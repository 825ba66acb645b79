"""What all optimizers share: groups of parameters with their settings, and state for each parameter."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from pocketgraph.converter.eager.core.context import context, enable_grad, no_grad
from pocketgraph.converter.eager.core.tensor import Tensor, wrap
from pocketgraph.converter.eager.functions.creation import tensor
from pocketgraph.converter.eager.nn.module import clear_grads
from pocketgraph.schema.errors import Error, require
from pocketgraph.schema.types import Array

Parameters: TypeAlias = Iterable[Tensor] | Iterable[dict[str, Any]]


class Optimizer:
    """A subclass gives its default settings to `__init__`, and writes `step` over `param_groups` and `state`."""

    def __init__(self, params: Parameters, defaults: Mapping[str, Any]) -> None:
        require(not isinstance(params, Tensor), "an optimizer takes an iterable of tensors; put this one in a list")
        self.defaults = dict(defaults)
        self.param_groups: list[dict[str, Any]] = []
        self.state: dict[Tensor, dict[str, Any]] = defaultdict(dict)
        given: list[Any] = list(params)
        require(given, "the optimizer is given no parameters; keep layers in attributes, or in an nn.ModuleList")
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        given = param_group["params"]
        params = [given] if isinstance(given, Tensor) else list(given)
        for x in params:
            require(isinstance(x, Tensor), f"an optimizer changes tensors, not {type(x).__name__}; use .parameters()")
            require(x.is_leaf, "an optimizer can change only leaf tensors; use .detach().requires_grad_()")
        require(set(params).isdisjoint(self._parameters()), "a parameter is in more than one group")
        self.param_groups.append({**self.defaults, **param_group, "params": list(dict.fromkeys(params))})

    def _parameters(self) -> list[Tensor]:
        return [x for group in self.param_groups for x in group["params"]]

    def zero_grad(self, set_to_none: bool = True) -> None:
        clear_grads(self._parameters(), set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        raise Error(f"the optimizer {type(self).__name__} has no step method")

    def state_dict(self) -> dict[str, Any]:
        """Laid out as PyTorch's: parameters are known by their numbers. `pg.save` can write it."""
        numbers = {x: i for i, x in enumerate(self._parameters())}
        return {
            "state": {numbers[x]: dict(state) for x, state in self.state.items()},
            "param_groups": [{**group, "params": [numbers[x] for x in group["params"]]} for group in self.param_groups],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        groups = state_dict["param_groups"]
        counts = [[len(group["params"]) for group in each] for each in (groups, self.param_groups)]
        require(counts[0] == counts[1], f"the saved groups have {counts[0]} parameters, but these have {counts[1]}")
        parameters = dict(zip((i for group in groups for i in group["params"]), self._parameters(), strict=True))
        state: dict[Tensor, dict[str, Any]] = defaultdict(dict)
        for number, saved in state_dict["state"].items():
            x = parameters[number]
            state[x] = {name: tensor(value) if hasattr(value, "shape") else value for name, value in saved.items()}
            shapes = {value.shape for value in state[x].values() if isinstance(value, Tensor)}
            require(shapes <= {x.shape, ()}, f"the saved state of parameter {number} is not of its shape, {x.shape}")
        self.state = state
        for group, saved in zip(self.param_groups, groups, strict=True):
            group.update(saved, params=group["params"])


class ElementwiseOptimizer(Optimizer):
    """One whose update is a formula. It is applied to bare arrays for speed, and to tensors under capture."""

    def __init__(self, params: Parameters, **defaults: Any) -> None:
        for name, value in defaults.items():
            require(np.all(np.asarray(value) >= 0), f"{name} is {value}; it cannot be negative")
        super().__init__(params, defaults)
        self._rates: dict[int, tuple[float, Tensor]] = {}

    def _update(self, x: Any, grad: Any, state: State, lr: Any, group: Mapping[str, Any]) -> Any:
        """The new value of the parameter `x`."""
        raise NotImplementedError

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with enable_grad():
            loss = None if closure is None else closure()
        traced = context.trace is not None
        with no_grad(), np.errstate(all="ignore"):
            for i, group in enumerate(self.param_groups):
                lr = self._captured_rate(i) if traced else float(group["lr"])
                for x in group["params"]:
                    if x.grad is not None:
                        operands = (x, x.grad) if traced else (x._array(), x.grad._array())
                        _store(x, self._update(*operands, State(self.state[x], x), lr, group))
        return loss

    def _captured_rate(self, index: int) -> Tensor:
        """A group's rate as a tensor that is kept up to date, so that a schedule does not make `pg.jit` start anew."""
        group, state, count = self.param_groups[index], self.state, len(self.param_groups)
        if index not in self._rates or self._rates[index][0] != group["lr"]:
            self._rates[index] = group["lr"], _lasting(np.asarray(group["lr"], np.float32))
        rate = self._rates[index][1]
        settings = {name: group[name] for name in self.defaults if name != "lr"}

        def follow() -> bool:
            if rate.numpy() != np.float32(group["lr"]):
                rate.fill_(group["lr"])
                self._rates[index] = group["lr"], rate
            same = self.state is state and len(self.param_groups) == count
            return same and all(group[name] == value for name, value in settings.items())

        assert context.trace is not None
        context.trace.guards.append(follow)
        return rate


class State:
    """One parameter's state as a formula sees it: arrays, or under capture tensors. All of it starts from zero."""

    def __init__(self, held: dict[str, Any], parameter: Tensor) -> None:
        self._held, self._parameter = held, parameter

    def __getitem__(self, name: str) -> Any:
        if self._held.get(name) is None:
            self._held[name] = _lasting(np.zeros(self._parameter.shape, self._parameter.dtype.numpy))
        return self._held[name]._array() if context.trace is None else self._held[name]

    def __setitem__(self, name: str, value: Any) -> None:
        _store(self._held[name], value)

    def count_step(self) -> Any:
        """The number of this step, from 1."""
        if "step" not in self._held:
            self._held["step"] = _lasting(np.zeros((), np.float32))
        self["step"] += 1
        return float(self["step"]) if context.trace is None else self["step"]


def _lasting(array: Array) -> Tensor:
    """A tensor that counts as made before any capture, so that changing it makes it a state of the graph."""
    x = wrap(array)
    x._storage.born = 0
    return x


def _store(target: Tensor, value: Any) -> None:
    if isinstance(value, Tensor) or target._base is not None:
        target.copy_(value)
    else:
        target._storage.write(np.asarray(value, target.dtype.numpy))
