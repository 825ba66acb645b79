"""The simulated chip: its engines, its sizes, and how long its work takes."""

from __future__ import annotations

from dataclasses import dataclass, fields
from enum import IntEnum
from typing import TYPE_CHECKING, TypeVar

from pocketgraph.schema.errors import require
from pocketgraph.schema.types import Array

if TYPE_CHECKING:
    from pocketgraph.devices.profile import Npu

ALIGNMENT = 16
"""Of every buffer in SRAM and every segment in DRAM, in bytes."""
ISSUE_CYCLES = 8
"""What an instruction costs the MAC array or the vector unit before its first result."""
MOST_SRAM_BYTES = 64 << 20

_Whole = TypeVar("_Whole", int, Array)


class Engine(IntEnum):
    """Each runs its own instructions in order, and at the same time as the others. The three DMAs share one bus."""

    WEIGHTS = 0
    LOAD = 1
    STORE = 2
    MAC = 3
    VECTOR = 4

    @property
    def is_dma(self) -> bool:
        return self < Engine.MAC


@dataclass(frozen=True)
class Machine:
    sram_bytes: int
    macs_per_cycle: int
    vector_lanes: int
    dram_bytes_per_cycle: int
    dram_latency_cycles: int
    decoder_weights_per_cycle: int
    max_stride: int
    max_kernel: int
    clock_mhz: float
    mac_pj: float
    vector_pj: float
    sram_byte_pj: float
    dram_byte_pj: float

    def __post_init__(self) -> None:
        require(all(0 < number < 2**40 for number in vars(self).values()), "the NPU has a size that is out of range")
        require(
            self.sram_bytes <= MOST_SRAM_BYTES,
            f"the simulated NPU has at most {MOST_SRAM_BYTES >> 10} KiB of SRAM; lower sram_kib in the profile",
        )

    @staticmethod
    def of(npu: Npu) -> Machine:
        same = {field.name: getattr(npu, field.name) for field in fields(Machine) if field.name != "sram_bytes"}
        return Machine(sram_bytes=npu.sram_kib << 10, **same)

    @property
    def block(self) -> tuple[int, int, int]:
        """The pixels, output channels and input elements that the MAC array takes in one cycle."""
        depth = min(8, self.macs_per_cycle)
        channels = min(16 if self.macs_per_cycle >= 1024 else 8, self.macs_per_cycle // depth)
        return self.macs_per_cycle // (depth * channels), channels, depth

    def matrix_cycles(self, pixels: int, channels: int, depth: int) -> int:
        """For a product of (pixels, depth) by (depth, channels), in bytes. A partly filled block takes a cycle."""
        block = self.block
        return ceil_div(pixels, block[0]) * ceil_div(channels, block[1]) * ceil_div(depth, block[2])

    def vector_cycles(self, elements: int) -> int:
        return ceil_div(elements, self.vector_lanes)

    def decoder_cycles(self, weights: int) -> int:
        return ceil_div(weights, self.decoder_weights_per_cycle)

    def bus_cycles(self, nbytes: int) -> int:
        """For one contiguous burst."""
        return ceil_div(nbytes, self.dram_bytes_per_cycle)


def ceil_div(a: _Whole, b: _Whole | int) -> _Whole:
    return -(-a // b)


def aligned(nbytes: int) -> int:
    return ceil_div(nbytes, ALIGNMENT) * ALIGNMENT
