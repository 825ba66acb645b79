"""The kernels, constants and structs of `native/params.h`, read from that file so that they are written once."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from pocketgraph.schema.records import record
from pocketgraph.schema.types import DType

NATIVE = Path(__file__).parent / "native"
_HEADER = re.sub(r"/\*.*?\*/", "", (NATIVE / "params.h").read_text(), flags=re.DOTALL)

PG = SimpleNamespace(
    **{name: int(number) for name, number in re.findall(r"#define PG_(\w+) (\d+)", _HEADER)},
    **{
        name: i
        for body in re.findall(r"enum \{(.*?)\}", _HEADER, re.DOTALL)
        for i, name in enumerate(re.findall(r"PG_(\w+)", body))
    },
)
"""The header's constants without their prefix: `PG.F32`."""

TYPES: dict[DType, int] = {
    DType.FLOAT32: PG.F32,
    DType.FLOAT16: PG.F16,
    DType.INT8: PG.I8,
    DType.INT16: PG.I16,
    DType.INT32: PG.I32,
    DType.INT64: PG.I64,
    DType.UINT8: PG.U8,
    DType.BOOL: PG.BOOL,
}


@record
class Kernel:
    params: str
    """The name of its struct."""
    source: Path


KERNELS = {
    name: Kernel(params, NATIVE / "kernels" / f"{file}.h")
    for name, params, file in re.findall(r"X\((\w+), (\w+), (\w+)\)", _HEADER)
}


class _Field(NamedTuple):
    start: int
    """Among the struct's numbers."""
    kind: str
    length: int | None
    """None unless it is an array."""


class _Layout(NamedTuple):
    codes: str
    """For the `struct` module, one for each number."""
    fields: dict[str, _Field]


def _read_structs() -> dict[str, _Layout]:
    layouts = {"int32_t": _Layout("i", {}), "float": _Layout("f", {})}
    for body, name in re.findall(r"typedef struct \{(.*?)\} (\w+);", _HEADER, re.DOTALL):
        codes, fields = "", {}
        for kind, declarators in re.findall(r"(\w+) ([^;]+);", body):
            for field, length in re.findall(r"(\w+)(?:\[(\w+)\])?", declarators):
                count = vars(PG)[length[3:]] if length.startswith("PG_") else int(length or 1)
                fields[field] = _Field(len(codes), kind, count if length else None)
                codes += layouts[kind].codes * count
        layouts[name] = _Layout(codes, fields)
    return layouts


_LAYOUTS = _read_structs()


def _designators(kind: str, prefix: str = "") -> Iterator[str]:
    """How C names each number of a value of this type."""
    if not _LAYOUTS[kind].fields:
        yield prefix
    for name, field in _LAYOUTS[kind].fields.items():
        for index in [""] if field.length is None else [f"[{i}]" for i in range(field.length)]:
            yield from _designators(field.kind, f"{prefix}.{name}{index}")


class Struct:
    """A value of one of the header's structs. Fields that are not given are zero, as is the end of a short array."""

    __slots__ = ("_numbers", "name")
    _numbers: list[float]

    def __init__(self, name: str, /, **fields: float | Struct | Sequence[int]) -> None:
        codes, layout = _LAYOUTS[name]
        numbers: list[float] = [0] * len(codes)
        value: Any  # Its field says which type it has.
        for field, value in fields.items():
            start, _, length = layout[field]
            if type(value) is Struct:
                numbers[start : start + len(value._numbers)] = value._numbers
            elif length is None:
                numbers[start] = value
            else:
                numbers[start : start + len(value)] = value
        self.name, self._numbers = name, numbers

    def __bytes__(self) -> bytes:
        return struct.pack(_LAYOUTS[self.name].codes, *self._numbers)

    def items(self) -> Iterator[tuple[str, float]]:
        """Each number as C holds it, with its designator: `(".window.height", 7)`."""
        return zip(_designators(self.name), struct.unpack(_LAYOUTS[self.name].codes, bytes(self)), strict=True)

    def __repr__(self) -> str:
        return f"({self.name}){{{', '.join(f'{name} = {number}' for name, number in self.items() if number)}}}"
