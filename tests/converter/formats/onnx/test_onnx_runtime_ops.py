"""ONNX Runtime's own ops, one at a time, each against that runtime's kernel."""

import numpy as np
import pytest

from pocketgraph.schema.types import DType
from tests.converter.formats.onnx.support import assert_close, floats, imported, integers, one_node, run_onnx
from tests.support import run_reference, sqnr


def check(op, inputs, free=1, outputs=1, **attributes):
    proto, feeds = one_node(f"com.microsoft.{op}", inputs, free, outputs, **attributes)
    model = imported(proto)
    assert_close(run_reference(model, *feeds), run_onnx(proto, *feeds))
    return model


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [("Relu", None), ("Tanh", None), ("LeakyRelu", [0.3]), ("HardSigmoid", [0.1, 0.4]), ("Clip", [-1.0, 0.5])],
)
@pytest.mark.parametrize("residual", [None, floats(1, 4, 3, 3)], ids=["plain", "residual"])
def test_fused_conv(activation, parameters, residual):
    inputs = floats(1, 4, 5, 5), floats(4, 2, 3, 3), floats(4), residual
    check(
        "FusedConv", inputs, activation=activation, activation_params=parameters, group=2, pads=[1] * 4, strides=[2, 2]
    )


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        *((name, {}) for name in ("Relu", "Sigmoid", "Softplus", "Softsign")),
        *((name, {"alpha": 0.3}) for name in ("LeakyRelu", "Elu", "ThresholdedRelu")),
        ("HardSigmoid", {"alpha": 0.1, "beta": 0.4}),
        ("Selu", {"alpha": 1.5, "gamma": 0.7}),
    ],
)
def test_fused_gemm(activation, parameters):
    named = {f"activation_{key}": value for key, value in parameters.items()}
    check("FusedGemm", [floats(3, 2), floats(4, 3), floats(4)], activation=activation, transA=1, transB=1, **named)


@pytest.mark.parametrize("flags", list(np.ndindex(2, 2, 2, 2)))
def test_fused_matmul(flags):
    named = dict(zip(("transA", "transB", "transBatchA", "transBatchB"), flags, strict=True))
    check("FusedMatMul", [floats(3, 3, 3, 3), floats(3, 3, 3, 3, seed=1)], free=2, alpha=0.5, **named)


def test_skip_norms():
    x, skip, vectors = floats(2, 3, 8), floats(2, 3, 8, seed=1), floats(3, 8)
    check("SkipLayerNormalization", [x, skip, *vectors], outputs=[0, 3])
    check("SkipSimplifiedLayerNormalization", [x, skip, *vectors[:2]], outputs=[0, 3], epsilon=0.1)


TOKENS, SEGMENTS = np.int32([[3, 1, 4], [1, 5, 0]]), np.int32([[0, 0, 1], [0, 1, 1]])
PADDING = np.int32([[1, 1, 1], [1, 1, 0]])


def test_embeddings():
    tables = floats(6, 8), floats(5, 8), floats(2, 8)
    check("EmbedLayerNormalization", [TOKENS, SEGMENTS, *tables, *floats(2, 8), PADDING], outputs=3)
    positions = np.int32([[4, 2, 3]])
    check("EmbedLayerNormalization", [TOKENS, None, *tables[:2], None, *floats(2, 8), None, positions], outputs=2)


def test_quantized_embeddings():
    stored = [integers(np.uint8, *shape) for shape in ((6, 8), (5, 8), (2, 8), (8,), (8,))]
    scales, zeros = np.float32([0.01, 0.02, 0.03, 0.004, 0.005]), np.uint8([100, 110, 120, 130, 140])
    check("QEmbedLayerNormalization", [TOKENS, SEGMENTS, *stored, PADDING, *scales, *zeros], outputs=2)


MASKS = {
    "none": None,
    "ends": np.int32([3, 2]),
    "ends and starts": np.int32([3, 2, 0, 1]),
    "keys": PADDING,
    "an empty row": np.int32([[1, 0, 1], [0, 0, 0]]),
    "pairs": np.int32([np.tril(np.ones((3, 3))), np.triu(np.ones((3, 3)))]),
}


@pytest.mark.parametrize("mask", MASKS)
def test_attention(mask):
    """The penalty is small, as float32 has few digits left for a score beside the default of -10,000."""
    inputs = floats(2, 3, 8), floats(8, 20) / 3, floats(20), MASKS[mask], None, floats(1, 2, 3, 3)
    check("Attention", inputs, num_heads=2, qkv_hidden_sizes=[4, 4, 12], mask_filter_value=-9.0, scale=0.3)


@pytest.mark.parametrize("cached", [0, 2])
def test_causal_attention(cached):
    mask = np.pad(PADDING, ((0, 0), (cached, 0)), constant_values=1)
    inputs = floats(2, 3, 8), floats(8, 24) / 3, floats(24), mask, floats(2, 2, 2, cached, 4)
    check("Attention", inputs, outputs=2, num_heads=2, unidirectional=1)


def test_quantized_attention():
    scales = np.float32(0.01), np.linspace(0.002, 0.01, 24, dtype=np.float32)
    zeros = np.uint8(120), np.full(24, 130, np.uint8)
    inputs = integers(np.uint8, 2, 3, 8), integers(np.uint8, 8, 24), floats(24), *scales, PADDING, *zeros
    check("QAttention", inputs, num_heads=2)


