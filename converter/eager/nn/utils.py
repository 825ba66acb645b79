"""Gradient clipping, as in `torch.nn.utils`."""

from __future__ import annotations

from collections.abc import Iterable

from pocketgraph.converter.eager.core.context import no_grad
from pocketgraph.converter.eager.core.tensor import Tensor
from pocketgraph.converter.eager.functions.creation import tensor
from pocketgraph.converter.eager.functions.movement import stack

__all__ = ["clip_grad_norm_", "clip_grad_value_"]


def _grads(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [x.grad for x in ([parameters] if isinstance(parameters, Tensor) else parameters) if x.grad is not None]


def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0) -> Tensor:
    """Scale the gradients so that their joint norm is at most `max_norm`. Returns the norm that they had."""
    grads = _grads(parameters)
    with no_grad():
        total = stack([grad.norm(norm_type) for grad in grads] or [tensor(0.0)]).norm(norm_type)
        factor = (max_norm / (total + 1e-6)).clamp_max(1)
        for grad in grads:
            grad.mul_(factor)
    return total


def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    with no_grad():
        for grad in _grads(parameters):
            grad.clamp_(-clip_value, clip_value)
