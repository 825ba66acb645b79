"""The optimizers' formulas, with PyTorch's settings and names of state."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from pocketgraph.converter.eager.core.tensor import Tensor
from pocketgraph.converter.eager.functions.pointwise import maximum
from pocketgraph.converter.eager.optim.base import ElementwiseOptimizer, Parameters, State
from pocketgraph.schema.errors import require


def _decayed(grad: Any, x: Any, group: Mapping[str, Any]) -> Any:
    return grad + x * group["weight_decay"] if group["weight_decay"] else grad


class SGD(ElementwiseOptimizer):
    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
    ) -> None:
        require(not nesterov or (momentum and not dampening), "nesterov needs momentum, and no dampening")
        super().__init__(
            params, lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay, nesterov=nesterov
        )

    def _update(self, x: Any, grad: Any, state: State, lr: Any, group: Mapping[str, Any]) -> Any:
        grad = _decayed(grad, x, group)
        if momentum := group["momentum"]:
            # The first step is not dampened.
            push = grad * (1 - (state.count_step() > 1) * group["dampening"]) if group["dampening"] else grad
            state["momentum_buffer"] = velocity = state["momentum_buffer"] * momentum + push
            grad = grad + velocity * momentum if group["nesterov"] else velocity
        return x - grad * lr


class Adam(ElementwiseOptimizer):
    _decoupled = False
    """Whether weight decay shrinks the weight itself, rather than add to its gradient."""

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
    ) -> None:
        require(len(betas) == 2 and max(betas) < 1, f"betas is {betas}; give two numbers below 1")
        super().__init__(params, lr=lr, betas=tuple(betas), eps=eps, weight_decay=weight_decay, amsgrad=amsgrad)

    def _update(self, x: Any, grad: Any, state: State, lr: Any, group: Mapping[str, Any]) -> Any:
        (beta1, beta2), step = group["betas"], state.count_step()
        if self._decoupled:
            x = x * (1 - lr * group["weight_decay"])
        else:
            grad = _decayed(grad, x, group)
        state["exp_avg"] = mean = state["exp_avg"] * beta1 + grad * (1 - beta1)
        state["exp_avg_sq"] = power = state["exp_avg_sq"] * beta2 + grad * grad * (1 - beta2)
        if group["amsgrad"]:
            greatest = state["max_exp_avg_sq"]
            greater = maximum if isinstance(power, Tensor) else np.maximum
            state["max_exp_avg_sq"] = power = greater(greatest, power)
        return x - mean * (lr / (1 - beta1**step)) / (power**0.5 / (1 - beta2**step) ** 0.5 + group["eps"])


class AdamW(Adam):
    _decoupled = True

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad)


class RMSprop(ElementwiseOptimizer):
    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
    ) -> None:
        super().__init__(params, lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay, momentum=momentum)

    def _update(self, x: Any, grad: Any, state: State, lr: Any, group: Mapping[str, Any]) -> Any:
        grad = _decayed(grad, x, group)
        state["square_avg"] = power = state["square_avg"] * group["alpha"] + grad * grad * (1 - group["alpha"])
        change = grad / (power**0.5 + group["eps"])
        if group["momentum"]:
            state["momentum_buffer"] = change = state["momentum_buffer"] * group["momentum"] + change
        return x - change * lr


class Adagrad(ElementwiseOptimizer):
    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
    ) -> None:
        settings = {"lr_decay": lr_decay, "initial_accumulator_value": initial_accumulator_value}
        super().__init__(params, lr=lr, weight_decay=weight_decay, eps=eps, **settings)

    def _update(self, x: Any, grad: Any, state: State, lr: Any, group: Mapping[str, Any]) -> Any:
        grad, step = _decayed(grad, x, group), state.count_step()
        state["sum"] = total = state["sum"] + (step < 2) * group["initial_accumulator_value"] + grad * grad
        return x - grad / (total**0.5 + group["eps"]) * (lr / (1 + (step - 1) * group["lr_decay"]))


class Adadelta(ElementwiseOptimizer):
    def __init__(
        self, params: Parameters, lr: float = 1.0, rho: float = 0.9, eps: float = 1e-6, weight_decay: float = 0
    ) -> None:
        require(rho <= 1, f"rho is {rho}; give a number from 0 to 1")
        super().__init__(params, lr=lr, rho=rho, eps=eps, weight_decay=weight_decay)

    def _update(self, x: Any, grad: Any, state: State, lr: Any, group: Mapping[str, Any]) -> Any:
        grad, rho, eps = _decayed(grad, x, group), group["rho"], group["eps"]
        state["square_avg"] = power = state["square_avg"] * rho + grad * grad * (1 - rho)
        change = grad * (state["acc_delta"] + eps) ** 0.5 / (power + eps) ** 0.5
        state["acc_delta"] = state["acc_delta"] * rho + change * change * (1 - rho)
        return x - change * lr
