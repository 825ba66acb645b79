"""Dicts of tensors as files: safetensors, or NumPy's `.npz`. Neither can hold code."""

from __future__ import annotations

import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from pocketgraph.converter.eager.core.tensor import Tensor
from pocketgraph.converter.eager.functions.creation import as_tensor, check_device, tensor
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


_STRUCTURE = "__structure__"
"""Where a file holds anything but a flat dict of tensors, this entry is JSON that says how to put it together."""


def save(state: Any, path: PathLike) -> None:
    """Write a `state_dict`, or tensors, numbers and text in dicts and lists: as `.npz`, or else as safetensors."""
    arrays: dict[str, Any] = {}

    def describe(item: Any, name: str) -> Any:
        if isinstance(item, Mapping) and all(isinstance(key, str | int) for key in item):
            return {"dict": [[key, describe(x, f"{name}.{key}" if name else str(key))] for key, x in item.items()]}
        if isinstance(item, tuple | list):
            parts = [describe(x, f"{name}.{i}" if name else str(i)) for i, x in enumerate(item)]
            return parts if isinstance(item, list) else {"tuple": parts}
        if isinstance(item, Tensor | np.ndarray):
            name = name or "tensor"
            require(name not in (*arrays, _STRUCTURE), f"cannot save two things named {quoted(name)}; rename one")
            arrays[name] = np.asarray(as_tensor(item).numpy(), order="C")
            return {"tensor": name}
        if item is None or isinstance(item, str | int | float | np.number | np.bool_):
            return item.item() if isinstance(item, np.generic) else item
        raise Error(f"pg.save cannot write a {type(item).__name__}; save its state_dict(), or only tensors and numbers")

    structure = describe(state, "")
    if structure != {"dict": [[name, {"tensor": name}] for name in arrays]}:
        arrays[_STRUCTURE] = np.frombuffer(json.dumps(structure).encode(), np.uint8)
    if Path(path).suffix == ".npz":
        with replacing(path) as staged, zipfile.ZipFile(staged, "w") as archive:
            for name, array in arrays.items():  # `np.savez` would take a weight named "file" for its own argument.
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    else:
        write_bytes(path, _safetensors("safetensors.numpy").save(arrays))


def load(path: PathLike, map_location: object = None, *, weights_only: bool = True) -> Any:
    """Read what `save` writes, or weights from the Hugging Face hub. Half-precision floats become float32.

    Nothing in the file is ever run, whatever `weights_only` says.
    """
    check_device(map_location)
    arrays = _read_npz(path) if Path(path).suffix == ".npz" else _read_safetensors(path)

    def build(item: Any) -> Any:
        match item:
            case {"dict": pairs}:
                return {key: build(x) for key, x in pairs}
            case {"tuple": parts}:
                return tuple(map(build, parts))
            case {"tensor": name}:
                return tensor(arrays[name])
        return list(map(build, item)) if isinstance(item, list) else item

    with located(quoted(path)):
        if _STRUCTURE not in arrays:
            return {name: tensor(array) for name, array in arrays.items()}
        try:
            return build(json.loads(arrays[_STRUCTURE].tobytes()))
        except (ValueError, TypeError, KeyError, RecursionError):
            raise Error("the entry that says how its tensors are arranged is damaged; save it again") from None


def _safetensors(module: str) -> ModuleType:
    return import_extra(module, "hub", "a weights file that is not .npz")


def _read_npz(path: PathLike) -> dict[str, Array]:
    try:
        with reading(path), open(path, "rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return dict(archive)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise Error(f"{quoted(path)} is not a whole .npz file of numbers ({printable(str(error))})") from None


def _read_safetensors(path: PathLike) -> dict[str, Array]:
    content, safetensors = read_bytes(path), _safetensors("safetensors")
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
