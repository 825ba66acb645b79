"""What the compiler gives the simulator: a machine, a map of DRAM and an instruction stream."""

from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property

from pocketgraph.delegates.npu.isa import Instruction, Operation, Pair
from pocketgraph.delegates.npu.machine import Machine
from pocketgraph.delegates.npu.view import View


class Contents(IntEnum):
    INPUT = 0
    """`index` counts the graph's inputs."""
    WEIGHT = 1
    """`index` counts `Network.weights`. The bytes stay in the model."""
    TABLE = 2
    """Scales and lookup tables. `index` counts `Network.tables`, which are worked out from the graph on loading."""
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
class Claim:
    """What the next instructions that are not transfers compute, for the verifier. The simulator never reads it."""

    layer: int
    rows: Pair
    channels: Pair
    """Like `rows`, a start and a stop in the layer's output."""
    target: View


class Role(IntEnum):
    WEIGHTS = 0
    """With their biases, scales and tables."""
    LOADED = 1
    """A feature map, or some rows of one, from DRAM."""
    MADE = 2
    """A feature map, or some rows of one, computed on chip."""


@dataclass(frozen=True)
class Allocation:
    """A buffer in SRAM. It is there to be drawn: nothing that runs depends on it."""

    role: Role
    address: int
    size: int
    first: int
    last: int
    """Like `first`, an operation that uses it, counted from 0 without the waits."""


@dataclass(frozen=True)
class Executable:
    machine: Machine
    segments: tuple[Segment, ...]
    """In order of address. A transfer must stay within one."""
    stream: tuple[Instruction, ...] = field(repr=False)
    claims: tuple[Claim, ...] = field(default=(), repr=False)
    allocations: tuple[Allocation, ...] = field(default=(), repr=False)

    @cached_property
    def operations(self) -> list[Operation]:
        """The stream without its waits."""
        return [instruction for instruction in self.stream if isinstance(instruction, Operation)]
