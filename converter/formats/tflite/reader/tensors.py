"""A TFLite tensor's type and contents, in our terms. Quantized uint8 becomes int8 that stands for the same numbers."""

from __future__ import annotations

import math

import numpy as np

from pocketgraph.converter.formats.tflite.file import ABSENT, DTYPES, DeclaredTensor, Subgraph, Type
from pocketgraph.converter.formats.tflite.quantization import in_type
from pocketgraph.schema.errors import Error, require
from pocketgraph.schema.graph import Value, constant
from pocketgraph.schema.types import Array, DType, Quantization, TensorType, unpack_int4
from pocketgraph.schema.verify import check_value

_LEAST_SCALE = np.float32(1e-30)
"""Stands for a scale of zero, which some converters give to a channel of zeros."""


def dtype_of(tensor: DeclaredTensor) -> DType:
    if tensor.type not in DTYPES:
        raise Error(f"tensors of type {tensor.type.name.lower()} are not supported here; change the source model")
    return DTYPES[tensor.type]


def stored_quantization(tensor: DeclaredTensor) -> Quantization | None:
    """As the file has it. A bias has none here, since kernels take its scale from their other inputs."""
    scaling = tensor.scaling
    if scaling is None or tensor.type not in (Type.INT4, Type.INT8, Type.UINT8, Type.INT16):
        return None
    scales = np.where(scaling.scales == 0, _LEAST_SCALE, scaling.scales)
    axis = None if scales.size == 1 else 0 if len(tensor.shape) == 1 else scaling.axis
    return Quantization(dtype_of(tensor), scales, scaling.zero_points if scaling.zero_points.size else 0, axis)


def inner_quantization(tensor: DeclaredTensor) -> Quantization | None:
    """As the graph has it."""
    found = stored_quantization(tensor)
    return in_type(found, DType.INT8) if found and found.dtype is DType.UINT8 else found


def inner_type(tensor: DeclaredTensor) -> TensorType:
    found = inner_quantization(tensor)
    return TensorType(found.dtype if found else dtype_of(tensor), tensor.shape, found)


def elements(tensor: DeclaredTensor) -> Array:
    if tensor.type is Type.BFLOAT16:
        return (_raw(tensor, DType.UINT16).astype(np.uint32) << 16).view(np.float32)
    return _raw(tensor, DType.UINT8) != 0 if tensor.type is Type.BOOL else _raw(tensor, dtype_of(tensor))


def _raw(tensor: DeclaredTensor, dtype: DType) -> Array:
    data = np.empty(0, np.uint8) if tensor.data is None else tensor.data
    check_value(Value(tensor.name, TensorType(DType.INT8, tensor.shape)))
    needed = (math.prod(tensor.shape) * dtype.bits + 7) // 8
    require(data.size >= needed, f"it has {data.size} bytes of data, but its shape needs {needed}; export it again")
    if dtype is DType.INT4:
        return unpack_int4(data[:needed], tensor.shape)
    return np.require(data[:needed].view(dtype.numpy).reshape(tensor.shape), requirements="A")


def constant_of(tensor: DeclaredTensor, subgraph: Subgraph) -> Value:
    stored, found = elements(tensor), inner_quantization(tensor)
    if tensor.blocks is not None:
        scales = elements(subgraph.tensors[tensor.blocks.scales]).astype(np.float32)
        offsets = 0 if tensor.blocks.zero_points == ABSENT else elements(subgraph.tensors[tensor.blocks.zero_points])
        require(tensor.shape and tensor.blocks.size > 0, "its blocks are empty; export the model again")
        scales = np.where(scales == 0, _LEAST_SCALE, scales)
        found = Quantization(dtype_of(tensor), scales, offsets, len(tensor.shape) - 1, tensor.blocks.size)
    elif found is not None and tensor.type is Type.UINT8:
        stored = (stored ^ np.uint8(128)).view(np.int8)
    value = constant(stored, found, tensor.name)
    check_value(value)
    return value
