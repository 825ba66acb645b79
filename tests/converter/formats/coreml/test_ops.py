"""Each writer, by saving a package and evaluating it with coremltools, against the op's definition."""

import numpy as np
import pytest

from pocketgraph.converter.formats import coreml
from pocketgraph.runtime.conformance.cases import CASES
from pocketgraph.schema import dims, ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.types import DType
from tests.converter.formats.coreml.support import exported, normal, side_by_side
from tests.support import run_reference

_REFUSED = "int32/and", "int32/or", "int32/xor"


def assert_agrees(graph, runner, inputs, names=None):
    found = runner.run([value.type.to_real(x) for value, x in zip(graph.inputs, inputs, strict=True)])
    for i, (value, stored) in enumerate(zip(graph.outputs, run_reference(graph, *inputs), strict=True)):
        expected, name = value.type.to_real(stored), names[i] if names else f"output {i}"
        size = np.abs(expected[np.isfinite(expected)]).max(initial=0) if value.dtype.is_float else 0
        tolerance = 1.1 * value.quantization.scale if value.quantization else 2e-5 * size
        assert (found[i].shape, found[i].dtype) == (expected.shape, expected.dtype), name
        np.testing.assert_allclose(found[i], expected, rtol=0, atol=tolerance, err_msg=name)


@pytest.mark.parametrize(
    "families",
    [
        ("float32/", "int32/", "bool/"),
        ("int4/conv 3", "int4/linear", "int4/gather"),
        ("int8/conv 3", "int8/conv_t", "uint8/linear", "int8/gather"),
        ("int16x8/linear", "int16x8/requantize"),
    ],
    ids=["plain", "int4", "bytes", "int16"],
)
def test_conformance_cases(families, tmp_path):
    cases = {name: make() for name, make in CASES.items() if name.startswith(families) and name not in _REFUSED}
    graph = side_by_side([case.graph for case in cases.values()])
    names = [name for name, case in cases.items() for _ in case.graph.outputs]
    assert_agrees(graph, exported(graph, tmp_path), [x for case in cases.values() for x in case.inputs], names)


def test_ops_that_take_positions_from_a_tensor(tmp_path):
    b = Builder()
    x, corner = b.input("x", (6, 4)), b.input("corner", (2,), DType.INT64)
    indices, pairs = b.input("indices", (2, 4), DType.INT64), b.constant([[-1, 0], [2, -3]])
    part = b(ops.DynamicSlice((2, 4)), x, corner)
    scores = b(ops.Reduce(ops.ReduceKind.SUM, (1,)), x)
    graph = b.graph(
        b(ops.UpdateSlice(), x, b(ops.DynamicSlice((3, 1)), b(ops.RELU, x), b.constant([0, 1])), corner),
        b(ops.GatherElements(0), x, indices),
        b(ops.ScatterElements(0, ops.Combine.ADD), x, indices, part),
        b(ops.ScatterNd(), x, pairs, b(ops.MUL, b(ops.GatherNd(), x, pairs), b.constant(np.float32(2)))),
        *b.apply(ops.NonMaxSuppression(5, 0.1, -1.0), [x, scores]),
        b(ops.Rfft(), x),
    )
    runner = exported(graph, tmp_path)
    for seed, start in enumerate([[1, 2], [9, -1]]):
        assert_agrees(
            graph, runner, [normal(6, 4, seed=seed), np.array(start), np.array([[0, -1, 2, 3], [0, 4, -6, 1]])]
        )


