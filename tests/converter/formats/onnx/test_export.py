"""Exports must pass ONNX's full check, and give on ONNX Runtime what our ops define."""

import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pocketgraph as pg
from pocketgraph.converter.formats.onnx.reader import load
from pocketgraph.converter.formats.onnx.writer import export, supported_ops
from pocketgraph.runtime.conformance.cases import CASES
from pocketgraph.schema import dims, integer, ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.errors import Notice
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import DType
from tests import small_models
from tests.converter.formats.onnx.support import assert_close, floats, onnx, run_exported, run_onnx
from tests.support import run_reference, sqnr


def op_types(model):
    return [node.op_type for node in onnx.load_from_string(export(model)).graph.node]


def check(op, *inputs, shapes=(), constants=()):
    """One node, on inputs that are declared with `shapes` where those are given."""
    b, shapes = Builder(), [*shapes, *(np.shape(x) for x in inputs[len(shapes) :])]
    values = [b.input(f"x{i}", shapes[i], DType.of(x.dtype)) for i, x in enumerate(inputs)]
    model = Model.of(b.graph(*b.apply(op, [*values, *map(b.constant, constants)])))
    assert_close(run_exported(model, *inputs), run_reference(model, *inputs))


def test_every_op_is_supported():
    assert supported_ops() == set(ops.NAMES) - {"bit_cast", "cache_write", "cached_attention"}


@pytest.mark.parametrize("name", [name for name in CASES if "nan" not in name.lower() and "decoding/" not in name])
def test_the_conformance_cases(name):
    """ONNX does not say what becomes of NaN."""
    case = CASES[name]()
    model = Model.of(case.graph)
    results = zip(
        case.graph.outputs, run_reference(model, *case.inputs), run_exported(model, *case.inputs), strict=True
    )
    for value, want, got in results:
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if name.startswith("dynamic/"):  # The export does not round the activations.
            assert sqnr(want, got) > 30
        elif name.startswith("int16x8/resize linear"):  # Our weights have only these bits, on each of two axes.
            assert np.abs(got.astype(int) - want).max() <= 1 << 16 - integer.RESIZE_BITS
        elif value.quantization is not None:
            assert np.abs(got.astype(int) - want).max(initial=0) <= (1 if len(case.graph.nodes) == 1 else 2)
        else:
            np.testing.assert_allclose(
                got, want, atol=1e-4 * np.abs(want[np.isfinite(want)].astype(float)).max(initial=0)
            )


EDGES = np.float32([-7, -2.5, -1, -1e-5, -0.0, 0, 1e-5, 0.1, 0.75, 1, 2.5, 6])


@pytest.mark.parametrize("kind", [kind for kind in ops.UnaryKind if kind is not ops.UnaryKind.NOT])
def test_unary(kind):
    check(ops.Unary(kind), EDGES)


@pytest.mark.parametrize("kind", ops.BinaryKind)
def test_binary(kind):
    if kind not in ("and", "or", "xor"):
        check(ops.Binary(kind), EDGES[:, None], EDGES[np.abs(EDGES) != np.float32(1e-5)])
    if kind not in ("div", "atan2"):
        check(ops.Binary(kind), np.int32([[-7], [-1], [1], [6]]), np.int32([-2, -1, 3]))


small = st.integers(1, 3)
amounts = st.tuples(*[st.integers(0, 3)] * 4)
pairs = st.tuples(small, small)
FREE = 1, dims.symbol("height"), dims.symbol("width"), 4


