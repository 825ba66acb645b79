"""Exports with fixed rounding run right on tflite-micro, or a notice names what it lacks."""

import warnings
from dataclasses import replace

import numpy as np
import pytest

from pocketgraph.converter.formats.tflite.decode import read
from pocketgraph.converter.formats.tflite.file import Type
from pocketgraph.converter.formats.tflite.reader import from_bytes
from pocketgraph.converter.formats.tflite.runner import TfliteRunner
from pocketgraph.converter.formats.tflite.writer import export
from pocketgraph.runtime.conformance.cases import CASES, Storage, make_case
from pocketgraph.schema import dims, ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.errors import Notice
from pocketgraph.schema.fixed_point import PROBABILITIES
from pocketgraph.schema.integer import RESIZE_BITS
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import DType, Quantization, Rounding
from tests import small_models
from tests.converter.formats.tflite.test_export import BEYOND_TFLITE, RARER, assert_close
from tests.support import need, run_reference

pytestmark = pytest.mark.filterwarnings("ignore:as in TFLite")

UNITS = "silu", "hard_sigmoid", "hard_swish", "gelu", "gelu_tanh", "elu", "softplus", "erf", "abs", "tanh"
WRAP = "int8/quantize", "uint8/quantize"
"""Their inputs lie more than 2**31 steps from zero, where tflite-micro's QUANTIZE wraps."""


def fixed(graph):
    return replace(Model.of(graph), rounding=Rounding.FIXED)