def test_free_sizes_and_a_branch(tmp_path):
    b, height = Builder(), dims.symbol("height", 3, 40)
    x = b.input("x", (dims.symbol("batch", 1, 4), height, 4, 2))
    same = ops.Conv((2, 1), (*ops.same_padding(height, 3, 2), 0, 0))
    y = b(same, x, b.constant(normal(3, 3, 1, 2)))
    y = b(ops.Resize((y.shape[1] * 2, 8), ops.Interpolation.LINEAR, ops.Coordinates.HALF_PIXEL), y)
    y = b(ops.Reshape((y.shape[0], y.shape[1], 24)), y)
    y = b(ops.Slice.along(y.shape, 1, y.shape[1] - 2, 2, -1), y)

    def branch(op):
        inner = Builder()
        return inner.graph(inner(op, inner.input("y", y.shape)))

    is_tall = b(ops.Compare(ops.CompareKind.GREATER), b(ops.Size(height // 2)), b.constant(2))
    chosen = b.apply(ops.If(branch(ops.RELU), branch(ops.Softmax(2))), [is_tall, y])
    graph = b.graph(*chosen, b(ops.Broadcast((x.shape[0], height)), b(ops.Arange(height))))
    runner = exported(graph, tmp_path)
    for shape in (1, 3, 4, 2), (3, 8, 4, 2):
        assert_agrees(graph, runner, [normal(*shape)])


def test_pads_pools_and_resizes_along_free_sizes(tmp_path):
    b, width = Builder(), dims.symbol("width", 1, 40)
    x = b.input("x", (1, 3, width, 2))
    ceil_mode = 0, 0, 1, ops.ceil_padding(width, 3, 2, 1, 1)
    graph = b.graph(
        *(b(ops.Pad((0, 1, 4, 0), (0, 0, 5, 0), mode), x) for mode in ops.PadMode),
        b(ops.AveragePool((2, 3), (1, 2), ceil_mode, (0, 0, 1, 1)), x),
        b(ops.AveragePool((1, 4), (1, 3), (0, 0, *ops.same_padding(width, 4, 3))), x),
        *(b(ops.Resize((4, width + 3), *form), x) for form in zip(ops.Interpolation, ops.Coordinates, strict=True)),
    )
    runner = exported(graph, tmp_path)
    for size in 1, 8:
        assert_agrees(graph, runner, [normal(1, 3, size, 2)])


def test_ops_on_more_than_five_axes(tmp_path):
    b, batch = Builder(), dims.symbol("batch", 1, 3)
    x = b.reshape(b.input("x", (batch, 144)), (batch, 3, 2, 2, 3, 2, 2))
    grid, pairs = (
        b.constant(normal(3, 1, 2, 1, 2, 1)),
        b.constant(np.array([[0, 2], [0, -3]]).reshape(2, 1, 1, 1, 1, 2)),
    )
    picked = b(ops.GatherNd(), x, pairs)
    results = [
        *(b.transpose(x, order) for order in ((6, 5, 4, 3, 2, 1, 0), (0, 1, 4, 2, 5, 3, 6), (0, 1, 2, 5, 6, 3, 4))),
        b.where(b.compare("greater", x, 0), b.binary("sub", x, b.reduce("mean", x, (1, 2))), grid),
        b.broadcast(b.slice(b.flip(x, 4), 1, 1, 1), (batch, 4, 2, 2, 3, 2, 2)),
        b(ops.Pad((0, 1, 0, 0, 0, 0, 1), (0, 0, 0, 0, 2, 0, 0), ops.PadMode.EDGE), x),
        b.concat([b(ops.Softmax(2), x), b(ops.Cumsum(1), x)], 4),
        *b.apply(ops.TopK(2, 4), [x]),
        b(ops.Gather(1), x, b.constant([[2, 0]])),
        b(ops.GatherElements(1), x, b.cast(b.compare("less", x, 0), DType.INT64)),
        b(ops.ScatterNd(ops.Combine.ADD), x, pairs, picked),
        b(ops.Matmul(transpose_b=True), x, b.slice(x, 2, 0, 1)),
        b(ops.LayerNorm(), b(ops.Linear(), x, b.constant(normal(5, 2))), b.constant(normal(5)), b.constant(normal(5))),
    ]
    graph = b.graph(*(b.reshape(result, (-1,)) for result in results))
    runner = exported(graph, tmp_path)
    for size in 1, 3:
        assert_agrees(graph, runner, [normal(size, 144)])


def test_a_constant_part_of_a_small_join_keeps_its_type(tmp_path):
    b = Builder()
    x = b.input("x", (2,))
    joins = (
        b.concat([x, b.constant(np.float32([0.25, 1.5]))], 0),
        b.concat([b.compare("less", x, 0), b.constant([True])], 0),
    )
    graph = b.graph(*(b.concat([b.slice(join, 0, 2, 1), join], 0) for join in joins))
    assert_agrees(graph, exported(graph, tmp_path), [np.float32([-1, 2])])


def test_a_floor_sees_exact_quotients_and_logarithms(tmp_path):
    b = Builder()
    x, twos, tens = (b.input(name, (9,)) for name in ("x", "twos", "tens"))
    exact = b.binary("div", x, 41), b.unary("log2", twos), b.unary("log10", tens)
    runner, steps = exported(b.graph(*(b.unary("floor", y) for y in exact)), tmp_path), np.arange(1, 10)
    found = runner.run([np.float32(41 * steps), np.float32(2 ** (steps + 10)), np.float32(10**steps)])
    np.testing.assert_array_equal(found, [steps, steps + 10, steps])


def test_every_op_can_be_written():
    lacking = {"bind_size", "bit_cast", "cache_write", "cached_attention", "roi_align", *ops.RandomKind}
    assert coreml.supported_ops() == set(ops.NAMES) - lacking
