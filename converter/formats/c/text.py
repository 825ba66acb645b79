"""Names, numbers and bytes from a model, written as C that can mean nothing else."""

import math
import re
from collections.abc import Iterator

import numpy as np

from pocketgraph.schema.types import Array, DType

_ROW_BYTES, _ROWS_AT_ONCE = 40, 1 << 14


def comment(text: str) -> str:
    """In printable ASCII, and with nothing that could end the comment, open another or form a trigraph."""
    plain = text.encode("unicode_escape").decode()
    return "/* " + re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", plain) + " */"


def identifier(name: str) -> str:
    """The ASCII letters and digits of `name`, with an underscore for each run of anything else. It may be empty."""
    return "_".join(re.findall("[A-Za-z0-9]+", name))


def number(value: float) -> str:
    """An int32, or a float32 with enough digits to be read back exactly."""
    if isinstance(value, int):
        return "INT32_MIN" if value == -(2**31) else str(value)
    if math.isfinite(value):
        return f"{np.float32(value)!s}f"
    return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"


def element_type(dtype: DType) -> str:
    """Float16 is given as its bits, and a bool as a byte."""
    special = {DType.FLOAT32: "float", DType.FLOAT64: "double", DType.FLOAT16: "uint16_t", DType.BOOL: "uint8_t"}
    return special.get(dtype, f"{dtype}_t")


def _spelling(byte: int, digits: int) -> bytes:
    """An octal escape needs all three digits only if a digit follows it."""
    plain = 32 <= byte < 127 and chr(byte) not in '"?\\'
    return (chr(byte) if plain else f"\\{byte:0{digits}o}").encode().ljust(4, b"\0")


_SPELLINGS, _SHORT_SPELLINGS = (
    np.frombuffer(b"".join(_spelling(byte, digits) for byte in range(256)), np.uint32) for digits in (3, 1)
)


def string(text: str) -> str:
    """A literal of `text` in UTF-8."""
    data = np.frombuffer(text.encode(errors="replace"), np.uint8)
    return '"' + _SPELLINGS[data].tobytes().replace(b"\0", b"").decode() + '"'


def string_rows(data: Array) -> Iterator[bytes]:
    """Bytes as string literals, each on a new line. Compilers read those many times faster than lists of numbers."""
    opening, closing = np.frombuffer(b'\n\0\0""\0\0\0', np.uint32)
    for start in range(0, max(data.size, 1), _ROW_BYTES * _ROWS_AT_ONCE):
        part = data[start : start + _ROW_BYTES * _ROWS_AT_ONCE]
        is_before_digit = np.roll((part >= ord("0")) & (part <= ord("7")), -1)
        words = np.where(is_before_digit, _SPELLINGS[part], _SHORT_SPELLINGS[part])
        rows = np.pad(words, (0, -words.size % _ROW_BYTES if words.size else _ROW_BYTES)).reshape(-1, _ROW_BYTES)
        framed = np.pad(rows, ((0, 0), (1, 1)), constant_values=(opening, closing))
        yield framed.tobytes().replace(b"\0", b"")
