import numpy as np
import pytest

from pocketgraph.schema import ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.decomposition import decompose, runnable_parts
from pocketgraph.schema.types import DType, Quantization
from tests.support import run_reference

INT8 = Quantization(DType.INT8, 0.05)


def one_node(op, *weights, quantization=None):
    b = Builder()
    with b.named("block.0"):
        x = b.input("x", (2, 4), quantization=quantization)
        return b.graph(b(op, x, *map(b.constant, weights), quantization=quantization))


def test_parts_are_taken_apart_in_turn_and_keep_the_name():
    graph = one_node(ops.Unary(ops.UnaryKind.HARD_SWISH))
    parts = decompose(graph, keep=lambda node: False)
    assert [(node.op.name, node.name) for node in parts.nodes] == [
        (n, "block.0") for n in ("add", "relu6", "mul", "mul")
    ]


def test_parts_of_a_quantized_node_compute_in_float():
    graph = one_node(ops.RmsNorm(0), np.float16([1, 2, 3, 4]), quantization=INT8)
    parts = runnable_parts(graph.nodes[0], keep=lambda node: True)
    assert (parts.nodes[0].op.name, parts.nodes[-1].op.name) == ("dequantize", "quantize")
    assert run_reference(parts, np.full((2, 4), -7, np.int8))[0].tolist() == [[-20, -40, -60, -80]] * 2


def test_a_delegate_gets_no_parts_that_it_cannot_run_or_that_would_change_integer_bits():
    (exact,), (rounded,) = one_node(ops.Softmax(1), quantization=INT8).nodes, one_node(ops.Softmax(1)).nodes
    assert runnable_parts(rounded, keep=lambda node: True) is not None
    assert runnable_parts(rounded, keep=lambda node: node.op.name != "exp") is None
    assert runnable_parts(exact, keep=lambda node: True) is None


@pytest.mark.parametrize(("kind", "base", "most"), [("log2", 2.0, 126), ("log10", 10.0, 37)])
def test_logarithms_and_their_parts_are_exact_at_powers(kind, base, most):
    exponents = np.arange(-most, most + 1)
    x = np.float32([*base**exponents, 0, np.inf, -1])
    b = Builder()
    graph = b.graph(b.unary(kind, b.input("x", x.shape)))
    for form in graph, decompose(graph, keep=lambda node: False):
        np.testing.assert_array_equal(run_reference(form, x)[0], [*exponents, -np.inf, np.inf, np.nan])
