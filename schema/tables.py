"""Quicker reads under the generated bindings, for the tables that a file has many of.

The library's `Table` spends most of its time checking that offsets are not negative. Only a vtable's can be.
"""

from struct import Struct
from typing import Any

import numpy as np
from flatbuffers.table import Table

from pocketgraph.schema.types import Array

_UINT16, _INT32, _UINT32 = Struct("<H").unpack_from, Struct("<i").unpack_from, Struct("<I").unpack_from


class _QuickTable(Table):  # type: ignore[misc]
    """As in `Table`, a read past the end raises `struct.error` or `ValueError`."""

    def __init__(self, content: memoryview, position: int) -> None:
        self.Bytes, self.Pos = content, position
        self._vtable = position - _INT32(content, position)[0]
        if self._vtable < 0:
            raise ValueError("a vtable lies before the buffer")
        (self._vtable_bytes,) = _UINT16(content, self._vtable)

    def Offset(self, slot: int) -> Any:
        return _UINT16(self.Bytes, self._vtable + slot)[0] if slot < self._vtable_bytes else 0

    def Get(self, flags: Any, position: int) -> Any:
        return flags.packer_type.unpack_from(self.Bytes, position)[0]

    def Indirect(self, position: int) -> Any:
        return position + _UINT32(self.Bytes, position)[0]

    def String(self, position: int) -> bytes:
        start, length = self._items(position)
        return bytes(self.Bytes[start : start + length])

    def VectorLen(self, offset: int) -> int:
        return self._items(self.Pos + offset)[1]

    def GetVectorAsNumpy(self, flags: Any, offset: int) -> Array:
        start, length = self._items(self.Pos + offset)
        return np.frombuffer(self.Bytes, flags.packer_type.format, length, start)

    def _items(self, position: int) -> tuple[int, int]:
        """The start and length of the vector or string that is pointed to from `position`."""
        head = self.Indirect(position)
        return head + 4, _UINT32(self.Bytes, head)[0]


def quicken(binding: Any) -> None:
    """Has an object of the generated bindings read its table through `_QuickTable`."""
    binding._tab = _QuickTable(binding._tab.Bytes, binding._tab.Pos)
