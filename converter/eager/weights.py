"""Dicts of tensors as files: safetensors, or NumPy's `.npz`. Neither can hold code."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pocketgraph.converter.eager.core import Tensor
from pocketgraph.converter.eager.creation import as_tensor, tensor
from pocketgraph.schema.errors import Error, located, printable, quoted, require
from pocketgraph.schema.extras import import_extra
from pocketgraph.schema.files import PathLike, read_bytes, reading, replacing, write_bytes
from pocketgraph.schema.types import Array

_SAFETENSORS_TYPES = {
    **{f"{letter}{bits}": f"<{letter.lower()}{bits // 8}" for letter in "IU" for bits in (8, 16, 32, 64)},
    "F16": "<f2",
    "F32": "<f4",
    "F64": "<f8",
    "BF16": "<u2",
    "BOOL": "?",
}


def save(state: Mapping[str, Any], path: PathLike) -> None:
    """Write a `state_dict`: as `.npz` if the name ends so, and otherwise as safetensors."""
    require(isinstance(state, Mapping), f"pg.save takes a state_dict(), not {type(state).__name__}")
    arrays: dict[str, Any] = {}
    for name, value in state.items():
        with located(f"cannot save {quoted(name)}"):
            arrays[str(name)] = np.asarray(as_tensor(value).numpy(), order="C")
    if Path(path).suffix == ".npz":
        with replacing(path) as staged, open(staged, "wb") as file:
            np.savez(file, **arrays)
    else:
        write_bytes(path, import_extra("safetensors.numpy", "hub", "writing safetensors").save(arrays))


def load(path: PathLike) -> dict[str, Tensor]:
    """Read what `save` writes, or weights from the Hugging Face hub. Half-precision floats become float32."""
    arrays = _read_npz(path) if Path(path).suffix == ".npz" else _read_safetensors(path)
    with located(quoted(path)):
        return {name: tensor(array) for name, array in arrays.items()}


def _read_npz(path: PathLike) -> dict[str, Array]:
    try:
        with reading(path), open(path, "rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return dict(archive)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise Error(f"{quoted(path)} is not a whole .npz file of numbers ({printable(str(error))})") from None


def _read_safetensors(path: PathLike) -> dict[str, Array]:
    content, safetensors = read_bytes(path), import_extra("safetensors", "hub", "reading safetensors")
    try:
        found = safetensors.deserialize(content)
    except safetensors.SafetensorError as error:
        raise Error(
            f"{quoted(path)} is not a whole safetensors file ({printable(str(error))}); "
            "pickled checkpoints are not read, so save the state_dict as safetensors or .npz"
        ) from None
    arrays = {}
    for name, entry in sorted(found, key=lambda pair: pair[0]):
        kind = entry["dtype"]
        require(kind in _SAFETENSORS_TYPES, f"{quoted(path)}: {quoted(name)} is {kind}; save it as float32")
        array = np.frombuffer(entry["data"], _SAFETENSORS_TYPES[kind]).reshape(entry["shape"])
        arrays[name] = (array.astype(np.uint32) << 16).view(np.float32) if kind == "BF16" else array
    return arrays
