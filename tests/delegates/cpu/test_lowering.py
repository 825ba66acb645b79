"""Which calls a graph becomes. Any set can be lowered for, whether or not this machine runs it."""

import numpy as np
import pytest

from pocketgraph.delegates.cpu import CpuDelegate
from pocketgraph.delegates.cpu.plans import CONSTANT, Target, plan_entries
from pocketgraph.runtime.conformance.cases import CASES, Storage, make_case
from pocketgraph.schema import ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.model import Model

SAME = 1, 1, 1, 1


def lowered(recipe, storage=Storage.FLOAT32, kernel_set="avx2", **settings):
    graph = CASES[f"{storage}/{recipe}"]().graph if isinstance(recipe, str) else make_case(storage, recipe).graph
    return plan_entries(Model.of(graph), Target(kernel_set, is_foreign=True, **settings))[0]


def constants(plan):
    return [buffer for buffer in plan.buffers if buffer.home == CONSTANT]


def kernels(*arguments, **settings):
    return [step.call.kernel for step in lowered(*arguments, **settings).steps]


def test_an_inverted_residual_is_one_call():
    assert kernels("chain with a residual") == ["block_float"]
    assert kernels("chain with a residual", Storage.INT8) == ["block_quantized"]


def test_the_wide_tensors_of_a_block_never_exist_whole():
    def block(m):
        wide = m.layer(ops.Conv(), m.input(1, 112, 112, 8), 96, 1, 1, 8)
        return m.layer(ops.Conv(), m.layer(ops.Conv((2, 2), SAME, groups=96), wide, 96, 3, 3, 1), 8, 1, 1, 96)

    assert lowered(block).arena_bytes < 112 * 112 * 96 * 4 / 8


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
    assert "winograd" not in kernels(layer, storage, kernel_set, prefer_memory=True)[0]


@pytest.mark.parametrize(("kernel_set", "words"), [("avx2", 9), ("avx512vnni", 3), ("i8mm", 3)])
def test_int8_depthwise_uses_the_dot_product_where_there_is_one(kernel_set, words):
    """A line of three bytes is then one word, and otherwise each tap is a float."""

    def layer(m):
        return m.layer(ops.Conv(padding=SAME, groups=32), m.input(1, 9, 9, 32), 32, 3, 3, 1)

    assert constants(lowered(layer, Storage.INT8, kernel_set))[0].nbytes == 32 * words * 4


def test_hard_swish_on_int8_is_arithmetic():
    """Its first step is then stated in the parameters: 3 over the input's scale."""
    (swish,) = (n for n in CASES["int8/chain with a gate"]().graph.nodes if n.op.name == "hard_swish")
    shift = np.float32(3 / float(swish.inputs[0].quantization.scale))
    assert shift.tobytes() in lowered("chain with a gate", Storage.INT8).steps[0].call.params


def test_uint8_layers_fuse_as_int8_ones_do():
    assert kernels("chain with a residual", Storage.UINT8) == ["rescale", "block_quantized", "rescale"]


@pytest.mark.parametrize(
    ("storage", "bytes_each"),
    [(Storage.FLOAT16, 2), (Storage.INT8, 1), (Storage.DYNAMIC, 1), (Storage.INT16, 1), (Storage.INT4, 0.5 + 4 / 16)],
)
def test_small_weights_stay_small(storage, bytes_each):
    plan = lowered(lambda m: m.layer(ops.Linear(), m.input(9, 512), 128, 512), storage)
    assert sum(buffer.nbytes for buffer in constants(plan)) <= 1.05 * bytes_each * 128 * 512


def test_a_new_size_packs_no_weights_again():
    delegate, weight, plans = CpuDelegate(), Builder().constant(np.ones((40, 30), np.float32)), []
    for rows in 1, 77:
        b = Builder()
        graph = b.graph(b(ops.Linear(), b.input("x", (rows, 30)), weight))
        plans.append(delegate.load(graph).plan)
    first, second = (np.frombuffer(constants(plan)[0].data, np.uint8) for plan in plans)
    assert first.ctypes.data == second.ctypes.data
