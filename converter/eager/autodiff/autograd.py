"""Reverse mode as users call it, as in `torch.autograd`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pocketgraph.converter.eager.autodiff.function import Function
from pocketgraph.converter.eager.autodiff.sweeps import hooked, pull, sources
from pocketgraph.converter.eager.core.context import GradMode, Handle, context
from pocketgraph.converter.eager.core.tensor import Edge, Hook, Leaf, Tensor
from pocketgraph.converter.eager.functions.creation import as_tensor, ones_like
from pocketgraph.schema.errors import Error, require

__all__ = ["Function", "grad"]


def _seed(output: Tensor, gradient: Any) -> Tensor:
    require(output.requires_grad, "this tensor depends on none that requires a gradient, or was made under no_grad()")
    if gradient is None:
        require(set(output._shape) <= {1}, f"a tensor of shape {output.shape} needs a gradient to start from; sum it")
        return ones_like(output)
    seed = as_tensor(gradient, output.dtype)
    require(seed._shape == output._shape, f"the gradient has shape {seed.shape}, but the tensor has {output.shape}")
    return seed


def backward(self: Tensor, gradient: Any = None, retain_graph: bool | None = None, create_graph: bool = False) -> None:
    """Add the gradient of this tensor to the `grad` of each leaf that it depends on."""
    seed, leaves = _seed(self, gradient), sources([self])
    with GradMode(create_graph):
        keep = create_graph if retain_graph is None else retain_graph
        for edge, found in zip(leaves, pull([self], [seed], leaves, keep=keep), strict=True):
            if found is not None and isinstance(leaf := edge[0], Leaf) and not leaf.frozen:
                _accumulate(leaf, hooked(edge, found))


def _accumulate(leaf: Leaf, part: Tensor) -> None:
    if leaf.grad is None:
        leaf.set(part.clone())
    elif context.trace is not None and leaf not in context.trace.graded:
        raise Error("a captured function adds to a gradient from before it; call zero_grad() before backward()")
    elif context.grad_enabled or context.trace is not None:
        leaf.set(leaf.grad + part)
    else:
        leaf.grad.add_(part)


def _several(tensors: Any) -> list[Any]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def grad(
    outputs: Tensor | Sequence[Tensor],
    inputs: Tensor | Sequence[Tensor],
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool = False,
) -> tuple[Tensor | None, ...]:
    """The gradient of `outputs` for each of `inputs`. No tensor's `grad` changes."""
    require(only_inputs, "only_inputs=False is not offered; use backward()")
    roots, targets = _several(outputs), [_edge(x) for x in _several(inputs)]
    given = [None] * len(roots) if grad_outputs is None else _several(grad_outputs)
    require(len(given) == len(roots), f"there are {len(roots)} outputs, but {len(given)} grad_outputs")
    with GradMode(create_graph):
        keep = create_graph if retain_graph is None else retain_graph
        found = pull(roots, list(map(_seed, roots, given)), targets, keep=keep)
        for i, each in enumerate(found):
            require(allow_unused or each is not None, f"no output depends on input {i}; pass allow_unused=True")
        return tuple(None if each is None else each.clone() for each in found)


def _edge(x: Tensor) -> Edge:
    if (edge := x._gradient_edge) is None:
        raise Error("this tensor does not require a gradient, so it will get none; call .requires_grad_() on it first")
    return edge


def register_hook(self: Tensor, hook: Hook) -> Handle:
    """Call `hook` with this tensor's gradient when that is known. If it returns a tensor, that is used instead."""
    step, index = _edge(self)
    entry = index, hook
    step.hooks = [*step.hooks, entry]
    return Handle(lambda: setattr(step, "hooks", [other for other in step.hooks if other is not entry]))


def retain_grad(self: Tensor) -> None:
    """Have `backward` fill in `grad` although this tensor is not a leaf."""
    if self._leaf is None:
        self._leaf = leaf = Leaf()
        register_hook(self, lambda found: _accumulate(leaf, found))
