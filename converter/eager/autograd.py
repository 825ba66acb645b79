"""Differentiation: sweeps over the recorded steps, backward for gradients and forward for tangents.

A sweep applies ordinary ops. So it is recorded in its turn where a higher derivative is wanted, and under capture it
adds the gradient's nodes to the graph.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pocketgraph.converter.eager import gradients, trees
from pocketgraph.converter.eager.context import context, enable_grad, setting, tick
from pocketgraph.converter.eager.core import Edge, Gradients, Leaf, Step, Tensor, alias, apply, snapshot, type_of, wrap
from pocketgraph.converter.eager.creation import as_tensor, ones_like, zeros, zeros_like
from pocketgraph.converter.eager.gradients import Patch
from pocketgraph.converter.eager.movement import broadcast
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
    grad = _hooked(edge, gradients.summed(pending.pop(edge)))
    if edge in wanted:
        pending[edge] = [grad]
    return grad


def _hooked(edge: Edge, grad: Tensor) -> Tensor:
    for index, hook in edge[0].hooks:
        if index == edge[1] and (changed := hook(grad)) is not None:
            grad = changed
    return grad


def _backward(step: Step, grads: Gradients, needed: Sequence[bool]) -> Sequence[Tensor | Patch | None]:
    if step.pullback is not None:
        return step.pullback(grads)
    op, g = step.op, grads[0]
    assert op is not None
    if (rule := gradients.RULES.get(type(op))) is None:
        return _through_decomposition(op, step, grads, needed)
    assert g is not None
    g = gradients.through_clamp(getattr(op, "clamp", ops.UNBOUNDED), step, g)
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
    if gradients.is_linear(op):
        types = [type_of(payload) for payload, _, _ in step.inputs]
        still = [zeros(t.shape, dtype=t.dtype) if t.dtype.is_float else step.input(i) for i, t in enumerate(types)]
        return [apply(op, *(x if tangent is None else tangent for x, tangent in zip(still, tangents, strict=True)))]
    if isinstance(op, gradients.ELEMENTWISE):
        parts = [gradients.RULES[type(op)](op, step, tangent, i) for i, tangent in moving]
    elif isinstance(op, gradients.BILINEAR):
        plain = op if isinstance(op, ops.Matmul) else replace(op, clamp=ops.UNBOUNDED)
        parts = [t if i == 2 else apply(plain, *(t if j == i else step.input(j) for j in range(2))) for i, t in moving]
    else:
        return _transposed(step, tangents)
    total = broadcast(gradients.summed(parts), step.outputs[0][0].shape)
    return [gradients.through_clamp(getattr(op, "clamp", ops.UNBOUNDED), step, total)]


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


def backward(self: Tensor, gradient: Any = None, retain_graph: bool | None = None, create_graph: bool = False) -> None:
    """Add the gradient of this tensor to the `grad` of each leaf that it depends on."""
    require(self.requires_grad, "this tensor depends on none that requires a gradient, or was made under pg.no_grad()")
    if gradient is None:
        require(set(self._shape) <= {1}, f"backward on a tensor of shape {self.shape} needs a gradient, or a .sum()")
    seed = ones_like(self) if gradient is None else as_tensor(gradient, self.dtype)
    require(seed._shape == self._shape, f"the gradient has shape {seed.shape}, but the tensor has {self.shape}")
    leaves = sources([self])
    with setting(grad_enabled=create_graph):
        keep = create_graph if retain_graph is None else retain_graph
        for edge, grad in zip(leaves, pull([self], [seed], leaves, keep=keep), strict=True):
            if grad is not None and isinstance(leaf := edge[0], Leaf):
                _accumulate(leaf, _hooked(edge, grad))


def _accumulate(leaf: Leaf, grad: Tensor) -> None:
    if leaf.grad is None:
        leaf.set(snapshot(grad) if context.grad_enabled else wrap(grad._payload))
        return
    if context.trace is not None and leaf not in context.trace.graded:
        raise Error("a captured function adds to a gradient from before it; call zero_grad() before backward()")
    leaf.set(leaf.grad + grad)


def register_hook(self: Tensor, hook: Callable[[Tensor], Tensor | None]) -> None:
    """Call `hook` with this tensor's gradient when that is known. If it returns a tensor, that is used instead."""
    if (edge := self._gradient_edge) is None:
        raise Error("this tensor does not require a gradient, so it will get none")
    edge[0].hooks = [*edge[0].hooks, (edge[1], hook)]


