"""The optimizers' formulas, with PyTorch's settings and names of state."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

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
    ) -> None:
        require(len(betas) == 2 and max(betas) < 1, f"betas is {betas}; give two numbers below 1")
        super().__init__(params, lr=lr, betas=tuple(betas), eps=eps, weight_decay=weight_decay)

    def _update(self, x: Any, grad: Any, state: State, lr: Any, group: Mapping[str, Any]) -> Any:
        (beta1, beta2), step = group["betas"], state.count_step()
        if self._decoupled:
            x = x * (1 - lr * group["weight_decay"])
        else:
            grad = _decayed(grad, x, group)
        state["exp_avg"] = mean = state["exp_avg"] * beta1 + grad * (1 - beta1)
        state["exp_avg_sq"] = power = state["exp_avg_sq"] * beta2 + grad * grad * (1 - beta2)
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
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)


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
