"""Exports, run on LiteRT and imported again, against the ops' definitions."""

import math
from dataclasses import replace

import numpy as np
import pytest

from pocketgraph.converter.formats.tflite.decode import read
from pocketgraph.converter.formats.tflite.reader import from_bytes
from pocketgraph.converter.formats.tflite.runner import TfliteRunner
from pocketgraph.converter.formats.tflite.writer import export, supported_ops
from pocketgraph.runtime.conformance.cases import CASES, Storage, make_case
from pocketgraph.runtime.interpreter import Interpreter
from pocketgraph.schema import dims, ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.errors import Error, Notice
from pocketgraph.schema.integer import RESIZE_BITS
from pocketgraph.schema.model import Entry, Model
from pocketgraph.schema.types import DType, Quantization
from tests import small_models
from tests.small_models import floats
from tests.support import run_reference, sqnr

pytestmark = pytest.mark.filterwarnings("ignore:TFLite computes")


def assert_close(value, expected, actual, tolerance, steps):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if value.quantization is not None:
        assert np.abs(expected.astype(np.int64) - actual).max(initial=0) <= steps
    elif value.dtype.is_float:
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * largest)
    else:
        np.testing.assert_array_equal(actual, expected)


def check(graph, inputs, tolerance=1e-5, steps_per_node=1):
    content, expected = export(Model.of(graph)), run_reference(graph, *inputs)
    for actual in TfliteRunner(content).run(inputs), run_reference(from_bytes(content), *inputs):
        for value, a, b in zip(graph.outputs, expected, actual, strict=True):
            assert_close(value, a, b, tolerance, steps_per_node * len(graph.nodes))


REFUSED = [f"{dtype}/{op}" for dtype in ("int32", "int64") for op in ("and", "or")]
NARROWED = ["int64/floor_div", "int64/trunc_div"]
PASS_OVER_NAN = ["float32/max keeps NaN", "float32/max_pool keeps NaN"]
BEYOND_TFLITE = {*REFUSED, *NARROWED, *PASS_OVER_NAN, *(name for name in CASES if name.startswith("decoding/"))}


@pytest.mark.parametrize("name", REFUSED)
def test_refused_case(name):
    with pytest.raises(Error, match=f"{name.split('/')[1]} on integers, where TFLite needs bool"):
        export(Model.of(CASES[name]().graph))


@pytest.mark.parametrize("name", NARROWED)
def test_a_narrower_integer_is_announced(name):
    with pytest.warns(Notice, match="in int32, not int64"):
        export(Model.of(CASES[name]().graph))


@pytest.mark.parametrize("name", [name for name in CASES if name not in BEYOND_TFLITE])
def test_conformance_case(name):
    case = CASES[name]()
    # XNNPACK quantizes the input of a dynamic 1x1 convolution by pixel, and we by image: each is a step of 8 bits off.
    by_pixel = any(getattr(n.op, "dynamic", False) and n.inputs[1].shape[1:3] == (1, 1) for n in case.graph.nodes)
    # The export blends int16 pixels in float32, and the reference with weights of `RESIZE_BITS`.
    steps = 1 << 16 - RESIZE_BITS if name.startswith("int16x8/resize linear") else 1
    check(case.graph, case.inputs, 2 / 255 if by_pixel else case.tolerance, steps)


def indices(m, limit, *shape):
    return m.given(m.random.integers(-limit, limit, shape))


def suppress(m):
    corners = m.random.uniform(0, 1, (40, 2)).astype(np.float32)
    boxes, scores = np.hstack([corners, corners + 0.4]), m.random.integers(0, 5, 40).astype(np.float32)
    return m.builder.apply(ops.NonMaxSuppression(30, 0.3, 1.0), [m.given(boxes), m.given(scores)])


def long_recurrence(m, op, gates):
    states = [m.input(2, 4) for _ in range(2 if gates == 4 else 1)]
    biases = [m.constant(4 * gates) for _ in range(1 if gates == 4 else 2)]
    return m.builder.apply(
        op, [m.input(2, 11, 3), *states, m.constant(4 * gates, 3), m.constant(4 * gates, 4), *biases]
    )


def resize(interpolation, coordinates, nearest):
    return lambda m: m(ops.Resize((7, 4), interpolation, coordinates, nearest), m.input(1, 5, 6, 2))


def scatter(combine):
    return lambda m: m(ops.ScatterNd(combine), m.input(4, 5, 2), indices(m, 4, 9, 2), m.input(9, 2))


