"""Runs an `.onnx` file on ONNX Runtime's CPU provider."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pocketgraph.converter.formats.annotations import Annotations
from pocketgraph.converter.formats.foreign import one_line
from pocketgraph.converter.formats.onnx.reader import load
from pocketgraph.converter.formats.onnx.states import States
from pocketgraph.converter.formats.runner import Port, Runner
from pocketgraph.schema.errors import Error, located, printable, quoted, require
from pocketgraph.schema.extras import import_extra
from pocketgraph.schema.graph import Value
from pocketgraph.schema.types import Array, DType

_FATAL = 4
"""The level of logging at which a failure is only raised, and not printed as well."""
_DTYPES = {f"tensor({dtype})": dtype for dtype in DType if dtype is not DType.INT4} | {
    "tensor(float)": DType.FLOAT32,
    "tensor(double)": DType.FLOAT64,
}


def _port(argument: Any) -> Port:
    require(
        argument.type in _DTYPES, f"{quoted(argument.name)} is a {printable(argument.type)}, which is not supported"
    )
    shape = tuple(size if isinstance(size, int) and size >= 0 else None for size in argument.shape)
    return Port(argument.name, shape, _DTYPES[argument.type].numpy)


def _with_scales(ports: Sequence[Port], values: Mapping[str, Value]) -> list[Port]:
    grids = {name: value.quantization for name, value in values.items()}
    return [replace(port, quantization=grids.get(port.name)) for port in ports]


class OnnxRunner(Runner):
    def __init__(self, model: Path | bytes, threads: int = 1, exact: bool = False) -> None:
        """On x86 without VNNI, the runtime's fastest int8 kernels saturate in 16 bits. `exact` keeps clear of them."""
        module = import_extra("onnxruntime", "onnx", "running ONNX")
        self.runtime = f"ONNX Runtime {module.__version__}"
        self._subject = "the ONNX model" if isinstance(model, bytes) else quoted(model)
        options = module.SessionOptions()
        options.intra_op_num_threads, options.inter_op_num_threads, options.log_severity_level = threads, 1, _FATAL
        # The first alone fails on files whose layers share a zero point.
        for setting in ("session.x64quantprecision", "session.disable_quant_qdq") if exact else ():
            options.add_session_config_entry(setting, "1")
        with self._complaints():
            source = model if isinstance(model, bytes) else os.fspath(model)
            self._session = module.InferenceSession(source, options, ["CPUExecutionProvider"], enable_fallback=False)
            inputs = list(map(_port, self._session.get_inputs()))
            outputs = list(map(_port, self._session.get_outputs()))
            texts = self._session.get_modelmeta().custom_metadata_map
        with located(self._subject):
            states = States.parse(texts, [port.name for port in inputs], [port.name for port in outputs])
            self._states = {
                port.name: states.first_value(port.name, port.shape, port.dtype)
                for port in inputs
                if port.name in states.initial
            }
        self.inputs = [port for port in inputs if port.name not in states.initial]
        self.outputs = [port for port in outputs if port.name not in states.updates]
        self.annotations, self._updated = Annotations.parse(texts), list(states.updates.values())
        if any(port.dtype.kind in "iu" and port.dtype.itemsize <= 2 for port in (*self.inputs, *self.outputs)):
            with suppress(Error):  # Scales are in the graph, where only the importer finds them.
                entry = load(model).entry()
                self.inputs = _with_scales(self.inputs, entry.inputs)
                self.outputs = _with_scales(self.outputs, entry.outputs)

    @contextmanager
    def _complaints(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # ONNX Runtime's exceptions have no other base.
            raise Error(f"{self.runtime} cannot run {self._subject}: {one_line(error)}") from error

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        feeds = {port.name: np.asarray(x, order="C") for port, x in zip(self.inputs, inputs, strict=True)}
        with self._complaints():
            results = list(self._session.run(None, feeds | self._states))
        self._states.update(zip(self._updated, results[len(self.outputs) :], strict=True))
        return results[: len(self.outputs)]
