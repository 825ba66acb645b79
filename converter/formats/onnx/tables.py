"""What ONNX's types and names are in our terms, for the reader and the writer."""

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from pocketgraph.schema import ops
from pocketgraph.schema.errors import Error
from pocketgraph.schema.types import Array, DType

DTYPES: dict[int, DType] = {
    TensorProto.FLOAT: DType.FLOAT32,
    TensorProto.FLOAT16: DType.FLOAT16,
    TensorProto.DOUBLE: DType.FLOAT64,
    TensorProto.INT8: DType.INT8,
    TensorProto.INT16: DType.INT16,
    TensorProto.INT32: DType.INT32,
    TensorProto.INT64: DType.INT64,
    TensorProto.UINT8: DType.UINT8,
    TensorProto.UINT16: DType.UINT16,
    TensorProto.UINT32: DType.UINT32,
    TensorProto.UINT64: DType.UINT64,
    TensorProto.BOOL: DType.BOOL,
}
CODES = {dtype: code for code, dtype in DTYPES.items()}
FOUR_BIT: dict[int, DType] = {TensorProto.INT4: DType.INT8, TensorProto.UINT4: DType.UINT8}

REDUCTIONS = {
    "none": ops.Combine.REPLACE,
    "add": ops.Combine.ADD,
    "mul": ops.Combine.MULTIPLY,
    "max": ops.Combine.MAXIMUM,
    "min": ops.Combine.MINIMUM,
}
COMPARISONS = {
    "Equal": ops.CompareKind.EQUAL,
    "Less": ops.CompareKind.LESS,
    "LessOrEqual": ops.CompareKind.LESS_EQUAL,
    "Greater": ops.CompareKind.GREATER,
    "GreaterOrEqual": ops.CompareKind.GREATER_EQUAL,
}

LSTM_GATES, GRU_GATES = (0, 3, 1, 2), (1, 0, 2)
"""Which of our gates each of ONNX's is. Those are input, output, forget and cell, or update, reset and new."""


def dtype_of(code: int, known: dict[int, DType] = DTYPES) -> DType:
    if code not in known:
        name = TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else code
        raise Error(f"the type {name} is not supported; export with float32, float16, integers or bool")
    return known[code]


def gate_rows(count: int, gates: Sequence[int]) -> Array:
    """For each of the `count` rows of a recurrent layer's weight in ONNX, which row of ours it is."""
    return np.arange(count).reshape(len(gates), -1)[list(gates)].ravel()
