"""Uses of TFLite's ops that our exporter never writes, each as a function of a `Sketch`."""

import struct
from functools import partial

import numpy as np

from pocketgraph.converter.formats.tflite.file import Activation, Padding
from tests.converter.formats.tflite.files import tensor

F32, I32 = np.float32, np.int32


def lstm_direction(s, coupled=False, peepholes=False, projected=False):
    """Seventeen inputs: 3 features go into 5 cells."""
    size = 4 if projected else 5

    def gates(*shape):
        return [None if coupled else s.floats(*shape), *(s.floats(*shape) for _ in range(3))]

    peeps = gates(5)[:3] if peepholes else [None] * 3
    projection = [s.floats(4, 5), s.floats(4)] if projected else [None] * 2
    return [*gates(5, 3), *gates(5, size), *peeps, *gates(5), *projection], [s.variable(2, size), s.variable(2, 5)]


def lstm(s, code="UNIDIRECTIONAL_SEQUENCE_LSTM", shape=(2, 6, 3), normalized=False, options=None, **features):
    weights, states = lstm_direction(s, **features)
    norms = [s.floats(5) if normalized else None for _ in range(4)]
    options = {"fused_activation_function": Activation.TANH, "cell_clip": 1.5, "proj_clip": 0.8, **(options or {})}
    table = "LSTMOptions" if code == "LSTM" else None
    return s(code, s.input(*shape), *weights, *states, *norms, table=table, **options)


def two_way_lstm(s):
    (forward, first), (backward, second) = lstm_direction(s), lstm_direction(s, peepholes=True)
    inputs = s.input(6, 2, 3), *forward, *backward, *first, *second, *[None] * 9
    options = {"fused_activation_function": Activation.TANH, "merge_outputs": True}
    return s("BIDIRECTIONAL_SEQUENCE_LSTM", *inputs, table="BidirectionalSequenceLSTMOptions", **options)


def rnn_direction(s):
    return s.floats(5, 3), s.floats(5, 5) / 3, s.floats(5), s.variable(2, 5)


def rnn(code, table, shape, **options):
    return lambda s: s(code, s.input(*shape), *rnn_direction(s), table=table, fused_activation_function=1, **options)


def two_way_rnn(s):
    inputs = s.input(2, 6, 3), *rnn_direction(s), *rnn_direction(s), None, None, None
    options = {"table": "BidirectionalSequenceRNNOptions", "fused_activation_function": Activation.TANH}
    return s("BIDIRECTIONAL_SEQUENCE_RNN", *inputs, gives=(F32, F32), **options)


def svdf(s):
    inputs = s.input(2, 3), s.floats(8, 3), s.floats(8, 3), s.floats(4), s.variable(2, 24)
    return s("SVDF", *inputs, table="SVDFOptions", rank=2, fused_activation_function=Activation.RELU)


def integer_svdf(s):
    weights = s.constant(s.integers(8, 3), 0.01), s.constant(s.integers(8, 3, dtype=np.int16), 2.0**-15)
    rest = s.constant(s.integers(4).astype(I32) << 18, 2.0**-27), s.variable(2, 24, dtype=np.int16, scale=2.0**-12)
    options = {"table": "SVDFOptions", "rank": 2, "fused_activation_function": Activation.RELU}
    output = tensor(np.int8(0), 0.02, -128)
    return s("SVDF", s.given(s.integers(2, 3), 0.01, 3), *weights, *rest, gives=[output], **options)


def detection(s, **settings):
    anchors = np.hstack([s.random.uniform(0, 1, (60, 2)), s.random.uniform(0.3, 0.6, (60, 2))]).astype(F32)
    scores = s.given(s.random.uniform(0, 1, (1, 60, 4)).astype(F32))
    settings = {
        "y_scale": 10.0,
        "x_scale": 8.0,
        "h_scale": 5.0,
        "w_scale": 4.0,
        "num_classes": 3,
        "max_detections": 9,
        "max_classes_per_detection": 1,
        "nms_iou_threshold": 0.4,
        "nms_score_threshold": 0.1,
        **settings,
    }
    return s("TFLite_Detection_PostProcess", s.input(1, 60, 4), scores, anchors, gives=[F32] * 4, custom=settings)


def suppression(s, sigma=0):
    corners = s.random.uniform(0, 1, (30, 2)).astype(F32)
    inputs = s.given(np.hstack([corners, corners + 0.4])), s.input(30), I32(25), F32(0.3), F32(-0.5), F32(sigma)
    return s("NON_MAX_SUPPRESSION_V5", *inputs, gives=(I32, F32, I32))


def fourier(s, lengths):
    spectrum = s("RFFT2D", s.input(2, 3, 12), lengths, gives=[np.complex64])
    spectrum = s("RESHAPE", spectrum, [2, -1], gives=[np.complex64])
    return [s(code, spectrum) for code in ("REAL", "IMAG", "COMPLEX_ABS", "CAST")]


