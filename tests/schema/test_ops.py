"""Every backend is held to the ops' NumPy definitions, so those are held to PyTorch here."""

import tracemalloc

import numpy as np
import pytest

from pocketgraph.schema import ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.decomposition import with_compounds
from pocketgraph.schema.errors import Error
from pocketgraph.schema.types import DType
from tests.support import need, run_reference

torch = need("torch")
F = torch.nn.functional
generator = np.random.default_rng(0)


def floats(*shape, low=-2.0, high=2.0):
    return generator.uniform(low, high, shape).astype(np.float32)


def integers(*shape, low, high):
    return generator.integers(low, high, shape)


def nhwc(function):
    """PyTorch's function of channels-first images and weights, on channels-last ones."""
    return lambda *xs: function(*(x.permute(0, 3, 1, 2) if x.ndim == 4 else x for x in xs)).permute(0, 2, 3, 1)


UNARY = {
    "elu": F.elu,
    "softplus": F.softplus,
    "hard_sigmoid": F.hardsigmoid,
    "hard_swish": F.hardswish,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "not": torch.bitwise_not,
}
BINARY = {
    "floor_div": lambda a, b: torch.div(a, b, rounding_mode="floor"),
    "trunc_div": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "mod": torch.remainder,
    "prelu": lambda a, b: torch.where(a > 0, a, a * b),
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
}


def elementwise_cases():
    edges = np.array([0, -0.0, 0.5, 1.5, 2.5, -2.5, 3, -3, 30, -30, 1, -1], np.float32)
    for kind in ops.UnaryKind:
        x = integers(9, low=-9, high=9) if kind == "not" else np.concatenate([floats(40, low=-5, high=5), edges])
        yield ops.Unary(kind), [x], UNARY.get(kind) or getattr(torch, kind)
    whole = np.array([[-7], [7], [6], [0]]), np.array([2, -2, 3, -3])
    for kind in ops.BinaryKind:
        function = BINARY.get(kind) or getattr(torch, kind)
        if kind not in ("and", "or", "xor"):
            yield ops.Binary(kind), [floats(3, 1, 5), floats(4, 5)], function
        if kind not in ("div", "pow", "atan2", "prelu"):
            yield ops.Binary(kind), list(whole), function
    for kind in ops.CompareKind:
        yield ops.Compare(kind), [whole[0], np.array([7, 0])], getattr(torch, "eq" if kind == "equal" else kind)
    yield ops.RELU, [floats(9)], F.relu
    yield ops.RELU6, [floats(9, high=9)], F.relu6
    yield ops.Clamp((-0.5, 1)), [floats(9)], lambda x: x.clamp(-0.5, 1)
    yield ops.LeakyRelu(0.2), [floats(9)], lambda x: F.leaky_relu(x, 0.2)
    yield ops.Where(), [floats(3, 1) > 0, floats(4), floats(3, 4)], torch.where
    yield ops.Cast(DType.INT32), [floats(9, low=-9, high=9)], lambda x: x.int()


def dense_cases():
    x, channels = floats(2, 3, 8), [floats(8), floats(8)]
    yield ops.Linear(clamp=(0, 1)), [x, floats(5, 8), floats(5)], lambda *xs: F.linear(*xs).clamp(0, 1)
    yield ops.Matmul(), [floats(2, 1, 3, 4), floats(3, 4, 5)], torch.matmul
    yield ops.Matmul(transpose_b=True), [x, floats(5, 8)], lambda a, b: a @ b.T
    yield ops.LayerNorm(1e-3), [x, *channels], lambda x, w, b: F.layer_norm(x, (8,), w, b, 1e-3)
    yield ops.RmsNorm(1e-3), [x, channels[0]], lambda x, w: F.rms_norm(x, (8,), w, 1e-3)
    statistics = [floats(8), floats(8, low=0.1)]
    yield ops.BatchNorm(), [x[0], *channels, *statistics], lambda x, w, b, m, v: F.batch_norm(x, m, v, w, b)
    heads, attend = [floats(2, 2, 3, 4), floats(2, 2, 5, 4), floats(2, 2, 5, 6)], F.scaled_dot_product_attention
    mask = np.where([[0, 0, 1, 0, 1], [1, 1, 1, 1, 1], [0, 0, 0, 0, 0]], -np.inf, floats(3, 5)).astype(np.float32)
    yield ops.Attention(0.3), [*heads, mask], lambda *xs: attend(*xs, scale=0.3)
    yield ops.Attention(0.5, causal=True), heads, lambda *xs: attend(*xs, is_causal=True)


