"""Gradients by running code again, in place of keeping what it computed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pocketgraph.converter.eager.autodiff.sweeps import pull, sources
from pocketgraph.converter.eager.core import trees
from pocketgraph.converter.eager.core.context import Payload, Storage, context, enable_grad, tick, watching
from pocketgraph.converter.eager.core.tensor import Edge, Gradients, Step, Tensor, wrap
from pocketgraph.converter.eager.functions.randomness import generator
from pocketgraph.schema.errors import Error, require


@dataclass(frozen=True)
class Rerun:
    """A call, with all that it takes to repeat it exactly."""

    title: str
    call: Callable[[], Any]
    versions: Mapping[Storage, int]
    """Of the tensors that it read and left alone."""
    before: Mapping[Storage, Payload]
    """The contents that it found in the tensors that it changed, such as running statistics."""
    random_state: Mapping[str, Any]
    same_code: Callable[[], bool] = lambda: True
    """Whether the modules and variables that it uses are as they were."""

    def attach(self, outputs: Sequence[Tensor], edges: Sequence[Edge]) -> None:
        """Make `outputs`, the call's tensors in order, come from one step that leads to `edges`."""
        step = Step(self.title, pullback=lambda grads: self._pull(grads, edges))
        step.edges = edges
        step.produce(outputs)

    def _pull(self, grads: Gradients, edges: Sequence[Edge]) -> Gradients:
        if any(storage.version != version for storage, version in self.versions.items()):
            raise Error(
                f"a tensor that the gradient of {self.title} needs was changed in place; "
                "call backward() before changing weights or inputs"
            )
        require(self.same_code(), f"what {self.title} ran has changed since, such as a mode; call backward() first")
        random_state, generator.bit_generator.state = generator.bit_generator.state, self.random_state
        with watching() as watch:
            try:
                for storage, payload in self.before.items():
                    storage.write(payload)
                with enable_grad():
                    since, outputs = tick(), trees.tensors(self.call())
                require(len(outputs) == len(grads), f"{self.title} gives other outputs when it is run again")
                return pull(outputs, grads, edges, since, keep=context.grad_enabled)
            finally:
                watch.undo()
                generator.bit_generator.state = random_state


def checkpoint(function: Callable[..., Any], *arguments: Any, use_reentrant: bool = False, **options: Any) -> Any:
    """`function(*arguments, **options)`, without keeping what it computes on the way: `backward` runs it again.

    Dropout draws the same numbers then, and running statistics are updated only once. `use_reentrant` has no effect.
    """
    if not context.grad_enabled or context.trace is not None:
        return function(*arguments, **options)
    inputs, fill = trees.split((arguments, options))

    def call() -> Any:
        positional, named = fill(inputs)  # The caller may since have changed a list that it passed.
        return function(*positional, **named)

    random_state = generator.bit_generator.state
    with watching() as watch:
        outputs, join = trees.split(call())
    changes_input = any(x._storage in watch.written for x in inputs)
    require(not changes_input, "the function given to pg.checkpoint changes an argument in place; change a .clone()")
    versions = {storage: version for storage, version in watch.read.items() if storage not in watch.written}
    before = {storage: payload for storage, (payload, _) in watch.written.items()}
    results = [wrap(y._payload) for y in outputs]
    Rerun("checkpoint", call, versions, before, random_state).attach(results, sources(outputs, watch.start))
    return join(result if y.requires_grad else y for y, result in zip(outputs, results, strict=True))
