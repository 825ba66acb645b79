"""Runs an `.onnx` file on ONNX Runtime's CPU provider."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from pocketgraph.schema.errors import Error, printable, quoted, require
from pocketgraph.schema.extras import import_extra
from pocketgraph.schema.types import Array, DType
from pocketgraph.tools.runners.base import Port, Runner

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


class OnnxRunner(Runner):
    def __init__(self, model: Path | bytes, threads: int = 1, optimize: bool = True) -> None:
        """Without `optimize`, each node runs as it is written: quantized layers are then worked out in float32."""
        module = import_extra("onnxruntime", "onnx", "running ONNX")
        self.runtime = f"ONNX Runtime {module.__version__}"
        self._subject = "the ONNX model" if isinstance(model, bytes) else quoted(model)
        options = module.SessionOptions()
        options.intra_op_num_threads, options.inter_op_num_threads, options.log_severity_level = threads, 1, _FATAL
        if not optimize:
            options.graph_optimization_level = module.GraphOptimizationLevel.ORT_DISABLE_ALL
        with self._complaints():
            source = model if isinstance(model, bytes) else os.fspath(model)
            self._session = module.InferenceSession(source, options, ["CPUExecutionProvider"], enable_fallback=False)
            self.inputs = [_port(argument) for argument in self._session.get_inputs()]
            self.outputs = [_port(argument) for argument in self._session.get_outputs()]

    @contextmanager
    def _complaints(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # ONNX Runtime's exceptions have no other base.
            raise Error(
                f"{self.runtime} cannot run {self._subject}: {printable(' '.join(str(error).split()))}"
            ) from error

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        feeds = {port.name: np.asarray(x, order="C") for port, x in zip(self.inputs, inputs, strict=True)}
        with self._complaints():
            return list(self._session.run(None, feeds))
