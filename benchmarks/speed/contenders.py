"""Each runtime through its own Python API, with nothing of ours between: a call takes inputs and gives new outputs."""

import importlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

OURS, LITERT, ONNX_RUNTIME, OPENVINO = "pocketgraph", "LiteRT", "ONNX Runtime", "OpenVINO"
MODULES = {
    OURS: "pocketgraph.runtime.interpreter",
    LITERT: "ai_edge_litert.interpreter",
    ONNX_RUNTIME: "onnxruntime",
    OPENVINO: "openvino",
}

Call = Callable[[], Sequence[np.ndarray]]


def _pocketgraph(module, path: Path, inputs: Sequence[np.ndarray], threads: int) -> Call:
    interpreter = module.Interpreter(path, threads=threads)
    return lambda: list(interpreter.run(*inputs).values())


def _litert(module, path: Path, inputs: Sequence[np.ndarray], threads: int) -> Call:
    """Each input goes to the first free port of its shape and type. LiteRT's converter narrows int64 to int32."""
    interpreter = module.Interpreter(str(path), num_threads=threads)
    interpreter.allocate_tensors()
    ports, feeds = interpreter.get_input_details(), []
    for x in inputs:
        types = (x.dtype, np.int32) if x.dtype == np.int64 else (x.dtype,)
        fitting = [port for port in ports if port["dtype"] in types and tuple(port["shape"]) == x.shape]
        if not fitting:
            raise ValueError(f"it has no input of {x.dtype}{x.shape}")
        feeds.append((fitting[0]["index"], x.astype(fitting[0]["dtype"])))
        ports = [port for port in ports if port is not fitting[0]]
    outputs = [port["index"] for port in interpreter.get_output_details()]

    def call() -> list[np.ndarray]:
        for index, x in feeds:
            interpreter.set_tensor(index, x)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return call


def onnx_runtime_session(path: Path, threads: int):
    module = importlib.import_module(MODULES[ONNX_RUNTIME])
    options = module.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads, options.log_severity_level = threads, 1, 3
    return module.InferenceSession(str(path), options, ["CPUExecutionProvider"])


def _onnx_runtime(module, path: Path, inputs: Sequence[np.ndarray], threads: int) -> Call:
    session = onnx_runtime_session(path, threads)
    feeds = {port.name: x for port, x in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: session.run(None, feeds)


def _openvino(module, path: Path, inputs: Sequence[np.ndarray], threads: int) -> Call:
    """Held to fp32, since it would else take bfloat16 where the processor has it."""
    settings = {"INFERENCE_NUM_THREADS": threads, "NUM_STREAMS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    request = module.Core().compile_model(str(path), "CPU", settings).create_infer_request()
    return lambda: request.infer(list(inputs), share_inputs=True).to_tuple()


_LOADERS = {OURS: _pocketgraph, LITERT: _litert, ONNX_RUNTIME: _onnx_runtime, OPENVINO: _openvino}


def load(runtime: str, path: Path, inputs: Sequence[np.ndarray], threads: int) -> Call:
    return _LOADERS[runtime](importlib.import_module(MODULES[runtime]), path, inputs, threads)


def version(runtime: str) -> str:
    return importlib.import_module(MODULES[runtime].partition(".")[0]).__version__.partition("-")[0]