def speech_features(s):
    framing = {"window_size": 200, "stride": 90, "magnitude_squared": True}
    power = s("AudioSpectrogram", s.input(700, 1), custom=framing)
    bands = {"lower_frequency_limit": 20, "upper_frequency_limit": 4000, "filterbank_channel_count": 20}
    return power, s("Mfcc", power, I32(16000), custom={**bands, "dct_coefficient_count": 13})


def segments(code):
    return lambda s: s(code, s.input(5, 2), s.given(I32([2, 0, -1, 2, 0])), I32(4))


def sliced(begin, end, strides, **masks):
    return lambda s: s("STRIDED_SLICE", s.input(4, 5, 6), begin, end, strides, **masks)


def row_by_position(s):
    begin = s("PACK", I32(1), s.given(I32(-2)), gives=[I32], values_count=2)
    end = s("ADD", begin, [2, 1], gives=[I32], fused_activation_function=0)
    return s("STRIDED_SLICE", s.input(4, 5, 6), begin, end, [1, 1], shrink_axis_mask=2)


def pool(code):
    window = {"filter_height": 3, "filter_width": 2, "stride_h": 2, "stride_w": 3, "fused_activation_function": 1}
    return lambda s: s(code, s.input(1, 6, 7, 2), padding=Padding.SAME, **window)


def conv_3d(padding):
    steps = {"stride_d": 2, "stride_h": 1, "stride_w": 2, "dilation_d_factor": 2, "dilation_h_factor": 2}
    return lambda s: s(
        "CONV_3D", s.input(2, 7, 5, 6, 3), s.floats(3, 2, 3, 3, 4), s.floats(4), padding=padding, **steps
    )


def mediapipe_transpose_conv(s):
    options = struct.pack("<3i", 1, 2, 2)
    call = {"custom": options, "gives": [tensor(np.zeros((1, 8, 8, 2), F32))]}
    return s("Convolution2DTransposeBias", s.input(1, 4, 4, 3), s.floats(2, 2, 2, 3), s.floats(2), **call)


