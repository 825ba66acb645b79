"""An executable as bytes: the magic, its fields in order, and a CRC-32 of all that.

The field types of the dataclasses are the format. An integer or enum is a zigzag varint, a float is 8 bytes, an
optional field starts with 0 or 1, an instruction with its opcode, and a sequence with the length. Every item
takes at least a byte, so decoding is linear in the blob's size. Whether the fields make sense is checked afterwards.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass, fields
from enum import IntEnum
from functools import cache
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from pocketgraph.delegates.npu.executable import Executable
from pocketgraph.delegates.npu.isa import OPCODES, Instruction
from pocketgraph.schema.errors import Error, require

MAGIC = b"PGN1"


def encode(executable: Executable) -> bytes:
    out = bytearray(MAGIC)
    _codec(Executable).write(out, executable)
    return seal(bytes(out))


def seal(body: bytes) -> bytes:
    return body + zlib.crc32(body).to_bytes(4, "little")


def decode(blob: bytes) -> Executable:
    blob = bytes(blob)
    require(blob.startswith(MAGIC) and seal(blob[:-4]) == blob, "its checksum is wrong")
    reader = _Reader(blob[len(MAGIC) : -4])
    try:
        executable: Executable = _codec(Executable).read(reader)
    except (IndexError, ValueError):
        raise Error(f"byte {reader.position} cannot be decoded") from None
    require(reader.position == len(reader.data), "bytes follow its end")
    return executable


@dataclass(slots=True)
class _Reader:
    data: bytes
    position: int = 0

    def integer(self) -> int:
        number = 0
        for shift in range(0, 70, 7):
            byte = self.data[self.position]
            self.position += 1
            number |= (byte & 127) << shift
            if byte < 128 and number < 1 << 64:
                return (number >> 1) ^ -(number & 1)
        raise ValueError("an integer is over 64 bits")

    def below(self, limit: int) -> int:
        number = self.integer()
        if not 0 <= number < limit:
            raise ValueError("a length or a choice is out of range")
        return number

    def length(self) -> int:
        return self.below(len(self.data) - self.position + 1)

    def take(self, count: int) -> bytes:
        self.position += count
        if self.position > len(self.data):
            raise ValueError("the data ends early")
        return self.data[self.position - count : self.position]


def _write_integer(out: bytearray, number: int) -> None:
    number = int(number)
    number = number << 1 if number >= 0 else ~number << 1 | 1
    while number > 127:
        out.append(number & 127 | 128)
        number >>= 7
    out.append(number)


@dataclass(frozen=True)
class _Codec:
    write: Callable[[bytearray, Any], None]
    read: Callable[[_Reader], Any]


_SCALARS = {
    int: _Codec(_write_integer, _Reader.integer),
    float: _Codec(
        lambda out, x: out.extend(struct.pack("<d", x)), lambda reader: struct.unpack("<d", reader.take(8))[0]
    ),
    type(None): _Codec(lambda out, nothing: None, lambda reader: None),
}


@cache
def _codec(hint: Any) -> _Codec:
    arguments = get_args(hint)
    if hint in _SCALARS:
        return _SCALARS[hint]
    if get_origin(hint) is UnionType:
        return _choice(OPCODES if hint == Instruction else (type(None), arguments[0]))
    if get_origin(hint) is tuple:
        return _sequence(_codec(arguments[0]), None if arguments[-1] is ... else len(arguments))
    if issubclass(hint, IntEnum):
        return _Codec(_write_integer, lambda reader: hint(reader.integer()))
    return _record(hint)


def _choice(kinds: tuple[type, ...]) -> _Codec:
    codecs = [_codec(kind) for kind in kinds]

    def write(out: bytearray, item: Any) -> None:
        tag = kinds.index(type(item))
        _write_integer(out, tag)
        codecs[tag].write(out, item)

    return _Codec(write, lambda reader: codecs[reader.below(len(kinds))].read(reader))


def _sequence(codec: _Codec, length: int | None) -> _Codec:
    def write(out: bytearray, items: tuple[Any, ...]) -> None:
        if length is None:
            _write_integer(out, len(items))
        for item in items:
            codec.write(out, item)

    return _Codec(write, lambda reader: tuple([codec.read(reader) for _ in range(length or reader.length())]))


def _record(kind: Any) -> _Codec:
    hints = get_type_hints(kind)
    codecs = [(field.name, _codec(hints[field.name])) for field in fields(kind)]

    def write(out: bytearray, record: Any) -> None:
        for name, codec in codecs:
            codec.write(out, getattr(record, name))

    return _Codec(write, lambda reader: kind(**{name: codec.read(reader) for name, codec in codecs}))
