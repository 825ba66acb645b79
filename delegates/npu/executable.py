"""What the compiler gives the simulator: a machine, a map of DRAM and an instruction stream."""

from dataclasses import dataclass, field
from enum import IntEnum

from pocketgraph.delegates.npu.isa import Instruction
from pocketgraph.delegates.npu.machine import Machine


class Contents(IntEnum):
    INPUT = 0
    """`index` counts the graph's inputs."""
    CONSTANT = 1
    """`index` counts the operands of the graph's nodes, in order. The bytes stay in the model."""
    TABLE = 2
    """Scales and lookup tables that the compiler made. `index` counts `Executable.tables`."""
    OUTPUT = 3
    """`index` counts the graph's outputs."""
    SPILL = 4
    """Feature maps that did not fit on chip."""

    @property
    def writable(self) -> bool:
        return self >= Contents.OUTPUT


@dataclass(frozen=True)
class Segment:
    contents: Contents
    index: int
    address: int
    size: int


@dataclass(frozen=True)
class Executable:
    machine: Machine
    segments: tuple[Segment, ...]
    """In order of address. A transfer must stay within one."""
    tables: tuple[bytes, ...] = field(repr=False)
    stream: tuple[Instruction, ...] = field(repr=False)
