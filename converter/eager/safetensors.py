"""The safetensors format: the length of a JSON header, that header, and the tensors' bytes.

It is read and written here because the safetensors package is built with Rust and has no Android wheel, and weights
from the hub must load on a phone. The tests hold both directions against that package.
"""

import json
import math
import struct
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from pocketgraph.schema.errors import Error, quoted, require
from pocketgraph.schema.types import Array

_LENGTH = struct.Struct("<Q")
_TYPES = {
    **{f"{letter}{bits}": np.dtype(f"<{letter.lower()}{bits // 8}") for letter in "IU" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    "BOOL": np.dtype(bool),
}
METADATA = "__metadata__"
"""The one key of the header that is not a tensor."""


def encode(arrays: Mapping[str, Array]) -> Iterator[bytes]:
    """The file, piece by piece. The widest types come first, which keeps every tensor aligned."""
    kinds = {dtype: kind for kind, dtype in _TYPES.items()}
    ordered = sorted(arrays.items(), key=lambda pair: (-pair[1].itemsize, pair[0]))
    header, end = {}, 0
    for name, array in ordered:
        header[name] = {"dtype": kinds[array.dtype], "shape": array.shape, "data_offsets": (end, end + array.nbytes)}
        end += array.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield _LENGTH.pack(len(text)) + text
    yield from (array.tobytes() for _, array in ordered)


class Stored(NamedTuple):
    """A tensor as it lies in the file."""

    kind: str
    shape: tuple[int, ...]
    data: memoryview

    def read(self) -> Array:
        """bfloat16 becomes float32."""
        if self.kind == "BF16":
            widened: Array = np.left_shift(np.frombuffer(self.data, "<u2"), 16, dtype=np.uint32)
            return widened.view(np.float32).reshape(self.shape)
        return np.frombuffer(self.data, _TYPES[self.kind]).reshape(self.shape)


def index(content: bytes | memoryview) -> dict[str, Stored]:
    """By name, in order of name. It reads only the header."""
    try:
        start = _LENGTH.size + _LENGTH.unpack_from(content)[0]
        header, data = json.loads(bytes(content[_LENGTH.size : start])), memoryview(content)[start:]
        entries = {name: entry for name, entry in header.items() if name != METADATA}
        tensors, end = {}, 0
        for name, entry in sorted(entries.items(), key=lambda pair: pair[1]["data_offsets"]):
            (first, last), kind, shape = entry["data_offsets"], entry["dtype"], tuple(map(int, entry["shape"]))
            require(kind in (*_TYPES, "BF16"), f"{quoted(name)} has the type {quoted(kind)}; save it as float32")
            width = 2 if kind == "BF16" else _TYPES[kind].itemsize
            if first != end or last - first != math.prod(shape) * width or min(shape, default=0) < 0:
                raise ValueError("its tensors overlap or leave a gap")
            tensors[name], end = Stored(kind, shape, data[first:last]), last
        if end != len(data):
            raise ValueError("its length is not that of its tensors")
    except (struct.error, ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError) as error:
        raise Error(
            "it is not a whole safetensors file; "
            "pickled checkpoints are not read, so save the state_dict as safetensors or .npz"
        ) from error
    return dict(sorted(tensors.items()))


def decode(content: bytes) -> dict[str, Array]:
    return {name: stored.read() for name, stored in index(content).items()}