RARER = {
    "gather elements": lambda m: m(ops.GatherElements(1), m.input(3, 5, 2), indices(m, 5, 2, 4, 2)),
    "gather nd": lambda m: m(ops.GatherNd(1), m.input(3, 5, 4, 2), indices(m, 4, 3, 6, 2)),
    "scatter elements": lambda m: m(ops.ScatterElements(1), m.input(3, 5), indices(m, 5, 2, 4), m.input(2, 4)),
    **{f"scatter {combine}": scatter(combine) for combine in ops.Combine},
    "dynamic slice": lambda m: m(ops.DynamicSlice((2, 3)), m.input(4, 5), m.given(np.array([9, 1]))),
    "update slice": lambda m: m(ops.UpdateSlice(), m.input(4, 5), m.input(2, 3), m.given(np.array([9, 1]))),
    "smallest k": lambda m: m.builder.apply(ops.TopK(3, 0, largest=False), [m.input(7, 4)]),
    "suppression with ties": suppress,
    "fft of 16": lambda m: m(ops.Rfft(), m.input(2, 3, 16)),
    "fft of 10": lambda m: m(ops.Rfft(), m.input(10)),
    "long lstm": lambda m: long_recurrence(m, ops.Lstm(reverse=True, cell_clip=1.0), 4),
    "long gru": lambda m: long_recurrence(m, ops.Gru(reset_after=False), 3),
    "seven axes turned": lambda m: m(ops.Transpose((6, 0, 5, 1, 4, 2, 3)), m.input(2, 3, 2, 3, 2, 3, 2)),
    "six axes turned in pairs": lambda m: m(ops.Transpose((4, 5, 2, 0, 1, 3)), m.input(2, 3, 1, 4, 3, 2)),
    "six axes cut anywhere": lambda m: m(
        ops.DynamicSlice((2, 1, 2, 3, 2, 1)), m.input(2, 3, 2, 3, 4, 3), m.given(np.array([0, 2, 0, 0, 9, 1]))
    ),
    "six axes added": lambda m: m(ops.ADD, m.input(2, 1, 2, 1, 2, 1), m.input(1, 3, 1, 3, 1, 3)),
    "six axes cut": lambda m: m(ops.Slice.along((2, 3, 2, 3, 4, 3), 4, 3, 2, -2), m.input(2, 3, 2, 3, 4, 3)),
    "six axes multiplied": lambda m: m(ops.Matmul(), m.input(2, 1, 2, 1, 3, 4), m.input(3, 1, 2, 4, 2)),
    "dilated max pool": lambda m: m(ops.MaxPool((2, 3), (2, 1), (1, 0, 2, 2), (2, 2)), m.input(1, 7, 8, 2)),
    "grouped, dilated, extended transposed convolution": lambda m: m(
        ops.ConvTranspose((2, 3), (1, -1, 0, 2), (2, 1), 2), m.input(1, 4, 3, 4), m.constant(6, 3, 2, 2), m.constant(6)
    ),
    **{
        f"wide {mode} pad": lambda m, mode=mode: m(ops.Pad((5, 0), (1, 7), mode), m.input(3, 4)) for mode in ops.PadMode
    },
    **{
        f"{interpolation} resize, {coordinates}, {nearest}": resize(interpolation, coordinates, nearest)
        for interpolation in ops.Interpolation
        for coordinates in ops.Coordinates
        for nearest in (ops.Nearest if interpolation is ops.Interpolation.NEAREST else [ops.Nearest.FLOOR])
    },
}


@pytest.mark.parametrize("name", RARER)
def test_rarer_op(name):
    case = make_case(Storage.FLOAT32, RARER[name])
    check(case.graph, case.inputs)


def test_every_op_has_a_writer():
    assert supported_ops() == set(ops.NAMES) - {"bit_cast", "roi_align", "cache_write", "cached_attention"}


def test_free_sizes_stay_free():
    b = Builder()
    batch, height, width = dims.symbol("batch"), dims.symbol("height", 4), dims.symbol("width", 4)
    x = b(ops.Conv((2, 2), (1, 1, 1, 1)), b.input("x", (batch, height, width, 2)), b.constant(floats(0, 3, 3, 3, 2)))
    x = b(ops.Resize((height, width), ops.Interpolation.LINEAR, ops.Coordinates.HALF_PIXEL), x)
    x = b(ops.Reshape((batch, height * width, 3)), x)
    steps = b(ops.Reshape((height * width, 1)), b(ops.Cast(DType.FLOAT32), b(ops.Arange(height * width))))
    graph = b.graph(b(ops.Slice.along(x.shape, 1, 1, height * width - 2), b(ops.ADD, x, steps)))
    content = export(Model.of(graph))
    runner, again = TfliteRunner(content), from_bytes(content)
    for shape in (1, 4, 9, 2), (3, 7, 5, 2):
        (expected,) = run_reference(graph, x := floats(1, *shape))
        assert sqnr(expected, runner.run([x])[0]) > 100
        assert sqnr(expected, run_reference(again, x)[0]) > 100


