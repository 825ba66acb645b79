"""Dicts of tensors as files: safetensors, or NumPy's `.npz`. Neither can hold code."""

from __future__ import annotations

import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pocketgraph.converter.eager import safetensors
from pocketgraph.converter.eager.core.tensor import Tensor
from pocketgraph.converter.eager.functions.creation import as_tensor, check_device, tensor
from pocketgraph.runtime.data.array_files import write_arrays
from pocketgraph.schema.errors import Error, located, printable, quoted, require
from pocketgraph.schema.files import PathLike, read_bytes, reading, write_bytes
from pocketgraph.schema.types import Array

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
            is_taken = name in arrays or name in (_STRUCTURE, safetensors.METADATA)
            require(not is_taken, f"cannot save two things named {quoted(name)}; rename one")
            arrays[name] = np.asarray(as_tensor(item).numpy(), order="C")
            return {"tensor": name}
        if item is None or isinstance(item, str | int | float | np.number | np.bool_):
            return item.item() if isinstance(item, np.generic) else item
        raise Error(f"pg.save cannot write a {type(item).__name__}; save its state_dict(), or only tensors and numbers")

    structure = describe(state, "")
    if structure != {"dict": [[name, {"tensor": name}] for name in arrays]}:
        arrays[_STRUCTURE] = np.frombuffer(json.dumps(structure).encode(), np.uint8)
    if Path(path).suffix == ".npz":
        write_arrays(path, arrays)
    else:
        write_bytes(path, safetensors.encode(arrays))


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


def _read_npz(path: PathLike) -> dict[str, Array]:
    """Samples are memory-mapped. Weights are read through, so that the archive's checksums are checked."""
    try:
        with reading(path), open(path, "rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return dict(archive)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise Error(f"{quoted(path)} is not a whole .npz file of numbers ({printable(str(error))})") from None


def _read_safetensors(path: PathLike) -> dict[str, Array]:
    content = read_bytes(path)
    with located(quoted(path)):
        return safetensors.decode(content)
