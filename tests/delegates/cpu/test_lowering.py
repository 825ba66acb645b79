"""Which calls a graph becomes. Any set can be lowered for, whether or not this machine runs it."""

import numpy as np
import pytest

from pocketgraph.delegates.cpu import rules
from pocketgraph.delegates.cpu.abi import PG
from pocketgraph.delegates.cpu.lowering import ConstantCache
from pocketgraph.delegates.cpu.target import KERNEL_SETS, Target
from pocketgraph.runtime.conformance.cases import CASES, Storage, make_case
from pocketgraph.schema import ops
from pocketgraph.schema.builder import Builder

SAME = 1, 1, 1, 1


def lowered(recipe, storage=Storage.FLOAT32, kernel_set="avx2"):
    graph = CASES[f"{storage}/{recipe}"]().graph if isinstance(recipe, str) else make_case(storage, recipe).graph
    return rules.lower(graph, Target(KERNEL_SETS[kernel_set]))


def kernels(*arguments):
    return [call.kernel for call in lowered(*arguments).calls]


def test_an_inverted_residual_is_one_call():
    assert kernels("chain with a residual") == ["block_float"]
    assert kernels("chain with a residual", Storage.INT8) == ["block_quantized"]


def test_the_wide_tensors_of_a_block_never_exist_whole():
    def block(m):
        wide = m.layer(ops.Conv(), m.input(1, 112, 112, 8), 96, 1, 1, 8)
        return m.layer(ops.Conv(), m.layer(ops.Conv((2, 2), SAME, groups=96), wide, 96, 3, 3, 1), 8, 1, 1, 96)

    assert lowered(block).scratch_bytes < 112 * 112 * 96 * 4 / 8


def test_layers_write_straight_into_their_concatenation():
    def fire(m):
        x = m.input(1, 5, 5, 8)
        return m(ops.Concat(3), m.layer(ops.Conv(), x, 16, 1, 1, 8), m.layer(ops.Conv(padding=SAME), x, 16, 3, 3, 8))

    assert kernels(fire) == ["conv_float", "conv_float"]


def test_splitting_and_merging_heads_moves_nothing():
    def attention(m):
        order = ops.Transpose((0, 2, 1, 3))
        heads = m(order, m(ops.Reshape((1, 9, 4, 8)), m.input(1, 9, 32)))
        return m(ops.Reshape((1, 9, 32)), m(order, m(ops.Attention(0.3), heads, heads, heads)))

    assert kernels(attention) == ["attention"]


@pytest.mark.parametrize(
    ("storage", "kernel_set", "shape", "kernel"),
    [
        (Storage.FLOAT32, "avx2", (64, 3, 3, 64), "winograd_float"),
        (Storage.INT8, "avx2", (64, 3, 3, 64), "winograd_integer"),
        (Storage.INT8, "dotprod", (64, 3, 3, 64), "conv_quantized"),
        (Storage.FLOAT16, "avx2", (64, 3, 3, 64), "conv_float"),
        (Storage.FLOAT32, "avx2", (64, 3, 3, 3), "conv_float"),
        (Storage.FLOAT32, "avx2", (1, 3, 3, 64), "conv_thin"),
    ],
)
def test_the_algorithm_follows_the_shape(storage, kernel_set, shape, kernel):
    def layer(m):
        return m.layer(ops.Conv(padding=SAME), m.input(1, 28, 28, shape[3]), *shape)

    assert kernels(layer, storage, kernel_set) == [kernel]


@pytest.mark.parametrize(("kernel_set", "arithmetic"), [("avx2", "FLOAT"), ("avx512vnni", "BYTES"), ("i8mm", "BYTES")])
def test_int8_depthwise_uses_the_dot_product_where_there_is_one(kernel_set, arithmetic):
    (call,) = lowered("conv depthwise", Storage.INT8, kernel_set).calls
    assert dict(call.params.items())[".depthwise.arithmetic"] == getattr(PG, arithmetic)


@pytest.mark.parametrize("kernel_set", ["avx2", "avx512vnni", "neon"])
def test_hard_swish_on_int8_is_arithmetic(kernel_set):
    block = lowered("chain with a gate", Storage.INT8, kernel_set).calls[0]
    assert dict(block.params.items())[".depthwise.epilogue.has_swish"]


@pytest.mark.parametrize(
    ("storage", "bytes_each"),
    [(Storage.FLOAT16, 2), (Storage.INT8, 1), (Storage.DYNAMIC, 1), (Storage.INT16, 1), (Storage.INT4, 0.5 + 4 / 16)],
)
def test_small_weights_stay_small(storage, bytes_each):
    constants = lowered(lambda m: m.layer(ops.Linear(), m.input(9, 512), 128, 512), storage).constants
    assert sum(buffer.nbytes for buffer in constants) <= 1.05 * bytes_each * 128 * 512


def test_a_new_size_packs_no_weights_again():
    cache, weight, packed = ConstantCache(), Builder().constant(np.ones((40, 30), np.float32)), []
    for rows in 1, 77:
        b = Builder()
        graph = b.graph(b(ops.Linear(), b.input("x", (rows, 30)), weight))
        packed.append(rules.lower(graph, Target(KERNEL_SETS["avx2"]), cache).constants)
    assert packed[0] == packed[1] != []
