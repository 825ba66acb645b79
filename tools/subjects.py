"""A model of any kind, ready to run in its own runtime, for `compare` and `bench`."""

from __future__ import annotations

import tempfile
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pocketgraph.converter import naming, passes, settings, sources, targets
from pocketgraph.converter.check import Precision
from pocketgraph.converter.formats.runner import Runner
from pocketgraph.converter.runners import PocketRunner, PythonRunner
from pocketgraph.converter.sources import Location
from pocketgraph.converter.targets import Format
from pocketgraph.schema import dims
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.errors import Error, located, quoted
from pocketgraph.schema.model import Entry, InputShapes, Model
from pocketgraph.schema.types import DType, Quantization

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
        quantized = any(port.scale is not None for port in (*self.runner.inputs, *self.runner.outputs))
        return Precision.QUANTIZED if quantized else self.runner.precision

    @property
    def entry(self) -> Entry:
        """Something to shape samples by."""
        if self.model is not None:
            return self.model.entry()
        b = Builder()
        for i, port in enumerate(self.runner.inputs):
            shape = [dims.symbol(f"size{i}_{axis}") if size is None else size for axis, size in enumerate(port.shape)]
            dtype = DType.of(port.dtype)
            b.input(
                port.name,
                shape,
                dtype,
                None if port.scale is None else Quantization(dtype, port.scale, port.zero_point),
            )
        return Model.of(b.graph()).entry()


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
    if suffix in (".py", ".pt2"):
        source = (
            sources.exported_program(location.path) if suffix == ".pt2" else sources.open_source(location, None, shapes)
        )
        model = source.model
        runner = PocketRunner(model) if source.call is None else PythonRunner(source.framework, model, source.call)
        return Subject(name, runner, lambda: _optimized(model))
    format = next(format for format in Format if format.suffix == suffix)

    def read_graph() -> Model:
        if format is Format.COREML:
            raise Error("Core ML packages cannot be imported")
        return _optimized(sources.open_source(location).model)

    return Subject(name, _file_runner(format, location.path, threads), read_graph, _LAYER_RUNNERS.get(format))


def of_model(name: str, model: Model, threads: int | None = None, delegates: str | None = None) -> Subject:
    def runner_for(part: Model) -> Runner:
        return PocketRunner(part, threads, delegates)

    return Subject(name, runner_for(model), lambda: model, runner_for)


def exported(model: Model, format: Format) -> Subject:
    """`model` as another runtime runs our export of it."""
    with located(f"--with {format}"):
        runner = _export_runner(model, format)
    return Subject(f"export to {format}", runner, lambda: model, _LAYER_RUNNERS.get(format))


def _optimized(model: Model) -> Model:
    return naming.with_unique_names(passes.optimize(model))


def _export_runner(model: Model, format: Format) -> Runner:
    folder = tempfile.TemporaryDirectory(prefix="pocketgraph-")
    path = Path(folder.name) / f"model{format.suffix}"
    targets.write(model, format, path)
    runner = _file_runner(format, path, None)
    weakref.finalize(runner, folder.cleanup)  # Some runtimes read the file as they go.
    return runner


def _file_runner(format: Format, path: Path, threads: int | None) -> Runner:
    """`threads` is given only for timing, which takes the runtime's fastest kernels."""
    if format is Format.TFLITE:
        from pocketgraph.converter.formats.tflite.runner import TfliteRunner

        return TfliteRunner(path, threads or 1)
    if format is Format.ONNX:
        from pocketgraph.converter.formats.onnx.runner import OnnxRunner

        return OnnxRunner(path, threads or 1, exact=threads is None)
    from pocketgraph.converter.formats.coreml.runner import CoremlRunner

    with located(quoted(path)):
        return CoremlRunner(path)


_LAYER_RUNNERS: dict[Format, Callable[[Model], Runner]] = {
    Format.TFLITE: lambda part: _export_runner(part, Format.TFLITE),
    Format.ONNX: lambda part: _export_runner(part, Format.ONNX),
}