def exported(model):
    """The file, and the notices about tflite-micro."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        content = export(model)
    return content, [str(notice.message) for notice in caught if "tflite-micro" in str(notice.message)]


def on_micro(content, inputs, outputs=1, calls=1):
    runtime = need("tflite_micro.python.tflite_micro.runtime")
    interpreter = runtime.Interpreter.from_bytes(content, arena_size=1 << 20)
    for _ in range(calls):
        for position, x in enumerate(inputs):
            interpreter.set_input(np.asarray(x, order="C"), position)
        interpreter.invoke()
    return [interpreter.get_output(position) for position in range(outputs)]


def runs_right(case, steps=1):
    """Gives the file and the notices."""
    model = fixed(case.graph)
    content, notices = exported(model)
    actual = on_micro(content, case.inputs, len(case.graph.outputs))
    for value, a, b in zip(case.graph.outputs, run_reference(model, *case.inputs), actual, strict=True):
        assert_close(value, a, b, max(case.tolerance, 1e-5), steps)
    return content, notices


def runs_right_or_is_named(case, steps=1):
    content, notices = exported(fixed(case.graph))
    if any("cannot run" in notice for notice in notices):
        with pytest.raises(RuntimeError):
            on_micro(content, case.inputs)
    else:
        runs_right(case, steps)


@pytest.mark.parametrize("name", [name for name in CASES if name not in {*BEYOND_TFLITE, *WRAP}])
def test_conformance_case(name):
    case = CASES[name]()
    # The int16 LOGISTIC and TANH interpolate in a table, so each may be a step off, and the next node inherits that.
    steps = 1 + sum(isinstance(node.op, ops.Unary) for node in case.graph.nodes[:-1] if name.startswith("int16x8"))
    runs_right_or_is_named(case, 1 << 16 - RESIZE_BITS if name.startswith("int16x8/resize linear") else steps)


@pytest.mark.parametrize("name", RARER)
def test_rarer_op(name):
    runs_right_or_is_named(make_case(Storage.FLOAT32, RARER[name]))


def stays_integer(case, steps):
    content, notices = runs_right(case, steps)
    assert notices == []
    assert Type.FLOAT32 not in {tensor.type for tensor in read(content).subgraphs[0].tensors}
    return [operator.code for operator in read(content).subgraphs[0].operators]


@pytest.mark.parametrize(("low", "high"), [(-3, 4), (-9, 0.2), (-3e3, 2e3), (-0.001, 0.002)])
@pytest.mark.parametrize("kind", UNITS)
def test_int8_activation(kind, low, high):
    case = make_case(Storage.INT8, lambda m: m(ops.Unary(ops.UnaryKind(kind)), m.input(40, 50, low=low, high=high)))
    stays_integer(case, steps=int(kind in UNITS[:3]))
    (on_litert,) = TfliteRunner(export(fixed(case.graph))).run(case.inputs)
    assert_close(case.graph.outputs[0], run_reference(case.graph, *case.inputs)[0], on_litert, 0, 1)


@pytest.mark.parametrize("storage", [Storage.INT8, Storage.INT16])
@pytest.mark.parametrize(("kind", "codes"), [("silu", ["LOGISTIC", "MUL"]), ("hard_sigmoid", ["ADD", "MUL"])])
def test_common_gates_need_no_table(storage, kind, codes):
    case = make_case(storage, lambda m: m(ops.Unary(ops.UnaryKind(kind)), m.input(40, 50)))
    assert stays_integer(case, steps=1) == codes


@pytest.mark.parametrize("storage", [Storage.INT8, Storage.INT16])
@pytest.mark.parametrize("slopes", [(7,), (5, 1), (1,)])
def test_prelu(storage, slopes):
    prelu = ops.Binary(ops.BinaryKind.PRELU)
    stays_integer(make_case(storage, lambda m: m(prelu, m.input(2, 6, 5, 7), m.constant(*slopes))), steps=1)


def test_sigmoid_of_coarse_steps():
    sigmoid = ops.Unary(ops.UnaryKind.SIGMOID)
    stays_integer(make_case(Storage.INT8, lambda m: m.stored(sigmoid, PROBABILITIES, m.input(999, low=-1e5))), steps=0)


def test_the_logarithm_of_zero_is_quantized_to_the_least_step():
    b = Builder()
    graph = b.graph(b.quantized(b.unary("log", b.input("x", (2,))), Quantization(DType.INT8, 0.1, -5)))
    assert on_micro(export(fixed(graph)), [np.float32([0, 1])])[0].tolist() == [-128, -5]


def test_a_long_concatenation():
    stays_integer(make_case(Storage.INT8, lambda m: m(ops.Concat(1), *[m.input(2, 3)] * 123)), steps=0)


def test_a_softmax_over_many_like_scores_is_float_and_says_so():
    case = make_case(Storage.INT8, lambda m: m.stored(ops.Softmax(1), PROBABILITIES, m.input(1, 999, low=0, high=0.1)))
    (notice,) = runs_right(case)[1]
    assert 'computes softmax "softmax" in float32' in notice


@pytest.mark.parametrize("length", [3, 12])
@pytest.mark.parametrize(("op", "gates", "states", "biases"), [(ops.Lstm(), 4, 2, 1), (ops.Gru(), 3, 1, 2)])
def test_recurrent_weights_with_a_scale_for_each_row(op, gates, states, biases, length):
    def recipe(m):
        def weight(width):
            rows = Quantization(DType.INT8, np.geomspace(1e-3, 1e-2, 4 * gates), axis=0)
            return m.builder.constant(m.random.integers(-127, 128, (4 * gates, width)), rows)

        firsts, offsets = [m.input(1, 4) for _ in range(states)], [m.constant(4 * gates) for _ in range(biases)]
        return m.builder.apply(op, [m.input(1, length, 3), *firsts, weight(3), weight(4), *offsets])

    assert runs_right(make_case(Storage.FLOAT32, recipe))[1] == []


def test_an_imported_int8_lstm_keeps_its_state(shared):
    source = (shared / "models" / "tflm_mnist_lstm_int8.tflite").read_bytes()
    content, notices = exported(replace(from_bytes(source), rounding=Rounding.FIXED))
    x = np.random.default_rng(0).integers(-128, -60, (1, 28, 28), np.int8)
    assert not any("cannot run" in notice for notice in notices)
    for calls in 1, 2:
        np.testing.assert_allclose(on_micro(content, [x], calls=calls), on_micro(source, [x], calls=calls), atol=4)


def test_a_class_number_in_int32():
    best = ops.ArgReduce(ops.ArgKind.ARGMAX, 1)
    stays_integer(make_case(Storage.INT8, lambda m: m(ops.Cast(DType.INT32), m(best, m.input(4, 9)))), steps=0)


def test_the_notice_names_op_layer_and_way_out():
    b = Builder()
    with b.named("head.best"):
        graph = b.graph(b(ops.ArgReduce(ops.ArgKind.ARGMAX, 0), b.input("x", (4,))))
    with pytest.warns(Notice, match='cannot run argmax "head.best", since it has no CAST on int64; use int32'):
        export(fixed(graph))
    assert exported(Model.of(graph))[1] == []


def test_free_sizes_and_further_entry_points_are_named():
    def notices(*shape):
        b = Builder()
        return exported(fixed(b.graph(b(ops.RELU, b.input("x", shape)))))[1]

    assert notices(dims.symbol("batch"), 4) == []
    assert "--input-shape" in notices(1, dims.symbol("length"))[0]
    assert 'only the entry point "add"' in exported(replace(small_models.counter(), rounding=Rounding.FIXED))[1][0]
