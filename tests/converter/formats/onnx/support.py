"""Small ONNX models written as text, and ONNX Runtime as their oracle."""

import numpy as np

from pocketgraph.converter import passes
from pocketgraph.converter.formats.onnx.reader import load
from pocketgraph.converter.formats.onnx.writer import export
from tests.support import need, run_reference

onnx, onnxruntime = need("onnx"), need("onnxruntime")


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def parse(text, opset=21, **weights):
    """A model from a graph in ONNX's textual syntax, with `weights` as its initializers."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>'
    proto = onnx.parser.parse_model(f"{header} graph {text}")
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return proto


def imported(proto, shapes=None):
    return passes.optimize(load(proto.SerializeToString(), shapes))


def op_names(model):
    return [node.op.name for node in model.graph.nodes]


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
    content = export(model)
    onnx.checker.check_model(content, full_check=True)
    return run_onnx(content, *inputs)


def assert_close(actual, expected):
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5, strict=True)


def both_ways(proto, *inputs, expected=None):
    """Hold the import, and its export, to `expected` or else to ONNX Runtime on the source. Gives the import."""
    model, expected = imported(proto), run_onnx(proto, *inputs) if expected is None else expected
    assert_close(run_reference(model, *inputs), expected)
    assert_close(run_exported(model, *inputs), expected)
    return model
