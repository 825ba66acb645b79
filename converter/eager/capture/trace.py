"""The graph that grows while a function is captured."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from pocketgraph.converter.eager.core.context import Payload, Storage, tick, user_line
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.errors import Error
from pocketgraph.schema.graph import Node, Value, constant
from pocketgraph.schema.ops import Op
from pocketgraph.schema.types import Array, Quantization, TensorType

if TYPE_CHECKING:
    from pocketgraph.converter.eager.core.tensor import Leaf, Tensor
    from pocketgraph.converter.eager.nn.module import Module


class Constants:
    """One constant for each array, however often and by whichever entry point it is read."""

    def __init__(self) -> None:
        self.names: dict[Storage, str] = {}
        self._found: dict[object, tuple[Array, Value]] = {}  # The array is held so that its address is not reused.

    def of(self, array: Array, storage: Storage) -> Value:
        key = array.tobytes() if array.size == 1 else (array.ctypes.data, array.strides), array.shape, array.dtype
        if key not in self._found:
            self._found[key] = array, constant(array, name=self.names.get(storage, ""))
        return self._found[key][1]


class Trace:
    def __init__(self, constants: Constants, deploying: bool) -> None:
        self.start = tick()
        self.builder = Builder()
        self.constants = constants
        self.deploying = deploying
        """Whether modules count as in eval mode, unless the captured code sets their mode itself."""
        self.paths: dict[Module, str] = {}
        self.modes_read: dict[Module, bool] = {}
        self.modes_set: dict[Module, bool] = {}
        self.rebound: dict[tuple[Module, str], Tensor] = {}
        """The tensor that each attribute held before the captured code put another there."""
        self.graded: dict[Leaf, None] = {}
        """The leaves whose `grad` the captured code set."""
        self.grads_read: dict[Leaf, Tensor | None] = {}
        """The gradients from before that it looked at."""
        self.stores_gradient = False
        """Whether the captured code put something that requires a gradient in a tensor from before it."""
        self.carried: dict[tuple[Module, str], object] = {}
        """What the captured code left in attributes that held no tensor before."""
        self.draws: dict[Value, Callable[[np.random.Generator], Array]] = {}
        """The inputs that stand for random tensors, in the order of their drawing."""
        self.guards: list[Callable[[], bool]] = []
        """To call before the graph is used again: each says whether the Python values that it relied on still hold."""
        self._inputs: set[Value] = set()
        self._depth = 0

    def input(self, value: Value) -> Value:
        self._inputs.add(value)
        return value

    def random_input(self, sample: Callable[[np.random.Generator], Array]) -> Value:
        if self.deploying or self._depth:
            place = "a converted model" if self.deploying else "pg.cond or pg.while_loop under capture"
            raise Error(
                f"{user_line()}: random numbers, as in dropout, cannot be drawn in {place}; "
                "call .eval() on the model, or pass them as an input"
            )
        value = self.input(Value("random", TensorType.of(sample(np.random.default_rng(0)))))
        self.draws[value] = sample
        return value

    def value(self, payload: Payload, storage: Storage) -> Value:
        if not isinstance(payload, Value):
            return self.constants.of(payload, storage)
        if not (payload in self.builder.producers or payload in self._inputs):
            raise escaped()
        return payload

    def emit(
        self, op: Op, inputs: Sequence[Value], quantizations: Sequence[Quantization | None] = ()
    ) -> tuple[Value, ...]:
        return self.builder.apply(op, inputs, quantizations)

    @contextmanager
    def inside(self, module: Module) -> Iterator[None]:
        """Name new nodes by the module's path. The first module met names all those within it."""
        if module not in self.paths:
            taken = self.builder.name or ("" if not self.paths else type(module).__name__.lower())
            for path, inner in module.named_modules(prefix=taken):
                self.paths.setdefault(inner, path)
            for name, tensor in [*module.named_parameters(taken), *module.named_buffers(taken)]:
                self.constants.names.setdefault(tensor._storage, name)
        with self.builder.named(self.paths[module]):
            yield

    @contextmanager
    def branch(self, inputs: Sequence[Value]) -> Iterator[list[Node]]:
        """Collect new nodes apart, for a subgraph with `inputs` of its own. Its values cannot be read afterwards."""
        outer, nodes = self.builder.nodes, list[Node]()
        self.builder.nodes, self._depth = nodes, self._depth + 1
        self._inputs.update(inputs)
        try:
            yield nodes
        finally:
            self.builder.nodes, self._depth = outer, self._depth - 1
            self._inputs.difference_update(inputs)
            for node in nodes:
                for value in node.outputs:
                    del self.builder.producers[value]


def escaped() -> Error:
    return Error(
        f"{user_line()}: this tensor was made while a function or a branch was captured, and has no value outside it; "
        "return it, or keep state in a tensor that exists beforehand"
    )