RECIPES = {
    "lstm": lstm,
    "lstm, time first": partial(lstm, shape=(6, 2, 3), options={"time_major": True}),
    "lstm with relu6": partial(lstm, options={"fused_activation_function": Activation.RELU6}),
    "lstm, coupled, with peepholes": partial(lstm, coupled=True, peepholes=True),
    "lstm, normalized and projected": partial(lstm, normalized=True, projected=True, peepholes=True),
    "lstm of one step": partial(lstm, code="LSTM", shape=(2, 3)),
    "lstm both ways": two_way_lstm,
    "rnn of one step": rnn("RNN", "RNNOptions", (2, 3)),
    "rnn": rnn("UNIDIRECTIONAL_SEQUENCE_RNN", "SequenceRNNOptions", (6, 2, 3), time_major=True),
    "rnn both ways": two_way_rnn,
    "svdf": svdf,
    "svdf on integers": integer_svdf,
    "detection": detection,
    "detection of two classes each": partial(detection, max_classes_per_detection=2),
    "detection by class": partial(detection, use_regular_nms=True, detections_per_class=4),
    "detection by class, too few": partial(detection, use_regular_nms=True, detections_per_class=2),
    "suppression": suppression,
    "fft, padded": partial(fourier, lengths=[1, 16]),
    "fft in two dimensions, cut": partial(fourier, lengths=[4, 8]),
    "speech features": speech_features,
    "conv 3d, same": conv_3d(Padding.SAME),
    "conv 3d, valid": conv_3d(Padding.VALID),
    "mediapipe's transposed convolution": mediapipe_transpose_conv,
    **{code.lower(): pool(code) for code in ("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D")},
    **{f"segment {kind.lower()}": segments(f"UNSORTED_SEGMENT_{kind}") for kind in ("SUM", "PROD", "MAX", "MIN")},
    "sorted segments": lambda s: s("SEGMENT_SUM", s.input(4, 2), [0, 0, 1, 2]),
    "slice backwards": sliced([-1, 3, 0], [0, -9, 0], [-2, -1, 4], end_mask=4),
    "slice with a shrunk axis": sliced([0, -2], [0, -1], [1, 1], begin_mask=1, end_mask=1, shrink_axis_mask=2),
    "slice with an ellipsis": sliced([0, 0, 1], [0, 0, 4], [1, 1, 2], ellipsis_mask=2, new_axis_mask=1),
    "slice at a computed position": row_by_position,
    "split": lambda s: s("SPLIT", I32(-1), s.input(2, 6), gives=[F32] * 3, num_splits=3),
    "split unevenly": lambda s: s("SPLIT_V", s.input(2, 6), [1, -1], I32(1), gives=[F32] * 2, num_splits=2),
    "pack": lambda s: s("PACK", s.input(2, 3), s.input(2, 3), axis=-1, values_count=2),
    "unpack": lambda s: s("UNPACK", s.input(3, 2, 4), gives=[F32] * 2, axis=1, num=2),
    "squeeze": lambda s: s("SQUEEZE", s.input(1, 3, 1), squeeze_dims=(-1,)),
    "tile": lambda s: s("TILE", s.input(2, 1, 3), [2, 3, 2]),
    "reverse": lambda s: s("REVERSE_V2", s.input(2, 3, 4), [1]),
    "reverse sequences": lambda s: s("REVERSE_SEQUENCE", s.input(2, 5, 3), s.given(I32([3, 5])), seq_dim=1),
    "depth to space": lambda s: s("DEPTH_TO_SPACE", s.input(2, 2, 3, 8), block_size=2),
    "space to depth": lambda s: s("SPACE_TO_DEPTH", s.input(2, 4, 6, 3), block_size=2),
    "space to batch": lambda s: s("SPACE_TO_BATCH_ND", s.input(2, 3, 5, 2), [2, 3], [[1, 0], [0, 1]]),
    "batch to space": lambda s: s("BATCH_TO_SPACE_ND", s.input(12, 2, 2, 2), [2, 3], [[1, 0], [0, 1]]),
    "gather in batches": lambda s: s(
        "GATHER", s.input(2, 3, 4, 2), s.given(I32([[3, 0], [1, 1]])), axis=2, batch_dims=1
    ),
    "scatter": lambda s: s("SCATTER_ND", s.given(I32([[1], [3], [1]])), s.input(3, 2), [4, 2]),
    "sparse to dense": lambda s: s(
        "SPARSE_TO_DENSE", s.given(I32([[0, 1], [2, 0]])), [3, 2], s.input(2), F32(7), validate_indices=False
    ),
    "one hot": lambda s: s("ONE_HOT", s.given(I32([[0, 2], [-1, 1]])), I32(3), F32(5), F32(-1), axis=1),
    "select rows": lambda s: s("SELECT", s.given([True, False]), s.input(2, 2), s.input(2, 2)),
    "diagonal": lambda s: s("MATRIX_DIAG", s.input(2, 3)),
    "set diagonal": lambda s: s("MATRIX_SET_DIAG", s.input(2, 3, 4), s.input(2, 3)),
    "bucketize": lambda s: s("BUCKETIZE", s.given(F32([-2, -1, 0, 0.5, 3])), gives=[I32], boundaries=F32([-1, 0.5])),
    "right shift": lambda s: s("RIGHT_SHIFT", s.given(I32([-7, 99, -1, 5])), [1, 3, 30, 0], gives=[I32]),
    "bitcast": lambda s: s("BITCAST", s.given(I32([-7, 99])), gives=[np.uint32]),
    "cumulative sum": lambda s: s("CUMSUM", s.input(2, 5), I32(-1), exclusive=True, reverse=True),
    "mean of integers": lambda s: s("MEAN", s.given(I32([[-7, 2], [3, 4]])), [1], gives=[I32], keep_dims=True),
    "integer division": lambda s: s("DIV", s.given(I32([-7, 7])), [2, 2], gives=[I32], fused_activation_function=0),
    "squared difference": lambda s: s("SQUARED_DIFFERENCE", s.input(2, 3), s.input(3)),
    "add several": lambda s: s("ADD_N", s.input(3), s.input(3), s.input(3)),
    "softmax with beta": lambda s: s("SOFTMAX", s.input(2, 5), beta=0.3),
    "l2 normalization": lambda s: s("L2_NORMALIZATION", s.input(2, 5), table="L2NormOptions"),
    "local response": lambda s: s(
        "LOCAL_RESPONSE_NORMALIZATION", s.input(1, 2, 3, 7), radius=2, bias=1.5, alpha=0.3, beta=0.75
    ),
    "fake quantization": lambda s: s("FAKE_QUANT", s.input(50), min=-0.9, max=1.3, num_bits=4),
    "transposed matrices": lambda s: s("BATCH_MATMUL", s.input(2, 4, 3), s.input(1, 5, 4), adj_x=True, adj_y=True),
    "flattening dense layer": lambda s: s("FULLY_CONNECTED", s.input(2, 3, 4), s.floats(5, 12), None, keep_num_dims=0),
    "range": lambda s: s("ADD", s("RANGE", F32(1), F32(-1), F32(-0.7)), s.input(3), fused_activation_function=0),
    "fill to a shape": lambda s: s("FILL", s("SHAPE", s.input(2, 3), gives=[I32], out_type=2), s.input()),
}
