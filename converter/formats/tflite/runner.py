"""Runs a `.tflite` file on LiteRT, or on `tflite-runtime`, which is its older name and all that Termux packages."""

from __future__ import annotations

import importlib
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from pocketgraph.converter.formats.annotations import Annotations
from pocketgraph.converter.formats.foreign import one_line
from pocketgraph.converter.formats.runner import Port, Runner
from pocketgraph.converter.formats.tflite.decode import read
from pocketgraph.converter.formats.tflite.reader.entries import signatures_of
from pocketgraph.schema.errors import Error, located, quoted, require
from pocketgraph.schema.extras import import_extra
from pocketgraph.schema.files import read_bytes
from pocketgraph.schema.types import Array, DType, Quantization

_STANDARD_ERROR = 2


def runtime() -> tuple[str, ModuleType]:
    """Its name and version, and the module of its interpreter."""
    for package, title in ("ai_edge_litert", "LiteRT"), ("tflite_runtime", "tflite-runtime"):
        with suppress(ImportError):
            module = importlib.import_module(f"{package}.interpreter")
            return f"{title} {importlib.import_module(package).__version__}", module
    return "LiteRT", import_extra("ai_edge_litert.interpreter", "tflite", "running TFLite")


@contextmanager
def _quiet() -> Iterator[None]:
    """The runtime announces its delegate on standard error, from C++. Its real complaints come as exceptions."""
    sys.stderr.flush()
    with open(os.devnull, "wb") as nowhere:
        saved = os.dup(_STANDARD_ERROR)
        try:
            os.dup2(nowhere.fileno(), _STANDARD_ERROR)
            yield
        finally:
            os.dup2(saved, _STANDARD_ERROR)
            os.close(saved)


def _port(name: str, details: Mapping[str, Any]) -> Port:
    dtype, (scale, zero_point) = np.dtype(details["dtype"]), details["quantization"]
    shape = tuple(None if size < 0 else int(size) for size in details["shape_signature"])
    if scale and dtype.kind in "iu" and dtype.itemsize <= 2:
        return Port(name, shape, dtype, Quantization(DType.of(dtype), float(scale), int(zero_point)))
    return Port(name, shape, dtype)


class TfliteRunner(Runner):
    def __init__(self, model: Path | bytes, threads: int = 1, entry: str | None = None, kernels: str = "AUTO") -> None:
        """`entry` is a signature's key, by default the first. `kernels` names an `OpResolverType` of the runtime."""
        self.runtime, module = runtime()
        self._subject = "the TFLite model" if isinstance(model, bytes) else quoted(model)
        content = model if isinstance(model, bytes) else read_bytes(model)
        with located(self._subject):
            self._file = read(content)
            signatures = [found for found in signatures_of(self._file) if entry in (None, found.key)]
            require(signatures, f"it has no signature {quoted(entry)}")
        self._signature, self.annotations = signatures[0], Annotations.parse(self._file.metadata)
        with self._complaints(), _quiet():
            resolver = getattr(module.OpResolverType, kernels)
            self._interpreter = module.Interpreter(
                model_content=content, num_threads=threads, experimental_op_resolver_type=resolver
            )
            if self._signature.subgraph:
                self._call = self._interpreter.get_signature_runner(self._signature.key)
                details = [*self._call.get_input_details().values(), *self._call.get_output_details().values()]
            else:
                details = [*self._interpreter.get_input_details(), *self._interpreter.get_output_details()]
        by_index = {found["index"]: found for found in details}
        self.inputs = [_port(name, by_index[index]) for name, index in self._signature.inputs.items()]
        self.outputs = [_port(name, by_index[index]) for name, index in self._signature.outputs.items()]
        self._shapes: list[tuple[int, ...]] | None = None
        """What the tensors are allocated for. That waits for a call, as a file's own free sizes may not fit it."""

    @contextmanager
    def _complaints(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, ValueError) as error:
            # It joins its complaints, which may be one for each tensor, with nothing between them.
            first = re.split(r"(?<=\d\.)(?=[A-Z])", one_line(error))[0]
            raise Error(f"{self.runtime} cannot run {self._subject}: {first}") from error

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        interpreter, signature = self._interpreter, self._signature
        arrays = [np.asarray(x, order="C") for x in inputs]
        with self._complaints():
            if signature.subgraph:
                results = self._call(**dict(zip(signature.inputs, arrays, strict=True)))
                return [results[name] for name in signature.outputs]
            if (shapes := [x.shape for x in arrays]) != self._shapes:
                for index, shape in zip(signature.inputs.values(), shapes, strict=True):
                    interpreter.resize_tensor_input(index, np.array(shape, np.int32))
                with _quiet():
                    interpreter.allocate_tensors()
                self._shapes = shapes
            for index, x in zip(signature.inputs.values(), arrays, strict=True):
                interpreter.set_tensor(index, x)
            interpreter.invoke()
            return [self._output(index) for index in signature.outputs.values()]

    def _output(self, index: int) -> Array:
        try:
            return np.asarray(self._interpreter.get_tensor(index))
        except ValueError:  # LiteRT does not hand out a tensor that is empty.
            found = next(each for each in self._interpreter.get_output_details() if each["index"] == index)
            if found["shape"].all():
                raise
            return np.empty(found["shape"], found["dtype"])
