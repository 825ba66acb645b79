"""Every op's derivatives against finite differences, in float64: reverse, forward, second order, and as a graph."""

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.converter import passes
from pocketgraph.converter.eager.capture.model import capture
from pocketgraph.converter.eager.core.tensor import apply_many
from pocketgraph.schema import ops
from pocketgraph.schema.decomposition import with_compounds
from pocketgraph.schema.types import DType
from tests.support import run_reference

RANDOM = np.random.default_rng(0)


def real(*shape):
    return RANDOM.standard_normal(shape)


def between(low, high, *shape):
    return RANDOM.uniform(low, high, shape)


def unary(kind):
    low, high = {"asin": (-0.9, 0.9), "acos": (-0.9, 0.9), "atanh": (-0.9, 0.9), "tan": (-1, 1)}.get(kind, (-4, 4))
    above_one = kind in ("log", "log2", "log10", "log1p", "sqrt", "rsqrt", "acosh")
    return ops.Unary(kind), between(1.1 if above_one else low, high, 9)


def recurrent(gates):
    return real(3 * gates, 2), real(3 * gates, 3), real(3 * gates)


INDICES, COORDINATES = np.int64([[2, 0, -1], [1, 1, 0]]), np.int64([[1, 2], [0, 0], [1, 2]])
NO_GRADIENT = {
    *("not", "and", "or", "xor", *ops.CompareKind, *ops.ArgKind, "size", "arange", "non_max_suppression"),
    *("bind_size", "non_zero", *ops.RandomKind, "roi_align", "bit_cast"),
    *("quantize", "dequantize", "reinterpret"),  # They pass a gradient straight through: see test_capture.py.
    *("if", "while"),  # See test_control.py.
    *("cache_write", "cached_attention"),  # Decoding is inference only.
}
CASES = [
    *(unary(kind) for kind in ops.UnaryKind if kind not in NO_GRADIENT),
    *(
        (ops.Binary(kind), between(0.2, 3, 2, 1, 3) if kind == "pow" else real(2, 1, 3) * 3, between(0.5, 2, 4, 1))
        for kind in ops.BinaryKind
        if kind not in NO_GRADIENT
    ),
    (ops.Binary(ops.BinaryKind.ADD, (0.0, 1.0)), real(9), real()),
    *((op, real(9) * 5) for op in (ops.RELU, ops.RELU6, ops.Clamp((-2.0, 3.0)), ops.LeakyRelu(0.2))),
    (ops.Where(), real(2, 3) > 0, real(3), real(2, 1)),
    (ops.Cast(DType.FLOAT64), real(3)),
    (ops.Reshape((3, 2)), real(6)),
    (ops.Transpose((2, 0, 1)), real(2, 3, 4)),
    (ops.Broadcast((2, 3, 4)), real(3, 1)),
    (ops.Concat(1), real(2, 1), real(2, 3), real(2, 2)),
    (ops.Slice((1, 6), (2, 3), (2, -2)), real(5, 8)),
    *((ops.Pad((1, 0), (2, 3), mode, 1.5), real(3, 4)) for mode in ops.PadMode),
    (ops.Gather(1), real(2, 3, 2), INDICES),
    (ops.GatherElements(1), real(3, 3), INDICES),
    (ops.GatherNd(), real(2, 3, 2), COORDINATES),
    (ops.GatherNd(1), real(3, 2, 3), COORDINATES),
    *((ops.ScatterElements(1, combine), real(2, 3), INDICES, real(2, 3)) for combine in ops.Combine),
    *((ops.ScatterNd(combine), real(2, 3, 2), COORDINATES, real(3, 2)) for combine in ops.Combine),
    (ops.DynamicSlice((2, 2)), real(3, 4), np.int64([1, 7])),
    (ops.UpdateSlice(), real(3, 4), real(2, 2), np.int64([1, 1])),
    *((ops.Reduce(kind, (0, 2), kind == "max"), real(2, 3, 2)) for kind in ops.ReduceKind),
    (ops.Reduce(ops.ReduceKind.PROD, (1,)), np.float64([[2, 0, 3], [1, 2, 3]])),
    *((op, real(2, 4, 3)) for op in (ops.Cumsum(1), ops.TopK(2, 1), ops.Softmax(1), ops.LogSoftmax(0), ops.Rfft())),
    (ops.Linear((0.0, 6.0)), real(2, 3, 4), real(5, 4), real(5)),
    (ops.Matmul(), real(2, 3, 4), real(4, 2)),
    (ops.Matmul(True), real(2, 1, 3, 4), real(3, 2, 4)),
    (ops.BatchNorm(), real(2, 3), real(3), real(3), real(3), between(1, 2, 3)),
    (ops.LayerNorm(), real(2, 4), real(4), real(4)),
    (ops.RmsNorm(), real(2, 4), real(4)),
    (ops.Attention(0.7, True), real(1, 2, 3, 2), real(1, 2, 4, 2), real(1, 2, 4, 3), real(3, 4)),
    (ops.Lstm(True, 0.5), real(2, 2, 2), real(2, 3), real(2, 3), *recurrent(4)),
    *((ops.Gru(False, after), real(2, 2, 2), real(2, 3), *recurrent(3), real(9)) for after in (False, True)),
    (ops.Conv((1, 1), (1, 0, 3, 1), (2, 1), clamp=(0.0, 6.0)), real(2, 5, 4, 2), real(3, 2, 3, 2), real(3)),
    (ops.Conv((2, 3), (0, 1, 1, 0), (1, 2), 2), real(2, 6, 7, 4), real(6, 2, 2, 2)),
    (ops.Conv((2, 2), (1, 1, 1, 1), groups=3), real(1, 4, 4, 3), real(3, 3, 3, 1)),
    (ops.ConvTranspose((2, 3), (1, -1, 0, 2), (2, 1), 2), real(2, 3, 2, 4), real(6, 2, 3, 2), real(6)),
    (ops.MaxPool((2, 2), (2, 2)), real(1, 5, 4, 2)),
    (ops.MaxPool((3, 2), (2, 1), (1, 1, 0, 1), (1, 2)), real(1, 5, 4, 2)),
    (ops.AveragePool((3, 2), (2, 2), (1, 2, 0, 1), (1, 1, 0, 0)), real(1, 5, 5, 2)),
    *((ops.Resize((5, 2), kind, ops.Coordinates.HALF_PIXEL), real(1, 3, 4, 2)) for kind in ops.Interpolation),
]


