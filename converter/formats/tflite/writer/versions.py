"""The lowest version that serves each use of a builtin, for the types and options that the writer gives it.

A runtime refuses an op whose version is newer than its kernel, and a delegate leaves it to the CPU.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pocketgraph.converter.formats.tflite.file import DeclaredTensor, Type

_F16, _F32, _I4, _I8, _I16 = Type.FLOAT16, Type.FLOAT32, Type.INT4, Type.INT8, Type.INT16
_I64, _U8, _U32, _BOOL = Type.INT64, Type.UINT8, Type.UINT32, Type.BOOL

_TYPE_GROUPS: dict[str, dict[Type, int]] = {
    "ARG_MAX ARG_MIN SUM": {_I8: 2},
    "AVERAGE_POOL_2D BATCH_MATMUL LOGISTIC MAX_POOL_2D MEAN MIRROR_PAD PAD PADV2": {_I8: 2, _I16: 3},
    "REDUCE_MAX REDUCE_MIN RELU6 SOFTMAX TANH": {_I8: 2, _I16: 3},
    "MAXIMUM MINIMUM RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR": {_I8: 2, _I16: 4},
    "ADD": {_I8: 2, _I16: 3, _I64: 4},
    "BROADCAST_TO": {**dict.fromkeys(Type, 2), _I8: 3, _I16: 3},
    "CONCATENATION": {_I8: 2, _I16: 3, _U32: 4},
    "CONV_2D": {_I8: 3, _I16: 4},
    "DEPTHWISE_CONV_2D": {_I8: 3, _I16: 5},
    "DEQUANTIZE": {_I8: 2, _I16: 3, _F16: 3, _I4: 6},
    "DYNAMIC_UPDATE_SLICE": {_I16: 4},
    "FLOOR_DIV": {_F32: 2},
    "FULLY_CONNECTED": {_I8: 4, _I16: 7},
    "GATHER": {_I8: 2, _BOOL: 3, _I16: 4},
    "GATHER_ND": {_I16: 3, _BOOL: 5},
    "LEAKY_RELU": {_I16: 2},
    "MUL": {_I8: 2, _I16: 4, _I64: 5},
    "RELU": {_I8: 2, _U8: 2},
    "SLICE": {_I8: 2, _I16: 4, _U32: 6},
    "STRIDED_SLICE": {_I8: 2, _BOOL: 3, _U32: 7},
    "SUB": {_I8: 2, _I64: 4, _I16: 5},
    "TRANSPOSE": {_I8: 2, _BOOL: 3, _I16: 5},
}
_BY_TYPE = {code: versions for codes, versions in _TYPE_GROUPS.items() for code in codes.split()}
"""The version that brought each type of the first input."""

_CAST_TYPES = {_U32: 2, _I8: 3, Type.UINT16: 4, _F16: 5, Type.FLOAT64: 5}


@dataclass(frozen=True, eq=False)
class Use:
    """A builtin with its tensors and options."""

    code: str
    inputs: Sequence[DeclaredTensor]
    outputs: Sequence[DeclaredTensor]
    options: Mapping[str, Any]

    @property
    def hybrid(self) -> bool:
        return self.inputs[0].type is _F32 and self.inputs[1].type in (_I4, _I8)

    @property
    def dilated(self) -> bool:
        return (self.options["dilation_h_factor"], self.options["dilation_w_factor"]) != (1, 1)

    @property
    def amplifies(self) -> bool:
        a, b, output = (tensor.scaling for tensor in (*self.inputs, *self.outputs))
        return bool(a and b and output and a.scales[0] * b.scales[0] >= output.scales[0])


_BY_FEATURE: dict[str, Callable[[Use], dict[int, object]]] = {
    "CAST": lambda use: {_CAST_TYPES.get(tensor.type, 1): True for tensor in (*use.inputs, *use.outputs)},
    "CONV_2D": lambda use: {5: use.hybrid, 6: use.inputs[0].shape[3] != use.inputs[1].shape[3]},
    "DEPTHWISE_CONV_2D": lambda use: {2: use.dilated, 6: use.hybrid},
    "FULLY_CONNECTED": lambda use: {5: use.options["keep_num_dims"], 9: use.hybrid, 12: use.inputs[1].blocks},
    "MUL": lambda use: {3: use.amplifies},
    "QUANTIZE": lambda use: {2: use.outputs[0].type is _I16},
    "RESIZE_BILINEAR": lambda use: {3: use.options["half_pixel_centers"]},
    "RESIZE_NEAREST_NEIGHBOR": lambda use: {3: any(use.options.values())},
    "SELECT_V2": lambda use: {2: use.outputs[0].type is _U32},
    "TRANSPOSE": lambda use: {4: len(use.inputs[0].shape) > 4},
    "TRANSPOSE_CONV": lambda use: {2: use.inputs[1].type is _I8, 3: len(use.inputs) == 4},
}
"""For each version, whether a use needs what it brought."""


def lowest_version(use: Use) -> int:
    versions = [1]
    if use.inputs:
        versions.append(_BY_TYPE.get(use.code, {}).get(use.inputs[0].type, 1))
    if use.code in _BY_FEATURE:
        versions += [version for version, needed in _BY_FEATURE[use.code](use).items() if needed]
    return max(versions)
