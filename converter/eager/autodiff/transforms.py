"""Derivatives as functions of functions. They nest, in any order, for higher derivatives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from pocketgraph.converter.eager.autodiff.sweeps import pull, push, sources
from pocketgraph.converter.eager.core import trees
from pocketgraph.converter.eager.core.context import context, enable_grad, setting, tick
from pocketgraph.converter.eager.core.tensor import Gradients, Tensor, alias, snapshot
from pocketgraph.converter.eager.functions.creation import as_tensor, ones_like, zeros_like
from pocketgraph.schema.errors import Error, require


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