def retain_grad(self: Tensor) -> None:
    """Have `backward` fill in `grad` although this tensor is not a leaf."""
    if self._leaf is None:
        self._leaf = leaf = Leaf()
        register_hook(self, lambda grad: _accumulate(leaf, grad))


def _variables(tree: Any) -> tuple[list[Tensor], Any]:
    """Fresh stand-ins for the tensors of `tree`, so that nested derivatives are not confused."""
    leaves, rebuild = trees.flatten(tree)
    tensors = [as_tensor(float(x) if type(x) is int else x) for x in leaves]
    for x in tensors:
        require(x.dtype.is_float, f"there is no derivative with respect to {x.dtype}; make the argument float")
    variables = list(map(alias, tensors))
    return variables, rebuild(variables)


def _wanted_outside(tensors: Sequence[Tensor], variables: Sequence[Tensor], since: int) -> bool:
    """Whether an outer derivative may be taken: whether `tensors` depend on anything but the new variables."""
    own = {edge for x in variables if (edge := x._edge) and not any(edge[0].edges)}
    return context.grad_enabled and not own.issuperset(sources(tensors, since))


def _detached(tree: Any) -> Any:
    leaves, rebuild = trees.flatten(tree)
    return rebuild([x.detach() if isinstance(x, Tensor) else x for x in leaves])


def grad(function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """The function that gives the gradient of `function`'s scalar result for the arguments at `argnums`.

    An argument may be a tensor, or a list, tuple or dict of them. With `has_aux`, `function` returns a pair, and its
    second item comes back beside the gradient.
    """

    @wraps(function, updated=())
    def gradient(*arguments: Any, **options: Any) -> Any:
        given, chosen = list(arguments), [argnums] if isinstance(argnums, int) else argnums
        require(all(-len(given) <= i < len(given) for i in chosen), f"argnums is {argnums}, for {len(given)} arguments")
        variables, changed = _variables(tuple(given[i] for i in chosen))
        for i, argument in zip(chosen, changed, strict=True):
            given[i] = argument
        targets, since = [x._edge for x in variables], tick()
        originals = list(map(snapshot, variables))
        with enable_grad():
            result = function(*given, **options)
        value, auxiliary = result if has_aux else (result, None)
        if not isinstance(value, Tensor) or not set(value._shape) <= {1}:
            raise Error("pg.grad needs a function that returns a tensor of one element; sum its result")
        outer = _wanted_outside([value, *trees.tensors(auxiliary)], originals, since)
        with setting(grad_enabled=outer):
            found = pull([value], [ones_like(value)], targets, since, keep=outer)
        grads = trees.flatten(changed)[1](_or_zeros(found, originals))
        grads = grads[0] if isinstance(argnums, int) else grads
        return (grads, auxiliary if outer else _detached(auxiliary)) if has_aux else grads

    return gradient


def _or_zeros(found: Gradients, like: Sequence[Tensor]) -> list[Tensor]:
    return [zeros_like(x) if each is None else snapshot(each) for each, x in zip(found, like, strict=True)]


def jvp(function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """Forward mode: `function(*primals)`, and its derivative in the direction `tangents`."""
    require(isinstance(primals, tuple | list), "jvp takes its primals and its tangents as tuples")
    (variables, arguments), directions = _variables(tuple(primals)), trees.flatten(tangents)[0]
    require(len(directions) == len(variables), f"jvp has {len(variables)} primals, but {len(directions)} tangents")
    seeds = {x._edge: as_tensor(direction, x.dtype) for x, direction in zip(variables, directions, strict=True)}
    for x in variables:
        require(seeds[x._edge]._shape == x._shape, f"a primal has shape {x.shape}, its tangent {seeds[x._edge].shape}")
    originals, since = list(map(snapshot, variables)), tick()
    with enable_grad():
        result = function(*arguments)
    outputs, rebuild = trees.flatten(result)
    require(all(isinstance(y, Tensor) for y in outputs), "jvp needs a function that returns tensors")
    outer = _wanted_outside([*outputs, *seeds.values()], originals, since)
    with setting(grad_enabled=outer):
        return result if outer else _detached(result), rebuild(_or_zeros(push(outputs, seeds, since), outputs))
