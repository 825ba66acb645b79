"""Small ONNX models written as text, and ONNX Runtime as their oracle."""

import numpy as np

from pocketgraph.converter import passes
from pocketgraph.converter.formats.onnx.reader import load
from pocketgraph.converter.formats.onnx.writer import export
from tests.support import need, run_reference

onnx, onnxruntime = need("onnx"), need("onnxruntime")


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def integers(dtype, *shape):
    return np.random.default_rng(shape).integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def one_node(op, inputs, free=1, outputs=1, **attributes):
    """A model of one node, and what to feed it. The inputs that are not `free` are weights, and None leaves one out.

    `free` and `outputs` are positions, or how many there are from the first on.
    """
    free, outputs = (range(n) if isinstance(n, int) else n for n in (free, outputs))
    given = {i: np.asarray(x) for i, x in enumerate(inputs) if x is not None}
    domain, _, op_type = op.rpartition(".")
    reads = [f"x{i}" * (i in given) for i in range(max(given) + 1)]
    writes = [f"y{i}" * (i in outputs) for i in range(max(outputs) + 1)]
    proto = parse("() => () {}", **{f"x{i}": x for i, x in given.items() if i not in free})
    proto.graph.node.append(onnx.helper.make_node(op_type, reads, writes, domain=domain, **attributes))
    for i in free:
        code = onnx.helper.np_dtype_to_tensor_dtype(given[i].dtype)
        proto.graph.input.append(onnx.helper.make_tensor_value_info(f"x{i}", code, given[i].shape))
    proto.graph.output.extend(onnx.ValueInfoProto(name=f"y{i}") for i in outputs)
    return proto, [given[i] for i in free]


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


def run_onnx(model, *inputs, optimize=False):
    """The outputs of a proto, bytes or file on ONNX Runtime: as written, or after its default optimizer."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    return session.run(None, {port.name: np.asarray(x) for port, x in zip(session.get_inputs(), inputs, strict=True)})


def run_exported(model, *inputs):
    """The outputs of our model's export, which must pass ONNX's full check.

    ONNX Runtime's optimizer must not change them, unless it swaps in integer kernels, which round in their own way.
    """
    content = export(model)
    onnx.checker.check_model(content, full_check=True)
    plain, optimized = run_onnx(content, *inputs), run_onnx(content, *inputs, optimize=True)
    for want, got in zip(plain, optimized, strict=True) if b"uantizeLinear" not in content else ():
        largest = np.abs(want[np.isfinite(want)].astype(float)).max(initial=0)
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-4 * largest * (want.dtype.kind == "f"), strict=True)
    return plain


def assert_close(actual, expected):
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5, strict=True)


def both_ways(proto, *inputs, expected=None, shapes=None):
    """Hold the import, and its export, to `expected` or else to ONNX Runtime on the source. Gives the import."""
    model, expected = imported(proto, shapes), run_onnx(proto, *inputs) if expected is None else expected
    assert_close(run_reference(model, *inputs), expected)
    assert_close(run_exported(model, *inputs), expected)
    return model
