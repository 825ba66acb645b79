"""Our own interpreter, and the user's own Python, as runners."""

from collections.abc import Callable, Mapping, Sequence

from pocketgraph.converter.formats.annotations import Annotations
from pocketgraph.converter.formats.runner import Port, Runner
from pocketgraph.runtime.interpreter import Interpreter
from pocketgraph.schema.errors import Error
from pocketgraph.schema.graph import Value
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import Array


def _ports(values: Mapping[str, Value]) -> list[Port]:
    ports = []
    for name, value in values.items():
        shape, found = tuple(size if isinstance(size, int) else None for size in value.shape), value.quantization
        scaling = (float(found.scale), found.zero_point) if found is not None and found.per_tensor else ()
        ports.append(Port(name, shape, value.dtype.numpy, *scaling))
    return ports


class PocketRunner(Runner):
    def __init__(self, model: Model, threads: int | None = None, delegates: str | None = None) -> None:
        self.runtime = "pocketgraph" if delegates is None else f"pocketgraph ({delegates})"
        self.inputs, self.outputs = _ports(model.entry().inputs), _ports(model.entry().outputs)
        self.annotations, self.interpreter = Annotations.of(model), Interpreter(model, delegates, threads)

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return list(self.interpreter.run(*inputs).values())


class PythonRunner(Runner):
    """A module or function, called as it is. `model` is its captured graph, which gives the ports."""

    def __init__(self, runtime: str, model: Model, call: Callable[[Sequence[Array]], Sequence[Array]]) -> None:
        self.runtime, self.annotations, self._call = runtime, Annotations.of(model), call
        self.inputs, self.outputs = _ports(model.entry().inputs), _ports(model.entry().outputs)

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        try:
            return self._call(inputs)
        except (RuntimeError, AssertionError, IndexError) as error:
            raise Error(f"{self.runtime} cannot run it: {error}") from error
