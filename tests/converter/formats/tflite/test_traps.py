"""Mistakes that other converters have made. Each value is checked on LiteRT, and after importing the export again."""

import numpy as np
import pytest

from pocketgraph.converter.formats.tflite.decode import read
from pocketgraph.converter.formats.tflite.reader import from_bytes, load
from pocketgraph.converter.formats.tflite.runner import TfliteRunner
from pocketgraph.converter.formats.tflite.writer import export
from pocketgraph.runtime.interpreter import Interpreter
from pocketgraph.schema import dims, ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.errors import Error
from pocketgraph.schema.graph import constant
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import DType, Quantization
from tests import small_models
from tests.converter.formats.tflite.files import sketched, tensor
from tests.support import run_reference

UNIT = Quantization(DType.INT8, 1.0)


def assert_gives(expected, op, x, *constants, quantization=None):
    b = Builder()
    given = b.input("x", x.shape, DType.of(x.dtype), quantization)
    content = export(Model.of(b.graph(b(op, given, *constants, quantization=quantization))))
    for (actual,) in TfliteRunner(content).run([x]), run_reference(from_bytes(content), x):
        np.testing.assert_allclose(actual.squeeze(), expected, atol=1e-6)


def image(rows):
    return np.float32(rows)[None, :, :, None]


def test_average_pool_leaves_out_the_overhang():
    op = ops.AveragePool((3, 3), (2, 2), (1, 2, 1, 2), counted=(1, 1, 1, 1))
    expected = [[14 / 9, 30 / 9, 2], [57 / 9, 11, 6], [4.5, 7.5, 4]]
    assert_gives(expected, op, image(np.arange(1, 17).reshape(4, 4)))


def test_max_pool_does_not_pad_with_zero():
    assert_gives(np.full((2, 2), -1), ops.MaxPool((3, 3), (3, 3), (1, 0, 1, 0)), image(np.full((5, 5), -1)))


@pytest.mark.parametrize(
    ("coordinates", "expected"),
    [("align_corners", [0, 1 / 3, 2 / 3, 1]), ("half_pixel", [0, 0.25, 0.75, 1]), ("asymmetric", [0, 0.5, 1, 1])],
)
def test_resize_conventions(coordinates, expected):
    assert_gives(expected, ops.Resize((1, 4), ops.Interpolation.LINEAR, ops.Coordinates(coordinates)), image([[0, 1]]))


def test_transposed_convolution_crops():
    op = ops.ConvTranspose((1, 2), (0, 0, 1, 1))
    assert_gives([1, 3, 2, 5, 3], op, image([[1, 2, 3]]), constant(image([[1, 1, 1]])))


@pytest.mark.parametrize(("before", "after"), [(3, 4), (4, 3)])
def test_even_kernel_in_int8(before, after):
    x, weight = np.ones((1, 1, 40, 1), np.int8), constant(np.ones((1, 1, 8, 1)), UNIT)
    expected = [*range(8 - before, 8), *[8] * 33, *range(7, 7 - after, -1)]
    assert_gives(expected, ops.Conv(padding=(0, 0, before, after)), x, weight, quantization=UNIT)


def test_floor_division_stays_integer():
    assert_gives(-4, ops.Binary(ops.BinaryKind.FLOOR_DIV), np.int32([-7]), constant(np.int32(2)))


def test_strides_of_constants_and_inputs():
    turned = np.arange(6, dtype=np.float32).reshape(2, 3).T
    assert_gives([[0, 6], [2, 8], [4, 10]], ops.ADD, turned, constant(turned))


def test_a_mask_passes_through_softmax():
    assert_gives([0.5, 0.5, 0], ops.Softmax(1), np.float32([[1, 1, -np.inf]]))


def test_outputs_keep_their_order_and_names():
    b = Builder()
    x = b.input("x", (1,))
    values = [b(ops.ADD, x, constant(np.float32(i))) for i in range(11)]
    model = Model.of(b.graph(*values, values[3]))
    runner, again = TfliteRunner(export(model)), from_bytes(export(model))
    assert tuple(port.name for port in runner.outputs) == again.entry().output_names == model.entry().output_names
    for outputs in runner.run([np.float32([0])]), run_reference(again, np.float32([0])):
        assert [y.item() for y in outputs] == [*range(11), 3]


def test_batch_size_is_not_baked_into_an_exported_reshape():
    b, batch = Builder(), dims.symbol("batch")
    content = export(Model.of(b.graph(b(ops.Reshape((batch, 4)), b.input("x", (batch, 2, 2))))))
    x = small_models.floats(0, 3, 2, 2)
    np.testing.assert_array_equal(TfliteRunner(content).run([x])[0], x.reshape(3, 4))


def test_batch_size_baked_into_an_imported_reshape_is_refused():
    made = sketched(lambda s: s("RESHAPE", s.input(1, 2, 2), [1, 4]))
    with pytest.raises(Error, match="--input-shape"):
        Interpreter(from_bytes(made.content), ["reference"]).run(np.zeros((3, 2, 2), np.float32))


def test_byte_products_do_not_saturate():
    def recipe(s):
        x, weight = s.given(np.uint8([[255, 255]]), 1.0), s.constant(np.uint8([[255, 255]]), 1.0, 128)
        return s("FULLY_CONNECTED", x, weight, None, gives=[tensor(np.uint8(0), 255.0)], keep_num_dims=False)

    made = sketched(recipe)
    assert run_reference(from_bytes(made.content), *made.inputs)[0] == 64770 // 255


def test_a_bias_at_the_int32_limit_does_not_wrap():
    tiny = Quantization(DType.INT8, 2.0**-28)
    weight, bias = constant([[127]], tiny), constant([-(2**31)], Quantization(DType.INT32, tiny.scale))
    assert_gives(-8, ops.Linear(), np.int8([[-100]]), weight, bias, quantization=UNIT)


@pytest.mark.parametrize("length", [3, 20])
def test_a_stateless_lstm_stays_stateless(length):
    b, zeros = Builder(), constant(np.zeros((1, 2), np.float32))
    weights = [constant(small_models.floats(0, *shape)) for shape in ((8, 2), (8, 2), (8,))]
    graph = b.graph(*b.apply(ops.Lstm(), [b.input("x", (1, length, 2)), zeros, zeros, *weights]))
    runner, x = TfliteRunner(export(Model.of(graph))), small_models.floats(1, 1, length, 2)
    np.testing.assert_array_equal(runner.run([x])[0], runner.run([x])[0])


def test_op_versions_are_the_lowest_that_serve():
    operators = read(export(small_models.quantized_dense())).subgraphs[0].operators
    assert [(op.code, op.version) for op in operators] == [("QUANTIZE", 1), ("FULLY_CONNECTED", 4), ("DEQUANTIZE", 2)]
    assert {op.version for op in read(export(small_models.classifier())).subgraphs[0].operators} == {1}


def test_the_source_is_untouched(tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(content := export(small_models.quantized_dense()))
    export(load(path))
    assert path.read_bytes() == content
