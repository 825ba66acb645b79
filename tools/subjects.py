"""A model of any kind, ready to run in its own runtime, for `compare` and `bench`."""

from __future__ import annotations

import itertools
import tempfile
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pocketgraph.converter import naming, passes, settings, sources, targets
from pocketgraph.converter.formats.runner import Port, Runner
from pocketgraph.converter.runners import PocketRunner, open_file
from pocketgraph.converter.sources import Location
from pocketgraph.converter.targets import Format
from pocketgraph.runtime.data.metrics import Precision
from pocketgraph.schema import dims
from pocketgraph.schema.errors import Error, located
from pocketgraph.schema.graph import Graph, Value
from pocketgraph.schema.model import Entry, InputShapes, Model
from pocketgraph.schema.types import DType, TensorType

SUFFIXES = *sources.SUFFIXES, Format.COREML.suffix


@dataclass
class Subject:
    name: str
    runner: Runner
    read_graph: Callable[[], Model]
    runner_for: Callable[[Model], Runner] | None = None
    """Runs a part of its graph in the same runtime, where that can be done."""

    def __post_init__(self) -> None:
        self.preprocessing = self.runner.annotations.preprocessing

    @cached_property
    def model(self) -> Model | None:
        """Its graph, with our passes applied. None if we cannot read it, though its own runtime can."""
        try:
            return self.read_graph()
        except Error:
            return None

    @property
    def precision(self) -> Precision:
        if self.model is not None:
            return Precision.of(self.model)
        quantized = any(port.quantization is not None for port in (*self.runner.inputs, *self.runner.outputs))
        return Precision.QUANTIZED if quantized else self.runner.precision

    @property
    def runs_our_kernels(self) -> bool:
        return isinstance(self.runner, PocketRunner) and self.runner.delegates != "reference"

    @property
    def entry(self) -> Entry:
        """Its signature, to shape samples by and to name the outputs."""
        if self.model is not None:
            return self.model.entry()

        def value(port: Port) -> Value:
            shape = (dims.symbol(f"size{next(free)}") if size is None else size for size in port.shape)
            return Value(port.name, TensorType(DType.of(port.dtype), tuple(shape), port.quantization))

        free = itertools.count()
        inputs, outputs = tuple(map(value, self.runner.inputs)), tuple(map(value, self.runner.outputs))
        return Model.of(Graph(inputs, (), outputs), tuple(value.name for value in outputs)).entry()


def open_versions(locations: Sequence[Location]) -> list[Subject]:
    """Versions of one model. A script takes the sizes that a conversion of it was given, and not only its example's."""
    files = {i: open_subject(location) for i, location in enumerate(locations) if location.suffix != ".py"}
    shapes = next(filter(None, (file.runner.annotations.source_shapes for file in files.values())), {})

    def script(location: Location) -> Subject:
        if shapes:
            with suppress(Error):  # They may be another source's.
                return open_subject(location, shapes=settings.parse_shapes(shapes))
        return open_subject(location)

    return [files.get(i) or script(location) for i, location in enumerate(locations)]


def open_subject(location: Location, threads: int | None = None, shapes: InputShapes | None = None) -> Subject:
    name, suffix = str(location.path), location.suffix
    if suffix == ".pocket":
        return of_model(name, sources.open_source(location).model, threads)
    if suffix in (".py", ".pt2") or location.repository:
        source = sources.open_source(location, None, shapes)
        return Subject(name, _own_runner(source), lambda: _optimized(source.model))
    format = next(format for format in Format if format.suffix == suffix)

    def read_graph() -> Model:
        if format is Format.COREML:
            raise Error("Core ML packages cannot be imported")
        return _optimized(sources.open_source(location).model)

    return Subject(name, open_file(format, location.path, threads), read_graph, _LAYER_RUNNERS.get(format))


def of_model(name: str, model: Model, threads: int | None = None, delegates: str | None = None) -> Subject:
    def runner_for(part: Model) -> Runner:
        return PocketRunner(part, threads, delegates)

    return Subject(name, runner_for(model), lambda: model, runner_for)


def exported(model: Model, format: Format) -> Subject:
    """`model` as another runtime runs our export of it."""
    with located(f"--with {format}"):
        runner = _export_runner(model, format)
    return Subject(f"export to {format}", runner, lambda: model, _LAYER_RUNNERS.get(format))


def _own_runner(source: sources.Source) -> Runner:
    """Code that cannot be called as it is runs as its graph, and the table says so."""
    if source.runner is not None:
        with suppress(Error):
            return source.runner(source.model.entry())
    return PocketRunner(source.model)


def _optimized(model: Model) -> Model:
    return naming.with_unique_names(passes.optimize(model))


def _export_runner(model: Model, format: Format) -> Runner:
    folder = tempfile.TemporaryDirectory(prefix="pocketgraph-")
    path = Path(folder.name) / f"model{format.suffix}"
    targets.write(model, format, path, float16=Precision.of(model) is Precision.FLOAT16)
    runner = open_file(format, path)
    weakref.finalize(runner, folder.cleanup)  # Some runtimes read the file as they go.
    return runner


_LAYER_RUNNERS: dict[Format, Callable[[Model], Runner]] = {
    Format.TFLITE: lambda part: _export_runner(part, Format.TFLITE),
    Format.ONNX: lambda part: _export_runner(part, Format.ONNX),
}
