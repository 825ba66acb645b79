"""The disassembler."""

from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass
from enum import Enum

from pocketgraph.delegates.npu.executable import Executable
from pocketgraph.delegates.npu.isa import Instruction, Wait
from pocketgraph.delegates.npu.machine import Engine
from pocketgraph.delegates.npu.view import View
from pocketgraph.schema.errors import printable


def disassemble(executable: Executable, node_names: Sequence[str] = ()) -> Iterator[str]:
    """The map of DRAM, then a line for each instruction. Each engine's are numbered from 1, as waits count them."""
    for segment in executable.segments:
        packed = f", packed from {segment.packing.start} to {segment.packing.stop}" if segment.packing else ""
        name = f"{segment.contents.name.lower()} {segment.index}"
        yield f"segment {segment.address:#x} {name}, {segment.size} bytes{packed}"
    counts = dict.fromkeys(Engine, 0)
    for instruction in executable.stream:
        label, comment = instruction.engine.name.lower(), ""
        if not isinstance(instruction, Wait):
            counts[instruction.engine] += 1
            label += f".{counts[instruction.engine]}"
            if 0 <= instruction.node < len(node_names):
                comment = f"  ; {printable(node_names[instruction.node])}"
        yield f"{label:<13}{format_instruction(instruction)}{comment}"


def format_instruction(instruction: Instruction) -> str:
    if isinstance(instruction, Wait):
        return f"wait {instruction.on.name.lower()}.{instruction.count}"
    return f"{instruction.mnemonic} {_format_fields(instruction)}"


def _format_fields(record: object) -> str:
    assert is_dataclass(record)
    values = ((field.name, getattr(record, field.name)) for field in fields(record) if field.name != "node")
    return " ".join(f"{name}={_format_value(value)}" for name, value in values if value is not None)


def _format_value(value: object) -> str:
    if isinstance(value, Enum):
        return value.name.lower()
    if isinstance(value, tuple) and not isinstance(value, View):
        return ",".join(map(_format_value, value))
    return f"({_format_fields(value)})" if is_dataclass(value) else str(value)
