"""What the compiler gives the simulator: a machine, a map of DRAM and an instruction stream."""

from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property

from pocketgraph.delegates.npu.isa import Instruction, Operation
from pocketgraph.delegates.npu.machine import Machine
from pocketgraph.delegates.npu.packing import Codec
from pocketgraph.delegates.npu.view import Box, View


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
class Packing:
    """A run of a weight's elements, and how they are packed."""

    start: int
    stop: int
    codec: Codec

    @property
    def size(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class Segment:
    contents: Contents
    index: int
    address: int
    size: int
    packing: Packing | None = None
    """Without it, the segment holds its whole tensor as it is."""


@dataclass(frozen=True)
class Claim:
    """What the next instructions compute, leaving out plain transfers. It is for the verifier alone."""

    layer: int
    box: Box
    """Of the layer's output."""
    target: View


class Role(IntEnum):
    WEIGHTS = 0
    """With their biases, scales and tables."""
    LOADED = 1
    """A feature map, or some rows of one, from DRAM."""
    MADE = 2
    """A whole feature map, computed on chip. Layers that work in place may put several in it, one after another."""
    ROLLING = 3
    """Some rows of a feature map, computed on chip."""
    SCORES = 4
    """An attention's scores or probabilities."""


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
class GroupNote:
    """How some layers are scheduled together. Like an `Allocation`, it is there to be drawn."""

    first: int
    last: int
    layers: int
    strips: int
    slices: int
    streams_weights: bool
    repeats: bool
    """Whether it computes a feature map for the second time."""


@dataclass(frozen=True)
class Executable:
    machine: Machine
    segments: tuple[Segment, ...]
    """In order of address. A transfer must stay within one."""
    stream: tuple[Instruction, ...] = field(repr=False)
    claims: tuple[Claim, ...] = field(default=(), repr=False)
    allocations: tuple[Allocation, ...] = field(default=(), repr=False)
    groups: tuple[GroupNote, ...] = field(default=(), repr=False)

    @cached_property
    def segment_addresses(self) -> list[int]:
        return [segment.address for segment in self.segments]

    @property
    def dram_bytes(self) -> int:
        return max((segment.address + segment.size for segment in self.segments), default=0)

    @cached_property
    def operations(self) -> list[Operation]:
        """The stream without its waits."""
        return [instruction for instruction in self.stream if isinstance(instruction, Operation)]
