"""The graph that grows while a function is captured."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from pocketgraph.converter.eager.core.user_code import escaped, user_error
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.graph import Node, Value, constant
from pocketgraph.schema.ops import Op
from pocketgraph.schema.types import Array, Quantization, TensorType


class Constants:
    """One constant for each array, however often and by whichever entry point it is read."""

    def __init__(self) -> None:
        self.names: dict[Hashable, str] = {}
        """By the storage of the tensor that holds the array."""
        self._found: dict[object, tuple[Array, Value]] = {}  # The array is held so that its address is not reused.

    def of(self, array: Array, storage: Hashable) -> Value:
        key = array.tobytes() if array.size == 1 else (array.ctypes.data, array.strides), array.shape, array.dtype
        if key not in self._found:
            self._found[key] = array, constant(array, name=self.names.get(storage, ""))
        return self._found[key][1]


class Trace:
    """It lies below the tensor, which adds to it. `nn.module.ModuleTrace` also notes what modules do."""

    def __init__(self, constants: Constants, deploying: bool, start: int) -> None:
        self.start = start
        """On the clock that dates storages and modules."""
        self.builder = Builder()
        self.constants = constants
        self.deploying = deploying
        """Whether modules count as in eval mode, unless the captured code sets their mode itself."""
        self.graded: dict[Any, None] = {}
        """The leaves whose `grad` the captured code set."""
        self.grads_read: dict[Any, Any] = {}
        """The gradients from before that it looked at, by leaf."""
        self.stores_gradient = False
        """Whether the captured code put something that requires a gradient in a tensor from before it."""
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
            raise user_error(
                f"these random numbers, as in dropout, cannot be drawn in {place}; "
                "call .eval() on the model, or pass them as an input"
            )
        value = self.input(Value("random", TensorType.of(sample(np.random.default_rng(0)))))
        self.draws[value] = sample
        return value

    def counting_builder(self) -> Builder:
        """For nodes that give a size which depends on data."""
        if not self.deploying or self._depth:
            place = "pg.cond or pg.while_loop" if self.deploying else "pg.jit"
            raise user_error(f"a size cannot depend on data inside {place}; select outside it, or use pg.where")
        return self.builder

    def value(self, payload: Array | Value, storage: Hashable) -> Value:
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
