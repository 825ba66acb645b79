"""The builtins that are one of our ops under another name, for the reader and the writer alike."""

from pocketgraph.converter.formats.tflite.file import Activation
from pocketgraph.schema import ops
from pocketgraph.schema.ops import BinaryKind, Combine, Coordinates, Nearest, ReduceKind, UnaryKind

_SAME_NAME = "ABS CEIL COS ELU EXP FLOOR GELU HARD_SWISH LOG NEG ROUND RSQRT SIGN SIN SQRT TANH"

UNARY = {UnaryKind[code]: code for code in _SAME_NAME.split()} | {
    UnaryKind.SIGMOID: "LOGISTIC",
    UnaryKind.NOT: "LOGICAL_NOT",
}

CLAMPS: dict[ops.Bounds, str] = {ops.RELU.bounds: "RELU", ops.RELU6.bounds: "RELU6", (-1.0, 1.0): "RELU_N1_TO_1"}

ACTIVATIONS: dict[ops.Bounds, int] = {ops.UNBOUNDED: Activation.NONE} | {
    bounds: Activation[code] for bounds, code in CLAMPS.items()
}
"""The clamps that a layer or an arithmetic op can fuse."""

BINARY = {
    BinaryKind.ADD: "ADD",
    BinaryKind.SUB: "SUB",
    BinaryKind.MUL: "MUL",
    BinaryKind.DIV: "DIV",
    BinaryKind.FLOOR_DIV: "FLOOR_DIV",
    BinaryKind.MOD: "FLOOR_MOD",
    BinaryKind.POW: "POW",
    BinaryKind.MAXIMUM: "MAXIMUM",
    BinaryKind.MINIMUM: "MINIMUM",
    BinaryKind.ATAN2: "ATAN2",
    BinaryKind.PRELU: "PRELU",
    BinaryKind.XOR: "BITWISE_XOR",
}
LOGICAL = {BinaryKind.AND: "LOGICAL_AND", BinaryKind.OR: "LOGICAL_OR"}

REDUCTIONS = {
    ReduceKind.SUM: "SUM",
    ReduceKind.MEAN: "MEAN",
    ReduceKind.PROD: "REDUCE_PROD",
    ReduceKind.MAX: "REDUCE_MAX",
    ReduceKind.MIN: "REDUCE_MIN",
}
LOGICAL_REDUCTIONS = {ReduceKind.MAX: "REDUCE_ANY", ReduceKind.MIN: "REDUCE_ALL"}

SEGMENTS = {
    Combine.ADD: "UNSORTED_SEGMENT_SUM",
    Combine.MULTIPLY: "UNSORTED_SEGMENT_PROD",
    Combine.MAXIMUM: "UNSORTED_SEGMENT_MAX",
    Combine.MINIMUM: "UNSORTED_SEGMENT_MIN",
}

NEAREST = {
    Coordinates.ASYMMETRIC: Nearest.FLOOR,
    Coordinates.HALF_PIXEL: Nearest.HALF_UP,
    Coordinates.ALIGN_CORNERS: Nearest.HALF_UP,
}
"""How RESIZE_NEAREST_NEIGHBOR rounds under each convention."""

_OPTIONS = {
    **dict.fromkeys(("AVERAGE_POOL_2D", "L2_POOL_2D", "MAX_POOL_2D"), "Pool2DOptions"),
    **dict.fromkeys((*REDUCTIONS.values(), *LOGICAL_REDUCTIONS.values()), "ReducerOptions"),
    **dict.fromkeys(("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL"), "RandomOptions"),
    "BATCH_MATMUL": "BatchMatMulOptions",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTMOptions",
}


def options_table(code: str) -> str:
    """The name of the schema's table that holds a builtin's options."""
    return _OPTIONS.get(code) or f"{code.title().replace('_', '')}Options"
