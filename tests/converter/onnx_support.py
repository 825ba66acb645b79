"""Small ONNX models written as text, and ONNX Runtime as their oracle."""

import numpy as np

from tests.support import need

onnx, onnxruntime = need("onnx"), need("onnxruntime")


def parse(text, opset=21, **weights):
    """A model from a graph in ONNX's textual syntax, with `weights` as its initializers."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>'
    proto = onnx.parser.parse_model(f"{header} graph {text}")
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return proto


def run_onnx(model, *inputs):
    """The outputs of a proto, bytes or file on ONNX Runtime, node by node as written."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    return session.run(None, {port.name: np.asarray(x) for port, x in zip(session.get_inputs(), inputs, strict=True)})


def run_exported(model, *inputs):
    """The outputs of our model's export, which must pass ONNX's full check."""
    from pocketgraph.converter.exporters.onnx import export

    content = export(model)
    onnx.checker.check_model(content, full_check=True)
    return run_onnx(content, *inputs)
