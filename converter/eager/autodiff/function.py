"""Custom ops: a forward computation with a gradient of the user's own."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from pocketgraph.converter.eager.autodiff.gradients import unbroadcast
from pocketgraph.converter.eager.core.context import context, no_grad
from pocketgraph.converter.eager.core.tensor import Edge, Gradients, Saved, Step, Tensor, restored, type_of, wrap
from pocketgraph.converter.eager.functions.creation import as_tensor, zeros
from pocketgraph.schema.errors import Error, located, require
from pocketgraph.schema.types import TensorType


class FunctionContext:
    """The `ctx` that carries tensors, and any attribute set on it, from `forward` to `backward`."""

    def __init__(self, name: str, arguments: Sequence[Any]) -> None:
        self.needs_input_grad = tuple(isinstance(x, Tensor) and x.requires_grad for x in arguments)
        self._name = name
        self._to_save: Sequence[Tensor | None] = ()
        self._saved: list[tuple[Saved, Edge | None] | None] = []
        self._constant: Sequence[Tensor] = ()

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        fits = all(x is None or isinstance(x, Tensor) for x in tensors)
        require(fits, f"save_for_backward in {self._name} takes tensors; set anything else as an attribute of ctx")
        self._to_save = tensors

    def mark_non_differentiable(self, *outputs: Tensor) -> None:
        self._constant = outputs

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return tuple(None if each is None else restored(*each, self._name) for each in self._saved)


class Function:
    """Subclasses give the static methods `forward(ctx, *inputs)` and `backward(ctx, *grads)`, and are run by `apply`.

    If there is a `setup_context(ctx, inputs, output)`, `forward` takes no `ctx`. Capture keeps the ops of `forward`.
    """

    @staticmethod
    def forward(*arguments: Any) -> Any:
        raise Error("a subclass of pg.Function needs a static method forward")

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise Error(f"{ctx._name} has no static method backward, so no gradient can pass it")

    def __call__(self, *arguments: Any) -> Any:
        raise Error(f"a custom op is not made and called; use {type(self).__name__}.apply(...)")

    @classmethod
    def apply(cls, *arguments: Any) -> Any:
        ctx, positions = FunctionContext(cls.__name__, arguments), _tensor_positions(arguments)
        with no_grad(), _naming(cls):
            if setup := getattr(cls, "setup_context", None):
                setup(ctx, arguments, result := cls.forward(*arguments))
            else:
                result = cls.forward(ctx, *arguments)
        results = result if isinstance(result, tuple) else (result,)
        results = tuple(as_tensor(y) if isinstance(y, np.ndarray) else y for y in results)
        # They are new tensors, as `forward` may return one of its inputs.
        outputs = [wrap(y._payload) if isinstance(y, Tensor) else y for y in results]
        if context.grad_enabled and any(ctx.needs_input_grad):
            places, inputs = _tensor_positions(outputs), [arguments[i] for i in positions]
            input_types = {i: type_of(arguments[i]._payload) for i in positions}
            output_types, count = {i: type_of(outputs[i]._payload) for i in places}, len(outputs)

            def pullback(grads: Gradients) -> Gradients:
                given: list[Tensor | None] = [None] * count
                for (i, type), grad in zip(output_types.items(), grads, strict=True):
                    given[i] = zeros(type.shape, dtype=type.dtype) if grad is None else grad.clone()
                with _naming(cls):
                    return _checked(ctx, cls.backward(ctx, *given), input_types)

            Step(cls.__name__, inputs, pullback).produce([outputs[i] for i in places])
            for i in places:
                if any(results[i] is y for y in ctx._constant):
                    outputs[i]._edge = None
            edges = {id(x): x._edge for x in inputs}
            edges = {id(results[i]): outputs[i]._edge for i in places} | edges
            ctx._saved = [None if x is None else (x._saved(), edges.get(id(x), x._edge)) for x in ctx._to_save]
            ctx._to_save = ctx._constant = ()
        return tuple(outputs) if isinstance(result, tuple) else outputs[0]


def _tensor_positions(items: Sequence[Any]) -> list[int]:
    return [i for i, item in enumerate(items) if isinstance(item, Tensor)]


def _naming(function: type[Function]) -> Any:
    """Under capture, an error inside says which custom op is in the way."""
    place = f"the custom op {function.__name__} converts only if it is written in pocketgraph's functions"
    return nullcontext() if context.trace is None else located(place)


def _checked(ctx: FunctionContext, returned: Any, types: dict[int, TensorType]) -> Gradients:
    """What a `backward` returned, as one gradient for each tensor among the inputs."""
    grads, count = returned if isinstance(returned, tuple | list) else (returned,), len(ctx.needs_input_grad)
    if len(grads) < count or any(grad is not None for grad in grads[count:]):
        raise Error(f"{ctx._name}.backward returns {len(grads)} gradients; return one, or None, for each of {count}")
    fitted: list[Tensor | None] = []
    for i, type in types.items():
        if grads[i] is None or not ctx.needs_input_grad[i]:
            fitted.append(None)
            continue
        grad = as_tensor(grads[i], type.dtype)
        pairs = zip(type.shape[::-1], grad._shape[::-1], strict=False)
        if grad.ndim < type.rank or any(size not in (1, wide) for size, wide in pairs):
            raise Error(f"{ctx._name}.backward returns shape {grad.shape} for input {i}, of shape {type.shape}")
        fitted.append(unbroadcast(grad, type.shape))
    return fitted