def spatial_cases():
    x = floats(2, 9, 8, 6)
    for groups in 1, 2, 6:
        weight, bias = floats(12, 3, 2, 6 // groups), floats(12)
        yield (
            ops.Conv((2, 1), (1, 2, 0, 1), (1, 2), groups),
            [x, weight, bias],
            nhwc(lambda x, w, b, g=groups: F.conv2d(F.pad(x, (0, 1, 1, 2)), w, b, (2, 1), 0, (1, 2), g)),
        )
    yield (
        ops.ConvTranspose((2, 3), (1, 0, 0, -1)),
        [x, floats(4, 3, 3, 6), floats(4)],
        nhwc(lambda x, w, b: F.conv_transpose2d(x, w.transpose(0, 1), b, (2, 3), (1, 0), (1, 1))),
    )
    around = 1, 1, 1, 1
    yield ops.MaxPool((3, 3), (2, 2), around), [x - 5], nhwc(lambda x: F.max_pool2d(x, 3, 2, 1))
    yield ops.AveragePool((3, 3), (2, 2), around, around), [x], nhwc(lambda x: F.avg_pool2d(x, 3, 2, 1))
    yield ops.AveragePool((3, 3), (2, 2), around, (2**63 - 1,) * 4), [x], nhwc(lambda x: F.avg_pool2d(x, 3, 2, 1))
    yield ops.AveragePool((3, 3), (2, 2), around), [x], nhwc(lambda x: F.avg_pool2d(x, 3, 2, 1, False, False))
    for interpolation, coordinates, mode, corners in [
        ("nearest", "asymmetric", "nearest", None),
        ("linear", "half_pixel", "bilinear", False),
        ("linear", "align_corners", "bilinear", True),
        ("cubic", "half_pixel", "bicubic", False),
    ]:
        yield (
            ops.Resize((13, 5), ops.Interpolation(interpolation), ops.Coordinates(coordinates)),
            [x],
            nhwc(lambda x, mode=mode, corners=corners: F.interpolate(x, (13, 5), mode=mode, align_corners=corners)),
        )


def movement_cases():
    x, positions = floats(3, 4, 5), integers(3, 2, 5, low=0, high=4)
    yield ops.Reshape((12, 5)), [x], lambda x: x.reshape(12, 5)
    yield ops.Transpose((2, 0, 1)), [x], lambda x: x.permute(2, 0, 1)
    yield ops.Broadcast((2, 3, 4)), [floats(3, 1)], lambda x: x.expand(2, 3, 4)
    yield ops.Concat(1), [x, x[:, :1]], lambda *xs: torch.cat(xs, 1)
    yield ops.Slice((1, 3, 0), (2, 2, 3), (1, -2, 2)), [x], lambda x: x[1:, [3, 1], ::2]
    yield ops.Pad((0, 1, 2), (0, 0, 1), value=7), [x], lambda x: F.pad(x, (2, 1, 1, 0), value=7)
    for ours, theirs in ("reflect", "reflect"), ("edge", "replicate"), ("wrap", "circular"):
        yield ops.Pad((0, 1, 2), (0, 0, 1), ops.PadMode(ours)), [x], lambda x, m=theirs: F.pad(x, (2, 1, 1, 0), m)
    yield ops.Size(7), [], lambda: torch.tensor(7)
    yield ops.Arange(7), [], lambda: torch.arange(7)
    yield ops.Gather(1), [x, np.array([[3, -1], [0, 2]])], lambda x, i: x[:, i]
    yield ops.GatherElements(1), [x, positions], lambda x, i: x.gather(1, i)
    pairs = np.array([[2, 3], [0, 1]])
    yield ops.GatherNd(), [x, pairs], lambda x, i: x[i[:, 0], i[:, 1]]
    yield ops.ScatterNd(), [x, pairs, floats(2, 5)], lambda x, i, u: x.index_put((i[:, 0], i[:, 1]), u)
    for combine, reduction in ("add", "sum"), ("multiply", "prod"), ("maximum", "amax"), ("minimum", "amin"):
        yield (
            ops.ScatterElements(1, ops.Combine(combine)),
            [x, positions, floats(3, 2, 5)],
            lambda x, i, u, reduction=reduction: x.scatter_reduce(1, i, u, reduction),
        )
    corner = np.array([0, 3, 0])  # Too far for a window of two rows, so it moves back to 2.
    yield ops.DynamicSlice((3, 2, 5)), [x, corner], lambda x, _: x[:, 2:]
    yield ops.UpdateSlice(), [x, floats(3, 2, 5), corner], lambda x, u, _: torch.cat([x[:, :2], u], 1)


def reduction_cases():
    x = floats(3, 4, 5)
    for kind, function in {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}.items():
        yield ops.Reduce(ops.ReduceKind(kind), (0, 2), True), [x], lambda x, f=function: f(x, (0, 2), True)
    yield ops.Reduce(ops.ReduceKind.PROD, (1,)), [x], lambda x: x.prod(1)
    for kind in ops.ArgKind:
        yield ops.ArgReduce(kind, 1), [np.rint(x)], lambda x, kind=kind: getattr(x, kind)(1)
    yield ops.Cumsum(1), [x], lambda x: x.cumsum(1)
    yield ops.TopK(2, 1, largest=False), [x], lambda x: x.topk(2, 1, largest=False)
    yield ops.Softmax(1), [100 * x], lambda x: x.softmax(1)
    yield ops.LogSoftmax(2), [100 * x], lambda x: x.log_softmax(2)
    yield ops.Rfft(), [floats(2, 10)], lambda x: torch.view_as_real(torch.fft.rfft(x))


CASES = [*elementwise_cases(), *dense_cases(), *spatial_cases(), *movement_cases(), *reduction_cases()]


def check(build, arrays, expected):
    b = Builder()
    outputs = build(b, [b.input(f"x{i}", x.shape, DType.of(x.dtype)) for i, x in enumerate(arrays)])
    expected = [x.detach().numpy() for x in (expected if isinstance(expected, tuple) else [expected])]
    for value, actual, wanted in zip(outputs, run_reference(b.graph(*outputs), *arrays), expected, strict=True):
        assert (value.shape, value.dtype.numpy) == (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(actual, wanted, rtol=2e-5, atol=1e-5)


@pytest.mark.parametrize(("op", "arrays", "function"), CASES, ids=[op.name for op, _, _ in CASES])
def test_an_op_and_its_decomposition_equal_pytorch(op, arrays, function):
    expected = function(*map(torch.tensor, arrays))
    check(lambda b, inputs: b.apply(op, inputs), arrays, expected)
    check(
        lambda b, inputs: [simpler] if (simpler := op.decompose(b, *inputs)) else b.apply(op, inputs), arrays, expected
    )


def test_lstm_equals_pytorch():
    torch.manual_seed(0)
    layer, x, state = torch.nn.LSTM(4, 3, batch_first=True), floats(2, 5, 4), [floats(2, 3), floats(2, 3)]
    w, r, input_bias, hidden_bias = (p.detach().numpy() for p in layer.parameters())
    every, (hidden, cell) = layer(torch.tensor(x), tuple(torch.tensor(s)[None] for s in state))
    arrays = [x, *state, w, r, input_bias + hidden_bias]
    check(lambda b, inputs: b.apply(ops.Lstm(), inputs), arrays, (every, hidden[0], cell[0]))


def test_gru_equals_pytorch():
    torch.manual_seed(0)
    layer, x, state = torch.nn.GRU(4, 3, batch_first=True), floats(2, 5, 4), floats(2, 3)
    every, hidden = layer(torch.tensor(x), torch.tensor(state)[None])
    arrays = [x, state, *(p.detach().numpy() for p in layer.parameters())]
    check(lambda b, inputs: b.apply(ops.Gru(), inputs), arrays, (every, hidden[0]))


def test_suppression_keeps_the_best_of_boxes_that_overlap():
    # The first two share 81 of 119 square units; the last scores too little.
    boxes = np.array([[0, 0, 10, 10], [1, 1, 11, 11], [20, 20, 30, 30], [40, 40, 50, 50]], np.float32)
    arrays = [boxes, np.array([0.5, 0.9, 0.7, 0.05], np.float32)]
    for threshold, kept, count in (0.68, [1, 2, 0], 2), (0.69, [1, 2, 0], 3):
        op = ops.NonMaxSuppression(3, threshold, 0.1)
        check(lambda b, inputs, op=op: b.apply(op, inputs), arrays, (torch.tensor(kept), torch.tensor(count)))


def test_no_op_is_left_unchecked():
    elsewhere = {"lstm", "gru", "non_max_suppression", "if", "while", "quantize", "dequantize", "reinterpret"}
    elsewhere |= {"cache_write", "cached_attention"}
    elsewhere |= {"bind_size", "non_zero", *ops.RandomKind, "roi_align", "bit_cast"}
    assert with_compounds(op.name for op, _, _ in CASES) | elsewhere == set(ops.NAMES)


def peak_bytes(function, *arrays):
    tracemalloc.start()
    try:
        return function(*arrays), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_long_attention_never_holds_all_its_scores():
    (query, key, value), mask = floats(3, 1, 2, 3000, 4), floats(3000)
    actual, peak = peak_bytes(ops.Attention(0.5, causal=True).compute, query, key, value, mask)
    assert peak < 2 * 3000 * 3000 * 4 / 3
    hidden = torch.tensor(mask) + torch.full((3000, 3000), -torch.inf).triu(1)
    expected = F.scaled_dot_product_attention(*map(torch.tensor, (query, key, value)), hidden, scale=0.5)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_a_long_filter_never_holds_all_its_windows(monkeypatch):
    monkeypatch.setattr(ops.spatial, "_TILE_ELEMENTS", 1 << 14)
    x, weight = floats(1, 1, 5000, 4), floats(2, 1, 200, 2)
    actual, peak = peak_bytes(ops.Conv(groups=2).compute, x, weight)
    assert peak < 10 * x.nbytes
    expected = nhwc(lambda x, weight: F.conv2d(x, weight, groups=2))(torch.tensor(x), torch.tensor(weight))
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("op", "shapes", "message"),
    [
        (ops.ADD, [(2, 3), (4,)], "do not broadcast"),
        (ops.Linear(), [(2, 3), (5, 4)], "its weight takes 4 features"),
        (ops.Conv(), [(1, 2, 2, 3), (4, 3, 3, 3)], "conv"),
        (ops.MaxPool((2, 2), (1, 2**31), (0, 0, 2**31, 0)), [(1, 2, 2, 3)], "padded input.*over the limit"),
        (
            ops.ConvTranspose((1, 2**31), (0, 0, 2**31, 0)),
            [(1, 2, 2, 3), (4, 3, 3, 3)],
            "before the crop.*over the limit",
        ),
        (ops.Reshape((5,)), [(2, 3)], "reshape"),
        (ops.Softmax(2), [(2, 3)], "axis 2 is not in"),
        (ops.Gather(), [(2, 3), (2,)], "cast them to int32 or int64"),
        (ops.Concat(0), [(2, 3), (2, 4)], "concat"),
        (ops.RELU, [], "cannot take 0 inputs"),
    ],
)
def test_an_op_refuses_inputs_that_it_cannot_take(op, shapes, message):
    b = Builder()
    with pytest.raises(Error, match=message):
        b.apply(op, [b.input(f"x{i}", shape) for i, shape in enumerate(shapes)])
