"""Stored tensors, those in external files too."""

from __future__ import annotations

import math
import os
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from pocketgraph.converter.formats.onnx.nodes import text
from pocketgraph.converter.formats.onnx.tables import DTYPES, FOUR_BIT, dtype_of
from pocketgraph.schema import limits
from pocketgraph.schema.errors import Error, located, quoted, require
from pocketgraph.schema.files import reading
from pocketgraph.schema.types import Array, DType

_STORED = {**DTYPES, **FOUR_BIT, TensorProto.BFLOAT16: DType.FLOAT32}
"""Constants may also have the types that widen without loss."""
_STORES = "blobs", "objects"
"""What Hugging Face's cache and git-annex call the folder that holds the files' contents."""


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
        if self.model is None:
            raise Error(f"its data are in the file {quoted(location)}; give the model's path")
        outside = f"its data are at {quoted(location)}, outside the model's folder; keep them beside the model"
        require("\0" not in location and not os.path.isabs(location) and ".." not in Path(location).parts, outside)
        path = Path(os.path.realpath(self.model.parent / location))
        require(any(map(path.is_relative_to, _own_folders(self.model))), outside)
        return path


def _own_folders(model: Path) -> list[Path]:
    """Where a model may keep data, once links are followed. An archive can bring links, so they alone prove nothing.

    In a download cache, the model and its data are links into one store, which is then the model's own too.
    """
    folder, target = Path(os.path.realpath(model.parent)), Path(os.path.realpath(model))
    stores = [parent for parent in target.parents if parent.name in _STORES and not folder.is_relative_to(parent)]
    return [folder, target.parent, *stores[:1]]


def _check_shape(shape: tuple[int, ...], dtype: DType) -> None:
    limits.RANK.check(len(shape), "it")
    require(min(shape, default=0) >= 0, f"its shape is {shape}; the file is damaged")
    limits.TENSOR_BYTES.check(math.prod(size or 1 for size in shape) * dtype.bits // 8, "it")
