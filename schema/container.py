"""The outer frame of a `.pocket` file, which `model.fbs` describes: flatbuffer, segment and checksummed footer."""

import struct
import zlib
from collections.abc import Iterator, Sequence

from pocketgraph.schema.errors import Error, require

FORMAT_VERSION = 1
IDENTIFIER = b"PCKT"
SEGMENT_ALIGNMENT = 64

_FOOTER = struct.Struct("<QQ4s")
_CHECKSUM = struct.Struct("<I")
_FOOTER_BYTES = _FOOTER.size + _CHECKSUM.size


def frame(flatbuffer: bytes, segment: Sequence[bytes | memoryview]) -> Iterator[bytes | memoryview]:
    """The pieces of the file, in order."""
    head = flatbuffer + bytes(-len(flatbuffer) % SEGMENT_ALIGNMENT)
    length = len(head) + sum(map(len, segment)) + _FOOTER_BYTES
    checksum = 0
    for piece in head, *segment, _FOOTER.pack(len(head), length, IDENTIFIER):
        checksum = zlib.crc32(piece, checksum)
        yield piece
    yield _CHECKSUM.pack(checksum)


def unframe(content: memoryview, checksum: bool) -> tuple[memoryview, memoryview]:
    """The flatbuffer and the segment."""
    if content[4:8] != IDENTIFIER:
        raise Error("it is not a .pocket file, or its start is damaged; make one with `pocketgraph convert`")
    end = len(content) - _FOOTER_BYTES
    start, length, identifier = _FOOTER.unpack_from(content, end) if end >= 8 else (0, 0, b"")
    whole = identifier == IDENTIFIER and length == len(content)
    require(whole, "it is cut short, or its end is damaged; copy or convert it again")
    if checksum:
        (expected,) = _CHECKSUM.unpack_from(content, end + _FOOTER.size)
        intact = zlib.crc32(content[: end + _FOOTER.size]) == expected
        require(intact, "it is damaged: its checksum does not match; copy or convert it again")
    require(start <= end and not start % SEGMENT_ALIGNMENT, "its weights lie outside it; copy or convert it again")
    return content[:start], content[start:end]
