"""An executable as bytes: the magic, its fields in order as a list of integers, and a CRC-32 of all that.

The field types of the records are the format. Each integer is a zigzag varint. A float is the integer that has its
bits, an optional field starts with 0 or 1, an instruction with its opcode, and a sequence with its length. What streams
repeat, such as a view, is written out once after a 0, and from then on is its number, counted from 1. Every item takes
at least a byte, so decoding is linear in the blob's size. Whether the fields make sense is checked afterwards.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Callable
from dataclasses import is_dataclass
from enum import IntEnum
from functools import cache
from operator import call
from types import UnionType
from typing import Any, ClassVar, NamedTuple, get_args, get_origin, get_type_hints

import numpy as np

from pocketgraph.delegates.npu.executable import Executable
from pocketgraph.delegates.npu.isa import OPCODES, Instruction, Stage, Window
from pocketgraph.delegates.npu.packing import Codec
from pocketgraph.delegates.npu.view import Triple, View
from pocketgraph.schema.errors import Error, require

MAGIC = b"PGN2"
_SHARED = View, Triple, Window, Stage, Codec
_LONGEST_VARINT = 10


def encode(executable: Executable) -> bytes:
    writer = _Writer()
    writer.write(Executable, executable)
    out = bytearray(MAGIC)
    for signed in writer.numbers:
        number = signed << 1 if signed >= 0 else ~signed << 1 | 1
        while number > 127:
            out.append(number & 127 | 128)
            number >>= 7
        out.append(number)
    return seal(bytes(out))


def seal(body: bytes) -> bytes:
    return body + zlib.crc32(body).to_bytes(4, "little")


def decode(blob: bytes) -> Executable:
    blob = bytes(blob)
    require(blob.startswith(MAGIC) and seal(blob[:-4]) == blob, "its checksum is wrong")
    numbers = _integers(blob[len(MAGIC) : -4])[::-1]
    try:
        executable: Executable = _Reader(numbers.pop).of(Executable)()
    except LookupError:
        raise Error("it cannot be decoded") from None
    require(not numbers, "bytes follow its end")
    return executable


def _integers(body: bytes) -> list[int]:
    data = np.frombuffer(body, np.uint8)
    require(body and data[-1] < 128, "it ends within a number")
    ends = np.flatnonzero(data < 128)
    lengths = np.diff(ends, prepend=-1)
    require(lengths.max() <= _LONGEST_VARINT, "a number is over 64 bits")
    numbers = data[ends].astype(np.uint64)
    for back in range(1, lengths.max()):
        longer = np.flatnonzero(lengths > back)
        numbers[longer] = numbers[longer] << np.uint64(7) | data[ends[longer] - back] & 127
    signed: list[int] = ((numbers >> np.uint64(1)) ^ -(numbers & np.uint64(1))).view(np.int64).tolist()
    return signed


class _Form(NamedTuple):
    """What a type hint says of the format. At most one field is set."""

    choices: tuple[Any, ...] = ()
    repeated: Any = None
    parts: tuple[tuple[str, Any], ...] = ()
    """Names and hints, in order. The items of a plain tuple have no names."""


@cache
def _form(hint: Any) -> _Form:
    arguments = get_args(hint)
    if get_origin(hint) is UnionType:
        return _Form(choices=OPCODES if hint == Instruction else (type(None), arguments[0]))
    if get_origin(hint) is tuple:
        return _Form(repeated=arguments[0]) if arguments[-1] is ... else _Form(parts=tuple(("", a) for a in arguments))
    if hint is View or is_dataclass(hint):
        parts = (part for part in get_type_hints(hint).items() if get_origin(part[1]) is not ClassVar)
        return _Form(parts=tuple(sorted(parts, key=lambda part: part[0] == "node")))
    return _Form()


class _Writer:
    def __init__(self) -> None:
        self.numbers: list[int] = []
        self._seen: dict[Any, dict[Any, int]] = {hint: {} for hint in _SHARED}

    def write(self, hint: Any, item: Any) -> None:
        if (seen := self._seen.get(hint)) is not None:
            self.numbers.append(seen.get(item, 0))
            if item in seen:
                return
            seen[item] = len(seen) + 1
        choices, repeated, parts = _form(hint)
        if choices:
            self.numbers.append(choices.index(type(item)))
            self.write(type(item), item)
        elif repeated:
            self.numbers.append(len(item))
            for each in item:
                self.write(repeated, each)
        elif parts:
            for index, (name, part) in enumerate(parts):
                self.write(part, getattr(item, name) if name else item[index])
        elif item is not None:
            self.numbers.append(struct.unpack("<q", struct.pack("<d", item))[0] if hint is float else int(item))


class _Reader:
    """Makes a function for each type, which reads one item. A wrong choice, or an early end, raises `LookupError`."""

    def __init__(self, take: Callable[[], int]) -> None:
        self._take = take
        self._readers: dict[Any, Callable[[], Any]] = {
            int: take,
            bool: lambda: (False, True)[take()],
            float: lambda: struct.unpack("<d", struct.pack("<q", take()))[0],
            type(None): lambda: None,
        }

    def of(self, hint: Any) -> Callable[[], Any]:
        if hint not in self._readers:
            self._readers[hint] = self._shared(self._make(hint)) if hint in _SHARED else self._make(hint)
        return self._readers[hint]

    def _shared(self, read: Callable[[], Any]) -> Callable[[], Any]:
        take, seen = self._take, dict[int, Any]()

        def read_shared() -> Any:
            if number := take():
                return seen[number]
            item = seen[len(seen) + 1] = read()
            return item

        return read_shared

    def _make(self, hint: Any) -> Callable[[], Any]:
        take, (choices, repeated, parts) = self._take, _form(hint)
        if choices:
            by_tag = dict(enumerate(map(self.of, choices)))
            return lambda: by_tag[take()]()
        if repeated:
            read_one = self.of(repeated)
            return lambda: tuple([read_one() for _ in range(take())])
        if not parts:
            assert issubclass(hint, IntEnum)
            members = {int(member): member for member in hint}
            return lambda: members[take()]
        readers = [self.of(part) for _, part in parts]
        if get_origin(hint) is tuple:
            return lambda: tuple(map(call, readers))
        if parts[-1][0] == "node":  # It is given by keyword.

            def read_operation() -> Any:
                *positional, node = map(call, readers)
                return hint(*positional, node=node)

            return read_operation
        return lambda: hint(*map(call, readers))