def test_no_op_is_forgotten():
    """A compound op is differentiated through its parts, so it needs no case."""
    assert set(ops.NAMES) - {op.name for op, *_ in CASES} - with_compounds(()) == NO_GRADIENT


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].name)
def test_derivatives_are_the_finite_differences(case):
    op, *operands = case
    point = [x for x in operands if x.dtype.kind == "f"]
    random = np.random.default_rng(1)

    def loss(*variables):
        given = iter(variables)
        outputs = apply_many(op, *(next(given) if x.dtype.kind == "f" else pg.tensor(x) for x in operands))
        # The sine makes even a linear op's gradient depend on its input, which the second derivative then tests.
        return sum((y + pg.arange(y.numel()).view(y.shape)).sin().sum() for y in outputs if y.dtype.is_float)

    def difference(function, direction, step=1e-6):
        moved = ([pg.tensor(x + h * d) for x, d in zip(point, direction, strict=True)] for h in (step, -step))
        ahead, behind = (np.asarray(function(*each)) for each in moved)
        return pytest.approx((ahead - behind) / (2 * step), rel=1e-5, abs=1e-6)

    gradient = pg.grad(loss, range(len(point)))
    grads = gradient(*point)
    assert [grad.shape for grad in grads] == [x.shape for x in point]
    for i, grad in enumerate(grads):
        direction = [random.standard_normal(x.shape) * (j == i) for j, x in enumerate(point)]
        expected = difference(loss, direction)
        assert (grad.numpy() * direction[i]).sum() == expected
        assert pg.jvp(loss, point, direction)[1].item() == expected

    def flat_gradient(*variables):
        return pg.cat([grad.flatten() for grad in gradient(*variables)])

    direction = [random.standard_normal(x.shape) for x in point]
    assert pg.jvp(flat_gradient, point, direction)[1].numpy() == difference(flat_gradient, direction)

    (from_graph,) = run_reference(passes.optimize(capture(flat_gradient, [*map(pg.tensor, point)])), *point)
    assert from_graph == pytest.approx(flat_gradient(*point).numpy(), rel=1e-6, abs=1e-6)