@pytest.mark.parametrize(("free", "axes"), [(0, (1, 2)), (1, (1, 2)), (1, (3,)), (2, (1,))])
def test_an_int8_mean_survives_a_resize_that_makes_it_larger(free, axes):
    def shape(size):
        return tuple(size if axis == free else fixed for axis, fixed in enumerate((2, 4, 6, 5)))

    b = Builder()
    x = b(ops.Quantize(), b.input("x", shape(dims.symbol("n"))), quantization=Quantization(DType.INT8, 0.02))
    mean = b(ops.Reduce(ops.ReduceKind.MEAN, axes, True), x, quantization=Quantization(DType.INT8, 0.01, 3))
    graph = b.graph(b(ops.Dequantize(), mean))
    runner = TfliteRunner(export(Model.of(graph)))
    for size in 13, 16, 3000:
        (expected,) = run_reference(graph, x := floats(1, *shape(size)))
        np.testing.assert_allclose(runner.run([x])[0], expected, rtol=0, atol=0.011)


def on_two_free_sizes(make):
    """An image of any height and width, from 1 on, goes through `make(builder, image)`."""
    b = Builder()
    graph = b.graph(make(b, b.input("x", (1, dims.symbol("h", 1, 64), dims.symbol("w", 1, 64), 2))))
    runner = TfliteRunner(export(Model.of(graph)))
    for size in (7, 4), (1, 3), (12, 1), (3, 10):
        (expected,) = run_reference(graph, x := floats(0, 1, *size, 2))
        np.testing.assert_allclose(runner.run([x])[0], expected, atol=2e-5, strict=True)


@pytest.mark.parametrize("coordinates", ops.Coordinates)
@pytest.mark.parametrize(("interpolation", "nearest"), [("cubic", "floor"), *(("nearest", n) for n in ops.Nearest)])
def test_a_table_resized_to_free_sizes(interpolation, nearest, coordinates):
    kinds = ops.Interpolation(interpolation), coordinates, ops.Nearest(nearest)
    on_two_free_sizes(lambda b, x: b.plus(x, b(ops.Resize(x.shape[1:3], *kinds), b.constant(floats(1, 1, 5, 6, 2)))))


