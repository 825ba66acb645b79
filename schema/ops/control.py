"""Control flow. Subgraphs are closed, so whatever they read from outside is among the node's inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

from pocketgraph.schema import limits
from pocketgraph.schema.errors import Error
from pocketgraph.schema.graph import Graph, Value
from pocketgraph.schema.op import Op
from pocketgraph.schema.ops.base import same_shape
from pocketgraph.schema.types import Array, DType, TensorType

RunGraph: TypeAlias = Callable[[Graph, Sequence[Array]], Sequence[Array]]
"""Runs a subgraph. What it returns must stay valid through later runs."""


def _check_same(what: str, expected: Sequence[TensorType], found: Sequence[Value]) -> None:
    if len(expected) != len(found) or not all(
        (a.dtype, a.quantization) == (b.dtype, b.quantization) and same_shape(a.shape, b.shape)
        for a, b in zip(expected, found, strict=True)
    ):
        given, wanted = ", ".join(str(value.type) for value in found), ", ".join(map(str, expected))
        raise Error(f"{what} are ({given}), but must be ({wanted})")


def _check_predicate(types: Sequence[TensorType]) -> None:
    if len(types) != 1 or types[0].dtype is not DType.BOOL or any(size != 1 for size in types[0].shape):
        raise Error(f"its condition must be one bool, not ({', '.join(map(str, types))})")


@dataclass(frozen=True)
class ControlFlow(Op, abstract=True):
    sees_storage = True

    @property
    def told_by_name(self) -> tuple[str, ...]:
        return tuple(vars(self))  # A graph's text shows them below the node.

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return tuple(vars(self).values())

    def map_subgraphs(self, transform: Callable[[Graph], Graph]) -> Self:
        return replace(self, **{name: transform(graph) for name, graph in vars(self).items()})

    def execute(self, run: RunGraph, inputs: Sequence[Array]) -> Sequence[Array]:
        """Takes the place of `compute`, as the caller chooses how subgraphs run."""
        raise NotImplementedError


@dataclass(frozen=True)
class If(ControlFlow):
    """Both branches take all the operands, and give outputs of the same types."""

    then: Graph
    otherwise: Graph

    def infer(self, predicate: TensorType, *operands: TensorType) -> tuple[TensorType, ...]:
        _check_predicate([predicate])
        for branch in self.subgraphs:
            _check_same("a branch's inputs", operands, branch.inputs)
        types = tuple(value.type for value in self.then.outputs)
        _check_same("the second branch's outputs", types, self.otherwise.outputs)
        return types

    def execute(self, run: RunGraph, inputs: Sequence[Array]) -> Sequence[Array]:
        return run(self.then if inputs[0].item() else self.otherwise, inputs[1:])


@dataclass(frozen=True)
class While(ControlFlow):
    """`while condition(*carried): carried = body(*carried)`. The carried tensors keep their types."""

    condition: Graph
    body: Graph

    def infer(self, *carried: TensorType) -> tuple[TensorType, ...]:
        _check_same("the condition's inputs", carried, self.condition.inputs)
        _check_predicate([value.type for value in self.condition.outputs])
        _check_same("the body's inputs", carried, self.body.inputs)
        _check_same("the body's outputs", carried, self.body.outputs)
        return carried

    def execute(self, run: RunGraph, inputs: Sequence[Array]) -> Sequence[Array]:
        trips, most = 0, limits.LOOP_TRIPS.value
        while run(self.condition, inputs)[0].item():
            if (trips := trips + 1) > most:
                limits.LOOP_TRIPS.check(trips, "the loop")
            inputs = run(self.body, inputs)
        return inputs
