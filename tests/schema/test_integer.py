"""Integer arithmetic on cases small enough to work out on paper."""

import numpy as np
import pytest

from pocketgraph.schema import ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.types import DType, Quantization, pack_int4, unpack_int4
from tests.support import run_reference


def int8(scale, zero_point=0):
    return Quantization(DType.INT8, scale, zero_point)


def test_quantizing_rounds_ties_to_even_and_saturates():
    real = [0.25, 0.75, -0.25, 1e9, -np.inf]
    assert int8(0.5, 3).quantize(real).tolist() == [3, 5, 3, 127, -128]
    assert int8(0.5, 3).dequantize(np.array([3, -128], np.int8)).tolist() == [0, -65.5]


def test_int4_packs_the_first_element_low():
    assert pack_int4(np.array([1, -2, -8])).tolist() == [0xE1, 0x08]
    assert unpack_int4(np.array([0xE1, 0x08], np.uint8), (3,)).tolist() == [1, -2, -8]


def test_a_layer_centres_its_input_and_pads_with_real_zero():
    b = Builder()
    x = b.input("x", (1, 1, 2, 1), quantization=int8(0.5, 10))
    weight = b.constant([[[[1], [2]]]], int8(0.25))
    bias = b.constant([3], Quantization(DType.INT32, 0.125))
    y = b(ops.Conv(padding=(0, 0, 1, 1), clamp=(0, 2)), x, weight, bias, quantization=int8(0.25, -100))
    # Centred, the row is 0 1 9 0. The sums are 5, 22 and 12; halved, 2.5, 11 and 6; the clamp is at 8.
    assert run_reference(b.graph(y), np.int8([[[[11], [19]]]]))[0].ravel().tolist() == [-98, -92, -94]


@pytest.mark.parametrize(
    ("op", "inputs", "output", "expected"),
    [
        (ops.ADD, [([4, 127], int8(0.5)), ([11, 127], int8(0.25, 1))], int8(0.5, -3), [6, 127]),
        (ops.SUB, [([4, 0], int8(0.5)), ([11, 5], int8(0.25, 1))], int8(0.5), [-1, -2]),
        (ops.MUL, [([4, -6], int8(0.5)), ([11, 5], int8(0.25, 1))], int8(1), [5, -3]),
        (ops.Reduce(ops.ReduceKind.MEAN, (0,), True), [([1, 2, 3, 8], int8(1, 1))], int8(0.5), [5]),
        (ops.Softmax(0), [([7, 7, 7, 7, -128], int8(1))], int8(1 / 256, -128), [-64, -64, -64, -64, -128]),
        (ops.Quantize(), [([-128, 3, 5], int8(1))], Quantization(DType.UINT8, 2, 128), [64, 130, 130]),
    ],
)
def test_an_integer_op(op, inputs, output, expected):
    b = Builder()
    values = [b.input(f"x{i}", (len(x),), quantization=found) for i, (x, found) in enumerate(inputs)]
    graph = b.graph(b(op, *values, quantization=output))
    assert run_reference(graph, *(np.int8(x) for x, _ in inputs))[0].tolist() == expected
