import numpy as np
import pytest

from pocketgraph.converter.formats.size_writer import SizeWriter
from pocketgraph.schema import dims, ops
from pocketgraph.schema.errors import Error
from pocketgraph.schema.folding import Folding, FoldingBuilder
from pocketgraph.schema.graph import constant
from pocketgraph.schema.sizes import KnownElements
from pocketgraph.schema.types import DType, Quantization

N, M = dims.symbol("n", 1, 100), dims.symbol("m", 1, 100)


def test_a_shared_weight_is_folded_once():
    b, weight = FoldingBuilder(), constant(np.arange(6, dtype=np.float32).reshape(2, 3), name="w")
    turned = b.transpose(weight, (1, 0))
    assert (turned.name, turned.elements.tolist(), b.nodes) == ("w", [[0, 3], [1, 4], [2, 5]], [])
    assert b.transpose(weight, (1, 0)) is turned


def test_a_rearranged_weight_stays_narrow_unless_its_type_is_stated():
    b, stored = FoldingBuilder(), np.int8([[1, 2, 3], [4, 5, 6]])
    weight = constant(stored, Quantization(DType.INT8, [1, 10], axis=0))
    turned = b.transpose(weight, (1, 0))
    assert (turned.dtype, turned.real.tolist()) == (DType.INT8, [[1, 40], [2, 50], [3, 60]])
    assert b.concat([constant(stored.astype(np.float16))] * 2, 0).dtype is DType.FLOAT16
    assert b.apply(ops.Transpose((1, 0)), [weight])[0].dtype is DType.FLOAT32


@pytest.mark.parametrize(
    ("folding", "size"), [(Folding(), 1 << 19), (Folding(largest=64), 65), (Folding(growth=400), 102)]
)
def test_a_large_result_stays_a_node(folding, size):
    b, one = FoldingBuilder(folding), constant(np.float32(1))
    assert b.broadcast(one, (64,)).is_constant
    assert not b.broadcast(one, (size,)).is_constant


def test_constants_that_double_stop_at_the_budget():
    b, x = FoldingBuilder(Folding(budget=10_000)), constant(np.ones(1, np.int8))
    for _ in range(20):
        x = b.concat([x, x], 0)
    assert max(value.type.size for value in b.graph(x).constants()) <= 10_000


def test_arithmetic_on_sizes_gives_sizes():
    b = FoldingBuilder()
    shape = b.shape_tensor((N, 6, M))
    assert b.ints(b(ops.Gather(), shape, constant(np.int64(1))), "axis") == (6,)
    assert b.size_in(b.reduce("prod", shape, [0]), "count") == 6 * N * M
    halves = b.cast(b.unary("ceil", b.binary("div", b.cast(shape, DType.FLOAT32), 2)), DType.INT64)
    assert b.sizes_in(halves, "shape") == ((N + 1) // 2, 3, (M + 1) // 2)


def test_integers_that_wrap_are_not_taken_for_sizes():
    b = FoldingBuilder()
    assert b.elements(b.cast(b.shape_tensor((N, 1 << 40)), DType.INT32)) is None
    assert b.elements(b.times(b.shape_tensor((N, 1 << 40)), 1 << 40)) is None


def test_placeholders_cancel_but_may_be_negative():
    b = FoldingBuilder(Folding(known=KnownElements(placeholders=True)))
    i = b.input("i", (1,), DType.INT32)
    assert b.ints(b.binary("sub", b.plus(i, 3), i), "length") == (3,)
    assert b.known_sizes(b.binary("minimum", i, 0)) is None


def test_sizes_are_written_in_terms_of_the_inputs_axes():
    def combine(kind, a, b):
        return ops.Binary(kind).compute(np.int64(a), np.int64(b))

    inputs = [((15, 16), (2 * N + 1, N + 3 * M))]
    write = SizeWriter(inputs, int, lambda shape, axis: shape[axis], combine)
    assert [write(size) for size in (N, M, (M - N) // 3, dims.minimum(N, 5) * M)] == [7, 3, -2, 15]
    with pytest.raises(Error, match="--input-shape"):
        SizeWriter([((49,), (N * N,))], int, None, combine)(N)
