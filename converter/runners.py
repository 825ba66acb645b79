"""Every runtime as a runner: our interpreter, the user's own Python, and those of other formats' files."""

from collections.abc import Callable, Sequence
from pathlib import Path

from pocketgraph.converter.formats.annotations import Annotations
from pocketgraph.converter.formats.foreign import one_line
from pocketgraph.converter.formats.runner import Port, Runner
from pocketgraph.converter.targets import Format
from pocketgraph.runtime.interpreter import Interpreter
from pocketgraph.schema.errors import Error, located, quoted, require
from pocketgraph.schema.graph import Graph
from pocketgraph.schema.model import MAIN, Entry, Model
from pocketgraph.schema.types import Array, Rounding


class _GraphRunner(Runner):
    def __init__(self, runtime: str, model: Model, entry: Entry) -> None:
        self.runtime, self.annotations = runtime, Annotations.of(model)
        self.inputs = [Port.of(*item) for item in entry.inputs.items()]
        self.outputs = [Port.of(*item) for item in entry.outputs.items()]


class PocketRunner(_GraphRunner):
    def __init__(
        self, model: Model, threads: int | None = None, delegates: str | None = None, entry: str | None = None
    ) -> None:
        runtime = "pocketgraph" if delegates is None else f"pocketgraph ({delegates})"
        super().__init__(runtime, model, model.entry(entry))
        self.delegates, self._entry = delegates, entry
        self._interpreter = Interpreter(model, delegates, threads, seed=0)  # Two of ours then draw alike.

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return list(self._interpreter.run(*inputs, entry=self._entry).values())


class PythonRunner(_GraphRunner):
    """A module or function, called as it is. `entry` is its captured graph, which gives the ports."""

    def __init__(
        self, runtime: str, model: Model, entry: Entry, call: Callable[[Sequence[Array]], Sequence[Array]]
    ) -> None:
        super().__init__(runtime, model, entry)
        self._call = call

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        try:
            results = self._call(inputs)
        except Exception as error:  # The user's code can fail in any way.
            raise Error(f"{self.runtime} cannot run it: {one_line(error)}") from error
        require(len(results) == len(self.outputs), f"what {self.runtime} returns cannot be paired with the outputs")
        return results


def open_file(format: Format, path: Path, threads: int | None = None, entry: str | None = None) -> Runner:
    """A `.tflite`, `.onnx` or `.mlpackage`. `threads` is given only for timing, which takes the fastest kernels."""
    match format:
        case Format.TFLITE:
            from pocketgraph.converter.formats.tflite.runner import TfliteRunner

            return TfliteRunner(path, threads or 1, entry)
        case Format.ONNX:
            from pocketgraph.converter.formats.onnx.runner import OnnxRunner

            return OnnxRunner(path, threads or 1, exact=threads is None)
    from pocketgraph.converter.formats.coreml.runner import CoremlRunner

    with located(quoted(path)):
        return CoremlRunner(path)


def as_model(part: Graph, rounding: Rounding) -> Model:
    """Some nodes of a graph as a model that a runner takes."""
    inputs = tuple(f"input_{i}" for i in range(len(part.inputs)))
    outputs = tuple(f"output_{i}" for i in range(len(part.outputs)))
    return Model((Entry(MAIN, part, inputs, outputs),), rounding=rounding)
