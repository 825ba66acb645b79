"""Differentiation: sweeps over the recorded steps, backward for gradients and forward for tangents.

A sweep applies ordinary ops. So it is recorded in its turn where a higher derivative is wanted, and under capture it
adds the gradient's nodes to the graph.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from pocketgraph.converter.eager.autodiff import gradients
from pocketgraph.converter.eager.autodiff.gradients import Patch
from pocketgraph.converter.eager.core.context import context, enable_grad, tick
from pocketgraph.converter.eager.core.tensor import Edge, Gradients, Step, Tensor, alias, apply, type_of, wrap
from pocketgraph.converter.eager.functions.creation import zeros
from pocketgraph.converter.eager.functions.movement import broadcast
from pocketgraph.schema import ops
from pocketgraph.schema.errors import Error, require
from pocketgraph.schema.types import TensorType


def history(outputs: Iterable[Tensor], since: int = 0) -> list[Step]:
    """The steps later than `since` that led to `outputs`, in the order in which they ran. Leaves are not among them."""
    found: set[Step] = set()
    waiting = [y._gradient_edge for y in outputs]
    while waiting:
        if (edge := waiting.pop()) and (step := edge[0]).serial > since and step.edges and step not in found:
            found.add(step)
            waiting += step.edges
    return sorted(found, key=lambda step: step.serial)


def sources(outputs: Sequence[Tensor], since: int = 0) -> list[Edge]:
    """Where gradients leave the steps later than `since`: at leaves, and at earlier steps."""
    steps = history(outputs, since)
    inside = set(steps)
    edges = [*(y._gradient_edge for y in outputs), *(edge for step in steps for edge in step.edges)]
    return [edge for edge in dict.fromkeys(edges) if edge and edge[0] not in inside]


def pull(
    outputs: Sequence[Tensor], grads: Gradients, targets: Sequence[Edge | None], since: int = 0, keep: bool = False
) -> list[Tensor | None]:
    """Reverse mode: the gradient at each of `targets`, given those of `outputs`. `keep` spares the steps."""
    steps, wanted, leading = history(outputs, since), set(filter(None, targets)), set()
    for step in steps:
        if any(edge and (edge in wanted or edge[0] in leading) for edge in step.edges):
            leading.add(step)
    pending: dict[Edge | None, list[Tensor | Patch]] = {}
    for y, grad in zip(outputs, grads, strict=True):
        if grad is not None and y._edge:
            pending.setdefault(y._edge, []).append(grad)
    while steps:
        if (step := steps.pop()) not in leading:
            continue
        _check_kept(step)
        arrived = [_collect(pending, (step, i), wanted) for i in range(len(step.outputs))]
        if any(grad is not None for grad in arrived):
            needed = [bool(edge and (edge in wanted or edge[0] in leading)) for edge in step.edges]
            for edge, is_needed, part in zip(step.edges, needed, _backward(step, arrived, needed), strict=True):
                if is_needed and part is not None:
                    pending.setdefault(edge, []).append(part)
        if not keep:
            step.release()
    return [gradients.summed(pending[edge]) if edge in pending else None for edge in targets]


def _check_kept(step: Step) -> None:
    if not step.outputs:
        raise Error(
            f"the graph through {step.name()} was freed by an earlier backward pass; "
            "give that pass retain_graph=True, or .detach() what is carried from one step to the next"
        )


def _collect(pending: dict[Edge | None, list[Tensor | Patch]], edge: Edge, wanted: Collection[Edge]) -> Tensor | None:
    if edge not in pending:
        return None
    grad = hooked(edge, gradients.summed(pending.pop(edge)))
    if edge in wanted:
        pending[edge] = [grad]
    return grad


def hooked(edge: Edge, grad: Tensor) -> Tensor:
    for index, hook in edge[0].hooks:
        if index == edge[1]:
            grad = grad.clone()  # Other edges may hold the same tensor, and the hook may change it in place.
            changed = hook(grad)
            grad = grad if changed is None else changed
    return grad


def _backward(step: Step, grads: Gradients, needed: Sequence[bool]) -> Sequence[Tensor | Patch | None]:
    if step.pullback is not None:
        return step.pullback(grads)
    op, g = step.op, grads[0]
    assert op is not None
    if (rule := gradients.RULES.get(type(op))) is None:
        return _through_decomposition(op, step, grads, needed)
    assert g is not None
    g = gradients.through_clamp(op.clamp, step, g)
    parts = (rule(op, step, g, i) if is_needed else None for i, is_needed in enumerate(needed))
    return [gradients.unbroadcast(x, step.input_shape(i)) if isinstance(x, Tensor) else x for i, x in enumerate(parts)]


@dataclass(frozen=True)
class _Operand:
    """A tensor as `Op.decompose` takes it."""

    tensor: Tensor

    @property
    def type(self) -> TensorType:
        return type_of(self.tensor._payload)


class _Emitter:
    def __call__(self, op: ops.Op, /, *inputs: _Operand) -> _Operand:
        return _Operand(apply(op, *(x.tensor for x in inputs)))

    def constant(self, elements: ArrayLike, /) -> _Operand:
        return _Operand(wrap(np.asarray(elements)))


def _through_decomposition(op: ops.Op, step: Step, grads: Gradients, needed: Sequence[bool]) -> Gradients:
    """Run the op again as simpler ones. So the fused op stays in a captured graph, and its parts are not kept."""
    with enable_grad():
        inputs = [alias(step.input(i)) if is_needed else step.input(i) for i, is_needed in enumerate(needed)]
        since, parts = tick(), op.decompose(_Emitter(), *map(_Operand, inputs))
    require(parts is not None, f"{op.name} has no gradient")
    outputs = [part.tensor for part in (parts if isinstance(parts, tuple) else [parts])]
    targets = [x._edge if is_needed else None for x, is_needed in zip(inputs, needed, strict=True)]
    return pull(outputs, grads, targets, since, keep=context.grad_enabled)


def push(outputs: Sequence[Tensor], tangents: dict[Edge | None, Tensor], since: int) -> list[Tensor | None]:
    """Forward mode: the tangent of each output, given those of some tensors made before `since`."""
    for step in history(outputs, since):
        given = [tangents.get(edge) for edge in step.edges]
        if any(tangent is not None for tangent in given):
            _check_kept(step)
            tangents |= {(step, i): tangent for i, tangent in enumerate(_forward(step, given)) if tangent is not None}
    return [tangents.get(y._edge) for y in outputs]


def _forward(step: Step, tangents: Gradients) -> Gradients:
    op, moving = step.op, [(i, tangent) for i, tangent in enumerate(tangents) if tangent is not None]
    if op is None or step.pullback is not None:
        return _transposed(step, tangents)
    if op.linear:
        types = [type_of(payload) for payload, _, _ in step.inputs]
        still = [zeros(t.shape, dtype=t.dtype) if t.dtype.is_float else step.input(i) for i, t in enumerate(types)]
        return [apply(op, *(x if tangent is None else tangent for x, tangent in zip(still, tangents, strict=True)))]
    if op.elementwise and type(op) in gradients.RULES:  # A diagonal Jacobian is its own transpose.
        parts = [gradients.RULES[type(op)](op, step, tangent, i) for i, tangent in moving]
    elif isinstance(op, ops.Weighted | ops.Matmul):  # Linear in each of its first two inputs. The third is a bias.
        plain = op if isinstance(op, ops.Matmul) else op.changed(clamp=ops.UNBOUNDED)
        parts = [t if i == 2 else apply(plain, *(t if j == i else step.input(j) for j in range(2))) for i, t in moving]
    else:
        return _transposed(step, tangents)
    total = broadcast(gradients.summed(parts), step.outputs[0][0].shape)
    return [gradients.through_clamp(op.clamp, step, total)]


def _transposed(step: Step, tangents: Gradients) -> Gradients:
    """A step's backward rule is linear in the gradient, so the gradient of that rule is the step's forward rule."""
    with enable_grad():
        types = [type_of(payload) for payload, _, _ in step.outputs]
        probes = [alias(zeros(t.shape, dtype=t.dtype)) if t.dtype.is_float else None for t in types]
        since, parts = tick(), _backward(step, probes, [tangent is not None for tangent in tangents])
        pairs = [
            (gradients.summed([x]), t) for x, t in zip(parts, tangents, strict=True) if not (x is None or t is None)
        ]
    if not all(x.requires_grad for x, _ in pairs):
        raise Error(
            f"forward mode cannot pass {step.name()}, as its backward is not written in pocketgraph's functions"
        )
    targets = [None if probe is None else probe._edge for probe in probes]
    return pull([x for x, _ in pairs], [t for _, t in pairs], targets, since, keep=True)
