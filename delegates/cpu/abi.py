"""The kernels, constants and structs of `native/params.h`, read from that file so that they are written once."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace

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


@record
class _Layout:
    codes: str
    """For the `struct` module, one for each number."""
    designators: tuple[str, ...]
    fields: dict[str, slice]


def _read_structs() -> dict[str, _Layout]:
    layouts = {"int32_t": _Layout("i", ("",), {}), "float": _Layout("f", ("",), {})}
    for body, name in re.findall(r"typedef struct \{(.*?)\} (\w+);", _HEADER, re.DOTALL):
        codes, designators, fields = "", list[str](), {}
        for kind, declarators in re.findall(r"(\w+) ([^;]+);", body):
            for field, length in re.findall(r"(\w+)(?:\[(\w+)\])?", declarators):
                count = vars(PG)[length[3:]] if length.startswith("PG_") else int(length or 1)
                for i in range(count):
                    prefix = f".{field}[{i}]" if length else f".{field}"
                    designators += [prefix + inner for inner in layouts[kind].designators]
                fields[field] = slice(len(codes), len(designators))
                codes += layouts[kind].codes * count
        layouts[name] = _Layout(codes, tuple(designators), fields)
    return layouts


_LAYOUTS = _read_structs()


class Struct:
    """A value of one of the header's structs. Fields that are not given are zero, as is the end of a short array."""

    __slots__ = ("_numbers", "name")
    _numbers: list[float]

    def __init__(self, name: str, /, **fields: float | Struct | Sequence[int]) -> None:
        layout = _LAYOUTS[name]
        numbers: list[float] = [0] * len(layout.codes)
        for field, value in fields.items():
            place = layout.fields[field]
            if isinstance(value, Struct):
                numbers[place] = value._numbers
            elif isinstance(value, (tuple, list)):
                numbers[place.start : place.start + len(value)] = value
            else:
                numbers[place.start] = value
        self.name, self._numbers = name, numbers

    def __bytes__(self) -> bytes:
        return struct.pack(_LAYOUTS[self.name].codes, *self._numbers)

    def items(self) -> Iterator[tuple[str, float]]:
        """Each number as C holds it, with its designator: `(".window.height", 7)`."""
        layout = _LAYOUTS[self.name]
        return zip(layout.designators, struct.unpack(layout.codes, bytes(self)), strict=True)

    def __repr__(self) -> str:
        return f"({self.name}){{{', '.join(f'{name} = {number}' for name, number in self.items() if number)}}}"
