"""ONNX's element types and stored tensors, those in external files too."""

from __future__ import annotations

import math
import os
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from pocketgraph.schema import limits
from pocketgraph.schema.errors import Error, located, quoted, require
from pocketgraph.schema.files import reading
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
_STORED = {**DTYPES, **FOUR_BIT, TensorProto.BFLOAT16: DType.FLOAT32}
"""Constants may also have the types that widen without loss."""


def dtype_of(code: int, known: dict[int, DType] = DTYPES) -> DType:
    if code not in known:
        name = TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else code
        raise Error(f"the type {name} is not supported; export with float32, float16, integers or bool")
    return known[code]


def text(field: str | bytes) -> str:
    """Protobuf hands over a string that is not UTF-8 as bytes."""
    return field if isinstance(field, str) else field.decode(errors="backslashreplace")


@dataclass
class TensorReader:
    model: Path | None
    """The model's file, beside which any external data lies."""
    _external_bytes: int = 0

    def dense(self, tensor: Any) -> Array:
        with located(f"tensor {quoted(text(tensor.name))}"):
            dtype = dtype_of(tensor.data_type, _STORED)
            _check_shape(tuple(tensor.dims), dtype)
            if tensor.data_location == TensorProto.EXTERNAL:
                tensor = TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=self._external(tensor))
            try:
                array = numpy_helper.to_array(tensor)
            except (ValueError, TypeError, OverflowError) as error:
                raise Error(f"its data do not fill the shape {tuple(tensor.dims)}; the file is damaged") from error
            return np.asarray(array.view(np.uint8) != 0 if dtype is DType.BOOL else array, dtype.numpy)

    def sparse(self, tensor: Any) -> Array:
        values, indices, shape = self.dense(tensor.values), self.dense(tensor.indices), tuple(tensor.dims)
        _check_shape(shape, DType.of(values.dtype))
        array = np.zeros(shape, values.dtype)
        try:
            array.put(indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape), values)
        except (ValueError, TypeError, IndexError) as error:
            raise Error(f"the indices of {quoted(text(tensor.values.name))} are damaged") from error
        return array

    def _external(self, tensor: Any) -> bytes:
        entries = {text(entry.key): text(entry.value) for entry in tensor.external_data}
        path = self._beside_model(entries.get("location", ""))
        bits = 4 if tensor.data_type in FOUR_BIT else DTYPES.get(tensor.data_type, DType.FLOAT16).bits
        length = (math.prod(tensor.dims) * bits + 7) // 8
        offset = entries.get("offset", "0")
        require(offset.isdecimal() and len(offset) < 20, f"its offset is {quoted(offset)}; the file is damaged")
        require(entries.get("length", "0") in ("0", str(length)), "its length is not its shape's; the file is damaged")
        self._external_bytes += length
        limits.FILE_BYTES.check(self._external_bytes, "the model's external data")
        with reading(path):
            status = path.stat()
            require(stat.S_ISREG(status.st_mode), f"its data are in {quoted(path)}, which is not a file")
            require(int(offset) + length <= status.st_size, f"{quoted(path)} is cut short; copy it again")
            with path.open("rb") as file:
                file.seek(int(offset))
                return file.read(length)

    def _beside_model(self, location: str) -> Path:
        """A download cache links the model and its data to one other folder, so the model's real folder counts too."""
        if self.model is None:
            raise Error(f"its data are in the file {quoted(location)}; give the model's path")
        outside = f"its data are at {quoted(location)}, outside the model's folder; keep them beside the model"
        require("\0" not in location and not os.path.isabs(location) and ".." not in Path(location).parts, outside)
        path = Path(os.path.realpath(self.model.parent / location))
        folders = os.path.realpath(self.model.parent), os.path.dirname(os.path.realpath(self.model))
        require(any(map(path.is_relative_to, folders)), outside)
        return path


def _check_shape(shape: tuple[int, ...], dtype: DType) -> None:
    limits.RANK.check(len(shape), "it")
    require(min(shape, default=0) >= 0, f"its shape is {shape}; the file is damaged")
    limits.TENSOR_BYTES.check(math.prod(size or 1 for size in shape) * dtype.bits // 8, "it")