def scaled_by_one_and_a_half(b, x):
    size = tuple(3 * length // 2 for length in x.shape[1:3])
    return b(ops.Resize(size, ops.Interpolation.LINEAR, ops.Coordinates.HALF_PIXEL, steps=(2 / 3, 2 / 3)), x)


def rolled(b, x):
    width = x.shape[2]
    return b.concat([b.slice(x, 2, width - 2 % width, 2 % width), b.slice(x, 2, 0, width - 2 % width)], 2)


def extended_by(start, stop, step):
    return lambda b, x: b.concat([x, b.slice(x, 1, *ops.Slice.extent(x.shape[1], start, stop, step), step)], 1)


ON_FREE_SIZES = {
    "resize by a factor": scaled_by_one_and_a_half,
    "resize of integers": lambda b, x: b(
        ops.Resize((5, 6), ops.Interpolation.NEAREST, ops.Coordinates.ASYMMETRIC), b.cast(b.times(x, 9), DType.INT32)
    ),
    "average with an overhang": lambda b, x: b(ops.AveragePool((3, 3), (2, 2), (1, 2, 1, 2), (1, 1, 0, 0)), x),
    "max pool with an overhang": lambda b, x: b(ops.MaxPool((1, 2), (1, 2), (0, 0, 0, 1)), x),
    "roll": rolled,
    "every other, maybe none": extended_by(None, -3, 2),
    "backwards, maybe none": extended_by(-5, None, -1),
    "added into zeros": lambda b, x: b(
        ops.UpdateSlice(), b.full((1, x.shape[1] + 1, 64, 2), 0, x), x, b.constant(np.int64([0, 1, 0, 0]))
    ),
}


@pytest.mark.parametrize("name", ON_FREE_SIZES)
def test_op_on_free_sizes(name):
    on_two_free_sizes(ON_FREE_SIZES[name])


@pytest.mark.parametrize("op", [ops.Reduce(ops.ReduceKind.MEAN, (1, 2)), ops.AveragePool((300, 300))])
def test_a_large_int16_average_does_not_wrap(op):
    b, steps = Builder(), Quantization(DType.INT16, 1.0)
    graph = b.graph(b(op, b.input("x", (1, 300, 300, 1), quantization=steps), quantization=steps))
    (y,) = TfliteRunner(export(Model.of(graph))).run([np.full((1, 300, 300, 1), 2**15 - 2**12, np.int16)])
    assert y.item() == pytest.approx(2**15 - 2**12, rel=1e-3)


def test_branch_inside_loop():
    content = export(small_models.collatz())
    assert TfliteRunner(content).run([np.int32(27)]) == [111]
    assert run_reference(from_bytes(content), np.int32(27)) == (111,)


def test_entries_become_signatures_that_share_their_state():
    content, x = export(small_models.counter()), np.float32([1, 2])
    runner = TfliteRunner(content, entry="add")
    assert [runner.run([x])[0].tolist() for _ in range(2)] == [[11, 22], [12, 24]]
    assert TfliteRunner(content, entry="read").run([])[0].tolist() == [20, 40]
    again = Interpreter(from_bytes(content), ["reference"])
    again.run(x, entry="add")
    assert again.run(entry="read")["twice"].tolist() == [22, 44]


def test_integer_layer_with_a_float_output():
    b = Builder()
    x = b.input("x", (1, 2), quantization=Quantization(DType.INT8, 1 / 8, 3))
    weight = b.constant([[2, 4], [12, -16]], Quantization(DType.INT8, [1 / 2, 1 / 4], axis=0))
    bias = b.constant([1, -32], Quantization(DType.INT32, [1 / 16, 1 / 32], axis=0))
    content = export(Model.of(b.graph(b(ops.Linear((-4.0, math.inf)), x, weight, bias))))
    assert TfliteRunner(content).run([np.int8([[11, 19]])])[0].tolist() == [[5.0625, -4.0]]


def test_int8_layers_stay_integer_kernels():
    case = CASES["int8/chain with a residual"]()
    codes = [operator.code for operator in read(export(Model.of(case.graph))).subgraphs[0].operators]
    assert codes == ["CONV_2D", "DEPTHWISE_CONV_2D", "CONV_2D", "ADD"]


GPU_VERSIONS = {"DEQUANTIZE": 3, "FULLY_CONNECTED": 9, "PAD": 2, "SLICE": 2, "TRANSPOSE": 4, "TRANSPOSE_CONV": 3}
"""The highest that LiteRT's GPU delegate takes, by its `model_builder.cc`."""


@pytest.mark.parametrize("storage", [Storage.FLOAT32, Storage.FLOAT16, Storage.INT8, Storage.DYNAMIC])
def test_versions_suit_the_gpu_delegate(storage):
    def recipe(m):
        x = m.layer(ops.ConvTranspose((2, 2), clamp=ops.RELU6.bounds), m.input(1, 3, 3, 4), 4, 2, 2, 4)
        x = m(ops.Reshape((1, 3, 2, 3, 2, 4)), m.layer(ops.Linear(ops.RELU.bounds), x, 4, 4))
        x = m(ops.Pad((0,) * 6, (0, 0, 1, 0, 0, 0)), m(ops.Transpose((0, 5, 2, 4, 1, 3)), x))
        return m(ops.Slice.along(x.shape, 1, 1, 2), x)

    case = make_case(storage, recipe)
    check(case.graph, case.inputs, 1e-2 if storage is Storage.DYNAMIC else 1e-5)
    operators = read(export(Model.of(case.graph))).subgraphs[0].operators
    assert [(op.code, op.version) for op in operators if op.version > GPU_VERSIONS.get(op.code, 3)] == []


def test_a_float16_weight_that_is_cast_stays_small_and_constant():
    b = Builder()
    weight = b(ops.Cast(DType.FLOAT32), b.constant(floats(0, 256, 256).astype(np.float16)))
    graph = b.graph(b(ops.Linear(), b.input("x", (1, 256)), weight))
    check(graph, [floats(1, 1, 256) * 3e4])
    assert [op.code for op in read(export(Model.of(graph))).subgraphs[0].operators] == ["DEQUANTIZE", "FULLY_CONNECTED"]


def test_what_tflite_cannot_say_is_listed_in_one_error():
    b = Builder()
    with b.named("wide"):
        wide = b(ops.Unary(ops.UnaryKind.EXP), b.input("x", (2,), DType.FLOAT64))
    with b.named("bits"):
        bits = b(ops.Binary(ops.BinaryKind.AND), n := b.input("n", (2,), DType.INT32), n)
    with pytest.raises(Error, match=r'exp on float64.* \(1x, at "wide"\), and on integers.* \(1x, at "bits"'):
        export(Model.of(b.graph(wide, bits)))


def test_shared_weights_are_stored_once():
    model = small_models.classifier()
    twice = replace(model, entries=(model.entry(), replace(model.entry(), name="other")))
    assert len(export(twice)) - len(export(model)) < sum(value.type.nbytes for value in model.graph.constants()) / 2


def test_a_state_that_one_op_reads_twice():
    b = Builder()
    x, state = b.input("x", (2,)), b.input("state", (2,))
    entry = Entry("main", b.graph(b(ops.ADD, b(ops.MUL, state, state), x)), ("x",), ("y",), ("state",))
    content = export(Model((entry,), {"state": b.constant(np.float32([2, 3]))}))
    assert TfliteRunner(content).run([np.float32([1, 1])])[0].tolist() == [5, 10]
