"""Losses."""

from __future__ import annotations

from pocketgraph.converter.eager.core.tensor import Tensor, is_traced
from pocketgraph.converter.eager.functions.creation import as_tensor, cast
from pocketgraph.converter.eager.functions.indexing import as_indices, gather
from pocketgraph.converter.eager.functions.pointwise import where
from pocketgraph.converter.eager.nn.functional.activation import softplus
from pocketgraph.schema.errors import Error, quoted, require


def _reduced(losses: Tensor, reduction: str, count: Tensor | None = None) -> Tensor:
    require(reduction in ("none", "mean", "sum"), f'reduction is {quoted(reduction)}; give "none", "mean" or "sum"')
    if reduction == "mean":
        return losses.mean() if count is None else losses.sum() / count.sum()
    return losses.sum() if reduction == "sum" else losses


def _matching(input: Tensor, target: Tensor) -> Tensor:
    """Broadcasting here is nearly always a slip, such as (n, 1) against (n,), which would train on a wrong loss."""
    target = as_tensor(target)
    if target.ndim and target._shape != input._shape:
        raise Error(f"the input has shape {input.shape}, but the target has {target.shape}; reshape or expand one")
    return target


def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    return _reduced((input - _matching(input, target)).square(), reduction)


def l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    return _reduced(abs(input - _matching(input, target)), reduction)


def huber_loss(input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    error = abs(input - _matching(input, target))
    return _reduced(where(error < delta, error * error * 0.5, (error - 0.5 * delta) * delta), reduction)


def smooth_l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    return huber_loss(input, target, reduction, beta) / beta if beta else l1_loss(input, target, reduction=reduction)


def _class_axis(input: Tensor) -> int:
    return min(input.ndim - 1, 1)


def _by_class(weight: Tensor, input: Tensor) -> Tensor:
    return weight.view((-1,) + (1,) * (input.ndim - 2))


def _picked(input: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each sample: minus its class's entry, weighted; that weight; and whether it counts."""
    axis, target = _class_axis(input), as_indices(as_tensor(target))
    if target._shape != input._shape[:axis] + input._shape[axis + 1 :]:
        raise Error(f"scores of shape {input.shape} do not fit class numbers of shape {target.shape}")
    counted = target.ne(ignore_index)
    classes = where(counted, target, 0)
    require(is_traced(classes) or (classes.numpy() >= 0).all(), "a class number is negative")
    weights = cast(counted, input.dtype) if weight is None else where(counted, weight[classes], 0)
    return -where(counted, gather(input, axis, classes.unsqueeze(axis)).squeeze(axis), 0) * weights, weights, counted


def nll_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    losses, weights, _ = _picked(input, target, weight, ignore_index)
    return _reduced(losses, reduction, weights)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`target` holds class numbers, or probabilities in the shape of `input`."""
    axis, target = _class_axis(input), as_tensor(target)
    logs = input.log_softmax(axis)
    weighted = logs if weight is None else logs * _by_class(weight, input)
    if target.dtype.is_float:
        smoothed = _matching(input, target) * (1 - label_smoothing) + label_smoothing / input.shape[axis]
        return _reduced(-(weighted * smoothed).sum(axis), reduction)
    losses, weights, counted = _picked(logs, target, weight, ignore_index)
    if label_smoothing:
        losses = losses * (1 - label_smoothing) - where(counted, weighted.mean(axis), 0) * label_smoothing
    return _reduced(losses, reduction, weights)


def _floored_log(x: Tensor) -> Tensor:
    """PyTorch keeps these logarithms from falling below -100."""
    return where(x.eq(0), -100, where(x.eq(0), 1, x).log().clamp_min(-100))


def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    target = _matching(input, target)
    is_probability = is_traced(input) or ((input >= 0) & (input <= 1)).all()
    require(is_probability, "binary_cross_entropy takes probabilities; use binary_cross_entropy_with_logits")
    losses = (target - 1) * _floored_log(1 - input) - target * _floored_log(input)
    return _reduced(losses if weight is None else losses * weight, reduction)


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    target = _matching(input, target)
    losses = (1 - target) * softplus(input) + (target if pos_weight is None else target * pos_weight) * softplus(-input)
    return _reduced(losses if weight is None else losses * weight, reduction)


def kl_div(input: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    target = _matching(input, target)
    losses = target.exp() * (target - input) if log_target else target * (where(target.eq(0), 1, target).log() - input)
    return losses.sum() / input.shape[0] if reduction == "batchmean" else _reduced(losses, reduction)