@settings(max_examples=30)
@given(pairs, pairs, amounts, amounts, st.booleans())
def test_pools(window, strides, padding, counted, free):
    x, shapes = floats(1, 5, 6, 4), [FREE] * free
    check(ops.AveragePool(window, strides, padding, tuple(map(min, counted, padding))), x, shapes=shapes)
    check(
        ops.MaxPool(window, strides, tuple(min(n, window[i // 2] - 1) for i, n in enumerate(padding))),
        x - 5,
        shapes=shapes,
    )


@settings(max_examples=25)
@given(pairs, st.tuples(*[st.integers(-2, 2)] * 4), pairs, st.sampled_from([1, 2, 4]))
def test_transposed_convolution(strides, crop, dilations, groups):
    op = ops.ConvTranspose(strides, crop, dilations, groups)
    check(op, floats(1, 5, 6, 4), constants=[floats(4, 2, 3, 4 // groups), floats(4)])


@settings(max_examples=80)
@given(
    st.tuples(st.integers(1, 17), st.integers(1, 17)),
    *map(st.sampled_from, (ops.Interpolation, ops.Coordinates, ops.Nearest)),
    st.sampled_from([0, 0, 0.7, 1.5, 2.3]),
)
def test_resize(size, interpolation, coordinates, nearest, scale):
    size, step = ((int(5 * scale), int(6 * scale)), 1 / scale) if scale else (size, 0.0)
    check(ops.Resize(size, interpolation, coordinates, nearest, (step, step)), floats(1, 5, 6, 2))


@pytest.mark.parametrize("mode", ops.PadMode)
@pytest.mark.parametrize("amount", [2, 7])
def test_pad(mode, amount):
    check(ops.Pad((0, amount), (1, 1), mode, 1.5), floats(2, 3))


@pytest.mark.parametrize("size", [4, 7])
def test_free_sizes(size):
    (_, height, width, _), x = FREE, floats(1, size, 6, 4)
    padding = *ops.same_padding(height, 3, 2), *ops.same_padding(width, 3, 2)
    check(ops.Conv((2, 2), padding), x, shapes=[FREE], constants=[floats(2, 3, 3, 4)])
    check(ops.MaxPool((3, 3), (2, 2), padding), x - 5, shapes=[FREE])
    check(ops.Reshape((width, 2, height * 2)), x, shapes=[FREE])
    check(ops.Slice.along(FREE, 1, height - 1, (height + 1) // 2, -2), x, shapes=[FREE])
    check(ops.Resize((2 * height, width + 1), ops.Interpolation.LINEAR, ops.Coordinates.HALF_PIXEL), x, shapes=[FREE])
    check(ops.Pad((0, (1 - height) % 3, 0, 0), (0, 0, dims.minimum(width, height), 0)), x, shapes=[FREE])
    check(ops.Broadcast((height, 2 * height + 1)), floats(2 * size + 1), shapes=[(2 * height + 1,)])


@pytest.mark.parametrize("corner", [(0, 1, 2), (-3, 9, 0)])
def test_windows_at_a_computed_corner(corner):
    check(ops.DynamicSlice((2, 2, 3)), floats(2, 5, 6), np.int32(corner))
    check(ops.UpdateSlice(), floats(2, 5, 6), floats(2, 2, 3), np.int32(corner))


@pytest.mark.parametrize("threshold", [-math.inf, 0.5, 9])
def test_non_max_suppression(threshold):
    check(ops.NonMaxSuppression(8, 0.1, threshold), floats(12, 4), floats(12))


def test_other_ops():
    check(ops.Rfft(), floats(2, 3, 16))
    check(ops.Reduce(ops.ReduceKind.MAX, (1,)), floats(3, 2) > 0)
    check(ops.Where(), *(floats(8, seed=seed) > 0 for seed in range(3)))
    check(ops.Clamp((-2.5, 1e30)), np.int32([-9, 0, 9]))
    check(ops.Attention(0.5, causal=True), *(floats(1, 2, 3, 4, seed=seed) for seed in range(3)))
    weights = floats(8, 3), floats(8, 2), floats(8)
    check(ops.Lstm(reverse=True, cell_clip=0.3), floats(1, 4, 3), floats(1, 2), floats(1, 2, seed=1), constants=weights)


@pytest.mark.parametrize("size", [1, 5])
def test_a_quotient_of_1_survives_the_optimizer(size):
    """ONNX Runtime turns `1 / a * b` into `b / a`, which is wrong in integers."""
    b, n = Builder(), dims.symbol("n")
    x = b.input("x", (n,), DType.INT32)
    product = b.times(b.binary("trunc_div", b.scalar(1, x), x), x)
    results = run_exported(Model.of(b.graph(b(ops.Size(1 % n)), product)), np.full(size, size, np.int32))
    assert [y.tolist() for y in results] == [1 % size, [1 // size * size] * size]


@pytest.mark.parametrize(
    "pool", [ops.MaxPool((3, 3)), ops.AveragePool((3, 3)), ops.AveragePool((3, 3), padding=(1,) * 4)]
)
def test_padding_before_a_pool_survives_the_optimizer(pool):
    b, x = Builder(), floats(1, 4, 4, 2) - 5
    model = Model.of(b.graph(b(pool, b(ops.Pad((0, 1, 1, 0), (0, 1, 1, 0)), b.input("x", x.shape)))))
    assert_close(run_exported(model, x), run_reference(model, x))


def test_reshapes_of_an_empty_tensor_survive_the_optimizer():
    b = Builder()
    y = b.unary("neg", b.reshape(b.reshape(b.input("x", (0, 6)), (2, 0, 3)), (3, 2, 0)))
    assert run_exported(Model.of(b.graph(y)), floats(0, 6))[0].shape == (3, 2, 0)


def test_a_branch_inside_a_loop():
    assert [run_exported(small_models.collatz(), np.int32(n))[0] for n in (1, 6, 27)] == [0, 8, 111]


def test_state_becomes_inputs_and_outputs():
    with pytest.warns(Notice) as notices:
        content = export(small_models.counter())
    assert ['"add" is written, and not "read"' in str(notices[0].message), len(notices)] == [True, 2]
    graph = onnx.load_from_string(content).graph
    assert [info.name for info in (*graph.input, *graph.output)] == ["x", "total", "sum", "total_next"]
    (stored,) = onnx.load_from_string(content).metadata_props
    assert json.loads(stored.value) == {"initial": {"total": [10, 20]}, "updates": {"total_next": "total"}}
    assert_close(run_onnx(content, np.float32([1, 2]), np.float32([10, 20])), [np.float32([11, 22])] * 2)


def test_outputs_that_are_inputs_constants_or_repeats():
    b = Builder()
    x = b.input("x", (2,))
    y = b(ops.RELU, x)
    model = Model.of(b.graph(y, x, b.constant(np.float32(3)), y, b(ops.ADD, y, y)), ("a", "x", "", "b", "c"))
    with pytest.warns(Notice, match="cannot use the name"):
        assert_close(run_exported(model, floats(2)), run_reference(model, floats(2)))


def test_images_are_channels_first_throughout():
    model = small_models.classifier(dims.symbol("batch"))
    assert op_types(model) == ["Conv", "Relu", "Conv", "Relu", "ReduceMean", "Gemm"]
    proto = onnx.load_from_string(export(model))
    assert [(entry.domain, entry.version) for entry in proto.opset_import] == [("", 18)]
    assert {entry.key: json.loads(entry.value) for entry in proto.metadata_props}["pocketgraph.labels"] == list(
        model.labels
    )


@pytest.mark.parametrize("scheme", ["int8", "int16x8", "int8-dynamic", "int4", "fp16"])
def test_each_scheme(scheme):
    samples = floats(16, 3, 8, 8).clip(-2, 2)
    model = pg.convert(small_models.classifier(), quantize=scheme, calibration=samples)._model
    assert sqnr(run_reference(model, samples[:1])[0], run_exported(model, samples[:1])[0]) > 35
    assert ("DequantizeLinear" in op_types(model)) == (scheme != "fp16")


def test_integer_layers_come_back_as_integer_layers():
    model = pg.convert(small_models.classifier(), quantize="int8", calibration=floats(16, 3, 8, 8).clip(-2, 2))._model
    assert "Transpose" not in op_types(model)
    layers = [node for node in load(export(model)).graph.nodes if isinstance(node.op, ops.Conv | ops.Linear)]
    assert [integer.is_integer_layer(node) for node in layers] == [True] * 3
    assert layers[-1].output.dtype is DType.FLOAT32


def test_an_integer_layer_on_a_sequence_keeps_its_bias_in_the_accumulator():
    b = Builder()
    y = b(
        ops.Linear(), b.input("x", (1, dims.symbol("tokens"), 32)), b.constant(floats(64, 32)), b.constant(floats(64))
    )
    model = pg.convert(Model.of(b.graph(y)), quantize="int8", calibration=floats(32, 5, 32))._model
    assert {"Gemm", "Add"} & set(op_types(model)) == {"Gemm"}
    assert sqnr(*(run(model, floats(1, 3, 32))[0] for run in (run_reference, run_exported))) > 100