def test_multi_head_attention():
    query, (key, value), past = floats(2, 3, 8), floats(2, 2, 3, 8), floats(2, 2, 2, 5, 4)
    check("MultiHeadAttention", [query, key, value, floats(24), PADDING, floats(2, 2, 3, 3)], num_heads=2)
    check("MultiHeadAttention", [query, *past, floats(24)], num_heads=2)
    check("MultiHeadAttention", [query, key, value, None, None, None, *past], outputs=3, num_heads=2, unidirectional=1)


@pytest.mark.parametrize(
    ("length", "room", "lasts", "total"),
    [(3, 0, [2], 3), (1, 4, [4, 2], 5), (3, 2, [4], 5)],
    ids=["prompt", "a token for rows of two lengths", "second prompt"],
)
@pytest.mark.parametrize("options", [{}, {"do_rotary": 1, "local_window_size": 2}])
def test_group_query_attention(length, room, lasts, total, options):
    """What lies in a cache after a row's last position is not defined, so it is zero here."""
    batch, angles = len(lasts), floats(8, 8)
    past = floats(2, batch, 2, room, 16) * (np.arange(room)[:, None] <= np.reshape(lasts, (-1, 1, 1, 1)) - length)
    inputs = floats(batch, length, 64), *floats(2, batch, length, 32), *past, np.int32(lasts), np.int32(total)
    check(
        "GroupQueryAttention",
        [*inputs, np.cos(angles), np.sin(angles)],
        outputs=3,
        num_heads=4,
        kv_num_heads=2,
        **options,
    )


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(interleaved):
    tables, positions = (np.cos(floats(9, 2)), np.sin(floats(9, 2))), TOKENS.astype(np.int64)
    check("RotaryEmbedding", [floats(2, 3, 8), np.int64([4]), *tables], interleaved=interleaved)
    partly = {"num_heads": 2, "rotary_embedding_dim": 4, "interleaved": interleaved}
    check("RotaryEmbedding", [floats(2, 2, 3, 6), positions, *tables], **partly)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("zero", [False, True])
def test_weights_in_blocks(bits, zero):
    """Some scales are negative, one is 0, and the last block is not full."""
    scales = floats(5, 3) / 30 * (np.arange(3) != 1)
    zeros = integers(np.uint8, 5, -(-3 * bits // 8)) if zero else None
    inputs = floats(2, 40), integers(np.uint8, 5, 3, 2 * bits), scales, zeros, None, floats(5)
    model = check("MatMulNBits", inputs, K=40, N=5, bits=bits, block_size=16)
    assert model.graph.nodes[0].inputs[1].dtype is (DType.INT8 if bits == 8 else DType.INT4)
    table = integers(np.uint8, 5, 6 * bits), TOKENS % 5, scales, zeros
    check("GatherBlockQuantized", table, free=[1], bits=bits, block_size=16)


def test_weights_that_no_quantized_type_holds():
    x, packed, scales = floats(2, 32), integers(np.uint8, 5, 2, 8), floats(5, 2) / 9
    check("MatMulNBits", [x, packed, scales, floats(5, 2) + 8], K=32, N=5, block_size=16)
    check("MatMulNBits", [x, packed, scales, None, np.arange(32, dtype=np.int32) % 2], K=32, N=5, block_size=16)
    for kind in 0, 1:
        check("MatMulBnb4", [x, packed.ravel(), scales.ravel()], K=32, N=5, block_size=16, quant_type=kind)


def test_integer_product_to_float():
    operands = integers(np.uint8, 2, 3, 8), integers(np.uint8, 8, 4)
    scales, zeros = (np.float32(0.01), np.float32([1, 2, 3, 4]) / 99), (np.uint8(9), np.uint8([0, 99, 128, 255]))
    check("MatMulIntegerToFloat", [*operands, *scales, *zeros, floats(4)])


def test_integer_ops_with_channels_last():
    x, given, wanted = integers(np.uint8, 1, 5, 6, 3), (np.float32(0.1), np.uint8(9)), (np.float32(0.37), np.uint8(99))
    weight = integers(np.uint8, 4, 3, 2, 2), np.float32(0.001), np.uint8(128)
    check("QLinearConv", [x, *given, *weight, *wanted], channels_last=1)
    check("NhwcMaxPool", [x], kernel_shape=[2, 3], pads=[1, 0, 0, 1])
    check("QLinearAveragePool", [x, *given, *wanted], kernel_shape=[2, 3], channels_last=1)
    check("QLinearWhere", [x > 99, x, *given, x[:, ::-1], *wanted, *wanted], free=2)


@pytest.mark.parametrize("by_channel", [False, True])
def test_dynamic_lstm(by_channel):
    """ONNX Runtime rounds the activations too, which costs it all but some 35 dB."""
    shape = (2, 16) if by_channel else (2,)
    scaling = np.abs(floats(*shape)) / 300, np.full(shape, 120, np.uint8)
    weights = integers(np.uint8, 2, 8, 16), integers(np.uint8, 2, 4, 16)
    inputs = floats(5, 3, 8), *weights, floats(2, 32), None, *floats(2, 2, 3, 4), None, *scaling, *scaling
    proto, feeds = one_node("com.microsoft.DynamicQuantizeLSTM", inputs, 1, 3, hidden_size=4, direction="bidirectional")
    model = imported(proto)
    assert min(map(sqnr, run_onnx(proto, *feeds), run_reference(model, *feeds))) > 35
    layers = [node for node in model.graph.nodes if node.op.name == "lstm"]
    assert [node.inputs[i].dtype for node in layers for i in (3, 4)] == [DType.INT8] * 4
