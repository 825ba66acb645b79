"""Arrays in `.npy` and `.npz` files, read without unpickling, and memory-mapped where the file allows."""

import io
import math
import struct
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import numpy as np

from pocketgraph.schema import files, limits
from pocketgraph.schema.errors import Error, require
from pocketgraph.schema.types import Array

SUFFIXES = ".npy", ".npz"

_LOCAL_HEADER = struct.Struct("<26xHH")  # Of a zip member: the lengths of the name and extra field that follow it.


def read_arrays(path: Path) -> dict[str, Array]:
    """By name; the one array of a `.npy` file has the empty name."""
    try:
        with files.reading(path), open(path, "rb") as file:
            if path.suffix.lower() == ".npy":
                return {"": _read(file, mappable=True)}
            with zipfile.ZipFile(file) as archive:
                return {m.filename.removesuffix(".npy"): _member(file, archive, m) for m in archive.infolist()}
    except (ValueError, EOFError, SyntaxError, RuntimeError, struct.error, zipfile.BadZipFile, zlib.error) as error:
        raise Error(f"it is not a whole {path.suffix} file ({error}); save it again with NumPy") from error


def _member(file: IO[bytes], archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    if member.compress_type != zipfile.ZIP_STORED:
        with archive.open(member) as stream:
            return _read(stream, mappable=False)
    file.seek(member.header_offset)
    file.seek(sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))), io.SEEK_CUR)
    return _read(file, mappable=True)


def _read(stream: IO[bytes], mappable: bool) -> Array:
    old = np.lib.format.read_magic(stream) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
    shape, fortran, dtype = read_header(stream)
    require(dtype.kind in "biuf", f"it holds {dtype}, not plain numbers; save one array of equal-sized samples")
    size = math.prod(shape) * dtype.itemsize
    if mappable and size:
        return np.memmap(stream, dtype, "r", stream.tell(), shape, "F" if fortran else "C").view(np.ndarray)
    limits.TENSOR_BYTES.check(size, "its array")
    return np.frombuffer(stream.read(size), dtype).reshape(shape, order="F" if fortran else "C")


def write_arrays(path: files.PathLike, arrays: Mapping[str, Array]) -> None:
    """As `.npz`, under any names: `numpy.savez` keeps some for itself."""
    with files.replacing(path) as staged, zipfile.ZipFile(staged, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
